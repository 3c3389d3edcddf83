"""An approximate inverse Hessian: a Gram block for the heaviest columns, a centred diagonal for the rest."""

import numpy as np

from fastlogreg.data.rows import Curvature, Rows
from fastlogreg.solvers.penalty import Penalty
from fastlogreg.solvers.quadratic import LEAST_CURVATURE

# The block may cost this many passes to build and to factor.
BLOCK_PASSES = 3
ROWS_PER_COLUMN = 12
LARGEST_BLOCK = 2048
# Shrinks the block's correlations, since a sample overstates how nearly singular it is.
BLOCK_DAMPING = 1e-3


class Preconditioner:
    def __init__(self, rows: Rows, penalty: Penalty, curvature: Curvature) -> None:
        firsts, seconds = curvature.moments()
        self.totals = np.maximum(seconds[:, -1:], LEAST_CURVATURE)
        self.means = firsts / self.totals
        self.means[:, -1] = 0
        # The floor covers a constant column, whose variance is lost in cancellation.
        self.diagonal = np.maximum(seconds - firsts * self.means, 1e-12 * seconds) + (
            penalty.l2 + LEAST_CURVATURE
        )
        self.balanced = penalty.balanced

    def apply(self, residual: np.ndarray, face: np.ndarray | None) -> np.ndarray:
        """Solves with the intercept eliminated, which centres every column on its curvature-weighted mean."""
        direction = (residual - self.means * residual[:, -1:]) / self.diagonal
        if face is not None:
            direction *= face
        direction[:, -1] -= np.einsum("kj,kj->k", self.means, direction)
        return self.balanced(direction)

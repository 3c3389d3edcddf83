"""Several two-class models on wide sparse rows, with their coefficients in the span of those rows.

Under a ridge L the optimum is w = L⁻¹·X̃ᵀ·a for some a with an entry for each row, where X̃ is X less its mean
row. The margins are then K·a + b, and the penalty is ½·aᵀK·a, for K = X̃·L⁻¹·X̃ᵀ. The gradient is X̃ᵀ·(r + a),
where r holds the residuals. So nothing has an entry for each feature until the end.
"""

import numpy as np

from fastlogreg import kernels
from fastlogreg.design.compiled_matrix import aligned_zeros
from fastlogreg.kernels.arguments import N_LANES
from fastlogreg.objective.memory_loss import MemoryLoss
from fastlogreg.objective.penalty import Penalty

MODELS_PER_PASS = N_LANES


class RowSpan:
    """Several threads may use it at once."""

    def __init__(self, loss: MemoryLoss, penalty: Penalty) -> None:
        self.design = loss.compiled_design
        self.scales = penalty.inverse_l2[:-1]
        self.columns, positions = self.design.by_column
        assert self.columns.n_rows == len(positions)

    def without_mean(self, vectors: np.ndarray) -> np.ndarray:
        """Centre each of models × rows, as X̃ does. Without an intercept, X̃ is X."""
        return vectors - vectors.mean(axis=1, keepdims=True) if self.design.has_intercept else vectors

    def multiply(self, vectors: np.ndarray) -> np.ndarray:
        """Return K·v for each row v of `vectors`, of which there are at most MODELS_PER_PASS."""
        lanes, out = aligned_zeros(2, self.design.n_rows, N_LANES)
        lanes[:, : len(vectors)] = self.without_mean(vectors).T
        kernels.row_products.multiply(self.columns, self.scales, lanes, aligned_zeros(1, N_LANES), out)
        return self.without_mean(np.ascontiguousarray(out[:, : len(vectors)].T))

    def coefs(self, vectors: np.ndarray, intercepts: np.ndarray) -> np.ndarray:
        """Return the loss's own coefficients for each a in `vectors`, and its b in `intercepts`."""
        design = self.design.on_one_thread()
        # One more vector gives the mean row, by which the intercepts move.
        sums = design.sums(np.vstack([self.without_mean(vectors), np.full(design.n_rows, 1 / design.n_rows)]))
        coefs = sums[:-1]
        coefs[:, :-1] *= self.scales
        coefs[:, -1] = intercepts - coefs[:, :-1] @ sums[-1, :-1] if design.has_intercept else 0
        return coefs

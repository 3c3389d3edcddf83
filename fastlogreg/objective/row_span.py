"""Several two-class models on wide sparse rows, with their coefficients in the span of those rows.

Under a ridge L the optimum is w = L⁻¹·X̃ᵀ·a for some a with an entry for each row, where X̃ is X less its mean
row. The margins are then K·a + b, and the penalty is ½·aᵀK·a, for K = X̃·L⁻¹·X̃ᵀ. The gradient is X̃ᵀ·(r + a),
where r holds the residuals. So nothing has an entry for each feature until the end.
"""

import numpy as np

from fastlogreg import kernels
from fastlogreg.design.compiled_matrix import aligned_empty, aligned_zeros
from fastlogreg.kernels.arguments import N_LANES
from fastlogreg.objective.memory_loss import MemoryLoss
from fastlogreg.objective.penalty import Penalty

MODELS_PER_PASS = N_LANES


class RowSpan:
    """Several threads may use it at once."""

    def __init__(self, loss: MemoryLoss, penalty: Penalty) -> None:
        self.design = loss.compiled_design
        self.scales = penalty.inverse_l2[:-1]
        self.columns = self.design.by_column[0]
        assert self.columns.n_rows == len(self.scales)  # and not a copy of some wider matrix
        self.mean_row = self.design.sums(np.full((1, self.design.n_rows), 1 / self.design.n_rows))[0]

    def without_mean(self, vectors: np.ndarray) -> np.ndarray:
        """Centre each of models × rows, as X̃ does. Without an intercept, X̃ is X."""
        return vectors - vectors.mean(axis=1, keepdims=True) if self.design.has_intercept else vectors

    def in_lanes(self, vectors: np.ndarray) -> np.ndarray:
        lanes = aligned_zeros(self.design.n_rows, N_LANES)
        lanes[:, : len(vectors)] = self.without_mean(vectors).T
        return lanes

    def multiply(self, vectors: np.ndarray) -> np.ndarray:
        """Return K·v for each row v of `vectors`, of which there are at most MODELS_PER_PASS."""
        out = aligned_empty(self.design.n_rows, N_LANES)
        kernels.row_products.multiply(
            self.columns, self.scales, self.in_lanes(vectors), aligned_empty(1, N_LANES), out
        )
        return self.without_mean(np.ascontiguousarray(out[:, : len(vectors)].T))

    def coefs(self, vectors: np.ndarray, intercepts: np.ndarray) -> np.ndarray:
        """Return the loss's own coefficients for each a in `vectors`, and its b in `intercepts`."""
        lanes = aligned_empty(self.design.n_features + 1, N_LANES)
        kernels.row_products.multiply(
            self.columns, self.scales, self.in_lanes(vectors), lanes, aligned_empty(0, N_LANES)
        )
        lanes[-1] = 0
        if self.design.has_intercept:
            lanes[-1, : len(vectors)] = intercepts - (self.mean_row @ lanes)[: len(vectors)]
        return lanes[:, : len(vectors)].T

"""A wide, dense objective under an L2 penalty, rewritten with as many columns as it has rows.

By the representer theorem, the optimal coefficients are Λ⁻¹·Xᵀ·a for some a, where Λ = diag(l2). With the
kernel matrix factored as X·Λ⁻¹·Xᵀ = L·Lᵀ, the rows of L under a ridge of 1 pose the same problem, and their
coefficients are Lᵀ·a.
"""

import numpy as np

from fastlogreg.deferred import lapack, linalg
from fastlogreg.design.array_matrix import ArrayMatrix
from fastlogreg.design.gram_matrix import plain_gram_matrix
from fastlogreg.objective.memory_loss import MemoryLoss
from fastlogreg.objective.penalised_loss import Objective
from fastlogreg.objective.penalty import Penalty


class RowSpace:
    def __init__(self, wide: Objective) -> None:
        loss = wide.loss
        assert isinstance(loss, MemoryLoss) and isinstance(loss.design, ArrayMatrix)
        self.loss = loss
        self.inverse_l2 = wide.penalty.inverse_l2[:-1]
        transposed = type(loss.design)(loss.design.array.T, loss.design.n_jobs)
        kernel = plain_gram_matrix(transposed, self.inverse_l2)[:-1, :-1]
        loss.meter.entries += loss.n_entries

        # Pivoting finds the rank, which repeated rows lower. A unit diagonal keeps it from dropping short
        # rows.
        lengths = np.sqrt(np.where(kernel.diagonal() > 0, kernel.diagonal(), 1))
        kernel /= lengths
        kernel /= lengths[:, None]
        factor, pivots, rank, _ = lapack.dpstrf(kernel.T, lower=True)
        rank = max(rank, 1)
        self.independent_rows = pivots[:rank] - 1
        self.factor = np.tril(factor[:, :rank])[np.argsort(pivots)]  # L, with its rows in the order of X's
        self.factor *= lengths[:, None]

        narrow = MemoryLoss.of(
            self.factor,
            loss.target,
            loss.n_classes,
            loss.has_intercept,
            loss.design.n_jobs,
            by_size=not loss.is_compiled,
        )
        narrow.meter = loss.meter
        self.objective = Objective(narrow, Penalty.on_features(rank, 0, 1))

    def widen(self, coef: np.ndarray) -> np.ndarray:
        """Return the coefficients of the wide objective that make the same model as `coef`."""
        loss = self.loss
        dual = np.zeros((len(coef), len(self.factor)))
        triangle = self.factor[self.independent_rows]
        if triangle[0, 0] > 0:
            dual[:, self.independent_rows] = linalg.solve_triangular(
                triangle, coef[:, :-1].T, "T", lower=True
            ).T
        sums = loss.design.sums(dual)
        loss.meter.entries += loss.n_entries
        wide = (sums[:, :-1] + np.outer(dual.sum(axis=1), loss.centre)) * self.inverse_l2
        intercept = coef[:, -1] - coef[:, :-1] @ self.objective.loss.centre + wide @ loss.centre
        return np.column_stack([wide, intercept])

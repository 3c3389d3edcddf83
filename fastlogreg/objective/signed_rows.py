"""The loss of a small two-class problem in the fewest NumPy calls, since each costs more than its work.

Each row is multiplied by s = 1 − 2y, for a label y of 0 or 1. With m = s·x·w, its loss is log(1 + eᵐ), its
gradient is q·s·x for q = eᵐ / (1 + eᵐ), and its curvature is q·(1 − q). Nothing cancels, but eᵐ can overflow.
"""

import numpy as np

from fastlogreg.design.numpy_matrix import NumpyMatrix
from fastlogreg.kernels.arguments import SATURATED
from fastlogreg.objective.memory_loss import MemoryLoss


class SignedRows:
    """`hessian` and `is_saturated` are for the coefficients that were last evaluated."""

    def __init__(self, loss: MemoryLoss) -> None:
        assert isinstance(loss.design, NumpyMatrix)
        labels, self.weights, offsets = loss.target
        signs = 1 - 2 * labels
        self.has_fractions = bool(signs.dot(signs) < len(signs))  # then none of this applies
        self.columns = loss.design.columns * signs
        self.offsets = offsets[0] * signs if offsets.size else None
        self.summing_weights = loss.weights

    def evaluate(self, coef: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the loss and its gradient, for one row of coefficients."""
        margins = coef.dot(self.columns)
        if self.offsets is not None:
            margins += self.offsets
        self.odds = np.exp(margins, out=margins)
        self.normalisers = self.odds + 1.0
        self.residuals = self.odds / self.normalisers
        if len(self.weights):
            self.residuals *= self.weights
        return float(np.log1p(self.odds).dot(self.summing_weights)), self.columns.dot(self.residuals)

    def hessian(self) -> np.ndarray:
        self.curvatures = self.residuals / self.normalisers
        scaled = self.columns * np.sqrt(self.curvatures)
        return scaled.dot(scaled.T)

    def uniform_hessian(self) -> np.ndarray:
        """Return the same for rows that all have the first one's curvature, which spares scaling them."""
        matrix = self.columns.dot(self.columns.T)
        matrix *= self.residuals.item(0) / self.normalisers.item(0)
        return matrix

    def bend(self, step: np.ndarray) -> np.ndarray:
        """Return the second-order change of the gradient along `step`. It must follow `hessian`.

        A row's third derivative is its curvature times 1 − 2q.
        """
        moves = step.dot(self.columns)
        return self.columns.dot((np.reciprocal(self.normalisers) - 0.5) * self.curvatures * moves * moves)

    def is_saturated(self) -> bool:
        odds = self.odds
        return not SATURATED <= odds.item(odds.argmin()) <= odds.item(odds.argmax()) <= 1 / SATURATED

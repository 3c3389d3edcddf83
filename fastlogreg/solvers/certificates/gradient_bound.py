"""The certificate of a two-class model from its gradient alone, under a pure L2 penalty on every feature.

It is that of `linearised.py` for a step δ = −g₀ / Σᵢ Dᵢ in the intercept alone, where g₀ is the intercept's
gradient. The dual point q = p + δ·D has a loss gap of at most g₀² / Σᵢ Dᵢ. Its gradient in the features is
u = g − g₀·x̄, where x̄ is the curvature-weighted mean row. That would take a pass, but no mean is longer than
the longest row. So with s = g + l2·w and the norm |v|² = Σⱼ vⱼ² / l2ⱼ,

    gap ≤ g₀² / Σᵢ Dᵢ + ½·(|s| + |g₀|·maxᵢ|xᵢ|)².
"""

import numpy as np

from fastlogreg.objective.memory_loss import MemoryLoss
from fastlogreg.objective.penalty import Penalty
from fastlogreg.solvers.certificates.bound import SELF_CONCORDANCE_RADIUS


class GradientBound:
    def __init__(self, loss: MemoryLoss, penalty: Penalty) -> None:
        self.applies = penalty.is_ridge
        self.longest_row = (
            float(np.sqrt(loss.row_norms(penalty.inverse_l2[:-1]).max())) if self.applies else np.inf
        )

    def gap(self, squared_norm: float, of_intercept: float, total_curvature: float) -> float:
        """Return the bound, given |s|², g₀ and Σᵢ Dᵢ."""
        if not (self.applies and abs(of_intercept) < SELF_CONCORDANCE_RADIUS * total_curvature):
            return np.inf
        norm = float(np.sqrt(squared_norm)) + abs(of_intercept) * self.longest_row
        return of_intercept**2 / total_curvature + norm * norm / 2

"""How close to the optimum a fit must come, and how close it aims."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fastlogreg.kernels.arguments import ROUND_OFF

# A gap of g in the objective leaves each coefficient within √(2g) of its standard errors.
STANDARD_ERROR_GAP = 0.05**2 / 2


@dataclass(frozen=True)
class Stop:
    """The *gap* is the objective less its optimum."""

    relative_gap: float
    max_iter: int
    # A fit also aims for a gap below this, but meeting `relative_gap` is success.
    absolute_gap: float = np.inf
    # Whether the gap needs a certificate. An estimate will do for a fit that only starts another.
    certified: bool = True
    # Whether the fit also aims for round-off.
    to_round_off: bool = False

    def within_standard_errors(self, mean_weight: float) -> "Stop":
        """Also aim for 0.05 standard errors. Small weights must not loosen it: their errors mean nothing."""
        return replace(self, absolute_gap=STANDARD_ERROR_GAP * min(1, mean_weight))

    def down_to_round_off(self) -> "Stop":
        return Stop(self.relative_gap, self.max_iter, self.absolute_gap, self.certified, to_round_off=True)

    def required_gap(self, value: Any) -> Any:
        """Return the gap that counts as converged, where the objective has this value."""
        return max(self.relative_gap, ROUND_OFF) * value

    def target_gap(self, value: float) -> float:
        """Return the gap to aim for while steps still make progress."""
        if self.to_round_off:
            return ROUND_OFF * value
        return max(min(self.relative_gap * value, self.absolute_gap), ROUND_OFF * value)

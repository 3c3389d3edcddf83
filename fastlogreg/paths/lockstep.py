"""L-BFGS steps for two-class models with different targets on one X, which share every pass.

A step that raises the objective is shortened, and there is no other line search. The certificate is that of
`solvers/certificates/gradient_bound.py`. This only ever saves time: the driver finishes any other model.

The models move in coordinates that suit the data: `shared_basis.py` for tall dense data, and
`span_coordinates.py` for wide sparse data.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastlogreg.solvers.methods.lbfgs import ROUGH_NOISE
from fastlogreg.solvers.methods.line_search import DEEPEST_CUT
from fastlogreg.solvers.subproblem.lbfgs_memory import LbfgsMemory
from fastlogreg.solvers.tolerance import Stop

MOST_STEPS = 60
# A model stops after this many steps in a row that raise its objective.
MOST_FAILURES = 4
# A model without a finite bound stops once its estimated gap is this fraction of the allowed gap.
CLOSE_ENOUGH = 1e-2
# One with a finite bound goes on for a certificate, but gives up at this fraction.
FURTHEST = 1e-8


class Measurement(NamedTuple):
    """One model at one point."""

    value: float  # of the objective
    gradient: np.ndarray
    gap: float  # the bound, which may be infinite
    precondition: Callable[[np.ndarray], np.ndarray]  # multiplies by about the inverse Hessian


@dataclass
class Descent:
    """One model's progress."""

    number: int  # of its target
    stop: Stop
    position: np.ndarray
    memory: LbfgsMemory
    step: np.ndarray | None = None  # to the point that the next pass measures, unless that is `position`
    here: Measurement | None = None
    n_steps: int = 0
    n_failures: int = 0

    @property
    def trial(self) -> np.ndarray:
        return self.position if self.step is None else self.position + self.step

    @property
    def is_within_tolerance(self) -> bool:
        return self.here is not None and self.here.gap <= self.stop.target_gap(self.here.value) < np.inf

    def forget_measurement(self) -> None:
        """Have the next pass measure `position` again."""
        self.step = self.here = None
        self.n_failures = 0

    def goes_on(self, there: Measurement) -> bool:
        """Take in the measurement at `trial`. Return whether there is a new `trial`."""
        if self.here and self.step is not None:
            if not there.value <= self.here.value * (1 + ROUGH_NOISE):
                self.step *= DEEPEST_CUT
                self.n_failures += 1
                return self.n_failures < MOST_FAILURES
            self.memory.add(self.step, there.gradient - self.here.gradient)
            self.position = self.trial
            self.n_steps += 1
            self.n_failures = 0
        self.here = there
        if self.is_within_tolerance or self.n_steps >= min(MOST_STEPS, self.stop.max_iter):
            return False
        self.step = self.next_step(there)
        estimated_gap = -self.memory.inner(self.step, there.gradient)
        return estimated_gap > self.stop.target_gap(there.value) * (
            FURTHEST if there.gap < np.inf else CLOSE_ENOUGH
        )

    def next_step(self, here: Measurement) -> np.ndarray:
        memory = self.memory
        scale = 1.0
        if memory.pairs:
            change = memory.pairs[-1][1]
            scale = memory.curvatures[-1] / (memory.inner(change, here.precondition(change)) or 1)
        return memory.step(here.gradient, lambda vector: scale * here.precondition(vector))


def descend(
    measure: Callable[[list[Descent]], list[Measurement]], moving: list[Descent], fewest: int = 1
) -> None:
    """Make passes while at least `fewest` models move. `measure` evaluates each one's `trial` in one pass."""
    with np.errstate(all="ignore"):  # a step may overflow, and is then shortened
        while len(moving) >= fewest:
            moving = [
                descent
                for descent, there in zip(moving, measure(moving), strict=True)
                if descent.goes_on(there)
            ]

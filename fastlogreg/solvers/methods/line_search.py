"""The search along a step, which all the methods that propose a direction share.

It backtracks until Armijo's condition holds: f(w + t·d) ≤ f(w) + c·t·Δ, where Δ is the step's first-order
change of the objective. It can also lengthen a step, since Newton steps fall short on the loss's exponential
tails.
"""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from fastlogreg.objective.penalised_loss import Point, smooth_gradient
from fastlogreg.objective.penalty import Penalty
from fastlogreg.objective.vectors import inner
from fastlogreg.solvers.methods.protocol import Run, Start, Task, first_point
from fastlogreg.solvers.tolerance import ROUND_OFF

# Armijo's c.
SUFFICIENT_DECREASE = 1e-4
MOST_TRIALS = 45
# Backtracking shortens a step to between these fractions of itself.
DEEPEST_CUT = 0.3
SHALLOWEST_CUT = 0.5
# On an exponential tail a Newton step leaves 1/e of the directional derivative, and on a quadratic none.
TAIL_DERIVATIVE = 0.3
LONGEST_STEP = 64
# A shortened step that leaves this fraction of the derivative has stopped short of whatever blocked it.
UNCHANGED_DERIVATIVE = 0.9
# A decrease below this fraction of the objective is stagnation.
STAGNATION = 100 * ROUND_OFF


class Tangent(NamedTuple):
    """The objective and its derivative at some length along a step."""

    length: float
    value: float
    derivative: float

    def meets(self, other: "Tangent") -> float:
        """Return the length at which the two tangents cross."""
        if not other.derivative > self.derivative:
            return np.inf
        height = other.value - self.value - other.derivative * (other.length - self.length)
        return self.length + height / (self.derivative - other.derivative)


class LineSearch:
    """The objective along one step. `noise` is the round-off in its value, beyond that of any sum."""

    def __init__(
        self,
        evaluate: Callable[[np.ndarray], Point],
        penalty: Penalty,
        start: Point,
        step: np.ndarray,
        noise: float = 0.0,
        steep_derivative: float = TAIL_DERIVATIVE,
    ) -> None:
        """A step is lengthened if it leaves more than `steep_derivative` of the derivative along it."""
        self.steep_derivative = steep_derivative
        self.evaluate = evaluate
        self.penalty = penalty
        self.start = start
        self.step = step
        self.noise = noise + ROUND_OFF * start.value
        self.predicted = inner(smooth_gradient(start, penalty), step)
        if not penalty.is_smooth:
            self.predicted += penalty.l1_change(start.coef, step)
        self.was_cut = False

    def at(self, length: float) -> Point:
        return self.evaluate(self.penalty.clip(self.start.coef + length * self.step))

    def derivative(self, point: Point) -> float:
        gradient = smooth_gradient(point, self.penalty)
        if not self.penalty.is_smooth:
            gradient += self.penalty.l1 * np.sign(np.where(point.coef == 0, self.step, point.coef))
        return inner(gradient, self.step)

    def is_sufficient(self, point: Point, length: float) -> bool:
        return point.value - self.start.value <= SUFFICIENT_DECREASE * length * self.predicted + self.noise

    def run(self) -> Point | None:
        """Return a point that is lower than the start, or None if the step leads to none."""
        if not self.predicted < self.noise or not self.step.any():
            return None
        point = self.at(1.0)
        if self.is_sufficient(point, 1.0):
            return self.lengthened(point)
        self.was_cut = True
        length = 1.0
        for attempt in range(MOST_TRIALS):
            far = Tangent(length, point.value, self.derivative(point))
            linear_change = self.predicted * length
            parabola = -linear_change / (2 * (point.value - self.start.value - linear_change))
            cut = min(parabola, SHALLOWEST_CUT) if parabola > DEEPEST_CUT else DEEPEST_CUT
            # The cuts deepen, since a step from rows without curvature can be too long by any factor.
            length *= cut ** (1 + attempt // 3)
            point = self.at(length)
            if self.is_sufficient(point, length):
                return self.up_to_the_wall(point, length, far)
        return None

    def lengthened(self, point: Point) -> Point:
        """Double a whole step while the objective goes on falling."""
        length = 1
        steep_enough = self.steep_derivative * self.predicted
        while length < LONGEST_STEP and self.derivative(point) < steep_enough:
            length *= 2
            steep_enough = 0.0
            further = self.at(length)
            # Where round-off hides the objective's change, the derivative still shows an overshoot.
            allowance = self.noise if self.derivative(further) <= 0 else -self.noise
            if not further.value <= point.value + allowance:
                break
            point = further
        return point

    def up_to_the_wall(self, point: Point, length: float, far: Tangent) -> Point:
        """Go as far as the row that cut the step short.

        A row with a huge value has no curvature until a step all but reaches it. The next Hessian must see
        it.
        """
        near = Tangent(length, point.value, self.derivative(point))
        for _ in range(MOST_TRIALS):
            length = near.meets(far)
            if (
                near.derivative > UNCHANGED_DERIVATIVE * self.predicted
                or not near.length < length < far.length
            ):
                break
            trial = self.at(length)
            tangent = Tangent(length, trial.value, self.derivative(trial))
            if self.is_sufficient(trial, length) and trial.value <= point.value + self.noise:
                point = trial
                near = tangent
            else:
                far = tangent
        return point


class LineSearchRun(Run):
    """A method whose iteration is a search along the step that its last assessment found."""

    point: Point
    step: np.ndarray
    noise = 0.0  # for `LineSearch`
    steep_derivative = TAIL_DERIVATIVE  # likewise
    with_matrix = False  # whether each point should bring its Hessian's matrix along

    def __init__(self, task: Task, start: Start, most_cuts: float = np.inf) -> None:
        """The method gives up once `most_cuts` steps have been cut short among saturated rows."""
        self.objective = task.objective
        self.loss, self.penalty = task.objective
        self.certified = task.stop.certified
        self.cuts_left = most_cuts
        self.move_to(first_point(task.objective, start, self.with_matrix))

    def move_to(self, point: Point) -> None:
        self.point = point
        self.coef = point.coef
        self.value = point.value
        self.saturated = point.loss.saturated

    @abstractmethod
    def recover(self) -> bool:
        """After a step has failed, prepare a more careful one. Return whether there is one."""

    def advance(self, most_iterations: int) -> list[float]:
        evaluate = partial(self.objective.evaluate, with_matrix=self.with_matrix)
        search = LineSearch(evaluate, self.penalty, self.point, self.step, self.noise, self.steep_derivative)
        found = search.run()
        if found is None:
            self.exhausted |= not self.recover()
            return []
        self.stagnant = self.value - found.value <= STAGNATION * self.value
        if search.was_cut and found.loss.saturated:
            self.cuts_left -= 1
            self.exhausted |= self.cuts_left <= 0
        self.move_to(found)
        return [found.value]


def cancellation_noise(coef: np.ndarray, diagonal: np.ndarray, mean_weight: float) -> float:
    """Return the objective's round-off from margins whose terms cancel, given the Hessian's diagonal."""
    return 4 * float(np.finfo(float).eps) * inner(np.abs(coef), np.sqrt(diagonal * mean_weight))

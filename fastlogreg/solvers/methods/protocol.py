"""What the driver asks of a method."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from fastlogreg.objective.penalised_loss import Objective, Point
from fastlogreg.solvers.certificates.bound import Certificate
from fastlogreg.solvers.outcome import Result
from fastlogreg.solvers.tolerance import Stop

# Where a method begins: at an evaluated point, at coefficients, or at the null model.
Start = Point | np.ndarray | None


class Task(NamedTuple):
    objective: Objective
    stop: Stop
    # The driver, for a method that needs to minimise over some of the columns.
    solve_restricted: Callable[[Objective, np.ndarray, Stop], Result]


class Assessment(NamedTuple):
    """A method's view of its current iterate."""

    estimated_gap: float = np.inf  # not a bound; zero from a method that only knows that it is close enough
    step: np.ndarray | None = None  # a last step, for a fit that ends on the estimate
    certificate: Certificate | None = None


class Run(ABC):
    """The state of one method on one task. The driver calls `assess` and `advance` in turn."""

    name: str  # as `solver_` reports it
    coef: np.ndarray
    value: float  # of the objective at `coef`
    point: Point | None = None  # the whole evaluation there, if the method makes one
    saturated = True  # False if it is known that no row is
    exhausted = False  # whether the method has given up, so that the next should take over
    stagnant = False  # whether its steps now change the objective by no more than round-off

    def handed_over(self) -> Start:
        """Return where the next method begins."""
        return self.point or self.coef

    @abstractmethod
    def assess(self, allowed_gap: float, is_last: bool) -> Assessment:
        """Estimate the gap, and seek a certificate if that looks small enough or no iteration is left.

        A Newton method does most of its work here, since its step is its estimate. It may also give up here.
        """

    @abstractmethod
    def advance(self, most_iterations: int) -> list[float]:
        """Iterate, usually once. Return the objective after each iteration; there may have been none."""


class Method(Protocol):
    """The settings of a method, as a frozen record."""

    def begin(self, task: Task, start: Start) -> Run: ...


def first_point(objective: Objective, start: Start, with_matrix: bool = False) -> Point:
    return start if isinstance(start, Point) else objective.first_point(start, with_matrix)

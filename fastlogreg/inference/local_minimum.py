"""Newton's method for a criterion that need not be convex, with some directions held still.

With the gradient g and the Hessian Q·diag(λ)·Qᵀ over the free directions, the step is −Q·diag(1/|λ|)·Qᵀ·g.
Its length along each eigenvector is limited, and it is halved until the criterion falls. At a saddle point,
where g vanishes, the step follows the eigenvector of the most negative λ.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastlogreg.inference.criteria import Criterion, Expansion
from fastlogreg.inference.whitening import Whitening
from fastlogreg.kernels.arguments import LEAST_CURVATURE, ROUND_OFF
from fastlogreg.solvers.outcome import Status

# Along each eigenvector, a step changes the log-odds by about this at most, or else by the length of θ.
LONGEST_MOVE = 4.0
# A last step is taken unchecked if it changes the log-odds by less than about this.
SHORT_MOVE = 0.25
# A step must achieve this fraction of the decrease that the gradient predicts.
SUFFICIENT_DECREASE = 1e-2
# After this many halvings, a step is too short to matter.
MOST_HALVINGS = 40
# A negative eigenvalue below this fraction of the largest in size may be round-off.
NEGLIGIBLE_CURVATURE = 1e-7


class Goal(NamedTuple):
    """Each function gives a gap to the minimum, from the criterion's value."""

    target_gap: Callable[[float], float]  # at which to stop
    required_gap: Callable[[float], float]  # which will do if no more steps can be taken
    max_iter: int


class Minimum(NamedTuple):
    """Holds the end of a descent. All but `theta` are from before its last, tiny step."""

    theta: np.ndarray
    value: float
    gradient: np.ndarray
    hessian: np.ndarray
    status: Status


def descend(
    criterion: Criterion,
    space: Whitening,
    point: Expansion,
    goal: Goal,
    free: np.ndarray | None = None,
    on_step: Callable[[float], None] | None = None,
) -> Minimum:
    """Go from `point` to a local minimum, along the orthonormal columns of `free` if it is given."""
    n_steps = 0
    while np.isfinite(point.value):
        gradient, hessian = point.derivatives()
        longest = LONGEST_MOVE * space.unit_length + float(np.linalg.norm(point.theta))
        step, downhill = newton_step(gradient, hessian, free, longest)
        gap = -float(gradient @ step) / 2
        following = None
        may_step = n_steps < goal.max_iter
        if may_step and gap > goal.target_gap(point.value):
            following = line_search(criterion, space, point, step, 2 * gap)
        if following is None and downhill is not None:
            following = line_search(criterion, space, point, space.unit_length * downhill, 0)
        if following is None and gap <= goal.required_gap(point.value):
            # Along a flat direction, a step can be long although it gains nothing.
            is_short = np.linalg.norm(step) <= SHORT_MOVE * space.unit_length
            theta = point.theta + step if is_short else point.theta
            return Minimum(theta, point.value, gradient, hessian, Status.CONVERGED)
        if following is None or not may_step:
            status = Status.STALLED if may_step else Status.OUT_OF_ITERATIONS
            return Minimum(point.theta, point.value, gradient, hessian, status)
        point = following
        n_steps += 1
        if on_step:
            on_step(point.value)
    return Minimum(point.theta, np.inf, np.zeros(space.rank), np.eye(space.rank), Status.STALLED)


def newton_step(
    gradient: np.ndarray, hessian: np.ndarray, free: np.ndarray | None, longest: float
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the step, and a unit direction of negative curvature if there is one."""
    eigenvalues, directions = np.linalg.eigh(hessian if free is None else free.T @ hessian @ free)
    if free is not None:
        directions = free @ directions
    largest = np.abs(eigenvalues).max(initial=LEAST_CURVATURE)
    components = gradient @ directions
    lengths = -components / np.maximum(np.abs(eigenvalues), ROUND_OFF * largest)
    step = directions @ np.clip(lengths, -longest, longest)
    if eigenvalues.min(initial=0) >= -NEGLIGIBLE_CURVATURE * largest:
        return step, None
    return step, -np.copysign(1, components[0]) * directions[:, 0]


def line_search(
    criterion: Criterion, space: Whitening, point: Expansion, step: np.ndarray, predicted_decrease: float
) -> Expansion | None:
    """Return the first point that is low enough as the step is halved, or None if there is none."""
    for n_halvings in range(MOST_HALVINGS):
        fraction = 0.5**n_halvings
        trial = criterion(space, point.theta + fraction * step)
        if trial.value < point.value - SUFFICIENT_DECREASE * fraction * predicted_decrease:
            return trial
    return None

"""Firth's bias-reduced estimates, which maximise log-likelihood + ½·log det(Fisher information)."""

from operator import attrgetter

import numpy as np

from fastlogreg.inference.criteria import Expansion, FirthPoint, firth_criterion
from fastlogreg.inference.information import FURTHEST, Information
from fastlogreg.inference.inverse import invert
from fastlogreg.inference.local_minimum import Goal, descend
from fastlogreg.inference.whitening import Whitening
from fastlogreg.kernels.arguments import ROUND_OFF
from fastlogreg.objective.memory_loss import MemoryLoss
from fastlogreg.objective.penalised_loss import Objective
from fastlogreg.objective.penalty import Penalty
from fastlogreg.solvers.certificates.precision import cancelling_coefficients
from fastlogreg.solvers.driver import solve
from fastlogreg.solvers.outcome import History, Result, Status
from fastlogreg.solvers.plan import Request
from fastlogreg.solvers.tolerance import STANDARD_ERROR_GAP, Stop

# The ordinary fit is only a start. Few iterations keep it from following separated rows far out.
ROUGH_FIT = Stop(relative_gap=1e-6, max_iter=6, certified=False)
# The gap is estimated and not bounded, so a fit aims for this fraction of the one that it needs.
GAP_MARGIN = 1e-4
# The criterion is convex wherever each row's log-odds have a variance below 2. From this one, it is in doubt.
DOUBTFUL_VARIANCE = 1.0
# Other starts are tried up to this many rows × coefficients², at which a descent takes tens of milliseconds.
RESTART_WORK = 2**20


def fit_firth(loss: MemoryLoss, start: np.ndarray | None, stop: Stop, history: History) -> Result:
    """Descend to a local minimum of Firth's criterion, from `start` or else from a rough ordinary fit."""
    space = Whitening(loss)
    unpenalised = Objective.of(loss, Penalty.on_features(loss.n_features, 0.0, 0.0))
    if start is None:
        start = solve(unpenalised, None, ROUGH_FIT, Request()).coef
    point = first_point(space, start)
    history.record([point.value])
    goal = goal_of(stop)
    found = descend(firth_criterion, space, point, goal, on_step=lambda value: history.record([value]))
    if found.status is Status.CONVERGED and is_worth_restarting(space, found.theta):
        other = descend(firth_criterion, space, firth_criterion(space, np.zeros(space.rank)), goal)
        if other.status is Status.CONVERGED and other.value < found.value - goal.target_gap(found.value):
            found = other
            history.record([found.value])
    coef = space.coefficients(found.theta)
    cancelling = cancelling_coefficients(unpenalised, coef, stop.relative_gap)
    if cancelling is not None:
        return Result(coef, found.value, Status.UNREPRESENTABLE, "newton", culprits=(cancelling,))
    return Result(coef, found.value, found.status, "newton")


def first_point(space: Whitening, start: np.ndarray) -> Expansion:
    """Evaluate `start`, or zero if that is better, as it is when `start` lies far out on separated rows."""
    point = firth_criterion(space, space.coordinates(start))
    zero = np.zeros(space.rank)
    # The penalty is never negative, so the loss alone is a lower bound that spares a Gram matrix.
    if point.value <= space.loss.evaluate(space.coefficients(zero)).value:
        return point
    return min(firth_criterion(space, zero), point, key=attrgetter("value"))


def is_worth_restarting(space: Whitening, theta: np.ndarray) -> bool:
    """Return whether there may be other local minima than `theta`, and it is cheap to look for them."""
    if space.loss.n_rows * space.rank**2 > RESTART_WORK:
        return False
    return bool(FirthPoint(space, theta).variances.max() > DOUBTFUL_VARIANCE)


def goal_of(stop: Stop) -> Goal:
    """Return the goal of a fit with this tolerance."""

    def target_gap(value: float) -> float:
        return max(GAP_MARGIN * min(stop.required_gap(value), STANDARD_ERROR_GAP), ROUND_OFF * value)

    return Goal(target_gap, stop.required_gap, stop.max_iter)


def firth_information(space: Whitening, coef: np.ndarray) -> Information:
    """Invert the augmented information at `coef`, or raise ValueError if that is not Firth's estimate."""
    point = FirthPoint(space, space.coordinates(coef))
    if np.isfinite(point.value):
        gradient, _ = point.derivatives()
        augmented = point.augmented_information()
        if gradient @ np.linalg.solve(space.matrix(augmented), gradient) <= FURTHEST**2:
            inverse = invert(space.terms, augmented)
            reasons = np.where(inverse.is_undetermined, "aliased", "").astype(object)
            return Information(point.at.value, inverse, reasons, space.rank)
    raise ValueError(
        "The model is not at Firth's optimum on this data, so standard errors would be invalid. Pass the "
        "same X, y, sample_weight, offset and trials as to `fit`. If you did, fit again, and raise max_iter "
        "if that fit does not converge."
    )

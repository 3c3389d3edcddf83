"""Newton's method for one batch's loss, plus a quadratic for the earlier rows, plus the penalty."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from fastlogreg.objective.interface import Evaluation, Loss
from fastlogreg.objective.penalised_loss import Point, smooth_gradient
from fastlogreg.objective.penalty import Penalty
from fastlogreg.objective.vectors import inner
from fastlogreg.solvers.certificates.bound import SELF_CONCORDANCE_RADIUS, is_within_radius
from fastlogreg.solvers.methods.line_search import LineSearch
from fastlogreg.solvers.subproblem.cholesky import solve_factored, with_ridge
from fastlogreg.solvers.subproblem.explicit import solve_explicitly
from fastlogreg.solvers.subproblem.lbfgs_memory import MOST_PAIRS, LbfgsMemory

# A batch that has not converged after this many Newton steps is accepted as it stands.
MAX_NEWTON_STEPS = 30
# From this many coefficients, a Hessian costs enough passes to be worth reusing for L-BFGS steps.
MIN_LBFGS_COEFFICIENTS = 300
# An L-BFGS step may be this many times shorter than the Newton step.
LBFGS_STEP_MARGIN = 3


class Prior(NamedTuple):
    """The quadratic that stands for the earlier rows, as its value, gradient and Hessian at `coef`."""

    coef: np.ndarray
    value: float  # any that keeps the objective positive, and about as large as the loss that it stands for
    gradient: np.ndarray
    hessian: np.ndarray

    def gradient_at(self, coef: np.ndarray) -> np.ndarray:
        return self.gradient + matvec(self.hessian, coef - self.coef)


class BatchSolution(NamedTuple):
    """Holds the new coefficients, and the batch's own gradient and Hessian there."""

    coef: np.ndarray
    gradient: np.ndarray
    hessian: np.ndarray


class BatchProblem(NamedTuple):
    loss: Loss
    prior: Prior
    penalty: Penalty
    n_terms: float  # in a sample of the batch's Hessian

    def point(self, coef: np.ndarray, evaluation: Evaluation) -> Point:
        """Return the whole objective at `coef`, given the batch's loss there."""
        prior = self.prior
        prior_gradient = prior.gradient_at(coef)
        prior_value = prior.value + inner(coef - prior.coef, prior.gradient + prior_gradient) / 2
        value = evaluation.value + prior_value + self.penalty.value(coef)
        return Point(coef, value, evaluation._replace(gradient=evaluation.gradient + prior_gradient))

    def evaluate(self, coef: np.ndarray) -> Point:
        return self.point(coef, self.loss.evaluate(coef))

    def solve(self, point: Point, hessian: np.ndarray, in_one_step: bool) -> BatchSolution | None:
        """Minimise from `point`, where the batch has this Hessian.

        With `in_one_step`, the batch is supposed to have no outliers, and None means that it needs more.
        """
        loss, prior, penalty, n_terms = self
        uses_lbfgs = penalty.is_smooth and point.coef.size >= MIN_LBFGS_COEFFICIENTS
        for steps_left in range(MAX_NEWTON_STEPS, -1, -1):
            matrix = with_ridge(hessian + prior.hessian, penalty)
            step, decrease, _, factor = solve_explicitly(
                matrix, smooth_gradient(point, penalty), point.coef, penalty, loss.is_compiled
            )
            gradient = point.loss.gradient - prior.gradient_at(point.coef)
            if is_final_step(loss, point, step, decrease, assume_no_outliers=in_one_step):
                # The final step is not evaluated, so the batch's gradient is carried along it by the Hessian.
                return BatchSolution(
                    penalty.clip(point.coef + step), gradient + matvec(hessian, step), hessian
                )
            if in_one_step:
                return None
            if (
                not steps_left
                or (next_point := LineSearch(self.evaluate, penalty, point, step).run()) is None
            ):
                break
            if uses_lbfgs and factor:
                solve = partial(solve_factored, factor[0])
                next_point = continue_with_lbfgs(loss, self.evaluate, penalty, solve, point, next_point)
            point = next_point
            hessian = point.loss.hessian.matrix(n_terms)
        # The point is taken for the minimum, or the next batch would follow its gradient without limit.
        unsolved = penalty.min_norm_subgradient(point.coef, point.loss.gradient)
        return BatchSolution(point.coef, gradient - unsolved, hessian)


def continue_with_lbfgs(
    loss: Loss,
    evaluate: Callable[[np.ndarray], Point],
    penalty: Penalty,
    solve: Callable[[np.ndarray], np.ndarray],
    previous: Point,
    point: Point,
) -> Point:
    """Take L-BFGS steps from `point`, until the next Newton step is likely to be the final one.

    `solve` applies the inverse of the Hessian at `previous`, which is the initial matrix of L-BFGS.
    """
    memory = LbfgsMemory()
    for _ in range(MOST_PAIRS):
        gradient = smooth_gradient(point, penalty)
        coef_change = (point.coef - previous.coef).ravel()
        gradient_change = (gradient - smooth_gradient(previous, penalty)).ravel()
        if not memory.add(coef_change, gradient_change):
            break
        step = memory.step(gradient.ravel(), solve).reshape(gradient.shape)
        decrease = -inner(step, gradient)
        if is_final_step(loss, point, LBFGS_STEP_MARGIN * step, decrease, assume_no_outliers=False):
            break
        if (next_point := LineSearch(evaluate, penalty, point, step).run()) is None:
            break
        previous = point
        point = next_point
    return point


def is_final_step(
    loss: Loss, point: Point, step: np.ndarray, decrease: float, assume_no_outliers: bool
) -> bool:
    """Return whether the predicted decrease is within sampling noise, and the step needs no line search."""
    if not decrease <= step.size * loss.mean_weight:
        return False
    # Only an outlier is extreme in all its columns at once, so the 2-norm can stand in for the 1-norm.
    if assume_no_outliers and np.linalg.norm(step * loss.column_bounds) <= SELF_CONCORDANCE_RADIUS:
        return True
    return is_within_radius(loss, point.loss.hessian, step)


def matvec(matrix: np.ndarray, coef: np.ndarray) -> np.ndarray:
    """Multiply the flattened coefficients by `matrix`, and return the product in their shape."""
    return (matrix @ coef.ravel()).reshape(coef.shape)

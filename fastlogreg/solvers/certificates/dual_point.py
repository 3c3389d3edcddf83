"""The certificate of dual coordinate ascent, which keeps probabilities q for every row.

The loss gap is computed outright. With zᵢ the margins, KL(qᵢ ‖ pᵢ) = lossᵢ − entropy(qᵢ) − (qᵢ − yᵢ)ᵀzᵢ. So
this bound needs no quadratic model. Only the gradient in the exact columns must first be made optimal, by the
smallest change of q in the metric of its curvature: q ← q + D·X·d, for a Newton step d in those columns.
"""

from typing import NamedTuple

import numpy as np

from fastlogreg.kernels.tasks import by_columns
from fastlogreg.objective.accurate_gradient import accurate_gradient_of
from fastlogreg.objective.memory_loss import MemoryHessian, MemoryLoss
from fastlogreg.objective.penalised_loss import Objective
from fastlogreg.objective.penalty import Penalty
from fastlogreg.solvers.certificates.bound import Certificate, is_within_radius
from fastlogreg.solvers.certificates.exact_columns import ExactBlock
from fastlogreg.solvers.certificates.penalty_gap import feasible_gap, feasible_scale, gradient_if_optimal
from fastlogreg.solvers.subproblem.cholesky import with_ridge
from fastlogreg.solvers.subproblem.explicit import solve_explicitly
from fastlogreg.solvers.tolerance import ROUND_OFF

# From within the allowed gap, this many Newton steps make the intercept right to far more digits than the
# rest.
INTERCEPT_STEPS = 2
NO_FEATURES = np.empty(0, np.intp)


class CertifiedPoint(NamedTuple):
    coef: np.ndarray
    value: float  # of the objective
    certificate: Certificate | None


def entropies(probabilities: np.ndarray) -> np.ndarray:
    """Return the entropy of each row, from outputs × rows of probabilities."""
    if len(probabilities) == 1:
        probabilities = np.vstack([probabilities, 1 - probabilities])
    return -np.einsum("ki,ki->i", probabilities, np.log(probabilities + np.finfo(float).tiny))


def best_intercept_change(loss: MemoryLoss, log_odds: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the change of intercept that minimises the loss, and the loss there."""
    alone = loss.columns(NO_FEATURES).offset_by(log_odds)
    unpenalised = Penalty.on_features(0, 0, 0)
    change = np.zeros((loss.n_outputs, 1))
    here = alone.evaluate(change)
    matrix = with_ridge(here.hessian.matrix(), unpenalised)
    for _ in range(INTERCEPT_STEPS):
        trial = change + solve_explicitly(matrix, here.gradient, change, unpenalised, loss.is_compiled).step
        there = alone.evaluate(trial)
        if not there.value <= here.value:
            break
        here = there
        change = trial
    return change, here.value


def corrected(
    objective: Objective, exact: np.ndarray, coef: np.ndarray, value: float, probabilities: np.ndarray
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return probabilities whose gradient is optimal in the exact columns, and coefficients that go with it.

    Return None if there are none nearby, as when an unpenalised column separates some rows.
    """
    loss, penalty = objective
    assert isinstance(loss, MemoryLoss)
    narrow = loss.columns(exact)
    is_binary = loss.n_outputs == 1
    hessian = MemoryHessian(
        narrow, loss.weighted(probabilities * (1 - probabilities)) if is_binary else probabilities
    )
    block = ExactBlock(objective, exact, hessian, value)
    coef = coef.copy("K")
    for _ in range(2 if len(exact) else 1):  # columns in large units magnify the first step's round-off
        residuals = probabilities - loss.outcomes()
        gradient = (
            accurate_gradient_of(narrow, residuals)
            if block.is_nearly_singular
            else narrow.gradient_of(residuals)
        )
        solution = block.solve(coef[:, block.columns], gradient)
        if not solution.solved:
            return None
        if len(penalty.unpenalised_features) and not is_within_radius(narrow, hessian, solution.step):
            return None
        changes = hessian.residual_changes(solution.step)
        changes[:, np.flatnonzero(loss.target.weights == 0)] = 0
        probabilities = probabilities + changes
        coef[:, block.columns] += solution.step
    return (probabilities, coef) if 0 <= probabilities.min() <= probabilities.max() <= 1 else None


def dual_certificate(
    objective: Objective, coef: np.ndarray, probabilities: np.ndarray, exact: np.ndarray
) -> CertifiedPoint:
    """Improve the intercept of `coef`, and bound the gap there. `exact` includes all unpenalised features."""
    loss, penalty = objective
    assert isinstance(loss, MemoryLoss)
    log_odds = loss.log_odds(coef)
    intercept_change, loss_value = best_intercept_change(loss, log_odds)
    log_odds += intercept_change.T
    coef = coef.copy("K")
    coef[:, -1:] += intercept_change
    value = loss_value + penalty.value(coef)

    found = corrected(objective, exact, coef, value, np.ascontiguousarray(probabilities))
    if found is None:
        return CertifiedPoint(coef, value, None)
    probabilities, matching_coef = found
    outcomes = loss.outcomes()
    residuals = probabilities - outcomes
    gradient = gradient_if_optimal(penalty, matching_coef, loss.gradient_of(residuals), exact)
    scale = feasible_scale(penalty, gradient)
    gradient *= scale
    residuals *= scale

    def least_loss(
        outcomes: np.ndarray, residuals: np.ndarray, log_odds: np.ndarray, weights: np.ndarray
    ) -> float:
        return weights @ (entropies(outcomes + residuals) + np.einsum("ki,ki->i", residuals, log_odds))

    by_row = outcomes, residuals, log_odds.T, loss.weights
    loss_gap = loss_value - sum(by_columns(least_loss, *by_row, operations=30))
    gap = loss_gap + feasible_gap(penalty, coef, gradient) + ROUND_OFF * loss.class_totals.sum()
    return CertifiedPoint(coef, value, Certificate(gap, None, lambda _: residuals))

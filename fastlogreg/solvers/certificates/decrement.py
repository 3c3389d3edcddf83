"""The certificate of a Newton step d that was solved from a matrix H = XᵀDX.

The dual point is q = p + D·X·d, whose gradient is u = g + H·d. If d minimises the quadratic model, then u is
optimal for w + d, and the penalty gap at w is −gᵀd − dᵀHd − P(w + d) + P(w). The loss gap is at most the χ²
divergence, dᵀHd. Their sum is at most twice the model's decrease. Without L1 or bounds, that is the squared
Newton decrement gᵀH⁻¹g.

The argument needs q to be probabilities, which holds if d is within the self-concordance radius. It does not
need D to be the true curvature, only to be no larger. So H may also be a sum over some of the rows, or an
earlier Hessian that has been scaled down.

A damped or unfinished solve leaves u short of optimal. The shortfall is then added as a penalty gap, if every
feature has a penalty. Otherwise there is no certificate.
"""

from collections.abc import Callable

import numpy as np

from fastlogreg.objective.interface import HessianOperator
from fastlogreg.objective.penalised_loss import Objective
from fastlogreg.objective.penalty import Penalty
from fastlogreg.solvers.certificates.bound import (
    SELF_CONCORDANCE_RADIUS,
    Certificate,
    LinearisedDual,
    is_within_radius,
    move_bound,
)
from fastlogreg.solvers.certificates.penalty_gap import penalty_gap
from fastlogreg.solvers.subproblem.explicit import Solution

# An entry of a Gram matrix errs by up to this fraction of the root of its two diagonal entries.
GRAM_ERROR = 1e-13


def unsolved_gap(
    penalty: Penalty,
    coef: np.ndarray,
    value: float,
    gradient: np.ndarray,
    multiply: Callable[[np.ndarray], np.ndarray | None],
    diagonal: np.ndarray,
    solution: Solution,
) -> float:
    """Return what an inexact solution adds to the gap.

    `multiply` and `diagonal` are as in `NewtonSystem`. They and `gradient` include the L2 penalty.
    """
    if solution.is_exact():
        return 0.0
    step = solution.step
    if len(penalty.unpenalised_features) or (product := multiply(step)) is None:
        return np.inf
    moved = penalty.clip(coef + step)
    dual_gradient = gradient + product - penalty.l2 * moved
    norms = np.sqrt(diagonal)
    error = GRAM_ERROR * norms * np.sum(norms * np.abs(step))
    return max(penalty_gap(penalty, moved, dual_gradient + sign * error, value) for sign in (-1, 1))


def decrement_certificate(
    objective: Objective,
    coef: np.ndarray,
    solution: Solution,
    unsolved: float,
    hessian: HessianOperator | None,
    curvature_coef: np.ndarray | None,
    curvature_scale: float = 1.0,
) -> Certificate | None:
    """Return the certificate of a Newton step from `coef`, or None if it has none.

    `unsolved` is its `unsolved_gap`. The solution's matrix is `curvature_scale` times the Hessian at
    `curvature_coef`, or is from a sample of the rows if that is None. `hessian`, the one at `coef`, can
    measure the step's moves with a pass if the columns' bounds do not show them to be small.
    """
    step = solution.step
    if not unsolved < np.inf:
        return None
    if hessian is None:
        is_short = move_bound(objective.loss, step) <= SELF_CONCORDANCE_RADIUS
    else:
        is_short = is_within_radius(objective.loss, hessian, step)
    if not is_short:
        return None
    gap = 2 * solution.decrease + unsolved
    if curvature_coef is None:
        return Certificate(gap, None, None)
    # The true curvature is at most 1 / scale² times the matrix. Below twice, the step cannot overshoot.
    descends = curvature_scale**2 >= np.exp(-SELF_CONCORDANCE_RADIUS)
    return Certificate(
        gap, step if descends else None, LinearisedDual(coef, curvature_scale * step, curvature_coef)
    )

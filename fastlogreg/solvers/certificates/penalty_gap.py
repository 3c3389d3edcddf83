"""The penalty's part of the duality gap, P(w) + P*(−u) + uᵀw, where u is the dual point's gradient.

Under L2 it is Σⱼ (uⱼ + l2ⱼ·wⱼ)² / (2·l2ⱼ). Under L1 alone it is finite only if |uⱼ| ≤ l1ⱼ, so the dual point
is first scaled towards the labels by a factor θ ≤ 1. The dual objective is concave, and not negative at the
labels, so that adds at most (1 − θ)·f(w) to the gap.

Unpenalised columns are left out here. Each certificate must make their gradient vanish by other means.
"""

import numpy as np

from fastlogreg.kernels.tasks import by_columns
from fastlogreg.objective.penalty import Penalty, shrink
from fastlogreg.objective.vectors import inner
from fastlogreg.solvers.certificates.bound import Certificate


def is_limited(penalty: Penalty, gradient: np.ndarray) -> np.ndarray:
    """Mark the gradients that must stay within the L1 penalty, as neither L2 nor a bound holds them back."""
    return (penalty.l2 == 0) & np.isinf(np.where(gradient < 0, penalty.upper, penalty.lower))


def feasible_scale(penalty: Penalty, gradient: np.ndarray) -> float:
    """Return the largest θ that makes a dual point with this gradient feasible."""
    if penalty.is_smooth:
        return 1.0
    return 1 / max(1, np.max(by_columns(largest_l1_ratio, gradient, penalty, operations=8)))


def largest_l1_ratio(gradient: np.ndarray, penalty: Penalty) -> float:
    limited = is_limited(penalty, gradient) & (penalty.l1 > 0)
    return np.divide(np.abs(gradient), penalty.l1, out=np.zeros_like(gradient), where=limited).max()


def feasible_gap(penalty: Penalty, coef: np.ndarray, gradient: np.ndarray) -> float:
    """Return the penalty gap at `coef`, for a feasible dual point with this gradient."""
    return sum(by_columns(gap_of_columns, coef, gradient, penalty, operations=4 if penalty.is_smooth else 20))


def gap_of_columns(coef: np.ndarray, gradient: np.ndarray, penalty: Penalty) -> float:
    if penalty.is_smooth:
        residual = penalty.l2 * coef
        residual += gradient
        return float(np.einsum("kj,kj->j", residual, residual) @ penalty.inverse_l2) / 2
    # `best` attains the conjugate: it minimises P(v) + gradientᵀv.
    limited = is_limited(penalty, gradient)
    excess = shrink(-gradient, penalty.l1)
    far_bound = np.where(gradient < 0, penalty.upper, penalty.lower)
    best_without_l2 = np.where(limited | (excess == 0), 0, far_bound)
    best = penalty.clip(np.where(penalty.l2 > 0, excess * penalty.inverse_l2, best_without_l2))
    best = np.where(limited & (penalty.l1 == 0), coef, best)
    return inner(gradient, coef - best) + penalty.change(best, coef - best)


def penalty_gap(penalty: Penalty, coef: np.ndarray, gradient: np.ndarray, value: float) -> float:
    """Return the penalty gap, with the cost of scaling the dual point, where the objective has this value."""
    scale = feasible_scale(penalty, gradient)
    return feasible_gap(penalty, coef, gradient if scale == 1 else scale * gradient) + (1 - scale) * value


def gradient_if_optimal(
    penalty: Penalty, coef: np.ndarray, gradient: np.ndarray, features: np.ndarray
) -> np.ndarray:
    """Return the gradient as it would be if these features and the intercept were exactly optimal."""
    columns = np.append(features, -1)
    gradient = gradient.copy("K")
    gradient[:, columns] -= penalty.columns(features).min_norm_subgradient(
        coef[:, columns], gradient[:, columns]
    )
    return gradient


def extended(
    certificate: Certificate, penalty: Penalty, gradient: np.ndarray, covered: np.ndarray, value: float
) -> Certificate:
    """Extend a certificate for the features `covered` to all the others, whose coefficients are zero.

    `gradient` is that of the certificate's own dual point, in all columns. Those whose gradient is within
    their L1 penalty add nothing to the gap.
    """
    violates = (np.abs(gradient) > penalty.l1).any(axis=0)[:-1]
    violates[covered] = False
    gap = certificate.gap
    if violates.any():
        outside = np.flatnonzero(violates)
        their_gradient = gradient[:, np.append(outside, -1)]
        gap += penalty_gap(penalty.columns(outside), np.zeros_like(their_gradient), their_gradient, value)
    return Certificate(gap, None, certificate.residuals)

"""A bound on the distance from the optimal objective that needs no Hessian.

The dual point is the residuals as a step would change them to first order. The step is corrected so that
the free coefficients' slopes vanish, as they must for a feasible point. The loss's part of the gap is then a
Kullback–Leibler divergence, which the step's curvature bounds if it is a safe move.
"""

import numpy as np

from fastlogreg.solvers.newton import Point
from fastlogreg.solvers.penalty import Penalty, inner
from fastlogreg.solvers.quadratic import cholesky, solve_factored, with_ridge


def penalty_gap(penalty: Penalty, coef: np.ndarray, slope: np.ndarray, loss: float) -> float:
    """The penalised coefficients' part of the gap, where the dual point gives the loss this slope."""
    ridged = penalty.l2 > 0
    inverse = np.divide(1, penalty.l2, out=np.zeros(len(ridged)), where=ridged)
    if penalty.is_smooth:
        full_slope = slope + penalty.l2 * coef
        return inner(full_slope * inverse, full_slope) / 2

    # With L1 alone and no bound in the way, a slope beyond l1 is infeasible: scale the dual point down.
    far_bound = np.where(slope < 0, penalty.upper, penalty.lower)
    limited = ~ridged & np.isinf(far_bound)
    excess = np.divide(np.abs(slope), penalty.l1, out=np.zeros_like(slope), where=limited & (penalty.l1 > 0))
    scale = 1 / max(1, excess.max())
    slope = slope * scale
    pull = np.maximum(np.abs(slope) - penalty.l1, 0) * -np.sign(slope)
    best = np.where(ridged, pull * inverse, np.where(limited | (pull == 0), 0, far_bound))
    best = np.where(limited & (penalty.l1 == 0), coef, np.clip(best, penalty.lower, penalty.upper))
    gap = (
        inner(slope + penalty.l2 * (coef + best) / 2, coef - best)
        + ((np.abs(coef) - np.abs(best)) @ penalty.l1).sum()
    )
    return float(gap) + (1 - scale) * loss


def duality_gap(
    penalty: Penalty, point: Point, step: np.ndarray, slope: np.ndarray
) -> tuple[np.ndarray, float]:
    """The corrected step and the gap at `point`, given the quadratic model's slope after `step`."""
    curvature, free = point.at.curvature, penalty.free_features
    # A coefficient that its bound holds back needs no correction.
    pushed = (point.coef[:, free] <= penalty.lower[free]) & (slope[:, free] > 0)
    pushed |= (point.coef[:, free] >= penalty.upper[free]) & (slope[:, free] < 0)
    loose = np.column_stack([~pushed, np.ones(len(step), bool)])
    columns = np.append(free, -1)
    matrix = with_ridge(curvature.columns(free).matrix(), penalty.columns(free))[
        np.ix_(loose.ravel(), loose.ravel())
    ]
    block, correction = np.zeros(loose.shape), np.zeros_like(step)
    block[loose] = solve_factored(cholesky(matrix), -slope[:, columns][loose])
    correction[:, columns] = block
    step, slope = step + correction, slope + curvature.product(correction)
    slope[:, columns] = np.where(loose, 0, slope[:, columns])
    unmet = np.where(slope[:, free] < 0, penalty.upper[free], penalty.lower[free])
    if (np.isinf(unmet) & (slope[:, free] != 0)).any():
        return step, np.inf
    divergence = abs(inner(step, slope - point.at.gradient))
    return step, divergence + penalty_gap(penalty, point.coef, slope, point.at.loss)

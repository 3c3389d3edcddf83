"""The check that a model is at its optimum, and which terms the data leave undetermined there."""

from dataclasses import dataclass

import numpy as np

from fastlogreg.inference.inverse import Inverse, invert
from fastlogreg.inference.terms import Terms
from fastlogreg.objective.penalised_loss import Objective
from fastlogreg.objective.penalty import Penalty
from fastlogreg.solvers.certificates.bound import is_within_radius
from fastlogreg.solvers.certificates.separation import find_separation
from fastlogreg.solvers.tolerance import STANDARD_ERROR_GAP

# A model further than this many standard errors from the optimum is refused. Fits end within half of it.
FURTHEST = 0.1
# Each Newton step takes the rows on a tail about 1 further in log-odds, and never more than LONGEST_MOVE.
MOST_STEPS = 60
LONGEST_MOVE = 20


@dataclass(frozen=True)
class Information:
    loss_value: float
    inverse: Inverse
    reasons: np.ndarray  # for each term: "", "aliased" or "separated"
    rank: int


def information(terms: Terms, coef: np.ndarray, unit_weight: float) -> Information:
    """Invert the Hessian at `coef`, or refuse it if it is not the optimum.

    `unit_weight` is the weight that one observation carries. Separated rows tell nothing in the limit, so
    they are left out. If the Newton step is long, they may not have been reached yet, and it is taken on a
    copy.
    """
    loss = terms.loss
    objective = Objective(loss, Penalty.on_features(loss.n_features, 0, 0))
    moved = np.zeros_like(coef)

    def refuse_if_far(squared_distance: float) -> None:
        if not squared_distance <= FURTHEST**2 * unit_weight:
            raise ValueError(
                "The model is not at its optimum on this data, so standard errors would be invalid. Pass the "
                "same X, y, sample_weight, offset and trials as to `fit`. If you did, fit again with "
                "penalty=None, and raise max_iter if that fit does not converge."
            )

    for _ in range(MOST_STEPS):
        at = loss.evaluate(coef + moved, with_matrix=True)
        operator = at.hessian
        separation = None
        if at.saturated or moved.any():
            separation = find_separation(objective, coef + moved, STANDARD_ERROR_GAP * unit_weight)
        if separation:
            operator = loss.hessian_from(separation.contests.hessian_without_separated)
        gradient = at.gradient.ravel()
        inverse = invert(terms, operator)
        step = -inverse.solve(gradient).reshape(coef.shape)
        if moved.any():
            squared_distance = operator.project((moved + step).reshape(1, -1))[1][0, 0]
        else:
            squared_distance = inverse.squared_norm(gradient)
            refuse_if_far(squared_distance)
        if is_short := is_within_radius(loss, operator, step):
            break
        moved += step * min(1, LONGEST_MOVE / operator.largest_move(step))
    refuse_if_far(squared_distance if is_short else np.inf)

    reasons = np.full(len(terms), "", object)
    # A direction that only the separated rows can see is separated. One that no row sees is an alias.
    everywhere = inverse
    if inverse.rank < len(terms) and (at.saturated or separation):
        at_zero = loss.evaluate(np.zeros_like(coef), with_matrix=True)
        everywhere = invert(terms, at_zero.hessian)
        refuse_if_far(everywhere.squared_norm(gradient + operator.product(step).ravel()))
    reasons[inverse.is_undetermined] = "separated" if separation else "aliased"
    reasons[everywhere.is_undetermined] = "aliased"
    return Information(at.value, inverse, reasons, everywhere.rank)

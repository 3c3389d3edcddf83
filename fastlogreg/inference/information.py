"""The inverse of the exact Hessian at an optimum, and which terms the data leave undetermined."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastlogreg.deferred import linalg, sp
from fastlogreg.objective.interface import HessianOperator, Loss
from fastlogreg.objective.penalised_loss import Objective
from fastlogreg.objective.penalty import Penalty
from fastlogreg.solvers.certificates.bound import is_within_radius
from fastlogreg.solvers.certificates.separation import find_separation
from fastlogreg.solvers.subproblem.cholesky import with_ridge
from fastlogreg.solvers.subproblem.refined_factor import ExactHessian, refined_factor
from fastlogreg.solvers.tolerance import STANDARD_ERROR_GAP

# A model further than this many standard errors from the optimum is refused. Fits end within half of it.
FURTHEST = 0.1
# Each Newton step takes the rows on a tail about 1 further in log-odds, and never more than LONGEST_MOVE.
MOST_STEPS = 60
LONGEST_MOVE = 20
# A term with a larger part in a null direction is not determined.
INVOLVED = 1e-5


class Terms:
    """The figures that are reported: for each class against the base, the intercept and then the features."""

    def __init__(self, loss: Loss, base: int) -> None:
        self.loss = loss
        self.base = base
        n_features = loss.n_features
        n_blocks = loss.n_classes - 1
        used = np.ones((loss.n_outputs, n_features + 1), bool)
        used[:, -1] = loss.has_intercept
        if loss.n_outputs > 1:
            used[base] = False
        self.used = used.ravel()
        # From the used coefficients. The intercept's row undoes the centring, and each other row picks one.
        first = np.append(-loss.centre, 1) if loss.has_intercept else np.empty(0)
        size = n_features + loss.has_intercept
        sign = -1 if loss.n_outputs == 1 and base else 1
        values = np.tile(sign * np.append(first, np.ones(n_features)), n_blocks)
        columns = (
            np.append(np.arange(len(first)), np.arange(n_features)) + size * np.arange(n_blocks)[:, None]
        )
        lengths = np.tile([size] * loss.has_intercept + [1] * n_features, n_blocks)
        starts = np.append(0, np.cumsum(lengths))
        self.contrasts = sp.csr_array((values, columns.ravel(), starts), (size * n_blocks,) * 2)

    def against_base(self, coefs: np.ndarray) -> np.ndarray:
        """Return the used coefficients, less the base class's, of each flattened model in `coefs`."""
        coefs = coefs.reshape(-1, self.loss.n_outputs, self.loss.n_features + 1)
        if self.loss.n_outputs > 1:
            coefs = coefs - coefs[:, [self.base]]
        return coefs.reshape(-1, len(self.used))[:, self.used]

    def values(self, coef: np.ndarray) -> np.ndarray:
        return self.contrasts @ self.against_base(coef)[0]


class Inverse(NamedTuple):
    """A generalised inverse of the Hessian over `Terms.used`, as root·rootᵀ."""

    root: np.ndarray
    scale: np.ndarray  # which gives the Hessian a unit diagonal, so that the columns' units do not matter
    null: np.ndarray  # an orthonormal basis of that matrix's null space

    def undetermined(self, terms: Terms) -> np.ndarray:
        lengths = np.sqrt(terms.contrasts.power(2) @ self.scale**2)
        null_parts = terms.contrasts @ (self.scale[:, None] * self.null)
        return np.linalg.norm(null_parts, axis=1) > INVOLVED * lengths


def invert(terms: Terms, hessian: HessianOperator) -> Inverse:
    """Invert the Hessian by the solvers' refined factor, which tells near collinearity from exact."""
    loss = terms.loss
    no_penalty = Penalty.on_features(loss.n_features, 0, 0)
    matrix = hessian.matrix().copy()
    has_information = matrix.diagonal().reshape(loss.n_outputs, -1).max(axis=0) > 0
    has_information[loss.constant_columns] = False
    has_information = np.tile(has_information, loss.n_outputs)
    matrix = with_ridge(matrix, no_penalty)
    scale = 1 / np.sqrt(np.where(has_information, matrix.diagonal(), 1)[terms.used])
    exact = ExactHessian(hessian, loss.centre, 1.0)
    factor = refined_factor(matrix, np.flatnonzero(has_information), no_penalty, exact)

    rank = len(factor.order) - len(factor.null_directions)
    root = np.zeros((rank, len(matrix)))
    root[:, factor.order[:rank]] = linalg.solve_triangular(
        factor.lower[:rank, :rank], np.eye(rank), lower=True
    )
    empty_columns = np.flatnonzero(~has_information[terms.used])[:, None] == np.arange(len(scale))
    null = np.vstack([terms.against_base(factor.null_directions), empty_columns]) / scale
    return Inverse(terms.against_base(root).T, scale, np.linalg.qr(null.T)[0])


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
        gradient = at.gradient.ravel()[terms.used]
        inverse = invert(terms, operator)
        whitened_gradient = gradient @ inverse.root
        step = np.zeros(coef.shape)
        step.flat[terms.used] = -inverse.root @ whitened_gradient
        if moved.any():
            squared_distance = operator.project((moved + step).reshape(1, -1))[1][0, 0]
        else:
            squared_distance = whitened_gradient @ whitened_gradient
            refuse_if_far(squared_distance)
        if is_short := is_within_radius(loss, operator, step):
            break
        moved += step * min(1, LONGEST_MOVE / operator.largest_move(step))
    refuse_if_far(squared_distance if is_short else np.inf)

    reasons = np.full(len(gradient), "", object)
    rank = len(gradient)
    if inverse.null.size:
        # A direction that only the separated rows can see is separated. One that no row sees is an alias.
        everywhere = inverse
        if at.saturated or separation:
            at_zero = loss.evaluate(np.zeros_like(coef), with_matrix=True)
            everywhere = invert(terms, at_zero.hessian)
            unexplained = gradient + operator.product(step).ravel()[terms.used]
            refuse_if_far(np.sum((unexplained @ everywhere.root) ** 2))
        reasons[inverse.undetermined(terms)] = "separated" if separation else "aliased"
        reasons[everywhere.undetermined(terms)] = "aliased"
        rank -= everywhere.null.shape[1]
    return Information(at.value, inverse, reasons, rank)

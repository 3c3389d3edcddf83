"""The columns that a Hessian-free certificate solves for exactly, with a small Hessian of their own.

An unpenalised column needs a gradient of exactly zero. A column of large values, such as Unix times, is in
much the same case, since the round-off in its gradient is already more than its penalty can absorb.
"""

import numpy as np

from fastlogreg.objective.interface import HessianOperator
from fastlogreg.objective.penalised_loss import Objective
from fastlogreg.solvers.subproblem.cholesky import cholesky, is_reliable, with_ridge
from fastlogreg.solvers.subproblem.explicit import Solution, solve_explicitly
from fastlogreg.solvers.subproblem.precise import solve_precisely
from fastlogreg.solvers.subproblem.refined_factor import ExactHessian

# Besides the unpenalised ones, at most this many coefficients are solved for.
MOST_HEAVY_COEFFICIENTS = 64


def heaviest(weights: np.ndarray, count: int) -> np.ndarray:
    """Return the positions of the `count` largest positive weights, in rising order."""
    positions = np.flatnonzero(weights > 0)
    return np.sort(positions[np.argsort(-weights[positions])[:count]])


class ExactBlock:
    """The quadratic model over some features and the intercept, with all other coefficients held."""

    def __init__(
        self, objective: Objective, features: np.ndarray, hessian: HessianOperator, value: float
    ) -> None:
        """`hessian` is over those features alone, and `value` is the objective's."""
        self.columns = np.append(features, -1)
        self.penalty = objective.penalty.columns(features)
        self.hessian = ExactHessian(hessian, objective.loss.centre[features], value)
        self.matrix = with_ridge(hessian.matrix(), self.penalty)
        # If so, the gradient that it is given must be an accurate one.
        self.is_nearly_singular = not is_reliable(cholesky(self.matrix), self.matrix.diagonal())

    def solve(self, coef: np.ndarray, loss_gradient: np.ndarray) -> Solution:
        """Minimise the model, given the coefficients and the loss's gradient in the block's own columns."""
        gradient = loss_gradient + self.penalty.l2 * coef
        solution = solve_explicitly(
            self.matrix, gradient, coef, self.penalty, self.hessian.operator.is_compiled
        )
        if solution.is_exact():
            return solution
        return solve_precisely(self.matrix, gradient, coef, self.penalty, self.hessian)

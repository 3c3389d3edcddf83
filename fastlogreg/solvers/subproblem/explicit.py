"""The step d that minimises gᵀd + ½·dᵀHd + Σⱼ l1ⱼ·|wⱼ + dⱼ| within the bounds, when H is a matrix.

Here g and H include the L2 penalty. Without L1 or bounds, d = −H⁻¹g. Otherwise it is a primal active-set
method. Coordinate descent, as in Friedman, Hastie and Tibshirani, "Regularization Paths for Generalized
Linear Models via Coordinate Descent" (2010), guesses the *active set* of coefficients that rest at zero or at
a bound. Cholesky then solves for the *free set*, which would take thousands of sweeps if it were correlated.
"""

from typing import NamedTuple

import numpy as np

from fastlogreg.objective.penalty import Penalty
from fastlogreg.solvers.subproblem.active_set_steps import minimise_in_box, sweep_coordinates
from fastlogreg.solvers.subproblem.cholesky import cholesky, is_reliable, solve_factored

MOST_ROUNDS = 100
# Coordinate descent ends with a round that adds less than this fraction to the decrease.
NEGLIGIBLE_ROUND = 1e-5
# The active set's violations are round-off if they predict less than this fraction of the decrease.
ROUND_OFF_REMAINDER = 1e-22
# A step's curvature is round-off below this fraction of what the diagonal alone would give it.
ROUND_OFF_CURVATURE = 1e-13


class Solution(NamedTuple):
    step: np.ndarray
    decrease: float  # that the model predicts
    solved: bool  # whether the step meets the optimality conditions of the active set too
    # The free set's damped factor and diagonal. None if the step did not rest on a damped factor.
    factor: tuple[np.ndarray, np.ndarray] | None

    def is_exact(self) -> bool:
        """Return whether this is the model's minimum, and not only that of a damped or unfinished solve."""
        return self.solved and (self.factor is None or is_reliable(*self.factor))


def solve_explicitly(
    matrix: np.ndarray,
    gradient: np.ndarray,
    coef: np.ndarray,
    penalty: Penalty,
    is_compiled: bool,
) -> Solution:
    """Solve the subproblem from the matrix alone. Nearly collinear columns are damped.

    `is_compiled` is the loss's, and says whether kernels may be used.
    """
    if not penalty.is_smooth:
        return solve_by_coordinates(matrix, gradient, coef, penalty, is_compiled)
    return solve_from_factor(cholesky(matrix), matrix.diagonal(), gradient)


def solve_from_factor(factor: np.ndarray, diagonal: np.ndarray, gradient: np.ndarray) -> Solution:
    """Return d = −H⁻¹g, given the damped factor and the diagonal of H."""
    descent = -gradient.ravel()
    step = solve_factored(factor, descent)
    return Solution(step.reshape(gradient.shape), float(step @ descent) / 2, True, (factor, diagonal))


def solve_by_coordinates(
    matrix: np.ndarray,
    gradient: np.ndarray,
    coef: np.ndarray,
    penalty: Penalty,
    is_compiled: bool,
    remainder: float = ROUND_OFF_REMAINDER,
) -> Solution:
    """Solve until freeing more coefficients is predicted to add under `remainder` times the decrease."""
    l1, lower, upper = penalty.l1, penalty.lower, penalty.upper
    if len(coef) > 1:
        l1, lower, upper = np.tile([l1, lower, upper], len(coef))
    start = coef.ravel()
    start_gradient = gradient.ravel()
    x = start.copy()
    x_gradient = start_gradient.copy()
    decrease = 0.0
    for _ in range(MOST_ROUNDS):
        sweep_coordinates(matrix, (l1, lower, upper), x, x_gradient, is_compiled)
        low, high = (side.ravel() for side in penalty.orthant(x.reshape(coef.shape)))
        free = ((low < x) & (x < high)).nonzero()[0]
        factor = None
        if len(free):
            block = matrix.take(free, axis=0).take(free, axis=1)
            factor = cholesky(block), block.diagonal()
            free_gradient = x_gradient[free] + l1[free] * np.sign(x[free])
            x[free] = minimise_in_box(factor[0], free_gradient, x[free], low[free], high[free], is_compiled)
        step = x - start
        product = matrix @ step
        x_gradient = start_gradient + product
        previous = decrease
        decrease = -float(step @ (start_gradient + x_gradient) / 2 + l1 @ (np.abs(x) - np.abs(start)))
        violations = kkt_violations(penalty, x.reshape(coef.shape), x_gradient.reshape(coef.shape))
        violations[(low < x) & (x < high)] = 0
        solved = not np.count_nonzero(violations)
        if solved or violations**2 @ (0.5 / matrix.diagonal()) <= remainder * decrease:
            break
        # Along a direction whose curvature is round-off, the matrix may be indefinite and the rounds diverge.
        is_lost = step @ product < ROUND_OFF_CURVATURE * (step**2 @ matrix.diagonal())
        if is_lost or decrease - previous <= NEGLIGIBLE_ROUND * decrease:
            break
    return Solution(step.reshape(coef.shape), decrease, solved, factor)


def kkt_violations(penalty: Penalty, x: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """Return the flat minimum-norm subgradient, given a gradient that includes the L2 penalty."""
    return penalty.min_norm_subgradient(x, gradient - penalty.l2 * x).ravel()

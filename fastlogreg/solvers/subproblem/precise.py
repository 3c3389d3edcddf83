"""The subproblem of `explicit.py`, solved with refined factors, which cost passes but hide no direction.

It is a plain primal active-set method. Each round frees the coefficients that violate their optimality
conditions, factors the free set from X, and takes the Newton step as far as the bounds allow.

Two things keep round-off out of those conditions. The step is kept apart from the coefficients, since adding
it rounds it, and in a column of large values that changes the gradient by more than the L1 penalty. And with
more than two classes, the shift common to a column's coefficients is found from the penalty alone, since the
loss ignores it.
"""

import math

import numpy as np

from fastlogreg.objective.penalty import Penalty
from fastlogreg.solvers.subproblem.active_set_steps import minimise_in_box
from fastlogreg.solvers.subproblem.cholesky import ridge_product
from fastlogreg.solvers.subproblem.explicit import MOST_ROUNDS, Solution
from fastlogreg.solvers.subproblem.refined_factor import ExactHessian, refined_factor
from fastlogreg.solvers.tolerance import ROUND_OFF

# A column's shift is solved apart if its ridge is below this fraction of its curvature. The two solves then
# hardly affect each other. A stronger ridge shows in the factor.
WEAK_RIDGE = 1e-3


def solve_precisely(
    matrix: np.ndarray, gradient: np.ndarray, coef: np.ndarray, penalty: Penalty, hessian: ExactHessian
) -> Solution:
    """Return the step, for a matrix and a gradient that include the L2 penalty."""
    state = ActiveSet(matrix, gradient, coef, penalty, hessian)
    negligible = ROUND_OFF * hessian.value
    state.shift()
    is_free, signs = state.free_set()
    # The free sets, with their signs, since the last round that gained anything.
    fruitless: set[bytes] = set()
    for _ in range(MOST_ROUNDS):
        gain, was_blocked = state.newton_step(is_free, signs)
        if penalty.is_smooth:
            return Solution(state.step, state.decrease, state.is_reliable, None)
        shift_gain = state.shift()
        fruitless.add(is_free.tobytes() + signs.tobytes())
        if gain + shift_gain > negligible:
            fruitless.clear()
        was_free = is_free
        is_free, signs = state.free_set()
        is_optimal = not (was_blocked or (is_free & ~was_free).any() or shift_gain > negligible)
        # Every violator has been freed to no gain when a free set comes back, so only round-off is left.
        if is_optimal or is_free.tobytes() + signs.tobytes() in fruitless:
            return Solution(state.x - coef, state.decrease, state.is_reliable, None)
    return Solution(state.x - coef, state.decrease, False, None)


class ActiveSet:
    """The subproblem's current solution: `step`, the coefficients `x` that it rounds to, and the gradient."""

    def __init__(
        self,
        matrix: np.ndarray,
        gradient: np.ndarray,
        coef: np.ndarray,
        penalty: Penalty,
        hessian: ExactHessian,
    ) -> None:
        self.matrix = matrix
        self.penalty = penalty
        self.hessian = hessian
        self.start = coef
        self.x = coef
        self.step = np.zeros(coef.shape)
        self.loss_gradient = gradient - penalty.l2 * coef
        self.decrease = 0.0
        self.is_reliable = True  # whether the last factor was
        has_weak_ridge = penalty.l2 < WEAK_RIDGE * matrix.diagonal().reshape(coef.shape).max(axis=0)
        # `with_ridge` has already given the shifts of smooth columns a curvature.
        self.is_shifted_apart = has_weak_ridge & ~penalty.smooth_columns & (len(coef) > 1)

    def shift(self) -> float:
        """Shift columns to their least penalty, and return the gain."""
        if not self.is_shifted_apart.any():
            return 0.0
        self.loss_gradient -= np.where(self.is_shifted_apart, self.loss_gradient.mean(axis=0), 0)  # round-off
        shifts = np.where(self.is_shifted_apart, self.penalty.best_shifts(self.x), 0)
        gain = -self.penalty.change(self.x, np.broadcast_to(shifts, self.x.shape))
        self.x = self.penalty.clip(self.x + shifts)
        self.step = self.step + shifts
        self.decrease += gain
        return gain

    def free_set(self) -> tuple[np.ndarray, np.ndarray]:
        """Mark the coefficients that may move, and return their signs, or those that they are to take."""
        x = self.x
        violations = self.penalty.min_norm_subgradient(x, self.loss_gradient)
        signs = np.sign(np.where(x == 0, -violations, x))
        low, high = self.penalty.orthant(signs)
        is_free = ((low < x) & (x < high)) | (violations != 0)
        # Where every class is free, the one nearest to a kink or a bound stays, to keep the shift out.
        columns = np.flatnonzero(self.is_shifted_apart & is_free.all(axis=0))
        is_free[np.minimum(x - low, high - x)[:, columns].argmin(axis=0), columns] = False
        return is_free, signs

    def newton_step(self, is_free: np.ndarray, signs: np.ndarray) -> tuple[float, bool]:
        """Minimise over the free set. Return the gain, and whether any coefficient met zero or a bound."""
        penalty = self.penalty
        shape = self.x.shape
        factor = refined_factor(self.matrix, np.flatnonzero(is_free), penalty, self.hessian)
        self.is_reliable = factor.is_reliable
        free = factor.order
        self.loss_gradient = factor.without_round_off(self.loss_gradient.ravel()).reshape(shape)
        gradient = (self.loss_gradient + penalty.l2 * self.x + penalty.l1 * signs).ravel()[free]
        low, high = penalty.orthant(signs)
        room_below = low - self.x
        room_above = high - self.x
        move = minimise_in_box(
            factor.lower,
            gradient,
            np.zeros(len(free)),
            room_below.ravel()[free],
            room_above.ravel()[free],
            self.hessian.operator.is_compiled,
        )
        with np.errstate(over="ignore", invalid="ignore"):
            change_in_model = float(gradient @ move + np.sum((move @ factor.lower) ** 2) / 2)
        self.is_reliable &= math.isfinite(change_in_model)  # steps diverge if round-off hides the curvature
        gain = max(0, -change_in_model)
        self.decrease += gain

        change = np.zeros(shape)
        change.flat[free] = move
        self.step = self.step + change
        if penalty.is_smooth:
            return gain, False
        at_low = is_free & (change <= room_below)
        at_high = is_free & (change >= room_above)
        self.x = np.select(
            [at_low, at_high, is_free], [low, high, np.clip(self.start + self.step, low, high)], self.x
        )
        self.loss_gradient = self.loss_gradient + self.hessian.operator.product(change)
        self.loss_gradient += ridge_product(self.matrix.diagonal(), penalty, change) - penalty.l2 * change
        return gain, bool((at_low | at_high).any())

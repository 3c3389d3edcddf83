"""The certificate of an inexact Newton step d, which needs only Hessian products.

The dual point is again q = p + D·X·d, with gradient u = g + H·d, but the bound is for the coefficients after
the step. There q differs from the predictions only to second order, so with t the largest change of log-odds,

    loss gap ≤ χ²(q ‖ p(w + d)) ≤ e³ᵗ/4 · t² · dᵀHd.

The penalty gap accounts for whatever the inexact solve has left in u. For the unpenalised and the heaviest
columns, d is first corrected so that nothing is left.

If those columns are too many for a Hessian, the solve must instead go on until uⱼ is within round-off of
optimal. The bound is then exact for data whose columns differ from X by 1e-14 of their norms. Along
exactly collinear columns the gradient is round-off that no solve can remove, and then 1e-12 is accepted.
"""

from functools import partial

import numpy as np

from fastlogreg.objective.accurate_gradient import accurate_gradient
from fastlogreg.objective.coordinate_state import ColumnMoments
from fastlogreg.objective.interface import HESSIAN_LIMIT
from fastlogreg.objective.penalised_loss import Objective, Point
from fastlogreg.objective.vectors import inner
from fastlogreg.solvers.certificates.bound import (
    SELF_CONCORDANCE_RADIUS,
    Certificate,
    LinearisedDual,
    may_revive_rows,
    move_bound,
)
from fastlogreg.solvers.certificates.exact_columns import MOST_HEAVY_COEFFICIENTS, ExactBlock, heaviest
from fastlogreg.solvers.certificates.penalty_gap import gradient_if_optimal, penalty_gap
from fastlogreg.solvers.subproblem.quadratic_model import QuadraticModel
from fastlogreg.solvers.tolerance import ROUND_OFF

# A column is heavy if Hⱼⱼ ≥ HEAVY_FOR_L2 × its L2 penalty, and √(Hⱼⱼ·objective) ≥ HEAVY_FOR_L1 × its L1.
HEAVY_FOR_L2 = 1e12
HEAVY_FOR_L1 = 1e9
# A gradient is round-off only if its column's own Newton step would move no row further than this.
NEGLIGIBLE_MOVE = 0.01
# A bound on a step's moves that is this small serves as well as a pass to measure them.
TINY_MOVE = 1e-3
# Along exactly collinear columns, the gradient may be this fraction of √(Hⱼⱼ·objective).
COLLINEAR_ROUND_OFF = 1e-12


class LinearisedBound:
    """The bound at one point. `moments` are the columns' there, if they are known."""

    def __init__(self, objective: Objective, point: Point, moments: ColumnMoments | None) -> None:
        self.objective = objective
        self.point = point
        self.moments = moments
        loss, penalty = objective
        self.heavy = np.empty(0, np.intp)
        self.round_off: np.ndarray | None = None  # in each coefficient's gradient
        self.block: ExactBlock | None = None
        # Whether the unpenalised columns are few enough to be solved with their own Hessian.
        are_few = loss.n_outputs * (len(penalty.unpenalised_features) + 1) <= HESSIAN_LIMIT
        self.is_usable = are_few or moments is not None
        if moments is not None:
            diagonal = moments.diagonal.max(axis=0)
            is_heavy = diagonal > HEAVY_FOR_L2 * penalty.l2
            is_heavy &= diagonal * point.value > (HEAVY_FOR_L1 * penalty.l1) ** 2
            count = max(2, MOST_HEAVY_COEFFICIENTS // loss.n_outputs)
            self.heavy = heaviest(np.where(is_heavy, diagonal, 0)[:-1], count)
            if loss.n_coefficients > HESSIAN_LIMIT and (not are_few or np.count_nonzero(is_heavy) > count):
                self.round_off = self.gradient_round_off(moments, ROUND_OFF)
        self.exact = np.union1d(self.heavy, penalty.unpenalised_features) if are_few else self.heavy
        self.inexact_unpenalised = np.setdiff1d(penalty.unpenalised_features, self.exact)

    def gradient_round_off(self, moments: ColumnMoments, relative: float) -> np.ndarray:
        diagonal = moments.diagonal + moments.means**2 * moments.totals
        bounds = self.objective.loss.column_bounds
        # One huge cell can supply all of a column's curvature, and must not excuse the other rows' gradient.
        harmless = NEGLIGIBLE_MOVE * diagonal / np.where(bounds > 0, bounds, 1)
        return np.minimum(relative * np.sqrt(diagonal * self.point.value), harmless)

    def round_offs_left(self, x: np.ndarray, gradient: np.ndarray) -> float:
        """Return the largest gradient among `inexact_unpenalised`, in units of its round-off."""
        if self.round_off is None or not len(self.inexact_unpenalised):
            return 0.0
        residual = self.objective.penalty.min_norm_subgradient(x, gradient)
        units = np.where(residual == 0, 1, self.round_off)  # without curvature, both can be zero
        return float(np.max((np.abs(residual) / units)[:, self.inexact_unpenalised]))

    def penalty_gap(self, x: np.ndarray, gradient: np.ndarray) -> float:
        """Return the penalty gap at `x`, supposing that the exact columns have been corrected."""
        penalty = self.objective.penalty
        if not self.is_usable:
            return np.inf
        if len(self.heavy):
            gradient = gradient_if_optimal(penalty, x, gradient, self.exact)
        if self.round_off is not None:
            if self.round_offs_left(x, gradient) > 1:
                return np.inf
            residual = penalty.min_norm_subgradient(x, gradient)
            gradient = gradient - np.clip(residual, -self.round_off, self.round_off)
        return penalty_gap(penalty, x, gradient, self.point.value)

    def allow_for_collinear_columns(self) -> None:
        assert self.moments is not None
        self.round_off = self.gradient_round_off(self.moments, COLLINEAR_ROUND_OFF)

    def loss_gap(self, model: QuadraticModel) -> float:
        step = model.step()
        move = move_bound(self.objective.loss, step)
        if not move <= TINY_MOVE:
            move = self.point.loss.hessian.largest_move(step)
        if not move <= SELF_CONCORDANCE_RADIUS:
            return np.inf
        curvature = abs(inner(step, model.gradient) - inner(step, self.point.loss.gradient))
        return float(np.exp(3 * move) / 4 * move**2 * curvature)

    def new_block(self, model: QuadraticModel) -> ExactBlock:
        """Return the exact columns' block. If it is nearly singular, make their gradient accurate."""
        point = self.point
        block = ExactBlock(self.objective, self.exact, point.loss.hessian.columns(self.exact), point.value)
        if block.is_nearly_singular and len(self.exact):
            error = np.zeros_like(point.loss.gradient)
            error[:, block.columns] = point.loss.gradient[:, block.columns]
            error[:, block.columns] -= self.objective.loss.total(
                partial(accurate_gradient, point.coef, self.exact)
            )
            model.move_to(model.x, model.gradient - error)
            self.point = model.point = point.with_gradient(point.loss.gradient - error)
        return block

    def certify(self, model: QuadraticModel) -> Certificate | None:
        """Correct the model's solution in the exact columns, and return the certificate of its step."""
        loss, penalty = self.objective
        self.block = self.block or self.new_block(model)
        point = model.point
        columns = self.block.columns
        solution = self.block.solve(model.x[:, columns], model.gradient[:, columns])
        correction = np.zeros_like(model.x)
        correction[:, columns] = solution.step
        gradient = model.product(correction)
        gradient += model.gradient
        correction += model.x
        x = penalty.clip(correction)
        model.move_to(
            x, gradient_if_optimal(penalty, x, gradient, self.exact) if len(self.heavy) else gradient
        )

        gap = self.penalty_gap(model.x, model.gradient) if solution.solved else np.inf
        if gap < np.inf:
            gap += self.loss_gap(model)
        if not gap < np.inf:
            return None
        step = model.step()
        if may_revive_rows(loss, point.loss.saturated, step):  # then the step may have to be left out
            gap += 2 * abs(model.decrease())
        return Certificate(gap, step, LinearisedDual(point.coef, step, point.coef))

"""Recursive Newton: the update of the columns whose curvature is kept as a dense block.

The problem is to minimise the penalised loss of all the rows of a stream while holding only its latest
block. The loss of the earlier rows is replaced by a quadratic, with gradient g and Hessian H at the current
coefficients w. With L the loss of the new block, P the penalty and D a small damping matrix, the update is

    w' = argmin over v of  L(v) + gᵀ(v - w) + ½ (v - w)ᵀ (H + D) (v - w) + P(v)
    g' = g + H (w' - w) + ∇L(w')
    H' = H + ∇²L(w')

The penalty never enters g or H, so it counts once, as it does in `fit`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from fastlogreg.design.centring import shifted
from fastlogreg.kernels.threads import serial_blas
from fastlogreg.objective.interface import Loss
from fastlogreg.objective.memory_loss import MemoryLoss
from fastlogreg.objective.penalised_loss import Objective, Point, smooth_gradient
from fastlogreg.objective.penalty import Penalty
from fastlogreg.objective.vectors import inner
from fastlogreg.online.damping import damping, usual_bounds, without_sentinels
from fastlogreg.online.fit_moments import with_moments
from fastlogreg.online.stream_batch import Batch, is_free_of_outliers
from fastlogreg.solvers.certificates.bound import SELF_CONCORDANCE_RADIUS, is_within_radius
from fastlogreg.solvers.driver import fit_sample
from fastlogreg.solvers.methods.line_search import LineSearch
from fastlogreg.solvers.plan import Request, sample_rows
from fastlogreg.solvers.subproblem.cholesky import solve_factored, with_ridge
from fastlogreg.solvers.subproblem.explicit import solve_explicitly
from fastlogreg.solvers.subproblem.lbfgs_memory import MOST_PAIRS, LbfgsMemory

# A block has enough rows to pay for factoring a Hessian.
BLOCK_ROWS_PER_COEFFICIENT = 2
# Hessians are subsampled. Their sampling errors average out over blocks, so later blocks need fewer terms.
FIRST_TERMS_PER_COEFFICIENT = 100
TERMS_PER_COEFFICIENT = 10
MIN_TERMS = 2000
# Unscanned blocks are given the stream's average Hessian, until the rows since the last computed Hessian
# would make up this fraction of the stream.
MAX_EXTRAPOLATED_FRACTION = 0.4
# A block that has not converged after this many Newton steps is accepted as it stands.
MAX_NEWTON_STEPS = 30
# From this many coefficients, a Hessian costs enough passes to be worth reusing for L-BFGS steps.
MIN_LBFGS_COEFFICIENTS = 300
# An L-BFGS step may be this many times shorter than the Newton step.
LBFGS_STEP_MARGIN = 3


@dataclass(frozen=True, eq=False)
class DenseBlock:
    """Holds the state of the update above. Model files store these fields by name."""

    coef: np.ndarray
    gradient: np.ndarray
    hessian: np.ndarray
    has_intercept: bool
    # The coefficients before the stream, and the total weight of the rows that they were fitted to.
    initial_coef: np.ndarray
    inherited_weight: float
    # Their columns' moments, as `FitMoments.at` gives them, and their mean second derivative by output.
    inherited_moments: np.ndarray | None = None
    mean_inherited_curvature: np.ndarray | None = None
    # The first rows fix the columns' centres. From then on, coefficients apply to centred columns.
    centre: np.ndarray | None = None
    # The column bounds of the last rows that were scanned, if they had no outliers.
    assumed_column_bounds: np.ndarray | None = None
    weight_seen: float = 0.0
    weight_at_last_hessian: float = 0.0
    # Set by the migration from 0.2.0, so that the rows that were waiting give the model that they gave then.
    has_loose_bounds: bool = False

    @classmethod
    def starting_at(cls, coef: np.ndarray, inherited_weight: float, has_intercept: bool) -> Self:
        """Start from `coef`, intercept last, which was fitted to rows of total weight `inherited_weight`."""
        hessian = np.zeros((coef.size, coef.size))
        return cls(coef, np.zeros(coef.shape), hessian, has_intercept, coef, inherited_weight)

    def faded(self, factor: float) -> Self:
        """Return the state with the weight of every row so far multiplied by `factor`."""
        return replace(
            self,
            gradient=factor * self.gradient,
            hessian=factor * self.hessian,
            inherited_weight=factor * self.inherited_weight,
            weight_seen=factor * self.weight_seen,
            weight_at_last_hessian=factor * self.weight_at_last_hessian,
        )

    def moved_by(self, change: np.ndarray, penalty: Penalty) -> Self:
        """Return the state with the uncentred coefficients, and the quadratic along with them, moved."""
        change = shifted(change, np.asarray(self.centre))
        return replace(self, coef=penalty.clip(self.coef + change), initial_coef=self.initial_coef + change)

    def coefficients(self) -> np.ndarray:
        """Return the coefficients of the uncentred columns, with the intercept last."""
        return self.coef.copy() if self.centre is None else shifted(self.coef, -self.centre)

    @serial_blas()
    def learned(self, batch: Batch, penalty: Penalty) -> Self:
        """Return the state after one block of rows.

        Scanning a block for outliers costs more than learning it. So if the last scanned block had none, a
        dense block is first tried unscanned.
        """
        if self.assumed_column_bounds is not None and isinstance(batch.X, np.ndarray):
            loss = batch.unscanned_loss(self.has_intercept, self.centre, self.assumed_column_bounds)
            if updated := self.try_update(batch, loss, penalty, unscanned=True):
                return updated
        centre = self.centre
        if centre is None and len(batch.labels) == 1:
            centre = np.zeros(batch.X.shape[1])  # centred on itself, one row would move only the intercept
        loss = batch.loss(self.has_intercept, centre)
        updated = self.try_update(batch, loss, penalty, unscanned=False)
        assert updated
        return replace(
            updated, assumed_column_bounds=loss.column_bounds if is_free_of_outliers(loss) else None
        )

    def inherited_hessian(self, mean_hessian: np.ndarray, centre: np.ndarray) -> np.ndarray:
        """Return the Hessian of the inherited rows. They are like the new ones, but for their moments."""
        hessian = self.inherited_weight * mean_hessian
        if not self.inherited_weight or self.inherited_moments is None:
            return hessian
        curvature = self.inherited_weight * np.asarray(self.mean_inherited_curvature)
        return with_moments(hessian, centre, self.inherited_moments, curvature)

    def try_update(self, batch: Batch, loss: MemoryLoss, penalty: Penalty, unscanned: bool) -> Self | None:
        """Return the state after a block with this loss, or None if the block is rejected.

        A scanned block is always accepted. An unscanned one is rejected if its gradient breaks the
        assumed column bounds or it needs more than one Newton step.
        """
        weight = batch.weight
        weight_seen = self.weight_seen + weight
        coef = self.coef
        initial_coef = self.initial_coef
        gradient = self.gradient
        if self.centre is None:
            coef = initial_coef = penalty.clip(penalty.balance(shifted(coef, loss.centre)))
            if self.inherited_weight:  # at the earlier optimum, the loss's gradient cancelled the penalty's
                gradient = -penalty.l2 * coef - penalty.l1 * np.sign(coef)
        per_coefficient = max(FIRST_TERMS_PER_COEFFICIENT * weight / weight_seen, TERMS_PER_COEFFICIENT)
        n_terms = max(per_coefficient * coef.size, MIN_TERMS)
        at_start = loss.evaluate(coef)
        if unscanned and not (np.abs(at_start.gradient) <= weight * loss.column_bounds).all():
            return None  # NaN fails the comparison too
        weight_since_hessian = weight_seen - self.weight_at_last_hessian
        extrapolate = unscanned and weight_since_hessian < MAX_EXTRAPOLATED_FRACTION * weight_seen
        if extrapolate:
            block_hessian = self.hessian * (weight / self.weight_seen)
        else:
            block_hessian = at_start.hessian.matrix(n_terms)

        # The prior is the quadratic that stands for all earlier rows, with the damping. That of the inherited
        # rows lies around the coefficients that were fitted to them.
        bounds = (
            loss.column_bounds if unscanned or self.has_loose_bounds else usual_bounds(batch.X, loss, coef)
        )
        mean_hessian = without_sentinels((self.hessian + block_hessian) / weight_seen, bounds)
        inherited = self.inherited_hessian(mean_hessian, loss.centre)
        prior_hessian = self.hessian + inherited + damping(loss, weight, mean_hessian, weight_seen, bounds)
        prior_gradient = gradient + matvec(inherited, coef - initial_coef)

        def evaluate(trial: np.ndarray) -> Point:
            """Return the block's loss plus the prior and the penalty, at `trial`."""
            block = at_start if trial is coef else loss.evaluate(trial)
            gradient_change = matvec(prior_hessian, trial - coef)
            prior_value = inner(trial - coef, prior_gradient + gradient_change / 2)
            # `weight_seen` keeps the objective positive, and about as large as the loss that it stands for.
            objective = block.value + prior_value + penalty.value(trial) + weight_seen
            total_gradient = block.gradient + prior_gradient + gradient_change
            return Point(trial, objective, block._replace(gradient=total_gradient))

        point = evaluate(coef)
        is_cold_start = weight_seen == weight and not self.inherited_weight
        if is_cold_start and (n_sampled := sample_rows(loss)):
            guess = fit_sample(Objective(loss, penalty), n_sampled, Request())
            if guess is not None:
                point = min(point, evaluate(guess), key=lambda candidate: candidate.value)
        use_lbfgs = penalty.is_smooth and coef.size >= MIN_LBFGS_COEFFICIENTS
        unsolved: np.ndarray | float = 0.0  # a gradient that the next block must not take for its own
        for steps_left in range(MAX_NEWTON_STEPS, -1, -1):
            if point.coef is not coef:
                block_hessian = point.loss.hessian.matrix(n_terms)
            newton_hessian = with_ridge(block_hessian + prior_hessian, penalty)
            newton_gradient = smooth_gradient(point, penalty)
            step, decrease, _, factor = solve_explicitly(newton_hessian, newton_gradient, point.coef, penalty)
            if is_final_step(loss, point, step, decrease, assume_no_outliers=unscanned):
                break
            if unscanned:
                return None
            if not steps_left or (next_point := LineSearch(evaluate, penalty, point, step).run()) is None:
                step = np.zeros_like(step)
                unsolved = penalty.min_norm_subgradient(point.coef, point.loss.gradient)
                break
            if use_lbfgs and factor:
                solve = partial(solve_factored, factor[0])
                next_point = continue_with_lbfgs(loss, evaluate, penalty, solve, point, next_point)
            point = next_point

        # The final step is not evaluated, so the block's gradient is carried along it by the Hessian.
        block_gradient = point.loss.gradient - prior_gradient - matvec(prior_hessian, point.coef - coef)
        new_coef = penalty.clip(point.coef + step)
        gradient = gradient + matvec(self.hessian, new_coef - coef)
        gradient = gradient + block_gradient + matvec(block_hessian, step) - unsolved
        block_hessian += self.hessian
        return replace(
            self,
            coef=new_coef,
            initial_coef=initial_coef,
            gradient=gradient,
            hessian=block_hessian,
            centre=loss.centre,
            weight_seen=weight_seen,
            has_loose_bounds=False,
            weight_at_last_hessian=self.weight_at_last_hessian if extrapolate else weight_seen,
        )


def continue_with_lbfgs(
    loss: Loss,
    evaluate: Callable[[np.ndarray], Point],
    penalty: Penalty,
    solve: Callable[[np.ndarray], np.ndarray],
    previous: Point,
    point: Point,
) -> Point:
    """Take L-BFGS steps from `point`, until the next Newton step is likely to be the final one.

    `solve` applies the inverse of the Hessian at `previous`, which is the initial matrix of L-BFGS.
    """
    memory = LbfgsMemory()
    for _ in range(MOST_PAIRS):
        gradient = smooth_gradient(point, penalty)
        coef_change = (point.coef - previous.coef).ravel()
        gradient_change = (gradient - smooth_gradient(previous, penalty)).ravel()
        if not memory.add(coef_change, gradient_change):
            break
        step = memory.step(gradient.ravel(), solve).reshape(gradient.shape)
        decrease = -inner(step, gradient)
        if is_final_step(loss, point, LBFGS_STEP_MARGIN * step, decrease, assume_no_outliers=False):
            break
        if (next_point := LineSearch(evaluate, penalty, point, step).run()) is None:
            break
        previous = point
        point = next_point
    return point


def is_final_step(
    loss: Loss, point: Point, step: np.ndarray, decrease: float, assume_no_outliers: bool
) -> bool:
    """Return whether the predicted decrease is within sampling noise, and the step needs no line search."""
    if not decrease <= step.size * loss.mean_weight:
        return False
    # Only an outlier is extreme in all its columns at once, so the 2-norm can stand in for the 1-norm.
    if assume_no_outliers and np.linalg.norm(step * loss.column_bounds) <= SELF_CONCORDANCE_RADIUS:
        return True
    return is_within_radius(loss, point.loss.hessian, step)


def matvec(matrix: np.ndarray, coef: np.ndarray) -> np.ndarray:
    """Multiply the flattened coefficients by `matrix`, and return the product in their shape."""
    return (matrix @ coef.ravel()).reshape(coef.shape)

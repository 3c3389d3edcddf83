"""One epoch of preconditioned stochastic variance-reduced gradient descent (SVRG).

The problem is to minimise f(w) + penalty(w), where the loss f is the sum of the losses f_b of B mini-batches.
An epoch takes the full gradient at a snapshot w₀, and then makes one step for each batch b:

    g = ∇f_b(w) - ∇f_b(w₀) + ∇f(w₀) / B,    w ← prox(w - M·g).

The variance of g vanishes as w and w₀ near the optimum, so the steps need not shrink. The preconditioner M
comes from the data's curvature. In `ScaledEpoch` it is diagonal, and prox is the proximal operator of
penalty / B. In `WhitenedEpoch` it is a multiple of the inverse of a sampled Hessian, and the penalty's
gradient joins g instead.

The method follows Johnson and Zhang, "Accelerating Stochastic Gradient Descent using Predictive Variance
Reduction" (2013), and Xiao and Zhang, "A Proximal Stochastic Gradient Method with Progressive Variance
Reduction" (2014).
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np

from fastlogreg.deferred import lapack
from fastlogreg.kernels.arguments import LEAST_CURVATURE
from fastlogreg.objective.memory_loss import MemoryHessian, MemoryLoss
from fastlogreg.objective.minibatches import Centring, Minibatches, scaled_row_norms
from fastlogreg.objective.penalised_loss import Point, smooth_gradient
from fastlogreg.objective.penalty import Penalty
from fastlogreg.objective.vectors import inner
from fastlogreg.solvers.subproblem.cholesky import cholesky, with_ridge
from fastlogreg.solvers.subproblem.explicit import solve_explicitly

# Every row counts as having this fraction of the mean curvature more, since its own may grow in the epoch.
CURVATURE_FLOOR = 0.25
# A variance below this fraction of the column's mean square is lost in cancellation.
VARIANCE_FLOOR = 1e-12

# With a diagonal preconditioner more steps are better, so batches have only this many rows.
SCALED_BATCH_SIZE = 16
# This many batches give the Lipschitz constant closely enough, since a step size that is too high is halved.
PROBED_BATCHES = 4
# So do this many power iterations on each.
POWER_ITERATIONS = 6

# After whitening, this many long steps do all that an epoch can.
WHITENED_BATCHES = 16
# Steps that add up to s Newton steps leave e⁻ˢ of the error, so more than this many gain little.
MAX_NEWTON_STEPS = 4
# They also add noise of √(s·coefficients/rows), so each Newton step needs this many rows per coefficient.
ROWS_PER_COEFFICIENT = 8
# A sampled Hessian errs by about √(coefficients/terms), so this many whiten to within a seventh.
HESSIAN_TERMS_PER_COEFFICIENT = 50
# A smaller sample than this saves no time worth having.
MIN_HESSIAN_TERMS = 5000


@dataclass(frozen=True)
class Schedule:
    """The user's settings for SGD, where None means automatic."""

    batch_size: int | None = None
    learning_rate: float | None = None
    seed: int = 0

    def __str__(self) -> str:
        return "sgd"


class Scaling(NamedTuple):
    """How to centre and scale the columns, and how often to draw each row."""

    centring: Centring
    diagonal: np.ndarray  # of the Hessian, for the centred columns
    repeats: np.ndarray  # how many times each row occurs in an epoch


def measure_scaling(loss: MemoryLoss, point: Point | None) -> Scaling:
    """Return the scaling under the rows' curvature at `point`, or under their weights alone if it is None."""
    weights = loss.weights
    if point is None:
        curvatures = weights
    else:
        curvatures = cast(MemoryHessian, point.loss.hessian).diagonal_weights.sum(axis=0)
        curvatures += weights * max(CURVATURE_FLOOR * curvatures.sum() / weights.sum(), LEAST_CURVATURE)
    total = curvatures.sum()
    (sums,), (square_sums,) = MemoryHessian(loss, curvatures[None]).moments()
    centring = Centring(loss, sums[:-1] / total)
    centred_square_sums = square_sums - total * np.append(centring.shift, 0) ** 2
    diagonal = np.maximum(centred_square_sums, VARIANCE_FLOOR * square_sums)

    # This is importance sampling. A heavy or outlying row would force small steps on all the others, so it
    # is split among several batches, in proportion to its Lipschitz constant.
    inverse_variances = np.divide(total, diagonal, out=np.zeros(len(diagonal)), where=diagonal > 0)
    importance = curvatures * scaled_row_norms(centring.loss, inverse_variances[:-1])
    repeats = np.rint(importance * (loss.n_rows / importance.sum()))
    min_repeats = np.where(weights > 0, 1.0, 0.0)
    return Scaling(centring, diagonal, np.maximum(repeats, min_repeats).astype(np.intp))


class ScaledEpoch:
    """Proximal steps on centred columns, each with a step size inverse to its curvature.

    The batches and step sizes are fixed at `point`, and can be run again from later points.
    """

    def __init__(
        self,
        loss: MemoryLoss,
        penalty: Penalty,
        point: Point,
        schedule: Schedule,
        random: np.random.Generator,
    ) -> None:
        # A user's learning rate applies to columns of unit variance, whatever the curvature.
        scaling = measure_scaling(loss, None if schedule.learning_rate else point)
        self.penalty = penalty
        self.centring = scaling.centring
        self.column_scales = np.sqrt(scaling.diagonal)
        self.is_unused = scaling.diagonal == 0  # the loss does not depend on these columns
        batch_size = schedule.batch_size or SCALED_BATCH_SIZE
        self.batches = Minibatches(self.centring.loss, scaling.repeats, batch_size, random)

        # A column's gradient, penalty and curvature are divided among the steps in which it takes part.
        n_steps = self.batches.expected_steps()
        self.fractions = 1 / np.maximum(n_steps, 1)
        unit_steps = np.divide(n_steps, scaling.diagonal, out=np.zeros(len(n_steps)), where=~self.is_unused)
        if schedule.learning_rate is None:
            # The mean row's constant is a floor, in case the probed batches have lost their curvature.
            row_lipschitz = n_steps[~self.is_unused].sum() / self.batches.n_draws
            lipschitz = max(self.batch_lipschitz(unit_steps, point, random), row_lipschitz)
            self.step_sizes = unit_steps / lipschitz
        else:
            self.step_sizes = unit_steps * schedule.learning_rate

    def batch_lipschitz(self, step_sizes: np.ndarray, point: Point, random: np.random.Generator) -> float:
        """Estimate the Lipschitz constant of a batch's gradient under these step sizes, as at least 1.

        It is the largest eigenvalue of √M·H·√M, for M = diag(step_sizes) and the batch's Hessian H at
        `point`. Power iteration finds it for each of the first few batches.
        """
        batches = self.batches
        coef = self.centring.centred_coef(point.coef)
        root_steps = np.sqrt(step_sizes)
        probed: Iterable[MemoryLoss]
        if batches.can_copy_batch:
            probed = map(batches.batch, range(min(PROBED_BATCHES, batches.n_batches)))
        else:  # so large a batch has about 1 / n_batches of the whole Hessian
            probed = [batches.loss]
            root_steps = root_steps / np.sqrt(batches.n_batches)
        largest = 1.0
        for batch in probed:
            hessian = batch.evaluate(coef).hessian
            direction = random.standard_normal(coef.shape)
            for _ in range(POWER_ITERATIONS):
                direction /= np.sqrt(inner(direction, direction)) or 1
                direction = root_steps * hessian.product(root_steps * direction)
            largest = max(largest, np.sqrt(inner(direction, direction)))
        return largest

    def run(self, point: Point, step_factor: float) -> np.ndarray:
        """Return the coefficients after an epoch from `point`, with the step sizes times `step_factor`."""
        coef = self.batches.run_scaled(
            snapshot=self.centring.centred_coef(point.coef),
            gradient=self.centring.centred_gradient(point.loss.gradient),
            penalty=self.penalty,
            step_sizes=self.step_sizes * step_factor,
            fractions=self.fractions,
        )
        coef[:, self.is_unused] = 0
        coef = self.centring.original_coef(self.penalty.clip(coef))
        return self.penalty.balance(coef)


def symmetric_inverse(matrix: np.ndarray) -> np.ndarray:
    """Return the inverse of a positive definite matrix, in row order, with both triangles filled."""
    lower = np.tril(lapack.dpotri(cholesky(matrix), lower=True)[0])
    return np.ascontiguousarray(lower + np.tril(lower, -1).T)


class WhitenedEpoch:
    """Steps preconditioned by the inverse of a sampled Hessian, so that correlated columns slow nothing.

    Under L1 or bounds, the epoch starts with a proximal Newton step. It then moves only the free set: the
    coefficients that this step leaves neither at zero nor at a bound. The penalty is smooth in those.

    `estimated_gap` is twice the decrease that the sampled Hessian predicts from `point`. It is not a bound.
    """

    def __init__(
        self, loss: MemoryLoss, penalty: Penalty, point: Point, step_factor: float, sample_factor: float
    ) -> None:
        """Sample the Hessian at `point`, and invert it over the free set.

        `step_factor`, at most 1, shortens the steps. The sample grows as `sample_factor / step_factor²`.
        """
        self.loss = loss
        self.penalty = penalty
        self.point = point
        self.step_factor = step_factor
        usual_terms = max(HESSIAN_TERMS_PER_COEFFICIENT * loss.n_coefficients, MIN_HESSIAN_TERMS)
        n_terms = usual_terms * sample_factor / step_factor**2
        # Both of these include the L2 penalty.
        self.hessian = with_ridge(point.loss.hessian.matrix(n_terms), penalty)
        self.gradient = smooth_gradient(point, penalty)

        if penalty.is_smooth:
            self.start = point.coef
            self.free = np.arange(point.coef.size)
            self.inverse = symmetric_inverse(self.hessian)
            self.estimated_gap = float(self.gradient.ravel() @ self.inverse @ self.gradient.ravel())
        else:
            step, predicted_decrease, *_ = solve_explicitly(
                self.hessian, self.gradient, point.coef, penalty, is_compiled=True
            )
            self.start = point.coef + step
            lower, upper = penalty.orthant(self.start)
            self.free = np.flatnonzero((lower < self.start) & (self.start < upper))
            self.inverse = symmetric_inverse(self.hessian[np.ix_(self.free, self.free)])
            self.estimated_gap = 2 * predicted_decrease

    def run(self, batch_size: int | None, random: np.random.Generator) -> np.ndarray:
        """Return the coefficients after the epoch. They are not finite if it diverged."""
        loss = self.loss
        penalty = self.penalty
        point = self.point
        repeats = measure_scaling(loss, point).repeats
        batch_size = batch_size or math.ceil(repeats.sum() / WHITENED_BATCHES)
        batches = Minibatches(loss, repeats, batch_size, random)

        # A batch has 1 / n_batches of the gradient, so the epoch adds up to `step_size` Newton steps.
        noise_limit = max(1, loss.n_rows / (ROWS_PER_COEFFICIENT * len(self.free)))
        stability_limit = batches.n_batches / 2  # half a Newton step for each batch
        step_size = self.step_factor * min(MAX_NEWTON_STEPS, noise_limit, stability_limit)
        end = batches.run_whitened(
            snapshot=point.coef,
            gradient=point.loss.gradient + penalty.l1 * np.sign(self.start),
            l2=penalty.l2,
            start=self.start,
            free=self.free,
            preconditioner=step_size * self.inverse,
        )
        if penalty.is_smooth or not np.isfinite(end).all():
            return end

        # The steps may have crossed zero or a bound, so project back in the Hessian's metric: take the
        # proximal Newton step again, with the gradient that would have led to `end`.
        gradient = self.gradient - (self.hessian @ (end - self.start).ravel()).reshape(end.shape)
        return (
            point.coef + solve_explicitly(self.hessian, gradient, point.coef, penalty, is_compiled=True).step
        )

"""Recursive Newton: the update of the columns whose curvature is kept as a dense block.

The problem is to minimise the penalised loss of all the rows of a stream while holding only its latest
batch. The loss of the earlier rows is replaced by a quadratic, with gradient g and Hessian H at the current
coefficients w. With L the loss of the new batch, P the penalty and D a small damping matrix, the update is

    w' = argmin over v of  L(v) + gᵀ(v - w) + ½ (v - w)ᵀ (H + D) (v - w) + P(v)
    g' = g + H (w' - w) + ∇L(w')
    H' = H + ∇²L(w')

The penalty never enters g or H, so it counts once, as it does in `fit`.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fastlogreg.design.centring import shifted
from fastlogreg.kernels.blas import serial_blas
from fastlogreg.objective.memory_loss import MemoryLoss
from fastlogreg.objective.penalised_loss import Objective, Point
from fastlogreg.objective.penalty import Penalty
from fastlogreg.objective.vectors import scatter
from fastlogreg.online.batch_newton import BatchProblem, Prior, matvec
from fastlogreg.online.damping import damping, usual_bounds, without_sentinels
from fastlogreg.online.fit_moments import with_moments
from fastlogreg.online.stream_batch import Batch, is_free_of_outliers
from fastlogreg.solvers.driver import fit_sample
from fastlogreg.solvers.plan import Request, sample_rows

# An update has enough rows to pay for factoring a Hessian.
UPDATE_ROWS_PER_COEFFICIENT = 2
# Hessians are subsampled. Their sampling errors average out over batches, so later ones need fewer terms.
FIRST_TERMS_PER_COEFFICIENT = 100
TERMS_PER_COEFFICIENT = 10
MIN_TERMS = 2000
# Unscanned batches are given the stream's average Hessian, until the rows since the last computed Hessian
# would make up this fraction of the stream.
MAX_EXTRAPOLATED_FRACTION = 0.4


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

    @classmethod
    def of_intercept(cls, quadratic: np.ndarray, weight_seen: float, has_intercept: bool) -> Self:
        """Return a block without columns, from each output's intercept, gradient and curvature."""
        coef, gradient, curvature = quadratic.T[:, :, None].copy()
        block = cls(coef, gradient, np.diagflat(curvature), has_intercept, coef, 0.0, centre=np.empty(0))
        return replace(block, weight_seen=weight_seen)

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
        """Return the state after one batch.

        Scanning a batch for outliers costs more than learning it. So if the last scanned batch had none, an
        array is first tried unscanned.
        """
        if self.assumed_column_bounds is not None and isinstance(batch.X, np.ndarray) and not batch.is_early:
            loss = batch.unscanned_loss(self.has_intercept, self.centre, self.assumed_column_bounds)
            if updated := self.try_update(batch, loss, penalty, unscanned=True):
                return updated
        centre = self.centre
        if centre is None and len(batch.labels) == 1:
            centre = np.zeros(batch.X.shape[1])  # centred on itself, one row would move only the intercept
        loss = batch.loss(self.has_intercept, centre)
        block = self.centred(loss.centre, penalty) if self.centre is None else self
        updated = block.try_update(batch, loss, penalty, unscanned=False)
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

    def centred(self, centre: np.ndarray, penalty: Penalty) -> Self:
        """Return the state before the first batch, for columns less this centre."""
        coef = penalty.clip(penalty.balance(shifted(self.coef, centre)))
        gradient = self.gradient
        if self.inherited_weight:  # at the earlier optimum, the loss's gradient cancelled the penalty's
            gradient = -penalty.l2 * coef - penalty.l1 * np.sign(coef)
        return replace(self, coef=coef, initial_coef=coef, gradient=gradient, centre=centre)

    def prior(self, loss: MemoryLoss, weight: float, batch_hessian: np.ndarray, bounds: np.ndarray) -> Prior:
        """Return the quadratic of all earlier rows, with the damping for a batch of this total weight."""
        weight_seen = self.weight_seen + weight
        mean_hessian = without_sentinels((self.hessian + batch_hessian) / weight_seen, bounds)
        inherited = self.inherited_hessian(mean_hessian, loss.centre)
        hessian = self.hessian + inherited + damping(loss, weight, mean_hessian, weight_seen, bounds)
        # The inherited rows' quadratic lies around the coefficients that were fitted to them.
        gradient = self.gradient + matvec(inherited, self.coef - self.initial_coef)
        return Prior(self.coef, weight_seen, gradient, hessian)

    def try_update(self, batch: Batch, loss: MemoryLoss, penalty: Penalty, unscanned: bool) -> Self | None:
        """Return the state after a batch with this loss, or None if the batch is rejected.

        A scanned batch is always accepted. An unscanned one is rejected if its gradient breaks the assumed
        column bounds or it needs more than one Newton step.
        """
        weight = batch.weight
        weight_seen = self.weight_seen + weight
        per_coefficient = max(FIRST_TERMS_PER_COEFFICIENT * weight / weight_seen, TERMS_PER_COEFFICIENT)
        n_terms = max(per_coefficient * self.coef.size, MIN_TERMS)
        at_start = loss.evaluate(self.coef)
        if unscanned and not (np.abs(at_start.gradient) <= weight * loss.column_bounds).all():
            return None  # NaN fails the comparison too
        weight_since_hessian = weight_seen - self.weight_at_last_hessian
        extrapolate = unscanned and weight_since_hessian < MAX_EXTRAPOLATED_FRACTION * weight_seen
        if extrapolate:
            batch_hessian = self.hessian * (weight / self.weight_seen)
        else:
            batch_hessian = at_start.hessian.matrix(n_terms)
        bounds = loss.column_bounds
        if not (unscanned or self.has_loose_bounds):
            bounds = usual_bounds(batch.X, loss, self.coef)

        problem = BatchProblem(loss, self.prior(loss, weight, batch_hessian, bounds), penalty, n_terms)
        start = problem.point(self.coef, at_start)
        is_cold_start = weight_seen == weight and not self.inherited_weight
        if is_cold_start and (guess := sample_start(problem)) and guess.value < start.value:
            start = guess
            batch_hessian = guess.loss.hessian.matrix(n_terms)
        solution = problem.solve(start, batch_hessian, in_one_step=unscanned)
        if solution is None:
            return None
        return replace(
            self,
            coef=solution.coef,
            gradient=self.gradient + matvec(self.hessian, solution.coef - self.coef) + solution.gradient,
            hessian=self.hessian + solution.hessian,
            weight_seen=weight_seen,
            weight_at_last_hessian=self.weight_at_last_hessian if extrapolate else weight_seen,
            has_loose_bounds=False,
        )

    def widened(self, positions: np.ndarray, n_features: int) -> Self:
        """Return the state with more columns, which were zero so far. Its own are at `positions`."""
        kept = np.append(positions, n_features)
        size = n_features + 1
        flat = (size * np.arange(len(self.coef))[:, None] + kept).ravel()
        hessian = np.zeros((len(self.coef) * size,) * 2)
        hessian[np.ix_(flat, flat)] = self.hessian
        moments = self.inherited_moments
        return replace(
            self,
            coef=scatter(self.coef, kept, size),
            gradient=scatter(self.gradient, kept, size),
            initial_coef=scatter(self.initial_coef, kept, size),
            hessian=hessian,
            inherited_moments=None if moments is None else scatter(moments, positions, n_features),
            centre=scatter(np.asarray(self.centre), positions, n_features),
            assumed_column_bounds=None,
        )


def sample_start(problem: BatchProblem) -> Point | None:
    """Return the point that fits a sample of a large first batch, or None if the batch is too small."""
    n_sampled = sample_rows(problem.loss)
    coef = fit_sample(Objective(problem.loss, problem.penalty), n_sampled, Request()) if n_sampled else None
    return None if coef is None else problem.evaluate(coef)

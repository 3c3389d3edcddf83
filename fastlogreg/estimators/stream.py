"""What a model keeps between calls of `partial_fit`.

Pickles hold the attributes of these classes by name, so renaming one breaks users' checkpoints.
"""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from fastlogreg.estimators.settings import Settings
from fastlogreg.frames.encoder import Encoder
from fastlogreg.kernels.threads import serial_blas
from fastlogreg.objective.interface import Loss
from fastlogreg.objective.penalty import Penalty
from fastlogreg.online.block_learner import BlockLearner
from fastlogreg.online.row_learner import RowLearner
from fastlogreg.online.stream_batch import Batch, concatenate_batches
from fastlogreg.problem import Problem
from fastlogreg.solvers.methods.svrg import Schedule

# The most coefficients for a full Hessian, which takes a few milliseconds to factor at this size.
MAX_BLOCK_COEFFICIENTS = 512


@dataclass(frozen=True)
class Columns:
    """Stands in for a `Loss` when a penalty is built. The moments are updated only under `standardize`."""

    n_features: int
    weight: float = 0.0
    mean: Any = 0.0
    variance: Any = 0.0

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the weighted mean and variance of each column."""
        return self.mean, self.variance + np.zeros(self.n_features)

    def including(self, batch: Batch) -> "Columns":
        """Return the pooled moments of the rows so far and the batch."""
        batch_mean, batch_variance = batch.loss(True, None).moments()
        weight = self.weight + batch.weight
        fraction = batch.weight / weight
        shift = batch_mean - self.mean
        within = (1 - fraction) * self.variance + fraction * batch_variance
        between = fraction * (1 - fraction) * shift**2
        return Columns(self.n_features, weight, self.mean + fraction * shift, within + between)


class Stream:
    """Buffers small batches until the learner has enough rows. Reading never changes later results."""

    def __init__(
        self,
        coef: np.ndarray,
        inherited_weight: float,
        settings: Settings,
        schedule: Schedule,
        encoder: Encoder | None,
    ) -> None:
        """Start from `coef`, intercept last, which was fitted to rows of total weight `inherited_weight`."""
        self.encoder = encoder
        self.schedule = schedule
        has_intercept = settings.reading.fit_intercept
        if not has_intercept:
            coef[:, -1] = 0
        self.learner: BlockLearner | RowLearner
        if coef.size <= MAX_BLOCK_COEFFICIENTS and schedule.learning_rate is None:
            self.learner = BlockLearner(coef, inherited_weight, has_intercept, schedule.batch_size)
        else:
            self.learner = RowLearner(coef, inherited_weight, has_intercept, schedule.learning_rate)
        self.columns = Columns(coef.shape[1] - 1)
        self.settings = settings
        self.penalty = self.penalty_for(settings, self.columns)
        self.waiting: list[Batch] = []  # the buffer of batches that are not learned yet
        self.n_waiting = 0  # the rows in that buffer
        # The last result of `read`. The estimator compares its own with it, to detect a user's edits.
        self.shown: tuple[np.ndarray, np.ndarray] | None = None

    def penalty_for(self, settings: Settings, columns: Columns) -> Penalty:
        """Return the penalty that the settings give for columns with these moments."""
        return settings.penalty(Problem(cast(Loss, columns), np.empty(0), self.encoder, False))

    def add(self, batch: Batch, settings: Settings) -> None:
        """Learn the batch, or buffer it if it is small. If it or the settings are bad, nothing changes."""
        penalty = self.penalty if settings is self.settings else self.penalty_for(settings, self.columns)
        if not batch.weight:
            batch.checked_matrix()
        elif len(batch.labels) < self.learner.min_rows:
            self.waiting.append(batch.checked_copy())
            self.n_waiting += len(batch.labels)
        else:
            self.columns, penalty = self.train(self.learner, batch, settings, penalty)
        self.settings = settings
        self.penalty = penalty
        self.shown = None
        if self.waiting and max(self.n_waiting, len(batch.labels)) >= self.learner.min_rows:
            buffered = concatenate_batches(self.waiting)
            self.columns, self.penalty = self.train(self.learner, buffered, settings, penalty)
            self.waiting = []
            self.n_waiting = 0

    def train(
        self, learner: BlockLearner | RowLearner, batch: Batch, settings: Settings, penalty: Penalty
    ) -> tuple[Columns, Penalty]:
        """Update `learner` from the batch, and return the column moments and the penalty that include it."""
        columns = self.columns
        if settings.standardize:
            columns = columns.including(batch)
            penalty = self.penalty_for(settings, columns)
        with serial_blas() if isinstance(learner, BlockLearner) else nullcontext():
            learner.learn(batch, penalty)
        return columns, penalty

    def read(self) -> tuple[np.ndarray, np.ndarray]:
        """Return `coef_` and `intercept_`. Buffered rows are included by training a copy of the learner."""
        if self.shown is None:
            learner = self.learner
            if self.waiting:
                learner = learner.copy()
                self.train(learner, concatenate_batches(self.waiting), self.settings, self.penalty)
            coef = self.penalty.balance(learner.coefficients().copy("K"))
            self.shown = coef[:, :-1], coef[:, -1]
        return self.shown

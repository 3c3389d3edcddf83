"""What a model keeps between calls of `partial_fit`: the learner, and rows that wait for its next update.

One thread at a time may add rows, while any number read. Adding computes its result on copies, and holds the
lock only to adopt it.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, cast

import numpy as np

from fastlogreg.caching import cached_property
from fastlogreg.estimators.settings import Settings
from fastlogreg.frames.encoder import Encoder
from fastlogreg.objective.interface import Loss
from fastlogreg.objective.penalty import Penalty
from fastlogreg.objective.vectors import scatter
from fastlogreg.online.learner import Learner, Options, Update
from fastlogreg.online.stream_batch import Batch, concatenate_batches
from fastlogreg.problem import Problem, Reading
from fastlogreg.solvers.tolerance import Stop

# The fields of `Settings` from which a penalty is built.
PENALTY_SETTINGS = ("C", "l1_ratio", "penalty_factor", "bounds", "standardize")


class ScalingMoments(NamedTuple):
    """Stands in for a `Loss` when a penalty is built. The moments are updated only under `standardize`."""

    n_features: int
    weight: float = 0.0
    mean: Any = 0.0
    variance: Any = 0.0

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the weighted mean and variance of each column."""
        return self.mean, self.variance + np.zeros(self.n_features)

    def including(self, batch: Batch) -> "ScalingMoments":
        """Return the pooled moments of the rows so far and the batch."""
        batch_mean, batch_variance = batch.loss(True, None).moments()
        weight = self.weight + batch.weight
        fraction = batch.weight / weight
        shift = batch_mean - self.mean
        within = (1 - fraction) * self.variance + fraction * batch_variance
        between = fraction * (1 - fraction) * shift**2
        return ScalingMoments(self.n_features, weight, self.mean + fraction * shift, within + between)

    def widened(self, positions: np.ndarray, n_features: int) -> "ScalingMoments":
        """Return the moments after columns of zeros have been inserted around `positions`."""
        if not self.weight:
            return ScalingMoments(n_features)
        mean, variance = scatter(np.array([self.mean, self.variance]), positions, n_features)
        return ScalingMoments(n_features, self.weight, mean, variance)


@dataclass(frozen=True, eq=False)
class Setup:
    """Holds what turns a model's parameters into the learner's options."""

    settings: Settings
    encoder: Encoder | None
    moments: ScalingMoments
    half_life: float
    batch_size: int | None

    @cached_property
    def options(self) -> Options:
        settings = self.settings
        is_smooth = settings.bounds is None and (settings.l1_ratio == 0 or np.isinf(settings.C))
        return Options(self.penalty_of, is_smooth, self.half_life, self.batch_size)

    @cached_property
    def whole_penalty(self) -> Penalty:
        return self.penalty_for(self.moments)

    def penalty_for(self, moments: ScalingMoments) -> Penalty:
        return self.settings.penalty(Problem(cast(Loss, moments), np.empty(0), self.encoder, False))

    def penalty_of(self, columns: np.ndarray) -> Penalty:
        """Return the penalty of these columns. If all are alike, that costs nothing for the others."""
        if len(columns) == self.moments.n_features:
            return self.whole_penalty
        settings = self.settings
        has_options = (
            settings.standardize or settings.penalty_factor is not None or settings.bounds is not None
        )
        if self.encoder or has_options:
            return self.whole_penalty.columns(columns)
        return self.penalty_for(ScalingMoments(len(columns)))

    def with_moments(self, moments: ScalingMoments, encoder: Encoder | None) -> Self:
        return type(self)(self.settings, encoder, moments, self.half_life, self.batch_size)

    def including(self, batch: Batch) -> Self:
        """Return the setup whose penalty is scaled by the batch's rows too."""
        if not self.settings.standardize:
            return self
        return self.with_moments(self.moments.including(batch), self.encoder)


class Stream:
    """Buffers small batches until the learner has enough rows. Reading never changes later results."""

    def __init__(self, learner: Learner, setup: Setup, waiting: tuple[Batch, ...] = ()) -> None:
        self.learner = learner
        self.setup = setup
        self.waiting = waiting
        self.n_waiting = sum(len(batch.labels) for batch in waiting)
        self.lock = threading.RLock()
        self.preview: tuple[Update, Setup] | None = None  # the state with the waiting rows, once it is read
        # The last result of `read`. The estimator compares its own with it, to detect a user's edits.
        self.shown: tuple[np.ndarray, np.ndarray] | None = None

    def prepare(self, batch: Batch, setup: Setup) -> Callable[[], None]:
        """Learn the batch without changing anything, and return the function that adopts the result.

        That function can be run again if it is interrupted. A bad batch or setup raises ValueError here.
        """
        if setup is not self.setup:
            setup.penalty_of(np.arange(1))  # refuses a bad penalty_factor or bounds before any rows wait
        waiting = self.waiting
        n_waiting = self.n_waiting
        update = None
        min_rows = self.learner.min_rows(setup.options)
        if not batch.weight:
            batch.check()
        elif waiting or len(batch.labels) < min_rows:
            waiting = (*waiting, batch.checked_copy())
            n_waiting += len(batch.labels)
        else:
            update, setup = self.learn(batch, setup)
        if n_waiting >= min_rows:
            update, setup = self.learn(concatenate_batches(waiting), setup)
            waiting = ()
            n_waiting = 0

        def adopt() -> None:
            with self.lock:
                if update:
                    self.learner.commit(update)
                vars(self).update(setup=setup, waiting=waiting, n_waiting=n_waiting, preview=None, shown=None)

        return adopt

    def learn(self, batch: Batch, setup: Setup) -> tuple[Update, Setup]:
        batch = batch._replace(is_early=self.learner.stays_small(batch))
        setup = setup.including(batch)
        return self.learner.update(batch, setup.options), setup

    def with_waiting_rows(self) -> tuple[Update, Setup]:
        """Return the state as it would be if the waiting rows were learned now. The lock must be held."""
        if not self.waiting:
            return Update(self.learner.core), self.setup
        if not self.preview:
            self.preview = self.learn(concatenate_batches(self.waiting), self.setup)
        return self.preview

    def read_features(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return `coef_[:, features]` and `intercept_`, at a cost that does not depend on the width."""
        with self.lock:
            update, setup = self.with_waiting_rows()
            coef = self.learner.coefficients(features, update, setup.options)
        return coef[:, :-1], coef[:, -1]

    def read(self) -> tuple[np.ndarray, np.ndarray]:
        """Return `coef_` and `intercept_`, which the caller must not change."""
        with self.lock:
            if self.shown is None:
                features = self.learner.used_features(self.with_waiting_rows()[0])
                if self.setup.settings.bounds is not None:  # which may exclude zero
                    features = np.arange(self.learner.n_features)
                used, intercept = self.read_features(features)
                coef = np.zeros((len(used), self.learner.n_features))
                coef[:, features] = used
                self.shown = coef, intercept
            return self.shown

    def widened(self, encoder: Encoder, positions: np.ndarray) -> "Stream":
        """Return the stream for an encoder with more levels, in which its columns are at `positions`."""
        n_features = len(encoder.source_)
        setup = self.setup.with_moments(self.setup.moments.widened(positions, n_features), encoder)
        waiting = tuple(batch.widened(positions, n_features) for batch in self.waiting)
        return Stream(self.learner.widened(positions, n_features), setup, waiting)

    def copy(self) -> "Stream":
        """Return an independent stream. The lock must be held."""
        duplicate = Stream(Learner.from_state(self.learner.to_state()), self.setup, self.waiting)
        duplicate.preview = self.preview
        duplicate.shown = self.shown
        return duplicate

    def to_state(self) -> dict[str, Any]:
        """Return the state for a model file. Waiting rows are learned first, so that it holds no raw data."""
        with self.lock:
            update, setup = self.with_waiting_rows()
            learner = self.copy().learner
        learner.commit(update)
        return {"learner": learner.to_state(), "moments": setup.moments._asdict()}

    def pickled(self) -> dict[str, Any]:
        """Return the whole state as plain values, with the parameters of the last batch, for `unpickled`."""
        with self.lock:
            setup = self.setup
            return {
                "learner": self.learner.to_state(),
                "moments": setup.moments._asdict(),
                "waiting": [batch.to_state() for batch in self.waiting],
                "penalty": {name: getattr(setup.settings, name) for name in PENALTY_SETTINGS},
                "half_life": setup.half_life,
                "batch_size": setup.batch_size,
            }


def unpickled(state: dict[str, Any], encoder: Encoder | None) -> Stream:
    """Rebuild a stream. Its settings serve only to read it, since the next batch checks the model's anew."""
    reading = Reading(fit_intercept=state["learner"]["has_intercept"])
    settings = Settings(solver="auto", stop=Stop(0.0, 0), reading=reading, **state["penalty"])
    return stream_from(state, settings, encoder, state["half_life"], state["batch_size"], state["waiting"])


def stream_from(
    state: dict[str, Any],
    settings: Settings,
    encoder: Encoder | None,
    half_life: float,
    batch_size: int | None,
    waiting: list[dict[str, Any]],
) -> Stream:
    """Rebuild a stream from plain values."""
    setup = Setup(settings, encoder, ScalingMoments(**state["moments"]), half_life, batch_size)
    return Stream(Learner.from_state(state["learner"]), setup, tuple(map(Batch.from_state, waiting)))

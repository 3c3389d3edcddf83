"""The data that a model was fitted to, and what its weights and trials say about the observations in it."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from fastlogreg.caching import cached_property
from fastlogreg.inference.likelihood import log_binomial_coefficients, saturated_loss
from fastlogreg.inputs.batch import outcomes_of
from fastlogreg.inputs.containers import is_dask
from fastlogreg.inputs.counts import is_whole_count
from fastlogreg.inputs.outcomes import Outcomes, class_factors_of, with_class_factors
from fastlogreg.objective.interface import Loss
from fastlogreg.out_of_core.sources import in_memory, read_source
from fastlogreg.problem import Problem, Reading


class Counts(NamedTuple):
    """Holds the successes, trials and sample weights of the rows that have both trials and weight."""

    successes: np.ndarray
    trials: np.ndarray
    weights: np.ndarray

    def are_whole(self) -> bool:
        """Return whether all successes and trials are whole numbers, up to round-off."""
        return all(is_whole_count(values, self.trials).all() for values in (self.successes, self.trials))


@dataclass(frozen=True, eq=False)
class Observations:
    """Holds the user's arguments. Reading `problem` checks them, so it comes before all that uses values."""

    X: Any
    y: Any
    reading: Reading
    sample_weight: Any
    weight_type: str | None
    offset: Any
    trials: Any
    groups: Any

    @cached_property
    def problem(self) -> Problem:
        return read_source(
            self.X, self.y, self.reading, self.sample_weight, self.offset, self.trials, self.groups
        )

    @cached_property
    def fetched(self) -> list[Any]:
        """These are y, the sample weights and the trials, in memory."""
        return in_memory(y=self.y, sample_weight=self.sample_weight, trials=self.trials)

    @cached_property
    def outcomes(self) -> Outcomes:
        """These are the labels and weights before any class weights, in memory."""
        return outcomes_of(*self.fetched)

    @cached_property
    def counts(self) -> Counts:
        """These are the rows' counts in memory, which exist only if there are trials."""
        y, sample_weight, given_trials = self.fetched
        successes, trials, weights = np.broadcast_arrays(
            np.asarray(y, np.float64).ravel(),
            np.asarray(given_trials, np.float64),
            np.asarray(1 if sample_weight is None else sample_weight, np.float64),
        )
        is_used = (trials > 0) & (weights > 0)
        return Counts(successes[is_used], trials[is_used], weights[is_used])

    @cached_property
    def class_weights(self) -> np.ndarray:
        """This is the weight that `class_weight` gives each class."""
        if self.reading.class_weight is None:
            return np.ones(len(self.problem.classes))
        return class_factors_of(self.outcomes, self.reading.class_weight)

    @property
    def is_reweighted(self) -> bool:
        """This tells whether some weights say how much an observation counts, not how often it occurred."""
        return self.weight_type == "sampling" or self.reading.class_weight is not None

    @cached_property
    def is_fractional(self) -> bool:
        """This tells whether some counts are not whole, so that the outcomes cannot be binomial."""
        return self.trials is not None and not self.counts.are_whole()

    @property
    def has_trials_as_frequencies(self) -> bool:
        """This tells whether the frequency weights turn fractions into whole counts, as trials would."""
        if not (self.weight_type == "frequency" and self.is_fractional):
            return False
        successes, trials, weights = self.counts
        has_fractions = not is_whole_count(successes, trials).all()
        return has_fractions and bool(is_whole_count(successes * weights, trials * weights).all())

    @property
    def has_whole_counts(self) -> bool:
        return self.trials is not None and not self.is_fractional

    @property
    def is_pseudo_likelihood(self) -> bool:
        """This tells whether the loss is something other than the data's negative log-likelihood."""
        return self.is_reweighted or self.is_fractional

    @cached_property
    def n_observations(self) -> float:
        """This is the number of rows with weight, each repeated by its frequency weight."""
        n_distinct = self.problem.loss.n_rows
        if self.weight_type != "frequency":
            return n_distinct
        _, sample_weight, _ = self.fetched
        frequencies = np.asarray(sample_weight, np.float64)
        if not frequencies.ndim:
            return float(frequencies * n_distinct)
        if np.count_nonzero(frequencies) == n_distinct:
            return float(frequencies.sum())
        # Some rows have no trials, or belong to a class without weight.
        weights = with_class_factors(self.outcomes, self.class_weights).weights
        return float(frequencies.sum(where=np.asarray(weights, bool)))

    @property
    def n_trials(self) -> float:
        """This is the number of trials with weight, each repeated by its frequency weight."""
        _, trials, weights = self.counts
        return float(trials @ weights if self.weight_type == "frequency" else trials.sum())

    @property
    def unit_weight(self) -> float:
        """This is the weight that one observation carries."""
        mean_weight = self.problem.loss.mean_weight
        return mean_weight if self.weight_type == "sampling" else min(1, mean_weight)

    def likelihood_constant(self) -> float:
        """Return what the log-likelihood adds to the negative loss. A pseudo-likelihood adds nothing."""
        if self.trials is None or self.is_pseudo_likelihood:
            return 0.0
        successes, trials, weights = self.counts
        return float(weights @ log_binomial_coefficients(successes, trials))

    def saturated_loss(self) -> float:
        """Return the least loss that any model could have on these rows."""
        if self.trials is None:  # then nothing need be fetched
            return 0.0
        y, sample_weight, trials = self.fetched
        return saturated_loss(y, sample_weight, trials, self.reading.class_weight)

    def loss_with_weights_to(self, power: float) -> Loss:
        """Read the rows again, with the sample weights raised to `power` and the same class weights."""
        if is_dask(self.sample_weight):
            weights = self.sample_weight.astype(np.float64)
        else:
            weights = np.asarray(self.sample_weight, np.float64)
        class_weight = dict(zip(self.problem.classes.tolist(), self.class_weights, strict=True))
        reading = replace(self.reading, class_weight=class_weight)
        return replace(self, sample_weight=weights**power, reading=reading).problem.loss

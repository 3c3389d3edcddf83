"""Outcomes that are counts of successes out of trials, and telling those from rates."""

from enum import IntEnum
from typing import Any

import numpy as np

from fastlogreg.inputs.arrays import check_weights, per_row
from fastlogreg.inputs.outcomes import Outcomes
from fastlogreg.messages import RowError

# A count that was computed as rate × trials, even in float32, is right to within this fraction of itself.
COUNT_ROUND_OFF = 1e-6


class CountEvidence(IntEnum):
    """Says what the values of y show it to hold. Over several batches, the largest member wins."""

    NONE = 0
    RATES = 1  # y is at most 1, and has a fraction in a row of several trials
    COUNTS = 2  # y exceeds 1


def read_counts(y: np.ndarray, trials: Any, weights: np.ndarray | None) -> tuple[Outcomes, CountEvidence]:
    """Return counts of successes as proportions that are weighted by their trials."""
    counts = check_weights(trials, len(y), "trials")
    assert counts is not None
    successes = per_row(y, len(y), "y")
    if (impossible := (successes < 0) | (successes > counts * (1 + COUNT_ROUND_OFF))).any():
        row = impossible.argmax()
        found = f" has {successes[row]:g} of {counts[row]:g}."
        raise RowError("y must lie between 0 and trials, but row ", row, found)
    proportions = np.divide(np.minimum(successes, counts), counts, out=np.zeros(len(y)), where=counts > 0)
    outcomes = Outcomes(np.array([0, 1]), proportions, counts if weights is None else counts * weights)
    return outcomes, weigh_evidence(successes, counts)


def is_whole_count(counts: np.ndarray, trials: np.ndarray) -> np.ndarray:
    """Mark the counts that are whole numbers, up to round-off."""
    nearest = np.rint(counts)
    return np.abs(counts - nearest) <= COUNT_ROUND_OFF * np.maximum(nearest, np.minimum(trials, 1))


def weigh_evidence(successes: np.ndarray, trials: np.ndarray) -> CountEvidence:
    """Return whether the values look like rates. Counts may have fractions too, such as a half for a tie."""
    if successes.max(initial=0) > 1 + COUNT_ROUND_OFF:
        return CountEvidence.COUNTS
    return (
        CountEvidence.RATES
        if (~is_whole_count(successes, trials) & (trials > 1)).any()
        else CountEvidence.NONE
    )


def refuse_rates(evidence: CountEvidence) -> None:
    """Raise ValueError if y, over all the rows of a fit, holds rates in place of counts."""
    if evidence is CountEvidence.RATES:
        raise ValueError(
            "With trials, y must count the successes, but it holds rates from 0 to 1. Pass `y * trials`. "
            "If these are counts after all, pass `y / trials`, `trials=1`, and the trials as sample_weight."
        )

"""From noisy timings of two sides to an interval for their ratio, and a verdict."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.stats.mstats import trimmed_mean_ci

# Fewer rounds say too little about their own spread; more take too long to be worth waiting for.
MIN_ROUNDS, MAX_ROUNDS = 4, 20
# The chance that any one of a run's intervals misses its true ratio.
FAMILY_ERROR = 0.05
# The share of rounds dropped at each end, so that one disturbed round cannot hide a regression.
TRIM = 0.15


class Interval(NamedTuple):
    """New time over base time. `verdict` is "slower", "faster", "same" or "inconclusive"."""

    low: float
    ratio: float
    high: float
    rounds: int
    verdict: str


def interval(ratios: Sequence[float], cases: int, threshold: float) -> Interval:
    """A trimmed t interval over independent rounds, widened for the number of cases in the run.

    A case is slower once it is surely above half the threshold, and cleared once it is surely below one and
    a half times it. The overlap lets every true ratio be settled in a finite number of rounds.
    """
    logs = np.log(ratios)
    low, high = np.exp(trimmed_mean_ci(logs, limits=(TRIM, TRIM), alpha=FAMILY_ERROR / cases))
    alarm, clear = 1 + threshold / 2, 1 + threshold * 1.5
    if low > alarm:
        verdict = "slower"
    elif high < 1 / alarm:
        verdict = "faster"
    else:
        verdict = "same" if high < clear else "inconclusive"
    return Interval(low, np.sqrt(low * high), high, len(ratios), verdict)


def settle(
    play_round: Callable[[list[str]], dict[str, float]], names: list[str], threshold: float
) -> dict[str, Interval]:
    """Play rounds of the cases that are still open. A case for which a round gives no ratio is dropped."""
    ratios: dict[str, list[float]] = {name: [] for name in names}
    intervals: dict[str, Interval] = {}
    open_cases = names
    for played in range(1, MAX_ROUNDS + 1):
        if not open_cases:
            break
        latest = play_round(open_cases)
        for name, ratio in latest.items():
            ratios[name].append(ratio)
            if played >= MIN_ROUNDS:
                intervals[name] = interval(ratios[name], len(names), threshold)
        open_cases = [
            name for name in latest if played < MIN_ROUNDS or intervals[name].verdict == "inconclusive"
        ]
    return intervals

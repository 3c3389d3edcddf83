"""The p-values and intervals of a summary by likelihood, each computed when it is first read."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import Lock
from typing import Any

import numpy as np

from fastlogreg.deferred import special
from fastlogreg.inference.profile import Profiler
from fastlogreg.kernels.blas import serial_blas
from fastlogreg.kernels.tasks import using_threads

# The level of the printed table, whose intervals a pickle always holds.
PRINTED_LEVEL = 0.95


def normal_quantile(level: float) -> float:
    """Return how many standard errors a two-sided interval of this level reaches."""
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, such as 0.95. Got {level!r}.")
    return float(-special.ndtri((1 - level) / 2))


class RatioFigures:
    """Keeps the figures, over `Summary.coef.ravel()`. After pickling it has those, but no profiler."""

    def __init__(
        self,
        profiler: Profiler | None,
        p_values: np.ndarray | None = None,
        intervals: dict[float, np.ndarray] | None = None,
    ) -> None:
        self.profiler = profiler
        self.known_p_values = p_values
        self.known_intervals = dict(intervals or {})
        self.lock = Lock()  # refits share the design matrix's work space

    def without_data(self) -> dict[str, Any]:
        """Return plain values from which the constructor restores the figures, but not the data."""
        self.intervals(PRINTED_LEVEL)
        return {"profiler": None, "p_values": self.p_values(), "intervals": dict(self.known_intervals)}

    def test(self, terms: np.ndarray) -> tuple[float, int]:
        """Return `Profiler.test`."""
        with self.refitting("another likelihood-ratio test") as profiler:
            return profiler.test(terms)

    def p_values(self) -> np.ndarray:
        """Return each term's p-value against zero, from χ² with one degree of freedom."""
        if self.known_p_values is None:
            with self.refitting("p-values") as profiler:
                statistics = np.full(len(profiler.reasons), np.nan)
                for term in np.flatnonzero(profiler.reasons != "aliased"):
                    statistics[term] = profiler.test(np.array([term]))[0]
            self.known_p_values = special.chdtrc(1, statistics)
        return self.known_p_values.copy()

    def intervals(self, level: float) -> np.ndarray:
        """Return the lower and upper end of each term's profile interval."""
        level = float(level)
        if level not in self.known_intervals:
            z = normal_quantile(level)
            with self.refitting(f"intervals at the level {level:g}") as profiler:
                ends = np.full((len(profiler.reasons), 2), np.nan)
                for term in np.flatnonzero(profiler.reasons != "aliased").tolist():
                    ends[term] = profiler.interval(term, z)
            self.known_intervals[level] = ends
        return self.known_intervals[level].copy()

    @contextmanager
    def refitting(self, wanted: str) -> Iterator[Profiler]:
        """Give the profiler, with threads arranged as for a fit, or raise ValueError if the data is gone."""
        if self.profiler is None:
            raise ValueError(
                f"This summary was pickled or copied, so it no longer has the data to compute {wanted}. It "
                f"has p-values, and intervals at the levels {sorted(self.known_intervals)}. Ask for other "
                "figures before pickling, or call summary again."
            )
        with self.lock, serial_blas(), using_threads(self.profiler.space.loss.n_jobs):
            self.profiler.check_data()
            yield self.profiler

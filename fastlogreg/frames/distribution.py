"""The distribution of a numeric column, from which knots and the edges of bins are taken.

It is exact up to MOST_VALUES distinct values. Past that, values are rounded up, by as few bits as will do.
The result depends only on the rows, and not on their order or on how they were split into batches.
"""

from bisect import bisect_left
from dataclasses import dataclass
from typing import Self

import numpy as np

MOST_VALUES = 2**16
MANTISSA_BITS = 52
MAGNITUDE_BITS = np.int64(2**63 - 1)


def ordered_bits(bits: np.ndarray) -> np.ndarray:
    """Map the bits of floats to integers that sort as the floats do."""
    return np.where(bits < 0, -(bits & MAGNITUDE_BITS), bits)


def from_ordered_bits(keys: np.ndarray) -> np.ndarray:
    return np.copysign(np.abs(keys).view(np.float64), keys)


def count_distinct(ordered: np.ndarray) -> int:
    return 1 + int(np.count_nonzero(ordered[1:] != ordered[:-1]))


@dataclass(frozen=True)
class Distribution:
    values: np.ndarray  # rising
    weights: np.ndarray  # positive
    n_bits: int = 0  # that were rounded away

    @classmethod
    def of(cls, values: np.ndarray, weights: np.ndarray | None, n_bits: int = 0) -> Self:
        """Leave out the values that are NaN or have no weight."""
        is_used = ~np.isnan(values) if weights is None else ~np.isnan(values) & (weights > 0)
        values = values[is_used].astype(np.float64, copy=False)
        if weights is None:
            values, weights = np.sort(values), np.ones(len(values))
        else:
            order = np.argsort(values)
            values, weights = values[order], weights[is_used][order]
        keys = -ordered_bits(values.view(np.int64))  # negated, since a shift rounds down
        # Rounding further never splits a value, so bisection finds the fewest bits.
        n_bits += bisect_left(
            range(n_bits, MANTISSA_BITS), True, key=lambda bits: count_distinct(keys >> bits) <= MOST_VALUES
        )
        keys >>= n_bits
        firsts = np.flatnonzero(np.diff(keys, prepend=keys[:1] + 1))
        return cls(from_ordered_bits(-keys[firsts] << n_bits), np.add.reduceat(weights, firsts), n_bits)

    def __add__(self, other: Self) -> Self:
        values, weights = np.append(self.values, other.values), np.append(self.weights, other.weights)
        return self.of(values, weights, max(self.n_bits, other.n_bits))

    def quantiles(self, n_parts: int, interpolated: bool) -> np.ndarray:
        """Return `np.quantile` at 0, 1/n, … 1, by the method "linear" or else "lower".

        A weight counts as that many rows, once the weights are scaled so that none is below 1.
        """
        if not len(self.values):
            return self.values
        least = max(self.weights.min(), 1e-200 * self.weights.max())  # so that the sums stay finite
        ends = np.cumsum(self.weights / min(1, least))
        ranks = (ends[-1] - 1) * np.arange(n_parts + 1) / n_parts
        lower, upper = (
            self.values.take(ends.searchsorted(np.floor(ranks) + step), mode="clip") for step in (0.5, 1.5)
        )
        return lower + ranks % 1 * (upper - lower) if interpolated else lower

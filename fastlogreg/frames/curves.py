"""The two ways to let a number act non-linearly: a natural cubic spline, and bins.

The fields of these classes are keys in model files and pickles, so their names are part of the format.
"""

from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from numbers import Real
from typing import Any

import numpy as np

from fastlogreg.caching import cached_property
from fastlogreg.deferred import interpolate
from fastlogreg.frames.columns import Level, Name
from fastlogreg.frames.distribution import Distribution
from fastlogreg.frames.features import Categorical, learn_categorical
from fastlogreg.frames.output_names import Knot, OutputKey
from fastlogreg.frames.readers.base_table import Factors
from fastlogreg.frames.statistics import LevelCounts, NumericSums

# A label shows at least this many digits of a number that is not whole.
LABEL_DIGITS = 4
# A float32 keeps this many digits of any decimal.
FLOAT32_DIGITS = 6

# A number of columns or of bins, or else the knots or the edges themselves.
Wanted = int | list[float]


@dataclass(frozen=True)
class Spline:
    """Output k is the natural cubic spline that is 1 at knot k + 1 and 0 at the other knots.

    So a coefficient is the log-odds at its knot, less those at the first. Past the ends it is a line.
    """

    name: Name
    knots: list[float]
    fill: float | None = None  # as in `Numeric`
    flagged: bool = False

    @property
    def n_functions(self) -> int:
        return len(self.knots) - 1

    @property
    def width(self) -> int:
        return self.n_functions + self.flagged

    def output_keys(self) -> list[OutputKey]:
        keys: list[OutputKey] = [(self.name, Knot(k)) for k in range(1, len(self.knots))]
        return [*keys, (self.name, None)] if self.flagged else keys

    @cached_property
    def pieces(self) -> tuple[np.ndarray, np.ndarray]:
        """These are each piece's origin, and its polynomials as 4 × pieces × outputs, highest power first.

        The first piece lies below the first knot, and the last above the last.
        """
        knots = np.array(self.knots)
        cubic = interpolate.CubicSpline(knots, np.eye(len(knots))[:, 1:], bc_type="natural")
        ends = knots[[0, -1]]
        lines = np.stack([0 * cubic(ends), 0 * cubic(ends), cubic(ends, 1), cubic(ends)])
        return np.append(knots[0], knots), np.concatenate([lines[:, :1], cubic.c, lines[:, 1:]], axis=1)

    def functions(self, values: np.ndarray) -> np.ndarray:
        """Return rows × `n_functions`, for values that are not missing."""
        origins, polynomials = self.pieces
        # SciPy needs a finite left end as the origin of the first piece, so that moves left by `length`.
        length = origins[-1] - origins[0]
        shifted = polynomials.copy()
        shifted[3, 0] -= length * shifted[2, 0]
        edges = np.concatenate([[origins[0] - length], origins[1:], [origins[-1] + length]])
        return interpolate.PPoly(shifted, edges)(values)


@dataclass(frozen=True)
class Binned(Categorical):
    """A number that is read as the level of its bin. A bin includes its upper edge."""

    edges: list[float]

    @cached_property
    def labels(self) -> list[str]:
        return bin_labels(self.edges)

    def number_within(self, level: Level) -> float | None:
        """Return the middle of a bin, which is infinite for the outer ones."""
        if level is None:
            return None
        k = self.labels.index(str(level))
        return sum([-np.inf, *self.edges, np.inf][k : k + 2]) / 2 if self.edges else 0.0

    def as_factor(self, values: np.ndarray) -> Factors:
        codes = np.where(np.isnan(values), 0, 1 + bin_of(self.edges, values))
        return codes.astype(np.min_scalar_type(len(self.edges) + 1)), [None, *self.labels]


def in_float32(edge: float) -> float:
    """Return the value that a float32 column holds for a short decimal, such as 3.2, or else the edge."""
    is_short_decimal = edge % 1 and float(f"{edge:.{FLOAT32_DIGITS}g}") == edge
    return float(np.float32(edge)) if is_short_decimal else edge


def as_written(value: float) -> float:
    """Undo `in_float32`."""
    decimal = float(f"{value:.{FLOAT32_DIGITS}g}")
    return decimal if in_float32(decimal) == value else value


def bin_of(edges: list[float], values: np.ndarray) -> np.ndarray:
    """Return each value's bin. A value that stands for an edge in float32 counts as that edge."""
    bins = np.searchsorted(edges, values)
    return bins - (values == float32_edges(tuple(edges))[bins])


@lru_cache
def float32_edges(edges: tuple[float, ...]) -> np.ndarray:
    """Return the lower edge of each bin, as `in_float32` gives it."""
    return np.array([np.nan, *map(in_float32, edges)])


def number_labels(numbers: list[float]) -> list[str]:
    """Return the rising numbers as text, with as many digits as tell them apart."""
    for digits in range(LABEL_DIGITS, 18):
        rounded = [np.format_float_positional(x, digits, fractional=False, trim="-") for x in numbers]
        # A number that is short anyway, such as one that a person chose, is shown exactly.
        labels = [
            f"{x:.15g}" if len(f"{x:.15g}") <= 12 else text for x, text in zip(numbers, rounded, strict=True)
        ]
        if len(set(labels)) == len(labels):
            return labels
    return list(map(repr, numbers))


def bin_labels(edges: list[float]) -> list[str]:
    ends = ["-inf", *number_labels(edges), "inf"]
    return [f"({low}, {high}{')' if high == 'inf' else ']'}" for low, high in pairwise(ends)]


def distribution_for_bins(values: np.ndarray, weights: np.ndarray | None, wanted: Wanted) -> Distribution:
    """Return the column's distribution. If the edges are given, each value is first moved to its bin's upper
    edge, so that the distribution holds the bins' weights without rounding."""
    if not isinstance(wanted, int):
        stand_ins = np.append(wanted, np.nextafter(wanted[-1], np.inf))
        values = np.where(np.isnan(values), np.nan, stand_ins[bin_of(wanted, values)])
    return Distribution.of(values, weights)


def learn_knots(name: Name, distribution: Distribution, wanted: Wanted) -> list[float]:
    """Return the knots. If ties make quantiles coincide, they are quantiles of the distinct values."""
    knots = wanted
    if isinstance(knots, int):
        quantiles = np.unique(distribution.quantiles(knots, interpolated=True))
        if 0 < len(quantiles) <= knots:
            distinct = distribution.values
            quantiles = np.quantile(distinct, np.linspace(0, 1, min(knots + 1, len(distinct))))
        knots = quantiles.tolist()
    if len(knots) < 2:
        raise ValueError(f"Column {name!r} is constant in the training rows, so it cannot have a spline.")
    return knots


def learn_bins(
    name: Name, sums: NumericSums, wanted: Wanted, references: dict[Name, Any], drop_reference: bool
) -> Binned:
    """Return a level for each bin that has rows. A reference may be a label, or a number within the bin."""
    distribution = sums.distribution
    assert distribution is not None
    edges = wanted
    if isinstance(edges, int):
        inner = np.unique(distribution.quantiles(edges, interpolated=False)[1:-1])
        inner = inner[inner < distribution.values[-1:]]  # since the last bin would be empty
        edges = sorted(set(map(as_written, inner.tolist())))
    labels = bin_labels(edges)
    totals = np.bincount(bin_of(edges, distribution.values), distribution.weights, len(labels))
    weights: dict[Level, float] = dict(zip(labels, totals.tolist(), strict=True))
    weights = {level: weight for level, weight in (weights | {None: sums.missing_weight}).items() if weight}
    if isinstance(reference := references.get(name), Real):
        label = labels[np.searchsorted(edges, float(reference))]
        has_rows = label in weights  # it may not in one fold of cross-validation, which then takes the first
        references = {name: label} if has_rows else {}
        drop_reference = True
    counts = LevelCounts(weights, dict.fromkeys(weights, 1), is_text=False, order=labels)
    found = learn_categorical(name, counts, 1, references, drop_reference)
    return Binned(name, found.levels, found.rare, found.reference, found.shares, edges)

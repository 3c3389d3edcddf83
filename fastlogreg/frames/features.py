"""What is learned about one input column: the output columns that it becomes.

The fields of these classes are keys in model files and pickles, so their names are part of the format.
"""

import re
from dataclasses import dataclass, replace
from decimal import Decimal
from itertools import count, repeat
from typing import Any

import numpy as np

from fastlogreg.caching import cached_property
from fastlogreg.design.encoded_table import REFERENCE
from fastlogreg.frames.columns import Level, Name, as_level
from fastlogreg.frames.output_names import OutputKey, Role
from fastlogreg.frames.statistics import LevelCounts
from fastlogreg.messages import listing

# The code of a level that training did not have. Like REFERENCE, it has no output column.
UNSEEN = -2

_EDGE = r"([-+]?(?:inf|\d+\.?\d*(?:e[-+]?\d+)?))"
_BIN = re.compile(rf"[(\[]{_EDGE}, ?{_EDGE}[)\]]")  # as pandas, Polars and R write one


@dataclass(frozen=True)
class Numeric:
    """Encodes a numeric column as itself, with missing values optionally imputed and flagged."""

    name: Name
    fill: float | None = None  # stands in for a missing value; None makes one an error
    flagged: bool = False  # whether a 0/1 column for missing values follows

    @property
    def width(self) -> int:
        return 2 if self.flagged else 1

    def output_keys(self) -> list[OutputKey]:
        value = self.name, Role.VALUE
        return [value, (self.name, None)] if self.flagged else [value]


@dataclass(frozen=True)
class Categorical:
    """Encodes a categorical column as one-hot columns."""

    name: Name
    levels: list[Level]  # those with an output column of their own, in order
    rare: list[Level]  # those that are pooled in one last column
    reference: list[Level]  # those encoded as zeros
    shares: list[float]  # each output column's fraction of the training weight; encodes an unseen level

    @property
    def width(self) -> int:
        return len(self.shares)

    @cached_property
    def code_of(self) -> dict[Level, int]:
        """This maps each training level to its offset among the output columns, or to REFERENCE."""
        own = dict(zip(self.levels, count()))
        return own | dict.fromkeys(self.rare, len(own)) | dict.fromkeys(self.reference, REFERENCE)

    @cached_property
    def average(self) -> np.ndarray:
        """This is the weighted mean of the encoded training rows, which stands in for an unseen level."""
        return np.array(self.shares)

    def output_keys(self) -> list[OutputKey]:
        keys: list[OutputKey] = list(zip(repeat(self.name), self.levels))
        return [*keys, (self.name, Role.RARE)] if self.rare else keys

    def reference_key(self) -> OutputKey:
        return self.name, self.reference[0] if len(self.reference) == 1 else Role.RARE


def _order_levels(counts: LevelCounts) -> list[Level]:
    """Return the levels in their declared order, or else sorted. The missing level is last."""
    missing = [None] if None in counts.rows else []
    if counts.order:
        declared = [level for level in dict.fromkeys(counts.order) if level is not None]
        return [level for level in declared if level in counts.rows] + missing
    numbers = [level for level in counts.rows if not (level is None or isinstance(level, str))]
    numbers.sort(key=_as_written)
    strings = sorted(level for level in counts.rows if isinstance(level, str))
    edges = {m[0]: (float(m[1]), float(m[2])) for m in filter(None, map(_BIN.fullmatch, strings))}
    bins = sorted(edges, key=edges.__getitem__)
    return [*numbers, *bins, *(text for text in strings if text not in edges), *missing]


def _as_written(number: float | Decimal) -> float | Decimal:
    """Return a float as the decimal that it prints as, so that it sorts correctly among decimals."""
    return Decimal(repr(number)) if isinstance(number, float) else number


def learn_categorical(
    name: Name, counts: LevelCounts, min_rows: float, references: dict[Name, Level], drop_reference: bool
) -> Categorical:
    """Pool the rare levels, and set aside the reference: the one named, or else the first."""
    ordered = _order_levels(counts)
    rare = [level for level in ordered if counts.rows[level] < min_rows] if min_rows > 1 else []
    levels = [level for level in ordered if counts.rows[level] >= min_rows] if rare else ordered
    reference: list[Level] = []
    if name in references:
        reference = [as_level(references[name])]
        if reference[0] not in counts.rows:
            raise ValueError(
                f"The reference {references[name]!r} is not a level of column {name!r}, "
                f"whose levels are {listing(ordered)}."
            )
    elif drop_reference:
        # The rare levels, or the missing one, serve only in a column that has no other.
        has_ordinary_level = levels and levels[0] is not None
        reference = levels[:1] if has_ordinary_level or not rare else rare
    if dropped := set(reference):
        levels = [level for level in levels if level not in dropped]
        rare = [level for level in rare if level not in dropped]
    weights = list(map(counts.weights.__getitem__, levels))
    if rare:
        weights.append(sum(counts.weights[level] for level in rare))
    total = sum(weights) + sum(counts.weights[level] for level in reference)
    return Categorical(name, levels, rare, reference, [weight / total for weight in weights])


def with_new_levels(
    feature: Categorical, counts: LevelCounts, min_rows: float, earlier_weight: float
) -> Categorical:
    """Return the feature with columns for a batch's new and declared levels, or itself if there are none.

    The present levels keep their order. The new ones follow, unless a declared order agrees with it.
    """
    known = feature.code_of
    observed = [level for level in _order_levels(counts) if counts.rows[level] >= min_rows]
    declared = list(dict.fromkeys(counts.order)) if min_rows <= 1 else []
    new = [level for level in dict.fromkeys([*declared, *observed]) if level not in known]
    if not new:
        return feature
    levels = feature.levels + new
    if declared:
        rank = {level: position for position, level in enumerate(declared)}
        in_declared_order = sorted(levels, key=lambda level: rank.get(level, len(rank)))
        if [level for level in in_declared_order if level in known] == feature.levels:
            levels = in_declared_order
    extended = replace(feature, levels=levels, shares=[])
    if not (declared or feature.rare):  # copying the look-up table is far quicker than building it
        vars(extended)["code_of"] = known | {
            level: code for code, level in enumerate(new, len(feature.levels))
        }
    weights = np.zeros(len(levels) + bool(feature.rare))
    weights[positions_within(feature, extended)] = feature.average * earlier_weight
    total = earlier_weight
    for level, weight in counts.weights.items():
        code = extended.code_of.get(level, UNSEEN)
        if code != UNSEEN:
            total += weight
        if code >= 0:
            weights[code] += weight
    vars(extended)["average"] = weights / (total or 1)
    extended.shares.extend(extended.average.tolist())
    return extended


def positions_within(earlier: Any, extended: Any) -> np.ndarray:
    """Return the offsets of a feature's output columns among those of its extension."""
    if earlier is extended or not isinstance(earlier, Categorical):
        return np.arange(earlier.width)
    if not earlier.rare and extended.levels[: earlier.width] == earlier.levels:
        return np.arange(earlier.width)
    return np.array([extended.code_of[level] for level in earlier.levels + earlier.rare[:1]], np.intp)

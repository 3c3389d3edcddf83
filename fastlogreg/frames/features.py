"""What is learned about one input column: the output columns that it becomes.

The fields of these classes are keys in model files and pickles, so their names are part of the format.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fastlogreg.frames.columns import Level, Name, as_level
from fastlogreg.frames.statistics import LevelCounts
from fastlogreg.messages import listing

# Codes of the levels that have no output column.
REFERENCE = -1
UNSEEN = -2


def _prefix(name: Name) -> str:
    return name if isinstance(name, str) else f"x{name}"


@dataclass(frozen=True)
class Numeric:
    """Encodes a numeric column as itself, with missing values optionally imputed and flagged."""

    name: Name
    fill: float | None = None  # stands in for a missing value; None makes one an error
    flagged: bool = False  # whether a 0/1 column for missing values follows

    @property
    def width(self) -> int:
        return 2 if self.flagged else 1

    def output_names(self, name: Name) -> list[str]:
        return [_prefix(name), f"{_prefix(name)}=<missing>"][: self.width]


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
        own = {level: code for code, level in enumerate(self.levels)}
        return own | dict.fromkeys(self.rare, len(own)) | dict.fromkeys(self.reference, REFERENCE)

    @cached_property
    def average(self) -> np.ndarray:
        """This is the weighted mean of the encoded training rows, which stands in for an unseen level."""
        return np.array(self.shares)

    def output_names(self, name: Name) -> list[str]:
        labels = ["<missing>" if level is None else level for level in self.levels]
        if self.rare:
            labels.append("<rare>")
        return [f"{_prefix(name)}={label}" for label in labels]

    def reference_name(self) -> str:
        label = self.reference[0] if len(self.reference) == 1 else "<rare>"
        return f"{_prefix(self.name)}={'<missing>' if label is None else label}"


def _sort_levels(levels: list[Level]) -> list[Level]:
    """Return the levels in order: numbers, then strings, then the missing level."""
    numbers = sorted(level for level in levels if isinstance(level, int | float))
    strings = sorted(level for level in levels if isinstance(level, str))
    missing = [None] if None in levels else []
    return [*numbers, *strings, *missing]


def learn_categorical(
    name: Name, counts: LevelCounts, min_rows: float, references: dict[Name, Level], drop_reference: bool
) -> Categorical:
    """Pool the rare levels, and set aside the reference: the one named, or else the most frequent."""
    ordered = _sort_levels(list(counts.rows))
    levels = [level for level in ordered if counts.rows[level] >= min_rows]
    rare = [level for level in ordered if counts.rows[level] < min_rows]
    reference: list[Level] = []
    if name in references:
        reference = [as_level(references[name])]
        if reference[0] not in counts.rows:
            raise ValueError(
                f"The reference {references[name]!r} is not a level of column {name!r}, "
                f"whose levels are {listing(ordered)}."
            )
    elif drop_reference:
        reference = [max(levels, key=counts.weights.__getitem__)] if levels else rare
    if dropped := set(reference):
        levels = [level for level in levels if level not in dropped]
        rare = [level for level in rare if level not in dropped]
    weights = [counts.weights[level] for level in levels]
    if rare:
        weights.append(sum(counts.weights[level] for level in rare))
    total = sum(counts.weights[level] for level in ordered)
    return Categorical(name, levels, rare, reference, [weight / total for weight in weights])

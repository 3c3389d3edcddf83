"""Applying a fitted encoding: from a table's columns to a matrix, or from one row straight to margins."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from itertools import accumulate, repeat
from typing import Any, Self

import numpy as np

from fastlogreg.caching import cached_property
from fastlogreg.deferred import sp
from fastlogreg.design.encoded_table import REFERENCE, EncodedTable, Factor, Numbers
from fastlogreg.frames.columns import Columns, Level, Name, as_level, with_training_types
from fastlogreg.frames.features import UNSEEN, Categorical, Numeric
from fastlogreg.frames.number_columns import chunks_of, column_of
from fastlogreg.frames.output_names import OutputKey, output_names
from fastlogreg.frames.statistics import count_codes
from fastlogreg.kernels.tasks import extremes
from fastlogreg.messages import RowError, listing

# The matrix is dense up to this many columns, or while at least half of its cells are stored anyway.
_DENSE_WIDTH = 32
# In a matrix, an unseen level costs a stored value per level. Past this many levels it is left as zeros.
_MAX_AVERAGED_LEVELS = 128
_NUMBER_TYPES = frozenset({float, int, bool, *(np.dtype(code).type for code in "?bBhHiIlLqQefd")})
_LEVEL_TYPES = _NUMBER_TYPES | {str, type(None)}

# By column: how many rows have an unseen level, and which levels.
# A missing number counts as the level None, if its column had none in training.
Unseen = dict[Name, tuple[int, list[Level]]]


@dataclass(frozen=True)
class CodedColumns:
    """Holds a table's columns, with their levels matched to those of training."""

    columns: Columns
    levels: dict[Name, np.ndarray]  # for each code: an offset into its column's outputs, REFERENCE or UNSEEN
    unseen: Unseen

    def row_levels(self, name: Name) -> np.ndarray:
        return self.levels[name].take(self.columns.factors[name][0])


class Layout:
    """Places each feature's output columns, in input order. Pickles of 0.2.0 hold these attributes."""

    def __init__(self, features: Sequence[Numeric | Categorical], rounds_decimals: bool = False) -> None:
        self.features = list(features)
        self.rounds_decimals = rounds_decimals  # whether decimal levels were learned as their nearest floats
        self.names = [feature.name for feature in features]
        self.widths = [feature.width for feature in features]
        *self.starts, self.width = accumulate(self.widths, initial=0)  # each feature's first output column
        placed = list(zip(features, self.starts, strict=True))
        self.numeric = [(f, start) for f, start in placed if isinstance(f, Numeric)]
        self.categorical = [(f, start) for f, start in placed if isinstance(f, Categorical)]
        self.number_outputs = np.array([start for _, start in self.numeric], dtype=np.intp)
        self.cells_per_row = sum(f.width if isinstance(f, Numeric) else min(f.width, 1) for f in features)
        self.is_plain = self.width == len(self.numeric)  # no levels and no flags
        self.is_dense = self.width <= max(_DENSE_WIDTH, 2 * self.cells_per_row)

    def to_state(self) -> dict[str, Any]:
        """Return the layout as plain values."""
        columns = [{field.name: getattr(f, field.name) for field in fields(f)} for f in self.features]
        return {"columns": columns, "rounds_decimals": self.rounds_decimals}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        features = [Categorical(**c) if "levels" in c else Numeric(**c) for c in state["columns"]]
        return cls(features, state["rounds_decimals"])

    def output_keys(self) -> list[OutputKey]:
        return [key for feature in self.features for key in feature.output_keys()]

    def names_from(self, input_names: Sequence[Any]) -> list[str]:
        """Return the names of the output columns, followed by those of the reference levels."""
        prefixes = [name if isinstance(name, str) else f"x{j}" for j, name in enumerate(input_names)]
        references = [feature.reference_key() for feature, _ in self.categorical if feature.reference]
        return output_names(self.output_keys() + references, dict(zip(self.names, prefixes, strict=True)))

    @cached_property
    def output_names(self) -> list[str]:
        """These are the names that follow from the training columns' own."""
        return self.names_from(self.names)

    def code(self, columns: Columns) -> CodedColumns:
        """Look up each level's training code by its value. Refuse missing numbers that cannot be filled."""
        columns = with_training_types(columns, [feature.name for feature, _ in self.numeric])
        unseen: Unseen = {}
        for j in columns.with_missing:
            feature = self.numeric[j][0]
            if not feature.flagged:
                is_missing = np.isnan(column_of(columns.numbers, j))
                if feature.fill is None:
                    raise missing_value_error(feature.name, int(is_missing.sum()), int(is_missing.argmax()))
                unseen[feature.name] = int(is_missing.sum()), [None]
        lookups = {}
        for category, _ in self.categorical:
            codes, levels = columns.factors[category.name]
            least, greatest = extremes(codes) if len(codes) else (1, 0)
            if greatest >= len(levels):  # kernels check no bounds
                raise ValueError(f"Column {category.name!r} is broken: a code lies beyond its categories.")
            lookup = np.fromiter(map(category.code_of.get, levels, repeat(UNSEEN)), np.int32, len(levels))
            lookups[category.name] = lookup
            is_unseen = lookup == UNSEEN
            # Code 0 is for missing values, and is nearly always the only one that training did not have.
            if is_unseen[1:].any() or (is_unseen[0] and not least):
                rows = count_codes(codes, len(levels), None) * is_unseen
                unseen_levels = list(dict.fromkeys(levels[k] for k in np.flatnonzero(rows).tolist()))
                if unseen_levels:
                    unseen[category.name] = int(rows.sum()), unseen_levels
        return CodedColumns(columns, lookups, unseen)

    def table(self, coded: CodedColumns) -> EncodedTable:
        """Describe the encoded rows without copying them. An unseen level is all zeros."""
        columns = coded.columns
        numbers = []
        for j, (feature, start) in enumerate(self.numeric):
            chunks = chunks_of(columns.numbers, j)
            numbers.append(Numbers(start, chunks, math.nan if feature.fill is None else feature.fill))
            if feature.flagged:
                numbers.append(Numbers(start + 1, chunks, is_flag=True))
        factors = [
            Factor(start, feature.width, columns.factors[feature.name][0], coded.levels[feature.name])
            for feature, start in self.categorical
            if feature.width
        ]
        return EncodedTable((len(columns.numbers), self.width), numbers, factors)

    def for_fit(self, coded: CodedColumns) -> np.ndarray | EncodedTable:
        """Return the `table`, or the block of numbers if that is all there is."""
        if self.is_plain and isinstance(coded.columns.numbers, np.ndarray):
            return self.filled_numbers(coded.columns)
        return self.table(coded)

    def filled_numbers(self, columns: Columns) -> np.ndarray:
        """Return the block of numbers, or a copy with the missing values imputed."""
        if not columns.with_missing:
            return columns.numbers
        numbers = np.array(columns.numbers, dtype=np.float64, order="F")
        for j in columns.with_missing:
            numbers[np.isnan(numbers[:, j]), j] = self.numeric[j][0].fill
        return numbers

    def matrix(self, coded: CodedColumns) -> np.ndarray | sp.csr_array:
        """Return the encoded rows. Whether they are dense or sparse depends on the layout alone."""
        if self.is_plain:
            return self.filled_numbers(coded.columns)
        table = self.table(coded)
        matrix = table.toarray() if self.is_dense else table.tocsr()
        with_unseen = [(f, start) for f, start in self.categorical if f.name in coded.unseen]
        averaged = [(f, start) for f, start in with_unseen if f.width <= _MAX_AVERAGED_LEVELS]
        if not averaged:
            return matrix
        is_unseen = sp.csr_array(np.column_stack([coded.row_levels(f.name) == UNSEEN for f, _ in averaged]))
        averages = sp.lil_array((len(averaged), self.width))
        for i, (feature, start) in enumerate(averaged):
            averages[[i], start : start + feature.width] = feature.average
        return matrix + (is_unseen @ averages.tocsr()).sorted_indices()

    def row_margins(self, row: Sequence[Any], coef: np.ndarray, unseen: Unseen) -> np.ndarray | None:
        """Return the margins of one row of Python values, and add its unseen levels to `unseen`.

        Return None if a value is invalid or of an unusual type, so that the caller falls back to `code`.
        """
        outputs = []
        values = []
        averaged = []
        for feature, start, value in zip(self.features, self.starts, row, strict=True):
            if isinstance(feature, Numeric):
                if value is not None and type(value) not in _NUMBER_TYPES:
                    return None
                if value is None or not math.isfinite(value):
                    if feature.fill is None or (value is not None and math.isinf(value)):
                        return None
                    value = feature.fill
                    if feature.flagged:
                        outputs.append(start + 1)
                        values.append(1.0)
                    else:
                        _add_unseen(unseen, feature.name, None)
                outputs.append(start)
                values.append(float(value))
                continue
            if type(value) not in _LEVEL_TYPES:
                return None
            level = value if type(value) is str else as_level(value)
            if (code := feature.code_of.get(level, UNSEEN)) == UNSEEN:
                _add_unseen(unseen, feature.name, level)
                averaged.append(np.einsum("kj,j->k", coef[:, start : start + feature.width], feature.average))
            elif code != REFERENCE:
                outputs.append(start + code)
                values.append(1.0)
        margins = coef.take(outputs, axis=1).dot(values)
        return sum(averaged, margins) if averaged else margins

    def describe_unseen(self, unseen: Unseen, is_error: bool) -> str:
        """Return the message that lists the unseen levels, and the missing numbers that were not expected."""
        numeric = {feature.name for feature, _ in self.numeric}
        in_levels = []
        in_numbers = []
        for name, (rows, levels) in unseen.items():
            if name in numeric:
                in_numbers.append(f"Column {name!r} has {rows:,}")
            else:
                in_levels.append(f"{name!r} has {len(levels):,} in {rows:,} row(s): {listing(levels)}")
        sentences = []
        for fault, stand_in, found in (
            ("levels not seen in training", "the average level", in_levels),
            ("missing values in columns that had none in training", "the training mean", in_numbers),
        ):
            if found:
                opening = f"X has {fault}" if is_error else f"{fault.capitalize()} count as {stand_in}"
                sentences.append(f"{opening}. {'; '.join(found)}.")
        return " ".join(sentences)


def _add_unseen(unseen: Unseen, name: Name, level: Level) -> None:
    """Count one more row that has an unseen level."""
    count, levels = unseen.get(name, (0, []))
    unseen[name] = count + 1, levels if level in levels else [*levels, level]


def missing_value_error(name: Name, count: int, row: int | None = None) -> ValueError:
    """Return the error for a numeric column whose missing values the encoder may not impute."""
    fault = f"Column {name!r} has {count:,} missing value(s) (NaN)"
    remedy = (
        '. Fill them, or fit with `Encoder(missing="indicator")`, '
        "which puts in the training mean and adds a flag column."
    )
    return ValueError(fault + remedy) if row is None else RowError(f"{fault}, first at row ", row, remedy)

"""Applying a fitted encoding: from a table's columns to a matrix, or straight to margins."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from itertools import accumulate
from typing import Any, Self

import numpy as np

from fastlogreg.deferred import sp
from fastlogreg.frames.columns import Columns, Level, Name, as_level, with_training_types
from fastlogreg.frames.features import REFERENCE, UNSEEN, Categorical, Numeric
from fastlogreg.messages import RowError, listing

# The matrix is dense up to this many columns, or while at least half of its cells are stored anyway.
_DENSE_WIDTH = 32
# In a matrix, an unseen level costs a stored value per level. Past this many levels it is left as zeros.
_MAX_AVERAGED_LEVELS = 128
# CSR is filled a column at a time, in blocks of rows that stay in cache.
_BLOCK_CELLS = 2**15
_NUMBER_TYPES = frozenset({float, int, bool, *(np.dtype(code).type for code in "?bBhHiIlLqQefd")})
_LEVEL_TYPES = _NUMBER_TYPES | {str, type(None)}

# By column: how many rows have an unseen level, and which levels.
# A missing number counts as the level None, if its column had none in training.
Unseen = dict[Name, tuple[int, list[Level]]]


@dataclass(frozen=True)
class CodedColumns:
    """Holds a table's columns after imputation, with their levels coded as in training."""

    numbers: np.ndarray  # with missing values imputed
    missing: dict[Name, np.ndarray]  # a mask of rows, for each numeric column that had missing values
    codes: dict[Name, np.ndarray]  # offsets into each column's outputs, REFERENCE or UNSEEN
    unseen: Unseen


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

    def code(self, columns: Columns) -> CodedColumns:
        """Impute the missing numbers, and look up each level's training code by its value."""
        columns = with_training_types(columns, [feature.name for feature, _ in self.numeric])
        numbers = columns.numbers
        missing = {}
        unseen: Unseen = {}
        for j in columns.with_missing:
            feature = self.numeric[j][0]
            is_missing = np.isnan(numbers[:, j])
            missing[feature.name] = is_missing
            if feature.fill is None:
                raise missing_value_error(feature.name, int(is_missing.sum()), int(is_missing.argmax()))
            if not feature.flagged:
                unseen[feature.name] = int(is_missing.sum()), [None]
            if numbers is columns.numbers:  # may be the caller's memory
                numbers = np.array(numbers, dtype=np.float64, order="F")
            numbers[is_missing, j] = feature.fill
        codes = {}
        for category, _ in self.categorical:
            factors, levels = columns.factors[category.name]
            lookup = np.array([category.code_of.get(level, UNSEEN) for level in levels], dtype=np.int32)
            codes[category.name] = lookup.take(factors)
            unseen_codes = factors[codes[category.name] == UNSEEN]
            if len(unseen_codes):
                unseen_levels = list(dict.fromkeys(levels[k] for k in np.unique(unseen_codes).tolist()))
                unseen[category.name] = len(unseen_codes), unseen_levels
        return CodedColumns(numbers, missing, codes, unseen)

    def matrix(self, coded: CodedColumns) -> np.ndarray | sp.csr_array:
        """Return the encoded rows. Whether they are dense or sparse depends on the layout alone."""
        if self.is_plain:
            return coded.numbers
        matrix = self._dense(coded) if self.is_dense else self._sparse(coded)
        with_unseen = [(f, start) for f, start in self.categorical if f.name in coded.unseen]
        averaged = [(f, start) for f, start in with_unseen if f.width <= _MAX_AVERAGED_LEVELS]
        if not averaged:
            return matrix
        is_unseen = sp.csr_array(np.column_stack([coded.codes[f.name] == UNSEEN for f, _ in averaged]))
        averages = sp.lil_array((len(averaged), self.width))
        for i, (feature, start) in enumerate(averaged):
            averages[[i], start : start + feature.width] = feature.average
        return matrix + (is_unseen @ averages.tocsr()).sorted_indices()

    def _cells(self, coded: CodedColumns) -> Iterator[tuple[int, np.ndarray | None, np.ndarray]]:
        """Yield, for each cell that a row may store, its first output column, offsets from it and values."""
        numbers = iter(coded.numbers.T)
        for feature, start in zip(self.features, self.starts, strict=True):
            if isinstance(feature, Numeric):
                yield start, None, next(numbers)
                if feature.flagged:
                    yield start + 1, None, coded.missing.get(feature.name, np.zeros(len(coded.numbers), bool))
            elif feature.width:
                codes = coded.codes[feature.name]
                yield start, np.maximum(codes, 0), codes >= 0

    def _dense(self, coded: CodedColumns) -> np.ndarray:
        """Return the encoded rows as an array, with zeros for unseen levels."""
        matrix = np.zeros((len(coded.numbers), self.width), order="F")
        rows = np.arange(len(matrix))
        for start, offsets, values in self._cells(coded):
            if offsets is None:
                matrix[:, start] = values
            else:
                matrix[rows, start + offsets] = values
        return matrix

    def _sparse(self, coded: CodedColumns) -> sp.csr_array:
        """Return the encoded rows as CSR, with zeros for unseen levels."""
        n_rows = len(coded.numbers)
        per_row = self.cells_per_row
        index_type = np.int32 if n_rows * per_row < 2**31 else np.int64
        indices = np.empty((n_rows, per_row), index_type)
        data = np.empty((n_rows, per_row))
        cells = list(self._cells(coded))
        starts = np.array([start for start, _, _ in cells], index_type)
        step = max(_BLOCK_CELLS // per_row, 1024)
        for first in range(0, n_rows, step):
            block = slice(first, first + step)
            indices[block] = starts
            for k, (_, offsets, values) in enumerate(cells):
                data[block, k] = values[block]
                if offsets is not None:
                    indices[block, k] += offsets[block]
        indptr = np.arange(0, data.size + 1, per_row, dtype=index_type)
        matrix = sp.csr_array((data.ravel(), indices.ravel(), indptr), shape=(n_rows, self.width))
        matrix.eliminate_zeros()
        matrix.has_canonical_format = True
        return matrix

    def margins(self, coded: CodedColumns, coef: np.ndarray) -> np.ndarray:
        """Return the margins as rows × outputs, looking up each level's effect without building a matrix."""
        margins = np.einsum("ij,kj->ik", coded.numbers, coef[:, self.number_outputs], order="C")
        for number, start in self.numeric:
            if number.flagged and number.name in coded.missing:
                margins[coded.missing[number.name]] += coef[:, start + 1]
        for category, start in self.categorical:
            level_coef = coef[:, start : start + category.width]
            effects = np.zeros((category.width + 2, len(coef)))  # negative codes count from the end
            effects[: category.width] = level_coef.T
            effects[UNSEEN] = np.einsum("kj,j->k", level_coef, category.average)
            margins += effects.take(coded.codes[category.name], axis=0)
        return margins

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

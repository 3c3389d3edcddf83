"""A learned encoding at work: from a table's columns to a matrix, or straight to margins."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import scipy.sparse as sp

from fastlogreg.inputs.columns import Columns, Level, Name, as_level, as_trained
from fastlogreg.inputs.features import REFERENCE, UNSEEN, Categorical, Numeric

# The matrix is dense up to this many columns, or while at least half of its cells are stored anyway.
_DENSE_WIDTH = 32
# In a matrix, an unseen level costs a stored value per level. Past this many levels it is left as zeros.
_WIDEST_AVERAGE = 128
# CSR is filled a column at a time, in blocks of rows that stay in cache.
_BLOCK_CELLS = 2**15
_NUMBER_TYPES = frozenset({float, int, bool, *(np.dtype(code).type for code in "?bBhHiIlLqQefd")})
_LEVEL_TYPES = _NUMBER_TYPES | {str, type(None)}

# By column: how many rows have an unseen level, and which levels.
Unseen = dict[Name, tuple[int, list[Level]]]


@dataclass(frozen=True)
class Coded:
    """Columns matched to a layout."""

    numbers: np.ndarray  # gaps filled
    gaps: dict[Name, np.ndarray]
    codes: dict[Name, np.ndarray]  # offsets into each column's outputs, REFERENCE or UNSEEN
    unseen: Unseen


class Layout:
    """The features in input order, and where each one's output columns start."""

    def __init__(self, features: Sequence[Numeric | Categorical]) -> None:
        self.features = list(features)
        self.names = [feature.name for feature in features]
        self.widths = [feature.width for feature in features]
        *self.starts, self.width = accumulate(self.widths, initial=0)
        placed = list(zip(features, self.starts, strict=True))
        self.numeric = [(f, start) for f, start in placed if isinstance(f, Numeric)]
        self.categorical = [(f, start) for f, start in placed if isinstance(f, Categorical)]
        self.number_outputs = np.array([start for _, start in self.numeric], dtype=np.intp)
        self.cells_per_row = sum(f.width if isinstance(f, Numeric) else min(f.width, 1) for f in features)
        self.is_plain = self.width == len(self.numeric)  # no levels and no flags
        self.is_dense = self.width <= max(_DENSE_WIDTH, 2 * self.cells_per_row)

    def code(self, columns: Columns) -> Coded:
        """Fill the gaps in the numbers and look up each level by its value."""
        columns = as_trained(columns, [feature.name for feature, _ in self.numeric])
        numbers, gaps = columns.numbers, {}
        for j in columns.gapped:
            feature = self.numeric[j][0]
            gap = gaps[feature.name] = np.isnan(numbers[:, j])
            if feature.fill is None:
                raise missing_number(feature.name, int(gap.sum()), f", first at row {gap.argmax()}")
            if numbers is columns.numbers:  # may be the caller's memory
                numbers = np.array(numbers, dtype=np.float64, order="F")
            numbers[gap, j] = feature.fill
        codes, unseen = {}, {}
        for category, _ in self.categorical:
            factors, levels = columns.factors[category.name]
            lookup = np.array([category.code_of.get(level, UNSEEN) for level in levels], dtype=np.int32)
            codes[category.name] = lookup.take(factors)
            if len(strangers := factors[codes[category.name] == UNSEEN]):
                unseen[category.name] = len(strangers), [levels[k] for k in np.unique(strangers).tolist()]
        return Coded(numbers, gaps, codes, unseen)

    def matrix(self, coded: Coded) -> np.ndarray | sp.csr_array:
        """The encoded rows; whether dense or sparse depends on the layout alone."""
        if self.is_plain:
            return coded.numbers
        matrix = self._dense(coded) if self.is_dense else self._sparse(coded)
        with_unseen = [(f, start) for f, start in self.categorical if f.name in coded.unseen]
        averaged = [(f, start) for f, start in with_unseen if f.width <= _WIDEST_AVERAGE]
        if not averaged:
            return matrix
        where = sp.csr_array(np.column_stack([coded.codes[f.name] == UNSEEN for f, _ in averaged]))
        averages = sp.lil_array((len(averaged), self.width))
        for i, (feature, start) in enumerate(averaged):
            averages[[i], start : start + feature.width] = feature.average
        return matrix + (where @ averages.tocsr()).sorted_indices()

    def _cells(self, coded: Coded) -> Iterator[tuple[int, np.ndarray | None, np.ndarray]]:
        """For each cell that a row may store, in order: a first output column, offsets from it, values."""
        numbers = iter(coded.numbers.T)
        for feature, start in zip(self.features, self.starts, strict=True):
            if isinstance(feature, Numeric):
                yield start, None, next(numbers)
                if feature.flagged:
                    yield start + 1, None, coded.gaps.get(feature.name, np.zeros(len(coded.numbers), bool))
            elif feature.width:
                codes = coded.codes[feature.name]
                yield start, np.maximum(codes, 0), codes >= 0

    def _dense(self, coded: Coded) -> np.ndarray:
        matrix = np.zeros((len(coded.numbers), self.width), order="F")
        rows = np.arange(len(matrix))
        for start, offsets, values in self._cells(coded):
            if offsets is None:
                matrix[:, start] = values
            else:
                matrix[rows, start + offsets] = values
        return matrix

    def _sparse(self, coded: Coded) -> sp.csr_array:
        n_rows, per_row = len(coded.numbers), self.cells_per_row
        index_type = np.int32 if n_rows * per_row < 2**31 else np.int64
        indices, data = np.empty((n_rows, per_row), index_type), np.empty((n_rows, per_row))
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

    def margins(self, coded: Coded, coef: np.ndarray) -> np.ndarray:
        """Rows × outputs, with no matrix built: a level's part is one look-up, and so is an unseen one's."""
        margins = np.einsum("ij,kj->ik", coded.numbers, coef[:, self.number_outputs], order="C")
        for number, start in self.numeric:
            if number.flagged and number.name in coded.gaps:
                margins[coded.gaps[number.name]] += coef[:, start + 1]
        for category, start in self.categorical:
            own = coef[:, start : start + category.width]
            effects = np.zeros((category.width + 2, len(coef)))  # negative codes count from the end
            effects[: category.width] = own.T
            effects[UNSEEN] = np.einsum("kj,j->k", own, category.average)
            margins += effects.take(coded.codes[category.name], axis=0)
        return margins

    def row_margins(self, row: Sequence[Any], coef: np.ndarray, unseen: Unseen) -> np.ndarray | None:
        """One row's margins, from Python values. None if any is unusual: `code` judges those."""
        outputs, values, averaged = [], [], []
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
                outputs.append(start)
                values.append(float(value))
            elif type(value) not in _LEVEL_TYPES:
                return None
            elif (code := feature.code_of.get(level := as_level(value), UNSEEN)) == UNSEEN:
                count, levels = unseen.get(feature.name, (0, []))
                unseen[feature.name] = count + 1, levels + [level] * (level not in levels)
                averaged.append(np.einsum("kj,j->k", coef[:, start : start + feature.width], feature.average))
            elif code != REFERENCE:
                outputs.append(start + code)
                values.append(1.0)
        return sum(averaged, coef.take(outputs, axis=1).dot(values))


def missing_number(name: Name, count: int, where: str = "") -> ValueError:
    return ValueError(
        f"Column {name!r} has {count:,} missing value(s) (NaN){where}. Fill them, or fit with "
        '`Encoder(missing="indicator")`, which puts in the training mean and adds a flag column.'
    )

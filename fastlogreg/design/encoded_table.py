"""The matrix that a data frame stands for, described by its columns as they lie, and never built."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import methodcaller
from typing import NamedTuple, Self

import numpy as np

from fastlogreg.deferred import sp
from fastlogreg.kernels.tasks import OPERATION, map_tasks

# CSR is filled a column at a time, in blocks of rows that stay in cache.
BLOCK_CELLS = 2**15
# In `Factor.levels`, this marks a level that has been left without a column.
REFERENCE = -1


class Numbers(NamedTuple):
    """One column of the matrix, from a column of any real dtype that may lie in several chunks."""

    column: int
    chunks: Sequence[np.ndarray]
    fill: float = math.nan  # stands in for NaN
    is_flag: bool = False  # whether the column is instead 1 for NaN, and 0 for any number

    def take(self, rows: np.ndarray) -> Self:
        return self._replace(chunks=[take_from_chunks(self.chunks, rows)])

    def values(self) -> np.ndarray:
        stored = self.chunks[0] if len(self.chunks) == 1 else np.concatenate(self.chunks)
        if self.is_flag:
            return np.isnan(stored)
        if math.isnan(self.fill) or stored.dtype.kind != "f":
            return stored
        return np.where(np.isnan(stored), np.float64(self.fill), stored)


class Factor(NamedTuple):
    """The 0/1 columns of a categorical column's levels, which lie side by side."""

    first_column: int
    width: int
    codes: np.ndarray  # unsigned, for each row
    levels: np.ndarray  # for each code, its place among those columns; negative if it has none

    def take(self, rows: np.ndarray) -> Self:
        return self._replace(codes=self.codes.take(rows))


def take_from_chunks(chunks: Sequence[np.ndarray], rows: np.ndarray) -> np.ndarray:
    if len(chunks) == 1:
        return chunks[0][rows]
    order = np.argsort(rows, kind="stable")
    ordered = rows[order]
    starts = np.cumsum([0, *map(len, chunks)])
    edges = ordered.searchsorted(starts)
    taken = np.empty(len(rows), np.result_type(*{chunk.dtype for chunk in chunks}))
    for k in np.flatnonzero(np.diff(edges)).tolist():
        own = slice(edges[k], edges[k + 1])
        taken[order[own]] = chunks[k][ordered[own] - starts[k]]
    return taken


@dataclass(frozen=True)
class EncodedTable:
    """Its values have been checked. `numbers` and `factors` are each in the order of their columns."""

    shape: tuple[int, int]
    numbers: Sequence[Numbers]
    factors: Sequence[Factor]

    @property
    def nbytes(self) -> int:
        chunks = [chunk for field in self.numbers if not field.is_flag for chunk in field.chunks]
        return sum(array.nbytes for array in chunks + [factor.codes for factor in self.factors])

    def __getitem__(self, rows: np.ndarray) -> Self:
        """Return a copy of the rows with these numbers."""
        assert rows.dtype.kind in "iu"
        fields = [*self.numbers, *self.factors]
        taken = map_tasks(methodcaller("take", rows), fields, 4 * OPERATION * len(rows) * len(fields))
        return type(self)((len(rows), self.shape[1]), taken[: len(self.numbers)], taken[len(self.numbers) :])

    def copy(self) -> Self:
        return self[np.arange(self.shape[0])]

    def in_columns(self, columns: np.ndarray) -> Self:
        """Return the table of these columns, which are in rising order. No row is copied."""
        new_columns = np.full(self.shape[1], -1)
        new_columns[columns] = np.arange(len(columns))
        numbers = [field._replace(column=int(new_columns[field.column])) for field in self.numbers]
        factors = []
        for factor in self.factors:
            first, stop = columns.searchsorted(
                [factor.first_column, factor.first_column + factor.width]
            ).tolist()
            if first < stop:
                moved = new_columns[factor.first_column + np.maximum(factor.levels, 0)] - first
                factors.append(
                    Factor(first, stop - first, factor.codes, np.where(factor.levels < 0, -1, moved))
                )
        shape = self.shape[0], len(columns)
        return type(self)(shape, [field for field in numbers if field.column >= 0], factors)

    def cells(self) -> Iterator[tuple[int, np.ndarray | None, np.ndarray]]:
        """Yield each cell that a row may have: its first column, any offsets from that, and its values."""
        fields: list[Numbers | Factor] = [*self.numbers, *self.factors]
        for field in sorted(fields, key=lambda field: field[0]):
            if isinstance(field, Numbers):
                yield field.column, None, field.values()
            else:
                levels = field.levels.take(field.codes)
                yield field.first_column, np.maximum(levels, 0), levels >= 0

    def toarray(self) -> np.ndarray:
        matrix = np.zeros(self.shape, order="F")
        rows = np.arange(len(matrix))
        for first, offsets, values in self.cells():
            if offsets is None:
                matrix[:, first] = values
            else:
                matrix[rows, first + offsets] = values
        return matrix

    def tocsr(self) -> sp.csr_array:
        n_rows = self.shape[0]
        cells = list(self.cells())
        if not cells:
            return sp.csr_array(self.shape)
        index_type = np.int32 if n_rows * len(cells) < 2**31 else np.int64
        indices = np.empty((n_rows, len(cells)), index_type)
        data = np.empty(indices.shape)
        firsts = np.array([first for first, _, _ in cells], index_type)
        step = max(BLOCK_CELLS // len(cells), 1024)
        for start in range(0, n_rows, step):
            block = slice(start, start + step)
            indices[block] = firsts
            for k, (_, offsets, values) in enumerate(cells):
                data[block, k] = values[block]
                if offsets is not None:
                    indices[block, k] += offsets[block]
        indptr = np.arange(0, data.size + 1, len(cells), dtype=index_type)
        matrix = sp.csr_array((data.ravel(), indices.ravel(), indptr), shape=self.shape)
        matrix.eliminate_zeros()
        matrix.has_canonical_format = True
        return matrix


def stacked_tables(tables: Sequence[EncodedTable]) -> EncodedTable:
    """Join tables of one layout. Their codes may stand for different levels."""
    numbers = [
        fields[0]._replace(chunks=[np.concatenate([chunk for field in fields for chunk in field.chunks])])
        for fields in zip(*(table.numbers for table in tables), strict=True)
    ]
    factors = []
    for pieces in zip(*(table.factors for table in tables), strict=True):
        levels = np.concatenate([piece.levels.take(piece.codes) for piece in pieces])
        width = pieces[0].width
        codes = (np.maximum(levels, -1) + 1).astype(np.min_scalar_type(width))
        factors.append(pieces[0]._replace(codes=codes, levels=np.arange(-1, width)))
    return EncodedTable((sum(table.shape[0] for table in tables), tables[0].shape[1]), numbers, factors)

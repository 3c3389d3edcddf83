"""Wraps an `EncodedTable` as a design matrix. Kernels read its numbers and codes where they lie.

They give each coefficient a *position*, with the factors in falling order of width:

    | widest factor's levels | other levels | sink | padding | numbers | intercept | padding |

The sink takes the rows that have no level in some factor. A Gram matrix's sums have a row for each position.
If the widest factor is wide, they have only one column for it, which holds its diagonal. So a position's
column is max(position − n_left_out, 0).
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Self

import numpy as np

from fastlogreg import kernels
from fastlogreg.caching import cached_property
from fastlogreg.design.array_matrix import ArrayMatrix
from fastlogreg.design.compiled_matrix import CompiledMatrix
from fastlogreg.design.dense import DenseMatrix
from fastlogreg.design.encoded_table import REFERENCE, EncodedTable, Numbers
from fastlogreg.design.matrix import LARGEST_VALUE, refuse_value, spread_rows
from fastlogreg.design.sparse import SparseMatrix
from fastlogreg.kernels.arguments import FIELD_DTYPES, Sparse, Tabular

# The entries in a tile, which the second-level cache should hold, and the range of its rows.
TILE_ENTRIES = 2**15
FEWEST_TILE_ROWS, MOST_TILE_ROWS = 128, 256
# A factor with this many levels is *wide*. The widest is left out of a Hessian's columns.
WIDE_LEVELS = 64
# A factor's frequencies are estimated from this many rows for each of its levels.
ROWS_PER_LEVEL = 30
DTYPE_CODES = {dtype: code for code, dtype in enumerate(FIELD_DTYPES)} | {
    np.dtype(bool): FIELD_DTYPES.index(np.dtype(np.uint8))
}


def wide_count(widths: Iterable[int]) -> int:
    """Return the largest of these factors' widths, or zero if none is wide."""
    return max((width for width in widths if width >= WIDE_LEVELS), default=0)


def pieces_of(chunks: list[np.ndarray]) -> list[tuple[int, int, int, int]]:
    """Return the rows of `Tabular.pieces` for one field."""
    pieces = []
    start = 0
    for chunk in chunks:
        (stride,) = chunk.strides
        address = chunk.__array_interface__["data"][0] - start * stride
        start += len(chunk)
        pieces.append((start, address, stride, DTYPE_CODES[chunk.dtype]))
    return pieces


def conversion_of(field: Numbers, centre: float) -> tuple[float, float, float]:
    """Return a row of `Tabular.conversions`."""
    return (1 - centre, 0, centre) if field.is_flag else (field.fill - centre, 1, centre)


class TableMatrix(CompiledMatrix):
    """Only numbers are centred, so `centre` must be zero for every level."""

    def __init__(
        self,
        X: EncodedTable,
        n_jobs: int | None,
        has_intercept: bool = False,
        centre: np.ndarray | None = None,
    ) -> None:
        self.table = X
        self.n_jobs = n_jobs
        self.has_intercept = has_intercept
        self.n_rows, self.n_features = X.shape
        self.n_entries = self.n_rows * (len(X.numbers) + len(X.factors))
        self.is_sparse = bool(X.factors)
        self.is_in_one_piece = all(len(field.chunks) == 1 for field in X.numbers)
        self.centre = np.zeros(self.n_features) if centre is None else centre
        is_short = [any(chunk.dtype.char in "ef" for chunk in field.chunks) for field in X.numbers]
        self.dtype = np.dtype(np.float32 if is_short and all(is_short) else np.float64)

        self.factors = sorted(X.factors, key=lambda factor: -factor.width)
        levels = [
            np.arange(factor.first_column, factor.first_column + factor.width) for factor in self.factors
        ]
        if wide_count(map(len, levels)):
            self.wide_features = levels[0]
        number_columns = np.array([field.column for field in X.numbers], np.intp)
        self.sink = sum(map(len, levels))
        # Gram matrices have one column for the wide factor, and add to the numbers' in aligned vectors.
        self.n_left_out = max(0, len(self.wide_features) - 1)
        self.first_number = self.n_left_out + kernels.simd.padded(self.sink + bool(levels) - self.n_left_out)
        self.n_number_lines = kernels.simd.padded(len(X.numbers) + 1)
        # The position of each column's coefficient in the kernels' layout, and last the intercept's.
        self.positions = np.empty(self.n_features + 1, np.intp)
        packed = np.concatenate([*levels, number_columns, [self.n_features]])
        self.positions[packed] = np.r_[
            : self.sink, self.first_number : self.first_number + len(X.numbers) + 1
        ]

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the addresses, which would be wrong in a copy."""
        return {name: value for name, value in vars(self).items() if name not in ("storage", "_scratch")}

    @cached_property
    def storage(self) -> Tabular:  # type: ignore[override]
        numbers = self.table.numbers
        fields = [pieces_of(list(field.chunks)) for field in numbers]
        fields += [pieces_of([factor.codes]) for factor in self.factors]
        conversions = [conversion_of(field, self.centre[field.column]) for field in numbers]
        conversions += [(0, 1, 0)] * len(self.factors)
        lookups = [
            np.where(factor.levels < 0, self.sink, self.positions[factor.first_column] + factor.levels)
            for factor in self.factors
        ]
        return Tabular(
            pieces=np.array([piece for field in fields for piece in field], np.int64).reshape(-1, 4),
            first_piece=np.cumsum([0, *map(len, fields)]),
            conversions=np.array(conversions, np.float64).reshape(-1, 3),
            lookup=np.concatenate([[], *lookups]).astype(np.uint32),
            first_code=np.cumsum([0, *map(len, lookups)])[:-1].copy(),
            n_rows=self.n_rows,
            n_numbers=len(numbers),
            n_number_lines=self.n_number_lines,
            first_number=self.first_number,
            one=float(self.has_intercept),
        )

    @staticmethod
    def centre_of(X: EncodedTable, rows: np.ndarray) -> np.ndarray:
        """Return each number's median over `rows`, and zero for each level."""
        centre = np.zeros(X.shape[1])
        if X.numbers:
            sample = np.array([field.take(rows).values() for field in X.numbers], np.float64).T
            centre[[field.column for field in X.numbers]] = ArrayMatrix.centre_of(
                sample, np.arange(len(rows))
            )
        return centre

    @cached_property
    def copied(self) -> DenseMatrix | SparseMatrix:
        """This is a copy as an array or as CSR, for the methods that visit single rows or columns."""
        if not self.is_sparse:
            return DenseMatrix(self.table.toarray(), self.n_jobs, self.has_intercept, self.centre)
        return SparseMatrix.from_scipy(self.table.tocsr(), self.n_jobs, self.has_intercept).centred(
            self.centre
        )

    @cached_property
    def by_column(self) -> tuple[Sparse, np.ndarray]:
        return self.copied.by_column

    def tile_shape(self, n_outputs: int) -> tuple[int, tuple[int, int]]:
        n_lines = self.n_number_lines + len(self.factors)
        rows = kernels.simd.padded(min(max(TILE_ENTRIES // n_lines, FEWEST_TILE_ROWS), MOST_TILE_ROWS))
        return rows, (n_lines, rows)

    def packed_shape(self, n_outputs: int) -> tuple[int, ...]:
        return n_outputs, self.first_number + self.n_number_lines

    def pack(self, coef: np.ndarray) -> np.ndarray:
        packed = np.zeros(self.packed_shape(len(coef)))
        packed[:, self.positions[: coef.shape[1]]] = coef
        return packed

    def unpack(self, packed: np.ndarray) -> np.ndarray:
        return packed.take(self.positions, axis=1)

    def costs(self, n_outputs: int) -> tuple[float, float]:
        width = self.n_number_lines
        n_factors = len(self.factors)
        row_cost = width * (2.5 * n_outputs + 14) + n_factors * (20 + 25 * n_outputs) + 100 * n_outputs
        hessian_term_cost = width * (width / 2 + 50) + n_factors * (6 * width + 30 * n_factors + 100) + 100
        return self.n_rows * row_cost, hessian_term_cost

    def take(self, rows: np.ndarray | None, columns: np.ndarray | None) -> Self:
        table = self.table if rows is None else self.table_of(rows)
        table = table if columns is None else table.in_columns(columns)
        centre = self.centre if columns is None else self.centre[columns]
        return type(self)(table, self.n_jobs, self.has_intercept, centre)

    def table_of(self, rows: np.ndarray) -> EncodedTable:
        """Copy these rows. Python would visit every chunk of every column, so a kernel reads those."""
        table = self.table
        if self.is_in_one_piece:
            return table[rows]
        order = np.argsort(rows)
        unconverted = np.tile([np.nan, 1, 0], (len(self.storage.conversions), 1))
        ordered = np.empty((len(rows), len(table.numbers)))
        kernels.table_fields.gather_numbers(
            self.storage._replace(conversions=unconverted), rows[order], ordered
        )
        values = np.empty(ordered.shape, order="F")
        values[order] = ordered
        numbers = [
            field._replace(chunks=[column]) for field, column in zip(table.numbers, values.T, strict=True)
        ]
        return replace(replace(table, numbers=[])[rows], numbers=numbers)

    def mean_squares(self, rows: np.ndarray) -> np.ndarray:
        squares = np.empty(self.n_features)
        for field in self.table.numbers:
            values = field.take(rows).values() - self.centre[field.column]
            squares[field.column] = np.mean(np.square(values, dtype=np.float64))
        for factor in self.factors:
            # So few rows would miss many ordinary levels, and all the rows of those would count as outliers.
            codes = factor.codes[spread_rows(self.n_rows, len(rows) + ROWS_PER_LEVEL * factor.width)]
            counts = np.bincount(np.maximum(factor.levels[codes], -1) + 1, minlength=factor.width + 1)
            squares[factor.first_column :][: factor.width] = counts[1:] / len(codes)
        return squares

    def scan(self, sample_rows: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """A rare reference level counts in the norms too, or samples would miss it."""
        row_norms, column_bounds = super().scan(sample_rows)
        for factor in self.factors if sample_rows is not None else ():
            if len(codes := np.flatnonzero(factor.levels == REFERENCE).tolist()) == 1:
                is_reference = factor.codes == codes[0]
                count = np.count_nonzero(is_reference)
                if 0 < count < self.n_rows / WIDE_LEVELS:
                    row_norms[is_reference] += self.n_rows / count
        return row_norms, column_bounds

    def refuse_bad_values(self) -> None:
        for field in self.table.numbers:
            values = field.values()
            if (bad := ~(np.abs(values, dtype=np.float64) <= LARGEST_VALUE)).any():
                refuse_value(values[bad.argmax()], int(bad.argmax()), field.column)

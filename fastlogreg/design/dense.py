"""Wraps a NumPy array or memory map, of either order and any real dtype, as a design matrix."""

from mmap import mmap
from typing import Self

import numpy as np
from numpy.lib.stride_tricks import as_strided

from fastlogreg import kernels
from fastlogreg.caching import cached_property
from fastlogreg.design.array_matrix import ArrayMatrix
from fastlogreg.design.compiled_matrix import CompiledMatrix, aligned_zeros
from fastlogreg.design.matrix import read_only
from fastlogreg.kernels.arguments import BOUNDED_ROWS, HALF, Dense, InColumns, InRows, Sparse
from fastlogreg.kernels.tasks import by_rows
from fastlogreg.kernels.threads import block_count

# The float64 entries in a tile that stays in the first-level cache.
SMALL_TILE = 1280
# The most entries, and the most rows, in a tile that is copied.
LARGE_TILE = 2**18
MOST_TILE_ROWS = 256
# Entries in a tile of rows read in place. It is fetched as several streams, each of a page or more.
IN_ROWS_TILE = 4096
# Entries in a tile of columns read in place, which the second-level cache should hold.
IN_COLUMNS_TILE = 2**16
# The range of rows in such a tile: columns stream best in runs of several pages.
SHORTEST_RUN, LONGEST_RUN = 512, 2048
# Rows in a tile copied from column-major input, which needs runs this long to stream well.
COLUMN_RUN = 128
# Rows in a tile copied from row-major input: several outputs need this many to reuse loads.
PRODUCT_ROWS = 64
# Copying an entry to fresh memory takes as long as reading this many.
COPY_COST = 3
# An entry picked out of a row or column costs a cache line.
SCATTERED_COST = 8


def contiguous_lines(X: np.ndarray) -> tuple[np.ndarray, bool]:
    """Return X or its transpose, whichever has contiguous, evenly spaced rows, and whether it is X.

    If neither has, X is copied to C order. The rows need not be aligned: blocks that Dask has received are
    not, and 64-bit processors do not mind.
    """
    for lines, by_row in ((X, True), (X.T, False)):
        line_step, entry_step = lines.strides
        evenly_spaced = entry_step == X.itemsize and line_step > 0 and line_step % entry_step == 0
        if lines.flags.c_contiguous or evenly_spaced:
            return lines, by_row
    return np.array(X, order="C"), True


def for_kernels(array: np.ndarray) -> np.ndarray:
    return array.view(HALF) if array.dtype == np.float16 else array


class DenseMatrix(ArrayMatrix, CompiledMatrix):
    """A dense design matrix. Kernels read the caller's array, and subtract `centre` as they go."""

    def __init__(
        self, X: np.ndarray, n_jobs: int | None, has_intercept: bool = False, centre: np.ndarray | None = None
    ) -> None:
        lines, by_row = contiguous_lines(X)
        super().__init__(lines if by_row else lines.T, n_jobs, has_intercept, centre)
        self.width = kernels.simd.padded(self.n_features + 1)
        # Kernels read zeros past the last feature, so a shift of -1 makes the intercept's column of ones.
        shifts = np.zeros(self.width)
        shifts[self.n_features] = -float(has_intercept)
        shifts[: self.n_features] = self.centre
        if lines.flags.c_contiguous:
            stride = lines.shape[1]
            flat = lines.reshape(-1)
        else:
            stride = lines.strides[0] // X.itemsize
            flat = as_strided(lines, ((len(lines) - 1) * stride + lines.shape[1],), (X.itemsize,))
        self.storage = Dense(
            read_only(for_kernels(flat)), stride, by_row, self.n_rows, self.n_features, shifts
        )

    @property
    def is_mapped(self) -> bool:  # type: ignore[override]
        owner = self.array
        while isinstance(owner, np.ndarray):
            owner = owner.base  # type: ignore[assignment]
        return isinstance(owner, mmap)

    def reader(self, n_outputs: int) -> tuple[Dense, int, tuple[int, int]]:
        if n_outputs > 1:
            return super().reader(n_outputs)
        if self.storage.by_row:
            rows = min(IN_ROWS_TILE // self.width, BOUNDED_ROWS)
        else:
            rows = min(max(IN_COLUMNS_TILE // self.width, SHORTEST_RUN), LONGEST_RUN)
        kind = InRows if self.storage.by_row else InColumns
        return kind(*self.storage), kernels.simd.padded(max(1, min(rows, self.n_rows))), (0, 0)

    def tile_shape(self, n_outputs: int) -> tuple[int, tuple[int, int]]:
        wanted = max(SMALL_TILE // self.width, PRODUCT_ROWS if self.storage.by_row else COLUMN_RUN)
        rows = kernels.simd.padded(max(1, min(wanted, LARGE_TILE // self.width, MOST_TILE_ROWS, self.n_rows)))
        shape = (rows, self.width) if self.storage.by_row else (self.width, rows)
        return rows, shape

    def packed_shape(self, n_outputs: int) -> tuple[int, ...]:
        return n_outputs, self.width

    def pack(self, coef: np.ndarray) -> np.ndarray:
        packed = np.zeros((1, self.width)) if len(coef) == 1 else aligned_zeros(len(coef), self.width)
        packed[:, : coef.shape[1]] = coef
        return packed

    def unpack(self, packed: np.ndarray) -> np.ndarray:
        return packed[:, : self.n_features + 1]

    def costs(self, n_outputs: int) -> tuple[float, float]:
        width = self.width
        gather_cost = 20 if self.storage.by_row else 100
        row_cost = width * (2.5 * n_outputs + 14) + 60 * n_outputs
        hessian_term_cost = width * (width / 2 + 2 * kernels.simd.LANES + gather_cost) + 100
        return self.n_rows * row_cost, hessian_term_cost

    def take(self, rows: np.ndarray | None, columns: np.ndarray | None) -> Self:
        rows = np.arange(self.n_rows) if rows is None else rows
        columns = np.arange(self.n_features) if columns is None else columns
        out = np.empty((len(rows), len(columns)), self.array.dtype, order="C" if self.storage.by_row else "F")
        whole_lines = len(columns) == self.n_features if self.storage.by_row else len(rows) == self.n_rows
        n_blocks = block_count(out.size * (COPY_COST if whole_lines else SCATTERED_COST), self.n_jobs)
        kernels.selection.take_dense(
            n_blocks, self.storage, rows, columns, for_kernels(out if self.storage.by_row else out.T)
        )
        return type(self)(out, self.n_jobs, self.has_intercept, self.centre[columns])

    def row_range(self, rows: slice) -> Self:
        return type(self)(self.array[rows], self.n_jobs, self.has_intercept, self.centre)

    @cached_property
    def by_column(self) -> tuple[Sparse, np.ndarray]:
        data = by_rows(
            np.subtract,
            np.empty(self.array.shape[::-1]),
            self.array.T,
            self.centre[:, None],
            operations=SCATTERED_COST,
        ).ravel()
        indptr = np.arange(self.n_features + 1, dtype=np.uint64) * np.uint64(self.n_rows)
        copy = Sparse(read_only(data), None, indptr, self.n_features, self.n_rows, float(self.has_intercept))
        return copy, np.arange(self.n_features)

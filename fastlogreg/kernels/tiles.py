"""The operations on a tile that differ between storage formats. Those of tables are in `table_tiles.py`.

A tile is rows `lo` to `lo + m` of X. All formats act as if X were centred and ended in a column for the
intercept. Dense coefficients are outputs × padded columns; sparse ones are flat, with the outputs of each
column together. `z` is outputs × rows of the tile, and X² is X squared entry by entry. The operations are:

    load_tile(X, lo, m, tile)                             copies the tile to `tile`, if the format needs that
    add_margins(X, lo, m, tile, coef, z)                  z += coef @ X[lo : lo + m].T
    add_sums(X, lo, m, tile, z, out, square)              out += z @ X[lo : lo + m], or with X² if `square`
    scan_tile(X, lo, m, tile, scales, z, square_bounds)   z[0] += X²[lo : lo + m] @ scales, and bounds X²
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import int64, uint64
from numba.extending import overload

from fastlogreg.kernels.arguments import (
    BOUNDED_ROWS,
    Dense,
    InColumns,
    InFloat32,
    InRows,
    Sparse,
    Storage,
    Tabular,
)
from fastlogreg.kernels.float32_tiles import float32_margins, float32_sums, load_float32
from fastlogreg.kernels.in_columns import margins_in_columns, sums_in_columns
from fastlogreg.kernels.in_rows import STREAMS, row_dots, row_sums
from fastlogreg.kernels.jit import INLINED, inlined
from fastlogreg.kernels.simd import LANES, combine, copy_row, dots, number_at, prefetch
from fastlogreg.kernels.table_tiles import load_table, scan_table, table_margins, table_sums


def by_storage(
    dense: Callable[..., Any],
    sparse: Callable[..., Any],
    in_rows: Callable[..., Any] | None = None,
    in_columns: Callable[..., Any] | None = None,
    tabular: Callable[..., Any] | None = None,
    in_float32: Callable[..., Any] | None = None,
) -> Any:
    """Return an operation that kernels resolve at compile time, by the type of its first argument."""

    def operation(X: Storage, *args: Any) -> Any:
        raise NotImplementedError("only for use in kernels")

    versions: dict[type, Any] = {
        Dense: dense,
        Sparse: sparse,
        InRows: in_rows or dense,
        InColumns: in_columns or dense,
        Tabular: tabular,
        InFloat32: in_float32,
    }
    overload(operation, jit_options=INLINED, strict=False)(lambda X, *args: versions[X.instance_class])
    return operation


@inlined
def value_at(data: np.ndarray | None, entry: int) -> float:
    """Return `data[entry]` as float64, or 1 if the matrix stores no values."""
    if data is None:
        return 1.0
    return np.float64(data[entry])


@inlined
def prefetch_value(data: np.ndarray | None, entry: int) -> None:
    if data is not None:
        prefetch(data, entry)


@inlined
def prefetch_entries(X: Sparse, start: int, stop: int) -> None:
    for entry in range(start, stop, uint64(8)):
        prefetch(X.indices, entry)
        prefetch_value(X.data, entry)


@inlined
def next_tile(X: Dense, lo: int, tile: np.ndarray, third: int, entries_per_step: float) -> tuple[int, int]:
    """Return the address, and the bytes per step, at which to prefetch a third of the next tile.

    A tile's load, margins and sums prefetch thirds 0, 1 and 2.
    """
    start = ((lo + len(tile)) * X.stride + third * len(tile) * X.stride // 3) * X.data.itemsize
    pace = entries_per_step * X.data.itemsize * X.n_features / (3 * tile.shape[1])
    return int64(X.data.ctypes.data) + start, int(pace) + 1


def load_dense(X: Dense, lo: int, m: int, tile: np.ndarray) -> None:
    """Copy the tile to float64 scratch space in X's own order, centred, with zeros from row `m` on."""
    if X.by_row:
        for t in range(m):
            ahead = (len(tile) - t) * X.stride + t * X.stride // 3
            copy_row(tile, t, X.data, (lo + t) * X.stride, X.n_features, X.centre, 1.0, ahead)
        for t in range(m, len(tile)):
            for j in range(tile.shape[1]):
                tile[t, j] = 0.0
        return
    for j in range(X.n_features + 1):
        line = tile[j]
        centre = X.centre[j]
        if j < X.n_features:
            start = j * X.stride + lo
            for t in range(0, m, 8):
                prefetch(X.data, start + len(line) + t)
            for t in range(m):
                line[t] = number_at(X.data, start + t) - centre
        else:
            for t in range(m):
                line[t] = -centre
        for t in range(m, len(line)):
            line[uint64(t)] = 0.0


@inlined
def prefetch_outputs(X: Sparse, entry: int, coef: np.ndarray, n_outputs: int) -> None:
    """Prefetch the coefficients, for all outputs, of the column that comes 16 entries after `entry`."""
    first = X.indices[min(entry + uint64(16), uint64(len(X.indices) - 1))] * uint64(n_outputs)
    for k in range(uint64(0), uint64(n_outputs) + uint64(7), uint64(8)):
        prefetch(coef, first + k)


def load_nothing(X: Storage, lo: int, m: int, tile: np.ndarray) -> None:
    """Do nothing, for the formats whose rows are read in place."""


@inlined
def next_rows(X: InRows, lo: int, m: int, half: int) -> tuple[int, int, int]:
    """Return how `RowReader` prefetches half of the next tile: 0 during margins, and 1 during sums.

    The results are the first address, the bytes to prefetch per vector read, and the bytes between streams.
    """
    row_bytes = X.stride * X.data.itemsize
    span = m * row_bytes // STREAMS
    start = (lo + m) * row_bytes + half * span // 2
    pace = -(-X.n_features * X.data.itemsize * LANES // (2 * len(X.centre)))
    return int64(X.data.ctypes.data) + start, pace, span


def margins_in_rows(
    X: InRows, lo: int, m: int, tile: np.ndarray, coef: np.ndarray, z: np.ndarray, square: bool = False
) -> None:
    row_dots(z[0], coef[0], X, lo, m, square, next_rows(X, lo, m, 0))


def sums_in_rows(
    X: InRows, lo: int, m: int, tile: np.ndarray, z: np.ndarray, out: np.ndarray, square: bool
) -> None:
    row_sums(out[0], z[0], X, lo, m, square, next_rows(X, lo, m, 1))


def dense_margins(X: Dense, lo: int, m: int, tile: np.ndarray, coef: np.ndarray, z: np.ndarray) -> None:
    if X.by_row:
        dots(z, coef, tile, next_tile(X, lo, tile, 1, LANES * LANES / max(1, len(z) // 3)))
    else:
        combine(z, coef, tile, X.n_features + 1, False, None)


def sparse_margins(X: Sparse, lo: int, m: int, tile: np.ndarray, coef: np.ndarray, z: np.ndarray) -> None:
    indptr = X.indptr[lo:]
    n_outputs = uint64(len(z))
    for t in range(m):
        if n_outputs == 1:
            z[0, t] += sparse_dot(X, indptr[t], indptr[t + 1], coef)
            continue
        row = tile[0]
        for k in range(n_outputs):
            row[k] = z[k, t]
        for entry in range(indptr[t], indptr[t + 1]):
            prefetch_outputs(X, entry, coef, n_outputs)
            first = X.indices[entry] * n_outputs
            value = value_at(X.data, entry)
            for k in range(n_outputs):
                row[k] += value * coef[first + k]
        for k in range(n_outputs):
            z[k, t] = row[k]
    if X.one:
        for k in range(len(z)):
            for t in range(m):
                z[k, t] += coef[X.n_features * len(z) + k]


@inlined
def sparse_dot(X: Sparse, start: int, stop: int, coef: np.ndarray) -> float:
    total = 0.0
    for entry in range(start, stop):
        total += value_at(X.data, entry) * coef[X.indices[entry]]
    return total


def dense_sums(
    X: Dense, lo: int, m: int, tile: np.ndarray, z: np.ndarray, out: np.ndarray, square: bool
) -> None:
    """Implement `add_sums` for a copied tile. If `square`, the copy is left squared."""
    if square:
        flat = tile.flat
        for index in range(tile.size):
            flat[index] *= flat[index]
    if X.by_row:
        combine(out, z, tile, m, False, next_tile(X, lo, tile, 2, 4 * LANES / max(1, len(z) // 3)))
    else:
        dots(out, z, tile, None)


def sparse_sums(
    X: Sparse, lo: int, m: int, tile: np.ndarray, z: np.ndarray, out: np.ndarray, square: bool
) -> None:
    indptr = X.indptr[lo:]
    n_outputs = uint64(len(z))
    for t in range(m):
        if n_outputs == 1 and not square:
            residual = z[0, t]
            for entry in range(indptr[t], indptr[t + 1]):
                out[X.indices[entry]] += residual * value_at(X.data, entry)
            continue
        row = tile[0]
        for k in range(n_outputs):
            row[k] = z[k, t]
        for entry in range(indptr[t], indptr[t + 1]):
            first = X.indices[entry] * n_outputs
            value = value_at(X.data, entry)
            value *= value if square else 1.0
            if n_outputs == 1:
                out[first] += value * z[0, t]
            else:
                prefetch_outputs(X, entry, out, n_outputs)
                for k in range(n_outputs):
                    out[first + k] += value * row[k]
    for k in range(len(z)):
        total = 0.0
        for t in range(m):
            total += z[k, t]
        out[X.n_features * len(z) + k] += X.one * total


def scan_dense(
    X: Dense, lo: int, m: int, tile: np.ndarray, scales: np.ndarray, z: np.ndarray, square_bounds: np.ndarray
) -> None:
    """Implement `scan_tile` for X read in place, with `z[1]` and `square_bounds[1]` as scratch space.

    A column's squares are bounded by their largest sum over a group of BOUNDED_ROWS rows.
    """
    add_margins(X, lo, m, tile, scales, z, True)
    ones = z[1:]
    sums = square_bounds[1:]
    for t in range(min(m, BOUNDED_ROWS)):
        ones[0, t] = 1.0
    for first in range(0, m, BOUNDED_ROWS):
        add_sums(X, lo + first, min(BOUNDED_ROWS, m - first), tile, ones, sums, True)
        for j in range(square_bounds.shape[1]):
            square_bounds[0, j] = sums[0, j] if sums[0, j] > square_bounds[0, j] else square_bounds[0, j]
            sums[0, j] = 0.0


def scan_sparse(
    X: Sparse, lo: int, m: int, tile: np.ndarray, scales: np.ndarray, z: np.ndarray, square_bounds: np.ndarray
) -> None:
    """Implement `scan_tile` for CSR, where the bound is exactly the column's largest square."""
    square_bounds[0, X.n_features] = X.one
    for t in range(m):
        for entry in range(X.indptr[lo + t], X.indptr[lo + t + 1]):
            j = X.indices[entry]
            square = value_at(X.data, entry) ** 2
            z[0, t] += scales[j] * square
            square_bounds[0, j] = max(square_bounds[0, j], square)


load_tile = by_storage(load_dense, load_nothing, load_nothing, load_nothing, load_table, load_float32)
add_margins = by_storage(
    dense_margins, sparse_margins, margins_in_rows, margins_in_columns, table_margins, float32_margins
)
add_sums = by_storage(dense_sums, sparse_sums, sums_in_rows, sums_in_columns, table_sums, float32_sums)
scan_tile = by_storage(scan_dense, scan_sparse, tabular=scan_table)

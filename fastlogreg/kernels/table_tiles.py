"""The tile operations of `tiles.py` and `gram.py`, for a `Tabular`.

A tile has a line for each number, centred, then the intercept's, and zeros up to a multiple of LANES. After
those comes a line for each factor, with the position of each row's coefficient.
"""

import numpy as np
from numba import uint64

from fastlogreg.kernels.arguments import Tabular
from fastlogreg.kernels.jit import inlined
from fastlogreg.kernels.simd import add_row, combine, dots, prefetch
from fastlogreg.kernels.table_fields import gather_field, read_field


def load_table(X: Tabular, lo: int, m: int, tile: np.ndarray) -> None:
    width = X.n_number_lines
    positions = tile.view(np.uint64)
    for field in range(len(X.conversions)):
        factor = field - X.n_numbers
        line = field if factor < 0 else width + factor
        read_field(X, field, lo, m, tile[line])
        if factor >= 0:
            lookup = X.lookup[X.first_code[factor] :]
            for t in range(m):
                positions[line, t] = lookup[np.uint32(tile[line, t])]
    for t in range(m):
        tile[X.n_numbers, t] = X.one
    for line in range(X.n_numbers + 1):
        for t in range(m, tile.shape[1]):
            tile[line, uint64(t)] = 0.0


def table_margins(X: Tabular, lo: int, m: int, tile: np.ndarray, coef: np.ndarray, z: np.ndarray) -> None:
    combine(z, coef[:, X.first_number :], tile, X.n_numbers + 1, False, None)
    positions = tile[X.n_number_lines :].view(np.uint64)
    for k in range(len(z)):
        # Two factors at a time halve the loads and stores of z.
        for factor in range(1, len(positions), 2):
            for t in range(uint64(m)):
                z[k, t] += coef[k, positions[factor - 1, t]] + coef[k, positions[factor, t]]
        if len(positions) % 2:
            for t in range(uint64(m)):
                z[k, t] += coef[k, positions[-1, t]]


@inlined
def square_numbers(X: Tabular, m: int, tile: np.ndarray) -> None:
    for line in range(X.n_numbers):
        for t in range(m):
            tile[line, t] *= tile[line, t]


def table_sums(
    X: Tabular, lo: int, m: int, tile: np.ndarray, z: np.ndarray, out: np.ndarray, square: bool
) -> None:
    """Implement `add_sums`. If `square`, the tile is left squared."""
    if square:
        square_numbers(X, m, tile)
    width = X.n_number_lines
    dots(out[:, X.first_number :], z, tile[:width], None)
    positions = tile[width:].view(np.uint64)
    for k in range(len(z)):
        # With two factors at a time, each sum has time to be stored before it is needed again.
        for factor in range(1, len(positions), 2):
            for t in range(uint64(m)):
                value = z[k, t]
                out[k, positions[factor - 1, t]] += value
                out[k, positions[factor, t]] += value
        if len(positions) % 2:
            for t in range(uint64(m)):
                out[k, positions[-1, t]] += z[k, t]


inlined_load = inlined(load_table)
inlined_margins = inlined(table_margins)


def scan_table(
    X: Tabular,
    lo: int,
    m: int,
    tile: np.ndarray,
    scales: np.ndarray,
    z: np.ndarray,
    square_bounds: np.ndarray,
) -> None:
    """Implement `scan_tile`. A level's bound is 1 if it occurs."""
    inlined_load(X, lo, m, tile)
    square_numbers(X, m, tile)
    inlined_margins(X, lo, m, tile, scales, z[:1])
    bounds = square_bounds[0].view(np.int64)
    # Positive floats are ordered like their bits, and a maximum of integers vectorises.
    bits = tile.view(np.int64)
    for line in range(X.n_numbers + 1):
        largest = bounds[X.first_number + line]
        for t in range(m):
            largest = max(largest, bits[line, t])
        bounds[X.first_number + line] = largest
    for line in range(X.n_number_lines, len(tile)):
        for t in range(m):
            square_bounds[0, uint64(bits[line, t])] = 1.0


def add_table_products(
    X: Tabular,
    rows: np.ndarray,
    weights: np.ndarray,
    batch: np.ndarray,
    top: int,
    bottom: int,
    out: np.ndarray,
) -> None:
    """Add to the whole upper triangle, of which `out` may leave out the first factor's columns.

    Two levels of one factor never share a row, so its block is diagonal. That is then kept in column 0.
    """
    width = X.n_number_lines
    shift = out.shape[0] - out.shape[1]  # from a position to its column in `out`
    first_number = X.first_number - shift
    for field in range(len(X.conversions)):
        gather_field(X, field, rows, batch, field if field < X.n_numbers else width + field - X.n_numbers)
    for t in range(len(rows)):
        root = np.sqrt(weights[t])
        batch[t, X.n_numbers] = X.one
        for j in range(uint64(X.n_numbers + 1)):
            batch[t, j] *= root
    positions = batch.view(np.uint64)
    for factor in range(len(X.first_code)):
        own = uint64(width + factor)
        lookup = X.lookup[X.first_code[factor] :]
        for t in range(uint64(len(rows))):
            positions[t, own] = lookup[np.uint32(batch[t, own])]
            if not factor:  # the widest, whose lines of `out` may not fit in the cache
                line = np.int64(positions[t, own]) * out.shape[1]
                prefetch(out, line)
                prefetch(out, line + out.shape[1] - 1)
        for t in range(uint64(len(rows))):
            position = np.int64(positions[t, own])
            add_row(out, position, first_number, batch, t, width, np.sqrt(weights[t]))
            out[uint64(position), uint64(max(position - shift, 0))] += weights[t]
        for earlier in range(uint64(width), own):
            for t in range(uint64(len(rows))):
                column = uint64(max(np.int64(positions[t, own]) - shift, 0))
                out[positions[t, earlier], column] += weights[t]
    numbers = batch[:, :width]
    combine(out[X.first_number :, first_number:], numbers.T, numbers, len(rows), True, None)

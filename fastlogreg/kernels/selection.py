"""Samples rows, copies rows and columns out of a matrix, and inspects and transposes CSR matrices."""

import numpy as np
from numba import int32, uint32, uint64

from fastlogreg.kernels.arguments import Dense, Sparse, Target
from fastlogreg.kernels.jit import inlined
from fastlogreg.kernels.launch import block_range, parallel
from fastlogreg.kernels.numba_internals import trailing_zeros
from fastlogreg.kernels.simd import prefetch

# 2³² over the golden ratio, and over √2: multiples of these fill [0, 1) evenly, and have no short period.
ROW_STEP, DRAW_STEP = 2654435769, 3037000499
# The entries that one uint64 bit mask covers.
MASK_BITS = 64


@inlined
def quasi_random(row: int, draw: int) -> float:
    """Return a quasi-random number in [0, 1) that depends only on `row` and `draw` (a Weyl sequence)."""
    return 0.5 + int32(uint64(row) * uint64(ROW_STEP) + uint64(draw) * uint64(DRAW_STEP)) * 2.0**-32


@parallel
def pick_rows(
    block: int, n_blocks: int, target: Target, row_norms: np.ndarray, class_rates: np.ndarray, out: np.ndarray
) -> None:
    """Mark each row in `out` with probability weight × scaled row norm × its class's rate, capped at 1."""
    start, stop = block_range(block, n_blocks, len(out))
    for i in range(uint64(start), uint64(stop)):
        weight = target.weights[i] if len(target.weights) else 1.0
        probability = weight * row_norms[i] * class_rates[uint32(target.labels[i] + 0.5)]
        out[i] = probability > quasi_random(i, 0)


@parallel
def take_dense(
    block: int, n_blocks: int, X: Dense, rows: np.ndarray, columns: np.ndarray, out: np.ndarray
) -> None:
    """Copy `rows` and `columns` of X to `out`, which is transposed if X is stored by column."""
    lines, positions = (rows, columns) if X.by_row else (columns, rows)
    whole_rows = X.by_row and len(columns) == X.n_features
    start, stop = block_range(block, n_blocks, len(lines))
    for a in range(start, stop):
        source = X.data[lines[a] * X.stride :]
        line = out[a]
        if whole_rows:
            for j in range(0, len(line), 8):
                prefetch(X.data, lines[min(a + 8, stop - 1)] * X.stride + j)
            for j in range(len(line)):
                line[j] = source[j]
        else:
            for j in range(len(line)):
                line[j] = source[uint64(positions[j])]


@parallel
def count_kept(
    block: int, n_blocks: int, X: Sparse, rows: np.ndarray, new_index: np.ndarray, counts: np.ndarray
) -> None:
    """Count the entries of each of `rows` that are in kept columns, those with `new_index >= 0`."""
    start, stop = block_range(block, n_blocks, len(rows))
    for a in range(start, stop):
        count = 0
        for entry in range(X.indptr[rows[a]], X.indptr[rows[a] + 1]):
            count += new_index[X.indices[entry]] >= 0
        counts[a] = count


@inlined
def copy_value(source: np.ndarray | None, entry: int, out: np.ndarray, position: int) -> None:
    if source is not None:
        out[position] = source[entry]


@parallel
def take_sparse(
    block: int, n_blocks: int, X: Sparse, rows: np.ndarray, new_index: np.ndarray, out: Sparse
) -> None:
    """Copy the entries that `count_kept` counted to `out`, whose `indptr` is already filled in."""
    start, stop = block_range(block, n_blocks, len(rows))
    for a in range(start, stop):
        position = uint64(out.indptr[a])
        end = uint64(X.indptr[rows[a] + 1])
        for first in range(uint64(X.indptr[rows[a]]), end, uint64(MASK_BITS)):
            kept = uint64(0)  # a mask, so that no look-up waits for the one before it
            for bit in range(min(uint64(MASK_BITS), end - first)):
                kept |= uint64(new_index[X.indices[first + bit]] >= 0) << bit
            while kept:
                entry = first + trailing_zeros(kept)
                kept &= kept - uint64(1)  # clears the lowest set bit
                out.indices[position] = new_index[X.indices[entry]]
                copy_value(X.data, entry, out.data, position)
                position += uint64(1)


@parallel
def inspect_sparse(
    block: int,
    n_blocks: int,
    data: np.ndarray,
    indices: np.ndarray,
    indptr: np.ndarray,
    limit: float,
    counts: np.ndarray,
) -> None:
    """Count unsorted or duplicate indices, values other than 1, and values that are NaN or past `limit`."""
    start, stop = block_range(block, n_blocks, len(indptr) - 1)
    block_indices = indices[indptr[start] : indptr[stop]]
    block_data = data[indptr[start] : indptr[stop]]
    n_out_of_order = n_not_one = n_bad = 0  # adding comparisons keeps the loops free of branches
    for entry in range(len(block_indices)):
        n_not_one += block_data[entry] != 1
        n_bad += not abs(block_data[entry]) <= limit
    for entry in range(len(block_indices) - 1):
        n_out_of_order += block_indices[entry + 1] <= block_indices[entry]
    # That loop also compared across the boundaries between rows, where indices may fall.
    for i in range(start + 1, stop):
        if indptr[start] < indptr[i] < indptr[i + 1]:
            n_out_of_order -= indices[indptr[i]] <= indices[indptr[i] - uint64(1)]
    counts[block, 0] = n_out_of_order
    counts[block, 1] = n_not_one
    counts[block, 2] = n_bad


@parallel
def count_columns(block: int, n_blocks: int, X: Sparse, counts: np.ndarray) -> None:
    """Add the block's number of entries in each column to `counts[block]`."""
    start, stop = block_range(block, n_blocks, X.n_rows)
    for entry in range(X.indptr[start], X.indptr[stop]):
        counts[block, X.indices[entry]] += 1


@parallel
def transpose(block: int, n_blocks: int, X: Sparse, block_starts: np.ndarray, out: Sparse) -> None:
    """Write the transpose of X to `out`, whose `indptr` is already filled in.

    `block_starts[block, j]` is where the block's entries of column j begin in `out`. It is overwritten.
    """
    start, stop = block_range(block, n_blocks, X.n_rows)
    next_position = block_starts[block]
    for i in range(start, stop):
        for entry in range(X.indptr[i], X.indptr[i + 1]):
            position = next_position[X.indices[entry]]
            next_position[X.indices[entry]] += 1
            out.indices[position] = i
            copy_value(X.data, entry, out.data, position)

"""A weighted Gram matrix, such as the Hessian, as a sum of outer products of all rows or of a sample.

With several classes there is one sum for each pair of them, with weights pₖ·pₗ. Every term is then positive
semi-definite, so any subset of the terms is a lower bound on the whole.
"""

import numpy as np
from numba import uint64

from fastlogreg.kernels.arguments import Dense, Sparse, Storage
from fastlogreg.kernels.jit import inlined
from fastlogreg.kernels.launch import block_range, parallel
from fastlogreg.kernels.numba_internals import trailing_zeros
from fastlogreg.kernels.selection import MASK_BITS, quasi_random
from fastlogreg.kernels.simd import clear, combine, copy_row, number_at, prefetch
from fastlogreg.kernels.table_tiles import add_table_products
from fastlogreg.kernels.tiles import by_storage, value_at


def add_dense_products(
    X: Dense, rows: np.ndarray, weights: np.ndarray, batch: np.ndarray, top: int, bottom: int, out: np.ndarray
) -> None:
    """Add to rows `top` to `bottom` of the upper triangle of `out`; what lies below it is undefined."""
    if X.by_row:
        for t in range(len(rows)):
            ahead = (rows[min(t + 8, len(rows) - 1)] - rows[t]) * X.stride
            start = rows[t] * X.stride
            prefetch(X.data, start + ahead + X.n_features - 1)
            copy_row(batch, t, X.data, start, X.n_features, X.centre, np.sqrt(weights[t]), ahead)
    else:
        for t in range(len(rows)):
            batch[t, X.n_features] = np.sqrt(weights[t])
        for j in range(X.n_features):
            column, centre = X.data[j * X.stride :], X.centre[j]
            for t in range(len(rows)):
                batch[t, j] = (number_at(column, rows[t]) - centre) * batch[t, X.n_features]
        for t in range(len(rows)):
            batch[t, X.n_features] *= -X.centre[X.n_features]
    combine(out[top:bottom, top:], batch[:, top:bottom].T, batch[:, top:], len(rows), True, None)


def add_sparse_products(
    X: Sparse,
    rows: np.ndarray,
    weights: np.ndarray,
    batch: np.ndarray,
    top: int,
    bottom: int,
    out: np.ndarray,
) -> None:
    intercept = uint64(X.n_features)
    for t in range(len(rows)):
        stop = X.indptr[rows[t] + 1]
        for first in range(X.indptr[rows[t]], stop):
            if not top <= X.indices[first] < bottom:
                continue
            line, scaled = out[X.indices[first]], weights[t] * value_at(X.data, first)
            for second in range(first, stop):
                line[X.indices[second]] += scaled * value_at(X.data, second)
            line[intercept] += scaled * X.one
        if top <= X.n_features < bottom:
            out[intercept, intercept] += weights[t] * X.one


add_products = by_storage(add_dense_products, add_sparse_products, tabular=add_table_products)


@inlined
def term_weight(first: np.ndarray, second: np.ndarray, weights: np.ndarray, binary: bool, i: int) -> float:
    return first[i] if binary else first[i] * second[i] * (weights[i] if len(weights) else 1.0)


@parallel
def outer_products(
    block: int,
    n_blocks: int,
    X: Storage,
    first_row: int,
    last_row: int,
    factors: np.ndarray,
    weights: np.ndarray,
    pairs: np.ndarray,
    strips: np.ndarray,
    row_norms: np.ndarray,
    threshold: float,
    reweight: bool,
    draw: int,
    picks: np.ndarray,
    pick_weights: np.ndarray,
    batches: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add the terms of rows `first_row` to `last_row` to `out`, which has a sum for each range and pair.

    `out` is cleared if `first_row` is 0. `strips` are the edges at which its rows are divided among blocks.
    A term is drawn with probability min(1, its weight × its row's norm / `threshold`).
    """
    rows = picks[block]
    row_weights = pick_weights[block]
    n_ranges = len(out)
    clear(batches[block])
    binary = len(factors) == 1
    for job in range(block, len(pairs) * n_ranges * (len(strips) - 1), n_blocks):
        strip, position = divmod(job, len(pairs) * n_ranges)
        pair, part = divmod(position, n_ranges)
        top = strips[strip]
        bottom = strips[strip + 1]
        sums = out[part, pair]
        if not first_row:
            clear(sums[top:bottom])
        first = factors[pairs[pair, 0]]
        second = factors[pairs[pair, 1]]
        start, stop = block_range(part, n_ranges, last_row - first_row)
        start += first_row
        stop += first_row
        n_gathered = 0
        for lo in range(start, stop, MASK_BITS):
            drawn = uint64(0)  # a mask of bits, since that loop vectorises
            for t in range(uint64(min(MASK_BITS, stop - lo))):
                i = uint64(lo) + t
                score = term_weight(first, second, weights, binary, i) * row_norms[i]
                drawn |= uint64(score > threshold * quasi_random(i, pair + draw * len(pairs))) << t
            while drawn:
                i = uint64(lo) + trailing_zeros(drawn)
                drawn &= drawn - uint64(1)
                # Dividing a term by its probability raises its weight to this.
                least = threshold / row_norms[i] if reweight else 0.0
                rows[n_gathered] = i
                row_weights[n_gathered] = max(term_weight(first, second, weights, binary, i), least)
                n_gathered += 1
            if n_gathered > len(rows) - MASK_BITS or lo + MASK_BITS >= stop:
                add_products(X, rows[:n_gathered], row_weights, batches[block], top, bottom, sums)
                n_gathered = 0


@parallel
def assemble(
    block: int, n_blocks: int, sums: np.ndarray, pairs: np.ndarray, size: int, hessian: np.ndarray
) -> None:
    """Write the full, symmetric Hessian, given the upper triangle of each pair's sum."""
    start, stop = block_range(block, n_blocks, size)
    for own in range(0, len(hessian), size):
        clear(hessian[own + start : own + stop])
    for pair in range(len(pairs)):
        total = sums[pair]
        first = pairs[pair, 0] * size
        second = pairs[pair, 1] * size
        for i in range(start, stop):
            for j in range(i):
                total[i, j] = total[j, i]
            for side in range(1 if first == second else 2):
                own, other = (second, first) if side else (first, second)
                within, between = hessian[own + i, own:], hessian[own + i, other:]
                for j in range(size):
                    between[j] -= total[i, j] if first != second else 0.0
                for j in range(size):
                    within[j] += total[i, j]

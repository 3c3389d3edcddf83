"""Multiplies a vector by a tile of a column-major matrix (`tiles.InColumns`), without copying the tile.

The loops read four columns at a time, since memory delivers several long streams faster than one.
"""

from typing import Any

import numpy as np
from numba import uint64

from fastlogreg.kernels.jit import exactly_ordered, inlined
from fastlogreg.kernels.simd import number_at

# The part of a column that lies in a tile: where it starts in `X.data`, and the column's centre.
Run = tuple[int, float]


@inlined
def column_run(X: Any, j: int, lo: int) -> Run:
    """Return the run of column `j` that starts at row `lo`. Past the last column, that one is repeated."""
    j = min(j, X.n_features - 1)
    return uint64(j * X.stride + lo), X.centre[j]


@exactly_ordered
def entry(X: Any, run: Run, t: int, square: bool) -> float:
    """Return entry `t` of a run, centred, and squared if `square`."""
    centred = number_at(X.data, run[0] + uint64(t)) - run[1]
    return centred * centred if square else centred


@inlined
def coef_or_zero(X: Any, coef: np.ndarray, j: int) -> float:
    return coef[0, j] if j < X.n_features else 0.0


def margins_in_columns(
    X: Any, lo: int, m: int, tile: np.ndarray, coef: np.ndarray, z: np.ndarray, square: bool = False
) -> None:
    """Compute `z[0, :m] += X[lo : lo + m] @ coef[0]`, with X squared entry by entry if `square`."""
    margins = z[0]
    intercept = -X.centre[X.n_features] * coef[0, X.n_features]
    for j in range(0, X.n_features, 4):
        a, b = column_run(X, j, lo), column_run(X, j + 1, lo)
        c, d = column_run(X, j + 2, lo), column_run(X, j + 3, lo)
        coef_a, coef_b = coef_or_zero(X, coef, j), coef_or_zero(X, coef, j + 1)
        coef_c, coef_d = coef_or_zero(X, coef, j + 2), coef_or_zero(X, coef, j + 3)
        for t in range(m):
            pair = coef_a * entry(X, a, t, square) + coef_b * entry(X, b, t, square)
            margins[t] += pair + coef_c * entry(X, c, t, square) + coef_d * entry(X, d, t, square)
    for t in range(m):
        margins[t] += intercept


def sums_in_columns(
    X: Any, lo: int, m: int, tile: np.ndarray, z: np.ndarray, out: np.ndarray, square: bool
) -> None:
    """Compute `out[0] += z[0, :m] @ X[lo : lo + m]`, with X squared entry by entry if `square`."""
    weights = z[0]
    for j in range(0, X.n_features, 4):
        a, b = column_run(X, j, lo), column_run(X, j + 1, lo)
        c, d = column_run(X, j + 2, lo), column_run(X, j + 3, lo)
        sum_a = sum_b = sum_c = sum_d = 0.0
        for t in range(m):
            sum_a += weights[t] * entry(X, a, t, square)
            sum_b += weights[t] * entry(X, b, t, square)
            sum_c += weights[t] * entry(X, c, t, square)
            sum_d += weights[t] * entry(X, d, t, square)
        for k in range(min(4, X.n_features - j)):
            out[0, j + k] += (sum_a, sum_b, sum_c, sum_d)[k]
    total = 0.0
    for t in range(m):
        total += weights[t]
    out[0, X.n_features] -= X.centre[X.n_features] * total

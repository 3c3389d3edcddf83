"""Coordinate descent on the loss's quadratic model, column by column, without a Hessian.

`moves[k, i]` holds the change so far in row i's margin for output k, and beside it that row's curvature, or
with several classes its weighted probability. `mean_moves[i]` is the classes' mean change, by probability.
With one output the intercept stays out of `moves`, and follows each column so as to centre it.
"""

from typing import NamedTuple

import numpy as np
from numba import uint64

from fastlogreg.kernels.jit import inlined, kernel
from fastlogreg.kernels.quadratic import best_coordinate
from fastlogreg.kernels.tiles import Sparse, value_at


class Coordinates(NamedTuple):
    """One entry for each coefficient that is swept."""

    output: np.ndarray
    column: np.ndarray  # -1 for the intercept
    start: np.ndarray
    gradient: np.ndarray
    curvature: np.ndarray
    mean: np.ndarray  # of the column, by curvature
    l1: np.ndarray
    l2: np.ndarray
    lower: np.ndarray
    upper: np.ndarray


@kernel
def sweep_binary(
    columns: Sparse,
    c: Coordinates,
    order: np.ndarray,
    total_curvature: float,
    x: np.ndarray,
    moves: np.ndarray,
) -> None:
    """The last entry of `x` is the intercept, which is at its best for the others and stays so."""
    pairs = moves[0]
    for a in order:
        start, stop = columns.starts[c.column[a]], columns.starts[c.column[a] + 1]
        slope = 0.0
        for entry in range(start, stop):
            i = columns.columns[entry]
            slope += value_at(columns.values, entry) * pairs[i, 0] * pairs[i, 1]
        slope += c.gradient[a] + c.l2[a] * x[a] + (x[-1] - c.start[-1]) * c.mean[a] * total_curvature
        change = move_coordinate(c, a, slope, x)
        if change:
            x[-1] -= change * c.mean[a]
            for entry in range(start, stop):
                pairs[columns.columns[entry], 0] += change * value_at(columns.values, entry)


@kernel
def sweep_softmax(
    columns: Sparse,
    c: Coordinates,
    order: np.ndarray,
    probabilities: np.ndarray,
    x: np.ndarray,
    moves: np.ndarray,
    mean_moves: np.ndarray,
) -> None:
    for a in order:
        pairs, shares, slope = moves[c.output[a]], probabilities[c.output[a]], 0.0
        if c.column[a] < 0:
            for i in range(len(pairs)):
                slope += pairs[i, 1] * (pairs[i, 0] - mean_moves[i])
            change = columns.one * move_coordinate(c, a, c.gradient[a] + columns.one * slope, x)
            for i in range(len(pairs)):
                pairs[i, 0] += change
                mean_moves[i] += change * shares[i]
            continue
        start, stop = columns.starts[c.column[a]], columns.starts[c.column[a] + 1]
        for entry in range(start, stop):
            row = columns.columns[entry]
            slope += value_at(columns.values, entry) * pairs[row, 1] * (pairs[row, 0] - mean_moves[row])
        change = move_coordinate(c, a, slope + c.gradient[a] + c.l2[a] * x[a], x)
        if change:
            for entry in range(start, stop):
                row, move = columns.columns[entry], change * value_at(columns.values, entry)
                pairs[row, 0] += move
                mean_moves[row] += move * shares[row]


@inlined
def move_coordinate(c: Coordinates, a: int, slope: float, x: np.ndarray) -> float:
    best = best_coordinate(x[a], slope, c.curvature[a], c.l1[a], c.lower[a], c.upper[a])
    change, x[a] = best - x[a], best
    return change


@kernel
def curvature_of_moves(moves: np.ndarray, mean_moves: np.ndarray, shift: float) -> float:
    total = 0.0
    for k in range(len(moves)):
        for i in range(moves.shape[1]):
            total += moves[k, i, 1] * (moves[k, i, 0] + shift - mean_moves[i]) ** 2
    return total


@kernel
def extrapolate(current: np.ndarray, previous: np.ndarray, stride: int, momentum: float) -> None:
    """Push every `stride`-th value on along its last change, and remember where it was."""
    for i in range(len(previous)):
        value = current[uint64(i * stride)]
        current[uint64(i * stride)] = value + momentum * (value - previous[i])
        previous[i] = value

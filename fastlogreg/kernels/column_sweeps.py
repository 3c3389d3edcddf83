"""Runs coordinate descent on the Newton subproblem, one column of X at a time, without forming a Hessian.

With d = x - start, and g and H the gradient and Hessian of the loss at `start`, the subproblem is

    minimise  g @ d + d @ H @ d / 2 + l2 @ x² / 2 + l1 @ |x|   subject to  lower <= x <= upper.

Each step minimises this exactly in one coefficient: a Newton step, soft-thresholded and then clipped. The
change in the margins, X @ d, is kept up to date, so a step costs two reads of one column.
"""

from typing import NamedTuple

import numpy as np

from fastlogreg.kernels.active_set import best_coordinate
from fastlogreg.kernels.arguments import Sparse
from fastlogreg.kernels.jit import inlined, kernel
from fastlogreg.kernels.tiles import value_at


class Coordinates(NamedTuple):
    """The subproblem's data, with one entry in each array for each coefficient that is swept."""

    output: np.ndarray  # the coefficient's class, or 0 with two classes
    column: np.ndarray  # -1 for the intercept
    start: np.ndarray  # the coefficient at the point where the loss was expanded
    gradient: np.ndarray  # of the loss, at that point
    curvature: np.ndarray  # the diagonal entry of the subproblem's Hessian
    mean: np.ndarray  # of the column, weighted by the rows' curvatures
    l1: np.ndarray
    l2: np.ndarray
    lower: np.ndarray
    upper: np.ndarray


class RowState(NamedTuple):
    """What the sweeps keep for each row of X."""

    moves: np.ndarray  # outputs × rows: the change so far in each margin
    curvatures: np.ndarray  # outputs × rows: weight × p(1 - p), or with several classes weight × p
    mean_moves: np.ndarray  # each row's `moves` averaged over its classes, weighted by probability


@inlined
def row_of(indices: np.ndarray | None, start: int, position: int) -> int:
    """Return the row of an entry of the column that begins at `start`. Dense columns have no `indices`."""
    if indices is None:
        return position
    return indices[start + position]


@inlined
def column_extent(columns: Sparse, column: int) -> tuple[int, int]:
    """Return the index of a column's first entry, and its number of entries."""
    return columns.indptr[column], columns.indptr[column + 1] - columns.indptr[column]


@kernel
def sweep_binary(
    columns: Sparse,
    coords: Coordinates,
    order: np.ndarray,
    total_curvature: float,
    x: np.ndarray,
    rows: RowState,
) -> None:
    """Update the coefficients `x[order]` of a two-class model, one after another.

    The intercept, `x[-1]`, must be optimal given the others. It stays so, because each step moves it by
    -change × the column's mean, which amounts to centring the column. `rows.moves` leaves the intercept out,
    so a step touches only the rows in which its column has entries.
    """
    moves = rows.moves[0]
    curvatures = rows.curvatures[0]
    for a in order:
        start, length = column_extent(columns, coords.column[a])
        gradient = 0.0
        for position in range(length):
            i = row_of(columns.indices, start, position)
            gradient += value_at(columns.data, start + position) * moves[i] * curvatures[i]
        gradient += (
            coords.gradient[a]
            + coords.l2[a] * x[a]
            + (x[-1] - coords.start[-1]) * coords.mean[a] * total_curvature
        )
        change = move_coordinate(coords, a, gradient, x)
        if change:
            x[-1] -= change * coords.mean[a]
            for position in range(length):
                i = row_of(columns.indices, start, position)
                moves[i] += change * value_at(columns.data, start + position)


@kernel
def sweep_softmax(
    columns: Sparse,
    coords: Coordinates,
    order: np.ndarray,
    probabilities: np.ndarray,
    x: np.ndarray,
    rows: RowState,
) -> None:
    """Update the coefficients `x[order]` of a multinomial model, intercepts included, one after another."""
    mean_moves = rows.mean_moves
    for a in order:
        k = coords.output[a]
        gradient = 0.0
        moves = rows.moves[k]
        curvatures = rows.curvatures[k]
        class_probabilities = probabilities[k]
        if coords.column[a] < 0:
            for i in range(len(moves)):
                gradient += curvatures[i] * (moves[i] - mean_moves[i])
            change = columns.one * move_coordinate(coords, a, coords.gradient[a] + columns.one * gradient, x)
            for i in range(len(moves)):
                moves[i] += change
                mean_moves[i] += change * class_probabilities[i]
            continue
        start, length = column_extent(columns, coords.column[a])
        for position in range(length):
            row = row_of(columns.indices, start, position)
            value = value_at(columns.data, start + position)
            gradient += value * curvatures[row] * (moves[row] - mean_moves[row])
        change = move_coordinate(coords, a, gradient + coords.gradient[a] + coords.l2[a] * x[a], x)
        if change:
            for position in range(length):
                row = row_of(columns.indices, start, position)
                move = change * value_at(columns.data, start + position)
                moves[row] += move
                mean_moves[row] += move * class_probabilities[row]


@inlined
def move_coordinate(coords: Coordinates, a: int, gradient: float, x: np.ndarray) -> float:
    """Minimise the subproblem in `x[a]`, given its smooth part's gradient, and return the change."""
    best = best_coordinate(
        x[a], gradient, coords.curvature[a], coords.l1[a], coords.lower[a], coords.upper[a]
    )
    change = best - x[a]
    x[a] = best
    return change


@kernel
def curvature_of_moves(rows: RowState, shift: float) -> float:
    """Return d @ H @ d for the step d so far. `shift` is the intercept's change, if `moves` omits it."""
    total = 0.0
    for k in range(len(rows.moves)):
        for i in range(len(rows.mean_moves)):
            total += rows.curvatures[k, i] * (rows.moves[k, i] + shift - rows.mean_moves[i]) ** 2
    return total


@kernel
def extrapolate(current: np.ndarray, previous: np.ndarray, momentum: float) -> None:
    """Add `momentum * (current - previous)` to `current`, and save its old values in `previous`."""
    for i in range(len(previous)):
        value = current[i]
        current[i] = value + momentum * (value - previous[i])
        previous[i] = value

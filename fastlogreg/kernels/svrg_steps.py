"""The mini-batch steps of SVRG, which `solvers/methods/svrg.py` describes.

A step follows the batch's part of the full gradient at the snapshot, plus `correction`: the batch's gradient
at the current coefficients, less its gradient at the snapshot. A step resets the correction that it uses to
zero. Coefficients and gradients are packed as in `tiles.py`.
"""

from typing import NamedTuple

import numpy as np

import fastlogreg.kernels.link as link
from fastlogreg.kernels.arguments import SPARE_ROWS, Dense, Sparse, Storage, Target
from fastlogreg.kernels.jit import inlined, kernel
from fastlogreg.kernels.soft_threshold import soft_threshold
from fastlogreg.kernels.tiles import add_margins, add_sums, by_storage, load_tile

# The second axis of `StepRule.columns`.
STEP_SIZE, GRADIENT_FRACTION, L1_THRESHOLD, L2_SHRINKAGE, LOWER, UPPER = range(6)
# The first axis of `vectors`.
SNAPSHOT, COEF, CORRECTION = range(3)


class StepRule(NamedTuple):
    """The constants of an epoch's steps: whitened ones if `free` is not empty, and otherwise scaled ones."""

    gradient: np.ndarray  # at the snapshot: packed and flat, or one batch's part of it for the free set
    # For scaled steps:
    columns: np.ndarray = np.empty((0, 6))  # STEP_SIZE to UPPER, for each column
    # For whitened steps, over the free set:
    free: np.ndarray = np.empty(0, np.intp)  # the packed positions of the coefficients that may move
    preconditioner: np.ndarray = np.empty((0, 0))  # the step size times the inverse Hessian
    l2: np.ndarray = np.empty(0)  # one batch's part of the L2 penalty
    batch_gradient: np.ndarray = np.empty(0)  # scratch space


@inlined
def step_coefficient(
    rule: StepRule, column: int, position: int, coef: np.ndarray, correction: np.ndarray
) -> None:
    """Take a proximal gradient step in the coefficient that is packed at `position`."""
    constants = rule.columns[column]
    moved = coef[position] - constants[STEP_SIZE] * (
        correction[position] + constants[GRADIENT_FRACTION] * rule.gradient[position]
    )
    moved = soft_threshold(moved, constants[L1_THRESHOLD])
    coef[position] = min(max(moved * constants[L2_SHRINKAGE], constants[LOWER]), constants[UPPER])
    correction[position] = 0.0


@inlined
def step_whitened(rule: StepRule, coef: np.ndarray, correction: np.ndarray) -> None:
    """Take a preconditioned gradient step in the free coefficients."""
    free = rule.free
    gradient = rule.batch_gradient
    for index in range(len(free)):
        gradient[index] = rule.gradient[index] + correction[free[index]] + rule.l2[index] * coef[free[index]]
        correction[free[index]] = 0.0
    for index in range(len(free)):
        step = 0.0
        for other in range(len(free)):
            step += rule.preconditioner[index, other] * gradient[other]
        coef[free[index]] -= step


def step_scaled_dense(
    X: Dense,
    start: int,
    stop: int,
    rule: StepRule,
    coef: np.ndarray,
    correction: np.ndarray,
    stepped: np.ndarray,
) -> None:
    """Take a scaled step in every coefficient."""
    padded_width = len(X.centre)
    for output_start in range(0, len(coef), padded_width):
        for column in range(X.n_features + 1):
            step_coefficient(rule, column, output_start + column, coef, correction)


def step_scaled_sparse(
    X: Sparse,
    start: int,
    stop: int,
    rule: StepRule,
    coef: np.ndarray,
    correction: np.ndarray,
    stepped: np.ndarray,
) -> None:
    """Take one scaled step in the intercept and in each column that has an entry in rows `start` to `stop`.

    A column's GRADIENT_FRACTION makes up for the batches that skip it. `stepped` starts and ends all False.
    """
    n_outputs = len(coef) // (X.n_features + 1)
    columns = X.indices[X.indptr[start] : X.indptr[stop]]
    for entry in range(len(columns) + 1):
        column = np.int64(columns[entry]) if entry < len(columns) else X.n_features
        if not stepped[column]:
            stepped[column] = column < X.n_features  # the loop below would not clear the intercept's mark
            for output in range(n_outputs):
                step_coefficient(rule, column, column * n_outputs + output, coef, correction)
    for entry in range(len(columns)):
        stepped[columns[entry]] = False


step_scaled = by_storage(step_scaled_dense, step_scaled_sparse)


@kernel
def step_all(rule: StepRule, positions: np.ndarray, coef: np.ndarray, correction: np.ndarray) -> None:
    """Take one step in every column, for a `correction` that the caller has computed.

    `positions`, outputs × columns, says where each coefficient is packed.
    """
    if len(rule.free):
        step_whitened(rule, coef, correction)
        return
    for column in range(positions.shape[1]):
        for output in range(positions.shape[0]):
            step_coefficient(rule, column, positions[output, column], coef, correction)


@kernel
def step_batches(
    X: Storage,
    target: Target,
    batch_size: int,
    rule: StepRule,
    tile: np.ndarray,
    work: np.ndarray,
    vectors: np.ndarray,
    flat_vectors: np.ndarray,
    stepped: np.ndarray,
) -> None:
    """Compute the correction and take a step for each run of `batch_size` rows of X.

    `flat_vectors` is a view of `vectors` with each one flattened. `tile` and `work` are scratch space; the
    latter has SPARE_ROWS + 3·outputs rows, and a column for each row of a tile.
    """
    n_outputs = (len(work) - SPARE_ROWS) // 3
    spare = work[:SPARE_ROWS]
    by_output = work[SPARE_ROWS:]
    snapshot_residuals = by_output[:n_outputs]
    residuals = by_output[n_outputs : 2 * n_outputs]
    unused_curvature = by_output[2 * n_outputs :]
    for start in range(0, X.n_rows, batch_size):
        stop = min(start + batch_size, X.n_rows)
        for first in range(start, stop, work.shape[1]):
            n_rows = min(work.shape[1], stop - first)
            load_tile(X, first, n_rows, tile)
            for vector in range(SNAPSHOT, COEF + 1):
                margins = residuals if vector == COEF else snapshot_residuals
                link.start_margins(target.offsets, first, n_rows, margins)
                add_margins(X, first, n_rows, tile, vectors[vector], margins)
                # This turns the margins into residuals, in place.
                link.loss(
                    target.labels[first:], target.weights[first:], 0, n_rows, margins, spare, unused_curvature
                )
            for output in range(n_outputs):
                for row in range(work.shape[1]):
                    residuals[output, row] -= snapshot_residuals[output, row]
            add_sums(X, first, n_rows, tile, residuals, vectors[CORRECTION], False)
        if len(rule.free):
            step_whitened(rule, flat_vectors[COEF], flat_vectors[CORRECTION])
        else:
            step_scaled(X, start, stop, rule, flat_vectors[COEF], flat_vectors[CORRECTION], stepped)

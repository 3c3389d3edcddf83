"""Implicit SGD with a rate for each coefficient: the update of the columns outside the dense block.

The problem is to minimise the penalised loss of all the rows of a stream, at a cost for each row that is
proportional to its non-zeros. The loss of the earlier rows is replaced by a diagonal quadratic, with gradient
gⱼ and curvature hⱼ at each coefficient wⱼ. A new row x updates the coefficients of its non-zero columns:

    wⱼ' = clip(soft_threshold(hⱼ wⱼ - gⱼ - r xⱼ, l1) / (hⱼ + l2), lower, upper)
    gⱼ' = gⱼ + r xⱼ + hⱼ (wⱼ' - wⱼ)
    hⱼ' = hⱼ + c xⱼ² / (1 + c Σᵢ xᵢ² / (hᵢ + l2)),  summed over i ≠ j

Here r and c are the first and second derivatives of the row's loss in its margin. They are taken at the
margin after the step, which is what makes the step implicit. The penalty never enters g or h, so it counts
once, as it does in `fit`. This file sets up its arguments; the loop is in `kernels/implicit_sgd.py`.
"""

import numpy as np

from fastlogreg import kernels
from fastlogreg.design.compiled_matrix import CompiledMatrix
from fastlogreg.design.dense import DenseMatrix
from fastlogreg.kernels.arguments import (
    COEF,
    CURVATURE,
    GRADIENT,
    SKIPPED,
    SPARE_ROWS,
    UNCENTRED,
    SGDState,
    Target,
)
from fastlogreg.objective.penalty import Penalty, shrink
from fastlogreg.online.partition import Partition

# The kernel returns to Python after this many entries × outputs, so that Ctrl-C works.
CHUNK_WORK = 2**23


def kernel_state(
    quadratics: np.ndarray,
    penalty: Penalty,
    partition: Partition,
    has_intercept: bool,
    inherited_curvature: np.ndarray,
    inherited_moments: np.ndarray,
    learning_rate: float | None,
) -> SGDState:
    """Return the kernel's view of `quadratics`, which has an entry for each column and then the intercept."""
    # The intercept is a column of zeros whose centre is -1, so that it reads as ones.
    n_centred = len(partition.centred) + has_intercept
    centred = np.concatenate([partition.centred, [len(quadratics) - 1]])[:n_centred]
    positions = np.full(len(quadratics), UNCENTRED, np.int32)
    positions[partition.block] = SKIPPED
    positions[centred] = np.arange(n_centred)
    inherited_squares = np.zeros(len(quadratics))
    if np.count_nonzero(inherited_curvature):
        means, squares = inherited_moments
        inherited_squares = np.append(squares + np.nan_to_num(means) ** 2, np.nan)
        # The mean square of a centred column is about another centre, so it says only whether there was any.
        inherited_squares[centred] = np.where(inherited_squares[centred] == 0, 0, np.nan)
    return SGDState(
        quadratics=quadratics,
        penalty=np.array([penalty.l1, penalty.l2, penalty.lower, penalty.upper]).T.copy(),
        centred_columns=centred,
        centres=np.concatenate([partition.centres, [-1.0]])[:n_centred],
        mean_squares=np.concatenate([partition.mean_squares, [1.0]])[:n_centred],
        centred_position=positions,
        inherited_curvature=inherited_curvature,
        inherited_squares=inherited_squares,
        max_curvature=partition.mean_weight / learning_rate if learning_rate else np.inf,
        mean_weight=partition.mean_weight,
        median_sparse_square=partition.median_sparse_square,
    )


def learn_rows(matrix: CompiledMatrix, target: Target, state: SGDState, weight_seen: float) -> None:
    """Update `state` in place from checked rows, which follow rows of total weight `weight_seen`."""
    X = matrix.storage
    n_outputs = state.quadratics.shape[1]
    if isinstance(matrix, DenseMatrix):
        longest_row = X.n_features
    else:
        longest_row = int((X.indptr[1:] - X.indptr[:-1]).max())
    max_entries = longest_row + len(state.centred_columns) + 1
    indices = np.empty(max_entries, np.uint64)
    data = np.empty(max_entries)
    work = np.empty((kernels.implicit_sgd.WORK_ROWS, n_outputs))
    probabilities = np.empty((n_outputs, 1))
    spare = np.empty((SPARE_ROWS, 1))
    chunk_rows = CHUNK_WORK // (max_entries * n_outputs) + 1
    for start in range(0, X.n_rows, chunk_rows):
        stop = min(start + chunk_rows, X.n_rows)
        weight_seen = kernels.implicit_sgd.learn(
            X, target, start, stop, weight_seen, state, indices, data, work, probabilities, spare
        )


def faded(quadratics: np.ndarray, factors: np.ndarray, penalty: Penalty) -> np.ndarray:
    """Multiply each column's quadratic by its factor, in place, and move to the new minimum."""
    coef = quadratics[:, :, COEF].T
    gradient = quadratics[:, :, GRADIENT].T * factors
    curvature = quadratics[:, :, CURVATURE].T * factors
    total_curvature = curvature + penalty.l2
    has_moved = (factors < 1) & (quadratics[:, :, CURVATURE].T > 0) & (total_curvature > 0)
    numerator = shrink(curvature * coef - gradient, penalty.l1)
    moved = penalty.clip(np.divide(numerator, total_curvature, out=coef.copy(), where=has_moved))
    quadratics[:, :, GRADIENT] = (gradient + curvature * (moved - coef)).T
    quadratics[:, :, CURVATURE] = curvature.T
    quadratics[:, :, COEF] = moved.T
    return quadratics

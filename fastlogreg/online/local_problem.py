"""The block and the diagonal side by side, over just the columns that one batch needs."""

from typing import NamedTuple

import numpy as np

from fastlogreg.kernels.arguments import COEF, MARGINS, SGDState
from fastlogreg.kernels.blas import serial_blas
from fastlogreg.objective.penalty import Penalty
from fastlogreg.online.dense_block import DenseBlock
from fastlogreg.online.diagonal import learn_rows
from fastlogreg.online.partition import Partition
from fastlogreg.online.stream_batch import Batch


class LocalProblem(NamedTuple):
    """Holds the state of the columns that one batch needs, which are numbered from 0 here."""

    partition: Partition
    penalty: Penalty
    quadratics: np.ndarray  # a copy of the table's entries, ending with the intercept's
    moments: np.ndarray  # of the inherited rows


def grown_block(block: DenseBlock, positions: np.ndarray, problem: LocalProblem) -> DenseBlock:
    """Return the block with all the problem's block columns, which are taken out of the diagonal in place.

    Its own columns are at `positions`. A new one brings its coefficient, but not its diagonal curvature,
    which was mostly that of its mean.
    """
    columns = problem.partition.block
    change = np.zeros((len(block.coef), len(columns) + 1))
    change[:, :-1] = problem.quadratics[columns, :, COEF].T
    problem.quadratics[np.append(columns, -1)] = 0
    return block.widened(positions, len(columns)).moved_by(change, problem.penalty.columns(columns))


@serial_blas()
def learn_in_turn(
    block: DenseBlock, state: SGDState, rows: Batch, problem: LocalProblem, weight_seen: float
) -> DenseBlock:
    """Return the block after these rows, and then update the diagonal's `state` in place."""
    local = problem.partition
    penalty = problem.penalty.columns(local.block)
    diagonal_coef = state.quadratics[:-1, :, COEF].T  # a view, which is zero in the block's columns
    centred_before = diagonal_coef[:, local.centred]  # a copy
    in_block = rows.in_columns(local.block)
    offsets = rows.predict(diagonal_coef, -centred_before @ local.centres, MARGINS)
    block = block.learned(in_block._replace(offsets=offsets), penalty)
    coef = block.coefficients()
    fitted = None
    if local.regression is not None and local.block_means is not None:
        # As coefficients of the block's columns and the intercept, this gives the regression's fitted values.
        fitted = np.vstack([local.regression, -local.block_means @ local.regression]).T
        coef = coef + centred_before @ fitted
        rows = rows.less(local.centred, in_block.X @ fitted[:, :-1].T + fitted[:, -1])
    rows = rows._replace(offsets=in_block.predict(coef[:, :-1], coef[:, -1], MARGINS))
    learn_rows(rows.matrix(), rows.target(), state, weight_seen)
    if fitted is None:
        return block
    return block.moved_by((centred_before - diagonal_coef[:, local.centred]) @ fitted, penalty)

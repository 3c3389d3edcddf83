"""A near-optimal start for sparse rows under an L2 penalty, by dual coordinate descent.

Its coefficients never leave the span of the rows, so one-hot columns that cancel each other, which slow
conjugate gradients down, cost it nothing. It does slow down as C·|x|² grows. So the intercept and columns in
large units get a stronger penalty, centred on their last value, which leaves the optimum where it was.
"""

import numpy as np

from fastlogreg.data.memory import MemoryRows
from fastlogreg.kernels import dual
from fastlogreg.kernels.threads import block_count
from fastlogreg.solvers.newton import null_model
from fastlogreg.solvers.penalty import Penalty

# No column's penalty is below this many times its mean weighted square.
LEAST_PENALTY = 3
MAX_EPOCHS = 60
# Each copy makes the steps more cautious, so that beyond a few, more threads gain nothing.
MOST_COPIES, ENTRIES_PER_COPY, ENTRIES_PER_COPIED_COLUMN = 4, 2**20, 5
# With fewer entries than this in the average column, work on the coefficients outweighs an epoch. Then
# the epochs go on until the gap can be proven without conjugate gradients.
ENTRIES_PER_COLUMN, FURTHER = 20, 100
# Newton's method takes over when two epochs leave more than this share of the gap.
SLOW = 0.6
# The objective is roughly this many times the rows' total curvature.
OBJECTIVE_PER_CURVATURE = 3


def dual_start(rows: MemoryRows, penalty: Penalty, relative_gap: float) -> np.ndarray | None:
    """Threads work on copies of the coefficients with steps as many times longer, then average them."""
    matrix, n_outputs, size = rows.matrix, rows.n_outputs, rows.n_features + 1
    affordable = int(
        min(rows.n_entries / (ENTRIES_PER_COPIED_COLUMN * size), rows.n_entries / ENTRIES_PER_COPY)
    )
    n_copies = max(1, min(matrix.block_count(n_outputs), MOST_COPIES, affordable))
    if rows.n_entries < ENTRIES_PER_COLUMN * size:
        relative_gap /= FURTHER
    squares = np.append(matrix.mean_squares(rows.peek), 1) * (rows.class_totals.sum() / rows.n_rows)
    strength = np.maximum(penalty.l2, LEAST_PENALTY * squares)
    anchored = np.flatnonzero(strength > penalty.l2)
    pull = (1 - penalty.l2[anchored] / strength[anchored])[:, None]
    tables = np.zeros((n_copies, size + 3 * (n_outputs > 1), n_outputs + 1))
    tables[:, :size, -1] = np.divide(n_copies, strength, out=np.zeros(size), where=strength > 0)
    tables[:, size - 1, :-1] = null_model(rows, penalty)[:, -1]
    tables[:, size - 1, -1] *= rows.has_intercept
    coef, anchor = tables[0, :size, :-1], tables[0, anchored, :-1]

    epoch = dual.binary_epoch if n_outputs == 1 else dual.softmax_epoch
    duals, totals = np.zeros((matrix.n_rows, 2, n_outputs)), np.empty((n_copies, 2))
    random, gaps = np.random.default_rng(0), [np.inf] * 3
    for number in range(MAX_EPOCHS):
        if number:
            latest = coef[anchored]
            tables[:, anchored, :-1] += pull * (latest - anchor)
            anchor = latest
        order = random.permutation(-(-matrix.n_rows // dual.BUCKET_ROWS))
        epoch(n_copies, matrix.storage, rows.target, order, number == 0, tables, duals, totals)
        if n_copies > 1:
            dual.average_tables(block_count(tables.size, matrix.n_jobs), tables.reshape(n_copies, -1))
        rows.meter.entries += rows.n_entries
        gap, curvature = totals.sum(axis=0)
        if number:
            gaps.append(gap)
            if not gap > OBJECTIVE_PER_CURVATURE * relative_gap * curvature or (
                number > 4 and gap > SLOW * gaps[-3]
            ):
                break
    return np.array(coef.T, order="F") if np.isfinite(gap) else None

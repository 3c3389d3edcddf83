"""Which columns get a dense block of curvature, and which only a diagonal entry.

A narrow model is all block. Past `BLOCK_COEFFICIENTS`, a column must be non-zero in a fraction of the rows
that rises smoothly with the width, so neither the accuracy nor the cost jumps. On very wide data that leaves
the numeric columns that most rows have, which are those that are correlated and in raw units.

The curvature between the block and the diagonal is dropped. That is harmless only if their columns are
uncorrelated. So when the block is full, the diagonal learns each frequent column less its regression on the
block's columns: r = x − (x_block − means)·A. A change Δ of its coefficient then changes the block's by −A·Δ.

The first rows decide all this. A numeric column that fills up only later then joins the block, because the
diagonal would not centre it.
"""

from typing import Any, NamedTuple, Self

import numpy as np

from fastlogreg.deferred import linalg
from fastlogreg.design.matrix import DesignMatrix
from fastlogreg.design.sparse import SparseMatrix, checked_storage
from fastlogreg.online.stream_batch import Batch

# The most coefficients in the block, whose Hessian takes a few milliseconds to factor at this size.
BLOCK_COEFFICIENTS = 512
# The sample of the first rows is large enough to estimate the columns' scales, and small enough to copy.
MIN_SAMPLE_ROWS = 16
MAX_SAMPLE_ROWS = 1024
MAX_SAMPLE_ENTRIES = 2**21
# Choosing among more columns than this by their correlations would take longer than it is worth.
MOST_CANDIDATES = 2048
# A regression has at least this many sampled rows for each of its columns, so that it adds little noise.
ROWS_PER_REGRESSOR = 4
# It leaves out a column of which the others leave less than this fraction.
LEAST_PIVOT = 1e-6
# A column has filled up if it is neither 0 nor 1 in nearly all of a batch's last rows.
LAST_ROWS = 32
LEAST_FILLED_ROWS = 29
# Such columns may make the block this large.
MOST_BLOCK_COEFFICIENTS = 2 * BLOCK_COEFFICIENTS
NO_COLUMNS = np.empty(0, np.intp)


class Partition(NamedTuple):
    """The first rows choose this, though the block may grow later. Model files store these fields by name."""

    block: np.ndarray  # the block's columns, in rising order; if there are any, it has the intercept too
    centred: np.ndarray = NO_COLUMNS  # the other columns that are non-zero in most rows
    centres: np.ndarray = np.empty(0)  # of those
    mean_squares: np.ndarray = np.empty(0)  # of those, once centred
    median_sparse_square: float = 0.0  # of the non-zero entries in the remaining columns
    mean_weight: float = 1.0  # of a row
    regression: np.ndarray | None = None  # A, as block × centred columns
    block_means: np.ndarray | None = None  # for the regression

    def moved(self, positions: np.ndarray) -> Self:
        """Return the same partition after each column has moved to its entry of the rising `positions`."""
        return self._replace(block=positions[self.block], centred=positions[self.centred])

    def including(self, filled: np.ndarray, n_outputs: int) -> Self:
        """Return the partition whose block has these columns too, unless they are centred or it is full."""
        room = MOST_BLOCK_COEFFICIENTS // n_outputs - 1 - len(self.block)
        if not len(filled) or room <= 0:
            return self
        new = np.setdiff1d(filled, np.concatenate([self.block, self.centred]), assume_unique=True)[:room]
        if not len(new):
            return self
        places = self.block.searchsorted(new)
        grown = self._replace(block=np.insert(self.block, places, new))
        if self.regression is None or self.block_means is None:
            return grown
        return grown._replace(
            regression=np.insert(self.regression, places, 0, axis=0),
            block_means=np.insert(self.block_means, places, 0),
        )


def filled_columns(batch: Batch, matrix: DesignMatrix) -> np.ndarray:
    """Return the columns that are neither 0 nor 1 in nearly all the last rows of a batch with this matrix."""
    if len(batch.labels) < LAST_ROWS:
        return NO_COLUMNS
    if not isinstance(matrix, SparseMatrix):
        rows = batch.X[-LAST_ROWS:]
        return np.flatnonzero(((rows != 0) & (rows != 1)).sum(axis=0) >= LEAST_FILLED_ROWS)
    X = matrix.storage
    if X.data is None:  # all the entries are 1
        return NO_COLUMNS
    entries = slice(X.indptr[X.n_rows - LAST_ROWS], X.indptr[X.n_rows])
    values = X.data[entries]
    columns = np.sort(X.indices[entries][(values != 0) & (values != 1)])
    # In sorted order, a column occurs k times if it is also found k − 1 places later.
    later = columns[LEAST_FILLED_ROWS - 1 :]
    return np.unique(later[later == columns[: len(later)]]).astype(np.intp)


def is_narrow(batch: Batch) -> bool:
    """Return whether all the coefficients fit in the block."""
    return batch.n_outputs * (batch.X.shape[1] + 1) <= BLOCK_COEFFICIENTS


def choose_partition(batch: Batch, has_intercept: bool, has_block: bool, is_smooth: bool) -> Partition:
    """Share out a wide model's columns, judging them by a sample of a checked batch.

    Only a smooth penalty allows a regression, which would move the block's coefficients off zeros and bounds.
    """
    n_rows, n_features = batch.X.shape
    n_coefficients = batch.n_outputs * (n_features + 1)
    affordable_rows = MAX_SAMPLE_ENTRIES * n_rows // max(1, batch.X.size)
    sample, weights = batch.sample_rows(min(max(affordable_rows, MIN_SAMPLE_ROWS), MAX_SAMPLE_ROWS))
    columns, narrowed = SparseMatrix(checked_storage(sample), 1).narrowed(NO_COLUMNS)
    renumbered = narrowed.to_scipy()
    positions = renumbered.indices
    frequencies = np.bincount(positions) / len(weights)
    heavy = NO_COLUMNS
    if has_block:
        is_flag = np.bincount(positions, weights=sample.data != 1) == 0  # all its entries are 1
        heavy = heavy_columns(frequencies, is_flag, n_coefficients)
    pivots = heavy[spanning_columns(renumbered[:, heavy], BLOCK_COEFFICIENTS // batch.n_outputs - 1)]
    block = np.sort(pivots)
    centred = np.setdiff1d(np.flatnonzero(frequencies > 0.5), block)
    values = renumbered[:, centred].toarray()
    regression = block_means = None
    if is_smooth and 0 < len(block) < len(heavy) and len(centred):
        predictors = renumbered[:, pivots].toarray()
        means = predictors.mean(axis=0) * has_intercept
        in_pivot_order = regress(values, predictors - means)
        values -= (predictors - means) @ in_pivot_order
        regression = in_pivot_order[np.argsort(pivots)]
        block_means = means[np.argsort(pivots)]
    sparse_entries = sample.data[~np.isin(positions, np.concatenate([block, centred]))]
    return Partition(
        columns[block],
        columns[centred],
        *centres_and_mean_squares(values, has_intercept),
        median_sparse_square=float(np.median(sparse_entries**2)) if len(sparse_entries) else 0.0,
        mean_weight=float(weights.mean()),
        regression=regression,
        block_means=block_means,
    )


def regress(values: np.ndarray, predictors: np.ndarray) -> np.ndarray:
    """Return least-squares coefficients, predictors × values, using as many as the rows allow."""
    coefficients = np.zeros((predictors.shape[1], values.shape[1]))
    first = predictors[:, : len(predictors) // ROWS_PER_REGRESSOR]
    q, r = np.linalg.qr(first)
    is_sound = np.abs(r.diagonal()) > LEAST_PIVOT * np.linalg.norm(first, axis=0)
    rank = int(np.logical_and.accumulate(is_sound).sum())
    if rank:
        coefficients[:rank] = linalg.solve_triangular(r[:rank, :rank], q[:, :rank].T @ values)
    return coefficients


def heavy_columns(frequencies: np.ndarray, is_flag: np.ndarray, n_coefficients: int) -> np.ndarray:
    """Return the positions of the block's candidates. A 0/1 flag counts as half as heavy as a number."""
    heaviness = np.where(is_flag, frequencies / 2, frequencies)
    # This rises from 0 towards ½. The square makes it leave 0 gently, so the block shrinks slowly at first.
    least_heaviness = (1 - BLOCK_COEFFICIENTS / n_coefficients) ** 2 / 2
    heaviest = np.argsort(-heaviness, kind="stable")[:MOST_CANDIDATES]
    return heaviest[heaviness[heaviest] > least_heaviness]


def spanning_columns(sample: Any, most_columns: int) -> np.ndarray:
    """Return the positions of up to `most_columns` columns that leave the least variance in the others.

    They are the first pivots of a QR factorisation. Those in large units, whose penalty is weak, come first.
    """
    if sample.shape[1] <= most_columns or most_columns <= 0:
        return np.arange(min(sample.shape[1], max(0, most_columns)))
    values = sample.toarray()
    return linalg.qr(values - values.mean(axis=0), mode="r", pivoting=True)[1][:most_columns]


def centres_and_mean_squares(values: np.ndarray, has_intercept: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's centre and its mean square about it. A constant column gets its own square."""
    # Winsorising keeps a sentinel value from becoming a column's centre and scale.
    values = np.clip(values, *np.quantile(values, [0.01, 0.99], axis=0, method="nearest"))
    centres = values.mean(axis=0) if has_intercept else np.zeros(values.shape[1])
    mean_squares = np.mean((values - centres) ** 2, axis=0)
    return centres, np.where(np.ptp(values, axis=0) > 0, mean_squares, values[0] ** 2)

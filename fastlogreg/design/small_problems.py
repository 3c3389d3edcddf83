"""Runs `kernels/small_newton.py` on rows of any format, and gives it its work space."""

from typing import Any

import numpy as np

from fastlogreg import kernels
from fastlogreg.design.compiled_matrix import aligned_zeros
from fastlogreg.design.dense import DenseMatrix
from fastlogreg.design.matrix import read_only
from fastlogreg.kernels.arguments import N_VECTORS, SPARE_ROWS, SmallFits, SmallJobs, SmallSpaces, Targets
from fastlogreg.kernels.threads import block_count

# Rows in a tile. It is no power of two, so that a tile's columns fall in different sets of the cache.
TILE_ROWS = 136


def fit_small_problems(
    X: Any, jobs: SmallJobs, starts: np.ndarray, has_intercept: bool, n_jobs: int | None
) -> SmallFits:
    """Take Newton steps from each row of `starts`. X is a checked array, CSR matrix or encoded table."""
    if not isinstance(X, np.ndarray):
        X, jobs = dense_copy(X, jobs)
    n_models, size = starts.shape
    assert X.shape[1] + 1 == size  # the kernel checks no bounds
    found = SmallFits(
        coef=starts.copy(),
        centre=np.zeros((n_models, size - 1)),
        column_bounds=np.zeros((n_models, size)),
        variances=np.zeros((n_models, size)),
        value=np.zeros(n_models),
        decrement=np.full(n_models, np.inf),
        move=np.zeros(n_models),
        inflation=np.zeros(n_models),
        n_saturated=np.zeros(n_models, np.intp),
        n_iterations=np.zeros(n_models, np.intp),
    )
    lengths = jobs.stops - jobs.starts
    work = np.append(0, np.cumsum(lengths + size))
    n_blocks = min(n_models, block_count(work[-1] * size**2, n_jobs))
    edges = work.searchsorted(work[-1] * np.arange(n_blocks + 1) // n_blocks)
    spaces = work_spaces(n_blocks, int(lengths.max()), size)
    kernels.small_newton.fit_each(
        n_blocks, DenseMatrix(X, n_jobs, has_intercept).storage, jobs, edges, spaces, found
    )
    return found


def dense_copy(X: Any, jobs: SmallJobs) -> tuple[np.ndarray, SmallJobs]:
    """Return as an array the rows that the jobs read, and the same jobs for that array."""
    lengths = jobs.stops - jobs.starts
    if (lengths == X.shape[0]).all():
        return X.toarray(), jobs
    stops = np.cumsum(lengths)
    starts = stops - lengths
    positions = np.arange(stops[-1])
    rows = jobs.rows[positions + np.repeat(jobs.starts - starts, lengths)]
    targets = Targets(
        *(read_only(array.take(rows, axis=1)) if array.size else array for array in jobs.targets)
    )
    return X[rows].toarray(), jobs._replace(rows=positions, starts=starts, stops=stops, targets=targets)


def work_spaces(n_blocks: int, n_rows: int, size: int) -> SmallSpaces:
    """Return the space of each block, for models of up to `n_rows` rows and `size` coefficients."""
    padded = kernels.simd.padded(size)
    return SmallSpaces(
        rows=np.zeros((n_blocks, n_rows), np.intp),
        outcomes=aligned_zeros(n_blocks, 3, n_rows),
        tiles=aligned_zeros(n_blocks, -(-n_rows // TILE_ROWS), padded, TILE_ROWS),
        work=aligned_zeros(n_blocks, SPARE_ROWS + 1 + size, TILE_ROWS),
        numbers=aligned_zeros(n_blocks, 2 * size + N_VECTORS, padded),
        none_removed=np.zeros(size, bool),
    )

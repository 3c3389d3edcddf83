"""The choice between reading rows in memory and reading a Dask collection."""

from typing import Any

from fastlogreg.inputs.batch import check_batch
from fastlogreg.inputs.containers import is_dask
from fastlogreg.problem import Problem, Reading, make_problem


def read_source(
    X: Any, y: Any, reading: Reading, sample_weight: Any = None, offset: Any = None, trials: Any = None
) -> Problem:
    """Return the problem that X and y pose, wherever their rows are. Dask is imported only if X needs it."""
    if not is_dask(X):
        return make_problem(check_batch(X, y, sample_weight, offset, trials), reading)
    from fastlogreg.out_of_core.dask_blocks import read_dask

    return read_dask(X, y, reading, sample_weight, offset, trials)

"""The choice between reading rows in memory and reading a Dask collection."""

from typing import Any

from fastlogreg.inputs.batch import check_batch
from fastlogreg.inputs.containers import is_dask
from fastlogreg.kernels.tasks import using_threads
from fastlogreg.problem import Problem, Reading, make_problem


def read_source(
    X: Any,
    y: Any,
    reading: Reading,
    sample_weight: Any = None,
    offset: Any = None,
    trials: Any = None,
    groups: Any = None,
) -> Problem:
    """Return the problem that X and y pose, wherever their rows are. Dask is imported only if X needs it."""
    if not is_dask(X):
        with using_threads(reading.n_jobs):
            return make_problem(check_batch(X, y, sample_weight, offset, trials, groups), reading)
    if groups is not None:
        raise ValueError("Clustered errors need X in memory. Use cov='robust', or load the data.")
    from fastlogreg.out_of_core.dask_blocks import read_dask

    return read_dask(X, y, reading, sample_weight, offset, trials)


def in_memory(**arguments: Any) -> list[Any]:
    """Return the arguments with each Dask collection fetched as an array, all in the same order of rows."""
    if not any(map(is_dask, arguments.values())):
        return list(arguments.values())
    from fastlogreg.out_of_core.dask_blocks import fetch_together

    return fetch_together(arguments)

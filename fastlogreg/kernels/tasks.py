"""Runs Python functions on the kernels' threads, for work in which NumPy or LAPACK releases the GIL.

So a step over rows or coefficients is written once, in NumPy, for small and for large data. Python's own
threads would gain nothing on short tasks, since the kernels' idle threads spin on every core for a while.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any, TypeVar

import numpy as np

from fastlogreg import kernels
from fastlogreg.kernels.threads import block_count

Item = TypeVar("Item")
Answer = TypeVar("Answer")

# Threads take turns at the GIL, so a task needs this many times the work of a kernel's block to pay.
GIL_FACTOR = 4
# The work of one NumPy operation on one number, in the unit of `block_count`.
OPERATION = 2

# Tasks run on one thread unless a caller further up has entered `using_threads`.
N_JOBS: ContextVar[int | None] = ContextVar("n_jobs", default=1)


@contextmanager
def using_threads(n_jobs: int | None) -> Iterator[None]:
    """Let the tasks that this thread starts use `n_jobs` threads."""
    token = N_JOBS.set(n_jobs)
    try:
        yield
    finally:
        N_JOBS.reset(token)


def task_count(work: float) -> int:
    """Return how many threads should share tasks that add up to this much work."""
    return block_count(work / GIL_FACTOR, N_JOBS.get())


def map_tasks(function: Callable[[Item], Answer], items: Sequence[Item], work: float) -> list[Answer]:
    """Return `function` of each item, on as many threads as `work`, that of all the items, repays."""
    n_threads = min(len(items), task_count(work))
    if n_threads < 2:
        return list(map(function, items))
    return run_tasks(kernels.launch.call_on_pool, function, items, n_threads)


def map_slices(function: Callable[[slice], Answer], size: int, work: float) -> list[Answer]:
    """Cut `range(size)` into a slice for each thread, and return `function` of each."""
    n_slices = max(1, min(size, task_count(work)))
    slices = [slice(size * k // n_slices, size * (k + 1) // n_slices) for k in range(n_slices)]
    return map_tasks(function, slices, work)


def converted(values: np.ndarray, dtype: Any) -> np.ndarray:
    """Return `np.ascontiguousarray(values, dtype)`."""
    if values.dtype == dtype or task_count(OPERATION * values.size) == 1:
        return np.ascontiguousarray(values, dtype)
    out = np.empty(values.shape, dtype)
    map_slices(lambda part: np.copyto(out[part], values[part], "unsafe"), len(out), OPERATION * out.size)
    return out


def run_tasks(
    call_on_threads: Callable[[Callable[[], None], int], None],
    function: Callable[[Item], Answer],
    items: Iterable[Item],
    n_threads: int,
) -> list[Answer]:
    """Have `n_threads` threads each take the next item until none is left, or until one raises.

    The error of the earliest item is raised, as in a loop.
    """
    queue = iter(list(enumerate(items)))
    answers: dict[int, Answer] = {}
    errors: dict[int, BaseException] = {}

    def drain() -> None:
        N_JOBS.set(1)
        position = -1
        try:
            while not errors and (task := next(queue, None)):
                position, item = task
                answers[position] = function(item)
        except BaseException as error:
            errors[position] = error

    # Each thread gets a copy of the caller's context, which holds `np.errstate`.
    drain_in_context = partial(lambda context: context.copy().run(drain), copy_context())
    call_on_threads(drain_in_context, n_threads)
    if errors:
        raise errors[min(errors)]
    return [answers[position] for position in range(len(answers))]

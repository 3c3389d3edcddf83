"""Runs Python functions on the kernels' threads, for work in which NumPy or LAPACK releases the GIL.

So a step over rows or coefficients is written once, in NumPy, for small and for large data. Python's own
threads would gain nothing on short tasks, since the kernels' idle threads spin on every core for a while.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from itertools import chain
from threading import Thread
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
# A thread works on this many numbers at a time.
CACHED_ENTRIES = 2**16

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


def map_on_new_threads(
    function: Callable[[Item], Answer], items: Sequence[Item], n_threads: int
) -> list[Answer]:
    """Return `function` of each item, for long tasks. The caller only waits, so it sees Ctrl-C at once."""

    def call_on_threads(drain: Callable[[], None], n_threads: int) -> None:
        threads = [Thread(target=drain) for _ in range(n_threads)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    return run_tasks(call_on_threads, function, items, min(n_threads, len(items)))


def map_slices(function: Callable[[slice], Answer], size: int, work: float) -> list[Answer]:
    """Cut `range(size)` into a slice for each thread, and return `function` of each."""
    n_slices = min(size, task_count(work))
    if n_slices < 2:
        return [function(slice(0, size))]
    slices = [slice(size * k // n_slices, size * (k + 1) // n_slices) for k in range(n_slices)]
    return map_tasks(function, slices, work)


def map_chunks(
    function: Callable[[slice], Answer], size: int, entries: int, operations: float
) -> list[Answer]:
    """Cut `range(size)` into chunks whose temporaries stay in the cache, and return `function` of each.

    The whole range stands for `entries` numbers, on each of which the function makes about `operations`.
    """
    if entries <= CACHED_ENTRIES:
        return [function(slice(0, size))]
    step = max(1, CACHED_ENTRIES * size // entries)

    def in_chunks(part: slice) -> list[Answer]:
        starts = range(part.start, part.stop, step)
        return [function(slice(start, min(start + step, part.stop))) for start in starts]

    return list(chain.from_iterable(map_slices(in_chunks, size, operations * OPERATION * entries)))


def by_rows(
    function: Callable[..., np.ndarray], out: np.ndarray, *arrays: Any, operations: float = 1
) -> np.ndarray:
    """Set `out[:] = function(*arrays)` in chunks of the first axis, and return `out`."""

    def fill(rows: slice) -> None:
        out[rows] = function(*(array[rows] for array in arrays))

    map_chunks(fill, len(out), out.size, 1 + operations)
    return out


def by_columns(
    function: Callable[..., Answer], first: np.ndarray, *others: Any, operations: float = 1
) -> list[Answer]:
    """Return `function` of each chunk of the arguments' last axis."""
    if first.size <= CACHED_ENTRIES:
        return [function(first, *others)]

    def of_chunk(columns: slice) -> Answer:
        return function(first[..., columns], *(other[..., columns] for other in others))

    return map_chunks(of_chunk, first.shape[-1], first.size, operations)


def copied(values: np.ndarray, dtype: Any = np.float64) -> np.ndarray:
    """Return a copy of this dtype, in C order."""
    if values.size <= CACHED_ENTRIES:
        return values.astype(dtype, "C")
    return by_rows(np.asarray, np.empty(values.shape, dtype), values)


def converted(values: np.ndarray, dtype: Any) -> np.ndarray:
    """Return `np.ascontiguousarray(values, dtype)`."""
    return values if values.dtype == dtype and values.flags.c_contiguous else copied(values, dtype)


def gathered(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return `values[rows]` for a vector. Each row is counted as a miss of the cache."""
    return by_rows(values.__getitem__, np.empty(len(rows), values.dtype), rows, operations=6)


def extremes(values: np.ndarray) -> tuple[Any, Any]:
    """Return the least and the greatest value of an array that is not empty. They are NaN if any value is."""
    if values.size <= CACHED_ENTRIES:
        return values.min(), values.max()
    found = np.array(
        map_slices(lambda rows: (values[rows].min(), values[rows].max()), len(values), values.nbytes / 2)
    )
    return found.min(), found.max()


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
    context = copy_context()
    try:
        call_on_threads(lambda: context.copy().run(drain), n_threads)
    except BaseException as error:  # such as Ctrl-C, after which no thread may begin another task
        errors[-1] = error
    if errors:
        raise errors[min(errors)]
    return [answers[position] for position in range(len(answers))]

"""What a process inherits from its host: forks, and OpenMP's binding of threads to cores."""

import ctypes
import logging  # noqa: F401 (see the fork hook)
import multiprocessing
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any

# Held while a library is imported at its first use.
IMPORT_LOCK = threading.RLock()
# A fork waits for these locks, since its child could never take one that another thread held.
FORK_LOCKS: list[Any] = [IMPORT_LOCK]
BINDING_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
IMPORTED_BY = os.getpid()


def library_named(name: str) -> Any:
    """Import a module. A child that was forked in the middle of that would find it half made."""
    with IMPORT_LOCK:
        return import_module(name)


def was_forked() -> bool:
    """Return whether this process is a fork. One made before this import is detected only in workers."""
    is_worker = multiprocessing.parent_process() and multiprocessing.get_start_method(True) in (None, "fork")
    return os.getpid() != IMPORTED_BY or bool(is_worker)


def acquire_fork_locks() -> None:
    for lock in FORK_LOCKS:
        lock.acquire()


def release_fork_locks() -> None:
    for lock in reversed(FORK_LOCKS):
        lock.release()


# Hooks that were registered later run first. This one must run before that of `logging`, whose lock an
# importing or compiling thread needs in order to finish.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=acquire_fork_locks, after_in_parent=release_fork_locks, after_in_child=release_fork_locks
    )


@cache
def openmp_runtimes() -> list[Any]:
    """Return threadpoolctl's controllers of the OpenMP runtimes that were loaded at the first call."""
    return library_named("threadpoolctl").ThreadpoolController().select(user_api="openmp").lib_controllers


def bound_cores() -> set[int]:
    """Return the cores over which OpenMP was told to spread its threads, if it was."""
    cores: set[int] = set()
    if hasattr(os, "sched_setaffinity") and any(map(os.environ.get, BINDING_VARIABLES)):
        for runtime in openmp_runtimes():
            for place in range(runtime.dynlib.omp_get_num_places()):
                ids = (ctypes.c_int * runtime.dynlib.omp_get_place_num_procs(place))()
                runtime.dynlib.omp_get_place_proc_ids(place, ids)
                cores.update(ids)
    return cores


@contextmanager
def unpinned() -> Iterator[int]:
    """Let this thread use all the `bound_cores` for a while, and yield their number.

    A runtime that binds its threads pins the thread that loads it to one core. Every library that starts
    later would take that core for the whole machine.
    """
    if not (cores := bound_cores()):
        yield 0
        return
    pinned = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield len(cores)
    finally:
        os.sched_setaffinity(0, pinned)

"""Holds BLAS to one thread during a fit, and then restores the host's limits.

The limit is process-wide. So a host that records it in another thread during a fit, to restore it later,
records our 1. Nothing here can detect that.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

from fastlogreg.kernels.process import library_named

# BLAS starts no threads for a product of up to this many multiply-adds, so holding it would only cost time.
SERIAL_PRODUCTS = 2**18


class Library(NamedTuple):
    """One of the BLAS libraries that NumPy and SciPy have loaded."""

    get_threads: Callable[[], int]
    set_threads: Callable[[int], Any]
    is_process_wide: bool  # others may have a limit for each thread that calls them


def library_of(controller: Any) -> Library:
    if controller.internal_api != "openblas" or controller.threading_layer == "openmp":
        return Library(controller.get_num_threads, controller.set_num_threads, False)
    # From version 3.8, threadpoolctl obeys only the first thread that limits this library. Calling the
    # library itself leaves that role to the host, and works from any thread.
    getter = next(name for name in controller.check_symbols if hasattr(controller.dynlib, name))
    return Library(controller.get_num_threads, controller.dynlib[getter.replace("_get_", "_set_")], True)


@cache
def libraries() -> list[Library]:
    library_named("scipy.linalg")  # SciPy's own BLAS must be loaded to be found
    controller = library_named("threadpoolctl").ThreadpoolController()
    return list(map(library_of, controller.select(user_api="blas").lib_controllers))


class Holds:
    """For each `serial_blas` context that is open, the limits that it must restore, by library."""

    lock = threading.Lock()
    owed: dict[object, dict[int, int]] = {}


@contextmanager
def serial_blas() -> Iterator[None]:
    """Hold BLAS to one thread, since its idle threads spin against ours."""
    holder = object()
    loaded = libraries()
    try:
        with Holds.lock:
            owed = Holds.owed[holder] = {}
            for index, library in enumerate(loaded):
                if (limit := library.get_threads()) > 1:
                    owed[index] = limit
                    library.set_threads(1)
        yield
    finally:
        with Holds.lock:
            release(holder)


def release(holder: object) -> None:
    """Restore the holder's limits, or pass them on to a fit that still needs BLAS held."""
    for index, limit in Holds.owed.pop(holder, {}).items():
        library = libraries()[index]
        if library.is_process_wide and Holds.owed:
            next(iter(Holds.owed.values()))[index] = limit
        elif library.get_threads() == 1:  # any other value is one that the host has set meanwhile
            library.set_threads(limit)


def host_blas_threads() -> int:
    """Return the most threads that any BLAS would have without our holds, or 0 if none is known."""
    with Holds.lock:
        held = [limit for owed in Holds.owed.values() for limit in owed.values()]
        return max([library.get_threads() for library in libraries()] + held, default=0)


def after_fork() -> None:
    """Release the holds of the parent's threads, which do not exist in the child."""
    Holds.lock = threading.Lock()
    for holder in list(Holds.owed):
        release(holder)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=after_fork)

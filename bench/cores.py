"""Projects a job's time on more cores than this machine has: `python -m bench.cores gaussian "tfidf_*"`.

The job is planned and cut into blocks as it would be for that many threads, so extra copies and extra epochs
are counted. The blocks then run one after another, each timed, and a launch is charged the time of its busiest
thread plus the measured cost of launching. Everything else is charged in full. Memory bandwidth and the
traffic between caches are ignored, so a real machine will gain less.
"""

import ctypes
import heapq
import math
import signal
import statistics
import time
import timeit
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any
from unittest.mock import patch

import numba
import numpy as np
from threadpoolctl import threadpool_limits

from bench.measure import Call
from fastlogreg import kernels
from fastlogreg.kernels import launch, tasks, threads
from fastlogreg.kernels.numba_internals import machine_code_address

TIMED_LAUNCHES = 1000
# The seconds between two samples of whether the GIL is held.
SAMPLE_SECONDS = 1e-4


def median_seconds(call: Call) -> float:
    return statistics.median(timeit.repeat(call, number=1, repeat=TIMED_LAUNCHES))


@cache
def launch_costs() -> tuple[float, float]:
    """The seconds that a launch of two empty blocks really takes, and the part of that spent in the pool."""
    kernel = kernels.passes.add_blocks
    arrays = np.empty((0, 0)), np.empty(0)
    job = kernel.address(arrays), 2, arrays
    with patch.object(launch, "STALL_SECONDS", math.inf), patch.object(launch.Process, "resting_until", 0):
        whole = median_seconds(partial(kernel, 2, *arrays))
    return whole, median_seconds(partial(launch.launch, job, launch.start_pool()))


def makespan(tasks: Iterable[float], n_threads: int) -> float:
    """The time until the last thread ends, if each takes the next task whenever it is free."""
    busy = [0.0] * n_threads
    for seconds in tasks:
        heapq.heapreplace(busy, busy[0] + seconds)
    return max(busy)


block_seconds: list[float] = []


@ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)
def time_blocks(function: int, data: int, n_blocks: int) -> None:
    run_block = launch.BLOCK_FUNCTION(function)
    block_seconds.clear()
    for block in range(n_blocks):
        start = time.perf_counter()
        run_block(data, block)
        block_seconds.append(time.perf_counter() - start)


@cache
def timing_loop() -> int:
    """The address of a loop that stands in for `launch.run_blocks`, and fills `block_seconds`."""

    @numba.njit
    def loop(function: int, data: int, counter: int, n_blocks: int) -> int:
        time_blocks(function, data, n_blocks)
        return 0

    timing_loop.keeps = loop  # type: ignore[attr-defined]
    return machine_code_address(loop, (numba.int64,) * 4)


gil_samples = np.zeros(2, np.int64)  # how many found the GIL released, and how many found it held


@cache
def gil_sampler() -> Any:
    """A signal handler in machine code, since one in Python would wait for the GIL."""
    holds_gil = ctypes.CFUNCTYPE(ctypes.c_int)(("PyGILState_Check", ctypes.pythonapi))
    address = gil_samples.ctypes.data

    @numba.cfunc("void(intc)")
    def sample(signal_number: int) -> None:
        launch.fetch_and_increment(address + 8 * holds_gil())

    return sample


@contextmanager
def sampling_the_gil() -> Iterator[None]:
    """Count in `gil_samples` how often this thread, which must be the main one, holds the GIL."""
    set_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(
        ("PyOS_setsig", ctypes.pythonapi)
    )
    handler = set_handler(signal.SIGALRM, gil_sampler().address)
    timer = signal.setitimer(signal.ITIMER_REAL, SAMPLE_SECONDS / 2, SAMPLE_SECONDS)
    gil_samples[:] = 0
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        set_handler(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, *timer)


@dataclass
class Machine:
    """An imagined machine, and the clock of a job that runs on it."""

    n_threads: int
    saved: float = 0.0  # the seconds by which its clock is behind the real one

    def now(self) -> float:
        return time.perf_counter() - self.saved

    def waking_seconds(self) -> float:
        """Each doubling of the threads adds a level to the tree that wakes them and waits for them."""
        whole, in_pool = launch_costs()
        return whole + in_pool * math.log2(max(2, self.n_threads) / 2)

    def launch(self, kernel: launch.parallel, n_blocks: int, *args: Any) -> None:
        job = kernel.address(args), n_blocks, args
        if n_blocks == 1 or launch.Process.pool_lock.locked():
            launch.launch(job, 0)
            return
        start = time.perf_counter()
        launch.launch(job, timing_loop())
        projected = makespan(block_seconds, self.n_threads) + self.waking_seconds()
        self.saved += time.perf_counter() - start - projected

    def run_tasks(
        self, _: Any, function: Callable[[Any], Any], items: Iterable[Any], n_threads: int
    ) -> list[Any]:
        """Run Python tasks one by one. The time for which they hold the GIL is not shared among threads."""
        answers = []
        times = []
        start = time.perf_counter()
        with launch.Process.pool_lock, tasks.using_threads(1), sampling_the_gil():
            for item in items:
                began = time.perf_counter()
                answers.append(function(item))
                times.append(time.perf_counter() - began)
        held = gil_samples[1] / gil_samples.sum() if gil_samples.any() else 1.0
        projected = held * sum(times) + (1 - held) * makespan(times, n_threads)
        # Each thread must also be handed the GIL, which takes about as long as a launch.
        projected += self.waking_seconds() + n_threads * launch_costs()[0]
        self.saved += time.perf_counter() - start - projected
        return answers


@contextmanager
def imagined(n_threads: int) -> Iterator[Machine]:
    """Run fastlogreg as if this machine had `n_threads` cores, on one real one."""
    launch_costs()
    timing_loop()
    gil_sampler()
    machine = Machine(n_threads)
    with (
        threadpool_limits(1),
        patch.object(threads, "usable_cores", lambda: n_threads),
        patch.object(threads, "host_limits", list),
        patch.object(launch.parallel, "__call__", lambda *args: machine.launch(*args)),
        patch.object(tasks, "run_tasks", machine.run_tasks),
    ):
        yield machine


def project(job: Call, threads: int) -> float:
    """The seconds that `job()` would take on this many cores. Call it once beforehand, to compile."""
    with imagined(threads) as machine:
        start = machine.now()
        job()
        return machine.now() - start

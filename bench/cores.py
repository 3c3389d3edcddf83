"""Projects a job's time on more cores than this machine has: `python -m bench.cores gaussian "tfidf_*"`.

The job is planned and cut into blocks as it would be for that many threads, so extra copies and extra epochs
are counted. The blocks then run one after another, each timed. A launch is charged the time of its busiest
thread, plus the measured cost of launching. Python tasks, such as folds and the parts of a factorisation, are
timed in the same way, except that the time for which they hold the GIL is charged in full. The rest of
the job is charged in full too.

Memory bandwidth and the traffic between caches are ignored, so a real machine will gain less.
"""

import argparse
import ctypes
import heapq
import math
import signal
import statistics
import threading
import time
import timeit
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from numbers import Integral
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numba
import numpy as np
from threadpoolctl import threadpool_limits

import fastlogreg
from bench import frames, measure
from bench.arguments import count, matching, positive
from bench.measure import Call
from bench.workloads import WORKLOADS, Maker, file_workloads
from fastlogreg import kernels
from fastlogreg.kernels import launch, tasks, threads
from fastlogreg.kernels.numba_internals import machine_code_address

TIMED_LAUNCHES = 1000
RUN_TASKS = tasks.run_tasks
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


def makespan(durations: Iterable[float], n_threads: int) -> float:
    """The time until the last thread ends, if each takes the next task whenever it is free."""
    busy = [0.0] * n_threads
    for seconds in durations:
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


@numba.njit
def loop(function: int, data: int, counter: int, n_blocks: int) -> int:
    time_blocks(function, data, n_blocks)
    return 0


@cache
def timing_loop() -> int:
    """The address of a loop that stands in for `launch.run_blocks`, and fills `block_seconds`."""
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
    """The seconds that `job()` would take on this many cores. Run it once beforehand, to compile."""
    if not (isinstance(threads, Integral) and threads >= 1):
        raise ValueError(f"threads must be a whole number of at least 1, but is {threads!r}.")
    if threading.current_thread() is not threading.main_thread():
        raise RuntimeError("A projection must run on the main thread, where it can sample the GIL.")
    return time_and_work(job, threads)[0]


def time_and_work(job: Call, n_threads: int) -> tuple[float, float]:
    """The projected seconds, and the seconds of work that all the threads would do between them."""
    with imagined(n_threads) as machine:
        start = machine.now()
        job()
        seconds = machine.now() - start
    return seconds, seconds + machine.saved


def peak_bytes(job: Call, n_threads: int) -> float:
    """The most memory that the job holds at once. Folds run on real threads, so that theirs adds up."""
    with imagined(n_threads), patch.object(tasks, "run_tasks", RUN_TASKS):
        return measure.peak_bytes(job)[0]


def fit(make: Maker, scale: float, seed: int) -> Call:
    w = make(scale, seed)
    return partial(fastlogreg.LogisticRegression(C=w.C, l1_ratio=w.l1_ratio).fit, w.X, w.y, w.sample_weight)


def cross_validation(make: Maker, scale: float, seed: int) -> Call:
    w = make(scale, seed)
    return partial(fastlogreg.LogisticRegressionCV(l1_ratios=[w.l1_ratio]).fit, w.X, w.y, w.sample_weight)


def named_jobs(data: Path | None) -> dict[str, Callable[[float, int], Call]]:
    """A fit of each workload by its name, and its default cross-validation as `cv_NAME`."""
    workloads = file_workloads(data) if data else WORKLOADS
    found: dict[str, Callable[[float, int], Call]] = {}
    for name, make in workloads.items():
        found[name] = partial(fit, make)
        found[f"cv_{name}"] = partial(cross_validation, make)
    if not data:
        found["large_frame"] = lambda scale, seed: frames.ours(frames.large(scale, seed))
    return found


def real_seconds(job: Call, n_threads: int) -> float:
    with patch.object(threads, "usable_cores", lambda: n_threads):
        seconds = timeit.timeit(job, number=1)
    time.sleep(measure.PAUSE_SECONDS)  # its idle threads would slow the next run
    return seconds


def report(job: Call, counts: list[int], repeats: int) -> list[str]:
    """The cells of one row. The thread counts take turns, so that a slow spell hits them all."""
    n_real = threads.thread_count(None)
    counts = [1, n_real, *counts]
    memory = [peak_bytes(job, n) for n in counts]  # which also compiles
    runs = [
        [time_and_work(job, n) for n in counts] + [(real_seconds(job, n_real), 0)] for _ in range(repeats)
    ]
    seconds, work = np.median(runs, axis=0).T
    cells = [f"{measure.format_figure(seconds[0])}, {memory[0] / 1e6:,.0f} MB"]
    cells.append(f"{seconds[0] / seconds[-1]:.2f}×; {seconds[0] / seconds[1]:.2f}×")
    for k in range(2, len(counts)):
        cells.append(
            f"{seconds[0] / seconds[k]:.1f}×, work {work[k] / work[0]:.1f}×, {memory[k] / 1e6:,.0f} MB"
        )
    return cells


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("names", nargs="+", help="workloads, with * as a wildcard; cv_NAME is the cross-validation of NAME")
    add(
        "--data",
        type=Path,
        help="an .npz file with X and y, or a folder of them; NAME.npz gives NAME_l2 and NAME_l1",
    )
    add("--threads", type=count, nargs="+", default=[16, 64], help="cores to project for (default: 16 64)")
    add("--scale", type=positive, default=1.0, help="size of the data, relative to the standard one")
    add("--seed", type=int, default=0)
    add("--repeats", type=count, default=5, help="runs, of which the median is taken (default: 5)")
    options = parser.parse_args(argv)
    try:
        available = named_jobs(options.data)
        names = matching(list(available), options.names)
    except (ValueError, OSError) as error:
        parser.error(str(error))
    titles = ["job", "one thread", f"{threads.thread_count(None)} threads: measured; projected"]
    titles += [f"projected for {n}" for n in options.threads]
    print("|", " | ".join(titles), "|")
    print("|---" * len(titles) + "|")
    for name in names:
        try:
            job = available[name](options.scale, options.seed)
        except (ValueError, OSError) as error:
            parser.error(f"{name}: {error}")
        cells = report(job, options.threads, options.repeats)
        print(f"| `{name}` |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()

"""Time and memory of one call, and a child process in which a call can be held to a time limit."""

import contextlib
import gc
import multiprocessing
import os
import statistics
import time
import tracemalloc
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import joblib
import psutil

Call = Callable[[], Any]

# A call quicker than this is repeated for this long, which takes it out of the timer's noise.
LOOP_SECONDS = 0.1
# OpenBLAS's and OpenMP's idle threads spin for up to this long, and would slow whoever runs next.
PAUSE_SECONDS = 0.2
# Imports, compilation and scoring are not timed, but must not hang either.
UNTIMED_LIMIT_SECONDS = 300.0
# These pin OpenBLAS to generic kernels, which would handicap every library that leans on NumPy.
BLAS_OVERRIDES = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")


def seconds(call: Call) -> tuple[float, Any]:
    """The median time of as many calls as fill `LOOP_SECONDS`, and the last answer."""
    times: list[float] = []
    deadline = time.perf_counter() + LOOP_SECONDS
    while not times or time.perf_counter() < deadline:
        start = time.perf_counter()
        answer = call()
        times.append(time.perf_counter() - start)
    return statistics.median(times), answer


def peak_bytes(call: Call) -> tuple[float, Any]:
    """The most memory that Python, NumPy and Numba held at once during the call, and its answer."""
    tracemalloc.start()
    try:
        answer = call()
        return tracemalloc.get_traced_memory()[1], answer
    finally:
        tracemalloc.stop()


def unpin_blas() -> None:
    """Let the processes started from now on use the BLAS kernels made for this CPU."""
    for name in BLAS_OVERRIDES:
        os.environ.pop(name, None)


def format_figure(value: float, unit: str = "s") -> str:
    if unit == "bytes":
        return f"{value / 1e6:,.1f} MB"
    size, name = (1, "s") if value >= 0.9995 else (1e-3, "ms") if value >= 0.9995e-3 else (1e-6, "µs")
    return f"{value / size:.3g} {name}"


class Failed(Exception):
    """The child raised, or died."""


def serve(parent: Connection) -> None:
    """The child's loop. It reports before and after the measured call, so that only that call is limited."""
    warnings.simplefilter("ignore")  # convergence is judged from the answer
    loaded, data = None, None
    with contextlib.suppress(EOFError):
        while True:
            path, setup, meter, score = parent.recv()
            try:
                if path != loaded:
                    data = None  # frees the last data set before the next one is read
                    data, loaded = joblib.load(path), path
                call = setup(data)
                gc.collect()
                time.sleep(PAUSE_SECONDS)
                parent.send(None)
                figure, answer = meter(call)
                parent.send(figure)
                parent.send(score(data, answer) if score else None)
                del call, answer
            except Exception as error:
                parent.send(Failed(f"{type(error).__name__}: {error}"))


class Child:
    """A process for one library. It lives from call to call, to pay for imports and compilation once."""

    def __init__(self) -> None:
        self.process: Any = None

    def run(self, data: Path, setup: Any, meter: Any, score: Any, limit: float) -> tuple[float, Any]:
        """Measure `setup(data)()` and score its answer. Raises TimeoutError or Failed."""
        if self.process is None:
            context = multiprocessing.get_context("spawn")
            self.connection, theirs = context.Pipe()
            self.process = context.Process(target=serve, args=(theirs,))
            self.process.start()
            theirs.close()
        self.connection.send((data, setup, meter, score))
        self.receive(UNTIMED_LIMIT_SECONDS)
        return self.receive(limit + LOOP_SECONDS), self.receive(UNTIMED_LIMIT_SECONDS)

    def receive(self, limit: float) -> Any:
        if not self.connection.poll(limit):
            self.stop()
            raise TimeoutError
        try:
            message = self.connection.recv()
        except (EOFError, ConnectionError):
            self.stop()
            raise Failed("the process died") from None
        if isinstance(message, Failed):
            raise message
        return message

    def stop(self) -> None:
        if self.process is not None:
            with contextlib.suppress(psutil.NoSuchProcess):
                for descendant in psutil.Process(self.process.pid).children(recursive=True):
                    descendant.kill()
            self.process.kill()
            self.process.join()
            self.connection.close()
            self.process = None

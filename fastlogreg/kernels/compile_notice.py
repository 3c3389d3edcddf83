"""Says once why a call is slow, when it has spent a while compiling kernels."""

import logging
import sys
import time
from typing import Any

from fastlogreg.kernels.numba_internals import event

NOTICE_SECONDS = 2.0
# Compilations further apart than this belong to different calls.
PAUSE_SECONDS = 10.0
NOTICE = (
    "fastlogreg is compiling kernels for this kind of data, which takes some seconds. They are cached on "
    "disk for later runs. fastlogreg.precompile() does this ahead of time."
)

logger = logging.getLogger("fastlogreg")
logger.addHandler(logging.NullHandler())


def is_watched() -> bool:
    """Return whether a person reads stderr, in a terminal or a notebook."""
    return "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())


class CompileTimer(event.Listener):
    """Adds up the time spent on this package's kernels. Numba calls it with its compiler's lock held."""

    is_silent = False
    seconds = 0.0
    depth = 0  # a kernel's callees are compiled within it
    last_event = 0.0

    def on_start(self, compilation: Any) -> None:
        self.count(compilation, 1)

    def on_end(self, compilation: Any) -> None:
        self.count(compilation, -1)

    def count(self, compilation: Any, change_of_depth: int) -> None:
        module = compilation.data["dispatcher"].py_func.__module__
        if self.is_silent or not str(module).startswith("fastlogreg."):
            return
        now = time.monotonic()
        if self.depth:
            self.seconds += now - self.last_event
        elif now - self.last_event > PAUSE_SECONDS:
            self.seconds = 0.0
        self.last_event = now
        self.depth += change_of_depth
        if self.seconds >= NOTICE_SECONDS:
            self.is_silent = True
            if is_watched():
                print(NOTICE, file=sys.stderr, flush=True)
            else:
                logger.warning(NOTICE)


TIMER = CompileTimer()
event.register("numba:compile", TIMER)

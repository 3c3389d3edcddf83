"""Follows paths on a thread each, for problems whose single fits gain little from more threads.

If there are more threads than paths, a path is dealt out into s *strands*: the k-th has the values of C at
positions k, k + s, k + 2s and so on. Fits get dearer as C rises, so strands take about equally long.
"""

import math
from collections.abc import Callable, Sequence
from itertools import product
from threading import Event
from typing import Any

import numpy as np

from fastlogreg.kernels.blas import serial_blas
from fastlogreg.kernels.tasks import map_on_new_threads
from fastlogreg.kernels.threads import affordable_copies, thread_count
from fastlogreg.objective.interface import Loss
from fastlogreg.objective.memory_loss import MemoryLoss
from fastlogreg.objective.penalty import Penalty
from fastlogreg.paths.continuation import Path, Stage
from fastlogreg.solvers.parallel_plan import fit_bytes, most_fits_at_once, suits_side_by_side
from fastlogreg.solvers.plan import suits_batched_path

# In a shorter strand, too few fits would start from a neighbour.
SHORTEST_STRAND = 3


def side_by_side_threads(path: Path, n_paths: int, n_Cs: int) -> int:
    """Return how many threads should follow paths like this one. It is 1 if each fit is to have them all."""
    loss = path.loss
    if not (isinstance(loss, MemoryLoss) and loss.is_compiled):
        return 1
    if suits_batched_path(loss, path.request):  # those fits share their passes, which scale well
        return 1
    n_stored = n_paths * n_Cs if n_paths > 1 else 0  # cross-validation stores every fit
    n_threads = min(most_threads(loss, path.unit, n_stored), n_paths * max(1, n_Cs // SHORTEST_STRAND))
    n_tasks = n_paths * strand_count(n_threads, n_paths, n_Cs)
    n_at_once = n_tasks / math.ceil(n_tasks / n_threads)
    return n_threads if suits_side_by_side(loss, path.unit, path.request, n_at_once) else 1


def most_threads(loss: Loss, penalty: Penalty, n_stored: int) -> int:
    """Return how many fits can run at once. They may add half the memory of the fits that are stored."""
    n_threads = thread_count(loss.n_jobs)
    n_bytes = fit_bytes(loss, penalty)
    n_affordable = affordable_copies(n_bytes, n_threads) + 8 * n_stored * loss.n_coefficients // 2 // n_bytes
    return min(n_threads, n_affordable, most_fits_at_once(loss))


def strand_count(n_threads: int, n_paths: int, n_Cs: int) -> int:
    return max(1, min(n_threads // n_paths, n_Cs // SHORTEST_STRAND))


def follow_side_by_side(
    paths: Sequence[Path],
    starts: Sequence[np.ndarray | None],
    Cs: np.ndarray,
    n_threads: int,
    digest: Callable[[Path, Stage], Any],
) -> list[list[Any]]:
    """Return `digest` of each path's stage at each of the rising `Cs`.

    `digest` runs on the thread that made the stage, and is given that thread's own copy of the path.
    """
    n_strands = strand_count(n_threads, len(paths), len(Cs))
    found: list[list[Any]] = [[None] * len(Cs) for _ in paths]
    has_ended = Event()

    def follow(task: tuple[int, int]) -> float:
        """Fill in one strand of one path, and return how many entries of X it read."""
        number, strand = task
        shared = paths[number]
        assert isinstance(shared.loss, MemoryLoss)
        path = Path(shared.loss.on_one_thread(), shared.unit, shared.stop, shared.request)
        try:
            with serial_blas():  # some libraries have a limit for each thread
                for step, stage in enumerate(path.follow(Cs[strand::n_strands], None, starts[number])):
                    found[number][strand + step * n_strands] = digest(path, stage)
                    if has_ended.is_set():
                        break
        except BaseException:
            has_ended.set()
            raise
        return path.loss.meter.entries

    try:
        tasks = list(product(range(len(paths)), range(n_strands)))
        paths[0].loss.meter.entries += sum(map_on_new_threads(follow, tasks, n_threads))
    finally:
        has_ended.set()  # after Ctrl-C, so that each thread ends with the fit that it is making
    return found

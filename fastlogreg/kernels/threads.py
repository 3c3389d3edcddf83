"""How many threads a job gets: from `n_jobs`, its size, the machine, and the limits that the host has set."""

import os
from functools import cache

from fastlogreg import kernels
from fastlogreg.kernels.blas import host_blas_threads
from fastlogreg.kernels.process import library_named, openmp_runtimes, unpinned

# Matrix entries that a thread must have to repay waking it.
WORK_PER_BLOCK = 100_000
# Less work than this many blocks stays on one thread, since on busy cores a launch can take milliseconds.
FEWEST_BLOCKS = 5
# The memory that each thread may add to a fit, in copies of sums or of coefficients.
BYTES_PER_THREAD = 2**23
# These limit BLAS alone, usually so that other threads may have the cores.
BLAS_VARIABLES = ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "BLIS_NUM_THREADS")


def block_count(work: float, n_jobs: int | None) -> int:
    """Return how many blocks to cut `work` matrix entries into. Small work never starts a thread."""
    return (
        1 if work < FEWEST_BLOCKS * WORK_PER_BLOCK else min(thread_count(n_jobs), int(work // WORK_PER_BLOCK))
    )


def affordable_copies(n_bytes: float, n_threads: int) -> int:
    """Return how many copies of `n_bytes` these threads may hold, if one thread would hold one."""
    return 2 + int(n_threads * BYTES_PER_THREAD // max(1, n_bytes))


def thread_count(n_jobs: int | None) -> int:
    """Return the threads for `n_jobs`: -1 is every usable core, and None as many as the host allows."""
    if n_jobs == 1:
        return 1
    usable = usable_cores()
    if n_jobs is None:
        return min([usable, *host_limits()])
    if n_jobs > 0:
        return min(n_jobs, usable)
    return max(1, usable + 1 + n_jobs)


@cache
def usable_cores() -> int:
    """Return the least of the process's CPU affinity, its container's quota and the size of Numba's pool."""
    joblib = library_named("joblib")
    has_own_openmp()  # asked now, before Numba loads its runtime
    with unpinned() as n_bound_cores:
        return min(joblib.cpu_count(), kernels.launch.pool_size(n_bound_cores))


@cache
def has_own_openmp() -> bool:
    return bool(openmp_runtimes())


def host_limits() -> list[int]:
    """Return the limits from OMP_NUM_THREADS, `numba.set_num_threads` and `threadpool_limits`.

    The last is inferred from OpenMP's thread counts. If the host has no OpenMP, it is inferred from BLAS's,
    unless one of `BLAS_VARIABLES` explains those.
    """
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    limits = [int(outermost) if outermost.isdecimal() else 0, kernels.launch.numba_limit()]
    for runtime in openmp_runtimes():
        if (limit := runtime.get_num_threads()) < runtime.dynlib.omp_get_num_procs():
            limits.append(limit)
    if not (has_own_openmp() or any(map(os.environ.get, BLAS_VARIABLES))):
        limits.append(host_blas_threads())
    return [limit for limit in limits if limit > 0]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=usable_cores.cache_clear)

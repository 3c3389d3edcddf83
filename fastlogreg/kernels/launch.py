"""Runs kernels on several threads through one `prange` loop.

A parallel kernel is a serial function `f(block, n_blocks, *args)`. The loop calls it through a pointer, so
each kernel is compiled once, and gives the same bits whether its blocks run together or one after another.
"""

import ctypes
import multiprocessing
import os
import threading
import time
from collections.abc import Callable
from functools import cache
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from fastlogreg.kernels.jit import inlined, kernel
from fastlogreg.kernels.numba_internals import (
    BY_ADDRESS_ONLY,
    COMPILER_LOCK,
    WITH_RUNTIME,
    call_kernel_at,
    cgutils,
    fingerprint,
    function_at,
    machine_code_address,
    pool_has_started,
    resize_pool,
)
from fastlogreg.kernels.process import FORK_LOCKS, openmp_runtimes, unpinned, was_forked

# A thread that finds its core taken, as by the idle threads that spin after a BLAS call, delays a pass by a
# time slice. A launch counts as stalled if one thread ran every block and it took longer than this.
STALL_SECONDS = 0.003
# After a stall, kernels run serially for this multiple of the launch's time, up to a limit in seconds.
REST_RATIO = 4
LONGEST_REST = 0.1
# GNU OpenMP ends the threads that a launch leaves out, and must then start new ones. So the team shrinks only
# when no launch has needed all of it for this many seconds.
TEAM_SECONDS = 0.2

INDEX = ir.IntType(64)
POINTER = ir.PointerType()
BLOCK_CALL = ir.FunctionType(ir.VoidType(), [INDEX, INDEX])
BLOCK_FUNCTION = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)  # the same type, for Python


@inlined
def block_range(block: int, n_blocks: int, size: int) -> tuple[int, int]:
    """Return the start and stop of a block, when `range(size)` is cut into `n_blocks` nearly equal parts."""
    return size * block // n_blocks, size * (block + 1) // n_blocks


def pool_may_be_running() -> bool:
    """Return whether Numba has started its threads, or another library has loaded the OpenMP it uses."""
    try:
        return pool_has_started() or bool(ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD))
    except OSError:
        return False


class Process:
    """State shared by all the threads of this process."""

    forked = False  # OpenMP kills or hangs a forked child that enters a parallel region after its parent did
    pool_lock = threading.Lock()  # the workqueue layer aborts if two threads enter at once
    resting_until = 0.0  # the `time.monotonic()` until which kernels run serially, after a stall
    team_size = 0
    team_needed_at = 0.0  # the last time at which a launch had that many blocks


def team_for(n_blocks: int) -> int:
    """Return how many threads to wake. Those beyond `n_blocks` find nothing to do."""
    n_needed = min(n_blocks, numba.config.NUMBA_NUM_THREADS)
    now = time.monotonic()
    if n_needed >= Process.team_size or now > Process.team_needed_at + TEAM_SECONDS:
        Process.team_size = n_needed
        Process.team_needed_at = now
    return Process.team_size


def after_fork() -> None:
    Process.forked = pool_may_be_running()
    Process.pool_lock = threading.Lock()


FORK_LOCKS.append(COMPILER_LOCK)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=after_fork)
    if was_forked():  # before this module was imported
        after_fork()


def pool_size(n_bound_cores: int) -> int:
    """Return how many threads Numba's pool has, after correcting a size that it took from a pinned thread."""
    if n_bound_cores and "NUMBA_NUM_THREADS" not in os.environ and not pool_has_started():
        resize_pool(n_bound_cores)
    return numba.config.NUMBA_NUM_THREADS


def numba_limit() -> int:
    """Return what this thread has given `numba.set_num_threads`, without starting the pool to ask."""
    return numba.get_num_threads() if pool_has_started() else numba.config.NUMBA_NUM_THREADS


@cache
def start_pool() -> int:
    """Start Numba's threads, and return the address of `run_blocks`, which runs on them."""
    method = multiprocessing.get_start_method(allow_none=True)  # which Numba fixes as a side effect
    with unpinned():
        numba.get_num_threads()
    multiprocessing.set_start_method(method, force=True)
    openmp_runtimes.cache_clear()  # there may be one more now
    return PARALLEL_LOOP.address((0, 0))


class Addressed:
    """A kernel that only other kernels call, through the address of its machine code."""

    def __init__(self, function: Callable[..., Any], **flags: Any) -> None:
        self.dispatcher = kernel(function, **BY_ADDRESS_ONLY, **flags)
        self.addresses: dict[bytes, int] = {}

    def address(self, args: tuple[Any, ...]) -> int:
        """Return the address for two integers and then the types of `args`, compiling if needed."""
        key = fingerprint(args)
        if key not in self.addresses:
            signature = (types.int64, types.int64, *map(numba.typeof, args))
            self.addresses[key] = machine_code_address(self.dispatcher, signature)
        return self.addresses[key]


class parallel(Addressed):
    """Decorates `f(block, n_blocks, *args) -> None`; the result is called as `f(n_blocks, *args)`."""

    def __call__(self, n_blocks: int, *args: Any) -> None:
        job = self.address(args), n_blocks, args
        run_serially = n_blocks == 1 or Process.forked or time.monotonic() < Process.resting_until
        if run_serially or not Process.pool_lock.acquire(blocking=False):
            launch(job, 0)
            return
        try:
            loop = start_pool()
            previous_thread_count = numba.get_num_threads()
            try:
                numba.set_num_threads(team_for(n_blocks))
                began = time.monotonic()
                one_thread_ran_all = launch(job, loop)
                if one_thread_ran_all and (seconds := time.monotonic() - began) > STALL_SECONDS:
                    Process.resting_until = began + seconds + min(REST_RATIO * seconds, LONGEST_REST)
            finally:
                numba.set_num_threads(previous_thread_count)
        finally:
            Process.pool_lock.release()


@intrinsic
def as_closure(typing: Any, job: Any) -> Any:
    """Turn `job = (address, n_blocks, args)` into three addresses, so that one loop can run any kernel.

    They point to a function of `(data, block)`, to its `data`, and to a counter set to zero. The last two
    are on the calling kernel's stack.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data = cgutils.alloca_once_value(builder, values[0])
        function = ir.Function(builder.module, BLOCK_CALL, builder.module.get_unique_name("run_block"))
        function.linkage = "internal"
        body = ir.IRBuilder(function.append_basic_block())
        loaded_job = body.load(body.inttoptr(function.args[0], POINTER), typ=values[0].type)
        address, n_blocks, args = cgutils.unpack_tuple(body, loaded_job)
        arguments = [function.args[1], n_blocks, *cgutils.unpack_tuple(body, args)]
        call_kernel_at(context, body, address, types.none(types.int64, types.int64, *job[2]), arguments)
        body.ret_void()
        counter = cgutils.alloca_once_value(builder, INDEX(0))
        pointers = [builder.ptrtoint(pointer, INDEX) for pointer in (function, data, counter)]
        return context.make_tuple(builder, signature.return_type, pointers)

    return types.UniTuple(types.int64, 3)(job), generate


@intrinsic
def run_block(typing: Any, function: Any, data: Any, block: Any) -> Any:
    """Call `function(data, block)`, as made by `as_closure`, and return 1."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        builder.call(function_at(builder, values[0], BLOCK_CALL), values[1:])
        return context.get_constant(types.int64, 1)

    return types.int64(types.int64, types.int64, types.int64), generate


@intrinsic
def fetch_and_increment(typing: Any, counter: Any) -> Any:
    """Atomically add 1 to the integer at the address `counter`, and return its previous value."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = builder.inttoptr(values[0], POINTER)
        return builder.atomic_rmw("add", pointer, INDEX(1), "monotonic")

    return types.int64(types.int64), generate


@inlined
def take_blocks(function: int, data: int, counter: int, n_blocks: int) -> int:
    """Claim and run blocks until none is left, so that a late thread delays no work. Return how many ran."""
    done = 0
    for _ in range(n_blocks):
        block = fetch_and_increment(counter)
        if block >= n_blocks:
            break
        done += run_block(function, data, block)
    return done


def run_blocks(function: int, data: int, counter: int, n_blocks: int) -> int:
    """Run every block on Numba's threads. Return 1 if a single thread ran them all, and otherwise 0."""
    one_thread_ran_all = 0
    for _ in numba.prange(n_blocks):
        one_thread_ran_all += int(take_blocks(function, data, counter, n_blocks) == n_blocks)
    return one_thread_ran_all


PARALLEL_LOOP = Addressed(run_blocks, parallel=True, **WITH_RUNTIME)


@intrinsic
def call_loop(typing: Any, loop: Any, function: Any, data: Any, counter: Any, n_blocks: Any) -> Any:
    """Call `run_blocks`, whose address is `loop`. Linking it in would compile it again for each kernel."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return call_kernel_at(context, builder, values[0], types.int64(*signature.args[1:]), values[1:])

    return types.int64(*[types.int64] * 5), generate


@kernel
def launch(job: tuple[int, int, tuple[Any, ...]], loop: int) -> int:
    """Run `job = (address, n_blocks, args)` by `run_blocks` at `loop`, or on this thread if that is 0."""
    function, data, counter = as_closure(job)
    if loop:
        return call_loop(loop, function, data, counter, job[1])
    return take_blocks(function, data, counter, job[1])


@parallel
def call_back(block: int, n_blocks: int, function: int) -> None:
    run_block(function, 0, block)


def call_on_pool(function: Callable[[], None], n_threads: int) -> None:
    """Call a Python function, which must not raise, `n_threads` times, on up to that many threads."""
    returned: list[int] = []

    def run(data: int, block: int) -> None:
        function()
        returned.append(block)

    callback = BLOCK_FUNCTION(run)
    # `ctypes.cast` would make a cycle, which holds the arrays of `function` until a garbage collection.
    call_back(n_threads, ctypes.c_void_p.from_buffer(callback).value)
    if len(returned) < n_threads:  # Ctrl-C arrived just as a call began or ended, and `ctypes` dropped it
        raise KeyboardInterrupt

"""The one `prange` loop, and the thread counts of Numba and BLAS.

A parallel kernel is a serial function `f(block, n_blocks, *args)`. The loop calls it through a pointer, so
each kernel is compiled once, and gives the same bits whether its blocks run together or one after another.
"""

import ctypes
import multiprocessing
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba._dispatcher import compute_fingerprint
from numba.core import cgutils
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import intrinsic

from fastlogreg.kernels.jit import inlined, kernel

# Matrix entries that a thread must have to repay waking it, which on busy cores can take milliseconds.
WORK_PER_BLOCK = 400_000
# A thread that finds its core taken, as by the idle threads that spin after a BLAS call, holds a pass up for
# a time slice, which is longer than this. The pool then rests for a multiple of that wait, up to a limit.
STALL_SECONDS, REST_RATIO, LONGEST_REST = 0.003, 4, 0.1

INDEX = ir.IntType(64)
BLOCK_CALL = ir.FunctionType(ir.VoidType(), [INDEX, INDEX])


def thread_count(n_jobs: int | None) -> int:
    """Threads for `n_jobs`: None and -1 mean every usable core, -2 all but one, and so on."""
    if n_jobs == 1:
        return 1
    usable = usable_cores()
    return usable if n_jobs is None else min(n_jobs, usable) if n_jobs > 0 else max(1, usable + 1 + n_jobs)


@cache
def usable_cores() -> int:
    import joblib

    # Once told to bind its threads, OpenMP pins the caller to one core, which then looks like the only one.
    if os.environ.get("OMP_PROC_BIND", "false").lower() != "false":
        return numba.config.NUMBA_NUM_THREADS
    return min(joblib.cpu_count(), numba.config.NUMBA_NUM_THREADS)


def block_count(work: float, n_jobs: int | None) -> int:
    """Blocks to cut `work` matrix entries into. Small work never starts a thread."""
    return 1 if work < 2 * WORK_PER_BLOCK else min(thread_count(n_jobs), int(work // WORK_PER_BLOCK))


@inlined
def block_range(block: int, n_blocks: int, size: int) -> tuple[int, int]:
    return size * block // n_blocks, size * (block + 1) // n_blocks


def pool_may_be_running() -> bool:
    """Whether Numba has started its threads, or another library has loaded the OpenMP that Numba uses."""
    try:
        return numba.np.ufunc.parallel._is_initialized or bool(ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD))
    except OSError:
        return False


class Process:
    """State shared by all the threads of this process."""

    forked = False  # OpenMP kills or hangs a forked child that enters a parallel region after its parent did
    pool_lock = threading.Lock()  # the workqueue layer aborts if two threads enter at once
    resting_until = 0.0
    blas_lock = threading.Lock()
    blas_holders: set[object] = set()
    blas_limit: Any = None


def after_fork() -> None:
    global_compiler_lock.release()
    Process.forked = pool_may_be_running()
    Process.pool_lock, Process.blas_lock = threading.Lock(), threading.Lock()
    usable_cores.cache_clear()
    if Process.blas_holders:  # their threads do not exist here, and would never restore the limit
        Process.blas_holders = set()
        Process.blas_limit.restore_original_limits()


if hasattr(os, "register_at_fork"):
    # A child forked while another thread compiles would wait for the compiler's lock for ever.
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=after_fork,
    )
    # A worker that first imports this module after its fork has missed the hook.
    if multiprocessing.parent_process() and multiprocessing.get_start_method(True) in (None, "fork"):
        Process.forked = pool_may_be_running()


@cache
def start_pool() -> None:
    """Start Numba's threads, and undo its side effect of fixing multiprocessing's start method."""
    method = multiprocessing.get_start_method(allow_none=True)
    numba.get_num_threads()
    multiprocessing.set_start_method(method, force=True)


@cache
def blas_libraries() -> Any:
    import scipy.linalg  # noqa: F401 (SciPy's own BLAS must be loaded to be found)
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


@contextmanager
def serial_blas() -> Iterator[None]:
    """Hold BLAS to one thread, since its idle threads spin against ours. The last holder restores it."""
    holder, libraries = object(), blas_libraries()
    try:
        with Process.blas_lock:
            if not Process.blas_holders:
                Process.blas_limit = libraries.limit(limits=1)
            Process.blas_holders.add(holder)
        yield
    finally:
        with Process.blas_lock:
            if Process.blas_holders == {holder}:
                Process.blas_limit.restore_original_limits()
            Process.blas_holders.discard(holder)


class parallel:
    """Decorates `f(block, n_blocks, *args) -> None`; the result is called as `f(n_blocks, *args)`."""

    instances: list["parallel"] = []

    def __init__(self, function: Callable[..., None]) -> None:
        self.instances.append(self)
        self.serial = kernel(function)
        self.addresses: dict[bytes, int] = {}

    def __call__(self, n_blocks: int, *args: Any) -> None:
        alone = n_blocks == 1 or Process.forked or time.monotonic() < Process.resting_until
        if alone or not Process.pool_lock.acquire(blocking=False):
            for block in range(n_blocks):
                self.serial(block, n_blocks, *args)
            return
        try:
            start_pool()
            address, hosts_threads = self.address(args), numba.get_num_threads()
            try:
                numba.set_num_threads(min(n_blocks, numba.config.NUMBA_NUM_THREADS))
                began = time.monotonic()
                unhelped = launch((address, n_blocks, args))
                if unhelped and (seconds := time.monotonic() - began) > STALL_SECONDS:
                    Process.resting_until = began + seconds + min(REST_RATIO * seconds, LONGEST_REST)
            finally:
                numba.set_num_threads(hosts_threads)
        finally:
            Process.pool_lock.release()

    def address(self, args: tuple[Any, ...]) -> int:
        key = compute_fingerprint(args)
        if key not in self.addresses:
            signature = (types.int64, types.int64, *map(numba.typeof, args))
            with global_compiler_lock:
                self.serial.compile(signature)
                compiled = self.serial.overloads[signature]
                self.addresses[key] = compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)
        return self.addresses[key]


@intrinsic
def as_closure(typing: Any, job: Any) -> Any:
    """For `(address, n_blocks, args)`: a function of `(data, block)`, its `data`, and a counter at zero."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data = cgutils.alloca_once_value(builder, values[0])
        function = ir.Function(builder.module, BLOCK_CALL, builder.module.get_unique_name("run_block"))
        function.linkage = "internal"
        body = ir.IRBuilder(function.append_basic_block())
        address, n_blocks, args = cgutils.unpack_tuple(
            body, body.load(body.inttoptr(function.args[0], data.type))
        )
        kinds = (types.int64, types.int64, *job[2])
        callee = body.inttoptr(address, context.call_conv.get_function_type(types.none, kinds).as_pointer())
        arguments = [function.args[1], n_blocks, *cgutils.unpack_tuple(body, args)]
        context.call_conv.call_function(body, callee, types.none, kinds, arguments)
        body.ret_void()
        counter = cgutils.alloca_once_value(builder, INDEX(0))
        pointers = [builder.ptrtoint(pointer, INDEX) for pointer in (function, data, counter)]
        return context.make_tuple(builder, signature.return_type, pointers)

    return types.UniTuple(types.int64, 3)(job), generate


@intrinsic
def run_block(typing: Any, function: Any, data: Any, block: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        builder.call(builder.inttoptr(values[0], BLOCK_CALL.as_pointer()), values[1:])
        return context.get_constant(types.int64, 1)

    return types.int64(types.int64, types.int64, types.int64), generate


@intrinsic
def take_ticket(typing: Any, counter: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = builder.inttoptr(values[0], INDEX.as_pointer())
        return builder.atomic_rmw("add", pointer, INDEX(1), "monotonic")

    return types.int64(types.int64), generate


@inlined
def take_blocks(function: int, data: int, counter: int, n_blocks: int) -> int:
    """Run blocks until none is left, so that a late thread delays no work. Returns how many."""
    done = 0
    for _ in range(n_blocks):
        block = take_ticket(counter)
        if block >= n_blocks:
            break
        done += run_block(function, data, block)
    return done


def run_blocks(function: int, data: int, counter: int, n_blocks: int) -> int:
    """Returns whether one thread ran them all."""
    unhelped = 0
    for _ in numba.prange(n_blocks):
        unhelped += take_blocks(function, data, counter, n_blocks) == n_blocks
    return unhelped


run_blocks = kernel(run_blocks, parallel=True, _nrt=True)


@kernel
def launch(job: tuple[int, int, tuple[Any, ...]]) -> int:
    function, data, counter = as_closure(job)
    return run_blocks(function, data, counter, job[1])


def compile_launches() -> None:
    """Prepare every kernel that has run so far for running on several threads."""
    start_pool()
    for function in parallel.instances:
        for signature in function.serial.signatures:
            launch.compile((types.Tuple((*signature[:2], types.Tuple(signature[2:]))),))

"""The one `prange` loop, and the thread counts of Numba and BLAS.

A parallel kernel is a serial function `f(block, n_blocks, *args)`. The loop calls it through a pointer, so
each kernel is compiled once, and gives the same bits whether its blocks run together or one after another.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba._dispatcher import compute_fingerprint
from numba.core import cgutils
from numba.extending import intrinsic

from fastlogreg.kernels.jit import inlined, kernel

# Matrix entries that take about as long to read as a thread takes to wake.
WORK_PER_BLOCK = 100_000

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

    return min(joblib.cpu_count(), numba.config.NUMBA_NUM_THREADS)


def block_count(work: float, n_jobs: int | None) -> int:
    """Blocks to cut `work` matrix entries into. Small work never starts a thread."""
    return 1 if work < 2 * WORK_PER_BLOCK else min(thread_count(n_jobs), int(work // WORK_PER_BLOCK))


@inlined
def block_range(block: int, n_blocks: int, size: int) -> tuple[int, int]:
    return size * block // n_blocks, size * (block + 1) // n_blocks


class Process:
    """State shared by all the threads of this process."""

    forked = False  # OpenMP kills a forked child that enters a parallel region after its parent did
    pool_lock = threading.Lock()  # the workqueue layer aborts if two threads enter at once
    blas_lock = threading.Lock()
    blas_holders = 0
    blas_limit: Any = None


def after_fork() -> None:
    Process.forked = Process.forked or numba.np.ufunc.parallel._is_initialized
    Process.pool_lock, Process.blas_lock = threading.Lock(), threading.Lock()
    usable_cores.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=after_fork)


@cache
def blas_libraries() -> Any:
    import scipy.linalg  # noqa: F401 (SciPy's own BLAS must be loaded to be found)
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


@contextmanager
def serial_blas() -> Iterator[None]:
    """Hold BLAS to one thread, since its idle threads spin against ours. The last holder restores it."""
    with Process.blas_lock:
        if not Process.blas_holders:
            Process.blas_limit = blas_libraries().limit(limits=1)
        Process.blas_holders += 1
    try:
        yield
    finally:
        with Process.blas_lock:
            Process.blas_holders -= 1
            if not Process.blas_holders:
                Process.blas_limit.restore_original_limits()


class parallel:
    """Decorates `f(block, n_blocks, *args) -> None`; the result is called as `f(n_blocks, *args)`."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.serial = kernel(function)
        self.addresses: dict[bytes, int] = {}

    def __call__(self, n_blocks: int, *args: Any) -> None:
        if n_blocks == 1 or Process.forked or not Process.pool_lock.acquire(blocking=False):
            for block in range(n_blocks):
                self.serial(block, n_blocks, *args)
            return
        try:
            address, hosts_threads = self.address(args), numba.get_num_threads()
            try:
                numba.set_num_threads(min(n_blocks, numba.config.NUMBA_NUM_THREADS))
                launch((address, n_blocks, args))
            finally:
                numba.set_num_threads(hosts_threads)
        finally:
            Process.pool_lock.release()

    def address(self, args: tuple[Any, ...]) -> int:
        key = compute_fingerprint(args)
        if key not in self.addresses:
            signature = (types.int64, types.int64, *map(numba.typeof, args))
            self.serial.compile(signature)
            compiled = self.serial.overloads[signature]
            self.addresses[key] = compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)
        return self.addresses[key]


@intrinsic
def as_closure(typing: Any, job: Any) -> Any:
    """For `(address, n_blocks, args)`: a function of `(data, block)` that runs one block, and its `data`."""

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
        pointers = [builder.ptrtoint(pointer, INDEX) for pointer in (function, data)]
        return context.make_tuple(builder, signature.return_type, pointers)

    return types.UniTuple(types.int64, 2)(job), generate


@intrinsic
def run_block(typing: Any, function: Any, data: Any, block: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        builder.call(builder.inttoptr(values[0], BLOCK_CALL.as_pointer()), values[1:])
        return context.get_constant(types.int64, 1)

    return types.int64(types.int64, types.int64, types.int64), generate


def run_blocks(function: int, data: int, n_blocks: int) -> int:
    done = 0  # a result keeps the call from being removed as dead code
    for block in numba.prange(n_blocks):
        done += run_block(function, data, block)
    return done


run_blocks = kernel(run_blocks, parallel=True, _nrt=True)


@kernel
def launch(job: tuple[int, int, tuple[Any, ...]]) -> int:
    function, data = as_closure(job)
    return run_blocks(function, data, job[1])

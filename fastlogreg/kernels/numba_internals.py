"""Every name of Numba and llvmlite that is outside their public interfaces. Check these at each upgrade."""

import pickle
from collections.abc import Sequence
from typing import Any, Protocol

import numba
from llvmlite import ir
from numba._dispatcher import compute_fingerprint as fingerprint
from numba.core import cgutils, event
from numba.core.caching import NullCache
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler, CompileResult
from numba.core.compiler_lock import global_compiler_lock as COMPILER_LOCK
from numba.core.runtime import rtsys
from numba.core.serialize import dumps
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.np.ufunc import parallel as thread_pool

__all__ = ["COMPILER_LOCK", "cgutils", "event", "fingerprint", "trailing_zeros"]

# Without Numba's runtime, kernels cannot allocate, and threads do not contend for reference counts.
WITH_RUNTIME: dict[str, Any] = {"_nrt": True}
WITHOUT_RUNTIME: dict[str, Any] = {"_nrt": False, "no_cfunc_wrapper": True}


class KernelLibrary(JITCodeLibrary):
    """Holds a kernel's code. It skips the optimisation that gains nothing, which is a third of compiling."""

    def add_ir_module(self, module: Any) -> None:
        for function in module.functions:
            if function.name.startswith("_ZN7cpython"):  # the wrapper that unpacks Python's arguments
                function.attributes.add("noinline")
                function.attributes.add("optnone")
        super().add_ir_module(module)

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout  # the passes over the whole module do the rest


class KernelCompiler(Compiler):
    """Numba's usual pipeline, compiling into another kind of library."""

    library_class = KernelLibrary

    def __init__(self, typing: Any, target: Any, library: Any, *args: Any) -> None:
        library = self.library_class(target.codegen(), "fastlogreg")
        library.enable_object_caching()
        super().__init__(typing, target, library, *args)


class InlineOnlyLibrary(KernelLibrary):
    """Holds code that only runs inlined. Optimising it and making machine code would double compile times."""

    def _optimize_final_module(self) -> None:
        self._shared_module = self._final_module.clone()
        # Callers link in the shared module. The final one defines nothing that needs machine code.
        for module, linkage in (
            (self._shared_module, "linkonce_odr"),
            (self._final_module, "available_externally"),
        ):
            for function in module.functions:
                if not function.is_declaration and function.linkage.name != "internal":
                    function.linkage = linkage


class InlineOnlyCompiler(KernelCompiler):
    library_class = InlineOnlyLibrary


CALLABLE = {"nogil": True, "pipeline_class": KernelCompiler}
BY_ADDRESS_ONLY = {"no_cpython_wrapper": True}
INLINE_ONLY = BY_ADDRESS_ONLY | {"forceinline": True, "pipeline_class": InlineOnlyCompiler}


class Store(Protocol):
    """Keeps one kernel's machine code. A key describes the argument types and the CPU."""

    def read(self, key: str) -> bytes | None: ...

    def write(self, key: str, payload: bytes) -> None: ...


class StoreCache(NullCache):
    """Numba's interface for a cache, on top of a `Store`."""

    def __init__(self, store: Store) -> None:
        self.store = store

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        rtsys.initialize(target_context)  # loading needs Numba's runtime, but not its slow-to-import compiler
        payload = self.store.read(repr((str(sig), target_context.codegen().magic_tuple())))
        return None if payload is None else CompileResult._rebuild(target_context, *pickle.loads(payload))

    def save_overload(self, sig: Any, cres: Any) -> None:
        if not cres.library.has_dynamic_globals:  # addresses are not valid in another process
            self.store.write(repr((str(sig), cres.codegen.magic_tuple())), dumps(cres._reduce()))


def use_store(dispatcher: Any, store: Store) -> None:
    dispatcher._cache = StoreCache(store)


def machine_code_address(dispatcher: Any, signature: tuple[Any, ...]) -> int:
    """Return the address of the code for these argument types, compiling or loading it if needed."""
    with COMPILER_LOCK:
        dispatcher.compile(signature)
        compiled = dispatcher.overloads[signature]
        return compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)


def function_at(builder: Any, address: Any, function_type: Any) -> Any:
    """Emit a pointer through which to call a function. llvmlite can call only through a typed one so far."""
    return builder.inttoptr(address, ir.PointerType(function_type))


def call_kernel_at(context: Any, builder: Any, address: Any, signature: Any, arguments: Sequence[Any]) -> Any:
    """Emit a call of the kernel at a `machine_code_address`, and return its result. It must not raise."""
    convention = context.call_conv
    kinds = signature.return_type, signature.args
    callee = function_at(builder, address, convention.get_function_type(*kinds))
    return convention.call_function(builder, callee, *kinds, arguments)[1]


def pool_has_started() -> bool:
    return bool(thread_pool._is_initialized)


def resize_pool(n_threads: int) -> None:
    """Set the size of a thread pool that has not started."""
    numba.config.NUMBA_NUM_THREADS = thread_pool.NUM_THREADS = n_threads
    thread_pool.snt_check = thread_pool.gen_snt_check()  # the range check of `set_num_threads`

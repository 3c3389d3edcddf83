"""Defines the decorators that compile kernels, with every JIT flag."""

from collections.abc import Callable
from typing import Any

import numba

from fastlogreg.kernels.disk_cache import DiskCache
from fastlogreg.kernels.numba_internals import CALLABLE, INLINE_ONLY, WITHOUT_RUNTIME, use_store

# Reassociation lets sums vectorise; full fastmath would also delete the checks for NaN and infinity.
FLAGS: dict[str, Any] = {"fastmath": {"reassoc", "contract"}, "error_model": "numpy", **WITHOUT_RUNTIME}
INLINED = FLAGS | INLINE_ONLY


def kernel(function: Callable[..., Any], **flags: Any) -> Any:
    """Compile on first use, or load from disk. The caller passes in all outputs and scratch space."""
    dispatcher = numba.njit(**(FLAGS | CALLABLE | flags))(function)
    use_store(dispatcher, DiskCache(f"{function.__module__}.{function.__qualname__}"))
    return dispatcher


def inlined(function: Callable[..., Any]) -> Any:
    """Compile a function that is inlined into kernels. Python cannot call it."""
    return numba.njit(**INLINED)(function)


def exactly_ordered(function: Callable[..., Any]) -> Any:
    """Compile like `inlined`, but without reassociation, for code whose accuracy depends on its order."""
    return numba.njit(**(INLINED | {"fastmath": {"contract"}}))(function)

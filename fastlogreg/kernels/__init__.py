"""Compiled loops over arrays, which see no Python objects.

Other folders reach a kernel as `kernels.passes.evaluate`. The first such use imports Numba and every module
here, so small jobs never do. Only `arguments`, `blas`, `factorisation`, `process`, `tasks` and `threads`
may be imported by name.
"""

import pkgutil
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from fastlogreg.kernels.process import IMPORT_LOCK

MODULES = [module.name for module in pkgutil.iter_modules(__path__)]


def import_all() -> None:
    """Import every kernel at once, so that all come from the same version of the source."""
    with IMPORT_LOCK:
        if import_module("numba").config.DISABLE_JIT:
            raise RuntimeError(
                "This job needs compiled kernels, but NUMBA_DISABLE_JIT is set. Unset it. Only small jobs "
                "work without them: at most 131,072 rows × columns, fewer with over 16 classes, and not "
                "solver='sgd', fit_batches, Dask, or partial_fit with a learning_rate or over "
                "512 coefficients and intercepts."
            )
        for name in MODULES:
            import_module(f"{__name__}.{name}")


if TYPE_CHECKING:
    from fastlogreg.kernels import (  # noqa: F401
        active_set,
        column_slots,
        column_sweeps,
        compile_notice,
        dual_epochs,
        elementwise,
        gram,
        hashing,
        implicit_sgd,
        launch,
        multi_model_pass,
        passes,
        proximal_term,
        row_products,
        selection,
        simd,
        small_newton,
        svrg_steps,
        table_fields,
    )
else:

    def __getattr__(name: str) -> ModuleType:
        if name not in MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        import_all()
        return globals()[name]

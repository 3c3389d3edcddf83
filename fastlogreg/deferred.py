"""SciPy's modules, each imported at its first use. A process that only predicts starts twice as soon."""

import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

from fastlogreg.kernels.process import library_named

__all__ = ["blas", "interpolate", "is_sparse_matrix", "lapack", "linalg", "sp", "special"]


class DeferredModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # as tools that inspect modules ask for
            raise AttributeError(name)
        value = getattr(library_named(self.__name__), name)
        setattr(self, name, value)
        return value


if TYPE_CHECKING:
    from scipy import interpolate, linalg, special
    from scipy import sparse as sp
    from scipy.linalg import blas, lapack
else:
    blas = DeferredModule("scipy.linalg.blas")
    interpolate = DeferredModule("scipy.interpolate")
    lapack = DeferredModule("scipy.linalg.lapack")
    linalg = DeferredModule("scipy.linalg")
    sp = DeferredModule("scipy.sparse")
    special = DeferredModule("scipy.special")


def is_sparse_matrix(value: Any) -> bool:
    """Return `scipy.sparse.issparse(value)`, without importing SciPy to learn that it is not."""
    return "scipy.sparse" in sys.modules and sp.issparse(value)

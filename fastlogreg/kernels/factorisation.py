"""Cholesky factors and Gram matrices of large matrices, on several threads.

BLAS is held to one thread, and SciPy's wrappers of it hold the GIL. So its routines are called by address,
which releases the GIL and lets them work in place on a part of a matrix.
"""

import ctypes
import math
from functools import cache
from itertools import combinations_with_replacement
from typing import Any

import numpy as np

from fastlogreg.kernels.process import library_named
from fastlogreg.kernels.tasks import map_slices, map_tasks, task_count

# LAPACK factors a matrix of up to this size whole, unless threads can share it. A larger one is cut into
# panels even on one thread, so that Ctrl-C gets through between them.
LARGEST_WHOLE = 2500
# The columns in a panel. Its corner is factored on one thread.
PANEL = 192
# Multiply-adds that take as long as the unit of work, which is reading one entry of X.
PRODUCTS_PER_ENTRY = 8
# A triangular solve takes this many times as long as a product of the same shape.
SOLVE_SLOWDOWN = 2


@cache
def routine(name: str) -> Any:
    """Return a routine of SciPy's BLAS or LAPACK as a `ctypes` function."""
    modules = map(library_named, ["scipy.linalg.cython_blas", "scipy.linalg.cython_lapack"])
    capsule = next(module.__pyx_capi__[name] for module in modules if name in module.__pyx_capi__)
    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    return ctypes.CFUNCTYPE(None)(pointer_of(capsule, name_of(capsule)))


def call(name: str, *arguments: Any) -> None:
    """Call a Fortran routine. A column-major matrix stands for its address and its leading dimension."""
    references: list[Any] = []
    for argument in arguments:
        if isinstance(argument, np.ndarray):
            assert argument.dtype == np.float64 and argument.strides[0] == argument.itemsize
            references.append(ctypes.c_void_p(argument.ctypes.data))
            references.append(ctypes.byref(ctypes.c_int(argument.strides[1] // argument.itemsize)))
        elif isinstance(argument, int):
            references.append(ctypes.byref(ctypes.c_int(argument)))
        elif isinstance(argument, float):
            references.append(ctypes.byref(ctypes.c_double(argument)))
        else:
            references.append(argument)
    routine(name)(*references)


def address_of(name: str) -> int:
    """Return the address of such a routine, by which a kernel can call it."""
    return ctypes.cast(routine(name), ctypes.c_void_p).value or 0


def cholesky_work(size: int) -> float:
    """Return the work of factoring a matrix of this size."""
    return size**3 / 6 / PRODUCTS_PER_ENTRY


def factor_whole(matrix: np.ndarray) -> bool:
    failed = ctypes.c_int()
    call("dpotrf", b"L", len(matrix), matrix, ctypes.byref(failed))
    return not failed.value


def factor_in_panels(matrix: np.ndarray) -> bool:
    """Replace the lower triangle of a column-major matrix by its factor. Return whether it has one."""
    size = len(matrix)
    # Each panel starts the threads twice, so it is a panel's work that must repay them.
    if size <= LARGEST_WHOLE and task_count(cholesky_work(size) * PANEL / size) < 2:
        return factor_whole(matrix)
    for first in range(0, size, PANEL):
        done = matrix[first:, :first]
        panel = matrix[first:, first : first + PANEL]
        if not factor_panel(done, panel):
            return False
    return True


def factor_panel(done: np.ndarray, panel: np.ndarray) -> bool:
    """Finish the next columns of the factor, given the same rows of the columns that are `done`."""
    width = panel.shape[1]
    corner = panel[:width]
    below = panel[width:]

    def update(rows: slice) -> None:
        """Compute panel -= done · done[:width]ᵀ."""
        part = panel[rows]
        call("dgemm", b"N", b"T", len(part), width, done.shape[1], -1.0, done[rows], done, 1.0, part)

    def divide(rows: slice) -> None:
        """Compute below = below · corner⁻ᵀ."""
        call("dtrsm", b"R", b"L", b"T", b"N", len(below[rows]), width, 1.0, corner, below[rows])

    map_slices(update, len(panel), done.size * width / PRODUCTS_PER_ENTRY)
    if not factor_whole(corner):
        return False
    map_slices(divide, len(below), SOLVE_SLOWDOWN * below.size * width / PRODUCTS_PER_ENTRY)
    return True


def gram_of(matrix: np.ndarray) -> np.ndarray:
    """Return matrixᵀ·matrix."""
    width = matrix.shape[1]
    work = matrix.size * width / 2 / PRODUCTS_PER_ENTRY
    if (n_threads := task_count(work)) < 2:
        return matrix.T @ matrix
    # The upper triangle is cut into about one square tile for each thread.
    n_parts = math.isqrt(2 * n_threads)
    parts = [slice(width * k // n_parts, width * (k + 1) // n_parts) for k in range(n_parts)]
    gram = np.empty((width, width), matrix.dtype)

    def fill(tile: tuple[slice, slice]) -> None:
        rows, columns = tile
        gram[rows, columns] = product = matrix[:, rows].T @ matrix[:, columns]
        gram[columns, rows] = product.T

    map_tasks(fill, list(combinations_with_replacement(parts, 2)), work)
    return gram

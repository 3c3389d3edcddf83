"""Arithmetic on arrays of coefficients, which are row-major for dense X and column-major for sparse X."""

from typing import Literal

import numpy as np

from fastlogreg.deferred import blas
from fastlogreg.kernels.tasks import by_columns

# One BLAS call, which holds the GIL, is quickest for a vector of up to this many entries.
SHARED_VECTOR = 2**20


def inner(first: np.ndarray, second: np.ndarray) -> float:
    """Return Σ first·second, without copying arrays that share either memory order."""
    if first.size > SHARED_VECTOR:
        return sum(by_columns(lambda a, b: float(np.einsum("i,i", a, b)), *flattened(first, second)))
    return float(np.vdot(first.T, second.T) if first.flags.f_contiguous else np.vdot(first, second))


def add_multiple(total: np.ndarray, factor: float, other: np.ndarray) -> np.ndarray:
    """Add `factor * other` to the contiguous array `total`, without a large temporary."""
    flat_total, flat_other = flattened(total, other)
    if total.size > SHARED_VECTOR:
        by_columns(lambda a, b: np.add(a, factor * b, out=a), flat_total, flat_other, operations=2)
    else:
        blas.daxpy(flat_other, flat_total, a=factor)
    return total


def flattened(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return both arrays as vectors, in the memory order of the first."""
    order: Literal["C", "F"] = "F" if first.flags.f_contiguous else "C"
    return first.ravel(order), second.ravel(order)


def scatter(values: np.ndarray, positions: np.ndarray, width: int) -> np.ndarray:
    """Return an array whose last axis has this width, with `values` at `positions` and zeros elsewhere."""
    wide = np.zeros((*values.shape[:-1], width))
    wide[..., positions] = values
    return wide

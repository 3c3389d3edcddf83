"""Arithmetic on arrays of coefficients, which are row-major for dense X and column-major for sparse X."""

from typing import Literal

import numpy as np

from fastlogreg.deferred import blas


def inner(first: np.ndarray, second: np.ndarray) -> float:
    """Return Σ first·second, without copying arrays that share either memory order."""
    return float(np.vdot(first.T, second.T) if first.flags.f_contiguous else np.vdot(first, second))


def add_multiple(total: np.ndarray, factor: float, other: np.ndarray) -> np.ndarray:
    """Add `factor * other` to the contiguous array `total`, without a temporary."""
    order: Literal["C", "F"] = "F" if total.flags.f_contiguous else "C"
    blas.daxpy(other.ravel(order), total.ravel(order), a=factor)
    return total


def scatter(values: np.ndarray, positions: np.ndarray, width: int) -> np.ndarray:
    """Return an array whose last axis has this width, with `values` at `positions` and zeros elsewhere."""
    wide = np.zeros((*values.shape[:-1], width))
    wide[..., positions] = values
    return wide

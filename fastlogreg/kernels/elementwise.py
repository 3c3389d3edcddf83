"""Applies the sigmoid to an array: in parallel, or within a user's compiled code."""

from functools import cache
from typing import Any

import numpy as np
from numba import njit, types
from numba.extending import overload

from fastlogreg.kernels.launch import block_range, parallel
from fastlogreg.kernels.special import log_sigmoid_of, sigmoid_of


@parallel
def map_sigmoid(block: int, n_blocks: int, values: np.ndarray, logarithm: bool) -> None:
    """Replace each value by its sigmoid, or by the logarithm of its sigmoid."""
    start, stop = block_range(block, n_blocks, len(values))
    part = values[start:stop]
    for i in range(len(part)):
        part[i] = log_sigmoid_of(part[i]) if logarithm else sigmoid_of(part[i])


@cache
def jitted_version(logarithm: bool) -> Any:
    """Return the function that users' own `@njit` code calls for `sigmoid` or `log_sigmoid`."""
    of_number = log_sigmoid_of if logarithm else sigmoid_of

    def for_number(z: Any) -> Any:
        return of_number(np.float64(z))

    def for_array(z: Any) -> Any:
        out = np.empty(z.shape)
        for index, value in enumerate(z.flat):
            out.flat[index] = of_number(np.float64(value))
        return out

    def for_either(z: Any) -> Any:
        raise NotImplementedError("only for use in compiled code")

    overload(for_either, strict=False)(lambda z: for_array if isinstance(z, types.Array) else for_number)
    return njit(lambda z: for_either(z))

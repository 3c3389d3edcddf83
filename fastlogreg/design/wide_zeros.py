"""Arrays with an entry for each of millions of hashed columns, whose zeros take no memory."""

import mmap
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal

import numpy as np

# No fit makes a larger array.
LARGEST_SCATTERED_SIZE = 2**32
# The floats in a page of memory, on most systems.
PAGE_ENTRIES = 512


def scattered(
    shape: Sequence[int],
    indices: tuple[np.ndarray, ...],
    values: np.ndarray,
    order: Literal["C", "F"] = "C",
    dtype: Any = np.float64,
) -> np.ndarray:
    """Return zeros with `values` at `indices`. The system commits at most a page for each value."""
    size = np.broadcast_to(0.0, shape).size
    if size > LARGEST_SCATTERED_SIZE:
        raise ValueError(f"an array has the shape {shape}")
    if size <= PAGE_ENTRIES * len(values):
        array = np.zeros(shape, dtype, order=order)
    else:  # `np.zeros` may ask for huge pages, of which each value would commit 2 MB
        pages = mmap.mmap(-1, np.dtype(dtype).itemsize * size, access=mmap.ACCESS_COPY)
        if hasattr(mmap, "MADV_NOHUGEPAGE"):
            with suppress(OSError):  # the system has no huge pages
                pages.madvise(mmap.MADV_NOHUGEPAGE)
        array = np.ndarray(shape, dtype, pages, order=order)
    array[indices] = values
    return array

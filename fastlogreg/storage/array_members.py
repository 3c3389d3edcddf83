"""The arrays of a model file: building them at a cost that their stored bytes bound, and measuring them."""

import zipfile
from math import prod
from typing import Any

import numpy as np

from fastlogreg.deferred import is_sparse_matrix


def read_array(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> np.ndarray:
    """Read an .npy member. NumPy allocates whatever the header claims, so that is checked first."""
    npy = np.lib.format
    with archive.open(info) as member:
        is_version_1 = npy.read_magic(member) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0)(member)
        if has_zero_width(dtype) or prod(shape) * dtype.itemsize != info.file_size - member.tell():
            raise ValueError(f"{info.filename} does not hold the array that its header describes")
    with archive.open(info) as member:
        return npy.read_array(member, allow_pickle=False)


def has_zero_width(dtype: np.dtype) -> bool:
    """Return whether the dtype or one of its fields takes no bytes, so that any number of them would fit."""
    return not dtype.itemsize or any(has_zero_width(dtype.base[name]) for name in dtype.base.names or ())


def count_entries(value: Any) -> int:
    """Return how many entries a loop over the value could meet.

    A scattered, sparse or empty array can have far more of them than its file has bytes.
    """
    if isinstance(value, list | tuple):
        return sum(map(count_entries, value))
    if isinstance(value, dict):
        return count_entries(list(value.values()))
    if isinstance(value, np.ndarray) and value.dtype == object and value.size:
        return count_entries(value.ravel().tolist())
    if isinstance(value, np.ndarray) or is_sparse_matrix(value):
        return prod(filter(None, value.shape))
    return 1

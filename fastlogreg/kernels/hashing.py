"""A hash of each row that depends on its values alone, not on their dtype or storage."""

import numpy as np
from numba import uint64

from fastlogreg.kernels.jit import inlined, kernel

# What a missing number adds, before its column's key.
MISSING_HASH = 0x9E3779B97F4A7C15


@inlined
def value_hash(value: float) -> int:
    """Zero for zero. The bits are folded, since round numbers have none set in the lower half."""
    bits = np.float64(value).view(np.uint64)
    size = bits << uint64(1)  # tests on the bits hold under any floating-point flags
    folded = uint64(MISSING_HASH) if size > uint64(0xFFE0000000000000) else bits ^ (bits >> uint64(32))
    return folded if size else uint64(0)


@kernel
def hash_rows(X: np.ndarray, keys: np.ndarray, out: np.ndarray) -> None:
    for i in range(X.shape[0]):
        total = uint64(0)
        for j in range(X.shape[1]):
            total += value_hash(X[i, j]) * keys[j]
        out[i] += total


@kernel
def hash_columns(columns: np.ndarray, keys: np.ndarray, out: np.ndarray) -> None:
    for j in range(columns.shape[0]):
        key = keys[j]
        for i in range(columns.shape[1]):
            out[i] += value_hash(columns[j, i]) * key


@kernel
def hash_sparse(values: np.ndarray, columns: np.ndarray, starts: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(out)):
        total = uint64(0)
        for entry in range(starts[i], starts[i + 1]):
            total += value_hash(values[entry]) * column_key(columns[entry])
        out[i] += total


@inlined
def scrambled(bits: int) -> int:
    """The finaliser of SplitMix64."""
    bits = (bits ^ (bits >> uint64(30))) * uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> uint64(27))) * uint64(0x94D049BB133111EB)
    return bits ^ (bits >> uint64(31))


@inlined
def column_key(column: int) -> int:
    return scrambled(uint64(column) + uint64(1)) | uint64(1)


@kernel
def column_keys(numbers: np.ndarray) -> None:
    """Turn the numbers that identify columns into their keys."""
    for j in range(len(numbers)):
        numbers[j] = column_key(numbers[j])


@kernel
def scrambled_sum(hashes: np.ndarray) -> int:
    """Scrambling ties a row's cells together; adding forgets the order of rows."""
    total = uint64(0)
    for i in range(len(hashes)):
        total += scrambled(hashes[i])
    return total

"""Work on the few columns that some sparse rows use, at a cost that does not depend on the matrix's width."""

import numpy as np
from numba import uint64

from fastlogreg.kernels.jit import inlined, kernel

# 2⁶⁴ over the golden ratio. The high bits of its multiples are evenly spread.
FIBONACCI_MULTIPLIER = 0x9E3779B97F4A7C15


@inlined
def find(keys: np.ndarray, column: int) -> int:
    """Return the position of a column in a hash table, or of the free place for it, by linear probing.

    The table holds each column plus 1, and zero where it is free. Its size is a power of two.
    """
    mask = uint64(len(keys) - 1)
    position = (uint64(column) * uint64(FIBONACCI_MULTIPLIER) >> uint64(32)) & mask
    while keys[position] and keys[position] != np.int64(column) + 1:
        position = (position + uint64(1)) & mask
    return position


@kernel
def collect_columns(indices: np.ndarray, keys: np.ndarray, out: np.ndarray) -> int:
    """Put the distinct `indices` into the hash table `keys` and into `out`, and return their number."""
    n_columns = 0
    for column in indices:
        position = find(keys, column)
        if not keys[position]:
            keys[position] = np.int64(column) + 1
            out[n_columns] = column
            n_columns += 1
    return n_columns


@kernel
def renumber_columns(columns: np.ndarray, keys: np.ndarray, numbers: np.ndarray, indices: np.ndarray) -> None:
    """Replace each of `indices` by its position in `columns`. `numbers` is scratch, as long as `keys`."""
    for number in range(len(columns)):
        numbers[find(keys, columns[number])] = number
    for entry in range(len(indices)):
        indices[entry] = numbers[find(keys, indices[entry])]


@kernel
def store_columns(
    columns: np.ndarray,
    values: np.ndarray,
    time: float,
    slots: np.ndarray,
    n_slots: np.ndarray,
    table: np.ndarray,
    times: np.ndarray,
) -> None:
    """Write each column's row of `values`, and the time, to its slot of `table` and `times`.

    A column whose slot is 0 takes the next free one, `n_slots[0]`, unless its values are all zero.
    """
    for a in range(len(columns)):
        slot = slots[columns[a]]
        if not slot:
            is_used = False
            for value in values[a]:
                is_used |= value != 0
            if not is_used:
                continue
            slot = slots[columns[a]] = n_slots[0]
            n_slots[0] += 1
        for b in range(values.shape[1]):
            table[slot, b] = values[a, b]
        times[slot] = time

"""Noticing pandas arguments whose indexes disagree. Rows are always paired by position."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

PLAIN_TYPES = frozenset({np.ndarray, list, type(None)})


def has_index(values: Any) -> bool:
    """Return whether the values are a pandas Series or DataFrame."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(values, (pandas.Series, pandas.DataFrame))


def joined_index(indexes: Sequence[Any]) -> Any:
    """Return a frame without columns whose index joins those of several blocks of rows."""
    pandas = sys.modules["pandas"]
    if all(is_default(index) for index in indexes if len(index)):  # each block was read from its own file
        return pandas.DataFrame(index=range(sum(map(len, indexes))))
    return pandas.DataFrame(index=indexes[0].append(list(indexes[1:])))


def misalignment(names: Sequence[str], arguments: Sequence[Any]) -> str | None:
    """Return a warning if the indexes of two pandas arguments show that they hold different rows."""
    if set(map(type, arguments)) <= PLAIN_TYPES:  # a batch of one row would notice the cost of the rest
        return None
    indexes = [
        (name, values.index) for name, values in zip(names, arguments, strict=True) if has_index(values)
    ]
    for position, (name, index) in enumerate(indexes):
        for first_name, first in indexes[:position]:
            if disagree(first, index):
                return (
                    f"{name} has the index of {first_name} in another order, or has other labels, but rows "
                    f"are paired by position. Pass `{name}.loc[{first_name}.index]` to pair them by index, "
                    f"or `{name}.to_numpy()` if they are in order."
                )
    return None


def disagree(a: Any, b: Any) -> bool:
    """Return whether two indexes of one length label some row differently."""
    if len(a) != len(b) or a.equals(b) or not are_comparable(a, b):
        return False
    if is_default(a):
        return is_permutation(b)
    if is_default(b):
        return is_permutation(a)
    return True


def are_comparable(a: Any, b: Any) -> bool:
    """Return whether two indexes hold the same sort of label, and not, say, dates and row numbers."""
    kinds = {a.dtype.kind, b.dtype.kind}
    return a.nlevels == b.nlevels and (len(kinds) == 1 or kinds <= set("iuf"))


def is_default(index: Any) -> bool:
    """Return whether the index is 0, 1, 2 and so on.

    That is the index of anything made from an array, such as a scaled copy of X. It says nothing about the
    rows, unless the other index has the same labels in another order.
    """
    return is_permutation(index) and index.is_monotonic_increasing


def is_permutation(index: Any) -> bool:
    """Return whether the index holds each of the numbers from 0 to its length less 1."""
    if index.dtype.kind not in "iu" or index.hasnans or index.min() != 0 or index.max() != len(index) - 1:
        return False
    return index.is_unique

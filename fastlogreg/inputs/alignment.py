"""Noticing pandas arguments whose indexes disagree. Rows are always paired by position."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

PLAIN_TYPES = frozenset({np.ndarray, list, type(None)})
# After a shuffle and a reset of one index, a training set's two indexes share its fraction of their labels.
LARGEST_TRAINING_FRACTION = 0.95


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
                    f"are paired by position. If they are in the same order, pass `{name}.to_numpy()`. "
                    f"If the labels say which rows belong together, pass `{name}.loc[{first_name}.index]`."
                )
    return None


def disagree(a: Any, b: Any) -> bool:
    """Return whether two indexes of one length show that their rows are in different places.

    Whole numbers can differ for no such reason. A copy of X that was made from an array, or whose index was
    reset, is numbered 0, 1, 2 and so on while y keeps its labels. Both may then be split into folds.
    """
    if len(a) != len(b) or a.equals(b) or not are_comparable(a, b):
        return False
    if not (are_whole_numbers(a) and are_whole_numbers(b)):
        return True
    if is_default(a) or is_default(b):
        return is_permutation(a) and is_permutation(b)
    if is_renumbering(a.to_numpy(np.int64), b.to_numpy(np.int64)):
        return False
    shared_in_a = a[a.isin(b)]
    shared_in_b = b[b.isin(a)]
    overlap = min(len(shared_in_a), len(shared_in_b)) / len(a)
    each_lost_other_rows = overlap > 0.5 and shared_in_a.equals(shared_in_b)
    return overlap > LARGEST_TRAINING_FRACTION or each_lost_other_rows


def are_whole_numbers(index: Any) -> bool:
    return index.dtype.kind in "iu" and not index.hasnans


def is_renumbering(a: np.ndarray, b: np.ndarray) -> bool:
    """Return whether one array could be the positions of the other's labels in a sorted, filtered table.

    A label then exceeds its position by the number of rows that were dropped before it, which only grows.
    """
    positions, labels = (a, b) if a.max() <= b.max() else (b, a)
    n_dropped = (labels - positions)[np.argsort(positions, kind="stable")]
    return bool(n_dropped[0] >= 0 and (np.diff(n_dropped) >= 0).all())


def are_comparable(a: Any, b: Any) -> bool:
    """Return whether two indexes hold the same sort of label, and not, say, dates and row numbers."""
    kinds = {a.dtype.kind, b.dtype.kind}
    return a.nlevels == b.nlevels and (len(kinds) == 1 or kinds <= set("iuf"))


def is_default(index: Any) -> bool:
    """Return whether the index is 0, 1, 2 and so on."""
    return is_permutation(index) and index.is_monotonic_increasing


def is_permutation(index: Any) -> bool:
    """Return whether the index holds each of the numbers from 0 to its length less 1."""
    return are_whole_numbers(index) and index.min() == 0 and index.max() == len(index) - 1 and index.is_unique

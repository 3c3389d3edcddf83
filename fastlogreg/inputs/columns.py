"""A table's columns, checked and read once: a block of numbers, and codes for the categories."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from numbers import Integral, Real
from typing import Any

import numpy as np

from fastlogreg.inputs.frames import Factors, Kind, Table

Name = str | int  # a column's name, or its position in a table without names
Level = str | int | float | bool | None

_NAMES_IN_MESSAGE = 10


def listing(names: Sequence[Any]) -> str:
    """The first few names, for a message."""
    more = len(names) - _NAMES_IN_MESSAGE
    return ", ".join(map(repr, names[:_NAMES_IN_MESSAGE])) + (f" and {more} more" if more > 0 else "")


def as_level(value: Any) -> Level:
    """One plain value for a category however it is stored, so that 3, 3.0 and np.int8(3) are one level."""
    if value is None or type(value) in (str, int, bool):
        return value
    if isinstance(value, np.bool_):
        return bool(value)
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Real | Decimal) and not math.isinf(number := float(value)):
        return None if math.isnan(number) else int(number) if number.is_integer() else number
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def check_distinct(names: Sequence[Any]) -> None:
    if len(set(names)) < len(names):
        repeated = [name for name, count in Counter(names).items() if count > 1]
        raise ValueError(f"Column names must be distinct, but X repeats {listing(repeated)}.")


def names_of(table: Table) -> list[Name]:
    """The names by which a table's columns will be known."""
    if not table.names:
        raise ValueError(
            f"X has no columns: 0 feature(s) (shape=({table.n_rows}, 0)) while a minimum of 1 is required."
        )
    if table.is_named:
        check_distinct(table.names)
        return [str(name) for name in table.names]
    if any(isinstance(name, str) for name in table.names):
        others = [name for name in table.names if not isinstance(name, str)]
        raise ValueError(
            f"X mixes string column names with {listing(others)}. "
            "Make them all strings, with `X.columns = X.columns.astype(str)`."
        )
    return list(range(len(table.names)))


@dataclass(frozen=True)
class Columns:
    numeric: list[Name]
    numbers: np.ndarray  # rows × numeric columns, NaN in the gaps
    gapped: list[int]  # the columns of `numbers` that have gaps
    factors: dict[Name, Factors]
    text: set[Name]  # the categorical columns that are stored as plain strings


def read_columns(table: Table, positions: dict[Name, int], categorical: set[Name]) -> Columns:
    """Read the columns at these positions: text, categories and those in `categorical` as factors."""
    numeric, factors, text = [], {}, set()
    for (name, position), kind in zip(positions.items(), table.kinds(list(positions.values())), strict=True):
        if kind in (Kind.DATE, Kind.OTHER):
            raise ValueError(
                f"Column {name!r} holds {kind.value}. Drop it, or turn it into numbers or categories."
            )
        if kind is Kind.NUMBER and name not in categorical:
            numeric.append(name)
            continue
        codes, values = table.factorize(position)
        factors[name] = codes, [as_level(value) for value in values]
        if kind is Kind.TEXT:
            text.add(name)
    numbers = table.numbers([positions[name] for name in numeric]) if numeric else np.empty((table.n_rows, 0))
    return Columns(numeric, numbers, _find_gaps(numbers, numeric), factors, text)


def as_trained(columns: Columns, numeric: list[Name]) -> Columns:
    """Move the columns that were numeric in training, but are now stored as factors, among the numbers."""
    if columns.numeric == numeric:
        return columns
    factors, stored = dict(columns.factors), iter(columns.numbers.T)
    numbers = np.empty((len(columns.numbers), len(numeric)), order="F")
    for j, name in enumerate(numeric):
        if name not in factors:
            numbers[:, j] = next(stored)
            continue
        codes, levels = factors.pop(name)
        used = np.bincount(codes, minlength=len(levels)).tolist()
        levels = [level if rows else None for level, rows in zip(levels, used, strict=True)]
        if strings := [level for level in levels if isinstance(level, str)]:
            raise ValueError(f"Column {name!r} held numbers in training, but now holds text: {strings[0]!r}.")
        numbers[:, j] = np.array(levels, dtype=np.float64).take(codes)
    return Columns(numeric, numbers, _find_gaps(numbers, numeric), factors, columns.text)


def _find_gaps(numbers: np.ndarray, names: list[Name]) -> list[int]:
    """The columns that hold NaN. One sum clears all the others; infinity is an error."""
    gapped = []
    for j in np.flatnonzero(~np.isfinite(np.einsum("ij->j", numbers))).tolist():
        if (infinite := np.isinf(numbers[:, j])).any():
            raise ValueError(f"Column {names[j]!r} contains infinity, first at row {infinite.argmax()}.")
        if np.isnan(numbers[:, j]).any():
            gapped.append(j)
    return gapped

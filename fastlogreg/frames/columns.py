"""A table's columns, checked and read once: a block of numbers, and codes for the categories."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from decimal import Context, Decimal
from numbers import Integral, Real
from typing import Any

import numpy as np

from fastlogreg.design.matrix import LARGEST_VALUE, describe_value
from fastlogreg.frames.number_columns import ChunkedColumns, NumberColumns, column_of, float_sums
from fastlogreg.frames.readers.base_table import ArrayTable, Factors, Kind, Table
from fastlogreg.messages import RowError, listing

Name = str | int  # a column's name or integer label, or its position in a table that has neither
Level = str | int | float | Decimal | bool | None

# A block of this many cells is copied sooner than a table could be set up: 8 MB.
_MOST_COPIED_CELLS = 2**20
# So is a column of fewer rows than this. A table that is not tall takes methods that need a copy anyway.
_FEWEST_ROWS_IN_PLACE = 4000
_ROWS_PER_COLUMN_IN_PLACE = 3
_PLAIN_TYPES = frozenset({str, int, bool, type(None)})


def as_level(value: Any) -> Level:
    """Return a category as a plain Python value, so that 3, 3.0 and np.int8(3) are one level."""
    if type(value) in _PLAIN_TYPES:
        return value
    if isinstance(value, np.bool_):
        return bool(value)
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Real | Decimal) and not math.isinf(number := float(value)):
        if math.isnan(number):
            return None
        if isinstance(value, Decimal):
            return _decimal_level(value, number)
        return int(number) if number.is_integer() else number
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def as_levels(values: list[Any]) -> list[Level]:
    """Return `as_level` of each value, which for text and integers is the list itself."""
    return values if set(map(type, values)) <= _PLAIN_TYPES else list(map(as_level, values))


def _decimal_level(value: Decimal, nearest_float: float) -> Level:
    """Return a decimal as the integer or float that has the same digits, or else without trailing zeros."""
    if value == int(value):
        return int(value)
    if value == Decimal(repr(nearest_float)):
        return nearest_float
    return value.normalize(Context(prec=len(value.as_tuple().digits)))


def check_distinct(names: Sequence[Any]) -> None:
    """Raise ValueError if a column name is repeated."""
    if len(set(names)) < len(names):
        repeated = [name for name, count in Counter(names).items() if count > 1]
        raise ValueError(f"Column names must be distinct, but X repeats {listing(repeated)}.")


def names_of(table: Table) -> list[Name]:
    """Return the table's column labels if they are strings or distinct integers, and otherwise positions."""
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
    integers: list[Name] = [label for label in map(as_level, table.names) if isinstance(label, int)]
    return integers if len(set(integers)) == len(table.names) else list(range(len(table.names)))


def labels_of(table: Table) -> list[str]:
    """Return the reprs of a data frame's column labels, if those are not strings."""
    return [] if isinstance(table, ArrayTable) or table.is_named else list(map(repr, table.names))


@dataclass(frozen=True)
class Columns:
    """Holds a table's numeric columns as one block, and its categorical columns as codes and levels."""

    numeric: list[Name]  # the names of the columns of `numbers`
    numbers: Any  # `NumberColumns`, with NaN for missing values; one block unless they were read for a fit
    with_missing: list[int]  # the columns of `numbers` that have missing values
    factors: dict[Name, Factors]  # the categorical columns
    text: set[Name]  # the categorical columns that are stored as plain strings or objects
    # Only a fit needs these two.
    orders: dict[Name, list[Level]] = field(default_factory=dict)  # the declared order of a column's levels
    labels: Sequence[str] = ()  # from `labels_of`


def read_training_columns(table: Table, names: list[Name], categorical: set[Name]) -> Columns:
    """Read all the table's columns, with what only a fit needs to know about them."""
    positions = {name: j for j, name in enumerate(names)}
    columns = read_columns(table, positions, categorical)
    orders = {name: as_levels(table.declared_order(positions[name])) for name in columns.factors}
    return replace(columns, orders=orders, labels=labels_of(table))


def read_columns(
    table: Table,
    positions: dict[Name, int],
    categorical: set[Name],
    rounds_decimals: bool = False,
) -> Columns:
    """Read the columns at these positions. Text, categories and those in `categorical` become factors."""
    numeric = []
    coded = []
    text = set()
    for name, kind in zip(positions, table.kinds(list(positions.values())), strict=True):
        if kind in (Kind.DATE, Kind.OTHER):
            raise ValueError(
                f"Column {name!r} holds {kind.value}. Drop it, or turn it into numbers or categories."
            )
        if kind is Kind.NUMBER and name not in categorical:
            numeric.append(name)
            continue
        coded.append(name)
        if kind is Kind.TEXT:
            text.add(name)
    factors = {}
    found = table.factors([positions[name] for name in coded])
    for name, (codes, values) in zip(coded, found, strict=True):
        if rounds_decimals:
            values = [float(value) if isinstance(value, Decimal) else value for value in values]
        factors[name] = codes, as_levels(values)
    numbers = _read_numbers(table, [positions[name] for name in numeric])
    return Columns(numeric, numbers, _find_missing(numbers, numeric), factors, text)


def _read_numbers(table: Table, positions: list[int]) -> NumberColumns:
    if not positions:
        return np.empty((table.n_rows, 0))
    is_tall = table.n_rows >= max(_FEWEST_ROWS_IN_PLACE, _ROWS_PER_COLUMN_IN_PLACE * len(positions))
    is_large = is_tall and table.n_rows * len(positions) > _MOST_COPIED_CELLS
    if table.is_for_fit and is_large and not table.is_one_block(positions):
        return ChunkedColumns(table.n_rows, [table.chunks(position) for position in positions])
    return table.numbers(positions)


def with_training_types(columns: Columns, numeric: list[Name]) -> Columns:
    """Convert back to numbers any column that was numeric in training but was now read as a factor."""
    if columns.numeric == numeric:
        return columns
    factors = dict(columns.factors)
    stored = (column_of(columns.numbers, j) for j in range(len(columns.numeric)))
    numbers = np.empty((len(columns.numbers), len(numeric)), order="F")
    for j, name in enumerate(numeric):
        if name not in factors:
            numbers[:, j] = next(stored)
            continue
        codes, levels = factors.pop(name)
        used = np.bincount(codes, minlength=len(levels)).tolist()
        levels = [level if rows else None for level, rows in zip(levels, used, strict=True)]
        if strings := [level for level in levels if isinstance(level, str)]:
            raise ValueError(
                f"Column {name!r} held numbers in training, but now holds text: {strings[0]!r}. If it is a "
                f"category, train with Encoder(categorical=[{name!r}])."
            )
        numbers[:, j] = np.array(levels, dtype=np.float64).take(codes)
    return Columns(numeric, numbers, _find_missing(numbers, numeric), factors, columns.text)


def without_numbers(columns: Columns, names: list[Name]) -> tuple[Columns, dict[Name, np.ndarray]]:
    """Return the columns without these numeric ones, and the values of those."""
    numbers = columns.numbers
    taken = {name: column_of(numbers, columns.numeric.index(name)) for name in names}
    kept = [j for j, name in enumerate(columns.numeric) if name not in taken]
    numbers = (
        numbers[:, kept]
        if isinstance(numbers, np.ndarray)
        else replace(numbers, chunks=[numbers.chunks[j] for j in kept])
    )
    with_missing = [new for new, old in enumerate(kept) if old in columns.with_missing]
    return replace(
        columns, numeric=[columns.numeric[j] for j in kept], numbers=numbers, with_missing=with_missing
    ), taken


def _find_missing(numbers: NumberColumns, names: list[Name]) -> list[int]:
    """Return the positions of the columns that hold NaN, and raise ValueError for a value that is too large.

    Only the columns whose sum is NaN or too large need to be searched.
    """
    with_missing = []
    for j in np.flatnonzero(~(np.abs(float_sums(numbers)) <= np.float64(LARGEST_VALUE))).tolist():
        column = column_of(numbers, j)
        if len(rows := np.flatnonzero(np.abs(column) > np.float64(LARGEST_VALUE))):
            cause = describe_value(column[rows[0]]).rstrip(",")
            raise RowError(f"Column {names[j]!r} contains {cause}, first at row ", rows[0])
        if np.isnan(column).any():
            with_missing.append(j)
    return with_missing

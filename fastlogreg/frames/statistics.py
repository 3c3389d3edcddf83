"""The column statistics from which an encoding is learned. They add up, so batches can be counted apart."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastlogreg import kernels
from fastlogreg.design.matrix import NO_WEIGHTS, read_only
from fastlogreg.frames.columns import Columns, Level, Name
from fastlogreg.frames.distribution import Distribution
from fastlogreg.frames.number_columns import column_of, weighted_sums
from fastlogreg.frames.readers.base_table import Factors
from fastlogreg.inputs.arrays import check_weights
from fastlogreg.kernels.tasks import OPERATION, converted, task_count
from fastlogreg.messages import listing

# That many codes stay in cache while they are counted.
_COUNTED_ROWS = 2**16
# Spare counts keep the threads off each other's cache lines.
_COUNTS_APART = 16


@dataclass(frozen=True)
class NumericSums:
    """Holds the sums that give a numeric column's mean, and its count of missing values."""

    weighted_sum: float  # of the values; it may be left at 0 if no mean is needed
    weight: float  # of the rows that have a value
    n_missing: int
    missing_weight: float
    distribution: Distribution | None = None  # only if the column is to have a spline or bins


@dataclass(frozen=True)
class LevelCounts:
    """Holds the total weight and the number of rows of each level of a categorical column."""

    weights: dict[Level, float]
    rows: dict[Level, int]
    is_text: bool
    order: Sequence[Level] = ()  # the declared order of the levels, if there is one

    @property
    def is_all_missing(self) -> bool:
        return all(level is None for level in self.rows)


@dataclass(frozen=True)
class ColumnStatistics:
    """Holds the sums or level counts of each column of a table. Rows of zero weight are left out."""

    columns: dict[Name, NumericSums | LevelCounts]
    n_rows: int
    labels: Sequence[str] = ()  # the reprs of a frame's column labels, if those are not strings

    def __add__(self, other: "ColumnStatistics") -> "ColumnStatistics":
        if unmatched := sorted(self.columns.keys() ^ other.columns.keys(), key=str):
            raise ValueError(
                f"Every batch must have the same columns, but only some have {listing(unmatched)}."
            )
        labels = self.labels or other.labels
        if not (self.n_rows and other.n_rows):  # an empty batch's column types mean nothing
            source = other if other.n_rows else self
            return ColumnStatistics(
                {name: source.columns[name] for name in self.columns}, source.n_rows, labels
            )
        merged = {name: _merge(name, column, other.columns[name]) for name, column in self.columns.items()}
        return ColumnStatistics(merged, self.n_rows + other.n_rows, labels)


def _merge(
    name: Name, a: NumericSums | LevelCounts, b: NumericSums | LevelCounts
) -> NumericSums | LevelCounts:
    """Add one column's statistics from two batches."""
    if isinstance(a, NumericSums) and isinstance(b, NumericSums):
        return NumericSums(
            a.weighted_sum + b.weighted_sum,
            a.weight + b.weight,
            a.n_missing + b.n_missing,
            a.missing_weight + b.missing_weight,
            a.distribution + b.distribution if a.distribution and b.distribution else None,
        )
    a = _as_level_counts(name, a)
    b = _as_level_counts(name, b)
    weights = _add_counts(a.weights, b.weights)
    return LevelCounts(weights, _add_counts(a.rows, b.rows), a.is_text or b.is_text, _common_order(a, b))


def _common_order(a: LevelCounts, b: LevelCounts) -> Sequence[Level]:
    """Return the order of levels that two batches declare, or none if they disagree, as `pd.concat` does."""
    if a.is_all_missing:
        return b.order
    return a.order if b.is_all_missing or a.order == b.order else ()


def _as_level_counts(name: Name, column: NumericSums | LevelCounts) -> LevelCounts:
    """Return the statistics as level counts, which a numeric column has only if it is entirely missing.

    File readers give a text column the type float in a batch where it has no values.
    """
    if isinstance(column, LevelCounts):
        return column
    if column.weight:
        raise ValueError(
            f"Column {name!r} holds numbers in some batches and text in others. Give it one type."
        )
    return LevelCounts({None: column.missing_weight}, {None: column.n_missing}, False)


def _add_counts(a: dict[Level, Any], b: dict[Level, Any]) -> dict[Level, Any]:
    return a | {level: a.get(level, 0) + count for level, count in b.items()}


def compute_statistics(
    columns: Columns, names: list[Name], weights: Any, with_sums: bool
) -> ColumnStatistics:
    """Return the columns' statistics, in the order of `names`. Means need `with_sums`."""
    n_rows = len(columns.numbers)
    weights = check_weights(weights, n_rows)
    if weights is not None:
        n_rows = int(np.count_nonzero(weights))
    by_name: dict[Name, NumericSums | LevelCounts] = {}
    by_name.update(zip(columns.numeric, _numeric_sums(columns, weights, with_sums), strict=True))
    for name, factors in columns.factors.items():
        by_name[name] = count_levels(factors, weights, name in columns.text, columns.orders.get(name, ()))
    return ColumnStatistics({name: by_name[name] for name in names}, n_rows, columns.labels)


def count_levels(
    factors: Factors, weights: np.ndarray | None, is_text: bool, order: Sequence[Level]
) -> LevelCounts:
    """Return the rows and the weight of each level that has any."""
    codes, levels = factors
    rows = count_codes(codes, len(levels), None if weights is None or weights.all() else weights > 0)
    sums = rows.astype(np.float64) if weights is None else count_codes(codes, len(levels), weights)
    rows = rows.astype(np.intp, copy=False)
    used = np.flatnonzero(rows)
    used_levels = [levels[code] for code in used.tolist()]
    row_counts = dict(zip(used_levels, rows[used].tolist(), strict=True))
    if len(row_counts) == len(used_levels):  # as is usual; this is twice as quick as adding them up
        return LevelCounts(
            dict(zip(used_levels, sums[used].tolist(), strict=True)), row_counts, is_text, order
        )
    counts = LevelCounts({}, {}, is_text, order)
    for level, count, weight in zip(levels, rows.tolist(), sums.tolist(), strict=True):
        if count:
            counts.rows[level] = counts.rows.get(level, 0) + count
            counts.weights[level] = counts.weights.get(level, 0.0) + weight
    return counts


def count_codes(codes: np.ndarray, n_levels: int, weights: np.ndarray | None) -> np.ndarray:
    """Return `np.bincount`. That holds the GIL, so threads share the rows through a kernel."""
    step = max(_COUNTED_ROWS, 4 * n_levels)
    n_blocks = min(task_count(2 * OPERATION * len(codes)), len(codes) // step)
    if n_blocks < 2:
        total: Any = np.zeros(n_levels, np.intp)
        for start in range(0, len(codes), step):  # since `np.bincount` first copies the codes to 64 bits
            run = slice(start, start + step)
            total = total + np.bincount(codes[run], None if weights is None else weights[run], n_levels)
        return total
    counts = np.zeros((n_blocks, n_levels + _COUNTS_APART))
    per_row = NO_WEIGHTS if weights is None else read_only(converted(weights, np.float64))
    kernels.table_fields.count_codes(n_blocks, read_only(np.ascontiguousarray(codes)), per_row, counts)
    return counts.sum(axis=0)[:n_levels]


def _numeric_sums(columns: Columns, weights: np.ndarray | None, with_sums: bool) -> list[NumericSums]:
    """Return the sums of each numeric column, skipping its missing values."""
    block = columns.numbers
    weight = float(len(block) if weights is None else weights.sum())
    if not (with_sums or columns.with_missing):
        return [NumericSums(0.0, weight, 0, 0.0)] * block.shape[1]
    if weights is None:
        weights = np.broadcast_to(1.0, len(block))
    totals = weighted_sums(block, weights) if with_sums else np.zeros(block.shape[1])
    sums = [NumericSums(total, weight, 0, 0.0) for total in totals.tolist()]
    for j in columns.with_missing:
        column = column_of(block, j)
        is_missing = np.isnan(column)
        present_weights = weights[~is_missing]
        missing_weights = weights[is_missing]
        sums[j] = NumericSums(
            weighted_sum=float(np.einsum("i,i", column[~is_missing], present_weights)),
            weight=float(present_weights.sum()),
            n_missing=int(np.count_nonzero(missing_weights)),
            missing_weight=float(missing_weights.sum()),
        )
    return sums

"""The argument `by`: a column of X or an array, whose values are matched to the models' keys."""

from datetime import date
from typing import Any

import numpy as np

from fastlogreg.frames.readers.tables import read
from fastlogreg.inputs.alignment import has_index
from fastlogreg.inputs.arrays import check_length, count_rows
from fastlogreg.inputs.containers import is_frame, is_records
from fastlogreg.inputs.labels import encode_labels
from fastlogreg.messages import RowError, listing

# A longer list cannot be meant as the names of columns.
MOST_COLUMNS = 16


def split_off_groups(X: Any, by: Any) -> tuple[Any, Any]:
    """Return X without any columns that `by` names, and each row's key. Several columns make tuples."""
    names = list(by) if isinstance(by, list | tuple) else [by]
    could_be_names = 0 < len(names) <= MOST_COLUMNS and all(isinstance(name, str | int) for name in names)
    if isinstance(by, list | tuple) and len(by) == count_rows(X):
        could_be_names = could_be_names and all(isinstance(name, str) for name in names)
    if not (could_be_names and is_frame(X) and set(names) <= set((table := read(X)).names)):
        if isinstance(by, str | int):
            raise ValueError(
                f"by is {by!r}, which is no column of X. Pass a column's name, or a group for each row."
            )
        if names and isinstance(names[0], tuple):
            return X, np.fromiter(names, object)
        return X, with_time_zone(by)
    if is_records(X):
        rows = X if isinstance(X, list | tuple) else [X]
        others = [{name: value for name, value in row.items() if name not in names} for row in rows]
        columns = [np.fromiter((row.get(name) for row in rows), object) for name in names]
    else:
        import narwhals as nw

        frame = nw.from_native(table.native, eager_only=True)
        others = frame.drop(names).to_native()
        columns = [with_time_zone(frame.get_column(name).to_native()) for name in names]
    return others, columns[0] if len(names) == 1 else as_tuples(columns)


def with_time_zone(values: Any) -> Any:
    """Return times that have a zone as objects, since NumPy's own times would drop it. Leave all else."""
    dtype = getattr(values, "dtype", getattr(values, "type", None))  # of Polars, or of Arrow
    if has_index(values) or not (getattr(dtype, "time_zone", None) or getattr(dtype, "tz", None)):
        return values
    return np.fromiter(values.to_pylist() if hasattr(values, "to_pylist") else values, object)


def as_tuples(columns: list[Any]) -> np.ndarray:
    """Return a tuple for each row, with each distinct one built only once."""
    values, codes = zip(*(encode_labels(column, "by") for column in columns), strict=True)
    sizes = tuple(map(len, values))
    distinct, positions = np.unique(np.ravel_multi_index(codes, sizes), return_inverse=True)
    parts = (
        as_keys(own[found]) for own, found in zip(values, np.unravel_index(distinct, sizes), strict=True)
    )
    return np.fromiter(zip(*parts, strict=True), object)[positions]


def as_keys(values: np.ndarray) -> list[Any]:
    """Return Python's own values, except for times, which could turn into integers."""
    return list(values) if values.dtype.kind in "mM" else values.tolist()


def model_of_each_row(by: Any, n_rows: int, positions: dict[Any, int]) -> np.ndarray:
    """Return the position of each row's key. A group that has no model is refused."""
    groups, codes = encode_labels(by, "by")
    check_length(codes, n_rows, "by")
    found = np.array([positions.get(key, -1) for key in map(plain_key, groups)], np.intp)
    if (is_unseen := found < 0).any():
        unseen = listing(as_keys(groups[is_unseen]))
        raise RowError(
            f"by holds groups that have no model: {unseen}. The first is at row ", is_unseen[codes].argmax()
        )
    return found[codes]


def plain_key(key: Any) -> Any:
    """Return a key in a form that equals the same value from any library, or a time in any unit."""
    if isinstance(key, tuple):
        return tuple(map(plain_key, key))
    if isinstance(key, date) and getattr(key, "tzinfo", None) is None:
        key = key.to_datetime64() if hasattr(key, "to_datetime64") else np.datetime64(key)
    if isinstance(key, np.datetime64):
        return "time", str(np.datetime_as_string(key, "auto"))
    return key.item() if isinstance(key, np.generic) else key

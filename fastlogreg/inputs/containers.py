"""Telling the kinds of container apart, without importing their libraries."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np


def is_frame(X: Any) -> bool:
    """Return whether X is an in-memory data frame or records, without importing anything for other data."""
    if not hasattr(type(X), "columns"):
        return is_records(X)
    from narwhals.dependencies import is_into_dataframe

    return is_into_dataframe(X) or is_record_batch(X)


def is_records(X: Any) -> bool:
    """Return whether X is a dict, which is one row, or a list of dicts."""
    row = X[0] if isinstance(X, (list, tuple)) and X else X
    is_matrix = hasattr(type(row), "shape")  # SciPy's DOK matrix is a dict too
    return type(row) is dict or (not is_matrix and isinstance(row, Mapping))


def is_dask(X: Any) -> bool:
    """Return whether X is a Dask array or data frame, without importing Dask."""
    return type(X) not in (np.ndarray, dict) and hasattr(type(X), "to_delayed")


def refuse_dask(X: Any, subject: str, remedy: str) -> None:
    """Raise ValueError if X is a Dask collection, which NumPy would load whole, without column names."""
    if is_dask(X):
        raise ValueError(f"{subject} needs X in memory, but it is a Dask collection. {remedy}")


def is_record_batch(X: Any) -> bool:
    """Return whether X is an Arrow record batch, which Parquet readers yield and narwhals does not know."""
    return isinstance(X, getattr(sys.modules.get("pyarrow"), "RecordBatch", ()))


def is_masked(values: Any) -> bool:
    """Return whether a NumPy masked array hides a value. NumPy's own test takes pandas' arrays for such."""
    return isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values)


def as_array(values: Any, name: str) -> np.ndarray:
    """Return any container as a NumPy array, in which a missing value is None, NaN or pandas' NA."""
    if hasattr(type(values), "collect"):
        raise ValueError(f"{name} is a lazy {type(values).__name__}. Call its `collect()` first.")
    if is_masked(values):
        return np.where(values.mask, np.array(None), values.data)
    if pyarrow := sys.modules.get("pyarrow"):
        # Arrow's own conversion gives a null in a chunked dictionary column the dictionary's last value.
        if isinstance(values, pyarrow.ChunkedArray) and values.null_count:
            return np.array(values.to_pylist(), object)
        if isinstance(values, pyarrow.Table) and any(column.null_count for column in values.columns):
            return np.column_stack([as_array(column, name) for column in values.columns])
    try:
        return np.asarray(values)
    except ValueError as error:
        raise ValueError(f"The rows of {name} must all have the same length: {error}") from None


def is_missing(value: Any) -> bool:
    """Return whether the value is None, NaN or pandas' NA."""
    equal = value == value  # False for NaN, and pandas' NA for that NA
    return value is None or not (equal is True or equal is np.True_ or isinstance(equal, np.ndarray))

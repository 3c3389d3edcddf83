"""Telling the kinds of container apart, without importing their libraries."""

import sys
from typing import Any

import numpy as np


def is_frame(X: Any) -> bool:
    """Return whether X is an in-memory data frame, without importing anything for an array or matrix."""
    if not hasattr(type(X), "columns"):
        return False
    from narwhals.dependencies import is_into_dataframe

    return is_into_dataframe(X) or is_record_batch(X)


def is_dask(X: Any) -> bool:
    """Return whether X is a Dask array or data frame, without importing Dask."""
    return type(X) is not np.ndarray and hasattr(type(X), "to_delayed")


def refuse_dask(X: Any, subject: str, remedy: str) -> None:
    """Raise ValueError if X is a Dask collection, which NumPy would load whole, without column names."""
    if is_dask(X):
        raise ValueError(f"{subject} needs X in memory, but it is a Dask collection. {remedy}")


def is_record_batch(X: Any) -> bool:
    """Return whether X is an Arrow record batch, which Parquet readers yield and narwhals does not know."""
    return isinstance(X, getattr(sys.modules.get("pyarrow"), "RecordBatch", ()))

"""Copying some rows of whatever container the user gave."""

import sys
from typing import Any

import numpy as np

from fastlogreg.deferred import is_sparse_matrix
from fastlogreg.inputs.containers import as_array, is_frame, is_record_batch


def take_rows(values: Any, rows: np.ndarray) -> Any:
    """Return these rows, by position, of a data frame, a pandas Series, a list or any matrix."""
    if isinstance(values, list | tuple):  # an array would turn numbers that stand beside text into text
        return [values[row] for row in rows.tolist()]
    if is_frame(values):
        return take_frame_rows(values, rows)
    if hasattr(values, "iloc"):
        return values.iloc[rows]
    return values.tocsr()[rows] if is_sparse_matrix(values) else as_array(values, "X")[rows]


def take_frame_rows(X: Any, rows: np.ndarray) -> Any:
    """Return these rows as a frame of the same library."""
    import narwhals as nw

    if getattr(X.columns, "has_duplicates", False):  # pandas allows that, and narwhals does not
        return X.iloc[rows]
    frame = nw.from_native(sys.modules["pyarrow"].table(X) if is_record_batch(X) else X, eager_only=True)
    try:
        return frame[rows].to_native()
    except NotImplementedError:  # Arrow cannot take rows of string views or binary views
        views = [column for column in frame.iter_columns() if not can_take_rows(column)]
        copies = [column.cast(nw.String if column.dtype == nw.String else nw.Binary) for column in views]
        return frame.with_columns(copies)[rows].to_native()


def can_take_rows(column: Any) -> bool:
    """Return whether the library of a narwhals Series can take rows of its type."""
    try:
        column[[0]]
    except NotImplementedError:
        return False
    return True


def take_metadata(params: dict[str, Any], rows: np.ndarray, n_rows: int) -> dict[str, Any]:
    """Return keyword arguments for these rows. A value without an entry for each row is left as it is."""
    return {
        name: take_rows(value, rows) if is_per_row(value, n_rows) else value for name, value in params.items()
    }


def is_per_row(value: Any, n_rows: int) -> bool:
    """Return whether the value is a sequence or an array with this many rows."""
    if hasattr(value, "shape"):
        return tuple(value.shape[:1]) == (n_rows,)
    return hasattr(value, "__len__") and not isinstance(value, str | dict | set) and len(value) == n_rows

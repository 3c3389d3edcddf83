"""Checking X, and the other arrays with an entry for each row."""

from collections.abc import Mapping, Sequence, Sized
from operator import length_hint
from typing import Any

import numpy as np

from fastlogreg.deferred import is_sparse_matrix
from fastlogreg.design.encoded_table import EncodedTable
from fastlogreg.inputs.containers import as_array, is_masked, is_missing, is_records
from fastlogreg.messages import RowError

FLOATS = (np.dtype(np.float64), np.dtype(np.float32))
# Smaller arrays of whole numbers or of float16 are converted, to save compiling kernels for their dtype.
MIN_UNCONVERTED_SIZE = 2**22


class NotANumber(RowError, TypeError):
    """Reports a non-numeric value. It is also a TypeError, because scikit-learn's checks expect one."""


def as_numbers(values: Any, name: str) -> np.ndarray:
    """Return the values as an array of real numbers, converting them only if they are of another kind."""
    if is_masked(values):
        row, *columns = np.argwhere(np.atleast_1d(values.mask))[0].tolist()
        raise RowError(
            f"Input {name} contains a masked value at [", row, "".join(f", {j}" for j in columns) + "]."
        )
    array = as_array(values, name)
    if array.dtype.kind == "c":
        raise ValueError(f"Complex data not supported in {name}.")
    if array.dtype.kind in "mM":
        raise ValueError(f"{name} holds dates or durations: convert them to numbers.")
    if array.dtype.kind in "biuf":
        return array
    try:
        return array.astype(np.float64)
    except (ValueError, TypeError, OverflowError):
        refuse_first_non_number(array, name)
        raise


def refuse_first_non_number(array: np.ndarray, name: str) -> None:
    """Raise `NotANumber` with the position of the first value that cannot be converted to a float."""
    for (row, *columns), value in np.ndenumerate(np.atleast_1d(array)):
        try:
            float(np.nan if value is None else value)
        except (ValueError, TypeError, OverflowError) as error:
            place = f", column {columns[0]}" if columns else ""
            cause = "the value is missing" if is_missing(value) else error
            is_text_in_x = name == "X" and isinstance(value, str)
            hint = " Pass a data frame to use categories." if is_text_in_x else ""
            raise NotANumber(
                f"{name} must hold numbers, but at row ", row, f"{place}: {cause}.{hint}"
            ) from None


def check_matrix(X: Any, keep_coo: bool = False) -> Any:
    """Return X as an array, CSR or CSC of a dtype that kernels read. Its values are checked later."""
    if type(X) is np.ndarray and X.dtype in FLOATS and X.ndim == 2 and X.shape[1]:
        return X  # a one-row prediction is over in microseconds
    if is_sparse_matrix(X):
        check_shape(X.shape)
        return check_sparse(X, keep_coo)
    if isinstance(X, EncodedTable):
        check_shape(X.shape)
        return X
    if is_records(X):
        raise ValueError(
            "X holds rows as dicts, but there are no column names to match them to. Pass an array."
        )
    X = as_numbers(X, "X")
    check_shape(X.shape)
    if X.dtype in FLOATS:
        return X
    if (X.dtype.kind != "f" or X.itemsize == 2) and X.dtype.isnative and X.size >= MIN_UNCONVERTED_SIZE:
        return X.view(np.uint8) if X.dtype.kind == "b" else X
    return X.astype(np.float32 if X.itemsize <= 2 and X.size >= MIN_UNCONVERTED_SIZE else np.float64)


def check_shape(shape: tuple[int, ...]) -> None:
    """Raise ValueError unless the shape has two dimensions and at least one column."""
    if len(shape) != 2:
        raise ValueError(
            f"Expected a 2D array for X, got shape {shape}. Reshape your data with X.reshape(-1, 1) "
            "if it has a single feature, or X.reshape(1, -1) if it is a single row."
        )
    if not shape[1]:
        raise ValueError(f"X has 0 feature(s) (shape={shape}) while a minimum of 1 is required.")


def check_sparse(X: Any, keep_coo: bool) -> Any:
    """Return a sparse X as float CSR or CSC. With `keep_coo`, a float COO matrix is left as it is."""
    if X.dtype.kind == "c":
        raise ValueError("Complex data not supported in X.")
    if X.format == "coo":
        for axis, indices in enumerate((X.row, X.col)):  # SciPy's conversion would write out of bounds
            if len(indices) and not 0 <= indices.min() <= indices.max() < X.shape[axis]:
                entry = np.argmax((indices < 0) | (indices >= X.shape[axis]))
                raise ValueError(
                    f"The sparse matrix X has an index out of range: {indices[entry]} in entry {entry}."
                )
        if keep_coo and X.dtype in FLOATS:
            return X
    if X.format == "bsr":
        X.copy().check_format()  # also guards the conversion; on a copy, as it may change its matrix
    if X.format not in ("csr", "csc"):
        X = X.tocsr()
    if X.dtype in FLOATS:
        return X
    converted = type(X)(X.shape)
    converted.data = X.data.astype(np.float64)
    converted.indices = X.indices
    converted.indptr = X.indptr
    return converted


def count_rows(X: Any, name: str = "X") -> int:
    """Return the number of rows of an array, sparse matrix, table or list."""
    if isinstance(X, list | tuple):
        refuse_ragged(X, name)
        return len(X)
    if isinstance(X, Mapping) and is_records(X):
        if X and all(isinstance(value, list | np.ndarray) for value in X.values()):
            raise ValueError(f"A dict is one row, but {name} holds columns. Make a data frame of them.")
        return 1
    shape = X.shape if hasattr(type(X), "shape") else as_array(X, name).shape
    if not shape:
        raise ValueError(f"{name} must have a row for each sample, but is {X!r}. Reshape your data.")
    return shape[0]


def refuse_ragged(rows: Sequence[Any], name: str) -> None:
    """Raise ValueError naming the first row of a list of lists whose length differs from that of row 0."""
    if rows and isinstance(rows[0], list | tuple) and len(set(map(length_hint, rows))) > 1:
        row = next(i for i, values in enumerate(rows) if length_hint(values) != len(rows[0]))
        raise RowError(f"The rows of {name} must all have the same length, but row ", row, " differs.")


def check_length(array: Sized, n_rows: int, name: str, against: str = "X") -> None:
    """Raise ValueError unless the array has an entry for each row of the argument `against`."""
    if len(array) != n_rows:
        raise ValueError(
            f"Found input variables with inconsistent numbers of samples: "
            f"{against} has {n_rows} rows, {name} has {len(array)} rows."
        )


def per_row(values: Any, n_rows: int, name: str, width: int = 1, against: str = "X") -> np.ndarray:
    """Return finite float64 values, one or `width` for each row. A single number stands for every row."""
    array = as_numbers(values, name).astype(np.float64, copy=False)
    shape = (n_rows,) if width == 1 else (n_rows, width)
    if array.ndim == 0:
        array = np.full(shape, array)
    check_length(array, n_rows, name, against)
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, but has shape {array.shape}.")
    if not np.isfinite(array).all():
        raise RowError(
            f"Input {name} contains NaN or infinity at row ", np.argwhere(~np.isfinite(array))[0, 0]
        )
    return array


def check_weights(
    values: Any, n_rows: int, name: str = "sample_weight", against: str = "X"
) -> np.ndarray | None:
    """Return a finite, non-negative weight for each row, or None if none were given."""
    if values is None:
        return None
    weights = per_row(values, n_rows, name, against=against)
    if weights.min(initial=0) < 0:
        row = np.argmax(weights < 0)
        raise RowError(f"Negative values in data passed to {name}: {weights[row]:g} at row ", row)
    return weights


def check_offsets(values: Any, n_rows: int, n_outputs: int) -> np.ndarray | None:
    """Return finite offsets as outputs × rows, or None if none were given."""
    if values is None:
        return None
    return np.ascontiguousarray(np.atleast_2d(per_row(values, n_rows, "offset", n_outputs).T))

"""Chooses the reader for a data frame, an array or a list of records."""

import sys
from typing import Any

from fastlogreg.frames.readers.arrow_table import ArrowTable
from fastlogreg.frames.readers.base_table import (
    ArrayTable,
    Table,
)
from fastlogreg.frames.readers.narwhals_table import NarwhalsTable
from fastlogreg.frames.readers.pandas_table import PandasTable
from fastlogreg.frames.readers.polars_table import PolarsTable
from fastlogreg.frames.readers.records import RecordTable
from fastlogreg.inputs.containers import is_frame, is_record_batch, is_records, refuse_dask


def read(X: Any) -> Table:
    """Wrap a data frame or a two-dimensional array in the `Table` for its library."""
    if isinstance(X, Table):
        return X
    if is_records(X):
        return RecordTable(X)
    if not is_frame(X):
        refuse_dask(X, "An Encoder", "Pass it straight to the model.")
        return ArrayTable(X)
    from narwhals import dependencies, from_native

    if dependencies.is_narwhals_dataframe(X):
        return read(X.to_native())
    if dependencies.is_pandas_dataframe(X):
        return PandasTable(X, X.columns.tolist())
    if dependencies.is_polars_dataframe(X):
        return PolarsTable(X, X.columns)
    if dependencies.is_pyarrow_table(X):
        return ArrowTable(X, X.column_names)
    if is_record_batch(X):
        return read(sys.modules["pyarrow"].table(X))
    return NarwhalsTable(X, from_native(X, eager_only=True).columns)


def read_for_fit(X: Any) -> Table:
    """Return a table whose numbers are left where they lie."""
    table = read(X)
    table.is_for_fit = True
    return table

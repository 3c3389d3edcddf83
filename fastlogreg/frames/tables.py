"""Reading the columns of data frames: through narwhals, or by a library's own route where that is faster.

Each gain below is for that step alone against `NarwhalsTable`, on six numeric and two categorical columns.
"""

import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from fastlogreg.caching import cached_property
from fastlogreg.frames.base_table import (
    KIND_OF_DTYPE,
    ArrayTable,
    Factors,
    Kind,
    Table,
    factorize_objects,
    kind_of_types,
)
from fastlogreg.frames.records import RecordTable
from fastlogreg.inputs.containers import is_frame, is_record_batch, is_records, refuse_dask

# pandas' sparse columns are read as dense ones, up to 2 GB of them.
_MAX_DENSIFIED_CELLS = 2**28
# Below this many rows, a Python loop finds a column's levels before a library has planned its queries.
_MIN_QUERY_ROWS = 2000
# A chunk of this many cells stays in cache.
CHUNK_CELLS = 500_000
# A chunk of fewer rows would not repay a copy for each column.
_MIN_CHUNK_ROWS = 4000
# Slicing a pandas frame into this many chunks takes less time than making a Series of each column.
_FEW_CHUNKS = 5
# pandas reads this many single cells in the time that it takes to list a frame's dtypes and convert it.
_FEW_CELLS = 32
# It reads this many in the time that it takes to make a Series of a column.
_CELLS_PER_SERIES = 8


def read(X: Any) -> Table:
    """Wrap a data frame or a two-dimensional array in the `Table` for its library."""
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


class NarwhalsTable(Table):
    """Reads any data frame that narwhals knows."""

    @cached_property
    def _frame(self) -> Any:
        import narwhals as nw

        return nw.from_native(self.native, eager_only=True)

    @cached_property
    def _dtypes(self) -> list[Any]:
        return self._frame.schema.dtypes()

    def _column(self, position: int) -> Any:
        return self._frame.get_column(self.names[position])

    def _values(self, position: int) -> list[Any]:
        """Return a column as Python values, with None for missing ones."""
        column = self._column(position)
        pairs = zip(column.to_list(), column.is_null().to_list(), strict=True)
        return [None if is_null else value for value, is_null in pairs]

    def _floats(self, position: int) -> np.ndarray:
        """Return a numeric column as floats, with NaN for missing values."""
        import narwhals as nw

        return self._column(position).cast(nw.Float64).to_numpy()

    def _are_float32(self, positions: Sequence[int]) -> bool:
        import narwhals as nw

        return all(isinstance(self._dtypes[j], nw.Float32) for j in positions)

    def kinds(self, positions: Sequence[int]) -> list[Kind]:
        import narwhals as nw

        def kind(dtype: Any, position: int) -> Kind:
            if dtype.is_numeric() or isinstance(dtype, nw.Boolean):
                return Kind.NUMBER
            if isinstance(dtype, nw.String | nw.Binary):
                return Kind.TEXT
            if isinstance(dtype, nw.Categorical | nw.Enum):
                return Kind.CATEGORY
            if dtype.is_temporal():
                return Kind.DATE
            return kind_of_types(set(map(type, self._values(position))))

        return [kind(self._dtypes[j], j) for j in positions]

    def numbers(self, positions: Sequence[int]) -> np.ndarray:
        dtype = np.float32 if self._are_float32(positions) else np.float64
        block = np.empty((self.n_rows, len(positions)), dtype, order="F")
        for j, position in enumerate(positions):
            block[:, j] = self._floats(position)
        return block

    def row_chunks(self, positions: Sequence[int]) -> Iterable[np.ndarray]:
        return _stack_in_chunks([self._floats(j) for j in positions])

    def factorize(self, position: int) -> Factors:
        import narwhals as nw

        if self.n_rows < _MIN_QUERY_ROWS or isinstance(self._dtypes[position], nw.Object | nw.Unknown):
            return factorize_objects(self._values(position))
        return self._factorize_by_query(position)

    def _factorize_by_query(self, position: int) -> Factors:
        import narwhals as nw

        column = self._column(position)
        values = column.drop_nulls().unique().to_list()
        if not values:
            return np.zeros(self.n_rows, np.intp), [None]
        codes = column.replace_strict(values, range(1, len(values) + 1), default=0, return_dtype=nw.Int64)
        return codes.to_numpy(), [None, *values]

    def declared_order(self, position: int) -> list[Any]:
        import narwhals as nw

        dtype = self._dtypes[position]
        return list(dtype.categories) if isinstance(dtype, nw.Enum) else []

    def rows(self, positions: Sequence[int]) -> Iterable[Sequence[Any]]:
        return zip(*map(self._values, positions), strict=True)


class PolarsTable(NarwhalsTable):
    """Reads a Polars frame."""

    def _values(self, position: int) -> list[Any]:
        # One row is read 4 times as fast.
        return self.native.to_series(position).to_list()

    def _floats(self, position: int) -> np.ndarray:
        # 200 rows are read 2.5 times as fast.
        return self.native.to_series(position).cast(float).to_numpy()

    def numbers(self, positions: Sequence[int]) -> np.ndarray:
        # Columns that lie side by side in memory, as those made from an array do, are not copied.
        import polars as pl

        dtype = pl.Float32 if self._are_float32(positions) else pl.Float64
        return pl.DataFrame([self.native.to_series(j).cast(dtype) for j in positions]).to_numpy()

    def _factorize_by_query(self, position: int) -> Factors:
        # Keeping the levels out of Python is 1.1 to 1.3 times as fast on 300,000 rows.
        column = self.native.to_series(position)
        values = column.unique().drop_nulls()
        if not len(values):
            return np.zeros(self.n_rows, np.intp), [None]
        value_codes = np.arange(1, len(values) + 1)
        codes = column.to_physical().replace_strict(values.to_physical(), value_codes, default=0)
        return codes.to_numpy(), [None, *values.to_list()]


class ArrowTable(NarwhalsTable):
    """Reads an Arrow table."""

    def _values(self, position: int) -> list[Any]:
        # One row is read 4 times as fast.
        return self.native.column(position).to_pylist()

    def _floats(self, position: int) -> np.ndarray:
        # 200 rows are read 3 times as fast.
        column = self.native.column(position)
        if not sys.modules["pyarrow"].types.is_floating(column.type):
            column = column.cast("float64", safe=False)
        return column.to_numpy()

    def factorize(self, position: int) -> Factors:
        # On 300,000 rows, this is 1.7 times as fast for text, and 13 times for a dictionary.
        return _factorize_arrow(self.native.column(position))

    def declared_order(self, position: int) -> list[Any]:
        # narwhals does not say whether a dictionary is ordered.
        return _dictionary_order(self.native.column(position))


class PandasTable(Table):
    """Reads a pandas frame without narwhals, which would copy a block of floats and refuse repeated labels.

    On 300,000 rows, text is 10 times as fast, and categories 150 times.
    """

    @cached_property
    def _dtypes(self) -> list[Any]:
        return self.native.dtypes.tolist()

    @cached_property
    def _has_plain_labels(self) -> bool:
        """This is True if each label selects just its own column."""
        return self.is_named and self.native.columns.is_unique

    def _series(self, position: int) -> Any:
        # Selecting by label is twice as fast.
        return self.native[self.names[position]] if self._has_plain_labels else self.native.iloc[:, position]

    def kinds(self, positions: Sequence[int]) -> list[Kind]:
        return [KIND_OF_DTYPE.get(self._dtypes[j].kind) or self._object_kind(j) for j in positions]

    def _object_kind(self, position: int) -> Kind:
        import pandas as pd

        dtype = self._dtypes[position]
        if isinstance(dtype, pd.CategoricalDtype) or str(dtype).startswith("dictionary"):
            return Kind.CATEGORY
        if isinstance(dtype, pd.PeriodDtype):
            return Kind.DATE
        if isinstance(dtype, pd.StringDtype):
            return Kind.TEXT
        column = self._series(position)
        if pd.api.types.infer_dtype(column) == "string":
            return Kind.TEXT
        return kind_of_types(set(map(type, column.dropna().tolist())))

    def numbers(self, positions: Sequence[int]) -> np.ndarray:
        frame = self.native if positions == list(range(len(self.names))) else self.native.iloc[:, positions]
        dtypes = {self._dtypes[j] for j in positions}
        if all(isinstance(dtype, np.dtype) and dtype.kind != "O" for dtype in dtypes):
            return frame.to_numpy(np.float32 if dtypes == {np.dtype(np.float32)} else np.float64)
        n_sparse = sum(str(self._dtypes[j]).startswith("Sparse") for j in positions)
        if n_sparse * self.n_rows > _MAX_DENSIFIED_CELLS:
            raise ValueError(
                f"X has {n_sparse:,} sparse columns of {self.n_rows:,} rows, too many to make dense. "
                "Pass the columns that they were made from, or the matrix `X.sparse.to_coo()`."
            )
        block = np.empty(frame.shape, order="F")
        for j, (_, column) in enumerate(frame.items()):
            block[:, j] = column.to_numpy(np.float64, na_value=np.nan)
        return block

    def row_chunks(self, positions: Sequence[int]) -> Iterable[np.ndarray]:
        dtypes = {self._dtypes[j] for j in positions}
        if not all(isinstance(dtype, np.dtype) and dtype.kind != "O" for dtype in dtypes):
            return super().row_chunks(positions)
        first_row = PandasTable(self.native.iloc[:1], self.names).numbers(positions)
        if np.may_share_memory(
            first_row, self._series(positions[0]).to_numpy()
        ):  # they are one block already
            return super().row_chunks(positions)
        step = _chunk_rows(len(positions))
        if self.n_rows <= _FEW_CHUNKS * step and positions == list(range(len(self.names))):
            return (self.native.iloc[i : i + step].to_numpy(np.float64) for i in range(0, self.n_rows, step))
        return _stack_in_chunks([self._series(j).to_numpy() for j in positions])

    def factorize(self, position: int) -> Factors:
        series = self._series(position)
        column = series.array
        if column.dtype.name == "category" and len(column.categories) <= self.n_rows:
            return np.add(column.codes, 1, dtype=np.intp), [None, *column.categories.tolist()]
        if hasattr(column.dtype, "pyarrow_dtype"):
            return _factorize_arrow(column.__arrow_array__())
        codes, values = series.factorize()
        return codes + 1, [None, *values.tolist()]

    def declared_order(self, position: int) -> list[Any]:
        dtype = self._dtypes[position]
        if hasattr(dtype, "pyarrow_dtype"):
            return _dictionary_order(self._series(position).array.__arrow_array__())
        if dtype.name != "category":
            return []
        # pandas sorts the categories that it infers, and as text "(140, 300]" comes before "(30, 90]".
        if dtype.ordered or not dtype.categories.is_monotonic_increasing:
            return dtype.categories.tolist()
        return []

    def rows(self, positions: Sequence[int]) -> Iterable[Sequence[Any]]:
        # `iloc[i]` would convert a row to one dtype, and so round large integers that lie beside floats.
        if self.n_rows * len(positions) > _FEW_CELLS and self._converts_quickly(positions):
            return self.native.to_numpy(object)[:, positions].tolist()
        if self.n_rows <= _CELLS_PER_SERIES:
            cells = self.native.iat
            return [[cells[i, j] for j in positions] for i in range(self.n_rows)]
        columns = [self._series(j).array for j in positions]
        return [[column[i] for column in columns] for i in range(self.n_rows)]

    def _converts_quickly(self, positions: Sequence[int]) -> bool:
        """Return whether these are most of the columns, and the frame has only NumPy's dtypes and text.

        Converting a categorical to objects would convert all its categories, however few the rows.
        """
        kinds = np.dtype, sys.modules["pandas"].StringDtype
        return 2 * len(positions) > len(self.names) and all(
            isinstance(dtype, kinds) for dtype in self._dtypes
        )


def _chunk_rows(n_columns: int) -> int:
    """Return the number of rows in a chunk of this width."""
    return max(_MIN_CHUNK_ROWS, CHUNK_CELLS // n_columns)


def _stack_in_chunks(columns: list[np.ndarray]) -> Iterator[np.ndarray]:
    """Yield the columns side by side, a chunk of rows at a time, in one reused buffer."""
    n_rows = len(columns[0])
    step = _chunk_rows(len(columns))
    block = np.empty((len(columns), min(step, n_rows)))
    for start in range(0, n_rows, step):
        parts = [column[start : start + step] for column in columns]
        yield np.stack(parts, out=block[:, : len(parts[0])]).T


def _factorize_arrow(column: Any) -> Factors:
    """Return a chunked Arrow column as codes and values."""
    import pyarrow as pa

    if not len(column):  # Arrow cannot combine zero chunks of every type
        return np.zeros(0, np.intp), [None]
    chunks = column.dictionary_encode().chunks
    dictionaries = [chunk.dictionary for chunk in chunks]
    indices = [chunk.indices for chunk in chunks]
    dictionary = dictionaries[0]
    if not _are_equal(dictionaries):
        # Arrow's own unification refuses nulls, and more values than the chunks' index type can count.
        merged = pa.chunked_array(dictionaries).dictionary_encode().combine_chunks()
        dictionary = merged.dictionary
        starts = accumulate(map(len, dictionaries[:-1]), initial=0)
        indices = [merged.indices[start:].take(own) for own, start in zip(indices, starts, strict=True)]
    codes = pa.concat_arrays(indices).cast("int64").fill_null(-1).to_numpy()
    return codes + 1, [None, *dictionary.to_pylist()]


def _are_equal(arrays: list[Any]) -> bool:
    """Return whether these Arrow arrays all hold the same values."""
    return all(map(arrays[0].equals, arrays[1:]))


def _dictionary_order(column: Any) -> list[Any]:
    """Return the values of an Arrow dictionary that is marked as ordered, and the same in every chunk.

    Any other dictionary may list its values in the order in which they happened to appear.
    """
    if not getattr(column.type, "ordered", False):
        return []
    dictionaries = [chunk.dictionary for chunk in column.chunks if chunk.null_count < len(chunk)]
    return dictionaries[0].to_pylist() if dictionaries and _are_equal(dictionaries) else []

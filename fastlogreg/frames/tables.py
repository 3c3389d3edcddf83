"""Reading the columns of pandas, Polars and Arrow tables, each by its library's fastest route."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import scipy.sparse as sp

from fastlogreg.inputs.containers import is_frame, is_record_batch, refuse_dask

# A categorical column: each row's index into a list of values. As read from a table, the list starts with
# None, for missing values, and may hold repeated or unused values.
Factors = tuple[np.ndarray, list[Any]]
# pandas' sparse columns are read as dense ones, up to 2 GB of them.
_MAX_DENSIFIED_CELLS = 2**28
# Below this many rows, a Python loop finds a column's levels before Polars has planned its queries.
_MIN_POLARS_QUERY_ROWS = 2000
# A chunk of this many cells stays in cache.
CHUNK_CELLS = 500_000
# A chunk of fewer rows would not repay a copy for each column.
_MIN_CHUNK_ROWS = 4000


class Kind(Enum):
    """Says what a column holds. The values are worded for messages."""

    NUMBER = "numbers"
    TEXT = "text"
    CATEGORY = "categories"
    DATE = "dates or times"
    OTHER = "values that are neither numbers nor text"


def read(X: Any) -> "Table":
    """Wrap a data frame or a two-dimensional array in the `Table` for its library."""
    if not is_frame(X):
        refuse_dask(X, "An Encoder", "Pass it straight to the model.")
        return ArrayTable(X)
    from narwhals import dependencies, from_native

    if dependencies.is_pandas_dataframe(X):
        return PandasTable(X)
    if dependencies.is_polars_dataframe(X):
        return PolarsTable(X)
    if is_record_batch(X):
        return ArrowTable(sys.modules["pyarrow"].table(X))
    return ArrowTable(X if dependencies.is_pyarrow_table(X) else from_native(X, eager_only=True).to_arrow())


class Table(ABC):
    """Gives access to columns by position, whatever library holds them."""

    def __init__(self, native: Any, names: list[Any]) -> None:
        self.native = native
        self.names = names
        self.n_rows = len(native)

    @property
    def is_named(self) -> bool:
        """This is True if every column name is a string, which is scikit-learn's rule."""
        return all(isinstance(name, str) for name in self.names)

    @abstractmethod
    def kinds(self, positions: Sequence[int]) -> list[Kind]:
        """Return what each of these columns holds."""

    @abstractmethod
    def numbers(self, positions: Sequence[int]) -> np.ndarray:
        """Return these columns as one float block, with NaN for missing values. It may be a view."""

    def row_chunks(self, positions: Sequence[int]) -> Iterable[np.ndarray]:
        """Return `numbers` in chunks of rows, if that saves a full copy. Each may overwrite the last."""
        return [self.numbers(positions)]

    @abstractmethod
    def factorize(self, position: int) -> Factors:
        """Return the column as codes and the values that they stand for."""

    @abstractmethod
    def rows(self, positions: Sequence[int]) -> Iterable[Sequence[Any]]:
        """Return these columns as rows of Python values, which is quickest for very few rows."""


def _stack_in_chunks(columns: list[np.ndarray]) -> Iterator[np.ndarray]:
    """Yield the columns side by side, a chunk of rows at a time, in one reused buffer."""
    n_rows = len(columns[0])
    step = max(_MIN_CHUNK_ROWS, CHUNK_CELLS // len(columns))
    block = np.empty((len(columns), min(step, n_rows)))
    for start in range(0, n_rows, step):
        parts = [column[start : start + step] for column in columns]
        yield np.stack(parts, out=block[:, : len(parts[0])]).T


def _kind_of_objects(values: Iterable[Any]) -> Kind:
    """Return the kind of a column of Python objects, judged by their types."""
    types = set(map(type, values)) - {type(None)}
    if any(issubclass(t, date | time | timedelta | np.datetime64 | np.timedelta64) for t in types):
        return Kind.DATE
    others = [t for t in types if not issubclass(t, Real | Decimal | np.bool_)]
    if not others:
        return Kind.NUMBER
    return Kind.TEXT if all(issubclass(t, str | bytes) for t in others) else Kind.OTHER


def _factorize_objects(values: list[Any]) -> Factors:
    """Return Python objects as codes and distinct values, with NaN counted as None."""
    seen: dict[Any, int] = {None: 0}
    codes = [seen.setdefault(v if v == v else None, len(seen)) for v in values]
    return np.array(codes, dtype=np.intp), list(seen)


_KIND_OF_DTYPE = (
    dict.fromkeys("biuf", Kind.NUMBER) | dict.fromkeys("SUT", Kind.TEXT) | dict.fromkeys("Mm", Kind.DATE)
)


class ArrayTable(Table):
    def __init__(self, X: Any) -> None:
        if sp.issparse(X):
            raise ValueError("An Encoder does not read sparse matrices. Pass them straight to the model.")
        array = np.array(X, dtype=object) if isinstance(X, list | tuple) else np.asarray(X)
        if array.ndim != 2:
            raise ValueError(
                f"Expected an in-memory data frame or a 2-D array, got {type(X).__name__} with "
                f"{array.ndim} dimension(s). Reshape your data, or collect it if it is lazy."
            )
        if array.dtype.kind == "c":
            raise ValueError("Complex data not supported in X.")
        super().__init__(array, list(range(array.shape[1])))

    def kinds(self, positions: Sequence[int]) -> list[Kind]:
        if self.native.dtype == object:
            return [_kind_of_objects(self.native[:, j]) for j in positions]
        return [_KIND_OF_DTYPE.get(self.native.dtype.kind, Kind.OTHER)] * len(positions)

    def numbers(self, positions: Sequence[int]) -> np.ndarray:
        block = self.native if positions == self.names else self.native[:, positions]
        return block if block.dtype == np.float32 else block.astype(np.float64, copy=False)

    def factorize(self, position: int) -> Factors:
        return _factorize_objects(self.native[:, position].tolist())

    def rows(self, positions: Sequence[int]) -> Iterable[Sequence[Any]]:
        return self.native[:, positions].tolist()


class PandasTable(Table):
    def __init__(self, frame: Any) -> None:
        super().__init__(frame, frame.columns.tolist())

    @cached_property
    def _dtypes(self) -> list[Any]:
        return self.native.dtypes.tolist()

    def kinds(self, positions: Sequence[int]) -> list[Kind]:
        return [_KIND_OF_DTYPE.get(self._dtypes[j].kind) or self._object_kind(j) for j in positions]

    def _object_kind(self, position: int) -> Kind:
        import pandas as pd

        dtype = self._dtypes[position]
        if isinstance(dtype, pd.CategoricalDtype) or str(dtype).startswith("dictionary"):
            return Kind.CATEGORY
        if isinstance(dtype, pd.PeriodDtype):
            return Kind.DATE
        if isinstance(dtype, pd.StringDtype):
            return Kind.TEXT
        column = self.native.iloc[:, position]
        if pd.api.types.infer_dtype(column) == "string":
            return Kind.TEXT
        return _kind_of_objects(column.dropna().tolist())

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
        columns = [self.native._get_column_array(j) for j in positions]
        if all(type(column) is np.ndarray and column.dtype != object for column in columns):
            first_row = type(self)(self.native.iloc[:1]).numbers(positions)
            if not np.may_share_memory(first_row, columns[0]):  # otherwise they are one block already
                return _stack_in_chunks(columns)
        return super().row_chunks(positions)

    def factorize(self, position: int) -> Factors:
        column = self.native._get_column_array(position)
        if column.dtype.name == "category" and len(column.categories) <= self.n_rows:
            return np.add(column.codes, 1, dtype=np.intp), [None, *column.categories.tolist()]
        codes, values = self.native.iloc[:, position].factorize()
        return codes + 1, [None, *values.tolist()]

    def rows(self, positions: Sequence[int]) -> Iterable[Sequence[Any]]:
        # Every public route builds a Series or an object block, which takes 4 to 7 times as long for one row.
        columns = [self.native._get_column_array(j) for j in positions]
        return [[column[i] for column in columns] for i in range(self.n_rows)]


class _TypedTable(Table):
    """Reads the kinds of its columns from the table's schema."""

    def kinds(self, positions: Sequence[int]) -> list[Kind]:
        import narwhals as nw

        def kind(dtype: Any, position: int) -> Kind:
            if dtype.is_numeric() or dtype == nw.Boolean:
                return Kind.NUMBER
            if dtype.is_temporal():
                return Kind.DATE
            if dtype == nw.String or dtype == nw.Binary:
                return Kind.TEXT
            if dtype == nw.Categorical or dtype == nw.Enum:
                return Kind.CATEGORY
            return _kind_of_objects(value for (value,) in self.rows([position]))

        dtypes = nw.from_native(self.native).schema.dtypes()
        return [kind(dtypes[j], j) for j in positions]


class PolarsTable(_TypedTable):
    def __init__(self, frame: Any) -> None:
        super().__init__(frame, frame.columns)

    def numbers(self, positions: Sequence[int]) -> np.ndarray:
        import polars as pl

        columns = [self.native.to_series(j) for j in positions]
        dtype = pl.Float32 if all(column.dtype == pl.Float32 for column in columns) else pl.Float64
        return pl.DataFrame([column.cast(dtype) for column in columns]).to_numpy()

    def row_chunks(self, positions: Sequence[int]) -> Iterable[np.ndarray]:
        return _stack_in_chunks([self.native.to_series(j).cast(float).to_numpy() for j in positions])

    def factorize(self, position: int) -> Factors:
        column = self.native.to_series(position)
        if self.n_rows < _MIN_POLARS_QUERY_ROWS:
            return _factorize_objects(column.to_list())
        values = column.unique().drop_nulls()
        if not len(values):
            return np.zeros(self.n_rows, np.intp), [None]
        value_codes = np.arange(1, len(values) + 1)
        codes = column.to_physical().replace_strict(values.to_physical(), value_codes, default=0)
        return codes.to_numpy(), [None, *values.to_list()]

    def rows(self, positions: Sequence[int]) -> Iterable[Sequence[Any]]:
        return zip(*(self.native.to_series(j).to_list() for j in positions), strict=True)


class ArrowTable(_TypedTable):
    def __init__(self, table: Any) -> None:
        super().__init__(table, table.column_names)

    def numbers(self, positions: Sequence[int]) -> np.ndarray:
        columns = [self.native.column(j) for j in positions]
        dtype = "float32" if all(column.type == "float32" for column in columns) else "float64"
        block = np.empty((self.n_rows, len(columns)), dtype, order="F")
        for j, column in enumerate(columns):
            block[:, j] = column.cast(dtype, safe=False).to_numpy()
        return block

    def row_chunks(self, positions: Sequence[int]) -> Iterable[np.ndarray]:
        columns = [self.native.column(j).cast("float64", safe=False).to_numpy() for j in positions]
        return _stack_in_chunks(columns)

    def factorize(self, position: int) -> Factors:
        if not self.n_rows:  # Arrow cannot combine zero chunks of every type
            return np.zeros(0, np.intp), [None]
        column = self.native.column(position).dictionary_encode().combine_chunks()
        codes = column.indices.cast("int64").fill_null(-1).to_numpy()
        return codes + 1, [None, *column.dictionary.to_pylist()]

    def rows(self, positions: Sequence[int]) -> Iterable[Sequence[Any]]:
        return zip(*(self.native.column(j).to_pylist() for j in positions), strict=True)

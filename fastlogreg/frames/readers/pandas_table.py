"""The reader for pandas."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from fastlogreg.caching import cached_property
from fastlogreg.frames.readers.arrow_table import arrow_chunks, dictionary_order, factorize_arrow
from fastlogreg.frames.readers.base_table import (
    KIND_OF_DTYPE,
    Factors,
    Kind,
    Table,
    as_chunk,
    chunk_rows,
    counted_from_one,
    kind_of_types,
    stack_in_chunks,
)

# pandas' sparse columns are read as dense ones, up to 2 GB of them.
_MAX_DENSIFIED_CELLS = 2**28
# Slicing a pandas frame into this many chunks takes less time than making a Series of each column.
_FEW_CHUNKS = 5
# pandas reads this many single cells in the time that it takes to list a frame's dtypes and convert it.
_FEW_CELLS = 32
# It reads this many in the time that it takes to make a Series of a column.
_CELLS_PER_SERIES = 8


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

    def is_one_block(self, positions: Sequence[int]) -> bool:
        dtypes = {self._dtypes[j] for j in positions}
        if any(str(dtype).startswith("Sparse") for dtype in dtypes):  # `numbers` limits their size
            return True
        if dtypes not in ({np.dtype(np.float64)}, {np.dtype(np.float32)}):
            return False
        first_row = PandasTable(self.native.iloc[:1], self.names).numbers(positions)
        return np.may_share_memory(first_row, self._series(positions[0]).to_numpy())

    def chunks(self, position: int) -> list[np.ndarray]:
        column = self._series(position)
        if hasattr(column.dtype, "pyarrow_dtype"):
            return arrow_chunks(column.array.__arrow_array__())
        dtype = getattr(column.dtype, "numpy_dtype", column.dtype)  # of a nullable column's values
        if dtype.kind == "O" or (dtype is not column.dtype and column.hasnans):
            return [column.to_numpy(np.float64, na_value=np.nan)]
        return [as_chunk(column.to_numpy(dtype))]

    def row_chunks(self, positions: Sequence[int]) -> Iterable[np.ndarray]:
        dtypes = {self._dtypes[j] for j in positions}
        if not all(isinstance(dtype, np.dtype) and dtype.kind != "O" for dtype in dtypes):
            return super().row_chunks(positions)
        if self.is_one_block(positions):
            return super().row_chunks(positions)
        step = chunk_rows(len(positions))
        if self.n_rows <= _FEW_CHUNKS * step and positions == list(range(len(self.names))):
            return (self.native.iloc[i : i + step].to_numpy(np.float64) for i in range(0, self.n_rows, step))
        return stack_in_chunks([self._series(j).to_numpy() for j in positions])

    def factorize(self, position: int) -> Factors:
        series = self._series(position)
        column = series.array
        if column.dtype.name == "category" and len(column.categories) <= self.n_rows:
            return counted_from_one(column.codes, len(column.categories)), [
                None,
                *column.categories.tolist(),
            ]
        if hasattr(column.dtype, "pyarrow_dtype") or getattr(column.dtype, "storage", "") == "pyarrow":
            return factorize_arrow(column.__arrow_array__())
        codes, values = series.factorize()
        return counted_from_one(codes, len(values)), [None, *values.tolist()]

    def declared_order(self, position: int) -> list[Any]:
        dtype = self._dtypes[position]
        if hasattr(dtype, "pyarrow_dtype"):
            return dictionary_order(self._series(position).array.__arrow_array__())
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

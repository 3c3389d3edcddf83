"""The reader for any data frame. A library has its own only for the steps where that is faster."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from fastlogreg.caching import cached_property
from fastlogreg.frames.readers.base_table import (
    Factors,
    Kind,
    Table,
    factorize_objects,
    kind_of_types,
    stack_in_chunks,
)

# Below this many rows, a Python loop finds a column's levels before a library has planned its queries.
_MIN_QUERY_ROWS = 2000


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
        return stack_in_chunks([self._floats(j) for j in positions])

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

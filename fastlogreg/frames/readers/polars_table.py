"""The reader for Polars.

Each gain below is for that step alone against `NarwhalsTable`.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fastlogreg.frames.readers.base_table import (
    Factors,
    as_chunk,
    counted_from_one,
)
from fastlogreg.frames.readers.narwhals_table import NarwhalsTable

# Listing a category takes as long as finding the distinct codes of this many rows.
ROWS_PER_CODE = 100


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

    def is_one_block(self, positions: Sequence[int]) -> bool:
        try:
            return self.native[:, positions].to_numpy(allow_copy=False).dtype.char in "fd"
        except RuntimeError:
            return False

    def chunks(self, position: int) -> list[np.ndarray]:
        column = self.native.to_series(position)
        if column.dtype.is_decimal() or str(column.dtype).endswith("128") or column.dtype.is_object():
            return super().chunks(position)
        return [
            as_chunk((chunk.cast(float) if chunk.has_nulls() else chunk).to_numpy())
            for chunk in column.get_chunks()
        ]

    def _factorize_by_query(self, position: int) -> Factors:
        # On 2 million rows, this is 2.7 times as fast for text, and over 20 times for categories.
        import polars as pl

        column = self.native.to_series(position)
        if column.dtype == pl.String and hasattr(pl, "Categories"):  # which Polars has had since 1.32
            categories = pl.Categories.random()  # of its own, so that the user's are left alone
            column = column.cast(pl.Categorical(categories))
            return _factorize_polars(column, categories.to_series().to_list())
        if column.dtype == pl.Enum and len(column.dtype.categories) <= self.n_rows:
            return _factorize_polars(column, column.dtype.categories.to_list())
        if column.dtype not in (pl.Categorical, pl.Enum):
            return super()._factorize_by_query(position)
        # Its categories may be shared with other columns. Unless they are few, only those in use are listed.
        n_codes = (column.to_physical().max() or 0) + 1
        if (
            column.dtype == pl.Categorical
            and hasattr(pl, "Categories")
            and ROWS_PER_CODE * n_codes < self.n_rows
        ):
            return _factorize_polars(column, column.dtype.categories.to_series()[:n_codes].to_list())
        values = column.unique().drop_nulls()
        used = values.to_physical().to_numpy()
        null_code = int(used.max(initial=0)) + 1
        lookup = np.zeros(null_code + 1, np.min_scalar_type(len(used) + 1))
        lookup[used] = np.arange(1, len(used) + 1)
        return lookup[column.to_physical().cast(pl.UInt32).fill_null(null_code).to_numpy()], [
            None,
            *values.to_list(),
        ]


def _factorize_polars(column: Any, values: list[str]) -> Factors:
    """Return a Polars column whose physical values are positions among `values`."""
    codes = column.to_physical()
    if codes.has_nulls():
        codes = codes.cast(int).fill_null(-1)
    return counted_from_one(codes.to_numpy(), len(values)), [None, *values]

"""Reading a dict, or a list of dicts, as a table. It needs no data frame library."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from fastlogreg.frames.readers.base_table import ArrayTable, Factors, Kind, Table
from fastlogreg.messages import RowError


class RecordTable(Table):
    """Each key of any row is a column. Only a column that is read must be in every row."""

    def __init__(self, X: Any) -> None:
        rows = [X] if isinstance(X, Mapping) else X
        for i, row in enumerate(rows):
            if type(row) is not dict and not isinstance(row, Mapping):
                raise RowError("X is a list of dicts, but row ", i, f" is a {type(row).__name__}.")
        names = list(dict.fromkeys(chain.from_iterable(rows)))
        if not names:
            raise ValueError("X is an empty dict, so it lacks every column.")
        # Whole numbers may stand for positions, whatever order they were inserted in.
        super().__init__(rows, sorted(names) if all(type(name) is int for name in names) else names)
        self.columns: dict[int, ArrayTable] = {}

    def values(self, position: int) -> list[Any]:
        name = self.names[position]
        for i, row in enumerate(self.native):
            if name not in row:
                raise RowError(f"X lacks the column {name!r} in row ", i, ". Give None for a missing value.")
        return [row[name] for row in self.native]

    def column(self, position: int) -> ArrayTable:
        if position not in self.columns:
            values = self.values(position)
            if isinstance(values[0], list | tuple | np.ndarray):
                raise ValueError(
                    f"A dict is one row, but {self.names[position]!r} holds a {type(values[0]).__name__}. "
                    "For several rows, pass a list of dicts or a data frame."
                )
            self.columns[position] = ArrayTable(np.fromiter(values, object, self.n_rows)[:, None])
        return self.columns[position]

    def kinds(self, positions: Sequence[int]) -> list[Kind]:
        return [self.column(j).kinds([0])[0] for j in positions]

    def numbers(self, positions: Sequence[int]) -> np.ndarray:
        return np.hstack([self.column(j).numbers([0]) for j in positions])

    def factorize(self, position: int) -> Factors:
        return self.column(position).factorize(0)

    def rows(self, positions: Sequence[int]) -> Iterable[Sequence[Any]]:
        return zip(*map(self.values, positions), strict=True)

"""What the encoder asks of a table, and the table that a NumPy array makes."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from numbers import Real
from typing import Any

import numpy as np

from fastlogreg.caching import cached_property
from fastlogreg.deferred import is_sparse_matrix
from fastlogreg.inputs.containers import as_array

# A categorical column: each row's index into a list of values. As read from a table, the list starts with
# None, for missing values, and may hold repeated or unused values.
Factors = tuple[np.ndarray, list[Any]]


class Kind(Enum):
    """Says what a column holds. The values are worded for messages."""

    NUMBER = "numbers"
    TEXT = "text"
    CATEGORY = "categories"
    DATE = "dates or times"
    OTHER = "values that are neither numbers nor text"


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

    def declared_order(self, position: int) -> list[Any]:
        """Return a column's categories in the order that the user gave them, or nothing if there is none."""
        return []

    @abstractmethod
    def rows(self, positions: Sequence[int]) -> Iterable[Sequence[Any]]:
        """Return these columns as rows of Python values, which is quickest for very few rows."""


def kind_of_types(types: set[type]) -> Kind:
    """Return the kind of a column that holds Python objects of these types."""
    pandas = sys.modules.get("pandas")
    types = types - {type(None), type(getattr(pandas, "NA", None))}
    if any(issubclass(t, date | time | timedelta | np.datetime64 | np.timedelta64) for t in types):
        return Kind.DATE
    others = [t for t in types if not issubclass(t, Real | Decimal | np.bool_)]
    if not others:
        return Kind.NUMBER
    if pandas and others == [pandas.Interval]:
        return Kind.CATEGORY
    return Kind.TEXT if all(issubclass(t, str | bytes) for t in others) else Kind.OTHER


def factorize_objects(values: list[Any]) -> Factors:
    """Return Python objects as codes and distinct values, with NaN counted as None."""
    seen: dict[Any, int] = {None: 0}
    codes = [seen.setdefault(v if v == v else None, len(seen)) for v in values]
    return np.array(codes, dtype=np.intp), list(seen)


KIND_OF_DTYPE = (
    dict.fromkeys("biuf", Kind.NUMBER) | dict.fromkeys("SUT", Kind.TEXT) | dict.fromkeys("Mm", Kind.DATE)
)


class ArrayTable(Table):
    """Reads a two-dimensional array, or a list of rows."""

    def __init__(self, X: Any) -> None:
        if is_sparse_matrix(X):
            raise ValueError("An Encoder does not read sparse matrices. Pass them straight to the model.")
        array = np.array(X, dtype=object) if isinstance(X, list | tuple) else as_array(X, "X")
        if array.ndim != 2:
            raise ValueError(
                f"Expected an in-memory data frame or a 2-D array, got {type(X).__name__} with "
                f"{array.ndim} dimension(s). Reshape your data."
            )
        if array.dtype.kind == "c":
            raise ValueError("Complex data not supported in X.")
        super().__init__(array, list(range(array.shape[1])))

    @cached_property
    def _array(self) -> np.ndarray:
        """This is the array with None in place of pandas' NA, which can be neither compared nor converted."""
        pandas = sys.modules.get("pandas")
        if pandas and any(type(pandas.NA) in types for types in self._types):
            return np.where(pandas.isna(self.native), np.array(None), self.native)
        return self.native

    @cached_property
    def _types(self) -> list[set[type]]:
        """These are the types in each column of an array of Python objects."""
        return [set(map(type, column)) for column in self.native.T] if self.native.dtype == object else []

    def kinds(self, positions: Sequence[int]) -> list[Kind]:
        if self.native.dtype == object:
            return [kind_of_types(self._types[j]) for j in positions]
        return [KIND_OF_DTYPE.get(self.native.dtype.kind, Kind.OTHER)] * len(positions)

    def numbers(self, positions: Sequence[int]) -> np.ndarray:
        is_every_column = positions == list(range(len(self.names)))
        block = self._array if is_every_column else self._array[:, positions]
        return block if block.dtype == np.float32 else block.astype(np.float64, copy=False)

    def factorize(self, position: int) -> Factors:
        return factorize_objects(self._array[:, position].tolist())

    def rows(self, positions: Sequence[int]) -> Iterable[Sequence[Any]]:
        return self.native[:, positions].tolist()

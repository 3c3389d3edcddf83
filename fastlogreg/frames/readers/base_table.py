"""What the encoder asks of a table, and the table that a NumPy array makes."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from numbers import Real
from typing import Any

import numpy as np

from fastlogreg.caching import cached_property
from fastlogreg.deferred import is_sparse_matrix
from fastlogreg.inputs.containers import as_array
from fastlogreg.kernels.arguments import FIELD_DTYPES
from fastlogreg.kernels.tasks import OPERATION, map_tasks

# A categorical column: each row's index into a list of values. As read from a table, the list starts with
# None, for missing values, and may hold repeated or unused values.
Factors = tuple[np.ndarray, list[Any]]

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


class Table(ABC):
    """Gives access to columns by position, whatever library holds them."""

    is_for_fit = False  # if so, the numbers of a large table are not copied into one block

    def __init__(self, native: Any, names: list[Any]) -> None:
        self.native = native
        self.names = names
        self.n_rows = len(native)
        self._factors: dict[int, Factors] = {}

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

    def is_one_block(self, positions: Sequence[int]) -> bool:
        """Return True if reading these columns by `chunks` would save no copy."""
        return True

    def chunks(self, position: int) -> list[np.ndarray]:
        """Return a numeric column in pieces that `as_chunk` accepts, copying as little as possible."""
        return [self.numbers([position])[:, 0]]

    def row_chunks(self, positions: Sequence[int]) -> Iterable[np.ndarray]:
        """Return `numbers` in chunks of rows, if that saves a full copy. Each may overwrite the last."""
        return [self.numbers(positions)]

    @abstractmethod
    def factorize(self, position: int) -> Factors:
        """Return the column as codes and the values that they stand for."""

    def factors(self, positions: Sequence[int]) -> list[Factors]:
        """Return `factorize` of each column, in the narrowest codes. No column is coded twice."""
        new = [position for position in positions if position not in self._factors]
        found = map_tasks(self._narrow_factors, new, 4 * OPERATION * self.n_rows * len(new))
        self._factors.update(zip(new, found, strict=True))
        return [self._factors[position] for position in positions]

    def _narrow_factors(self, position: int) -> Factors:
        codes, values = self.factorize(position)
        return codes.astype(np.min_scalar_type(len(values)), copy=False), values

    def declared_order(self, position: int) -> list[Any]:
        """Return a column's categories in the order that the user gave them, or nothing if there is none."""
        return []

    @abstractmethod
    def rows(self, positions: Sequence[int]) -> Iterable[Sequence[Any]]:
        """Return these columns as rows of Python values, which is quickest for very few rows."""


def as_chunk(values: np.ndarray) -> np.ndarray:
    """Return the numbers as they are, if kernels can read their dtype, and otherwise as float64."""
    return values if values.dtype in FIELD_DTYPES or values.dtype == bool else values.astype(np.float64)


def chunk_rows(n_columns: int) -> int:
    """Return the number of rows in a chunk of this width."""
    return max(_MIN_CHUNK_ROWS, CHUNK_CELLS // n_columns)


def stack_in_chunks(columns: list[np.ndarray]) -> Iterator[np.ndarray]:
    """Yield the columns side by side, a chunk of rows at a time, in one reused buffer."""
    n_rows = len(columns[0])
    step = chunk_rows(len(columns))
    block = np.empty((len(columns), min(step, n_rows)))
    for start in range(0, n_rows, step):
        parts = [column[start : start + step] for column in columns]
        yield np.stack(parts, out=block[:, : len(parts[0])]).T


def counted_from_one(codes: np.ndarray, n_values: int) -> np.ndarray:
    """Return codes from −1 up as codes from 0 up, in the narrowest dtype that holds them."""
    counted = codes.astype(np.min_scalar_type(n_values + 1))
    counted += 1
    return counted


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

    def is_one_block(self, positions: Sequence[int]) -> bool:
        is_every_column = len(positions) == len(self.names)
        return self.native.dtype == object or (is_every_column and self.native.dtype.char in "fd")

    def chunks(self, position: int) -> list[np.ndarray]:
        return [as_chunk(self.native[:, position])]

    def factorize(self, position: int) -> Factors:
        return factorize_objects(self._array[:, position].tolist())

    def rows(self, positions: Sequence[int]) -> Iterable[Sequence[Any]]:
        return self.native[:, positions].tolist()

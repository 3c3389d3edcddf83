"""The values in a model file, to and from JSON that refers to arrays."""

import sys
import zipfile
from collections import Counter
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from math import isfinite
from typing import Any
from uuid import UUID

import numpy as np

from fastlogreg.deferred import is_sparse_matrix, sp
from fastlogreg.design.wide_zeros import scattered
from fastlogreg.frames.encoder import Encoder
from fastlogreg.frames.parameters import DICT_PARAMETERS
from fastlogreg.storage.array_members import count_entries, has_zero_width, read_array
from fastlogreg.storage.migrations import ENCODER_DEFAULTS

# A float array of at least this size is stored by its non-zeros, if those are under a quarter of it.
LEAST_SCATTERED_SIZE = 4096
# `load` copies at most this many entries for each byte of a file. A stream's quadratics may need over 1.
COPIED_ENTRIES_PER_BYTE = 16
# Keys that share a hash take quadratic time to put in a dict. Up to 35 float powers of 2 share one.
MOST_KEYS_PER_HASH = 64
# These tags only hold their items. The others compute with them.
CONTAINERS = ("tuple", "dict", "objects")

# Types that are written as their `str`, and how to read that back. A datetime is also a date, so it is first.
TEXT_TYPES: dict[str, tuple[type, Any]] = {
    "float": (float, float),
    "decimal": (Decimal, Decimal),
    # `Fraction(text)` would also take an exponent, and write out all its zeros.
    "fraction": (Fraction, lambda text: Fraction(*map(int, text.split("/")))),
    "uuid": (UUID, UUID),
    "datetime": (datetime, datetime.fromisoformat),
    "date": (date, date.fromisoformat),
    "time": (time, time.fromisoformat),
}


class Unstorable(ValueError):
    """A value has no form in a model file."""


def encode(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    """JSON for `value`, in which every object is `{tag: content}`. Numeric arrays are added to `arrays`."""
    if isinstance(value, np.generic):
        return {"scalar": encode(np.array(value), arrays)}
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and isfinite(value)):
        return value
    if isinstance(value, list | range):
        return [encode(item, arrays) for item in value]
    if hasattr(value, "__array__") and not hasattr(value, "items"):  # such as a Polars Series
        value = np.asarray(value)
    if is_mostly_zero(value):
        positions = np.flatnonzero(value)
        parts = [
            list(value.shape),
            bool(np.isfortran(value)),
            positions,
            value[np.unravel_index(positions, value.shape)],
        ]
        return {"scattered": encode(parts, arrays)}
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        if has_zero_width(value.dtype):
            raise Unstorable(f"the dtype {value.dtype} has a part of zero width")
        arrays[name := f"{len(arrays)}.npy"] = value
        return {"array": name}
    for tag, (kind, _) in TEXT_TYPES.items():
        if isinstance(value, kind):
            return {tag: str(value)}
    tag, parts = take_apart(value)
    return {tag: encode(parts, arrays)}


def is_mostly_zero(value: Any) -> bool:
    """Return whether the value is a large array of mostly zeros, as hashed features' coefficients are."""
    if not (
        isinstance(value, np.ndarray) and value.dtype == np.float64 and value.size >= LEAST_SCATTERED_SIZE
    ):
        return False
    n_nonzero = int(np.count_nonzero(value))
    # A stream's quadratics have this shape. `load` copies them, so they must take up enough of the file.
    if value.shape[2:] == (3,) and value.size > COPIED_ENTRIES_PER_BYTE * value.itemsize * n_nonzero:
        return False
    return 4 * n_nonzero < value.size


def take_apart(value: Any) -> tuple[str, list[Any]]:
    if isinstance(value, tuple):
        return "tuple", list(value)
    if isinstance(value, bytes):
        return "bytes", [value.hex()]
    if isinstance(value, timedelta):
        return "timedelta", [value.days, value.seconds, value.microseconds]
    if isinstance(value, np.ndarray):
        return "objects", [list(value.shape), value.ravel().tolist()]
    if is_sparse_matrix(value):
        rows = value.tocsr()
        tag = "csr_array" if isinstance(value, sp.sparray) else "csr_matrix"
        return tag, [rows.data, rows.indices, rows.indptr, list(rows.shape)]
    if hasattr(value, "items"):  # a pandas Series too
        return "dict", [list(pair) for pair in value.items()]
    if type(value) is Encoder:
        return "encoder", [value.to_state()]
    if isinstance(value, np.random.RandomState) and isinstance(state := value.get_state(legacy=False), dict):
        if state["bit_generator"] == "MT19937":
            return "random_state", [state]
    elif (pandas := sys.modules.get("pandas")) and isinstance(value, pandas.Interval):  # from `pandas.cut`
        return "interval", [value.left, value.right, value.closed]
    raise Unstorable(f"a {type(value).__name__} cannot be stored without pickle")


class Decoder:
    """Decodes the values of one file, in time and memory that are in proportion to the file's size.

    Each member is read at most once, and all the tags together compute with at most one entry for each byte.
    """

    def __init__(self, archive: zipfile.ZipFile, file_size: int) -> None:
        self.archive = archive
        self.unread = {info.filename: info for info in archive.infolist()}
        self.entries_left = file_size

    def decode(self, value: Any, in_order: bool = False) -> Any:
        """Return what `encode` was given. A Series becomes a dict, or with `in_order` a list of values."""
        if isinstance(value, list):
            return [self.decode(item, in_order) for item in value]
        if not isinstance(value, dict):
            return value
        ((tag, content),) = value.items()
        if tag == "array":
            if content not in self.unread:
                raise ValueError(f"the array {content} is absent, or is used twice")
            return read_array(self.archive, self.unread.pop(content))
        if tag in TEXT_TYPES and isinstance(content, str):
            return TEXT_TYPES[tag][1](content)
        parts = self.decode(content, in_order)
        if tag not in CONTAINERS:
            self.entries_left -= count_entries(parts)
            if self.entries_left < 0:
                raise ValueError(f"its {tag!r} has more entries than the file holds")
        return put_together(tag, parts, in_order)


def put_together(tag: str, parts: Any, in_order: bool) -> Any:
    """Return the value with these parts. Their types are checked, since a conversion could take any time."""
    match tag, parts:
        case "scalar", np.ndarray(ndim=0):
            return parts[()]
        case "scattered", [list(shape), bool(is_column_major), np.ndarray(), np.ndarray(ndim=1) as values]:
            return scattered(
                shape, np.unravel_index(parts[2], shape), values, "F" if is_column_major else "C"
            )
        case "tuple", list():
            return tuple(parts)
        case "bytes", [str(digits)]:
            return bytes.fromhex(digits)
        case "timedelta", [int(), int(), int()]:
            return timedelta(*parts)
        case "objects", [list(shape), list(items)]:
            return np.fromiter(items, object).reshape(shape)
        case "csr_array" | "csr_matrix", [data, indices, indptr, list(shape)] if are_numeric(parts[:3]):
            matrix = getattr(sp, tag)((data, indices, indptr), tuple(shape))
            matrix.check_format()
            return matrix
        case "dict", list():
            return [item for _, item in parts] if in_order else dict_of(parts)
        case "encoder", [{"params": dict(params)} as state]:
            params.update({name: dict_of(params[name]) for name in DICT_PARAMETERS if params.get(name)})
            return Encoder.from_state(ENCODER_DEFAULTS | state)
        case "random_state", [{"state": {"key": key, "pos": int(position)}, "has_gauss": int()}] if (
            are_numeric([key]) and 0 <= position <= 624  # NumPy does not check this index into the key
        ):
            generator = np.random.RandomState()
            generator.set_state(*parts)
            return generator
        case "interval", [left, right, str(closed)]:
            import pandas

            return pandas.Interval(left, right, closed)
    raise ValueError(f"the tag {tag!r} is unknown, or has the wrong content")


def are_numeric(arrays: list[Any]) -> bool:
    """Return whether these are all one-dimensional arrays of machine numbers."""
    return all(isinstance(a, np.ndarray) and a.ndim == 1 and a.dtype.kind in "biufc" for a in arrays)


def dict_of(pairs: Any) -> dict[Any, Any]:
    """Return `dict(pairs)`, unless many distinct keys have the same hash."""
    result = {}
    keys_per_hash: Counter[int] = Counter()
    for key, value in pairs:
        if key not in result:
            keys_per_hash[hash(key)] += 1
            if keys_per_hash[hash(key)] > MOST_KEYS_PER_HASH:
                raise ValueError("too many keys of a dict have the same hash")
        result[key] = value
    return result

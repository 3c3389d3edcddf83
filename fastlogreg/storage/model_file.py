"""The model file: a ZIP archive of one JSON document and the NumPy arrays that it refers to."""

import json
import os
import secrets
import shutil
import sys
import zipfile
from collections.abc import Collection, Mapping
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from math import isfinite, prod
from pathlib import Path
from typing import Any
from uuid import UUID

import numpy as np
import scipy.sparse as sp

from fastlogreg.frames.encoder import Encoder
from fastlogreg.storage.migrations import ENCODER_DEFAULTS

FORMAT, VERSION, DOCUMENT = "fastlogreg", 2, "model.json"
# A float array of at least this size is stored by its non-zeros, if those are under a quarter of it.
LEAST_SCATTERED_SIZE = 4096
# No fit makes a larger array.
LARGEST_SCATTERED_SIZE = 2**32

# Types that are written as their `str`, and how to read that back. A datetime is also a date, so it is first.
TEXT_TYPES: dict[str, tuple[type, Any]] = {
    "float": (float, float),
    "decimal": (Decimal, Decimal),
    "fraction": (Fraction, Fraction),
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
        arrays[name := f"{len(arrays)}.npy"] = value
        return {"array": name}
    for tag, (kind, _) in TEXT_TYPES.items():
        if isinstance(value, kind):
            return {tag: str(value)}
    tag, parts = take_apart(value)
    return {tag: encode(parts, arrays)}


def is_mostly_zero(value: Any) -> bool:
    """Return whether the value is a large array of mostly zeros, as hashed features' coefficients are."""
    is_large = (
        isinstance(value, np.ndarray) and value.dtype == np.float64 and value.size >= LEAST_SCATTERED_SIZE
    )
    return is_large and 4 * np.count_nonzero(value) < value.size


def take_apart(value: Any) -> tuple[str, list[Any]]:
    if isinstance(value, tuple):
        return "tuple", list(value)
    if isinstance(value, bytes):
        return "bytes", [value.hex()]
    if isinstance(value, timedelta):
        return "timedelta", [value.days, value.seconds, value.microseconds]
    if isinstance(value, np.ndarray):
        return "objects", [list(value.shape), value.ravel().tolist()]
    if sp.issparse(value):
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


def decode(value: Any, archive: zipfile.ZipFile, in_order: bool) -> Any:
    """What `encode` was given. A pandas Series becomes a dict, or with `in_order` a list of its values."""
    if isinstance(value, list):
        return [decode(item, archive, in_order) for item in value]
    if not isinstance(value, dict):
        return value
    ((tag, content),) = value.items()
    if tag == "array":
        with archive.open(content) as member:
            return np.lib.format.read_array(member, allow_pickle=False)
    if tag in TEXT_TYPES:
        return TEXT_TYPES[tag][1](content)
    parts = decode(content, archive, in_order)
    return [item for _, item in parts] if tag == "dict" and in_order else put_together(tag, parts)


def put_together(tag: str, parts: Any) -> Any:
    match tag:
        case "scalar":
            return parts[()]
        case "scattered":
            shape, is_column_major, positions, values = parts
            if prod(shape) > LARGEST_SCATTERED_SIZE:
                raise ValueError(f"an array has the shape {shape}")
            array = np.zeros(shape, order="F" if is_column_major else "C")
            array[np.unravel_index(positions, shape)] = values
            return array
        case "tuple":
            return tuple(parts)
        case "bytes":
            return bytes.fromhex(*parts)
        case "timedelta":
            return timedelta(*parts)
        case "objects":
            return np.fromiter(parts[1], object).reshape(parts[0])
        case "csr_array" | "csr_matrix":
            matrix = getattr(sp, tag)(tuple(parts[:3]), tuple(parts[3]))
            matrix.check_format()
            return matrix
        case "dict":
            return dict(parts)
        case "encoder":
            return Encoder.from_state(ENCODER_DEFAULTS | parts[0])
        case "random_state":
            generator = np.random.RandomState()
            generator.set_state(*parts)
            return generator
        case "interval":
            import pandas

            return pandas.Interval(*parts)
    raise ValueError(f"unknown tag {tag!r}")


def plain_metadata(metadata: Any) -> Any:
    def from_numpy(value: Any) -> Any:
        if not isinstance(value, np.generic | np.ndarray):
            raise TypeError(f"it holds a {type(value).__name__}")
        return value.tolist()

    try:
        return json.loads(json.dumps(metadata, allow_nan=False, default=from_numpy))
    except (TypeError, ValueError) as error:
        raise ValueError(f"metadata must be JSON: {error}.") from None


def write(
    path: str | os.PathLike[str],
    kind: str,
    parameters: Mapping[str, Any],
    attributes: Mapping[str, Any],
    metadata: Any,
) -> None:
    """Replace the file at `path` in one step, or leave it as it was."""
    arrays: dict[str, np.ndarray] = {}
    document = {"format": FORMAT, "version": VERSION, "class": kind, "metadata": plain_metadata(metadata)}
    for section, values in (("parameters", parameters), ("attributes", attributes)):
        document[section] = {}
        for name, value in values.items():
            try:
                document[section][name] = encode(value, arrays)
            except Unstorable as error:
                raise ValueError(f"Cannot save {name}: {error}.") from None
    target = Path(os.path.realpath(path))  # a link goes on pointing at the model
    if not target.parent.is_dir():  # the system's own error would name the draft
        raise FileNotFoundError(f"Cannot save {path}: there is no folder {target.parent}.")
    draft = target.with_name(f".fastlogreg-{secrets.token_hex(8)}.part")
    try:
        with open(draft, "xb") as file:
            with suppress(FileNotFoundError):
                shutil.copymode(target, draft)
            with zipfile.ZipFile(file, "w") as archive:
                archive.writestr(zipfile.ZipInfo(DOCUMENT), json.dumps(document, allow_nan=False))
                for name, array in arrays.items():
                    with archive.open(name, "w", force_zip64=True) as member:
                        np.lib.format.write_array(member, array, allow_pickle=False)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def read(
    path: str | os.PathLike[str], in_order: Collection[str]
) -> tuple[str, dict[str, Any], dict[str, Any], Any]:
    """What `write` was given after the path. `in_order` names the values whose Series become lists."""
    with open(path, "rb") as file:
        try:
            archive = zipfile.ZipFile(file)
            if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
                raise ValueError("it is compressed")  # and so could need any amount of memory
            if damaged := archive.testzip():
                raise ValueError(f"the checksum of {damaged} is wrong")
            document = json.loads(archive.read(DOCUMENT))
            if document["format"] != FORMAT:
                raise ValueError(f"its format is {document['format']!r}")
            if document["version"] <= VERSION:
                parameters, attributes = (
                    {name: decode(value, archive, name in in_order) for name, value in section.items()}
                    for section in (document["parameters"], document["attributes"])
                )
                return str(document["class"]), parameters, attributes, document["metadata"]
        except ImportError:
            raise
        except Exception as error:  # zipfile, json and NumPy each fail in many ways on wrong bytes
            raise ValueError(f"{path} is not a fastlogreg model file, or is damaged: {error}.") from error
    raise ValueError(
        f"{path} has format version {document['version']}, but this fastlogreg reads up to {VERSION}. "
        "Upgrade fastlogreg."
    )

"""The model file: a ZIP archive of one JSON document and the NumPy arrays that it refers to."""

import json
import os
import zipfile
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from fastlogreg.pickling import FORMAT_VERSION as VERSION
from fastlogreg.storage.replacement import replacing
from fastlogreg.storage.values import Decoder, Unstorable, encode

FORMAT, DOCUMENT = "fastlogreg", "model.json"


class Contents(NamedTuple):
    """Holds what `write` was given, and what is needed to make a model of it at a bounded cost."""

    kind: str
    parameters: dict[str, Any]
    attributes: dict[str, Any]
    metadata: Any
    file_size: int
    # A second `coef_`, if that is scattered and there is a stream. Copying the first would touch every zero.
    spare_coef: np.ndarray | None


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
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo(DOCUMENT), json.dumps(document, allow_nan=False))
        for name, array in arrays.items():
            with archive.open(name, "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def check_members(archive: zipfile.ZipFile, file_size: int) -> None:
    """Raise ValueError unless the members are intact, and together no larger than their file."""
    members = archive.infolist()
    if any(member.compress_type != zipfile.ZIP_STORED for member in members):
        raise ValueError("it is compressed")
    total_size = sum(max(member.file_size, member.compress_size) for member in members)
    if total_size > file_size or len(set(archive.namelist())) < len(members):
        raise ValueError("its members overlap, or are larger than the file")
    if damaged := archive.testzip():
        raise ValueError(f"the checksum of {damaged} is wrong")


def read(path: str | os.PathLike[str], in_order: Collection[str]) -> Contents:
    """Read the file at `path`. `in_order` names the values whose Series become lists."""
    with open(path, "rb") as file:
        try:
            size = file.seek(0, os.SEEK_END)
            archive = zipfile.ZipFile(file)
            check_members(archive, size)
            document = json.loads(archive.read(DOCUMENT))
            if document["format"] != FORMAT:
                raise ValueError(f"its format is {document['format']!r}")
            if document["version"] <= VERSION:
                decoder = Decoder(archive, size)
                parameters, attributes = (
                    {name: decoder.decode(value, name in in_order) for name, value in section.items()}
                    for section in (document["parameters"], document["attributes"])
                )
                spare = None
                match document["attributes"]:
                    case {"coef_": {"scattered": _} as coef, "_stream": _}:
                        spare = Decoder(archive, size).decode(coef)
                return Contents(
                    str(document["class"]), parameters, attributes, document["metadata"], size, spare
                )
        except ImportError:
            raise
        except Exception as error:  # zipfile, json and NumPy each fail in many ways on wrong bytes
            raise ValueError(f"{path} is not a fastlogreg model file, or is damaged: {error}.") from error
    raise ValueError(
        f"{path} has format version {document['version']}, but this fastlogreg reads up to {VERSION}. "
        "Upgrade fastlogreg."
    )

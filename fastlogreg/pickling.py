"""What lets a pickle outlive the package's layout: it names only public classes, and has a version.

All else in it is plain values. `storage/migrations.py` reads the pickles of 0.2.0, which have no version.
"""

from typing import Any, TypeVar

from fastlogreg.compat import BaseEstimator

# Of pickles and of model files.
FORMAT_VERSION = 2
VERSION_KEY = "_fastlogreg_format"

Class = TypeVar("Class", bound=type)


def public(cls: Class) -> Class:
    """Have pickles name the class as `fastlogreg.<name>`, and not by the file that defines it."""
    cls.__module__ = "fastlogreg"
    return cls


def without_version(state: dict[str, Any]) -> dict[str, Any]:
    """Return a pickle's attributes, or raise ValueError if it comes from a newer fastlogreg."""
    if (version := state.get(VERSION_KEY, 1)) > FORMAT_VERSION:
        raise ValueError(
            f"This pickle has format version {version}, but this fastlogreg reads up to "
            f"{FORMAT_VERSION}. Upgrade fastlogreg."
        )
    return {name: value for name, value in state.items() if name != VERSION_KEY}


class VersionedEstimator(BaseEstimator):
    def __getstate__(self) -> dict[str, Any]:
        return dict(super().__getstate__()) | {VERSION_KEY: FORMAT_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(without_version(state))

"""The `Encoder`'s parameters: their checks, and what they mean for a table's columns."""

from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from fastlogreg.frames.columns import Name, as_level
from fastlogreg.frames.matching import columns_named
from fastlogreg.messages import listing

_CHOICES = {"missing": ("error", "indicator"), "unknown": ("warn", "error", "ignore")}
# The most functions of a spline, or bins of a column.
MOST_PIECES = 1000
# These parameters are dicts, which `Encoder.to_state` gives as lists of pairs.
DICT_PARAMETERS = ("reference", "splines", "bins")


class WantedTerms(NamedTuple):
    """Holds the parameters of the same names, by the names of a table's columns."""

    splines: dict[Name, Any]
    bins: dict[Name, Any]
    interactions: list[list[Name]]


def checked_sizes(parameter: str, given: Any, fewest: int, fewest_points: int) -> dict[Any, Any]:
    """Return `splines` or `bins`, with each value as a whole number or as a list of rising floats."""
    if not isinstance(given, Mapping | None):
        raise ValueError(f"{parameter} must be a dict by column, got {given!r}.")
    checked: dict[Any, Any] = {}
    for key, value in (given or {}).items():
        points = np.asarray(value)
        if isinstance(value, Integral) and fewest <= int(value) <= MOST_PIECES:
            checked[as_level(key)] = int(value)
            continue
        if points.ndim == 1 and points.dtype.kind in "iuf" and (np.diff(points.astype(float)) > 0).all():
            finite = points[np.isfinite(points)].astype(float).tolist()  # outer bins have no end anyway
            if fewest_points <= len(finite) <= MOST_PIECES:
                checked[as_level(key)] = finite
                continue
        raise ValueError(
            f"{parameter} must give column {key!r} a whole number from {fewest} to {MOST_PIECES:,}, or "
            f"a list of {fewest_points} to {MOST_PIECES:,} rising numbers, but has {value!r}."
        )
    return checked


def checked_interactions(given: Any) -> list[list[Any]]:
    is_list = isinstance(given, list | tuple | None)
    if not (is_list and all(isinstance(keys, list | tuple) and len(keys) > 1 for keys in given or ())):
        raise ValueError(
            f"interactions must be a list of tuples of columns, like [('a', 'b')], got {given!r}."
        )
    return [list(map(as_level, keys)) for keys in given or ()]


def by_column(parameter: str, given: Mapping[Any, Any], names: list[Name]) -> dict[Name, Any]:
    return dict(zip(columns_named(parameter, list(given), names), given.values(), strict=True))


def as_pairs(given: Mapping[Any, Any] | None) -> list[list[Any]] | None:
    return None if given is None else list(map(list, given.items()))


class EncoderParameters:
    categorical: str | Sequence[Name]
    min_frequency: float
    missing: str
    unknown: str
    reference: Mapping[Name, Any] | None
    # Pickles of version 0.2.0 lack these, and read the defaults.
    splines: Mapping[Name, Any] | None = None
    bins: Mapping[Name, Any] | None = None
    interactions: Sequence[Sequence[Name]] | None = None

    def _check_parameters(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {listing(choices)}, got {getattr(self, name)!r}.")
        if not (isinstance(self.min_frequency, Real) and 0 < self.min_frequency < np.inf):
            raise ValueError(f"min_frequency must be a positive number, got {self.min_frequency!r}.")
        if not isinstance(self.reference, Mapping | None):
            raise ValueError(f"reference must be a dict from column to level, got {self.reference!r}.")
        listed = self.categorical
        valid = listed == "auto" if isinstance(listed, str) else np.iterable(listed)
        if not valid:
            raise ValueError(f'categorical must be "auto" or a list of columns, got {listed!r}.')

    def _listed_keys(self) -> list[Any]:
        """Return the entries of the `categorical` parameter."""
        return [] if isinstance(self.categorical, str) else [as_level(key) for key in self.categorical]

    def _listed_columns(self, names: list[Name]) -> set[Name]:
        """Return the columns that the `categorical` parameter names."""
        return set(columns_named("categorical", self._listed_keys(), names))

    def _references(self, names: list[Name]) -> dict[Name, Any]:
        """Return the `reference` parameter by the names of its columns."""
        return by_column("reference", self.reference or {}, names)

    def _checked_curves(self) -> dict[str, dict[Any, Any]]:
        return {
            "splines": checked_sizes("splines", self.splines, fewest=1, fewest_points=2),
            "bins": checked_sizes("bins", self.bins, fewest=2, fewest_points=1),
        }

    def _wanted_terms(self, names: list[Name]) -> WantedTerms:
        if self.splines is None and self.bins is None and self.interactions is None:
            return WantedTerms({}, {}, [])
        splines, bins = (
            by_column(parameter, given, names) for parameter, given in self._checked_curves().items()
        )
        if both := [name for name in splines if name in bins]:
            raise ValueError(f"A column may have a spline or bins, but {listing(both)} would have both.")
        interactions = [
            columns_named("interactions", keys, names) for keys in checked_interactions(self.interactions)
        ]
        if len(set(map(frozenset, interactions))) < len(interactions) or any(
            len(set(own)) < len(own) for own in interactions
        ):
            raise ValueError(
                f"interactions repeats itself or a column: {self.interactions!r}. For a curve, use splines."
            )
        return WantedTerms(splines, bins, interactions)

    def binned_columns(self, names: list[Name]) -> list[Name]:
        """Return those of a table's columns that get bins, where a missing number is a level of its own."""
        return list(self._wanted_terms(names).bins)

    def _plain_parameters(self) -> dict[str, Any]:
        """Return the parameters as decimals and values that JSON can hold. A dict becomes a list of pairs."""
        self._check_parameters()
        curves = {name: as_pairs(given or None) for name, given in self._checked_curves().items()}
        return curves | {
            "categorical": self.categorical if isinstance(self.categorical, str) else self._listed_keys(),
            "min_frequency": as_level(self.min_frequency),
            "missing": self.missing,
            "unknown": self.unknown,
            "reference": self.reference and [list(map(as_level, pair)) for pair in self.reference.items()],
            "interactions": list(map(tuple, checked_interactions(self.interactions))) or None,
        }

    def _min_rows(self, n_rows: int) -> float:
        return self.min_frequency * n_rows if self.min_frequency < 1 else self.min_frequency

"""The `Encoder`'s parameters: their checks, and what they mean for a table's columns."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from fastlogreg.frames.columns import Name, as_level
from fastlogreg.frames.matching import columns_named
from fastlogreg.messages import listing

_CHOICES = {"missing": ("error", "indicator"), "unknown": ("warn", "error", "ignore")}


class EncoderParameters:
    categorical: str | Sequence[Name]
    min_frequency: float
    missing: str
    unknown: str
    reference: Mapping[Name, Any] | None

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
        given = self.reference or {}
        return dict(zip(columns_named("reference", list(given), names), given.values(), strict=True))

    def _min_rows(self, n_rows: int) -> float:
        return self.min_frequency * n_rows if self.min_frequency < 1 else self.min_frequency

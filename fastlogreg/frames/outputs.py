"""What a fitted `Encoder` says about its output columns: their names, and which terms they belong to."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from fastlogreg.compat import NotFittedError
from fastlogreg.frames.columns import Name
from fastlogreg.frames.curves import Binned
from fastlogreg.frames.features import positions_within
from fastlogreg.frames.interactions import is_factor
from fastlogreg.frames.layout import Layout
from fastlogreg.frames.matching import positions_by_key
from fastlogreg.frames.term_names import keys_of_outputs, names_of_outputs, names_of_terms


class EncoderOutputs:
    _layout: Layout

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return the names of the output columns: "age", "job=nurse", "job=<rare>", "age=<missing>"."""
        layout = self._fitted_layout()
        if input_features is not None:
            input_features = list(input_features)
            if len(input_features) != len(layout.names):
                raise ValueError(f"input_features should have length equal to {len(layout.names)}.")
            if input_features != layout.names and hasattr(self, "feature_names_in_"):
                raise ValueError("input_features is not equal to feature_names_in_.")
        names = (
            layout.output_names
            if input_features is None
            else names_of_outputs(layout.features, layout.interactions, input_features)
        )
        return np.array(names[: layout.width], dtype=object)

    def reference_names(self) -> dict[str, np.ndarray]:
        """Return the name of each reference level, with the output positions of its column's other levels."""
        layout = self._fitted_layout()
        positions = [np.arange(start, start + f.width) for f, start in layout.categorical if f.reference]
        return dict(zip(layout.output_names[layout.width :], positions, strict=True))

    def reference_numbers(self) -> dict[Name, float | None]:
        """Return a number within each reference that is a bin. None stands for the missing level."""
        bins = [
            curve for curve in self._fitted_layout().curves if isinstance(curve, Binned) and curve.reference
        ]
        return {curve.name: curve.number_within(curve.reference[0]) for curve in bins}

    def level_ranges(self) -> dict[Name, range]:
        """Return the output positions of the levels of each factor, or interaction of factors."""
        layout = self._fitted_layout()
        names = [*layout.names, *self.term_names()[len(layout.names) :]]
        placed = zip(names, layout.terms, layout.starts, strict=True)
        return {name: range(start, start + term.width) for name, term, start in placed if is_factor(term)}

    def term_names(self) -> list[str]:
        """Return the names of the input columns, followed by those of the interactions, such as "a:b"."""
        layout = self._fitted_layout()
        return names_of_terms(layout.features, layout.interactions)

    def level_pairs(self) -> list[int]:
        """Return the output position of the first level of each column that has just two, and keeps both."""
        return [start for f, start in self._fitted_layout().categorical if f.width == 2 and not f.reference]

    def output_keys(self) -> list[Any]:
        """Return what each output column stands for. Unlike its name, this never depends on the others."""
        layout = self._fitted_layout()
        return keys_of_outputs(layout.features, layout.interactions)

    def positions_by_key(self, keys: Iterable[Any]) -> dict[Any, int]:
        """Return the position of the term that each valid key of a parameter stands for."""
        layout = self._fitted_layout()
        positions = positions_by_key(layout.names, keys)
        for j, columns in enumerate(layout.interaction_columns, len(layout.names)):
            positions |= dict.fromkeys([self.term_names()[j], tuple(columns)], j)
        return positions

    def positions_of(self, earlier: "EncoderOutputs") -> np.ndarray:
        """Return where the output columns of an encoder that this one extends now are."""
        if self._layout.interactions:
            position = {key: j for j, key in enumerate(self.output_keys())}
            return np.array([position[key] for key in earlier.output_keys()], np.intp)
        triples = zip(earlier._layout.features, self._layout.features, self._layout.starts, strict=True)
        return np.concatenate([start + positions_within(old, new) for old, new, start in triples])

    def _fitted_layout(self) -> Layout:
        if not hasattr(self, "_layout"):
            raise NotFittedError("This Encoder is not fitted yet. Call `fit` first.")
        return self._layout

"""Applying a fitted encoding: from a table's columns to a matrix."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from itertools import accumulate, repeat
from operator import attrgetter
from typing import Any, Self

import numpy as np

from fastlogreg.caching import cached_property
from fastlogreg.deferred import sp
from fastlogreg.design.encoded_table import EncodedTable, Factor, Numbers
from fastlogreg.frames.columns import Columns, Level, Name, with_training_types, without_numbers
from fastlogreg.frames.curves import Binned, Spline
from fastlogreg.frames.features import UNSEEN, Categorical, Numeric
from fastlogreg.frames.interactions import (
    LARGEST_WIDTH,
    MOST_AVERAGED_LEVELS,
    Feature,
    Interaction,
    factor_of,
    is_factor,
)
from fastlogreg.frames.number_columns import chunks_of, column_of
from fastlogreg.frames.statistics import count_codes
from fastlogreg.frames.term_names import names_of_outputs
from fastlogreg.kernels.tasks import extremes
from fastlogreg.messages import RowError, listing

# The matrix is dense up to this many columns, or while at least half of its cells are stored anyway.
_DENSE_WIDTH = 32
ALL = slice(None)
# A fit builds the outputs of splines, and of interactions with a number. They may have this many cells: 4 GB.
_MOST_BUILT_CELLS = 2**29

# By column: how many rows have an unseen level, and which levels.
# A missing number counts as the level None, if its column had none in training.
Unseen = dict[Name, tuple[int, list[Level]]]


@dataclass(frozen=True)
class CodedColumns:
    """Holds a table's columns, with their levels matched to those of training."""

    columns: Columns  # whose numbers are those of the `Numeric` features, and whose factors include bins
    levels: dict[Name, np.ndarray]  # for each code: an offset into its column's outputs, REFERENCE or UNSEEN
    unseen: Unseen
    spline_values: dict[Name, np.ndarray]

    def row_levels(self, name: Name, rows: slice = ALL) -> np.ndarray:
        return self.levels[name].take(self.columns.factors[name][0][rows])

    def raw_values(self, feature: Numeric | Spline) -> np.ndarray:
        if isinstance(feature, Spline):
            return self.spline_values[feature.name]
        return column_of(self.columns.numbers, self.columns.numeric.index(feature.name))

    def values(self, feature: Feature, rows: slice = ALL) -> np.ndarray:
        """Return a category's `row_levels`, or a column's numbers with the missing ones filled in."""
        if isinstance(feature, Categorical):
            return self.row_levels(feature.name, rows)
        values = self.raw_values(feature)[rows].astype(np.float64)
        return values if feature.fill is None else np.where(np.isnan(values), feature.fill, values)

    def outputs(self, term: Numeric | Spline | Interaction, rows: slice = ALL) -> Any:
        """Return one term's rows × outputs. They are CSR for an interaction."""
        if isinstance(term, Interaction):
            return term.matrix([self.values(member, rows) for member in term.members])
        values = self.values(term, rows)
        outputs = term.functions(values) if isinstance(term, Spline) else values[:, None]
        return np.column_stack([outputs, np.isnan(self.raw_values(term)[rows])]) if term.flagged else outputs


class Layout:
    """Places each term's output columns: a feature for each input column in order, and then interactions.

    Pickles of 0.2.0 lack the three attributes below, and read these defaults.
    """

    interactions: Sequence[Interaction] = ()
    curves: Sequence[Spline | Binned] = ()
    built: Sequence[tuple[Spline | Interaction, int]] = ()  # the terms whose outputs must be computed

    def __init__(
        self,
        features: Sequence[Feature],
        rounds_decimals: bool = False,
        interactions: Sequence[Sequence[Name]] = (),
    ) -> None:
        self.features = list(features)
        self.rounds_decimals = rounds_decimals  # whether decimal levels were learned as their nearest floats
        self.names = [feature.name for feature in features]
        by_name = dict(zip(self.names, features, strict=True)) if interactions else {}
        self.interactions = [Interaction([by_name[name] for name in names]) for names in interactions]
        self.widths = [term.width for term in self.terms]
        *self.starts, self.width = accumulate(self.widths, initial=0)  # each term's first output column
        for names, interaction in zip(interactions, self.interactions, strict=True):
            if interaction.width > LARGEST_WIDTH:
                raise ValueError(
                    f"The interaction of {listing(names)} would have {interaction.width:,} coefficients, but "
                    f"the limit is {LARGEST_WIDTH:,}. Pool levels with min_frequency."
                )
        placed = list(zip(self.terms, self.starts, strict=True))
        self.numeric = [(f, start) for f, start in placed if isinstance(f, Numeric)]
        self.categorical = [(f, start) for f, start in placed if isinstance(f, Categorical)]
        self.built = [(term, start) for term, start in placed if isinstance(term, Spline | Interaction)]
        self.curves = [feature for feature in features if isinstance(feature, Spline | Binned)]
        self.number_outputs = np.array([start for _, start in self.numeric], dtype=np.intp)
        self.cells_per_row = sum(min(term.width, 1) if is_factor(term) else term.width for term in self.terms)
        self.is_plain = self.width == len(self.numeric) and not self.has_terms  # no levels and no flags
        self.is_dense = self.width <= max(_DENSE_WIDTH, 2 * self.cells_per_row)

    @property
    def terms(self) -> list[Feature | Interaction]:
        return [*self.features, *self.interactions]

    @property
    def has_terms(self) -> bool:
        """This tells whether there are splines, bins or interactions."""
        return bool(self.curves or self.interactions)

    @property
    def interaction_columns(self) -> list[list[Name]]:
        return [[member.name for member in interaction.members] for interaction in self.interactions]

    @cached_property
    def number_features(self) -> list[Feature]:
        """These are the features of the columns that are read as numbers."""
        return [f for f in self.features if isinstance(f, Binned) or not isinstance(f, Categorical)]

    @cached_property
    def number_names(self) -> list[Name]:
        return [feature.name for feature in self.number_features]

    def to_state(self) -> dict[str, Any]:
        """Return the layout as plain values."""
        columns = [{field.name: getattr(f, field.name) for field in fields(f)} for f in self.features]
        return {
            "columns": columns,
            "rounds_decimals": self.rounds_decimals,
            "interactions": self.interaction_columns,
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        def feature_from(column: Mapping[str, Any]) -> Feature:
            # The first of these fields that a column has tells its kind.
            kinds = {"edges": Binned, "levels": Categorical, "knots": Spline, "name": Numeric}
            return next(kind for key, kind in kinds.items() if key in column)(**column)

        return cls(
            list(map(feature_from, state["columns"])), state["rounds_decimals"], state.get("interactions", ())
        )

    @cached_property
    def output_names(self) -> list[str]:
        """These are `names_of_outputs` for the training columns' own names."""
        return names_of_outputs(self.features, self.interactions, self.names)

    def code(self, columns: Columns) -> CodedColumns:
        """Look up each level's training code by its value. Refuse missing numbers that cannot be filled."""
        columns = with_training_types(columns, self.number_names)
        unseen: Unseen = {}
        for j in columns.with_missing:
            feature = self.number_features[j]
            if not (isinstance(feature, Categorical) or feature.flagged):
                is_missing = np.isnan(column_of(columns.numbers, j))
                if feature.fill is None:
                    raise missing_value_error(feature.name, int(is_missing.sum()), int(is_missing.argmax()))
                unseen[feature.name] = int(is_missing.sum()), [None]
        spline_values: dict[Name, np.ndarray] = {}
        if self.curves:
            columns, spline_values = without_numbers(columns, [curve.name for curve in self.curves])
            bins = {
                f.name: f.as_factor(spline_values.pop(f.name)) for f in self.curves if isinstance(f, Binned)
            }
            columns = replace(columns, factors=columns.factors | bins)
        lookups = {}
        for category, _ in self.categorical:
            codes, levels = columns.factors[category.name]
            least, greatest = extremes(codes) if len(codes) else (1, 0)
            if greatest >= len(levels):  # kernels check no bounds
                raise ValueError(f"Column {category.name!r} is broken: a code lies beyond its categories.")
            lookup = np.fromiter(map(category.code_of.get, levels, repeat(UNSEEN)), np.int32, len(levels))
            lookups[category.name] = lookup
            is_unseen = lookup == UNSEEN
            # Code 0 is for missing values, and is nearly always the only one that training did not have.
            if is_unseen[1:].any() or (is_unseen[0] and not least):
                rows = count_codes(codes, len(levels), None) * is_unseen
                unseen_levels = list(dict.fromkeys(levels[k] for k in np.flatnonzero(rows).tolist()))
                if unseen_levels:
                    unseen[category.name] = int(rows.sum()), unseen_levels
        return CodedColumns(columns, lookups, unseen, spline_values)

    def table(self, coded: CodedColumns, with_interactions: bool = True) -> EncodedTable:
        """Describe the encoded rows, copying only terms that must be built. An unseen level is all zeros."""
        columns = coded.columns
        numbers = []
        for j, (feature, start) in enumerate(self.numeric):
            chunks = chunks_of(columns.numbers, j)
            numbers.append(Numbers(start, chunks, math.nan if feature.fill is None else feature.fill))
            if feature.flagged:
                numbers.append(Numbers(start + 1, chunks, is_flag=True))
        factors = [
            Factor(start, feature.width, columns.factors[feature.name][0], coded.levels[feature.name])
            for feature, start in self.categorical
            if feature.width
        ]
        n_rows = len(columns.numbers)
        built = [(term, start) for term, start in self.built if with_interactions or isinstance(term, Spline)]
        if (
            n_cells := n_rows * sum(term.width for term, _ in built if not is_factor(term))
        ) > _MOST_BUILT_CELLS:
            raise ValueError(
                f"The splines and the interactions with numbers would have {n_cells:,} cells, but the limit "
                f"is {_MOST_BUILT_CELLS:,}. Pool levels with min_frequency, or use fit_batches."
            )
        for term, start in built:
            outputs = coded.outputs(term)
            if not is_factor(term):
                block = outputs.toarray("F") if isinstance(term, Interaction) else np.asfortranarray(outputs)
                numbers += [Numbers(start + k, [column]) for k, column in enumerate(block.T)]
            elif term.width:
                factors.append(factor_of(outputs, start))
        numbers.sort(key=attrgetter("column"))
        return EncodedTable((n_rows, self.width), numbers, factors)

    def for_fit(self, coded: CodedColumns) -> np.ndarray | EncodedTable:
        """Return the `table`, or the block of numbers if that is all there is."""
        if self.is_plain and isinstance(coded.columns.numbers, np.ndarray):
            return self.filled_numbers(coded.columns)
        return self.table(coded)

    def filled_numbers(self, columns: Columns) -> np.ndarray:
        """Return the block of numbers, or a copy with the missing values imputed."""
        if not columns.with_missing:
            return columns.numbers
        numbers = np.array(columns.numbers, dtype=np.float64, order="F")
        for j in columns.with_missing:
            numbers[np.isnan(numbers[:, j]), j] = self.numeric[j][0].fill
        return numbers

    def matrix(self, coded: CodedColumns) -> np.ndarray | sp.csr_array:
        """Return the encoded rows. Whether they are dense or sparse depends on the layout alone."""
        if self.is_plain:
            return self.filled_numbers(coded.columns)
        table = self.table(coded, with_interactions=False)
        matrix = table.toarray() if self.is_dense else table.tocsr()
        if self.interactions:
            before = sp.csr_array((table.shape[0], self.starts[len(self.features)]))
            matrix = matrix + sp.hstack([before, *map(coded.outputs, self.interactions)], format="csr")
        with_unseen = [(f, start) for f, start in self.categorical if f.name in coded.unseen]
        averaged = [(f, start) for f, start in with_unseen if f.width <= MOST_AVERAGED_LEVELS]
        if not averaged:
            return matrix
        is_unseen = sp.csr_array(np.column_stack([coded.row_levels(f.name) == UNSEEN for f, _ in averaged]))
        averages = sp.lil_array((len(averaged), self.width))
        for i, (feature, start) in enumerate(averaged):
            averages[[i], start : start + feature.width] = feature.average
        return matrix + (is_unseen @ averages.tocsr()).sorted_indices()

    def describe_unseen(self, unseen: Unseen, is_error: bool) -> str:
        """Return the message that lists the unseen levels, and the missing numbers that were not expected."""
        numeric = {feature.name for feature in self.features if not isinstance(feature, Categorical)}
        in_levels = []
        in_numbers = []
        for name, (rows, levels) in unseen.items():
            if name in numeric:
                in_numbers.append(f"Column {name!r} has {rows:,}")
            else:
                in_levels.append(f"{name!r} has {len(levels):,} in {rows:,} row(s): {listing(levels)}")
        sentences = []
        for fault, stand_in, found in (
            ("levels not seen in training", "the average level", in_levels),
            ("missing values in columns that had none in training", "the training mean", in_numbers),
        ):
            if found:
                opening = f"X has {fault}" if is_error else f"{fault.capitalize()} count as {stand_in}"
                sentences.append(f"{opening}. {'; '.join(found)}.")
        return " ".join(sentences)


def missing_value_error(name: Name, count: int, row: int | None = None) -> ValueError:
    """Return the error for a numeric column whose missing values the encoder may not impute."""
    fault = f"Column {name!r} has {count:,} missing value(s) (NaN)"
    remedy = (
        '. Fill them, or fit with `Encoder(missing="indicator")`, '
        "which puts in the training mean and adds a flag column."
    )
    return ValueError(fault + remedy) if row is None else RowError(f"{fault}, first at row ", row, remedy)

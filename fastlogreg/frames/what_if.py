"""Rows whose encoding can be redone with one input column changed, for marginal effects."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from fastlogreg.caching import cached_property
from fastlogreg.deferred import is_sparse_matrix
from fastlogreg.design.encoded_table import REFERENCE
from fastlogreg.design.prediction import predict_rows
from fastlogreg.design.table_matrix import WIDE_LEVELS
from fastlogreg.frames.columns import Columns
from fastlogreg.frames.curves import Spline
from fastlogreg.frames.encoder import Encoder
from fastlogreg.frames.features import Categorical, Numeric
from fastlogreg.frames.interactions import Feature
from fastlogreg.frames.layout import CodedColumns, Layout
from fastlogreg.frames.output_names import output_names
from fastlogreg.frames.term_names import column_names
from fastlogreg.inputs.arrays import check_matrix
from fastlogreg.inputs.containers import is_frame, refuse_dask
from fastlogreg.kernels.arguments import MARGINS
from fastlogreg.messages import listing

# A central difference goes this fraction of a column's scale each way. It is then right to about ten digits.
RELATIVE_STEP = 1e-5
# A curve is drawn through this many points.
GRID_POINTS = 60
# A sparse matrix is made dense to change a column, if it has at most this many cells: 1 GB.
MOST_DENSE_CELLS = 2**27


class EncodedRows:
    def __init__(self, X: Any, encoder: Encoder | None, n_features: int) -> None:
        """Check and encode X as a prediction would."""
        refuse_dask(X, "This method", "Pass a sample of the rows.")
        if encoder and (is_frame(X) or not encoder.passes_through):
            self.layout, self.coded = encoder.coded(X)
            self.matrix = self.layout.matrix(self.coded)
            return
        self.matrix = check_matrix(X)
        if self.matrix.shape[1] != n_features:
            raise ValueError(f"X has {self.matrix.shape[1]} features, but the model has {n_features}.")
        # A prediction refuses bad values.
        predict_rows(self.matrix, np.ones((1, n_features)), np.zeros(1), None, MARGINS, 1)
        self.layout = layout_of(encoder, n_features)

    @cached_property
    def coded(self) -> CodedColumns:
        """These are the columns of a plain matrix. Those of a table are set when it is read."""
        matrix: Any = self.matrix
        if is_sparse_matrix(matrix) and matrix.shape[0] * matrix.shape[1] > MOST_DENSE_CELLS:
            raise ValueError(
                f"A sparse X may have up to {MOST_DENSE_CELLS:,} cells here. Pass a sample of the rows."
            )
        numbers = matrix.toarray() if is_sparse_matrix(matrix) else matrix
        return CodedColumns(Columns(self.layout.names, numbers, [], {}, set()), {}, {}, {})

    def is_linear(self, feature: Feature) -> bool:
        """Return whether the column enters only as itself."""
        return isinstance(feature, Numeric) and not any(
            feature.name in own for own in self.layout.interaction_columns
        )

    def with_level(self, feature: Categorical, position: int) -> Any:
        """Return the matrix with every row at the level of this position, which may be REFERENCE."""
        levels = self.coded.levels | {feature.name: np.full_like(self.coded.levels[feature.name], position)}
        return self.layout.matrix(replace(self.coded, levels=levels))

    def with_numbers(self, feature: Numeric | Spline, values: np.ndarray | float) -> Any:
        """Return the matrix with these values in place of the column's."""
        columns = self.coded.columns
        if isinstance(feature, Spline):
            changed = self.coded.spline_values | {feature.name: np.broadcast_to(values, len(columns.numbers))}
            return self.layout.matrix(replace(self.coded, spline_values=changed))
        numbers = columns.numbers.astype(np.float64)
        numbers[:, columns.numeric.index(feature.name)] = values
        return self.layout.matrix(replace(self.coded, columns=replace(columns, numbers=numbers)))

    def derivative(self, feature: Numeric | Spline) -> Any:
        """Return the derivative of the matrix in the column. A missing number counts as its stand-in."""
        values = self.coded.values(feature)
        scale = np.ptp(feature.knots) if isinstance(feature, Spline) else max(1, np.abs(values).max())
        step = RELATIVE_STEP * scale
        return (self.with_numbers(feature, values + step) - self.with_numbers(feature, values - step)) / (
            2 * step
        )

    def variations(self, column: str) -> tuple[Any, Iterator[Any]]:
        """Return a grid over a numeric column, or a list of a column's levels, and the matrix for each."""
        names = column_names(self.layout.names)
        if column not in names:
            raise ValueError(f"There is no column {column!r}. The columns are {listing(names)}.")
        feature = self.layout.features[names.index(column)]
        if not isinstance(feature, Categorical):
            values = self.coded.values(feature)
            grid = np.linspace(values.min(), values.max(), GRID_POINTS)
            return grid, map(partial(self.with_numbers, feature), grid)
        if feature.width >= WIDE_LEVELS:
            raise ValueError(
                f"Column {column!r} has {feature.width:,} levels, but this takes fewer than {WIDE_LEVELS}."
            )
        keys = [feature.reference_key()] * bool(feature.reference) + feature.output_keys()
        labels = [name.removeprefix("=") for name in output_names(keys, {feature.name: ""})]
        return labels, map(partial(self.with_level, feature), level_positions(feature))


def level_positions(feature: Categorical) -> list[int]:
    """Return the position of each level among the column's outputs, with any reference first."""
    return [REFERENCE] * bool(feature.reference) + list(range(feature.width))


def layout_of(encoder: Encoder | None, n_features: int) -> Layout:
    """Return the encoder's layout, or without one that of plain numbered columns."""
    return encoder._fitted_layout() if encoder else Layout(list(map(Numeric, range(n_features))))

"""The Encoder: how a data frame's columns become a model's features."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from copy import copy
from operator import is_
from typing import Any, Self

import numpy as np

from fastlogreg.compat import TransformerMixin
from fastlogreg.deferred import is_sparse_matrix, sp
from fastlogreg.design.dense import DenseMatrix
from fastlogreg.design.encoded_table import EncodedTable
from fastlogreg.frames.columns import (
    Columns,
    Name,
    names_of,
    read_columns,
    read_training_columns,
)
from fastlogreg.frames.curves import Spline
from fastlogreg.frames.interactions import is_factor
from fastlogreg.frames.layout import CodedColumns, Layout, Unseen
from fastlogreg.frames.learning import LayoutOptions, extended_features, learn_layout, with_distributions
from fastlogreg.frames.matching import training_positions
from fastlogreg.frames.one_row import row_margins
from fastlogreg.frames.outputs import EncoderOutputs
from fastlogreg.frames.parameters import DICT_PARAMETERS, EncoderParameters
from fastlogreg.frames.products import TableProducts
from fastlogreg.frames.readers.base_table import CHUNK_CELLS, Kind, Table
from fastlogreg.frames.readers.tables import read
from fastlogreg.frames.statistics import ColumnStatistics, LevelCounts, compute_statistics
from fastlogreg.inputs.alignment import misalignment
from fastlogreg.messages import listing, warn
from fastlogreg.pickling import VersionedEstimator, public

# Up to this many rows and numbers, a Python loop beats the fixed cost of reading whole columns.
_FEW_ROWS = 32
_FEW_NUMBERS = 512


@public
class Encoder(EncoderParameters, EncoderOutputs, TransformerMixin, VersionedEstimator):
    """Turn a pandas, Polars or Arrow table into a numeric matrix.

    Numbers pass through. Strings and categoricals become one 0/1 column per level, in place, and in their
    declared order or else sorted; a missing category is a level of its own. Later tables are matched by
    column name and level value.

    Parameters
    ----------
    categorical : "auto" or list, default="auto"
        Columns to read as categories besides the string and categorical ones, such as integer IDs.
    min_frequency : int or float, default=1
        Levels with fewer rows than this share one column. A value below 1 is a fraction of the rows.
    missing : {"error", "indicator"}, default="error"
        For a missing number, "indicator" puts in the training mean, and adds a flag column if the training
        rows had missing values in that column.
    unknown : {"warn", "error", "ignore"}, default="warn"
        What to say about a level not seen in training. It counts as the frequency-weighted average level.
        The same goes for a missing number that is filled in, if its column had none in training.
    reference : dict, optional
        Maps a column to the level that gets no output column. In an unpenalised fit the other columns drop
        their first level.
    splines : dict, optional
        Maps a numeric column to the degrees of freedom of a natural cubic spline, or to all its knots.
    bins : dict, optional
        Maps a numeric column to a number of bins of equal weight, or to the edges between its bins.
    interactions : list of tuples, optional
        The columns whose products are added, after all the other outputs.

    Attributes
    ----------
    feature_names_in_ : ndarray of str
        The input columns, if their names are strings.
    n_features_in_ : int
    is_level_ : ndarray of bool
        Which output columns are 0/1 flags made by the encoder.
    source_ : ndarray of int
        The term behind each output column: an input column's position, or after those an interaction.
    """

    _labels: Sequence[str] = ()  # the reprs of a training frame's column labels, if those are not strings

    def __init__(
        self,
        categorical: str | Sequence[Name] = "auto",
        min_frequency: float = 1,
        missing: str = "error",
        unknown: str = "warn",
        reference: Mapping[Name, Any] | None = None,
        *,
        splines: Mapping[Name, Any] | None = None,
        bins: Mapping[Name, Any] | None = None,
        interactions: Sequence[Sequence[Name]] | None = None,
    ) -> None:
        self.categorical = categorical
        self.min_frequency = min_frequency
        self.missing = missing
        self.unknown = unknown
        self.reference = reference
        self.splines = splines
        self.bins = bins
        self.interactions = interactions

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Learn the columns and levels of X, leaving out rows of zero weight. `y` is ignored."""
        return self.fit_statistics(self.column_statistics(X, sample_weight))

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None) -> np.ndarray | sp.csr_array:
        """Fit and transform, reading each column once."""
        return self._for_output(self.learn_transform(X, sample_weight))

    def transform(self, X: Any) -> np.ndarray | sp.csr_array:
        """Encode X: a dense array if there are few levels, otherwise CSR.

        In a column of more than 128 levels an unseen level is left as zeros, because its average would fill
        the row. A model's own predictions have no such limit.
        """
        return self._for_output(self.encode(X))

    def learn_transform(
        self, frame: Any, weights: Any = None, drop_reference: bool = False
    ) -> np.ndarray | sp.csr_array:
        """Fit to one table and return its matrix, which scikit-learn's `set_output` does not wrap."""
        columns, statistics = self._read_with_statistics(frame, weights)
        layout = self._make_layout(statistics, drop_reference, columns)
        matrix = layout.matrix(layout.code(columns))
        self._set_layout(layout, statistics.labels)
        return matrix

    def learn_table(self, table: Table, weights: Any, drop_reference: bool) -> np.ndarray | EncodedTable:
        """Do the same for a fit, which reads the columns where they lie."""
        columns, statistics = self._read_with_statistics(table, weights)
        self._set_layout(self._make_layout(statistics, drop_reference, columns), statistics.labels)
        return self.table_of(columns)

    def begin_stream(self, frame: Any, weights: Any, drop_reference: bool) -> Self:
        """Fit to the first batch of a stream."""
        columns, statistics = self._read_with_statistics(frame, weights)
        layout = self._make_layout(statistics, drop_reference, columns, is_first_batch=True)
        return self._set_layout(layout, statistics.labels)

    def extend_transform(self, frame: Any, weights: Any, earlier_weight: float) -> tuple[Self, Any]:
        """Return an encoder that has the table's new levels and missing-value flags too, and its matrix.

        This encoder is not changed. `earlier_weight` is that of the rows behind its levels. `unknown="error"`
        still refuses a new level.
        """
        layout = self._fitted_layout()
        table, positions = self._match_columns(frame)
        columns = self._columns(table, positions)
        if self.unknown == "error" and earlier_weight:
            self._report_unseen(layout.code(columns).unseen)
        min_rows = self._min_rows(len(columns.numbers))
        features = extended_features(layout, table, positions, columns, weights, min_rows, earlier_weight)
        encoder = self
        if not all(map(is_, features, layout.features)):
            encoder = copy(self)._set_layout(
                Layout(features, layout.rounds_decimals, layout.interaction_columns), self._labels
            )
        return encoder, encoder._layout.matrix(encoder._layout.code(columns))

    def column_statistics(self, frame: Any, weights: Any = None) -> ColumnStatistics:
        """Return one table's column statistics, without fitting. They can be pickled and added."""
        return self._read_with_statistics(frame, weights)[1]

    def fit_statistics(self, statistics: ColumnStatistics, drop_reference: bool = False) -> Self:
        """Fit from the column statistics of one table, or from their sum over several."""
        return self._set_layout(self._make_layout(statistics, drop_reference), statistics.labels)

    def encode(self, frame: Any) -> np.ndarray | sp.csr_array:
        """Transform a table into a matrix, which scikit-learn's `set_output` does not wrap."""
        return self._fitted_layout().matrix(self._code(*self._match_columns(frame)))

    def encode_table(self, table: Table) -> np.ndarray | EncodedTable:
        """Do the same for a fit, which reads the columns where they lie."""
        return self._fitted_layout().for_fit(self._code(*self._match_columns(table)))

    def transform_for_scoring(
        self, frame: Any, coef: np.ndarray, n_jobs: int | None = 1
    ) -> tuple[Any, np.ndarray | None]:
        """Return the X and `coef` with which `predict_rows` scores the table most cheaply."""
        layout = self._fitted_layout()
        if coef.shape[1:] != (layout.width,):
            raise ValueError(f"Expected {layout.width} coefficients per class, got shape {coef.shape}.")
        if type(frame) is dict and isinstance(layout.names[0], str):
            row = [frame.get(name, ...) for name in layout.names]  # a row that lacks a key is declined
            if scored := self._score_rows([row], coef):
                return scored
        table, positions = self._match_columns(frame)
        is_few = 0 < table.n_rows <= _FEW_ROWS and table.n_rows * len(layout.numeric) <= _FEW_NUMBERS
        if is_few and (scored := self._score_rows(table.rows(positions), coef)):
            return scored
        # Margins that are much smaller than a large table are cheaper to make than a checked copy of it.
        shrinks = 2 * len(coef) < layout.width and table.n_rows * layout.width > CHUNK_CELLS
        if shrinks and layout.is_plain and set(table.kinds(positions)) == {Kind.NUMBER}:
            with suppress(ValueError):  # a missing or bad value, which `_code` imputes or reports
                parts = (DenseMatrix(part, n_jobs) for part in table.row_chunks(positions))
                stacked = np.vstack([part.predict(coef, np.zeros(len(coef))) for part in parts])
                return stacked, None
        coded = self._code(table, positions)
        if layout.is_plain:
            return layout.filled_numbers(coded.columns), coef
        return TableProducts(layout, coded, coef, n_jobs), None

    @property
    def passes_through(self) -> bool:
        """This is True if every column is a number that is left as it is."""
        layout = self._fitted_layout()
        return self.missing != "indicator" and not (layout.categorical or layout.built)

    def to_state(self) -> dict[str, Any]:
        """Return the parameters and whatever has been learned, as decimals and values that JSON can hold."""
        layout = getattr(self, "_layout", Layout([]))
        return {"params": self._plain_parameters(), "labels": list(self._labels)} | layout.to_state()

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        """Rebuild the encoder that `to_state` described."""
        params = state["params"]
        encoder = cls(**params | {name: dict(params[name]) for name in DICT_PARAMETERS if params.get(name)})
        if state["columns"]:
            encoder._set_layout(Layout.from_state(state), state["labels"])
        return encoder

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.string = True
        tags.input_tags.allow_nan = self.missing == "indicator"
        return tags

    def __copy__(self) -> Self:
        duplicate = type(self).__new__(type(self))
        duplicate.__dict__ = self.__dict__.copy()
        return duplicate

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        return state | {"_layout": self._layout.to_state()} if "_layout" in state else state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if isinstance(layout := state.get("_layout"), dict):
            state = state | {"_layout": Layout.from_state(layout)}
        super().__setstate__(state)

    def _score_rows(self, rows: Iterable[Any], coef: np.ndarray) -> tuple[np.ndarray, None] | None:
        """Do as `transform_for_scoring` for rows of Python values. Return None if `row_margins` does."""
        unseen: Unseen = {}
        margins = []
        for row in rows:
            if (found := row_margins(self._layout, row, coef, unseen)) is None:
                return None
            margins.append(found)
        self._report_unseen(unseen)
        return np.array(margins), None

    def _for_output(self, matrix: Any) -> np.ndarray | sp.csr_array:
        """Return the matrix, made dense if scikit-learn's `set_output` is to turn it into a data frame."""
        if not (is_sparse_matrix(matrix) and (sklearn := sys.modules.get("sklearn"))):
            return matrix
        own = getattr(self, "_sklearn_output_config", {})
        container = own.get("transform", sklearn.get_config()["transform_output"])
        return matrix if container == "default" else matrix.toarray()

    def _read_with_statistics(self, frame: Any, weights: Any) -> tuple[Columns, ColumnStatistics]:
        table = read(frame)
        columns, names = self.read_for_fit(table)
        if warning := misalignment(("X", "sample_weight"), (table.native, weights)):
            warn(warning)
        return columns, self.statistics_of(columns, names, weights)

    def statistics_of(self, columns: Columns, names: list[Name], weights: Any) -> ColumnStatistics:
        """Return all that this encoder needs to know of the columns that have been read."""
        statistics = compute_statistics(columns, names, weights, self.missing == "indicator")
        terms = self._wanted_terms(names)
        return with_distributions(statistics, columns, weights, terms) if any(terms) else statistics

    def read_for_fit(self, frame: Any) -> tuple[Columns, list[Name]]:
        """Return a table's columns and their names. Dtypes and `categorical` decide which are factors."""
        self._check_parameters()
        table = read(frame)
        names = names_of(table)
        return read_training_columns(table, names, self._listed_columns(names)), names

    def read_for_transform(self, frame: Any) -> tuple[Columns, list[Name]]:
        """Return a table's training columns and their names, in the training order."""
        return self._columns(*self._match_columns(frame)), self._layout.names

    def table_of(self, columns: Columns) -> np.ndarray | EncodedTable:
        """Encode for a fit the columns that have been read, without reporting unseen levels."""
        return self._layout.for_fit(self._layout.code(columns))

    def _make_layout(
        self,
        statistics: ColumnStatistics,
        drop_reference: bool,
        columns: Columns | None = None,
        is_first_batch: bool = False,
    ) -> Layout:
        """Return the layout that the statistics call for.

        If `columns` is given, the error for missing values is left to `Layout.code`, which names the row.
        """
        if not statistics.n_rows:
            raise ValueError("X has no rows, or every row's weight is zero.")
        listed = self._listed_columns(list(statistics.columns))
        references = self._references(list(statistics.columns))
        terms = self._wanted_terms(list(statistics.columns))
        unbinned = [name for name in references if name not in terms.bins]
        if numeric := [name for name in unbinned if not isinstance(statistics.columns[name], LevelCounts)]:
            raise ValueError(f"reference names {listing(numeric)}, which X does not hold as categories.")
        min_rows = self._min_rows(statistics.n_rows)
        options = LayoutOptions(
            min_rows, listed, references, drop_reference, self.missing == "indicator", terms
        )
        return learn_layout(
            statistics, options, refuses_missing=columns is None, is_first_batch=is_first_batch
        )

    def _set_layout(self, layout: Layout, labels: Sequence[str]) -> Self:
        """Keep the layout and the training labels, and set the fitted attributes from them."""
        self._layout = layout
        self._labels = labels
        self.n_features_in_ = len(layout.names)
        if isinstance(layout.names[0], str):
            self.feature_names_in_ = np.array(layout.names, dtype=object)
        elif hasattr(self, "feature_names_in_"):
            del self.feature_names_in_
        self.source_ = np.repeat(np.arange(len(layout.widths)), layout.widths)
        self.is_level_ = np.ones(layout.width, dtype=bool)
        self.is_level_[layout.number_outputs] = False
        for term, start in layout.built:
            n_outputs = term.n_functions if isinstance(term, Spline) else term.width
            self.is_level_[start : start + n_outputs] = is_factor(term)
        return self

    def _match_columns(self, frame: Any) -> tuple[Table, list[int]]:
        """Return the table, and the position in it of each training column."""
        names = self._fitted_layout().names
        table = read(frame)
        return table, training_positions(table, names, self._labels)

    def _columns(self, table: Table, positions: list[int]) -> Columns:
        """Read the training columns from these positions of the table."""
        layout = self._layout
        categorical = set(layout.names).difference(layout.number_names)
        by_name = dict(zip(layout.names, positions, strict=True))
        return read_columns(table, by_name, categorical, layout.rounds_decimals)

    def coded(self, frame: Any) -> tuple[Layout, CodedColumns]:
        """Return the layout, and a table's columns matched to it."""
        return self._fitted_layout(), self._code(*self._match_columns(frame))

    def _code(self, table: Table, positions: list[int]) -> CodedColumns:
        """Read and code the training columns, and report any unseen levels."""
        coded = self._layout.code(self._columns(table, positions))
        self._report_unseen(coded.unseen)
        return coded

    def _report_unseen(self, unseen: Unseen) -> None:
        """Warn about unseen levels and missing numbers, raise ValueError or do nothing, as `unknown` says."""
        if not unseen or self.unknown == "ignore":
            return
        if self.unknown == "error":
            raise ValueError(self._layout.describe_unseen(unseen, is_error=True))
        warn(self._layout.describe_unseen(unseen, is_error=False))

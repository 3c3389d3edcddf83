"""The arguments of `fit_many`: which models there are, and each one's rows, labels and weights."""

from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple, Self

import numpy as np

from fastlogreg.deferred import is_sparse_matrix
from fastlogreg.design.matrix import read_only
from fastlogreg.design.sparse import checked_storage
from fastlogreg.inputs.alignment import misalignment
from fastlogreg.inputs.arrays import (
    as_numbers,
    check_length,
    check_offsets,
    check_sparse,
    check_weights,
    count_rows,
)
from fastlogreg.inputs.classes import LARGEST_TOTAL_WEIGHT, check_weight_size, warn_of_misspellings
from fastlogreg.inputs.containers import as_array, is_frame
from fastlogreg.inputs.counts import CountEvidence, read_counts, refuse_rates
from fastlogreg.inputs.labels import as_labels, encode_labels, refuse_continuous
from fastlogreg.inputs.outcomes import Outcomes, class_factors, with_class_factors
from fastlogreg.kernels.arguments import Targets
from fastlogreg.kernels.tasks import by_rows, converted, extremes
from fastlogreg.messages import RowError, listing, warn

ZERO_AND_ONE = np.array([0, 1])
ONE_WAY = (
    "fit_many fits a model for each column of a 2-D y, each column of a 2-D sample_weight, "
    "or each value of `by`"
)


class Groups(NamedTuple):
    """Group k has the rows `rows[edges[k] : edges[k + 1]]`."""

    codes: np.ndarray  # of each row
    rows: np.ndarray
    edges: np.ndarray

    @classmethod
    def of(cls, codes: np.ndarray, n_groups: int) -> Self:
        is_sorted = (codes[1:] >= codes[:-1]).all()
        rows = np.arange(len(codes)) if is_sorted else np.argsort(codes, kind="stable")
        edges = np.append(
            (codes if is_sorted else codes[rows]).searchsorted(np.arange(n_groups, dtype=codes.dtype)),
            len(codes),
        )
        return cls(codes, rows, edges)

    def rows_of(self, k: int) -> np.ndarray:
        return self.rows[self.edges[k] : self.edges[k + 1]]


@dataclass(frozen=True)
class ManyOutcomes:
    """A *table* here is a checked array or CSC matrix, with a column for each model or one for them all."""

    keys: np.ndarray
    classes: np.ndarray
    y: Any  # a table of positions in `classes`, or of successes if there are trials
    weights: Any  # a table, or None
    trials: Any  # likewise
    offsets: np.ndarray | None  # 1 × rows
    class_weight: Any
    groups: Groups | None = None

    def targets(self, models: slice) -> tuple[Targets, np.ndarray]:
        """Return these models' targets, and their class totals as models × 2. Groups share one target."""
        labels = self.proportions(models)
        parts = [lines_of(table, models) for table in (self.weights, self.trials) if table is not None]
        weights = reduce(np.multiply, parts) if parts else None
        totals = self.class_totals(labels, weights)
        if self.class_weight is not None:
            factors = np.broadcast_to(class_factors(self.class_weight, self.classes, totals), totals.shape)
            by_row = factors[self.groups.codes].T[:, None] if self.groups else factors.T[..., None]
            _, labels, weights = with_class_factors(Outcomes(self.classes, labels, weights), by_row)
            totals = totals * factors
        check_weight_size(totals.sum(axis=1).max(), LARGEST_TOTAL_WEIGHT)
        arrays = labels, np.empty((1, 0)) if weights is None else weights, self.offsets
        targets = (np.empty((0, 0)) if array is None else converted(array, np.float64) for array in arrays)
        return Targets(*map(read_only, targets)), totals[models] if self.groups else totals

    def class_totals(self, labels: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
        sides = 1 - labels, labels
        if self.groups:
            by_row = (side[0] if weights is None else side[0] * weights[0] for side in sides)
            return np.column_stack([np.bincount(self.groups.codes, own, len(self.keys)) for own in by_row])
        if weights is None:
            return np.column_stack([side.sum(axis=1) for side in sides])
        return np.column_stack([np.einsum("...i,...i", side, weights) for side in sides])

    @property
    def has_own_weights(self) -> bool:
        """This tells whether the models' weights come from different columns."""
        return any(table is not None and table.shape[1] > 1 for table in (self.weights, self.trials))

    def shared_labels(self) -> np.ndarray | None:
        """Return the fraction of successes in each row, if that is the same for all the models."""
        if self.y.shape[1] > 1 or (self.trials is not None and self.trials.shape[1] > 1):
            return None
        return self.proportions(slice(1))[0]

    def proportions(self, models: slice) -> np.ndarray:
        """Return these models' fractions of successes, as models × rows, or as one row for them all."""
        labels = lines_of(self.y, models)
        if self.trials is None:
            return labels
        trials = lines_of(self.trials, models)
        return np.minimum(labels, trials) / np.where(trials > 0, trials, 1)

    def pooled_weights(self) -> np.ndarray | None:
        """Return each row's mean weight over the models, without class weights."""
        given = [
            np.ravel(table.mean(axis=1, dtype=np.float64))
            for table in (self.weights, self.trials)
            if table is not None
        ]
        return np.prod(given, axis=0) if given else None


def lines_of(table: Any, models: slice) -> np.ndarray:
    """Return these columns of a table, or its only one, as the rows of a float64 array."""
    columns = table if table.shape[1] == 1 else table[:, models]
    if is_sparse_matrix(columns):
        return columns.T.toarray().astype(np.float64, copy=False)
    return by_rows(np.asarray, np.empty(columns.shape[::-1]).T, columns).T


def check_many(
    X: Any, y: Any, by: Any, sample_weight: Any, offset: Any, trials: Any, class_weight: Any
) -> ManyOutcomes:
    """Check every argument but the values of X."""
    n_rows = count_rows(X)
    given = {"y": y, "sample_weight": sample_weight, "trials": trials}
    if y is None:
        as_labels(y)  # raises the usual error
    tables = {name: as_table(values, name, n_rows) for name, values in given.items() if values is not None}
    widths = {name: table.shape[1] for name, table in tables.items() if table.ndim == 2}
    tables = {name: table if table.ndim == 2 else table[:, None] for name, table in tables.items()}
    groups = None
    if by is None:
        keys = column_keys(given, widths)
    else:
        if max(widths.values(), default=1) > 1:
            raise ValueError(
                f"{ONE_WAY}. With `by`, {max(widths, key=widths.__getitem__)} must have one column."
            )
        keys, codes = encode_labels(by, "by")
        check_length(codes, n_rows, "by")
        groups = Groups.of(codes, len(keys))
    weights, counts = (checked_weights(tables.get(name), name) for name in ("sample_weight", "trials"))
    if counts is None:
        classes, labels = checked_labels(tables["y"])
    else:
        classes, labels = ZERO_AND_ONE, checked_successes(tables["y"], counts)
    arguments = {"X": X, "by": by, "offset": offset} | given
    if warning := misalignment(list(arguments), list(arguments.values())):
        warn(warning)
    return ManyOutcomes(
        keys, classes, labels, weights, counts, check_offsets(offset, n_rows, 1), class_weight, groups
    )


def as_table(values: Any, name: str, n_rows: int) -> Any:
    """Return a vector, an array of two dimensions, or CSC. A single weight stands for every row."""
    if is_sparse_matrix(values) and values.ndim == 2:
        table = check_sparse(values, keep_coo=False)
        checked_storage(table)  # raises for indices that SciPy would follow out of bounds
        table = table.tocsc(copy=True)
        table.sum_duplicates()
    else:
        table = as_array(values.toarray() if is_sparse_matrix(values) else values, name)
        if table.ndim == 1 and name == "y":
            table = as_labels(values)
        if not table.ndim and name != "y":
            table = np.full(n_rows, table)
    if table.ndim not in (1, 2) or 0 in table.shape[1:]:
        raise ValueError(
            f"{name} must be a vector, or have a column for each model, but has shape {table.shape}."
        )
    check_length(range(table.shape[0]), n_rows, name)
    return table


def column_keys(given: dict[str, Any], widths: dict[str, int]) -> np.ndarray:
    """Return the column names of the first data frame among the 2-D arguments, or else their positions."""
    if not widths:
        raise ValueError(
            f"{ONE_WAY}, but was given none of those. For one model per class, use OneVsRestClassifier."
        )
    n_models = max(widths.values())
    if set(widths.values()) - {1, n_models}:
        raise ValueError(f"The 2-D arguments must have the same number of columns, but have {widths}.")
    frames = [given[name] for name, width in widths.items() if width == n_models and is_frame(given[name])]
    names = [list(getattr(frame, "column_names", None) or frame.columns) for frame in frames]
    if not names:
        return np.arange(n_models)
    if len(set(names[0])) < n_models:
        raise ValueError("The columns that name the models must have distinct names.")
    if any(other != names[0] and set(other) == set(names[0]) for other in names):
        raise ValueError(
            "The 2-D arguments have the same columns in different orders. Put them in one order."
        )
    return np.fromiter(names[0], object, n_models)


def each_column(check: Any, *tables: Any) -> list[Any]:
    """Return `check` of each model's columns of the tables. Its error for a row gets the column's number."""
    answers = []
    n_columns = max(table.shape[1] for table in tables)
    for k in range(n_columns):
        columns = (table if table.shape[1] == 1 else table[:, k : k + 1] for table in tables)
        try:
            answers.append(check(*((c.toarray() if is_sparse_matrix(c) else c)[:, 0] for c in columns)))
        except RowError as error:
            raise error.within(f"In the column at position {k}: " if n_columns > 1 else "", 0) from None
    return answers


def checked_weights(table: Any, name: str) -> Any:
    """Return a table of numbers that are finite and not negative, or None for None."""
    if table is None:
        return None
    table = table if is_sparse_matrix(table) else as_numbers(table, name)
    values = table.data if is_sparse_matrix(table) else table
    least, greatest = extremes(values) if values.size else (0, 0)
    if not 0 <= least <= greatest < np.inf:
        each_column(lambda column: check_weights(column, len(column), name) is None, table)
    return table


def checked_successes(table: Any, trials: Any) -> Any:
    table = table if is_sparse_matrix(table) else as_numbers(table, "y")
    evidence = each_column(lambda y, n: read_counts(y, n, None)[1], table, trials)
    refuse_rates(max(evidence, default=CountEvidence.NONE))
    return table


def checked_labels(table: Any) -> tuple[np.ndarray, Any]:
    """Return the two classes that all the models share, and the table of positions among them."""
    if is_sparse_matrix(table):
        if (is_other := (table.data != 0) & (table.data != 1)).any():
            entry = is_other.argmax()
            found = f"A sparse y may hold only 0 and 1, but has {table.data[entry]:g} at row "
            raise RowError(found, table.indices[entry])
        return ZERO_AND_ONE, table
    order: Any = "F" if table.flags.f_contiguous else "C"
    try:
        classes, codes = encode_labels(table.ravel(order))
    except RowError:
        each_column(lambda column: encode_labels(column) is None, table)
        raise
    refuse_continuous(classes)
    codes = codes.reshape(table.shape, order=order)
    if len(classes) > 2:
        raise ValueError(
            f"The models must all have the same two classes, but y holds {listing(classes.tolist())}. "
            "For a model for each class, give OneVsRestClassifier a single column of labels."
        )
    if len(classes) == 2:
        warn_of_misspellings(classes)
        return classes, codes
    if classes.tolist() not in ([], [0], [1]):
        raise ValueError(f"y holds only {classes.tolist()[0]!r}, so the other class is unknown. Use 0 and 1.")
    return ZERO_AND_ONE.astype(classes.dtype), codes + np.uint8(classes.tolist() == [1])

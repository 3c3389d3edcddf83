"""An importance sample of bounded size, drawn from batches before it is known how many rows there will be.

A row is kept with probability proportional to its weight times its scaled row norm, over its class's total
weight. So the rows of rare classes, levels and flags are all kept. A kept row's weight is divided by its
probability. A sample is thus itself a weighted batch, and can be joined to others and subsampled again.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fastlogreg.deferred import is_sparse_matrix
from fastlogreg.design.dense import DenseMatrix
from fastlogreg.design.formats import stacked
from fastlogreg.design.matrix import LARGEST_VALUE, DesignMatrix
from fastlogreg.design.sparse import SparseMatrix
from fastlogreg.frames.columns import Columns, Name
from fastlogreg.frames.readers.base_table import Factors
from fastlogreg.inputs.outcomes import Outcomes
from fastlogreg.objective.interface import HESSIAN_LIMIT
from fastlogreg.objective.memory_loss import MEDIAN_ROWS
from fastlogreg.out_of_core.coded_batch import CodedBatch, merge_classes, recode_outcomes

# A sample takes the first size, or up to the second if it would have too few rows for each coefficient.
USUAL_BYTES = 2**23
MAX_BYTES = 2**28
ROWS_PER_COEFFICIENT = 16
# Each round caps the probabilities at 1, and the next spreads the excess over the other rows.
CAPPING_ROUNDS = 4


def sample_capacity(batch: CodedBatch) -> int:
    """Return the number of rows that a sample of data like this batch may have."""
    X: Any = batch.columns.numbers
    factors = batch.columns.factors
    n_classes = len(batch.outcomes.classes)
    n_outputs = 1 if n_classes <= 2 else n_classes
    words_per_row = 1.5 * X.nnz / max(1, len(batch)) if is_sparse_matrix(X) else X.shape[1]
    row_bytes = 8 * (words_per_row + 1.5 * len(factors) + n_outputs + 3)
    n_coefficients = n_outputs * (1 + X.shape[1] + sum(len(levels) for _, levels in factors.values()))
    # Where no Hessian is formed, a starting point saves little.
    needed = ROWS_PER_COEFFICIENT * n_coefficients if n_coefficients <= HESSIAN_LIMIT else 0
    return int(max(USUAL_BYTES / row_bytes, min(needed, MAX_BYTES / row_bytes), MEDIAN_ROWS))


def typical_rows(weights: np.ndarray) -> np.ndarray:
    """Return a few row numbers drawn by weight, which undoes an importance sample's bias to outliers."""
    cumulative = np.cumsum(weights)
    return np.searchsorted(cumulative, (np.arange(MEDIAN_ROWS) + 0.5) / MEDIAN_ROWS * cumulative[-1])


def inverse_frequencies(codes: np.ndarray, weight_fractions: np.ndarray) -> np.ndarray:
    """Return, for each row, 1 over the fraction of the total weight that has the row's code."""
    codes = codes.astype(np.intp, copy=False)  # once, rather than in each call below
    return (1 / np.maximum(np.bincount(codes, weight_fractions), 1 / LARGEST_VALUE)).take(codes)


def scaled_row_norms(columns: Columns, weight_fractions: np.ndarray, n_jobs: int | None) -> np.ndarray:
    """Return each encoded row's squared norm, with every column scaled to a mean square of 1.

    A level, or a flag for missing values, adds its inverse frequency. Bad values raise ValueError.
    """
    X = columns.numbers
    code_columns = [codes for codes, _ in columns.factors.values()]
    if columns.with_missing:
        X = X.copy("K")
        for j in columns.with_missing:
            is_missing = np.isnan(X[:, j])
            X[is_missing, j] = 0 if is_missing.all() else X[is_missing.argmin(), j]
            code_columns.append(is_missing.view(np.uint8))
    from_levels: Any = sum(inverse_frequencies(codes, weight_fractions) for codes in code_columns)
    if not X.shape[1]:
        return from_levels
    if is_sparse_matrix(X):
        matrix: DesignMatrix = SparseMatrix.from_scipy(X, n_jobs)
    else:
        matrix = DenseMatrix(X, n_jobs, False, DenseMatrix.centre_of(X, typical_rows(weight_fractions)))
    squares = matrix.moments(weight_fractions[None])[1][0, :-1]
    scales = np.divide(1, squares, out=np.zeros(squares.shape), where=squares > 1 / LARGEST_VALUE)
    return from_levels + matrix.scan_scaled(scales)[0]


def subsample(batch: CodedBatch, n_rows: float, seed: int, n_jobs: int | None) -> CodedBatch:
    """Copy about `n_rows` rows, reweighted to estimate the batch's loss. Bad values raise ValueError."""
    classes, labels, weights = batch.outcomes
    if weights is None:
        weights = np.broadcast_to(1.0, len(batch))
    weight_fractions = weights / (weights.sum() or 1)
    class_codes = labels + 0.5 if batch.outcomes.has_trials else labels  # proportions round to a class
    # The products are in place, since a Dask worker gets each new array from the system, page by page.
    probabilities = inverse_frequencies(class_codes, weight_fractions)
    probabilities *= weight_fractions
    probabilities *= scaled_row_norms(batch.columns, weight_fractions, n_jobs)
    if np.count_nonzero(weight_fractions) <= n_rows:
        probabilities = np.sign(weight_fractions)
    else:
        for _ in range(CAPPING_ROUNDS):
            probabilities *= n_rows / probabilities.sum()
            if probabilities.max() < 1:
                break
            np.minimum(probabilities, 1, out=probabilities)
    rows = np.flatnonzero(np.random.default_rng(seed).random(len(batch)) < probabilities)
    columns = batch.columns
    factors = {name: take_factor_rows(factor, rows) for name, factor in columns.factors.items()}
    return CodedBatch(
        replace(columns, numbers=columns.numbers[rows], factors=factors),
        batch.names,
        Outcomes(classes, labels[rows], weights[rows] / probabilities[rows]),
        None if batch.offsets is None else batch.offsets[rows],
    )


def take_factor_rows(factor: Factors, rows: np.ndarray) -> Factors:
    """Return these rows of a categorical column, without the levels that they do not use."""
    codes, levels = factor
    used, new_codes = np.unique(codes[rows], return_inverse=True)
    return new_codes, [levels[code] for code in used.tolist()]


def align_numeric_columns(columns: Columns, numeric: list[Name]) -> Columns:
    """Return the columns with just those in `numeric` as numbers, in that order.

    Any other numeric column was read as numbers only because it is all NaN, so it becomes categorical.
    """
    if columns.numeric == numeric:
        return columns
    position = {name: j for j, name in enumerate(columns.numeric)}
    order = [position.pop(name) for name in numeric]
    all_missing = dict.fromkeys(position, (np.zeros(len(columns.numbers), np.intp), [None]))
    with_missing = [new for new, old in enumerate(order) if old in columns.with_missing]
    factors = columns.factors | all_missing
    return Columns(numeric, columns.numbers[:, order], with_missing, factors, columns.text)


def concatenate_samples(samples: Sequence[CodedBatch]) -> CodedBatch:
    """Return one sample with the rows of them all, over the union of their classes and levels."""
    first = samples[0]
    if len(samples) == 1:
        return first
    categorical = {name for sample in samples for name in sample.columns.factors}
    numeric = [name for name in first.columns.numeric if name not in categorical]
    tables = [align_numeric_columns(sample.columns, numeric) for sample in samples]
    numbers = stacked([table.numbers for table in tables])
    factors = {
        name: concatenate_factors([table.factors[name] for table in tables]) for name in tables[0].factors
    }
    with_missing = sorted({j for table in tables for j in table.with_missing})
    classes, positions = merge_classes([sample.outcomes.classes for sample in samples])
    outcomes = [
        recode_outcomes(sample.outcomes, classes, class_positions)
        for sample, class_positions in zip(samples, positions, strict=True)
    ]
    _, labels, weights = zip(*outcomes, strict=True)
    return CodedBatch(
        Columns(numeric, numbers, with_missing, factors, set()),
        first.names,
        Outcomes(classes, np.concatenate(labels), np.concatenate(weights)),
        None if first.offsets is None else np.concatenate([sample.offsets for sample in samples]),
    )


def concatenate_factors(factors: list[Factors]) -> Factors:
    """Join the pieces of a categorical column, recoded to one list of levels."""
    code_of: dict[object, int] = {}
    pieces = []
    for codes, levels in factors:
        new_codes = np.array([code_of.setdefault(level, len(code_of)) for level in levels], np.intp)
        pieces.append(new_codes.take(codes))
    return np.concatenate(pieces), list(code_of)

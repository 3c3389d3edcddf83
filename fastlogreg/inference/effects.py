"""Predictions with their errors, by the delta method, for two classes.

For a row a of the design matrix, the margin aᵀβ has the variance aᵀVa. A mean m(β) over rows has the
variance ∇mᵀ·V·∇m. V is the summary's covariance, of whatever kind.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from fastlogreg.deferred import is_sparse_matrix, sp, special
from fastlogreg.design.table_matrix import WIDE_LEVELS
from fastlogreg.frames.features import Categorical
from fastlogreg.frames.term_names import column_names
from fastlogreg.frames.what_if import EncodedRows, level_offsets
from fastlogreg.inference.factored import ProductSum, diagonal_of

# Rows are multiplied by the covariance's factors in blocks of this many entries.
BLOCK_ENTRIES = 2**21


class Estimate(NamedTuple):
    value: float
    gradient: np.ndarray  # in the coefficients

    def less(self, other: "Estimate") -> "Estimate":
        return Estimate(self.value - other.value, self.gradient - other.gradient)


class DeltaMethod:
    """Coefficients are in the summary's order, with any intercept first. NaN marks an undetermined one."""

    def __init__(self, coef: np.ndarray, cov_factors: ProductSum, has_intercept: bool) -> None:
        self.is_undetermined = np.isnan(coef)
        self.coef = np.where(self.is_undetermined, 0, coef)
        self.cov_factors = cov_factors
        self.first = int(has_intercept)  # the position of the first feature

    def margins(self, matrix: Any, offsets: np.ndarray | float) -> np.ndarray:
        """Return them, or NaN for a row that depends on an undetermined coefficient."""
        margins = matrix @ self.coef[self.first :] + self.coef[: self.first].sum() + offsets
        if self.is_undetermined.any():
            is_unknown = abs(matrix) @ self.is_undetermined[self.first :] > 0
            margins[is_unknown | self.is_undetermined[: self.first].any()] = np.nan
        return margins

    def sums(self, matrix: Any, weights: np.ndarray) -> np.ndarray:
        """Return Σ weight·a over the rows a, with the intercept's entry."""
        return np.append(np.full(self.first, weights.sum()), weights @ matrix)

    def errors(self, gradients: Any) -> np.ndarray:
        """Return √(gᵀVg) for each row g."""
        factors = tuple((gradients @ left, gradients @ right) for left, right in self.cov_factors)
        return np.sqrt(np.maximum(diagonal_of(factors, gradients.shape[0]), 0))

    def margin_errors(self, matrix: Any) -> np.ndarray:
        width = max(left.shape[1] for left, _ in self.cov_factors if not is_sparse_matrix(left))
        step = 1 + BLOCK_ENTRIES // max(width, 1)
        matrix = matrix.tocsr() if is_sparse_matrix(matrix) else matrix
        stack = sp.hstack if is_sparse_matrix(matrix) else np.hstack
        errors = np.empty(matrix.shape[0])
        for start in range(0, len(errors), step):
            block = matrix[start : start + step]
            rows = stack([np.ones((block.shape[0], self.first)), block])
            errors[start : start + step] = self.errors(sp.csr_array(rows) if is_sparse_matrix(rows) else rows)
        return errors

    def mean_probability(self, matrix: Any, offsets: np.ndarray | float, fractions: np.ndarray) -> Estimate:
        """Return Σ fraction·p over the rows."""
        p = special.expit(self.margins(matrix, offsets))
        return Estimate(fractions @ p, self.sums(matrix, fractions * p * (1 - p)))


def marginal_effects(
    delta: DeltaMethod, rows: EncodedRows, offsets: np.ndarray | float, fractions: np.ndarray
) -> Iterator[tuple[int | str, Estimate]]:
    """Yield the mean effect on the probability of each number and level. `fractions` add up to 1.

    Each comes with the position of its level's output, or else with the name of its column's term.
    A number's effect is Σ fraction·p(1 − p)·ȧᵀβ, where ȧ is the derivative of the row a in that number.
    """
    layout = rows.layout
    p = special.expit(delta.margins(rows.matrix, offsets))
    slopes = fractions * p * (1 - p)
    bends = slopes * (1 - 2 * p)  # the derivative of `slopes` in the margin
    bend_sums = delta.sums(rows.matrix, bends)
    for feature, start, name in zip(layout.features, layout.starts, column_names(layout.names), strict=False):
        if isinstance(feature, Categorical):
            if 0 < feature.width < WIDE_LEVELS:
                levels = level_offsets(feature)
                base, *others = (
                    delta.mean_probability(rows.with_level(feature, k), offsets, fractions) for k in levels
                )
                yield from (
                    (start + k, other.less(base)) for k, other in zip(levels[1:], others, strict=True)
                )
        elif rows.is_linear(feature):
            position = delta.first + start
            coef = np.nan if delta.is_undetermined[position] else delta.coef[position]
            gradient = coef * bend_sums
            gradient[position] += slopes.sum()
            yield name, Estimate(coef * slopes.sum(), gradient)
        else:
            change = rows.derivative(feature)
            rates = change @ delta.coef[delta.first :]
            gradient = delta.sums(rows.matrix, bends * rates)
            gradient[delta.first :] += slopes @ change
            yield name, Estimate(slopes @ rates, gradient)

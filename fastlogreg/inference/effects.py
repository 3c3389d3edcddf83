"""Predictions with their errors, by the delta method, for two classes.

For a row a of the design matrix, the margin aᵀβ has the variance aᵀVa. A mean m(β) over rows has the
variance ∇mᵀ·V·∇m. V is the summary's covariance, of whatever kind.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from fastlogreg.deferred import is_sparse_matrix, sp, special
from fastlogreg.design.table_matrix import WIDE_LEVELS
from fastlogreg.frames.features import Categorical
from fastlogreg.frames.term_names import column_names
from fastlogreg.frames.what_if import EncodedRows, level_positions
from fastlogreg.inference.factored import ProductSum, diagonal_of
from fastlogreg.inference.solutions import Solutions

# Rows are multiplied by the covariance's factors in blocks of this many entries.
BLOCK_ENTRIES = 2**21
# A fit takes the margins of separated rows well beyond this.
SEPARATED_MARGIN = 9


class Estimate(NamedTuple):
    value: float
    gradient: np.ndarray  # in the coefficients

    def less(self, other: "Estimate") -> "Estimate":
        return Estimate(self.value - other.value, self.gradient - other.gradient)


class DeltaMethod:
    """Coefficients are in the summary's order, with any intercept first. What is not estimable is NaN."""

    def __init__(self, solutions: Solutions, cov_factors: ProductSum, has_intercept: bool) -> None:
        self.solutions = solutions
        self.coef = solutions.coef
        self.cov_factors = cov_factors
        self.first = int(has_intercept)  # the position of the first feature

    def margins(self, matrix: Any, offsets: np.ndarray | float) -> np.ndarray:
        """Return them for the one solution `coef`, whether they are estimable or not."""
        return matrix @ self.coef[self.first :] + self.coef[: self.first].sum() + offsets

    def sums(self, matrix: Any, weights: np.ndarray) -> np.ndarray:
        """Return Σ weight·a over the rows a, with the intercept's entry."""
        return np.append(np.full(self.first, weights.sum()), weights @ matrix)

    def errors(self, gradients: Any) -> np.ndarray:
        """Return √(gᵀVg) for each row g."""
        factors = tuple((gradients @ left, gradients @ right) for left, right in self.cov_factors)
        errors = np.sqrt(np.maximum(diagonal_of(factors, gradients.shape[0]), 0))
        return np.where(self.solutions.is_estimable(gradients, errors), errors, np.nan)

    def has_estimable_margin(self, matrix: Any) -> np.ndarray:
        if not self.solutions.null_directions.nnz:
            return np.ones(matrix.shape[0], bool)
        return ~np.isnan(self.by_rows(self.errors, matrix))

    def by_rows(self, function: Callable[[Any], np.ndarray], matrix: Any) -> np.ndarray:
        """Apply a function to blocks of the rows, with the intercept's entry, and join its results."""
        widths = [left.shape[1] for left, _ in self.cov_factors if not is_sparse_matrix(left)]
        step = 1 + BLOCK_ENTRIES // max(1, self.solutions.null_directions.shape[1], *widths)
        matrix = matrix.tocsr() if is_sparse_matrix(matrix) else matrix
        stack = sp.hstack if is_sparse_matrix(matrix) else np.hstack
        results = []
        for start in range(0, max(matrix.shape[0], 1), step):
            block = matrix[start : start + step]
            rows = stack([np.ones((block.shape[0], self.first)), block])
            results.append(function(sp.csr_array(rows) if is_sparse_matrix(rows) else rows))
        return np.concatenate(results)


class Population:
    """The rows over which effects are averaged. Their `fractions` add up to 1."""

    def __init__(
        self, delta: DeltaMethod, rows: EncodedRows, offsets: np.ndarray | float, fractions: np.ndarray
    ) -> None:
        self.delta = delta
        self.rows = rows
        self.offsets = offsets
        self.fractions = fractions
        # A separated row has no estimable margin, but its probability has a limit of 0 or 1.
        self.has_limit = ~delta.has_estimable_margin(rows.matrix)
        if self.has_limit.all():  # then no row is left to show an effect
            self.has_limit[:] = False

    def probabilities(self, matrix: Any) -> np.ndarray:
        """Return them for the rows themselves, or for the rows with one column changed."""
        margins = self.delta.margins(matrix, self.offsets)
        limits = np.where(self.has_limit & (np.abs(margins) > SEPARATED_MARGIN), margins > 0, np.nan)
        return np.where(self.delta.has_estimable_margin(matrix), special.expit(margins), limits)

    def mean_probability(self, matrix: Any) -> Estimate:
        """Return Σ fraction·p over the rows."""
        p = self.probabilities(matrix)
        return Estimate(self.fractions @ p, self.delta.sums(matrix, self.fractions * p * (1 - p)))


def marginal_effects(population: Population) -> Iterator[tuple[int | str, Estimate]]:
    """Yield the mean effect on the probability of each number and level.

    Each comes with the position of its level's output, or else with the name of its column's term.
    A number's effect is Σ fraction·p(1 − p)·ȧᵀβ, where ȧ is the derivative of the row a in that number.
    """
    delta, rows = population.delta, population.rows
    layout = rows.layout
    p = population.probabilities(rows.matrix)
    # The derivatives of each row's weighted probability in its margin.
    first_derivatives = population.fractions * p * (1 - p)
    second_derivatives = first_derivatives * (1 - 2 * p)
    second_sums = delta.sums(rows.matrix, second_derivatives)
    for feature, start, name in zip(layout.features, layout.starts, column_names(layout.names), strict=False):
        if isinstance(feature, Categorical):
            if 0 < feature.width < WIDE_LEVELS:
                levels = level_positions(feature)
                base, *others = (population.mean_probability(rows.with_level(feature, k)) for k in levels)
                yield from (
                    (start + k, other.less(base)) for k, other in zip(levels[1:], others, strict=True)
                )
        elif rows.is_linear(feature):
            position = delta.first + start
            coef = delta.coef[position]
            gradient = coef * second_sums
            gradient[position] += first_derivatives.sum()
            yield name, Estimate(coef * first_derivatives.sum(), gradient)
        else:
            change = rows.derivative(feature)
            rates = change @ delta.coef[delta.first :]
            gradient = delta.sums(rows.matrix, second_derivatives * rates)
            gradient[delta.first :] += first_derivatives @ change
            yield name, Estimate(first_derivatives @ rates, gradient)

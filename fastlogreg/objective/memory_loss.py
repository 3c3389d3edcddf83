"""The loss of rows that are held in this process, and its Hessian."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np

from fastlogreg import kernels
from fastlogreg.caching import cached_property
from fastlogreg.deferred import special
from fastlogreg.design.array_matrix import ArrayMatrix
from fastlogreg.design.arrowhead import Arrowhead
from fastlogreg.design.compiled_matrix import CompiledMatrix
from fastlogreg.design.dense import DenseMatrix
from fastlogreg.design.float32_matrix import float32_gram, suits_float32_gram
from fastlogreg.design.formats import centred_matrix, small_array
from fastlogreg.design.gram_matrix import Sampling, gram_matrix
from fastlogreg.design.matrix import PILOT_ROWS, DesignMatrix, read_only, resolution_of, spread_rows
from fastlogreg.design.numpy_matrix import NumpyMatrix
from fastlogreg.design.sparse import SparseMatrix
from fastlogreg.design.table_matrix import TableMatrix
from fastlogreg.kernels.arguments import Target
from fastlogreg.kernels.tasks import by_rows, converted, gathered
from fastlogreg.objective.interface import (
    Adder,
    Evaluation,
    HessianOperator,
    Loss,
    Meter,
    add_up,
    may_be_constant,
)
from fastlogreg.objective.numpy_link import derivatives, intercept_hessian, largest_move, softmax_changes
from fastlogreg.objective.projection import projections
from fastlogreg.objective.target import (
    class_totals_of,
    make_target,
    picked_rows,
    systematic_sample,
    weighted_rows,
)

# A column's centre is the median of this many rows.
MEDIAN_ROWS = 15
# With fewer rows nothing is sampled, so their norms are not worth scaling.
SAMPLED_FROM = 2 * PILOT_ROWS
# Rows of more than this many times the usual norm come on top of a sample's size.
OUTLYING = 10
# A sample may take this many bytes for each row of the whole, and this many more.
SAMPLE_BYTES_PER_ROW = 12
SAMPLE_BYTES = 2**24


class MemoryLoss(Loss):
    n_draws = 0  # of Hessians

    def __init__(
        self, design: DesignMatrix, target: Target, n_classes: int, meter: Meter | None = None
    ) -> None:
        n_rows = int(np.count_nonzero(target.weights)) if len(target.weights) else design.n_rows
        costs = design.costs(1 if n_classes == 2 else n_classes)
        super().__init__(
            n_rows, design.n_features, design.n_entries, n_classes, design.is_sparse, True, *costs
        )
        self.design = design
        self.is_compiled = design.is_compiled
        if isinstance(design, CompiledMatrix):
            self.n_jobs = design.n_jobs
            self.n_threads = design.block_count(self.n_outputs)
        self.n_wide = len(design.wide_features)
        self.target = target
        self.meter = meter or Meter()
        self.centre = design.centre
        self.has_intercept = design.has_intercept
        self.class_totals = class_totals_of(target.labels, target.weights, n_classes)
        self.resolution = resolution_of(design)

    @classmethod
    def of(
        cls,
        X: Any,
        target: Target,
        n_classes: int,
        has_intercept: bool,
        n_jobs: int | None,
        centre: np.ndarray | None = None,
        by_size: bool = False,
    ) -> Self:
        """Build the loss of a checked matrix, centred as suits it unless told. This refuses bad values.

        With `by_size`, X is all of a job's data, and needs no kernels if it is small.
        """
        few = weighted_rows(target.weights, X.shape[0], MEDIAN_ROWS)
        small = small_array(X, n_classes) if by_size else None
        loss = cls(centred_matrix(X, small, few, centre, n_jobs, has_intercept), target, n_classes)
        if isinstance(loss.design, ArrayMatrix):
            loss.scan  # noqa: B018 (this pass checks the values)
        elif isinstance(loss.design, SparseMatrix):
            loss.resolution = resolution_of(X)  # since a centred copy is float64
        return loss

    def by_rows(self) -> Self:
        """Return the same loss over a compiled array or CSR, for a method that visits single rows."""
        design = self.design
        if isinstance(design, NumpyMatrix):
            design = DenseMatrix(design.array, design.n_jobs, design.has_intercept, design.centre)
        elif isinstance(design, TableMatrix):
            design = design.copied
        return self if design is self.design else type(self)(design, self.target, self.n_classes, self.meter)

    @property
    def compiled_design(self) -> CompiledMatrix:
        assert isinstance(self.design, CompiledMatrix)
        return self.design

    def reweighted(self, weights: np.ndarray) -> Self:
        """Return the loss of the same rows under other weights, such as a training fold's."""
        target = self.target._replace(weights=read_only(converted(weights, np.float64)))
        return self.with_same_values(self.design, target, self.meter)

    def on_one_thread(self) -> Self:
        """Return the same loss with its own work space and meter, for use on another thread."""
        return self.with_same_values(self.design.on_one_thread(), self.target, Meter())

    def with_same_values(self, design: DesignMatrix, target: Target, meter: Meter) -> Self:
        """Return a loss over the same values of X, which keeps what is known about those."""
        loss = type(self)(design, target, self.n_classes, meter)
        loss.resolution = self.resolution
        if "scan" in vars(self):
            loss.scan = self.scan
        return loss

    def offset_by(self, offsets: np.ndarray) -> Self:
        """Return the loss of the same rows with these offsets, rows × outputs, in place of their own."""
        target = self.target._replace(offsets=read_only(np.ascontiguousarray(offsets.T)))
        return type(self)(self.design, target, self.n_classes, self.meter)

    @property
    def weights(self) -> np.ndarray:
        return self.target.weights if len(self.target.weights) else np.ones(self.design.n_rows)

    def weighted(self, values: np.ndarray, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return values whose last axis is these rows, times their weights. It may be `values` itself."""
        return values * self.target.weights[rows] if len(self.target.weights) else values

    @cached_property
    def pilot_rows(self) -> np.ndarray:
        """A few rows with weight, spread over all of them, from which typical values are judged."""
        return weighted_rows(self.target.weights, self.design.n_rows, PILOT_ROWS)

    @cached_property
    def scan(self) -> tuple[np.ndarray, np.ndarray]:
        """Each row's scaled norm, and each column's bound."""
        self.meter.entries += self.n_entries
        return self.design.scan(self.pilot_rows if self.n_rows >= SAMPLED_FROM else None)

    @cached_property
    def usual_row_norms(self) -> np.ndarray:
        """The scaled norms of the rows in `pilot_rows`, with the outliers cut down."""
        row_norms = self.scan[0][self.pilot_rows].astype(np.float64)
        return np.minimum(row_norms, OUTLYING * (self.n_features + 1))

    @cached_property
    def column_bounds(self) -> np.ndarray:
        return self.scan[1]

    def nearly_constant_columns(self) -> np.ndarray:
        if self.is_sparse and not self.centre.any():  # which spares it the scan
            return np.zeros(0, bool)
        return may_be_constant(self.column_bounds[:-1], self.centre, self.resolution)

    def evaluate(self, coef: np.ndarray, with_matrix: bool = False) -> Evaluation:
        self.meter.entries += self.n_entries
        if isinstance(self.design, NumpyMatrix):
            with np.errstate(all="ignore"):  # a trial step may overflow
                value, residuals, state, saturated = derivatives(self.design.margins(coef), self.target)
                return Evaluation(value, self.design.sums(residuals), saturated, MemoryHessian(self, state))
        return self.evaluate_into(np.empty((len(coef), self.design.n_rows)), coef)

    def evaluate_into(self, state: np.ndarray, coef: np.ndarray) -> Evaluation:
        """Evaluate with kernels, which write the Hessian's `state` into the given array."""
        design = self.compiled_design
        gradients = design.new_sums(len(coef))
        totals = np.empty((len(gradients), 2))
        kernels.passes.evaluate(
            *design.scratch(len(coef)), self.target, design.pack(coef), state, gradients, totals
        )
        value, n_saturated = map(sum, zip(*totals.tolist(), strict=True))
        return Evaluation(value, design.total(gradients), n_saturated > 0, MemoryHessian(self, state))

    def total(self, function: Callable[[Any], Any], add: Adder = add_up) -> Any:
        return function(self)

    def hessian_from(self, build: Callable[[Any], Any]) -> HessianOperator:
        return build(self)

    def margins(self, coef: np.ndarray) -> np.ndarray:
        """Return X·coefᵀ, as rows × outputs."""
        self.meter.entries += self.n_entries
        return self.design.predict(coef, np.zeros(len(coef)))

    def log_odds(self, coef: np.ndarray) -> np.ndarray:
        """Return the `margins` plus the offsets."""
        self.meter.entries += self.n_entries
        return self.design.predict(coef, np.zeros(len(coef)), self.target.offsets)

    def row_norms(self, scales: np.ndarray) -> np.ndarray:
        """Return 1 + Σⱼ scalesⱼ·xⱼ² for each row, as float32."""
        self.meter.entries += self.n_entries
        return self.design.norms(scales)[0]

    def outcomes(self) -> np.ndarray:
        """Return each output's observed probability in each row."""
        labels = self.target.labels
        return labels[None] if self.n_outputs == 1 else labels == np.arange(self.n_outputs)[:, None]

    def residuals(self, coef: np.ndarray) -> np.ndarray:
        """Return the predicted less the observed probabilities, as outputs × rows, without weights."""
        return self.residuals_at(self.log_odds(coef).T)

    def residuals_at(self, log_odds: np.ndarray) -> np.ndarray:
        labels = self.target.labels
        if self.n_outputs == 1:
            return special.expit(log_odds) * (1 - labels) - special.expit(-log_odds) * labels
        residuals = special.softmax(log_odds, axis=0)
        residuals[labels, np.arange(len(labels))] -= 1
        return residuals

    def linearised_residuals(
        self, coef: np.ndarray, step: np.ndarray, curvature_coef: np.ndarray
    ) -> np.ndarray:
        """Return the residuals at `coef`, plus their change along `step` at `curvature_coef`'s curvature."""
        log_odds = self.log_odds(coef).T
        curvature_odds = log_odds if curvature_coef is coef else self.log_odds(curvature_coef).T
        moves = self.margins(step).T
        if self.n_outputs == 1:
            tail = np.exp(-np.abs(curvature_odds))
            changes = tail / (1 + tail) ** 2 * moves
        else:
            changes = softmax_changes(special.softmax(curvature_odds, axis=0), moves)
        return self.residuals_at(log_odds) + changes

    def gradient_of(self, residuals: np.ndarray) -> np.ndarray:
        """Return the gradient that the loss would have if the rows had these `residuals`."""
        self.meter.entries += self.n_entries
        return self.design.sums(converted(self.weighted(residuals), np.float64))

    def power_sums(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the weighted sums of the centred columns, and of their squares."""
        self.meter.entries += self.n_entries
        return self.design.moments(self.weights[None])

    def used_columns(self) -> np.ndarray:
        return self.design.used_columns()

    def draw(self, n_rows: float) -> tuple[np.ndarray, np.ndarray]:
        """Draw about `n_rows` rows by weight and norm, equally from each class. Return their chances too."""
        row_norms = self.scan[0]
        rows_per_class = n_rows / (self.n_classes * self.usual_row_norms.mean())
        class_rates = rows_per_class / np.where(self.class_totals > 0, self.class_totals, 1)
        return picked_rows(self.target, row_norms, class_rates, self.design.n_jobs)

    def sample(self, n_rows: int) -> Self:
        if not self.is_compiled:  # all its rows are few enough
            return self
        entry_bytes = self.design.dtype.itemsize
        row_bytes = 40 + self.n_entries / self.design.n_rows * entry_bytes
        n_rows = min(n_rows, int((SAMPLE_BYTES + SAMPLE_BYTES_PER_ROW * self.n_rows) / row_bytes))
        rows, chances = self.draw(n_rows)
        if len(rows) > 1.5 * n_rows:  # there are too many outliers to take them all
            kept = spread_rows(len(rows), int(1.5 * n_rows))
            chances = chances[kept] * len(kept) / len(rows)
            rows = rows[kept]
        return self.take(rows, 1 / chances, None)

    def columns(self, subset: np.ndarray) -> Self:
        if not isinstance(self.design, TableMatrix):  # a table's columns are not copied
            reads_all = self.is_sparse and len(subset)
            self.meter.entries += self.n_entries if reads_all else self.design.n_rows * len(subset)
        taken = type(self)(self.design.take(None, subset), self.target, self.n_classes, self.meter)
        if "column_bounds" in vars(self):
            taken.column_bounds = self.column_bounds[np.append(subset, -1)]
        return taken

    def take(self, rows: np.ndarray, factors: np.ndarray | float, columns: np.ndarray | None) -> Self:
        """Copy these rows and columns, and multiply the rows' weights by `factors`."""
        labels, weights, offsets = self.target
        weights = (gathered(weights, rows) if len(weights) else np.ones(len(rows))) * factors
        own_offsets = offsets[:, rows] if offsets.size else None
        target = make_target(gathered(labels, rows), weights, own_offsets, self.n_classes)
        taken = type(self)(self.design.take(rows, columns), target, self.n_classes, self.meter)
        self.meter.entries += taken.n_entries
        if columns is None and "scan" in vars(self):
            taken.scan = gathered(self.scan[0], rows), self.column_bounds
        return taken


class MemoryHessian(HessianOperator):
    """H = Σᵢ Dᵢ ⊗ xᵢ·xᵢᵀ, where Dᵢ is the second derivative of row i's weighted loss in its margins.

    With two classes, `state` is one row that holds each Dᵢ = weight·p·(1 − p). With more, it holds a row of
    probabilities for each class, and Dᵢ = weight·(diag(p) − p·pᵀ).
    """

    def __init__(self, loss: MemoryLoss, state: np.ndarray) -> None:
        self.loss = loss
        self.state = state
        self.is_compiled = loss.is_compiled

    def sampling_threshold(self, n_terms: float) -> float:
        """Return the curvature × row norm above which a term is sure to be among about `n_terms` drawn."""
        loss = self.loss
        state = self.state[:, loss.pilot_rows]
        if len(state) > 1:
            state = loss.weighted(state, loss.pilot_rows) * (1 - state) / 2
        return float(np.mean(state.sum(axis=0) * loss.usual_row_norms)) * loss.n_rows / n_terms

    def arrowhead(self, n_terms: float = np.inf, lower_bound: bool = False) -> Arrowhead:
        loss = self.loss
        n_outputs = len(self.state)
        if not loss.n_features and n_outputs > 1:
            return Arrowhead.of(intercept_hessian(self.state, loss.weights * loss.has_intercept), n_outputs)
        all_terms = loss.n_rows if n_outputs == 1 else loss.n_terms
        n_terms = min(n_terms, all_terms) if self.is_compiled else all_terms
        threshold = 0.0 if n_terms == all_terms else self.sampling_threshold(n_terms)
        sampling = Sampling(loss.scan[0], threshold, threshold > 0 and not lower_bound, loss.n_draws)
        loss.n_draws += 1  # since Newton steps would not correct the errors of one sample, drawn again
        loss.meter.entries += loss.n_entries * min(1, n_terms / max(1, loss.n_rows))
        matrix = gram_matrix(loss.design, self.state, loss.target.weights, sampling, n_terms * loss.term_cost)
        if not lower_bound:
            loss.note_matrix(matrix)
        return matrix

    def rough_matrix(self, n_terms: float) -> np.ndarray:
        loss = self.loss
        if len(self.state) > 1 or not suits_float32_gram(loss.design):
            return self.matrix(n_terms)
        rows, factors = systematic_sample(self.state[0] * loss.scan[0], n_terms)
        loss.meter.entries += len(rows) * loss.n_features
        return float32_gram(loss.design, rows, self.state[0, rows] * factors, loss.column_bounds)

    def product(self, direction: np.ndarray) -> np.ndarray:
        loss = self.loss
        loss.meter.entries += loss.n_entries
        if isinstance(loss.design, NumpyMatrix):
            moves = loss.design.margins(direction)
            if len(moves) == 1:
                return loss.design.sums(self.state * moves)
            return loss.design.sums(loss.weighted(softmax_changes(self.state, moves)))
        design = loss.compiled_design
        products = design.new_sums(len(direction))
        kernels.passes.hessian_product(
            *design.scratch(len(direction)), loss.target.weights, design.pack(direction), self.state, products
        )
        return design.total(products)

    def project(self, directions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        self.loss.meter.entries += self.loss.n_entries
        return projections(self.loss.design, self.state, self.loss.target.weights, directions)

    def residual_changes(self, step: np.ndarray) -> np.ndarray:
        """Return the first-order change that `step` makes in `MemoryLoss.residuals`."""
        moves = self.loss.margins(step).T
        if len(step) > 1:
            return softmax_changes(self.state, moves)
        weights = self.loss.target.weights
        return moves * (self.state / np.where(weights > 0, weights, 1) if len(weights) else self.state)

    @cached_property
    def diagonal_weights(self) -> np.ndarray:
        """The diagonal of each Dᵢ, as outputs × rows."""
        if len(self.state) == 1:
            return self.state
        return by_rows(
            lambda p: self.loss.weighted(p * (1 - p)), np.empty(self.state.shape), self.state, operations=3
        )

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        self.loss.meter.entries += self.loss.n_entries
        moments = self.loss.design.moments(self.diagonal_weights)
        self.loss.note_moments(*moments)
        return moments

    def largest_move(self, step: np.ndarray) -> float:
        return largest_move(self.loss.margins(step).T, self.state, self.loss.target.weights)

    def columns(self, subset: np.ndarray, n_rows: float = np.inf) -> Self:
        if 2 * n_rows > self.loss.n_rows:
            is_whole = len(subset) == self.loss.n_features
            return self if is_whole else type(self)(self.loss.columns(subset), self.state)
        rows, factors = systematic_sample(self.diagonal_weights.sum(axis=0), n_rows)
        state = np.ascontiguousarray(self.state[:, rows]) * (factors if len(self.state) == 1 else 1)
        return type(self)(self.loss.take(rows, factors, subset), state)

    def pooled(self, classes: slice) -> "MemoryHessian":
        return type(self)(self.loss, self.diagonal_weights[classes].mean(axis=0, keepdims=True))

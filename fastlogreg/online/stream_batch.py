"""One batch of a stream, and the ways in which the learner checks, cuts, samples and joins batches."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from fastlogreg.deferred import sp
from fastlogreg.design.compiled_matrix import CompiledMatrix
from fastlogreg.design.dense import DenseMatrix
from fastlogreg.design.formats import stacked
from fastlogreg.design.matrix import spread_rows
from fastlogreg.design.numpy_matrix import is_small
from fastlogreg.design.prediction import predict_rows
from fastlogreg.design.sparse import SparseMatrix, check_structure, has_bad_value
from fastlogreg.kernels.arguments import Target
from fastlogreg.objective.memory_loss import OUTLYING, SAMPLED_FROM, MemoryLoss
from fastlogreg.objective.target import make_target

# A learner waits for this many rows before its first update, to estimate the columns' centres and scales.
MIN_UPDATE_ROWS = 256


class Batch(NamedTuple):
    """Holds the rows of one call of `partial_fit`, or of several that were joined."""

    X: Any  # as `check_matrix` leaves it; the values are not checked yet
    labels: np.ndarray
    weights: np.ndarray | None
    n_classes: int
    n_jobs: int | None
    offsets: np.ndarray | None = None  # outputs × rows
    is_early: bool = False  # whether the stream is still small with these rows, so that it needs no kernels

    @property
    def n_outputs(self) -> int:
        return 1 if self.n_classes == 2 else self.n_classes

    @property
    def weight(self) -> float:
        """This is the total weight of the rows."""
        return float(len(self.labels) if self.weights is None else self.weights.sum())

    def target(self) -> Target:
        return make_target(self.labels, self.weights, self.offsets, self.n_classes)

    def loss(self, has_intercept: bool, centre: np.ndarray | None) -> MemoryLoss:
        """Return the loss of these rows. Raise ValueError if X holds NaN or a value that is too large."""
        target = self.target()
        return MemoryLoss.of(
            self.X, target, self.n_classes, has_intercept, self.n_jobs, centre, self.is_early
        )

    def unscanned_loss(
        self, has_intercept: bool, centre: np.ndarray | None, column_bounds: np.ndarray
    ) -> MemoryLoss:
        """Return the loss of dense rows unread, assuming equal scaled row norms and these column bounds."""
        target = self.target()
        loss = MemoryLoss(DenseMatrix(self.X, self.n_jobs, has_intercept, centre), target, self.n_classes)
        loss.scan = np.ones(len(self.labels), np.float32), column_bounds
        return loss

    def matrix(self) -> CompiledMatrix:
        """Return the design matrix of a checked batch."""
        if isinstance(self.X, np.ndarray):
            return DenseMatrix(self.X, self.n_jobs)
        return SparseMatrix(check_structure(self.X, self.n_jobs)[0], self.n_jobs)

    def checked_matrix(self) -> CompiledMatrix:
        """Check the values of X and return its design matrix. CSR costs only its non-zeros."""
        X = self.X
        if not isinstance(X, np.ndarray):
            return SparseMatrix.from_scipy(X, self.n_jobs)
        matrix = DenseMatrix(X, self.n_jobs)
        matrix.scan(None)
        return matrix

    def check(self) -> None:
        """Raise ValueError if X holds NaN or a value that is too large."""
        X = self.X
        if not is_small(X.size, 1) or has_bad_value(X):
            self.checked_matrix()  # which locates the value

    def to_state(self) -> dict[str, Any]:
        """Return the fields as plain values. A sparse X becomes the arguments of `csr_array`."""
        if isinstance(self.X, np.ndarray):
            return self._asdict()
        X = sp.csr_array(self.X)
        return self._asdict() | {"X": ((X.data, X.indices, X.indptr), X.shape)}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        X = state["X"]
        return cls(**state | {"X": sp.csr_array(*X, copy=True) if isinstance(X, tuple) else X})

    def checked_copy(self) -> Self:
        """Check the values of X and return a copy of the batch, which the caller can no longer change."""
        self.check()
        weights = None if self.weights is None else self.weights.copy()
        offsets = None if self.offsets is None else self.offsets.copy()
        return type(self)(self.X.copy(), self.labels, weights, self.n_classes, self.n_jobs, offsets)

    def rows(self, start: int, stop: int) -> Self:
        if stop - start == len(self.labels):
            return self
        cut = slice(start, stop)
        weights = None if self.weights is None else self.weights[cut]
        offsets = None if self.offsets is None else self.offsets[:, cut]
        return self._replace(X=self.X[cut], labels=self.labels[cut], weights=weights, offsets=offsets)

    def in_columns(self, columns: np.ndarray) -> Self:
        """Return the batch with only these columns, which are in rising order."""
        return self if len(columns) == self.X.shape[1] else self._replace(X=self.X[:, columns])

    def less(self, columns: np.ndarray, values: np.ndarray) -> Self:
        """Return the batch with `values` subtracted from these columns."""
        if isinstance(self.X, np.ndarray):
            X = self.X.astype(np.float64, order="C")
            X[:, columns] -= values
            return self._replace(X=X)
        indptr = len(columns) * np.arange(len(values) + 1)
        return self._replace(
            X=self.X - sp.csr_array((values.ravel(), np.tile(columns, len(values)), indptr), self.X.shape)
        )

    def widened(self, positions: np.ndarray, n_features: int) -> Self:
        """Return the batch after columns of zeros have been inserted around `positions`."""
        X = sp.csr_array(self.X)
        return self._replace(
            X=sp.csr_array((X.data, positions[X.indices], X.indptr), (X.shape[0], n_features))
        )

    def predict(self, coef: np.ndarray, intercept: np.ndarray, kind: int) -> np.ndarray:
        """Return the margins or probabilities, with the offsets, and with a column for each row of X."""
        coef = coef.copy("C" if isinstance(self.X, np.ndarray) else "F")
        return predict_rows(self.X, coef, np.array(intercept), self.offsets, kind, self.n_jobs).T.copy()

    def sample_rows(self, count: int) -> tuple[Any, np.ndarray]:
        """Return up to `count` rows of positive weight from a checked X as float64 CSR, and their weights."""
        weights = np.ones(len(self.labels)) if self.weights is None else self.weights
        chosen = np.flatnonzero(weights)
        chosen = chosen[spread_rows(len(chosen), count)]
        X = self.X if isinstance(self.X, np.ndarray) else sp.csr_array(self.X)
        sample = sp.csr_array(X[chosen], dtype=np.float64)
        sample.sum_duplicates()
        sample.eliminate_zeros()
        return sample, weights[chosen]


def is_free_of_outliers(loss: MemoryLoss) -> bool:
    """Return whether there are enough rows to tell that none has an outlying scaled row norm."""
    return loss.n_rows >= SAMPLED_FROM and loss.scan[0].max() <= OUTLYING * (loss.n_features + 1)


def concatenate_batches(batches: Sequence[Batch]) -> Batch:
    """Return one batch with the rows of them all, in order."""
    if len(batches) == 1:
        return batches[0]
    X = stacked([batch.X for batch in batches])
    weights = None
    if any(batch.weights is not None for batch in batches):
        weights = np.concatenate(
            [np.ones(len(b.labels)) if b.weights is None else b.weights for b in batches]
        )
    offsets = None
    if any(batch.offsets is not None for batch in batches):
        offsets = np.hstack(
            [np.zeros((b.n_outputs, len(b.labels))) if b.offsets is None else b.offsets for b in batches]
        )
    labels = np.concatenate([batch.labels for batch in batches])
    return batches[-1]._replace(X=X, labels=labels, weights=weights, offsets=offsets)

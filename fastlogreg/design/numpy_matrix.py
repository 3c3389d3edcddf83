"""The design matrix of small data. It computes in plain NumPy, so that nothing has to be compiled.

It is the twin of the kernels behind `DenseMatrix`, and the shortest statement of what they compute.
"""

from typing import Self

import numpy as np

from fastlogreg.design.array_matrix import ArrayMatrix
from fastlogreg.design.matrix import NO_OFFSETS
from fastlogreg.kernels.arguments import LARGEST_ROW_NORM, MARGINS, PROBABILITIES

# Data is small up to this many entries of X, and this many entries × outputs. A fit of that size takes a few
# times as long as with kernels, but far less than compiling or even loading them.
SMALL_ENTRIES = 2**17
SMALL_PRODUCTS = 2**21
SIGNS = np.array([[-1.0], [1.0]])
LOWEST = float(np.finfo(np.float64).min)


def is_small(n_entries: float, n_outputs: int) -> bool:
    return n_entries <= SMALL_ENTRIES and n_entries * n_outputs <= SMALL_PRODUCTS


def predictions(margins: np.ndarray, kind: int) -> np.ndarray:
    """Return rows × outputs or classes of this `kind`, from finite margins that are outputs × rows."""
    if kind == MARGINS:
        return np.ascontiguousarray(margins.T)
    with np.errstate(over="ignore", under="ignore"):
        # Each class's margin less the largest. The sigmoid is the softmax of 0 and the one margin.
        shifted = np.minimum(margins * SIGNS, 0) if len(margins) == 1 else margins - margins.max(axis=0)
        terms = np.exp(shifted)
        if kind == PROBABILITIES:
            return np.divide(terms, terms.sum(axis=0), out=np.empty(terms.shape, order="F")).T
        # One largest term, which is 1, is left out of the sum, so that log1p keeps the digits of the others.
        terms[shifted.argmax(axis=0), np.arange(terms.shape[1])] = 0
        return np.ascontiguousarray((np.maximum(shifted, LOWEST) - np.log1p(terms.sum(axis=0))).T)


class NumpyMatrix(ArrayMatrix):
    """It keeps a centred float64 copy of X, with a row for each column and the intercept's last."""

    is_compiled = False

    def __init__(
        self, X: np.ndarray, n_jobs: int | None, has_intercept: bool = False, centre: np.ndarray | None = None
    ) -> None:
        super().__init__(X, n_jobs, has_intercept, centre)
        self.columns = np.empty((self.n_features + 1, self.n_rows))
        self.columns[-1] = has_intercept
        with np.errstate(all="ignore"):  # a scan refuses bad values
            np.subtract(X.T, self.centre[:, None], out=self.columns[:-1])

    def costs(self, n_outputs: int) -> tuple[float, float]:
        width = self.n_features + 1
        return self.n_rows * n_outputs * (10 * width + 400), width * (width + 30)

    def take(self, rows: np.ndarray | None, columns: np.ndarray | None) -> Self:
        X = self.array if rows is None else self.array[rows]
        kept = slice(None) if columns is None else columns
        return type(self)(X[:, kept], self.n_jobs, self.has_intercept, self.centre[kept])

    def margins(self, coef: np.ndarray) -> np.ndarray:
        """Return `coef @ Xᵀ`, as outputs × rows. The intercept's coefficient may be left out."""
        return coef @ self.columns[: coef.shape[1]]

    def sums(self, weights: np.ndarray) -> np.ndarray:
        return weights @ self.columns.T

    def moments(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.sums(weights), weights @ np.square(self.columns).T

    def gram(self, factors: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return the matrix that `gram_matrix` describes, from every row."""
        if len(factors) == 1:
            scaled = self.columns * np.sqrt(factors)
            return scaled @ scaled.T
        n_outputs, size = len(factors), len(self.columns)
        scales = factors * np.sqrt(weights) if len(weights) else factors
        scaled = (scales[:, None] * self.columns).reshape(n_outputs * size, -1)
        blocks = -(scaled @ scaled.T).reshape(n_outputs, size, n_outputs, size)
        # A diagonal block is minus the sum of the others in its row. Unlike p − p², that keeps its digits.
        outputs = np.arange(n_outputs)
        blocks[outputs, :, outputs] = 0
        blocks[outputs, :, outputs] = -blocks.sum(axis=2)
        return blocks.reshape(len(scaled), -1)

    def norms(self, scales: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        row_norms = np.ones(self.n_rows, np.float32)
        if np.count_nonzero(scales):
            with np.errstate(all="ignore"):
                row_norms[:] = np.minimum(1 + scales @ np.square(self.columns[:-1]), LARGEST_ROW_NORM)
        return row_norms, np.abs(self.columns).max(axis=1, initial=0)

    def predict(
        self, coef: np.ndarray, intercept: np.ndarray, offsets: np.ndarray = NO_OFFSETS, kind: int = MARGINS
    ) -> np.ndarray:
        with np.errstate(all="ignore"):
            margins = self.margins(coef) + intercept[:, None] + (offsets if offsets.size else 0)
        if not np.isfinite(margins).all():
            self.refuse_margins()
        return predictions(margins, kind)

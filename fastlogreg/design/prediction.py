"""Predicts margins and probabilities for rows in memory, by the quickest route for their format and size."""

import math
from contextlib import nullcontext
from typing import Any

import numpy as np

from fastlogreg.design.dense import DenseMatrix
from fastlogreg.design.matrix import MARGINS_NOT_FINITE, NO_OFFSETS, read_only
from fastlogreg.design.numpy_matrix import NumpyMatrix, is_small, predictions
from fastlogreg.design.sparse import SparseMatrix, checked_storage, used_columns_of
from fastlogreg.kernels.arguments import LOG_PROBABILITIES, MARGINS
from fastlogreg.kernels.blas import SERIAL_PRODUCTS, serial_blas
from fastlogreg.kernels.tasks import by_rows, using_threads

# Up to this many outputs, SciPy's product with CSC or COO is quicker than sorting the entries into rows.
FEW_OUTPUTS = 10
# Up to this many, one row is quickest in Python's own floats.
ONE_ROW_OUTPUTS = 50


def predict_rows(
    X: Any,
    coef: np.ndarray | None,
    intercept: np.ndarray,
    offsets: np.ndarray | None,
    kind: int,
    n_jobs: int | None,
) -> np.ndarray:
    """Return `DesignMatrix.predict` for a checked array or sparse matrix. NaN and infinity are refused.

    If `coef` is None, then `X[:]` is already the rows' products with the coefficients, rows × outputs.
    """
    if coef is None:
        return predict_from_products(
            X[:], intercept, NO_OFFSETS if offsets is None else offsets, kind, n_jobs
        )
    n_rows = X.shape[0]
    is_one_row = n_rows == 1 and offsets is None and len(coef) <= ONE_ROW_OUTPUTS
    if is_one_row and (out := predict_one_row(X, coef, intercept, kind)) is not None:
        return out
    offsets = NO_OFFSETS if offsets is None else read_only(offsets)
    if is_small(max(X.size, n_rows), len(coef)):  # a sparse matrix's size is its number of entries
        return predict_small(X, coef, intercept, offsets, kind)
    if isinstance(X, np.ndarray):
        return DenseMatrix(X, n_jobs).predict(coef, intercept, offsets, kind)
    return predict_sparse(X, coef, intercept, offsets, kind, n_jobs)


def predict_from_products(
    products: np.ndarray, intercept: np.ndarray, offsets: np.ndarray, kind: int, n_jobs: int | None
) -> np.ndarray:
    """Add the intercept and offsets to X·coefᵀ, which is rows × outputs, and apply the link."""
    is_one_row = len(products) == 1 and not offsets.size and len(intercept) <= ONE_ROW_OUTPUTS
    if is_one_row and (out := one_row_predictions(products[0].tolist(), intercept, kind)) is not None:
        return out

    def of_chunk(products: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            margins = np.add(products.T, intercept[:, None], order="C")
            if offsets.size:
                margins += offsets.T
        if not np.isfinite(margins).all():
            raise ValueError(MARGINS_NOT_FINITE)
        return predictions(margins, kind)

    out = np.empty((len(products), len(intercept) if kind == MARGINS else max(2, len(intercept))))
    with using_threads(n_jobs):
        return by_rows(of_chunk, out, products, offsets.T, operations=3 if kind == MARGINS else 15)


def predict_one_row(X: Any, coef: np.ndarray, intercept: np.ndarray, kind: int) -> np.ndarray | None:
    """Predict one dense or CSR row. Return None for anything unusual or invalid, for the general route."""
    if type(X) is not np.ndarray:
        if X.format != "csr" or not X.indptr.tolist() == [0, len(X.data)] == [0, len(X.indices)]:
            return None
        try:
            columns = np.ravel_multi_index((X.indices,), coef.shape[1:])
        except ValueError:  # an index is out of range
            return None
        coef = coef.take(columns) if len(coef) == 1 else coef.T[columns].T
        X = X.data
    # Unlike `@`, `vdot` and `einsum` never warn of NaN.
    if len(intercept) == 1:
        return one_row_predictions([float(np.vdot(coef, X))], intercept, kind)
    return one_row_predictions(np.einsum("kj,j", coef, X.ravel()).tolist(), intercept, kind)


def one_row_predictions(products: list[float], intercept: np.ndarray, kind: int) -> np.ndarray | None:
    """Apply the link in Python's own floats, which are quicker than arrays of a few numbers, or give None."""
    if kind == LOG_PROBABILITIES:
        return None
    if len(products) == 1:
        margin = products[0] + intercept.item()
        if not math.isfinite(margin):
            return None
        if kind == MARGINS:
            return np.array(margin, ndmin=2)
        tail = math.exp(-abs(margin))
        likely = 1 / (1 + tail)
        return np.array((tail * likely, likely) if margin >= 0 else (likely, tail * likely), ndmin=2)
    margins = list(map(float.__add__, products, intercept.tolist()))
    if not math.isfinite(sum(margins)):
        return None
    if kind == MARGINS:
        return np.array(margins, ndmin=2)
    largest = max(margins)
    terms = [math.exp(margin - largest) for margin in margins]
    total = sum(terms)
    return np.array([term / total for term in terms], ndmin=2)


def predict_small(
    X: Any, coef: np.ndarray, intercept: np.ndarray, offsets: np.ndarray, kind: int
) -> np.ndarray:
    """Predict by NumPy's or SciPy's own product, without the copy of X that a `NumpyMatrix` makes."""
    is_sparse = not isinstance(X, np.ndarray)
    rows = X
    if is_sparse and X.format != "coo":
        checked_storage(X)  # raises for indices that SciPy would follow out of bounds
    if is_sparse and len(coef) > 1 and not coef.flags.f_contiguous and X.nnz < X.shape[1]:
        used, rows = used_columns_of(X.tocsr())  # which is cheaper than reordering all of `coef`
        coef = coef[:, used]
    could_start_threads = not is_sparse and X.size * len(coef) > SERIAL_PRODUCTS
    with np.errstate(all="ignore"), serial_blas() if could_start_threads else nullcontext():
        margins = (rows @ coef.T).reshape(-1, len(coef)).T if is_sparse else coef @ rows.T
        margins = np.add(margins, intercept[:, None], order="C")
        if offsets.size:
            margins += offsets
    if not np.isfinite(margins).all():
        (SparseMatrix(checked_storage(X.tocsr()), 1) if is_sparse else NumpyMatrix(X, 1)).refuse_margins()
    return predictions(margins, kind)


def predict_sparse(
    X: Any, coef: np.ndarray, intercept: np.ndarray, offsets: np.ndarray, kind: int, n_jobs: int | None
) -> np.ndarray:
    """Predict from a sparse matrix without putting it in canonical form.

    A product allows unsorted and duplicate indices, and bad values show up as margins that are not finite.
    """
    if X.format != "csr" and len(coef) <= FEW_OUTPUTS:
        if X.format == "csc":
            checked_storage(X)  # raises for indices that SciPy would follow out of bounds
        products = X @ coef.T
        if np.isfinite(products).all():
            return predict_from_products(products, intercept, offsets, kind, n_jobs)
    if X.format == "csc":
        matrix = SparseMatrix(checked_storage(X), n_jobs).transposed()
    else:
        matrix = SparseMatrix(checked_storage(X.tocsr()), n_jobs)
    if len(coef) > 1 and not coef.flags.f_contiguous and matrix.n_entries < matrix.n_features:
        # Dropping the unused columns is cheaper than reordering all of `coef`.
        matrix.refuse_bad_values()  # first, so that an error gives the caller's column number
        used = np.unique(matrix.storage.indices[: matrix.n_entries]).astype(np.intp)
        matrix = matrix.take(None, used)
        coef = coef[:, used]
    return matrix.predict(coef, intercept, offsets, kind)

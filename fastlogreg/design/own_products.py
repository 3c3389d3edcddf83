"""Each row's product with the coefficients of its own model, without those of the other models."""

from typing import Any

import numpy as np

from fastlogreg.design.prediction import predict_rows
from fastlogreg.design.sparse import checked_rows
from fastlogreg.kernels.arguments import MARGINS
from fastlogreg.kernels.tasks import map_chunks


def own_products(X: Any, coef: np.ndarray, models: np.ndarray) -> np.ndarray:
    """Return xᵢ·coef[models[i]] for each row of a checked array or sparse matrix. Bad values are refused."""
    is_sparse = not isinstance(X, np.ndarray)
    X = checked_rows(X) if is_sparse else X

    def of_dense(rows: slice) -> np.ndarray:
        return np.einsum("ij,ij->i", X[rows], coef.take(models[rows], axis=0))

    def of_sparse(rows: slice) -> np.ndarray:
        indptr = X.indptr[rows.start : rows.stop + 1]
        entries = slice(indptr[0], indptr[-1])
        row_of_entry = np.repeat(np.arange(len(indptr) - 1), np.diff(indptr))
        terms = X.data[entries] * coef[models[rows][row_of_entry], X.indices[entries]]
        return np.bincount(row_of_entry, terms, len(indptr) - 1).astype(np.float64)

    with np.errstate(all="ignore"):
        products = np.concatenate(map_chunks(of_sparse if is_sparse else of_dense, X.shape[0], X.size, 4))
    if not np.isfinite(products).all():
        predict_rows(X, np.ones((1, X.shape[1])), np.zeros(1), None, MARGINS, 1)  # names a bad value of X
    return products

"""Prepares sparse coefficients for prediction. For a few sparse rows, the cost is independent of width."""

from typing import Any

import numpy as np

from fastlogreg.deferred import is_sparse_matrix
from fastlogreg.design.sparse import has_bad_value, used_columns_of

# Looking up one entry's coefficients, and setting up the look-ups, cost as much as filling this many zeros.
LOOK_UP_COST, SET_UP_COST = 200, 200_000


def with_dense_coef(X: Any, coef: Any) -> tuple[Any, np.ndarray]:
    """Return a matrix and dense coefficients whose product is that of the checked X and the CSR `coef`.

    If X is CSR with few entries, both are cut down to the columns that X uses.
    """
    if not is_sparse_matrix(X):
        return X, coef.toarray()
    cheaper = X.format == "csr" and LOOK_UP_COST * X.nnz + SET_UP_COST < coef.shape[0] * coef.shape[1]
    if not (cheaper and X.nnz and coef.has_canonical_format):
        return X, coef.toarray("F")
    if has_bad_value(X):  # keep every column, so that the error gives the caller's column number
        return X, coef.toarray("F")
    used, used_X = used_columns_of(X)
    used = used.astype(coef.indices.dtype)
    used_coef = np.zeros((coef.shape[0], len(used)), order="F")
    for row, start, stop in zip(used_coef, coef.indptr, coef.indptr[1:], strict=False):
        if start < stop:
            # Leaving the last index out of the search keeps every result inside the row.
            entries = start + coef.indices[start : stop - 1].searchsorted(used)
            row[:] = np.where(coef.indices[entries] == used, coef.data[entries], 0)
    return used_X, used_coef

"""Operations that take a checked X in any format: an array, a sparse matrix or an encoded table."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fastlogreg.deferred import sp
from fastlogreg.design.dense import DenseMatrix
from fastlogreg.design.encoded_table import EncodedTable, stacked_tables
from fastlogreg.design.matrix import DesignMatrix
from fastlogreg.design.numpy_matrix import NumpyMatrix, is_small
from fastlogreg.design.sparse import SparseMatrix, checked_storage
from fastlogreg.design.table_matrix import TableMatrix


def small_array(X: Any, n_classes: int) -> np.ndarray | None:
    """Return X as an array if it is small as one, and otherwise None."""
    if not is_small(X.shape[0] * X.shape[1], 1 if n_classes == 2 else n_classes):
        return None
    if isinstance(X, np.ndarray):
        return X
    if not isinstance(X, EncodedTable):
        checked_storage(X)  # raises for indices that SciPy would follow out of bounds
    return X.toarray()


def matrix_of(X: Any, n_classes: int, n_jobs: int | None, has_intercept: bool) -> DesignMatrix:
    """Wrap a checked array or sparse matrix as a design matrix, without centring it."""
    if (small := small_array(X, n_classes)) is not None:
        return NumpyMatrix(small, n_jobs, has_intercept)
    if isinstance(X, np.ndarray):
        return DenseMatrix(X, n_jobs, has_intercept)
    return SparseMatrix.from_scipy(X, n_jobs, has_intercept)


def centred_matrix(
    X: Any,
    small: np.ndarray | None,
    rows: np.ndarray,
    centre: np.ndarray | None,
    n_jobs: int | None,
    has_intercept: bool,
) -> DesignMatrix:
    """Wrap X, or its `small_array` if that is given. Unless told the `centre`, find one from these `rows`."""
    X = X if small is None else small
    choose_centre = centre is None and has_intercept and len(rows)
    if isinstance(X, np.ndarray):
        kind = DenseMatrix if small is None else NumpyMatrix
        return kind(X, n_jobs, has_intercept, kind.centre_of(X, rows) if choose_centre else centre)
    if isinstance(X, EncodedTable):
        return TableMatrix(
            X, n_jobs, has_intercept, TableMatrix.centre_of(X, rows) if choose_centre else centre
        )
    design = SparseMatrix.from_scipy(X, n_jobs, has_intercept)
    centre = design.centre_of(rows) if choose_centre else centre
    return design if centre is None else design.centred(centre)


def stacked(blocks: Sequence[Any]) -> Any:
    """Stack the blocks vertically, as CSR if any of them is sparse."""
    if all(isinstance(block, np.ndarray) for block in blocks):
        return np.concatenate(blocks)
    if isinstance(blocks[0], EncodedTable):
        return stacked_tables(blocks)
    return sp.vstack([sp.csr_array(block) for block in blocks], format="csr")

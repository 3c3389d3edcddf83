"""The Cholesky factor of a Hessian that may be singular, and the test of whether to believe it."""

import math

import numpy as np

from fastlogreg.deferred import blas, lapack
from fastlogreg.kernels.arguments import LEAST_CURVATURE
from fastlogreg.kernels.factorisation import factor_in_panels
from fastlogreg.kernels.tasks import by_rows, copied
from fastlogreg.objective.penalty import Penalty

# Added to the diagonal, relative to it. It is just enough for exactly collinear columns to factor.
LEAST_DAMPING = 2.0**-46
# Below this, an eigenvalue of the matrix scaled to a unit diagonal may be mostly round-off and damping.
RELIABLE_EIGENVALUE = 1e-11
# Up to this size, the cost of the call decides which LAPACK routine is quickest.
SMALL_MATRIX = 128


def with_ridge(hessian: np.ndarray, penalty: Penalty) -> np.ndarray:
    """Add in place the L2 penalty, and curvature along the shifts of all classes that softmax ignores."""
    size = len(penalty.l2)
    n_outputs = len(hessian) // size
    diagonal = hessian.reshape(-1)[:: len(hessian) + 1].reshape(n_outputs, size)
    if n_outputs > 1:
        columns = np.flatnonzero(penalty.smooth_columns)
        shift_curvature = diagonal.mean(axis=0)[columns] / n_outputs
        blocks = hessian.reshape(n_outputs, size, n_outputs, size)
        blocks[:, columns, :, columns] += shift_curvature[:, None, None]
    diagonal += penalty.l2 + LEAST_CURVATURE
    return hessian


def ridge_product(diagonal: np.ndarray, penalty: Penalty, directions: np.ndarray) -> np.ndarray:
    """Multiply directions, each outputs × columns, by what `with_ridge` added to make this `diagonal`."""
    products = (penalty.l2 + LEAST_CURVATURE) * directions
    n_outputs = directions.shape[-2]
    if n_outputs > 1:
        mean_diagonal = diagonal.reshape(n_outputs, -1).mean(axis=0)
        shift_curvature = np.maximum(mean_diagonal - penalty.l2, 0) / (n_outputs + 1)
        products += np.where(penalty.smooth_columns, shift_curvature, 0) * directions.sum(-2, keepdims=True)
    return products


def cholesky(
    matrix: np.ndarray, least_damping: float = LEAST_DAMPING, diagonal: np.ndarray | None = None
) -> np.ndarray:
    """Return the lower factor, damped as little as will do. Its upper triangle is undefined.

    Damping is relative to `diagonal`, or else to the matrix's own.
    """
    diagonal = matrix.diagonal() if diagonal is None else diagonal
    damping = least_damping
    while True:
        damped = copied(matrix)
        damped.reshape(-1)[:: len(matrix) + 1] += damping * diagonal
        if factor_in_place(damped.T):
            return damped.T
        if damping > 1:
            raise FloatingPointError("The Hessian is not finite: rescale X or the sample weights.")
        damping = max(16 * damping, LEAST_DAMPING)


def factor_in_place(matrix: np.ndarray) -> bool:
    """Replace the lower triangle of a column-major matrix by its factor. Return whether it has one."""
    if len(matrix) > SMALL_MATRIX:
        return factor_in_panels(matrix)
    return not lapack.dpotrf(matrix, lower=True, clean=False, overwrite_a=True)[1]


def solve_factored(factor: np.ndarray, vector: np.ndarray) -> np.ndarray:
    if len(factor) > SMALL_MATRIX and vector.size == len(factor):  # `dpotrs` is slow on a single vector
        halfway = blas.dtrsv(factor, vector.ravel(), lower=True)
        return blas.dtrsv(factor, halfway, lower=True, trans=1).reshape(vector.shape)
    return lapack.dpotrs(factor, vector, lower=True)[0]


def is_reliable(factor: np.ndarray, diagonal: np.ndarray) -> bool:
    """Return whether the factor of a matrix with this diagonal shows its curvature in every direction."""
    # On a unit diagonal, the smallest eigenvalue exceeds the determinant / e. That settles most small cases.
    if math.prod((factor.diagonal() ** 2 / diagonal).tolist()) > math.e * RELIABLE_EIGENVALUE:
        return True
    # With a norm of 1 given, LAPACK's reciprocal condition number estimates the smallest eigenvalue.
    lengths = np.sqrt(diagonal)
    scaled = by_rows(lambda columns: columns / lengths, np.empty(factor.shape), factor.T).T
    return lapack.dpocon(scaled, 1.0, "L")[0] > RELIABLE_EIGENVALUE

"""The sigmoid, the log-loss and its gradient, for use outside a model."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import update_wrapper
from typing import Any

import numpy as np

from fastlogreg import kernels
from fastlogreg.design.formats import matrix_of
from fastlogreg.design.numpy_matrix import is_small
from fastlogreg.inputs.arrays import as_numbers, check_matrix, check_weights, per_row
from fastlogreg.inputs.labels import as_labels
from fastlogreg.kernels.blas import serial_blas
from fastlogreg.kernels.threads import block_count
from fastlogreg.messages import RowError
from fastlogreg.objective.memory_loss import MemoryLoss
from fastlogreg.objective.target import make_target


class Elementwise:
    """Wraps a function of this module so that users' `@njit` code can call it. It needs no Numba yet."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        update_wrapper(self, function)
        self.function = function

    def __call__(self, z: Any) -> Any:
        return self.function(z)

    def __reduce__(self) -> str:
        return self.function.__name__

    def __getattr__(self, name: str) -> Any:
        """Numba asks an object that it does not know for its type. The compiled version answers."""
        if not name.startswith("_numba"):
            raise AttributeError(name)
        return getattr(kernels.elementwise.jitted_version(self is log_sigmoid), name)


@Elementwise
def sigmoid(z: Any) -> Any:
    """1 / (1 + exp(-z)) to a few ulp, for a number or an array. Also callable from `@njit` code."""
    return elementwise(z, False)


@Elementwise
def log_sigmoid(z: Any) -> Any:
    """log(sigmoid(z)), finite for any finite z. Also callable from `@njit` code."""
    return elementwise(z, True)


def elementwise(z: Any, logarithm: bool, n_jobs: int | None = None) -> Any:
    values = np.array(as_numbers(z, "z"), np.float64, order="K")
    if not is_small(values.size, 1):
        kernels.elementwise.map_sigmoid(block_count(values.size, n_jobs), values.ravel("K"), logarithm)
        return values
    with np.errstate(under="ignore"):
        tails = np.exp(-np.abs(values))
        if logarithm:
            return np.minimum(values, 0) - np.log1p(tails)
        return np.where(values >= 0, 1, tails) / (1 + tails)


def loss_and_gradient(
    X: Any, y: Any, coef: Any, intercept: Any = 0.0, *, sample_weight: Any = None, n_jobs: int | None = None
) -> tuple[float, np.ndarray, Any]:
    """The weighted sum of the rows' log-losses, without a penalty, and its gradient, in one pass.

    Parameters
    ----------
    X : array or sparse matrix of shape (n_samples, n_features)
    y : array of shape (n_samples,)
        With one row of coefficients, 0 and 1, -1 and +1, or shares of successes. With K rows, 0 to K - 1.
    coef : array of shape (n_features,), (1, n_features) or (K, n_features)
    intercept : float or array of shape (K,), default=0.0
    sample_weight : array of shape (n_samples,), default=None
    n_jobs : int, default=None

    Returns
    -------
    loss : float
    coef_gradient : array of the shape of `coef`
    intercept_gradient : float if `coef` has one dimension, otherwise an array of shape (K,)
    """
    X, given = check_matrix(X), as_numbers(coef, "coef").astype(np.float64, copy=False)
    coef, labels = np.atleast_2d(given), per_row(as_labels(y), X.shape[0], "y")
    if coef.shape[1:] != X.shape[1:]:
        raise ValueError(f"X has {X.shape[1]} features, but coef has shape {given.shape}.")
    intercepts = as_numbers(intercept, "intercept").astype(np.float64).ravel()
    intercepts = intercepts.repeat(len(coef)) if len(intercepts) == 1 else intercepts
    if len(intercepts) != len(coef):
        raise ValueError(f"coef has {len(coef)} row(s), but intercept has {len(intercepts)} values.")
    if len(coef) == 2:  # a softmax of two classes is the sigmoid of their difference
        difference = coef[1] - coef[0], intercepts[1] - intercepts[0]
        value, gradient, last = loss_and_gradient(
            X, labels, *difference, sample_weight=sample_weight, n_jobs=n_jobs
        )
        return value, np.array([-gradient, gradient]), np.array([-last, last])
    n_classes = max(2, len(coef))
    if n_classes == 2 and labels.min(initial=0) == -1 and (np.abs(labels) == 1).all():
        labels = (labels + 1) / 2
    wrong = (labels < 0) | (labels > n_classes - 1) | (n_classes > 2 and labels != np.floor(labels))
    if wrong.any():
        raise RowError(
            f"y must be from 0 to {n_classes - 1}, but row ", wrong.argmax(), f" has {labels[wrong][0]:g}."
        )
    target = make_target(labels, check_weights(sample_weight, X.shape[0]), None, n_classes)
    loss = MemoryLoss(matrix_of(X, n_classes, n_jobs, has_intercept=True), target, n_classes)
    with nullcontext() if loss.is_compiled else serial_blas():
        at = loss.evaluate(np.column_stack([coef, intercepts]))
    if not np.isfinite(at.value):
        loss.design.refuse_bad_values()
        raise ValueError("The margins are not finite: check coef and intercept.")
    last = at.gradient[:, -1] if given.ndim > 1 else at.gradient[0, -1]
    return at.value, at.gradient[:, :-1].reshape(given.shape), last

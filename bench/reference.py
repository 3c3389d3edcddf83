"""The objective in plain NumPy and float64: the yardstick for every library that is timed."""

from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse as sp
from scipy.optimize import Bounds, minimize
from scipy.special import logsumexp

from bench.workloads import Workload

# Rows converted to float64 at a time, so that scoring float32 data never copies all of it.
CHUNK_ROWS = 16_384
# Enough for a wrong answer to show, and few enough to be quick beside the fit.
POLISH_STEPS = 15


def class_scores(X: Any, coef: np.ndarray, intercept: Any) -> np.ndarray:
    """An n × K array whose softmax gives the probabilities; with two classes its first column is zero."""
    weights = np.ascontiguousarray(np.atleast_2d(coef).T, dtype=np.float64)
    if isinstance(X, np.ndarray):
        margins = np.vstack(
            [X[start : start + CHUNK_ROWS] @ weights for start in range(0, len(X), CHUNK_ROWS)]
        )
    else:
        margins = X @ weights
    margins += intercept
    return np.hstack([np.zeros_like(margins), margins]) if margins.shape[1] == 1 else margins


def log_probabilities(X: Any, coef: np.ndarray, intercept: Any) -> np.ndarray:
    scores = class_scores(X, coef, intercept)
    if scores.shape[1] == 2:  # several times quicker than logsumexp
        return scores - np.logaddexp(scores[:, :1], scores[:, 1:])
    return scores - logsumexp(scores, axis=1, keepdims=True)


def objective(workload: Workload, coef: np.ndarray, intercept: Any) -> float:
    """Weighted log-loss summed over the rows, plus the elastic-net penalty over C."""
    losses = -log_probabilities(workload.X, coef, intercept)[np.arange(len(workload.y)), workload.y]
    if workload.sample_weight is not None:
        losses *= workload.sample_weight
    coef, ratio = np.asarray(coef, dtype=np.float64), workload.l1_ratio
    penalty = ratio * np.abs(coef).sum() + (1 - ratio) / 2 * np.square(coef).sum()
    return float(losses.sum() + penalty / workload.C)


def loss_and_gradient(workload: Workload, coef: np.ndarray, intercept: Any) -> tuple[float, Any, Any]:
    """The weighted log-loss, and its gradients for the K × p coefficients and the K intercepts."""
    X, y, rows = workload.X, workload.y, np.arange(len(workload.y))
    weights = np.ones(len(y)) if workload.sample_weight is None else workload.sample_weight
    logs = log_probabilities(X, coef, intercept)
    residuals = np.exp(logs)
    residuals[rows, y] -= 1
    residuals = residuals[:, -len(coef) :] * weights[:, None]
    return -float(weights @ logs[rows, y]), (X.T @ residuals).T, residuals.sum(axis=0)


def room_to_improve(workload: Workload, coef: np.ndarray, intercept: Any) -> float:
    """The share of the objective that SciPy's L-BFGS-B removes, starting from this answer.

    It is a lower bound on the gap to the optimum, from a method that shares nothing with the solvers.
    """
    w = replace(workload, X=workload.X.astype(np.float64, copy=False))
    squares = w.X.multiply(w.X).sum(axis=0) if sp.issparse(w.X) else np.einsum("ij,ij->j", w.X, w.X)
    units = np.tile(1 / np.sqrt(np.ravel(squares) + 1 / w.C), len(coef))
    # Positive and negative parts make the L1 penalty smooth; unit curvature makes the steps count.
    units = np.concatenate([units, units, np.full(len(coef), len(w.y) ** -0.5)])
    l1, l2 = w.l1_ratio / w.C, (1 - w.l1_ratio) / w.C

    def value_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
        plus, minus, bias = np.split(point * units, [coef.size, 2 * coef.size])
        net = plus - minus
        loss, gradient, bias_gradient = loss_and_gradient(w, net.reshape(coef.shape), bias)
        smooth = gradient.ravel() + l2 * net
        value = loss + l1 * (plus + minus).sum() + l2 / 2 * net @ net
        return value, np.concatenate([l1 + smooth, l1 - smooth, bias_gradient]) * units

    start = np.concatenate([np.maximum(coef, 0).ravel(), np.maximum(-coef, 0).ravel(), intercept]) / units
    bounds = Bounds(np.repeat([0, -np.inf], [2 * coef.size, len(coef)]), np.inf)
    options = {"maxiter": POLISH_STEPS, "ftol": 0, "gtol": 0}
    best = minimize(
        value_and_gradient, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options
    ).fun
    return objective(w, coef, intercept) / best - 1

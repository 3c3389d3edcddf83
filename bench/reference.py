"""The objective in plain NumPy and float64: the yardstick for every library that is timed."""

from typing import Any

import numpy as np
from scipy.special import logsumexp

from bench.workloads import Workload

# Rows converted to float64 at a time, so that scoring float32 data never copies all of it.
CHUNK_ROWS = 16_384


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

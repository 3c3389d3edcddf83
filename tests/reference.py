"""Plain NumPy yardsticks and seeded data, independent of the package."""

from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax

SHARED = Path(__file__).resolve().parents[2] / "shared"
needs_shared = pytest.mark.skipif(
    not SHARED.exists(), reason="the real data sets are not beside the checkout"
)

STORAGES = {"C": np.ascontiguousarray, "F": np.asfortranarray, "csr": sp.csr_array, "csc": sp.csc_matrix}


def make_data(n=400, p=6, classes=2, seed=0, density=1.0):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n, p)) * (rng.random((n, p)) < density)
    scores = X @ rng.standard_normal((p, classes)) / np.sqrt(p * density) * 1.5
    return X, np.argmax(scores + rng.gumbel(size=(n, classes)), axis=1)


def class_scores(X, coef, intercept):
    margins = X @ coef.T + intercept
    return np.c_[np.zeros(len(margins)), margins] if len(coef) == 1 else margins


def objective(X, y, coef, intercept, C=1.0, l1_ratio=0.0, weights=1.0):
    losses = -log_softmax(class_scores(X, coef, intercept), axis=1)[np.arange(len(y)), y]
    return (
        np.sum(weights * losses) + (l1_ratio * np.abs(coef).sum() + (1 - l1_ratio) / 2 * (coef**2).sum()) / C
    )


def gradient(X, y, coef, intercept, weights=1.0):
    residuals = softmax(class_scores(X, coef, intercept), axis=1)
    residuals[np.arange(len(y)), y] -= 1
    residuals = (residuals.T * weights)[-len(coef) :]
    return (X.T @ residuals.T).T, residuals.sum(axis=1)


def optimum(X, y, C=1.0, l1_ratio=0.0, weights=1.0, fit_intercept=True, bounds=(-np.inf, np.inf)):
    """The least objective, by L-BFGS-B on the positive and negative parts. For well-scaled X."""
    K, p = 1 if y.max() == 1 else y.max() + 1, X.shape[1]

    def value_and_slope(v):
        plus, minus = v[: 2 * K * p].reshape(2, K, p)
        coef, intercept = plus - minus, v[2 * K * p :]
        slope, last = gradient(X, y, coef, intercept, weights)
        slope += (1 - l1_ratio) / C * coef
        value = objective(X, y, coef, intercept, np.inf, 0, weights)
        value += (l1_ratio * (plus + minus).sum() + (1 - l1_ratio) / 2 * (coef**2).sum()) / C
        return value, np.r_[(l1_ratio / C + slope).ravel(), (l1_ratio / C - slope).ravel(), last]

    limits = (
        [(0, bounds[1])] * (K * p)
        + [(0, -bounds[0])] * (K * p)
        + [(None, None) if fit_intercept else (0, 0)] * K
    )
    options = {"ftol": 1e-16, "gtol": 1e-9, "maxiter": 20_000, "maxfun": 40_000, "maxcor": 30}
    return minimize(value_and_slope, np.zeros(len(limits)), jac=True, bounds=limits, options=options).fun


def reached(model, X, y, weights=1.0):
    """The model's objective under its own C and l1_ratio, for labels 0 to K - 1."""
    return objective(X, y, model.coef_, model.intercept_, model.C, model.l1_ratio, weights)

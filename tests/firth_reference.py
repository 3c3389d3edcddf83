"""Firth's estimates and profile likelihoods by general-purpose optimisers, from the definitions alone."""

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit


def sample(n_rows=80, n_features=3, seed=0, separated=False):
    """With `separated`, the first column marks a few rows that all belong to class 1."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, n_features))
    y = (X @ np.linspace(1, -0.5, n_features) + rng.logistic(size=n_rows) > 0.3).astype(int)
    if separated:
        X[:, 0] = np.arange(n_rows) < 6
        y[:6] = 1
    return X, y


def estimates(model):
    return np.append(model.intercept_, model.coef_)


def criterion(beta, X, y, weights=1.0, offset=0.0, firth=True):
    """Return the negative log-likelihood, penalised if `firth`. The intercept comes first in `beta`."""
    A = np.column_stack([np.ones(len(X)), X])
    z = A @ beta + offset
    loss = np.sum(weights * (np.logaddexp(0, z) - y * z))
    if not firth:
        return loss
    return loss - np.linalg.slogdet(A.T * (weights * expit(z) * expit(-z)) @ A)[1] / 2


def minimum(X, y, held=None, **keywords):
    """Return the minimiser and the minimum, with some coefficients held at the values in a dict."""
    held = held or {}
    beta = np.zeros(X.shape[1] + 1)
    beta[list(held)] = list(held.values())
    free = [j for j in range(len(beta)) if j not in held]

    def of_free(values):
        beta[free] = values
        return criterion(beta, X, y, **keywords)

    if not free:
        return beta, of_free([])
    found = minimize(of_free, beta[free], method="BFGS", jac="3-point", options={"gtol": 1e-8})
    return beta, of_free(found.x)


def deviance(X, y, held, **keywords):
    return 2 * (minimum(X, y, held, **keywords)[1] - minimum(X, y, **keywords)[1])

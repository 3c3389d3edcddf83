"""Fits that must keep the promise, and data for them."""

import warnings

import numpy as np
from scipy.special import expit

from fastlogreg import LogisticRegression
from tests.exact import gap

DEFAULTS = {"n_jobs": 1}


def quiet_fit(X, y, sample_weight=None, offset=None, trials=None, **parameters):
    """A fit that converges without any warning."""
    model = LogisticRegression(**(DEFAULTS | parameters))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model.fit(X, y, sample_weight, offset=offset, trials=trials)
    assert model.converged_
    return model


def optimal_fit(X, y, sample_weight=None, offset=None, within=1e-6, **parameters):
    """A quiet fit on which the reference cannot improve."""
    model = quiet_fit(X, y, sample_weight, offset, **parameters)
    assert gap(model, X, y, sample_weight=sample_weight, offset=offset) <= within
    return model


def draw_labels(margins, seed=1):
    return (np.random.default_rng(seed).random(len(margins)) < expit(margins)).astype(int)

"""The default grid against a very wide one, and its growth."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import STORAGES, make_data

from fastlogreg import LogisticRegression, LogisticRegressionCV, regularization_path

pytestmark = pytest.mark.filterwarnings("error")


def best_score(model):
    return model.scores_.mean(axis=0).max()


def signal_in_other_units(unit, classes=2):
    """Twelve columns of noise, and one in these units that holds all the signal."""
    signal, y = make_data(600, 1, classes, seed=3)
    return np.c_[np.random.default_rng(1).normal(size=(600, 12)), signal * unit], y


def nearly_separable():
    X, _ = make_data(600, 3)
    return X, 40 * X[:, 0] + np.random.default_rng(1).logistic(size=600) > 0


@pytest.mark.parametrize("unit", [1e-7, 1e7])
@pytest.mark.parametrize(
    ("l1_ratio", "storage", "classes"), [(0, "C", 2), (0, "csr", 3), (0.5, "C", 3), (1, "csr", 2)]
)
def test_the_default_grid_is_as_good_as_a_very_wide_one(l1_ratio, storage, classes, unit):
    X, y = signal_in_other_units(unit, classes)
    X = STORAGES[storage](X)
    wide = LogisticRegressionCV(Cs=np.logspace(-19, 17, 73), l1_ratios=[l1_ratio], cv=3).fit(X, y)
    default = LogisticRegressionCV(l1_ratios=[l1_ratio], cv=3).fit(X, y)
    assert best_score(default) > best_score(wide) * 1.005


@pytest.mark.parametrize("unit", [1e-7, 1e7])
@pytest.mark.parametrize("l1_ratio", [0, 0.5, 1])
def test_a_path_runs_from_the_empty_to_the_free_model_whatever_one_columns_units(l1_ratio, unit):
    X, y = signal_in_other_units(unit)
    path = regularization_path(X, y, l1_ratio, Cs=20)
    null, free = regularization_path(X, y, 0, [1e-30, np.inf]).deviance
    assert path.deviance[0] > null - 0.25 * (null - free)
    assert path.deviance[-1] < free + 0.001 * (null - free)


def test_a_stray_column_takes_few_values_of_the_grid():
    X, y = make_data()
    plain = regularization_path(X, y, 0, Cs=20).Cs
    stray = regularization_path(np.c_[X, 1e-12 * np.sin(np.arange(400))], y, 0, Cs=20).Cs
    assert np.count_nonzero(stray < 10 * plain[-1]) >= 0.5 * len(stray)


@pytest.mark.parametrize("form", ["array", "frame"])
def test_a_grid_that_grew_matches_the_same_values_listed(form):
    X, y = nearly_separable()
    if form == "frame":
        X = pd.DataFrame({"x": X[:, 0], "town": np.where(X[:, 1] > 0, "a", "b")})
    grown = LogisticRegressionCV(l1_ratios=[0, 0.5]).fit(X, y)
    assert len(grown.Cs_) > 10 and (np.diff(grown.Cs_) > 0).all()
    listed = LogisticRegressionCV(Cs=grown.Cs_, l1_ratios=[0, 0.5]).fit(X, y)
    assert grown.n_iter_.shape == listed.n_iter_.shape and grown.C_ == listed.C_
    assert_allclose(grown.scores_, listed.scores_, rtol=1e-6)
    assert_allclose(grown.coefs_paths_[:, 0], listed.coefs_paths_[:, 0], atol=1e-4)
    wide = LogisticRegressionCV(Cs=np.logspace(-2, 6, 33), l1_ratios=[0, 0.5]).fit(X, y)
    assert best_score(grown) > best_score(wide) * 1.02


def test_a_listed_grid_never_grows():
    model = LogisticRegressionCV(Cs=[1e-3, 1e-2]).fit(*nearly_separable())
    assert_array_equal(model.Cs_, [1e-3, 1e-2])


def test_a_grid_does_not_grow_on_ordinary_data():
    assert len(LogisticRegressionCV().fit(*make_data(5000)).Cs_) == 10


def test_growth_is_bounded():
    X, y = make_data()
    model = LogisticRegressionCV(cv=2, scoring=lambda model, X, y: np.log(model.C)).fit(X, y)
    assert 10 < len(model.Cs_) <= 18
    assert_allclose(model.coef_, LogisticRegression(C=model.Cs_[-1]).fit(X, y).coef_)

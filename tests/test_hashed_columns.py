"""Paths and cross-validation on a wide sparse matrix whose columns are mostly empty."""

import pickle

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from reference import make_data

from bench.measure import peak_bytes
from fastlogreg import ConvergenceWarning, LogisticRegressionCV, load, regularization_path

USED = np.array([3, 70, 900, 2500, 4000, 5999])


def hashed(X, width=6000):
    X = sp.csr_array(X)
    return sp.csr_array((X.data, USED[X.indices], X.indptr), (X.shape[0], width))


@pytest.mark.parametrize(
    ("classes", "options"),
    [
        (2, {}),
        (3, {"l1_ratios": [0, 0.5], "refit": False}),
        (2, {"scoring": "f1", "fit_intercept": False, "standardize": True}),
    ],
)
def test_cross_validation_matches_that_of_the_used_columns(classes, options, tmp_path):
    X, y = make_data(200, classes=classes, density=0.5)
    expected = LogisticRegressionCV(Cs=4, cv=3, **options).fit(X, y)
    fitted = LogisticRegressionCV(Cs=4, cv=3, **options).fit(hashed(X), y)
    fitted.save(tmp_path / "model.flr")
    for model in (load(tmp_path / "model.flr"), pickle.loads(pickle.dumps(fitted))):
        assert_allclose(model.scores_, expected.scores_, rtol=1e-6)
        assert_allclose(model.predict_proba(hashed(X)), expected.predict_proba(X), atol=1e-6)
        assert_array_equal(model.used_columns_, USED)
        paths = np.zeros((*expected.coefs_paths_.shape[:-1], 6000 + model.fit_intercept))
        paths[..., [*USED, 6000][: 6 + model.fit_intercept]] = expected.coefs_paths_
        assert_allclose(model.coefs_paths_, paths, atol=1e-6)
    assert not hasattr(model.fit(X, y), "used_columns_")
    assert model.coefs_paths_.shape == expected.coefs_paths_.shape


@pytest.mark.parametrize("classes", [2, 3])
def test_a_path_keeps_the_factors_and_bounds_of_each_column(classes):
    X, y = make_data(200, classes=classes, density=0.5)
    expected = regularization_path(X, y, 0, [0.1, 1], penalty_factor={1: 9}, bounds={2: (-0.1, 0.1)})
    bounds = {900: (-0.1, 0.1), 5: (2, 3)}
    path = regularization_path(hashed(X), y, 0, [0.1, 1], penalty_factor={70: 9}, bounds=bounds)
    wide = np.zeros((2, expected.coefs.shape[1] // 6, 6000))
    wide[..., USED] = expected.coefs.reshape(2, -1, 6)
    wide[..., 5] = 2  # an empty column, at its bound
    assert_allclose(path.coefs.toarray(), wide.reshape(2, -1), atol=1e-6)
    assert pickle.loads(pickle.dumps(path)).coef_names[-1] == "x5999"


def test_warnings_name_the_users_columns():
    X, y = make_data(200, density=0.5)
    X[:, 2] = y * (np.arange(200) < 60)
    with pytest.warns(ConvergenceWarning, match="x900") as caught:
        regularization_path(hashed(X), y, 0, [np.inf])
        LogisticRegressionCV(Cs=[np.inf], cv=2).fit(hashed(X), y)
    assert len(caught) == 3 and all("x900" in str(warning.message) for warning in caught)


@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_memory_is_a_few_vectors_of_the_full_width(l1_ratio):
    X, y = make_data(200, density=0.5)
    model = LogisticRegressionCV(l1_ratios=[l1_ratio]).fit(hashed(X), y)  # which loads the kernels
    width = 2**21
    assert peak_bytes(lambda: model.fit(hashed(X, width), y))[0] < 6 * 8 * width
    assert peak_bytes(lambda: regularization_path(hashed(X, width), y, l1_ratio))[0] < 6 * 8 * width


def test_paths_that_are_too_large_are_refused_before_they_are_allocated():
    X, y = make_data(20, 2000)

    def fit():
        with pytest.raises(ValueError, match="fewer values of C"):
            LogisticRegressionCV(Cs=100_000, l1_ratios=np.zeros(5)).fit(X, y)

    assert peak_bytes(fit)[0] < 10**8
    X, y = make_data(60, density=0.5)
    model = LogisticRegressionCV(Cs=np.ones(300), cv=2).fit(hashed(X, 2**23), y)
    with pytest.raises(ValueError, match="used_coefs_paths_"):
        model.coefs_paths_  # noqa: B018

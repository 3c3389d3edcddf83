"""The regularization path against independent optima."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from reference import STORAGES, gradient, make_data, objective, optimum, reached
from scipy.special import expit, xlogy

from fastlogreg import ConvergenceWarning, LogisticRegression, regularization_path

pytestmark = pytest.mark.filterwarnings("error")


def models(path):
    coefs = path.coefs.toarray() if sp.issparse(path.coefs) else path.coefs
    intercepts = path.intercepts.reshape(len(coefs), -1)
    return zip(path.Cs, coefs.reshape(*intercepts.shape, -1), intercepts, strict=True)


@pytest.mark.parametrize("storage", ["C", "csr"])
@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("l1_ratio", [0.0, 0.5, 1.0])
def test_every_point_is_optimal(storage, classes, l1_ratio):
    X, y = make_data(classes=classes)
    path = regularization_path(STORAGES[storage](X), y, l1_ratio, Cs=6)
    assert sp.issparse(path.coefs) == (l1_ratio > 0) and path.converged.all()
    for i, (C, coef, intercept) in enumerate(models(path)):
        assert objective(X, y, coef, intercept, C, l1_ratio) <= optimum(X, y, C, l1_ratio) * (1 + 1e-6)
        assert path.deviance[i] == pytest.approx(2 * objective(X, y, coef, intercept, np.inf), rel=1e-6)
        assert path.n_nonzero[i] == np.count_nonzero(coef)


@pytest.mark.parametrize("shape", [(30_000, 40), (80, 3000)], ids=["tall", "wide"])
def test_long_l1_path_meets_the_optimality_conditions(shape):
    X, y = make_data(*shape)
    path = regularization_path(X, y, Cs=30, tol=1e-8)
    for C, coef, intercept in models(path):
        slope = C * gradient(X, y, coef, intercept)[0]
        assert np.abs(slope).max() <= 1.01
        assert_allclose(slope[coef != 0], -np.sign(coef[coef != 0]), atol=0.01)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"l1_ratio": 0.3},
        {"fit_intercept": False},
        {"standardize": True, "class_weight": "balanced"},
        {"penalty_factor": [0, 0, 1, 2, 3, 0.5]},
        {"bounds": (0, None)},
        {"bounds": (None, 0)},
        {"offset": np.sin(np.arange(400)), "sample_weight": np.arange(400) % 3},
    ],
    ids=lambda options: "-".join(options),
)
def test_grid_starts_where_the_first_coefficient_enters(options):
    X, y = make_data()
    X = X * [1, 5, 0.2, 1, 3, 1] + 1
    n_free = options.get("penalty_factor", []).count(0)
    first = regularization_path(X, y, Cs=3, **options).Cs[0]
    around = regularization_path(X, y, Cs=[first, first * 1.001], **options)
    assert around.n_nonzero.tolist() == [n_free, n_free + 1]


@pytest.mark.parametrize("l1_ratio", [0.0, 1.0])
@pytest.mark.parametrize("unit", [1e-4, 1.0, 1e5])
def test_grid_spans_the_empty_to_the_unpenalised_model_in_any_units(l1_ratio, unit):
    X, y = make_data()
    path = regularization_path(X * unit, y, l1_ratio, Cs=5)
    null = -2 * xlogy(np.bincount(y), np.bincount(y) / len(y)).sum()
    best = 2 * optimum(X, y, np.inf)
    assert path.deviance[0] > null - 0.25 * (null - best) and path.deviance[-1] < best + 0.1


def test_given_Cs_keep_their_order():
    X, y = make_data()
    Cs = [1.0, np.inf, 0.02, 1.0, 0.1, np.inf]
    path = regularization_path(X, y, Cs=Cs)
    assert path.Cs.tolist() == Cs
    for C, coef, _ in models(path):
        assert_allclose(coef, LogisticRegression(C=C, l1_ratio=1).fit(X, y).coef_, atol=1e-7)


def test_deviance_of_counts_is_measured_from_the_saturated_model():
    X, _ = make_data()
    trials = np.arange(400) % 7 + 1
    y = np.random.default_rng(0).binomial(trials, expit(X[:, 0]))
    path = regularization_path(X, y, 0.0, [1.0], trials=trials)
    mean = trials * expit(X @ path.coefs[0] + path.intercepts[0])
    expected = 2 * (xlogy(y, y / mean) + xlogy(trials - y, (trials - y) / (trials - mean))).sum()
    assert path.deviance[0] == pytest.approx(expected)


def test_agrees_with_adelie(monkeypatch):
    monkeypatch.setenv("OMP_PROC_BIND", "false")  # or its import pins this process and its children to a core
    adelie = pytest.importorskip("adelie")
    X, y = make_data(300, 40)
    path = regularization_path(X, y, Cs=20)
    theirs = adelie.grpnet(
        np.asfortranarray(X),
        adelie.glm.binomial(y.astype(float)),
        lmda_path=1 / (path.Cs * len(y)),
        early_exit=False,
        progress_bar=False,
        tol=1e-14,
        irls_tol=1e-14,
    )
    assert_allclose(path.coefs.toarray(), theirs.betas.toarray(), atol=1e-4)
    assert_allclose(path.intercepts, theirs.intercepts, atol=1e-4)


def test_one_warning_names_the_Cs_that_failed():
    X, y = make_data()
    with pytest.warns(ConvergenceWarning, match="at C=100: .*max_iter=1") as caught:
        path = regularization_path(X, y, Cs=[1e-6, 100], max_iter=1)
    assert len(caught) == 1 and path.converged.tolist() == [True, False]


@pytest.mark.parametrize(
    "options",
    [
        {"Cs": 0},
        {"Cs": []},
        {"Cs": [1, -1]},
        {"Cs": [np.nan]},
        {"Cs": 0.5},
        {"Cs": 10**9},
        {"l1_ratio": 2},
        {"C": 1},
    ],
)
def test_bad_parameters_are_named(options):
    with pytest.raises(ValueError, match=f"'{next(iter(options))}'"):
        regularization_path(*make_data(), **options)


@pytest.mark.parametrize("storage", ["C", "csr"])
@pytest.mark.parametrize("l1_ratio", [0.0, 1.0])
@pytest.mark.parametrize("trap", ["none", "sentinel", "rare difference"])
def test_models_that_share_passes_are_each_optimal(storage, l1_ratio, trap):
    X, y = make_data(40_000, 10)
    if trap == "sentinel":
        X[np.flatnonzero(y)[0], np.argmax(X.T @ y)] = 999999999
    elif trap == "rare difference":
        X[:, 0] = X[:, 1] + (np.cumsum(y) % 700 == 1) * y
    path = regularization_path(STORAGES[storage](X), y, l1_ratio, np.geomspace(1e-3, 100, 40))
    for i, (C, coef, intercept) in list(enumerate(models(path)))[3::6]:
        best = LogisticRegression(C=C, l1_ratio=l1_ratio, tol=1e-9).fit(X, y)
        assert objective(X, y, coef, intercept, C, l1_ratio) <= reached(best, X, y) * (1 + 1e-6)
        assert path.deviance[i] == pytest.approx(2 * objective(X, y, coef, intercept, np.inf), rel=2e-6)
    assert trap != "none" or path.n_passes < 40

"""`alpha` and `alphas`, which are 1 / C. CI runs this file on two releases of scikit-learn."""

import pickle
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import gradient, make_data
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV

from fastlogreg import LogisticRegression, LogisticRegressionCV, load, regularization_path

pytestmark = pytest.mark.filterwarnings("error::FutureWarning", "error::RuntimeWarning")

X, y = make_data(200, 5)
RELEASED = Path(__file__).parent / "models" / "0.2.0"
# 1 / (1 / 49) is not 49 in float64.
ALPHAS = [1e4, 0, 49, 3]


def assert_optimal(coef, intercept, alpha):
    """At the optimum, the gradients of the summed loss and of alpha / 2 * |w|² cancel."""
    coef = np.atleast_2d(coef)
    coef_gradient, intercept_gradient = gradient(X, y, coef, intercept)
    assert_allclose(coef_gradient, -alpha * coef, atol=1e-5)
    assert_allclose(intercept_gradient, 0, atol=1e-5)


@pytest.mark.parametrize("alpha", [0, -0.0, 5e-324, 0.01, np.float32(0.3), 49])
def test_alpha_multiplies_the_penalty(alpha):
    model = LogisticRegression(alpha=alpha).fit(X, y)
    assert_optimal(model.coef_, model.intercept_, alpha)
    model = clone(model).fit_batches(lambda: [(X[:90], y[:90]), (X[90:], y[90:])])
    assert_optimal(model.coef_, model.intercept_, alpha)


def test_a_stream_follows_alpha_as_it_changes():
    by_alpha, by_C = LogisticRegression(alpha=4), LogisticRegression(C=1 / 4)
    for model in (by_alpha, by_C):
        model.partial_fit(X[:100], y[:100], classes=[0, 1])
    by_alpha.alpha, by_C.C = 64, 1 / 64
    assert_array_equal(by_alpha.partial_fit(X[100:], y[100:]).coef_, by_C.partial_fit(X[100:], y[100:]).coef_)


def test_summary_needs_an_alpha_of_zero():
    found, expected = (
        LogisticRegression(**parameters).fit(X, y).summary(X, y)
        for parameters in ({"alpha": 0}, {"penalty": None})
    )
    assert_array_equal(found.std_err, expected.std_err)
    with pytest.raises(ValueError, match="penalised"):
        LogisticRegression(alpha=2).fit(X, y).summary(X, y)


def test_no_penalty_overrides_alpha():
    with pytest.warns(UserWarning, match="ignore the alpha"):
        model = LogisticRegression(None, alpha=1).fit(X, y)
    assert_optimal(model.coef_, model.intercept_, 0)
    with warnings.catch_warnings(action="error"):
        LogisticRegression(None, alpha=0).fit(X, y)


def test_searches_over_either_name_agree():
    by_alpha, by_C = (
        GridSearchCV(LogisticRegression(), grid, scoring="neg_log_loss", error_score="raise").fit(X, y)
        for grid in ({"alpha": [64, 1, 0.25]}, {"C": [1 / 64, 1, 4]})
    )
    assert_array_equal(by_alpha.cv_results_["mean_test_score"], by_C.cv_results_["mean_test_score"])
    assert len(set(by_alpha.cv_results_["mean_test_score"])) == 3


def test_the_parameters_stay_as_they_were_given():
    model = clone(LogisticRegression(alpha=2)).fit(X, y)
    assert (model.C, repr(model)) == (1.0, "LogisticRegression(alpha=2)")
    assert repr(model.set_params(alpha=None, C=3).fit(X, y)) == "LogisticRegression(C=3)"


@pytest.mark.parametrize(
    "call",
    [
        lambda: LogisticRegression(C=0.5, alpha=2).fit(X, y),
        lambda: LogisticRegression(C=np.inf, alpha=0).partial_fit(X, y, [0, 1]),
        lambda: LogisticRegressionCV(Cs=3, alphas=3).fit(X, y),
        lambda: LogisticRegressionCV(Cs=np.array([10]), alphas=[1]).fit(X, y),
        lambda: regularization_path(X, y, Cs=[1], alphas=[1]),
    ],
)
def test_both_names_are_refused(call):
    with pytest.raises(ValueError, match="either 'alphas?' or 'Cs?', but not both"):
        call()


@pytest.mark.parametrize("alpha", [-1, np.inf, np.nan, "1", [1]])
def test_a_bad_alpha_is_named(alpha):
    with pytest.raises(ValueError, match="'alpha' parameter"):
        LogisticRegression(alpha=alpha).fit(X, y)


@pytest.mark.parametrize("alphas", [0, 0.5, [], [1, -1], [np.inf], [np.nan], [[1]], "auto"])
def test_bad_alphas_are_named(alphas):
    with pytest.raises(ValueError, match="'alphas' parameter"):
        LogisticRegressionCV(alphas=alphas).fit(X, y)


def test_cross_validation_keeps_the_listed_alphas():
    model = LogisticRegressionCV(alphas=ALPHAS, cv=3).fit(X, y)
    by_C = LogisticRegressionCV(Cs=[1e-4, np.inf, 1 / 49, 1 / 3], cv=3).fit(X, y)
    assert model.alphas_.tolist() == ALPHAS
    assert model.alpha_ == ALPHAS[model.scores_.mean(axis=0).argmax()]
    assert_optimal(model.coef_, model.intercept_, model.alpha_)
    for name in ("C_", "Cs_", "alpha_", "alphas_", "scores_"):
        assert_allclose(getattr(model, name), getattr(by_C, name), rtol=1e-14)
    assert model.set_params(alphas=[49]).fit(X, y).alpha_ == 49


def test_a_count_of_alphas_is_a_count_of_Cs():
    model = LogisticRegressionCV(alphas=4, cv=3).fit(X, y)
    assert_array_equal(model.alphas_, 1 / LogisticRegressionCV(Cs=4, cv=3).fit(X, y).Cs_)
    assert model.alpha_ in model.alphas_ and model.C_ in model.Cs_


@pytest.mark.parametrize(("name", "chosen"), [("alphas", "alpha_"), ("Cs", "C_")])
def test_without_refit_the_kind_that_was_given_is_averaged(name, chosen):
    values = np.logspace(-2, 2, 9)
    model = LogisticRegressionCV(**{name: values}, refit=False).fit(X, y)
    best = values[model.scores_[:, 0].argmax(axis=1)]
    assert len(set(best)) > 1
    assert getattr(model, chosen) == pytest.approx(best.mean())
    assert model.alpha_ * model.C_ == pytest.approx(1)


def test_the_path_takes_alphas():
    path = regularization_path(X, y, l1_ratio=0, alphas=ALPHAS, tol=1e-12)
    assert path.alphas.tolist() == ALPHAS
    for coef, intercept, alpha in zip(path.coefs, path.intercepts, ALPHAS, strict=True):
        assert_optimal(coef, intercept, alpha)
    assert regularization_path(X, y, Cs=[4, np.inf]).alphas.tolist() == [0.25, 0]
    with pytest.raises(ValueError, match=r"takes no \['alpha'\]"):
        regularization_path(X, y, alpha=1)


def test_model_files_keep_them(tmp_path):
    file = tmp_path / "model.flr"
    LogisticRegression(alpha=49).fit(X, y).save(file)
    assert repr(load(file)) == "LogisticRegression(alpha=49)"
    LogisticRegressionCV(alphas=pd.Series([1e4, 49]), cv=3).fit(X, y).save(file)
    for model in (load(file), load(file).fit(X, y)):
        assert (model.alpha_, model.alphas_.tolist()) == (49, [1e4, 49])


@pytest.mark.parametrize(
    ("suffix", "read"), [("flr", load), ("pickle", lambda path: pickle.loads(path.read_bytes()))]
)
def test_models_from_before_alpha_have_it(suffix, read):
    model = read(RELEASED / f"cross-validated.{suffix}")
    assert model.alphas is None and model.alpha_ == 1 / model.C_
    assert_array_equal(model.alphas_, 1 / model.Cs_)
    assert model.set_params(Cs=10, alphas=[49]).fit(X, y).alpha_ == 49
    model = read(RELEASED / f"sparse.{suffix}")
    assert model.get_params()["alpha"] is None
    model.set_params(alpha=3, l1_ratio=0).fit(X, y)
    assert_optimal(model.coef_, model.intercept_, 3)


@pytest.mark.parametrize("name", ["alpha_", "alphas_"])
def test_an_unfitted_model_has_chosen_none(name):
    with pytest.raises(NotFittedError):
        getattr(LogisticRegressionCV(), name)


@pytest.mark.filterwarnings("ignore:Setting penalty=None")
@pytest.mark.parametrize(
    ("model", "alpha"),
    [
        (LogisticRegression(alpha=49), 49),
        (LogisticRegression(C=0.25), 4),
        (LogisticRegression(None, alpha=3), 0),
        (LogisticRegressionCV(alphas=[1e6, 49], cv=2), 49),
    ],
    ids=str,
)
def test_scikit_learns_copy_refits_to_the_same_optimum_without_a_warning(model, alpha):
    twin = model.fit(X, y).to_sklearn()
    assert getattr(twin, "alpha", alpha) == alpha
    twin.set_params(solver="newton-cholesky", tol=1e-12).fit(X, y)
    assert_optimal(twin.coef_, twin.intercept_, alpha)

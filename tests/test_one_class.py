"""Weights that leave only one of y's classes, as a bootstrap sample's can."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from reference import gradient, make_data
from sklearn.ensemble import BaggingClassifier

from fastlogreg import LogisticRegression, LogisticRegressionCV, load, regularization_path

X, y = make_data(120, 4)
FORMS = {
    "dense": np.asarray,
    "sparse": sp.csr_array,
    "wide": lambda X: sp.hstack([X, sp.random_array((len(X), 6000), density=0.002, rng=0)], format="csr"),
    "frame": lambda X: pd.DataFrame(X, columns=list("abcd")).assign(job=np.resize(list("tuvwxyz"), len(X))),
}


def warned_once(fit, label):
    """Return the model that `fit` gives, having checked that it drew just the one warning."""
    with pytest.warns(UserWarning) as caught:
        model = fit()
    (warning,) = caught
    assert f"Only one class has any weight: {label!r}" in str(warning.message)
    assert warning.filename == __file__
    return model


def assert_certain(model, X, label):
    assert np.isfinite(model.coef_).all() and np.isfinite(model.predict_log_proba(X)).all()
    assert_allclose(model.predict_proba(X) - (model.classes_ == label), 0, atol=1e-12)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("classes", "label"), [("ab", "a"), ("ab", "b"), ("abc", "b")])
@pytest.mark.parametrize(
    "parameters",
    [
        {},
        {"class_weight": "balanced"},
        {"l1_ratio": 1},
        {"alpha": 0},
        {"solver": "sgd"},
        {"standardize": True},
    ],
    ids=str,
)
def test_the_model_predicts_the_class_with_weight(form, classes, label, parameters):
    rows, labels = FORMS[form](X), np.resize(list(classes), len(X))
    weights = (labels == label) * (np.arange(len(X)) % 5)
    model = warned_once(lambda: LogisticRegression(**parameters).fit(rows, labels, weights), label)
    assert_array_equal(model.classes_, list(classes))
    assert_certain(model, rows, label)


def test_too_many_unpenalised_coefficients_for_a_hessian():
    rows = sp.random_array((300, 2000), density=0.01, format="csr", rng=0)
    labels = np.arange(300) % 3
    model = warned_once(lambda: LogisticRegression(alpha=0).fit(rows, labels, labels == 1), 1)
    assert_certain(model, rows, 1)


@pytest.mark.parametrize("n_rows", [120, 300_000])  # the larger is not held in memory
@pytest.mark.parametrize("class_weight", [None, "balanced"])
def test_batches(n_rows, class_weight):
    X, y = make_data(n_rows, 40)
    parts = np.array_split(np.arange(n_rows), 3)
    batches = [(X[rows], y[rows], {"sample_weight": y[rows]}) for rows in parts]
    model = LogisticRegression(class_weight=class_weight)
    assert_certain(warned_once(lambda: model.fit_batches(lambda: batches), 1), X, 1)


def test_class_weights_can_be_the_cause():
    assert_certain(warned_once(lambda: LogisticRegression(class_weight={1: 0}).fit(X, y), 0), X, 0)


@pytest.mark.parametrize("form", ["dense", "sparse"])
def test_without_an_intercept_the_fit_is_the_penalised_optimum(form):
    rows = X + 3
    model = LogisticRegression(fit_intercept=False)
    warned_once(lambda: model.fit(FORMS[form](rows), y, y), 1)
    assert model.converged_ and not model.intercept_.any()
    assert_allclose(gradient(rows, y, model.coef_, model.intercept_, y)[0], -model.coef_, atol=1e-6)
    assert model.predict(rows).all()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("parameters", [{}, {"refit": False}, {"l1_ratios": [1]}], ids=str)
def test_cross_validation(form, parameters):
    rows = FORMS[form](X)
    assert_certain(warned_once(lambda: LogisticRegressionCV(**parameters).fit(rows, y, y), 1), rows, 1)


def test_the_model_can_be_saved_and_be_a_warm_start(tmp_path):
    model = LogisticRegression(warm_start=True).fit(X, y)
    expected = model.coef_
    warned_once(lambda: model.fit(X, y, y), 1).save(tmp_path / "model.flr")
    model = load(tmp_path / "model.flr")
    assert_certain(model, X, 1)
    assert_allclose(model.fit(X, y).coef_, expected, atol=1e-7)


def test_bagging_survives_rare_positives():
    rare = np.arange(len(X)) < 2
    bagging = BaggingClassifier(LogisticRegression(), 30, random_state=0)
    with pytest.warns(UserWarning, match="Only one class") as caught:
        bagging.fit(X, rare)
    samples = [rows for rows in bagging.estimators_samples_ if rare[rows].any()]
    assert 0 < len(caught) == 30 - len(samples)
    votes = [LogisticRegression().fit(X[rows], rare[rows]).predict_proba(X)[:, 1] for rows in samples]
    assert_allclose(bagging.predict_proba(X)[:, 1], np.sum(votes, axis=0) / 30, atol=1e-7)


@pytest.mark.parametrize(
    "call",
    [
        lambda: LogisticRegression().fit(X, 0 * y, y),
        lambda: LogisticRegression().fit(X, 0 * y, y, trials=2),
        lambda: LogisticRegression().fit_batches(lambda: [(X, 0 * y + 2, {"trials": 2})]),
        lambda: LogisticRegression(None).fit(X, y).summary(X, y, sample_weight=y, weight_type="frequency"),
        lambda: regularization_path(X, y, sample_weight=y),
    ],
    ids=["labels", "counts", "batches of counts", "summary", "path"],
)
def test_what_is_still_refused(call):
    with pytest.raises(ValueError, match="only one class"):
        call()

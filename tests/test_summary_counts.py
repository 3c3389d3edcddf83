"""Standard errors of counts and fractional outcomes, against expanded rows, statsmodels and NumPy."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import statsmodels.api as sm
from numpy.testing import assert_allclose
from reference import make_data
from scipy.special import expit, xlogy

from fastlogreg import LogisticRegression

N_ROWS = 90
RNG = np.random.default_rng(0)
X = RNG.normal(size=(N_ROWS, 2)) + np.array([0, 5])
OFFSET = RNG.normal(size=N_ROWS) / 2
TRIALS = RNG.integers(0, 9, N_ROWS)
RATES = RNG.beta(4 * expit(X[:, 0] - 1), 4 * expit(1 - X[:, 0]))
SUCCESSES = RNG.binomial(TRIALS, RATES)
GROUPS = np.arange(N_ROWS) % 11
WEIGHTS = {
    None: None,
    "frequency": RNG.integers(0, 4, N_ROWS).astype(np.uint8),
    "sampling": RNG.integers(0, 200, N_ROWS).astype(np.uint8),
}
CLASS_WEIGHTS = [None, {0: 0.5, 1: 3}, "balanced"]
PER_ROW = ("sample_weight", "offset", "trials")


def summarise(X, y, class_weight=None, form="array", **given):
    model = LogisticRegression(penalty=None, class_weight=class_weight, tol=1e-10)
    model.fit(X, y, **{name: given[name] for name in PER_ROW if name in given})
    if form == "dask":
        X = da.from_array(X, (50, -1))
        y = da.from_array(y, 50)
        given |= {name: da.from_array(given[name], 40) for name in PER_ROW if np.ndim(given.get(name))}
    return model.summary(sp.csr_array(X) if form == "sparse" else X, y, **given)


def one_row_per_trial(weight_type):
    """Return the source row and the label of each trial, with the repeats that frequency weights ask for."""
    repeats = WEIGHTS["frequency"] if weight_type == "frequency" else np.ones(N_ROWS, int)
    sources = np.arange(N_ROWS).repeat(repeats)
    labels = np.concatenate([np.arange(TRIALS[row]) < SUCCESSES[row] for row in sources])
    return sources.repeat(TRIALS[sources]), labels.astype(int)


def row_sandwich(coef, y, trials, class_weight, weight_type):
    """Return the sandwich in which each row, or each repeat of it, is one unit."""
    weights = np.ones(N_ROWS) if weight_type is None else WEIGHTS[weight_type].astype(float)
    outcomes = np.c_[trials - y, y]
    if class_weight == "balanced":
        outcomes = outcomes / (weights @ outcomes)
    elif class_weight:
        outcomes = outcomes * [class_weight[0], class_weight[1]]
    Z = sm.add_constant(X)
    p = expit(Z @ coef + OFFSET)
    residuals = outcomes[:, 1] - outcomes.sum(axis=1) * p
    bread = np.linalg.inv(Z.T * (weights * outcomes.sum(axis=1) * p * (1 - p)) @ Z)
    squares = residuals**2 * (weights if weight_type == "frequency" else weights**2)
    return bread @ (Z.T * squares @ Z) @ bread


@pytest.mark.parametrize("form", ["array", "sparse", "dask", "groups"])
@pytest.mark.parametrize("class_weight", CLASS_WEIGHTS, ids=str)
@pytest.mark.parametrize("weight_type", WEIGHTS)
def test_counts_have_the_errors_of_one_row_for_each_trial(weight_type, class_weight, form):
    rows, labels = one_row_per_trial(weight_type)
    is_reweighted = weight_type == "sampling" or class_weight is not None
    given = {"sample_weight": WEIGHTS[weight_type], "weight_type": weight_type, "offset": OFFSET}
    expanded = {"offset": OFFSET[rows]}
    if weight_type == "sampling":
        expanded |= {"sample_weight": WEIGHTS["sampling"][rows], "weight_type": "sampling"}
    if form == "groups":
        given["groups"] = GROUPS
        expanded["groups"] = GROUPS[rows]
    ours = summarise(X, SUCCESSES, class_weight, form, trials=TRIALS, **given)
    theirs = summarise(X[rows], labels, class_weight, **expanded)
    expected = theirs.cov
    if form == "groups" and not is_reweighted:  # the correction counts rows, as statsmodels' does
        expected = expected * (ours.n_obs - 1) / (ours.n_obs - 3) * (len(rows) - 3) / (len(rows) - 1)
    assert_allclose(ours.cov, expected, rtol=1e-6)
    assert ours.cov_type == theirs.cov_type
    assert ours.is_per_trial == is_reweighted == ("one row for each trial" in str(ours))
    assert ours.null_deviance - ours.deviance == pytest.approx(theirs.null_deviance - theirs.deviance)


def test_two_weighted_proportions_have_the_textbook_error():
    ours = summarise(np.array([[0.0], [1.0]]), [10, 12], "balanced", trials=100)
    assert ours.std_err[1] == pytest.approx(np.sqrt(1 / 10 + 1 / 90 + 1 / 12 + 1 / 88))


def test_weighted_counts_in_a_dask_frame():
    frame = pd.DataFrame({"x": X[:, 0], "y": SUCCESSES, "n": TRIALS, "w": WEIGHTS["sampling"]})
    ours, theirs = (
        summarise(
            rows[["x"]], rows.y, "balanced", trials=rows.n, sample_weight=rows.w, weight_type="sampling"
        )
        for rows in (dd.from_pandas(frame, 2), frame)
    )
    assert_allclose(ours.cov, theirs.cov, rtol=1e-6)


@pytest.mark.parametrize("form", ["array", "dask"])
@pytest.mark.parametrize("class_weight", CLASS_WEIGHTS, ids=str)
@pytest.mark.parametrize("weight_type", WEIGHTS)
@pytest.mark.parametrize(
    ("y", "trials", "cov"),
    [(RATES, 1, "auto"), (SUCCESSES, TRIALS + 0.5, "auto"), (SUCCESSES, TRIALS, "robust")],
    ids=["fractions", "fractional trials", "robust counts"],
)
def test_a_row_is_the_unit_for_fractions_and_on_request(y, trials, cov, weight_type, class_weight, form):
    given = {"sample_weight": WEIGHTS[weight_type], "weight_type": weight_type, "offset": OFFSET}
    ours = summarise(X, y, class_weight, form, trials=trials, cov=cov, **given)
    assert ours.cov_type == "robust" and not ours.is_per_trial
    assert_allclose(ours.cov, row_sandwich(ours.coef, y, trials, class_weight, weight_type), rtol=1e-6)


@pytest.mark.parametrize(
    ("given", "options"),
    [
        ({}, {"cov_type": "HC0"}),
        ({"cov": "hessian"}, {}),
        ({"groups": GROUPS}, {"cov_type": "cluster", "cov_kwds": {"groups": GROUPS}}),
    ],
)
def test_fractions_agree_with_statsmodels_and_have_no_binomial_constant(given, options):
    ours = summarise(X, RATES, trials=1, **given)
    theirs = sm.GLM(RATES, sm.add_constant(X), sm.families.Binomial()).fit(tol=1e-13, **options)
    assert_allclose(ours.cov, theirs.cov_params(), rtol=1e-5)
    assert_allclose([ours.deviance, ours.null_deviance], [theirs.deviance, theirs.null_deviance])
    for found, p in [(ours.log_likelihood, theirs.mu), (ours.null_log_likelihood, RATES.mean())]:
        assert found == pytest.approx(np.sum(xlogy(RATES, p) + xlogy(1 - RATES, 1 - p)))
    assert ours.is_pseudo_likelihood and np.isnan([ours.aic, ours.bic]).all()


def test_round_off_and_rows_without_weight_do_not_make_counts_fractional():
    given = {"trials": TRIALS, "sample_weight": WEIGHTS["frequency"], "weight_type": "frequency"}
    y = np.where(WEIGHTS["frequency"] > 0, SUCCESSES * (1 - 1e-15), TRIALS / 3)
    ours = summarise(X, y, **given)
    assert ours.cov_type == "hessian"
    assert ours.aic == pytest.approx(summarise(X, SUCCESSES, **given).aic)
    assert ours.n_obs == WEIGHTS["frequency"][TRIALS > 0].sum()


@pytest.mark.parametrize("form", ["array", "dask"])
@pytest.mark.parametrize("class_weight", [None, {"b": 3}, "balanced"], ids=str)
def test_frequency_weights_with_several_classes_equal_repeated_rows(class_weight, form):
    X, codes = make_data(N_ROWS, 2, classes=3)
    y = np.array(["a", "b", "c"])[codes]
    repeats = WEIGHTS["frequency"]
    ours = summarise(X, y, class_weight, form, sample_weight=repeats, weight_type="frequency", cov="robust")
    theirs = summarise(X.repeat(repeats, axis=0), y.repeat(repeats), class_weight, cov="robust")
    assert_allclose(ours.cov, theirs.cov, atol=1e-9)

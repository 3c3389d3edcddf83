"""`summary(method="likelihood")`, against refits by SciPy and statsmodels."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import chi2

from fastlogreg import LogisticRegression
from fastlogreg.compat import ConvergenceWarning
from tests.firth_reference import deviance, sample

pytestmark = pytest.mark.filterwarnings("error")


def by_likelihood(X, y, penalty=None, **keywords):
    return LogisticRegression(penalty=penalty).fit(X, y).summary(X, y, method="likelihood", **keywords)


@pytest.mark.parametrize(("penalty", "separated"), [(None, False), ("firth", False), ("firth", True)])
def test_tests_and_intervals_follow_their_definitions(penalty, separated):
    X, y = sample(50, 2, separated=separated)
    rng = np.random.default_rng(0)
    weights, offset = rng.integers(1, 3, len(y)), rng.normal(size=len(y))
    model = LogisticRegression(penalty=penalty).fit(X, y, weights, offset=offset)
    summary = model.summary(
        X, y, sample_weight=weights, weight_type="frequency", offset=offset, method="likelihood"
    )
    known = {"weights": weights, "offset": offset, "firth": penalty == "firth"}
    for j, ends in enumerate(summary.conf_int(0.99)):
        assert_allclose(summary.p_value[j], chi2.sf(deviance(X, y, {j: 0}, **known), 1), rtol=1e-5)
        assert ends[0] < summary.coef[j] < ends[1]
        assert_allclose([deviance(X, y, {j: end}, **known) for end in ends], chi2.ppf(0.99, 1), atol=1e-5)
    for positions in ([1, 2], [0, 1, 2]):
        expected = deviance(X, y, dict.fromkeys(positions, 0), **known)
        assert_allclose(summary._ratio_test(positions)[0], expected, atol=1e-6)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_ratio_tests_agree_with_statsmodels(n_classes):
    sm = pytest.importorskip("statsmodels.api")
    X, y = sample(150)
    y[::4] = n_classes - 1
    A = sm.add_constant(X)
    whole = sm.MNLogit(y, A).fit(disp=False).llf
    summary = by_likelihood(X, y, base_class=1)
    for positions in ([0], [2], [1, 3]):
        reduced = sm.MNLogit(y, np.delete(A, positions, axis=1)).fit(disp=False).llf
        assert_allclose(summary._ratio_test(positions)[0], 2 * (whole - reduced), atol=1e-7)


def test_many_classes_of_a_table_profile_as_their_pairs_do():
    X = np.arange(90)[:, None] % 2.0
    y = np.random.default_rng(0).integers(0, 3, 90)
    summary = by_likelihood(X, y)
    pair = by_likelihood(X[y != 1], y[y != 1])
    assert_allclose(summary.p_value[1], pair.p_value, atol=1e-7)
    assert_allclose(summary.conf_int()[1], pair.conf_int(), atol=1e-6)


def test_a_separated_term_has_a_test_and_one_finite_end():
    X, y = sample(separated=True)
    with pytest.warns(ConvergenceWarning):
        summary = by_likelihood(X, y)
    lower, upper = summary.conf_int()[1]
    assert np.isnan(summary.coef[1]) and upper == np.inf
    assert_allclose(deviance(X, y, {1: lower}, firth=False), chi2.ppf(0.95, 1), atol=1e-5)
    assert_allclose(summary.p_value[1], chi2.sf(deviance(X, y, {1: 0}, firth=False), 1), rtol=1e-5)
    assert_allclose(summary.conf_int()[2:], by_likelihood(X[6:, 1:], y[6:]).conf_int()[1:], atol=1e-6)
    assert "inf" in str(summary)


def test_complete_separation():
    X = np.array([[-3.0], [-2], [-1], [1], [2], [3]])
    y = np.arange(6) // 3
    with pytest.warns(ConvergenceWarning):
        summary = by_likelihood(X, y)
    intercept, slope = summary.conf_int()
    assert_array_equal([*intercept, slope[1]], [-np.inf, np.inf, np.inf])
    assert_allclose(deviance(X, y, {1: slope[0]}, firth=False), chi2.ppf(0.95, 1), atol=1e-5)
    assert_allclose(summary._ratio_test([1])[0], 12 * np.log(2))


@pytest.mark.parametrize("penalty", [None, "firth"])
def test_aliased_terms_are_tested_by_what_they_add(penalty):
    X, y = sample()
    plain = by_likelihood(X, y, penalty)
    summary = by_likelihood(np.column_stack([X, 1e6 * X[:, 0], np.zeros(len(y))]), y, penalty)
    assert np.isnan(summary.p_value[[1, 4, 5]]).all() and np.isnan(summary.conf_int()[[1, 4, 5]]).all()
    assert summary._ratio_test([1])[0] == summary._ratio_test([5])[0] == 0
    assert_allclose(summary._ratio_test([1, 2, 4, 5])[0], plain._ratio_test([1, 2])[0])


@pytest.mark.parametrize("penalty", [None, "firth"])
def test_units_and_offsets_of_columns_do_not_matter(penalty):
    X, y = sample()
    units = np.array([1e-8, 1e4, 1e9])
    plain, summary = by_likelihood(X, y, penalty), by_likelihood(X * units + [0, 1.7e9, 0], y, penalty)
    assert_allclose(summary.p_value[1:], plain.p_value[1:], rtol=1e-6)
    assert_allclose(summary.conf_int()[1:] * units[:, None], plain.conf_int()[1:], atol=1e-6)


def test_defaults_and_tables():
    X, y = sample()
    wald = LogisticRegression(penalty=None).fit(X, y).summary(X, y)
    model = LogisticRegression(penalty="firth").fit(X, y)
    summary = model.summary(X, y)
    assert (wald.method, summary.method) == ("wald", "likelihood")
    assert model.summary(X, y, method="wald").method == "wald"
    assert_array_equal(summary.to_frame(0.8)[["lower", "upper"]], summary.conf_int(0.8))
    assert f"{summary.conf_int()[1, 1]:#.4g}" in str(summary) and "penalised likelihood" in str(summary)
    with pytest.raises(ValueError, match="method='likelihood'"):
        wald._ratio_test([1])


def test_too_many_coefficients(monkeypatch):
    monkeypatch.setattr("fastlogreg.estimators.summarising.MOST_PROFILED", 2)
    X, y = sample()
    assert LogisticRegression(penalty="firth").fit(X, y).summary(X, y).method == "wald"
    with pytest.raises(ValueError, match="at most 2 coefficients"):
        by_likelihood(X, y)


@pytest.mark.parametrize("penalty", [None, "firth"])
def test_refuses_where_ratios_are_not_valid(penalty):
    X, y = sample()
    sampling = {"sample_weight": np.ones(len(y)), "weight_type": "sampling"}
    for keywords in ({"cov": "robust"}, {"groups": np.arange(len(y)) // 2}, sampling):
        with pytest.raises(ValueError, match="not valid with"):
            by_likelihood(X, y, penalty, **keywords)
    with pytest.raises(ValueError, match="'method' parameter"):
        LogisticRegression(penalty=penalty).fit(X, y).summary(X, y, method="profile")


def test_a_pickle_has_the_figures_but_not_the_data():
    X, y = sample(1000)
    summary = by_likelihood(X, y, "firth")
    asked = summary.conf_int(0.9)
    stored = pickle.dumps(summary)
    assert len(stored) < X[:, 0].nbytes / 2 and b"RatioFigures" not in stored
    restored = pickle.loads(pickle.dumps(pickle.loads(stored)))
    assert restored.method == "likelihood" and str(restored) == str(summary)
    assert_array_equal(restored.conf_int(0.9), asked)
    with pytest.raises(ValueError, match="no longer has the data"):
        restored.conf_int(0.5)
    assert np.isfinite(summary.conf_int(0.5)).all()


def test_data_that_changed_is_never_used():
    X, y = sample()
    expected = by_likelihood(X, y).p_value
    model = LogisticRegression(penalty=None).fit(X, y)
    offset = np.zeros(len(y))
    summary = model.summary(X, y, offset=offset, method="likelihood")
    offset += 1
    with pytest.raises(ValueError, match="changed in place"):
        summary.conf_int()
    offset -= 1
    assert_allclose(summary.p_value, expected)

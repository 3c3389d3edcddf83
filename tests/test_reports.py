"""Odds ratios, tests of terms, prediction intervals and marginal effects, against statsmodels."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy.special import expit
from statsmodels.tools.numdiff import approx_fprime

from fastlogreg import ConvergenceWarning, Encoder, LogisticRegression
from tests.test_terms import every_term, patients

pytestmark = pytest.mark.filterwarnings("error")

X, y = patients()
CLUSTERS = np.arange(len(y)) // 10
ERRORS = {
    "hessian": ({}, {}),
    "robust": ({"cov": "robust"}, {"cov_type": "HC0"}),
    "cluster": ({"groups": CLUSTERS}, {"cov_type": "cluster", "cov_kwds": {"groups": CLUSTERS}}),
}
CROSSED = "y ~ age + race * smoke + income + dose + dose:race"


def summary_of(X, y, encoder=None, fitting=None, **options):
    fitting = fitting or {}
    return (
        LogisticRegression(penalty=None, encoder=encoder)
        .fit(X, y, **fitting)
        .summary(X, y, **fitting, **options)
    )


def crossed(**options):
    return summary_of(X, y, Encoder(interactions=[("race", "smoke"), ("dose", "race")]), **options)


def theirs(formula, **options):
    return smf.logit(formula, X.assign(y=y)).fit(disp=False, tol=1e-12, **options)


@pytest.mark.parametrize("errors", ERRORS)
def test_wald_tests_and_prediction_intervals(errors):
    summary, fit = crossed(**ERRORS[errors][0]), theirs(CROSSED, **ERRORS[errors][1])
    table = summary.test_terms()
    expected = fit.wald_test_terms(scalar=True).table.loc[table.index]
    assert_allclose(table[["statistic", "p_value", "df"]], expected.to_numpy(float), rtol=1e-6)
    assert_allclose(
        summary.predict_interval(X[:50], 0.9), fit.get_prediction(X[:50]).conf_int(alpha=0.1), rtol=1e-6
    )


def test_ratio_tests_of_terms():
    table = crossed(method="likelihood").test_terms()
    without = theirs(CROSSED.replace("race * smoke", "race + smoke"))
    assert_allclose(
        table.loc["race:smoke", ["statistic", "df"]], [2 * (theirs(CROSSED).llf - without.llf), 2], rtol=1e-6
    )


@pytest.mark.parametrize("errors", ERRORS)
def test_marginal_effects_of_plain_terms(errors):
    found = summary_of(X.drop(columns="race"), y, **ERRORS[errors][0]).marginal_effects(X)
    expected = (
        theirs("y ~ age + income + smoke + dose", **ERRORS[errors][1]).get_margeff(dummy=True).summary_frame()
    )
    expected = expected.loc[["age", "income", "smoke[T.yes]", "dose"]].drop(columns="z")
    assert found.index.tolist() == ["age", "income", "smoke=yes", "dose"]
    assert_allclose(found, expected, rtol=1e-5)


def test_marginal_effects_through_splines_bins_and_interactions():
    weights, offset = 1 + np.arange(len(y)) % 3, np.cos(np.arange(len(y)))
    model = LogisticRegression(penalty=None, encoder=every_term()).fit(X, y, offset=offset)
    summary = model.summary(X, y, offset=offset)
    found = summary.marginal_effects(X, sample_weight=weights, offset=offset)
    changes = {
        "age": ({"age": X.age + 1e-3}, {"age": X.age - 1e-3}, 2e-3),
        "dose": ({"dose": X.dose + 1e-3}, {"dose": X.dose - 1e-3}, 2e-3),
        "race=c": ({"race": "c"}, {"race": "a"}, 1),
        model.coef_names_[model.terms_["income"][-1]]: ({"income": 1e9}, {"income": 0.0}, 1),
    }
    for name, (after, before, length) in changes.items():
        matrices = [model.encoder_.transform(X.assign(**own)) for own in (after, before)]

        def effect(coef, matrices=matrices, length=length):
            after, before = (expit(matrix @ coef[1:] + coef[0] + offset) for matrix in matrices)
            return np.average(after - before, weights=weights) / length

        gradient = approx_fprime(summary.coef, effect, centered=True)
        expected = effect(summary.coef), np.sqrt(gradient @ summary.cov @ gradient)
        assert_allclose(found.loc[name, ["effect", "std_err"]], expected, rtol=1e-4)


@pytest.mark.parametrize("storage", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("has_intercept", [True, False])
def test_arrays_and_a_base_class(storage, has_intercept):
    numbers, offset = X[["age", "dose"]].to_numpy(), np.cos(np.arange(len(y)))
    model = LogisticRegression(penalty=None, fit_intercept=has_intercept).fit(
        storage(numbers), y, offset=offset
    )
    summary = model.summary(storage(numbers), y, offset=offset, base_class=1)
    design = sm.add_constant(numbers) if has_intercept else numbers
    fit = sm.GLM(1 - y, design, sm.families.Binomial(), offset=-offset).fit(tol=1e-13)
    expected = fit.get_prediction(design, offset=-offset).conf_int()
    assert_allclose(summary.predict_interval(storage(numbers), offset=offset), expected, rtol=1e-6)
    slope = np.mean(fit.mu * (1 - fit.mu))
    assert_allclose(
        summary.marginal_effects(storage(numbers), offset=offset).effect, slope * fit.params[-2:], rtol=1e-6
    )
    with pytest.raises(ValueError, match="pass offset="):
        summary.predict_interval(numbers)


def test_a_wide_factor_and_unix_times():
    frame = pd.DataFrame({"time": 1.7e9 + 1000 * X.dose, "site": pd.Categorical(np.arange(len(y)) % 66)})
    summary = summary_of(frame, y)
    fit = smf.logit("y ~ dose + site", frame.assign(y=y, dose=X.dose)).fit(disp=False, tol=1e-12)
    assert_allclose(
        summary.predict_interval(frame[:99]),
        fit.get_prediction(frame.assign(dose=X.dose)[:99]).conf_int(),
        rtol=1e-6,
    )
    assert_allclose(
        summary.test_terms().loc["site", "statistic"],
        fit.wald_test_terms(scalar=True).table.loc["site", "statistic"],
        rtol=1e-6,
    )
    assert summary.marginal_effects(frame).index.tolist() == ["time"]


def test_odds_ratios(both_routes):
    summary, fit = crossed(), theirs(CROSSED)
    table = pickle.loads(pickle.dumps(summary)).odds_ratios(0.9, per={"age": 10, "dose": -2})
    figures = ["odds_ratio", "lower", "upper"]
    logs = pd.concat([fit.params, fit.conf_int(0.1)], axis=1)
    assert_allclose(table.loc["age", figures].astype(float), np.exp(10 * logs.loc["age"]), rtol=1e-6)
    assert_allclose(
        table.loc["dose:race=b", figures].astype(float),
        np.exp(-2 * logs.loc["dose:race[T.b]"].iloc[[0, 2, 1]]),
        rtol=1e-6,
    )
    races = table[table.term == "race"]
    assert races.index.tolist() == ["race=a", "race=b", "race=c"]
    assert races.loc["race=a", ["odds_ratio", "note"]].tolist() == [1, "reference"]
    assert_allclose(races[["rows", "events"]], pd.Series(y).groupby(X.race).agg(["size", "sum"]))
    is_both = (X.race == "b") & (X.smoke == "yes")
    assert table.loc["race=b:smoke=yes", ["rows", "events"]].tolist() == [is_both.sum(), y[is_both].sum()]
    for per in ({"race": 1}, {"age": 0}, 10):
        with pytest.raises(ValueError, match="per "):
            summary.odds_ratios(per=per)


def test_a_splines_odds_ratios_compare_its_knots():
    model = LogisticRegression(penalty=None, encoder=Encoder(splines={"age": [30, 45.5, 70]})).fit(X, y)
    table = model.summary(X, y).odds_ratios()[:3]
    margins = model.decision_function(X.iloc[[0, 0, 0]].assign(age=[30, 45.5, 70]))
    assert table.index.tolist() == ["age=30", "age=45.5", "age=70"]
    assert_allclose(table.odds_ratio, np.exp(margins - margins[0]))


@pytest.mark.parametrize("weight_type", ["frequency", "sampling"])
def test_only_frequency_weights_count_as_rows(weight_type):
    summary = summary_of(X, y, fitting={"sample_weight": np.full(len(y), 3)}, weight_type=weight_type)
    factor = 3 if weight_type == "frequency" else 1
    assert summary.n_events == factor * y.sum() and f"{factor * y.sum():,} events" in str(summary)
    assert summary.odds_ratios().loc["smoke=no", "events"] == factor * y[X.smoke == "no"].sum()


def test_the_printed_table_has_the_odds_ratios_interval():
    summary = crossed()
    line = next(line for line in str(summary).splitlines() if line.startswith("age"))
    assert_allclose(list(map(float, line.split()[-2:])), np.exp(summary.conf_int()[1]), rtol=1e-3)


def test_more_classes():
    labels = y + (np.arange(len(y)) % 3 == 0)
    summary = summary_of(X[["race", "dose"]], labels)
    fit = smf.mnlogit("labels ~ race + dose", X.assign(labels=labels)).fit(disp=False, tol=1e-12)
    assert_allclose(
        summary.test_terms().loc["race", ["statistic", "df"]],
        [fit.wald_test(np.eye(8)[[1, 2, 5, 6]], scalar=True).statistic, 4],
        rtol=1e-6,
    )
    assert summary.odds_ratios().loc[(2, "race=a"), "events"] == np.count_nonzero(
        (labels == 2) & (X.race == "a")
    )
    with pytest.raises(ValueError, match="two classes"):
        summary.marginal_effects(X)


def test_empty_and_separated_cells_touch_only_their_own_rows():
    frame = X[["race", "smoke"]][(X.race != "c") | (X.smoke == "no")]
    encoder = Encoder(interactions=[("race", "smoke")])
    summary = summary_of(frame, y[frame.index], encoder)
    assert summary.test_terms().loc["race:smoke", "df"] == 1
    assert (np.isnan(summary.predict_interval(X)[:, 0]) == ((X.race == "c") & (X.smoke == "yes"))).all()
    with pytest.warns(ConvergenceWarning):
        summary = summary_of(X[["race", "dose"]], y * (X.race != "c"))
    assert summary.test_terms().statistic.isna().tolist() == [True, False]
    assert (np.isnan(summary.predict_interval(X)[:, 0]) == (X.race == "c")).all()


@pytest.mark.parametrize("method", ["wald", "likelihood"])
def test_an_empty_cell_of_a_reference_level_costs_one_degree_of_freedom(method):
    frame = X[["race", "smoke", "age"]][(X.race != "a") | (X.smoke == "no")]
    summary = summary_of(frame, y[frame.index], Encoder(interactions=[("race", "smoke")]), method=method)
    assert (summary.reasons == "aliased").sum() == 3
    data = frame.assign(y=y[frame.index], cell=1.0 * ((frame.race == "c") & (frame.smoke == "yes")))
    whole, reduced = (
        smf.logit("y ~ race + smoke + age" + extra, data).fit(disp=False, tol=1e-12)
        for extra in (" + cell", "")
    )
    expected = whole.tvalues["cell"] ** 2 if method == "wald" else 2 * (whole.llf - reduced.llf)
    assert_allclose(summary.test_terms().loc["race:smoke", ["statistic", "df"]], [expected, 1], rtol=1e-5)
    assert_allclose(summary.predict_interval(frame), whole.get_prediction(data).conf_int(), rtol=1e-6)
    assert (np.isnan(summary.predict_interval(X[list(frame)])[:, 0]) == ~X.index.isin(frame.index)).all()


@pytest.mark.parametrize("copy", [lambda age: 2 * age, lambda age: 1e6 + age, lambda age: 0 * age + 3])
def test_an_aliased_column_leaves_the_other_figures_as_they_are(copy):
    plain = X[["age", "dose", "race"]]
    frame = plain.assign(copy=copy(X.age))
    summary, expected = summary_of(frame, y), summary_of(plain, y)
    assert_allclose(summary.predict_interval(frame), expected.predict_interval(plain), rtol=1e-6)
    effects = summary.marginal_effects(frame)
    assert effects.loc["copy"].isna().all()
    assert_allclose(effects[1:-1], expected.marginal_effects(plain)[1:], rtol=1e-5)
    assert summary.test_terms().df["copy"] == 0


def test_separated_rows_add_nothing_to_the_effects_of_other_columns():
    frame, is_kept = X[["age", "race"]], X.race != "c"
    with pytest.warns(ConvergenceWarning):
        summary = summary_of(frame, y * is_kept)
    effects = summary.marginal_effects(frame)
    fit = smf.logit("y ~ age + race", frame.assign(y=y)[is_kept]).fit(disp=False, tol=1e-12).get_margeff()
    expected = is_kept.mean() * np.array([fit.margeff[-1], fit.margeff_se[-1]])
    assert_allclose(effects.loc["age", ["effect", "std_err"]], expected, rtol=1e-5)
    assert effects.loc["race=c"].isna().all()


def test_a_missing_lower_limit_stays_the_lower_one(monkeypatch):
    summary = summary_of(X[["age"]], y)
    monkeypatch.setattr(type(summary), "conf_int", lambda *_: np.array([[0, 0], [np.nan, 1]]))
    assert_allclose(summary.odds_ratios()[["lower", "upper"]], [[np.nan, np.e]])
    assert_allclose(summary.odds_ratios(per={"age": -1})[["lower", "upper"]], [[1 / np.e, np.nan]])

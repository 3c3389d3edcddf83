"""`model.summary` against published tables, statsmodels and plain NumPy."""

import json
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from reference import SHARED, STORAGES, make_data, needs_shared
from scipy.special import expit

from fastlogreg import ConvergenceWarning, LogisticRegression, LogisticRegressionCV, plot

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
GROUPS = np.arange(400) % 37
ERRORS = {
    "hessian": ({}, {}),
    "robust": ({"cov": "robust"}, {"cov_type": "HC0"}),
    "cluster": ({"groups": GROUPS.astype(str)}, {"cov_type": "cluster", "cov_kwds": {"groups": GROUPS}}),
}


def summarise(X, y, params=None, **given):
    data = {name: given[name] for name in ("sample_weight", "offset", "trials") if name in given}
    return LogisticRegression(penalty=None, **params or {}).fit(X, y, **data).summary(X, y, **given)


def glm(y, X, **options):
    return sm.GLM(y, sm.add_constant(X), sm.families.Binomial(), **options)


@needs_shared
@pytest.mark.parametrize("number", range(6))
def test_published_tables(number):
    case = json.loads((SHARED / "data/published.json").read_text())["results"][number]
    table = pd.read_csv(SHARED / "data" / case["data"])
    summary = summarise(table[case["features"]], table[case["target"]])
    assert summary.names.tolist() == ["intercept", *case["features"]]
    for name, published in case["published"].items():
        ours = getattr(summary, {"se": "std_err", "loglik": "log_likelihood"}.get(name, name))
        assert_allclose(np.ravel(ours), published, rtol=0, atol=1.1 * case["statsmodels_differs_by"][name])


@pytest.mark.parametrize("storage", ["C", "F", "csr"])
@pytest.mark.parametrize("errors", ERRORS)
@pytest.mark.parametrize("counted", [False, True], ids=["plain", "trials and offset"])
def test_binary_agrees_with_statsmodels(storage, errors, counted):
    X, y = make_data(density=0.7)
    rng, given, response = np.random.default_rng(0), {}, y
    if counted:
        given = {"trials": rng.integers(1, 9, 400), "offset": rng.normal(size=400)}
        y = rng.binomial(given["trials"], expit(X[:, 0] + given["offset"]))
        response = np.c_[y, given["trials"] - y]
    X = X * [1, 100, 0.01, 1, 1, 1] + [0, 0, 0, 5, 2000, 0]
    ours = summarise(STORAGES[storage](X), y, **given, **ERRORS[errors][0])
    theirs = glm(response, X, offset=given.get("offset")).fit(tol=1e-13, **ERRORS[errors][1])
    assert ours.cov_type == errors
    assert_allclose(ours.cov, theirs.cov_params(), rtol=1e-4)
    assert_allclose(ours.conf_int(0.9), theirs.conf_int(0.1), rtol=1e-5)
    assert_allclose([ours.z, ours.p_value], [theirs.tvalues, theirs.pvalues], rtol=1e-4)
    assert_allclose(
        [ours.log_likelihood, ours.deviance, ours.null_deviance, ours.aic, ours.bic, ours.pseudo_r2],
        [
            theirs.llf,
            theirs.deviance,
            theirs.null_deviance,
            theirs.aic,
            theirs.bic_llf,
            theirs.pseudo_rsquared("mcf"),
        ],
    )


@pytest.mark.parametrize("storage", ["C", "csr"])
@pytest.mark.parametrize("errors", ERRORS)
@pytest.mark.parametrize("base", [0, 2])
def test_multinomial_agrees_with_statsmodels(storage, errors, base):
    X, y = make_data(classes=3)
    X += 1
    ours = summarise(STORAGES[storage](X), y, base_class=base, **ERRORS[errors][0])
    model = sm.MNLogit(np.where(y == base, -1, y), sm.add_constant(X))
    theirs = model.fit(disp=False)
    scores, cov = model.score_obs(theirs.params.ravel("F")), theirs.normalized_cov_params
    if errors == "cluster":
        scores = pd.DataFrame(scores).groupby(GROUPS).sum().to_numpy() * np.sqrt(37 / 36 * 399 / (400 - 14))
    assert ours.classes.tolist() == [base, *(k for k in range(3) if k != base)]
    assert_allclose(ours.coef, theirs.params.T, atol=1e-7)
    assert_allclose(ours.cov, cov if errors == "hessian" else cov @ scores.T @ scores @ cov, atol=1e-8)
    assert_allclose([ours.aic, ours.bic, ours.pseudo_r2], [theirs.aic, theirs.bic, theirs.prsquared])


def test_no_intercept_and_the_other_base_class():
    X, y = make_data()
    ours = summarise(X, y, {"fit_intercept": False}, base_class=1)
    theirs = sm.Logit(1 - y, X).fit(disp=False)
    assert_allclose([ours.coef, ours.std_err], [theirs.params, theirs.bse])


@pytest.mark.parametrize(
    ("errors", "class_weight"), [*((errors, None) for errors in ERRORS), ("robust", "balanced")]
)
def test_frequency_weights_equal_repeated_rows(errors, class_weight):
    X, y = make_data()
    counts, given = np.arange(400) % 4 * (1 + y), ERRORS[errors][0]
    params = {"class_weight": class_weight}
    ours = summarise(X, y, params, sample_weight=counts.astype(np.uint8), weight_type="frequency", **given)
    given = {"groups": GROUPS.repeat(counts)} if "groups" in given else given
    repeated = summarise(X.repeat(counts, axis=0), y.repeat(counts), params, **given)
    assert_allclose(ours.cov, repeated.cov, atol=1e-9)
    assert_allclose([ours.n_obs, ours.bic, ours.deviance], [repeated.n_obs, repeated.bic, repeated.deviance])


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6, None])
def test_sampling_and_class_weights_use_the_sandwich(scale):
    X, y = make_data()
    if scale:
        weights = np.random.default_rng(0).lognormal(size=400)
        ours = summarise(X, y, sample_weight=scale * weights, weight_type="sampling")
    else:
        weights, ours = 1 + 4.0 * y, summarise(X, y, {"class_weight": {1: 5}})
    assert_allclose(
        ours.std_err, glm(y, X, var_weights=weights).fit(cov_type="HC0", tol=1e-13).bse, rtol=1e-6
    )
    assert np.isnan([ours.aic, ours.bic]).all() and "Pseudo-log" in str(ours)


def test_many_rows_in_few_or_many_clusters_without_a_copy():
    X, y = make_data(150_000, 50)
    X[:, 0] = 1.7e9 + 1e6 * X[:, 0]
    model = LogisticRegression(penalty=None).fit(X, y)
    Z, p = np.c_[X[:, :1] - 1.7e9, X[:, 1:], np.ones(len(y))], model.predict_proba(X)[:, 1]
    bread = np.linalg.inv(Z.T * (p * (1 - p)) @ Z)
    assert_allclose(model.summary(X, y).std_err[1:], np.sqrt(bread.diagonal()[:-1]))
    for n_groups in (3, 50_000):
        groups = np.arange(len(y)) % n_groups
        sums = pd.DataFrame(Z * (p - y)[:, None]).groupby(groups).sum().to_numpy() @ bread
        expected = (sums**2).sum(axis=0) * n_groups / (n_groups - 1) * 149_999 / (150_000 - 51)
        tracemalloc.start()
        ours = model.summary(X, y, groups=groups)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert_allclose(ours.std_err[1:], np.sqrt(expected[:-1]), rtol=1e-6)
        assert peak < X.nbytes / 2


@pytest.mark.parametrize("storage", ["C", "csr"])
def test_aliased_terms_are_nan_and_the_rest_valid(storage):
    X, y = make_data()
    theirs = glm(y, X).fit()
    ours = summarise(STORAGES[storage](np.c_[X, 3 * X[:, 0], np.zeros(400)]), y)
    assert np.flatnonzero(ours.reasons == "aliased").tolist() == [1, 7, 8]
    assert np.isnan([ours.coef[1], ours.std_err[7], ours.p_value[8], ours.cov[0, 1]]).all()
    assert_allclose(np.delete(ours.std_err, [1, 7, 8]), np.delete(theirs.bse, 1), rtol=1e-5)
    assert ours.aic == pytest.approx(theirs.aic)
    constant = summarise(STORAGES[storage](np.c_[X, np.full(400, 7.0)]), y)
    assert np.flatnonzero(constant.reasons).tolist() == [0, 7]


@pytest.mark.parametrize("n_rows", [400, 60_000])
@pytest.mark.parametrize("cov", ["hessian", "robust"])
def test_separated_terms_are_nan_and_the_rest_valid(n_rows, cov):
    X, y = make_data(n_rows)
    flags = np.c_[(y == 1) & (np.arange(n_rows) % 9 == 0), np.arange(n_rows) == y.argmin()]
    with pytest.warns(ConvergenceWarning, match="separation"):
        ours = summarise(np.c_[X, flags], y, cov=cov)
    rest = ~flags.any(axis=1)
    theirs = glm(y[rest], X[rest]).fit(cov_type="HC0" if cov == "robust" else "nonrobust")
    assert ours.reasons.tolist() == [""] * 7 + ["separated"] * 2
    assert_allclose(ours.std_err[:7], theirs.bse, rtol=1e-3)
    assert "separated: " in str(ours)


def test_separation_is_found_before_the_rows_saturate():
    X, y = make_data()
    X = np.c_[X, np.arange(400) == y.argmax()]
    with pytest.warns(ConvergenceWarning):
        model = LogisticRegression(penalty=None).fit(X, y)
    model.coef_[0, -1] = 10
    assert model.summary(X, y).reasons.tolist() == [""] * 7 + ["separated"]


def test_complete_separation_shows_no_figures_and_refuses_other_data():
    X, _ = make_data()
    y = X[:, 0] > 0
    with pytest.warns(ConvergenceWarning):
        model = LogisticRegression(penalty=None).fit(X, y)
    assert np.isnan(model.summary(X, y).p_value).all()
    with pytest.raises(ValueError, match="not at its optimum"):
        model.summary(X, ~y)


@needs_shared
def test_raw_bank():
    X = pd.read_parquet(SHARED / "data/bank.parquet")
    y = X.pop("y")
    with pytest.warns(ConvergenceWarning, match="default=yes"):
        model = LogisticRegression(penalty=None).fit(X, y)
    table = model.summary(X[X.columns[::-1]], y).to_frame()
    flawed = {"default=yes": "separated", "housing=unknown": "aliased", "loan=unknown": "aliased"}
    assert table.reason[table.reason != ""].to_dict() == flawed
    Z = pd.DataFrame(model.encoder_.transform(X).toarray(), columns=model.coef_names_)
    rest = Z.pop("default=yes") == 0
    theirs = glm((y == model.classes_[1])[rest], Z[rest].drop(columns="loan=unknown")).fit()
    errors = theirs.bse.rename({"const": "intercept"}).drop("housing=unknown")
    assert_allclose(table.std_err[errors.index], errors, rtol=2e-3)


@pytest.mark.parametrize(
    ("params", "given", "message"),
    [
        ({"C": 1e6}, {}, "penalty=None"),
        ({"C": 1, "penalty_factor": {0: 0}}, {}, "penalised"),
        ({"bounds": {1: (5, None)}}, {}, r"\['x1'\] are at their bounds"),
        ({"class_weight": "balanced"}, {"cov": "hessian"}, "class weights"),
        ({}, {"sample_weight": np.ones(400)}, "'frequency' if"),
        ({}, {"weight_type": "sampling"}, "no sample_weight"),
        ({}, {"sample_weight": GROUPS, "weight_type": "sampling"}, "not at its optimum"),
        ({}, {"offset": np.ones(400)}, "not at its optimum"),
        ({}, {"X": make_data(seed=1)[0]}, "not at its optimum"),
        ({}, {"X": np.ones((400, 2))}, "2 features"),
        ({}, {"y": make_data()[1] + 1}, "the classes"),
        ({}, {"cov": "HC3"}, "'cov'"),
        ({}, {"cov": "cluster"}, "'groups'"),
        ({}, {"groups": GROUPS[1:]}, "groups has 399"),
        ({}, {"groups": np.ones(400)}, "at least 2 groups"),
        ({}, {"base_class": 5}, "base_class"),
    ],
)
def test_invalid_figures_are_refused(params, given, message):
    X, y = make_data()
    model = LogisticRegression(**{"C": np.inf} | params).fit(X, y)
    with pytest.raises(ValueError, match=message):
        model.summary(**{"X": X, "y": y} | given)


def test_a_cross_validated_model_is_penalised():
    with pytest.raises(ValueError, match="penalty=None"):
        LogisticRegressionCV(Cs=2).fit(*make_data()).summary(*make_data())


@pytest.mark.parametrize("classes", [2, 3])
def test_printing_tables_and_plots(classes):
    X, y = make_data(p=2, classes=classes)
    summary = summarise(pd.DataFrame(X, columns=["<b>&", "two\nlines"]), np.array(["<i>", "b", "c"])[y])
    text, html = str(summary), summary._repr_html_()
    assert text.count("two\\nlines") == classes - 1 and f"{summary.std_err.flat[1]:#.4g}" in text
    assert "<b>" not in html and "<i>" not in html and html.count("&lt;b&gt;&amp;") == classes - 1
    for backend in ("pandas", "polars", "pyarrow"):
        assert_allclose(summary.to_frame(0.5, backend)["upper"], summary.conf_int(0.5)[..., 1].ravel())
    ax = pytest.importorskip("matplotlib.figure").Figure().subplots()
    assert_allclose(plot.odds_ratios(summary, ax=ax).lines[0].get_xdata(), summary.odds_ratio.flat[1:3])
    with pytest.raises(ValueError, match="level"):
        summary.conf_int(95)


@pytest.mark.parametrize("levels", [["a", "b", "c"], [7, 12, 30]], ids=["objects", "numbers"])
def test_an_array_is_encoded_like_the_training_frame(levels):
    X, y = make_data()
    frame = pd.DataFrame({"x": X[:, 0], "kind": pd.Categorical(np.resize(levels, len(y)))})
    model = LogisticRegression(penalty=None).fit(frame, y)
    with pytest.warns(UserWarning, match="taken in order"):
        summary = model.summary(frame.to_numpy(), y)
    assert_allclose(summary.cov, model.summary(frame, y).cov)

"""Each model of `fit_many` is its own single fit, whichever route takes it."""

import pickle
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse as sp
import statsmodels.api as sm
from scipy.special import expit
from sklearn.linear_model import LogisticRegression as SklearnLogisticRegression
from sklearn.multiclass import OneVsRestClassifier as SklearnOneVsRest
from sklearn.utils.estimator_checks import check_estimator

from fastlogreg import ConvergenceWarning, Encoder, LogisticRegression, OneVsRestClassifier, fit_many, load
from fastlogreg.many.family import Family
from fastlogreg.objective.memory_loss import MemoryLoss
from fastlogreg.objective.penalty import Penalty
from fastlogreg.objective.target import make_target
from fastlogreg.solvers.certificates.gradient_bound import GradientBound
from tests import reference
from tests.exact import gap
from tests.promise import draw_labels

pytestmark = pytest.mark.filterwarnings("error")

SMOOTH = [{}, {"C": 0.01}, {"fit_intercept": False}, {"class_weight": "balanced"}, {"standardize": True}]
OPTIONS = [
    *SMOOTH,
    {"C": np.inf},
    {"l1_ratio": 1.0, "C": 0.2},
    {"l1_ratio": 0.5, "standardize": True, "class_weight": {0: 1, 1: 3}},
    {"bounds": (0.1, 0.5)},
    {"penalty_factor": {0: 0.0, 1: 50.0}},
]
N_MODELS = 6


def rows(n=1800, p=5, seed=0):
    """Columns in different units, and a label for each model."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n, p))
    margins = X @ rng.standard_normal((p, N_MODELS)) / np.sqrt(p) - rng.random(N_MODELS)
    return (X + 1) * np.geomspace(0.3, 10, p), (rng.random(margins.shape) < expit(margins)).astype(int)


def posed(way, X, Y):
    """The arguments of `fit_many`, and those of each single fit."""
    rng = np.random.default_rng(1)
    y, offset = Y[:, 0], rng.normal(0, 0.3, len(Y))
    weights = rng.poisson(1, Y.shape)
    if way == "targets":
        return {"y": Y, "offset": offset}, [(X, own, None, offset) for own in Y.T]
    if way == "weights":
        return {"y": y, "sample_weight": weights}, [(X, y, own, None) for own in weights.T]
    by = rng.integers(0, N_MODELS, len(y))
    groups = [np.flatnonzero(by == k) for k in range(N_MODELS)]
    arguments = {"y": y, "by": by, "sample_weight": weights[:, 0], "offset": offset}
    return arguments, [(X[own], y[own], weights[own, 0], offset[own]) for own in groups]


def assert_single_fits(models, singles, options, tolerance):
    assert models.converged_.all()
    for model, (X, y, weights, offset) in zip(models.values(), singles, strict=True):
        single = LogisticRegression(**options).fit(X, y, weights, offset=offset)
        np.testing.assert_allclose(model.coef_, single.coef_, atol=tolerance)
        np.testing.assert_allclose(model.intercept_, single.intercept_, atol=10 * tolerance)
        assert model.weight_seen_ == pytest.approx(single.weight_seen_)
        if set(options) <= {"C", "l1_ratio", "bounds", "fit_intercept"}:  # which the reference knows
            assert gap(model, X, y, sample_weight=weights, offset=offset) <= 1e-6


@pytest.fixture
def driver_fits(monkeypatch):
    """Gains an entry for each model that is left to the ordinary solver."""
    calls, fit = [], Family.fit
    monkeypatch.setattr(Family, "fit", lambda *arguments: calls.append(1) or fit(*arguments))
    return calls


@pytest.fixture
def no_small_fits(monkeypatch, compiled):
    monkeypatch.setattr("fastlogreg.solvers.parallel_plan.SMALL_ENTRIES", 0)


@pytest.mark.parametrize("way", ["targets", "weights", "groups"])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_small_models_equal_their_single_fits(way, options, compiled, driver_fits):
    X, Y = rows()
    arguments, singles = posed(way, X, Y)
    assert_single_fits(fit_many(LogisticRegression(**options), X, **arguments), singles, options, 1e-6)
    assert not driver_fits


@pytest.mark.parametrize("way", ["targets", "weights"])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_models_that_share_passes_equal_their_single_fits(way, options, no_small_fits, driver_fits):
    X, Y = rows()
    arguments, singles = posed(way, X, Y)
    assert_single_fits(fit_many(LogisticRegression(**options), X, **arguments), singles, options, 3e-3)
    if options in SMOOTH[:-1]:
        assert not driver_fits


@pytest.mark.parametrize("way", ["targets", "weights"])
@pytest.mark.parametrize("options", [*SMOOTH[:-1], {"l1_ratio": 1.0, "C": 5}], ids=str)
def test_models_on_wide_sparse_rows_equal_their_single_fits(way, options, driver_fits):
    X = sp.random_array((300, 12_000), density=0.05, format="csr", random_state=0)
    X = sp.hstack([X[:, :2000] / 3, sp.csr_array((300, 10_000))], format="csr")  # most columns are empty
    arguments, singles = posed(way, X, rows(300)[1])
    models = fit_many(LogisticRegression(n_jobs=1, **options), X, **arguments)
    assert_single_fits(models, singles, options, 1e-2)
    assert len(driver_fits) == (N_MODELS if "l1_ratio" in options else 0)


@pytest.mark.parametrize("way", ["targets", "weights", "groups"])
@pytest.mark.parametrize("storage", [np.asfortranarray, sp.csc_matrix, pd.DataFrame])
def test_any_storage(way, storage, both_routes):
    X, Y = rows()
    arguments, singles = posed(way, X, Y)
    assert_single_fits(fit_many(LogisticRegression(), storage(X), **arguments), singles, {}, 1e-6)


@pytest.mark.parametrize("way", ["targets", "groups"])
def test_a_few_columns_in_use_among_many(way, driver_fits):
    X, Y = rows()
    arguments, singles = posed(way, sp.hstack([sp.csr_array((1800, 6000)), X], format="csr"), Y)
    assert_single_fits(
        fit_many(LogisticRegression(), sp.hstack([sp.csr_array((1800, 6000)), X]), **arguments),
        singles,
        {},
        1e-6,
    )
    assert not driver_fits


@pytest.mark.parametrize("solver", ["cd", "sgd"])
def test_a_named_solver_runs(solver):
    X, Y = rows(600)
    models = fit_many(LogisticRegression(solver=solver), X, Y[:, :2])
    assert models[1].solver_ == solver and gap(models[1], X, Y[:, 1]) <= 1e-6


@pytest.mark.parametrize("way", ["targets", "groups"])
@pytest.mark.parametrize("route", ["compiled", "no_small_fits"])
def test_many_threads_give_the_same_models(way, route, request, cut_for, monkeypatch):
    request.getfixturevalue(route)
    cut_for(5)
    monkeypatch.setattr("fastlogreg.many.routes.suits_side_by_side", lambda *_: True)
    monkeypatch.setattr("fastlogreg.paths.small_fits.WORK_PER_CALL", 5000)
    X, Y = rows()
    arguments, singles = posed(way, X, Y)
    options = {"l1_ratio": 1.0}
    assert_single_fits(fit_many(LogisticRegression(**options), X, **arguments), singles, options, 1e-6)


def test_models_come_in_batches(monkeypatch, compiled):
    monkeypatch.setattr("fastlogreg.many.routes.SMALL_ARRAY", 1)
    X, Y = rows()
    arguments, singles = posed("weights", X, Y)
    arguments["sample_weight"] = sp.coo_array(arguments["sample_weight"])
    assert_single_fits(fit_many(LogisticRegression(), X, **arguments), singles, {}, 1e-6)


@pytest.mark.parametrize("has_own_trials", [False, True])
def test_counts(has_own_trials, both_routes):
    X, Y = rows(500)
    rng = np.random.default_rng(0)
    trials = (
        rng.integers(0, 5, Y.shape) if has_own_trials else np.tile(rng.integers(0, 5, (500, 1)), N_MODELS)
    )
    successes = rng.binomial(trials, 0.2 + 0.5 * Y)
    model = LogisticRegression(class_weight="balanced")
    models = fit_many(model, X, successes, trials=trials if has_own_trials else trials[:, 0])
    np.testing.assert_allclose(
        models[3].coef_, model.fit(X, successes[:, 3], trials=trials[:, 3]).coef_, atol=1e-6
    )


@pytest.mark.parametrize("route", ["compiled", "no_small_fits"])
@pytest.mark.parametrize("C", [1.0, np.inf])
def test_hard_columns(route, C, request):
    """Start and end times, a sentinel, a copy, and a column that is constant up to round-off."""
    request.getfixturevalue(route)
    rng = np.random.default_rng(0)
    start, duration, other = 1.7e12 + 3e10 * rng.random(2000), rng.random(2000), rng.standard_normal(2000)
    other[0] = 999_999_999
    X = np.c_[start, start + 100 * duration, other, other, (duration + 0.1) - duration]
    Y = np.column_stack([draw_labels(3 * duration - 1 + np.clip(other, -3, 3), k) for k in range(N_MODELS)])
    models = fit_many(LogisticRegression(C=C), X, Y)
    for k in range(N_MODELS):
        single = LogisticRegression(C=C).fit(X, Y[:, k])
        np.testing.assert_allclose(models[k].predict_proba(X), single.predict_proba(X), atol=2e-3)


@pytest.mark.parametrize("size", [1e-3, 0.03, 1.0])
def test_the_gradient_bound_is_a_bound(size):
    X, y = reference.make_data(300, 4)
    X += 3
    loss = MemoryLoss.of(X, make_target(y, None, None, 2), 2, True, 1, np.zeros(4), by_size=True)
    bound = GradientBound(loss, Penalty.on_features(4, 0.0, 100.0))
    best, least = LogisticRegression(C=0.01).fit(X, y), reference.optimum(X, y, C=0.01)
    bounds = []
    for move in np.random.default_rng(0).normal(0, size, (200, 5)) * [0.1, 0.1, 0.1, 0.1, 1]:
        coef, intercept = best.coef_ + move[:4], best.intercept_ + move[4]
        slope, (of_intercept,) = reference.gradient(X, y, coef, intercept)
        p = expit(X @ coef[0] + intercept)
        bounds.append(bound.gap(np.sum((slope + 100 * coef) ** 2) / 100, of_intercept, p @ (1 - p)))
        assert bounds[-1] >= reference.objective(X, y, coef, intercept, 0.01) - least
    assert np.isfinite(bounds).any()


def test_standard_errors_are_those_of_statsmodels(both_routes):
    X, Y = rows()
    arguments, singles = posed("groups", X, Y)
    models = fit_many(LogisticRegression(penalty=None), X, **arguments)
    for k, (own, y, weights, offset) in enumerate(singles):
        glm = sm.GLM(y, sm.add_constant(own), sm.families.Binomial(), offset=offset, freq_weights=weights)
        errors = np.r_[models.intercept_std_err_[k], models.std_err_[k]]
        np.testing.assert_allclose(errors, glm.fit(tol=1e-13).bse, rtol=1e-6)
    assert fit_many(LogisticRegression(), X, Y).std_err_ is None
    assert fit_many(LogisticRegression(penalty=None, class_weight="balanced"), X, Y).std_err_ is None


def test_awkward_groups_stop_no_other(both_routes):
    X, Y = rows(1400)
    y, weights = Y[:, 0], np.ones(1400)
    by = np.repeat(list("abcdefg"), 200)
    y[by == "a"], y[by == "b"], y[by == "c"] = 0, 1, X[by == "c", 0] > 0.3
    weights[by == "d"] = 0
    X[by == "e", 1], X[by == "f", 1] = 0, 7
    with pytest.warns(ConvergenceWarning, match=r"4 of 7 .* For 2 \('a', 'b'\), only one class") as caught:
        models = fit_many(LogisticRegression(penalty=None), X, y, by=by, sample_weight=weights)
    assert len(caught) == 1
    assert models.status_.tolist() == ["one class"] * 2 + ["separated", "no rows"] + ["converged"] * 3
    probabilities = models.predict_proba(X, by)
    np.testing.assert_allclose(probabilities[:600], y[:600], atol=1e-3)
    assert (probabilities[by == "d"] == 0.5).all()
    assert np.isnan(models.std_err_[:4]).all()
    for k, key in enumerate("efg", 4):
        own = X[by == key], y[by == key]
        expected = LogisticRegression(penalty=None).fit(*own).summary(*own).std_err
        np.testing.assert_allclose(
            np.r_[models.intercept_std_err_[k], models.std_err_[k]], expected, rtol=1e-6
        )


def test_a_model_out_of_iterations_says_so(both_routes):
    with pytest.warns(ConvergenceWarning, match="6 of 6.*max_iter"):
        assert not fit_many(LogisticRegression(max_iter=1), *rows()).converged_.any()


def shops(n=900):
    rng = np.random.default_rng(0)
    x = rng.standard_normal(n)
    table = {"x": np.where(rng.random(n) < 0.1, np.nan, x), "size": rng.choice(["S", "M", "L"], n).tolist()}
    return table | {"shop": rng.choice(["north", "south"], n).tolist()}, np.where(draw_labels(x), "yes", "no")


@pytest.mark.parametrize("library", [pd.DataFrame, pl.DataFrame, pa.table])
def test_frames_and_a_named_column(library, both_routes):
    table, y = shops()
    model = LogisticRegression(encoder=Encoder(missing="indicator"))
    models = fit_many(model, library(table), y, by="shop")
    assert list(models) == ["north", "south"] and not hasattr(model, "coef_")
    assert models.coef_names_.tolist() == ["x", "x=<missing>", "size=L", "size=M", "size=S"]
    frame = pd.DataFrame(table)
    is_south = (frame.shop == "south").to_numpy()
    encoded = models.encoder_.transform(frame)
    peer = SklearnLogisticRegression(solver="newton-cholesky", tol=1e-12).fit(encoded[is_south], y[is_south])
    expected = peer.predict_proba(encoded)[:, 1]
    np.testing.assert_allclose(models.predict_proba(library(table))[:, 1], expected, atol=1e-7)
    np.testing.assert_allclose(
        models.predict_proba(library(table), by="shop")[is_south], expected[is_south], atol=1e-7
    )
    row = frame[is_south].iloc[0].to_dict()
    np.testing.assert_allclose(models.predict_proba(row, by="shop"), expected[is_south][:1], atol=1e-7)
    assert (models["south"].predict(frame) == peer.predict(encoded)).all()


@pytest.mark.parametrize("storage", [np.asarray, sp.csr_array, sp.coo_matrix])
@pytest.mark.parametrize("n_rows", [0, 1, 1800])
def test_predictions(storage, n_rows):
    X, Y = rows()
    models = fit_many(LogisticRegression(), X, np.tile(Y, 10), offset=X[:, 0])
    X = X[:n_rows]
    expected = expit(X @ models.coef_.T + models.intercept_ + X[:, :1])
    np.testing.assert_allclose(models.predict_proba(storage(X), offset=X[:, 0]), expected)
    by = np.arange(n_rows) % 60
    np.testing.assert_allclose(
        models.predict_proba(storage(X), by, offset=X[:, 0]), expected[range(n_rows), by]
    )


def test_what_prediction_refuses():
    X, Y = rows()
    days = pd.Series(pd.to_datetime(["2020-01-01", "2020-01-02"])).repeat(900)
    models = fit_many(LogisticRegression(), X, Y[:, 0], by=days)
    assert days.iloc[0] in models and days.iloc[0].date() in models
    assert len(models.predict_proba(X, days.astype("datetime64[s]"))) == 1800
    with pytest.raises(ValueError, match="no model: 'east'. The first is at row 0"):
        models.predict_proba(X[:1], ["east"])
    with pytest.raises(KeyError, match="east"):
        models["east"]
    X[5, 2] = np.nan
    with pytest.raises(ValueError, match="NaN at row 5, column 2"):
        models.predict_proba(X, days)


@pytest.mark.parametrize("library", [pd.DataFrame, pl.from_pandas, pa.table])
def test_several_columns_and_time_zones_as_keys(library):
    X, Y = rows(600)
    hours = pd.date_range("2024-01-01", periods=3, freq="h", tz="Europe/Paris").repeat(200)
    frame = pd.DataFrame({"x": X[:, 0], "hour": hours, "kind": Y[:, 1]})
    models = fit_many(LogisticRegression(), library(frame), Y[:, 0], by=["hour", "kind"])
    assert len(models) == 6 and len(models.to_frame("pyarrow")) == len(models.to_frame()) == 6
    own = ((frame.hour == hours[0]) & (frame.kind == 1)).to_numpy()
    expected = LogisticRegression().fit(X[own, :1], Y[own, 0]).predict_proba(X[own, :1])[:, 1]
    np.testing.assert_allclose(models.predict_proba(frame, ["hour", "kind"])[own], expected)
    np.testing.assert_allclose(models[hours[0], 1].predict_proba(frame)[own, 1], expected)
    with pytest.raises(ValueError, match="no model"):
        models.predict_proba(library(frame.assign(hour=hours.tz_localize(None))), ["hour", "kind"])


def test_an_integer_label_names_a_column():
    X, Y = rows(600)
    assert list(fit_many(LogisticRegression(), pd.DataFrame({7: X[:, 0], 3: Y[:, 1]}), Y[:, 0], by=3)) == [
        0,
        1,
    ]


def changed(array, position, value):
    array = array.astype(float)
    array[position] = value
    return array


X0, Y0 = rows(50)
REFUSED = {
    "given none of those": {"y": Y0[:, 0]},
    "With `by`, y must have one column": {"by": Y0[:, 0]},
    "same number of columns": {"sample_weight": Y0[:, :2]},
    "y holds 0.0, 1.0, 2.0": {"y": changed(Y0, (0, 0), 2)},
    "position 3: .* missing label at row 7": {"y": changed(Y0, (7, 3), np.nan)},
    "position 2: Negative .* at row 4": {"sample_weight": changed(Y0, (4, 2), -1)},
    "position 1: y must lie between 0 and trials, but row 9": {"y": changed(Y0, (9, 1), 3), "trials": 2},
    "only 0 and 1, but has 2 at row 9": {"y": sp.csr_array(changed(Y0, (9, 1), 2))},
    "NaN at row 30, column 1": {"X": changed(X0, (30, 1), np.nan), "y": Y0[:, 0], "by": Y0[:, 1]},
    "y has 49 rows": {"y": Y0[1:]},
    "by has 49 rows": {"y": Y0[:, 0], "by": Y0[1:, 0]},
    "by contains NaN": {"y": Y0[:, 0], "by": changed(Y0[:, 0], 3, np.nan)},
    "no column of X": {"y": Y0[:, 0], "by": "shop"},
    "all zero": {"sample_weight": 0 * Y0},
    "may not exceed": {"X": sp.csr_array((50, 2**30))},
    "different orders": {"y": pd.DataFrame(Y0), "sample_weight": pd.DataFrame(Y0).iloc[:, ::-1]},
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_fitting_refuses(message):
    with pytest.raises(ValueError, match=message):
        fit_many(LogisticRegression(), **({"X": X0, "y": Y0} | REFUSED[message]))


def test_another_kind_of_model_is_refused():
    with pytest.raises(TypeError, match="fastlogreg.LogisticRegression"):
        fit_many(SklearnLogisticRegression(), X0, Y0)


def test_tables_files_and_pickles(tmp_path):
    X, Y = rows()
    frame = pd.DataFrame(X, columns=["status", "intercept", "c", "d", "e"])
    models = fit_many(LogisticRegression(penalty=None), frame, pd.DataFrame(Y, columns=list("uvwxyz")))
    table = models.to_frame()
    assert table.loc["w", ["(status)", "(intercept)", "status", "std_err(c)"]].tolist() == [
        "converged",
        models.intercept_[2],
        models.coef_[2, 0],
        models.std_err_[2, 2],
    ]
    assert models.to_frame("polars")["key"].to_list() == list("uvwxyz")
    models.save(tmp_path / "many.flr", {"run": 3})
    loaded = load(tmp_path / "many.flr")
    assert loaded.metadata_ == {"run": 3} and b"fastlogreg.many" not in pickle.dumps(models)
    for copy in (loaded, pickle.loads(pickle.dumps(models))):
        pd.testing.assert_frame_equal(copy.to_frame(), table)
        assert (copy.predict_proba(frame) == models.predict_proba(frame)).all()
        assert copy["w"].summary(frame, Y[:, 2]).std_err[1:] == pytest.approx(models.std_err_[2])
    models.status_ = models.status_[1:]
    models.save(tmp_path / "many.flr")
    with pytest.raises(ValueError, match="damaged.*status_"):
        load(tmp_path / "many.flr")


def test_the_progress_bar_counts_every_model(capsys, compiled):
    fit_many(LogisticRegression(verbose=1), *rows())
    assert "6/6" in capsys.readouterr().err


def test_ctrl_c_ends_the_call(monkeypatch):
    calls = []

    def interrupted(*_):
        calls.append(1)
        raise KeyboardInterrupt

    monkeypatch.setattr(Family, "fit", interrupted)
    with pytest.raises(KeyboardInterrupt):
        fit_many(LogisticRegression(solver="cd", n_jobs=1), *rows())
    assert len(calls) == 1


@pytest.mark.parametrize("kind", ["two classes", "four classes", "labels", "sparse labels"])
def test_one_vs_rest_matches_scikit_learn(kind):
    X, Y = rows()
    y = {
        "two classes": np.where(Y[:, 0], "b", "a"),
        "four classes": np.array(list("dcba"))[2 * Y[:, 0] + Y[:, 1]],
        "labels": Y,
        "sparse labels": sp.csr_array(Y),
    }[kind]
    ours = OneVsRestClassifier(LogisticRegression(C=0.5)).fit(X, y)
    theirs = SklearnOneVsRest(SklearnLogisticRegression(C=0.5, solver="newton-cholesky", tol=1e-12)).fit(X, y)
    for method in ("predict_proba", "decision_function"):
        np.testing.assert_allclose(getattr(ours, method)(X), getattr(theirs, method)(X), atol=1e-7)
    assert sp.issparse(ours.predict(X)) == sp.issparse(y)
    assert (ours.predict(X) != theirs.predict(X)).sum() == 0
    assert ours.score(X, y) == theirs.score(X, y)
    assert ours.classes_.tolist() == theirs.classes_.tolist()
    assert (ours.multilabel_, len(ours.estimators_)) == (theirs.multilabel_, len(theirs.estimators_))


def test_one_vs_rest_passes_the_estimator_checks():
    with warnings.catch_warnings(action="ignore"):
        check_estimator(OneVsRestClassifier(LogisticRegression()))

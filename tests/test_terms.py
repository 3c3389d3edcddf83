"""Splines, bins and interactions in the encoder; `contributions`; and `to_sql`."""

import pickle
import sqlite3

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse as sp
import statsmodels.formula.api as smf
from sklearn.base import clone
from sklearn.model_selection import KFold, cross_val_score

from fastlogreg import Encoder, LogisticRegression, LogisticRegressionCV, fit_many, load
from fastlogreg.frames.distribution import Distribution
from tests.promise import draw_labels

pytestmark = pytest.mark.filterwarnings("error")


def patients(n=1500, seed=0):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "age": rng.uniform(20, 80, n),
            "race": rng.choice(["a", "b", "c"], n),
            "income": rng.lognormal(10, 1, n),
            "smoke": rng.choice(["no", "yes"], n),
            "dose": rng.normal(2, 1, n),
        }
    )
    return X, draw_labels(
        np.sin(X.age / 10) + (X.race == "b") * (X.smoke == "yes") + 0.3 * X.dose - 1, seed + 1
    ).to_numpy()


def with_gaps(X):
    gaps = np.random.default_rng(0).random(X.shape) < 0.05
    return X.mask(gaps)


def every_term(**options):
    interactions = [
        ("race", "smoke"),
        ("dose", "race"),
        ("age", "smoke"),
        ("income", "dose"),
        ("smoke", "dose", "age"),
    ]
    return Encoder(splines={"age": 3}, bins={"income": 4}, interactions=interactions, **options)


def natural_basis(x, knots):
    """Truncated powers, which span the natural cubic splines that are zero at the first knot."""
    cubes = [
        (np.maximum(x - k, 0) ** 3 - np.maximum(x - knots[-1], 0) ** 3) / (knots[-1] - k) for k in knots[:-1]
    ]
    return np.column_stack([x - knots[0], *(cube - cubes[-1] for cube in cubes[:-1])])


def test_the_fit_is_that_of_a_formula(both_routes):
    X, y = patients()
    knots = np.quantile(X.age, [0, 1 / 3, 2 / 3, 1])
    edges = [-np.inf, *np.quantile(X.income, [0.25, 0.5, 0.75], method="lower"), np.inf]

    def prepared(X):
        return X.assign(band=pd.cut(X.income, edges)).join(
            pd.DataFrame(natural_basis(X.age, knots), columns=list("uvw"))
        )

    formula = "y ~ race * smoke + dose * race + (u + v + w) * smoke + band * dose + (u + v + w):dose:SMOKES"
    theirs = smf.logit(formula, prepared(X).assign(y=y, SMOKES=1.0 * (X.smoke == "yes"))).fit(
        disp=False, tol=1e-12
    )
    model = LogisticRegression(penalty=None, encoder=every_term()).fit(X, y)
    assert model.coef_.size + 1 == len(theirs.params)
    new = patients(300, 5)[0].assign(age=np.linspace(0, 120, 300))  # beyond the training range too
    expected = theirs.predict(prepared(new).assign(SMOKES=1.0 * (new.smoke == "yes")))
    np.testing.assert_allclose(model.predict_proba(new)[:, 1], expected, atol=1e-8)
    np.testing.assert_allclose(model.predict_proba(new.iloc[7].to_dict())[0, 1], expected[7], atol=1e-8)
    np.testing.assert_allclose(
        model.to_sklearn().predict_proba(pl.from_pandas(new))[:, 1], expected, atol=1e-8
    )


def test_names_and_terms():
    X, y = patients()
    encoder = Encoder(
        splines={"age": [30, 50, 70]}, bins={"income": [3e4, 9e4]}, interactions=[("race", "smoke")]
    )
    model = LogisticRegression(penalty=None, encoder=encoder).fit(X, y)
    assert {term: model.coef_names_[own].tolist() for term, own in model.terms_.items()} == {
        "age": ["spline(age)[1]", "spline(age)[2]"],
        "race": ["race=b", "race=c"],
        "income": ["income=(30000, 90000]", "income=(90000, inf)"],
        "smoke": ["smoke=yes"],
        "dose": ["dose"],
        "race:smoke": ["race=b:smoke=yes", "race=c:smoke=yes"],
    }
    at = model.contributions(X[:3].assign(age=[30, 50, 70], income=[3e4, 3e4 + 1, 9e4]))
    np.testing.assert_allclose(at["age"], [0, *model.coef_[0, :2]], atol=1e-14)
    assert at["income"].tolist() == [0, model.coef_[0, 4], model.coef_[0, 4]]


def test_penalty_factors_and_bounds_take_term_names():
    X, y = patients()
    options = {"penalty_factor": {"race:smoke": 1e9, "age": 1e9}, "bounds": {("dose", "race"): (0.5, None)}}
    model = LogisticRegression(encoder=every_term(), **options).fit(X, y)
    coef = {term: model.coef_[0, own] for term, own in model.terms_.items()}
    assert max(abs(coef["race:smoke"]).max(), abs(coef["age"]).max()) < 1e-6 < abs(coef["age:smoke"]).max()
    assert coef["dose:race"].min() == 0.5
    listed = LogisticRegression(encoder=every_term(), penalty_factor=[1e9, 1, 1, 1, 1]).fit(X, y)
    np.testing.assert_allclose(
        listed.coef_, clone(listed).set_params(penalty_factor={"age": 1e9}).fit(X, y).coef_
    )


def test_batches_give_the_same_model(monkeypatch):
    monkeypatch.setattr("fastlogreg.frames.distribution.MOST_VALUES", 300)
    X, y = patients()
    X = with_gaps(X).sort_values("age")
    model = LogisticRegression(encoder=every_term(missing="indicator"))
    whole = clone(model).fit(X, y)
    model.fit_batches(lambda: [(X[k : k + 200], y[k : k + 200]) for k in range(0, len(y), 200)])
    assert model.coef_names_.tolist() == whole.coef_names_.tolist()
    np.testing.assert_allclose(model.predict_proba(X), whole.predict_proba(X), atol=1e-4)


def test_dask_gives_the_same_model():
    dd = pytest.importorskip("dask.dataframe")
    X, y = patients()
    frame = dd.from_pandas(X.assign(y=y), npartitions=3)
    model = LogisticRegression(encoder=every_term()).fit(frame.drop(columns="y"), frame["y"])
    np.testing.assert_allclose(model.predict_proba(X), clone(model).fit(X, y).predict_proba(X), atol=1e-4)


@pytest.mark.parametrize("centre", [0, -5, 1.7e9])
def test_quantiles_are_exact_for_few_values_and_close_for_many(centre):
    rng = np.random.default_rng(0)
    values, counts = centre + rng.standard_normal(200_000), rng.integers(0, 4, 500)
    for method in ("linear", "lower"):
        found = Distribution.of(values[:500], counts.astype(float)).quantiles(7, method == "linear")
        np.testing.assert_allclose(
            found, np.quantile(values[:500].repeat(counts), np.arange(8) / 7, method=method), rtol=1e-14
        )
    many = Distribution.of(values, None)
    np.testing.assert_allclose(
        many.quantiles(4, True), np.quantile(values, np.arange(5) / 4), atol=2e-3, rtol=0
    )
    edge = many.quantiles(2, False)[1]
    assert many.weights[many.values <= edge].sum() == np.count_nonzero(values <= edge)


def test_each_fold_learns_its_own_knots_and_edges():
    X, y = patients()
    X = X.sort_values("income").reset_index(drop=True)  # so that a leak would show
    options = {"encoder": every_term(unknown="ignore", reference={"income": 2e4})}
    found = LogisticRegressionCV(Cs=[1.0], cv=KFold(3), **options).fit(X, y).scores_.ravel()
    expected = cross_val_score(LogisticRegression(**options), X, y, cv=KFold(3), scoring="neg_log_loss")
    np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_a_stream_gains_levels_and_bins():
    X, y = patients(6000)
    encoder = Encoder(
        splines={"age": [20, 50, 80]}, bins={"income": [1e4, 1e5]}, interactions=[("race", "smoke")]
    )
    model = LogisticRegression(encoder=encoder)
    is_first = ((X.race != "a") & (X.income < 1e5) & (X.index < 300)).to_numpy()
    model.partial_fit(X[is_first], y[is_first], classes=[0, 1]).partial_fit(X[~is_first], y[~is_first])
    whole = clone(model).fit(X, y)
    assert sorted(model.coef_names_) == sorted(whole.coef_names_)
    np.testing.assert_allclose(model.predict_proba(X), whole.predict_proba(X), atol=0.03)


def test_an_unseen_level_scores_the_average_whatever_the_reference():
    X, y = patients()
    fits = [
        LogisticRegression(penalty=None, encoder=every_term(unknown="ignore", reference={"race": r})).fit(
            X, y
        )
        for r in "ac"
    ]
    shares = X.race.value_counts(normalize=True)
    expected = sum(share * fits[0].decision_function(X.assign(race=race)) for race, share in shares.items())
    for model in fits:
        np.testing.assert_allclose(model.decision_function(X.assign(race="new")), expected, atol=1e-7)


def test_terms_are_saved_and_serve_many_models(tmp_path):
    X, y = patients()
    X = with_gaps(X)
    model = LogisticRegression(encoder=every_term(missing="indicator")).fit(X, y)
    model.save(tmp_path / "model.flr")
    for copy in (load(tmp_path / "model.flr"), pickle.loads(pickle.dumps(model))):
        assert (copy.predict_proba(X) == model.predict_proba(X)).all()
        assert (clone(copy).fit(X, y).coef_ == model.coef_).all()
    by = np.arange(len(y)) % 2
    models = fit_many(model, X, y, by=by)
    np.testing.assert_allclose(models.predict_proba(X, by)[1::2], models[1].predict_proba(X[1::2])[:, 1])


def test_a_large_frame_is_read_in_place(monkeypatch, compiled):
    X, y = patients(5000)
    X = pl.from_pandas(with_gaps(X))
    model = LogisticRegression(encoder=every_term(missing="indicator"))
    expected = model.fit(X, y).coef_
    monkeypatch.setattr("fastlogreg.frames.columns._MOST_COPIED_CELLS", 0)
    np.testing.assert_allclose(model.fit(X, y).coef_, expected, atol=1e-8)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"splines": {"race": 3}}, "need numbers"),
        ({"splines": {"age": 0}}, "whole number from 1"),
        ({"splines": {"height": 3}}, "'height'"),
        ({"splines": {"one": 3}}, "constant"),
        ({"splines": {"age": 3}, "bins": {"age": 3}}, "both"),
        ({"bins": {"age": [50, 40]}}, "rising"),
        ({"bins": ["age"]}, "dict"),
        ({"interactions": ("race", "smoke")}, "list of tuples"),
        ({"interactions": [("age", "age")]}, "repeats"),
        ({"interactions": [("age", "dose")], "categorical": ["age", "dose"]}, "limit is 1,000,000"),
    ],
)
def test_bad_terms_are_refused(options, message):
    X, y = patients()
    with pytest.raises(ValueError, match=message):
        LogisticRegression(encoder=Encoder(**options)).fit(X.assign(one=1.0), y)


def test_contributions_add_up_to_the_margin():
    X, y = patients()
    X = with_gaps(X).set_axis(np.arange(len(y))[::-1])
    model = LogisticRegression(encoder=every_term(missing="indicator")).fit(X, y)
    table = model.contributions(X)
    assert table.columns.tolist() == list(model.terms_) and table.index.equals(X.index)
    np.testing.assert_allclose(table.sum(axis=1) + model.intercept_, model.decision_function(X))
    np.testing.assert_allclose(model.contributions(X, label=0), -table)
    array = sp.csr_array(X[["age", "dose"]].fillna(0))
    model = LogisticRegression().fit(array, np.arange(len(y)) % 3)
    np.testing.assert_allclose(
        model.contributions(array, label=2, backend="polars"), array.toarray() * model.coef_[2]
    )
    with pytest.raises(ValueError, match="Pass label= one of"):
        model.contributions(array)


def test_ties_leave_a_spline_its_degrees_of_freedom():
    X = pd.DataFrame({"gain": np.r_[np.zeros(900), 1:101], "flag": np.arange(1000) % 2})
    assert np.linalg.matrix_rank(Encoder(splines={"gain": 4, "flag": 4}).fit_transform(X)) == 4 + 1


def test_edges_that_print_alike_keep_their_own_bins():
    X = pd.DataFrame({"x": [0.7 - 0.4, 0.3, 0.1 + 0.2, 1] * 25})
    assert len(set(Encoder(bins={"x": 20}).fit(X).get_feature_names_out())) == 4


def in_sqlite(frame, expression):
    connection = sqlite3.connect(":memory:")
    frame.to_sql("t", connection, index=False)
    found = connection.execute(f"SELECT {expression} FROM t").fetchall()
    connection.close()
    return np.array(found, float).ravel()


def in_duckdb(frame, expression):
    with duckdb.connect() as connection:
        connection.register("t", pl.from_pandas(frame, nan_to_null=False).to_arrow())
        return np.array(connection.execute(f"SELECT {expression} FROM t").fetchall(), float).ravel()


@pytest.mark.parametrize("database", [in_sqlite, in_duckdb])
class TestSql:
    @pytest.mark.parametrize("C", [1.0, np.inf])
    def test_every_kind_of_term(self, database, C):
        X, y = patients(4000)
        X, new = with_gaps(X), with_gaps(patients(300, 3)[0].assign(age=np.linspace(-50, 200, 300)))
        new.loc[::7, "race"] = "new"
        model = LogisticRegression(C=C, encoder=every_term(missing="indicator", unknown="ignore")).fit(X, y)
        np.testing.assert_allclose(database(new, model.to_sql()), model.predict_proba(new)[:, 1], rtol=1e-9)

    @pytest.mark.parametrize("bins", [[0.3, 3.1, 3.2, 4.3], 7])
    @pytest.mark.parametrize("trained_on", [np.float32, np.float64])
    def test_float32_decimals_fall_in_the_same_bins(self, database, bins, trained_on):
        rng = np.random.default_rng(0)
        X, y = pd.DataFrame({"x": rng.integers(0, 60, 900) / 10}), rng.integers(0, 2, 900)
        model = LogisticRegression(encoder=Encoder(bins={"x": bins}))
        expected = model.fit(X, y).predict_proba(X)[:, 1]
        model.fit(X.astype(trained_on), y)
        for new in (X, X.astype(np.float32)):
            np.testing.assert_allclose(model.predict_proba(new)[:, 1], expected, rtol=1e-9)
            np.testing.assert_allclose(database(new, model.to_sql()), expected, rtol=1e-9)

    def test_rare_levels_share_a_branch(self, database):
        levels = np.array([*"ab" * 300, *(f"r{k}" for k in range(300))])
        X = pd.DataFrame({"g": levels, "h": np.random.default_rng(0).permutation(levels)})
        encoder = Encoder(min_frequency=5, interactions=[("g", "h")])
        model = LogisticRegression(encoder=encoder).fit(X, np.arange(900) % 3 == 0)
        assert len(model.to_sql()) < 30_000
        np.testing.assert_allclose(database(X, model.to_sql()), model.predict_proba(X)[:, 1], rtol=1e-9)

    def test_names_and_levels_stay_text(self, database):
        rng = np.random.default_rng(0)
        levels = ["O'Brien", '"); DROP TABLE t; --', "back\\", "", "naïve\n"]
        X = pd.DataFrame(
            {
                'a" + 1 --': rng.choice(levels, 600),
                "select": rng.random(600) < 0.5,
                "id": rng.integers(0, 40, 600) + 2**60,
            }
        )
        X["when"] = rng.integers(1.6e9, 1.7e9, 600)
        y = rng.integers(0, 3, 600)
        model = LogisticRegression(encoder=Encoder(categorical=["id"], min_frequency=14)).fit(X, y)
        for label in range(3):
            np.testing.assert_allclose(
                database(X, model.to_sql(label=label)), model.predict_proba(X)[:, label], rtol=1e-9
            )

    def test_offsets_many_columns_and_extreme_rows(self, database):
        rng = np.random.default_rng(0)
        X, offset = rng.standard_normal((50, 1200)), rng.standard_normal(50)
        model = LogisticRegression().fit(X, np.arange(50) % 2, offset=offset)
        X[:2] *= 1e6
        frame = pd.DataFrame(np.c_[X, offset], columns=[*model.coef_names_, "base"])
        found = np.column_stack([database(frame, model.to_sql(label=k, offset="base")) for k in (0, 1)])
        np.testing.assert_allclose(found, model.predict_proba(X, offset=offset), rtol=1e-9)
        with pytest.raises(ValueError, match="pass offset="):
            model.to_sql()

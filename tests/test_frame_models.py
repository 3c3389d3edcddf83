"""Data frames from end to end, through LogisticRegression."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from reference import optimum, reached
from sklearn import linear_model
from sklearn.compose import make_column_transformer
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from fastlogreg import Encoder, LogisticRegression, load, regularization_path

pytestmark = pytest.mark.filterwarnings("error")
ADULT = Path(__file__).parents[2] / "shared/data/adult.parquet"


def staff(n_towns=3, n=1500):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {
            "job": rng.choice(["clerk", "nurse", "pilot"], n, p=[0.2, 0.5, 0.3]),
            "town": rng.integers(0, n_towns, n),
            "age": rng.normal(40, 10, n),
        }
    )
    return X, ((X.age - 40) / 10 + (X.job == "pilot") + np.sin(X.town) + rng.logistic(size=n) > 0).astype(int)


def one_hot_pipeline(columns):
    return make_pipeline(
        make_column_transformer((OneHotEncoder(), columns), remainder="passthrough"),
        linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-12),
    )


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.Table.from_pandas])
@pytest.mark.parametrize(("n_towns", "n_classes"), [(3, 2), (50, 2), (3, 3)])
def test_agrees_with_a_one_hot_pipeline(convert, n_towns, n_classes):
    X, y = staff(n_towns)
    y = y + (X.index % 3 == 0) * (n_classes - 2)
    expected = one_hot_pipeline(["job", "town"]).fit(X, y).predict_proba(X)
    model = LogisticRegression(tol=1e-10, encoder=Encoder(categorical=["town"])).fit(convert(X), y)
    model = pickle.loads(pickle.dumps(model))
    assert model.feature_names_in_.tolist() == list(X) and model.n_features_in_ == 3
    for table in X, pl.from_pandas(X[["age", "job", "town"]]), X[:1], X[:0]:
        assert_allclose(model.predict_proba(table), expected[: len(table)], atol=1e-6)


def test_unpenalised_fit_drops_the_first_level():
    X, y = staff()
    model = LogisticRegression(None).fit(X, y)
    expected = smf.logit("y ~ job + town + age", X.assign(y=y)).fit(disp=0).params
    assert model.coef_names_.tolist() == ["job=nurse", "job=pilot", "town", "age"]
    assert_allclose([*model.intercept_, *model.coef_[0]], expected, rtol=1e-6)


def test_without_an_intercept_every_level_is_kept():
    X, y = staff()
    model = LogisticRegression(None, fit_intercept=False).fit(X[["job"]], y)
    rates = y.groupby(X.job).mean()
    assert_allclose(model.coef_[0], np.log(rates / (1 - rates)), rtol=1e-6)


def test_unseen_level_does_not_depend_on_the_reference():
    X, y = staff()
    for reference in "clerk", "pilot":
        model = LogisticRegression(None, encoder=Encoder(reference={"job": reference})).fit(X, y)
        average = model.decision_function(X.assign(age=30, town=1)).mean()
        with pytest.warns(UserWarning, match="'job' has 1 in 1 row") as caught:
            margin = model.decision_function(X[:1].assign(age=30, town=1, job="judge"))
        assert len(caught) == 1 and caught[0].filename == __file__
        assert_allclose(margin, average)


def test_weights_equal_repeated_rows():
    X, y = staff()
    X.loc[::7, "age"] = np.nan
    weights = np.random.default_rng(1).integers(0, 3, len(X)) * (X.job != "clerk").to_numpy()
    rows = X.index.repeat(weights)
    a, b = (LogisticRegression(None, encoder=Encoder(missing="indicator")) for _ in range(2))
    a.fit(X, y, weights), b.fit(X.loc[rows], y[rows])
    assert a.coef_names_.tolist() == b.coef_names_.tolist()
    assert_allclose(a.coef_, b.coef_, rtol=1e-6)


def test_an_encoder_also_reads_arrays():
    X, y = staff()
    X = X[["town", "age"]]
    named = LogisticRegression(encoder=Encoder(categorical=["town"])).fit(X, y)
    plain = LogisticRegression(encoder=Encoder(categorical=[0])).fit(X.to_numpy(), y)
    assert_allclose(plain.predict_proba(X.to_numpy()), named.predict_proba(X))
    filled = LogisticRegression(encoder=Encoder(missing="indicator")).fit(X.to_numpy(), y)
    with pytest.warns(UserWarning, match="Column 1 has 1"):
        assert_allclose(filled.predict_proba([[1, np.nan]]), filled.predict_proba([[1, X.age.mean()]]))


def test_numeric_frames_equal_arrays():
    X, y = staff()
    array = X[["town", "age"]].to_numpy()
    expected = LogisticRegression().fit(array, y).predict_proba(array)
    model = LogisticRegression().fit(pd.DataFrame(array), y)
    assert not hasattr(model, "feature_names_in_")
    assert_allclose(model.predict_proba(array), expected)
    assert_allclose(model.fit(X[["town", "age"]], y).predict_proba(X), expected)


def test_cross_validates_like_the_pipeline():
    X, y = staff()
    ours, theirs = (
        cross_val_score(model, X, y, cv=2, scoring="neg_log_loss")
        for model in (LogisticRegression(), one_hot_pipeline(["job"]))
    )
    assert_allclose(ours, theirs, rtol=1e-6)


@pytest.mark.skipif(not ADULT.exists(), reason="needs the real data")
def test_raw_census_table():
    X = pd.read_parquet(ADULT)[:8000]
    y = X.pop("income")
    expected = one_hot_pipeline([c for c in X if X[c].dtype.kind != "i"]).fit(X, y).predict_proba(X)
    assert_allclose(LogisticRegression(tol=1e-8).fit(X, y).predict_proba(X), expected, atol=1e-4)


def numbered(n=40):
    rng = np.random.default_rng(0)
    return pd.DataFrame(rng.normal(size=(n, 3))), pd.Series(rng.integers(2, size=n))


@pytest.mark.parametrize("method", ["fit", "partial_fit", "score"])
def test_an_index_in_another_order_draws_a_warning(method):
    X, y = numbered()
    call, shuffled = getattr(LogisticRegression().fit(X, y), method), y.sample(frac=1, random_state=0)
    with pytest.warns(UserWarning, match="y has the index of X in another order"):
        call(X, shuffled)
    with pytest.warns(UserWarning, match="sample_weight has the index"):
        call(X, y, sample_weight=shuffled + 1)
    call(X.loc[shuffled.index], shuffled)
    call(X, y.set_axis(y.index + 1))
    call(X, y.set_axis(y.index // 2))


@pytest.mark.parametrize("labels", [[0, 1, 2], [2, 0, 1], [2019, 2020, 2021], [("a", 1), ("a", 2), ("b", 1)]])
def test_labels_that_are_not_strings_undo_a_change_of_order(labels, tmp_path):
    X, y = numbered()
    X, plain = X.set_axis(pd.Index(labels), axis=1), LogisticRegression().fit(X.to_numpy(), y)
    shuffled, expected = X.iloc[:, [1, 2, 0]], plain.predict_proba(X.to_numpy())
    LogisticRegression().fit(X, y).save(tmp_path / "model")
    for rows in (shuffled, X.to_numpy()):
        np.testing.assert_allclose(load(tmp_path / "model").predict_proba(rows), expected)
    with pytest.raises(ValueError, match="labels that are not strings"):
        LogisticRegression().fit_batches(lambda: [(X[:20], y[:20]), (shuffled[20:], y[20:])])


def test_columns_that_can_only_be_taken_by_position_draw_a_warning():
    X, y = numbered()
    with pytest.warns(UserWarning, match="does not have valid feature names"):
        LogisticRegression().fit(X.rename(columns=str), y).partial_fit(X.to_numpy(), y)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_l1_keeps_the_effect_of_two_levels_on_the_second(n_classes):
    rng = np.random.default_rng(0)
    flags = rng.random((600, 4)) < [0.5, 0.2, 0.8, 0.4]
    y = (flags @ rng.normal(size=(4, n_classes)) + rng.gumbel(size=(600, n_classes))).argmax(axis=1)
    frame = pd.DataFrame(np.where(flags, "yes", "no"), columns=list("abcd"))
    for C in (0.02, 0.1, 1, 10):
        model = LogisticRegression(l1_ratio=1, C=C).fit(frame, y)
        assert not model.coef_[:, ::2].any()
        both = np.repeat(flags, 2, axis=1) == np.tile([False, True], 4)
        # The reference solver can stall on the redundant columns, so there it gives only an upper bound.
        assert reached(model, 1.0 * both, y) <= optimum(1.0 * both, y, C, 1) * (1 + 1e-6)
        assert reached(model, 1.0 * both, y) == pytest.approx(optimum(1.0 * flags, y, C, 1), rel=1e-6)
    path = regularization_path(frame, y, Cs=20, l1_ratio=1)
    assert not path.coefs.toarray()[:, ::2].any() and path.n_nonzero[-1] >= 4

"""The recipes of docs/other-tools.md, run from the page itself."""

import os
from itertools import permutations

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

from fastlogreg import Encoder, LogisticRegression, LogisticRegressionCV
from tests.test_docs import OTHER_TOOLS, code_of

# MLflow reads these when it is imported. They stay set, so that nothing is sent at exit either.
os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", DO_NOT_TRACK="true")

SETUP, MLFLOW_RECIPE, SHAP_RECIPE = code_of(OTHER_TOOLS)


def run(recipe):
    namespace = {}
    for code in (SETUP, recipe):
        exec(compile(code, OTHER_TOOLS, "exec"), namespace)
    return namespace


def table(n_rows=600, n_cities=3, n_classes=2):
    rng = np.random.default_rng(1)
    cities = [f"city {chr(97 + i // 26)}{chr(97 + i % 26)}" for i in range(n_cities)]
    X = pd.DataFrame(
        {
            "job": pd.Categorical(rng.choice(["clerk", "nurse", "pilot", None], n_rows)),
            "age": np.where(rng.random(n_rows) < 0.2, np.nan, rng.normal(40, 10, n_rows)),
            "city": rng.permutation(np.resize(cities, n_rows)),
            "debt": rng.standard_normal(n_rows),
        }
    )
    score = X["debt"] + (X["job"] == "nurse") + X["age"].isna() + rng.logistic(size=n_rows)
    return X, pd.qcut(score, n_classes, labels=False).to_numpy()


def new_model(cls=LogisticRegression, **parameters):
    return cls(encoder=Encoder(missing="indicator", unknown="ignore"), **parameters)


@pytest.fixture(scope="module")
def round_trip(tmp_path_factory):
    """Logs a model to a temporary folder and loads it, trusting the page's types and any others given."""
    folder = tmp_path_factory.mktemp("mlflow")
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith("MLFLOW_") and name != "MLFLOW_DISABLE_TELEMETRY":
                patch.delenv(name)
        patch.setenv("MLFLOW_TRACKING_URI", (folder / "runs").as_uri())
        patch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
        patch.chdir(folder)
        pytest.importorskip("skops")
        mlflow = pytest.importorskip("mlflow")
        page = run(MLFLOW_RECIPE)

        def round_trip(model, *also_trusted):
            uri = page["log_model"](model, [*page["TRUSTED"], *also_trusted])
            return mlflow.sklearn.load_model(uri)

        yield round_trip


@pytest.mark.parametrize("n_classes", [2, 3])
def test_mlflow_keeps_a_model_of_a_frame(round_trip, n_classes):
    X, y = table(n_classes=n_classes)
    model = new_model().fit(X, np.array(["low", "mid", "top"])[y])
    loaded = round_trip(model)
    X.loc[0, "city"] = "unseen"
    assert type(loaded) is LogisticRegression
    assert_array_equal(loaded.coef_names_, model.coef_names_)
    assert_array_equal(loaded.predict(X), model.predict(X))
    assert_array_equal(loaded.predict_proba(X), model.predict_proba(X))


def test_mlflow_keeps_a_cross_validated_model(round_trip):
    X, y = table()
    model = new_model(LogisticRegressionCV, Cs=3, cv=3).fit(X, y == 1)
    loaded = round_trip(model)
    assert type(loaded) is LogisticRegressionCV
    np.testing.assert_equal((loaded.C_, loaded.scores_), (model.C_, model.scores_))
    assert_array_equal(loaded.predict_proba(X), model.predict_proba(X))


@pytest.mark.parametrize("n_cities", [3, 40], ids=["dense", "sparse"])
@pytest.mark.parametrize("n_before", [1, 3, 4], ids=["all rows wait", "none waits", "some wait"])
def test_a_stream_from_mlflow_goes_on_as_if_unbroken(round_trip, n_before, n_cities):
    X, y = table(800, n_cities)
    X.loc[700:, "city"] = "a later level"
    unbroken, resumed = (new_model(class_weight={0: 3, 1: 1}) for _ in range(2))
    for batch, rows in enumerate(np.split(np.arange(800), 8)):
        if batch == n_before:
            resumed = round_trip(resumed)
        for model in (unbroken, resumed):
            model.partial_fit(X.iloc[rows], y[rows] == 1, classes=[False, True])
    assert resumed.weight_seen_ == unbroken.weight_seen_
    assert_array_equal(resumed.coef_, unbroken.coef_)
    assert_array_equal(resumed.predict_proba(X), unbroken.predict_proba(X))


@pytest.fixture(scope="module")
def explain():
    pytest.importorskip("shap")
    return run(SHAP_RECIPE)["explain"]


def shapley_values(model, row, background):
    """By the definition: the mean gain from fixing each column, over every order of fixing them."""
    orders = list(permutations(background))
    gains = dict.fromkeys(background, 0.0)
    for order in orders:
        mixed = background.copy()
        for name in order:
            before = model.decision_function(mixed).mean(axis=0)
            mixed[name] = pd.Series(row[name], index=mixed.index, dtype=mixed[name].dtype)
            gains[name] += model.decision_function(mixed).mean(axis=0) - before
    return np.array(list(gains.values())) / len(orders)


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize(("n_cities", "C"), [(3, 1), (3, np.inf), (40, 1)], ids=["dense", "no L2", "sparse"])
def test_shap_values_match_the_definition_and_add_up(explain, n_cities, C, n_classes):
    X, y = table(n_cities=n_cities, n_classes=n_classes)
    model = new_model(C=C).fit(X, y)
    assert sp.issparse(model.encoder_.transform(X)) == (n_cities == 40)
    rows, background = X[:20].copy(), X[300:]  # more than the 100 rows that shap would sample
    rows.loc[0, ["job", "age", "city"]] = [np.nan, np.nan, "unseen"]
    found = explain(model, rows[rows.columns[::-1]], background)
    assert found.feature_names == list(X)
    assert_array_equal(found.data[:, 3], rows["debt"])
    assert_allclose(found.base_values + found.values.sum(axis=1), model.decision_function(rows), atol=1e-10)
    for i in range(2):
        assert_allclose(found.values[i], shapley_values(model, rows.iloc[i], background), atol=1e-10)
    assert_allclose(explain(model, rows[1:2], background).values, found.values[1:2], atol=1e-10)


def test_shap_values_of_a_column_of_many_levels_add_up_for_seen_levels(explain):
    X, y = table(n_cities=200)
    model = new_model().fit(X, y)
    found = explain(model, X, X)
    assert_allclose(found.base_values + found.values.sum(axis=1), model.decision_function(X), atol=1e-10)


def test_shap_draws_the_explanation(explain):
    X, y = table()
    plt.switch_backend("agg")
    axes = pytest.importorskip("shap").plots.waterfall(explain(new_model().fit(X, y), X, X)[0], show=False)
    labels = " ".join(label.get_text() for label in axes.figure.axes[0].get_yticklabels())
    plt.close("all")
    assert all(name in labels for name in X)

import pickle
import re
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from reference import make_data
from sklearn import exceptions, linear_model
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import AdaBoostClassifier, BaggingClassifier, StackingClassifier
from sklearn.feature_selection import RFE, SelectFromModel
from sklearn.model_selection import GridSearchCV, cross_validate
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from fastlogreg import Encoder, LogisticRegression, LogisticRegressionCV

X, y = make_data(200, 5)
FRAME = pd.DataFrame({"age": X[:, 0], "time": 1.7e9 + 1e6 * X[:, 1], "job": np.resize(list("abc"), 200)})


def theirs(**parameters):
    return linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-12, **parameters)


@parametrize_with_checks([LogisticRegression(), LogisticRegressionCV(Cs=3, cv=3)])
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: make_pipeline(StandardScaler(), model),
        lambda model: GridSearchCV(model, {"C": [0.01, 1]}, scoring="neg_log_loss"),
        lambda model: CalibratedClassifierCV(model, cv=3),
        lambda model: make_pipeline(SelectFromModel(model), model),
        lambda model: RFE(model, n_features_to_select=2),
        lambda model: BaggingClassifier(model, 3, random_state=0),
        lambda model: AdaBoostClassifier(model, n_estimators=3),
        lambda model: StackingClassifier([("only", model)], model),
        OneVsRestClassifier,
    ],
    ids=lambda wrap: type(wrap(LogisticRegression())).__name__,
)
def test_meta_estimators_give_the_same_answers(wrap):
    X, y = make_data(200, 5, classes=3)
    ours = pickle.loads(pickle.dumps(clone(wrap(LogisticRegression())).fit(X, y)))
    assert_allclose(ours.predict_proba(X), wrap(theirs()).fit(X, y).predict_proba(X), atol=1e-5)


@pytest.mark.parametrize("spelling", [{"penalty": "l1"}, {"l1_ratio": 1}])
def test_select_from_model_keeps_the_non_zeros_of_l1(spelling):
    selector = SelectFromModel(LogisticRegression(C=0.05, **spelling)).fit(X, y)
    assert 0 < selector.get_support().sum() < 5
    assert_array_equal(selector.get_support(), selector.estimator_.coef_[0] != 0)


def test_metadata_routing_carries_weights_and_offsets():
    extras = {"sample_weight": 1.0 + y, "offset": X[:, 0] ** 2}
    with sklearn.config_context(enable_metadata_routing=True):
        model = LogisticRegression().set_fit_request(sample_weight=True, offset=True)
        model.set_score_request(sample_weight=True, offset=True)
        found = cross_validate(model, X, y, params=extras, cv=2, return_indices=True)
    train, test = found["indices"]["train"][0], found["indices"]["test"][0]
    model.fit(X[train], y[train], **{name: values[train] for name, values in extras.items()})
    expected = model.score(X[test], y[test], **{name: values[test] for name, values in extras.items()})
    assert found["test_score"][0] == expected


def test_their_exceptions_catch_ours():
    for method in ("sparsify", "densify", "to_sklearn"):
        with pytest.raises(exceptions.NotFittedError):
            getattr(LogisticRegression(), method)()
    with pytest.warns(exceptions.ConvergenceWarning) as caught:
        LogisticRegression(max_iter=1).fit(X, y)
    assert caught[0].filename == __file__


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"penalty": "l1"}, {"l1_ratio": 1}),
        ({"penalty": "l2", "l1_ratio": None}, {}),
        ({"penalty": "elasticnet", "l1_ratio": 0.5}, {"l1_ratio": 0.5}),
        ({"penalty": None}, {"C": np.inf}),
        ({"solver": "liblinear", "dual": True, "intercept_scaling": 5}, {}),
        *(
            ({"solver": name}, {})
            for name in "lbfgs newton-cg newton-cholesky sag saga newton-cd newton-cd-gram".split()  # noqa: SIM905
        ),
    ],
    ids=str,
)
def test_spellings_of_one_model(one, other):
    assert_array_equal(LogisticRegression(**one).fit(X, y).coef_, LogisticRegression(**other).fit(X, y).coef_)


def test_a_penalty_that_contradicts_l1_ratio_warns_and_wins():
    with pytest.warns(UserWarning, match="penalty=l2 with l1_ratio=1"):
        model = LogisticRegression("l2", l1_ratio=1).fit(X, y)
    assert_allclose(model.coef_, theirs().fit(X, y).coef_, atol=1e-7)


def test_an_array_after_a_frame_warns_that_names_cannot_be_checked():
    model = LogisticRegression().fit(FRAME[["age", "time"]], y)
    with pytest.warns(UserWarning, match="does not have valid feature names"):
        assert_array_equal(model.predict(FRAME[["age", "time"]].to_numpy()), model.predict(FRAME))


@pytest.mark.parametrize("n_outputs", [1, 3])
def test_a_sparsified_model_scores_sparse_rows_without_densifying(n_outputs):
    width, model = 2_000_000, LogisticRegression()
    coef = sp.csr_matrix(([2.0, -1, 3], ([0, 0, n_outputs - 1], [5, 70, 9000])), (n_outputs, width))
    model.coef_, model.intercept_ = coef, np.arange(n_outputs)
    rows = sp.csr_array(([1.0, 2, 3, 4, 5], ([0, 0, 0, 2, 2], [0, 5, 9000, 70, width - 1])), (3, width))
    expected = (rows @ coef.T).toarray() + model.intercept_
    assert_allclose(model.decision_function(rows).reshape(3, -1), expected)
    assert_allclose(model.densify().decision_function(rows).reshape(3, -1), expected)
    model.sparsify()
    tracemalloc.start()
    model.decision_function(rows)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < width
    rows.data[2] = np.nan
    with pytest.raises(ValueError, match="row 0, column 9000"):
        model.decision_function(rows)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_a_warm_start_follows_columns_and_levels_by_name():
    model = LogisticRegression(warm_start=True).fit(FRAME, y)
    before = dict(zip(model.coef_names_, model.coef_[0], strict=True))
    changed = FRAME[["job", "time", "age"]].replace("a", "z")
    model.set_params(max_iter=0).fit(changed, y)
    assert_allclose(model.coef_[0], [before.get(name, 0) for name in model.coef_names_])
    model.set_params(max_iter=100).fit(changed, y)
    cold = LogisticRegression().fit(changed, y)
    assert_allclose(model.predict_proba(changed), cold.predict_proba(changed), atol=1e-7)


@pytest.mark.parametrize("classes", [2, 3])
def test_to_sklearn_through_onnx(classes):
    skl2onnx, onnxruntime = pytest.importorskip("skl2onnx"), pytest.importorskip("onnxruntime")
    X, y = make_data(200, 5, classes)
    model = LogisticRegression(penalty="l1").fit(X, np.array(["a", "b", "c"])[y]).sparsify()
    twin, rows = model.to_sklearn(), X.astype(np.float32)
    assert type(twin) is linear_model.LogisticRegression and twin.l1_ratio == 1
    assert_allclose(twin.predict_proba(X), model.predict_proba(X))
    graph = skl2onnx.to_onnx(twin, rows, options={"zipmap": False})
    session = onnxruntime.InferenceSession(graph.SerializeToString(), providers=["CPUExecutionProvider"])
    labels, probabilities = session.run(None, {"X": rows})
    assert_array_equal(labels, model.predict(X))
    assert_allclose(probabilities, model.predict_proba(X), atol=1e-6)


@pytest.mark.parametrize("classes", [2, 3])
def test_the_manuals_onnx_recipe_takes_sparse_encodings_and_unix_times(classes):
    onnxruntime = pytest.importorskip("onnxruntime")
    page = (Path(__file__).parents[1] / "docs/scikit-learn.md").read_text(encoding="utf-8")
    recipe = {"np": np}
    exec(re.search(r"```py\n(import scipy.sparse.*?)```", page, re.DOTALL)[1], recipe)
    numbers, labels = make_data(600, 1, classes)
    frame = pd.DataFrame({"time": 1.7e9 + 300 * numbers[:, 0], "shop": pd.Categorical(np.arange(600) % 50)})
    model = LogisticRegression().fit(frame, labels)
    graph = recipe["to_onnx"](model, frame).SerializeToString()
    session = onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"])
    _, probabilities = session.run(None, {"X": recipe["as_input"](model, frame)})
    assert_allclose(probabilities, model.predict_proba(frame), atol=1e-6)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("frame", [FRAME[["age", "time"]], FRAME, FRAME.replace(X[0, 0], np.nan)])
def test_to_sklearn_reads_the_same_frames(frame):
    model = LogisticRegression(encoder=Encoder(missing="indicator") if frame.age.hasnans else None)
    expected = model.fit(frame, y).predict_proba(frame)
    twin = model.to_sklearn()
    model.coef_[:] = 0
    assert_allclose(twin.predict_proba(frame), expected)
    assert_array_equal(twin.feature_names_in_, frame.columns)


def test_to_sklearn_carries_the_penalty_that_cross_validation_chose():
    model = LogisticRegressionCV(Cs=[1e-6, 0.5], cv=2).fit(X, y)
    twin = model.to_sklearn()
    assert (1 / twin.alpha if hasattr(twin, "alpha") else twin.C) == 0.5
    assert_allclose(model.to_sklearn().predict_proba(X), model.predict_proba(X))


def test_to_sklearn_refuses_an_offset():
    with pytest.raises(ValueError, match="offset"):
        LogisticRegression().fit(X, y, offset=X[:, 0]).to_sklearn()


def test_no_penalty_warns_of_an_l1_ratio_at_the_callers_line():
    with pytest.warns(UserWarning, match="will ignore") as caught:
        LogisticRegression(None, l1_ratio=0.5).fit([[0], [0], [1], [1]], [0, 1, 0, 1])
    assert caught[0].filename == __file__

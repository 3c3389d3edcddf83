"""Rows as a server has them: dicts, and single dense or CSR rows."""

from collections import OrderedDict

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax

from fastlogreg import Encoder, LogisticRegression, LogisticRegressionCV

pytestmark = pytest.mark.filterwarnings("error")

rng = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "age": np.where(rng.random(300) < 0.1, np.nan, rng.normal(40, 9, 300)),
        "job": rng.choice(["nurse", "pilot", "cook"], 300),
        "kids": rng.integers(0, 4, 300),
        "owner": rng.random(300) < 0.5,
    }
)
RECORDS = FRAME.to_dict("records")
y = rng.integers(0, 6, 300)
ROW = {"age": 31, "job": "nurse", "kids": 1, "owner": True}


def fitted(n_classes=2, X=FRAME):
    return LogisticRegression(encoder=Encoder(missing="indicator")).fit(X, y % n_classes)


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("method", ["predict_proba", "predict_log_proba", "decision_function", "predict"])
def test_dicts_are_predicted_as_a_frame_is(n_classes, method):
    predict = getattr(fitted(n_classes), method)
    expected = predict(FRAME)
    for n_rows in (1, 5, 300):
        assert_allclose(predict(RECORDS[:n_rows]), expected[:n_rows], atol=1e-12)
    for row, wanted in zip(RECORDS[:40], expected, strict=False):
        reordered = {"unused": [1, 2]} | dict(reversed(row.items()))
        with_none = {name: None if value != value else value for name, value in row.items()}
        for form in row, reordered, with_none, OrderedDict(row):
            assert_allclose(predict(form), [wanted], atol=1e-12)


def test_dicts_can_be_learned_from_and_scored():
    model = fitted(X=RECORDS)
    assert_allclose(model.coef_, fitted().coef_, atol=1e-12)
    assert model.score(RECORDS, y % 2) == model.score(FRAME, y % 2)
    assert model.partial_fit(ROW, [1]).weight_seen_ == 301
    by_form = (LogisticRegressionCV(Cs=2, encoder=model.encoder).fit(X, y % 2) for X in (RECORDS, FRAME))
    assert_allclose(*(search.scores_ for search in by_form))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ({"age": 31, "job": "nurse", "kids": 1}, "lacks the training column.*'owner'"),
        ([ROW, {"age": 31, "job": "nurse", "owner": True}], "lacks the column 'kids' in row 1"),
        ([ROW, [31, "nurse", 1, True]], "row 1 is a list"),
        (ROW | {"age": "31"}, "'age' held numbers in training, but now holds text"),
        (ROW | {"age": np.inf}, "'age' contains infinity"),
        ({name: [value] for name, value in ROW.items()}, "A dict is one row, but 'age' holds a list"),
        ({}, "empty dict"),
    ],
)
def test_a_bad_dict_is_refused_with_the_cause(rows, message):
    with pytest.raises(ValueError, match=message):
        fitted().predict(rows)


def test_an_unseen_level_in_a_dict_warns_once():
    with pytest.warns(UserWarning, match="'job' has 1 in 1 row.*'judge'") as caught:
        fitted().predict(ROW | {"job": "judge"})
    assert len(caught) == 1


def test_a_dict_of_columns_is_refused_in_a_fit():
    with pytest.raises(ValueError, match="A dict is one row, but X holds columns"):
        fitted(X=FRAME.to_dict("list"))


def test_dicts_need_column_names():
    X = FRAME[["kids", "owner"]].to_numpy(float)
    with pytest.raises(ValueError, match="no column names"):
        LogisticRegression().fit(X, y % 2).predict({"kids": 1, "owner": 0})
    labelled = LogisticRegression().fit(pd.DataFrame(X), y % 2)
    assert_array_equal(labelled.predict_proba({1: 0.0, 0: 3.0}), labelled.predict_proba([[3.0, 0.0]]))


@pytest.mark.parametrize("n_classes", [2, 5])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_one_csr_row_with_unsorted_repeated_or_no_entries(n_classes, dtype):
    model = LogisticRegression().fit(rng.standard_normal((300, 6)), y % n_classes)
    for indices in ([], [2], [5, 0, 5]):
        values = np.arange(1, len(indices) + 1, dtype=dtype)
        row = sp.csr_array((values, np.array(indices, int), [0, len(indices)]), (1, 6))
        margins = row.toarray() @ model.coef_.T + model.intercept_
        expected = softmax(margins if n_classes > 2 else np.c_[0, margins], axis=1)
        assert_allclose(model.predict_proba(row), expected, rtol=1e-13)
        assert_allclose(model.predict_proba(row.toarray()), expected, rtol=1e-13)
    for index in (-1, 6):
        row.indices[1] = index
        with pytest.raises(ValueError, match="index out of range"):
            model.predict_proba(row)
    row.indices[1], row.data[1] = 3, np.nan
    with pytest.raises(ValueError, match="NaN at row 0, column 3"):
        model.predict_proba(row)

"""How columns are read from each library, and found again by name or label."""

import pickle

import dask.dataframe as dd
import narwhals as nw
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal

from fastlogreg import Encoder, LogisticRegression, LogisticRegressionCV
from fastlogreg.frames.readers.base_table import Kind
from fastlogreg.frames.readers.narwhals_table import NarwhalsTable
from fastlogreg.frames.readers.tables import read
from fastlogreg.messages import RowError

pytestmark = pytest.mark.filterwarnings("error")
LIBRARIES = [pd.DataFrame, pl.from_pandas, pa.table]


def labelled(labels, n=200):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(n, len(labels)))
    return pd.DataFrame(values, columns=labels), values.sum(axis=1) + rng.logistic(size=n) > 0


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table])
@pytest.mark.parametrize("repeats", [1, 700])
def test_the_general_reader_and_the_faster_ones_read_the_same(make, repeats):
    data = {"x": [1.5, None, 3.0] * repeats, "n": [1, 2, 3] * repeats, "t": ["b", None, "a"] * repeats}
    frame = make(data)
    for table in NarwhalsTable(frame, list(data)), read(frame), read(nw.from_native(frame)):
        assert table.kinds([0, 1, 2]) == [Kind.NUMBER, Kind.NUMBER, Kind.TEXT]
        for block in table.numbers([1, 0]), *table.row_chunks([1, 0]):
            assert_array_equal(block, [[1, 1.5], [2, np.nan], [3, 3]] * repeats)
        codes, values = table.factorize(2)
        assert [values[code] for code in codes] == data["t"]
        assert list(next(iter(table.rows([2, 0])))) == ["b", 1.5]


@pytest.mark.parametrize("value_type", [pa.string(), pa.string_view()])
@pytest.mark.parametrize("convert", [pa.table, lambda table: table.to_pandas(types_mapper=pd.ArrowDtype)])
def test_arrow_chunks_may_each_have_a_full_dictionary(value_type, convert):
    indices = pa.array([*range(101), None], pa.int8())
    dictionaries = [[*(f"s{k:03}" for k in range(start, start + 100)), None] for start in (0, 90)]
    chunks = [pa.DictionaryArray.from_arrays(indices, pa.array(d, value_type)) for d in dictionaries]
    matrix = Encoder().fit_transform(convert(pa.table({"c": pa.chunked_array(chunks)})))
    assert matrix.indices.tolist() == [*range(100), 190, 190, *range(90, 190), 190, 190]


@pytest.mark.parametrize("n_rows", [2, 40])
def test_pandas_na_in_an_array_is_a_missing_value(n_rows):
    array = np.array([[1.0, "a"], [pd.NA, pd.NA]] * (n_rows // 2), object)
    encoder = Encoder(missing="indicator")
    assert_array_equal(encoder.fit_transform(array)[:2], [[1, 0, 1, 0], [1, 1, 0, 1]])
    assert encoder.transform_for_scoring(array, np.array([[1.0, 2, 4, 8]]))[0][:2][:, 0].tolist() == [5, 11]
    assert array[1, 0] is pd.NA


def test_the_allow_nan_tag_follows_the_encoder():
    for kind in LogisticRegression, LogisticRegressionCV:
        for encoder, allowed in (None, False), (Encoder(), False), (Encoder(missing="indicator"), True):
            assert kind(encoder=encoder).__sklearn_tags__().input_tags.allow_nan is allowed


def test_a_wide_result_can_be_a_data_frame():
    frame = pd.DataFrame({"t": [f"l{k:02}" for k in range(40)] * 2})
    expected = np.tile(np.eye(40), (2, 1))
    assert_array_equal(Encoder().set_output(transform="polars").fit_transform(frame), expected)
    with sklearn.config_context(transform_output="pandas"):
        assert_array_equal(Encoder().fit(frame).transform(frame), expected)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_errors_carry_the_row(bad):
    with pytest.raises(RowError, match="'x'.*first at row 2") as caught:
        Encoder().fit_transform(pd.DataFrame({"x": [1, 2, bad]}))
    assert pickle.loads(pickle.dumps(caught.value)).row == 2


@pytest.mark.parametrize("convert", LIBRARIES)
@pytest.mark.parametrize("n_rows", [1, 200])
def test_a_missing_number_that_training_lacked_follows_unknown(convert, n_rows):
    X, y = labelled(["a", "b"])
    X.loc[5, "b"] = np.nan
    model = LogisticRegression(encoder=Encoder(missing="indicator")).fit(X, y)
    model.predict(convert(X[:n_rows].assign(b=np.nan)))
    broken = convert(X[:n_rows].assign(a=np.nan))
    expected = model.predict_proba(X[:n_rows].assign(a=X.a.mean()))
    with pytest.warns(UserWarning, match=f"training mean. Column 'a' has {n_rows}\\.") as caught:
        assert_allclose(model.predict_proba(broken), expected)
    assert len(caught) == 1
    model.encoder_.unknown = "ignore"
    assert_allclose(model.predict_proba(broken), expected)
    model.encoder_.unknown = "error"
    with pytest.raises(ValueError, match="had none in training. Column 'a'"):
        model.predict_proba(broken)


@pytest.mark.parametrize("convert", LIBRARIES)
def test_names_that_a_model_never_saw_draw_a_warning(convert):
    X, y = labelled(["a", "b"])
    model = LogisticRegression().fit(X.to_numpy(), y)
    message = "X has feature names, but LogisticRegression was fitted without feature names"
    with pytest.warns(UserWarning, match=message):
        assert_allclose(model.predict_proba(convert(X)), model.predict_proba(X.to_numpy()))
    with pytest.warns(UserWarning, match=message):
        model.partial_fit(convert(X), y)
    model.predict(pd.DataFrame(X.to_numpy()))


def test_integer_labels_are_matched_like_names():
    X, y = labelled([1, 2, 3])
    model = LogisticRegression().fit(X, y)
    expected = model.predict_proba(X.to_numpy())
    for same in X[[3, 1, 2]], X.rename(columns=float), pd.concat([X[1].rename(9) * 2, X], axis=1):
        assert_allclose(model.predict_proba(same), expected)
    with pytest.raises(ValueError, match=r"lacks the training column\(s\) 1\."):
        model.predict(X.set_axis([2, 3, 4], axis=1))
    with pytest.raises(ValueError, match="repeats a column label"):
        model.predict(X[[1, 1, 2, 3]])
    with pytest.warns(UserWarning, match=r"column\(s\) 3\. Its columns are taken in order"):
        assert_allclose(model.predict_proba(pd.DataFrame(X.to_numpy())), expected)


def test_batches_remember_their_labels():
    X, y = labelled([0, 1, 2])
    model = LogisticRegression().fit_batches(lambda: [(X[:90], y[:90]), (X[90:], y[90:])])
    assert_allclose(model.predict_proba(X[[2, 0, 1]]), model.predict_proba(X.to_numpy()))
    with pytest.raises(ValueError, match="X has 4 features"):
        model.predict(labelled([0, 1, 2, 3])[0])


@pytest.mark.parametrize("container", [dict, pd.Series])
@pytest.mark.parametrize("labels", [[2, 0, 1], [2019, 2020, 2021], [1.0, 2.0, 3.0]])
def test_integer_labels_in_penalty_factors_and_bounds(container, labels):
    X, y = labelled(labels)
    first, second, _ = labels
    model = LogisticRegression(
        C=0.01, penalty_factor=container({first: 0}), bounds=container({second: (None, -1)})
    )
    expected = LogisticRegression(C=0.01, penalty_factor=[0, 1, 1], bounds=(None, [None, -1, None]))
    assert_allclose(model.fit(X, y).coef_, expected.fit(X.to_numpy(), y).coef_)


def test_negative_labels_can_be_summarised_in_parts():
    X, y = labelled([-1, 1])
    model = LogisticRegression(None).fit(X, y)
    assert_allclose(model.summary(dd.from_pandas(X, npartitions=2), y).std_err, model.summary(X, y).std_err)


def test_labels_and_positions_cannot_be_mixed():
    with pytest.raises(ValueError, match="penalty_factor names 0"):
        LogisticRegression(penalty_factor={0: 0, 1: 0}).fit(*labelled([1, 2, 3]))


@pytest.mark.parametrize(("labels", "key"), [([1, 0], 1), ([2019, 2020], 2019), ([2019, 2020], 0)])
def test_integer_labels_in_the_encoders_parameters(labels, key):
    X, y = labelled(labels)
    X[labels[0]] = np.arange(len(X)) % 3
    model = LogisticRegressionCV(Cs=2, cv=2, encoder=Encoder(categorical=[key], reference={key: 1})).fit(X, y)
    assert model.coef_names_.tolist() == ["x0=0", "x0=2", "x1"]
    assert list(model.encoder_.reference_names()) == ["x0=1"]

import datetime
import json
import pickle
import subprocess
import sys
import tracemalloc
import warnings
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.compose import ColumnTransformer
from sklearn.exceptions import NotFittedError
from sklearn.preprocessing import OneHotEncoder
from sklearn.utils.estimator_checks import check_estimator

from fastlogreg.frames.encoder import Encoder
from fastlogreg.inputs.containers import is_frame

pytestmark = pytest.mark.filterwarnings("error")


def margins_of(encoder, frame, coef):
    matrix, coef = encoder.transform_for_scoring(frame, coef)
    return matrix[:] if coef is None else matrix @ coef.T


def text_as(dtype):
    def make(data):
        frame = pd.DataFrame(data)
        return frame.astype({name: dtype for name in frame if isinstance(data[name][0], str)})

    return make


def arrow_chunks(data):
    """Two chunks, each with a dictionary of its own."""
    table = pa.table(data)
    parts = table.slice(0, len(table) // 2), table.slice(len(table) // 2)
    return pa.concat_tables(
        pa.table([c.dictionary_encode() if c.type == "string" else c for c in part], table.column_names)
        for part in parts
    )


LIBRARIES = {
    "pandas": pd.DataFrame,
    "pandas-object": lambda data: pd.DataFrame(data, dtype=object),
    "pandas-category": text_as("category"),
    "pandas-nullable": lambda data: pd.DataFrame(data).convert_dtypes(),
    "pandas-arrow": lambda data: arrow_chunks(data).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.DataFrame,
    "polars-categorical": lambda data: pl.DataFrame(data).cast({pl.String: pl.Categorical}),
    "arrow": pa.table,
    "arrow-batch": pa.record_batch,
    "arrow-dictionary": arrow_chunks,
    "arrow-from-polars": lambda data: pa.table(pl.DataFrame(data)),
}


@pytest.fixture(params=LIBRARIES)
def make(request):
    return LIBRARIES[request.param]


def dense(matrix):
    return matrix.toarray() if sp.issparse(matrix) else matrix


def people(n_towns, n=400, seed=0):
    rng = np.random.default_rng(seed)
    return {
        "age": rng.normal(40, 10, n).tolist(),
        "town": [f"t{k:03}" for k in rng.integers(0, n_towns, n)],
        "kids": rng.integers(0, 3, n).tolist(),
        "shop": rng.choice([7, 20, 100], n).tolist(),
        "owner": (rng.random(n) < 0.5).tolist(),
    }


SMALL = {"x": [1.0, 2.0, 3.0, 6.0], "job": ["b", "a", "b", None]}


@pytest.mark.parametrize("n_towns", [3, 60])
def test_matches_one_hot_encoder(make, n_towns):
    data = people(n_towns)
    steps = [(c, OneHotEncoder() if c in ("town", "shop") else "passthrough", [c]) for c in data]
    expected = dense(ColumnTransformer(steps).fit_transform(pd.DataFrame(data))).astype(float)
    encoder = Encoder(categorical=["shop"])
    matrix = encoder.fit_transform(make(data))
    assert_array_equal(dense(matrix), expected)
    assert sp.issparse(matrix) == (n_towns == 60)
    shuffled = make({"extra": data["age"]} | dict(reversed(data.items())))
    assert_array_equal(dense(encoder.transform(shuffled)), expected)
    coef = np.random.default_rng(1).normal(size=(3, expected.shape[1]))
    assert_allclose(margins_of(encoder, shuffled, coef), expected @ coef.T)
    assert_allclose(margins_of(encoder, shuffled[:2], coef), expected[:2] @ coef.T)
    assert encoder.transform(shuffled[:0]).shape == (0, expected.shape[1])


def test_names_and_missing_values(make):
    data = {"x": [1.0, None, 5.0], "job": ["b", None, "a"], "id": [3, None, 10], "ok": [True, None, False]}
    encoder = Encoder(categorical=["id"], missing="indicator")
    matrix = encoder.fit_transform(make(data))
    assert encoder.get_feature_names_out().tolist() == [
        *["x", "x=<missing>", "job=a", "job=b", "job=<missing>"],
        *["id=3", "id=10", "id=<missing>", "ok", "ok=<missing>"],
    ]
    assert_array_equal(matrix[1], [3, 1, 0, 0, 1, 0, 0, 1, 0.5, 1])
    assert encoder.source_.tolist() == [0, 0, 1, 1, 1, 2, 2, 2, 3, 3]
    assert np.flatnonzero(~encoder.is_level_).tolist() == [0, 8]
    coef = np.arange(10.0)[None]
    for repeats in (1, 20):
        many = make({name: column * repeats for name, column in data.items()})
        assert_allclose(margins_of(encoder, many, coef)[:3], matrix @ coef.T)
    assert_array_equal(encoder.transform(make(dict.fromkeys(data, [None]))), matrix[[1]])


@pytest.mark.parametrize("rows", [1, 40])
def test_bad_values_name_the_column(make, rows):
    encoder = Encoder().fit(make(SMALL))
    coef = np.ones((1, 4))
    for x, job, message in [
        (None, "a", r"'x' has .* missing.*row 0.*missing=\"indicator\""),
        (np.inf, "a", "'x' contains infinity"),
        ("3", "a", "'x' held numbers"),
        (datetime.date(2020, 1, 1), "a", "'x' holds dates"),
        (1.0, datetime.datetime(2020, 1, 1), "'job' holds dates"),
    ]:
        frame = make({"x": [x] * rows, "job": [job] * rows})
        with pytest.raises(ValueError, match=message):
            margins_of(encoder, frame, coef)
    with pytest.raises(ValueError, match="lacks.*'job'"):
        margins_of(encoder, make({"x": [1.0] * rows}), coef)


@pytest.mark.parametrize("n_towns", [3, 60, 200])
@pytest.mark.parametrize("rows", [2, 40])
def test_unseen_level_is_the_weighted_average_whatever_the_reference(n_towns, rows):
    train = pd.DataFrame(people(n_towns, 2000))[["age", "town"]]
    weights = np.random.default_rng(0).random(len(train))
    effect = {town: np.sin(k) for k, town in enumerate(sorted(set(train.town)))}
    expected = [np.average(train.town.map(effect), weights=weights), effect["t001"]] * (rows // 2)
    test = pd.DataFrame({"age": 0.0, "town": ["new", "t001"] * (rows // 2)})
    for reference in "t000", "t001":
        encoder = Encoder(reference={"town": reference}).fit(train, sample_weight=weights)
        coef = np.array([[0] + [e - effect[reference] for town, e in effect.items() if town != reference]])
        with pytest.warns(UserWarning, match=f"'town' has 1 in {rows // 2} row.*'new'") as caught:
            assert_allclose(margins_of(encoder, test, coef)[:, 0] + effect[reference], expected)
        assert len(caught) == 1
        matrix = encoder.set_params(unknown="ignore").transform(test)
        if n_towns == 200:
            assert matrix[[0]].nnz == 0
        else:
            assert_allclose(matrix @ coef[0] + effect[reference], expected)
        with pytest.raises(ValueError, match="not seen in training.*'town'"):
            margins_of(encoder.set_params(unknown="error"), test, coef)


def test_sparse_output_is_canonical():
    encoder = Encoder(categorical=["shop"], unknown="ignore")
    train = encoder.learn_transform(pd.DataFrame(people(60, 20_000)), drop_reference=True)
    for matrix in train, encoder.transform(pd.DataFrame(people(90))):
        fresh = sp.csr_array((matrix.data, matrix.indices, matrix.indptr), shape=matrix.shape)
        fresh.check_format(full_check=True)
        assert fresh.has_canonical_format and fresh.data.all()


def test_many_unseen_levels_take_little_memory():
    encoder = Encoder(categorical=["id"], unknown="ignore").fit(pd.DataFrame({"id": np.arange(5000)}))
    strangers = pd.DataFrame({"id": np.arange(5000, 10_000)})
    tracemalloc.start()
    encoder.transform(strangers)
    margins = margins_of(encoder, strangers, np.arange(5000.0)[None])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5e6
    assert_allclose(margins, 2499.5)


def test_reference_and_rare_levels():
    frame = pd.DataFrame({"c": list("aabbbcd")})

    def names(encoder, weights=None):
        encoder.learn_transform(frame, weights, drop_reference=True)
        return encoder.get_feature_names_out().tolist()

    assert names(Encoder()) == ["c=b", "c=c", "c=d"]
    assert names(Encoder(), [0, 0, 1, 1, 1, 9, 0]) == ["c=c"]
    assert names(Encoder(min_frequency=2)) == names(Encoder(min_frequency=0.2)) == ["c=b", "c=<rare>"]
    assert names(Encoder(min_frequency=3)) == ["c=<rare>"]
    assert names(Encoder(min_frequency=9)) == []
    assert_array_equal(Encoder(min_frequency=2).fit_transform(frame)[:, 2], [0, 0, 0, 0, 0, 1, 1])


def test_rows_of_zero_weight_teach_nothing():
    frame = pd.DataFrame({"x": [1.0, 4.0, 100.0, np.nan], "c": list("abzz")})
    encoder = Encoder(missing="indicator")
    matrix = encoder.learn_transform(frame, np.array([2.0, 1, 0, 0]))
    assert encoder.get_feature_names_out().tolist() == ["x", "c=a", "c=b"]
    assert_allclose(matrix[3], [2, 2 / 3, 1 / 3])


def test_batches_give_the_same_encoding():
    whole = pd.DataFrame({"x": [1.0, np.nan, 2, 4, 8], "c": [None, None, "b", "a", "b"]})
    weights = np.array([1.0, 2, 1, 4, 1])
    batches = [
        pd.DataFrame({"x": pd.Series([], dtype="category"), "c": []}),
        whole[:2].assign(c=np.nan),
        pl.from_pandas(whole[2:4][["c", "x"]]),
        whole[4:],
    ]
    encoder = Encoder(missing="indicator")
    expected = (
        clone(encoder)
        .fit_statistics(encoder.column_statistics(whole, weights), drop_reference=True)
        .to_state()
    )
    first, *others = (
        encoder.column_statistics(*pair) for pair in zip(batches, np.split(weights, [0, 2, 4]), strict=True)
    )
    assert encoder.fit_statistics(sum(others, first), drop_reference=True).to_state() == expected
    a, b = (
        pickle.loads(pickle.dumps(encoder.column_statistics(whole[s], weights[s])))
        for s in (slice(3), slice(3, 5))
    )
    assert clone(encoder).fit_statistics(b + a, True).to_state() == expected
    with pytest.raises(ValueError, match="same columns.*'c'"):
        encoder.column_statistics(whole) + encoder.column_statistics(whole[["x"]])
    with pytest.raises(ValueError, match="'c' holds numbers in some"):
        encoder.column_statistics(whole) + encoder.column_statistics(whole.assign(c=1))
    with pytest.raises(ValueError, match="no rows"):
        encoder.fit(whole[:0])


def test_state_and_pickle_keep_values_and_types():
    frame = pd.DataFrame(
        {
            "mixed": [1, "1", 2.5, None],
            "big": [2**62, 2**62 + 1, 0, 0],
            "flag": [True, False, True, True],
            "band": pd.cut([1, 2, 8, 9], 2),
            "price": [Decimal("0.1"), None, Decimal(2), Decimal(3)],
        }
    )
    encoder = Encoder(["mixed", "big", "flag"], missing="indicator", reference={"big": np.int64(0)})
    matrix = encoder.fit_transform(frame)
    assert matrix.shape == (4, 4 + 2 + 2 + 2 + 2)
    state = json.loads(json.dumps(encoder.to_state(), allow_nan=False))
    for copy in Encoder.from_state(state), pickle.loads(pickle.dumps(encoder)):
        assert repr(copy.to_state()) == repr(encoder.to_state())
        assert copy.get_params() == encoder.get_params()
        assert_array_equal(copy.transform(frame), matrix)
    assert Encoder.from_state(Encoder(min_frequency=3).to_state()).min_frequency == 3


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_float_block_is_neither_copied_nor_changed(dtype):
    array = np.ones((50, 3), dtype)
    frame = pd.DataFrame(array, columns=list("abc"), copy=False)
    assert np.shares_memory(Encoder().fit_transform(frame), array)
    encoder = Encoder(missing="indicator").fit(frame)
    array[0, 0] = np.nan
    with pytest.warns(UserWarning, match="Column 'a' has 1"):
        assert encoder.transform(frame)[0, 0] == 1 and np.isnan(array[0, 0])


def test_sparse_pandas_columns():
    dummies = pd.get_dummies(pd.Series(list("aab")), sparse=True)
    assert_array_equal(Encoder().fit_transform(dummies), [[1, 0], [1, 0], [0, 1]])
    column = pd.arrays.SparseArray(np.zeros(10**6), fill_value=0)
    with pytest.raises(ValueError, match="300 sparse columns"):
        Encoder().fit(pd.DataFrame(dict.fromkeys(range(300), column)))


def test_columns_without_names_are_positional():
    frame = pd.DataFrame([[1.5, 7, "a"], [2.5, 9, "b"]], columns=[5, 3, 0])
    encoder = Encoder().fit(pd.DataFrame(SMALL)).set_params(categorical=[1])
    matrix = encoder.fit_transform(frame)
    assert not hasattr(encoder, "feature_names_in_")
    assert encoder.get_feature_names_out().tolist() == ["x0", "x1=7", "x1=9", "x2=a", "x2=b"]
    assert_array_equal(encoder.transform(frame.to_numpy()), matrix)
    with pytest.warns(UserWarning, match="fitted without feature names"):
        assert_array_equal(encoder.transform(frame.rename(columns=str)), matrix)
    with pytest.raises(ValueError, match="X has 2 features"):
        encoder.transform(frame[[5, 3]].to_numpy())
    with pytest.raises(ValueError, match=r"lacks the training column\(s\) 0"):
        encoder.transform(frame[[5, 3]])


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([f"user-{i}" for i in range(100)], "nearly all distinct"),
        (["2020-01-31 10:00", "1/2/2021"] * 50, "look like dates"),
        ([str(i / 4) for i in range(20)] * 5 + ["?"], "look like numbers"),
    ],
)
def test_suspicious_strings_warn_unless_confirmed(values, message):
    frame = pl.DataFrame({"c": values})
    with pytest.warns(UserWarning, match=f"'c'.*{message}"):
        Encoder().fit(frame)
    with warnings.catch_warnings(action="error"):
        Encoder(categorical=["c"]).fit(frame)


@pytest.mark.parametrize(
    ("params", "frame", "message"),
    [
        ({"missing": "mean"}, SMALL, "missing must be one of"),
        ({"min_frequency": 0}, SMALL, "min_frequency"),
        ({"categorical": "job"}, SMALL, "list of columns"),
        ({"categorical": ["jb"]}, SMALL, "categorical names 'jb'"),
        ({"reference": {"x": 1}}, SMALL, "reference names 'x'"),
        ({"reference": {"job": "z"}}, SMALL, "'z' is not a level of column 'job'"),
        ({}, {"x": [1.0, np.nan]}, "'x' has 1 missing"),
        ({}, {"x": [[1], [2]]}, "'x' holds values"),
        ({}, {"x": [1j, 2j]}, "'x' holds values"),
        ({}, {"x": pd.to_timedelta([1, 2])}, "'x' holds dates"),
        ({}, {"x": [1], 0: [2]}, "mixes string column names"),
        ({}, pd.DataFrame([[1, 2]], columns=["a", "a"]), "repeats 'a'"),
        ({}, {"x": []}, "no rows"),
        ({}, {}, "no columns"),
    ],
)
def test_a_refused_fit_leaves_the_encoder_as_it_was(params, frame, message):
    encoder = Encoder().fit(pd.DataFrame({"old": [1.0]})).set_params(**params)
    for method in encoder.fit, encoder.fit_transform:
        with pytest.raises(ValueError, match=message):
            method(pd.DataFrame(frame))
        assert encoder.get_feature_names_out().tolist() == ["old"]


def test_is_a_scikit_learn_transformer():
    frame = pd.DataFrame(SMALL, index=[9, 8, 7, 6])
    encoder = Encoder().set_output(transform="pandas")
    out = encoder.fit_transform(frame)
    assert out.columns.tolist() == ["x", "job=a", "job=b", "job=<missing>"] and out.index.equals(frame.index)
    assert isinstance(encoder.encode(frame), np.ndarray)
    with pytest.raises(NotFittedError):
        clone(encoder).transform(frame)


def test_passes_scikit_learns_checks():
    check_estimator(Encoder(), on_skip=None)


def test_is_frame():
    assert all(is_frame(make(SMALL)) for make in LIBRARIES.values())
    assert not any(map(is_frame, [[[1]], pd.Series([1]), pl.LazyFrame(SMALL)]))
    code = (
        "import sys, numpy, scipy.sparse as sp; from fastlogreg.inputs.containers import is_frame\n"
        "sys.modules['narwhals.dependencies'] = sys.modules['pandas'] = None\n"
        "assert not is_frame(numpy.eye(2)) and not is_frame(sp.eye(2))"
    )
    subprocess.run([sys.executable, "-c", code], check=True)

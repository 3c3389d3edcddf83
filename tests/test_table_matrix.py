"""Frames are read where they lie, in any mix of dtypes and chunks, by one set of kernels."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

from bench import measure
from fastlogreg import Encoder, LogisticRegression, LogisticRegressionCV, kernels
from fastlogreg.design.encoded_table import EncodedTable
from fastlogreg.frames import columns
from fastlogreg.out_of_core import sampling
from tests.exact import Objective, gap
from tests.promise import quiet_fit
from tests.tables import make_frame, one_hot

DTYPES = ["f8", "f4", "f2", "i8", "i4", "i2", "i1", "u8", "u4", "u2", "u1", "bool"]
TOCSR = EncodedTable.tocsr
EDGES = [0, 1, 1, 700, 703, 2999, 5000]


def in_chunks(frame):
    table = pa.table(frame)
    return pa.concat_tables(table[first:stop] for first, stop in zip(EDGES, EDGES[1:], strict=False))


def as_text(frame):
    return frame.astype(dict.fromkeys(frame.select_dtypes("category"), "str"))


LIBRARIES = {
    "pandas": lambda frame: frame,
    "pandas, reversed": lambda frame: frame[::-1].copy()[::-1],
    "pandas, nullable": lambda frame: (
        frame.drop(columns="f2").convert_dtypes().assign(f2=frame["f2"])[list(frame)]
    ),
    "pandas on Arrow": lambda frame: in_chunks(frame).to_pandas(types_mapper=pd.ArrowDtype),
    "pandas, text": as_text,
    "Arrow": in_chunks,
    "Arrow, text": lambda frame: in_chunks(as_text(frame)),
    "Polars": lambda frame: pl.from_arrow(in_chunks(frame), rechunk=False),
    "Polars, text": lambda frame: pl.from_arrow(in_chunks(as_text(frame)), rechunk=False),
    "Polars, enum": lambda frame: pl.from_pandas(frame).cast(
        {"f1": pl.Enum(list(frame["f1"].cat.categories))}
    ),
}


@pytest.fixture(autouse=True)
def in_place(monkeypatch, compiled):
    """Treat every table as large, and forbid its copy as CSR or as an array."""
    monkeypatch.setattr(columns, "_MOST_COPIED_CELLS", 0)
    monkeypatch.setattr(EncodedTable, "tocsr", None)
    monkeypatch.setattr(EncodedTable, "toarray", None)


def every_dtype(n_classes=2):
    frame, y = make_frame(5000, (3, 90), n_classes=n_classes)
    random = np.random.default_rng(1)
    for dtype in DTYPES:
        low, high = {"b": (0, 2), "u": (0, 250)}.get(dtype[0], (-100, 100))
        frame[dtype] = (random.integers(low, high, 5000) / (8 if dtype[0] == "f" else 1)).astype(dtype)
    return frame, y


@pytest.mark.parametrize("library", LIBRARIES)
def test_every_dtype_and_chunking_reaches_the_optimum(library):
    frame, y = every_dtype()
    assert gap(quiet_fit(LIBRARIES[library](frame), y), one_hot(frame), y) <= 1e-8


@pytest.mark.parametrize("library", ["pandas, text", "Arrow, text", "Polars", "Polars, text"])
def test_columns_that_are_coded_side_by_side_keep_their_own_levels(library):
    frame, y = make_frame(300_000, (3, 10, 90))
    frame.loc[::11, "f1"] = np.nan
    own = as_text(frame) if "text" in library else frame
    X = {"pandas": pd.DataFrame, "Arrow": pa.table, "Polars": pl.from_pandas}[library.split(",")[0]](own)
    found, expected = quiet_fit(X, y, n_jobs=2), quiet_fit(frame, y)
    assert list(found.coef_names_) == list(expected.coef_names_)
    assert_allclose(found.coef_, expected.coef_, atol=1e-6)


@pytest.mark.parametrize("library", LIBRARIES)
def test_missing_values_are_filled_and_flagged_in_place(library):
    frame, y = every_dtype()
    frame.loc[::7, ["x1", "f4", "f1"]] = np.nan
    model = quiet_fit(LIBRARIES[library](frame), y, encoder=Encoder(missing="indicator"))
    by_hand = frame.assign(f1=frame["f1"].cat.add_categories("z").fillna("z"))
    for name in ("x1", "f4"):
        by_hand[name] = frame[name].astype(float).fillna(frame[name].astype(float).mean())
        by_hand.insert(list(by_hand).index(name) + 1, f"{name} flag", frame[name].isna())
    assert gap(model, one_hot(by_hand), y) <= 1e-8


def test_the_mix_of_types_compiles_nothing_new():
    frame, y = every_dtype()
    quiet_fit(frame[["x0", "f1"]], y)

    def signatures():
        return [
            len(kernel.dispatcher.signatures)
            for kernel in (kernels.passes.evaluate, kernels.gram.outer_products)
        ]

    before = signatures()
    for subset in (["u1", "bool"], ["f2", "i8", "f0"], ["f1"], list(frame)):
        quiet_fit(in_chunks(frame[subset]), y)
    assert signatures() == before


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("source", ["batches", "dask"])
@pytest.mark.parametrize("parameters", [{}, {"l1_ratio": 1}, {"C": np.inf}])
def test_batches_and_dask_use_the_table(source, n_classes, parameters, monkeypatch):
    monkeypatch.setattr(sampling, "USUAL_BYTES", 2**12)
    monkeypatch.setattr(sampling, "ROWS_PER_COEFFICIENT", 1)
    frame, y = make_frame(9000, (3, 70), n_classes=n_classes, spread=0.2)
    model = LogisticRegression(**parameters)
    if source == "dask":
        parts = dd.from_pandas(frame.assign(y=y), npartitions=3)
        model.fit(parts.drop(columns="y"), parts["y"])
    else:
        model.fit_batches(
            lambda: ((as_text(frame[i : i + 999]), y[i : i + 999]) for i in range(0, 9000, 999))
        )
    assert model.converged_
    assert gap(model, one_hot(frame, "C" in parameters), y) <= 1e-6


@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_cross_validation_equals_that_of_the_matrix(l1_ratio):
    frame, y = make_frame(6000, (3, 70))
    of_frame, of_matrix = (
        LogisticRegressionCV(Cs=[0.01, 0.1, 1], cv=3, l1_ratios=[l1_ratio], tol=1e-7).fit(X, y)
        for X in (as_text(frame), one_hot(frame))
    )
    assert_allclose(of_frame.scores_, of_matrix.scores_, rtol=1e-4)


def peak_bytes(function):
    function()  # which may compile
    return measure.peak_bytes(function)[0]


def test_a_frame_takes_little_memory_beside_itself():
    frame, y = make_frame(500_000, (3, 10, 100), n_numbers=5)
    frame["count"] = np.arange(len(y)) % 7
    assert peak_bytes(lambda: quiet_fit(frame, y)) <= 64 * len(y)


def test_dummies_are_not_copied():
    frame, y = make_frame(50_000, (100, 100), n_numbers=0)
    dummies = pd.get_dummies(frame)
    assert peak_bytes(lambda: quiet_fit(dummies, y)) <= dummies.size


@pytest.mark.parametrize(("order", "n_classes"), [("C", 2), ("F", 3)])
def test_a_float16_memory_map_is_read_in_place(order, n_classes, tmp_path):
    random = np.random.default_rng(0)
    X = np.memmap(tmp_path / "X", np.float16, "w+", shape=(100_000, 61), order=order)
    X[:] = random.standard_normal(X.shape)
    X[::9, 0] = 3e-7  # which is subnormal
    y = (X[:, :n_classes] + random.gumbel(size=(len(X), n_classes))).argmax(axis=1)
    assert peak_bytes(lambda: quiet_fit(X, y).predict(X)) <= X.nbytes
    model = quiet_fit(X, y)
    assert_allclose(
        model.decision_function(X).reshape(len(y), -1),
        X.astype(float) @ model.coef_.T + model.intercept_,
        atol=1e-12,
    )
    reference = Objective(model, X.astype(float), y)
    coef = reference.coef_of(model)
    assert reference.value(coef) / reference.value(reference.polish(coef, 2)) - 1 <= 1e-6
    assert_allclose(LogisticRegression().fit_batches(lambda: [(X, y)]).coef_, model.coef_, atol=1e-3)
    X[77, 5] = np.inf
    with pytest.raises(ValueError, match="infinity at row 77, column 5"):
        quiet_fit(X, y)


def test_rows_are_taken_from_chunks_in_any_order(monkeypatch):
    monkeypatch.setattr(EncodedTable, "tocsr", TOCSR)  # which clusters need for a few rows at a time
    frame, y = every_dtype()
    frame.loc[::7, "x1"] = np.nan
    groups = np.random.default_rng(0).integers(0, 50, len(y))
    model = quiet_fit(frame, y, penalty=None, encoder=Encoder(missing="indicator"))
    whole, chunked = (model.summary(X, y, groups=groups) for X in (frame, in_chunks(frame)))
    assert_allclose(chunked.std_err, whole.std_err, rtol=1e-7)

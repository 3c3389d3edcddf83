"""Fits from batches and memory maps."""

import os
import pickle
import subprocess
import sys
import tracemalloc
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse as sp
from reference import make_data, optimum, reached
from scipy.special import expit

from fastlogreg import ConvergenceWarning, Encoder, LogisticRegression
from fastlogreg.objective.memory_loss import MemoryHessian
from fastlogreg.out_of_core import first_pass, sampling
from fastlogreg.out_of_core.partitioned import PartitionedLoss, gathered
from fastlogreg.solvers.methods import newton_cholesky


class Source:
    """Cuts rows into batches, and counts the passes."""

    def __init__(self, X, y, size=150, convert=lambda X: X, **keywords):
        self.X, self.y, self.size, self.convert, self.keywords, self.passes = X, y, size, convert, keywords, 0

    def __call__(self):
        self.passes += 1
        for start in range(0, len(self.y), self.size):
            rows = slice(start, start + self.size)
            yield self.convert(self.X[rows]), self.y[rows], {k: v[rows] for k, v in self.keywords.items()}


@pytest.fixture(params=["held", "streamed", "joined"])
def route(request, monkeypatch):
    """Sends a small source down the routes of larger ones too."""
    if request.param != "held":
        merge = first_pass.merge_first_passes
        monkeypatch.setattr(
            first_pass, "merge_first_passes", lambda *both: replace(merge(*both), has_every_row=False)
        )
    if request.param == "joined":
        monkeypatch.setattr(
            first_pass, "gathered", lambda n_outputs, _, parts: gathered(n_outputs, 30_000, parts)
        )


EVERY_ROUTE = pytest.mark.usefixtures("route")


def assert_same_fit(model, expected, atol=1e-5):
    assert model.converged_
    np.testing.assert_array_equal(model.classes_, expected.classes_)
    np.testing.assert_array_equal(model.coef_names_, expected.coef_names_)
    np.testing.assert_allclose(model.coef_, expected.coef_, atol=atol)
    np.testing.assert_allclose(model.intercept_, expected.intercept_, atol=atol)


@pytest.mark.parametrize("convert", [np.asarray, np.asfortranarray, sp.csc_array, pd.DataFrame])
@pytest.mark.parametrize("classes, l1_ratio", [(2, 0), (2, 1), (3, 0.5)])
@EVERY_ROUTE
def test_rows_sorted_by_class_reach_the_optimum(convert, classes, l1_ratio):
    X, y = make_data(900, classes=classes, density=0.6)
    order = np.argsort(-y)
    X, y, weights = X[order], y[order], np.random.default_rng(1).integers(0, 3, 900)
    source = Source(X, y, convert=convert, sample_weight=weights)
    model = LogisticRegression(C=0.1, l1_ratio=l1_ratio).fit_batches(source)
    assert reached(model, X, y, weights) == pytest.approx(optimum(X, y, 0.1, l1_ratio, weights), rel=1e-6)
    assert model.converged_ and model.n_passes_ == source.passes <= 8


@pytest.mark.parametrize(
    "parameters",
    [
        {"class_weight": "balanced", "standardize": True, "C": 0.01},
        {"class_weight": {0: 3}, "fit_intercept": False},
        {"bounds": (0, None), "penalty_factor": [0, 1, 2, 3, 4, 5]},
        {"penalty": None},
    ],
)
@EVERY_ROUTE
def test_options_with_offsets_and_trials_match_a_fit_in_memory(parameters):
    X, _ = make_data(700)
    rng = np.random.default_rng(2)
    keywords = {"offset": rng.normal(size=700), "trials": rng.integers(0, 6, 700)}
    y = rng.binomial(keywords["trials"], expit(X[:, 0] + keywords["offset"] - 1))
    X = X * [1, 10, 0.1, 1, 1, 1] + 3
    model = LogisticRegression(**parameters).fit_batches(Source(X, y, **keywords))
    assert_same_fit(model, LogisticRegression(**parameters).fit(X, y, **keywords))
    assert model.needs_offset_


@EVERY_ROUTE
def test_batches_may_differ_in_size_order_and_storage_on_every_pass():
    X, codes = make_data(600, classes=3, density=0.5)
    X, y, rng = (
        X.astype(np.float32).astype(float),
        np.array(["b", "ccc", "a"])[codes],
        np.random.default_rng(0),
    )

    def make_batches():
        order, buffer = rng.permutation(600), np.empty_like(X)
        yield np.empty((0, 6)), []
        for start, stop in pairwise([0, 1, *np.sort(rng.integers(1, 600, 90)), 600]):
            rows = order[start:stop]
            buffer[: len(rows)] = X[rows]
            convert = [np.asarray, sp.coo_array, np.float32][rng.integers(3)]
            yield convert(buffer[: len(rows)]), y[rows].tolist()

    assert_same_fit(LogisticRegression().fit_batches(make_batches), LogisticRegression().fit(X, y))


@pytest.mark.parametrize("library", [pd.DataFrame, pl.from_pandas, pa.RecordBatch.from_pandas])
@pytest.mark.parametrize("C", [1, np.inf])
@EVERY_ROUTE
def test_levels_and_gaps_may_come_late(library, C):
    X, y = make_data(1500, 2)
    town = "town " + np.sort(np.random.default_rng(0).integers(0, 40, 1500)).astype(str).astype(object)
    town[:300], X[1400::3, 1] = None, np.nan
    frame = pd.DataFrame({"a": X[:, 0], "town": town, "b": X[:, 1], "shop": np.arange(1500) // 7 % 3})

    def make_batches():
        yield library(frame[:300].assign(town=np.nan)), y[:300]  # as a CSV reader would type it
        yield library(frame[:0]), y[:0]
        yield library(frame[300:900]), y[300:900]
        yield library(frame[900:].iloc[:, ::-1]), y[900:]

    parameters = {"C": C, "encoder": Encoder(["shop"], min_frequency=28, missing="indicator")}
    model = LogisticRegression(**parameters).fit_batches(make_batches)
    assert_same_fit(model, LogisticRegression(**parameters).fit(frame, y))


@pytest.mark.parametrize("l1_ratio", [0, 0.5])
@EVERY_ROUTE
def test_too_many_coefficients_for_a_hessian(l1_ratio):
    X = sp.random_array((600, 5000), density=0.01, rng=0, format="csr")
    y = (X @ np.random.default_rng(0).normal(size=5000) > 0).astype(int)
    source = Source(X, y, 300)
    model = LogisticRegression(l1_ratio=l1_ratio).fit_batches(source)
    assert reached(model, X, y) == pytest.approx(optimum(X, y, 1, l1_ratio), rel=1e-6)
    assert model.converged_ and model.n_passes_ == source.passes


@pytest.mark.parametrize("parameters", [{}, {"l1_ratio": 1}, {"C": np.inf}])
def test_sorted_rows_rare_flags_and_raw_units_take_few_passes(parameters):
    rng, n = np.random.default_rng(3), 300_000
    X = np.c_[rng.standard_t(3, (n, 6)), rng.random((n, 12)) < np.geomspace(1e-4, 1e-2, 12)]
    y = (rng.random(n) < expit(X[:, :6].sum(axis=1) / 2 + X[:, 6:] @ np.tile([5, 3, 4], 4) - 5)).astype(int)
    order = np.lexsort((X[:, 0], y))
    X, y = X[order], y[order]
    X[:, 1] = 1.7e9 + 1e6 * X[:, 1]
    source = Source(X, y, 20_000)
    model = LogisticRegression(**parameters).fit_batches(source)
    expected = LogisticRegression(**parameters, tol=1e-8).fit(X, y)
    assert reached(model, X, y) == pytest.approx(reached(expected, X, y), rel=1e-6)
    assert model.converged_ and model.n_passes_ == source.passes <= 8


@pytest.mark.parametrize("classes, l1_ratio", [(2, 0), (2, 1), (3, 0)])
@pytest.mark.parametrize("always", [False, True])
def test_an_earlier_hessian_can_prove_the_gap(monkeypatch, classes, l1_ratio, always):
    X, y = make_data(300_000, 20, classes=classes)
    order, evaluate, brought = np.lexsort((X[:, 0], y)), PartitionedLoss.evaluate, []
    X, y = X[order], y[order]

    def recording(rows, coef, with_matrix):
        brought.append(with_matrix)
        return evaluate(rows, coef, with_matrix)

    monkeypatch.setattr(PartitionedLoss, "evaluate", recording)
    if always:  # even when the forecast is wrong
        monkeypatch.setattr(newton_cholesky, "FORECAST_MARGIN", 1e-300)
    model = LogisticRegression(l1_ratio=l1_ratio, tol=1e-12 if always else 1e-9)
    model.fit_batches(Source(X, y, 50_000))
    expected = LogisticRegression(l1_ratio=l1_ratio, tol=1e-12).fit(X, y)
    assert model.converged_ and model.n_passes_ == 1 + len(brought) and not all(brought)
    assert reached(model, X, y) == pytest.approx(reached(expected, X, y), rel=model.tol)


@pytest.mark.parametrize("n_rows, size, held", [(1000, 100, True), (1001, 1001, False), (4000, 100, False)])
def test_only_a_source_that_fits_in_the_sample_is_read_just_twice(monkeypatch, n_rows, size, held):
    monkeypatch.setattr(sampling, "USUAL_BYTES", 1000 * 8 * (6 + 4))
    X, y = make_data(n_rows)
    source = Source(X, y, size)
    model = LogisticRegression().fit_batches(source)
    assert reached(model, X, y) == pytest.approx(optimum(X, y, 1, 0), rel=1e-6)
    assert model.n_passes_ == source.passes and (source.passes == 2) == held


def test_small_batches_share_a_hessian(monkeypatch):
    monkeypatch.setattr(sampling, "USUAL_BYTES", 2**16)
    X, y = make_data(6000, 10, classes=20)
    matrix, calls = MemoryHessian.matrix, []
    monkeypatch.setattr(
        MemoryHessian, "matrix", lambda *given, **more: calls.append(1) or matrix(*given, **more)
    )
    source = Source(X, y, 50)
    model = LogisticRegression().fit_batches(source)
    assert 2 < source.passes <= 8 and len(calls) < 120
    assert reached(model, X, y) == pytest.approx(reached(LogisticRegression().fit(X, y), X, y), rel=1e-6)


@EVERY_ROUTE
def test_separation_is_named():
    X, y = make_data()
    X[:, 2] = (np.arange(400) % 9 == 0) & (y == 1)
    with pytest.warns(ConvergenceWarning, match=r"separation.*\['x2'\]"):
        LogisticRegression(penalty=None).fit_batches(Source(X, y))


def with_cell(X, row, value):
    X = X.astype(float)
    X[(row, 2)[: X.ndim]] = value
    return X


@pytest.mark.parametrize("convert", [np.asarray, sp.csr_array, pd.DataFrame])
@pytest.mark.parametrize(
    "change",
    [
        lambda X, y: (X[:-1], y[:-1]),
        lambda X, y: (with_cell(X, 333, np.nextafter(X[333, 2], 9)), y),
        lambda X, y: (X, np.roll(y, 1)),
        lambda X, y: (X[:, ::-1], y),
        lambda X, y: (X, y + 1),
    ],
)
@EVERY_ROUTE
def test_a_changed_source_is_refused(convert, change):
    X, y = make_data()
    versions = [(X, y), change(X, y)]
    model = LogisticRegression()
    with pytest.raises(ValueError, match="changed between passes"):
        model.fit_batches(lambda: Source(*versions.pop(0), convert=convert)())
    assert not hasattr(model, "coef_")


X0, Y0 = make_data()
FRAME = pd.DataFrame(with_cell(X0, 333, np.nan), columns=list("abcdef"))


@pytest.mark.parametrize(
    "source, message",
    [
        (lambda: [], "no rows"),
        (lambda: None, "must yield batches"),
        ([(X0, Y0)], "must be a function"),
        (lambda: [X0], r"batch 0.*must be \(X, y\)"),
        (lambda: [(X0, Y0, {"weights": Y0})], r"has \['weights'\]"),
        (lambda: [(X0, Y0), (X0, Y0[1:])], "batch 1.*400 rows, y has 399"),
        (lambda: [(X0, Y0), (X0[:, 1:], Y0)], "6 columns.*5 columns"),
        (lambda: [(X0, Y0, {"offset": Y0}), (X0, Y0)], "1 offset.*no offset"),
        (lambda: [(X0, Y0), (X0, Y0.astype(str))], "mixes labels"),
        (lambda: [(FRAME[:9], Y0[:9]), (FRAME[:9].drop(columns="e"), Y0[:9])], "only some have 'e'"),
        (Source(X0, 0 * Y0), "only one class"),
        (Source(X0, Y0, sample_weight=0 * Y0), "all zero"),
        (Source(with_cell(X0, 333, np.nan), Y0), "NaN at row 333, column 2"),
        (Source(with_cell(X0, 333, np.inf), Y0, convert=sp.csr_array), "infinity at row 333, column 2"),
        (Source(FRAME, Y0), "'c' has 1 missing.*at row 333"),
        (Source(X0, with_cell(Y0, 333, np.nan)), "y contains.*at row 333"),
        (Source(X0, Y0, sample_weight=with_cell(Y0, 333, -1)), "Negative.*at row 333"),
    ],
)
@EVERY_ROUTE
def test_bad_sources_are_refused(source, message):
    with pytest.raises(ValueError, match=message):
        LogisticRegression().fit_batches(source)


@EVERY_ROUTE
def test_a_spent_generator_is_refused():
    once = Source(X0, Y0)()
    with pytest.raises(ValueError, match="400 rows on the first pass and none on a later"):
        LogisticRegression().fit_batches(lambda: once)


def test_sgd_is_refused_before_anything_is_read():
    source = Source(X0, Y0)
    with pytest.raises(ValueError, match="not in memory. Got 'sgd'"):
        LogisticRegression(solver="sgd").fit_batches(source)
    assert source.passes == 0


@pytest.mark.parametrize("dtype, fortran_order", [(np.float64, False), (np.float32, True)])
def test_memory_maps_are_not_loaded(tmp_path, dtype, fortran_order):
    X, y = make_data(150_000, 120)
    X = X.astype(dtype, order="F" if fortran_order else "C")
    np.save(tmp_path / "X.npy", X)
    expected = LogisticRegression().fit(X, y)
    probabilities, mapped = expected.predict_proba(X), np.load(tmp_path / "X.npy", mmap_mode="r")
    tracemalloc.start()
    found = LogisticRegression().fit(mapped, y).predict_proba(mapped)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(found, probabilities)
    assert peak < X.nbytes / 4


CAPPED_FIT = """
import pickle, re, resource, sys
import pyarrow, pyarrow.parquet as pq
from fastlogreg import LogisticRegression

pyarrow.set_io_thread_count(1)  # the stack of each one that Arrow adds later would count against the cap

def batches(path, n_groups=None):
    with pq.ParquetFile(path) as file:
        for group in range(file.num_row_groups)[:n_groups]:
            table = file.read_row_group(group, use_threads=False)
            yield table.drop_columns("y"), table["y"]

path, cap = sys.argv[1], int(sys.argv[2])
LogisticRegression().fit_batches(lambda: batches(path, 4))  # loads the libraries and kernels
held = 1024 * int(re.search(r"VmData:\\s+(\\d+)", open("/proc/self/status").read())[1])
resource.setrlimit(resource.RLIMIT_DATA, (held + cap, held + cap))
sys.stdout.buffer.write(pickle.dumps(LogisticRegression().fit_batches(lambda: batches(path))))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the cap is Linux's RLIMIT_DATA")
def test_parquet_four_times_larger_than_the_memory_that_a_fit_may_add(tmp_path):
    X, y = make_data(850_000, 40)
    order, path, cap = np.argsort(X[:, 0]), tmp_path / "rows.parquet", 64 * 2**20
    X, y = X[order], y[order]
    table = pa.table({f"x{j}": column for j, column in enumerate(X.T)} | {"y": y})
    pq.write_table(table, path, row_group_size=10_000, compression="none", use_dictionary=False)
    assert path.stat().st_size > 4 * cap
    environment = os.environ | {"ARROW_DEFAULT_MEMORY_POOL": "system"}  # others reserve a gigabyte ahead
    command = [sys.executable, "-c", CAPPED_FIT, path, str(cap)]
    model = pickle.loads(subprocess.check_output(command, env=environment))
    assert model.converged_ and model.n_passes_ <= 8
    assert reached(model, X, y) == pytest.approx(reached(LogisticRegression().fit(X, y), X, y), rel=1e-6)

"""Fits and predictions of many classes, which keep no float64 for each row and class; and wide blocks."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from scipy.special import softmax

from fastlogreg import LogisticRegression, LogisticRegressionCV
from fastlogreg.objective.chunked_loss import ChunkedLoss
from fastlogreg.objective.memory_loss import MemoryLoss
from fastlogreg.objective.target import make_target
from tests.promise import draw_labels, optimal_fit, quiet_fit
from tests.reference import make_data


def clusters(n=900, p=10, classes=5):
    rng = np.random.default_rng(0)
    y = np.arange(n) % classes
    return (0.5 * rng.standard_normal((classes, p))[y] + rng.standard_normal((n, p))) / 3 + 5, y


@pytest.fixture(params=["kept", "recomputed"])
def chunked(request, monkeypatch, compiled):
    """Treat a few rows of a few classes as many, and as having too many coefficients for a Hessian."""
    monkeypatch.setattr("fastlogreg.objective.chunked_loss.MANY_CLASSES", 3)
    monkeypatch.setattr("fastlogreg.objective.chunked_loss.MOST_UNCHUNKED", 0)
    for limit in (
        "FEW_COEFFICIENTS",
        "HESSIAN_PASSES",
        "NONSMOOTH_FEW_COEFFICIENTS",
        "NONSMOOTH_HESSIAN_PASSES",
    ):
        monkeypatch.setattr(f"fastlogreg.solvers.plan.{limit}", 0)
    monkeypatch.setattr("fastlogreg.objective.chunked_loss.CHUNK_ENTRIES", 1)
    if request.param == "recomputed":
        monkeypatch.setattr("fastlogreg.objective.chunked_loss.MOST_KEPT", 0)


def peak_bytes(job):
    tracemalloc.start()
    try:
        job()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("storage", [np.ascontiguousarray, np.asfortranarray, sp.csr_array])
def test_the_chunked_hessian_is_the_ordinary_one(storage, chunked):
    X, y = clusters(700, 3, 40)
    rng = np.random.default_rng(1)
    weights = rng.random(700) * (np.arange(700) > 300)  # the first chunk has no weight
    target = make_target(y, weights, rng.standard_normal((40, 700)), 40)
    coef, direction = rng.standard_normal((2, 40, 4))
    loss = ChunkedLoss.of(storage(X), target, 40, True, 1)
    found = loss.evaluate(coef)
    rough = loss.rough.evaluate(coef)
    loss.evaluate(direction)  # which takes the memory of those two
    expected = MemoryLoss.of(storage(X), target, 40, True, 1).evaluate(coef)
    assert found.value == pytest.approx(expected.value, rel=1e-14)
    np.testing.assert_allclose(found.gradient, expected.gradient, atol=1e-11)
    np.testing.assert_allclose(rough.gradient, expected.gradient, atol=1e-4)
    for ask in (
        lambda hessian: hessian.product(direction),
        lambda hessian: hessian.rough_product(direction),
        lambda hessian: hessian.moments(),
        lambda hessian: hessian.matrix(),
        lambda hessian: hessian.largest_move(direction),
        lambda hessian: hessian.project(direction.reshape(1, -1))[0],
        lambda hessian: hessian.columns(np.array([1])).matrix(),
        lambda hessian: hessian.pooled(slice(None)).matrix(),
    ):
        wanted = ask(expected.hessian)
        np.testing.assert_allclose(ask(found.hessian), wanted, atol=1e-5 * np.max(np.abs(wanted)))


@pytest.mark.parametrize(
    "options",
    [{}, {"C": 300}, {"C": np.inf}, {"l1_ratio": 1.0}, {"bounds": (0, 1)}, {"solver": "cd"}],
    ids=str,
)
def test_chunked_fits_reach_the_optimum(options, chunked):
    optimal_fit(*clusters(), **options)


@pytest.mark.parametrize("scale", [1e-30, 1e7, 1e30])
def test_float32_steps_cost_no_accuracy_in_any_units(scale, chunked):
    X, y = clusters()
    X[:, 0] *= scale
    optimal_fit(X, y)


def test_chunked_sparse_fits_and_cross_validation(chunked):
    X, y = make_data(900, 20, 5, density=0.3)
    optimal_fit(sp.csr_array(X), y)
    model = LogisticRegressionCV(Cs=[1e-3, 1.0], cv=2).fit(X, y)
    np.testing.assert_allclose(model.coef_, quiet_fit(X, y).coef_, atol=0.02)


def test_a_fit_keeps_one_float32_for_each_row_and_class_and_none_from_a_memory_map(tmp_path):
    X, y = clusters(60_000, 12, 200)
    np.save(tmp_path / "X.npy", X)
    mapped = np.load(tmp_path / "X.npy", mmap_mode="r")
    model = LogisticRegression(n_jobs=1, C=0.01).fit(X[:25_000], y[:25_000])
    model.predict_top_k(X[:9000], 1), model.predict(X[:9000])  # now all is compiled
    n_cells = 200 * len(y)
    assert peak_bytes(lambda: model.fit(X, y)) < 6 * n_cells
    assert peak_bytes(lambda: model.fit(mapped, y)) < 2 * n_cells
    assert peak_bytes(lambda: model.predict(X)) < n_cells
    assert peak_bytes(lambda: model.predict_top_k(X, 3)) < 1.5 * n_cells


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr("fastlogreg.design.best_classes.TILE_MARGINS", 7000)


@pytest.mark.parametrize("storage", [np.asarray, sp.csr_array, sp.csc_matrix, sp.coo_array])
@pytest.mark.parametrize(("classes", "k"), [(2, 2), (70, 3), (70, 70)])
def test_the_best_classes_in_tiles(storage, classes, k, small_tiles):
    X, y = clusters(700, 4, classes)
    offset = np.random.default_rng(0).standard_normal((700, classes) if classes > 2 else 700)
    model = LogisticRegression().fit(X, y + 100, offset=offset)
    margins = X @ model.coef_.T + model.intercept_ + offset.reshape(700, -1)
    expected = softmax(margins if classes > 2 else np.c_[0 * margins, margins], axis=1)
    order = np.argsort(-expected, axis=1)[:, :k]
    labels, probabilities = model.predict_top_k(storage(X), k, offset=offset)
    assert (labels == order + 100).all()
    np.testing.assert_allclose(probabilities, np.take_along_axis(expected, order, axis=1))
    assert (model.predict(storage(X), offset=offset) == labels[:, 0]).all()


def test_tiles_of_a_frame_warn_once_and_errors_give_the_row(small_tiles):
    X, y = clusters(700, 2, 70)
    frame = pd.DataFrame({"x": X[:, 0], "kind": np.where(X[:, 1] > 5, "a", "b")})
    model = LogisticRegression().fit(frame, y)
    frame.loc[::50, "kind"] = "new"
    with pytest.warns(UserWarning, match="1 in 14 row") as caught:
        labels = model.predict(frame)
    assert len(caught) == 1
    encoded = model.encoder_.set_params(unknown="ignore").transform(frame)
    assert (labels == (encoded @ model.coef_.T + model.intercept_).argmax(axis=1)).all()
    model.fit(X, y)
    X[650, 1] = np.inf
    with pytest.raises(ValueError, match="infinity at row 650, column 1"):
        model.predict(X)
    for k in (0, 71, 2.0):
        with pytest.raises(ValueError, match="from 1 to 70"):
            model.predict_top_k(X, k)


def test_a_float32_gram_matrix_is_right_in_any_units():
    X, y = make_data(900, 260)
    X = (X + 2) * np.geomspace(1e-40, 1e40, 260)
    hessian = MemoryLoss.of(X, make_target(y, None, None, 2), 2, True, 1).evaluate(np.zeros((1, 261))).hessian
    centred = np.c_[X - hessian.loss.centre, np.ones(900)]
    lengths = np.linalg.norm(centred, axis=0)
    found = hessian.rough_matrix(1e6) / np.outer(lengths, lengths)
    np.testing.assert_allclose(found, (centred / lengths).T @ (centred / lengths) / 4, atol=1e-6)


def test_correlated_columns_by_the_thousand_take_few_passes():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((5000, 1000)).cumsum(axis=1)
    X = (X[:, 20:] - X[:, :-20]) / np.sqrt(20)
    assert optimal_fit(X, draw_labels(X @ rng.standard_normal(980) / 80)).n_passes_ < 45

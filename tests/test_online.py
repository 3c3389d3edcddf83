import pickle
import tracemalloc
from functools import cache

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from reference import STORAGES, make_data, objective, optimum, reached

from fastlogreg import LogisticRegression, load
from fastlogreg.objective.memory_loss import MemoryHessian
from fastlogreg.online import batch_newton

pytestmark = pytest.mark.filterwarnings("error")

# Either side of the size up to which a full Hessian is kept.
WIDTHS = pytest.mark.parametrize("width", [8, 600])


@cache
def data(width, n=4000, classes=2):
    return make_data(n, width, classes, density=min(1, 12 / width))


def feed(model, X, y, size=500, weights=None):
    for start in range(0, len(y), size):
        rows = slice(start, start + size)
        model.partial_fit(X[rows], y[rows], np.unique(y), None if weights is None else weights[rows])
    return model


def assert_same(first, second):
    np.testing.assert_array_equal(first.coef_, second.coef_)
    np.testing.assert_array_equal(first.intercept_, second.intercept_)


@pytest.mark.parametrize("C, l1_ratio", [(1, 0), (0.001, 0), (0.01, 1), (0.01, 0.5), (np.inf, 0)])
@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("storage", ["C", "csr"])
def test_one_pass_lands_near_the_optimum(storage, classes, C, l1_ratio):
    X, y = data(8, classes=classes)
    model = feed(LogisticRegression(C=C, l1_ratio=l1_ratio), STORAGES[storage](X), y)
    assert reached(model, X, y) < optimum(X, y, C, l1_ratio) * (1 + (3e-3 if l1_ratio else 1e-3))


@pytest.mark.parametrize("C, l1_ratio", [(0.1, 0), (0.01, 0), (0.1, 1), (1, 1)])
@pytest.mark.parametrize("classes", [2, 3])
def test_C_keeps_its_meaning_with_many_columns(classes, C, l1_ratio):
    X, y = data(600, 15_000, classes)
    X = sp.csr_array(X)
    model = feed(LogisticRegression(C=C, l1_ratio=l1_ratio), X, y)
    assert reached(model, X, y) < optimum(X, y, C, l1_ratio) * 1.02


@WIDTHS
def test_raw_units(width):
    X, y = data(width, 15_000, 2)
    X = X.copy()
    X[:, 0] = 1.7e9 + 1e6 * (y + np.random.default_rng(0).standard_normal(len(y)))
    model, exact = feed(LogisticRegression(C=0.1), X, y), LogisticRegression(C=0.1).fit(X, y)
    assert reached(model, X, y) < reached(exact, X, y) * 1.02


@WIDTHS
def test_storage_and_dtype_do_not_matter(width):
    X, y = data(width, 1000)
    X = np.rint(3 * X)
    expected = feed(LogisticRegression(), X, y).predict_proba(X)
    for other in (np.asfortranarray(X), X.astype(np.int8), sp.csr_array(X), sp.csc_matrix(X)):
        np.testing.assert_allclose(feed(LogisticRegression(), other, y).predict_proba(X), expected, atol=5e-3)


@WIDTHS
def test_single_rows_reading_and_pickling_change_nothing(width):
    X, y = data(width, 300)
    plain, watched = feed(LogisticRegression(), X, y, 1), LogisticRegression()
    buffer = np.empty((1, width))
    for i in range(len(y)):
        buffer[:] = X[i]
        watched.partial_fit(buffer, y[i : i + 1], classes=[1, 0])
        if i % 37 == 0:
            assert np.isfinite(watched.predict_proba(buffer)).all()
        if i % 50 == 0:
            watched = pickle.loads(pickle.dumps(watched))
    assert_same(plain, watched)
    assert plain.weight_seen_ == 300
    assert reached(plain, X, y) < objective(X, y, np.zeros((1, width)), 0) * 0.9


@WIDTHS
@pytest.mark.parametrize("penalty", ["l2", "l1", None])
def test_batches_of_one_class(width, penalty):
    X, y = data(width, 1200, 3)
    order = np.argsort(y)
    model = feed(LogisticRegression(penalty), X[order], y[order], 300)
    assert np.abs(model.coef_).max() < 100
    for _ in range(3):
        feed(model, X, y)
    assert model.score(X, y) > 0.55


@WIDTHS
@pytest.mark.parametrize("through_file", [False, True])
def test_going_on_from_a_fit(width, through_file, tmp_path):
    X, y = data(width, 12_000)
    model = LogisticRegression(C=0.1).fit(X[:8000], y[:8000])
    if through_file:
        model.save(tmp_path / "model")
        model = load(tmp_path / "model")
    fitted, best = model.coef_.copy(), reached(LogisticRegression(C=0.1).fit(X, y), X, y)
    before = reached(model, X, y) - best
    model.partial_fit(X[8000:8001], y[8000:8001])
    exact_move = np.abs(LogisticRegression(C=0.1).fit(X[:8001], y[:8001]).coef_ - fitted).max()
    assert exact_move / 2 < np.abs(model.coef_ - fitted).max() < 2 * exact_move
    assert reached(feed(model, X[8001:], y[8001:]), X, y) - best < before * 0.7


@WIDTHS
def test_a_stream_is_saved_and_a_fit_forgets_it(width, tmp_path):
    X, y = data(width, 1000)
    model = feed(LogisticRegression(), X, y, 300)
    model.save(tmp_path / "model")
    assert_same(load(tmp_path / "model"), model)
    fresh = LogisticRegression().fit(X, y)
    assert_same(feed(model.fit(X, y), X, y), feed(fresh, X, y))


@WIDTHS
def test_edited_coefficients_are_used(width):
    X, y = data(width)
    model = feed(LogisticRegression(), X, y)
    model.coef_[0, 3] = 2.0
    assert model.partial_fit(X[:1], y[:1]).coef_[0, 3] == pytest.approx(2, abs=0.1)
    model.partial_fit(X[:1], y[:1]).intercept_ = np.array([-1.0])
    assert model.partial_fit(X[:1], y[:1]).intercept_[0] == pytest.approx(-1, abs=0.1)


def spoiled(X, value):
    X = X.copy()
    X[-1, 2] = value
    return X


@WIDTHS
@pytest.mark.parametrize("size", [5, 400])
def test_a_refused_batch_changes_nothing(width, size):
    X, y = data(width, 700)
    model, twin = (feed(LogisticRegression(), X, y, 300) for _ in range(2))
    X, y = X[:size], y[:size]
    for arguments, message in [
        ((spoiled(X, np.nan), y), f"NaN at row {size - 1}, column 2"),
        ((sp.csr_array(spoiled(X, np.inf)), y), f"infinity at row {size - 1}, column 2"),
        ((spoiled(X, np.nan), y, None, np.zeros(size)), "NaN"),
        ((X[:, 1:], y), f"{width - 1} features"),
        ((X, y[1:]), "inconsistent numbers"),
        ((X[:0], y[:0]), "0 sample"),
        ((X, np.r_[y[1:], 7]), f"7 at row {size - 1}"),
        ((X, np.r_[y[1:], np.nan]), "NaN"),
        ((X, y, [0, 1, 2]), "not the same"),
        ((X, y, None, -np.ones(size)), "Negative"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.partial_fit(*arguments)
    assert_same(model.partial_fit(X, y), twin.partial_fit(X, y))
    assert model.weight_seen_ == twin.weight_seen_


def test_a_refused_first_batch_leaves_the_model_unfitted():
    X, y = data(8, 50)
    for model, arguments, message in [
        (LogisticRegression(), (X, y), "classes must be passed"),
        (LogisticRegression(), (X, 0 * y, [0]), "at least 2"),
        (LogisticRegression(), (spoiled(X, np.nan), y, [0, 1]), "NaN"),
        (LogisticRegression(class_weight="balanced"), (X, y, [0, 1]), "balanced"),
        (LogisticRegression(batch_size=0), (X, y, [0, 1]), "batch_size"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.partial_fit(*arguments)
        assert vars(model).keys() == model.get_params(deep=False).keys() and not hasattr(model, "coef_")
    with pytest.raises(ValueError, match="offset"):
        LogisticRegression().fit(X, y, offset=X[:, 0]).partial_fit(X, y)


@pytest.mark.parametrize(
    "options",
    [
        {"class_weight": {1: 5}},
        {"fit_intercept": False},
        {"C": 0.001, "standardize": True},
        {"C": 0.001, "penalty_factor": [0, 9, 1, 1, 1, 1, 1, 1], "bounds": (-0.02, None)},
    ],
    ids=str,
)
def test_options_mean_what_they_do_in_fit(options):
    X, y = data(8)
    X, weights = X * np.arange(1, 9) + 1, np.random.default_rng(0).exponential(size=len(y))
    model, exact = feed(LogisticRegression(**options), X, y, 100, weights), LogisticRegression(**options)
    np.testing.assert_allclose(model.predict_proba(X), exact.fit(X, y, weights).predict_proba(X), atol=0.02)


def test_a_new_C_applies_to_all_the_rows_seen():
    X, y = data(8)
    model = feed(LogisticRegression(C=0.1), X[:3500], y[:3500]).set_params(C=0.01)
    assert reached(feed(model, X[3500:], y[3500:]), X, y) < optimum(X, y, 0.01) * (1 + 1e-3)


def test_a_learning_rate_follows_drift_and_cannot_diverge():
    X, y = data(8)
    accuracy = {
        rate: feed(feed(LogisticRegression(learning_rate=rate), X, y), X[:1500], 1 - y[:1500]).score(X, 1 - y)
        for rate in ("auto", 0.05)
    }
    assert accuracy["auto"] < 0.4 and accuracy[0.05] > 0.7
    assert np.isfinite(feed(LogisticRegression(None, learning_rate=1e300), X, y).coef_).all()


def test_frames_keep_the_first_batch_s_encoder():
    X, y = data(8)
    frame = pd.DataFrame({"size": X[:, 0], "kind": np.where(X[:, 1] > 0, "up", "down")})
    labels = np.array(["no", "yes"])[y]
    model = LogisticRegression().partial_fit(frame[:500], labels[:500], classes=["yes", "no"])
    feed(model, frame[["kind", "size"]][500:], labels[500:])
    exact = LogisticRegression().fit(frame, labels)
    assert list(model.coef_names_) == list(exact.coef_names_)
    assert list(model.feature_names_in_) == ["size", "kind"]
    np.testing.assert_allclose(model.predict_proba(frame), exact.predict_proba(frame), atol=0.01)


def test_a_sparse_call_takes_no_memory_by_the_column():
    rng, width = np.random.default_rng(0), 2**20
    columns = np.sort(rng.integers(0, width, (400, 5), np.int32)).ravel()
    X, y = sp.csr_array((np.ones(2000), columns, np.arange(401) * 5), (400, width)), np.arange(400) % 2
    model, last = LogisticRegression().partial_fit(X[:300], y[:300], [0, 1]), X[300:]
    tracemalloc.start()
    model.partial_fit(last, y[300:])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < width / 8
    assert model.score(last, y[300:]) == 1


def test_one_large_sorted_batch_on_threads():
    X, y = make_data(50_000, 10)
    X, y = X[np.argsort(y)], np.sort(y)
    first, second = (LogisticRegression(n_jobs=2).partial_fit(X, y, [0, 1]) for _ in range(2))
    assert_same(first, second)
    assert reached(first, X, y) < optimum(X, y) * (1 + 1e-4)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("weight", [0.0, 1.0])
def test_a_long_clean_stream_still_refuses_bad_values(value, weight):
    X, y = make_data(30_000, 4)
    model, twin = (feed(LogisticRegression(), X, y, 3000) for _ in range(2))
    with pytest.raises(ValueError, match="at row 2999, column 2"):
        model.partial_fit(spoiled(X[:3000], value), y[:3000], None, np.r_[np.ones(2999), weight])
    assert_same(model, twin)


def test_a_rare_column_that_starts_late_is_learned():
    X, y = make_data(60_000, 4)
    X[:, 3] = 0
    X[30_000 + np.flatnonzero(y[30_000:])[::700], 3] = 1
    model, exact = feed(LogisticRegression(), X, y, 10_000), LogisticRegression().fit(X, y)
    assert model.coef_[0, 3] == pytest.approx(exact.coef_[0, 3], rel=0.1)


@pytest.mark.parametrize("C", [1, np.inf])
def test_wide_blocks_take_few_hessians_and_lose_nothing(monkeypatch, C):
    X, y = make_data(4000, 400)
    matrix, calls = MemoryHessian.matrix, []
    monkeypatch.setattr(MemoryHessian, "matrix", lambda *given: calls.append(1) or matrix(*given))
    model = feed(LogisticRegression(C=C), X, y, 1000)
    n_hessians = len(calls)
    monkeypatch.setattr(batch_newton, "MIN_LBFGS_COEFFICIENTS", np.inf)
    newton = feed(LogisticRegression(C=C), X, y, 1000)
    assert n_hessians <= 0.7 * (len(calls) - n_hessians)
    assert reached(model, X, y) < reached(newton, X, y) * 1.01


def test_a_long_stream_whose_units_change():
    X, y = make_data(80_000, 4)
    X[50_000:, 0] *= 3
    assert reached(feed(LogisticRegression(), X, y, 2500), X, y) < optimum(X, y) * 1.01

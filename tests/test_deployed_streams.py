"""A deployed stream goes on from a fit or a file, meets new columns, forgets, and serves meanwhile."""

import copy
import pickle
import sys
import threading
import tracemalloc
from functools import cache

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from reference import make_data, objective, reached
from scipy.special import expit

from fastlogreg import Encoder, LogisticRegression, load
from fastlogreg.online import column_table, local_problem

pytestmark = pytest.mark.filterwarnings("error")

# Models that are all block, and that have a block and a diagonal.
LEVELS = pytest.mark.parametrize("n_levels", [5, 700])


@cache
def table(n_levels, n_rows=12_000):
    """Return a time, an amount and an age in raw units, beside a one-hot factor, and labels."""
    rng = np.random.default_rng(0)
    numbers = rng.standard_normal((n_rows, 2))
    time = rng.uniform(0, 3e7, n_rows)
    levels = rng.integers(0, n_levels, n_rows)
    margins = time / 3e7 - 0.5 + numbers @ [0.5, 0.7] + rng.normal(0, 0.7, n_levels)[levels]
    raw = np.c_[1.7e9 + time, 1e4 * np.exp(1.5 * numbers[:, 0]), 40 + 12 * numbers[:, 1]]
    X = sp.hstack([raw, sp.eye_array(n_levels, format="csr")[levels]], format="csr")
    return X, (rng.random(n_rows) < expit(margins)) * 1


def feed(model, X, y, size=500, between=lambda model: model, **per_row):
    for start in range(0, len(y), size):
        rows = slice(start, start + size)
        given = {name: values[rows] for name, values in per_row.items()}
        model = between(model.partial_fit(X[rows], y[rows], [0, 1], **given))
    return model


@pytest.fixture
def reloaded(tmp_path):
    def save_and_load(model):
        model.save(tmp_path / "model")
        return load(tmp_path / "model")

    return save_and_load


def unpickled(model):
    return pickle.loads(pickle.dumps(model))


def sorted_by(X, y, column):
    order = np.argsort(X[:, [column]].toarray()[:, 0])
    return X[order], y[order]


@LEVELS
@pytest.mark.parametrize("column", [0, 1, 2])
def test_rows_sorted_by_any_column(n_levels, column):
    X, y = sorted_by(*table(n_levels), column)
    assert reached(feed(LogisticRegression(), X, y), X, y) < 1.03 * reached(
        LogisticRegression().fit(X, y), X, y
    )


@LEVELS
@pytest.mark.parametrize("row", [3, 6000])
def test_a_sentinel_cell(n_levels, row):
    X, y = table(n_levels)
    X = X.copy()
    X[row, 2] = 999_999_999
    others = np.arange(len(y)) != row
    found, best = feed(LogisticRegression(), X, y), LogisticRegression().fit(X, y)
    assert reached(found, X[others], y[others]) < 1.03 * reached(best, X[others], y[others])


@pytest.mark.parametrize("width", [480, 511, 513, 560])
def test_accuracy_has_no_cliff_at_the_block_s_limit(width):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((6000, width)) + rng.standard_normal((6000, 8)) @ rng.standard_normal((8, width))
    y = (X @ rng.normal(0, 0.05, width) + rng.logistic(size=6000) > 0) * 1
    found, best = feed(LogisticRegression(C=0.01), X, y), LogisticRegression(C=0.01).fit(X, y)
    assert reached(found, X, y) < 1.02 * reached(best, X, y)


@LEVELS
@pytest.mark.parametrize("options", [{}, {"l1_ratio": 1, "standardize": True}, {"half_life": 3000}], ids=str)
def test_a_checkpoint_changes_nothing(n_levels, options, reloaded):
    X, y = sorted_by(*table(n_levels), 0)
    unbroken = feed(LogisticRegression(**options), X, y, 1500)
    for between in reloaded, unpickled:
        resumed = feed(LogisticRegression(**options), X, y, 1500, between)
        assert_array_equal(resumed.predict_proba(X), unbroken.predict_proba(X))


@LEVELS
def test_a_file_holds_no_waiting_rows_and_loses_none(n_levels, reloaded, tmp_path):
    X, y = table(n_levels)
    X, y = X[:3000], y[:3000]
    resumed = feed(LogisticRegression(), X, y, 100, reloaded)
    assert X[-1, 1].tobytes() not in (tmp_path / "model").read_bytes()
    assert reached(resumed, X, y) < 1.01 * reached(feed(LogisticRegression(), X, y, 100), X, y)


STARTS = {
    "fit": lambda model, X, y: model.fit(X, y),
    "fit_batches": lambda model, X, y: model.fit_batches(
        lambda: [(X[:5000], y[:5000]), (X[5000:], y[5000:])]
    ),
    "partial_fit": lambda model, X, y: feed(model, X, y, 10_000),
}


@pytest.mark.parametrize("width", [20, 2000])
@pytest.mark.parametrize("start", STARTS)
@pytest.mark.parametrize(("l1_ratio", "n_before"), [(0, 0), (0, 5), (1, 0), (1, 5)])
def test_a_column_that_was_absent_or_rare_is_learned(width, start, l1_ratio, n_before, reloaded):
    rng = np.random.default_rng(0)
    effects = np.r_[rng.normal(0, 0.5, width - 1), 2.0]

    def day(n_rows, n_new):
        levels = rng.permutation(np.r_[rng.integers(0, width - 1, n_rows - n_new), [width - 1] * n_new])
        X = sp.eye_array(width, format="csr")[levels.astype(int)]
        return X, (rng.random(n_rows) < expit(X @ effects - 3)) * 1

    (X, y), (later_X, later_y) = day(100_000, n_before), day(5000, 500)
    model = STARTS[start](LogisticRegression(l1_ratio=l1_ratio), X, y)
    exact = LogisticRegression(l1_ratio=l1_ratio).fit(sp.vstack([X, later_X]), np.r_[y, later_y])
    new = sp.eye_array(width, format="csr")[[-1]]
    for twin in reloaded(model), unpickled(model), model:
        found = twin.partial_fit(later_X, later_y).predict_proba(new)
        assert_allclose(found, exact.predict_proba(new), atol=0.03)


@LEVELS
def test_later_rows_after_a_fit_of_earlier_ones(n_levels):
    X, y = sorted_by(*table(n_levels), 0)
    model = LogisticRegression().fit(X[:9000], y[:9000])
    best = reached(LogisticRegression().fit(X, y), X, y)
    for start in range(9000, 12_000, 300):
        assert reached(model.partial_fit(X[start : start + 300], y[start : start + 300]), X, y) < 1.03 * best


@LEVELS
def test_half_life_is_a_fit_with_decayed_weights(n_levels):
    X, y = table(n_levels)
    y = np.where(np.arange(len(y)) < 6000, 1 - y, y)
    weights = np.random.default_rng(0).integers(1, 4, len(y)) * 1.0
    decayed = weights * 0.5 ** ((weights.sum() - weights.cumsum()) / 3000)
    best = reached(LogisticRegression(C=0.1).fit(X, y, decayed), X, y, decayed)
    for size in 200, 12_000:
        model = feed(LogisticRegression(C=0.1, half_life=3000), X, y, size, sample_weight=weights)
        assert reached(model, X, y, decayed) < 1.02 * best


def test_a_column_that_stops_appearing_is_forgotten():
    X, y = table(700)
    model = feed(LogisticRegression(half_life=500), X, y)
    level = 3 + np.abs(model.coef_[0, 3:]).argmax()
    others = X[:, [level]].toarray()[:, 0] == 0
    assert abs(model.coef_[0, level]) > 0.5
    assert abs(feed(model, X[others], y[others]).coef_[0, level]) < 1e-4


@pytest.mark.parametrize("value", [0, -1, np.nan, "day"])
def test_a_bad_half_life_is_refused(value):
    with pytest.raises(ValueError, match="half_life"):
        feed(LogisticRegression(half_life=value), *table(5))


@pytest.mark.parametrize("start", ["fit", "partial_fit"])
def test_a_learning_rate_follows_drift_after_a_fit_or_a_file(start, reloaded):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((100_000, 3))
    y = (X[:, 0] + rng.logistic(size=len(X)) > 0) * 1
    model = reloaded(STARTS[start](LogisticRegression(learning_rate=0.01), X, y))
    assert feed(model, X[:10_000], 1 - y[:10_000]).coef_[0, 0] == pytest.approx(-1, abs=0.3)


@LEVELS
def test_offsets_and_trials_mean_what_they_do_in_fit(n_levels):
    X, _ = table(n_levels)
    rng = np.random.default_rng(1)
    trials, offset = rng.integers(0, 6, X.shape[0]), rng.normal(size=X.shape[0])
    successes = rng.binomial(trials, expit(offset + (X[:, [2]].toarray()[:, 0] - 40) / 12))
    options = {"C": 0.1, "class_weight": {1: 2}}
    found = feed(LogisticRegression(**options), X, successes, 100, trials=trials, offset=offset)
    exact = LogisticRegression(**options).fit(X, successes, trials=trials, offset=offset)
    assert np.abs(found.predict_proba(X, offset=offset) - exact.predict_proba(X, offset=offset)).mean() < 0.01
    assert found.weight_seen_ == pytest.approx(exact.weight_seen_)
    for call in found.predict, lambda X: found.partial_fit(X, successes, trials=trials):
        with pytest.raises(ValueError, match="offset"):
            call(X)
    with pytest.raises(ValueError, match="rates"):
        found.partial_fit(X, successes / np.maximum(trials, 1), trials=trials, offset=offset)


@pytest.mark.parametrize("width", [4, 300])
def test_offsets_with_several_classes(width):
    X, y = make_data(6000, width, 3, density=min(1, 8 / width))
    offset = np.random.default_rng(0).normal(size=(6000, 3))
    found = LogisticRegression(C=0.1)
    for rows in np.split(np.arange(6000), 20):
        found.partial_fit(X[rows], y[rows], [0, 1, 2], offset=offset[rows])
    exact = LogisticRegression(C=0.1).fit(X, y, offset=offset)

    def value(model):
        return (
            -model.predict_log_proba(X, offset=offset)[np.arange(6000), y].sum() + 5 * (model.coef_**2).sum()
        )

    assert value(found) < 1.01 * value(exact)


def towns(n_towns, n_rows=6000):
    """Return a frame whose towns arrive one after another."""
    rng = np.random.default_rng(0)
    codes = (rng.random(n_rows) * np.linspace(1, n_towns, n_rows)).astype(int)
    frame = pd.DataFrame({"town": [f"t{code}" for code in codes], "age": rng.normal(40, 10, n_rows)})
    margins = rng.normal(size=n_towns)[codes] + (frame.age - 40) / 10
    return frame, (rng.random(n_rows) < expit(margins.to_numpy())) * 1


@pytest.mark.parametrize("n_towns", [6, 800])
@pytest.mark.parametrize("library", [lambda frame: frame, pl.from_pandas], ids=["pandas", "polars"])
@pytest.mark.parametrize("n_fitted", [0, 1000])
def test_new_levels_get_coefficients(n_towns, library, n_fitted, reloaded):
    frame, y = towns(n_towns)
    exact = LogisticRegression().fit(frame, y)
    model = LogisticRegression().fit(frame[:n_fitted], y[:n_fitted]) if n_fitted else LogisticRegression()
    model = reloaded(feed(model, library(frame[n_fitted:]), y[n_fitted:], 100))
    assert sorted(model.coef_names_) == sorted(exact.coef_names_)
    X = exact.encoder_.transform(frame)
    coef = pd.Series(model.coef_[0], model.coef_names_)[exact.coef_names_].to_numpy()
    assert objective(X, y, coef[None], model.intercept_) < 1.02 * reached(exact, X, y)


def test_declared_levels_count_from_the_start():
    frame = pd.DataFrame(
        {"town": pd.Categorical(["Ayr"] * 4, ["Cork", "Ayr", "Bath"]), "age": [1.0, 2, 3, 4]}
    )
    model = LogisticRegression().partial_fit(frame, [0, 1, 0, 1], [0, 1])
    assert model.coef_names_.tolist() == ["town=Cork", "town=Ayr", "town=Bath", "age"]
    assert model.coef_[0, 0] == model.coef_[0, 2] == 0


def test_new_levels_keep_the_pool_of_rare_ones_and_obey_unknown():
    frame = pd.DataFrame({"town": list("aaaabbbbcd"), "age": np.arange(10.0)})
    y = np.arange(10) % 2
    model = LogisticRegression(encoder=Encoder(min_frequency=3)).fit(frame, y)
    model.partial_fit(frame.assign(town=list("eeeeeeaaaf")), y)
    assert model.coef_names_.tolist() == ["town=a", "town=b", "town=e", "town=<rare>", "age"]
    strict = LogisticRegression(encoder=Encoder(unknown="error")).fit(frame, y)
    with pytest.raises(ValueError, match="not seen in training"):
        strict.partial_fit(frame.assign(town="z"), y)
    assert strict.coef_.shape == (1, 5)


def test_a_warm_start_and_a_stream_match_columns_alike():
    X, y = make_data(500, 3)
    frame = pd.DataFrame(X * [1, 10, 100], columns=[2021, 2019, 2020])
    model = LogisticRegression(warm_start=True).fit(frame, y)
    coef = model.coef_.copy()
    reordered = frame[[2020, 2021, 2019]]
    assert_allclose(unpickled(model).partial_fit(reordered, y).coef_, coef, rtol=0.05)
    assert model.fit(reordered, y).history_["objective"][0] == pytest.approx(
        objective(frame.to_numpy(), y, coef, model.intercept_)
    )


@pytest.mark.parametrize("form", ["dense", "sparse", "frame"])
def test_readers_see_whole_models_and_change_nothing(form):
    X, y = towns(50, 3000) if form == "frame" else table(5 if form == "dense" else 700, 3000)
    X = X.toarray() if form == "dense" else X
    alone, whole_models = LogisticRegression(), set()
    feed(
        alone,
        X,
        y,
        50,
        lambda model: whole_models.add(model.decision_function(X[:3]).round(9).tobytes()) or model,
    )

    model = feed(LogisticRegression(), X[:50], y[:50])
    done, served, errors = threading.Event(), set(), []

    def serve(reads_coefficients):
        try:
            while not done.is_set():
                served.add(model.decision_function(X[:3]).round(9).tobytes())
                assert not reads_coefficients or np.isfinite(model.coef_).all()
        except Exception as error:
            errors.append(error)

    threads = [threading.Thread(target=serve, args=(k == 0,)) for k in range(3)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        for thread in threads:
            thread.start()
        feed(model, X[50:], y[50:], 50)
    finally:
        done.set()
        for thread in threads:
            thread.join()
        sys.setswitchinterval(interval)
    assert not errors and len(served) > 1 and served <= whole_models
    assert_array_equal(model.coef_, alone.coef_)


def interrupt_once(monkeypatch, owner, name):
    """Make the first call of a function raise KeyboardInterrupt once it has done its work."""
    function = getattr(owner, name)

    def interrupted(*arguments):
        monkeypatch.undo()
        function(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(owner, name, interrupted)


def test_an_interrupted_batch_is_learned_whole_or_not_at_all(monkeypatch):
    X, y = table(700)
    model, twin = (feed(LogisticRegression(), X[:1000], y[:1000]) for _ in range(2))
    interrupt_once(monkeypatch, local_problem, "learn_rows")
    with pytest.raises(KeyboardInterrupt):
        model.partial_fit(X[1000:], 1 - y[1000:])
    assert_array_equal(model.coef_, twin.coef_)
    interrupt_once(monkeypatch, column_table.ColumnTable, "store")
    with pytest.raises(KeyboardInterrupt):
        model.partial_fit(X[1000:], y[1000:])
    assert_array_equal(model.coef_, twin.partial_fit(X[1000:], y[1000:]).coef_)
    assert model.weight_seen_ == twin.weight_seen_


@pytest.mark.parametrize("n_classes", [2, 3])
def test_hashed_features_cost_only_the_columns_in_use(n_classes, reloaded, tmp_path):
    rng, width = np.random.default_rng(0), 2**22
    columns = np.sort(rng.choice(rng.integers(0, width, 2000), (1000, 5))).ravel()
    X, y = (
        sp.csr_array((np.ones(5000), columns, np.arange(1001) * 5), (1000, width)),
        np.arange(1000) % n_classes,
    )
    model, last = LogisticRegression().partial_fit(X[:800], y[:800], range(n_classes)), X[900:]
    model.partial_fit(X[800:900], y[800:900]).predict_proba(last)
    tracemalloc.start()
    served = model.partial_fit(last, y[900:]).predict_proba(last)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < width / 8
    assert_allclose(model.decision_function(last).reshape(100, -1), last @ model.coef_.T + model.intercept_)
    assert len(pickle.dumps(model)) < 250_000
    for stored in model, LogisticRegression().fit(X, y):
        assert_array_equal(reloaded(stored).predict_proba(last), stored.predict_proba(last))
        assert (tmp_path / "model").stat().st_size < 300_000
    assert_allclose(reloaded(model).predict_proba(last), served, rtol=1e-12)


def test_a_checkpoint_from_another_thread_is_whole(reloaded):
    X, y = table(700, 3000)
    final = feed(LogisticRegression(), X, y, 100)
    model = feed(LogisticRegression(), X[:100], y[:100])
    writer = threading.Thread(target=feed, args=(model, X[100:], y[100:], 100))
    writer.start()
    checkpoints = [unpickled(model), reloaded(model)]
    while writer.is_alive():
        checkpoints += [unpickled(model), reloaded(model)]
    for pickled, loaded in zip(checkpoints[:10:2], checkpoints[1:10:2], strict=True):
        seen = int(pickled.weight_seen_)
        assert_array_equal(feed(pickled, X[seen:], y[seen:], 100).coef_, final.coef_)
        seen = int(loaded.weight_seen_)
        assert_allclose(loaded.coef_, feed(LogisticRegression(), X[:seen], y[:seen], 100).coef_)


def test_a_shallow_copy_has_its_own_stream():
    X, y = table(700)
    model, twin = (feed(LogisticRegression(), X[:2000], y[:2000]) for _ in range(2))
    duplicate = copy.copy(model)
    feed(model, X, 1 - y)
    assert_array_equal(duplicate.coef_, twin.coef_)


def test_an_edit_does_not_bring_back_forgotten_rows():
    X, y = make_data(40_000, 4)
    model = feed(LogisticRegression(half_life=500), X, y, 5000)
    model.intercept_ += 1e-12
    weights = 0.5 ** (np.arange(42_000)[::-1] / 500)
    exact = LogisticRegression().fit(np.r_[X, X[:2000]], np.r_[y, 1 - y[:2000]], weights)
    assert_allclose(feed(model, X[:2000], 1 - y[:2000]).coef_, exact.coef_, rtol=0.1, atol=0.01)


def test_standardize_counts_the_fitted_rows(reloaded):
    X, y = make_data(4000, 4)
    X[3000:3300, 0] *= 0.01
    exact = LogisticRegression(C=0.001, standardize=True).fit(X, y)
    model = reloaded(LogisticRegression(C=0.001, standardize=True).fit(X[:3000], y[:3000]))
    assert_allclose(feed(model, X[3000:], y[3000:], 300).coef_, exact.coef_, rtol=0.05)


def test_a_parameter_that_was_changed_in_place_counts_once_it_is_set():
    X, y = make_data(1000, 4)
    factors = np.ones(4)
    model = feed(LogisticRegression(penalty_factor=factors), X, y)
    factors[0] = 1e6
    assert abs(feed(model.set_params(penalty_factor=factors), X, y).coef_[0, 0]) < 0.01


@pytest.mark.parametrize("n_towns", [6, 800])
def test_new_levels_do_not_depend_on_the_scale_of_the_weights(n_towns):
    frame, y = towns(n_towns, 3000)
    plain, scaled = (
        feed(LogisticRegression(C=1 / scale), frame, y, sample_weight=np.full(len(y), scale))
        for scale in (1, 1e-3)
    )
    assert_allclose(scaled.coef_, plain.coef_, atol=0.01)

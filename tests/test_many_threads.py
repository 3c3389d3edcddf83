"""Fits cut for more threads than this machine has, and the tasks that share NumPy's work among threads."""

import os
import signal
import threading
import time

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

from bench import frames, generators
from fastlogreg import LogisticRegression, LogisticRegressionCV, regularization_path
from fastlogreg.design.dense import DenseMatrix
from fastlogreg.design.gram_matrix import division_of_work, plain_gram_matrix
from fastlogreg.design.sparse import SparseMatrix
from fastlogreg.kernels import factorisation, launch, tasks
from fastlogreg.paths import side_by_side
from fastlogreg.paths.continuation import Path
from tests.promise import optimal_fit

pytestmark = pytest.mark.usefixtures("compiled")

PROBLEMS = {
    "tall": lambda: generators.gaussian(30_000, 12, seed=0),
    "classes": lambda: generators.correlated(3000, 40, seed=0, classes=5),
    "blocks": lambda: generators.embeddings(2000, 150, seed=0, classes=6),
    "wide": lambda: generators.wide(150, 1000, seed=0),
    "text": lambda: generators.tfidf(2000, 1500, seed=0),
}


@pytest.mark.parametrize("l1_ratio", [0, 1])
@pytest.mark.parametrize("name", PROBLEMS)
def test_fits_on_64_threads_reach_the_optimum_with_the_same_bits(name, l1_ratio, cut_for, monkeypatch):
    cut_for(64)
    X, y = PROBLEMS[name]()
    model = optimal_fit(X, y, l1_ratio=l1_ratio, n_jobs=64)
    monkeypatch.setattr(launch.Process, "forked", True)  # every block now runs on this thread
    assert_array_equal(LogisticRegression(l1_ratio=l1_ratio, n_jobs=64).fit(X, y).coef_, model.coef_)


@pytest.mark.parametrize("weighted", [False, True])
def test_a_frame_on_64_threads_is_the_frame_on_one(weighted, cut_for, monkeypatch):
    frame, y = frames.with_factors(20_000, 3, (4, 70, 300), seed=0)
    weights = np.random.default_rng(0).poisson(1.0, len(y)) if weighted else None
    expected = LogisticRegression(n_jobs=1, tol=1e-8).fit(frame, y, weights)
    cut_for(64)
    monkeypatch.setattr("fastlogreg.frames.statistics._COUNTED_ROWS", 100)
    model = LogisticRegression(tol=1e-8).fit(frame, y, weights)
    assert model.encoder_.to_state() == expected.encoder_.to_state()
    assert_allclose(model.coef_, expected.coef_, atol=1e-4)


@pytest.mark.parametrize("layout", [np.ascontiguousarray, np.asfortranarray, sp.csr_array])
def test_threads_divide_a_large_gram_matrix_instead_of_copying_it(layout, cut_for, monkeypatch):
    cut_for(64)
    monkeypatch.setattr("fastlogreg.kernels.threads.BYTES_PER_THREAD", 1000)
    rng = np.random.default_rng(0)
    X, weights = rng.standard_normal((500, 300)), rng.random(500)
    stored = layout(X)
    design = (SparseMatrix.from_scipy if sp.issparse(stored) else DenseMatrix)(stored, None, True)
    _, n_ranges, strips = division_of_work(design, 1e12, 1, 304, 304)
    assert n_ranges == 2 and len(strips) > 3
    A = np.c_[X, np.ones(500)]
    assert_allclose(plain_gram_matrix(design, weights), A.T * weights @ A, atol=1e-10)


def test_factors_and_products_on_threads(cut_for):
    cut_for(16)
    root = np.random.default_rng(0).standard_normal((600, 450))
    with tasks.using_threads(None):
        matrix = factorisation.gram_of(root)
        assert_allclose(matrix, root.T @ root, atol=1e-10)
        factor = np.asfortranarray(matrix)
        assert factorisation.factor_in_panels(factor)
        assert_allclose(np.tril(factor), np.linalg.cholesky(root.T @ root), atol=1e-10)
        matrix[400, 400] = 0
        assert not factorisation.factor_in_panels(np.asfortranarray(matrix))


def test_tasks_keep_order_and_error_state_and_raise_the_first_error(cut_for):
    cut_for(8)

    def fail_from_five(item):
        if item >= 5:
            raise ValueError(item)

    with tasks.using_threads(None), np.errstate(divide="raise"):
        found = tasks.map_tasks(lambda item: (item, np.geterr()["divide"]), range(50), 1e9)
        assert found == [(item, "raise") for item in range(50)]
        with pytest.raises(ValueError, match="5"):
            tasks.map_tasks(fail_from_five, range(9), 1e9)
        assert np.isnan(tasks.extremes(np.append(np.zeros(100_000), np.nan))).all()
    assert tasks.task_count(1e12) == 1


@pytest.fixture
def path_threads(cut_for, monkeypatch):
    """Plan for 16 cores. The set collects the threads on which paths are followed."""
    cut_for(16, work_per_block=100_000)
    seen, follow = set(), Path.follow
    monkeypatch.setattr(Path, "follow", lambda *args: seen.add(threading.current_thread()) or follow(*args))
    return seen


@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_folds_side_by_side_give_the_scores_of_folds_in_turn(l1_ratio, path_threads):
    X, y = generators.tfidf(4000, 3000, seed=0)
    parameters = {"Cs": np.geomspace(0.1, 30, 6), "l1_ratios": [l1_ratio], "cv": 2}
    model = LogisticRegressionCV(**parameters).fit(X, y)
    assert len(path_threads) > 1 and threading.current_thread() not in path_threads
    assert_array_equal(LogisticRegressionCV(**parameters).fit(X, y).coefs_paths_, model.coefs_paths_)
    expected = LogisticRegressionCV(**parameters, n_jobs=1).fit(X, y)
    assert_allclose(model.scores_, expected.scores_, rtol=1e-3)
    assert 0.5 < model.n_passes_ / expected.n_passes_ < 2


def test_a_scorer_is_called_on_the_callers_thread(path_threads):
    callers = set()
    model = LogisticRegressionCV(Cs=[1, 2], scoring=lambda *_: callers.add(threading.current_thread()) or 0.0)
    model.fit(*generators.tfidf(4000, 3000, seed=0))
    assert len(path_threads) > 1 and callers == {threading.current_thread()}


def test_a_path_in_strands_is_the_path(path_threads):
    X, y = generators.tfidf(4000, 3000, seed=0)
    Cs = np.random.default_rng(0).permutation(np.geomspace(0.5, 10, 14))
    found = regularization_path(X, y, Cs=Cs)
    assert len(path_threads) > 1 and found.converged.all()
    assert_allclose(found.deviance, regularization_path(X, y, Cs=Cs, n_jobs=1).deviance, rtol=1e-3)


def test_tall_dense_folds_share_their_passes_instead(path_threads):
    LogisticRegressionCV(Cs=3).fit(*generators.gaussian(30_000, 20, seed=0))
    assert path_threads == {threading.current_thread()}


def test_ctrl_c_stops_the_folds(cut_for, monkeypatch):
    monkeypatch.setattr(side_by_side, "suits_side_by_side", lambda *_: True)
    cut_for(2, work_per_block=100_000)
    fit, n_fits, pressed = Path.fit, [], threading.Event()

    def fit_and_press(*args):
        n_fits.append(1)
        if len(n_fits) == 3:
            os.kill(os.getpid(), signal.SIGINT)
        if len(n_fits) >= 3:
            pressed.wait(60)
        return fit(*args)

    monkeypatch.setattr(Path, "fit", fit_and_press)
    before, handler = threading.active_count(), signal.signal(signal.SIGINT, signal.default_int_handler)
    model = LogisticRegressionCV()
    with pytest.raises(KeyboardInterrupt):
        model.fit(*generators.tfidf(4000, 3000, seed=0))
    pressed.set()
    signal.signal(signal.SIGINT, handler)
    while threading.active_count() > before:
        time.sleep(0.01)
    assert len(n_fits) <= 4 and not hasattr(model, "coef_")


def test_a_small_launch_keeps_the_threads_of_a_large_one_for_a_while(monkeypatch):
    monkeypatch.setattr("numba.config.NUMBA_NUM_THREADS", 16)
    monkeypatch.setattr(launch.Process, "team_size", 0)
    monkeypatch.setattr(launch, "TEAM_SECONDS", 1000)
    assert [launch.team_for(n_blocks) for n_blocks in (4, 40, 2)] == [4, 16, 16]
    monkeypatch.setattr(launch, "TEAM_SECONDS", -1)
    assert launch.team_for(2) == 2


def test_a_fold_may_be_small_when_the_whole_is_not(path_threads, monkeypatch):
    monkeypatch.setattr("fastlogreg.design.numpy_matrix.SMALL_ENTRIES", 2**17)
    monkeypatch.setattr(side_by_side, "suits_side_by_side", lambda *_: True)
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"shop": pd.Categorical(np.append(10, rng.integers(0, 10, 11_999)))})
    y = rng.integers(0, 3, 12_000)
    scores = LogisticRegressionCV(Cs=[0.1, 1]).fit(frame, y).scores_
    assert len(path_threads) > 1
    assert_allclose(scores, LogisticRegressionCV(Cs=[0.1, 1], n_jobs=1).fit(frame, y).scores_, rtol=1e-5)


def test_a_transpose_on_threads(cut_for):
    cut_for(16)
    X = sp.random_array((2000, 1500), density=0.02, format="csr", random_state=0)
    with tasks.using_threads(None):
        found = SparseMatrix.from_scipy(X, None).transposed().to_scipy()
    assert found.has_sorted_indices and not (found != X.T).nnz

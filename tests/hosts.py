"""Host programs that use the package as servers and pipelines do. Run as `python hosts.py NAME`."""

import faulthandler
import gc
import multiprocessing
import os
import random
import signal
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import psutil
import scipy.linalg  # noqa: F401 (starts its BLAS threads before they are counted)
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher
from threadpoolctl import threadpool_info, threadpool_limits

sys.modules["sklearn"] = None  # as if it were not installed, which also halves the start-up
HANG_SECONDS = 600


def data(n_rows=40_000, n_features=20):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n_rows, n_features))
    return X, X[:, :5].sum(axis=1) > rng.logistic(size=n_rows)


def job(_=None, n_jobs=2, shape=()):
    from fastlogreg import LogisticRegression

    X, y = data(*shape)
    return LogisticRegression(n_jobs=n_jobs).fit(X, y).predict_proba(X).tobytes()


def pool_started():
    try:
        return numba.threading_layer() == os.environ["NUMBA_THREADING_LAYER"]
    except ValueError:
        return False


def blas_threads(_=None):
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


def busy_threads(work):
    """How many threads each do a noticeable part of `work`."""

    def used():
        return {thread.id: thread.user_time + thread.system_time for thread in psutil.Process().threads()}

    work()
    time.sleep(0.5)  # idle pools spin for a moment
    before, start = used(), time.process_time()
    while time.process_time() < start + 0.5:
        work()
    spent = [seconds - before.get(thread, 0) for thread, seconds in used().items()]
    return sum(seconds > sum(spent) / 20 for seconds in spent)


def in_forked_pool(function):
    with multiprocessing.get_context("fork").Pool(2) as pool:
        return pool.map_async(function, range(2)).get(HANG_SECONDS / 2)


def kernels_in_memory():
    return [len(found.signatures) for found in gc.get_objects() if type(found) is CPUDispatcher]


def precompiled():
    from fastlogreg import LogisticRegression, LogisticRegressionCV, fit_many, precompile

    precompile(dtypes=["float64"], sparse=False, multinomial=False)
    before = sum(kernels_in_memory())
    for X, y in (data(), data(300, 4)):
        model = LogisticRegression(class_weight="balanced").fit(np.asfortranarray(X), y)
        model.predict(X[:1])
        model.set_params(l1_ratio=1).fit(X, y).predict_log_proba(X)
        LogisticRegression(solver="sgd").fit(X, y).partial_fit(X[:1], y[:1]).predict(X)
        LogisticRegression(learning_rate=0.1).partial_fit(X, y, np.unique(y)).predict(X)
        LogisticRegression(solver="sgd", batch_size=len(y)).fit(X, y)
        LogisticRegression().fit_batches(lambda X=X, y=y: [(X, y), (np.asfortranarray(X), y)])
        LogisticRegressionCV(cv=2).fit(X, y)
        fit_many(LogisticRegression(), X, y, by=np.arange(len(y)) % 5)
        fit_many(LogisticRegression(), X, np.tile(y[:, None], 8))
        LogisticRegression(penalty=None).fit(X, y).summary(X, y)
    assert sum(kernels_in_memory()) == before


def importing():
    threads = psutil.Process().num_threads()
    import fastlogreg  # noqa: F401

    assert not any(kernels_in_memory())
    assert psutil.Process().num_threads() == threads
    assert not {"pandas", "polars", "matplotlib", "dask", "narwhals", "joblib", "tqdm"} & sys.modules.keys()
    job(shape=(500, 10))
    assert not pool_started() and psutil.Process().num_threads() == threads


def python_threads():
    with threadpool_limits(2), ThreadPoolExecutor(4) as pool:
        results = set(pool.map(job, range(16)))
        assert blas_threads() == {2}
    assert results == {job()} and pool_started()


def fork_after_fit():
    from fastlogreg.kernels.blas import serial_blas

    expected, entered = job(), threading.Event()
    assert pool_started() and in_forked_pool(job) == [expected] * 2

    def fit_that_compiles():
        with serial_blas():
            with global_compiler_lock:
                entered.set()
                time.sleep(0.3)
            time.sleep(0.3)

    with threadpool_limits(2):
        threading.Thread(target=fit_that_compiles).start()
        entered.wait()
        assert in_forked_pool(first_use_of_a_kernel) == [{2}] * 2
    assert job() == expected


def first_use_of_a_kernel(_):
    from fastlogreg import sigmoid

    assert (sigmoid(np.zeros(200_000)) == 0.5).all()
    return blas_threads()


def import_after_fork():
    @numba.njit(parallel=True)
    def hosts_own(size):
        total = 0
        for index in numba.prange(size):
            total += index
        return total

    hosts_own(100)
    assert in_forked_pool(job) == [job()] * 2


def worker_threads():
    job(n_jobs=None)
    return pool_started()


def joblib_workers():
    import joblib

    del os.environ["NUMBA_NUM_THREADS"]  # joblib would respect it
    os.environ["LOKY_MAX_CPU_COUNT"] = "2"
    import hosts

    assert joblib.Parallel(2)([joblib.delayed(hosts.worker_threads)()] * 2) == [False] * 2


def one_core():
    from fastlogreg import LogisticRegression

    X, y = data(4000, 300)
    with threadpool_limits(2):
        assert busy_threads(lambda: X.T @ X) == 2  # so the count can tell
        assert busy_threads(lambda: LogisticRegression(n_jobs=1).fit(X, y).predict_proba(X)) == 1
    assert not pool_started()


def interrupt():
    """Ctrl-C lands between two passes over the rows, so it waits for one pass at most."""
    from fastlogreg import LogisticRegression
    from fastlogreg.kernels.launch import Process, parallel

    X, y = data()
    expected, model = job(), LogisticRegression(n_jobs=2).fit(X[:500], y[:500])
    coef, run, passes = model.coef_, parallel.__call__, []

    def counted(self, n_blocks, *args):
        passes.append(n_blocks)
        run(self, n_blocks, *args)

    def press_in_third_parallel_pass():
        while passes.count(2) < 3:
            time.sleep(1e-4)
        os.kill(os.getpid(), signal.SIGINT)
        passes.append("pressed")

    signal.signal(signal.SIGINT, signal.default_int_handler)
    parallel.__call__ = counted
    with threadpool_limits(2):
        presser = threading.Thread(target=press_in_third_parallel_pass)
        try:
            presser.start()
            while True:
                model.fit(X, y)
                coef = model.coef_
        except KeyboardInterrupt:
            presser.join()
        assert len(passes) - passes.index("pressed") <= 2
        assert blas_threads() == {2} and not Process.pool_lock.locked()
    np.testing.assert_allclose(model.coef_, coef)
    assert job() == expected


def settings():
    import fastlogreg  # noqa: F401

    def state():
        seeds = random.getstate(), np.random.get_state()[1].tolist()  # noqa: NPY002
        method = multiprocessing.get_start_method(allow_none=True)
        return seeds, list(warnings.filters), np.geterr(), blas_threads(), dict(os.environ), method

    import joblib  # noqa: F401 (its own import sets a variable)

    with threadpool_limits(2):
        before = state()
        job()
        assert pool_started() and state() == before
    numba.set_num_threads(1)
    job()
    assert numba.get_num_threads() == 1
    multiprocessing.set_start_method("spawn")


def limits_of_the_host():
    from fastlogreg.kernels.threads import thread_count

    job()
    assert thread_count(None) == 2
    with threadpool_limits(1):
        assert (thread_count(None), thread_count(2), thread_count(-1)) == (1, 2, 2)
        assert busy_threads(lambda: job(n_jobs=None)) == 1
    os.environ["OMP_NUM_THREADS"] = "1,2"
    assert thread_count(None) == 1
    del os.environ["OMP_NUM_THREADS"]
    numba.set_num_threads(1)
    assert thread_count(None) == 1
    numba.set_num_threads(2)
    assert thread_count(None) == 2


def limit_before_the_first_fit():
    with threadpool_limits(1):
        job(n_jobs=None)
    assert not pool_started()
    job(n_jobs=None)
    assert pool_started()


def blas_limits_with_workers():
    from fastlogreg.kernels.blas import serial_blas

    before = blas_threads()
    with ThreadPoolExecutor(2) as pool:
        pool.submit(job).result()
        with threadpool_limits(1):
            list(pool.map(job, range(4)))
            assert blas_threads() == {1}
        list(pool.map(job, range(8)))
        assert blas_threads() == before != {1}
    with serial_blas():
        assert blas_threads() == {1}
        threadpool_limits(3, "blas")
    assert blas_threads() == {3}


def without_sklearn():
    import pickle

    from fastlogreg import Encoder, LogisticRegression, LogisticRegressionCV, NotFittedError, load

    X, y = data(200, 5)
    model = LogisticRegression(encoder=Encoder()).set_params(C=2, encoder__missing="indicator")
    assert repr(model) == "LogisticRegression(C=2, encoder=Encoder(missing='indicator'))"
    np.testing.assert_raises(NotFittedError, model.predict, X)
    model.fit(X, y).save("model.flr")
    assert LogisticRegressionCV(Cs=2).fit(X, y).score(X, y) > 0.7
    assert load("model.flr").score(X, y) == pickle.loads(pickle.dumps(model)).score(X, y) > 0.7


if __name__ == "__main__":
    faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
    globals()[sys.argv[1]]()

"""Races for everything but the plain fit: memory, threads, prediction, SGD, CV, inference, Dask, start-up."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from typing import Any

import numpy as np
import scipy.sparse as sp

from bench import fits, generators, reference
from bench.contest import OURS, Contest, Entrant
from bench.measure import Call
from bench.workloads import WORKLOADS, Workload, scaled

MODULES = {OURS: "fastlogreg", "scikit-learn": "sklearn.linear_model"}
STREAM_BATCH_ROWS = 100_000
CV_CS = np.logspace(-4, 4, 10)
DASK_CHUNKS = 8


def gaussian(rows: int, scale: float, seed: int) -> Workload:
    return Workload(*generators.gaussian(scaled(rows, scale), 50, seed))


def as_is(data: Any, answer: Any) -> np.ndarray:
    return np.asarray(answer, dtype=np.float64)


def both(setup: Callable[..., Call], digits: int | None = None) -> dict[str, Any]:
    """The two sides of a job that reads the same in both libraries."""
    return {
        "ours": Entrant(OURS, "", partial(setup, OURS)),
        "peers": [Entrant("scikit-learn", "", partial(setup, "scikit-learn"), digits)],
    }


def like_a_fit(w: Workload, what: str, **changes: Any) -> Contest:
    return replace(fits.fit_contest(w), description=f"{what}, {w.describe()}", **changes)


def memory(scale: float, seed: int) -> Contest:
    w = gaussian(2_000_000, scale, seed)
    peer = Entrant("scikit-learn", "newton-cholesky", partial(fits.PEERS["newton-cholesky"].setup, tol=1e-4))
    return like_a_fit(w, "extra memory", peers=[peer], unit="bytes", ceiling=48 * len(w.y) + 32e6)


def threads(scale: float, seed: int) -> Contest:
    two, one = (Entrant(OURS, f"n_jobs={n}", partial(fits.ours, n_jobs=n)) for n in (2, 1))
    w = gaussian(2_000_000, scale, seed)
    return like_a_fit(w, "two threads against one", ours=two, peers=[one], required=1.6)


def given_model(library: str, n_features: int) -> Any:
    """Both libraries predict with the same coefficients, so their answers can be compared."""
    model = import_module(MODULES[library]).LogisticRegression()
    model.fit(*generators.gaussian(200, n_features, seed=0))
    model.coef_, model.intercept_ = np.linspace(-0.5, 0.5, n_features)[None], np.array([-0.5])
    return model


def predict_proba(library: str, X: np.ndarray) -> Call:
    return partial(given_model(library, X.shape[1]).predict_proba, X)


def predict(rows: int, required: float, scale: float, seed: int) -> Contest:
    X = gaussian(rows, scale, seed).X[:rows]
    description = f"predict_proba, {len(X):,} × {X.shape[1]}"
    return Contest(description, X, **both(predict_proba), score=as_is, required=required)


def predict_csr_row(scale: float, seed: int) -> Contest:
    X = sp.csr_array(gaussian(1, scale, seed).X[:1])
    return Contest(
        "predict_proba, one CSR row of 50 entries", X, **both(predict_proba), score=as_is, required=15
    )


def one_pass(make: Callable[[], Any], w: Workload) -> Call:
    def call() -> tuple[Any, Any]:
        model = make()
        for start in range(0, len(w.y), STREAM_BATCH_ROWS):
            rows = slice(start, start + STREAM_BATCH_ROWS)
            model.partial_fit(w.X[rows], w.y[rows], classes=np.arange(w.n_classes))
        return model.coef_, model.intercept_

    return call


def our_pass(w: Workload) -> Call:
    from fastlogreg import LogisticRegression

    return one_pass(partial(LogisticRegression, **w.params), w)


def sgd_classifier_pass(rate: float, w: Workload) -> Call:
    from sklearn.linear_model import SGDClassifier

    tuned = {"learning_rate": "constant", "eta0": rate, "average": True, "shuffle": False}
    return one_pass(partial(SGDClassifier, loss="log_loss", alpha=fits.mean_penalty(w), **tuned), w)


def stream(scale: float, seed: int) -> Contest:
    peers = [
        Entrant("scikit-learn", f"SGDClassifier rate {rate}", partial(sgd_classifier_pass, rate))
        for rate in (0.002, 0.01)
    ]
    w, ours = gaussian(2_000_000, scale, seed), Entrant(OURS, "", our_pass)
    # One pass ends about p / n from the optimum at best, so fewer rows need a looser bar.
    accuracy = max(1e-3, 1000 / len(w.y))
    return like_a_fit(w, "one partial_fit pass", ours=ours, peers=peers, accuracy=accuracy, required=5)


def predict_then_learn(library: str, batches: list[tuple[Any, np.ndarray]]) -> Call:
    """A call that predicts each batch before it learns it, and gives those predictions' log-loss."""
    module = import_module(MODULES[library])
    peer = {"loss": "log_loss", "learning_rate": "constant", "eta0": 0.05}

    def call() -> float:
        model = module.LogisticRegression() if library == OURS else module.SGDClassifier(**peer)
        model.partial_fit(*batches[0], classes=[0, 1])
        losses = []
        for X, y in batches[1:]:
            losses.append(-np.log(model.predict_proba(X)[np.arange(len(y)), y]).mean())
            model.partial_fit(X, y)
        return float(np.mean(losses))

    return call


def hashed_stream(scale: float, seed: int) -> Contest:
    """Rows of 20 factors, whose 61,000 levels are hashed into 2²⁴ columns."""
    rng = np.random.default_rng(seed)
    n_rows = 100 * max(5, round(100 * scale))
    width = int(2**24 * min(1, scale))
    levels = 3050 * np.arange(20) + (3050 * rng.random((n_rows, 20)) ** 3).astype(int)
    y = (rng.normal(0, 0.4, 61_000)[levels].sum(axis=1) + rng.logistic(size=n_rows) > 0).astype(int)
    columns = np.sort(rng.choice(width, 61_000, replace=False))[levels].astype(np.int32).ravel()
    indptr = 20 * np.arange(n_rows + 1, dtype=np.int32)
    X = sp.csr_array((np.ones(len(columns)), columns, indptr), (n_rows, width))
    batches = [(X[start : start + 100], y[start : start + 100]) for start in range(0, n_rows, 100)]
    description = f"predict, then partial_fit, {len(batches)} times on 100 × {width:,} hashed columns"
    return Contest(description, batches, **both(predict_then_learn), score=as_is, accuracy=0.1, required=10)


def sgd(scale: float, seed: int) -> Contest:
    w, ours = gaussian(500_000, scale, seed), Entrant(OURS, "sgd", partial(fits.ours, solver="sgd"))
    return like_a_fit(w, 'solver="sgd"', ours=ours, peers=[fits.PEERS["saga"]], required=4)


def cross_validate(library: str, w: Workload, **params: Any) -> Call:
    """A call that gives the mean held-out log-loss for each C."""
    if library != OURS:
        params |= {"use_legacy_attributes": False, "l1_ratios": (0,)}
    fold_of_row = np.arange(len(w.y)) % 5
    folds = [(np.flatnonzero(fold_of_row != k), np.flatnonzero(fold_of_row == k)) for k in range(5)]
    make = import_module(MODULES[library]).LogisticRegressionCV
    model = make(Cs=CV_CS, cv=folds, scoring="neg_log_loss", **params)
    return lambda: model.fit(w.X, w.y).scores_.reshape(-1, len(CV_CS)).mean(axis=0)


def cv(scale: float, seed: int) -> Contest:
    w = gaussian(500_000, scale, seed)
    description = f"5-fold CV over {len(CV_CS)} values of C, {len(w.y):,} × 50"
    sides = both(cross_validate)  # scikit-learn runs at its defaults
    # Fits within 1e-6 of their optimum differ by more than that on rows they have not seen.
    return Contest(description, w, **sides, score=as_is, accuracy=1e-4, required=4)


def path_Cs(w: Workload) -> np.ndarray:
    """From where the first coefficient enters to a hundred times that."""
    return np.geomspace(1, 100, 100) / np.abs(w.X.T @ (w.y - w.y.mean())).max()


def our_path(w: Workload, **params: Any) -> Call:
    from fastlogreg import regularization_path

    Cs = path_Cs(w)

    def call() -> tuple[Any, Any]:
        path = regularization_path(w.X, w.y, l1_ratio=1.0, Cs=Cs, **params)
        return path.coefs, path.intercepts

    return call


def adelie_path(w: Workload, tol: float) -> Call:
    return fits.adelie_path(w, path_Cs(w), tol)


def path_objectives(w: Workload, answer: tuple[Any, Any]) -> np.ndarray:
    """At every ninth point, the last one included."""
    (coefs, intercepts), Cs = answer, path_Cs(w)
    points = range(0, len(Cs), 9)
    return np.array([fits.objective(replace(w, C=Cs[i]), (coefs[i], intercepts[i])) for i in points])


def path(make: Callable[..., Workload], scale: float, seed: int) -> Contest:
    w = replace(make(scale, seed), l1_ratio=1.0)
    return Contest(
        f"100-point L1 path, {w.describe().partition(', L1')[0]}",
        w,
        Entrant(OURS, "", our_path),
        [Entrant("adelie", "", adelie_path, 6)],
        path_objectives,
        exact=Entrant(OURS, "exact", partial(our_path, tol=fits.EXACT_TOL)),
        required=2,
    )


def our_errors(w: Workload) -> Call:
    from fastlogreg import LogisticRegression

    return lambda: LogisticRegression(penalty=None).fit(w.X, w.y).summary(w.X, w.y).std_err


def statsmodels_errors(w: Workload) -> Call:
    from statsmodels.api import Logit, add_constant

    X = add_constant(w.X)
    return lambda: Logit(w.y, X).fit(disp=False).bse


def standard_errors(scale: float, seed: int) -> Contest:
    w = gaussian(2_000_000, scale, seed)
    sides = Entrant(OURS, "", our_errors), [Entrant("statsmodels", "", statsmodels_errors)]
    return Contest(
        f"fit with standard errors, {len(w.y):,} × 50", w, *sides, as_is, accuracy=1e-3, required=15
    )


def metric_call(name: str, library: str, data: tuple[np.ndarray, np.ndarray]) -> Call:
    if library == OURS:
        function = getattr(import_module("fastlogreg.metrics"), name)
    else:
        function = getattr(import_module("sklearn.metrics"), {"roc_auc": "roc_auc_score"}.get(name, name))
    y, probabilities = data
    return partial(function, y, (probabilities > 0.5).astype(y.dtype) if "matrix" in name else probabilities)


def metric(name: str, required: float, scale: float, seed: int) -> Contest:
    rng = np.random.default_rng(seed)
    signal = rng.standard_normal((scaled(2_000_000, scale), 1))
    data = (
        generators.draw_labels(rng, signal[:, 0]),
        np.exp(reference.log_probabilities(signal, 2.0, -0.5)[:, 1]),
    )
    sides = both(partial(metric_call, name))
    return Contest(f"{name}, {len(signal):,} rows", data, **sides, score=as_is, required=required)


@cache
def cluster() -> Any:
    from distributed import Client

    return Client(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0", memory_limit=0
    )


def on_workers(*arrays: np.ndarray) -> list[Any]:
    import dask.array as da
    from distributed import wait

    def scatter(array: np.ndarray) -> Any:
        blocks = np.array_split(array, DASK_CHUNKS)
        futures = cluster().scatter(blocks, hash=False)
        parts = [da.from_delayed(f, b.shape, meta=b[:0]) for f, b in zip(futures, blocks, strict=True)]
        return da.concatenate(parts).persist()

    placed = [scatter(array) for array in arrays]
    wait(placed)
    return placed


def our_dask(w: Workload) -> Call:
    X, y = on_workers(w.X, w.y)
    return fits.ours(replace(w, X=X, y=y))


def dask_glm(w: Workload, tol: float) -> Call:
    """Its Newton method takes no penalty, which moves this objective by far less than the accuracy."""
    from dask_glm.algorithms import newton

    X, y = on_workers(np.column_stack([w.X, np.ones(len(w.y))]), w.y)
    return lambda: np.split(np.asarray(newton(X, y, tol=tol, normalize=False)), [-1])


def dask(scale: float, seed: int) -> Contest:
    ours, peer = Entrant(OURS, "", our_dask), Entrant("dask-glm", "newton", dask_glm, 1)
    return like_a_fit(
        gaussian(2_000_000, scale, seed), "two Dask workers", ours=ours, peers=[peer], required=4
    )


NEW_PROCESS = """
import json, sys, numpy
from {module} import {estimator}
X, y = (numpy.load(f"{{sys.argv[1]}}/{{name}}.npy") for name in "Xy")
model = {estimator}({arguments}).fit(X, y)
print(json.dumps([model.coef_.tolist(), numpy.ravel(model.intercept_).tolist()]))
"""


def new_process(module: str, estimator: str, arguments: str, cold: bool, w: Workload) -> Call:
    """A call that starts Python, imports and fits. With `cold`, Numba's cache is empty."""
    script = NEW_PROCESS.format(module=module, estimator=estimator, arguments=arguments)

    def call() -> Any:
        with tempfile.TemporaryDirectory() as folder:
            np.save(f"{folder}/X.npy", w.X)
            np.save(f"{folder}/y.npy", w.y)
            environment = os.environ | ({"NUMBA_CACHE_DIR": folder} if cold else {})
            return json.loads(
                subprocess.check_output([sys.executable, "-c", script, folder], env=environment)
            )

    return call


our_process = partial(new_process, "fastlogreg", "LogisticRegression", "")


def first_fit(scale: float, seed: int) -> Contest:
    w = gaussian(20_000, max(scale, 0.2), seed)  # smaller data would compile nothing
    arguments = f"alpha={fits.mean_penalty(w)}, l1_ratio=0.0"
    peer = Entrant("skglm", "", partial(new_process, "skglm", "SparseLogisticRegression", arguments, True))
    ours = Entrant(OURS, "", partial(our_process, True))
    return like_a_fit(
        w, "first fit ever, with compilation", ours=ours, peers=[peer], ceiling=8, warm_up=False
    )


TOY_SCRIPT = """
import json, warnings
from sklearn import datasets
from {module} import LogisticRegression
warnings.simplefilter("ignore")
loaders = datasets.load_iris, datasets.load_breast_cancer, datasets.load_digits
tables = (load(return_X_y=True) for load in loaders)
print(json.dumps([LogisticRegression().fit(X, y).score(X, y) for X, y in tables]))
"""


def toy_script(library: str, data: Any) -> Call:
    def call() -> Any:
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-c", TOY_SCRIPT.format(module=MODULES[library])]
            return json.loads(subprocess.check_output(command, env=os.environ | {"NUMBA_CACHE_DIR": folder}))

    return call


def first_script(scale: float, seed: int) -> Contest:
    """The accuracies agree only roughly, since scikit-learn's default fit stops early on these raw tables."""
    description = "new process, empty JIT cache: fit and score three toy data sets"
    return Contest(description, None, **both(toy_script), score=as_is, accuracy=0.05, required=0.8)


def warm_start_up(scale: float, seed: int) -> Contest:
    setup = partial(new_process, "sklearn.linear_model", "LogisticRegression", "", False)
    ours, peer = Entrant(OURS, "", partial(our_process, False)), Entrant("scikit-learn", "", setup)
    w = WORKLOADS["small"](scale, seed)
    return like_a_fit(w, "new process: import and fit", ours=ours, peers=[peer], required=0.8)


JOBS: dict[str, Callable[[float, int], Contest]] = {
    "memory": memory,
    "threads": threads,
    "predict_one": partial(predict, 1, 15),
    "predict_csr_row": predict_csr_row,
    "predict_many": partial(predict, 2_000_000, 2),
    "partial_fit": stream,
    "hashed_stream": hashed_stream,
    "sgd": sgd,
    "cv": cv,
    "path_wide": partial(path, WORKLOADS["wide_l1"]),
    "path_tall": partial(path, lambda scale, seed: WORKLOADS["messy_l1"](scale / 10, seed)),
    "standard_errors": standard_errors,
    "confusion_matrix": partial(metric, "confusion_matrix", 10),
    "log_loss": partial(metric, "log_loss", 10),
    "roc_auc": partial(metric, "roc_auc", 3),
    "first_fit": first_fit,
    "first_script": first_script,
    "start_up": warm_start_up,
    "dask": dask,
}

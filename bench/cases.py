"""The regression cases, shared by the pytest-benchmark suite and `bench.compare`.

A case takes a scale and gives a call to time and a check that raises if the call's answer is wrong.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse as sp
import scipy.special

import fastlogreg
from bench import frames, jobs, many, reference
from bench.contest import Contest
from bench.measure import Call
from bench.workloads import WORKLOADS, Workload, scaled

Case = tuple[Call, Callable[[Any], None]]
Make = Callable[[float], Workload]

SCALES = {"quick": 0.05, "full": 1.0}
PROMISED_GAP = 1e-6

STORAGE: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "dense": ("gaussian", np.ascontiguousarray),
    "fortran": ("gaussian", np.asfortranarray),
    "float32": ("gaussian", lambda X: X.astype(np.float32)),
    "csr": ("onehot_l2", sp.csr_matrix),
    "csc": ("onehot_l2", sp.csc_matrix),
}


def stored(storage: str, scale: float) -> Workload:
    name, convert = STORAGE[storage]
    workload = WORKLOADS[name](scale / 2, 0)
    return replace(workload, X=convert(workload.X))


def link(name: str, truth: Callable[[np.ndarray], np.ndarray], scale: float) -> Case:
    margins = 5 * np.random.default_rng(0).standard_normal(scaled(10_000_000, scale))
    call = partial(getattr(fastlogreg, name), margins)
    return call, lambda answer: np.testing.assert_allclose(answer, truth(margins), rtol=1e-13)


def some_coefficients(w: Workload) -> tuple[np.ndarray, np.ndarray]:
    outputs = 1 if w.n_classes == 2 else w.n_classes
    return 0.1 * np.random.default_rng(0).standard_normal((outputs, w.X.shape[1])), np.full(outputs, -0.5)


def gradient(make: Make, scale: float) -> Case:
    w = make(scale)
    coef, intercept = some_coefficients(w)

    def check(answer: tuple[Any, ...]) -> None:
        for found, expected in zip(answer, reference.loss_and_gradient(w, coef, intercept), strict=True):
            np.testing.assert_allclose(np.ravel(found), np.ravel(expected), rtol=1e-9, atol=1e-7)

    return partial(fastlogreg.loss_and_gradient, w.X, w.y, coef, intercept), check


def fit(make: Make, scale: float, solver: str = "auto", **changes: Any) -> Case:
    w = replace(make(scale), **changes)
    model = fastlogreg.LogisticRegression(**w.params, solver=solver)

    def check(fitted: Any) -> None:
        assert fitted.converged_, "the fit did not converge"
        gap = reference.room_to_improve(w, fitted.coef_, fitted.intercept_)
        assert gap <= PROMISED_GAP, f"the objective can be lowered by {gap:.1e}"

    return partial(model.fit, w.X, w.y, w.sample_weight), check


def predict(make: Make, scale: float) -> Case:
    w, model = make(scale), fastlogreg.LogisticRegression()
    (model.coef_, model.intercept_), model.classes_ = some_coefficients(w), np.arange(w.n_classes)

    def check(answer: np.ndarray) -> None:
        expected = np.exp(reference.log_probabilities(w.X, model.coef_, model.intercept_))
        np.testing.assert_allclose(answer, expected, rtol=1e-6)

    return partial(model.predict_proba, w.X), check


def sparse_stream(scale: float) -> Case:
    w = stored("csr", scale)

    def check(answer: tuple[Any, Any]) -> None:
        coef, intercept = answer
        best = fastlogreg.LogisticRegression(**w.params).fit(w.X, w.y)
        found, optimum = reference.objective(w, *answer), reference.objective(w, best.coef_, best.intercept_)
        untrained = reference.objective(w, 0 * coef, scipy.special.logit(w.y.mean()))
        assert found < (optimum + untrained) / 2, "one pass did not get half way to the optimum"

    return jobs.our_pass(w), check


def our_side(make: Callable[[float, int], Contest], scale: float) -> Case:
    """Our side of a race, checked against its tight fit or else its peer."""
    contest = make(scale, 0)

    def check(answer: Any) -> None:
        truth = (contest.exact or contest.peers[0]).setup(contest.data)()
        found, expected = contest.score(contest.data, answer), contest.score(contest.data, truth)
        np.testing.assert_allclose(found, expected, rtol=contest.accuracy)

    return contest.ours.setup(contest.data), check


INPUTS: dict[str, Make] = {storage: partial(stored, storage) for storage in STORAGE}
SOFTMAX: dict[str, Make] = {"softmax": WORKLOADS["multiclass"]}
RACES = {name: make for name, make in jobs.JOBS.items() if name not in ("memory", "threads", "sgd", "dask")}

CASES: dict[str, Callable[[float], Case]] = {
    "kernel-sigmoid": partial(link, "sigmoid", scipy.special.expit),
    "kernel-log_sigmoid": partial(link, "log_sigmoid", scipy.special.log_expit),
    **{f"kernel-gradient-{name}": partial(gradient, make) for name, make in (INPUTS | SOFTMAX).items()},
    **{
        f"{solver}-{name}": partial(fit, make, solver=solver, l1_ratio=l1_ratio)
        for solver, l1_ratio in (("newton", 0.0), ("cd", 1.0), ("sgd", 0.0))
        for name, make in INPUTS.items()
    },
    **{f"auto-{name}": partial(fit, make) for name, make in WORKLOADS.items()},
    **{f"predict-{name}": partial(predict, make) for name, make in (INPUTS | SOFTMAX).items()},
    **{
        f"job-{name}": partial(our_side, make)
        for name, make in (RACES | frames.frame_races("frame", frames.generated)).items()
        if name != "predict_many"
    },
    **{
        f"job-{name}": partial(our_side, frames.LARGE_RACES[name])
        for name in ("large_frame_l1", "large_frame_polars_text", "levels_100000")
    },
    **{f"job-{name}": partial(our_side, make) for name, make in many.RACES.items() if "memory" not in name},
    "job-partial_fit-csr": sparse_stream,
}

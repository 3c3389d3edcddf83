"""Races for many models in one call, and for many classes."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from bench import fits, generators, reference
from bench.contest import OURS, Contest, Entrant
from bench.jobs import as_is
from bench.measure import Call
from bench.workloads import WORKLOADS, Maker, Workload, scaled

# Answers are judged on about this many of the models, evenly spaced.
JUDGED_MODELS = 8
GROUP_ROWS = 200


class Models(NamedTuple):
    """The arguments of `fit_many`. With `by`, the groups are consecutive runs of GROUP_ROWS rows."""

    X: Any
    y: np.ndarray
    sample_weight: np.ndarray | None = None
    by: np.ndarray | None = None
    C: float = 1.0

    @property
    def count(self) -> int:
        if self.by is not None:
            return len(self.y) // GROUP_ROWS
        return (self.y if self.sample_weight is None else self.sample_weight).shape[1]

    def single(self, k: int) -> Workload:
        if self.by is not None:
            rows = slice(k * GROUP_ROWS, (k + 1) * GROUP_ROWS)
            return Workload(self.X[rows], self.y[rows], self.C)
        if self.sample_weight is None:
            return Workload(self.X, self.y[:, k], self.C)
        return Workload(self.X, self.y, self.C, sample_weight=self.sample_weight[:, k])


def groups(scale: float, seed: int) -> Models:
    rng = np.random.default_rng(seed)
    by = np.arange(max(2, round(10_000 * scale))).repeat(GROUP_ROWS)
    X = rng.standard_normal((len(by), 8))
    margins = np.einsum("ij,ij->i", X, rng.normal(0, 0.5, (by[-1] + 1, 8))[by])
    return Models(X, (margins + rng.logistic(size=len(by)) > 0).astype(np.int64), by=by, C=np.inf)


def bootstraps(scale: float, seed: int) -> Models:
    X, y = generators.gaussian(scaled(10_000, scale), 20, seed)
    return Models(X, y, np.random.default_rng(seed).poisson(1.0, (len(y), 200)).astype(np.float64))


def with_targets(X: Any, seed: int, count: int = 32) -> Models:
    """Targets of which from a twentieth to a half are positive."""
    rng = np.random.default_rng(seed)
    signals = X @ rng.standard_normal((X.shape[1], count)).astype(X.dtype)
    return Models(X, np.column_stack([generators.draw_labels(rng, s, rng.uniform(-4, 0)) for s in signals.T]))


def probes(scale: float, seed: int) -> Models:
    return with_targets(generators.embeddings(scaled(50_000, scale), 768, seed, classes=10)[0], seed)


def tags(scale: float, seed: int) -> Models:
    return with_targets(generators.tfidf(scaled(20_000, scale), scaled(200_000, scale), seed)[0], seed)


def tags_of(make: Maker, scale: float, seed: int, count: int = 32) -> Models:
    """A tag for each class of a data set, and then for pairs of classes."""
    w = make(scale, seed)
    first = np.arange(count) % w.n_classes
    second = (first + np.arange(count) // w.n_classes) % w.n_classes
    return Models(w.X, ((w.y[:, None] == first) | (w.y[:, None] == second)).astype(np.int64))


def at_once(data: Models, **params: Any) -> Call:
    from fastlogreg import LogisticRegression, fit_many

    def call() -> tuple[Any, Any]:
        model = LogisticRegression(C=data.C, **params)
        models = fit_many(model, data.X, data.y, by=data.by, sample_weight=data.sample_weight)
        return models.coef_, models.intercept_

    return call


def in_a_loop(data: Models) -> Call:
    calls = [fits.ours(data.single(k)) for k in range(data.count)]
    return lambda: tuple(zip(*(call() for call in calls), strict=True))


def polars_ds(data: Models, tol: float) -> Call:
    import polars as pl
    from polars_ds import logistic_reg

    features = pl.DataFrame(data.X)
    frame = features.with_columns(y=data.y, by=data.by)
    fit = logistic_reg(*features.columns, target="y", add_bias=True, tol=tol).alias("coef")

    def call() -> tuple[Any, Any]:
        coef = np.reshape(frame.group_by("by").agg(fit).sort("by")["coef"].to_list(), (data.count, -1))
        return coef[:, :-1], coef[:, -1]

    return call


def objectives(data: Models, answer: tuple[Any, Any]) -> np.ndarray:
    coefs, intercepts = answer
    judged = range(0, data.count, max(1, data.count // JUDGED_MODELS))
    return np.array(
        [reference.objective(data.single(k), np.atleast_2d(coefs[k]), intercepts[k]) for k in judged]
    )


def many_fits(make: Callable[[float, int], Models], required: float, scale: float, seed: int) -> Contest:
    data = make(scale, seed)
    peer = (
        Entrant(OURS, "in a loop", in_a_loop) if data.by is None else Entrant("polars-ds", "", polars_ds, 3)
    )
    return Contest(
        f"{data.count:,} models, each {data.single(0).describe()}",
        data,
        Entrant(OURS, "fit_many", at_once),
        [peer],
        objectives,
        exact=Entrant(OURS, "exact", partial(at_once, tol=fits.EXACT_TOL)),
        required=required,
    )


def predict_classes(w: Workload) -> Call:
    from fastlogreg import LogisticRegression

    return partial(LogisticRegression().fit(w.X, w.y).predict, w.X)


def class_memory(is_fit: bool, scale: float, seed: int) -> Contest:
    w = WORKLOADS["classes_1000"](scale, seed)
    n_cells = len(w.y) * w.n_classes
    if is_fit:
        contest = fits.fit_contest(w, [])
        return replace(
            contest,
            description=f"extra memory, {w.describe()}",
            unit="bytes",
            required=None,
            ceiling=10 * n_cells,
        )
    ours = Entrant(OURS, "", predict_classes)
    return Contest(f"memory of predict, {w.describe()}", w, ours, [], accuracy, unit="bytes", ceiling=n_cells)


def accuracy(w: Workload, labels: np.ndarray) -> float:
    return float(np.mean(labels == w.y))


def scored_document(is_one_call: bool, data: tuple[Any, Any]) -> Call:
    from fastlogreg import LogisticRegression, fit_many

    X, y = data
    models = fit_many(LogisticRegression(), X, y)
    document = X[[np.argsort(np.diff(X.indptr))[X.shape[0] // 2]]]
    if is_one_call:
        return partial(models.predict_proba, document)
    singles = list(models.values())
    return lambda: np.array([[model.predict_proba(document)[0, 1] for model in singles]])


def one_document(make: Callable[[float, int], Models], scale: float, seed: int) -> Contest:
    X = sp.csr_array(make(scale, seed).X)
    data = X, with_targets(X, seed, 200).y
    sides = (
        Entrant(OURS, "", partial(scored_document, True)),
        [Entrant(OURS, "in a loop", partial(scored_document, False))],
    )
    return Contest("a document of median length against 200 tags", data, *sides, as_is, ceiling=2e-4)


def text_races(name: str, make: Callable[[float, int], Models]) -> dict[str, Callable[[float, int], Contest]]:
    return {f"{name}_tags": partial(many_fits, make, 2.5), f"{name}_document": partial(one_document, make)}


RACES: dict[str, Callable[[float, int], Contest]] = {
    "many_groups": partial(many_fits, groups, 5),
    "many_bootstraps": partial(many_fits, bootstraps, 5),
    "many_targets": partial(many_fits, probes, 4),
    **text_races("many", tags),
    "classes_1000_memory": partial(class_memory, True),
    "classes_1000_predict_memory": partial(class_memory, False),
}

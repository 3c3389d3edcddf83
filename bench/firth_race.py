"""The race of Firth's fit against firthmodels."""

from functools import partial
from importlib import import_module

import numpy as np

from bench import generators
from bench.contest import OURS, Contest, Entrant
from bench.jobs import as_is
from bench.measure import Call
from bench.workloads import Workload, scaled


def firth_fit(library: str, w: Workload) -> Call:
    if library == OURS:
        model = import_module("fastlogreg").LogisticRegression(penalty="firth")
    else:
        model = import_module("firthmodels").FirthLogisticRegression(backend="numba")
    return lambda: np.append(model.fit(w.X, w.y).coef_, model.intercept_)


def firth(scale: float, seed: int) -> Contest:
    w = Workload(*generators.gaussian(scaled(100_000, scale), 30, seed))
    ours = Entrant(OURS, "", partial(firth_fit, OURS))
    peer = Entrant("firthmodels", "numba", partial(firth_fit, "firthmodels"))
    return Contest(f"Firth's fit, {len(w.y):,} × 30", w, ours, [peer], as_is, accuracy=1e-3, required=3)

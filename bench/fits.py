"""The same fit in every library, and which libraries can be the fastest on which kind of data.

Each function takes a workload, prepares what the library needs (its preferred storage, outside the timing)
and returns a call that gives `(coef, intercept)`.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import joblib
import numpy as np
import scipy.sparse as sp

from bench import reference
from bench.contest import OURS, Contest, Entrant
from bench.measure import Call
from bench.workloads import Workload

# High enough that only the tolerance or the time limit ends a peer's fit.
MAX_ITER = 100_000
# The `tol` of the fit that stands for the optimum: a gap of 1e-10.
EXACT_TOL = 1e-8
# Beyond this many coefficients, peers that factor a Hessian are out of the running.
HESSIAN_COEFFICIENTS = 800
# Below this many cells a fit is mostly overhead, and other peers win.
SMALL_CELLS = 100_000


def fit_call(model: Any, w: Workload) -> Call:
    weights = {} if w.sample_weight is None else {"sample_weight": w.sample_weight}

    def call() -> tuple[Any, Any]:
        model.fit(w.X, w.y, **weights)
        return model.coef_, model.intercept_

    return call


def mean_penalty(w: Workload) -> float:
    """The penalty's strength for libraries that average the loss instead of summing it."""
    return 1 / (w.C * (len(w.y) if w.sample_weight is None else w.sample_weight.sum()))


def by_columns(X: Any) -> Any:
    return X.tocsc() if sp.issparse(X) else np.asfortranarray(X)


def ours(w: Workload, **params: Any) -> Call:
    from fastlogreg import LogisticRegression

    return fit_call(LogisticRegression(**w.params, **params), w)


def scikit_learn(w: Workload, tol: float, **params: Any) -> Call:
    from sklearn.linear_model import LogisticRegression

    return fit_call(LogisticRegression(**w.params, tol=tol, max_iter=MAX_ITER, random_state=0, **params), w)


def intelex(w: Workload, tol: float) -> Call:
    from sklearnex.linear_model import LogisticRegression

    return fit_call(LogisticRegression(C=w.C, tol=tol, max_iter=MAX_ITER), w)


def glum(w: Workload, tol: float) -> Call:
    from glum import GeneralizedLinearRegressor

    model = GeneralizedLinearRegressor(
        family="binomial", alpha=mean_penalty(w), l1_ratio=w.l1_ratio, gradient_tol=tol, max_iter=MAX_ITER
    )
    return fit_call(model, replace(w, X=w.X.tocsc()) if sp.issparse(w.X) else w)


def snapml(w: Workload, tol: float) -> Call:
    from snapml import LogisticRegression

    model = LogisticRegression(
        regularizer=1 / w.C, fit_intercept=True, tol=tol, max_iter=MAX_ITER, n_jobs=joblib.cpu_count()
    )
    return fit_call(model, w)


def skglm(w: Workload, tol: float) -> Call:
    from skglm import SparseLogisticRegression

    X = by_columns(w.X.astype(np.float64, copy=False))
    make = partial(SparseLogisticRegression, l1_ratio=w.l1_ratio, max_iter=MAX_ITER)
    make(alpha=1e-6, max_iter=2).fit(by_columns(X[:50, :50]), np.arange(min(50, len(w.y))) % 2)  # compiles

    def call() -> tuple[Any, Any]:
        model = make(alpha=mean_penalty(w), tol=tol).fit(X, w.y)
        return model.coef_, model.intercept_

    return call


def adelie_path(w: Workload, Cs: np.ndarray, tol: float) -> Call:
    """A call that gives a row of coefficients and an intercept for each C."""
    import adelie

    X, y, cores = by_columns(w.X.astype(np.float64, copy=False)), w.y.astype(np.float64), joblib.cpu_count()
    wrap = adelie.matrix.sparse if sp.issparse(X) else adelie.matrix.dense

    def call() -> tuple[Any, Any]:
        state = adelie.grpnet(
            wrap(X, method="naive", n_threads=cores),
            adelie.glm.binomial(y, weights=w.sample_weight),
            alpha=w.l1_ratio,
            lmda_path=mean_penalty(w) * w.C / Cs,
            tol=tol,
            irls_tol=tol,
            early_exit=False,
            n_threads=cores,
            progress_bar=False,
        )
        return state.betas, state.intercepts

    return call


def adelie(w: Workload, tol: float) -> Call:
    return adelie_path(w, np.array([w.C]), tol)


def liblinear(w: Workload, tol: float) -> Call:
    from liblinear.liblinearutil import train

    X = sp.csr_matrix(w.X, dtype=np.float64)
    # -B 1 -R adds an intercept and leaves it unpenalised.
    options = f"-q -s {6 if w.l1_ratio else 0} -c {w.C} -e {tol} -B 1 -R"

    def call() -> tuple[Any, Any]:
        model = train(w.y, X, options)
        weights = np.ctypeslib.as_array(model.w, (X.shape[1] + 1,)) * (1 if model.label[0] == 1 else -1)
        return weights[:-1], weights[-1]

    return call


def solver(name: str, digits: int, **params: Any) -> Entrant:
    return Entrant("scikit-learn", name, partial(scikit_learn, solver=name, **params), digits)


PEERS = {
    "lbfgs": solver("lbfgs", 6),
    "newton-cg": solver("newton-cg", 5),
    "newton-cholesky": solver("newton-cholesky", 3),
    "saga": solver("saga", 3),
    # This one penalises its intercept, which a larger constant column makes negligible.
    "liblinear": solver("liblinear", 3, intercept_scaling=10),
    "intelex": Entrant("scikit-learn-intelex", "lbfgs", intelex, 0),
    "glum": Entrant("glum", "", glum, 3),
    "snapml": Entrant("snapml", "", snapml, 4),
    "skglm": Entrant("skglm", "", skglm, 5),
    "adelie": Entrant("adelie", "", adelie, 6),
    "liblinear-official": Entrant("liblinear-official", "", liblinear, 3),
}


def entrant(name: str, w: Workload) -> Entrant:
    if name == "intelex":  # its tolerance is on the summed gradient, so more rows need fewer digits
        return replace(PEERS[name], digits=max(-2, round(7 - 1.5 * np.log10(len(w.y)))))
    return PEERS[name]


def able(w: Workload) -> list[str]:
    """The peers that can minimise this objective."""
    names = {"saga", "glum", "adelie"}
    if w.l1_ratio == 0:
        names |= {"lbfgs", "newton-cg", "newton-cholesky", "intelex", "snapml"}
    else:
        names |= {"skglm"}
    if w.l1_ratio in (0, 1):
        names |= {"liblinear", "liblinear-official"}
    if w.n_classes > 2:
        names &= {"saga", "lbfgs", "newton-cg", "newton-cholesky", "intelex"}
    if w.sample_weight is not None:
        names -= {"skglm", "snapml", "liblinear-official"}
    return [name for name in PEERS if name in names]


def shortlist(w: Workload) -> list[str]:
    """The peers that can be the fastest on this kind of data, the likeliest first."""
    n, p = w.X.shape
    sparse, hessian = sp.issparse(w.X), p * (w.n_classes - 1) <= HESSIAN_COEFFICIENTS
    if w.n_classes > 2 and w.l1_ratio:
        names = ["saga"]
    elif w.n_classes > 2:
        names = ["newton-cholesky"] * hessian + ["newton-cg", "lbfgs" if sparse else "intelex"]
    elif w.l1_ratio and (sparse or p > n):
        names = ["adelie", "liblinear-official"] if sparse else ["skglm", "adelie"]
    elif w.l1_ratio:
        names = ["glum", "adelie"]
    elif sparse:
        names = ["newton-cholesky"] * hessian + ["liblinear-official", "snapml", "newton-cg"]
    elif n * p < SMALL_CELLS:
        names = ["liblinear", "lbfgs"] + ["newton-cholesky"] * hessian
    else:
        names = ["newton-cholesky", "intelex", "glum"] if hessian else ["intelex", "newton-cg", "lbfgs"]
    return [name for name in names if name in able(w)]


def objective(w: Workload, answer: tuple[Any, Any]) -> float:
    coef, intercept = answer
    return reference.objective(w, coef.toarray() if sp.issparse(coef) else coef, intercept)


def fit_contest(w: Workload, peers: list[str] | None = None) -> Contest:
    """The default fit against the shortlist, or against those of the named peers that can do it."""
    names = shortlist(w) if peers is None else [name for name in peers if name in able(w)]
    return Contest(
        w.describe(),
        w,
        Entrant(OURS, "", ours),
        [entrant(name, w) for name in names],
        objective,
        exact=Entrant(OURS, "exact", partial(ours, tol=EXACT_TOL)),
        required=w.required,
    )

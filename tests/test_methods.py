"""Each method alone, on every kind of problem that it accepts; and the plan that chooses among them."""

from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from scipy.optimize import minimize_scalar

import fastlogreg
from fastlogreg import ConvergenceWarning, LogisticRegression, regularization_path
from fastlogreg.design import gram_matrix, numpy_matrix
from fastlogreg.objective.interface import Shape
from fastlogreg.objective.penalty import Penalty
from fastlogreg.out_of_core import sampling
from fastlogreg.solvers import driver
from fastlogreg.solvers.methods.dual_ascent import DualAscent
from fastlogreg.solvers.methods.interior_point import InteriorPoint
from fastlogreg.solvers.methods.lbfgs import Lbfgs
from fastlogreg.solvers.methods.line_search import LineSearch
from fastlogreg.solvers.methods.newton_cg import NewtonCG
from fastlogreg.solvers.methods.newton_cholesky import NewtonCholesky
from fastlogreg.solvers.methods.plain_newton import PlainNewton
from fastlogreg.solvers.methods.sgd import Sgd
from fastlogreg.solvers.methods.svrg import Schedule
from fastlogreg.solvers.methods.working_set import WorkingSet
from fastlogreg.solvers.plan import Beginning, Plan, Request, plan
from fastlogreg.solvers.subproblem import cholesky
from fastlogreg.solvers.subproblem.newton_system import SweptSystem
from tests.exact import Objective, gap
from tests.promise import draw_labels, quiet_fit
from tests.reference import make_data, objective, reached

PENALTIES = {
    "l2": {},
    "none": {"C": np.inf},
    "l1": {"l1_ratio": 1, "C": 0.1},
    "elastic net": {"l1_ratio": 0.5, "C": 0.1},
    "bounds": {"bounds": (-0.1, 0.3)},
    "free column": {"l1_ratio": 1, "C": 0.1, "penalty_factor": np.r_[0, np.ones(11)]},
}
SMOOTH, SPARSE_SOLUTION = ["l2", "none"], ["l1", "elastic net", "free column"]
IN_MEMORY, ANYWHERE = ["dense", "sparse"], ["dense", "sparse", "batches"]
# Each method, with the penalties, sources and numbers of classes that it accepts.
METHODS = {
    "Newton-Cholesky": (NewtonCholesky(), PENALTIES, ANYWHERE, [2, 3]),
    "by coordinates": (NewtonCholesky(system=SweptSystem), SMOOTH, ANYWHERE, [2, 3]),
    "reusing a Hessian": (NewtonCholesky(reuse=True), PENALTIES, ANYWHERE, [2, 3]),
    "subsampled Newton": (NewtonCholesky(n_terms=900), PENALTIES, IN_MEMORY, [2, 3]),
    "plain Newton": (PlainNewton(), PENALTIES, IN_MEMORY, [2]),
    "Newton-CG with FISTA": (NewtonCG(), PENALTIES, ANYWHERE, [2, 3]),
    "Newton-CG by columns": (NewtonCG(by_columns=True), PENALTIES, IN_MEMORY, [2, 3]),
    "dual ascent": (DualAscent(10), ["l2", *SPARSE_SOLUTION], ["sparse"], [2, 3]),
    "working set": (WorkingSet(), SPARSE_SOLUTION, ANYWHERE, [2, 3]),
    "whitened SGD": (Sgd(Schedule(), True, (NewtonCholesky(),)), PENALTIES, IN_MEMORY, [2, 3]),
    "scaled SGD": (Sgd(Schedule(), False, (NewtonCG(),)), PENALTIES, IN_MEMORY, [2, 3]),
    "L-BFGS": (Lbfgs(50), SMOOTH, IN_MEMORY, [2, 3]),
    "interior point": (InteriorPoint(with_matrix=True), PENALTIES, IN_MEMORY, [2, 3]),
    "interior point by CG": (InteriorPoint(with_matrix=False), SMOOTH, IN_MEMORY, [2, 3]),
}
# These have no certificate, and hand over at about this gap.
UNCERTIFIED = {"L-BFGS": 1e-6, "interior point": 1e-3, "interior point by CG": 1e-3}
ONLY_KERNELS = ["subsampled Newton", "Newton-CG by columns", "dual ascent", "whitened SGD", "scaled SGD"]
ROUTES = {name: ["kernels"] if name in ONLY_KERNELS else ["kernels", "numpy"] for name in METHODS}
ROUTES["plain Newton"] = ["numpy"]
CASES = [
    (name, penalty, source, n_classes, route)
    for name, (_, penalties, sources, class_counts) in METHODS.items()
    for penalty in penalties
    for source in sources
    for n_classes in class_counts
    for route in ROUTES[name]
    if route == "kernels" or source == "dense"
]


def take_route(route, monkeypatch):
    monkeypatch.setattr(numpy_matrix, "SMALL_ENTRIES", 10**5 if route == "numpy" else -1)


@cache
def weighted_rows(n_classes):
    random = np.random.default_rng(0)
    X, y = make_data(3000, 12, n_classes, density=0.5)
    return X, y, random.exponential(size=3000), random.normal(0, 0.3, 3000 if n_classes == 2 else (3000, 3))


@pytest.mark.filterwarnings("ignore:The fit failed to converge")
@pytest.mark.parametrize(("name", "penalty", "source", "n_classes", "route"), CASES)
def test_each_method_alone(name, penalty, source, n_classes, route, monkeypatch):
    take_route(route, monkeypatch)

    def only_this(shape, penalty, request, *more, **named):
        return (
            plan(shape, penalty, request, *more, **named) if request.restricted else Plan((METHODS[name][0],))
        )

    monkeypatch.setattr(driver, "plan", only_this)
    monkeypatch.setattr(sampling, "USUAL_BYTES", 2**10)
    X, y, weights, offset = weighted_rows(n_classes)
    model = LogisticRegression(**PENALTIES[penalty])
    if name.startswith("interior"):  # it runs only where some row is saturated
        offset = offset.copy()
        offset.reshape(3000, -1)[0, -1] = 40 if y[0] == n_classes - 1 else -40
    if source == "batches":
        model.fit_batches(lambda: [(X, y, {"sample_weight": weights, "offset": offset})])
    else:
        model.fit(sp.csr_array(X) if source == "sparse" else X, y, weights, offset=offset)
    assert model.converged_ == (name not in UNCERTIFIED)
    assert gap(model, X, y, sample_weight=weights, offset=offset) <= UNCERTIFIED.get(name, 1e-6)


@pytest.mark.parametrize("name", [name for name in METHODS if name not in UNCERTIFIED])
@pytest.mark.parametrize("tol", [1, 1e-2])
def test_a_certificate_covers_the_true_gap(name, tol, monkeypatch):
    method, penalties, sources, _ = METHODS[name]
    take_route(ROUTES[name][0], monkeypatch)
    results, conclude = [], driver.certified_result
    monkeypatch.setattr(
        driver, "certified_result", lambda *given: results.append(conclude(*given)) or results[-1]
    )
    monkeypatch.setattr(
        driver,
        "plan",
        lambda *given, **named: plan(*given, **named) if given[2].restricted else Plan((method,)),
    )
    X, y, weights, offset = weighted_rows(2)
    for penalty in penalties:
        model = quiet_fit(
            sp.csr_array(X) if "sparse" in sources else X, y, weights, offset, tol=tol, **PENALTIES[penalty]
        )
        reference = Objective(model, X, y, weights, offset)
        coef = reference.coef_of(model)
        assert (
            reference.value(coef) - reference.value(reference.polish(coef))
            <= results[-1].certificate.gap + 1e-9
        )


def shape_of(n_rows, n_features, n_classes=2, row_entries=None, in_memory=True):
    length = row_entries or n_features
    costs = 30.0 * n_rows * length * (n_classes - 1), length**2 / 2 + 100.0
    return Shape(n_rows, n_features, n_rows * length, n_classes, bool(row_entries), in_memory, *costs)


@pytest.mark.parametrize(
    ("shape", "l1", "l2", "methods", "beginning"),
    [
        (replace(shape_of(500, 20), is_compiled=False), 0, 1, [PlainNewton, NewtonCholesky], Beginning.GIVEN),
        (replace(shape_of(500, 20), is_compiled=False), 1, 0, [PlainNewton, NewtonCholesky], Beginning.GIVEN),
        (shape_of(10**6, 50), 0, 1, [NewtonCholesky], Beginning.SAMPLE),
        (shape_of(500, 40_000), 0, 1, [NewtonCG, InteriorPoint, NewtonCG], Beginning.ROW_SPACE),
        (shape_of(500, 40_000), 1, 0, [WorkingSet], Beginning.GIVEN),
        (shape_of(10**6, 10**5, row_entries=20), 0, 1, [DualAscent, NewtonCG], Beginning.GIVEN),
        (shape_of(10**6, 10**5, row_entries=20), 0, 0, [NewtonCG], Beginning.GIVEN),
        (shape_of(10**6, 10**5, row_entries=20, in_memory=False), 0, 1, [NewtonCG], Beginning.GIVEN),
    ],
)
def test_the_plan_needs_only_a_shape(shape, l1, l2, methods, beginning):
    chosen = plan(shape, Penalty.on_features(shape.n_features, l1, l2), Request())
    assert [type(method) for method in chosen.methods] == methods
    assert chosen.beginning is beginning


def test_only_the_driver_says_converged_and_only_certificates_make_them():
    package = Path(fastlogreg.__file__).parent
    sources = {
        path.relative_to(package).as_posix(): path.read_text("utf-8") for path in package.rglob("*.py")
    }
    assert [name for name, text in sources.items() if ", Status.CONVERGED, " in text] == ["solvers/driver.py"]
    makers = {name.rpartition("/")[0] for name, text in sources.items() if " Certificate(" in text}
    assert makers == {"solvers/certificates"}


@cache
def route_data(route):
    random = np.random.default_rng(0)
    if route == "sparse":
        X = sp.random_array((3000, 6000), density=0.003, format="csr", rng=random)
        return X, draw_labels(X @ random.standard_normal(6000))
    return make_data(
        *{"small": (300, 5), "tall": (60_000, 8), "wide": (80, 900), "square": (2000, 700)}[route]
    )


routes = pytest.mark.parametrize("route", ["small", "tall", "wide", "square", "sparse"])


@routes
@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_max_iter_cuts_the_same_history_short(route, l1_ratio):
    X, y = route_data(route)
    whole = quiet_fit(X, y, C=100, l1_ratio=l1_ratio, tol=1e-8)
    n_iter = whole.n_iter_[0]
    assert len(whole.history_["objective"]) == n_iter + 1 or route == "small"
    assert quiet_fit(X, y, C=100, l1_ratio=l1_ratio, tol=1e-8, max_iter=max(n_iter, 12)).n_iter_[0] == n_iter
    if n_iter > 4:
        with pytest.warns(ConvergenceWarning, match="max_iter=2 "):
            cut = LogisticRegression(C=100, l1_ratio=l1_ratio, tol=1e-8, max_iter=2, n_jobs=1).fit(X, y)
        assert cut.n_iter_[0] == 2
        assert cut.history_["objective"][-1] > whole.history_["objective"][-1]
        assert cut.history_["objective"][-1] == pytest.approx(reached(cut, X, y), rel=1e-9)


@routes
def test_the_progress_bar_counts_the_iterations(route, capsys):
    model = quiet_fit(*route_data(route), C=100, verbose=1)
    assert model.n_iter_[0] > 1
    assert f" {model.n_iter_[0]} iterations" in capsys.readouterr().err.splitlines()[-1]


@routes
@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_a_paths_deviance_is_that_of_its_coefficients(route, l1_ratio):
    X, y = route_data(route)
    path = regularization_path(X, y, l1_ratio, np.geomspace(0.05, 0.3, 12))
    coefs = path.coefs.toarray() if l1_ratio else path.coefs
    losses = [objective(X, y, coef[None], b, np.inf) for coef, b in zip(coefs, path.intercepts, strict=True)]
    assert_allclose(path.deviance, 2 * np.array(losses), rtol=1e-11)


@pytest.mark.parametrize("n_rows", [300, 300_000])
@pytest.mark.parametrize("store", [np.asarray, sp.csr_array])
def test_an_objective_of_zero(store, n_rows):
    X, y = make_data(n_rows, 8)
    assert not quiet_fit(store(X), y, offset=1000.0 * (2 * y - 1)).coef_.any()


def test_steps_that_keep_failing_end_the_fit(monkeypatch):
    searches = []

    def fail(search):
        searches.append(search)
        assert len(searches) < 10

    monkeypatch.setattr(LineSearch, "run", fail)
    with pytest.warns(ConvergenceWarning):
        model = LogisticRegression(solver="newton").fit(*make_data(2000, 2000, 3))
    assert not model.converged_


def test_the_history_counts_the_penalty_of_empty_columns_that_bounds_keep_from_zero():
    X, y = make_data(300, 5)
    X = sp.hstack([sp.csr_array(X), sp.csr_array((300, 6000))], format="csr")
    model = quiet_fit(X, y, bounds=(np.r_[np.full(5, -9), np.full(6000, 0.1)], 9))
    assert_allclose(model.coef_[0, 5:], 0.1)
    assert model.history_["objective"][-1] == pytest.approx(reached(model, X, y), rel=1e-3)


def test_bounds_that_do_not_bind_leave_a_summary_valid():
    X, y = make_data(1_000_000, 12)
    bounded, free = (quiet_fit(X, y, C=np.inf, bounds=bounds).summary(X, y) for bounds in [(-99, 99), None])
    assert np.abs((bounded.coef - free.coef) / free.std_err).max() <= 0.1


def test_python_gets_turns_within_a_hessian(monkeypatch, compiled):
    X, y = make_data(900, 60, 3)
    whole = quiet_fit(X, y)
    calls, kernel = [], fastlogreg.kernels.gram.outer_products
    monkeypatch.setattr(gram_matrix, "WORK_PER_CALL", 1e5)
    monkeypatch.setattr(
        fastlogreg.kernels.gram, "outer_products", lambda *given: calls.append(given[2:4]) or kernel(*given)
    )
    in_pieces = quiet_fit(X, y)
    assert max(last - first for first, last in calls) <= 150
    assert_allclose(in_pieces.coef_, whole.coef_, atol=1e-8)


def test_a_factor_in_panels_is_the_factor(monkeypatch):
    monkeypatch.setattr(cholesky, "SMALL_MATRIX", 20)
    monkeypatch.setattr("fastlogreg.kernels.factorisation.LARGEST_WHOLE", 20)
    monkeypatch.setattr("fastlogreg.kernels.factorisation.PANEL", 16)
    root = np.random.default_rng(0).standard_normal((70, 50))
    assert_allclose(np.tril(cholesky.cholesky(root.T @ root)), np.linalg.cholesky(root.T @ root), atol=1e-10)


@pytest.mark.parametrize("n_classes", [3, 4])
@pytest.mark.parametrize(("l1", "l2"), [(1, 0), (0, 1), (0.3, 2), (0, 0)])
def test_the_best_shift_of_a_columns_classes(n_classes, l1, l2):
    coef = np.random.default_rng(0).uniform(-1, 2, (n_classes, 9))
    penalty = Penalty.on_features(8, l1, l2, -1, 2.5)
    for column, shift in zip(coef.T[:8], penalty.best_shifts(coef), strict=False):

        def cost(c, column=column):
            return l1 * np.abs(column + c).sum() + l2 / 2 * ((column + c) ** 2).sum()

        limits = -1 - column.min(), 2.5 - column.max()
        assert limits[0] <= shift <= limits[1]
        assert cost(shift) <= minimize_scalar(cost, bounds=limits, options={"xatol": 1e-10}).fun + 1e-12

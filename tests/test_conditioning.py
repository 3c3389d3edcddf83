"""Nearly collinear, nearly constant and nearly separable columns, against optima known by construction."""

import warnings

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

from fastlogreg import ConvergenceWarning, LogisticRegression, LogisticRegressionCV, regularization_path
from fastlogreg.objective.interface import HESSIAN_LIMIT
from fastlogreg.objective.penalty import Penalty
from fastlogreg.out_of_core.sources import read_source
from fastlogreg.problem import Reading
from fastlogreg.solvers.subproblem.cholesky import with_ridge
from fastlogreg.solvers.subproblem.refined_factor import ExactHessian, refined_factor
from tests.exact import Objective
from tests.known_optima import KINDS, PENALTIES, ROUTES, make_problem
from tests.promise import draw_labels, optimal_fit, quiet_fit
from tests.reference import objective

pytestmark = pytest.mark.filterwarnings("error")
storages = pytest.mark.parametrize("store", [np.asarray, sp.csr_array])


def assert_reaches_the_optimum(problem):
    assert problem.fit().converged_
    assert abs(problem.gap()) <= 1e-6


@pytest.mark.parametrize("in_batches", [False, True])
@pytest.mark.parametrize("penalty", PENALTIES)
@pytest.mark.parametrize("kind", KINDS)
def test_nearly_collinear_columns(kind, penalty, in_batches):
    for seed, route in enumerate(["small", "softmax"]):
        assert_reaches_the_optimum(make_problem(seed, route, kind, penalty, in_batches))


@pytest.mark.parametrize("penalty", ["l2", "l1"])
@pytest.mark.parametrize("route", ROUTES)
def test_start_and_end_times_on_every_route(route, penalty):
    assert_reaches_the_optimum(make_problem(6, route, "start and end", penalty, in_batches=False))


def timestamps(n_rows, unit, duration):
    """Start and end times in `unit`s of a second, whose difference carries the signal; and an easy twin."""
    random = np.random.default_rng(0)
    start = np.round((1.7e9 + random.uniform(0, 3e7, n_rows)) * unit)
    end = start + np.round(random.exponential(duration, n_rows))
    y = draw_labels((end - start) / duration - 1)
    return np.c_[start, end], np.c_[(start - start.mean()) / start.std(), (end - start) / duration], y


def loss(model, X, y):
    return objective(X, y, model.coef_, model.intercept_, np.inf)


@pytest.mark.parametrize("options", [{"solver": "cd"}, {"bounds": (-1, 1)}, {"standardize": True, "C": 1e25}])
def test_start_and_end_times_under_other_options(options):
    X, easy, y = timestamps(30_000, 1e3, 20)
    model = quiet_fit(X, y, **{"C": np.inf} | options)
    assert loss(model, X, y) == pytest.approx(loss(optimal_fit(easy, y, C=np.inf), easy, y), rel=1e-6)


def test_start_and_end_times_along_a_path_and_in_folds():
    X, easy, y = timestamps(150_000, 1e3, 20)
    least = loss(optimal_fit(easy, y, C=np.inf), easy, y)
    assert_allclose(regularization_path(X, y, 0.0, [1, 1.1, 1.2, 1.3]).deviance, 2 * least, rtol=1e-6)
    assert loss(LogisticRegressionCV(Cs=[1, 1.1, 1.2], cv=2).fit(X, y), X, y) == pytest.approx(
        least, rel=1e-6
    )


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("has_twins", [False, True])
@pytest.mark.parametrize("duration", [20, 10_000])
def test_a_summary_of_start_and_end_times_is_that_of_start_and_duration(duration, has_twins, n_classes):
    X, _, y = timestamps(3000, 1e3, duration)
    random = np.random.default_rng(1)
    y = np.where(random.random(len(y)) < 0.3, n_classes - 1, y)
    lengths = X[:, 1] - X[:, 0]
    others = np.c_[lengths / duration + random.normal(size=len(y)), np.tile(random.random((3000, 1)), 2)]
    others = others[:, : 2 + has_twins]
    hard, easy = np.c_[X, others], np.c_[X[:, 0], lengths, others]
    model = quiet_fit(hard, y, C=np.inf)
    found, expected = model.summary(hard, y), quiet_fit(easy, y, C=np.inf).summary(easy, y)
    assert found.n_parameters == expected.n_parameters == 5 * (n_classes - 1)
    assert np.array_equal(found.reasons, expected.reasons)
    # Only the start's coefficient means something else.
    assert_allclose(np.delete(found.std_err, 1, -1), np.delete(expected.std_err, 1, -1), rtol=1e-3)


def test_robust_errors_of_start_and_end_times_are_right_or_refused():
    X, _, y = timestamps(3000, 1e3, 60_000)
    easy = np.c_[X[:, 0], X[:, 1] - X[:, 0]]
    found, expected = (quiet_fit(Z, y, C=np.inf).summary(Z, y, cov="robust").std_err for Z in (X, easy))
    assert_allclose(found[[0, 2]], expected[[0, 2]], rtol=1e-3)
    X, _, y = timestamps(3000, 1e3, 20)
    with pytest.raises(ValueError, match="too nearly collinear"):
        quiet_fit(X, y, C=np.inf).summary(X, y, cov="robust")


@pytest.mark.parametrize("options", [{"C": np.inf}, {"standardize": True}])
def test_a_constant_that_a_subtraction_has_blurred(options):
    random = np.random.default_rng(0)
    x, amounts = random.normal(size=1000), random.lognormal(3, 1, 1000)
    X = np.c_[x, (amounts + 0.1) - amounts]
    assert abs(quiet_fit(X, draw_labels(x), **options).coef_[0, 1]) < 1e-9


@storages
def test_a_model_that_float64_cannot_hold_names_its_columns(store):
    X, _, y = timestamps(20_000, 1e6, 10)
    with pytest.warns(ConvergenceWarning, match=r"last digits of the columns \['x0', 'x1'\]"):
        assert not LogisticRegression().fit(store(np.c_[X, y[::-1]]), y).converged_


def test_a_time_that_varies_little_within_thousands_of_levels():
    random, n_levels = np.random.default_rng(0), HESSIAN_LIMIT + 200
    visit = np.arange(20 * n_levels) % n_levels
    minutes = random.uniform(0, 60, len(visit)).round()
    y = draw_labels(minutes / 30 - 1)
    y[:n_levels], y[n_levels : 2 * n_levels] = 0, 1
    time = random.uniform(1e9, 2e9, n_levels).round()[visit] + minutes
    X = pd.DataFrame({"time": time, "visit": pd.Categorical(visit)})
    easy = sp.hstack([minutes[:, None], sp.eye_array(n_levels, format="csr")[visit]], format="csr")
    reference = Objective(fitted := quiet_fit(easy, y, C=np.inf), easy, y)
    least = reference.value(reference.polish(reference.coef_of(fitted)))
    margins = quiet_fit(X, y, C=np.inf).decision_function(X)
    assert np.logaddexp(0, np.where(y, -margins, margins)).sum() == pytest.approx(least, rel=1e-6)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize(
    "options", [{"standardize": True}, {"C": np.inf}, {"l1_ratio": 1, "standardize": True}]
)
@pytest.mark.parametrize("source", ["array", "sparse", "batches", "stream"])
def test_a_column_that_is_constant_up_to_round_off_gets_no_coefficient(source, options, dtype):
    random = np.random.default_rng(0)
    total = 300 * random.dirichlet(np.ones(7), 3000).astype(dtype).sum(axis=1)
    X = np.column_stack([random.standard_normal((3000, 2)).astype(dtype), total])
    y = draw_labels(X[:, 0])
    model = LogisticRegression(**options)
    if source == "batches":
        model.fit_batches(lambda: [(X[:2000], y[:2000]), (X[2000:], y[2000:])])
    elif source == "stream":
        for rows in np.split(np.arange(3000), 3):
            model.partial_fit(X[rows], y[rows], classes=[0, 1])
    else:
        model.fit(sp.csr_array(X) if source == "sparse" else X, y)
    assert np.ptp(total) > 0 and abs(model.coef_[0, 2]) < 0.01
    least = loss(optimal_fit(X[:, :2], y, C=np.inf), X[:, :2], y)
    assert loss(model, X, y) == pytest.approx(least, rel=1e-3)


def test_such_a_column_is_aliased_in_a_summary():
    random = np.random.default_rng(0)
    X = np.c_[random.standard_normal(900), random.dirichlet(np.ones(7), 900).sum(axis=1)]
    y = draw_labels(X[:, 0])
    summary = quiet_fit(X, y, C=np.inf).summary(X, y)
    assert summary.reasons.tolist() == ["aliased", "", "aliased"]
    assert summary.std_err[1] == pytest.approx(
        quiet_fit(X[:, :1], y, C=np.inf).summary(X[:, :1], y).std_err[1]
    )


@pytest.mark.parametrize("l1_ratio", [0, 1])
@pytest.mark.parametrize(
    ("n", "p", "classes", "skew"), [(600, 300, 2, 3), (300, 320, 4, 2), (150, 900, 2, 2)]
)
def test_skewed_raw_columns_converge_within_the_default_iterations(n, p, classes, skew, l1_ratio):
    random = np.random.default_rng(2)
    Z = random.standard_normal((n, p))
    X = np.exp(skew * Z + random.uniform(0, 9, p))
    y = np.argmax(Z[:, :classes] + random.gumbel(size=(n, classes)), axis=1)
    model = quiet_fit(X, y, l1_ratio=l1_ratio)
    reference = Objective(model, X, y)
    closer = reference.coef_of(quiet_fit(X, y, l1_ratio=l1_ratio, tol=1e-8))
    assert reference.value(reference.coef_of(model)) <= (1 + 1e-6) * reference.value(
        reference.polish(closer, 3)
    )
    assert model.n_iter_[0] <= 60


def test_one_unpenalised_column_keeps_a_sparse_l1_fit_on_its_route():
    random = np.random.default_rng(0)
    levels = random.zipf(1.2, 8000) % 1500
    age = random.normal(40, 12, 8000)
    hot = [sp.eye_array(1500 // step, format="csr")[levels // step] for step in (1, 20)]
    X = sp.hstack([age[:, None], *hot], format="csr")
    y = draw_labels(age / 20 - 2 + random.standard_normal(1500)[levels])
    factors = np.r_[0, np.ones(X.shape[1] - 1)]
    free = optimal_fit(X, y, l1_ratio=1, penalty_factor=factors)
    assert free.n_passes_ <= 3 * quiet_fit(X, y, l1_ratio=1).n_passes_


def test_meeting_tol_is_success_when_round_off_forbids_more():
    year = np.random.default_rng(1).integers(1995, 2025, 3000).astype(float)
    X, easy = year[:, None] ** [1, 2, 3], ((year - 2010) / 15)[:, None] ** [1, 2, 3]
    y = draw_labels(np.sin(4 * easy[:, 0]))
    with warnings.catch_warnings(action="error"):
        model = LogisticRegression(C=np.inf, max_iter=20).fit(X, y)
    assert loss(model, X, y) == pytest.approx(loss(optimal_fit(easy, y, C=np.inf), easy, y), rel=1e-8)


@pytest.mark.parametrize("sort", [False, True])
def test_exactly_collinear_columns_among_thousands_of_levels(sort):
    """Every level has a column beside the intercept, and another column is constant within levels."""
    random, n_levels = np.random.default_rng(0), HESSIAN_LIMIT + 200
    levels = np.arange(60 * n_levels) % n_levels
    y = draw_labels(random.standard_normal(n_levels)[levels])
    y[:n_levels], y[n_levels : 2 * n_levels] = 0, 1
    if sort:
        levels, y = levels[np.argsort(y, kind="stable")], np.sort(y)
    X = sp.hstack([random.lognormal(9, 1, (n_levels, 1)), sp.eye_array(n_levels)], format="csr")[levels]
    rates = (np.bincount(levels, y) / np.bincount(levels))[levels]
    least = -np.log(np.where(y, rates, 1 - rates)).sum()
    assert loss(quiet_fit(X, y, C=np.inf), X, y) == pytest.approx(least, rel=1e-6)


@pytest.mark.parametrize("margin", [-20, -25, -30])
def test_many_copies_of_a_column_in_a_saturated_row_have_a_reliable_factor(margin):
    """Such copies are common in bags of words, and an unreliable factor made their L1 fits warn."""
    X = np.c_[np.random.default_rng(0).normal(size=(200, 3)), np.tile(np.arange(200)[:, None] == 0, 20)]
    loss = read_source(X, np.arange(200) % 2, Reading()).loss
    penalty = Penalty.on_features(23, 5e-3, 0.0)
    hessian = loss.evaluate(np.r_[np.zeros(3), np.full(20, margin / 20), 0][None]).hessian
    matrix = with_ridge(hessian.matrix(), penalty)
    factor = refined_factor(matrix, np.arange(24), penalty, ExactHessian(hessian, loss.centre, 77.0))
    assert factor.is_reliable
    assert_allclose(factor.lower @ factor.lower.T, matrix[np.ix_(factor.order, factor.order)], atol=1e-12)

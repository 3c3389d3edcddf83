"""Data that make a fit look finished when it is not, at sizes where no exact Hessian is at hand."""

import numpy as np
import pytest
import scipy.sparse as sp

from fastlogreg import LogisticRegression
from fastlogreg.objective.interface import HESSIAN_LIMIT
from fastlogreg.objective.memory_loss import MemoryHessian
from fastlogreg.out_of_core import sampling
from fastlogreg.solvers import plan
from fastlogreg.solvers.methods.newton_cholesky import NewtonCholeskyRun
from tests.exact import Objective, gap
from tests.promise import draw_labels, optimal_fit, quiet_fit
from tests.reference import make_data

WIDE = HESSIAN_LIMIT + 200

penalties = pytest.mark.parametrize("l1_ratio", [0, 1])


@pytest.fixture
def tall(monkeypatch):
    """Data for a fit that must sample its Hessian."""
    matrix, sampled = MemoryHessian.matrix, []

    def spy(self, n_terms=np.inf, lower_bound=False):
        sampled.append(self.loss.n_rows > 100_000 and n_terms < self.loss.n_terms)
        return matrix(self, n_terms, lower_bound)

    monkeypatch.setattr(MemoryHessian, "matrix", spy)
    yield make_data(150_000, 8)[0]
    assert any(sampled)


@pytest.fixture
def no_hessian(monkeypatch):
    """Fails the test if a fit forms a Hessian over half of the columns or more."""
    matrix = MemoryHessian.matrix

    def guarded(self, *args, **more):
        assert 2 * self.loss.n_features < WIDE
        return matrix(self, *args, **more)

    monkeypatch.setattr(MemoryHessian, "matrix", guarded)


@pytest.fixture
def wide(no_hessian):
    """Data for a fit with too many coefficients for a Hessian."""
    return sp.random_array((3000, WIDE), density=0.003, format="csr", rng=np.random.default_rng(0))


def beside(sparse, *columns):
    return sp.hstack([np.column_stack(columns), sparse], format="csr")


def standard_errors_off(model, X, y):
    reference = Objective(model, X, y)
    found = reference.coef_of(model)
    best = reference.polish(found)
    curvature = np.exp(reference.log_probabilities(best).sum(axis=0))
    covariance = np.linalg.inv(reference.A.T * curvature @ reference.A + np.diag(reference.l2))
    return np.abs((found - best)[0] / np.sqrt(covariance.diagonal())).max()


@pytest.mark.parametrize("C", [1, np.inf])
def test_columns_that_differ_in_a_few_rows(tall, C):
    tall[:, 1] = tall[:, 0]
    tall[77::5000, 1] += np.resize([1, -1], 30)
    y = draw_labels(2 * (tall[:, 1] - tall[:, 0]) + tall[:, 2] - tall[:, 0] / 2)
    assert standard_errors_off(optimal_fit(tall, y, C=C), tall, y) <= 0.05


def test_a_rare_flag_in_rows_sorted_by_class(tall):
    tall[:, 0] = np.arange(len(tall)) % 12_000 == 5
    y = draw_labels(4 * tall[:, 0] + tall[:, 1] - 3)
    X, y = tall[np.argsort(y)], np.sort(y)
    assert standard_errors_off(optimal_fit(X, y, C=100), X, y) <= 0.05


@penalties
@pytest.mark.parametrize("sentinel", [999_999_999, 1e30])
def test_one_cell_with_all_of_its_columns_curvature(tall, l1_ratio, sentinel):
    y = draw_labels(tall[:, 0] + tall[:, 1])
    tall[np.flatnonzero(y)[1234], 0] = sentinel
    assert optimal_fit(tall, y, l1_ratio=l1_ratio).coef_[0, 0] == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_large_and_nearly_equal_columns(tall, dtype):
    y = draw_labels(tall[:, 1] + tall[:, 2])
    tall[:, 0] *= 1e4
    tall[:, 1] += tall[:, 0]
    assert optimal_fit(tall.astype(dtype), y, C=1e4).coef_[0, 1] == pytest.approx(1, abs=0.05)


def test_a_tail_too_flat_to_show_in_the_objective_is_left_quickly():
    X, _ = make_data(20_000, 5)
    y = draw_labels(X[:, 1])
    X[:, 0] = 0
    X[np.flatnonzero(y)[:10], 0] = 1
    optimal_fit(X * [1e12, 1e3, 1, 1e6, 1e9], y, C=np.inf, bounds=(-1, 1), max_iter=30)


def test_a_few_rows_with_most_of_the_weight(tall):
    weights = np.random.default_rng(2).pareto(0.8, len(tall))
    optimal_fit(tall, draw_labels(tall[:, 0]), weights)


@penalties
def test_a_sentinel_without_a_hessian(wide, l1_ratio):
    column = np.random.default_rng(3).standard_normal(3000)
    y = draw_labels(2 * column)
    column[y.argmax()] = 999_999_999
    assert optimal_fit(beside(wide, column), y, l1_ratio=l1_ratio).coef_[0, 0] > 1.5


@penalties
def test_nearly_equal_columns_without_a_hessian(wide, l1_ratio):
    common, difference = np.random.default_rng(3).standard_normal((2, 3000))
    X = beside(wide, 1e4 * common, 1e4 * common + difference)
    assert optimal_fit(X, draw_labels(2 * difference), l1_ratio=l1_ratio).coef_[0, 1] > 1.5


@pytest.mark.parametrize("C", [1e-3, 1, 1e4])
def test_the_gap_allows_for_a_free_intercept(wide, C):
    y = draw_labels(wide @ np.random.default_rng(3).standard_normal(WIDE) - 4)
    model = quiet_fit(wide, y, C=C)
    reference = Objective(model, wide, y)
    found = reference.coef_of(model)
    assert reference.value(found) <= (1 + 1e-6) * reference.lower_bound(reference.polish(found))


def test_no_penalty_and_no_hessian(no_hessian):
    """Each level has its own coefficient, so the optimum predicts each level's share of successes."""
    rng = np.random.default_rng(0)
    levels = np.r_[np.arange(WIDE), np.arange(WIDE), rng.zipf(1.3, 30_000) % WIDE]
    y = np.r_[
        np.zeros(WIDE, int),
        np.ones(WIDE, int),
        draw_labels(2 * rng.standard_normal(WIDE)[levels[2 * WIDE :]]),
    ]
    X = sp.diags_array(10 ** rng.uniform(-3, 3, WIDE), format="csr")[levels]
    shares = (np.bincount(levels, y) / np.bincount(levels))[levels]
    model = quiet_fit(X, y, C=np.inf)
    reference = Objective(model, X, y)
    assert reference.value(reference.coef_of(model)) == pytest.approx(
        -np.log(np.where(y, shares, 1 - shares)).sum()
    )


@pytest.mark.parametrize(
    ("shape", "l1_ratio"), [((30_000, 80, 2), 0), ((30_000, 80, 2), 1), ((12_000, 40, 3), 0)]
)
@pytest.mark.parametrize("in_memory", [False, True])
def test_the_hessian_before_the_last_step_bounds_the_gap(shape, l1_ratio, in_memory, monkeypatch):
    from_kept, found = NewtonCholeskyRun.from_kept, []
    monkeypatch.setattr(
        NewtonCholeskyRun, "from_kept", lambda *args: found.append(from_kept(*args)) or found[-1]
    )
    monkeypatch.setattr(sampling, "USUAL_BYTES", 1)
    monkeypatch.setattr(plan, "suits_sampled_hessian", lambda shape: False)
    X, y = make_data(*shape)
    n_reused = 0
    for tol in (1e-1, 1e-3, 1e-5, 1e-6):
        found.clear()
        model = LogisticRegression(C=0.1, l1_ratio=l1_ratio, tol=tol)
        model.fit(X, y) if in_memory else model.fit_batches(lambda: [(X, y)])
        if found and found[-1]:
            reference, n_reused = Objective(model, X, y), n_reused + 1
            coef = reference.coef_of(model)
            true_gap = reference.value(coef) - reference.value(reference.polish(coef))
            assert true_gap <= found[-1].certificate.gap + 1e-10
    assert n_reused


@pytest.mark.parametrize("options", [{"l1_ratio": 1}, {"l1_ratio": 0.5}, {"bounds": (-0.1, 0.3)}])
@pytest.mark.parametrize("correlation", [0, 0.999999])
def test_a_small_fit_with_kinks_reaches_round_off(options, correlation):
    X, y = make_data(200, 8)
    X[:, 1:4] = correlation * X[:, :1] + np.sqrt(1 - correlation**2) * X[:, 1:4]
    optimal_fit(X * np.geomspace(1e-2, 1e3, 8) + 50, y, within=1e-10, C=3, **options)


def flag_in_one_class(seed, value):
    """The flag's coefficient overshoots until its rows lose all curvature, and only the ridge pulls on it."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((30_000, 50))
    y = (3 * X[:, 0] + rng.logistic(size=len(X)) > 3).astype(int)
    X[:, -1] = 0
    X[np.flatnonzero(y == 0)[:6], -1] = value
    return X, y


@pytest.mark.parametrize(("value", "C"), [(99999, 1), (1000, 1e4)])
@pytest.mark.parametrize("seed", range(4))
def test_the_last_step_does_not_wake_rows_that_have_no_curvature(seed, value, C):
    X, y = flag_in_one_class(seed, value)
    model = optimal_fit(X, y, C=C)
    assert model.predict_proba(X[X[:, -1] > 0])[:, 1].max() < 1e-3


@pytest.mark.parametrize("route", ["exact", "conjugate", "batches"])
@pytest.mark.parametrize("classes", [2, 3])
@penalties
def test_nor_does_it_from_a_warm_start_far_along_a_tail(route, classes, l1_ratio, monkeypatch):
    X, y = make_data(400, 5, classes)
    X[:, -1] = 0
    X[np.flatnonzero(y == 0)[:6], -1] = 1e9
    model = quiet_fit(X, y, l1_ratio=l1_ratio, warm_start=True)
    model.coef_[0, -1] += -1e-5 if classes == 2 else 1e-5
    if route == "conjugate":
        monkeypatch.setattr(plan, "suits_hessian", lambda *args: False)
        monkeypatch.setattr(plan, "suits_plain_newton", lambda *args: False)
    if route == "batches":
        monkeypatch.setattr(sampling, "USUAL_BYTES", 1)
    model.fit_batches(lambda: [(X, y)]) if route == "batches" else model.fit(X, y)
    assert model.converged_ and gap(model, X, y) <= 1e-6


def test_a_small_fits_start_does_not_use_up_its_iterations():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((2000, 1)) + 0.03 * rng.standard_normal((2000, 5))
    optimal_fit(X, draw_labels(X[:, 0]), l1_ratio=1, C=1000, max_iter=6)

"""What must not change a fit, over seeded problems of every shape."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

from tests.promise import quiet_fit
from tests.reference import STORAGES, gradient, make_data, reached

SHAPES = [(300, 5, 1.0), (30_000, 12, 1.0), (40, 320, 1.0), (500, 330, 0.03)]


@pytest.fixture(params=range(16))
def problem(request):
    """X, y and parameters."""
    seed = request.param
    (n, p, density), rng = SHAPES[seed % 4], np.random.default_rng(seed)
    X, y = make_data(n, p, 2 + seed // 4 % 2, seed, density)
    return X, y, {"C": 10 ** rng.uniform(-0.5, 1), "l1_ratio": rng.choice([0.5, 1]) * (seed >= 8)}


def assert_equally_good(one, other, X, y, weights=1.0):
    assert reached(one, X, y, weights) == pytest.approx(reached(other, X, y, weights), rel=1e-6)


def test_weights_equal_repeated_rows(problem):
    X, y, parameters = problem
    counts = np.random.default_rng(1).integers(0, 4, len(y))
    repeated = quiet_fit(X.repeat(counts, axis=0), y.repeat(counts), **parameters)
    assert_equally_good(quiet_fit(X, y, counts, **parameters), repeated, X, y, counts)


def test_rows_without_weight_may_hold_anything(problem):
    X, y, parameters = problem
    padded = quiet_fit(np.r_[1e12 * X, X], np.r_[y[::-1], y], np.repeat([0, 1], len(y)), **parameters)
    assert_equally_good(padded, quiet_fit(X, y, **parameters), X, y)


def test_scaling_the_weights_equals_scaling_c(problem):
    X, y, parameters = problem
    plain = quiet_fit(X, y, **parameters)
    for weight in (1e-9, 1e9):
        scaled = quiet_fit(X, y, np.full(len(y), weight), **parameters | {"C": plain.C / weight})
        assert_equally_good(scaled.set_params(C=plain.C), plain, X, y)


def test_storage_does_not_matter_and_is_left_alone(problem):
    X, y, parameters = problem
    first = quiet_fit(X, y, **parameters)
    for store in STORAGES.values():
        stored = store(X.copy())
        assert_equally_good(quiet_fit(stored, y, **parameters), first, X, y)
        assert_array_equal(stored.toarray() if sp.issparse(stored) else stored, X)


def test_row_order_and_threads_do_not_matter(problem):
    X, y, parameters = problem
    first, order = quiet_fit(X, y, **parameters), np.lexsort([X[:, 0], y])
    assert_equally_good(quiet_fit(X[order], y[order], **parameters), first, X, y)
    assert_equally_good(quiet_fit(X, y, n_jobs=2, **parameters), first, X, y)


def test_the_conditions_for_an_optimum_hold(problem):
    X, y, parameters = problem
    model = quiet_fit(X, y, tol=0, **parameters)
    slope, last = gradient(X, y, model.coef_, model.intercept_)
    slope, used = model.C * slope + (1 - model.l1_ratio) * model.coef_, model.coef_ != 0
    assert_allclose(last, 0, atol=1e-3)
    assert_allclose(slope[used], -model.l1_ratio * np.sign(model.coef_[used]), atol=1e-3)
    assert (np.abs(slope[~used]) <= model.l1_ratio + 1e-3).all()


@pytest.mark.parametrize("seed", range(6))
def test_unpenalised_predictions_do_not_depend_on_units(seed):
    X, y = make_data([300, 30_000][seed % 2], 8, 2 + seed % 3, seed)
    rng = np.random.default_rng(seed)
    raw = (X + 10 ** rng.uniform(0, 6, 8)) * 10 ** rng.uniform(-12, 12, 8)
    expected = quiet_fit(X, y, C=np.inf).predict_proba(X)
    assert_allclose(quiet_fit(raw, y, C=np.inf).predict_proba(raw), expected, atol=2e-3)

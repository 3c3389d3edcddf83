"""Kinds of data on which logistic regression solvers commonly go wrong."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from scipy.optimize import minimize

from fastlogreg import LogisticRegression
from fastlogreg.compat import ConvergenceWarning
from tests.exact import Objective
from tests.promise import draw_labels, optimal_fit, quiet_fit
from tests.reference import make_data, objective, optimum, reached

storages = pytest.mark.parametrize("store", [np.asarray, sp.csr_array])
class_counts = pytest.mark.parametrize("classes", [2, 3])


def loss(model, X, y):
    return objective(X, y, model.coef_, model.intercept_, np.inf)


@storages
@class_counts
@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_columns_in_mixed_units(store, classes, l1_ratio):
    X, y = make_data(4000, 7, classes)
    optimal_fit(store((X + 3) * np.logspace(-2, 6, 7)), y, C=0.3, l1_ratio=l1_ratio)


@storages
@pytest.mark.parametrize("per_second", [1, 1e3, 1e9])
def test_a_column_of_unix_times(store, per_second):
    X, y = make_data(4000)
    times = X * [1, 1, 1, 1, 1, 4e6 * per_second] + [0, 0, 0, 0, 0, 1.6e9 * per_second]
    expected = optimal_fit(X, y, penalty_factor=[1, 1, 1, 1, 1, 0])
    assert_allclose(quiet_fit(store(times), y).predict_proba(times), expected.predict_proba(X), atol=1e-3)


@storages
@pytest.mark.parametrize("unit", [1e-30, 1e-5, 1e30])
def test_unpenalised_fits_in_extreme_units(store, unit):
    X, y = make_data(2000)
    assert loss(quiet_fit(store(X * unit), y, C=np.inf), X * unit, y) == pytest.approx(optimum(X, y, np.inf))


def test_rare_levels_among_many_rows():
    rng = np.random.default_rng(0)
    levels = np.minimum(rng.zipf(1.6, 120_000), 250) - 1
    X, y = sp.eye_array(250, format="csr")[levels], draw_labels(rng.standard_normal(250)[levels] - 2.5)
    model = optimal_fit(X, y)
    reference = Objective(model, X, y)
    assert_allclose(model.coef_, reference.polish(reference.coef_of(model))[:, :-1], atol=0.05)


def test_balanced_classes_are_counted_by_weight():
    X, y = make_data(classes=3)
    counts = np.random.default_rng(1).integers(0, 3, len(y)) * (1 + y)
    weights = counts * (counts.sum() / 3 / np.bincount(y, counts))[y]
    least = pytest.approx(optimum(X, y, weights=weights))
    assert reached(quiet_fit(X, y, counts, class_weight="balanced"), X, y, weights) == least
    repeated = quiet_fit(X.repeat(counts, axis=0), y.repeat(counts), class_weight="balanced")
    assert reached(repeated, X, y, weights) == least


@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_a_strong_penalty_leaves_the_intercept_free(l1_ratio):
    X, _ = make_data(1500)
    y = draw_labels(X[:, 0] - 4)
    assert optimal_fit(X + 5, y, C=1e-4, l1_ratio=l1_ratio).predict_proba(X + 5)[
        :, 1
    ].mean() == pytest.approx(y.mean())


@pytest.mark.parametrize("l1_ratio", [0, 0.5, 1])
def test_64_bit_indices(l1_ratio):
    X, y = make_data(800, 15, density=0.3)
    wide = sp.csr_array(X)
    wide.indices, wide.indptr = wide.indices.astype(np.int64), wide.indptr.astype(np.int64)
    assert reached(quiet_fit(wide, y, l1_ratio=l1_ratio), X, y) == pytest.approx(optimum(X, y, 1, l1_ratio))


@storages
def test_a_value_whose_square_overflows_is_located(store):
    X, y = make_data(50, 3)
    X[11, 2] = -1e160
    with pytest.raises(ValueError, match="too large.* row 11, column 2"):
        LogisticRegression().fit(store(X), y)


@storages
@pytest.mark.parametrize("sentinel", [999_999_999, -1e30])
@pytest.mark.parametrize("side", ["right", "wrong"])
def test_a_sentinel_in_one_cell(store, sentinel, side):
    X, _ = make_data(5000, 4)
    y = draw_labels(X[:, 0] + X[:, 3])
    X[0, 3], y[0] = sentinel, (sentinel > 0) == (side == "right")
    # On the right side its row costs nothing. On the wrong side it holds the coefficient at zero.
    least = optimum(X[1:] if side == "right" else X[1:, :3], y[1:])
    assert reached(quiet_fit(store(X), y), X, y) == pytest.approx(least)


def with_sentinel_in_softmax(sentinel, label):
    """Data whose first row blocks a move, and the least objective of the others under that constraint."""
    X, y = make_data(500, 4, 3, seed=3)
    X[0, 0], y[0] = sentinel, label
    found = minimize(
        lambda v: objective(X[1:], y[1:], v[:12].reshape(3, 4), v[12:]) / 500,
        np.zeros(15),
        method="SLSQP",
        tol=1e-14,
        constraints={"type": "ineq", "fun": lambda v: v[4 * label] - np.delete(v[:12:4], label)},
    )
    return X, y, 500 * found.fun


@pytest.mark.parametrize("label", range(3))
def test_a_sentinel_among_several_classes(label):
    X, y, least = with_sentinel_in_softmax(999_999_999, label)
    assert reached(quiet_fit(X, y, max_iter=40), X, y) == pytest.approx(least)


@pytest.mark.filterwarnings("ignore:The fit failed to converge")
@pytest.mark.parametrize("label", range(3))
@pytest.mark.parametrize("sentinel", [1e20, 1e25, 1e30, 1e35])
def test_a_sentinel_beyond_the_precision_of_softmax_never_passes_for_an_optimum(sentinel, label):
    X, y, least = with_sentinel_in_softmax(sentinel, label)
    model = LogisticRegression().fit(X, y)
    assert not model.converged_ or reached(model, X, y) == pytest.approx(least)


@pytest.mark.parametrize("seed", [6, 19, 84, 96])
def test_round_off_from_the_largest_integer_among_five_classes_ends_in_a_warning(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(3000, 6))
    y = (X @ rng.normal(size=(6, 5)) + rng.gumbel(size=(3000, 5))).argmax(axis=1)
    X[0, 0] = 2**63
    with pytest.warns(Warning, match="failed to converge"):
        assert np.isfinite(LogisticRegression(n_jobs=1).fit(X, y).coef_).all()


@pytest.mark.parametrize("seed", [43, 51])
def test_a_solve_that_diverges_draws_only_our_own_warning(seed, both_routes, recwarn):
    X = np.random.default_rng(seed).normal(size=(20, 5))
    X[0, 0] = 1e30
    LogisticRegression(l1_ratio=1).fit(X, np.arange(20) % 3)
    assert RuntimeWarning not in {warning.category for warning in recwarn}


@storages
def test_large_columns_whose_difference_carries_the_signal(store):
    X, y = make_data(20_000, 4)
    mixed = np.c_[3e4 * X[:, 0], 3e4 * X[:, 0] + X[:, 1], X[:, 2:]]
    assert loss(quiet_fit(store(mixed), y, C=np.inf), mixed, y) == pytest.approx(optimum(X, y, np.inf))


@storages
@class_counts
def test_complete_separation_warns(store, classes):
    X, _ = make_data(300, 3)
    y = X[:, :classes].argmax(axis=1)
    with pytest.warns(ConvergenceWarning, match="no finite optimum.*Add a penalty"):
        model = LogisticRegression(C=np.inf).fit(store(X), y)
    assert not model.converged_ and model.score(X, y) == 1


@storages
@pytest.mark.parametrize("n", [800, 60_000])
def test_a_flag_seen_in_one_class_is_named(store, n):
    X, y = make_data(n, 4)
    X[:, 2] = 0
    X[np.flatnonzero(y)[:7], 2] = 1
    with pytest.warns(ConvergenceWarning, match=r"columns \['x2'\]"):
        model = LogisticRegression(C=np.inf).fit(store(X), y)
    rest = X[:, 2] == 0
    assert not model.converged_
    assert loss(model, X, y) == pytest.approx(optimum(X[rest], y[rest], np.inf))


@storages
@class_counts
def test_collinear_and_constant_columns(store, classes):
    X, y = make_data(1500, 3, classes)
    dummies = np.eye(5)[np.arange(1500) % 5]
    redundant = np.c_[X, -2 * X[:, 1], dummies, np.full(1500, 0.3), np.zeros(1500)]
    least = optimum(np.c_[X, dummies[:, 1:]], y, np.inf)
    assert loss(quiet_fit(store(redundant), y, C=np.inf), redundant, y) == pytest.approx(least)


@storages
@pytest.mark.parametrize("l1_ratio", [0, 1])
@pytest.mark.parametrize("p", [2, 700])
def test_nothing_but_zeros_gives_the_base_rate(store, l1_ratio, p):
    model = quiet_fit(store(np.zeros((40, p))), np.arange(40) < 10, l1_ratio=l1_ratio)
    assert not model.coef_.any() and model.intercept_[0] == pytest.approx(-np.log(3))


def test_a_single_class_is_refused():
    with pytest.raises(ValueError, match="one class"):
        LogisticRegression().fit(make_data(20)[0], np.zeros(20))


def test_class_weights_for_strings_of_digits():
    X, y = make_data()
    model = quiet_fit(X, np.array(["10", "7"])[y], class_weight={"7": 5, "10": 2})
    assert reached(model, X, y, 2 + 3 * y) == pytest.approx(optimum(X, y, weights=2 + 3 * y))


@pytest.mark.parametrize("remaining", [2, 3])
def test_a_warm_start_after_classes_have_gone(remaining):
    X, y = make_data(classes=4)
    model, kept = quiet_fit(X, y, warm_start=True), y < remaining
    assert reached(model.fit(X[kept], y[kept]), X[kept], y[kept]) == pytest.approx(optimum(X[kept], y[kept]))


def test_log_probabilities_far_outside_the_data():
    X, y = make_data()
    model = quiet_fit(X, y)
    margins = 2000 * X @ model.coef_[0] + model.intercept_
    assert_allclose(
        model.predict_log_proba(2000 * X), -np.logaddexp(0, np.c_[margins, -margins]), atol=1e-300
    )


def test_one_pass_over_a_stream_lands_near_the_optimum():
    X, y = make_data(12_000, 15)
    model = LogisticRegression()
    for batch in np.split(np.arange(len(y)), 30):
        model.partial_fit(X[batch], y[batch], classes=[0, 1])
    assert reached(model, X, y) == pytest.approx(optimum(X, y), rel=0.01)


def test_counts_of_successes_equal_their_expanded_rows():
    X, _ = make_data(150, 3)
    rng = np.random.default_rng(1)
    trials = rng.integers(1, 300, 150)
    successes = rng.binomial(trials, 1 / (1 + np.exp(2 - X[:, 1])))
    both, y, weights = np.r_[X, X], np.repeat([1, 0], 150), np.r_[successes, trials - successes]
    model = quiet_fit(X, successes, trials=trials)
    assert reached(model, both, y, weights) == pytest.approx(optimum(both, y, weights=weights), rel=1e-10)


def test_an_offset_has_a_coefficient_of_one():
    X, y = make_data()
    plain, shifted = optimal_fit(X, y, C=np.inf), optimal_fit(X, y, offset=3 * X[:, 0] - 7, C=np.inf)
    assert_allclose(shifted.coef_, plain.coef_ - [3, 0, 0, 0, 0, 0], atol=1e-8)
    assert_allclose(shifted.intercept_, plain.intercept_ + 7)

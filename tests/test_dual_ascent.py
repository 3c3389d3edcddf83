"""Sparse fits by dual descent: its bound, and the data that makes methods on columns crawl."""

import numpy as np
import pytest
import scipy.sparse as sp

from bench import generators
from fastlogreg import LogisticRegression
from fastlogreg.objective import penalised_loss
from fastlogreg.objective.penalty import Penalty
from fastlogreg.out_of_core.sources import read_source
from fastlogreg.problem import Reading
from fastlogreg.solvers.certificates.dual_point import dual_certificate
from tests.exact import Objective, gap
from tests.promise import draw_labels, optimal_fit, quiet_fit
from tests.reference import make_data


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("l1_ratio", [0, 0.5, 1])
@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("heavy", [[], [1, 4]])
def test_the_gap_covers_the_true_one_and_vanishes_at_the_optimum(classes, l1_ratio, fit_intercept, heavy):
    (X, y), rng = make_data(300, 12, classes, density=0.4), np.random.default_rng(0)
    X, weights = sp.csr_array(X), rng.exponential(size=300) * (rng.random(300) < 0.9)
    offset = rng.normal(size=300 if classes == 2 else (300, classes))
    model = quiet_fit(X, y, weights, offset, l1_ratio=l1_ratio, fit_intercept=fit_intercept)
    reference = Objective(model, X, y, weights, offset)
    best = reference.polish(reference.coef_of(model))
    rows = read_source(X, y, Reading(fit_intercept=fit_intercept), weights, offset).loss
    penalty = Penalty.on_features(12, l1_ratio, 1 - l1_ratio)
    for primal_error, dual_error in [(0, 0), (0.05, 0), (0, 0.01), (0.001, 0.05)]:
        coef, other = (best + error * rng.normal(size=best.shape) for error in (primal_error, dual_error))
        coef[:, -1] *= fit_intercept
        shares = np.exp(reference.log_probabilities(other))[-len(best) :]
        problem = penalised_loss.Objective(rows, penalty)
        coef, objective, (bound, _, _) = dual_certificate(problem, coef, shares, np.array(heavy, int))
        assert objective == pytest.approx(reference.value(coef), rel=1e-12)
        assert objective - reference.value(best) <= bound < (np.inf if primal_error or dual_error else 1e-6)


def nested_levels(n=6000):
    """One-hot parents, their children, and another field: many sums of columns cancel."""
    rng = np.random.default_rng(0)
    child = generators.zipf(rng, 1200, n)
    columns = np.c_[child // 60, 20 + child, 1220 + generators.zipf(rng, 600, n)]
    X = sp.csr_array((np.ones(3 * n), columns.ravel(), np.arange(0, 3 * n + 1, 3)), (n, 1820))
    return X, draw_labels(X @ rng.standard_normal(1820) + 1)


@pytest.mark.parametrize(("l1_ratio", "C", "passes"), [(0, 1, 30), (0, 100, 200), (1, 3, 200), (1, 30, 900)])
def test_columns_that_cancel(l1_ratio, C, passes):
    model = optimal_fit(*nested_levels(), l1_ratio=l1_ratio, C=C)
    assert model.solver_ == "cd" and model.n_passes_ <= passes


@pytest.mark.parametrize(("l1_ratio", "passes"), [(0, 60), (1, 120)])
def test_raw_units_beside_one_hot_columns(l1_ratio, passes):
    model = optimal_fit(*generators.raw_beside_one_hot(20_000, 5000, seed=0), l1_ratio=l1_ratio)
    assert model.n_passes_ <= passes


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_copies_for_threads_reach_the_same_optimum(monkeypatch, classes, l1_ratio):
    monkeypatch.setattr("fastlogreg.solvers.plan.dual_copies", lambda shape, penalty: 4)
    X, y = generators.tfidf(1500, 1000, seed=0, classes=classes)
    assert optimal_fit(X, y, C=10, l1_ratio=l1_ratio).solver_ == "cd"


def test_the_predictions_add_up_to_the_class_totals():
    X, y = nested_levels()
    assert LogisticRegression().fit(X, y).predict_proba(X)[:, 1].sum() == pytest.approx(y.sum(), rel=1e-7)


@pytest.mark.parametrize("l1_ratio", [0, 1])
@pytest.mark.parametrize("kind", ["start and end times", "age and year of birth"])
def test_raw_columns_that_nearly_or_wholly_repeat_each_other(kind, l1_ratio):
    (X, y), rng = nested_levels(), np.random.default_rng(1)
    start, age = 1.7e9 + 3e7 * rng.random(len(y)), rng.integers(18, 80, len(y))
    raw = np.c_[start, start + 1e5 * rng.random(len(y))] if "times" in kind else np.c_[age, 2020 - age]
    X = sp.hstack([X, sp.csr_array(raw.astype(float))], format="csr")
    model = quiet_fit(X, y, l1_ratio=l1_ratio)
    assert gap(model, X.toarray(), y) <= 1e-6  # the reference centres only dense columns


@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_offsets_that_leave_no_curvature(l1_ratio):
    X, y = nested_levels()
    optimal_fit(X, y, offset=np.full(len(y), 800.0), l1_ratio=l1_ratio)


def test_a_very_weak_penalty_soon_goes_to_newtons_method():
    X, y = generators.tfidf(1500, 1000, seed=0)
    model = optimal_fit(X, y, C=1e6)
    assert model.solver_ == "newton" and model.history_["passes"][0] <= 15


@pytest.mark.parametrize(("C", "passes"), [(1, 15), (1e4, 60)])
def test_a_weak_penalty_on_wide_text_needs_few_passes(C, passes):
    assert optimal_fit(*generators.tfidf(1000, 30_000, seed=0), C=C).n_passes_ <= passes

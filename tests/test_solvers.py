"""Each route to the optimum with each option, and the controls that they share."""

from functools import cache

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

from fastlogreg import LogisticRegression
from fastlogreg.compat import ConvergenceWarning
from fastlogreg.solvers import driver
from fastlogreg.solvers.plan import Beginning
from tests.exact import Objective, gap
from tests.promise import optimal_fit, quiet_fit
from tests.reference import make_data, optimum, reached

# Rows, columns, classes and density.
SHAPES = {
    "textbook": (200, 5, 2, 1),
    "textbook softmax": (200, 5, 4, 1),
    "tall": (50_000, 10, 2, 1),
    "tall softmax": (30_000, 6, 3, 1),
    "tall sparse": (40_000, 30, 2, 0.2),
    "square": (700, 320, 2, 1),
    "many classes": (900, 50, 13, 1),
    "wide": (50, 650, 2, 1),
    "wide softmax": (50, 220, 3, 1),
    "sparse": (600, 650, 2, 0.02),
    "sparse softmax": (500, 220, 3, 0.04),
}
shapes = pytest.mark.parametrize("shape", SHAPES)
penalties = pytest.mark.parametrize("l1_ratio", [0, 1])


@cache
def data(shape):
    n, p, classes, density = SHAPES[shape]
    X, y = make_data(n, p, classes, density=density)
    return X + 0.5 if density == 1 else sp.csr_array(X), y


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("l1_ratio", [0, 0.5, 1])
@pytest.mark.parametrize("bounds", [(-np.inf, np.inf), (0, 0.3)])
def test_the_two_references_agree_and_notice_a_poor_fit(classes, l1_ratio, bounds):
    X, y = make_data(150, 8, classes)
    poor = quiet_fit(X, y, C=0.02, bounds=bounds).set_params(C=0.3, l1_ratio=l1_ratio)
    expected = reached(poor, X, y) / optimum(X, y, 0.3, l1_ratio, bounds=bounds) - 1
    assert gap(poor, X, y) == pytest.approx(expected) and expected > 1e-4


@pytest.mark.parametrize("classes", [2, 3])
@penalties
def test_the_reference_bound_lies_below_the_optimum_and_reaches_it(classes, l1_ratio):
    X, y = make_data(150, 8, classes)
    poor = quiet_fit(X, y, C=0.02).set_params(C=0.3, l1_ratio=l1_ratio)
    reference, least = Objective(poor, X, y), optimum(X, y, 0.3, l1_ratio)
    assert reference.lower_bound(reference.coef_of(poor)) < least
    assert reference.lower_bound(reference.polish(reference.coef_of(poor))) == pytest.approx(least)


def test_the_shapes_reach_every_route(monkeypatch):
    make_plan, plans = driver.plan, []
    monkeypatch.setattr(
        driver, "plan", lambda *args, **more: plans.append(make_plan(*args, **more)) or plans[-1]
    )
    for shape in SHAPES:
        for l1_ratio in (0, 1):
            quiet_fit(*data(shape), l1_ratio=l1_ratio)
    first_methods = {type(plan.methods[0]).__name__ for plan in plans}
    assert first_methods == {"PlainNewton", "NewtonCholesky", "NewtonCG", "DualAscent", "WorkingSet"}
    assert {plan.beginning for plan in plans} == set(Beginning)


@shapes
@pytest.mark.parametrize("l1_ratio", [0, 0.5, 1])
def test_every_solver_and_penalty(shape, l1_ratio):
    X, y = data(shape)
    model = optimal_fit(X, y, l1_ratio=l1_ratio)
    for solver in ("cd", "newton"):
        other = quiet_fit(X, y, l1_ratio=l1_ratio, solver=solver)
        assert reached(other, X, y) == pytest.approx(reached(model, X, y), rel=1e-6)
    if len(model.coef_) > 1:
        assert_allclose(model.intercept_.sum(), 0, atol=1e-10)
        assert l1_ratio or np.abs(model.coef_.sum(axis=0)).max() < 1e-10


@pytest.mark.parametrize("shape", [name for name in SHAPES if name.startswith(("textbook", "tall"))])
def test_no_penalty(shape):
    optimal_fit(*data(shape), C=np.inf, within=1e-13 if "textbook" in shape else 1e-6)


@shapes
@penalties
@pytest.mark.parametrize("option", ["bounds", "penalty_factor", "offset", "sample_weight", "fit_intercept"])
def test_every_option(shape, l1_ratio, option):
    (n, p, classes, _), rng = SHAPES[shape], np.random.default_rng(1)
    options = {
        "bounds": (np.resize([0, -np.inf, -0.1, -np.inf, 0.01], p), np.resize([np.inf, 0.1, 0.1], p)),
        "penalty_factor": np.r_[0, rng.uniform(0.3, 3, p - 1)],
        "offset": rng.normal(1, 1, n if classes == 2 else (n, classes)),
        "sample_weight": rng.exponential(size=n) * (rng.random(n) < 0.8),
        "fit_intercept": False,
    }
    model = optimal_fit(*data(shape), C=0.5, l1_ratio=l1_ratio, **{option: options[option]})
    assert model.intercept_.any() == model.fit_intercept


@shapes
@penalties
def test_a_refit_gives_the_same_bits(shape, l1_ratio):
    one, other = (quiet_fit(*data(shape), l1_ratio=l1_ratio, n_jobs=2) for _ in range(2))
    assert_array_equal(one.coef_, other.coef_)
    assert_array_equal(one.intercept_, other.intercept_)


@shapes
@penalties
def test_tol_zero_stops_at_round_off_and_the_history_leads_there(shape, l1_ratio):
    X, y = data(shape)
    model = optimal_fit(X, y, l1_ratio=l1_ratio, tol=0, within=1e-12)
    objectives, passes, seconds = (model.history_[key] for key in ("objective", "passes", "seconds"))
    assert len(objectives) == len(passes) == len(seconds)
    assert model.n_iter_[0] == max(1, len(objectives) - 1)
    assert (np.diff(objectives) <= 1e-13 * objectives[0]).all()
    assert objectives[-1] == pytest.approx(reached(model, X, y))
    assert (np.diff(passes) > 0).all() and passes[-1] <= model.n_passes_


@shapes
@penalties
def test_a_warm_start_saves_iterations_and_survives_bad_coefficients(shape, l1_ratio):
    X, y = data(shape)
    model = quiet_fit(X, y, l1_ratio=l1_ratio, warm_start=True, tol=1e-8)
    least = pytest.approx(reached(model, X, y), rel=1e-6)
    model.set_params(tol=1e-4).fit(X, y)
    assert model.n_iter_[0] <= 1 and model.history_["objective"][0] == least
    model.coef_ *= -1e4
    assert model.fit(X, y).converged_ and reached(model, X, y) == least


@pytest.mark.parametrize("shape", ["textbook", "tall", "wide", "sparse"])
@penalties
def test_running_out_of_iterations_warns(shape, l1_ratio):
    with pytest.warns(ConvergenceWarning, match="max_iter=1 "):
        model = LogisticRegression(C=100, l1_ratio=l1_ratio, max_iter=1).fit(*data(shape))
    assert not model.converged_ and model.n_iter_[0] == 1
    assert model.history_["objective"][1] < model.history_["objective"][0]


def test_only_a_verbose_fit_prints(capsys):
    silent = quiet_fit(*data("textbook"))
    assert capsys.readouterr() == ("", "")
    assert_array_equal(quiet_fit(*data("textbook"), verbose=1).coef_, silent.coef_)
    assert "objective=" in capsys.readouterr().err

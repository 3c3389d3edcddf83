"""`penalty="firth"`, against the definition, closed forms and firthmodels."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logit

import fastlogreg
from fastlogreg import LogisticRegression, LogisticRegressionCV, fit_many, regularization_path
from fastlogreg.compat import ConvergenceWarning
from fastlogreg.inference import criteria
from fastlogreg.inference.whitening import Whitening
from fastlogreg.inputs.many_outcomes import check_many
from fastlogreg.many.family import Family
from fastlogreg.many.findings import Findings
from fastlogreg.many.routes import Routes
from fastlogreg.objective.memory_loss import MemoryLoss
from fastlogreg.objective.target import make_target
from tests.firth_reference import criterion, estimates, minimum, sample

pytestmark = pytest.mark.filterwarnings("error")


def firth(**params):
    return LogisticRegression(penalty="firth", **params)


@pytest.mark.parametrize("kind", ["overlapping", "quasi-separated", "separated"])
def test_maximises_the_penalised_likelihood(kind):
    X, y = sample(separated=kind == "quasi-separated")
    if kind == "separated":
        y = (X[:, 0] > X[:, 1]).astype(int)
    model = firth().fit(X, y)
    assert model.converged_
    assert_allclose(estimates(model), minimum(X, y)[0], atol=1e-5)


def test_weights_offsets_and_trials():
    X, y = sample(separated=True)
    rng = np.random.default_rng(1)
    weights, offset = rng.integers(0, 4, len(y)) / 2, rng.normal(size=len(y))
    model = firth(class_weight={0: 1, 1: 3}).fit(X, y, weights, offset=offset)
    expected, _ = minimum(X, y, weights=weights * (1 + 2 * y), offset=offset)
    assert_allclose(estimates(model), expected, atol=1e-5)
    trials = rng.integers(1, 6, len(y))
    counts = rng.binomial(trials, 0.2 + 0.6 * y)
    model = firth().fit(X, counts, trials=trials)
    assert_allclose(estimates(model), minimum(X, counts / trials, weights=trials)[0], atol=1e-5)


def test_an_offset_that_saturates_every_row_moves_only_the_intercept():
    X, y = sample()
    model = firth().fit(X, y, offset=np.full(len(y), 50.0))
    assert_allclose(estimates(model) + [50, 0, 0, 0], estimates(firth().fit(X, y)), atol=1e-6)


@pytest.mark.parametrize("n_levels", [3, 70])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_a_factor_adds_a_half_to_each_cell(n_levels, fit_intercept):
    levels = np.arange(4 * n_levels) // 4
    y = (np.arange(len(levels)) % 4 < levels % 5).astype(int)
    frame = pd.DataFrame({"level": pd.Categorical(levels)})
    model = firth(fit_intercept=fit_intercept).fit(frame, y)
    assert model.coef_.size == n_levels - fit_intercept
    assert_allclose(model.decision_function(frame), logit((levels % 5 + 0.5) / 5), atol=1e-7)


@pytest.mark.parametrize("separated", [False, True])
def test_agrees_with_firthmodels(separated):
    peers = pytest.importorskip("firthmodels")
    X, y = sample(separated=separated)
    peer = peers.FirthLogisticRegression(backend="numpy", gtol=1e-7, xtol=1e-7, max_iter=200).fit(X, y).lrt()
    summary = firth().fit(X, y).summary(X, y)
    assert_allclose(summary.coef, estimates(peer), atol=1e-6)
    assert_allclose(summary.std_err, np.roll(peer.bse_, 1), rtol=1e-6)
    assert_allclose(summary.p_value, np.roll(peer.lrt_pvalues_, 1), atol=1e-6)
    intervals = peer.conf_int(0.1, method="pl", tol=1e-8, max_iter=200)
    assert_allclose(summary.conf_int(0.9), np.roll(intervals, 1, axis=0), atol=1e-5)


def test_derivatives_match_differences():
    X, y = sample(30)
    space = Whitening(MemoryLoss.of(X, make_target(y, 1 + X[:, 0] ** 2, None, 2), 2, True, 1, by_size=True))
    theta = np.array([3.0, -2.0, 1.0, 4.0])
    gradient, hessian = criteria.firth_criterion(space, theta).derivatives()
    for j, step in enumerate(1e-5 * np.eye(4)):
        up, down = (criteria.firth_criterion(space, theta + sign * step) for sign in (1, -1))
        assert_allclose((up.value - down.value) / 2e-5, gradient[j], atol=1e-7)
        assert_allclose((up.derivatives()[0] - down.derivatives()[0]) / 2e-5, hessian[j], atol=1e-7)


def test_blocks_and_a_partial_sum_over_pairs_give_the_same_fit(monkeypatch):
    X, _ = sample(300)
    y = X[:, 0] > X[:, 1]
    expected = estimates(firth().fit(X, y))
    monkeypatch.setattr(criteria, "BLOCK_ENTRIES", 256)
    monkeypatch.setattr(criteria, "FEWEST_PAIRED_ROWS", 1)
    assert_allclose(estimates(firth().fit(X, y)), expected, rtol=1e-5)


def test_units_offsets_and_storage_do_not_matter():
    X, y = sample(separated=True)
    expected = firth().fit(X, y).decision_function(X)
    changed = X * [1e-9, 1e4, 1e12] + [0, 1.7e9, 0]
    nearly_collinear = np.column_stack([X[:, :2], X[:, 1] + 1e-7 * X[:, 2]])
    for other in (changed, sp.csr_array(changed), pd.DataFrame(changed), nearly_collinear):
        model = firth().fit(other, y)
        assert model.converged_
        assert_allclose(model.decision_function(other), expected, atol=1e-5)


def test_aliased_and_constant_columns_change_nothing():
    X, y = sample(separated=True)
    plain = firth().fit(X, y)
    blurred = (X[:, 1] + 0.1) - X[:, 1]
    wide = np.column_stack([X, X[:, 0] - 2 * X[:, 1], np.full(len(y), 7.0), np.zeros(len(y)), blurred])
    model = firth().fit(wide, y)
    assert model.converged_
    assert_allclose(model.decision_function(wide), plain.decision_function(X), atol=1e-7)
    assert not model.coef_[0, 4:].any()
    summary = model.summary(wide, y)
    assert_array_equal(summary.reasons[1:6], ["aliased", "aliased", "", "aliased", "aliased"])
    assert_allclose(summary.conf_int()[3], plain.summary(X, y).conf_int()[3], atol=1e-6)


def test_more_columns_than_rows_and_no_information():
    X, y = sample(6, 10)
    assert_allclose(firth().fit(X, y).predict_proba(X)[:, 1], 0.25 + y / 2, atol=1e-7)
    assert not firth(fit_intercept=False).fit(0 * X, y).coef_.any()


def test_leaves_a_stationary_point_that_is_no_optimum():
    """By symmetry the gradient is zero at the start, which lies between two equal optima."""
    y, offset = np.array([0, 1]), np.array([-5.0, 5.0])
    model = firth().fit(np.zeros((2, 1)), y, offset=offset)
    values = [criterion(b, np.empty((2, 0)), y, offset=offset) for b in np.linspace([-6], [6], 121)]
    assert model.converged_ and min(values) < values[60] - 1
    assert criterion(model.intercept_, np.empty((2, 0)), y, offset=offset) <= min(values)


def test_warm_start_and_max_iter():
    X, y = sample(separated=True)
    with pytest.warns(ConvergenceWarning, match="max_iter=1 .*L2"):
        model = firth(max_iter=1, warm_start=True).fit(X, y)
    assert not model.converged_
    with pytest.raises(ValueError, match="not at Firth's optimum"):
        model.summary(X, 1 - y)
    assert model.set_params(max_iter=100).fit(X, y).converged_
    assert model.set_params(max_iter=0).fit(X, y).converged_


@pytest.mark.parametrize(
    "params",
    [{"C": 2}, {"alpha": 1}, {"l1_ratio": 0.5}, {"penalty_factor": 1}, {"bounds": (0, 1)}, {"solver": "sgd"}],
)
def test_refuses_other_penalties_before_reading(params):
    with pytest.raises(ValueError, match=f"'{next(iter(params))}' parameter.*firth"):
        firth(**params).fit(None, None)


def test_refuses_what_it_cannot_fit():
    X, y = sample()
    wide = np.ones((len(y), 1001))
    calls = {
        "two classes": lambda: firth().fit(X, np.arange(len(y)) % 3),
        "at most 1,000": lambda: firth().fit(wide, y),
        "at most 1,000 coefficients": lambda: fit_many(firth(), wide, y[:, None]),
        "partial_fit": lambda: firth().partial_fit(X, y, classes=[0, 1]),
        "with partial_fit": lambda: firth().fit(X, y).partial_fit(X, y),
        "fit_batches": lambda: firth().fit_batches(lambda: pytest.fail("read")),
        "no strength": lambda: LogisticRegressionCV(penalty="firth").fit(X, y),
        "takes no": lambda: regularization_path(X, y, penalty="firth"),
    }
    for message, call in calls.items():
        with pytest.raises(ValueError, match=message):
            call()


def test_refuses_dask_before_reading():
    da = pytest.importorskip("dask.array")
    unreadable = da.zeros((4, 1)).map_blocks(lambda _: pytest.fail("read"), meta=np.empty((0, 0)))
    with pytest.raises(ValueError, match="Dask"):
        firth().fit(unreadable, [0, 1, 0, 1])


def test_the_separation_warning_suggests_it():
    with pytest.warns(ConvergenceWarning, match="penalty='firth'"):
        LogisticRegression(penalty=None).fit(*sample(separated=True))


def test_exports(tmp_path):
    X, y = sample(separated=True)
    model = firth().fit(X, y)
    model.save(tmp_path / "model")
    for copy in (fastlogreg.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert_array_equal(copy.summary(X, y).p_value, model.summary(X, y).p_value)
    pytest.importorskip("sklearn")
    assert_allclose(model.to_sklearn().predict_proba(X), model.predict_proba(X))


def test_fit_many_fits_each_group_even_of_one_class():
    X, y = sample(90, 2)
    by = np.arange(90) // 30
    y[by == 1] = 0
    y[by == 2] = X[by == 2, 0] > 0
    models = fit_many(firth(), X, y, by=by)
    assert models.converged_.all()
    for key in range(3):
        assert_allclose(estimates(models[key]), minimum(X[by == key], y[by == key])[0], atol=1e-5)
    summary = models[2].summary(X[by == 2], y[by == 2])
    assert_allclose(models.std_err_[2], summary.std_err[1:])


@pytest.mark.parametrize("penalty", [None, "firth"])
def test_fit_many_closes_the_batched_routes(penalty):
    X, y = sample()
    outcomes = check_many(X, np.column_stack([y] * 16), None, None, None, None, None)
    family = Family.of(X, outcomes, LogisticRegression(penalty=penalty)._settings())
    family.loss.is_compiled = True  # as for large data, but without compiling anything
    routes = Routes(family, Findings(family, print))
    assert bool(routes.most_small_rows or routes.uses_basis or routes.uses_span) == (penalty is None)

import itertools

import numpy as np
import pytest
from reference import SHARED, STORAGES, make_data, needs_shared, optimum, reached
from scipy.special import expit

from fastlogreg import LogisticRegression
from fastlogreg.compat import ConvergenceWarning

pytestmark = pytest.mark.filterwarnings("error")

PENALTIES = {"l2": (1.0, 0.0), "l1": (0.1, 1.0), "elastic": (0.3, 0.5), "none": (np.inf, 0.0)}


def sgd(**parameters):
    return LogisticRegression(solver="sgd", **parameters)


def assert_optimal(model, X, y, weights=None):
    exact = LogisticRegression(**model.get_params() | {"solver": "newton", "tol": 1e-8}).fit(X, y, weights)
    found, best = (reached(one, X, y, 1.0 if weights is None else weights) for one in (model, exact))
    assert model.converged_ and model.solver_ == "sgd"
    assert found == pytest.approx(best, rel=1e-6)
    return exact


GRID = itertools.product(PENALTIES, STORAGES, ["plain", "sample", "class"], [2, 4])


@pytest.mark.parametrize("seed, case", list(enumerate(GRID)), ids=str)
def test_the_solvers_agree(seed, case):
    penalty, storage, weighting, n_classes = case
    X, y = make_data(classes=n_classes, seed=seed, density=0.6)
    (C, l1_ratio), rng = PENALTIES[penalty], np.random.default_rng(seed)
    given = rng.exponential(size=len(y)) * (rng.random(len(y)) < 0.9) if weighting == "sample" else None
    class_weight = {0: 3.0} if weighting == "class" else None
    weights = np.where(y == 0, 3.0, 1.0) if class_weight else 1.0 if given is None else given
    best = optimum(X, y, C, l1_ratio, weights)
    for solver, rate in [("sgd", "auto"), ("sgd", 0.5), ("cd", "auto"), ("newton", "auto")]:
        model = LogisticRegression(
            C=C, l1_ratio=l1_ratio, solver=solver, learning_rate=rate, class_weight=class_weight
        ).fit(STORAGES[storage](X), y, given)
        assert model.converged_
        assert reached(model, X, y, weights) == pytest.approx(best, rel=1e-6)


@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_raw_units_sorted_rows_and_heavy_weights(l1_ratio):
    X, y = make_data(5000, 10)
    rng = np.random.default_rng(1)
    X = (X + 3 * X[:, :1]) * np.geomspace(1e-3, 1e6, 10) + 1e4
    X[:, 1] = rng.random(len(y)) < 0.001
    order, weights = np.argsort(y), rng.pareto(1.0, len(y))
    X, y = X[order], y[order]
    model = sgd(l1_ratio=l1_ratio).fit(X, y, weights)
    assert_optimal(model, X, y, weights)
    assert model.n_iter_[0] <= 20


@pytest.mark.parametrize("l1_ratio, n_classes", [(0, 2), (0.5, 2), (1, 2), (0, 3), (0.5, 3)])
@pytest.mark.parametrize("storage", ["csr", "C"])
def test_too_many_columns_to_whiten(storage, l1_ratio, n_classes):
    X, y = make_data(300, 1000, n_classes, density=0.02)
    X = STORAGES[storage](X)
    assert_optimal(sgd(l1_ratio=l1_ratio, C=0.3).fit(X, y), X, y)


@pytest.mark.parametrize("rate", ["auto", 0.5])
@pytest.mark.parametrize("storage", ["C", "csr"])
def test_l1_gives_exact_zeros(storage, rate):
    X, y = make_data(1000, 30)
    model = sgd(l1_ratio=1, C=0.02, learning_rate=rate).fit(STORAGES[storage](X), y)
    zeros = assert_optimal(model, X, y).coef_ == 0
    assert 0 < zeros.sum() < 30
    np.testing.assert_array_equal(model.coef_ == 0, zeros)


@pytest.mark.parametrize("size", [1, 7, 133, 399, 400, 10**9])
@pytest.mark.parametrize("storage", ["F", "csr"])
def test_batch_sizes(storage, size):
    X, y = make_data()
    assert_optimal(sgd(batch_size=size).fit(STORAGES[storage](X), y), X, y)


def test_a_batch_of_all_rows_is_gradient_descent():
    X, y = make_data()
    X, rate = (X - X.mean(axis=0)) / X.std(axis=0), 4.0
    with pytest.warns(ConvergenceWarning, match="max_iter=3"):
        model = sgd(penalty=None, fit_intercept=False, batch_size=len(y), learning_rate=rate, max_iter=3)
        model.fit(X, y)
    coef = np.zeros(X.shape[1])
    for _ in range(3):
        coef -= rate * X.T @ (expit(X @ coef) - y) / len(y)
    np.testing.assert_allclose(model.coef_[0], coef, rtol=1e-9)


@pytest.mark.parametrize("parameters", [{}, {"learning_rate": 3.0}])
def test_batches_large_enough_for_threads(parameters):
    X, y = make_data(30_000, 30)
    first, second = (sgd(batch_size=8000, n_jobs=2, **parameters).fit(X, y) for _ in range(2))
    assert_optimal(first, X, y)
    np.testing.assert_array_equal(first.coef_, second.coef_)


@pytest.mark.parametrize("rate", [1e3, 1e300])
@pytest.mark.parametrize("storage", ["C", "csr"])
def test_a_diverging_rate_is_an_error(storage, rate):
    X, y = make_data()
    model = sgd(learning_rate=rate)
    with pytest.raises(ValueError, match="diverged with learning_rate"):
        model.fit(STORAGES[storage](X), y)
    assert not hasattr(model, "coef_")


@pytest.mark.parametrize(
    "name, value",
    [
        ("batch_size", 0),
        ("batch_size", 2.5),
        ("learning_rate", -1),
        ("learning_rate", "x"),
        ("random_state", -1),
    ],
)
def test_bad_parameters(name, value):
    with pytest.raises(ValueError, match=name):
        sgd(**{name: value}).fit(*make_data())


def test_history_counts_epochs_and_too_few_warn():
    X, y = make_data(2000, 20)
    with pytest.warns(ConvergenceWarning):
        model = sgd(max_iter=2, learning_rate=0.01).fit(X, y)
    history = model.history_["objective"]
    assert not model.converged_ and model.n_iter_[0] == 2 and len(history) == 3
    assert (np.diff(history) < 0).all() and history[-1] == pytest.approx(reached(model, X, y))


def test_seeds():
    X, y = make_data()
    before = np.random.get_state()[1].copy()  # noqa: NPY002
    runs = [sgd(random_state=seed).fit(X, y).history_["objective"][1] for seed in (None, None, 1)]
    assert runs[0] == runs[1] != runs[2]
    np.testing.assert_array_equal(np.random.get_state()[1], before)  # noqa: NPY002


@pytest.mark.parametrize("rate", ["auto", 0.5])
@pytest.mark.parametrize("storage", ["C", "csr"])
def test_the_modelling_options_together(storage, rate):
    X, _ = make_data()
    rng = np.random.default_rng(2)
    trials, offset = rng.integers(1, 9, len(X)), rng.standard_normal(len(X))
    y = rng.binomial(trials, expit(X[:, 0] - X[:, 1] + offset))
    options = {"l1_ratio": 0.5, "C": 0.05, "penalty_factor": [0, 1, 2, 1, 1, 1], "bounds": (-0.3, None)}
    found, exact = (
        LogisticRegression(solver=solver, standardize=True, learning_rate=rate, tol=1e-7, **options).fit(
            STORAGES[storage](X * 3), y, offset=offset, trials=trials
        )
        for solver in ("sgd", "cd")
    )
    np.testing.assert_allclose(found.coef_, exact.coef_, atol=1e-4)
    assert found.coef_.min() >= -0.3


def test_a_warm_start_at_the_optimum_ends_at_once():
    X, y = make_data()
    model = LogisticRegression(warm_start=True).fit(X, y)
    assert model.set_params(solver="sgd").fit(X, y).history_["objective"].size == 1
    assert model.set_params(learning_rate=0.1).fit(X, y).n_iter_[0] <= 1


def test_separation_is_reported():
    X, _ = make_data()
    with pytest.warns(ConvergenceWarning, match="separation"):
        model = sgd(penalty=None).fit(X, X[:, 0] > 0)
    assert np.isfinite(model.coef_).all()


@needs_shared
@pytest.mark.parametrize("l1_ratio", [0, 1])
@pytest.mark.parametrize("name", ["bank", "credit_default", "skin"])
def test_real_tables(name, l1_ratio):
    data = np.load(SHARED / "data" / f"{name}.npz")
    X, y = data["X"].astype(np.float64), data["y"]
    assert_optimal(sgd(l1_ratio=l1_ratio).fit(X, y), X, y)


def test_a_sentinel_in_one_cell():
    X, y = make_data(20_000)
    X[0, -1] = 999_999_999 * np.sign(np.corrcoef(X[:, -1], y)[0, 1]) * (2 * y[0] - 1)
    assert reached(sgd().fit(X, y), X, y) == pytest.approx(optimum(X[1:], y[1:]), rel=1e-6)

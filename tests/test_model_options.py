"""offset, trials, penalty_factor, bounds and standardize: alone, together, and against other libraries."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from reference import STORAGES, make_data
from scipy.optimize import minimize
from scipy.special import expit, log_softmax
from threadpoolctl import threadpool_limits

from fastlogreg import LogisticRegression, load, regularization_path

pytestmark = pytest.mark.filterwarnings("error::fastlogreg.ConvergenceWarning", "error::RuntimeWarning")
OPTIONS = ("offset", "trials", "penalty_factor", "bounds", "standardize")
C = 0.05


class Case:
    """Data for some of the options, and their objective in plain NumPy."""

    def __init__(self, options, n=300, p=6, classes=2, l1_ratio=0.5):
        rng = np.random.default_rng(1)
        X, y = make_data(n, p, classes, density=0.6)
        self.X, self.l1_ratio, self.K = (
            X * np.resize([1, 3, 0.3], p),
            l1_ratio,
            1 if classes == 2 else classes,
        )
        self.y, weights, self.counts = y, rng.integers(0, 3, n), np.eye(classes)[y]
        self.data, self.params = {"sample_weight": weights}, {"C": C, "l1_ratio": l1_ratio}
        self.offset, self.factors, self.scale = np.zeros((n, self.K)), np.ones(p), np.ones(p)
        self.lower, self.upper = np.full(p, -np.inf), np.full(p, np.inf)
        if "offset" in options:
            self.offset = rng.normal(size=(n, self.K))
            self.data["offset"] = self.offset.squeeze()
        if "trials" in options:
            trials = self.data["trials"] = rng.integers(0, 6, n)
            self.y = rng.binomial(trials, 0.2 + 0.6 * y)
            self.counts = np.c_[trials - self.y, self.y]
        self.counts = self.counts * weights[:, None]
        if "penalty_factor" in options:
            self.factors = self.params["penalty_factor"] = np.r_[0, np.resize([2, 0.5, 1], p - 1)]
        if "bounds" in options:
            self.lower[:5], self.upper[:5] = [0, -np.inf, 0.3, -0.05, -0.2], [np.inf, 0, 1, 0.05, -0.2]
            self.params["bounds"] = self.lower, self.upper
        if "standardize" in options:
            self.scale = np.sqrt(np.cov(self.X.T, aweights=self.counts.sum(axis=1), ddof=0).diagonal())
            self.params["standardize"] = True

    def value_and_slope(self, v):
        """Of the positive parts, the negative parts and the intercepts."""
        plus, minus = v[: -self.K].reshape(2, self.K, -1)
        margins = self.X @ (plus - minus).T + v[-self.K :] + self.offset
        logs = log_softmax(np.c_[0 * margins, margins] if self.K == 1 else margins, axis=1)
        residuals = (np.exp(logs) * self.counts.sum(axis=1, keepdims=True) - self.counts)[:, -self.K :]
        l1 = self.factors * self.l1_ratio * self.scale / C
        l2 = self.factors * (1 - self.l1_ratio) * self.scale**2 / C
        value = (l1 * (plus + minus) + l2 / 2 * (plus - minus) ** 2).sum() - (self.counts * logs).sum()
        slope = residuals.T @ self.X + l2 * (plus - minus)
        return value, np.r_[(l1 + slope).ravel(), (l1 - slope).ravel(), residuals.sum(axis=0)]

    def check(self, coef, intercept):
        assert ((self.lower <= coef) & (coef <= self.upper)).all()
        limits = np.c_[self.lower, self.upper].clip(0), np.c_[-self.upper, -self.lower].clip(0)
        limits = np.vstack([*(np.tile(side, (self.K, 1)) for side in limits), [[-np.inf, np.inf]] * self.K])
        ours = np.r_[coef.clip(0).ravel(), (-coef).clip(0).ravel(), intercept]
        with threadpool_limits(
            1
        ):  # the problem is convex, so any gap left by the fit can be found from there
            best = minimize(self.value_and_slope, ours, jac=True, bounds=limits, options={"ftol": 1e-12})
        assert self.value_and_slope(ours)[0] == pytest.approx(best.fun, rel=1e-6)

    def fit(self, storage="C", **params):
        return LogisticRegression(**self.params | params).fit(STORAGES[storage](self.X), self.y, **self.data)


@pytest.mark.parametrize(
    "options", [*combinations(OPTIONS, 1), *combinations(OPTIONS, 2), OPTIONS], ids="+".join
)
@pytest.mark.parametrize(("storage", "l1_ratio"), [("C", 0.0), ("csr", 1.0)])
def test_alone_in_pairs_and_all_together(options, storage, l1_ratio):
    case = Case(options, l1_ratio=l1_ratio)
    model = case.fit(storage)
    case.check(model.coef_, model.intercept_)


@pytest.mark.parametrize("shape", [(300, 6), (40_000, 8), (100, 1200)], ids=["small", "tall", "wide"])
@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("l1_ratio", [0.0, 0.5, 1.0])
def test_all_together_on_every_kind_of_problem(shape, classes, l1_ratio):
    case = Case([name for name in OPTIONS if classes == 2 or name != "trials"], *shape, classes, l1_ratio)
    model = case.fit()
    case.check(model.coef_, model.intercept_)


@pytest.mark.parametrize("solver", ["cd", "newton", "sgd"])
def test_all_together_with_every_solver(solver):
    case = Case(OPTIONS)
    model = case.fit(solver=solver)
    case.check(model.coef_, model.intercept_)


@pytest.mark.parametrize("shape", [(300, 6), (100, 1200)], ids=["small", "wide"])
def test_all_together_in_a_path(shape):
    case = Case(OPTIONS, *shape)
    del case.params["C"]
    path = regularization_path(case.X, case.y, Cs=np.geomspace(C / 20, C, 20), **case.params, **case.data)
    case.check(path.coefs.toarray()[-1:], path.intercepts[-1:])


def test_trials_equal_expanded_rows():
    X, _ = make_data(200, 4)
    trials = np.random.default_rng(33).integers(1, 50, 200)
    y = np.random.default_rng(0).binomial(trials, expit(X[:, 0] - 2))
    expanded = np.concatenate([np.arange(t) < s for s, t in zip(y, trials, strict=True)])
    params = {"class_weight": "balanced", "standardize": True, "tol": 0}
    counted = LogisticRegression(**params).fit(X, y, trials=trials)
    assert_allclose(
        counted.coef_, LogisticRegression(**params).fit(X.repeat(trials, 0), expanded).coef_, atol=1e-6
    )


@pytest.mark.filterwarnings("ignore:.*starting value")
def test_agrees_with_glum():
    glum = pytest.importorskip("glum")
    case = Case(["offset", "penalty_factor", "bounds"])
    peer = glum.GeneralizedLinearRegressor(
        family="binomial",
        alpha=1 / (C * case.counts.sum()),
        l1_ratio=0.5,
        P1=case.factors,
        P2=case.factors,
        lower_bounds=case.lower,
        upper_bounds=case.upper,
        gradient_tol=1e-9,
    )
    assert_allclose(case.fit().coef_[0], peer.fit(case.X, case.y, **case.data).coef_, atol=1e-6)


def test_an_offset_enters_predictions_and_is_required_after_loading(tmp_path):
    case = Case(["offset"])
    case.fit().save(tmp_path / "model")
    model, offset = load(tmp_path / "model"), case.data["offset"]
    expected = expit(case.X @ model.coef_[0] + model.intercept_ + offset)
    assert_allclose(model.predict_proba(case.X, offset=offset)[:, 1], expected)
    with pytest.raises(ValueError, match="offset"):
        model.predict(case.X)


def test_names_reach_columns_and_levels_and_levels_are_not_scaled():
    X, y = make_data(p=2)
    frame = pd.DataFrame({"a": 50 * X[:, 0], "kind": np.resize(list("xyzzz"), 400), "b": X[:, 1]})
    model = LogisticRegression(
        C=C,
        standardize=True,
        penalty_factor={"kind=y": 0, "kind": 3, "b": 2},
        bounds={"kind": (0.1, None), "b": (None, 0)},
    ).fit(frame, y)
    scale = np.array([frame.a.std(ddof=0), 1, 1, 1, frame.b.std(ddof=0)])
    plain = LogisticRegression(
        C=C, penalty_factor=[1, 3, 0, 3, 2], bounds=([None, 0.1, 0.1, 0.1, None], [None] * 4 + [0])
    ).fit(sp.csr_array(model.encoder_.transform(frame)).toarray() / scale, y)
    assert_allclose(model.coef_ * scale, plain.coef_, atol=1e-7)


@pytest.mark.parametrize(
    ("params", "data", "message"),
    [
        ({"penalty_factor": [1, 2]}, {}, "each of the 6 columns"),
        ({"penalty_factor": -1}, {}, "not negative"),
        ({"penalty_factor": {"age": 1}}, {}, "'age'"),
        ({"penalty_factor": {0: "high"}}, {}, "penalty_factor"),
        ({"penalty_factor": "high"}, {}, "penalty_factor"),
        ({"bounds": {2: (1, 0)}}, {}, "'x2' allow no value"),
        ({"bounds": (np.nan, 1)}, {}, "allow no value"),
        ({"bounds": 0}, {}, "a pair"),
        ({"bounds": {0: ([0, 1], None)}}, {}, "bounds"),
        ({"standardize": "yes"}, {}, "True or False"),
        ({}, {"offset": np.ones(399)}, "offset has 399"),
        ({}, {"offset": np.r_[np.ones(399), np.nan]}, "row 399"),
        ({}, {"trials": np.zeros(400)}, "between 0 and trials"),
    ],
)
def test_bad_options_are_named(params, data, message):
    with pytest.raises(ValueError, match=message):
        LogisticRegression(**params).fit(*make_data(), **data)

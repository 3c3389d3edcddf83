"""Fits and summaries with a factor of many levels, which is eliminated from the Hessian."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import statsmodels.api as sm
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse.linalg import splu
from scipy.special import expit

from fastlogreg import ConvergenceWarning, Encoder, LogisticRegression, plot
from fastlogreg.design.arrowhead import Arrowhead
from tests.exact import gap
from tests.promise import quiet_fit
from tests.tables import make_frame, one_hot

PENALTIES = {
    "l2": {},
    "weak l2": {"C": 1e6},
    "l1": {"l1_ratio": 1},
    "weak l1": {"l1_ratio": 1, "C": 100},
    "elastic net": {"l1_ratio": 0.5, "C": 0.3},
    "bounds": {"bounds": (-0.2, 0.5)},
    "l1 and bounds": {"l1_ratio": 1, "bounds": (0, 0.4)},
    "no intercept": {"fit_intercept": False},
}


@pytest.fixture(autouse=True)
def never_whole(monkeypatch, compiled):
    """Forbid the levels × levels matrix."""
    toarray = Arrowhead.toarray
    monkeypatch.setattr(Arrowhead, "toarray", lambda self: pytest.fail() if len(self.wide) else toarray(self))


def separated_fit(frame, y, **parameters):
    with pytest.warns(ConvergenceWarning, match="perfect separation"):
        return LogisticRegression(penalty=None, **parameters).fit(frame, y)


@pytest.mark.parametrize(
    ("penalty", "n_classes"),
    [(name, 2) for name in PENALTIES] + [("l2", 3), ("weak l2", 4), ("no intercept", 3)],
)
def test_every_penalty_reaches_the_optimum(penalty, n_classes):
    frame, y = make_frame(
        30_000 if n_classes == 2 else 3000, (4, 300 if n_classes == 2 else 80), n_classes=n_classes
    )
    random = np.random.default_rng(0)
    weights = random.exponential(size=len(y))
    offset = random.normal(0, 0.3, len(y)) if n_classes == 2 else None
    model = quiet_fit(frame, y, weights, offset, **PENALTIES[penalty])
    assert gap(model, one_hot(frame), y, sample_weight=weights, offset=offset) <= 1e-6


@pytest.mark.parametrize("penalty", ["l2", "l1", "weak l2"])
def test_sampled_hessians_reach_it_too(penalty):
    frame, y = make_frame(200_000, (4, 150))
    assert gap(quiet_fit(frame, y, **PENALTIES[penalty]), one_hot(frame), y) <= 1e-6


def test_nearly_collinear_columns_beside_a_wide_factor():
    frame, y = make_frame(20_000, (100,), n_numbers=1, spread=0.2)
    start = 1.7e9 + 3e7 * np.random.default_rng(5).random(len(y))
    times = frame.assign(start=start, end=start + frame["x0"]).drop(columns="x0")
    easy = times.assign(start=(start - 1.7e9) / 1e7, end=times["end"] - start)
    hard, known = (quiet_fit(X, y, penalty=None).summary(X, y) for X in (times, easy))
    assert hard.deviance == pytest.approx(known.deviance, rel=1e-8)
    assert_allclose(hard.std_err[1:100], known.std_err[1:100], rtol=1e-4)
    assert hard.std_err[-1] == pytest.approx(known.std_err[-1], rel=1e-4)


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("errors", ["hessian", "robust", "nested", "crossed"])
def test_the_covariance_equals_that_of_statsmodels(n_classes, errors):
    frame, y = make_frame(7000, (3, 70), n_numbers=2, n_classes=n_classes, spread=0.2)
    groups = {"nested": frame["f1"].cat.codes.to_numpy() // 2, "crossed": np.arange(7000) % 500}.get(errors)
    cov = errors if groups is None else "cluster"
    summary = quiet_fit(frame, y, penalty=None, tol=1e-10).summary(frame, y, cov=cov, groups=groups)

    X = sm.add_constant(one_hot(frame, drop_first=True).toarray())
    reference = sm.MNLogit(y, X).fit(disp=False)
    expected = bread = np.asarray(reference.cov_params())
    if errors != "hessian":
        scores = reference.model.score_obs(reference.params.ravel("F"))
        sums = scores if groups is None else pd.DataFrame(scores).groupby(groups).sum().to_numpy()
        expected = bread @ sums.T @ sums @ bread
        if groups is not None:
            expected *= len(sums) / (len(sums) - 1) * (len(y) - 1) / (len(y) - len(bread))
    assert_allclose(summary.coef.ravel(), reference.params.ravel("F"), atol=1e-6)
    assert_allclose(summary.std_err.ravel(), np.sqrt(expected.diagonal()), rtol=1e-5)
    assert_allclose(summary.cov, expected, atol=1e-7)
    assert_array_equal(summary.cov, summary.cov.T)


def many_levels():
    """A frame of 30,000 levels of about 10 rows, whose first has both classes; and which have one only."""
    frame, y = make_frame(300_000, (30_000,), n_numbers=2)
    rates = pd.Series(y).groupby(frame["f0"], observed=True).mean()
    assert 0 < rates.iloc[0] < 1
    return frame, y, rates.index[(rates == 0) | (rates == 1)]


def test_pure_levels_are_separated_and_the_rest_is_the_fit_without_them():
    frame, y, pure = many_levels()
    summary = separated_fit(frame, y).summary(frame, y)
    assert len(pure) > 100
    assert list(summary.names[summary.reasons != ""]) == [f"f0={level}" for level in pure]
    assert set(summary.reasons) == {"", "separated"}

    is_mixed = ~frame["f0"].isin(pure).to_numpy()
    X = sp.hstack([np.ones((is_mixed.sum(), 1)), one_hot(frame[is_mixed], drop_first=True)], format="csr")
    coef, std_err = (values[summary.reasons == ""] for values in (summary.coef, summary.std_err))
    p = expit(X @ coef)
    hessian = sp.csc_array(X.T @ (X * (p * (1 - p))[:, None]))[::-1, ::-1]  # so that no entry fills in
    factor = splu(hessian, permc_spec="NATURAL", diag_pivot_thresh=0)
    step = factor.solve((X.T @ (p - y[is_mixed]))[::-1])[::-1]
    assert np.abs(step / std_err).max() <= 0.05
    for j in (0, 1, 2, 3, 20_000):
        unit = np.arange(len(coef))[::-1] == j
        assert std_err[j] == pytest.approx(np.sqrt(factor.solve(1.0 * unit)[unit][0]), rel=1e-6)

    lines = repr(summary).splitlines()
    assert len(lines) < 25
    assert any(f"{len(summary.names) - 6:,} more levels" in line and "separated" in line for line in lines)
    assert len(summary._repr_html_()) < 5000
    assert len(summary.to_frame()) == len(summary.names)
    assert_array_equal(pickle.loads(pickle.dumps(summary)).std_err, summary.std_err)
    with pytest.raises(ValueError, match="the limit is 25,000"):
        summary.cov  # noqa: B018


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("cov", ["hessian", "robust"])
def test_nested_and_separated_levels_are_judged_as_in_an_array(n_classes, cov):
    frame, y = make_frame(1200, (3, 120), n_classes=n_classes)
    frame["region"] = pd.Categorical(frame["f1"].cat.codes // 100)
    X = one_hot(frame, drop_first=True).toarray()
    ours, expected = (separated_fit(data, y, tol=1e-8).summary(data, y, cov=cov) for data in (frame, X))
    assert set(ours.reasons.ravel()) == {"", "aliased", "separated"}
    assert_array_equal(ours.reasons, expected.reasons)
    assert (
        ours.n_parameters
        == expected.n_parameters
        == (n_classes - 1) * np.linalg.matrix_rank(sm.add_constant(X))
    )
    assert_allclose(ours.std_err, expected.std_err, rtol=1e-5)


def test_a_separated_reference_level_is_named_with_the_remedy():
    frame, y = make_frame(8000, (70,), spread=0.2)
    y[frame["f0"] == "v000000"] = 0
    summary = separated_fit(frame, y).summary(frame, y)
    assert list(summary.names[summary.reasons == ""]) == ["x0", "x1", "x2"]
    assert "Encoder(reference=" in repr(summary)
    other = separated_fit(frame, y, encoder=Encoder(reference={"f0": "v000001"})).summary(frame, y)
    assert list(other.names[other.reasons != ""]) == ["f0=v000000"]
    assert "Encoder(reference=" not in repr(other)
    assert_allclose(other.std_err[1:4], summary.std_err[1:4], rtol=1e-4)


def test_two_very_wide_factors_are_refused_before_any_data_is_read():
    frame, y = make_frame(60_000, (7000, 6000), n_numbers=1)
    with warnings.catch_warnings(action="ignore"):
        model = LogisticRegression(penalty=None, max_iter=1, solver="sgd").fit(frame, y)
    with pytest.raises(ValueError, match="widest factor, summary takes at most 5,000 others"):
        model.summary(None, None)


def test_agreement_with_pyfixest():
    pyfixest = pytest.importorskip("pyfixest")
    frame, y = make_frame(60_000, (6000,), n_numbers=2)
    model = separated_fit(frame, y, tol=1e-8)
    data = frame.assign(y=y, group=np.arange(len(y)) % 400)
    plain = pyfixest.ssc(k_adj=False, G_adj=False)
    for vcov, options in [
        ("iid", {}),
        ("hetero", {"cov": "robust"}),
        ({"CRV1": "group"}, {"groups": data["group"]}),
    ]:
        with warnings.catch_warnings(action="ignore"):
            reference = pyfixest.feglm(
                "y ~ x0 + x1 | f0", data, "logit", vcov=vcov, ssc=plain, iwls_tol=1e-12
            )
        summary = model.summary(frame, y, **options)
        correction = 400 / 399 * (len(y) - 1) / (len(y) - summary.n_parameters) if "groups" in options else 1
        assert_allclose(summary.coef[1:3], reference.coef(), rtol=1e-6)
        assert_allclose(summary.std_err[1:3], reference.se() * np.sqrt(correction), rtol=1e-4)


def test_a_rare_reference_level_does_not_send_sampled_steps_astray():
    frame, y = make_frame(400_000, (200,))
    frame["f0"] = (
        frame["f0"].cat.add_categories("first").cat.reorder_categories(["first", *frame["f0"].cat.categories])
    )
    frame.loc[:3, "f0"] = "first"
    y[:4] = 0, 1, 0, 1
    assert quiet_fit(frame, y, penalty=None).n_passes_ <= 12


def test_the_plot_leaves_out_a_wide_factor():
    frame, y = make_frame(40_000, (3, 200), spread=0.2)
    ax = plot.odds_ratios(quiet_fit(frame, y, penalty=None).summary(frame, y), ax=Figure().subplots())
    assert [label.get_text() for label in ax.get_yticklabels()] == [
        "x0",
        "x1",
        "x2",
        "f0=v000000",
        "f0=v000001",
        "f0=v000002",
    ]

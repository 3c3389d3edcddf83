"""LogisticRegressionCV against separate fits of copied folds."""

import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import STORAGES, make_data
from scipy.special import expit, logit
from sklearn import linear_model
from sklearn.metrics import get_scorer, log_loss
from sklearn.model_selection import GroupKFold, KFold, StratifiedKFold, TimeSeriesSplit, cross_val_score
from sklearn.utils.estimator_checks import check_estimator

from fastlogreg import ConvergenceWarning, Encoder, LogisticRegression, LogisticRegressionCV

pytestmark = pytest.mark.filterwarnings("error::fastlogreg.ConvergenceWarning", "error::RuntimeWarning")
CS = [1.0, 0.01, 0.1]
DEFAULT_FOLDS = StratifiedKFold(shuffle=True, random_state=0)


@pytest.mark.parametrize(
    ("storage", "classes", "scoring"),
    [
        ("C", 2, None),
        ("F", 3, None),
        ("csr", 2, "roc_auc"),
        ("csr", 3, "accuracy"),
        ("C", 2, "neg_brier_score"),
        ("C", 3, "neg_brier_score"),
        ("csc", 3, "f1_macro"),
    ],
)
def test_scores_match_scikit_learn(storage, classes, scoring):
    X, y = make_data(203, classes=classes)
    y = np.array(["b", "c", "a"])[y] if classes > 2 else 1 - 2 * y
    model = LogisticRegressionCV(Cs=CS, scoring=scoring).fit(STORAGES[storage](X), y)
    peers = [linear_model.LogisticRegression(C=C, solver="newton-cholesky", tol=1e-10) for C in CS]
    expected = np.transpose(
        [cross_val_score(peer, X, y, cv=DEFAULT_FOLDS, scoring=scoring or "neg_log_loss") for peer in peers]
    )
    assert_allclose(model.scores_[:, 0], expected, rtol=1e-6)
    best = expected.mean(axis=0).argmax()
    assert CS[best] == model.C_
    assert_allclose(model.coef_, peers[best].fit(X, y).coef_, atol=1e-6)
    assert model.score(X, y) == pytest.approx(get_scorer(scoring or "accuracy")(peers[best], X, y))


def test_large_folds_match_separate_fits_without_a_copy_of_X():
    X, y = make_data(100_000, 50)
    Cs = np.logspace(-4, 4, 10)
    model = LogisticRegressionCV(Cs=Cs).fit(X, y)
    train, test = list(DEFAULT_FOLDS.split(X, y))[3]
    for i in (0, 1, 4, 9):
        alone = LogisticRegression(C=Cs[i], tol=1e-10).fit(X[train], y[train])
        assert model.scores_[3, 0, i] == pytest.approx(
            -log_loss(y[test], alone.predict_proba(X[test])), rel=5e-5
        )
    tracemalloc.start()
    model.fit(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes / 2


@pytest.mark.parametrize("scoring", [None, lambda *args, **kw: get_scorer("neg_log_loss")(*args, **kw)])
def test_all_options_together(scoring):
    X, _ = make_data(240)
    rng = np.random.default_rng(1)
    X *= [1, 10, 0.1, 1, 1, 1]
    given = {
        "trials": rng.integers(1, 6, 240),
        "offset": rng.normal(size=240),
        "sample_weight": rng.random(240),
    }
    y = rng.binomial(given["trials"], expit(X[:, 0] - X[:, 3] + given["offset"]))
    options = {"standardize": True, "penalty_factor": {2: 0}, "bounds": (-0.5, None), "class_weight": {1: 2}}
    model = LogisticRegressionCV(Cs=CS, l1_ratios=[0, 0.5], cv=KFold(3), scoring=scoring, **options)
    model.fit(X, y, **given)
    assert model.coefs_paths_.shape == (3, 2, 3, 1, 7) and model.n_iter_.shape == (3, 2, 3)
    for fold, (train, test) in enumerate(KFold(3).split(X)):
        for r, i in np.ndindex(2, 3):
            alone = LogisticRegression(C=CS[i], l1_ratio=r / 2, **options)
            alone.fit(X[train], y[train], **{name: values[train] for name, values in given.items()})
            assert_allclose(model.coefs_paths_[fold, r, i], np.c_[alone.coef_, alone.intercept_], atol=1e-6)
            logs = alone.predict_log_proba(X[test], offset=given["offset"][test])
            counts = (given["sample_weight"] * [given["trials"] - y, y]).T[test]
            if scoring is None:  # only the default score counts class weights
                counts = counts * [1, 2]
            assert model.scores_[fold, r, i] == pytest.approx(np.average(logs, weights=counts))
    with pytest.raises(ValueError, match="offset"):
        model.predict(X)


@pytest.mark.parametrize("library", ["pandas", "polars", "pyarrow"])
@pytest.mark.parametrize("n_levels", [8, 400])
def test_the_encoder_is_learned_in_each_fold(library, n_levels):
    X, y = make_data(600, 2)
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"id": rng.integers(0, n_levels, 600), "a": X[:, 0], "b": X[:, 1]})
    frame.loc[:4, "id"], frame.loc[::7, "b"] = -1, np.nan
    convert = {"pandas": "DataFrame", "polars": "from_pandas", "pyarrow": "table"}[library]
    options = {
        "encoder": Encoder(["id"], missing="indicator", unknown="ignore"),
        "penalty_factor": {"id=-1": 3, "a": 0},
        "bounds": {"b": (0, 0.1)},
    }
    model = LogisticRegressionCV(Cs=[2.0], cv=KFold(2), **options)
    model.fit(getattr(pytest.importorskip(library), convert)(frame), y)
    options["penalty_factor"] = {"a": 0}  # the first fold never sees that level
    alone = LogisticRegression(C=2.0, **options).fit(frame[300:], y[300:])
    assert model.scores_[0, 0, 0] == pytest.approx(
        -log_loss(y[:300], alone.predict_proba(frame[:300])), rel=1e-4
    )
    path = pd.Series(model.coefs_paths_[0, 0, 0, 0, :-1], model.coef_names_)
    assert_allclose(path[alone.coef_names_], alone.coef_[0], atol=5e-3)
    assert path["id=-1"] == 0


def test_unpenalised_folds_share_the_reference_level():
    town = np.resize(["a", "b"], 400)
    town[:10], town[-8:] = "a", "b"  # "a" is the commonest, but not in the first fold's training rows
    y = np.where(town == "a", 1.5, -1.5) + np.random.default_rng(0).logistic(size=400) > 0
    model = LogisticRegressionCV(Cs=[np.inf], cv=KFold(4), refit=False).fit(pd.DataFrame({"town": town}), y)
    log_odds = [
        [logit(y[train][town[train] == level].mean()) for level in "ab"] for train, _ in KFold(4).split(y)
    ]
    a, b = np.mean(log_odds, axis=0)
    assert_allclose([model.intercept_[0], model.coef_[0, 0]], [a, b - a], rtol=1e-6)


def test_a_fold_may_lack_the_named_reference_level():
    X, y = make_data(90, 1)
    frame = pd.DataFrame({"x": X[:, 0], "town": ["z", *np.resize(["a", "b"], 89)]})
    encoder = Encoder(reference={"town": "z"})
    model = LogisticRegressionCV(Cs=[1.0], cv=KFold(3), encoder=encoder).fit(frame, y)
    peer = linear_model.LogisticRegression(tol=1e-10).fit(pd.get_dummies(frame[30:]), y[30:])
    assert_allclose(model.coefs_paths_[0, 0, 0], np.c_[peer.coef_, peer.intercept_], atol=1e-5)


def test_splitters_groups_masks_and_repeated_rows():
    X, y = make_data(120)
    groups = np.arange(120) % 7
    rng = np.random.default_rng(0)
    resampled = [(rng.integers(0, 80, 80), np.arange(80, 120))]
    for cv in (GroupKFold(3), TimeSeriesSplit(3), resampled, [(groups > 1, groups <= 1)]):
        given = {"groups": groups} if isinstance(cv, GroupKFold) else {}
        model = LogisticRegressionCV(Cs=[1.0], cv=cv).fit(X, y, **given)
        expected = cross_val_score(LogisticRegression(), X, y, cv=cv, scoring="neg_log_loss", **given)
        assert_allclose(model.scores_.ravel(), expected)


def test_one_standard_error_rule():
    X, y = make_data(300, 20)
    best = LogisticRegressionCV(Cs=30, l1_ratios=[1]).fit(X, y)
    simple = LogisticRegressionCV(Cs=30, l1_ratios=[1], one_standard_error=True).fit(X, y)
    scores = best.scores_[:, 0]
    top = scores[:, scores.mean(axis=0).argmax()]
    within = scores.mean(axis=0) >= top.mean() - top.std(ddof=1) / np.sqrt(5)
    assert simple.C_ == best.Cs_[within].min() < best.C_
    assert np.count_nonzero(simple.coef_) < np.count_nonzero(best.coef_)


def test_without_refit_the_best_model_of_each_fold_is_averaged():
    X, y = make_data(200, 4)
    model = LogisticRegressionCV(Cs=3, l1_ratios=[0.3, 0.7], refit=False, solver="saga").fit(X, y)
    best = [np.unravel_index(scores.argmax(), scores.shape) for scores in model.scores_]
    paths = [path[where] for path, where in zip(model.coefs_paths_, best, strict=True)]
    assert_allclose(np.c_[model.coef_, model.intercept_], np.mean(paths, axis=0))
    assert pytest.approx(np.mean([model.Cs_[i] for _, i in best])) == model.C_
    assert model.l1_ratio_ == pytest.approx(np.mean([model.l1_ratios_[r] for r, _ in best]))


@pytest.mark.parametrize("classes", [1, 3])
def test_a_class_of_one_row(classes):
    X, y = make_data(300, 4, classes)
    y[0] = 3
    model = LogisticRegressionCV(Cs=4, scoring="neg_log_loss").fit(X, y)
    assert np.isfinite(model.scores_).all() and model.converged_
    assert (model.predict(X) == y).mean() > 0.55


def test_the_default_score_keeps_the_signal_of_a_rare_class():
    X, _ = make_data(3000, 5)
    y = np.random.default_rng(31).random(3000) < expit(X[:, 0] - 4.4)
    assert LogisticRegressionCV().fit(X, y).coef_[0, 0] > 0.6


def test_the_default_grid_serves_columns_in_very_different_units():
    X, y = make_data(2000, 8)
    alike, mixed = (LogisticRegressionCV().fit(X * units, y) for units in (1, np.logspace(-1, 5, 8)))
    assert mixed.scores_.mean(axis=0).max() == pytest.approx(alike.scores_.mean(axis=0).max(), rel=1e-3)


def test_failures_in_folds_draw_one_warning():
    with pytest.warns(ConvergenceWarning, match="in a fold at C=100") as caught:
        model = LogisticRegressionCV(Cs=[100], max_iter=1, refit=False).fit(*make_data())
    assert len(caught) == 1 and not model.converged_


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cv": 1}, "'cv'"),
        ({"cv": 401}, "n_samples=400"),
        ({"cv": "five"}, "'cv'"),
        ({"cv": []}, "at least one fold"),
        ({"cv": [([0, 1], [400])]}, "from 0 to 399"),
        ({"cv": [([0, 1], [])]}, "no test rows"),
        ({"l1_ratios": [2]}, "'l1_ratios'"),
        ({"scoring": "best"}, "not a valid scoring"),
        ({"scoring": lambda *_: np.nan}, "NaN"),
        ({"use_legacy_attributes": True}, "'use_legacy_attributes'"),
    ],
)
def test_a_refused_fit_leaves_the_model_as_it_was(options, message):
    X, y = make_data()
    model = LogisticRegressionCV(Cs=2).fit(X, y)
    before = model.predict_proba(X)
    with pytest.raises(ValueError, match=message):
        model.set_params(**options).fit(X, 1 - y)
    assert_array_equal(model.predict_proba(X), before)


def test_groups_are_never_ignored():
    X, y = make_data()
    with pytest.raises(ValueError, match="GroupKFold"):
        LogisticRegressionCV().fit(X, y, groups=np.arange(400) % 9)


def test_check_estimator():
    check_estimator(LogisticRegressionCV(Cs=2, cv=2), on_skip=None)


def test_without_scikit_learn():
    script = """
import sys
sys.modules["sklearn"] = None
import numpy as np
from fastlogreg import LogisticRegressionCV
X = np.random.default_rng(0).normal(size=(200, 3))
print(LogisticRegressionCV().fit(X, X[:, 0] > np.sin(np.arange(200))).scores_.sum())
"""
    root = Path(__file__).parents[1]
    printed = subprocess.run([sys.executable, "-c", script], cwd=root, capture_output=True, check=True).stdout
    X = np.random.default_rng(0).normal(size=(200, 3))
    expected = LogisticRegressionCV().fit(X, X[:, 0] > np.sin(np.arange(200))).scores_.sum()
    assert float(printed) == pytest.approx(expected)


def test_groups_labels_and_offsets_in_another_order_draw_a_warning():
    X, y = make_data(100, 2)
    X, y, groups = pd.DataFrame(X), pd.Series(y), pd.Series(np.arange(100) % 40)
    model = LogisticRegressionCV(Cs=[np.inf], cv=GroupKFold(2), scoring="accuracy")
    for name, call in (
        ("groups", lambda: model.fit(X, y, groups=groups[::-1])),
        ("groups", lambda: model.summary(X, y, groups=groups[::-1])),
        ("y", lambda: model.score(X, y[::-1])),
        ("offset", lambda: model.predict(X, offset=groups[::-1])),
    ):
        with pytest.warns(UserWarning, match=f"{name} has the index of X in another order"):
            call()


@pytest.mark.parametrize("scoring", [None, "f1"])
@pytest.mark.usefixtures("compiled")
def test_scoring_keeps_to_n_jobs(scoring, monkeypatch):
    asked = set()
    monkeypatch.setattr("fastlogreg.kernels.threads.WORK_PER_BLOCK", 1)
    monkeypatch.setattr("fastlogreg.kernels.threads.thread_count", lambda n_jobs: asked.add(n_jobs) or 1)
    X, y = make_data()
    LogisticRegressionCV(Cs=[1.0], scoring=scoring, n_jobs=1).fit(X, y).score(X, y)
    assert asked == {1}


@pytest.mark.parametrize("counted", [False, True], ids=["labels", "trials"])
def test_roc_auc_says_when_a_test_fold_has_one_class(counted):
    X, rare = make_data()[0], np.arange(400) < 3
    y, trials = (rare * 1, np.full(400, 2)) if counted else (np.where(rare, "fraud", "fine"), None)
    with pytest.raises(ValueError, match="only one class.*fewer folds"):
        LogisticRegressionCV(Cs=2, scoring="roc_auc").fit(X, y, trials=trials)
    model = LogisticRegressionCV(Cs=2, scoring="roc_auc", cv=3).fit(X, y, trials=trials)
    assert np.isfinite(model.scores_).all()
    with pytest.raises(ValueError, match="only one class"):
        model.score(X[3:], y[3:])


def test_random_state_shuffles_the_folds():
    X, y = make_data(203, classes=3)
    seeded = LogisticRegressionCV(Cs=[1.0], cv=4, random_state=7).fit(X, y)
    folds = StratifiedKFold(4, shuffle=True, random_state=7)
    expected = cross_val_score(LogisticRegression(), X, y, cv=folds, scoring="neg_log_loss")
    assert_allclose(seeded.scores_.ravel(), expected)
    first, second = (
        LogisticRegressionCV(Cs=[1.0], random_state=np.random.default_rng(1)).fit(X, y) for _ in range(2)
    )
    assert_array_equal(first.scores_, second.scores_)


@pytest.mark.parametrize("classes", [2, 3])
def test_the_default_score_counts_class_weights_as_sample_weights(classes):
    X, y = make_data(300, classes=classes)
    weighted = LogisticRegressionCV(class_weight={0: 5}).fit(X, y)
    expected = LogisticRegressionCV().fit(X, y, sample_weight=np.where(y == 0, 5, 1))
    assert_allclose(weighted.scores_, expected.scores_)


@pytest.mark.parametrize("l1_ratio", [0, 1])
@pytest.mark.parametrize("n_rare", [1, 3])
def test_without_refit_each_class_is_averaged_over_the_folds_that_have_it(n_rare, l1_ratio):
    X, y = make_data(1500, 3)
    site = np.arange(1500) % 3
    for k in range(n_rare):  # with three, every fold lacks a class
        y[np.flatnonzero(site == k)[:60]] = 2 + k
    options = {"Cs": [1.0], "l1_ratios": [l1_ratio], "cv": [(site != k, site == k) for k in range(3)]}
    model = LogisticRegressionCV(refit=False, **options).fit(X + 50, y)
    # A rare class is half as common again in the folds that have it.
    assert_allclose(model.predict_proba(X + 50).mean(axis=0)[2:], 0.06, atol=0.01)
    assert (model.predict(X + 50) == y).mean() > 0.6


def test_without_refit_a_fold_of_one_class_is_left_out():
    X, y = make_data()
    rows = np.arange(400)
    cv = [(y == 0, y == 1), (rows < 300, rows >= 300)]
    model = LogisticRegressionCV(Cs=[1.0], cv=cv, refit=False).fit(X, y)
    assert_allclose(model.predict_proba(X), LogisticRegression().fit(X[:300], y[:300]).predict_proba(X))


def test_without_refit_a_class_that_no_fold_has_draws_a_warning():
    X, y = make_data()
    y[-5:] = 2
    with pytest.warns(UserWarning, match=r"classes \[2\].*refit=True"):
        LogisticRegressionCV(Cs=[1.0], cv=TimeSeriesSplit(2), refit=False).fit(X, y)


def test_folds_are_matched_by_column_and_level_not_by_name():
    X, y = make_data(200, 2)
    frame = pd.DataFrame({"a": np.where(X[:, 0] > 0, "b", "c"), "a=b": X[:, 1]})
    model = LogisticRegressionCV(Cs=[1.0], cv=KFold(2)).fit(frame, y)
    peer = linear_model.LogisticRegression(tol=1e-10)
    peer.fit(np.c_[X[:, 0] > 0, X[:, 0] <= 0, X[:, 1]][100:], y[100:])
    assert_allclose(model.coefs_paths_[0, 0, 0], np.c_[peer.coef_, peer.intercept_], atol=1e-5)


@pytest.mark.parametrize("scoring", [None, "f1"])
@pytest.mark.parametrize("form", ["table", "record batch", "bytes", "polars", "repeated labels"])
def test_rows_are_taken_from_any_frame(form, scoring):
    pa, pl = pytest.importorskip("pyarrow"), pytest.importorskip("polars")
    X, y = make_data(120, 2)
    frame = pd.DataFrame({"x": X[:, 0], "town": np.where(X[:, 1] > 0, "a", "b")})
    views = pa.table({"x": X[:, 0], "town": pa.array(frame.town.tolist(), pa.string_view())})
    given = {
        "table": views,
        "record batch": views.to_batches()[0],
        "bytes": views.set_column(1, "town", views["town"].cast(pa.binary_view())),
        "polars": pl.from_arrow(views),
        "repeated labels": frame.set_axis([0, 0], axis=1),
    }[form]
    model = LogisticRegressionCV(Cs=CS, scoring=scoring)
    assert_allclose(model.fit(given, y).scores_.copy(), model.fit(frame, y).scores_)

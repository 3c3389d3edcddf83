import subprocess
import sys
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy.special import expit
from sklearn import calibration, linear_model, metrics
from statsmodels.stats.proportion import proportion_confint

from fastlogreg import LogisticRegression, LogisticRegressionCV, plot, regularization_path

pytestmark = pytest.mark.filterwarnings("error")
# Drawing fails if either is parsed as mathematics; legends hide names that start with "_".
AWKWARD = [r"$\nonsense$", "_$a^^b$"]


@pytest.fixture
def ax():
    figure = Figure()
    yield figure.subplots()
    figure.draw_without_rendering()


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def predictions(n=500):
    rng = np.random.default_rng(0)
    p = rng.random(n)
    return (rng.random(n) < p).astype(int), p


def test_confusion_matrix(ax):
    a, b = AWKWARD
    assert plot.confusion_matrix([a, a, a, b], [a, b, b, b], ax=ax) is ax
    assert {text.get_position(): text.get_text() for text in ax.texts} == {
        (0, 0): "1",
        (1, 0): "2",
        (0, 1): "0",
        (1, 1): "1",
    }
    assert [text.get_text() for text in ax.get_yticklabels()] == AWKWARD


def test_roc_curve(ax):
    y, p = predictions()
    assert plot.roc_curve(y, p, name=AWKWARD[1], ax=ax) is ax
    assert_allclose(ax.lines[0].get_data(), metrics.roc_curve(y, p, drop_intermediate=False)[:2])
    plot.roc_curve(["a", "b", "c"], np.eye(3), ax=ax)
    first = f"{AWKWARD[1]}: AUC {metrics.roc_auc_score(y, p):.3f}"
    assert legend(ax) == [first, "a: AUC 1.000", "b: AUC 1.000", "c: AUC 1.000"]


def test_calibration_curve(ax):
    y, p = predictions()
    assert plot.calibration_curve(y, p, bins=5, ax=ax) is ax
    assert_allclose(ax.lines[0].get_data()[::-1], calibration.calibration_curve(y, p, strategy="quantile"))
    plot.calibration_curve([0, 1], [0.3, 0.3], sample_weight=[3, 1], name="tied", ax=ax)
    assert_allclose(ax.lines[2].get_xydata(), [[0.3, 0.25]])
    assert legend(ax) == ["tied"]


@pytest.mark.parametrize("storage", [np.array, sp.csr_array])
def test_coefficient_path(ax, storage):
    path = SimpleNamespace(Cs=[0.1, 1], coefs=storage([[0, 0, -1.0], [0, 2, -3]]), coef_names=["z", *AWKWARD])
    assert plot.coefficient_path(path, ax=ax) is ax
    assert legend(ax) == AWKWARD[::-1]
    assert_allclose(ax.lines[0].get_xydata(), [[0.1, -1], [1, -3]])


def test_cv_curve(ax):
    scores = np.array([[[-3.0, -1]], [[-5, -2]]])
    model = SimpleNamespace(Cs_=np.array([0.1, 1]), l1_ratios_=[0.5], C_=1.0, scores_=scores, scoring="f1")
    assert plot.cv_curve(model, ax=ax) is ax
    assert "f1" in ax.get_ylabel()
    assert_allclose(ax.lines[0].get_ydata(), [-4, -1.5])
    assert set(ax.collections[0].get_paths()[0].vertices[:, 1]) == {-5, -3, -2, -1}
    assert legend(ax) == ["l1_ratio = 0.5", "chosen C = 1"]


def summary_of(n_classes=2, size=1.0):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({AWKWARD[0]: rng.normal(size=900) / size, "kind": rng.choice(AWKWARD, 900), "none": 0.0})
    y = pd.Series(
        (X[AWKWARD[0]] * size + rng.logistic(size=900) > 0) * rng.integers(1, n_classes, 900), name="$ill"
    )
    return LogisticRegression(penalty=None).fit(X, y).summary(X, y), X


@pytest.mark.parametrize("n_classes", [2, 3])
def test_odds_ratios(ax, n_classes):
    summary, _ = summary_of(n_classes)
    assert plot.odds_ratios(summary, level=0.5, per={AWKWARD[0]: 2}, ax=ax) is ax
    interval = np.exp(2 * summary.conf_int(0.5).reshape(-1, 2)[1])
    assert_allclose(ax.collections[0].get_segments()[0][:, 0], interval)
    levels = [f"kind={level}" for level in sorted(AWKWARD)]
    assert [text.get_text() for text in ax.get_yticklabels()] == [f"{AWKWARD[0]}, per 2", *levels, "none"]
    figures = [text.get_text() for text in ax.child_axes[0].get_yticklabels()]
    assert f"{interval[1]:#.3g})" in figures[0] and figures[1:4:2] == ["reference", "not estimable (aliased)"]
    assert "$ill = " in ax.get_title()
    assert n_classes == 2 or legend(ax) == ["1", "2"]


@pytest.mark.parametrize("size", [1e-3, 0.3, 1, 4, 12, 60])
def test_the_ticks_of_odds_ratios_do_not_collide(size):
    X = summary_of(size=size)[1][[AWKWARD[0]]]
    y = X[AWKWARD[0]] * size + np.random.default_rng(1).logistic(size=900) > 0
    ax = plot.odds_ratios(LogisticRegression(penalty=None).fit(X, y).summary(X, y))
    ax.figure.canvas.draw()
    boxes = [text.get_window_extent() for text in ax.get_xticklabels()]
    assert len(boxes) > 1 and all(left.x1 < right.x0 for left, right in pairwise(boxes))


def test_an_effect_of_one_row_has_its_prediction_interval(ax):
    summary, X = summary_of()
    assert plot.effect(summary, X[:1], "kind", level=0.8, ax=ax) is ax
    expected = summary.predict_interval(X.iloc[[0, 0]].assign(kind=sorted(AWKWARD)), 0.8)
    assert_allclose([segment[:, 1] for segment in ax.collections[0].get_segments()], expected)
    assert [text.get_text() for text in ax.get_xticklabels()] == sorted(AWKWARD)
    ax.clear()
    value, mean = plot.effect(summary, X, AWKWARD[0], ax=ax).lines[0].get_xydata()[-1]
    margins = summary.coef[0] + summary.coef[1] * value + summary.coef[2] * (X.kind == max(AWKWARD))
    assert_allclose([value, mean], [X[AWKWARD[0]].max(), expit(margins).mean()])
    with pytest.raises(ValueError, match="no column 'height'"):
        plot.effect(summary, X, "height")


def test_calibration_has_wilson_intervals(ax):
    plot.calibration_curve([1] * 3 + [0] * 17, [0.2] * 20, sample_weight=[5] * 20, ax=ax)
    assert_allclose(
        ax.collections[0].get_segments()[0][:, 1], proportion_confint(3, 20, method="wilson"), rtol=1e-6
    )


def test_a_path_names_what_enters_first(ax):
    path = SimpleNamespace(Cs=[1, 0.1], coefs=np.array([[9, 1.0], [0, 0.5]]), coef_names=["large", "early"])
    assert legend(plot.coefficient_path(path, ax=ax)) == ["early", "large"]


def test_loss_history(ax):
    model = SimpleNamespace(history_={"objective": [9, 4], "passes": [1, 3], "seconds": [0.1, 0.2]})
    assert plot.loss_history(model, ax=ax) is ax
    assert_allclose(ax.lines[0].get_xydata(), [[1, 9], [3, 4]])
    with pytest.raises(ValueError, match="x must be"):
        plot.loss_history(model, x="hours", ax=ax)


@pytest.mark.parametrize("container", [np.array, lambda X: pd.DataFrame(X, columns=AWKWARD)])
def test_decision_boundary(ax, container):
    X = np.random.default_rng(0).normal(size=(200, 2)) * [1, 5]
    y = np.where(X @ [1, 0.3] > 0.5, *AWKWARD)
    model = linear_model.LogisticRegression().fit(container(X), y)
    assert plot.decision_boundary(model, container(X), y, ax=ax) is ax
    boundary = ax.collections[0].get_paths()[0].vertices
    assert_allclose(boundary @ model.coef_[0], -model.intercept_[0], atol=1e-3)
    assert legend(ax) == AWKWARD
    with pytest.raises(ValueError, match="two numeric columns"):
        plot.decision_boundary(model, np.ones((4, 3)), ax=ax)


def test_matplotlib_is_imported_only_to_draw():
    code = (
        "import os, sys; from fastlogreg import plot; assert 'matplotlib' not in sys.modules\n"
        "os.environ['MPLBACKEND'] = 'agg'; assert plot.roc_curve([0, 1], [0.2, 0.7]).lines"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_real_paths_are_drawn_in_order_of_C_and_name_their_classes(ax):
    X, y = np.random.default_rng(0).normal(size=(60, 1)), np.tile(["cat", "dog", "hen"], 20)
    path = regularization_path(X, y, 0.0, [1, 0.01, 0.1])
    plot.coefficient_path(path, ax=ax)
    assert sorted(legend(ax)) == ["x0 (cat)", "x0 (dog)", "x0 (hen)"]
    dog = ax.lines[legend(ax).index("x0 (dog)")]
    assert_allclose(dog.get_data(), [[0.01, 0.1, 1], path.coefs[[1, 2, 0], 1]])
    ax.clear()
    model = LogisticRegressionCV(Cs=path.Cs, cv=2).fit(X, y)
    plot.cv_curve(model, ax=ax)
    assert_allclose(ax.lines[0].get_data(), [[0.01, 0.1, 1], model.scores_.mean(axis=0)[0, [1, 2, 0]]])


def test_the_history_ends_at_the_last_iteration_and_a_stream_has_none(ax):
    X, y = [[0.0], [1], [2], [3]], [0, 1, 0, 1]
    model = LogisticRegression().fit(X, y)
    assert plot.loss_history(model, x="iteration", ax=ax).lines[0].get_xdata()[-1] == model.n_iter_[0]
    with pytest.raises(ValueError, match="no history"):
        plot.loss_history(model.partial_fit(X, y), ax=ax)


@pytest.mark.parametrize("draw", [plot.coefficient_path, plot.cv_curve, plot.odds_ratios, plot.loss_history])
def test_the_wrong_object_is_refused(ax, draw):
    with pytest.raises(ValueError, match="This plot needs"):
        draw(LogisticRegression(), ax=ax)


def test_a_boundary_follows_columns_with_numbers_as_labels(ax):
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 2)), columns=[2020, 2021])
    model = LogisticRegression().fit(X, X[2020] > 0.5)
    plot.decision_boundary(model, X[[2021, 2020]], ax=ax)
    boundary = ax.collections[0].get_paths()[0].vertices
    assert_allclose(boundary[:, ::-1] @ model.coef_[0], -model.intercept_[0], atol=1e-3)

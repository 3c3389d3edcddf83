import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import metrics as reference

from fastlogreg import metrics

pytestmark = pytest.mark.filterwarnings("error")


def draw(k, weighted, n=3000):
    rng = np.random.default_rng(k)
    y = rng.integers(0, k, n)
    scores = np.exp(rng.normal(size=(n, k)) + np.eye(k)[y])
    return y, scores / scores.sum(axis=1, keepdims=True), rng.integers(0, 4, n) / 3 if weighted else None


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("k", [2, 3, 16, 17])
def test_agrees_with_scikit_learn(k, weighted):
    y, proba, w = draw(k, weighted, n=70_000 if k == 2 else 3000)
    called, given = proba.argmax(axis=1), {"sample_weight": w}
    for predicted in called, proba:
        assert_allclose(
            metrics.confusion_matrix(y, predicted, **given), reference.confusion_matrix(y, called, **given)
        )
        assert_allclose(metrics.accuracy(y, predicted, **given), reference.accuracy_score(y, called, **given))
        report = metrics.report(y, predicted, **given)
        assert_allclose(
            [report.precision, report.recall, report.f1, report.support],
            reference.precision_recall_fscore_support(y, called, **given),
        )
    area = reference.roc_auc_score(y, proba[:, 1] if k == 2 else proba, multi_class="ovr", **given)
    for scores in [proba, np.asfortranarray(proba)] + [proba[:, 1], proba[:, 1:]] * (k == 2):
        assert_allclose(
            metrics.log_loss(y, scores, **given), reference.log_loss(y, proba, **given), rtol=1e-12
        )
        assert_allclose(metrics.roc_auc(y, scores, **given), area, rtol=1e-12)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_ties_and_certainties(dtype, weighted):
    y, proba, w = draw(2, weighted)
    p, given = proba[:, 1].round(1).astype(dtype), {"sample_weight": w}
    assert_allclose(metrics.roc_auc(y, p, **given), reference.roc_auc_score(y, p, **given))
    assert_allclose(metrics.log_loss(y, p, **given), reference.log_loss(y, p, **given), rtol=1e-6)
    assert_allclose(
        metrics.roc_curve(y, p, **given),
        reference.roc_curve(y, p, drop_intermediate=False, **given),
        atol=1e-12,
    )
    assert metrics.roc_auc(y, np.ones(len(y)), **given) == 0.5


@pytest.mark.parametrize(
    "classes", [[False, True], [-1, 1], [0.0, 1.0], [0.5, 1.5], ["no", "yes"], [5, 10**15]]
)
@pytest.mark.parametrize("container", [np.array, list, pd.Series, pd.Categorical, pl.Series])
def test_labels_of_any_type(classes, container):
    y, called = (container([classes[i] for i in codes]) for codes in ([0, 0, 0, 1, 1], [0, 1, 1, 1, 1]))
    p = [0.1, 0.5, 0.8, 0.7, 0.9]
    for matrix in metrics.confusion_matrix(y, called), metrics.confusion_matrix(y, p, threshold=0.5):
        assert (matrix.tn, matrix.fp, matrix.fn, matrix.tp) == (1, 2, 0, 2)
        assert matrix.labels.tolist() == classes
    assert metrics.accuracy(y, p, threshold=0.6) == 0.8
    assert metrics.roc_auc(y, p) == pytest.approx(5 / 6)
    assert metrics.log_loss(y, p) == pytest.approx(-np.log([0.9, 0.5, 0.2, 0.7, 0.9]).mean())


def test_log_loss_of_many_certain_mistakes_is_finite():
    assert metrics.log_loss(np.ones(10**5, bool), np.zeros(10**5)) == pytest.approx(52 * np.log(2))


def test_classes_absent_from_one_side():
    assert_array_equal(metrics.confusion_matrix(["b", "c"], ["a", "c"]), [[0, 0, 0], [1, 0, 0], [0, 0, 1]])
    assert metrics.confusion_matrix(["a", "a"], ["a", "b"], labels=["b", "a"]).fn == 1
    assert metrics.confusion_matrix([1, 1], [0.2, 0.9], labels=[0, 1]).tp == 1
    assert metrics.confusion_matrix([0, 0], [0, 0]).tp == 0
    assert metrics.log_loss([1], [0.25], labels=[0, 1]) == pytest.approx(np.log(4))
    assert metrics.log_loss(["a"], [[0.5, 0.25, 0.25]], labels=["c", "b", "a"]) == pytest.approx(np.log(4))
    assert metrics.report([0, 1], [0, 0]).precision.tolist() == [0.5, 0]


def test_probabilities_stored_as_objects():
    assert metrics.accuracy([0, 1], pd.Series([0.2, 0.9], dtype=object)) == 1


def test_confusion_matrix_is_an_array():
    matrix = pickle.loads(pickle.dumps(metrics.confusion_matrix([0, 1, 1], [0, 0, 1])))
    assert matrix.fn == 1 and matrix.ravel().tolist() == [1, 0, 1, 1]
    assert type(matrix / 2) is np.ndarray and type(matrix.sum()) is np.int64
    assert not hasattr(matrix.T, "fn") and not hasattr(metrics.confusion_matrix([0, 1], [0, 2]), "fn")


def test_printing():
    y, called = ["ham", "ham", "spam"], ["ham", "spam", "spam"]
    assert str(metrics.confusion_matrix(y, called, sample_weight=[1200, 0.5, 1])).splitlines() == [
        "true \\ predicted    ham  spam",
        "ham               1,200   0.5",
        "spam                  0     1",
    ]
    assert str(metrics.report(y, called)).splitlines() == [
        "                  precision  recall      F1  support",
        "ham                  1.0000  0.5000  0.6667        2",
        "spam                 0.5000  1.0000  0.6667        1",
        "macro average        0.7500  0.7500  0.6667        3",
        "weighted average     0.8333  0.6667  0.6667        3",
        "accuracy                             0.6667        3",
    ]


@pytest.mark.parametrize("metric", [metrics.accuracy, metrics.report, metrics.log_loss, metrics.roc_auc])
@pytest.mark.parametrize(
    ("y", "p", "options", "message"),
    [
        ([], [], {}, "empty"),
        ([0, 1], [0.5], {}, "2 rows"),
        ([0, np.nan], [0.5, 0.5], {}, "row 1"),
        ([0, 1], [0.5, np.nan], {}, "row 1 has nan"),
        ([0, 1], [[0.5, 0.5], [np.inf, 0]], {}, "row 1 has inf"),
        ([0, 1, 2], [0.1, 0.2, 0.3], {}, "scores 2 classes, but y_true has 3"),
        (["a", "a"], [0.1, 0.2], {}, "labels=model.classes_"),
        ([0, 1], [0.1, 0.2], {"labels": [0, 2]}, "y_true has 1, which"),
        ([0, 1], [0.1, 0.2], {"labels": [0, 0]}, "distinct"),
        ([0, 1], [0.1, 0.2], {"sample_weight": [1, -1]}, "-1 at row 1"),
        ([0, 1], [0.1, 0.2], {"sample_weight": [0, 0]}, "all zero"),
        ([0, 1], [0.1, 0.2], {"sample_weight": [1]}, "sample_weight has 1"),
    ],
)
def test_bad_input(metric, y, p, options, message):
    with pytest.raises(ValueError, match=message):
        metric(y, p, **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: metrics.log_loss([0, 1], [-2.0, 3.0]), "from 0 to 1, but row 0"),
        (lambda: metrics.accuracy(["0", "1"], [0, 1]), "labels such as '0'"),
        (lambda: metrics.accuracy([0, 1], [0.1, 0.2], threshold=50), "threshold must be"),
        (lambda: metrics.accuracy([0, 1, 2], np.eye(3), threshold=0.5), "two classes"),
        (lambda: metrics.roc_auc([1, 1], [0.1, 0.2], labels=[0, 1]), "class 0 has none"),
        (lambda: metrics.roc_auc([0, 1], [0.1, 0.2], sample_weight=[1, 0]), "class 1 has none"),
        (lambda: metrics.roc_curve([0, 1, 2], np.eye(3)), "two classes"),
        (lambda: metrics.confusion_matrix(np.arange(10**5), np.arange(10**5)), "at most 10,000"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_rows_that_do_not_sum_to_one_warn():
    with pytest.warns(UserWarning, match="do not sum to 1"):
        metrics.log_loss([0, 1], [[0.5, 0.5], [0.9, 0.9]])


@pytest.mark.parametrize("dtype", [str, bytes, float, "datetime64[D]"])
@pytest.mark.parametrize("n_common", [2, 7])
def test_classes_of_one_row_are_found_in_a_long_column(dtype, n_common):
    numbers = 1 + np.arange(5000) % n_common
    numbers[[1, 2]] = 0, 9
    labels = numbers.astype(dtype)
    classes, counts = np.unique(labels, return_counts=True)
    matrix = metrics.confusion_matrix(labels, labels)
    assert np.array_equal(matrix.labels, classes) and np.array_equal(matrix, np.diag(counts))


@pytest.mark.parametrize("metric", [metrics.accuracy, metrics.report, metrics.log_loss])
@pytest.mark.parametrize("classes", [[1, 2], [-1, 0], [0, 1]])
@pytest.mark.parametrize("p", [[0.1, 0.2], [[0.9, 0.1], [0.8, 0.2]]])
def test_a_slice_of_one_class_needs_the_labels(metric, classes, p):
    for label in classes:
        with pytest.raises(ValueError, match="only the class"):
            metric([label] * 2, p)
    assert metrics.accuracy([classes[0]] * 2, p, labels=classes) == 1


ZERO_ONE = np.arange(60) % 2


@pytest.mark.parametrize("metric", [metrics.accuracy, metrics.report, metrics.confusion_matrix])
@pytest.mark.parametrize(
    ("y", "called", "message"),
    [
        (2 * ZERO_ONE - 1, ZERO_ONE, "Code them alike"),
        (ZERO_ONE + 1, ZERO_ONE, "Code them alike"),
        (np.arange(60) % 3 + 1, np.arange(60) % 3, "Code them alike"),
        (np.full(60, -1), ZERO_ONE, "Code them alike"),
        (["low.", "high."], ["low", "high"], "Code them alike"),
        (np.arange(60) % 20, ZERO_ONE, "not a count"),
        (np.linspace(0.1, 0.9, 60), ZERO_ONE, "like probabilities"),
    ],
)
def test_a_truth_that_is_not_the_models_labels_is_refused(metric, y, called, message):
    with pytest.raises(ValueError, match=message):
        metric(y, called)


def test_a_class_that_is_never_predicted_is_still_scored():
    assert metrics.accuracy(np.where(np.arange(60) < 6, 2, ZERO_ONE), ZERO_ONE) == 0.9
    assert metrics.accuracy(np.arange(60) % 10, np.zeros(60)) == 0.1
    assert metrics.accuracy(ZERO_ONE + 1, ZERO_ONE, labels=[0, 1, 2]) == 0


@pytest.mark.parametrize("n_classes", [2, 4])
def test_the_area_from_margins_is_that_from_probabilities(n_classes):
    rng = np.random.default_rng(0)
    margins = rng.normal(size=(300, n_classes)) + 5 * rng.normal(size=(300, 1))
    y = (margins + rng.gumbel(size=margins.shape)).argmax(axis=1)
    p = np.exp(margins) / np.exp(margins).sum(axis=1, keepdims=True)
    expected = np.mean([reference.roc_auc_score(y == k, p[:, k]) for k in range(n_classes)])
    for scores in margins, np.log(p), p:
        assert metrics.roc_auc(y, scores) == pytest.approx(expected)


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_columns_that_are_named_for_the_classes_go_by_name(frame):
    p = frame({"yes": [0.9, 0.2], "no": [0.1, 0.8]})
    assert metrics.roc_auc(["yes", "no"], p) == metrics.accuracy(["yes", "no"], p) == 1
    assert metrics.log_loss(["yes", "no"], p) == pytest.approx(-np.log([0.9, 0.8]).mean())

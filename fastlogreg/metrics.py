"""Fast classification metrics, for labels of any type, with sample weights."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fastlogreg.inputs.predictions import (
    Truth,
    check_probabilities,
    match_labels,
    match_scores,
    ranking_scores,
)
from fastlogreg.messages import warn
from fastlogreg.out_of_core.sources import in_memory

__all__ = [
    "ConfusionMatrix",
    "Report",
    "accuracy",
    "confusion_matrix",
    "log_loss",
    "report",
    "roc_auc",
    "roc_curve",
]

# A confusion matrix of this many classes takes 800 MB; more are almost surely not classes.
_MAX_CLASSES = 10_000
# Temporaries of this many rows stay in cache.
_BLOCK_ROWS = 2**15
# Logarithms are the main cost, and a product of this many clipped probabilities cannot underflow.
_FACTORS_PER_LOG = 16
# Lets through probabilities that were rounded for a file.
_ROW_SUM_SLACK = 1e-3


class ConfusionMatrix(np.ndarray):
    """An array of counts, with a row for each true class and a column for each predicted one.

    Attributes
    ----------
    labels : ndarray
        The classes, in order. Arrays derived from this one have None.
    tp, fp, fn, tn : int or float
        The four counts of a two-class matrix. The second class is the positive one.
    """

    labels: np.ndarray | None = None

    def _cell(self, true: int, predicted: int) -> Any:
        if self.labels is None or len(self.labels) != 2:
            raise AttributeError(
                "tp, fp, fn and tn need a matrix of two classes. Pass `labels`, or index it."
            )
        return self.item(true, predicted)

    tn = property(lambda self: self._cell(0, 0))
    fp = property(lambda self: self._cell(0, 1))
    fn = property(lambda self: self._cell(1, 0))
    tp = property(lambda self: self._cell(1, 1))

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return np.asarray(array)[()]  # sums and ratios are plain numbers and arrays

    def __reduce__(self) -> Any:
        return _labelled, (np.asarray(self), self.labels)

    def __repr__(self) -> str:
        return repr(np.asarray(self)) if self.labels is None else str(self)

    def __str__(self) -> str:
        if self.labels is None or self.size > np.get_printoptions()["threshold"]:
            return str(np.asarray(self))
        rows = [[label, *map(_count, row)] for label, row in zip(self.labels, self.tolist(), strict=True)]
        return _table([["true \\ predicted", *self.labels], *rows])


def _labelled(counts: np.ndarray, labels: np.ndarray | None) -> ConfusionMatrix:
    matrix = counts.view(ConfusionMatrix)
    matrix.labels = labels
    return matrix


@dataclass(frozen=True, eq=False)
class Report:
    """Precision, recall, F1 and support for each of `labels`, and overall accuracy. Prints as a table."""

    labels: np.ndarray
    precision: np.ndarray
    recall: np.ndarray
    f1: np.ndarray
    support: np.ndarray
    accuracy: float

    def __repr__(self) -> str:
        figures, total = np.column_stack([self.precision, self.recall, self.f1]), self.support.sum()
        lines = [
            *zip(self.labels, figures, self.support, strict=True),
            ("macro average", figures.mean(axis=0), total),
            ("weighted average", np.average(figures, axis=0, weights=self.support), total),
        ]
        rows = [[name, *(f"{x:.4f}" for x in values), _count(support)] for name, values, support in lines]
        header = ["", "precision", "recall", "F1", "support"]
        return _table([header, *rows, ["accuracy", "", "", f"{self.accuracy:.4f}", _count(total)]])


def _count(value: float) -> str:
    return f"{value:,.0f}" if value == round(value) or value >= 1e5 else f"{value:,.6g}"


def _table(rows: list[list[Any]]) -> str:
    cells = [list(map(str, row)) for row in rows]
    first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    return "\n".join("  ".join([name.ljust(first), *map(str.rjust, rest, widths)]) for name, *rest in cells)


def confusion_matrix(
    y_true: Any, y_pred: Any, *, sample_weight: Any = None, threshold: float | None = None, labels: Any = None
) -> ConfusionMatrix:
    """Count the rows of each true class (down) and predicted class (across).

    Parameters
    ----------
    y_true : array of shape (n,)
    y_pred : array of shape (n,) or (n, n_classes)
        Predicted labels, probabilities of the second class, or a column of probabilities for each class.
    sample_weight : array of shape (n,), optional
    threshold : float, optional
        Predict the second of two classes where its probability is at least this. By default 0.5 for one
        column of probabilities, and the likeliest class for several.
    labels : array, optional
        All the classes, in the order wanted and of the probability columns. By default those seen, sorted.

    Returns
    -------
    ConfusionMatrix
        An array that, for two classes, also has `tp`, `fp`, `fn` and `tn`.
    """
    y_true, predictions, weights = in_memory(y_true=y_true, y_pred=y_pred, sample_weight=sample_weight)
    truth, predicted = match_labels(y_true, predictions, weights, threshold, labels)
    k = len(truth.classes)
    if k > _MAX_CLASSES:
        raise ValueError(f"There are {k:,} classes, and a confusion matrix takes at most {_MAX_CLASSES:,}.")
    if k == 2 and truth.weights is None:
        positives, calls, tp = map(np.count_nonzero, (truth.codes, predicted, truth.codes & predicted))
        counts = np.array([len(predicted) - positives - calls + tp, calls - tp, positives - tp, tp])
    else:
        cells = truth.codes.astype(np.min_scalar_type(k * k)) * k + predicted
        counts = np.bincount(cells, truth.weights, minlength=k * k)
    return _labelled(counts.reshape(k, k), truth.classes)


def accuracy(
    y_true: Any, y_pred: Any, *, sample_weight: Any = None, threshold: float | None = None, labels: Any = None
) -> float:
    """The share of rows predicted correctly. The parameters are those of `confusion_matrix`."""
    y_true, predictions, weights = in_memory(y_true=y_true, y_pred=y_pred, sample_weight=sample_weight)
    truth, predicted = match_labels(y_true, predictions, weights, threshold, labels)
    right = truth.codes == predicted
    weight_right = np.count_nonzero(right) if truth.weights is None else (truth.weights * right).sum()
    return float(weight_right) / truth.total


def report(
    y_true: Any, y_pred: Any, *, sample_weight: Any = None, threshold: float | None = None, labels: Any = None
) -> Report:
    """Precision, recall and F1 by class, with 0 for 0/0. The parameters are those of `confusion_matrix`."""
    matrix = confusion_matrix(y_true, y_pred, sample_weight=sample_weight, threshold=threshold, labels=labels)
    counts = np.asarray(matrix)
    right, support, calls = counts.diagonal(), counts.sum(axis=1), counts.sum(axis=0)
    precision, recall, f1 = (right / np.where(n, n, 1) for n in (calls, support, (calls + support) / 2))
    share_right = float(right.sum() / support.sum())
    return Report(np.asarray(matrix.labels), precision, recall, f1, support, share_right)


def log_loss(y_true: Any, y_prob: Any, *, sample_weight: Any = None, labels: Any = None) -> float:
    """The mean negative log-probability of the true class.

    Parameters
    ----------
    y_true : array of shape (n,)
    y_prob : array of shape (n,) or (n, n_classes)
        Probabilities of the second class, or a column for each class. As in scikit-learn, they are kept one
        machine epsilon away from 0 and 1, so the loss is finite.
    sample_weight : array of shape (n,), optional
    labels : array, optional
        The class of each column. By default those in `y_true`, sorted.
    """
    y_true, predictions, weights = in_memory(y_true=y_true, y_prob=y_prob, sample_weight=sample_weight)
    truth, probabilities = match_scores(y_true, predictions, weights, labels, "y_prob")
    check_probabilities(probabilities, "y_prob")
    epsilon = float(np.finfo(probabilities.dtype).eps)
    total, worst_sum = 0.0, 0.0
    for start in range(0, len(probabilities), _BLOCK_ROWS):
        rows = slice(start, start + _BLOCK_ROWS)
        block, codes = probabilities[rows], truth.codes[rows]
        if block.ndim == 1:
            chance = np.abs(np.subtract(block, codes == 0, dtype=np.float64))
        else:
            chance = block.take(np.arange(0, block.size, block.shape[1]) + codes).astype(float, copy=False)
            worst_sum = max(worst_sum, np.abs(block @ np.ones(block.shape[1], block.dtype) - 1).max())
        chance.clip(epsilon, 1 - epsilon, out=chance)
        if truth.weights is None and len(chance) == _BLOCK_ROWS:
            chance = chance.reshape(_FACTORS_PER_LOG, -1).prod(axis=0)
        logs = np.log(chance, out=chance)
        total -= (logs if truth.weights is None else logs * truth.weights[rows]).sum()
    if worst_sum > _ROW_SUM_SLACK:
        warn(f"The rows of y_prob do not sum to 1: one is off by {worst_sum:.3g}.")
    return float(total / truth.total)


def roc_auc(y_true: Any, y_score: Any, *, sample_weight: Any = None, labels: Any = None) -> float:
    """The area under the ROC curve: the chance that a positive row outscores a negative one, ties as half.

    Parameters
    ----------
    y_true : array of shape (n,)
    y_score : array of shape (n,) or (n, n_classes)
        Probabilities or margins of the second class, or a column for each class. Columns of margins are
        turned into probabilities. With more than two classes the result is the plain mean of each class's
        area against the rest.
    sample_weight : array of shape (n,), optional
    labels : array, optional
        The class of each column. By default those in `y_true`, sorted.
    """
    truth, columns = _scores_by_class(y_true, y_score, sample_weight, labels)
    return float(np.mean([_area(truth.codes == code, column, truth.weights) for code, column in columns]))


def roc_curve(
    y_true: Any, y_score: Any, *, sample_weight: Any = None, labels: Any = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The ROC curve of two classes. The parameters are those of `roc_auc`.

    Returns
    -------
    false_positive_rate, true_positive_rate, thresholds : ndarray
        The rates when scores at or above each threshold are called positive, from infinity down.
    """
    truth, columns = _scores_by_class(y_true, y_score, sample_weight, labels)
    if len(columns) > 1:
        raise ValueError("A ROC curve needs two classes. For one against the rest, pass `y_true == label`.")
    return _curve(truth.codes == 1, columns[0][1], truth.weights)


def _scores_by_class(
    y_true: Any, y_score: Any, sample_weight: Any, labels: Any
) -> tuple[Truth, list[tuple[int, np.ndarray]]]:
    y_true, predictions, weights = in_memory(y_true=y_true, y_score=y_score, sample_weight=sample_weight)
    truth, scores = match_scores(y_true, predictions, weights, labels, "y_score")
    scores = ranking_scores(scores, "y_score")
    counted = truth.codes if truth.weights is None or truth.weights.all() else truth.codes[truth.weights > 0]
    for code, label in enumerate(truth.classes.tolist()):
        if not (counted == code).any():
            raise ValueError(f"ROC needs rows of every class, but class {label!r} has none, or no weight.")
    if scores.ndim == 1:
        return truth, [(1, scores)]
    if scores.shape[1] == 2:
        return truth, [(1, scores[:, 1])]
    return truth, list(enumerate(scores.T))


def _area(is_positive: np.ndarray, scores: np.ndarray, weights: np.ndarray | None) -> float:
    if weights is not None:
        false_rate, true_rate, _ = _curve(is_positive, scores, weights)
        return float((np.diff(false_rate) * (true_rate[1:] + true_rate[:-1])).sum() / 2)
    # Sorting the values of each class is several times quicker than ordering the rows.
    positives, negatives = scores.compress(is_positive), scores.compress(~is_positive)
    positives.sort()
    negatives.sort()
    below = negatives.searchsorted(positives)
    tied = negatives.take(below, mode="clip") == positives
    ties = negatives.searchsorted(positives[tied], side="right") - below[tied]
    return (int(below.sum()) + int(ties.sum()) / 2) / (len(positives) * len(negatives))


def _curve(
    is_positive: np.ndarray, scores: np.ndarray, weights: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    order = np.argsort(scores)[::-1].copy()
    scores, is_positive = scores.take(order), is_positive.take(order)
    weight = 1.0 if weights is None else weights.take(order)
    ends = np.append(scores[1:] != scores[:-1], True)  # of runs of tied scores
    false, true = (np.append(0.0, np.cumsum(weight * side)[ends]) for side in (~is_positive, is_positive))
    return false / false[-1], true / true[-1], np.append(np.inf, scores[ends])

"""True labels, predictions and weights, checked and matched to one list of classes, for the metrics."""

from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from fastlogreg.deferred import special
from fastlogreg.inputs.arrays import as_numbers
from fastlogreg.inputs.batch import check_batch
from fastlogreg.inputs.classes import FEW_ROWS, warn_of_misspellings
from fastlogreg.inputs.containers import as_array
from fastlogreg.inputs.labels import code_type, encode_labels, has_fractions
from fastlogreg.messages import RowError, listing

DEFAULT_THRESHOLD = 0.5


@dataclass(frozen=True)
class Truth:
    """Holds the true labels as positions in `classes`, with their weights."""

    classes: np.ndarray
    codes: np.ndarray
    weights: np.ndarray | None

    @property
    def total(self) -> float:
        """This is the total weight of the rows."""
        return len(self.codes) if self.weights is None else float(self.weights.sum())

    def among(self, classes: np.ndarray) -> "Truth":
        """Return the same labels as positions in another list of classes."""
        return Truth(classes, _recode(self.classes, self.codes, classes, "y_true"), self.weights)


def read_truth(y_true: Any, predictions: Any, sample_weight: Any, name: str) -> Truth:
    """Check and encode the true labels and their weights, which go with the predictions called `name`."""
    batch = check_batch(
        predictions, y_true, sample_weight, names=(name, "y_true"), check_labels=_refuse_probabilities
    )
    classes, codes, weights = batch.outcomes
    if not len(codes):
        raise ValueError("y_true is empty.")
    if weights is not None and not weights.max():
        raise ValueError("Sample weights are all zero.")
    return Truth(classes, codes, weights)


def _refuse_probabilities(classes: np.ndarray) -> None:
    """Raise ValueError if the sorted labels are fractions from 0 to 1."""
    if has_fractions(classes) and classes[0] >= 0 and classes[-1] <= 1:
        raise ValueError(
            "y_true holds continuous values from 0 to 1, like probabilities, but must hold labels. The true "
            "labels are the first argument, and the predictions the second."
        )


def match_scores(
    y_true: Any, scores: Any, sample_weight: Any, labels: Any, name: str
) -> tuple[Truth, np.ndarray]:
    """Return the true labels coded by the scores' columns, and the scores as floats.

    A single column scores the second class.
    """
    truth = read_truth(y_true, scores, sample_weight, name)
    return _match_scores(truth, scores, labels, name)


def _match_scores(truth: Truth, given: Any, labels: Any, name: str) -> tuple[Truth, np.ndarray]:
    scores = as_array(given, name)
    if scores.dtype.kind not in "biufO":
        raise ValueError(f"{name} must hold numbers, got {scores.dtype}.")
    if scores.dtype != np.float32:
        scores = as_numbers(scores, name).astype(np.float64, copy=False)
    if scores.ndim == 2 and scores.shape[1] == 1:
        scores = scores[:, 0]
    if scores.ndim > 2:
        raise ValueError(f"{name} must have one or two dimensions, but has shape {scores.shape}.")
    n_classes = 2 if scores.ndim == 1 else scores.shape[1]
    if labels is not None:
        truth = truth.among(_as_classes(labels))
    elif n_classes == 2 and truth.classes.dtype == bool:
        # A lone class of any other type could be the first or the second.
        truth = truth.among(np.array([False, True]))
    if labels is None and len(truth.classes) == 1:
        raise ValueError(
            f"y_true holds only the class {listing(truth.classes.tolist())}, so it is not known which of the "
            f"classes that {name} scores it is. Pass `labels=model.classes_`."
        )
    if len(truth.classes) != n_classes:
        raise ValueError(
            f"{name} scores {n_classes} classes, but {'y_true' if labels is None else 'labels'} has "
            f"{len(truth.classes)}: {listing(truth.classes.tolist())}. "
            "Pass a column for each class, and `labels=model.classes_`."
        )
    return truth, _in_class_order(scores, list(getattr(given, "columns", ())), truth.classes.tolist())


def _in_class_order(scores: np.ndarray, columns: list[Any], classes: list[Any]) -> np.ndarray:
    """Return the scores in the order of the classes, if they came in a frame with those as its columns."""
    if scores.ndim == 1 or not all(isinstance(name, str) for name in columns) or set(columns) != set(classes):
        return scores
    return scores[:, [columns.index(label) for label in classes]]


def ranking_scores(scores: np.ndarray, name: str) -> np.ndarray:
    """Return finite scores that order each class's rows as its probabilities do.

    A column of margins does not, since a probability depends on the row's other margins too.
    """
    _refuse(~np.isfinite(scores), scores, f"{name} must be finite")
    if scores.ndim == 1 or (scores.min() >= 0 and scores.max() <= 1):
        return scores
    return special.softmax(scores, axis=1)


def check_probabilities(scores: np.ndarray, name: str) -> None:
    """Raise ValueError if a score is not between 0 and 1."""
    if not (scores.min() >= 0 and scores.max() <= 1):
        _refuse(~((scores >= 0) & (scores <= 1)), scores, f"{name} must hold probabilities, from 0 to 1")


def _refuse(bad: np.ndarray, scores: np.ndarray, rule: str) -> None:
    """Raise ValueError naming the first score that `bad` marks, if there is one."""
    if bad.any():
        place = np.unravel_index(bad.argmax(), bad.shape)
        raise RowError(f"{rule}, but row ", place[0], f" has {scores[place]}.")


def match_labels(
    y_true: Any, y_pred: Any, sample_weight: Any, threshold: float | None, labels: Any
) -> tuple[Truth, np.ndarray]:
    """Return the true and the predicted classes, coded alike. `y_pred` holds labels or probabilities."""
    truth = read_truth(y_true, y_pred, sample_weight, "y_pred")
    predicted = as_array(y_pred, "y_pred")
    if threshold is not None or _are_probabilities(predicted, truth.classes):
        truth, scores = _match_scores(truth, y_pred, labels, "y_pred")
        return truth, _predicted_codes(scores, threshold)
    # An array made from a list of text has lost any NaN.
    classes, codes = encode_labels(y_pred if isinstance(y_pred, list | tuple) else predicted, "y_pred")
    if isinstance(classes[0], str) != isinstance(truth.classes[0], str):
        raise ValueError(
            f"y_true has labels such as {truth.classes.tolist()[0]!r}, but y_pred such as "
            f"{classes.tolist()[0]!r}. If y_pred holds probabilities, pass `threshold`."
        )
    all_classes = _union(truth, classes) if labels is None else _as_classes(labels)
    return truth.among(all_classes), _recode(classes, codes, all_classes, "y_pred")


def _union(truth: Truth, predicted: np.ndarray) -> np.ndarray:
    """Return the true and the predicted classes together, unless they seem to be coded in different ways."""
    classes = np.union1d(truth.classes, predicted)
    if len(classes) > len(predicted) and _look_differently_coded(truth, predicted, len(classes)):
        raise ValueError(
            f"y_true has the labels {listing(truth.classes.tolist())}, but y_pred has "
            f"{listing(predicted.tolist())}. Code them alike, and give a label for each row, not a count. If "
            "these are all classes of the model, confirm that with `labels=model.classes_`."
        )
    warn_of_misspellings(classes, "y_true or y_pred")
    # A lone 1 could be the first of the classes 1 and 2.
    if classes.dtype == bool or classes.tolist() == [0]:
        return np.array([0, 1], classes.dtype)
    return classes


def _look_differently_coded(truth: Truth, predicted: np.ndarray, n_in_union: int) -> bool:
    """Return whether the true labels seem to be in another coding than the predicted classes.

    A true label that is never predicted is no sign by itself, since a model can miss a class.
    """
    n_true = len(truth.classes)
    has_many_rows = len(truth.codes) > FEW_ROWS
    if len(predicted) > 1 and n_in_union == n_true + len(predicted):  # no label in common
        return n_true > 1 or has_many_rows
    if not has_many_rows:
        return False
    if n_true == 2:  # such as −1 and 1 against 0 and 1
        return n_in_union > 2 and len(predicted) <= 2
    if predicted.tolist() == list(range(n_true)):  # the positions of the classes, from argmax
        return True
    # A model that was fitted with trials predicts 0 and 1, while most of its counts are larger.
    return predicted.tolist() == [0, 1] and bool(np.isin(truth.classes, predicted)[truth.codes].mean() < 0.5)


def _are_probabilities(predicted: np.ndarray, classes: np.ndarray) -> bool:
    """Return whether the predictions are probabilities: several columns, or fractions unlike the classes."""
    if predicted.ndim == 2 and predicted.shape[1] > 1:
        return True
    if predicted.dtype == object:
        if not isinstance(predicted.flat[0], Real):
            return False
        predicted = np.array(predicted.tolist())
    return not has_fractions(classes) and has_fractions(predicted)


def _predicted_codes(probabilities: np.ndarray, threshold: float | None) -> np.ndarray:
    """Return each row's predicted class: the most probable one, or the second from `threshold` up."""
    check_probabilities(probabilities, "y_pred")
    if threshold is not None and not 0 <= threshold <= 1:
        raise ValueError(f"threshold must be from 0 to 1, got {threshold!r}.")
    if probabilities.ndim == 2:
        if probabilities.shape[1] > 2:
            if threshold is not None:
                raise ValueError(f"threshold needs two classes, but y_pred has {probabilities.shape[1]}.")
            return probabilities.argmax(axis=1)
        if threshold is None:
            return (probabilities[:, 1] > probabilities[:, 0]).view(np.uint8)
        probabilities = probabilities[:, 1]
    if threshold is None:
        threshold = DEFAULT_THRESHOLD
    return (probabilities >= threshold).view(np.uint8)


def _as_classes(labels: Any) -> np.ndarray:
    """Check the `labels` argument of a metric, and return it as an array."""
    classes = np.asarray(labels)
    if classes.ndim != 1 or len(set(classes.tolist())) < len(classes):
        raise ValueError(f"labels must be a list of distinct classes, got {labels!r}.")
    return classes


def _recode(old: np.ndarray, codes: np.ndarray, new: np.ndarray, name: str) -> np.ndarray:
    """Translate positions in the classes `old` into positions in the classes `new`."""
    position = {label: code for code, label in enumerate(new.tolist())}
    if absent := [label for label in old.tolist() if label not in position]:
        raise ValueError(f"{name} has {listing(absent)}, which labels does not list.")
    table = [position[label] for label in old.tolist()]
    return codes if table == list(range(len(old))) else np.array(table, code_type(len(new))).take(codes)

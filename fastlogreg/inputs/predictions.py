"""True labels, predictions and weights, checked and matched to one list of classes, for the metrics."""

from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from fastlogreg.inputs.arrays import check_weights
from fastlogreg.inputs.labels import code_type, encode_labels
from fastlogreg.messages import listing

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


def read_truth(y_true: Any, sample_weight: Any) -> Truth:
    """Check and encode the true labels and their weights."""
    classes, codes = encode_labels(y_true, "y_true")
    if not len(codes):
        raise ValueError("y_true is empty.")
    if np.ndim(sample_weight) and len(sample_weight) != len(codes):
        raise ValueError(f"y_true has {len(codes)} rows, but sample_weight has {len(sample_weight)}.")
    weights = check_weights(sample_weight, len(codes))
    if weights is not None and not weights.max():
        raise ValueError("Sample weights are all zero.")
    return Truth(classes, codes, weights)


def match_scores(truth: Truth, scores: Any, labels: Any, name: str) -> tuple[Truth, np.ndarray]:
    """Return the true labels coded by the scores' columns, and the scores as floats.

    A single column scores the second class.
    """
    scores = np.asarray(scores)
    if scores.dtype.kind not in "biufO":
        raise ValueError(f"{name} must hold numbers, got {scores.dtype}.")
    if scores.dtype != np.float32:
        scores = scores.astype(np.float64, copy=False)
    if scores.ndim == 2 and scores.shape[1] == 1:
        scores = scores[:, 0]
    if scores.ndim not in (1, 2) or len(scores) != len(truth.codes):
        raise ValueError(f"y_true has {len(truth.codes)} rows, but {name} has shape {scores.shape}.")
    n_classes = 2 if scores.ndim == 1 else scores.shape[1]
    if labels is not None:
        truth = truth.among(_as_classes(labels))
    elif n_classes == 2:
        truth = truth.among(_complete_binary_classes(truth.classes))
    if len(truth.classes) != n_classes:
        raise ValueError(
            f"{name} scores {n_classes} classes, but {'y_true' if labels is None else 'labels'} has "
            f"{len(truth.classes)}: {listing(truth.classes.tolist())}. "
            "Pass a column for each class, and `labels=model.classes_`."
        )
    return truth, scores


def check_finite(scores: np.ndarray, name: str) -> None:
    """Raise ValueError if a score is NaN or infinite."""
    _refuse(~np.isfinite(scores), scores, f"{name} must be finite")


def check_probabilities(scores: np.ndarray, name: str) -> None:
    """Raise ValueError if a score is not between 0 and 1."""
    if not (scores.min() >= 0 and scores.max() <= 1):
        _refuse(~((scores >= 0) & (scores <= 1)), scores, f"{name} must hold probabilities, from 0 to 1")


def _refuse(bad: np.ndarray, scores: np.ndarray, rule: str) -> None:
    """Raise ValueError naming the first score that `bad` marks, if there is one."""
    if bad.any():
        place = np.unravel_index(bad.argmax(), bad.shape)
        raise ValueError(f"{rule}, but row {place[0]} has {scores[place]}.")


def match_labels(truth: Truth, y_pred: Any, threshold: float | None, labels: Any) -> tuple[Truth, np.ndarray]:
    """Return the true and the predicted classes, coded alike. `y_pred` holds labels or probabilities."""
    predicted = y_pred if isinstance(y_pred, list | tuple) else np.asarray(y_pred)
    if threshold is not None or _are_probabilities(np.asarray(predicted), truth.classes):
        truth, scores = match_scores(truth, predicted, labels, "y_pred")
        return truth, _predicted_codes(scores, threshold)
    classes, codes = encode_labels(predicted, "y_pred")
    if len(codes) != len(truth.codes):
        raise ValueError(f"y_true has {len(truth.codes)} rows, but y_pred has {len(codes)}.")
    if isinstance(classes[0], str) != isinstance(truth.classes[0], str):
        raise ValueError(
            f"y_true has labels such as {truth.classes.tolist()[0]!r}, but y_pred such as "
            f"{classes.tolist()[0]!r}. If y_pred holds probabilities, pass `threshold`."
        )
    all_classes = (
        _complete_binary_classes(np.union1d(truth.classes, classes))
        if labels is None
        else _as_classes(labels)
    )
    return truth.among(all_classes), _recode(classes, codes, all_classes, "y_pred")


def _are_probabilities(predicted: np.ndarray, classes: np.ndarray) -> bool:
    """Return whether the predictions are probabilities: several columns, or fractions unlike the classes."""

    def fractional(values: np.ndarray) -> bool:
        if values.dtype == object and values.size and isinstance(values.flat[0], Real):
            values = np.array(values.tolist())
        return values.dtype.kind == "f" and bool((values != np.floor(values)).any())

    if predicted.ndim == 2 and predicted.shape[1] > 1:
        return True
    return not fractional(classes) and fractional(predicted)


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


def _complete_binary_classes(classes: np.ndarray) -> np.ndarray:
    """Return the classes 0 and 1 if only one of them is present, and any other classes unchanged."""
    return np.array([0, 1], classes.dtype) if classes.tolist() in ([0], [1]) else classes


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

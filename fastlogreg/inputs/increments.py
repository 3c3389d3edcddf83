"""The labels and weights of one batch of a stream, whose classes were named beforehand."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fastlogreg.inputs.arrays import check_weights
from fastlogreg.inputs.labels import as_labels, code_type, encode_labels
from fastlogreg.inputs.outcomes import class_factors, read_outcomes

# Up to this many labels are looked up one by one.
FEW_LABELS = 64
# Leaves room for a long stream's total to stay within what a fit accepts.
LARGEST_WEIGHT = 1e80


def read_classes(given: Any, known: Any) -> np.ndarray:
    """Return the stream's classes, checking those `given` to `partial_fit` against those already `known`."""
    if known is not None and (given is None or np.array_equal(given, known)):
        return np.asarray(known)
    if given is None:
        raise ValueError("classes must be passed on the first call to partial_fit.")
    classes = read_outcomes(list(given) if isinstance(given, set | frozenset) else given).classes
    if len(classes) < 2:
        raise ValueError(
            f"classes must name at least 2 classes, but has only one class or none: {classes.tolist()}."
        )
    if known is not None and set(classes.tolist()) != set(np.asarray(known).tolist()):
        raise ValueError(f"classes={classes.tolist()} is not the same as the model's classes_, {known}.")
    return classes if known is None else np.asarray(known)


def read_increment(
    y: Any, sample_weight: Any, classes: np.ndarray, class_weight: Any
) -> tuple[np.ndarray, np.ndarray | None, np.ndarray | None]:
    """Return each row's position in `classes`, and its weight with and without `class_weight`."""
    y = as_labels(y)
    present = y
    codes = None
    if len(y) > FEW_LABELS:
        present, codes = encode_labels(y)
    position = {label: code for code, label in enumerate(classes.tolist())}
    try:
        labels = np.array([position[label] for label in present.tolist()], code_type(len(classes)))
    except KeyError as error:
        encode_labels(y)  # raises a more specific error if the label is a missing value
        raise ValueError(
            f"y holds {error} at row {y.tolist().index(*error.args)}, but the classes are {list(position)}."
        ) from None
    if codes is not None:
        labels = codes if np.array_equal(labels, range(len(labels))) else labels.take(codes)
    weights = given = check_weights(sample_weight, len(y))
    if class_weight is not None:
        if not isinstance(class_weight, Mapping):
            raise ValueError(
                "class_weight='balanced' is not supported for partial_fit, which cannot know the classes' "
                "frequencies. Pass a dict of weights, such as 1 / (n_classes * frequency) from a sample."
            )
        weights = class_factors(class_weight, classes, np.empty(0))[labels] * (1 if given is None else given)
    if weights is not None and weights.max(initial=0) > LARGEST_WEIGHT:
        raise ValueError("The sample weights are too large: rescale them, and C with them.")
    return labels, weights, given

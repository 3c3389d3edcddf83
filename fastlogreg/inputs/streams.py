"""The classes and class weights of a stream, which cannot be found from its rows."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fastlogreg.inputs.classes import check_weight_size, warn_of_misspellings
from fastlogreg.inputs.labels import encode_labels, refuse_continuous
from fastlogreg.inputs.outcomes import Outcomes, class_factors, with_class_factors

# Leaves room for a long stream's total to stay within what a fit accepts.
LARGEST_WEIGHT = 1e80


def read_classes(given: Any, known: Any, has_trials: bool) -> np.ndarray:
    """Return the stream's classes, checking those `given` to `partial_fit` against those already `known`."""
    if has_trials:
        if any(classes is not None and list(classes) != [0, 1] for classes in (given, known)):
            raise ValueError("With trials the classes are [0, 1], but this stream has others.")
        given = [0, 1]
    if known is not None and (given is None or np.array_equal(given, known)):
        return np.asarray(known)
    if given is None:
        raise ValueError("classes must be passed on the first call to partial_fit.")
    classes = encode_labels(list(given) if isinstance(given, set | frozenset) else given, "classes")[0]
    refuse_continuous(classes)
    if len(classes) < 2:
        raise ValueError(
            f"classes must name at least 2 classes, but has only one class or none: {classes.tolist()}."
        )
    if known is not None and set(classes.tolist()) != set(np.asarray(known).tolist()):
        raise ValueError(f"classes={classes.tolist()} is not the same as the model's classes_, {known}.")
    if known is not None:
        return np.asarray(known)
    warn_of_misspellings(classes, "classes")
    return classes


def with_class_weights(outcomes: Outcomes, class_weight: Any) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the labels and weights with `class_weight` applied, which a stream can only take as a dict."""
    if class_weight is not None:
        if not isinstance(class_weight, Mapping):
            raise ValueError(
                "class_weight='balanced' is not supported for partial_fit, which cannot know the classes' "
                "frequencies. Pass a dict of weights, such as 1 / (n_classes * frequency) from a sample."
            )
        outcomes = with_class_factors(outcomes, class_factors(class_weight, outcomes.classes, np.empty(0)))
    weights = outcomes.weights
    if weights is not None:
        check_weight_size(weights.max(initial=0), LARGEST_WEIGHT)
    return outcomes.labels, weights

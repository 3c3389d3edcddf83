"""The outcome and the weight of each row."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from fastlogreg.objective.target import class_totals_of


class Outcomes(NamedTuple):
    """Holds the checked labels and weights of the rows."""

    classes: np.ndarray
    labels: np.ndarray  # positions in `classes`, or proportions of successes
    weights: np.ndarray | None

    @property
    def has_trials(self) -> bool:
        """This is True if `labels` are proportions, and `weights` include the trials."""
        return self.labels.dtype.kind == "f"


def class_factors(class_weight: Any, classes: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """Return the weight that `class_weight` gives each class, whose sample weights add up to `totals`.

    `totals` may have a row for each of several models.
    """
    if not isinstance(class_weight, Mapping):  # "balanced"
        n_present = np.maximum(np.count_nonzero(totals, axis=-1, keepdims=True), 1)
        return totals.sum(axis=-1, keepdims=True) / n_present / np.where(totals > 0, totals, np.inf)
    labels = classes.tolist()
    unknown = [label for label in class_weight if label not in labels]
    if unknown and any(label not in class_weight for label in labels):
        raise ValueError(f"class_weight names {unknown}, but the classes are {labels}.")
    factors = np.array([class_weight.get(label, 1.0) for label in labels], np.float64)
    if not (np.isfinite(factors) & (factors >= 0)).all():
        raise ValueError(f"class_weight must be finite and not negative, but is {class_weight}.")
    return factors


def with_class_factors(outcomes: Outcomes, factors: np.ndarray) -> Outcomes:
    """Return the outcomes with each row's weight multiplied by the weight of its class."""
    classes, labels, weights = outcomes
    if outcomes.has_trials:  # a row holds both successes and failures, which are weighted apart
        successes = labels * factors[1]
        scale = successes + (1 - labels) * factors[0]
        labels = np.divide(successes, scale, out=np.zeros(scale.shape), where=scale > 0)
    else:
        scale = factors[labels]
    return Outcomes(classes, labels, scale if weights is None else scale * weights)


def class_factors_of(outcomes: Outcomes, class_weight: Any) -> np.ndarray:
    """Return the weight that `class_weight` gives each class of these outcomes."""
    classes, labels, weights = outcomes
    totals = class_totals_of(labels, np.empty(0) if weights is None else weights, len(classes))
    return class_factors(class_weight, classes, totals)


def weighted_outcomes(outcomes: Outcomes, class_weight: Any) -> Outcomes:
    """Return the outcomes with the `class_weight` parameter applied."""
    if class_weight is None:
        return outcomes
    return with_class_factors(outcomes, class_factors_of(outcomes, class_weight))

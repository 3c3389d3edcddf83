"""What is known of each row besides X: its label, its weight and its offsets."""

import numpy as np

from fastlogreg.design.matrix import NO_OFFSETS, NO_WEIGHTS, read_only, spread_rows
from fastlogreg.kernels.arguments import Target
from fastlogreg.kernels.tasks import OPERATION, converted, map_slices


def make_target(
    labels: np.ndarray, weights: np.ndarray | None, offsets: np.ndarray | None, n_classes: int
) -> Target:
    """Lay a target out for kernels. `labels` are class numbers, or fractions of successes."""
    return Target(
        read_only(converted(labels, np.float64 if n_classes == 2 else np.int32)),
        NO_WEIGHTS if weights is None else read_only(converted(weights, np.float64)),
        NO_OFFSETS if offsets is None else read_only(np.ascontiguousarray(offsets, np.float64)),
    )


def class_totals_of(labels: np.ndarray, weights: np.ndarray, n_classes: int) -> np.ndarray:
    """Return the weight of each class. Empty `weights` are all 1."""
    work = OPERATION * (len(labels) + 2 * len(weights))
    parts = map_slices(
        lambda rows: weight_by_class(labels[rows], weights[rows], n_classes), len(labels), work
    )
    return sum(parts[1:], parts[0])


def weight_by_class(labels: np.ndarray, weights: np.ndarray, n_classes: int) -> np.ndarray:
    if n_classes != 2:
        return np.bincount(labels, weights if len(weights) else None, n_classes).astype(np.float64)
    if not len(weights):
        successes = labels.sum()
        return np.array([len(labels) - successes, successes])
    return np.array([np.einsum("i,i", weights, 1 - labels), np.einsum("i,i", weights, labels)])


def weighted_rows(weights: np.ndarray, n_rows: int, count: int) -> np.ndarray:
    """Return up to `count` rows of positive weight, spread over all of them."""
    if not len(weights):
        return spread_rows(n_rows, count)
    candidates = spread_rows(n_rows, 8 * count)
    candidates = candidates[weights[candidates] > 0]
    if len(candidates) < count:
        candidates = np.flatnonzero(weights)
    return candidates[spread_rows(len(candidates), count)]

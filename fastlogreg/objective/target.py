"""What is known of each row besides X: its label, its weight and its offsets."""

from functools import partial

import numpy as np

from fastlogreg import kernels
from fastlogreg.design.matrix import NO_OFFSETS, NO_WEIGHTS, read_only, spread_rows
from fastlogreg.kernels.arguments import Target, Targets
from fastlogreg.kernels.tasks import OPERATION, by_columns, converted, map_slices
from fastlogreg.kernels.threads import block_count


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
    parts = by_columns(
        partial(weight_by_class, n_classes=n_classes), labels, weights, operations=3 if len(weights) else 1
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


def picked_rows(
    target: Target, row_norms: np.ndarray, class_rates: np.ndarray, n_jobs: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """Pick each row with the chance weight × norm × its class's rate. Return those rows and their chances."""
    labels, weights, _ = target
    picked = np.empty(len(row_norms), bool)
    n_blocks = block_count(4 * len(picked), n_jobs)
    kernels.selection.pick_rows(n_blocks, target, row_norms, class_rates, picked)

    def picks_in(part: slice) -> tuple[np.ndarray, np.ndarray]:
        rows = part.start + np.flatnonzero(picked[part])
        chances = class_rates[(labels[rows] + 0.5).astype(np.intp)] * row_norms[rows]
        return rows, np.minimum(1, chances * weights[rows] if len(weights) else chances)

    rows, chances = zip(*map_slices(picks_in, len(picked), 2 * OPERATION * len(picked)), strict=True)
    return np.concatenate(rows), np.concatenate(chances)


def systematic_sample(scores: np.ndarray, count: float) -> tuple[np.ndarray, np.ndarray]:
    """Return up to `count` rows, with chances in proportion to their scores, and 1 / those chances."""
    ends = np.cumsum(scores * (count / max(scores.sum(), np.finfo(float).tiny * count)))
    rows = np.flatnonzero(np.diff(np.floor(ends), prepend=0))
    return rows, np.maximum(1, scores.sum() / count / scores[rows])


def target_of(targets: Targets, k: int) -> Target:
    """Return that of model k."""
    return Target(
        targets.labels[k % len(targets.labels)], targets.weights[k % len(targets.weights)], targets.offsets
    )

"""Finds each row's most probable classes, in tiles of rows, so that no rows × classes table is made."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fastlogreg.deferred import is_sparse_matrix
from fastlogreg.design.prediction import predict_rows
from fastlogreg.design.sparse import checked_rows
from fastlogreg.kernels.arguments import LOG_PROBABILITIES, MARGINS
from fastlogreg.kernels.tasks import map_tasks, using_threads
from fastlogreg.messages import RowError

# A thread holds this many margins at a time.
TILE_MARGINS = 2**19
# Up to this many of the largest entries are found one by one, which is quicker than sorting.
FEW_LARGEST = 64

# The first four arguments of `predict_rows`.
Scoring = tuple[Any, np.ndarray | None, np.ndarray, np.ndarray | None]


def best_class(scoring: Scoring, n_jobs: int | None) -> np.ndarray:
    """Return the position of each row's most probable class."""
    if len(scoring[2]) == 1:
        return predict_rows(*scoring, MARGINS, n_jobs)[:, 0] > 0.0
    return np.concatenate(map_tiles(lambda margins: margins.argmax(axis=1), scoring, MARGINS, n_jobs))


def best_classes(scoring: Scoring, k: int, n_jobs: int | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions of each row's k most probable classes, and their probabilities."""
    # Logarithms keep the order of classes whose probabilities round to zero.
    tiles = map_tiles(lambda logs: largest(logs, k), scoring, LOG_PROBABILITIES, n_jobs)
    positions, logs = map(np.concatenate, zip(*tiles, strict=True))
    with np.errstate(under="ignore"):
        return positions, np.exp(logs)


def largest(table: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions and values of each row's k largest entries, earliest first among equals."""
    if k > FEW_LARGEST:
        positions = np.argsort(-table, axis=1, kind="stable")[:, :k].copy()
        return positions, np.take_along_axis(table, positions, axis=1)
    rows = np.arange(len(table))
    positions = np.empty((len(table), k), np.intp)
    values = np.empty((len(table), k))
    for rank in range(k):
        positions[:, rank] = best = table.argmax(axis=1)
        values[:, rank] = table[rows, best]
        table[rows, best] = -np.inf
    return positions, values


def map_tiles(
    function: Callable[[np.ndarray], Any], scoring: Scoring, kind: int, n_jobs: int | None
) -> list[Any]:
    """Return `function` of each tile's predictions of this `kind`. It may overwrite them."""
    X, coef, intercept, offsets = scoring
    n_rows = X.shape[0]
    tile_rows = max(1, TILE_MARGINS // len(intercept))
    if n_rows <= tile_rows:
        return [function(predict_rows(*scoring, kind, n_jobs))]
    if is_sparse_matrix(X):
        X = checked_rows(X)
        coef = np.asfortranarray(coef)  # as kernels read it

    def of_tile(start: int) -> Any:
        rows = slice(start, start + tile_rows)
        own_offsets = None if offsets is None else offsets[:, rows].copy()
        try:
            return function(predict_rows(X[rows], coef, intercept, own_offsets, kind, 1))
        except RowError as error:
            raise error.within("", start) from None

    with using_threads(n_jobs):
        return map_tasks(of_tile, range(0, n_rows, tile_rows), 10 * n_rows * len(intercept))

"""The damping of the dense block's updates, which a sentinel value such as 999999 must not inflate."""

from typing import Any

import numpy as np

from fastlogreg.deferred import sp
from fastlogreg.design.matrix import spread_rows
from fastlogreg.objective.memory_loss import MemoryLoss

# Each update is damped by the Hessian of this many average rows, so that a separable batch cannot make the
# coefficients diverge. The next batch makes up for the shortened step.
DAMPING_ROWS = 0.5
# A column is rare if its total curvature is below this many times its largest weighted square.
RARE_COLUMN_RATIO = 4
# A rare column is damped by this fraction of that square.
RARE_COLUMN_DAMPING = 0.02
# Any other is damped by this fraction, so that round-off cannot build up along collinear columns.
MIN_DAMPING = 1e-8
# A column's usual distance from its centre is judged from this many rows.
USUAL_ROWS = 32
# A value is a sentinel if it is this many times further out, or if it moves the log-odds by this much.
SENTINEL_SIZE = 100
# The damping then supposes that the column's values reach this fraction of that limit.
SUPPOSED_FRACTION = 0.1
# A dense loss has loose bounds. Those of an array up to this size, where damping matters, are found exactly.
MOST_SEARCHED_ENTRIES = 2**20


def usual_bounds(X: Any, loss: MemoryLoss, coef: np.ndarray) -> np.ndarray:
    """Return the loss's column bounds, with those that a sentinel sets cut down."""
    rows = spread_rows(loss.design.n_rows, USUAL_ROWS)
    sample = X[rows] if isinstance(X, np.ndarray) else sp.csr_array(X)[rows].toarray()
    sizes = np.sort(np.abs(sample - loss.centre), axis=0)
    # The third largest, so that the sample may hold sentinels too. A rare column has zero there.
    usual = sizes[-3] if len(sizes) >= USUAL_ROWS else np.zeros(loss.n_features)
    with np.errstate(divide="ignore"):
        limits = SENTINEL_SIZE * np.minimum(
            np.where(usual > 0, usual, np.inf), 1 / np.abs(coef[:, :-1]).max(axis=0)
        )
    limits = np.append(limits, np.inf)
    bounds = loss.column_bounds.copy()
    if isinstance(X, np.ndarray) and X.size <= MOST_SEARCHED_ENTRIES:
        bounds[:-1] = np.maximum(X.max(axis=0) - loss.centre, loss.centre - X.min(axis=0))
    return np.where(bounds > limits, SUPPOSED_FRACTION * limits, bounds)


def without_sentinels(mean_hessian: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Return the Hessian for a unit of weight, with each column scaled to lie within its bound."""
    largest = np.tile(bounds**2, len(mean_hessian) // len(bounds))
    is_inflated = (mean_hessian.diagonal() > SENTINEL_SIZE * largest) & (largest > 0)
    if not is_inflated.any():
        return mean_hessian
    scales = np.sqrt(
        np.divide(largest, mean_hessian.diagonal(), out=np.ones(len(largest)), where=is_inflated)
    )
    return mean_hessian * np.outer(scales, scales)


def damping(
    loss: MemoryLoss, weight: float, mean_hessian: np.ndarray, weight_seen: float, bounds: np.ndarray
) -> np.ndarray:
    """Return the matrix that damps the update of a batch with this loss and total weight."""
    mean_weight = weight / loss.n_rows
    bounds = np.where(bounds > 0, bounds, 1)
    bounds[loss.constant_columns] = loss.centre[loss.constant_columns]  # so that round-off is not learned
    largest_squares = np.tile(bounds**2, loss.n_outputs) * mean_weight
    is_rare = mean_hessian.diagonal() * weight_seen < RARE_COLUMN_RATIO * largest_squares
    by_column = largest_squares * np.where(is_rare, RARE_COLUMN_DAMPING, MIN_DAMPING)
    return mean_hessian * (DAMPING_ROWS * mean_weight) + np.diag(by_column)

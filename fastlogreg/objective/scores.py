"""Sums of outer products of the rows' gradients, or scores, which robust and clustered errors need."""

from __future__ import annotations

from itertools import combinations

import numpy as np

from fastlogreg.deferred import is_sparse_matrix, sp, special
from fastlogreg.design.array_matrix import ArrayMatrix
from fastlogreg.objective.memory_loss import MemoryHessian, MemoryLoss

# Rows are copied in blocks whose gradients have about this many entries.
BLOCK_ENTRIES = 2**19


def row_score_products(coef: np.ndarray, loss: MemoryLoss) -> np.ndarray:
    """Return Σ g·gᵀ over the gradients g of the rows' weighted losses, laid out like the Hessian."""
    return outer_products(loss, loss.residuals(coef) * loss.weights)


def trial_score_products(class_weights: np.ndarray, coef: np.ndarray, loss: MemoryLoss) -> np.ndarray:
    """Return the same sum over single trials, each of which has the weight c of its class.

    A row in which a class has the weight w holds w / c trials of it. Each has the gradient c·r·x, where r is
    the residual of that outcome, so together they add w·c·r²·x·xᵀ.
    """
    labels = loss.target.labels
    if loss.n_outputs > 1:
        return outer_products(loss, loss.residuals(coef) * np.sqrt(loss.weights * class_weights[labels]))
    log_odds = loss.log_odds(coef).T
    of_failures = class_weights[0] * (1 - labels) * special.expit(log_odds) ** 2
    of_successes = class_weights[1] * labels * special.expit(-log_odds) ** 2
    return outer_products(loss, np.sqrt(loss.weights * (of_failures + of_successes)))


def outer_products(loss: MemoryLoss, residuals: np.ndarray) -> np.ndarray:
    """Return Σ (r ⊗ x)·(r ⊗ x)ᵀ over the rows x, for residuals r that are given as outputs × rows."""

    def gram(factors: np.ndarray) -> np.ndarray:
        return MemoryHessian(loss, factors[None] ** 2).matrix()

    total = np.empty((loss.n_outputs, loss.n_features + 1) * 2)
    for k, own in enumerate(residuals):
        total[k, :, k] = gram(own)
    # The Gram kernel takes no negative weights, so a product a·b is found as ((a + b)² − a² − b²) / 2.
    for j, k in combinations(range(loss.n_outputs), 2):
        both = gram(residuals[j] + residuals[k])
        total[j, :, k] = total[k, :, j] = (both - total[j, :, j] - total[k, :, k]) / 2
    return total.reshape(loss.n_coefficients, loss.n_coefficients)


def cluster_products(loss: MemoryLoss, coef: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, int]:
    """Return Σ g·gᵀ over the gradients g of whole groups, and how many groups have any weight."""
    residuals = loss.residuals(coef) * loss.weights
    used = np.flatnonzero(loss.weights)
    used = used[np.argsort(groups[used], kind="stable")]
    numbers = np.r_[0, np.cumsum(np.diff(groups[used]) != 0)]
    total = np.zeros((coef.size, coef.size))
    unfinished = np.zeros(coef.size)
    block_rows = max(1, BLOCK_ENTRIES // coef.size)
    for first in range(0, len(used), block_rows):
        block = used[first : first + block_rows]
        # Group 0 is the one in which the previous block ended.
        where = numbers[first : first + block_rows] - numbers[max(0, first - 1)], np.arange(len(block))
        X = with_intercept(loss, block)
        parts = [sp.csr_array((own[block], where)) @ X for own in residuals]
        sums = sp.hstack(parts).toarray() if is_sparse_matrix(X) else np.hstack(parts)
        sums[0] += unfinished
        total += sums[:-1].T @ sums[:-1]
        unfinished = sums[-1]
    return total + np.outer(unfinished, unfinished), int(numbers[-1]) + 1


def with_intercept(loss: MemoryLoss, rows: np.ndarray) -> np.ndarray | sp.csr_array:
    """Copy these rows of the centred X, with the intercept's column."""
    taken = loss.design.take(rows, None)
    ones = np.full((len(rows), 1), float(loss.has_intercept))
    if isinstance(taken, ArrayMatrix):
        return np.hstack([taken.array - loss.centre, ones])
    return sp.hstack([taken.to_scipy(), sp.csr_array(ones)], format="csr")  # type: ignore[attr-defined]

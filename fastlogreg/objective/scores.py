"""Sums of outer products of the rows' gradients, or scores, which robust and clustered errors need."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import combinations

import numpy as np

from fastlogreg.deferred import is_sparse_matrix, sp, special
from fastlogreg.design.array_matrix import ArrayMatrix
from fastlogreg.design.arrowhead import Arrowhead
from fastlogreg.design.table_matrix import TableMatrix
from fastlogreg.objective.memory_loss import MemoryHessian, MemoryLoss

# Rows are copied in blocks whose gradients have about this many entries.
BLOCK_ENTRIES = 2**19


def row_score_products(coef: np.ndarray, loss: MemoryLoss) -> Arrowhead:
    """Return Σ g·gᵀ over the gradients g of the rows' weighted losses, laid out like the Hessian."""
    return outer_products(loss, loss.residuals(coef) * loss.weights)


def trial_score_products(class_weights: np.ndarray, coef: np.ndarray, loss: MemoryLoss) -> Arrowhead:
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


def outer_products(loss: MemoryLoss, residuals: np.ndarray) -> Arrowhead:
    """Return Σ (r ⊗ x)·(r ⊗ x)ᵀ over the rows x, for residuals r that are given as outputs × rows."""
    K = loss.n_outputs

    def gram(factors: np.ndarray) -> Arrowhead:
        return MemoryHessian(loss, factors[None] ** 2).arrowhead()

    if K == 1:
        return gram(residuals[0])
    n_wide = loss.n_wide
    n_others = loss.n_other_coefficients // K
    # Each of the three is laid out as rows × K × K × columns, for each pair of outputs.
    totals = [
        np.empty((height, K, K, width))
        for height, width in [(n_wide, 1), (n_wide, n_others), (n_others,) * 2]
    ]
    # The Gram kernel takes no negative weights, so a product a·b is found as ((a + b)² − a² − b²) / 2.
    for j, k in [*zip(range(K), range(K), strict=True), *combinations(range(K), 2)]:
        found = gram(residuals[j] if j == k else residuals[j] + residuals[k])
        for total, part in zip(totals, (found.blocks[:, 0], found.cross[:, 0], found.rest), strict=True):
            total[:, j, k] = total[:, k, j] = part if j == k else (part - total[:, j, j] - total[:, k, k]) / 2
    blocks, cross, rest = totals
    size = K * n_others
    return Arrowhead(
        found.wide,
        blocks[..., 0],
        cross.reshape(n_wide, K, size),
        rest.transpose(1, 0, 2, 3).reshape(size, size),
    )


def cluster_products(
    loss: MemoryLoss, coef: np.ndarray, groups: np.ndarray
) -> tuple[Arrowhead, sp.csc_array]:
    """Return Σ g·gᵀ over the gradients g of whole groups, as an arrowhead plus U·Uᵀ.

    A group can tie any two levels of the wide factor together. So their entries of g are kept apart, in the
    sparse U, which has a column for each group that has any weight.
    """
    residuals = loss.residuals(coef) * loss.weights
    used = np.flatnonzero(loss.weights)
    used = used[np.argsort(groups[used], kind="stable")]
    numbers = np.r_[0, np.cumsum(np.diff(groups[used]) != 0)]
    size = loss.n_other_coefficients
    K = loss.n_outputs
    cross = np.zeros((loss.n_wide * K, size))
    total = Arrowhead(
        loss.design.wide_features,
        np.zeros((loss.n_wide, K, K)),
        cross.reshape(-1, K, size),
        np.zeros((size, size)),
    )
    of_levels = level_sums(loss, residuals, used, numbers)
    narrow = loss.columns(total.other_columns[:-1]) if loss.n_wide else loss
    for first, sums in group_sums(narrow, residuals, used, numbers):
        total.rest[:] += sums.T @ sums
        if loss.n_wide:
            own = of_levels[first : first + len(sums)]
            met, positions = np.unique(own.indices, return_inverse=True)
            cross[met] += sp.csc_array((own.data, positions, own.indptr), (len(met), len(sums))) @ sums
    coordinates = total.level_coordinates.ravel()[of_levels.indices]
    return total, sp.csc_array(
        (of_levels.data, coordinates, of_levels.indptr), (coef.size, of_levels.shape[0])
    )


def level_sums(
    loss: MemoryLoss, residuals: np.ndarray, rows: np.ndarray, numbers: np.ndarray
) -> sp.csr_array:
    """Return each group's gradient in the wide factor, as groups × (levels·outputs)."""
    K = loss.n_outputs
    shape = int(numbers[-1]) + 1, loss.n_wide * K
    if not loss.n_wide:
        return sp.csr_array(shape)
    assert isinstance(loss.design, TableMatrix)
    widest = loss.design.factors[0]
    levels = widest.levels[widest.codes[rows]].astype(np.intp)
    has_level = levels >= 0
    columns = K * levels[has_level] + np.arange(K)[:, None]
    where = np.tile(numbers[has_level], K), columns.ravel()
    return sp.csr_array((residuals[:, rows[has_level]].ravel(), where), shape)


def group_sums(
    loss: MemoryLoss, residuals: np.ndarray, rows: np.ndarray, numbers: np.ndarray
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the gradients of a run of groups, one in each row, after the number of the first."""
    unfinished = np.zeros(loss.n_coefficients)
    block_rows = max(1, BLOCK_ENTRIES // loss.n_coefficients)
    for first in range(0, len(rows), block_rows):
        block = rows[first : first + block_rows]
        first_group = numbers[max(0, first - 1)]  # in which the previous block ended
        where = numbers[first : first + block_rows] - first_group, np.arange(len(block))
        X = with_intercept(loss, block)
        parts = [sp.csr_array((own[block], where)) @ X for own in residuals]
        sums = sp.hstack(parts).toarray() if is_sparse_matrix(X) else np.hstack(parts)
        sums[0] += unfinished
        yield first_group, sums[:-1]
        unfinished = sums[-1]
    yield numbers[-1], unfinished[None]


def with_intercept(loss: MemoryLoss, rows: np.ndarray) -> np.ndarray | sp.csr_array:
    """Copy these rows of the centred X, with the intercept's column."""
    taken = loss.design.take(rows, None)
    taken = taken.copied if isinstance(taken, TableMatrix) else taken
    ones = np.full((len(rows), 1), float(loss.has_intercept))
    if isinstance(taken, ArrayMatrix):
        return np.hstack([taken.array - loss.centre, ones])
    return sp.hstack([taken.to_scipy(), sp.csr_array(ones)], format="csr")  # type: ignore[attr-defined]

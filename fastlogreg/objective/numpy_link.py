"""The loss and its derivatives in each row's margins, in plain NumPy: the twin of `kernels/link.py`.

Margins are outputs × rows. A residual is the derivative of the loss in a margin, weight × (p − y). The
`state` is what `MemoryHessian` needs: weight × p(1 − p) with two classes, and otherwise the probabilities p.
"""

import math
from typing import NamedTuple

import numpy as np

from fastlogreg.kernels.arguments import SATURATED, UNDERFLOW_MARGIN, Target
from fastlogreg.kernels.factorisation import gram_of
from fastlogreg.kernels.tasks import OPERATION, by_rows, map_slices

SATURATED_MARGIN = -math.log(SATURATED)


class Derivatives(NamedTuple):
    value: float
    residuals: np.ndarray
    state: np.ndarray
    saturated: bool


def derivatives(margins: np.ndarray, target: Target) -> Derivatives:
    """Return the loss and its derivatives at these margins, to which the offsets are still to be added."""
    labels, weights, offsets = target
    if offsets.size:
        margins = margins + offsets
    if len(margins) == 1:
        return binary_derivatives(margins[0], labels, weights)
    return softmax_derivatives(margins, labels, weights if len(weights) else np.ones(len(labels)))


def binary_derivatives(z: np.ndarray, y: np.ndarray, weights: np.ndarray) -> Derivatives:
    """A row's loss is log(1 + exp(z)) − y·z, which is log1p(exp(−|z|)) + misclassified × |z|."""
    sizes = np.abs(z)
    tails = np.exp(-sizes)
    saturated = False
    if not sizes.max(initial=0) <= SATURATED_MARGIN:
        tails[sizes >= UNDERFLOW_MARGIN] = 0
        saturated = bool(((tails < SATURATED) & (weights > 0 if len(weights) else True)).any())
    # Working from the fraction that the margin's sign misclassifies avoids cancellation in both tails.
    errors = (z >= 0) - y  # that fraction, with the sign of the margin
    normalisers = tails + 1
    smaller = tails / normalisers  # of the two probabilities
    residuals = errors - np.where(z >= 0, smaller, -smaller)
    curvatures = smaller / normalisers
    if len(weights):
        value = weights @ (np.log1p(tails) + errors * z)
        residuals *= weights
        curvatures *= weights
    else:
        value = np.log1p(tails).sum() + errors @ z
    return Derivatives(float(value), residuals[None], curvatures[None], saturated)


def softmax_derivatives(z: np.ndarray, y: np.ndarray, weights: np.ndarray) -> Derivatives:
    """A row's loss is log(Σ exp(z)) − z[y]."""
    true_class = y, np.arange(len(y))
    z = z - z.max(axis=0)
    terms = np.exp(np.maximum(z, -UNDERFLOW_MARGIN)) * (z > -UNDERFLOW_MARGIN)
    residuals = terms.copy()
    residuals[true_class] = 0
    own = terms[true_class]
    others = residuals.sum(axis=0)
    value = weights @ (np.log1p(own - 1 + others) - z[true_class])
    residuals[true_class] = -others  # taking p − 1 from the other classes avoids cancellation
    totals = own + others
    probabilities = terms / totals
    saturated = bool(((probabilities < SATURATED) & (weights > 0)).any())
    return Derivatives(float(value), residuals * (weights / totals), probabilities, saturated)


def softmax_changes(probabilities: np.ndarray, moves: np.ndarray) -> np.ndarray:
    """Return the first-order change of probabilities, classes × rows, when their margins move."""
    return probabilities * (moves - np.einsum("ki,ki->i", probabilities, moves))


def intercept_hessian(probabilities: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return Σ weight·(diag(p) − p·pᵀ) over the rows. Its diagonal sums the rest, to keep digits."""
    roots = np.sqrt(weights)
    pairs = gram_of(by_rows(lambda p: p * roots, np.empty(probabilities.shape), probabilities).T)
    np.fill_diagonal(pairs, 0)
    return np.diag(pairs.sum(axis=0)) - pairs


def largest_move(all_moves: np.ndarray, state: np.ndarray, weights: np.ndarray) -> float:
    """Return the largest change of log-odds in any row with curvature. `all_moves` is overwritten."""

    def largest_in(rows: slice) -> float:
        moves = all_moves[:, rows]
        has_curvature = state[:, rows] > 0
        if len(state) == 1:
            return float(np.abs(moves, out=moves).max(where=has_curvature, initial=0))
        spread = moves.max(axis=0, where=has_curvature, initial=-np.inf)
        spread -= moves.min(axis=0, where=has_curvature, initial=np.inf)
        return float(spread.max(where=weights[rows] > 0 if len(weights) else True, initial=0))

    return float(np.max(map_slices(largest_in, all_moves.shape[1], 6 * OPERATION * all_moves.size)))

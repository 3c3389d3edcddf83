"""The loss's gradient with less round-off than an ordinary pass leaves, for nearly collinear columns.

A pass adds up a column's terms one after another. If the rows are sorted by class, the running sum grows with
their number, and its round-off can exceed the gradient along the small difference of two columns. Summing
short blocks of rows, and adding the blocks' sums with Kahan's compensation, keeps the running sums small.
"""

import math

import numpy as np

from fastlogreg.objective.memory_loss import MemoryLoss

# A block has this many times √rows of them, which keeps the error's effect on the relative gap constant.
BLOCK_SIZE = 4


def accurate_gradient_of(loss: MemoryLoss, residuals: np.ndarray) -> np.ndarray:
    """Return `loss.gradient_of(residuals)`, summed in blocks."""
    n_rows = residuals.shape[1]
    block_rows = BLOCK_SIZE * math.isqrt(n_rows)
    total = lost = np.zeros((len(residuals), loss.n_features + 1))
    for first in range(0, n_rows, block_rows):
        rows = np.arange(first, min(first + block_rows, n_rows))
        term = loss.take(rows, 1.0, None).gradient_of(residuals[:, rows]) + lost
        new_total = total + term
        lost = term - (new_total - total)
        total = new_total
    return total


def accurate_gradient(coef: np.ndarray, features: np.ndarray | None, loss: MemoryLoss) -> np.ndarray:
    """Return the gradient at `coef` in these features, or in all, and the intercept."""
    return accurate_gradient_of(loss if features is None else loss.columns(features), loss.residuals(coef))


def summing_to_zero(gradient: np.ndarray, diagonal: np.ndarray) -> np.ndarray:
    """Return a softmax loss's gradient with each column's sum over the classes made zero, as it should be.

    The class with the most curvature, by the Hessian's `diagonal`, takes the correction. Otherwise its
    round-off would pass for a gradient of the classes that have almost none, and send them far away.
    """
    if len(gradient) == 1:
        return gradient
    is_most_curved = np.arange(len(gradient))[:, None] == diagonal.argmax(axis=0)
    of_others = np.where(is_most_curved, 0, gradient)
    return of_others - is_most_curved * of_others.sum(axis=0)

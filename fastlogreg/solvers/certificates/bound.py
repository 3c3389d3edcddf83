"""The record of a certificate, and the distance over which a quadratic model of the loss can be trusted.

The log-loss is generalised self-concordant: when a row's log-odds move by t, its curvature changes by a
factor of at most eᵗ. See Bach, "Self-concordant Analysis for Logistic Regression" (2010).
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastlogreg.kernels.arguments import UNDERFLOW_MARGIN
from fastlogreg.objective.interface import HessianOperator, Loss
from fastlogreg.objective.memory_loss import MemoryLoss
from fastlogreg.objective.penalised_loss import Objective

# Within this change of log-odds, curvature changes by less than a factor of 2.
SELF_CONCORDANCE_RADIUS = 0.5
# A row whose curvature has underflowed lies so far out that a smaller move leaves its loss negligible.
HARMLESS_MOVE = UNDERFLOW_MARGIN / 4

# A dual point q, as the function that returns q − y for the rows of one part of the loss.
Residuals = Callable[[MemoryLoss], np.ndarray]


@dataclass(frozen=True)
class LinearisedDual:
    """The dual point q = p(coef) + D·X·step, where D is the rows' curvature at `curvature_coef`."""

    coef: np.ndarray
    step: np.ndarray
    curvature_coef: np.ndarray

    def __call__(self, loss: MemoryLoss) -> np.ndarray:
        return loss.linearised_residuals(self.coef, self.step, self.curvature_coef)


class Certificate(NamedTuple):
    gap: float
    # A final step to take first. None means that the bound is for the coefficients as they are.
    step: np.ndarray | None
    # The dual point, with which a working set extends the bound to its other columns. None if it is a
    # sample's.
    residuals: Residuals | None


def move_bound(loss: Loss, step: np.ndarray) -> float:
    """Return an upper bound on the change that `step` makes in any row's log-odds, without a pass."""
    sizes = np.abs(step[0]) if len(step) == 1 else np.ptp(step, axis=0)
    return float(sizes @ loss.column_bounds)


def is_within_radius(loss: Loss, hessian: HessianOperator, step: np.ndarray) -> bool:
    """Return whether `step` keeps every row that has curvature within the self-concordance radius.

    A small decrement alone does not show this. One huge cell can supply all of a column's curvature.
    """
    return (
        move_bound(loss, step) <= SELF_CONCORDANCE_RADIUS
        or hessian.largest_move(step) <= SELF_CONCORDANCE_RADIUS
    )


def may_revive_rows(loss: Loss, saturated: bool, step: np.ndarray) -> bool:
    """Return whether `step` could bring back a row whose curvature has underflowed."""
    return saturated and not move_bound(loss, step) <= HARMLESS_MOVE


def apply_final_step(
    objective: Objective, coef: np.ndarray, value: float, saturated: bool, step: np.ndarray | None
) -> np.ndarray:
    """Return the coefficients after the last Newton step.

    The step is normally too small to need checking. A row whose curvature has underflowed is invisible to the
    Hessian, though, so if the step could move such a row, it is evaluated first.
    """
    if step is None or may_revive_rows(objective.loss, saturated, step):
        return step_if_lower(objective, coef, value, step)
    return objective.penalty.clip(coef + step)


def step_if_lower(
    objective: Objective, coef: np.ndarray, value: float, step: np.ndarray | None
) -> np.ndarray:
    """Return the coefficients after `step`, unless there is none or it raises the objective above `value`."""
    if step is None:
        return coef
    moved = objective.penalty.clip(coef + step)
    return moved if objective.evaluate(moved).value <= value else coef

"""Optima that float64 cannot hold, which no certificate in exact arithmetic would notice."""

from typing import Any

import numpy as np

from fastlogreg.objective.penalised_loss import Objective, Point
from fastlogreg.solvers.tolerance import ROUND_OFF

EPSILON = float(np.finfo(float).eps)
# Only columns with values this large are worth a pass to see whether round-off has swamped their curvature.
EXTREME_VALUE = 1e9
# A smaller `tol` does not make a model unrepresentable: it is the default promise that must hold.
PROMISED_GAP = 1e-6


def rounding_cost(sum_of_squares: Any) -> Any:
    """Return the relative rise of the objective from rounding products v that have this Σ v².

    Rounding a product v adds noise of variance about (ε·v)² / 24 to a margin, and as much through the
    intercept. Noise of variance σ² raises the loss by σ²/2 times the total curvature, which is at most half
    of the loss at a typical optimum.
    """
    return sum_of_squares * EPSILON**2 / 48


def is_representable(coefs: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Mark the rows of `coefs`, without intercepts, that float64 can hold for columns with these centres."""
    with np.errstate(all="ignore"):
        return rounding_cost(np.einsum("...j,...j,...j->...", coefs, coefs, centres**2)) <= PROMISED_GAP


def cancelling_coefficients(objective: Objective, coef: np.ndarray, relative_gap: float) -> np.ndarray | None:
    """Return the coefficients whose products with uncentred columns round too coarsely, if there are any."""
    sizes = coef[:, :-1] * objective.loss.centre
    if not rounding_cost(float(np.vdot(sizes, sizes))) > max(relative_gap, PROMISED_GAP):
        return None
    is_large = np.abs(sizes) > np.abs(sizes).max() / 100
    return np.where(np.pad(is_large, ((0, 0), (0, 1))), coef, 0)


def is_swamped(objective: Objective, point: Point) -> bool:
    """Return whether a huge cell ties two classes so tightly that their joint move is lost in round-off."""
    loss, penalty = objective
    if loss.n_outputs == 1 or not point.loss.saturated or loss.column_bounds.max() < EXTREME_VALUE:
        return False
    diagonal = (point.loss.hessian.moments()[1] + penalty.l2)[loss.class_totals > 0]
    swamped = diagonal.min(axis=0) < ROUND_OFF * diagonal.max(axis=0)
    return bool(swamped[loss.column_bounds >= EXTREME_VALUE].any())

"""The quadratic subproblem at a point, when the Hessian H is known only through its products."""

import numpy as np

from fastlogreg.caching import cached_property
from fastlogreg.objective.penalised_loss import Point
from fastlogreg.objective.penalty import Penalty
from fastlogreg.objective.vectors import inner


class QuadraticModel:
    """m(x) = gᵀd + ½·dᵀHd + P(x) − P(w), where w is the point, g the loss's gradient there, and d = x − w.

    It holds the best `x` found so far, and `gradient` = g + H·d there.
    """

    def __init__(self, penalty: Penalty, point: Point, is_rough: bool = False) -> None:
        self.penalty = penalty
        self.is_rough = is_rough  # whether products may have only six digits
        self.point = point
        self.x = point.coef
        self.gradient = point.loss.gradient
        self.n_passes = 0

    @cached_property
    def gradient(self) -> np.ndarray:
        return self.point.loss.gradient + self.product(self.step())

    def step(self) -> np.ndarray:
        return self.x - self.point.coef

    def move_to(self, x: np.ndarray, gradient: np.ndarray | None = None) -> None:
        """Adopt `x`. If its gradient is not given, that costs a pass when it is first needed."""
        self.x = x
        vars(self).pop("gradient", None)
        if gradient is not None:
            self.gradient = gradient

    def product(self, direction: np.ndarray) -> np.ndarray:
        self.n_passes += 1
        hessian = self.point.loss.hessian
        return hessian.rough_product(direction) if self.is_rough else hessian.product(direction)

    def make_exact(self) -> None:
        """Use exact products from now on, and for the gradient at the present `x`."""
        if self.is_rough:
            self.is_rough = False
            self.move_to(self.x)

    def decrease(self) -> float:
        """Return −m at the best `x`."""
        return self.decrease_at(self.x, self.gradient)

    def decrease_at(self, x: np.ndarray, gradient: np.ndarray) -> float:
        step = x - self.point.coef
        loss_change = (inner(step, self.point.loss.gradient) + inner(step, gradient)) / 2
        return -loss_change - self.penalty.change(self.point.coef, step)

"""The Hessian of subsampled Newton: a sample of terms, corrected by BFGS from the exact gradients.

Terms are drawn by curvature and row norm, and reweighted to be unbiased. See Roosta-Khorasani and Mahoney,
"Sub-sampled Newton Methods" (2019). Such a Hessian may choose steps but never certify them, because a
direction that only a few rows see can be missing from it.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from fastlogreg.deferred import blas
from fastlogreg.objective.penalised_loss import Objective, Point
from fastlogreg.solvers.subproblem.explicit import solve_by_coordinates
from fastlogreg.solvers.subproblem.lbfgs_memory import LbfgsMemory
from fastlogreg.solvers.subproblem.newton_system import NewtonSystem, SystemKind, WholeSystem

# A sample is drawn afresh when a step leaves more of the gap than a fresh one would, within these fractions.
GOOD_PROGRESS = 0.01
POOR_PROGRESS = 0.1
# Or when the curvature along the last step differs from the sample's by this factor.
DISAGREEMENT = 4
# A fresh sample is too small if its step leaves this fraction of the gap near the optimum,
SLOW_PROGRESS = 1 / 8
# or far from it, if the step before gained less than this fraction of its estimate.
SHORTFALL = 1 / 20
# A sample's step errs by far more than this fraction of its decrease, which its solve may therefore leave.
REMAINDER = 1e-3


class Iterate(NamedTuple):
    coef: np.ndarray
    value: float
    gradient: np.ndarray  # of the loss and the L2 penalty
    estimated_gap: float


class SampledHessian:
    system: NewtonSystem

    def __init__(self, objective: Objective, kind: SystemKind, n_terms: float, by_coordinates: bool) -> None:
        self.objective = objective
        self.kind = kind
        self.loss, self.penalty = objective
        self.n_terms = n_terms
        self.by_coordinates = by_coordinates
        self.last: Iterate | None = None

    def step(self, point: Point, gradient: np.ndarray, allowed_gap: float) -> tuple[np.ndarray, float]:
        """Return a step and an estimate of the gap. A sample is kept until it goes stale."""
        last = self.last
        is_stale = True
        if last and self.update(point, gradient, last):
            step, gap = self.solve(point, gradient)
            fresh_progress = np.clip(
                5 * self.loss.n_coefficients / self.n_terms, GOOD_PROGRESS, POOR_PROGRESS
            )
            is_stale = gap > max(
                fresh_progress * last.estimated_gap, allowed_gap * self.n_terms / self.loss.n_terms
            )
        if is_stale:
            self.draw(point)
            step, gap = self.solve(point, gradient)
            if last and gap > SLOW_PROGRESS * last.estimated_gap:
                is_near = gap < self.loss.n_coefficients * self.loss.mean_weight
                if is_near or last.value - point.value < SHORTFALL * last.estimated_gap:
                    self.n_terms *= 2
        self.last = Iterate(point.coef, point.value, gradient, gap)
        return step, gap

    def draw(self, point: Point) -> None:
        self.system = self.kind(self.objective, point, self.n_terms)
        self.memory = LbfgsMemory()

    def solve(self, point: Point, gradient: np.ndarray) -> tuple[np.ndarray, float]:
        system = self.system
        if not self.by_coordinates:
            step = self.memory.step(gradient.ravel(), partial(self.apply_inverse, point.coef))
            return step.reshape(gradient.shape), -float(step @ gradient.ravel())
        if isinstance(system, WholeSystem):
            solution = solve_by_coordinates(
                system.matrix, gradient, point.coef, self.penalty, is_compiled=True, remainder=REMAINDER
            )
        else:
            solution = system.solve(gradient, point.coef)
        return solution.step, 2 * solution.decrease

    def apply_inverse(self, coef: np.ndarray, vector: np.ndarray) -> np.ndarray:
        return self.system.solve(-vector.reshape(coef.shape), coef).step.ravel()

    def update(self, point: Point, gradient: np.ndarray, last: Iterate) -> bool:
        """Make the Hessian agree with the last change of gradient. Return False if the two disagree badly."""
        move = (point.coef - last.coef).ravel()
        change = (gradient - last.gradient).ravel()
        curvature = move @ change
        if self.by_coordinates:
            product = np.ravel(self.system.product(move.reshape(gradient.shape)))  # type: ignore[arg-type]
            expected = move @ product
        else:  # the move lies along the last step, so its curvature follows from that step's decrement
            expected = (move @ last.gradient.ravel()) ** 2 / (last.estimated_gap or np.inf)
        if not 0 < expected / DISAGREEMENT < curvature < DISAGREEMENT * expected:
            return False
        if not self.by_coordinates:
            return self.memory.add(move, change)
        if not isinstance(self.system, WholeSystem):  # an update would tie the levels together
            return True
        # Coordinate descent needs the matrix itself, so that gets the BFGS update.
        matrix = self.system.matrix
        blas.dger(1 / curvature, change, change, a=matrix.T, overwrite_a=True)
        blas.dger(-1 / expected, product, product, a=matrix.T, overwrite_a=True)
        return bool((matrix.diagonal() > 0).all())

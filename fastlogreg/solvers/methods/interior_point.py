"""A primal-dual interior-point method, for data that a weak penalty all but separates.

There the problem is close to a hard-margin support vector machine. Newton's method cannot see a row until its
margin is almost reached, so it meets the rows one at a time, in a hundred or more short steps.

This method keeps dual probabilities q and slacks s, for each row and class, and applies Newton's method to

    Xᵀ(q − y) + ∂P(w) ∋ 0,    log q − z + ν = s,    q·s = μ,    Σₖ qₖ = 1,

where z are the margins, ν is a multiplier for each row, and μ falls towards zero. Eliminating q and s leaves
the usual quadratic subproblem, with W = q / (1 + s) in place of the probabilities. So a row that is far from
its margin keeps a curvature of about μ / s², and steps slow down before they reach it. The framework is that
of Boyd and Vandenberghe, "Convex Optimization" (2004), chapter 11. In place of a common step length, each q
and s is kept positive by itself, which takes half as many iterations here but has no proof of convergence.

The method has no certificate. Newton's method goes on from the best point that it finds.
"""

from dataclasses import dataclass

import numpy as np

from fastlogreg.objective.interface import Evaluation
from fastlogreg.objective.memory_loss import MemoryHessian, MemoryLoss
from fastlogreg.objective.penalised_loss import Point, smooth_gradient
from fastlogreg.solvers.methods.protocol import Assessment, Run, Start, Task, first_point
from fastlogreg.solvers.subproblem.cholesky import with_ridge
from fastlogreg.solvers.subproblem.conjugate_gradients import conjugate_gradients, until_gains_fall
from fastlogreg.solvers.subproblem.explicit import solve_explicitly
from fastlogreg.solvers.subproblem.preconditioner import Preconditioner
from fastlogreg.solvers.subproblem.quadratic_model import QuadraticModel

# One iteration leaves each dual probability and slack at least this fraction of itself.
LEAST_REMAINDER = 0.1
# Each iteration aims at this fraction of the current μ.
CENTRING = 0.05
# A looser solve than this can make the iteration diverge.
CG_ACCURACY = 0.01
MOST_CG_ITERATIONS = 400
# It has arrived once an iteration changes the objective by less than this fraction.
SETTLED = 1e-3
MOST_ITERATIONS = 50
# It has diverged if the objective grows to this many times that of its first point.
DIVERGED = 1e12


@dataclass(frozen=True)
class InteriorPoint:
    with_matrix: bool  # whether subproblems are solved by Cholesky, and not by conjugate gradients

    def begin(self, task: Task, start: Start) -> "InteriorPointRun":
        return InteriorPointRun(self, task, start)


class InteriorPointRun(Run):
    """`point` is the best so far. The iterates themselves start from zero, and do not always descend."""

    name = "newton"
    point: Point

    def __init__(self, method: InteriorPoint, task: Task, start: Start) -> None:
        loss = task.objective.loss
        assert isinstance(loss, MemoryLoss)
        self.objective = task.objective
        self.loss = loss
        self.preconditioner = None if method.with_matrix else Preconditioner(task.objective)
        self.adopt(first_point(task.objective, start))
        self.exhausted = not self.saturated  # then it was not far rows that stopped the last method
        if self.exhausted:
            return
        self.iterate = task.objective.evaluate(task.objective.penalty.clip(np.zeros_like(self.coef)))
        self.largest_value = DIVERGED * self.iterate.value
        self.outcomes = np.asarray(loss.outcomes(), float)
        if loss.n_outputs == 1:
            self.outcomes = np.vstack([1 - self.outcomes, self.outcomes])
        self.duals = np.full(self.outcomes.shape, 1 / loss.n_classes)
        self.slacks = np.ones(self.outcomes.shape)
        self.margins = self.class_margins(self.iterate.coef)
        self.n_iterations = 0

    def adopt(self, point: Point) -> None:
        self.point = point
        self.coef = point.coef
        self.value = point.value
        self.saturated = point.loss.saturated

    def class_margins(self, coef: np.ndarray) -> np.ndarray:
        """Return classes × rows of margins. Of two classes, the first has zero."""
        margins = self.loss.log_odds(coef).T
        return np.vstack([np.zeros_like(margins), margins]) if len(margins) == 1 else margins

    def assess(self, allowed_gap: float, is_last: bool) -> Assessment:
        return Assessment()

    def advance(self, most_iterations: int) -> list[float]:
        if self.exhausted:
            return []
        duals = self.duals
        slacks = self.slacks
        target = CENTRING * np.average((duals * slacks).mean(axis=0), weights=self.loss.weights)
        curvatures = duals / (1 + slacks)
        pressure = target / duals - np.log(duals)

        residuals = duals - self.outcomes + covariance(curvatures, self.margins + pressure)
        coef = self.objective.penalty.clip(self.iterate.coef + self.solve(curvatures, residuals))
        self.margins = self.class_margins(coef)
        dual_step = covariance(curvatures, self.margins + pressure)
        self.slacks = np.maximum((target - slacks * dual_step) / duals, LEAST_REMAINDER * slacks)
        self.duals = np.maximum(duals + dual_step, LEAST_REMAINDER * duals)
        self.duals /= self.duals.sum(axis=0)

        previous = self.iterate.value
        self.iterate = self.objective.evaluate(coef)
        value = self.iterate.value
        self.n_iterations += 1
        has_settled = abs(value - previous) <= SETTLED * value and value <= (1 + SETTLED) * self.value
        self.exhausted = has_settled or self.n_iterations >= MOST_ITERATIONS or not value < self.largest_value
        if value < self.value:
            self.adopt(self.iterate)
        return [self.value]

    def solve(self, curvatures: np.ndarray, residuals: np.ndarray) -> np.ndarray:
        """Return the step that minimises the quadratic model which has these curvatures and residuals."""
        loss = self.loss
        penalty = self.objective.penalty
        totals = curvatures.sum(axis=0)
        if loss.n_outputs == 1:
            hessian = MemoryHessian(loss, (loss.weights * curvatures[0] * curvatures[1] / totals)[None])
        else:
            hessian = MemoryHessian(
                loss.reweighted(loss.weights * totals), np.ascontiguousarray(curvatures / totals)
            )
        # A row's residuals add up to zero. That of its likeliest class is found from the others, which keep
        # their digits when they are tiny.
        is_likeliest = np.arange(len(residuals))[:, None] == self.duals.argmax(axis=0)
        residuals = np.where(is_likeliest, -residuals.sum(axis=0, where=~is_likeliest), residuals)
        gradient = loss.gradient_of(residuals[-loss.n_outputs :])
        point = self.iterate._replace(loss=Evaluation(0.0, gradient, True, hessian))
        if self.preconditioner is None:
            matrix = with_ridge(hessian.matrix(), penalty)
            gradient = smooth_gradient(point, penalty)
            return solve_explicitly(matrix, gradient, point.coef, penalty, loss.is_compiled).step
        self.preconditioner.refresh(point)
        model = QuadraticModel(penalty, point)
        conjugate_gradients(model, self.preconditioner, until_gains_fall(CG_ACCURACY, MOST_CG_ITERATIONS))
        return model.step()


def covariance(weights: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return (diag(W) − W·Wᵀ / ΣW)·values for each row's classes."""
    return weights * (values - (weights * values).sum(axis=0) / weights.sum(axis=0))

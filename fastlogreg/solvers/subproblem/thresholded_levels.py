"""The subproblem of `explicit.py` under L1 or bounds, for two classes and a factor of many levels.

In the notation of `schur.py`, once the other coefficients' step v is given, each level's is a problem in one
variable. A soft threshold solves it. What remains is a convex, piecewise quadratic function of v, whose
Hessian is the Schur complement of the levels that are not at zero or at a bound. Newton's method with a line
search minimises it, and has finished when a whole step leaves those levels and their signs as they were.
"""

from typing import NamedTuple

import numpy as np

from fastlogreg.design.arrowhead import Arrowhead
from fastlogreg.objective.penalty import Penalty, shrink
from fastlogreg.solvers.subproblem.cholesky import LEAST_DAMPING, cholesky
from fastlogreg.solvers.subproblem.explicit import MOST_ROUNDS, Solution, solve_by_coordinates

# A step along a direction without curvature can be too long by the inverse of the damping.
MOST_HALVINGS = 60
# A step that gains this fraction of the objective is not the last, so a rough solve will do. That ends with a
# round that adds less than ROUGH_GAIN of the decrease.
FAR_DECREASE = 1e-5
ROUGH_GAIN = 1e-2


class Iterate(NamedTuple):
    x: np.ndarray  # all the coefficients, with the levels at their best for the others
    value: float  # of the quadratic model, which is zero at the start
    gradient: np.ndarray  # of its smooth part, in the other coefficients
    signs: np.ndarray  # of the free coefficients, and zero for the rest


class LevelProblem:
    """`hessian` and `gradient` include the L2 penalty. Vectors are flat."""

    def __init__(self, hessian: Arrowhead, gradient: np.ndarray, coef: np.ndarray, penalty: Penalty) -> None:
        self.levels = hessian.wide
        self.others = hessian.other_columns
        self.D = hessian.blocks.ravel()
        self.B = hessian.cross[:, 0]
        self.A = hessian.rest
        self.gradient = gradient
        self.start = coef
        self.penalty = penalty
        # The complement is damped by enough to outweigh its round-off.
        self.matrix = self.A + np.diag(16 * LEAST_DAMPING * self.A.diagonal())
        self.is_eliminated = np.zeros(len(self.D), bool)

    def at(self, of_others: np.ndarray) -> Iterate:
        """Return the best point at which the other coefficients have these values."""
        penalty = self.penalty
        levels = self.levels
        v = of_others - self.start[self.others]
        level_gradient = self.gradient[levels] + self.B @ v
        x = np.empty(len(self.start))
        x[self.others] = of_others
        x[levels] = shrink(self.D * self.start[levels] - level_gradient, penalty.l1[levels]) / self.D
        x = penalty.clip(x)
        u = x[levels] - self.start[levels]

        product = self.A @ v
        value = v @ (self.gradient[self.others] + product / 2) + u @ (level_gradient + self.D * u / 2)
        value += penalty.l1 @ (np.abs(x) - np.abs(self.start))
        low, high = penalty.orthant(x)
        signs = np.where((low < x) & (x < high), np.where(x * penalty.l1 < 0, -1, 1), 0)
        return Iterate(x, float(value), self.gradient[self.others] + product + u @ self.B, signs)

    def complement(self, point: Iterate) -> np.ndarray:
        """Return the Schur complement of the free levels, by updating the last for those that changed."""
        is_free = point.signs[self.levels] != 0
        self.matrix -= self.explained(is_free & ~self.is_eliminated)
        self.matrix += self.explained(self.is_eliminated & ~is_free)
        self.is_eliminated = is_free
        return self.matrix

    def explained(self, levels: np.ndarray) -> np.ndarray:
        """Return Bᵀ·D⁻¹·B over the marked levels."""
        whitened = self.B[levels] / np.sqrt(self.D[levels, None])
        return whitened.T @ whitened

    def search(self, point: Iterate, step: np.ndarray) -> tuple[Iterate, bool]:
        """Return a lower point along the others' step, or else `point`, and whether it solves the problem."""
        for halvings in range(MOST_HALVINGS):
            trial = self.at(point.x[self.others] + step / 2**halvings)
            if not halvings and np.array_equal(trial.signs[self.levels], point.signs[self.levels]):
                was_pinned = point.signs[self.levels] == 0
                if np.array_equal(trial.x[self.levels][was_pinned], point.x[self.levels][was_pinned]):
                    return trial, True
            if trial.value < point.value:
                return trial, False
        return point, False


def solve_with_thresholds(
    hessian: Arrowhead, gradient: np.ndarray, coef: np.ndarray, penalty: Penalty, value: float
) -> Solution:
    """Return the step. `hessian` and `gradient` include the L2 penalty, and `value` is the objective's."""
    problem = LevelProblem(hessian, gradient[0], coef[0], penalty)
    others = problem.others
    other_penalty = penalty.columns(others[:-1])
    point = problem.at(coef[0, others])
    for _ in range(MOST_ROUNDS):
        matrix = problem.complement(point)
        newton = solve_by_coordinates(
            matrix, point.gradient[None], point.x[None, others], other_penalty, is_compiled=True
        )
        last = point
        point, is_solved = problem.search(point, newton.step[0])
        is_far = -point.value > FAR_DECREASE * value
        if is_solved or point is last or (is_far and last.value - point.value < -ROUGH_GAIN * point.value):
            break
    # Round-off in the complement is relative to the diagonal of A, by which its factor must be judged.
    free = np.flatnonzero(point.signs[others])
    diagonal = problem.A.diagonal()[free]
    factor = cholesky(matrix[np.ix_(free, free)], diagonal=diagonal), diagonal
    return Solution(point.x[None] - coef, -point.value, is_solved and newton.solved, factor)

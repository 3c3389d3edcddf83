"""Newton's method for a small two-class problem, w ← w − H⁻¹·g, with as little Python as will do.

The constructor iterates, and `advance` reports the values. A step that does not lower the objective is
halved. Under a smooth penalty, a step d gets Chebyshev's correction −½·H⁻¹·∇³f[d, d]. The method gives up if
factoring fails, or after MOST_EVALUATIONS. Its certificate is that of `certificates/decrement.py`.
"""

import math
import sys
from dataclasses import dataclass

import numpy as np

from fastlogreg.deferred import lapack
from fastlogreg.objective.memory_loss import MemoryLoss
from fastlogreg.objective.penalised_loss import Point
from fastlogreg.objective.signed_rows import SignedRows
from fastlogreg.solvers.certificates.bound import move_bound
from fastlogreg.solvers.certificates.decrement import decrement_certificate
from fastlogreg.solvers.methods.protocol import Assessment, Run, Start, Task
from fastlogreg.solvers.subproblem.cholesky import solve_factored
from fastlogreg.solvers.subproblem.explicit import Solution, solve_explicitly
from fastlogreg.solvers.tolerance import ROUND_OFF

# A fit that needs more evaluations than this has nearly separated rows, which need a line search.
MOST_EVALUATIONS = 12
# The size of a step is twice its predicted decrease, over the objective. A step of this size is the final
# one, which is not evaluated. Convergence is quadratic, so it leaves far less than round-off.
FINAL_SIZE = 1e-11
# After a step of this size, the next is likely to be the final one.
NEARLY_FINAL_SIZE = 1e-4
# The last Hessian then serves again, if the step moved no margin further than this.
SHORT_MOVE = 0.3
LONGEST_FIRST_STEP = 4.0


@dataclass(frozen=True)
class PlainNewton:
    def begin(self, task: Task, start: Start) -> "PlainNewtonRun":
        return PlainNewtonRun(task, start)


class PlainNewtonRun(Run):
    """It hands its steps over when it is first asked to advance."""

    def __init__(self, task: Task, start: Start) -> None:
        self.objective = loss, penalty = task.objective
        assert isinstance(loss, MemoryLoss) and not isinstance(start, Point)
        self.name = "newton" if penalty.is_smooth else "cd"
        self.rows = SignedRows(loss)
        self.final_size = min(FINAL_SIZE, task.stop.required_gap(1.0))
        self.coef = self.last_coef = task.objective.null_model() if start is None else start
        self.values: list[float] = []
        self.n_passes = 0  # that the loss's meter has yet to count, so that the history shares them out
        self.assessment = Assessment()  # of the last coefficients
        # Bounds and offsets can give the null model's rows different margins.
        is_at_null_model = (
            start is None and not loss.target.offsets.size and not np.count_nonzero(self.coef[0, :-1])
        )
        if not self.rows.has_fractions:
            with np.errstate(all="ignore"):
                self.take_steps(task.stop.max_iter, is_at_null_model)
        self.value = self.values.pop(0) if self.values else task.objective.evaluate(self.coef).value
        if not self.values:
            self.count_passes()

    def take_steps(self, most_steps: int, is_at_null_model: bool) -> None:
        """Fill `values`, and leave `last_coef` at the last of them."""
        penalty = self.objective.penalty
        coef = self.coef
        solution = None
        ceiling = sys.float_info.max
        for _ in range(MOST_EVALUATIONS):
            value, gradient = self.evaluate(coef)
            if not value <= ceiling:
                coef = (coef + self.last_coef) / 2
                solution = None
                continue
            ceiling = value * (1 + ROUND_OFF)
            previous_coef = self.last_coef
            self.last_coef = coef
            self.values.append(value)
            if solution and self.certify_by_last_factor(solution, previous_coef, gradient):
                return
            is_uniform = is_at_null_model and not len(self.rows.weights)
            solution = self.solve(
                self.rows.uniform_hessian() if is_uniform else self.rows.hessian(), gradient
            )
            if solution is None:
                return
            if 2 * solution.decrease <= self.final_size * value or len(self.values) > most_steps:
                self.certify(solution, coef, 1.0)
                return
            coef = penalty.clip(coef + (self.lengthened if is_at_null_model else self.corrected)(solution))
            is_at_null_model = False

    def evaluate(self, coef: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the objective, and the gradient of its smooth part."""
        penalty = self.objective.penalty
        self.n_passes += 1
        w = coef[0]
        value, gradient = self.rows.evaluate(w)
        ridge_gradient = penalty.l2 * w
        gradient += ridge_gradient
        value += float(ridge_gradient.dot(w)) / 2
        return value if penalty.is_smooth else value + float(penalty.l1.dot(np.abs(w))), gradient

    def solve(self, matrix: np.ndarray, gradient: np.ndarray) -> Solution | None:
        """Return the Newton step from `last_coef`, or None if the loss's Hessian is singular."""
        loss, penalty = self.objective
        self.n_passes += 1
        diagonal = matrix.ravel()[:: len(matrix) + 1]
        self.loss_diagonal = diagonal.copy()
        diagonal += penalty.l2
        if not loss.has_intercept:  # its column is zero
            diagonal[-1] = 1
        if not penalty.is_smooth:
            if not diagonal.all():
                return None
            return solve_explicitly(matrix, gradient[None], self.last_coef, penalty, is_compiled=False)
        factor, step, has_failed = lapack.dposv(matrix, gradient, 1)
        decrease = float(step.dot(gradient)) / 2
        return None if has_failed else Solution(-step[None], decrease, True, (factor, diagonal))

    def lengthened(self, solution: Solution) -> np.ndarray:
        """Return a longer step from the null model, where Newton's is a least-squares fit.

        For two Gaussian classes of equal weight, the optimum is 1 / (1 − R²) times as far: that is linear
        discriminant analysis. The step falls less short as the classes become less balanced.
        """
        failures, successes = self.objective.loss.class_totals.tolist()
        total = failures + successes
        r_squared = 2 * solution.decrease / total
        balance = 4 * (failures / total) * (successes / total)
        return solution.step / max(1 - balance * r_squared, 1 / LONGEST_FIRST_STEP)

    def corrected(self, solution: Solution) -> np.ndarray:
        """Return Chebyshev's step, which adds the third derivative to Newton's and converges cubically."""
        if not (solution.factor and self.objective.penalty.is_smooth):
            return solution.step
        return solution.step - solve_factored(solution.factor[0], self.rows.bend(solution.step[0]))

    def certify_by_last_factor(self, last: Solution, last_coef: np.ndarray, gradient: np.ndarray) -> bool:
        """Try the last Hessian, divided by e for each unit of log-odds that rows may have moved."""
        loss, penalty = self.objective
        value = self.values[-1]
        if not (last.factor and penalty.is_smooth and 2 * last.decrease <= NEARLY_FINAL_SIZE * value):
            return False
        move = move_bound(loss, self.last_coef - last_coef)
        if not move <= SHORT_MOVE:
            return False
        scale = math.exp(-move)
        step = solve_factored(last.factor[0], gradient) / -scale
        decrease = -float(step.dot(gradient)) / 2
        if not 2 * decrease <= self.final_size * value:
            return False
        self.certify(Solution(step[None], decrease, True, last.factor), last_coef, scale)
        return True

    def certify(self, solution: Solution, curvature_coef: np.ndarray, scale: float) -> None:
        unsolved = 0.0 if solution.is_exact() else np.inf
        certificate = decrement_certificate(
            self.objective, self.last_coef, solution, unsolved, None, curvature_coef, scale
        )
        step = solution.step
        if certificate and scale < 1:
            # The curvature is at most e^SHORT_MOVE < 2 times the last Hessian, whose step thus descends.
            step = scale * step
            certificate = certificate._replace(step=step)
        self.assessment = Assessment(2 * solution.decrease, step, certificate)
        self.saturated = self.rows.is_saturated()
        self.objective.loss.note_diagonal(None, self.loss_diagonal)

    def count_passes(self) -> None:
        self.objective.loss.meter.entries += self.n_passes * self.objective.loss.n_entries
        self.n_passes = 0

    def assess(self, allowed_gap: float, is_last: bool) -> Assessment:
        return Assessment() if self.values else self.assessment

    def advance(self, most_iterations: int) -> list[float]:
        self.count_passes()
        values = self.values
        self.values = []
        self.exhausted = not values
        self.coef = self.last_coef
        self.value = values[-1] if values else self.value
        self.stagnant = self.assessment.estimated_gap <= self.final_size * self.value
        return values

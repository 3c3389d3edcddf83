"""Preconditioned L-BFGS for a smooth objective: d = −B·g, at one pass a step.

B is the preconditioner, scaled to the last step's curvature and corrected by `subproblem/lbfgs_memory.py`.
The method has no certificate. It gives way to the next once the gradient is small enough for that one's.
So it may work on `Loss.rough`.
"""

from dataclasses import dataclass

import numpy as np

from fastlogreg.objective.penalised_loss import Objective, smooth_gradient
from fastlogreg.objective.vectors import inner
from fastlogreg.solvers.certificates.penalty_gap import penalty_gap
from fastlogreg.solvers.methods.line_search import LineSearchRun
from fastlogreg.solvers.methods.protocol import Assessment, Start, Task
from fastlogreg.solvers.subproblem.lbfgs_memory import LbfgsMemory
from fastlogreg.solvers.subproblem.preconditioner import Preconditioner

# Curvature changes too fast in the first steps to be worth the preconditioner's blocks.
DIAGONAL_STEPS = 3
# With the blocks, a fit usually takes about this many more steps.
STEPS_WITH_BLOCKS = 12
# A decrease of this fraction of the allowed gap shows a ridge too weak for the gradient alone to certify.
NEGLIGIBLE_DECREASE = 1e-4
# The round-off in the value of `Loss.rough`, as a fraction of it.
ROUGH_NOISE = 1e-8


@dataclass(frozen=True)
class Lbfgs:
    most_steps: int
    most_cuts: float = np.inf

    def begin(self, task: Task, start: Start) -> "LbfgsRun":
        return LbfgsRun(self, task, start)


class LbfgsRun(LineSearchRun):
    name = "newton"
    steep_derivative = 0.9  # as in Wolfe's condition, since the memory makes up for a step that falls short

    def __init__(self, method: Lbfgs, task: Task, start: Start) -> None:
        loss, penalty = task.objective
        rough = loss.rough
        super().__init__(task._replace(objective=Objective(rough, penalty)), start, method.most_cuts)
        self.is_rough = rough is not loss
        self.noise = ROUGH_NOISE * self.value if self.is_rough else 0.0
        self.most_steps = method.most_steps
        self.preconditioner = Preconditioner(task.objective)
        self.memory = LbfgsMemory()
        self.last: tuple[np.ndarray, np.ndarray] | None = None  # coefficients and gradient
        self.n_steps = 0
        self.has_blocks = False
        self.gradient_gaps: list[float] = []  # what the gradient alone could certify, at each step

    def handed_over(self) -> Start:
        return self.coef if self.is_rough else self.point

    def recover(self) -> bool:
        return False

    def needs_blocks(self, allowed_gap: float) -> bool:
        """Return whether to build them now. Dear ones must save steps, at the recent rate of convergence."""
        if self.has_blocks or self.n_steps < DIAGONAL_STEPS:
            return False
        cost = self.preconditioner.block_passes
        if cost <= STEPS_WITH_BLOCKS:
            return True
        earlier, now = self.gradient_gaps[-1 - DIAGONAL_STEPS], self.gradient_gaps[-1]
        rate = min(1, now / (earlier or 1)) ** (1 / DIAGONAL_STEPS)
        return now * rate ** (cost + STEPS_WITH_BLOCKS) > allowed_gap

    def assess(self, allowed_gap: float, is_last: bool) -> Assessment:
        point = self.point
        gradient = smooth_gradient(point, self.penalty)
        gradient_gap = 2 * penalty_gap(self.penalty, point.coef, point.loss.gradient, point.value)
        self.gradient_gaps.append(gradient_gap)
        if not self.n_steps or self.needs_blocks(allowed_gap):
            self.has_blocks = self.n_steps > 0
            self.preconditioner.discard_blocks()
            self.preconditioner.refresh(point, with_blocks=self.has_blocks)
            self.memory = LbfgsMemory()
        if self.last:
            self.memory.add(point.coef - self.last[0], gradient - self.last[1])
        self.last = point.coef, gradient
        self.n_steps += 1

        solve = self.preconditioner.apply
        if self.memory.pairs:
            move, change = self.memory.pairs[-1]
        else:
            move = solve(gradient)
            change = point.loss.hessian.rough_product(move) + self.penalty.l2 * move
        scale = inner(move, change) / (inner(change, solve(change)) or 1)
        self.step = self.memory.step(gradient, lambda vector: scale * solve(vector))

        decrease = -inner(self.step, gradient)
        is_certifiable = gradient_gap <= allowed_gap
        has_arrived = decrease <= allowed_gap * (1 if is_certifiable else NEGLIGIBLE_DECREASE)
        self.exhausted = has_arrived or self.n_steps > self.most_steps
        return Assessment()

    def advance(self, most_iterations: int) -> list[float]:
        return [] if self.exhausted else super().advance(most_iterations)

"""Truncated Newton: each step minimises the quadratic model only roughly, by Hessian products.

    d ≈ argmin gᵀd + ½·dᵀHd + P(w + d)

Preconditioned conjugate gradients solve the smooth part, as in Lin, Weng and Keerthi, "Trust Region Newton
Method for Large-Scale Logistic Regression" (2008). Under L1 or bounds, coordinate descent or FISTA first
finds the free set. The last step is solved until it gives the certificate of `certificates/linearised.py`.
"""

from dataclasses import dataclass, replace

import numpy as np

from fastlogreg.solvers.certificates.bound import Certificate
from fastlogreg.solvers.certificates.linearised import LinearisedBound
from fastlogreg.solvers.methods.line_search import LineSearchRun, cancellation_noise
from fastlogreg.solvers.methods.protocol import Assessment, Start, Task
from fastlogreg.solvers.subproblem.conjugate_gradients import conjugate_gradients
from fastlogreg.solvers.subproblem.preconditioner import Preconditioner
from fastlogreg.solvers.subproblem.proximal_sweeps import Enough, coordinate_descent, fista
from fastlogreg.solvers.subproblem.quadratic_model import QuadraticModel

# The most passes spent on one step.
MOST_PASSES_PER_STEP = 2000
# A solve ends when an iteration adds less than a fraction of the decrease. That forcing term lies between
# these.
LOOSEST_FORCING = 0.1
TIGHTEST_FORCING = 1e-3
# A step that gains more than this many allowed gaps is too long to be the last.
LAST_STEP_GAPS = 3000
# The fractions of the allowed gap that the loss gap and the penalty gap may take.
LOSS_GAP_BUDGET = 0.1
PENALTY_GAP_BUDGET = 0.7
# A decrease of this fraction of the allowed gap, with no certificate, shows a ridge too weak to give one.
NEGLIGIBLE_DECREASE = 1e-3
# Conjugate gradients cannot go on from gains below this fraction of the objective.
LEAST_GAIN = 1e-34
# They pause to let coefficients enter the free set when their gains have fallen to this fraction of the
# first.
FREE_SET_SOLVED = 1e-3
FIRST_SWEEPS = 2
# Steps use rough products while trace(H) / ridge, for each class, is below this.
ROUGH_CONDITION = 1e6
# Correcting the exact columns disturbs the others, so the two are solved in turn, up to this many times.
MOST_CORRECTIONS = 10


@dataclass(frozen=True)
class NewtonCG:
    by_columns: bool = False  # whether sweeps are coordinate descent, and not FISTA
    # It gives up after this many passes or steps, for a method with a Hessian to take over.
    most_passes: float = np.inf
    most_steps: float = np.inf
    most_cuts: float = np.inf

    def begin(self, task: Task, start: Start) -> "NewtonCGRun":
        return NewtonCGRun(self, task, start)


class NewtonCGRun(LineSearchRun):
    def __init__(self, method: NewtonCG, task: Task, start: Start) -> None:
        super().__init__(task, start, method.most_cuts)
        self.method = method
        self.name = "cd" if method.by_columns else "newton"
        self.preconditioner = Preconditioner(self.objective)
        self.step_budget = int(min(MOST_PASSES_PER_STEP, method.most_passes))
        self.n_steps = 0
        self.n_passes = 0
        self.value_at_recovery = np.inf

    def recover(self) -> bool:
        """Rebuild the preconditioner, unless that was tried at this point or a Hessian can take over."""
        if self.method.most_steps < np.inf or not self.value < self.value_at_recovery:
            return False
        self.value_at_recovery = self.value
        return self.preconditioner.discard_blocks()

    def assess(self, allowed_gap: float, is_last: bool) -> Assessment:
        point = self.point
        if self.certified:  # the gradient alone may show that no step is needed
            bound = LinearisedBound(self.objective, point, None)
            if bound.penalty_gap(point.coef, point.loss.gradient) <= allowed_gap:
                certificate = bound.certify(QuadraticModel(self.penalty, point))
                if certificate and certificate.gap <= allowed_gap:
                    self.step = np.zeros_like(point.coef)
                    return Assessment(certificate.gap, None, certificate)

        self.preconditioner.refresh(point)
        model = QuadraticModel(self.penalty, point, self.allows_rough_products())
        decrease = self.solve_roughly(model, allowed_gap)
        certificate = None
        if self.certified and decrease <= LAST_STEP_GAPS * allowed_gap:
            model.make_exact()
            certificate = self.solve_for_certificate(model, decrease, allowed_gap)
            decrease = abs(model.decrease())
        self.point = model.point  # whose gradient may have been made more accurate
        self.step = model.step()
        self.n_steps += 1
        self.n_passes += model.n_passes
        self.exhausted |= self.n_passes > self.method.most_passes or self.n_steps > self.method.most_steps
        return Assessment(decrease, self.step, certificate)

    def allows_rough_products(self) -> bool:
        """Return whether the loss has them, and the ridge is well above their error."""
        if self.loss.rough is self.loss or not self.penalty.l2[:-1].all():
            return False
        condition_bound = (self.preconditioner.moments.diagonal @ self.penalty.inverse_l2).max()
        return bool(condition_bound <= ROUGH_CONDITION)

    def sweep(self, model: QuadraticModel, most_sweeps: int, enough: Enough = lambda gain: False) -> None:
        method = coordinate_descent if self.method.by_columns else fista
        method(model, self.preconditioner.moments, most_sweeps, enough)

    def solve_roughly(self, model: QuadraticModel, allowed_gap: float) -> float:
        """Minimise the model as closely as it is worth trusting, and return its decrease."""
        gains: list[float] = []

        def enough(gain: float) -> bool:
            gains.append(max(gain, 0))
            total = sum(gains)
            # One small gain may be a lull, unless it comes from a sweep or straight after a large first one.
            recent = gain if self.method.by_columns or len(gains) == 2 else max(gains[-2:])
            forcing = np.clip(np.sqrt(total / (self.value or 1)), TIGHTEST_FORCING, LOOSEST_FORCING)
            return recent <= max(forcing * total, allowed_gap / 10) or model.n_passes > self.step_budget

        def record(gain: float) -> bool:
            gains.append(gain)
            return False

        # Dense columns are correlated, and need the preconditioner's blocks from the start.
        if self.method.by_columns or (self.loss.is_sparse and not self.penalty.is_smooth):
            self.sweep(model, self.step_budget, enough)
            return sum(gains)
        n_sweeps = 0 if self.penalty.is_smooth else FIRST_SWEEPS
        while model.n_passes <= self.step_budget:
            before = model.decrease() if gains else 0.0
            if n_sweeps:
                self.sweep(model, n_sweeps, record)
            if conjugate_gradients(model, self.preconditioner, lambda x, gradient, gain: enough(gain)):
                break
            if model.decrease() - before <= LOOSEST_FORCING * before:
                break
            n_sweeps *= 2
        return model.decrease()

    def solve_for_certificate(
        self, model: QuadraticModel, decrease: float, allowed_gap: float
    ) -> Certificate | None:
        bound = LinearisedBound(self.objective, self.point, self.preconditioner.moments)
        if len(bound.heavy):
            self.noise = cancellation_noise(
                self.coef, self.preconditioner.moments.diagonal, self.loss.mean_weight
            )
        # Separated rows leave no certificate, but the driver must not judge them by a rough solve's estimate.
        may_be_separated = (
            self.saturated and len(self.penalty.unpenalised_features) and decrease <= allowed_gap
        )
        if not (may_be_separated or bound.loss_gap(model) <= LOSS_GAP_BUDGET * allowed_gap):
            return None
        if len(bound.heavy):  # correcting them first keeps their round-off out of the solve
            bound.certify(model)
        for _ in range(MOST_CORRECTIONS if len(bound.heavy) else 1):
            self.solve_closely(model, bound, allowed_gap)
            certificate = bound.certify(model)
            if certificate and certificate.gap <= allowed_gap:
                return certificate
            is_too_long = model.decrease() > LAST_STEP_GAPS * allowed_gap
            if may_be_separated or is_too_long or model.n_passes > self.step_budget:
                break
        if self.penalty.is_smooth and abs(model.decrease()) <= NEGLIGIBLE_DECREASE * allowed_gap:
            self.exhausted = self.method.most_steps < np.inf
        return certificate

    def solve_closely(self, model: QuadraticModel, bound: LinearisedBound, allowed_gap: float) -> None:
        """Minimise the model until the penalty gap at its solution is small enough."""
        model.penalty = penalty = self.penalty  # an earlier call may have changed it
        gains: list[float] = []

        def is_solved(x: np.ndarray, gradient: np.ndarray) -> bool:
            return (
                bound.penalty_gap(x, gradient) <= PENALTY_GAP_BUDGET * allowed_gap
                or model.n_passes > self.step_budget
            )

        def free_set_is_solved(x: np.ndarray, gradient: np.ndarray, gain: float) -> bool:
            gains.append(gain)
            if not penalty.is_smooth and max(gains[-2:]) < FREE_SET_SOLVED * gains[0]:
                lower, upper = penalty.orthant(x)
                if model.penalty.min_norm_subgradient(x, gradient)[(x <= lower) | (x >= upper)].any():
                    return True
            return gain < LEAST_GAIN * self.value or is_solved(x, gradient)

        if penalty.is_smooth and len(bound.inexact_unpenalised):
            self.solve_to_round_off(model, bound)
        if penalty.is_smooth:
            if bound.round_offs_left(model.x, model.gradient) <= 1 and not is_solved(model.x, model.gradient):
                conjugate_gradients(model, self.preconditioner, free_set_is_solved)
            return
        # A gradient beyond its L1 limit is costly and one just within is cheap, so the solve aims just
        # within.
        slack = 0.5 * allowed_gap / max((np.abs(model.x) @ penalty.l1).sum(), 100 * allowed_gap)
        model.penalty = replace(penalty, l1=np.where(penalty.l2 == 0, penalty.l1 * (1 - slack), penalty.l1))
        n_sweeps = FIRST_SWEEPS
        while not is_solved(model.x, model.gradient) and model.decrease() <= LAST_STEP_GAPS * allowed_gap:
            gains.clear()
            kept_signs = conjugate_gradients(model, self.preconditioner, free_set_is_solved)
            if is_solved(model.x, model.gradient):
                return
            n_sweeps = FIRST_SWEEPS if kept_signs else 3 * n_sweeps
            self.sweep(model, min(n_sweeps, self.step_budget - model.n_passes + 1))

    def solve_to_round_off(self, model: QuadraticModel, bound: LinearisedBound) -> None:
        """Run conjugate gradients until the unpenalised columns' gradients are round-off.

        If columns are exactly collinear and their round-off is larger than that, the iterates diverge along
        them. That shows as a decrease beyond the whole objective, and the closest iterate is then restored.
        """
        closest = bound.round_offs_left(model.x, model.gradient), model.x, model.gradient
        total_gain = 0.0

        def finished(x: np.ndarray, gradient: np.ndarray, gain: float) -> bool:
            nonlocal closest, total_gain
            total_gain += gain
            if (left := bound.round_offs_left(x, gradient)) < closest[0]:
                closest = left, x.copy("K"), gradient.copy("K")
            return left <= 1 or total_gain > self.value or model.n_passes > self.step_budget

        if closest[0] > 1:
            conjugate_gradients(model, self.preconditioner, finished)
        if total_gain > self.value:
            model.move_to(*closest[1:])
            bound.allow_for_collinear_columns()

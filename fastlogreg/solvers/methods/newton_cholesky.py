"""Newton's method with the Hessian as a matrix, exact or subsampled.

At w, with gradient g and Hessian H of the loss, the step is

    d = argmin gᵀd + ½·dᵀHd + P(w + d),

followed by a line search. With an L1 penalty or bounds this is the proximal Newton method of Lee, Sun and
Saunders, "Proximal Newton-Type Methods for Minimizing Composite Functions" (2014).

The method turns to a dearer Hessian only when a cheaper one fails: from a sample to all the rows, and from a
damped factor to a refined one. Its certificates are those of `certificates/decrement.py`. A factor of many
levels is eliminated first, as in `subproblem/schur.py`, if the plan says so.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from fastlogreg.objective.accurate_gradient import accurate_gradient, summing_to_zero
from fastlogreg.objective.penalised_loss import Point, smooth_gradient
from fastlogreg.solvers.certificates.bound import SELF_CONCORDANCE_RADIUS, Certificate, move_bound
from fastlogreg.solvers.certificates.decrement import decrement_certificate, unsolved_gap
from fastlogreg.solvers.methods.line_search import LineSearchRun, cancellation_noise
from fastlogreg.solvers.methods.protocol import Assessment, Start, Task
from fastlogreg.solvers.methods.sampled_hessian import SampledHessian
from fastlogreg.solvers.subproblem.explicit import Solution
from fastlogreg.solvers.subproblem.newton_system import (
    EliminatedSystem,
    NewtonSystem,
    SweptSystem,
    SystemKind,
    WholeSystem,
)
from fastlogreg.solvers.tolerance import ROUND_OFF

# A Hessian is reused if the next gap is forecast to be this many times smaller than it need be.
FORECAST_MARGIN = 10
# A certifying sample is this many times larger than should just do, and is never very small.
SAMPLE_MARGIN = 1.5
SAMPLE_TERMS_PER_COEFFICIENT = 100
# After a sample has failed to certify, the next is this many times larger.
SAMPLE_GROWTH = 16
# Once the estimated gap is this fraction of the allowed one, more steps would not shrink that sample.
FAR_WITHIN = 1e-4
# Newton's method converges in fewer steps than this, unless damping is holding it back.
SLOW_AFTER = 10
# A coefficient whose step moves no margin further than this has settled.
SETTLED_MOVE = 1e-8


@dataclass(frozen=True)
class NewtonCholesky:
    n_terms: float = np.inf  # in the sample that chooses steps
    system: SystemKind = WholeSystem
    reuse: bool = False  # whether the exact Hessian is dear enough to serve the last point too
    certify_from_sample: bool = True  # which leaves no dual point for a working set
    most_cuts: float = np.inf

    def begin(self, task: Task, start: Start) -> "NewtonCholeskyRun":
        return NewtonCholeskyRun(self, task, start)


class KeptHessian(NamedTuple):
    """An exact Hessian that is forecast to certify the next point."""

    point: Point
    system: NewtonSystem


class NewtonCholeskyRun(LineSearchRun):
    def __init__(self, method: NewtonCholesky, task: Task, start: Start) -> None:
        self.with_matrix = not task.objective.loss.in_memory
        super().__init__(task, start, method.most_cuts)
        self.method = method
        self.by_coordinates = method.system is SweptSystem or not self.penalty.is_smooth
        self.name = "cd" if self.by_coordinates else "newton"
        self.sample = None
        if method.n_terms < np.inf:
            self.sample = SampledHessian(self.objective, method.system, method.n_terms, self.by_coordinates)
        self.sample_margin = SAMPLE_MARGIN
        self.kept: KeptHessian | None = None
        self.used_kept = False  # for the last step
        self.is_precise = False  # whether factors are refined
        self.last_gap = 0.0
        self.n_assessments = 0

    def recover(self) -> bool:
        if self.sample or self.used_kept:
            self.sample = None
            return True
        was_precise = self.is_precise
        self.is_precise = self.certified
        return self.is_precise and not was_precise

    def assess(self, allowed_gap: float, is_last: bool) -> Assessment:
        self.n_assessments += 1
        self.with_matrix = not self.loss.in_memory
        self.used_kept = False
        gradient = smooth_gradient(self.point, self.penalty)
        assessment = None
        if self.sample:
            assessment = self.from_sample(self.sample, gradient, allowed_gap, is_last)
        elif self.kept:
            assessment = self.from_kept(self.kept, gradient, allowed_gap, is_last)
        self.kept = None
        if assessment is None:
            self.sample = None
            assessment = self.from_all_rows(gradient, allowed_gap)
        assert assessment.step is not None
        self.step = assessment.step
        if assessment.estimated_gap <= ROUND_OFF * self.value and not assessment.certificate:
            # Only a tail is left, and round-off in the settled coefficients would hide its derivative.
            self.step = np.where(np.abs(self.step) * self.loss.column_bounds > SETTLED_MOVE, self.step, 0)
        return assessment

    def unsolved(self, system: NewtonSystem, gradient: np.ndarray, solution: Solution) -> float:
        return unsolved_gap(
            self.penalty, self.coef, self.value, gradient, system.product, system.diagonal, solution
        )

    def certify(
        self, solution: Solution, unsolved: float, curvature_coef: np.ndarray | None, scale: float = 1.0
    ) -> Certificate | None:
        hessian = self.point.loss.hessian
        return decrement_certificate(
            self.objective, self.coef, solution, unsolved, hessian, curvature_coef, scale
        )

    def from_all_rows(self, gradient: np.ndarray, allowed_gap: float) -> Assessment:
        system = self.method.system(self.objective, self.point)
        if self.saturated and self.loss.n_outputs > 1:
            self.move_to(self.point.with_gradient(summing_to_zero(self.point.loss.gradient, system.diagonal)))
            gradient = smooth_gradient(self.point, self.penalty)
        solution = system.solve(gradient, self.coef)
        gap = 2 * solution.decrease
        unsolved = 0.0
        if self.certified and (gap <= allowed_gap or self.is_precise or self.n_assessments > SLOW_AFTER):
            unsolved = self.unsolved(system, gradient, solution)
            # What a damped solve leaves matters if it spoils the certificate, or is most of the gap.
            tolerated = allowed_gap - gap if gap <= allowed_gap else gap
            if unsolved > (0 if self.is_precise else tolerated) and (precise := self.solve_precisely(system)):
                solution = precise
                unsolved = 0.0 if solution.solved else np.inf
                gap = 2 * solution.decrease
        certificate = None
        if self.certified and gap <= allowed_gap:
            certificate = self.certify(solution, unsolved, self.coef)
        elif self.method.reuse and not self.is_precise and self.will_certify_next(solution, allowed_gap):
            self.kept = KeptHessian(self.point, system)
            self.with_matrix = False
        self.last_gap = gap
        return Assessment(gap, solution.step, certificate)

    def solve_precisely(self, system: NewtonSystem) -> Solution | None:
        """Solve for the step where the system's own factor cannot be believed.

        If the system has no way to, the next step gets one more chance, and then the method gives up.
        """
        was_precise = self.is_precise
        self.is_precise = True
        self.noise = cancellation_noise(self.coef, system.diagonal, self.loss.mean_weight)
        features = system.dense_features
        columns = slice(None) if features is None else np.append(features, -1)
        gradient = self.point.loss.gradient.copy("K")
        gradient[:, columns] = self.loss.total(partial(accurate_gradient, self.coef, features))
        self.move_to(self.point.with_gradient(summing_to_zero(gradient, system.diagonal)))
        solution = system.solve_precisely(self.point)
        self.exhausted |= solution is None and was_precise
        return solution

    def will_certify_next(self, solution: Solution, allowed_gap: float) -> bool:
        """Forecast the next gap by quadratic convergence; warily out of core, where a miss costs a pass."""
        gap = 2 * solution.decrease
        if not (self.loss.in_memory or move_bound(self.loss, solution.step) <= SELF_CONCORDANCE_RADIUS):
            return False
        if 0 < gap < self.last_gap:
            return FORECAST_MARGIN * gap * (gap / self.last_gap) ** 2 <= allowed_gap
        return self.loss.in_memory and FORECAST_MARGIN * gap * gap <= allowed_gap * self.value

    def from_kept(
        self, kept: KeptHessian, gradient: np.ndarray, allowed_gap: float, is_last: bool
    ) -> Assessment | None:
        """Certify with the last Hessian, divided by e for each unit of log-odds that rows have moved."""
        change = self.coef - kept.point.coef
        move = (
            kept.point.loss.hessian.largest_move(change)
            if self.loss.in_memory
            else move_bound(self.loss, change)
        )
        if not move <= SELF_CONCORDANCE_RADIUS:
            return None
        scale = np.exp(-move)
        lower_bound = kept.system.scaled(scale)
        solution = lower_bound.solve(gradient, self.coef)
        gap = 2 * solution.decrease
        if gap <= allowed_gap and not self.certified:
            return Assessment(gap, solution.step)
        if gap <= allowed_gap:
            certificate = self.certify(
                solution, self.unsolved(lower_bound, gradient, solution), kept.point.coef, scale
            )
            return (
                Assessment(gap, solution.step, certificate)
                if certificate and certificate.gap <= allowed_gap
                else None
            )
        if self.loss.in_memory or is_last:
            return None
        self.used_kept = True  # out of core, a new Hessian would cost a pass of its own
        return Assessment(gap, kept.system.solve(gradient, self.coef).step)

    def terms_to_certify(self, sample: SampledHessian, step: np.ndarray, closeness: float) -> float:
        """Return the size of a certifying sample, where the gap is `closeness` times the allowed one.

        A fraction r of the rows gives 1 / r times the gap and 1 / r times the step. So the gap asks for
        r ≥ closeness, and the step for r ≥ its move / the radius.
        """
        loss = self.loss
        n_rows = loss.n_rows * loss.n_outputs
        for_gap = n_rows * closeness * self.sample_margin
        for_step = n_rows * move_bound(loss, step) / SELF_CONCORDANCE_RADIUS * self.sample_margin
        # `move_bound` overstates the move, so at first it gets no more terms than chose the step.
        least = min(max(for_step, SAMPLE_TERMS_PER_COEFFICIENT * loss.n_coefficients), sample.n_terms)
        growth = self.sample_margin / SAMPLE_MARGIN  # 1, until a sample has failed
        return max(for_gap, least * growth)

    def from_sample(
        self, sample: SampledHessian, gradient: np.ndarray, allowed_gap: float, is_last: bool
    ) -> Assessment | None:
        """Step by a sample, and certify by another that is not reweighted. None calls for all the rows."""
        loss = self.loss
        step, gap = sample.step(self.point, gradient, allowed_gap)
        # A sample of nested factors can miss the few rows that tell them apart, and then steps far astray.
        is_suspect = self.n_assessments > SLOW_AFTER or self.method.system is EliminatedSystem
        if self.certified and is_suspect and sample.system.is_singular():
            return None
        if not (self.certified and gap <= allowed_gap):
            return Assessment(gap, step)
        # A sample's certificate has no final step, which a fit to round-off should not go without.
        if not self.method.certify_from_sample or allowed_gap <= ROUND_OFF * self.value:
            return None

        closeness = gap / (allowed_gap or 1)
        n_terms = self.terms_to_certify(sample, step, closeness)
        one_more_step = sample.n_terms + loss.pass_cost / loss.term_cost / 2
        if min(n_terms, loss.n_terms) > one_more_step and closeness > FAR_WITHIN and not is_last:
            return Assessment(gap, step)
        if n_terms > loss.n_terms / 2:
            return None
        lower_bound = self.method.system(self.objective, self.point, n_terms, lower_bound=True)
        solution = lower_bound.solve(gradient, self.coef)
        certificate = self.certify(solution, self.unsolved(lower_bound, gradient, solution), None)
        # What a damped solve leaves is not the sample's fault, and shrinks with the next step.
        if not (certificate and 2 * solution.decrease <= allowed_gap and closeness > FAR_WITHIN):
            self.sample_margin *= SAMPLE_GROWTH
        if is_last and not (certificate and certificate.gap <= allowed_gap):
            return None
        return Assessment(gap, step, certificate)

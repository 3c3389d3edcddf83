"""Dual coordinate ascent on sparse rows. `dual_state.py` has the update; this file runs its epochs.

One iteration is a group of epochs, after which the objective is evaluated. A weak penalty leaves small groups
of columns creeping along the loss's tails for thousands of epochs. So epochs run in rounds, and between
rounds Newton's method minimises over the columns that lag most. The certificate is that of
`certificates/dual_point.py`.
"""

from dataclasses import dataclass

import numpy as np

from fastlogreg.kernels.arguments import LEAST_CURVATURE
from fastlogreg.objective.memory_loss import MemoryLoss
from fastlogreg.objective.penalised_loss import Objective, null_loss
from fastlogreg.solvers.certificates.bound import Certificate
from fastlogreg.solvers.certificates.dual_point import dual_certificate
from fastlogreg.solvers.certificates.exact_columns import MOST_HEAVY_COEFFICIENTS, heaviest
from fastlogreg.solvers.certificates.penalty_gap import feasible_gap, feasible_scale, gradient_if_optimal
from fastlogreg.solvers.methods.dual_state import DualState, Estimates
from fastlogreg.solvers.methods.protocol import Assessment, Run, Start, Task, first_point
from fastlogreg.solvers.tolerance import Stop

# Momentum needs this long to build up.
EPOCHS_PER_ROUND = 50
# The method gives up after two rounds that together leave more than this fraction of the gap.
SLOW_PROGRESS = 0.5
# Between rounds, Newton's method works on few enough coefficients to have a Hessian, for a few steps.
LAGGING_COEFFICIENTS = 500
LAGGING_STEPS = 20
# It follows a tail until that holds this fraction of the allowed gap, which is about what a certificate
# needs.
TAIL_FRACTION = 1e-5
# The certificate solves exactly for columns with this many times the intercept's curvature.
HEAVY_COLUMN = 1.5
# A gap below this, for each unit of weight, is lost in the certificate's round-off.
FINEST_GAP = 1e-12
# A certificate that misses by this factor has found something that the epochs do not see.
FAR_SHORT = 10
# Newton's method is quicker if, after FIRST_EPOCHS, most proximal weights are WEAK_PENALTY times the penalty.
FIRST_EPOCHS = 5
WEAK_PENALTY = 100


@dataclass(frozen=True)
class DualAscent:
    epochs_per_iteration: int  # at first; later, an iteration adds half to the epochs so far
    most_epochs: float = np.inf
    certifiable: bool = True  # if not, it gives way to the next method when it seems to have arrived
    n_copies: int = 1  # of the coefficients, one for each thread

    def begin(self, task: Task, start: Start) -> "DualAscentRun":
        return DualAscentRun(self, task, start)


class DualAscentRun(Run):
    """`coef` is the best iterate that has been evaluated, since epochs do not always descend."""

    name = "cd"

    def __init__(self, method: DualAscent, task: Task, start: Start) -> None:
        loss = task.objective.loss
        assert isinstance(loss, MemoryLoss)
        self.method = method
        self.task = task
        self.loss = loss
        self.penalty = task.objective.penalty
        self.certifies = task.stop.certified and method.certifiable and bool(loss.class_totals.all())
        self.finest_gap = FINEST_GAP * loss.class_totals.sum()
        self.assessment = Assessment()
        self.n_epochs = 0
        self.round_gaps: list[float] = []  # estimated, at the end of each round
        self.last_certified_gap = np.inf
        self.optimism = 1.0  # by which the last certificate exceeded its forecast

        point = None
        if start is None and not loss.target.offsets.size:
            self.coef = task.objective.null_model()
            self.value = null_loss(loss)
        else:
            point = first_point(task.objective, start)
            self.coef = point.coef
            self.value = point.value
        self.state = DualState(task.objective, point, method.n_copies)
        self.epochs_left = EPOCHS_PER_ROUND
        self.next_forecast = 0.0  # the number of epochs before which a certificate is not worth forecasting

    def assess(self, allowed_gap: float, is_last: bool) -> Assessment:
        return self.assessment

    def advance(self, most_iterations: int) -> list[float]:
        self.assessment = Assessment()
        if not self.epochs_left:
            self.begin_next_round()
        n_epochs = max(self.method.epochs_per_iteration, self.n_epochs // 2)
        for _ in range(min(n_epochs, self.epochs_left)):
            estimates = self.state.epoch()
            self.n_epochs += 1
            self.epochs_left -= 1
            if not np.isfinite(estimates.objective):
                self.exhausted = True
                return [self.value]
            if self.finish_if_close(estimates):
                return [self.value]
            if self.epochs_left == EPOCHS_PER_ROUND - FIRST_EPOCHS - 1 and self.has_weak_penalty():
                self.exhausted = True
            if self.exhausted or not self.epochs_left:
                break
        if not self.epochs_left:
            self.round_gaps.append(estimates.loss_gap + estimates.drift)
            is_slow = (
                len(self.round_gaps) > 2 and not self.round_gaps[-1] < SLOW_PROGRESS * self.round_gaps[-3]
            )
            self.exhausted |= is_slow or self.n_epochs > self.method.most_epochs
        value = self.task.objective.evaluate(self.state.coef).value
        if value < self.value:
            self.coef = self.state.coef.copy("K")
            self.value = value
        return [self.value]

    def has_weak_penalty(self) -> bool:
        state = self.state
        is_weak = state.proximal_weights > WEAK_PENALTY * (self.penalty.l2 + self.penalty.l1)
        return bool(2 * np.count_nonzero(is_weak) > np.count_nonzero(state.diagonal))

    def finish_if_close(self, estimates: Estimates) -> bool:
        """Adopt the last epoch with its assessment if it has met the tolerance, and return whether it has."""
        stop = self.task.stop
        allowed_gap = stop.target_gap(estimates.objective)
        if self.certifies and allowed_gap > self.finest_gap:
            return self.try_certificate(estimates.loss_gap, allowed_gap)
        if not estimates.loss_gap + estimates.drift <= max(allowed_gap, self.finest_gap):
            return False
        if stop.certified:
            self.exhausted = True
            return False
        self.coef = self.state.coef
        self.value = estimates.objective
        self.assessment = Assessment(0.0)
        return True

    def try_certificate(self, loss_gap: float, allowed_gap: float) -> bool:
        """Seek a certificate if a forecast of it, which needs no pass, is small enough."""
        state = self.state
        if not loss_gap <= allowed_gap or self.n_epochs < self.next_forecast:
            return False
        excess = state.diagonal[:-1] - HEAVY_COLUMN * state.total_curvature
        heavy = heaviest(excess, MOST_HEAVY_COEFFICIENTS // self.loss.n_outputs)
        exact = np.union1d(heavy, self.penalty.unpenalised_features)
        gradient = gradient_if_optimal(self.penalty, state.coef, state.gradient(), exact)
        gradient *= feasible_scale(self.penalty, gradient)
        forecast = loss_gap + feasible_gap(self.penalty, state.coef, gradient)
        del gradient  # with many classes it is large
        if not self.optimism * forecast <= allowed_gap:
            # A forecast costs as much as an epoch of few rows, and an epoch gains less than a factor of ten.
            # Threads that work on copies need more epochs for that.
            decades = np.log10(self.optimism * forecast / allowed_gap)
            self.next_forecast = self.n_epochs + decades * max(1, np.sqrt(self.method.n_copies / 2))
            return False

        coef, value, certificate = dual_certificate(
            self.task.objective, state.coef, state.probabilities, exact
        )
        gap = certificate.gap if certificate else np.inf
        shortfall = gap / self.task.stop.target_gap(value)
        if shortfall <= 1:
            self.adopt(coef, value, certificate)
            return True
        if not gap < self.last_certified_gap:  # it has met something that epochs do not mend
            self.exhausted = True
        elif shortfall > FAR_SHORT and len(exact):  # those columns are correlated, and lag
            self.optimism = 1.0
            self.epochs_left = 0
        else:
            self.optimism = 2 * shortfall * allowed_gap / (forecast + self.finest_gap)
        self.last_certified_gap = gap
        return False

    def adopt(self, coef: np.ndarray, value: float, certificate: Certificate | None) -> None:
        assert certificate
        self.coef = coef
        self.value = value
        self.assessment = Assessment(certificate.gap, None, certificate)

    def begin_next_round(self) -> None:
        """Minimise over the columns with the largest KKT violations, and restart the dual variables there."""
        state = self.state
        coef = state.coef
        violations = np.square(self.penalty.min_norm_subgradient(coef, state.gradient())).sum(axis=0)
        violations /= state.proximal_shape + LEAST_CURVATURE
        n_features = max(0, LAGGING_COEFFICIENTS // len(coef) - 1)  # the intercept counts too
        lagging = self.task.objective.restrict(heaviest(violations[:-1], n_features))
        del state, self.state  # with many classes it is large

        start = lagging.narrow(coef)
        coef -= lagging.widen(start)
        narrow_loss, narrow_penalty = lagging.objective
        assert isinstance(narrow_loss, MemoryLoss)
        given_the_rest = Objective(narrow_loss.offset_by(self.loss.log_odds(coef)), narrow_penalty)
        stop = Stop(TAIL_FRACTION * self.task.stop.relative_gap, LAGGING_STEPS, certified=False)
        coef += lagging.widen(self.task.solve_restricted(given_the_rest, start, stop).coef)
        self.state = DualState(
            self.task.objective, self.task.objective.first_point(coef), self.method.n_copies
        )
        self.epochs_left = EPOCHS_PER_ROUND
        self.next_forecast = 0.0

"""Fits along a rising sequence of C, each started from those before it."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fastlogreg.objective.interface import Loss
from fastlogreg.objective.memory_loss import MemoryLoss
from fastlogreg.objective.penalised_loss import Objective, null_loss
from fastlogreg.objective.penalty import Penalty
from fastlogreg.paths.batched_newton import BatchedNewton, Candidate
from fastlogreg.paths.grid import penalty_at
from fastlogreg.solvers.driver import certified_result, solve
from fastlogreg.solvers.methods.working_set import open_gradients
from fastlogreg.solvers.outcome import History, Result, Status
from fastlogreg.solvers.plan import Request, suits_batched_path, suits_screened_path
from fastlogreg.solvers.tolerance import Stop

# The most models that share a pass.
STRETCH = 12
# A screened stretch spans at most this ratio of C.
SCREENED_SPAN = 1.5

# C and the coefficients of up to two fits that came before.
Recent = list[tuple[float, np.ndarray]]


class Stage(NamedTuple):
    result: Result
    n_iterations: int
    loss_value: float | None = None  # at the result's coefficients, if that is known without a pass over X


class Path:
    """`unit` is the penalty at C = 1."""

    def __init__(self, loss: Loss, unit: Penalty, stop: Stop, request: Request) -> None:
        self.loss = loss
        self.unit = unit
        self.stop = stop
        self.request = request

    def follow(
        self, Cs: np.ndarray, guide: np.ndarray | None = None, start: np.ndarray | None = None
    ) -> Iterator[Stage]:
        """Fit at each of the rising `Cs`.

        `guide` is the path of similar rows, such as another fold's. Without one, the first fit begins at
        `start`.
        """
        start = start if guide is None else guide[0]
        loss = self.loss
        if np.count_nonzero(loss.class_totals) < 2:  # as in a fold that lacks a class
            value = null_loss(loss)
            result = Result(Objective(loss, self.unit).null_model(), value, Status.ESTIMATED, "none")
            return iter([Stage(result, 0, value)] * len(Cs))
        if isinstance(loss, MemoryLoss) and suits_batched_path(loss, self.request):
            return self.in_batches(loss, Cs, guide, start)
        if isinstance(loss, MemoryLoss) and suits_screened_path(loss, self.unit, self.request):
            return self.screened(loss, Cs, start)
        return self.one_by_one(Cs, guide, start)

    def objective(self, C: float) -> Objective:
        return Objective.of(self.loss, penalty_at(self.unit, C))

    def fit(self, C: float, start: np.ndarray | None, n_spent: int = 0) -> Stage:
        """Fit from a start that has already taken `n_spent` iterations."""
        history = History(self.loss)
        stop = replace(self.stop, max_iter=self.stop.max_iter - n_spent) if n_spent else self.stop
        result = solve(self.objective(C), start, stop, self.request, history)
        return Stage(result, n_spent + history.n_iterations)

    def start_after(self, last: np.ndarray, change: np.ndarray) -> np.ndarray:
        """Return `last + change`, except that no coefficient under L1 leaves or crosses zero."""
        start = last + change
        start[(start * last <= 0) & (self.unit.l1 > 0)] = 0
        return start

    def one_by_one(
        self, Cs: np.ndarray, guide: np.ndarray | None, start: np.ndarray | None
    ) -> Iterator[Stage]:
        recent: Recent = []
        for i, C in enumerate(Cs):
            if recent:
                start = self.start_after(
                    recent[-1][1], trend(recent, C) if guide is None else guide[i] - guide[i - 1]
                )
            stage = self.fit(C, start)
            recent = [*recent[-1:], (C, stage.result.coef)]
            yield stage

    def in_batches(
        self, loss: MemoryLoss, Cs: np.ndarray, guide: np.ndarray | None, start: np.ndarray | None
    ) -> Iterator[Stage]:
        """For tall data: neighbouring models take their Newton steps together."""
        stop = self.stop if self.unit.l1.any() else self.stop.within_standard_errors(loss.mean_weight)
        newton = BatchedNewton(loss, stop)
        last = start
        n_done = 0
        while n_done < len(Cs):
            stretch = Cs[n_done : n_done + STRETCH]
            penalties = [self.objective(C).penalty for C in stretch]
            starts = np.empty(0) if last is None else newton.predict(last[0], penalties)
            if guide is not None and len(starts):  # it knows how the path bends, which the model does not
                ahead = guide[n_done : n_done + len(starts), 0]
                starts = self.unit.clip(starts[0] + ahead - ahead[0])
            if len(starts) < 2:
                stages = [self.fit(stretch[0], starts if len(starts) else last)]
            else:
                stages = list(map(self.finish, stretch, newton.descend(starts, penalties[: len(starts)])))
            n_done += len(stages)
            last = stages[-1].result.coef
            yield from stages

    def finish(self, C: float, candidate: Candidate) -> Stage:
        """Accept a batched fit on its certificate, or go on from it with an ordinary one."""
        coef, loss_value, value, n_iterations, certificate = candidate
        if certificate and (
            result := certified_result(self.objective(C), self.stop, coef, value, certificate, "newton")
        ):
            return Stage(result, n_iterations, loss_value)
        return self.fit(C, coef, n_iterations)

    def screened(self, loss: MemoryLoss, Cs: np.ndarray, start: np.ndarray | None) -> Iterator[Stage]:
        """For wide data: fit a stretch on the likely columns, and check the others for all of it in one pass.

        A column is likely if its gradient at the stretch's start reaches its L1 penalty at the end. See
        Tibshirani and others, "Strong Rules for Discarding Predictors in Lasso-type Problems" (2012).
        """
        recent: Recent = []
        missed = np.zeros(loss.n_features, bool)
        gradient = np.empty(0)
        n_done = 0
        while n_done < len(Cs):
            stretch = Cs[n_done : n_done + STRETCH]
            stretch = stretch[stretch <= SCREENED_SPAN * recent[-1][0]] if recent else stretch[:1]
            if len(stretch) < 2:
                stages = [self.fit(Cs[n_done], recent[-1][1] if recent else start)]
                evaluation = loss.evaluate(stages[0].result.coef)
                stages[0] = stages[0]._replace(loss_value=evaluation.value)
                gradient = evaluation.gradient
            else:
                is_likely = open_gradients(self.unit, gradient)[0] >= self.unit.l1[:-1] / stretch[-1]
                is_likely |= (recent[-1][1][0, :-1] != 0) | missed
                is_likely[0] = True  # a matrix needs a column
                stages, gradients = self.fit_stretch(loss, stretch, np.flatnonzero(is_likely), recent)
                missed[:] = self.violators(stretch, gradients).any(axis=0)
                if len(stages) < len(stretch):  # the next set must be larger
                    missed |= is_likely
                if stages:
                    gradient = gradients[len(stages) - 1][None]
            for stage in stages:
                recent = [*recent[-1:], (Cs[n_done], stage.result.coef)]
                n_done += 1
                yield stage

    def violators(self, stretch: np.ndarray, gradients: np.ndarray) -> np.ndarray:
        """Mark, for each C, the columns whose gradient exceeds their L1 penalty."""
        return open_gradients(self.unit, gradients) > self.unit.l1[:-1] / stretch[:, None]

    def fit_stretch(
        self, loss: MemoryLoss, stretch: np.ndarray, features: np.ndarray, recent: Recent
    ) -> tuple[list[Stage], np.ndarray]:
        """Fit on `features`. Return the stages up to one that needs more, and each one's full gradient."""
        restriction = Objective(loss, self.unit).restrict(features)
        narrow_loss, narrow_unit = restriction.objective
        assert isinstance(narrow_loss, MemoryLoss)
        narrow = Path(narrow_loss, narrow_unit, self.stop, self.request._replace(needs_dual_point=True))
        recent = [(C, restriction.narrow(coef)) for C, coef in recent]
        stages = []
        residuals = []
        for C in stretch:
            stage = narrow.fit(C, narrow.start_after(recent[-1][1], trend(recent, C)))
            coef, certificate = stage.result.coef, stage.result.certificate
            recent = [recent[-1], (C, coef)]
            stages.append(stage)
            dual = certificate and certificate.residuals
            residuals.append(dual(narrow_loss) if dual else narrow_loss.residuals(coef))
        gradients = loss.gradient_of(np.vstack(residuals))

        # If a dual point's gradient is within the L1 penalty in every other column, its certificate holds for
        # all.
        is_outside = np.ones(loss.n_features, bool)
        is_outside[features] = False
        needs_more = (self.violators(stretch, gradients) & is_outside).any(axis=1)
        accepted = []
        for stage in stages[: needs_more.argmax() if needs_more.any() else None]:
            loss_value = narrow_loss.evaluate(stage.result.coef).value
            accepted.append(Stage(stage.result.widened(restriction), stage.n_iterations, loss_value))
        return accepted, gradients


def trend(recent: Recent, C: float) -> np.ndarray:
    """Return the next change of the coefficients, supposing that they are linear in 1 / C."""
    first_C, first = recent[0]
    last_C, last = recent[-1]
    before = 1 / first_C - 1 / last_C
    ahead = 1 / last_C - 1 / C
    return (last - first) * (min(1, ahead / before) if before else 0)

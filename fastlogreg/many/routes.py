"""Takes each model by the quickest route that accepts it. The last route, the driver, accepts them all."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from fastlogreg.caching import cached_property
from fastlogreg.design.centring import shifted
from fastlogreg.kernels.blas import serial_blas
from fastlogreg.kernels.tasks import map_on_new_threads
from fastlogreg.kernels.threads import thread_count
from fastlogreg.many.family import Family, Fit
from fastlogreg.many.findings import Findings
from fastlogreg.objective.memory_loss import MemoryLoss
from fastlogreg.objective.penalised_loss import LEAST_PRIOR, Objective
from fastlogreg.objective.target import target_of
from fastlogreg.paths.shared_basis import SharedBasis
from fastlogreg.paths.side_by_side import most_threads
from fastlogreg.paths.small_fits import ModelRows, fit_small
from fastlogreg.paths.span_coordinates import SpanCoordinates
from fastlogreg.solvers.certificates.precision import is_representable
from fastlogreg.solvers.driver import solve
from fastlogreg.solvers.parallel_plan import (
    most_small_rows,
    suits_batching,
    suits_row_span,
    suits_shared_basis,
    suits_side_by_side,
)
from fastlogreg.solvers.plan import Request

# An array with a row for each of several models may always have this many entries: 32 MB.
SMALL_ARRAY = 2**22


def fit_all(family: Family, count: Callable[[int], Any]) -> Findings:
    """Fit the models a batch at a time, which bounds the memory of their labels and weights."""
    routes = Routes(family, Findings(family, count))
    n_models = len(family.outcomes.keys)
    for positions in np.array_split(np.arange(n_models), math.ceil(n_models / largest_batch(family))):
        Batch(routes, positions).fit()
    return routes.found


def largest_batch(family: Family) -> int:
    """Return how many models may have their labels and weights in memory at once."""
    if family.outcomes.groups:  # they share one label and one weight for each row
        return len(family.outcomes.keys)
    n_rows = family.X.shape[0]
    useful = max(
        SharedBasis.models_per_pass, SpanCoordinates.models_per_pass * thread_count(family.loss.n_jobs)
    )
    affordable = family.loss.n_entries // (2 * n_rows)  # then the two together are as large as X
    return max(1, SMALL_ARRAY // n_rows, min(useful, affordable))


class Routes:
    """Says which routes are open, and holds what all the batches share."""

    def __init__(self, family: Family, found: Findings) -> None:
        self.family = family
        self.found = found
        loss, settings, outcomes = family.loss, family.settings, family.outcomes
        self.request = Request(settings.solver)
        # The batched routes know only the elastic net.
        may_batch = (
            loss.is_compiled
            and not settings.is_firth
            and suits_batching(self.request, settings.stop.max_iter)
        )
        has_own_penalty = settings.standardize and (
            outcomes.has_own_weights or outcomes.class_weight is not None
        )
        may_share = may_batch and not (outcomes.groups or has_own_penalty)
        n_models = len(outcomes.keys)
        suits_basis = may_share and suits_shared_basis(loss, family.penalty, n_models)
        self.most_small_rows = most_small_rows(loss, suits_basis) if may_batch else 0
        self.uses_basis = suits_basis and loss.design.n_rows > self.most_small_rows
        self.uses_span = may_share and suits_row_span(loss, family.penalty, n_models)

    @cached_property
    def pooled_fit(self) -> np.ndarray | None:
        """This is a rough fit of the pooled loss, if the models differ only in their weights."""
        family = self.family
        outcomes = family.outcomes
        if outcomes.groups or outcomes.class_weight is not None or outcomes.shared_labels() is None:
            return None
        stop = replace(family.settings.stop, certified=False)
        coef = solve(self.objective, None, stop, Request()).coef
        # A fit that has saturated rows may have no finite optimum, and is then no good as a start.
        return None if family.loss.evaluate(coef).saturated else coef

    @cached_property
    def objective(self) -> Objective:
        return self.family.objective(self.family.loss)

    @cached_property
    def basis(self) -> SharedBasis:
        objective = self.objective
        return SharedBasis(objective, objective.null_model() if self.pooled_fit is None else self.pooled_fit)

    @cached_property
    def span(self) -> SpanCoordinates:
        return SpanCoordinates(self.objective)


class Batch:
    """Models are numbered from 0 within it. Each route takes those that are `pending`."""

    def __init__(self, routes: Routes, positions: np.ndarray) -> None:
        """Its models have these consecutive `positions` among all."""
        self.routes = routes
        self.family = routes.family
        self.positions = positions
        self.targets, self.totals = self.family.outcomes.targets(slice(positions[0], positions[-1] + 1))
        self.is_pending = np.ones(len(positions), bool)
        self.starts: dict[int, np.ndarray] = {}  # that one route has left for the driver

    @property
    def pending(self) -> np.ndarray:
        return np.flatnonzero(self.is_pending)

    def record(self, models: np.ndarray, fit: Fit) -> None:
        self.is_pending[models] = False
        self.routes.found.record(self.positions[models], fit)

    def fit(self) -> None:
        self.routes.found.total_weight[self.positions] = self.totals.sum(axis=1)
        self.settle_without_two_classes()
        self.fit_within_kernel()
        self.fit_in_shared_basis()
        self.fit_in_row_span()
        self.fit_by_driver()

    def null_models(self, models: np.ndarray) -> np.ndarray:
        """Return `Objective.null_model` for each."""
        loss = self.family.loss
        coef = np.zeros((len(models), loss.n_coefficients))
        if loss.has_intercept:
            totals = self.totals[models]
            logs = np.log(np.maximum(totals / (totals.sum(axis=1, keepdims=True) + LEAST_PRIOR), LEAST_PRIOR))
            coef[:, -1] = logs[:, 1] - logs[:, 0]
        return self.family.penalty.clip(coef)

    def first_guesses(self, models: np.ndarray) -> np.ndarray:
        """Return a start for each, for columns that are not centred."""
        if self.routes.pooled_fit is None:
            return self.null_models(models)
        return shifted(self.routes.pooled_fit, -self.family.loss.centre).repeat(len(models), axis=0)

    def settle_without_two_classes(self) -> None:
        """Give those the null model. One class is an ordinary problem without an intercept, or for Firth."""
        needs_two_classes = self.family.loss.has_intercept and not self.family.settings.is_firth
        n_classes = np.count_nonzero(self.totals, axis=1)
        for status, is_such in (
            ("no rows", n_classes == 0),
            ("one class", (n_classes == 1) & needs_two_classes),
        ):
            for models in np.array_split(
                np.flatnonzero(is_such), 1 + is_such.sum() * self.family.loss.n_coefficients // SMALL_ARRAY
            ):
                self.record(models, Fit(self.null_models(models), status))

    def fit_within_kernel(self) -> None:
        family = self.family
        n_rows = family.X.shape[0]
        if groups := family.outcomes.groups:
            rows = ModelRows(groups.rows, groups.edges[:-1], groups.edges[1:], self.targets)
        else:
            rows = ModelRows(
                np.arange(n_rows),
                np.zeros_like(self.positions),
                np.full_like(self.positions, n_rows),
                self.targets,
            )
        models = np.flatnonzero(self.is_pending & (rows.stops - rows.starts <= self.routes.most_small_rows))
        if not len(models):
            return
        is_standardised = np.append(np.full(family.loss.n_features, family.settings.standardize), False)
        if encoder := family.used.problem.encoder:
            is_standardised[:-1] &= ~encoder.is_level_
        objective = Objective(family.loss, family.penalty)
        starts = self.first_guesses(models)
        for done in fit_small(
            family.X,
            objective,
            is_standardised,
            family.settings.stop,
            rows,
            models,
            starts,
            family.has_errors,
        ):
            self.record(done.models, Fit(done.coef, "converged", done.n_iterations, done.std_err))

    def fit_in_shared_basis(self) -> None:
        if not (self.routes.uses_basis and self.is_pending.any()):
            return
        basis = self.routes.basis
        for models in np.array_split(self.pending, math.ceil(len(self.pending) / basis.models_per_pass)):
            self.fit_in_lockstep(basis, models, shifted(self.first_guesses(models), self.family.loss.centre))

    def fit_in_row_span(self) -> None:
        if not self.routes.uses_span:
            return
        span = self.routes.span
        models = np.flatnonzero(self.is_pending & (self.totals.sum(axis=1) <= span.largest_weight))
        if not len(models):
            return

        def fit_some(some: np.ndarray) -> None:
            with serial_blas():  # some libraries have a limit for each thread
                self.fit_in_lockstep(span, some, self.null_models(some))

        n_threads = min(len(models), thread_count(self.family.loss.n_jobs))
        n_parts = n_threads * math.ceil(len(models) / (n_threads * span.models_per_pass))
        map_on_new_threads(fit_some, np.array_split(models, n_parts), n_threads)

    def fit_in_lockstep(
        self, coordinates: SharedBasis | SpanCoordinates, models: np.ndarray, starts: np.ndarray
    ) -> None:
        """Record the models that get a certificate, and keep a start for each of the others."""
        loss = self.family.loss
        mean_weights = self.totals[models].sum(axis=1) / loss.design.n_rows
        stops = list(map(self.family.settings.stop.within_standard_errors, mean_weights.tolist()))
        descents, coefs = coordinates.fit(self.targets, models.tolist(), starts, stops)
        is_done = np.array([descent.is_within_tolerance for descent in descents])
        if loss.centre.any():
            is_done &= is_representable(coefs[:, :-1], loss.centre)
            coefs[:, -1] -= coefs[:, :-1] @ loss.centre
        self.starts.update(zip(models[~is_done].tolist(), coefs[~is_done], strict=True))
        done = slice(None) if is_done.all() else is_done  # which spares a copy
        n_steps = np.array([descent.n_steps for descent in descents])
        self.record(models[done], Fit(coefs[done], "converged", n_steps[done]))

    def fit_by_driver(self) -> None:
        """Fit the others, on a thread each if that is quicker than sharing threads within each fit."""
        family = self.family
        n_jobs = family.settings.reading.n_jobs
        models = self.pending.tolist()

        def loss_of(model: int, n_jobs: int | None) -> MemoryLoss:
            return family.loss_of(self.positions[model], target_of(self.targets, model), n_jobs)

        def fit_one(model: int, n_jobs: int | None = 1) -> None:
            with serial_blas():  # some libraries have a limit for each thread
                self.record(np.array([model]), family.fit(loss_of(model, n_jobs), self.starts.get(model)))

        if len(models) > 1:
            typical = loss_of(models[len(models) // 2], n_jobs)
            n_threads = min(len(models), most_threads(typical, family.penalty, len(family.outcomes.keys)))
            n_at_once = len(models) / math.ceil(len(models) / n_threads)
            if n_threads > 1 and suits_side_by_side(typical, family.penalty, self.routes.request, n_at_once):
                map_on_new_threads(fit_one, models, n_threads)
                return
        for model in models:
            fit_one(model, n_jobs)

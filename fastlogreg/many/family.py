"""The models of one `fit_many` call, which share X and their settings, and the ordinary fit of each."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from fastlogreg.caching import cached_property
from fastlogreg.deferred import is_sparse_matrix
from fastlogreg.design.centring import shifted
from fastlogreg.design.numpy_matrix import is_small
from fastlogreg.estimators.firth_support import check_firth_size, solve_model
from fastlogreg.estimators.fitting import centred
from fastlogreg.estimators.settings import Settings
from fastlogreg.estimators.used_columns import UsedColumns
from fastlogreg.inference.covariance import inverse_hessian
from fastlogreg.inference.factored import diagonal_of
from fastlogreg.inference.firth import firth_information
from fastlogreg.inference.information import information
from fastlogreg.inference.terms import Terms
from fastlogreg.inference.whitening import Whitening
from fastlogreg.inputs.classes import check_class_totals
from fastlogreg.inputs.many_outcomes import ManyOutcomes
from fastlogreg.kernels.arguments import Target
from fastlogreg.objective.interface import Meter
from fastlogreg.objective.memory_loss import MemoryLoss
from fastlogreg.objective.penalised_loss import Objective
from fastlogreg.objective.penalty import Penalty
from fastlogreg.objective.target import make_target
from fastlogreg.problem import LARGEST_TABLE, Problem, check_size, encoded
from fastlogreg.solvers.outcome import History, Status


class Fit(NamedTuple):
    coef: np.ndarray  # of the columns in use, which are not centred, with the intercept last
    status: str
    n_iterations: Any = 0
    std_err: np.ndarray | None = None
    solver: str = ""  # if it was the driver's choice


@dataclass(frozen=True)
class Family:
    X: Any  # checked and encoded, with only the columns in use
    outcomes: ManyOutcomes
    used: UsedColumns  # whose problem has the pooled loss: that of all rows, under their mean weights

    @classmethod
    def of(cls, X: Any, outcomes: ManyOutcomes, settings: Settings) -> Self:
        """Encode X, and check its values."""
        reading = settings.reading
        weights = outcomes.pooled_weights()
        X, encoder, _ = encoded(X, reading, weights)
        check_size(X.shape, 2)
        if len(outcomes.keys) * X.shape[1] > LARGEST_TABLE:
            raise ValueError(
                f"There would be {len(outcomes.keys):,} models of {X.shape[1]:,} features, but their product "
                f"may not exceed {LARGEST_TABLE:,}. Fit some of them at a time."
            )
        if weights is not None:
            check_class_totals(outcomes.classes, np.array([weights.sum()]))
        labels = outcomes.shared_labels()
        target = make_target(
            np.full(X.shape[0], 0.5) if labels is None else labels, weights, outcomes.offsets, 2
        )
        # Whether kernels are worth loading depends on the work of all the models.
        by_size = is_small(X.shape[0] * X.shape[1], 1 if outcomes.groups else len(outcomes.keys))
        loss = MemoryLoss.of(X, target, 2, reading.fit_intercept, reading.n_jobs, by_size=by_size)
        if settings.is_firth:
            check_firth_size(loss)
        used = UsedColumns.of(
            Problem(loss, outcomes.classes, encoder, outcomes.offsets is not None), settings
        )
        if is_sparse_matrix(X):
            X = X.tocsr() if used.columns is None else X[:, used.columns].tocsr()
        return cls(X, outcomes, used)

    @property
    def loss(self) -> MemoryLoss:
        assert isinstance(self.used.problem.loss, MemoryLoss)
        return self.used.problem.loss

    @property
    def settings(self) -> Settings:
        return self.used.settings

    @cached_property
    def penalty(self) -> Penalty:
        """This is the penalty before any column is standardised."""
        return replace(self.settings, standardize=False).penalty(self.used.problem)

    @cached_property
    def has_errors(self) -> bool:
        """This tells whether the Hessian gives valid standard errors, and is within the limits of size."""
        penalty = self.penalty
        is_plain = penalty.is_smooth and not penalty.l2.any() and self.outcomes.class_weight is None
        return bool(is_plain and self.used.whole.loss.has_arrowhead)

    def objective(self, loss: MemoryLoss) -> Objective:
        if not self.settings.standardize:
            return Objective.of(loss, self.penalty)
        return Objective.of(loss, self.settings.penalty(replace(self.used.problem, loss=loss)))

    def loss_of(self, position: int, target: Target, n_jobs: int | None) -> MemoryLoss:
        """Return the loss of the model at this position, given its target for all the rows."""
        pooled = self.loss
        if groups := self.outcomes.groups:
            rows = groups.rows_of(position)
            weights, offsets = (array[..., rows] if array.size else None for array in target[1:])
            own = make_target(target.labels[rows], weights, offsets, 2)
            return MemoryLoss.of(self.X[rows], own, 2, pooled.has_intercept, n_jobs, by_size=True)
        if self.outcomes.has_own_weights and not is_sparse_matrix(
            self.X
        ):  # its centre is that of its own rows
            return MemoryLoss.of(self.X, target, 2, pooled.has_intercept, n_jobs, by_size=True)
        return pooled.with_same_values(
            pooled.design.on_one_thread() if n_jobs == 1 else pooled.design, target, Meter()
        )

    def fit(self, loss: MemoryLoss, start: np.ndarray | None) -> Fit:
        """Fit one model as `LogisticRegression.fit` does, from a start for columns that are not centred."""
        history = History(loss)
        start = None if start is None else centred(loss, start[None, :-1], start[-1:])
        result = solve_model(self.objective(loss), start, self.settings, history)
        has_optimum = result.status in (Status.CONVERGED, Status.SEPARATED)
        std_err = (
            standard_errors(loss, result.coef, self.settings.is_firth)
            if self.has_errors and has_optimum
            else None
        )
        status = result.status.name.lower().replace("_", " ")
        return Fit(
            shifted(result.coef, -loss.centre)[0], status, history.n_iterations, std_err, result.method
        )


def standard_errors(loss: MemoryLoss, coef: np.ndarray, is_firth: bool) -> np.ndarray | None:
    """Return those of `summary` under frequency weights, with the intercept's last."""
    terms = Terms(loss, base=0)
    try:
        if is_firth:
            found = firth_information(Whitening(loss), coef)
        else:
            found = information(terms, coef, min(1, loss.mean_weight))
    except ValueError:  # a loose `tol` has left the model too far from its optimum
        return None
    variances = diagonal_of(inverse_hessian(terms, found.inverse), len(terms))
    errors = np.sqrt(np.where(found.reasons == "", variances, np.nan))
    return np.roll(errors, -1) if loss.has_intercept else np.append(errors, np.nan)

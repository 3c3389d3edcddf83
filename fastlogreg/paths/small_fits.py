"""Many small two-class models, each fitted by plain Newton steps within one kernel.

The certificate is that of `solvers/certificates/decrement.py`, from the exact Hessian H. Under L1 or bounds
the penalty is first replaced by its tangent, which lies below it. So for the minimum-norm subgradient s,

    gap ≤ sᵀH⁻¹s,

if H is reliable and the step H⁻¹s is within the self-concordance radius.

This only ever saves time. A model that it cannot certify, or that a single fit would look into, is left to
the driver.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from fastlogreg.design.small_problems import fit_small_problems
from fastlogreg.kernels.arguments import SmallFits, SmallJobs, Targets
from fastlogreg.objective.interface import may_be_constant
from fastlogreg.objective.penalised_loss import Objective
from fastlogreg.solvers.certificates.bound import SELF_CONCORDANCE_RADIUS
from fastlogreg.solvers.certificates.precision import is_representable
from fastlogreg.solvers.methods.plain_newton import FINAL_SIZE
from fastlogreg.solvers.subproblem.cholesky import RELIABLE_EIGENVALUE
from fastlogreg.solvers.tolerance import Stop

MOST_STEPS = 20
# Standard errors come from the Hessian before the last step, so for them that step must be this small.
FINAL_SIZE_FOR_ERRORS = 1e-16
# A thread gets this many rows × columns² at a time, a fraction of a second, and at most this many entries.
WORK_PER_CALL = 2e8
ENTRIES_PER_CALL = 2**21


class Certified(NamedTuple):
    """Models at their optimum. Coefficients are for columns that are not centred, with the intercept last."""

    models: np.ndarray
    coef: np.ndarray
    n_iterations: np.ndarray
    std_err: np.ndarray | None = None  # from the Hessian


class ModelRows(NamedTuple):
    """Model k has the rows `rows[starts[k] : stops[k]]`, and the target numbered k."""

    rows: np.ndarray
    starts: np.ndarray
    stops: np.ndarray
    targets: Targets


def fit_small(
    X: Any,
    objective: Objective,
    is_standardised: np.ndarray,
    stop: Stop,
    rows: ModelRows,
    models: np.ndarray,
    guesses: np.ndarray,
    with_errors: bool,
) -> Iterator[Certified]:
    """Yield those of the `models` that it can certify, some at a time. `guesses` has a row for each.

    `objective` has the loss of all of X, and the penalty before any column is standardised.
    """
    loss, penalty = objective
    size = loss.n_coefficients
    # A model's cost is the fraction that it takes of what one thread does in one call of the kernel.
    costs = (rows.stops - rows.starts + size)[models] * max(size**2 / WORK_PER_CALL, size / ENTRIES_PER_CALL)
    call_of_model = np.cumsum(costs) // loss.n_threads
    for part in np.split(np.arange(len(models)), np.flatnonzero(np.diff(call_of_model)) + 1):
        own = models[part]
        jobs = SmallJobs(
            rows.rows,
            rows.starts[own],
            rows.stops[own],
            own,
            rows.targets,
            np.array([penalty.l1, penalty.l2, penalty.lower, penalty.upper]),
            is_standardised,
            bool(penalty.is_smooth),
            min(MOST_STEPS, stop.max_iter),
            min(FINAL_SIZE_FOR_ERRORS if with_errors else FINAL_SIZE, stop.required_gap(1.0)),
        )
        found = fit_small_problems(X, jobs, guesses[part], loss.has_intercept, loss.n_jobs)
        is_kept = is_certified(objective, stop, found)
        found = SmallFits(*(array[is_kept] for array in found))
        found.coef[:, -1] -= np.einsum("kj,kj->k", found.coef[:, :-1], found.centre)
        yield Certified(
            own[is_kept], found.coef, found.n_iterations, standard_errors(found) if with_errors else None
        )


def is_certified(objective: Objective, stop: Stop, found: SmallFits) -> np.ndarray:
    """Mark the models that have a certificate, and give the driver no other cause for doubt."""
    loss, penalty = objective
    is_good = found.decrement <= stop.required_gap(found.value)
    is_good &= found.move <= SELF_CONCORDANCE_RADIUS
    is_good &= found.inflation < 1 / RELIABLE_EIGENVALUE  # it exceeds 1 / the smallest eigenvalue
    if len(penalty.unpenalised_features):  # only the driver looks for separation
        is_good &= found.n_saturated == 0
    is_good &= ~may_be_constant(found.column_bounds[:, :-1], found.centre, loss.resolution).any(axis=1)
    return is_good & is_representable(found.coef[:, :-1], found.centre)


def standard_errors(found: SmallFits) -> np.ndarray:
    """Return them, or NaN for a constant column, and for the intercept that such a column is aliased with."""
    is_undetermined = found.column_bounds == 0
    is_undetermined[:, -1] |= (is_undetermined[:, :-1] & (found.centre != 0)).any(axis=1)
    return np.sqrt(np.where(is_undetermined, np.nan, found.variances))

"""The one place that chooses a method."""

from dataclasses import replace

import numpy as np

from fastlogreg.data.rows import Rows
from fastlogreg.solvers.cg_steps import ConjugateSteps
from fastlogreg.solvers.epochs import Schedule
from fastlogreg.solvers.hessian_steps import HessianSteps
from fastlogreg.solvers.newton import Stepper, minimise
from fastlogreg.solvers.penalty import Penalty
from fastlogreg.solvers.sgd import StochasticSteps
from fastlogreg.solvers.stopping import HESSIAN_LIMIT, ROUND_OFF, STANDARD_ERROR_GAP, Progress, Result, Stop
from fastlogreg.solvers.working_set import solve_on_working_sets

# Problems whose exact Hessian costs less than this are solved to round-off.
TEXTBOOK_COST = 3e7
# A Hessian is used if factoring it costs no more than this many passes, or next to nothing.
FACTOR_PASSES, NEGLIGIBLE_FACTOR = 10, 300**3
# A fit starts from that of a sample this many times smaller, if that has enough rows for each coefficient.
SAMPLE_RATIO, SAMPLE_ROWS_PER_COEFFICIENT, SMALLEST_SAMPLE = 12, 12, 2000
SAMPLE_ITERATIONS = 25


def solve(
    rows: Rows,
    penalty: Penalty,
    start: np.ndarray | None,
    stop: Stop,
    progress: Progress,
    solver: str | Schedule = "auto",
) -> Result:
    """Minimise the loss of `rows` plus `penalty`, from `start` if there is one. A Schedule means SGD."""
    if start is not None:
        start = penalty.clip(penalty.balance(np.array(start, order=rows.order)))  # type: ignore[call-overload]
    if suits_working_set(rows, penalty):
        return solve_on_working_sets(
            rows, penalty, start, stop, progress, lambda *part: descend(*part, Progress(part[0]), solver)
        )
    return descend(rows, penalty, start, stop, progress, solver)


def suits_working_set(rows: Rows, penalty: Penalty) -> bool:
    return 2 * np.count_nonzero(penalty.l1) > rows.n_features and rows.n_features > 200 and not (suits_hessian(rows, penalty) and rows.n_rows > 10 * rows.n_features)


def descend(
    rows: Rows, penalty: Penalty, start: np.ndarray | None, stop: Stop, progress: Progress, solver: str
) -> Result:
    if stop.proven and rows.n_coefficients <= HESSIAN_LIMIT:
        if (
            rows.n_terms * rows.costs[1] <= TEXTBOOK_COST
            and suits_hessian(rows, penalty)
            and isinstance(solver, str)
        ):
            stop = replace(stop, relative_gap=ROUND_OFF)
        elif penalty.is_smooth:
            mean_weight = rows.class_totals.sum() / rows.n_rows
            stop = replace(stop, absolute_gap=STANDARD_ERROR_GAP * min(1, mean_weight))
    if start is None and stop.max_iter and isinstance(solver, str):
        start = sample_fit(rows, penalty, solver)
    stepper: Stepper = (
        HessianSteps(rows, penalty, solver == "cd", stop.proven)
        if suits_hessian(rows, penalty)
        else ConjugateSteps(rows, penalty, rows.in_memory and (solver == "cd" or (solver == "auto" and not penalty.is_smooth and (rows.order == "F" or rows.n_rows < 2 * rows.n_features))), stop.proven)
    )
    if isinstance(solver, Schedule):
        stepper = StochasticSteps(rows, penalty, solver, stop.max_iter, stepper, suits_hessian(rows, penalty))
    result = minimise(rows, penalty, start, stop, progress, stepper)
    return replace(result, coef=penalty.balance(result.coef))


def suits_hessian(rows: Rows, penalty: Penalty) -> bool:
    size = rows.n_coefficients
    if size > HESSIAN_LIMIT:
        return False
    needed = not rows.in_memory or 2 * len(penalty.free_features) > rows.n_features
    if not penalty.is_smooth and size**3 <= float(__import__('os').environ.get('L1H',1000))**3: return True
    if rows.n_rows > 2 * rows.n_features and size > 500 and rows.order == 'C' and penalty.is_smooth and not needed: return False
    return needed or size**3 <= max(NEGLIGIBLE_FACTOR, 6 * FACTOR_PASSES * rows.costs[0])


def sample_fit(rows: Rows, penalty: Penalty, solver: str) -> np.ndarray | None:
    wanted = rows.n_rows // (SAMPLE_RATIO if rows.in_memory else 1)
    enough = max(SMALLEST_SAMPLE * rows.in_memory, SAMPLE_ROWS_PER_COEFFICIENT * rows.n_coefficients)
    if wanted < enough:
        return None
    sample = rows.sample(wanted)
    if sample.n_rows < enough / 2 or ((sample.class_totals > 0) != (rows.class_totals > 0)).any():
        return None
    # The sample's own optimum is about this far from the true one, so there is no use in going much closer.
    sampling_error = rows.n_coefficients * rows.class_totals.sum() / sample.n_rows
    stop = Stop(1e-3, SAMPLE_ITERATIONS, sampling_error / 10, proven=False)
    return solve(sample, penalty, None, stop, Progress(sample), solver).coef

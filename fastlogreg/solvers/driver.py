"""The loop that runs a plan. It alone counts iterations, records them, and says that a fit converged."""

from dataclasses import replace
from functools import partial

import numpy as np

from fastlogreg.kernels.arguments import SATURATED
from fastlogreg.objective.memory_loss import MemoryLoss
from fastlogreg.objective.penalised_loss import Objective, Point, null_loss
from fastlogreg.objective.row_space import RowSpace
from fastlogreg.solvers.certificates.bound import Certificate, apply_final_step, step_if_lower
from fastlogreg.solvers.certificates.precision import cancelling_coefficients, is_swamped
from fastlogreg.solvers.certificates.separation import find_separation
from fastlogreg.solvers.methods.protocol import Assessment, Method, Run, Start, Task
from fastlogreg.solvers.outcome import History, Result, Status
from fastlogreg.solvers.plan import Aim, Beginning, Plan, Request, is_enough_of_a_sample, plan
from fastlogreg.solvers.pure_levels import with_pure_levels_saturated
from fastlogreg.solvers.tolerance import Stop

# The fit of a sample is only a start, so it stops early.
SAMPLE_GAP = 1e-3
SAMPLE_ITERATIONS = 25
# The fit in the span of the rows goes this much closer, so that the full problem needs no further step.
ROW_SPACE_MARGIN = 100


def solve(
    objective: Objective,
    start: np.ndarray | None,
    stop: Stop,
    request: Request,
    history: History | None = None,
) -> Result:
    """Minimise the objective, from `start` if there is one."""
    loss, penalty = objective
    history = history or History(loss)
    chosen = plan(loss, penalty, request, stop.certified, warm=start is not None)
    if start is not None:
        start = penalty.clip(penalty.balance(np.array(start, order=loss.order)))
    if chosen.drops_empty_columns:
        assert isinstance(loss, MemoryLoss)
        used = loss.used_columns()
        if 0 < 2 * len(used) < loss.n_features:
            restriction = objective.restrict(used)
            start = None if start is None else restriction.narrow(start)
            result = solve(restriction.objective, start, stop, request, history)
            if sums := restriction.objective.loss.curvature_sums:
                loss.curvature_sums = sums._replace(features=used)
            return result.widened(restriction)
    if chosen.aim is Aim.ROUND_OFF:
        stop = stop.down_to_round_off()
    elif chosen.aim is Aim.STANDARD_ERRORS:
        stop = stop.within_standard_errors(loss.mean_weight)
    if stop.max_iter > 1:
        start = beginning(objective, start, stop, request, chosen, history)
        if chosen.saturates_pure_levels:
            start = with_pure_levels_saturated(objective, start)
    task = Task(objective, stop, partial(solve_restricted, request))
    return run_methods(task, start, list(chosen.methods), history)


def solve_restricted(request: Request, objective: Objective, start: np.ndarray, stop: Stop) -> Result:
    return solve(objective, start, stop, request._replace(needs_dual_point=True, restricted=True))


def beginning(
    objective: Objective,
    start: np.ndarray | None,
    stop: Stop,
    request: Request,
    chosen: Plan,
    history: History,
) -> np.ndarray | None:
    """Return the coefficients at which the plan's first method starts."""
    if chosen.beginning is Beginning.SAMPLE:
        return fit_sample(objective, chosen.sample_rows, request)
    if chosen.beginning is Beginning.ROW_SPACE:
        # That problem has the same objective, so its iterations are this fit's own.
        row_space = RowSpace(objective)
        closer = replace(stop, relative_gap=stop.relative_gap / ROW_SPACE_MARGIN)
        return row_space.widen(solve(row_space.objective, None, closer, Request("newton"), history).coef)
    return start


def fit_sample(objective: Objective, n_rows: int, request: Request) -> np.ndarray | None:
    """Return the rough fit of about `n_rows` weighted rows, or None if they are too few or lack a class."""
    loss, penalty = objective
    sample = loss.sample(n_rows)
    if (
        not is_enough_of_a_sample(loss, sample.n_rows)
        or ((sample.class_totals > 0) != (loss.class_totals > 0)).any()
    ):
        return None
    # The sample's own optimum is about this far from the true one, so there is no use in going much closer.
    sampling_error = loss.n_coefficients * loss.class_totals.sum() / sample.n_rows
    stop = Stop(SAMPLE_GAP, SAMPLE_ITERATIONS, sampling_error / 10, certified=False)
    return solve(Objective(sample, penalty), None, stop, request).coef


def run_methods(task: Task, start: Start, methods: list[Method], history: History) -> Result:
    """Iterate until a verdict is reached. Each method takes over where the one before has given up."""
    stop = task.stop
    run = methods.pop(0).begin(task, start)
    del start  # with many classes it is large
    if not history.entries:
        history.record([run.value])
    while True:
        iterations_left = stop.max_iter - history.n_iterations
        is_last = not iterations_left or (run.exhausted and not methods)  # no further step can be taken
        allowed_gap = stop.required_gap(run.value) if is_last or run.stagnant else stop.target_gap(run.value)
        assessment = run.assess(allowed_gap, is_last)
        # The assessment itself can exhaust a method. The next one then assesses the same point.
        is_final = is_last and not (run.exhausted and methods)
        if result := verdict(task, run, assessment, allowed_gap, is_final):
            return result
        if is_final:
            would_go_on = not (iterations_left or run.stagnant)
            return failure(task, run, Status.OUT_OF_ITERATIONS if would_go_on else Status.STALLED)
        if iterations_left:
            history.record(run.advance(iterations_left))
        if run.exhausted and methods:
            start = run.handed_over()
            del run
            run = methods.pop(0).begin(task, start)


def failure(task: Task, run: Run, status: Status) -> Result:
    """Return the result of a fit that has no certificate. Columns that cancel take the blame, if any do."""
    cancelling = cancelling_coefficients(task.objective, run.coef, task.stop.relative_gap)
    if cancelling is None:
        return Result(run.coef, run.value, status, run.name)
    return Result(run.coef, run.value, Status.UNREPRESENTABLE, run.name, culprits=(cancelling,))


def verdict(
    task: Task, run: Run, assessment: Assessment, allowed_gap: float, is_final: bool
) -> Result | None:
    """Return the result if the fit should end at the run's current iterate."""
    objective, stop, _ = task
    loss, penalty = objective
    has_arrived = assessment.estimated_gap <= allowed_gap
    if not stop.certified:
        if not has_arrived:
            return None
        coef = apply_final_step(objective, run.coef, run.value, run.saturated, assessment.step)
        return Result(penalty.balance(coef), run.value, Status.ESTIMATED, run.name)

    certificate = assessment.certificate
    if certificate and not certificate.gap <= allowed_gap:
        certificate = None
    if run.saturated and len(penalty.unpenalised_features):
        # The gap can be tiny, and even certified to round-off, although no finite optimum exists.
        is_all_but_zero = run.point is not None and run.point.loss.value <= SATURATED * null_loss(loss)
        # Following separated rows down to round-off gains nothing, and can lose the other coefficients.
        has_arrived |= stop.to_round_off and assessment.estimated_gap <= stop.required_gap(run.value)
        if has_arrived or certificate or is_all_but_zero or is_final:
            point = run.point or objective.evaluate(run.coef)
            gap = min(run.value, max(assessment.estimated_gap, allowed_gap))
            if point.loss.saturated and (separation := find_separation(objective, run.coef, gap)):
                coef = penalty.balance(step_if_lower(objective, run.coef, point.value, assessment.step))
                return Result(coef, run.value, Status.SEPARATED, run.name, culprits=separation.directions)
    if not certificate:
        return None
    return certified_result(
        objective, stop, run.coef, run.value, certificate, run.name, run.saturated, run.point
    )


def certified_result(
    objective: Objective,
    stop: Stop,
    coef: np.ndarray,
    value: float,
    certificate: Certificate,
    method: str,
    saturated: bool = True,
    point: Point | None = None,
) -> Result | None:
    """Return the result that a certificate gives, or None if its gap is not within the tolerance."""
    if not certificate.gap <= stop.required_gap(value):
        return None
    if point and is_swamped(objective, point):
        return Result(coef, value, Status.STALLED, method)
    coef = objective.penalty.balance(apply_final_step(objective, coef, value, saturated, certificate.step))
    cancelling = cancelling_coefficients(objective, coef, stop.relative_gap)
    if cancelling is not None:
        return Result(coef, value, Status.UNREPRESENTABLE, method, culprits=(cancelling,))
    return Result(coef, value, Status.CONVERGED, method, certificate)

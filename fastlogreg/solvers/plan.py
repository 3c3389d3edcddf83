"""The one place that chooses methods, from the shape of the data and the kind of penalty.

`python -m bench.components` measures what each choice gains. Costs are in the units of `Shape.pass_cost`.
"""

from copy import copy
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cache
from typing import NamedTuple

import numpy as np

from fastlogreg.objective.interface import HESSIAN_LIMIT, Shape
from fastlogreg.objective.penalty import Penalty
from fastlogreg.solvers.costs import (
    TERMS_PER_COEFFICIENT,
    dual_copies,
    fixed_hessian_cost,
    hessian_passes,
)
from fastlogreg.solvers.methods.dual_ascent import EPOCHS_PER_ROUND, DualAscent
from fastlogreg.solvers.methods.interior_point import InteriorPoint
from fastlogreg.solvers.methods.lbfgs import Lbfgs
from fastlogreg.solvers.methods.newton_cg import NewtonCG
from fastlogreg.solvers.methods.newton_cholesky import NewtonCholesky
from fastlogreg.solvers.methods.plain_newton import PlainNewton
from fastlogreg.solvers.methods.protocol import Method
from fastlogreg.solvers.methods.sgd import Sgd
from fastlogreg.solvers.methods.svrg import Schedule
from fastlogreg.solvers.methods.working_set import WorkingSet
from fastlogreg.solvers.subproblem.newton_system import (
    EliminatedSystem,
    SweptSystem,
    SystemKind,
    ThresholdedSystem,
    WholeSystem,
)

# Work that takes about a millisecond. A Hessian this cheap is exact, and its problem is solved to round-off.
NEGLIGIBLE_COST = 3e7
# Up to this width, Python takes most of a small problem's Newton step.
SMALL_FEATURES = 64

# A Hessian is used up to this many coefficients, and beyond if it costs no more than HESSIAN_PASSES.
FEW_COEFFICIENTS = 500
HESSIAN_PASSES = 3
# With a factor eliminated the limit is higher, since the rivals are slow on a table or need a copy of it.
ELIMINATED_HESSIAN_PASSES = 15
# Conjugate gradients need more passes under L1 or bounds, so there a Hessian pays for longer.
NONSMOOTH_FEW_COEFFICIENTS = 600
NONSMOOTH_HESSIAN_PASSES = 30
# A sampled Hessian has more than its least number of terms while they cost under this fraction of a pass.
SAMPLED_PASS_FRACTION = 0.3

# A fit starts from that of a sample this many times smaller, if that has enough rows.
SAMPLE_RATIO = 12
SAMPLE_ROWS_PER_COEFFICIENT = 12
SMALLEST_SAMPLE = 2000

# With fewer columns, a working set saves less than its extra iterations cost.
WORKING_SET_FEATURES = 200
# A column visits rows at random, which is quick while they fit in the cache. FISTA streams them.
SWEPT_ROWS = 100_000
# A working set's rough solves need only a few sweeps, which cost less than a Hessian of more coefficients.
ROUGH_HESSIAN_COEFFICIENTS = 100

# Newton-CG gives way to a Hessian once it has cost this many of them, and at least LEAST_CG_PASSES.
CG_HESSIANS = 10
LEAST_CG_PASSES = 100
# Under L1 most of its work is the certificate, for which this many Hessians are enough.
NONSMOOTH_CG_HESSIANS = 1
# Newton-CG and L-BFGS also give way after this many steps.
MOST_CG_STEPS = 30
MOST_LBFGS_STEPS = 40
# Dual ascent gives way after as many epochs as this many Hessians cost passes.
DUAL_HESSIANS = 3
# Its first iterations have this many epochs, which makes evaluating the objective a small part of them.
EPOCHS_PER_ITERATION = 20
# It certifies a fit with up to this many unpenalised coefficients.
DUAL_UNPENALISED_COEFFICIENTS = 500

# Data can be nearly separable by chance if it has fewer rows than this for each feature.
SEPARABLE_ROWS_PER_FEATURE = 5
# There, this many steps cut short among saturated rows call for the interior-point method.
MOST_CUTS = 3
# That method needs close solves, so it uses a Hessian that costs up to this many passes.
INTERIOR_HESSIAN_PASSES = 150

# A whitened SGD step may cost this many times as much as its batch's gradient, or else NEGLIGIBLE_WHITENING.
WHITENING_COST_RATIO = 20
NEGLIGIBLE_WHITENING = 128**2

# The fits of a path share passes if X has enough entries, both in all and for each of the Hessian's.
BATCHED_ENTRIES = 200_000
BATCHED_ENTRIES_PER_HESSIAN_ENTRY = 20
# A path screens its columns if this many have an L1 penalty.
SCREENED_FEATURES = 500


class Request(NamedTuple):
    """What is asked of a solve, apart from its tolerance."""

    solver: str | Schedule = "auto"  # the user's; a Schedule means SGD
    # Whether the certificate must come with its dual point, so that it can be extended to other columns.
    needs_dual_point: bool = False
    # Whether another method has chosen these columns, and makes this solve as one of its own steps.
    restricted: bool = False


class Beginning(Enum):
    """Where the first method starts. It affects only the time."""

    GIVEN = auto()  # at the warm start, or else at the null model
    SAMPLE = auto()  # at the fit of a sample of the rows
    ROW_SPACE = auto()  # at the fit of the same problem in the span of the rows


class Aim(Enum):
    """How far past the required gap the fit goes while its steps make progress."""

    TOLERANCE = auto()
    STANDARD_ERRORS = auto()
    ROUND_OFF = auto()


@dataclass(frozen=True)
class Plan:
    methods: tuple[Method, ...]  # each takes over if the one before gives up
    beginning: Beginning = Beginning.GIVEN
    aim: Aim = Aim.TOLERANCE
    drops_empty_columns: bool = False  # if most are empty, as with hashed features, the rest get a new plan
    sample_rows: int = 0  # for Beginning.SAMPLE
    saturates_pure_levels: bool = False  # whether a level that lacks a class starts far out on its tail


def plan(
    shape: Shape, penalty: Penalty, request: Request, certified: bool = True, warm: bool = False
) -> Plan:
    """Return the plan for a fit that needs a certificate or not, and has a warm start or not."""
    solver = request.solver
    is_sgd = isinstance(solver, Schedule)
    if solver in ("auto", "newton") and suits_plain_newton(shape):
        return small_plan(suits_interior_point(shape, penalty), certified)
    if shape.n_wide and not (penalty.is_smooth and suits_elimination(shape, solver)):
        return uneliminated_plan(shape, penalty, request, certified, warm)
    drops = (
        shape.in_memory and shape.is_sparse and shape.n_features > max(HESSIAN_LIMIT, shape.n_entries / 10)
    )
    drops = drops and not request.needs_dual_point and allows_zero(penalty)
    if not is_sgd and not request.restricted and suits_working_set(shape, penalty):
        return Plan((WorkingSet(),), drops_empty_columns=drops)

    by_columns = suits_column_sweeps(shape, penalty, solver)
    with_hessian = suits_hessian(shape, penalty) and not (
        by_columns and not certified and suits_rough_sweeps(shape)
    )
    cholesky = newton_cholesky(shape, system_of(shape, solver), request.needs_dual_point)
    newton = (cholesky,) if with_hessian else hessian_free(shape, penalty, by_columns, cholesky)
    aim = aim_of(shape, penalty, with_hessian and not is_sgd) if certified else Aim.TOLERANCE
    if isinstance(solver, Schedule):
        if not shape.in_memory:
            raise ValueError("solver='sgd' needs its rows in memory. Use solver='auto', or partial_fit.")
        sgd = Sgd(solver, with_hessian and suits_whitening(shape, solver), newton)
        return Plan((sgd,), aim=aim, drops_empty_columns=drops)
    if not with_hessian and suits_dual_ascent(shape, penalty, solver):
        methods = with_interior_point(newton, shape, penalty)
        return Plan((dual_ascent(shape, penalty, request), *methods), aim=aim, drops_empty_columns=drops)

    is_cold_and_hessian_free = not (warm or with_hessian) and shape.in_memory and penalty.is_smooth
    methods = with_interior_point(newton, shape, penalty)
    if is_cold_and_hessian_free and suits_row_space(shape, penalty):
        return Plan(methods, Beginning.ROW_SPACE, aim)
    if is_cold_and_hessian_free and suits_lbfgs(shape):
        methods = (Lbfgs(MOST_LBFGS_STEPS, np.inf if shape.is_chunked else MOST_CUTS), *methods)
    n_sampled = 0 if warm else sample_rows(shape)
    saturates = certified and not warm and suits_saturation(shape, penalty)
    return Plan(methods, Beginning.SAMPLE if n_sampled else Beginning.GIVEN, aim, drops, n_sampled, saturates)


@cache  # since building it would be a fiftieth of such a fit
def small_plan(may_separate: bool, certified: bool) -> Plan:
    """Return the plan for a problem so small that Python takes most of a step's time."""
    newton: tuple[Method, ...] = (NewtonCholesky(),)
    if may_separate:
        newton = NewtonCholesky(most_cuts=MOST_CUTS), InteriorPoint(with_matrix=True), *newton
    return Plan((PlainNewton(), *newton), aim=Aim.ROUND_OFF if certified else Aim.TOLERANCE)


def uneliminated_plan(shape: Shape, penalty: Penalty, request: Request, certified: bool, warm: bool) -> Plan:
    """Return the plan that treats levels like any column. Under L1, soft thresholds may try first."""
    ordinary = copy(shape)
    ordinary.n_wide = 0
    chosen = plan(ordinary, penalty, request, certified, warm)
    if not (suits_elimination(shape, request.solver) and suits_thresholds(shape)):
        return chosen
    first = newton_cholesky(shape, ThresholdedSystem, request.needs_dual_point)
    n_sampled = 0 if warm else sample_rows(shape)
    beginning = Beginning.SAMPLE if n_sampled else Beginning.GIVEN
    return Plan(
        (replace(first, most_cuts=MOST_CUTS), *chosen.methods), beginning, chosen.aim, False, n_sampled
    )


def system_of(shape: Shape, solver: str | Schedule) -> SystemKind:
    if shape.n_wide:
        return EliminatedSystem
    return SweptSystem if solver == "cd" else WholeSystem


def aim_of(shape: Shape, penalty: Penalty, with_hessian: bool) -> Aim:
    if with_hessian and shape.n_terms * shape.term_cost <= NEGLIGIBLE_COST:
        return Aim.ROUND_OFF
    if shape.has_arrowhead and not penalty.l1.any():
        return Aim.STANDARD_ERRORS
    return Aim.TOLERANCE


def newton_cholesky(shape: Shape, system: SystemKind, needs_dual_point: bool) -> NewtonCholesky:
    """Return Newton's method on a sample of the Hessian's terms, unless that would save little."""
    affordable = max(SAMPLED_PASS_FRACTION * shape.pass_cost, fixed_hessian_cost(shape), NEGLIGIBLE_COST)
    n_terms = max(TERMS_PER_COEFFICIENT * shape.n_coefficients, affordable / shape.term_cost)
    is_dear = n_terms <= shape.n_terms / 2
    exact = NewtonCholesky(system=system)
    if not shape.in_memory:  # where a sample would save no reading
        return replace(exact, reuse=is_dear)
    if is_dear and suits_sampled_hessian(shape):
        return replace(exact, n_terms=n_terms, certify_from_sample=not needs_dual_point)
    return replace(exact, reuse=suits_hessian_reuse(shape))


def hessian_free(
    shape: Shape, penalty: Penalty, by_columns: bool, cholesky: NewtonCholesky
) -> tuple[NewtonCG | NewtonCholesky, ...]:
    """Return Newton-CG, and the method with a Hessian that takes over if it crawls."""
    if not shape.has_arrowhead:
        return (NewtonCG(by_columns),)
    n_hessians = CG_HESSIANS if penalty.is_smooth else NONSMOOTH_CG_HESSIANS
    most_passes = max(LEAST_CG_PASSES, n_hessians * hessian_passes(shape))
    return NewtonCG(by_columns, most_passes, MOST_CG_STEPS), cholesky


def dual_ascent(shape: Shape, penalty: Penalty, request: Request) -> DualAscent:
    epochs = EPOCHS_PER_ROUND if request.restricted else EPOCHS_PER_ITERATION
    certifiable = shape.n_outputs * len(penalty.unpenalised_features) <= DUAL_UNPENALISED_COEFFICIENTS
    return DualAscent(epochs, DUAL_HESSIANS * hessian_passes(shape), certifiable, dual_copies(shape, penalty))


def with_interior_point(
    newton: tuple[NewtonCG | NewtonCholesky, ...], shape: Shape, penalty: Penalty
) -> tuple[Method, ...]:
    """Let the interior-point method step in if Newton's first attempt meets rows one at a time."""
    if not suits_interior_point(shape, penalty):
        return newton
    is_affordable = not shape.n_wide and hessian_passes(shape, np.inf) <= INTERIOR_HESSIAN_PASSES
    with_matrix = is_affordable or not penalty.is_smooth
    second_attempt = newton[-1:] if with_matrix else newton
    return replace(newton[0], most_cuts=MOST_CUTS), InteriorPoint(with_matrix), *second_attempt


def sample_rows(shape: Shape) -> int:
    """Return the size of the sample whose fit is the start, or zero if there is to be none."""
    least = SAMPLE_ROWS_PER_COEFFICIENT * shape.n_coefficients
    if not shape.in_memory:  # the first pass has kept as many as fit in memory
        return shape.n_rows if shape.n_rows >= least else 0
    n_rows = shape.n_rows // SAMPLE_RATIO
    return n_rows if shape.is_compiled and n_rows >= max(SMALLEST_SAMPLE, least) else 0


def is_enough_of_a_sample(shape: Shape, n_rows: int) -> bool:
    """Return whether a sample, which can come out smaller than was asked, is still worth fitting."""
    least = max(SMALLEST_SAMPLE if shape.in_memory else 0, SAMPLE_ROWS_PER_COEFFICIENT * shape.n_coefficients)
    return 2 * n_rows >= least


def is_mostly_penalised(shape: Shape, penalty: Penalty) -> bool:
    return 2 * len(penalty.unpenalised_features) < shape.n_features


def allows_zero(penalty: Penalty) -> bool:
    return bool((penalty.lower[:-1] <= 0).all() and (penalty.upper[:-1] >= 0).all())


def suits_plain_newton(shape: Shape) -> bool:
    return not shape.is_compiled and shape.n_outputs == 1 and shape.n_features <= SMALL_FEATURES


def suits_hessian(shape: Shape, penalty: Penalty) -> bool:
    if not shape.has_arrowhead:
        return False
    few = FEW_COEFFICIENTS if penalty.is_smooth else NONSMOOTH_FEW_COEFFICIENTS
    if shape.n_coefficients <= few or not shape.in_memory or not is_mostly_penalised(shape, penalty):
        return True
    if shape.n_wide:
        return hessian_passes(shape) <= ELIMINATED_HESSIAN_PASSES
    has_quick_rival = penalty.is_smooth or suits_dual_ascent(shape, penalty, "auto")
    return hessian_passes(shape) <= (HESSIAN_PASSES if has_quick_rival else NONSMOOTH_HESSIAN_PASSES)


def suits_elimination(shape: Shape, solver: str | Schedule) -> bool:
    return shape.has_arrowhead and solver in ("auto", "newton")


def suits_saturation(shape: Shape, penalty: Penalty) -> bool:
    return bool(shape.n_wide) and not is_mostly_penalised(shape, penalty)


def suits_thresholds(shape: Shape) -> bool:
    return shape.n_outputs == 1 and (
        not shape.in_memory or hessian_passes(shape) <= ELIMINATED_HESSIAN_PASSES
    )


def suits_sampled_hessian(shape: Shape) -> bool:
    return shape.in_memory and shape.is_compiled


def suits_hessian_reuse(shape: Shape) -> bool:
    return shape.n_terms * shape.term_cost > NEGLIGIBLE_COST


def suits_working_set(shape: Shape, penalty: Penalty) -> bool:
    if shape.n_features <= WORKING_SET_FEATURES or 2 * np.count_nonzero(penalty.l1) <= shape.n_features:
        return False
    # Of tall, dense data it would be a copy, and beside a Hessian it would only add passes.
    return not (shape.is_tall and (not shape.is_sparse or suits_hessian(shape, penalty)))


def needs_too_large_a_table(shape: Shape, solver: str | Schedule) -> bool:
    """Return whether to avoid methods that keep float64 for each row and class, unless `cd` asks for one."""
    return shape.is_chunked and shape.is_tall and solver != "cd"


def suits_dual_ascent(shape: Shape, penalty: Penalty, solver: str | Schedule) -> bool:
    has_sparse_rows = shape.in_memory and shape.is_sparse and solver in ("auto", "cd")
    if needs_too_large_a_table(shape, solver):
        return False
    return has_sparse_rows and not penalty.is_bounded and is_mostly_penalised(shape, penalty)


def suits_column_sweeps(shape: Shape, penalty: Penalty, solver: str | Schedule) -> bool:
    if not (shape.in_memory and shape.is_compiled):
        return False
    if not shape.is_sparse and shape.is_tall:  # they need a transposed copy
        return False
    if needs_too_large_a_table(shape, solver):
        return False
    return solver == "cd" or (solver == "auto" and not penalty.is_smooth and shape.n_rows <= SWEPT_ROWS)


def suits_rough_sweeps(shape: Shape) -> bool:
    return not shape.is_sparse and shape.n_coefficients > ROUGH_HESSIAN_COEFFICIENTS


def suits_row_space(shape: Shape, penalty: Penalty) -> bool:
    is_wide = 2 * shape.n_rows < shape.n_features and shape.n_rows <= HESSIAN_LIMIT
    return is_wide and not shape.is_sparse and not len(penalty.unpenalised_features)


def suits_lbfgs(shape: Shape) -> bool:
    return shape.is_tall and (shape.n_outputs == 1 or shape.is_chunked) and not shape.is_sparse


def suits_interior_point(shape: Shape, penalty: Penalty) -> bool:
    if not shape.in_memory or shape.n_rows > SEPARABLE_ROWS_PER_FEATURE * shape.n_features:
        return False
    # Under L1 or bounds it needs a matrix. Softmax's is singular, which makes its active-set solves crawl.
    can_solve = penalty.is_smooth or (shape.n_outputs == 1 and shape.n_coefficients <= HESSIAN_LIMIT)
    return can_solve and is_mostly_penalised(shape, penalty)


def suits_whitening(shape: Shape, schedule: Schedule) -> bool:
    if schedule.learning_rate is not None:
        return False
    if schedule.batch_size is None:
        return True
    batch_cost = schedule.batch_size * shape.n_outputs * shape.n_entries / shape.n_rows
    is_affordable = shape.n_coefficients**2 <= max(WHITENING_COST_RATIO * batch_cost, NEGLIGIBLE_WHITENING)
    return is_affordable and schedule.batch_size < shape.n_rows


def suits_batched_path(shape: Shape, request: Request) -> bool:
    is_large = shape.n_entries >= max(
        BATCHED_ENTRIES, BATCHED_ENTRIES_PER_HESSIAN_ENTRY * shape.n_coefficients**2
    )
    has_hessian = shape.n_outputs == 1 and shape.n_coefficients <= HESSIAN_LIMIT
    return is_large and has_hessian and isinstance(request.solver, str)


def suits_screened_path(shape: Shape, penalty: Penalty, request: Request) -> bool:
    is_wide = np.count_nonzero(penalty.l1) >= max(SCREENED_FEATURES, shape.n_features / 2)
    return bool(is_wide) and shape.n_outputs == 1 and isinstance(request.solver, str)

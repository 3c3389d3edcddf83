"""The part of the plan that is about many fits: whether they share passes, and how they use threads."""

import math

from fastlogreg.objective.interface import HESSIAN_LIMIT, Shape
from fastlogreg.objective.penalty import Penalty
from fastlogreg.solvers.costs import PASS_OVERHEAD, dual_copies
from fastlogreg.solvers.plan import (
    Request,
    suits_dual_ascent,
    suits_hessian,
    suits_working_set,
)

# With k threads, the kernels of one fit become about k to this power times as quick.
USUAL_SCALING = 0.7
# Working sets and dual ascent scale less well.
POOR_SCALING = 0.5
# Fits that run side by side cannot start from each other, so they must promise at least this speed-up.
LEAST_SPEED_UP = 1.4

# The memory that a fit takes for each coefficient and each margin, and for each entry of X that it copies.
BYTES_PER_UNKNOWN = 100
BYTES_PER_COPIED_ENTRY = 12

# A model is fitted within one kernel up to this many coefficients, and entries in its rows.
SMALL_COEFFICIENTS = 128
SMALL_ENTRIES = 2**19
# Past this many coefficients, its Hessians cost more than passes that it can share with others.
NARROW_COEFFICIENTS = 48
# Models share passes if they are at least this many, and the shared basis costs each at most these passes.
LOCKSTEP_MODELS = 4
LOCKSTEP_SET_UP_PASSES = 10
# The cost of that basis, over the cube of the number of coefficients.
BASIS_COST = 10
# Vectors in the span of sparse rows must be no longer than those of features, and cheap beside a pass.
SPAN_FEATURES_PER_ROW = 1
SPAN_ENTRIES_PER_ROW = 30


def suits_batching(request: Request, max_iter: int) -> bool:
    """Return whether `fit_many` may use anything but the driver."""
    return request.solver in ("auto", "newton") and max_iter > 1


def most_small_rows(shape: Shape, can_share_passes: bool) -> int:
    """Return the most rows that a model may have to be fitted within one kernel."""
    limit = NARROW_COEFFICIENTS if can_share_passes else SMALL_COEFFICIENTS
    return SMALL_ENTRIES // shape.n_coefficients if shape.n_coefficients <= limit else 0


def suits_shared_basis(shape: Shape, penalty: Penalty, n_models: int) -> bool:
    """Return whether models with the same rows and penalty should share passes and a preconditioner."""
    if shape.is_sparse or not (shape.is_tall and penalty.is_smooth) or shape.n_coefficients > HESSIAN_LIMIT:
        return False
    set_up_passes = BASIS_COST * shape.n_coefficients**3 / (shape.pass_cost + PASS_OVERHEAD)
    return n_models >= max(LOCKSTEP_MODELS, set_up_passes / LOCKSTEP_SET_UP_PASSES)


def suits_row_span(shape: Shape, penalty: Penalty, n_models: int) -> bool:
    """Return whether such models should share passes in the span of their rows, some on each thread."""
    is_wide = SPAN_FEATURES_PER_ROW * shape.n_rows <= shape.n_features
    has_long_rows = shape.n_entries >= SPAN_ENTRIES_PER_ROW * shape.n_rows
    return (
        shape.is_sparse
        and is_wide
        and has_long_rows
        and penalty.is_ridge
        and n_models >= LOCKSTEP_MODELS * shape.n_threads
    )


def speed_up(shape: Shape, kernel_speed_up: float) -> float:
    """Return the speed-up of a pass together with the Python around it, by Amdahl's law."""
    return (shape.pass_cost + PASS_OVERHEAD) / (shape.pass_cost / kernel_speed_up + PASS_OVERHEAD)


def most_fits_at_once(shape: Shape) -> int:
    """Return how many fits keep the GIL busy all the time, so that more would only wait for it."""
    return math.ceil(1 + shape.pass_cost / PASS_OVERHEAD)


def suits_side_by_side(shape: Shape, penalty: Penalty, request: Request, n_at_once: float) -> bool:
    """Return whether this many fits at once, on a thread each, are quicker than fits that share threads."""
    if suits_dual_ascent(shape, penalty, request.solver) and not suits_hessian(shape, penalty):
        shared = dual_copies(shape, penalty) ** POOR_SCALING
    else:
        shared = shape.n_threads ** (POOR_SCALING if suits_working_set(shape, penalty) else USUAL_SCALING)
    return speed_up(shape, n_at_once) > max(speed_up(shape, shared), LEAST_SPEED_UP)


def fit_bytes(shape: Shape, penalty: Penalty) -> int:
    """Return about how much memory a fit takes besides X. Working sets and column sweeps copy X."""
    n_bytes = BYTES_PER_UNKNOWN * (shape.n_coefficients + shape.n_rows * shape.n_outputs)
    if (
        shape.n_other_coefficients <= HESSIAN_LIMIT
    ):  # a Hessian, its factor, and the sums that it is made from
        n_bytes += 3 * 8 * shape.n_other_coefficients * shape.n_coefficients
    if shape.n_wide or not penalty.is_smooth:
        n_bytes += BYTES_PER_COPIED_ENTRY * shape.n_entries
    return n_bytes

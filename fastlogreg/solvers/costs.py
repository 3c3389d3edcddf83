"""What a Hessian costs, in the units of `Shape.pass_cost` or in passes, and how many copies threads repay."""

import numpy as np

from fastlogreg.objective.interface import Shape
from fastlogreg.objective.penalty import Penalty

# The cost of the Python around a Hessian product.
PASS_OVERHEAD = 2e6
# The cost of deciding whether to draw one term of the Hessian.
DRAW_COST = 20
# The cost of each entry that joins a level to another column, apart from the product that eliminates it.
CROSS_ENTRY_COST = 150
# A sampled Hessian errs by about √(coefficients / terms), so this many give a step that is right to a fifth.
TERMS_PER_COEFFICIENT = 30

# Dual ascent on k copies of the coefficients takes up to √k times the epochs, so more than this gain little.
MOST_COPIES = 16
# That loss is repaid only by this many entries × outputs for each copy.
WORK_PER_COPY = 2**18
# Under L2 alone even a second copy can add half to the epochs, so X must have the work for this many.
LEAST_SMOOTH_COPIES = 20
# Copies are averaged after every epoch, so each must serve this many entries for each of its columns.
ENTRIES_PER_COPIED_COLUMN = 5


def fixed_hessian_cost(shape: Shape) -> float:
    """Return the cost of deciding which terms to draw, and of factoring their sum."""
    n_others = shape.n_other_coefficients
    cross_entries = shape.n_outputs * shape.n_wide * n_others
    return DRAW_COST * shape.n_terms + n_others**3 / 6 + cross_entries * (CROSS_ENTRY_COST + n_others / 2)


def hessian_passes(shape: Shape, terms_per_coefficient: float = TERMS_PER_COEFFICIENT) -> float:
    """Return the cost of drawing and factoring a Hessian, in passes. It is infinite past the limit."""
    if not shape.has_arrowhead:
        return np.inf
    n_terms = min(shape.n_terms, terms_per_coefficient * shape.n_coefficients)
    return (fixed_hessian_cost(shape) + n_terms * shape.term_cost) / (shape.pass_cost + PASS_OVERHEAD)


def dual_copies(shape: Shape, penalty: Penalty) -> int:
    """Return how many threads should run dual ascent, each on its own copy of the coefficients."""
    if penalty.is_smooth and shape.n_entries * shape.n_outputs < LEAST_SMOOTH_COPIES * WORK_PER_COPY:
        return 1
    entries_per_copy = max(ENTRIES_PER_COPIED_COLUMN * shape.n_features, WORK_PER_COPY // shape.n_outputs)
    return max(1, min(shape.n_threads, MOST_COPIES, shape.n_entries // entries_per_copy))

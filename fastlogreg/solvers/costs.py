"""What a Hessian costs, in the units of `Shape.pass_cost`, or in passes."""

import numpy as np

from fastlogreg.objective.interface import Shape

# The cost of the Python around a Hessian product.
PASS_OVERHEAD = 2e6
# The cost of deciding whether to draw one term of the Hessian.
DRAW_COST = 20
# The cost of each entry that joins a level to another column, apart from the product that eliminates it.
CROSS_ENTRY_COST = 150
# A sampled Hessian errs by about √(coefficients / terms), so this many give a step that is right to a fifth.
TERMS_PER_COEFFICIENT = 30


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

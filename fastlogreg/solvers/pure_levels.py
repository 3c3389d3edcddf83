"""A start for unpenalised levels in which some class never occurs.

Their coefficients have no finite optimum. A Newton step would take them only about 1 further in log-odds, so
they start where their rows' loss is already negligible. That halves the steps, and decides nothing: only
`certificates/separation.py` says that a fit is separated.
"""

import numpy as np

from fastlogreg.objective.contests import sums_by_class
from fastlogreg.objective.penalised_loss import Objective
from fastlogreg.solvers.certificates.separation import lacking_classes

# This leaves such a row a loss of about 1e-13.
SATURATED_LOG_ODDS = 30
# Such a level exceeds this in the fit of a sample. If no level does, the pass that looks for them is skipped.
DRIFTED = 3


def with_pure_levels_saturated(objective: Objective, start: np.ndarray | None) -> np.ndarray:
    """Return `start`, or the null model, with each class made very unlikely in the levels that lack it."""
    loss, penalty = objective
    if start is not None and not (np.abs(start) * (loss.column_bounds == 1) > DRIFTED)[:, :-1].any():
        return start
    sums, squares = loss.total(sums_by_class)
    is_level = (sums == squares).all(axis=0)  # as it is for a column of 0 and 1
    is_level &= penalty.smooth_columns & (penalty.l2 == 0)
    is_level[-1] = False
    direction = lacking_classes(sums, squares, loss.class_totals > 0, np.ones(len(is_level)))
    start = objective.null_model() if start is None else start
    return penalty.balance(start + SATURATED_LOG_ODDS * np.where(is_level, direction, 0))

"""Fits in which most coefficients stay at zero: solve on a few columns, let the full gradient add more."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from fastlogreg.data.rows import Rows
from fastlogreg.solvers.newton import first_point, visit
from fastlogreg.solvers.penalty import Penalty
from fastlogreg.solvers.stopping import Progress, Result, Status, Stop

# A round may add as many columns as are in use, or one for every so many rows, or this many.
ROWS_PER_NEW_COLUMN, LEAST_NEW_COLUMNS = 10, 50
# Columns that are close to entering come along, up to this share of those that are wanted.
SPARE_SHARE = 0.2
# A round is solved to this share of what its entering columns promise.
ROUGH_SHARE = 0.01
# When they promise less than this many allowed gaps, the round is solved in full and proven.
FINAL_GAPS = 300


def solve_on_working_sets(
    rows: Rows,
    penalty: Penalty,
    start: np.ndarray | None,
    stop: Stop,
    progress: Progress,
    solve: Callable[[Rows, Penalty, np.ndarray, Stop], Result],
) -> Result:
    """A proof on the working set holds for all columns if no other column's slope exceeds its L1 penalty."""
    point = first_point(rows, penalty, start, with_matrix=False)
    lengths = np.sqrt(point.at.curvature.moments()[1].max(axis=0)[:-1]) + np.finfo(float).tiny
    rows.reach  # noqa: B018 (found once, for all the subsets)
    chosen, subset, proven = np.empty(0, np.intp), None, None
    for iteration in range(stop.max_iter + 1):
        progress.record(point.objective)
        used = point.coef[:, :-1].any(axis=0) | (penalty.l1[:-1] == 0)
        with np.errstate(over="ignore"):  # an empty column is infinitely far from entering
            excess = open_slopes(penalty, point.at.gradient).max(axis=0) - penalty.l1[:-1]
            urge = np.where(used, np.inf, excess / lengths)
        outside = urge > 0
        outside[chosen] = False
        if proven and (not outside.any() or proven.status is Status.SEPARATED):
            return widened(proven, chosen, point.coef)
        if iteration == stop.max_iter:
            break
        promise = np.sum(urge[(urge > 0) & ~used] ** 2) / 2
        # A huge cell can make rough rounds stop at once, or overshoot, however much is promised.
        stuck = iteration and (not outside.any() or point.objective >= progress.entries[-2][0])
        final = proven or stuck or promise <= FINAL_GAPS * stop.allowed_gap(point.objective)
        if subset is None or outside.any():
            wanted = most_urgent(urge, rows.n_rows)
            chosen = np.union1d(chosen, wanted) if proven else wanted  # so that rounds cannot cycle
            subset = rows.columns(chosen)
        promise = min(promise, point.objective)
        rough = Stop(ROUGH_SHARE * promise / point.objective, stop.max_iter, proven=False)
        kept = np.append(chosen, -1)
        start = np.asarray(point.coef[:, kept], order=rows.order)  # type: ignore[call-overload]
        result = solve(subset, penalty.columns(chosen), start, stop if final else rough)
        coef = point.coef
        del point  # with many classes, its arrays are large
        coef[:, kept] = result.coef
        point, proven = visit(rows, penalty, coef, with_matrix=False), result if final else None
    return Result(point.coef, Status.OUT_OF_ITERATIONS, "cd")


def widened(result: Result, subset: np.ndarray, coef: np.ndarray) -> Result:
    """A result for a subset of the features, written into `coef`, which holds all of them."""
    coef[:, np.append(subset, -1)] = result.coef
    return replace(
        result, coef=coef, separated=None if result.separated is None else subset[result.separated]
    )


def open_slopes(penalty: Penalty, gradient: np.ndarray) -> np.ndarray:
    """The size of each feature's slope at zero, unless a bound blocks the way down."""
    slopes = gradient[:, :-1]
    return np.abs(slopes) * np.where(slopes > 0, penalty.lower[:-1] < 0, penalty.upper[:-1] > 0)


def most_urgent(urge: np.ndarray, n_rows: int) -> np.ndarray:
    n_used = int(np.count_nonzero(urge == np.inf))
    wanted = (1 + SPARE_SHARE) * int(np.count_nonzero(urge > 0)) + LEAST_NEW_COLUMNS / 2
    size = int(min(wanted, n_used + max(n_used, n_rows / ROWS_PER_NEW_COLUMN, LEAST_NEW_COLUMNS), len(urge)))
    return np.sort(np.argpartition(-urge, size - 1)[:size])

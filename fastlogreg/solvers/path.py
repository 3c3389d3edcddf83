"""Fits along a rising sequence of C, each started from those before it, and the range of C worth trying."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fastlogreg.data.rows import Rows
from fastlogreg.solvers.choice import solve
from fastlogreg.solvers.epochs import Schedule
from fastlogreg.solvers.newton import null_model
from fastlogreg.solvers.penalty import Penalty
from fastlogreg.solvers.stopping import Progress, Result, Status, Stop

# Keeps round-off from letting a coefficient in at the very start of an L1 path.
JUST_BEFORE = 1 - 1e-9
# An L1 path spans at least this ratio, and on tall data ends at this share of any gradient's noise.
SHORTEST_SPAN, NOISE_SHARE = 100, 0.03
# An L2 path runs from this many times the largest curvature to this share of a small one.
STRONG_RIDGE, WEAK_RIDGE = 10, 1e-3
# A column in huge units, with more than this many times the median curvature, must not stretch the grid.
OUTSIZED = 1e4
# For data that suggests no range, such as constant columns.
USUAL_RANGE = 1e-4, 1e4


class Stage(NamedTuple):
    result: Result
    loss: float
    n_iter: int


def at_C(unit: Penalty, C: float) -> Penalty:
    """From the penalty at C = 1."""
    return replace(unit, l1=unit.l1 / C, l2=unit.l2 / C)


def fully_shrunk(rows: Rows, unit: Penalty, stop: Stop) -> np.ndarray:
    """The limit of the fit as C falls to zero: only the intercept and the unpenalised columns are fitted."""
    penalised, nearest = unit.l1 + unit.l2 > 0, np.clip(0, unit.lower, unit.upper)
    lower, upper = (np.where(penalised, nearest, side) for side in (unit.lower, unit.upper))
    kept = ((lower != 0) | (upper != 0))[:-1]
    kept[0] = True  # a matrix needs a column
    subset = np.flatnonzero(kept)
    few, held = rows.columns(subset), replace(unit, lower=lower, upper=upper).columns(subset)
    coef = null_model(rows, unit)[0]
    coef[:, np.append(subset, -1)] = solve(few, held, None, replace(stop, relative_gap=0), Progress(few)).coef
    return coef


def useful_range(rows: Rows, unit: Penalty, stop: Stop) -> tuple[float, float]:
    """From a C that leaves the model (all but) empty to one at which the penalty hardly matters."""
    mean, variance = rows.moments()
    total = rows.class_totals.sum()
    shares = rows.class_totals / total
    curvature = total * np.mean(shares * (1 - shares)) * (variance + mean**2 * (not rows.has_intercept))
    n_rows = max(total, rows.n_rows)  # so that whole weights act as repeated rows
    l1, l2 = unit.l1[:-1], unit.l2[:-1]
    first, last = USUAL_RANGE[0], 0.0
    if (ridged := (l2 > 0) & (curvature > 0)).any():
        halving = curvature[ridged] / l2[ridged]  # the 1 / C that halves each column's coefficient
        halving = np.minimum(halving, OUTSIZED * np.median(halving))
        first = 1 / max(STRONG_RIDGE * halving.max(), halving.sum())
        last = 1 / (WEAK_RIDGE * max(np.quantile(halving, 0.1), halving.sum() / n_rows))
    if (kinked := (l1 > 0) & (curvature > 0)).any():
        coef = fully_shrunk(rows, unit, stop)
        pull = np.abs(at_C(unit, np.inf).steepest(coef, rows.evaluate(coef).gradient)).max(axis=0)[:-1]
        noise = np.sqrt(curvature[kinked]) / l1[kinked]
        first = JUST_BEFORE / ((pull[kinked] / l1[kinked]).max() or noise.max())
        weakest = np.median(noise) if len(noise) > n_rows else NOISE_SHARE * noise.min()
        last = max(last, SHORTEST_SPAN * first, 1 / weakest)
    return (first, last) if last else USUAL_RANGE


def follow_path(
    rows: Rows,
    unit: Penalty,
    Cs: np.ndarray,
    stop: Stop,
    solver: str | Schedule,
    guide: np.ndarray | None = None,
) -> Iterator[Stage]:
    """Fit at each of the rising `Cs`. `guide` is the path of similar rows, such as another fold's."""
    if np.count_nonzero(rows.class_totals) < 2:  # a fold may lack a class
        coef, loss = null_model(rows, unit)
        yield from [Stage(Result(coef, Status.CONVERGED, str(solver)), loss, 0)] * len(Cs)
        return
    recent: list[np.ndarray] = []
    for i, C in enumerate(Cs):
        penalty, progress = at_C(unit, C), Progress(rows)
        if not recent:
            start = None if guide is None else guide[0]
        elif guide is not None:
            start = moved(recent[-1], guide[i] - guide[i - 1], penalty)
        else:
            start = moved(recent[-1], trend(recent, Cs[i - len(recent) : i + 1]), penalty)
        result = solve(rows, penalty, start, stop, progress, solver)
        recent = [*recent[-1:], result.coef]
        yield Stage(result, progress.entries[-1][0] - penalty.value(result.coef), len(progress.entries) - 1)


def trend(recent: list[np.ndarray], Cs: np.ndarray) -> np.ndarray:
    """The next change of the coefficients if they are linear in 1 / C, as they are for a quadratic loss."""
    changes = np.diff(1 / Cs)
    return (recent[-1] - recent[0]) * (min(1, changes[-1] / changes[0]) if changes[0] else 0)


def moved(coef: np.ndarray, change: np.ndarray, penalty: Penalty) -> np.ndarray:
    """`coef + change`, except that no coefficient under L1 leaves or crosses zero."""
    guess = coef + change
    if not penalty.is_smooth:
        guess[(guess * coef <= 0) & (penalty.l1 > 0)] = 0
    return guess

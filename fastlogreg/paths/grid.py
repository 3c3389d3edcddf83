"""The values of C that matter for some data.

A column's coefficient changes over a few decades of C, whose place depends on the column's scale. A grid
is spread evenly in log C over the main range, which serves the bulk of the columns. It is sparser over the
ranges of columns in very different units, and skips the decades between, where nothing changes.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fastlogreg.objective.interface import Loss
from fastlogreg.objective.penalised_loss import Objective, null_loss
from fastlogreg.objective.penalty import Penalty
from fastlogreg.solvers.driver import solve
from fastlogreg.solvers.plan import Request
from fastlogreg.solvers.tolerance import Stop

# Keeps round-off from letting a coefficient in at the very start of an L1 path.
JUST_BEFORE = 1 - 1e-9
# An L1 path spans at least this ratio of C.
SHORTEST_SPAN = 100
# On tall data it ends where the penalty is this fraction of the smallest standard deviation of any gradient.
NOISE_FRACTION = 0.03
# An L2 path runs from STRONG_RIDGE times the largest curvature to WEAK_RIDGE times a small one.
STRONG_RIDGE = 10
WEAK_RIDGE = 1e-3
# That small one is this quantile, so that a few rare columns do not stretch the range.
SMALL_CURVATURE_QUANTILE = 0.1
# A single column's range ends where it is shrunk by this fraction.
COLUMN_RIDGE = 1e-2
# A column whose scale is this many times the median, or that far below, must not stretch the main range.
OUTLYING_SCALE = 100
# Outside the main range a grid is this much sparser, so that a stray column takes about one value in ten.
OUTLYING_DENSITY = 0.25
# A grid's density is laid out on this many cells.
N_CELLS = 1000
# The inverse of a smaller curvature could overflow.
LEAST_CURVATURE = 1e-250
# For data that suggests no range, such as constant columns.
USUAL_RANGE = 1e-4, 1e4
# A grid grows at most this many times, each time by half a decade to a decade of C. The spans are in log C.
MOST_EXTENSIONS = 8
DECADE = float(np.log(10))
# It does not grow for a gain below this fraction of the best score.
LEAST_GAIN = 5e-4
# On separable data the best loss tends to zero, so it counts as at least this fraction of the worst.
LEAST_SCORE = 0.01
# A step of more than a decade, and of this many times the main range's, is in a sparse part of the grid.
SPARSE_STEP = 1.5


class Ranges(NamedTuple):
    """Holds the ends of the main range of C, and those of each column's own."""

    first: float
    last: float
    column_firsts: np.ndarray = np.empty(0)
    column_lasts: np.ndarray = np.empty(0)


def penalty_at(unit: Penalty, C: float) -> Penalty:
    """Return the penalty at C, given that at C = 1."""
    return Penalty(unit.l1 / C, unit.l2 / C, unit.lower, unit.upper)


def fully_shrunk(loss: Loss, unit: Penalty, stop: Stop) -> np.ndarray:
    """Return the fit's limit as C falls to zero, which has only the intercept and unpenalised columns."""
    is_penalised = unit.l1 + unit.l2 > 0
    nearest_to_zero = np.clip(0, unit.lower, unit.upper)
    lower, upper = (np.where(is_penalised, nearest_to_zero, side) for side in (unit.lower, unit.upper))
    is_kept = ((lower != 0) | (upper != 0))[:-1]
    is_kept[0] = True  # a matrix needs a column
    restriction = Objective.of(loss, replace(unit, lower=lower, upper=upper)).restrict(
        np.flatnonzero(is_kept)
    )
    return restriction.widen(
        solve(restriction.objective, None, replace(stop, relative_gap=0), Request()).coef
    )


def count_harmless_columns(loss: Loss) -> int:
    """Return how many columns can go unpenalised without a noticeable cost on held-out rows.

    As in Akaike's criterion, each free coefficient adds about a half to the sum of the rows' losses. Only
    cross-validation may ignore such columns, since a path is meant to show every coefficient shrink.
    """
    summed_loss = null_loss(loss) / min(1, loss.mean_weight)
    return int(2 * LEAST_GAIN * summed_loss / loss.n_outputs)


def useful_ranges(loss: Loss, unit: Penalty, stop: Stop, n_harmless: int) -> list[Ranges]:
    """Return the ranges over which the penalty's parts take the model from all but empty to all but free.

    If there are at most `n_harmless` columns in huge units, an L2 penalty need not start by shrinking them.
    """
    mean, variance = loss.moments()
    total = loss.class_totals.sum()
    priors = loss.class_totals / total
    mean_square = variance if loss.has_intercept else variance + mean**2
    curvature = total * np.mean(priors * (1 - priors)) * mean_square  # the null model's Hessian diagonal
    n_rows = int(max(total, loss.n_rows))  # so that whole weights act as repeated rows
    l1 = unit.l1[:-1]
    l2 = unit.l2[:-1]
    ranges = []
    if (has_l2 := (l2 > 0) & (curvature > LEAST_CURVATURE)).any():
        ranges.append(l2_ranges(curvature[has_l2] / l2[has_l2], n_rows, n_harmless))
    if (has_l1 := (l1 > 0) & (curvature > LEAST_CURVATURE)).any():
        coef = fully_shrunk(loss, unit, stop)
        bounds_only = penalty_at(unit, np.inf)
        gradient = bounds_only.min_norm_subgradient(coef, loss.evaluate(coef).gradient)
        entering = np.abs(gradient).max(axis=0)[:-1][has_l1] / l1[has_l1]
        lasso = l1_ranges(entering, np.sqrt(curvature[has_l1]) / l1[has_l1], n_rows)
        # Until a coefficient enters, the L2 part has nothing to shrink.
        return [lasso, *(not_before(ridge, lasso) for ridge in ranges)]
    return ranges or [Ranges(*USUAL_RANGE)]


def l2_ranges(halving: np.ndarray, n_rows: int, n_harmless: int) -> Ranges:
    """Return the ranges of an L2 penalty.

    For each column, `halving` is the penalty's strength, 1 / C, that halves its coefficient.
    """
    typical = np.median(halving)
    not_tiny = halving[halving >= typical / OUTLYING_SCALE**2]
    capped = np.minimum(not_tiny, typical * OUTLYING_SCALE**2)
    # Correlated columns resist together. The sum of their curvatures bounds that in any direction.
    first = 1 / max(STRONG_RIDGE * capped.max(), capped.sum())
    crowding = max(1, len(halving) / n_rows)  # on wide data, many columns share each direction
    last = 1 / (WEAK_RIDGE * np.quantile(capped, SMALL_CURVATURE_QUANTILE, method="lower") * crowding)
    is_relevant = can_matter(halving, n_rows)
    is_huge = halving > capped.max()
    if np.count_nonzero(is_huge) <= n_harmless:
        is_relevant &= ~is_huge
    relevant = halving[is_relevant]
    return Ranges(first, last, 1 / (STRONG_RIDGE * relevant), 1 / (COLUMN_RIDGE * crowding * relevant))


def l1_ranges(entering: np.ndarray, noise: np.ndarray, n_rows: int) -> Ranges:
    """Return the ranges of an L1 penalty.

    For each column, `entering` is the 1 / C at which the penalty equals its gradient in the empty model, and
    `noise` is the 1 / C at which it equals that gradient's standard deviation.
    """
    entering = entering if entering.any() else noise
    typical = np.median(noise)
    capped = entering * np.minimum(1, OUTLYING_SCALE * typical / noise)
    first = JUST_BEFORE / capped.max()
    if len(noise) > n_rows:
        noise_fraction = 1.0
        weakest = typical
    else:
        noise_fraction = NOISE_FRACTION
        weakest = NOISE_FRACTION * noise[noise >= typical / OUTLYING_SCALE].min()
    last = max(SHORTEST_SPAN * first, 1 / weakest)
    column_firsts = JUST_BEFORE / np.clip(noise, entering, entering.max())
    column_lasts = 1 / (noise_fraction * noise)
    is_relevant = can_matter(noise, n_rows) | (entering == entering.max())
    return Ranges(
        first, last, column_firsts[is_relevant], np.maximum(column_firsts, column_lasts)[is_relevant]
    )


def can_matter(scales: np.ndarray, n_rows: int) -> np.ndarray:
    """Mark the `n_rows` columns of largest scale. Those fit every row before a smaller one has any effect."""
    n_smaller = max(0, len(scales) - n_rows)
    return scales >= np.partition(scales, n_smaller)[n_smaller]


def not_before(ranges: Ranges, earlier: Ranges) -> Ranges:
    """Return `ranges`, cut so that they begin no sooner than `earlier` do."""
    least = earlier.column_firsts.min()
    column_firsts = np.maximum(ranges.column_firsts, least)
    column_lasts = np.maximum(ranges.column_lasts, least)
    return Ranges(earlier.first, max(ranges.last, earlier.first), column_firsts, column_lasts)


def spread(all_ranges: list[Ranges], count: int) -> np.ndarray:
    """Return `count` rising values of C that cover all the ranges."""
    first = np.log(min(ranges.first for ranges in all_ranges))
    last = np.log(max(ranges.last for ranges in all_ranges))
    column_firsts = np.sort(np.log(np.concatenate([ranges.column_firsts for ranges in all_ranges])))
    column_lasts = np.sort(np.log(np.concatenate([ranges.column_lasts for ranges in all_ranges])))
    edges = np.linspace(column_firsts.min(initial=first), column_lasts.max(initial=last), N_CELLS + 1)
    n_begun = np.searchsorted(column_firsts, edges[1:], "right")
    n_ended = np.searchsorted(column_lasts, edges[:-1])
    density = np.where(n_begun > n_ended, OUTLYING_DENSITY, 0)
    density[(edges[1:] > first) & (edges[:-1] < last)] = 1
    covered = np.append(0, np.cumsum(density))
    return np.exp(np.interp(np.linspace(0, covered[-1], count), covered, edges))


@np.errstate(invalid="ignore")  # a user's scorer may return infinities
def extension(initial: np.ndarray, Cs: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Return the values to add to the rising `Cs`, which began as `initial`. There may be none.

    A grid grows past its end if the score is best there and still rising. It is also filled in beside a best
    value that lies in one of its sparse parts.
    """
    if len(Cs) < 2:
        return np.empty(0)
    logs = np.log(Cs)
    main_step = np.diff(np.log(initial)).min()
    best = int(np.nanargmax(scores))
    largest = np.abs(scores).max(where=np.isfinite(scores), initial=0)
    least_gain = LEAST_GAIN * max(abs(scores[best]), LEAST_SCORE * largest)
    neighbours = [i for i in (best - 1, best + 1) if 0 <= i < len(Cs)]
    moves = []
    for i in neighbours:
        distance = logs[i] - logs[best]
        is_far = abs(distance) > max(DECADE, SPARSE_STEP * main_step)
        # The score is flat between a best value and a neighbour that is about as good.
        if is_far and scores[best] - scores[i] > least_gain:
            moves.append(np.clip(distance / 2, -DECADE, DECADE))
    if best == len(Cs) - 1 and next_slope(logs, scores) > least_gain:
        span = np.clip(main_step, DECADE / 2, DECADE)
        count = max(1, int(span / main_step))
        moves.extend(np.linspace(0, span, count + 1)[1:])
    return Cs[best] * np.exp(moves)


def next_slope(logs: np.ndarray, scores: np.ndarray) -> float:
    """Predict the next slope in log C: the last one, times its ratio to the steeper of the last two."""
    slopes = np.diff(scores[-3:]) / np.diff(logs[-3:])
    return slopes[-1] ** 2 / slopes.max()

"""Takes plain Newton steps for many small two-class models, each on one thread and on a copy of its rows.

There is no line search, and no safeguard but halving a step that raises the objective. Nothing here says that
a model has converged: `paths/small_fits.py` judges the figures that are left in `SmallFits`.
"""

from typing import NamedTuple

import numpy as np

import fastlogreg.kernels.link as link
from fastlogreg.kernels.active_set import solve_without, sweep_coordinates
from fastlogreg.kernels.arguments import (
    CANCELLATION,
    L1,
    L2,
    LOWER,
    ROUND_OFF,
    SPARE_ROWS,
    UPPER,
    Dense,
    SmallFits,
    SmallJobs,
    SmallSpaces,
)
from fastlogreg.kernels.jit import inlined
from fastlogreg.kernels.launch import parallel
from fastlogreg.kernels.simd import LANES, clear, combine, dots, number_at

# Under L1 or bounds, a step is found by this many sweeps of coordinate descent.
SWEEPS = 40


class Space(NamedTuple):
    """One thread's work space. The rows of its matrices are padded to whole vectors."""

    rows: np.ndarray  # of X, for the present model
    labels: np.ndarray
    weights: np.ndarray
    offsets: np.ndarray
    tiles: np.ndarray  # those rows, centred, as tiles × columns × rows
    work: np.ndarray  # `spare` and `z` of `link.py`
    scaled: np.ndarray  # one tile, times its rows' curvature
    hessian: np.ndarray
    factor: np.ndarray
    penalty: np.ndarray  # the model's own
    gradient: np.ndarray
    subgradient: np.ndarray
    solved: np.ndarray
    last_coef: np.ndarray
    none_removed: np.ndarray  # all False, for `solve_without`


@inlined
def gather_target(jobs: SmallJobs, k: int, space: Space) -> int:
    """Copy the numbers, labels, weights and offsets of model k's rows that have weight. Return how many."""
    labels = jobs.targets.labels[jobs.target_numbers[k] % len(jobs.targets.labels)]
    weights = jobs.targets.weights[jobs.target_numbers[k] % len(jobs.targets.weights)]
    offsets = jobs.targets.offsets
    n_rows = 0
    for row in jobs.rows[jobs.starts[k] : jobs.stops[k]]:
        weight = weights[row] if len(weights) else 1.0
        space.rows[n_rows] = row
        space.labels[n_rows] = labels[row]
        space.weights[n_rows] = weight
        space.offsets[0, n_rows] = offsets[0, row] if offsets.size else 0.0
        n_rows += weight > 0  # otherwise the next row takes its place
    return n_rows


@inlined
def gather_columns(
    X: Dense, rows: np.ndarray, tiles: np.ndarray, centre: np.ndarray, bounds: np.ndarray
) -> None:
    """Copy these rows to tiles × columns × rows. With an intercept, centre them on the median of three."""
    one = -X.centre[X.n_features]  # 1 with an intercept, and otherwise 0; see `Dense.centre`
    row_step = X.stride if X.by_row else 1
    column_step = 1 if X.by_row else X.stride
    for j in range(X.n_features):
        column = X.data[j * column_step :]
        first = number_at(column, rows[0] * row_step)
        middle = number_at(column, rows[len(rows) // 2] * row_step)
        last = number_at(column, rows[-1] * row_step)
        centre[j] = one * max(min(first, middle), min(max(first, middle), last))
        bounds[j] = 0.0
    bounds[X.n_features] = one
    for lo in range(0, len(rows), tiles.shape[2]):
        tile = tiles[lo // tiles.shape[2]]
        own = rows[lo : lo + tiles.shape[2]]
        for j in range(X.n_features):
            column = X.data[j * column_step :]
            line = tile[j]
            shift = centre[j]
            bound = bounds[j]
            for t in range(len(own)):
                value = number_at(column, own[t] * row_step) - shift
                line[t] = value
                bound = abs(value) if abs(value) > bound else bound
            bounds[j] = bound
        for t in range(len(own)):
            tile[X.n_features, t] = one


@inlined
def set_penalty(jobs: SmallJobs, space: Space, n_rows: int) -> None:
    """Fill `space.penalty`, scaling a standardised column's by its standard deviation in these rows."""
    tile_rows = space.tiles.shape[2]
    for j in range(jobs.penalty.shape[1]):
        variance = 0.0
        if jobs.is_standardised[j]:
            total = mean = square = 0.0
            for i in range(n_rows):
                value = space.tiles[i // tile_rows, j, i % tile_rows]
                total += space.weights[i]
                mean += space.weights[i] * value
                square += space.weights[i] * value * value
            variance = square / total - (mean / total) ** 2
            variance = variance if variance > CANCELLATION * square / total else 0.0
        scale = np.sqrt(variance) if variance > 0 else 1.0
        space.penalty[L1, j] = jobs.penalty[L1, j] * scale
        space.penalty[L2, j] = jobs.penalty[L2, j] * scale**2
        space.penalty[LOWER, j] = jobs.penalty[LOWER, j]
        space.penalty[UPPER, j] = jobs.penalty[UPPER, j]


@inlined
def evaluate(space: Space, n_rows: int, coef: np.ndarray) -> tuple[float, int]:
    """Return the objective and the number of saturated rows. Fill the smooth part's gradient and Hessian."""
    size = coef.shape[1]
    spare, z = space.work[:SPARE_ROWS], space.work[SPARE_ROWS:]
    curvature = spare[1:2]
    gradient, hessian, scaled = space.gradient, space.hessian, space.scaled
    clear(gradient)
    clear(hessian)
    value = 0.0
    n_saturated = 0
    for lo in range(0, n_rows, z.shape[1]):
        tile = space.tiles[lo // z.shape[1]]
        m = min(z.shape[1], n_rows - lo)
        padded = -(-m // LANES) * LANES
        link.start_margins(space.offsets, lo, m, z)
        combine(z[:, :padded], coef, tile, size, False, None)
        loss, saturated = link.loss(space.labels[lo:], space.weights[lo:], 0, m, z, spare, curvature)
        value += loss
        n_saturated += saturated
        for t in range(m, padded):  # an earlier model's rows may lie there
            z[0, t] = curvature[0, t] = 0.0
        dots(gradient, z, tile[:, :padded], None)
        for j in range(size):
            for t in range(padded):
                scaled[j, t] = tile[j, t] * curvature[0, t]
        for j in range(0, size, LANES):  # the lower triangle, in strips
            dots(hessian[j:size, j : j + LANES], scaled[j:size], tile[j : j + LANES, :padded], None)
    for j in range(size):
        l2 = space.penalty[L2, j]
        value += (l2 * coef[0, j] / 2) * coef[0, j] + space.penalty[L1, j] * abs(coef[0, j])
        gradient[0, j] += l2 * coef[0, j]
        hessian[j, j] += l2
        for i in range(j):
            hessian[i, j] = hessian[j, i]
    return value, n_saturated


@inlined
def factor_hessian(space: Space, bounds: np.ndarray) -> bool:
    """Find the upper triangular R with RᵀR = H, and return whether there is one. Empty columns get a 1."""
    hessian, factor = space.hessian, space.factor
    for j in range(len(factor)):
        if not (bounds[j] or hessian[j, j]):
            hessian[j, j] = 1.0
        line = factor[j][j : len(factor)]
        for i in range(len(line)):
            line[i] = hessian[j, j + i]
        for earlier in range(j):
            above = factor[earlier][j:]
            multiple = above[0]
            for i in range(len(line)):
                line[i] -= multiple * above[i]
        if not 0 < line[0] < np.inf:
            return False
        scale = 1 / np.sqrt(line[0])
        for i in range(len(line)):
            line[i] *= scale
    return True


@inlined
def min_norm_subgradient(coef: float, gradient: float, l1: float, lower: float, upper: float) -> float:
    """Return `Penalty.min_norm_subgradient` for one coefficient, given the smooth part's gradient."""
    upwards = gradient + (l1 if coef >= 0 else -l1)
    downwards = gradient + (l1 if coef > 0 else -l1)
    if upwards < 0 and coef < upper:
        return upwards
    return downwards if downwards > 0 and coef > lower else 0.0


@inlined
def decrement_and_move(space: Space, coef: np.ndarray, bounds: np.ndarray) -> tuple[float, float]:
    """Return `SmallFits.decrement` and `SmallFits.move`, and leave H⁻¹s in `space.solved`."""
    penalty, subgradient, solved = space.penalty, space.subgradient, space.solved
    for j in range(len(coef)):
        subgradient[j] = solved[j] = min_norm_subgradient(
            coef[j], space.gradient[0, j], penalty[L1, j], penalty[LOWER, j], penalty[UPPER, j]
        )
    solve_without(space.factor, space.none_removed, solved)
    decrement = move = 0.0
    for j in range(len(coef)):
        decrement += subgradient[j] * solved[j]
        move += abs(solved[j]) * bounds[j]
    return decrement, move


@inlined
def take_step(space: Space, is_smooth: bool, coef: np.ndarray) -> None:
    penalty = space.penalty
    if is_smooth:
        for j in range(len(coef)):
            coef[j] -= space.solved[j]
    else:
        sweep_coordinates(
            space.hessian, penalty[L1], penalty[LOWER], penalty[UPPER], SWEEPS, coef, space.gradient[0]
        )


@inlined
def invert(space: Space, centre: np.ndarray, variances: np.ndarray) -> float:
    """Fill a row of `SmallFits.variances`, and return `SmallFits.inflation`."""
    solved = space.solved
    inflation = 0.0
    for j in range(len(variances)):
        clear(solved)
        solved[j] = 1.0
        solve_without(space.factor, space.none_removed, solved)
        variances[j] = solved[j]
        inflation += solved[j] * space.hessian[j, j]
    # The user's intercept is b − centreᵀw.
    for j in range(len(centre)):
        solved[j] = -centre[j]
    solved[-1] = 1.0
    solve_without(space.factor, space.none_removed, solved)
    variances[-1] = solved[-1]
    for j in range(len(centre)):
        variances[-1] -= centre[j] * solved[j]
    return inflation


@inlined
def fit_one(X: Dense, jobs: SmallJobs, k: int, space: Space, found: SmallFits) -> None:
    """Improve `found.coef[k]`, which starts as coefficients of the columns that are not centred."""
    coef, centre, bounds = found.coef[k], found.centre[k], found.column_bounds[k]
    n_rows = gather_target(jobs, k, space)
    gather_columns(X, space.rows[:n_rows], space.tiles, centre, bounds)
    set_penalty(jobs, space, n_rows)
    for j in range(X.n_features):
        coef[-1] += coef[j] * centre[j]
        if not bounds[j]:  # nothing would move it from a start that other rows gave
            coef[j] = min(max(0.0, space.penalty[LOWER, j]), space.penalty[UPPER, j])
    for j in range(len(coef)):
        space.last_coef[j] = coef[j]
    ceiling = np.inf
    for iteration in range(jobs.most_steps + 1):
        value, found.n_saturated[k] = evaluate(space, n_rows, found.coef[k : k + 1])
        if not value <= ceiling:
            for j in range(len(coef)):
                coef[j] = (coef[j] + space.last_coef[j]) / 2
            continue
        ceiling = value * (1 + ROUND_OFF)
        if not factor_hessian(space, bounds):
            return
        decrement, move = decrement_and_move(space, coef, bounds)
        for j in range(len(coef)):
            space.last_coef[j] = coef[j]
        is_last = decrement <= jobs.final_size * value
        # `move` does not bound a step of coordinate descent, which could bring back a saturated row.
        if jobs.is_smooth or not (is_last and found.n_saturated[k]):
            take_step(space, jobs.is_smooth, coef)
        if is_last:
            found.value[k] = value
            found.decrement[k] = decrement
            found.move[k] = move
            found.inflation[k] = invert(space, centre, found.variances[k])
            found.n_iterations[k] = iteration
            return


@parallel
def fit_each(
    block: int,
    n_blocks: int,
    X: Dense,
    jobs: SmallJobs,
    edges: np.ndarray,
    spaces: SmallSpaces,
    found: SmallFits,
) -> None:
    """Fit the models from `edges[block]` up to the next edge."""
    size = X.n_features + 1
    outcomes, work, numbers = spaces.outcomes[block], spaces.work[block], spaces.numbers[block]
    vectors = numbers[2 * size :]  # N_VECTORS of them
    space = Space(
        rows=spaces.rows[block],
        labels=outcomes[0],
        weights=outcomes[1],
        offsets=outcomes[2:],
        tiles=spaces.tiles[block],
        work=work[: SPARE_ROWS + 1],
        scaled=work[SPARE_ROWS + 1 :],
        hessian=numbers[:size],
        factor=numbers[size : 2 * size],
        penalty=vectors[:4],
        gradient=vectors[4:5],
        subgradient=vectors[5][:size],
        solved=vectors[6][:size],
        last_coef=vectors[7][:size],
        none_removed=spaces.none_removed,
    )
    for k in range(edges[block], edges[block + 1]):
        fit_one(X, jobs, k, space, found)

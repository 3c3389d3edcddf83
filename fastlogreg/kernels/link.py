"""Turns a tile's margins into its loss, residuals, curvatures or probabilities.

The tile is rows `lo` to `lo + m` of X. `z` holds its margins, with one row per output and one column per row
of X; the first `m` columns are in use. `spare` is scratch space of SPARE_ROWS rows of the same width.
A residual is the derivative of the loss in a margin, weight × (p - y). `state` is outputs × all rows of X,
and holds what Hessian products need: weight × p(1 - p) with two classes, and otherwise the probabilities p.
"""

from typing import Any

import numpy as np
from numba import types
from numba.extending import overload

from fastlogreg.kernels.arguments import PROBABILITIES, SATURATED, UNDERFLOW_MARGIN
from fastlogreg.kernels.jit import INLINED, inlined
from fastlogreg.kernels.special import exp_negative, log1p_positive, log_sigmoid_of, sigmoid_of

LOWEST = float(np.finfo(np.float64).min)


@inlined
def truncated_exp(z: float) -> float:
    """Return exp(z) for z <= 0, or zero from -UNDERFLOW_MARGIN down."""
    return exp_negative(max(z, -UNDERFLOW_MARGIN)) if z > -UNDERFLOW_MARGIN else 0.0


@inlined
def start_margins(offsets: np.ndarray, lo: int, m: int, z: np.ndarray) -> None:
    """Set `z` to the tile's offsets, or to zero if there are none. Columns from `m` on become zero."""
    for k in range(z.shape[0]):
        row = z[k]
        for t in range(len(row)):
            row[t] = 0.0
        if offsets.size:
            tile_offsets = offsets[k, lo:]
            for t in range(m):
                row[t] = tile_offsets[t]


@inlined
def tile_weights(weights: np.ndarray, lo: int, m: int, out: np.ndarray) -> None:
    """Copy the tile's weights to `out`, or ones if there are no weights."""
    given = weights[lo:]
    for t in range(m):
        out[t] = given[t] if len(weights) else 1.0


def loss(
    labels: np.ndarray,
    weights: np.ndarray,
    lo: int,
    m: int,
    z: np.ndarray,
    spare: np.ndarray,
    state: np.ndarray,
) -> tuple[float, int]:
    """Overwrite the margins `z` with residuals, and fill the tile's part of `state`.

    Returns the tile's loss and its number of saturated probabilities. The dtype of `labels` selects
    `binary_loss` or `softmax_loss` at compile time.
    """
    raise NotImplementedError("only for use in kernels")


@overload(loss, jit_options=INLINED, strict=False)
def choose_loss(labels: Any, *args: Any) -> Any:
    return binary_loss if labels.dtype == types.float64 else softmax_loss


def binary_loss(
    labels: np.ndarray,
    weights: np.ndarray,
    lo: int,
    m: int,
    z: np.ndarray,
    spare: np.ndarray,
    state: np.ndarray,
) -> tuple[float, int]:
    """Implement `loss` for two classes, where a row's loss is weight × (log(1 + exp(z)) - y z).

    With tail = exp(-|z|), that is weight × (log1p(tail) + misclassified × |z|), which cannot overflow.
    """
    y = labels[lo:]
    row_weights = spare[-1]
    margins = z[0]
    curvature = state[0, lo:]
    tile_weights(weights, lo, m, row_weights)
    total = 0.0
    saturated = 0
    tails = spare[0]
    # Three short loops let the processor overlap the long dependency chains of several rows.
    for t in range(m):
        tails[t] = truncated_exp(-abs(margins[t]))
    for t in range(m):
        total += row_weights[t] * log1p_positive(tails[t])
    for t in range(m):
        margin = margins[t]
        weight = row_weights[t]
        tail = tails[t]
        p_predicted = 1 / (1 + tail)
        # Working from the fraction that the margin's sign misclassifies avoids cancellation in both tails.
        misclassified = 1 - y[t] if margin >= 0 else y[t]
        residual = weight * (misclassified - tail * p_predicted)
        margins[t] = residual if margin >= 0 else -residual
        curvature[t] = weight * tail * p_predicted * p_predicted
        total += weight * misclassified * abs(margin)
        saturated += (tail < SATURATED) & (weight > 0)  # counted without a branch
    return total, saturated


@inlined
def subtract_largest(z: np.ndarray, m: int, largest: np.ndarray) -> None:
    """Subtract from each column of `z` its largest entry, which is left in `largest`."""
    for t in range(m):
        largest[t] = z[0, t]
    for k in range(1, z.shape[0]):
        for t in range(m):
            largest[t] = z[k, t] if z[k, t] > largest[t] else largest[t]
    for k in range(z.shape[0]):
        for t in range(m):
            z[k, t] -= largest[t]


def softmax_loss(
    labels: np.ndarray,
    weights: np.ndarray,
    lo: int,
    m: int,
    z: np.ndarray,
    spare: np.ndarray,
    state: np.ndarray,
) -> tuple[float, int]:
    """Implement `loss` for several classes, where a row's loss is weight × (log(sum(exp(z))) - z[y])."""
    y = labels[lo:]
    row_weights = spare[-1]
    tile_weights(weights, lo, m, row_weights)
    own_margin = spare[0]  # of the row's true class
    own = spare[1]  # exp(own_margin)
    others = spare[2]  # the sum of exp(margin) over the other classes
    scale = spare[3]  # 1 / (own + others), after serving as scratch space on the next line
    subtract_largest(z, m, scale)
    for t in range(m):
        own_margin[t] = z[y[t], t]
        others[t] = 0.0
    for k in range(z.shape[0]):
        for t in range(m):
            z[k, t] = truncated_exp(z[k, t])
            others[t] += 0.0 if y[t] == k else z[k, t]
    total = 0.0
    saturated = 0
    for t in range(m):
        own[t] = z[y[t], t]
    for t in range(m):
        scale[t] = 1 / (own[t] + others[t])
        sum_minus_one = others[t] if own[t] == 1 else own[t] + others[t] - 1
        total += row_weights[t] * (log1p_positive(sum_minus_one) - own_margin[t])
    least = np.finfo(state.dtype).tiny  # so that a `state` of float32 shows curvature in the same rows
    for k in range(z.shape[0]):
        probabilities = state[k, lo:]
        for t in range(m):
            probability = z[k, t] * scale[t]
            probabilities[t] = least if 0 < probability < least else probability
            # For the true class, p - 1 is taken from the other classes to avoid cancellation.
            z[k, t] = row_weights[t] * (-others[t] * scale[t] if y[t] == k else probability)
            saturated += (probability < SATURATED) & (row_weights[t] > 0)
    return total, saturated


@inlined
def apply_curvature(
    weights: np.ndarray, lo: int, m: int, z: np.ndarray, spare: np.ndarray, state: np.ndarray
) -> None:
    """Multiply each row's change of margins in `z` by the Hessian of its loss, given the `state` from `loss`.

    With two classes that gives state × z. Otherwise it gives weight × p × (z - p @ z).
    """
    if z.shape[0] == 1:
        curvature = state[0, lo:]
        for t in range(m):
            z[0, t] *= curvature[t]
        return
    mean = spare[0]
    total = spare[1]  # of the probabilities, which differs from 1 if they were rounded to float32
    for t in range(m):
        mean[t] = 0.0
        total[t] = 0.0
    for k in range(z.shape[0]):
        tile_state = state[k, lo:]
        for t in range(m):
            mean[t] += tile_state[t] * z[k, t]
            total[t] += tile_state[t]
    for t in range(m):
        mean[t] /= total[t]
    row_weights = spare[-1]
    tile_weights(weights, lo, m, row_weights)
    for k in range(z.shape[0]):
        tile_state = state[k, lo:]
        for t in range(m):
            z[k, t] = row_weights[t] * tile_state[t] * (z[k, t] - mean[t])


@inlined
def write_predictions(
    z: np.ndarray, intercept: np.ndarray, m: int, kind: int | None, spare: np.ndarray, result: np.ndarray
) -> bool:
    """Add the intercept to `z` and fill `m` rows of `result`. Return whether every margin was finite."""
    n_outputs = z.shape[0]
    out = result.flat
    finite = True
    for k in range(n_outputs):
        for t in range(m):
            z[k, t] += intercept[k]
            finite &= abs(z[k, t]) < np.inf
    if kind is not None:
        if n_outputs == 1:
            write_two_classes(z[0], m, kind, result)
            return finite
        softmax(z, m, kind, spare)
    for k in range(n_outputs):
        for t in range(m):
            out[t * n_outputs + k] = z[k, t]
    return finite


@inlined
def write_two_classes(margins: np.ndarray, m: int, kind: int, result: np.ndarray) -> None:
    out = result.flat
    if kind == PROBABILITIES:
        for t in range(m):
            out[2 * t], out[2 * t + 1] = sigmoid_of(-margins[t]), sigmoid_of(margins[t])
    else:
        for t in range(m):
            out[2 * t], out[2 * t + 1] = log_sigmoid_of(-margins[t]), log_sigmoid_of(margins[t])


@inlined
def softmax(z: np.ndarray, m: int, kind: int, spare: np.ndarray) -> None:
    """Overwrite the margins `z` with probabilities if `kind` is PROBABILITIES, and otherwise their logs."""
    # The largest term, 1, is counted apart so that log1p keeps the digits of the others.
    rest = spare[0]  # the sum of the terms below 1, and later the normaliser
    ties = spare[1]  # how many other terms equal 1
    subtract_largest(z, m, rest)
    for t in range(m):
        rest[t] = 0.0
        ties[t] = -1.0
    for k in range(z.shape[0]):
        for t in range(m):
            term = exp_negative(z[k, t])
            rest[t] += term if z[k, t] < 0 else 0.0
            ties[t] += 0.0 if z[k, t] < 0 else 1.0
            z[k, t] = term if kind == PROBABILITIES else max(z[k, t], LOWEST)
    for t in range(m):
        rest[t] = 1 / (1 + rest[t] + ties[t]) if kind == PROBABILITIES else log1p_positive(rest[t] + ties[t])
    for k in range(z.shape[0]):
        for t in range(m):
            z[k, t] = z[k, t] * rest[t] if kind == PROBABILITIES else z[k, t] - rest[t]

"""From a tile's margins to its loss, residuals, curvature or probabilities.

`z` holds one row per output and one column per data row; its first `m` columns are in use. `spare` is
scratch space of SPARE_ROWS rows of the same width.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.extending import overload

from fastlogreg.kernels.jit import INLINED, inlined
from fastlogreg.kernels.special import exp_negative, log1p_positive, log_sigmoid_of, sigmoid_of

SPARE_ROWS = 5
LOWEST = float(np.finfo(np.float64).min)
# Beyond this margin a row's curvature counts as zero, which keeps slow subnormal numbers out of the sums.
UNDERFLOW_MARGIN = 600.0
# A row that is this sure of its class no longer holds a coefficient in place.
SATURATED = 1e-8

MARGINS, PROBABILITIES, LOG_PROBABILITIES = range(3)


class Target(NamedTuple):
    """What is known of each row besides X. An empty array means weights of 1, or no offsets."""

    labels: np.ndarray  # with two classes the share of successes, as float64; otherwise the class, as int32
    weights: np.ndarray
    offsets: np.ndarray  # outputs × rows


@inlined
def tail_of(z: float) -> float:
    return exp_negative(max(z, -UNDERFLOW_MARGIN)) if z > -UNDERFLOW_MARGIN else 0.0


@inlined
def start_margins(offsets: np.ndarray, lo: int, m: int, z: np.ndarray) -> None:
    for k in range(z.shape[0]):
        row = z[k]
        for t in range(len(row)):
            row[t] = 0.0
        if offsets.size:
            given = offsets[k, lo:]
            for t in range(m):
                row[t] = given[t]


@inlined
def tile_weights(weights: np.ndarray, lo: int, m: int, out: np.ndarray) -> None:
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
    """Turn margins into residuals, and fill `state`. Returns the loss and how many are saturated."""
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
    y, row_weights, margins, curvature = labels[lo:], spare[-1], z[0], state[0, lo:]
    tile_weights(weights, lo, m, row_weights)
    total, saturated, tails = 0.0, 0, spare[0]
    # Three short loops let the processor overlap the long chains of several rows.
    for t in range(m):
        tails[t] = tail_of(-abs(margins[t]))
    for t in range(m):
        total += row_weights[t] * log1p_positive(tails[t])
    for t in range(m):
        margin, weight, tail = margins[t], row_weights[t], tails[t]
        likely = 1 / (1 + tail)
        # Working from the share that the margin's sign gets wrong avoids cancellation in both tails.
        wrong = 1 - y[t] if margin >= 0 else y[t]
        residual = weight * (wrong - tail * likely)
        margins[t] = residual if margin >= 0 else -residual
        curvature[t] = weight * tail * likely * likely
        total += weight * wrong * abs(margin)
        saturated += (tail < SATURATED) & (weight > 0)
    return total, saturated


@inlined
def subtract_largest(z: np.ndarray, m: int, largest: np.ndarray) -> None:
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
    y, row_weights = labels[lo:], spare[-1]
    tile_weights(weights, lo, m, row_weights)
    own_margin, own, others, scale = spare[0], spare[1], spare[2], spare[3]
    subtract_largest(z, m, scale)
    for t in range(m):
        own_margin[t] = z[y[t], t]
        others[t] = 0.0
    for k in range(z.shape[0]):
        for t in range(m):
            z[k, t] = tail_of(z[k, t])
            others[t] += 0.0 if y[t] == k else z[k, t]
    total, saturated = 0.0, 0
    for t in range(m):
        own[t] = z[y[t], t]
    for t in range(m):
        scale[t] = 1 / (own[t] + others[t])
        beyond_one = others[t] if own[t] == 1 else own[t] + others[t] - 1
        total += row_weights[t] * (log1p_positive(beyond_one) - own_margin[t])
    for k in range(z.shape[0]):
        kept = state[k, lo:]
        for t in range(m):
            kept[t] = probability = z[k, t] * scale[t]
            z[k, t] = row_weights[t] * (-others[t] * scale[t] if y[t] == k else probability)
            saturated += (probability < SATURATED) & (row_weights[t] > 0)
    return total, saturated


@inlined
def apply_curvature(
    weights: np.ndarray, lo: int, m: int, z: np.ndarray, spare: np.ndarray, state: np.ndarray
) -> None:
    """Turn changes of margins into changes of residuals, given the `state` that a loss function stored."""
    mean = spare[0]
    for t in range(m):
        mean[t] = 0.0
    for k in range(z.shape[0]):
        given = state[k, lo:]
        for t in range(m):
            mean[t] += given[t] * z[k, t]
    if z.shape[0] == 1:
        for t in range(m):
            z[0, t] = mean[t]
        return
    row_weights = spare[-1]
    tile_weights(weights, lo, m, row_weights)
    for k in range(z.shape[0]):
        given = state[k, lo:]
        for t in range(m):
            z[k, t] = row_weights[t] * given[t] * (z[k, t] - mean[t])


@inlined
def write_predictions(
    z: np.ndarray, intercept: np.ndarray, m: int, kind: int, spare: np.ndarray, result: np.ndarray
) -> bool:
    """Fill the first `m` rows of `result`. Returns whether every margin was finite."""
    n_outputs, out = z.shape[0], result.flat
    finite = True
    for k in range(n_outputs):
        for t in range(m):
            z[k, t] += intercept[k]
            finite &= abs(z[k, t]) < np.inf
    if kind == MARGINS or n_outputs > 1:
        if kind != MARGINS:
            softmax(z, m, kind, spare)
        for k in range(n_outputs):
            for t in range(m):
                out[t * n_outputs + k] = z[k, t]
    elif kind == PROBABILITIES:
        for t in range(m):
            out[2 * t], out[2 * t + 1] = sigmoid_of(-z[0, t]), sigmoid_of(z[0, t])
    else:
        for t in range(m):
            out[2 * t], out[2 * t + 1] = log_sigmoid_of(-z[0, t]), log_sigmoid_of(z[0, t])
    return finite


@inlined
def softmax(z: np.ndarray, m: int, kind: int, spare: np.ndarray) -> None:
    # The largest term, 1, is counted apart so that log1p keeps the digits of the others.
    rest, ties = spare[0], spare[1]
    subtract_largest(z, m, rest)
    for t in range(m):
        rest[t], ties[t] = 0.0, -1.0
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

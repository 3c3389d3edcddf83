"""Implicit SGD on one row at a time, at the cost of its non-zeros.

For each coefficient, the loss of the rows seen so far is summarised by a quadratic: its gradient at the
current value, and its curvature. A row adds to both, and the coefficient moves to the minimum of the
quadratic plus the penalty. `online/diagonal.py` gives the update as a formula.

Read as a Gaussian posterior, 1 / (curvature + l2) is a coefficient's variance. The variance of a row's margin
is then Σⱼ xⱼ² / (curvatureⱼ + l2), and it is the step size of that margin.
"""

import numpy as np

import fastlogreg.kernels.link as link
from fastlogreg.kernels.arguments import (
    COEF,
    CURVATURE,
    GRADIENT,
    L1,
    L2,
    LOWER,
    PROBABILITIES,
    UNCENTRED,
    UPPER,
    Dense,
    SGDState,
    Sparse,
    Storage,
    Target,
)
from fastlogreg.kernels.jit import inlined, kernel
from fastlogreg.kernels.simd import number_at
from fastlogreg.kernels.soft_threshold import soft_threshold
from fastlogreg.kernels.special import sigmoid_of
from fastlogreg.kernels.tiles import by_storage, value_at

# The rows of the scratch array `work`, each with a number for each output.
WORK_ROWS = 5
MARGIN, VARIANCE, MARGIN_CHANGE, RESIDUAL, ROW_CURVATURE = range(WORK_ROWS)
# A new column starts with at least the curvature that limits a row of such columns to this margin variance.
INITIAL_VARIANCE = 16.0
# Centred columns are usually correlated, so that their steps add up to more than the diagonal expects.
INITIAL_CENTRED_VARIANCE = 2.0
# A centred value whose square exceeds the column's first mean square by more than this shows a new scale.
USUAL_SQUARE_RATIO = 25.0
MIN_CURVATURE = 1e-250
# The implicit step is found by Newton steps of limited length, in log-odds, until one is below the tolerance.
MAX_NEWTON_STEP = 2.0
NEWTON_TOLERANCE = 0.3
MAX_NEWTON_ITERATIONS = 50


@inlined
def add_entry(
    j: int, value: float, centred_position: np.ndarray, indices: np.ndarray, data: np.ndarray, n: int
) -> int:
    """Add column j's value to a row buffer of `n` entries, centred columns first. Return its new length."""
    if centred_position[j] >= 0:
        data[centred_position[j]] += value
        return n
    indices[n] = j
    data[n] = value
    return n + 1 if value != 0 and centred_position[j] == UNCENTRED else n


def read_dense(
    X: Dense, i: int, centred_position: np.ndarray, indices: np.ndarray, data: np.ndarray, n: int
) -> int:
    """Add row i of a dense matrix to the row buffer, and return the buffer's new length."""
    first = i * X.stride if X.by_row else i
    stride = 1 if X.by_row else X.stride
    for j in range(X.n_features):
        n = add_entry(j, number_at(X.data, first + j * stride), centred_position, indices, data, n)
    return n


def read_sparse(
    X: Sparse, i: int, centred_position: np.ndarray, indices: np.ndarray, data: np.ndarray, n: int
) -> int:
    """Add row i of a CSR matrix to the row buffer, and return the buffer's new length."""
    for entry in range(X.indptr[i], X.indptr[i + 1]):
        n = add_entry(np.int64(X.indices[entry]), value_at(X.data, entry), centred_position, indices, data, n)
    return n


read_row = by_storage(read_dense, read_sparse)


@inlined
def column_scale(state: SGDState, entry: int, x: float) -> float:
    """Return the typical square of the column at this entry of the row buffer, whose value is `x`."""
    if entry < len(state.centred_columns):
        return max(state.mean_squares[entry], x * x / USUAL_SQUARE_RATIO)
    return max(x * x, state.median_sparse_square)


@inlined
def solve_implicit_step(
    label: float,
    weight: float,
    n_outputs: int,
    work: np.ndarray,
    probabilities: np.ndarray,
    spare: np.ndarray,
) -> None:
    """Solve `change = -variance * residual(margin + change)` by Newton's method. That step cannot overshoot.

    The margins and variances come in `work`, and the row's residuals and curvatures at the solution are left
    there. `work[MARGIN_CHANGE]` must start at zero.
    """
    margin = work[MARGIN]
    variance = work[VARIANCE]
    change = work[MARGIN_CHANGE]
    residual = work[RESIDUAL]
    row_curvature = work[ROW_CURVATURE]
    newton_steps = probabilities  # each step overwrites a probability that is no longer needed
    for _ in range(MAX_NEWTON_ITERATIONS):
        for k in range(n_outputs):
            probabilities[k, 0] = margin[k] + change[k]
        if n_outputs == 1:
            probabilities[0, 0] = sigmoid_of(probabilities[0, 0])
        else:
            link.softmax(probabilities, 1, PROBABILITIES, spare)
        # The Hessian is diagonal minus rank one, so the Sherman-Morrison formula inverts it. The rank-one
        # part is the mean of the steps, weighted by probability. With two classes, the first does not move.
        numerator = 0.0
        denominator = 1 - probabilities[0, 0] if n_outputs == 1 else 0.0
        for k in range(n_outputs):
            probability = probabilities[k, 0]
            indicator = 1.0 if label == k else 0.0
            observed = label if n_outputs == 1 else indicator
            residual[k] = weight * (probability - observed)
            damped_probability = probability / (1 + weight * variance[k] * probability)
            numerator -= damped_probability * (change[k] + variance[k] * residual[k])
            denominator += damped_probability
        mean_step = numerator / denominator
        longest_step = 0.0
        for k in range(n_outputs):
            probability = probabilities[k, 0]
            right_side = -change[k] - variance[k] * residual[k]
            step = mean_step + (right_side - mean_step) / (1 + weight * variance[k] * probability)
            residual[k] += weight * probability * (step - mean_step)
            row_curvature[k] = weight * probability * (1 - probability)
            newton_steps[k, 0] = step
            longest_step = max(longest_step, abs(step))
        if longest_step <= NEWTON_TOLERANCE:
            return
        for k in range(n_outputs):
            change[k] += newton_steps[k, 0] / max(1, longest_step / MAX_NEWTON_STEP)
    # Without convergence, use the residual that moves the margin as far as the iteration got.
    for k in range(n_outputs):
        residual[k] = -change[k] / variance[k] if variance[k] > 0 else residual[k]


@inlined
def learn_row(
    target: Target,
    i: int,
    weight: float,
    weight_seen: float,
    n_entries: int,
    n_outputs: int,
    state: SGDState,
    indices: np.ndarray,
    data: np.ndarray,
    work: np.ndarray,
    probabilities: np.ndarray,
    spare: np.ndarray,
) -> None:
    """Update `state` from row i, whose `n_entries` centred entries are in `indices` and `data`."""
    quadratics = state.quadratics
    penalties = state.penalty
    n_centred = len(state.centred_columns)
    margin = work[MARGIN]
    variance = work[VARIANCE]
    change = work[MARGIN_CHANGE]
    residual = work[RESIDUAL]
    row_curvature = work[ROW_CURVATURE]

    # Sum the row's margins and their variances, and set up any column that is met for the first time.
    for k in range(n_outputs):
        margin[k] = target.offsets[k, i] if len(target.offsets) else 0.0
        variance[k] = change[k] = 0.0
    for entry in range(n_entries):
        x = data[entry]
        column = quadratics[indices[entry]]
        penalty = penalties[indices[entry]]
        if column[0, CURVATURE] == 0:
            scale = column_scale(state, entry, x)
            square = state.inherited_squares[indices[entry]]
            if np.isnan(square):
                # A column first met after rows of weight t is in about 1/t of the inherited rows.
                square = scale * (1.0 if entry < n_centred else weight / weight_seen)
            initial_variance = INITIAL_CENTRED_VARIANCE if entry < n_centred else INITIAL_VARIANCE
            floor = scale * state.mean_weight * n_entries / initial_variance - penalty[L2]
            for k in range(n_outputs):
                inherited = min(square * state.inherited_curvature[k], scale * state.max_curvature)
                column[k, CURVATURE] = max(floor, inherited, MIN_CURVATURE)
                if state.inherited_curvature[k]:
                    # At the earlier optimum, the loss's gradient cancelled the penalty's.
                    coef = column[k, COEF]
                    column[k, GRADIENT] = -penalty[L2] * coef - penalty[L1] * np.sign(coef)
        for k in range(n_outputs):
            margin[k] += x * column[k, COEF]
            # L1 will probably keep a zero at zero, so only variance above the initial level counts.
            is_l1_zero = column[k, COEF] == 0 and penalty[L1] > 0
            discount = INITIAL_VARIANCE / (n_entries * weight) if is_l1_zero else 0.0
            variance[k] += max(x * x / (column[k, CURVATURE] + penalty[L2]) - discount, 0.0)

    solve_implicit_step(target.labels[i], weight, n_outputs, work, probabilities, spare)

    # Move each coefficient to the minimum of its quadratic plus the penalty, and update the quadratic.
    for entry in range(n_entries):
        x = data[entry]
        column = quadratics[indices[entry]]
        penalty = penalties[indices[entry]]
        max_curvature = state.max_curvature * column_scale(state, entry, x)
        for k in range(n_outputs):
            coef = column[k, COEF]
            curvature = column[k, CURVATURE]
            gradient = column[k, GRADIENT] + residual[k] * x
            numerator = curvature * coef - gradient
            coef_variance = 1 / (curvature + penalty[L2])
            numerator = soft_threshold(numerator, penalty[L1])
            new_coef = min(max(numerator * coef_variance, penalty[LOWER]), penalty[UPPER])
            # The row says less about this coefficient, the less certain its other coefficients are.
            other_variance = max(variance[k] - x * x * coef_variance, 0.0)
            added_curvature = row_curvature[k] * x * x / (1 + row_curvature[k] * other_variance)
            column[k, COEF] = new_coef
            column[k, GRADIENT] = gradient + curvature * (new_coef - coef)
            column[k, CURVATURE] = curvature + added_curvature if curvature < max_curvature else curvature


@kernel
def learn(
    X: Storage,
    target: Target,
    start: int,
    stop: int,
    weight_seen: float,
    state: SGDState,
    indices: np.ndarray,
    data: np.ndarray,
    work: np.ndarray,
    probabilities: np.ndarray,
    spare: np.ndarray,
) -> float:
    """Update `state` from rows `start` to `stop`, and return `weight_seen` plus their weight.

    The arguments after `state` are scratch space. `indices` and `data` hold the entries of one centred row.
    """
    n_centred = len(state.centred_columns)
    # Labels of two classes are floats. A constant 1 removes the loops over outputs.
    n_outputs = 1 if isinstance(target.labels[start], float) else work.shape[1]
    scratch = indices, data, work, probabilities, spare
    for i in range(start, stop):
        weight = target.weights[i] if len(target.weights) else 1.0
        if weight == 0:
            continue
        weight_seen += weight
        for entry in range(n_centred):
            indices[entry] = state.centred_columns[entry]
            data[entry] = -state.centres[entry]
        n_entries = read_row(X, i, state.centred_position, indices, data, n_centred)

        learn_row(target, i, weight, weight_seen, n_entries, n_outputs, state, *scratch)
    return weight_seen

"""Epochs of stochastic dual coordinate ascent over sparse rows.

`solvers/methods/dual_state.py` states the problem and cites the papers. Row i has weight sᵢ, label yᵢ, and
dual probabilities pᵢ = σ(uᵢ), where σ is the sigmoid or the softmax. These imply the coefficients

    wⱼ = soft_threshold(vⱼ, l1ⱼ) / (l2ⱼ + ρⱼ),    vⱼ = ρⱼ·cⱼ - Σᵢ sᵢ·(pᵢ - yᵢ)·xᵢⱼ,

for proximal centres c and weights ρ. A visit to row i takes Newton steps in its logits u towards the root of

    u - marginᵢ + Lᵢ·(σ(u) - pᵢ),    Lᵢ = n_blocks·sᵢ·Σⱼ xᵢⱼ² / (l2ⱼ + ρⱼ),

and then updates pᵢ and v. Lᵢ is the Lipschitz constant of the row's margin as a function of pᵢ.

`duals` is rows × 2 × outputs: the logits, then the probabilities. `tables` has one table for each block. A
table has a line for each column, the intercept last, with the linear term vⱼ of each output followed by the
inverse ridge 1 / (l2ⱼ + ρⱼ). A block multiplies its updates by n_blocks, so the mean table holds their sum.
"""

import math

import numpy as np
from numba import uint64

from fastlogreg.kernels.arguments import UNDERFLOW_MARGIN, Sparse, Target
from fastlogreg.kernels.jit import inlined
from fastlogreg.kernels.launch import block_range, parallel
from fastlogreg.kernels.simd import prefetch
from fastlogreg.kernels.soft_threshold import soft_threshold
from fastlogreg.kernels.special import exp_negative
from fastlogreg.kernels.tiles import prefetch_entries, prefetch_outputs, value_at

# Rows are shuffled in buckets of this many, so that memory is still read in whole cache lines.
BUCKET_ROWS = 8
# A row's root need not be exact, since the next epoch visits the row again.
MAX_NEWTON_STEPS = 20
# The sigmoid is flat far out, where an unlimited Newton step would overshoot.
MAX_LOGIT_STEP = 3.0
# A Newton step shorter than this lands close enough to the root to be the last.
SHORT_STEP = 0.5
# Over a step shorter than this, three terms of the sigmoid's series err by less than 1e-8 in the logit.
TINY_STEP = 0.02
# Data kept by row is prefetched this many buckets ahead, which is about the latency of memory.
BUCKETS_AHEAD = 4
# A column's line is prefetched this many entries ahead, for the same reason.
ENTRIES_AHEAD = 32
# Kernels cannot allocate, so a softmax table ends with this many lines of scratch space.
SCRATCH_LINES = 3

# The second axis of `duals`.
LOGITS, PROBABILITIES = range(2)


@inlined
def prefetch_bucket(X: Sparse, target: Target, buckets: np.ndarray, position: int, duals: np.ndarray) -> int:
    """Prefetch a later bucket's row data, and return the distance in entries to the next bucket."""
    last_position = len(buckets) - 1
    later_row = buckets[min(position + BUCKETS_AHEAD, last_position)] * BUCKET_ROWS
    for row in range(later_row, later_row + BUCKET_ROWS + 1, BUCKET_ROWS // 2):
        prefetch(X.indptr, row)
        prefetch(target.weights, row)
        prefetch(duals, row * (duals.size // X.n_rows))
    this_bucket = buckets[position]
    next_bucket = buckets[min(position + 1, last_position)]
    return X.indptr[next_bucket * BUCKET_ROWS] - X.indptr[this_bucket * BUCKET_ROWS]


@inlined
def step_limit(iteration: int) -> float:
    """Return the longest step allowed in a logit, which shrinks so that Newton's method cannot cycle."""
    return MAX_LOGIT_STEP / (1 + iteration / 4)


@inlined
def apply_l1(linear_term: float, l1: np.ndarray | None, column: int) -> float:
    """Soft-threshold a column's linear term. If `l1` is None, this compiles to nothing."""
    if l1 is None:
        return linear_term
    return soft_threshold(linear_term, l1[column])


@parallel
def binary_epoch(
    block: int,
    n_blocks: int,
    X: Sparse,
    target: Target,
    order: np.ndarray,
    cold_start: bool,
    l1: np.ndarray | None,
    tables: np.ndarray,
    duals: np.ndarray,
    totals: np.ndarray,
) -> None:
    """Visit each row of this block's part of `order`, a permutation of the buckets, for two classes.

    On a cold start no row has contributed to the table yet, so each counts as having had p = y.
    With h = p·(1 - p), `totals[block]` receives three sums over the rows:
    the duality gap on arrival, s·h·(u - margin)² / 2; the curvature, s·h; and s·h times the condition
    number L·h.
    """
    start, stop = block_range(block, n_blocks, len(order))
    lines = tables[block]
    last_entry = uint64(len(X.indices) - 1)
    table = lines.flat  # column j's linear term is at 2j, and its inverse ridge at 2j + 1
    buckets = order[start:stop]
    intercept = 2 * X.n_features
    gap = curvature = condition_sum = 0.0
    for position in range(len(buckets)):
        to_next_bucket = prefetch_bucket(X, target, buckets, position, duals)
        first_row = buckets[position] * BUCKET_ROWS
        for row in range(first_row, min(first_row + BUCKET_ROWS, X.n_rows)):
            prefetch_entries(X, X.indptr[row] + to_next_bucket, X.indptr[row + 1] + to_next_bucket)
            weight = target.weights[row] if len(target.weights) else 1.0
            if not weight:
                continue

            # Find the margin, and Σⱼ xⱼ² / (l2ⱼ + ρⱼ).
            squared_norm = table[intercept + 1]
            margin = table[intercept] * squared_norm
            margin += target.offsets[0, row] if target.offsets.size else 0.0
            for entry in range(X.indptr[row], X.indptr[row + 1]):
                prefetch(lines, uint64(2) * X.indices[min(entry + uint64(ENTRIES_AHEAD), last_entry)])
                line = uint64(2) * X.indices[entry]
                value = value_at(X.data, entry)
                scaled_value = value * table[line + uint64(1)]
                margin += scaled_value * apply_l1(table[line], l1, X.indices[entry])
                squared_norm += scaled_value * value

            # Solve for the row's logit.
            logit = duals[row, LOGITS, 0]
            previous = duals[row, PROBABILITIES, 0]
            probability = previous
            lipschitz = n_blocks * weight * squared_norm
            if cold_start:
                logit = margin
                previous = target.labels[row]
                probability = 1 / (1 + math.exp(-margin))
            gap += weight * probability * (1 - probability) * (logit - margin) ** 2 / 2
            for iteration in range(MAX_NEWTON_STEPS):
                variance = probability * (1 - probability)
                step = (logit - margin + lipschitz * (probability - previous)) / (1 + lipschitz * variance)
                limit = step_limit(iteration)
                logit -= min(max(step, -limit), limit)
                if abs(step) < TINY_STEP:  # the Taylor series saves an exponential
                    probability -= (
                        variance * step * (1 - step * (0.5 - probability - step * (1 / 6 - variance)))
                    )
                    break
                probability = 1 / (1 + math.exp(-logit))
                if abs(step) < SHORT_STEP:
                    break
            duals[row, LOGITS, 0] = logit
            duals[row, PROBABILITIES, 0] = probability
            curvature += weight * probability * (1 - probability)
            condition_sum += weight * lipschitz * (probability * (1 - probability)) ** 2

            # Update the linear terms.
            change = n_blocks * weight * (previous - probability)
            table[intercept] += change
            for entry in range(X.indptr[row], X.indptr[row + 1]):
                table[uint64(2) * X.indices[entry]] += change * value_at(X.data, entry)
    totals[block, 0] = gap
    totals[block, 1] = curvature
    totals[block, 2] = condition_sum


@inlined
def ordered_bits(bits: int) -> int:
    """Map a float's bits to an integer that sorts as the float does. The map is its own inverse."""
    return bits ^ ((bits >> 63) & 0x7FFFFFFFFFFFFFFF)


@inlined
def maximum_of(values: np.ndarray) -> float:
    """Return the largest value, compared as integers because NaN keeps a float maximum from vectorising."""
    largest = -(2**63)
    for index in range(len(values)):
        largest = max(largest, ordered_bits(np.float64(values[index]).view(np.int64)))
    return np.int64(ordered_bits(largest)).view(np.float64)


@inlined
def softmax_into(logits: np.ndarray, out: np.ndarray) -> None:
    """Write the softmax of `logits` to `out`."""
    largest = maximum_of(logits)
    total = 0.0
    for output in range(len(logits)):
        out[output] = exp_negative(max(logits[output] - largest, -UNDERFLOW_MARGIN))
        total += out[output]
    scale = 1 / total
    for output in range(len(logits)):
        out[output] *= scale


@inlined
def solve_softmax_row(
    margins: np.ndarray,
    previous: np.ndarray,
    lipschitz: float,
    logits: np.ndarray,
    probabilities: np.ndarray,
    step: np.ndarray,
) -> None:
    """Move one row's `logits` and `probabilities` to the root, in place, by Newton's method.

    The Jacobian is D - L·p·pᵀ with D = diag(1 + L·p). For the residual r, and because Σp = 1, the
    Sherman-Morrison formula gives the step D⁻¹r + D⁻¹p · L·pᵀD⁻¹r / Σ D⁻¹p. `step` is scratch space.
    """
    for iteration in range(MAX_NEWTON_STEPS):
        numerator = denominator = 0.0
        for output in range(len(logits)):
            inverse_diagonal = 1 / (1 + lipschitz * probabilities[output])
            residual = (
                logits[output] - margins[output] + lipschitz * (probabilities[output] - previous[output])
            )
            step[output] = residual * inverse_diagonal
            numerator += probabilities[output] * step[output]
            probabilities[output] *= inverse_diagonal  # D⁻¹p, until the softmax below
            denominator += probabilities[output]
        limit = step_limit(iteration)
        rank_one_factor = lipschitz * numerator / denominator
        n_long_steps = 0
        for output in range(len(logits)):
            newton_step = step[output] + rank_one_factor * probabilities[output]
            logits[output] -= min(max(newton_step, -limit), limit)
            n_long_steps += 1 if abs(newton_step) >= SHORT_STEP else 0
        softmax_into(logits, probabilities)
        if not n_long_steps:
            break


@parallel
def softmax_epoch(
    block: int,
    n_blocks: int,
    X: Sparse,
    target: Target,
    order: np.ndarray,
    cold_start: bool,
    l1: np.ndarray | None,
    tables: np.ndarray,
    duals: np.ndarray,
    totals: np.ndarray,
) -> None:
    """Do what `binary_epoch` does, for more than two classes.

    A row's h is that of its likeliest class, and its gap is s/2 times the variance of u - margin under p.
    """
    start, stop = block_range(block, n_blocks, len(order))
    table = tables[block]
    buckets = order[start:stop]
    n_classes = duals.shape[2]  # also the position of the inverse ridge in a line
    intercept = table[-SCRATCH_LINES - 1]
    margins = table[-3]
    previous = table[-2]
    step = table[-1]
    gap = curvature = condition_sum = 0.0
    for position in range(len(buckets)):
        to_next_bucket = prefetch_bucket(X, target, buckets, position, duals)
        first_row = buckets[position] * BUCKET_ROWS
        for row in range(first_row, min(first_row + BUCKET_ROWS, X.n_rows)):
            prefetch_entries(X, X.indptr[row] + to_next_bucket, X.indptr[row + 1] + to_next_bucket)
            weight = target.weights[row] if len(target.weights) else 1.0
            if not weight:
                continue
            logits = duals[row, LOGITS]
            probabilities = duals[row, PROBABILITIES]

            # Find the margins, and Σⱼ xⱼ² / (l2ⱼ + ρⱼ).
            squared_norm = intercept[n_classes]
            row_start = X.indptr[row]
            row_stop = X.indptr[row + 1]
            for output in range(n_classes):
                margins[output] = intercept[output] * squared_norm + (
                    target.offsets[output, row] if target.offsets.size else 0.0
                )
            for entry in range(row_start, row_stop):
                prefetch_outputs(X, entry, table, n_classes + 1)
                line = table[X.indices[entry]]
                value = value_at(X.data, entry)
                scaled_value = value * line[n_classes]
                for output in range(n_classes):
                    margins[output] += scaled_value * apply_l1(line[output], l1, X.indices[entry])
                squared_norm += scaled_value * value

            for output in range(n_classes):
                if cold_start:
                    previous[output] = 1.0 if output == target.labels[row] else 0.0
                    logits[output] = margins[output]
                else:
                    previous[output] = probabilities[output]
            if cold_start:
                softmax_into(logits, probabilities)

            # Add the row to the totals.
            mean = mean_square = 0.0
            for output in range(n_classes):
                mean += probabilities[output] * (logits[output] - margins[output])
                mean_square += probabilities[output] * (logits[output] - margins[output]) ** 2
            likeliest = maximum_of(probabilities)
            variance = likeliest * (1 - likeliest)
            curvature += weight * variance
            condition_sum += n_blocks * squared_norm * (weight * variance) ** 2
            gap += weight * (mean_square - mean**2) / 2

            # Solve for the row's logits, and update the linear terms.
            lipschitz = n_blocks * weight * squared_norm
            solve_softmax_row(margins, previous, lipschitz, logits, probabilities, step)
            for output in range(n_classes):
                step[output] = n_blocks * weight * (previous[output] - probabilities[output])
                intercept[output] += step[output]
            for entry in range(row_start, row_stop):
                line = table[X.indices[entry]]
                value = value_at(X.data, entry)
                for output in range(n_classes):
                    line[output] += value * step[output]
    totals[block, 0] = gap
    totals[block, 1] = curvature
    totals[block, 2] = condition_sum

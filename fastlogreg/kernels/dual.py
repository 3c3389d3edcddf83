"""Dual coordinate descent for sparse rows under an L2 penalty.

Each row has dual probabilities, and the coefficients are kept equal to what their residuals imply. A visit
moves the row's logits `u` towards the root of `u - margin + stiffness * (probability(u) - old probability)`.
`table` has a line for each column: its coefficients, then the step per unit of residual.
"""

import math

import numpy as np
from numba import uint64

from fastlogreg.kernels.jit import inlined
from fastlogreg.kernels.link import Target
from fastlogreg.kernels.simd import prefetch
from fastlogreg.kernels.special import exp_negative
from fastlogreg.kernels.threads import block_range, parallel
from fastlogreg.kernels.tiles import Sparse, prefetch_entries, prefetch_outputs, value_at

# Rows are shuffled in runs this long, so that memory is still read in whole cache lines.
BUCKET_ROWS = 8
MAX_NEWTON_STEPS, LONGEST_STEP, SHORT_STEP = 20, 3.0, 0.5


@inlined
def prefetch_ahead(X: Sparse, buckets: np.ndarray, position: int, duals: np.ndarray) -> None:
    far = buckets[min(position + 3, len(buckets) - 1)] * BUCKET_ROWS
    prefetch(X.starts, far)
    for offset in range(0, BUCKET_ROWS * 2, 8):
        prefetch(duals, far * (duals.size // X.n_rows) + offset)
    near = buckets[min(position + 1, len(buckets) - 1)] * BUCKET_ROWS
    prefetch_entries(
        X, X.starts[near], min(X.starts[near] + uint64(128), X.starts[min(near + BUCKET_ROWS, X.n_rows)])
    )


@parallel
def binary_epoch(
    block: int,
    n_blocks: int,
    X: Sparse,
    target: Target,
    order: np.ndarray,
    first_visit: bool,
    tables: np.ndarray,
    duals: np.ndarray,
    totals: np.ndarray,
) -> None:
    """`duals` holds each row's logit and probability. `totals` gets the gap met, and the curvature."""
    lo, hi = block_range(block, n_blocks, len(order))
    lines, final_entry = tables[block], uint64(len(X.columns) - 1)
    table, buckets, last = lines.flat, order[lo:hi], 2 * X.n_features
    gap = curvature = 0.0
    for position in range(len(buckets)):
        prefetch_ahead(X, buckets, position, duals)
        first = buckets[position] * BUCKET_ROWS
        for i in range(first, min(first + BUCKET_ROWS, X.n_rows)):
            weight = target.weights[i] if len(target.weights) else 1.0
            if not weight:
                continue
            margin, norm = (
                table[last] + (target.offsets[0, i] if target.offsets.size else 0.0),
                table[last + 1],
            )
            for entry in range(X.starts[i], X.starts[i + 1]):
                prefetch(lines, uint64(2) * X.columns[min(entry + uint64(32), final_entry)])
                j, value = uint64(2) * X.columns[entry], value_at(X.values, entry)
                margin += value * table[j]
                norm += value * value * table[j + uint64(1)]
            u, old = duals[i, 0, 0], duals[i, 1, 0]
            probability, stiffness = old, weight * norm
            if first_visit:
                u, old, probability = margin, target.labels[i], 1 / (1 + math.exp(-margin))
            gap += weight * probability * (1 - probability) * (u - margin) ** 2 / 2
            for attempt in range(MAX_NEWTON_STEPS):
                step = (u - margin + stiffness * (probability - old)) / (
                    1 + stiffness * probability * (1 - probability)
                )
                limit = LONGEST_STEP / (1 + attempt / 4)  # shrinking, so that it cannot cycle
                u -= min(max(step, -limit), limit)
                probability = 1 / (1 + math.exp(-u))
                if abs(step) < SHORT_STEP:
                    break
            duals[i, 0, 0], duals[i, 1, 0] = u, probability
            curvature += weight * probability * (1 - probability)
            change = weight * (old - probability)
            table[last] += change * table[last + 1]
            for entry in range(X.starts[i], X.starts[i + 1]):
                j = uint64(2) * X.columns[entry]
                table[j] += change * value_at(X.values, entry) * table[j + uint64(1)]
    totals[block, 0], totals[block, 1] = gap, curvature


@inlined
def softmax_into(u: np.ndarray, out: np.ndarray) -> None:
    largest, total = -np.inf, 0.0
    for k in range(len(u)):
        largest = max(largest, u[k])
    for k in range(len(u)):
        out[k] = exp_negative(max(u[k] - largest, -600.0))
        total += out[k]
    for k in range(len(u)):
        out[k] /= total


@inlined
def settle_logits(
    margins: np.ndarray, old: np.ndarray, stiffness: float, u: np.ndarray, p: np.ndarray, step: np.ndarray
) -> None:
    """Newton's method; the Jacobian is a diagonal less a term of rank one."""
    for attempt in range(MAX_NEWTON_STEPS):
        along = share = longest = 0.0
        for k in range(len(u)):
            step[k] = (u[k] - margins[k] + stiffness * (p[k] - old[k])) / (1 + stiffness * p[k])
            along += p[k] * step[k]
            share += p[k] / (1 + stiffness * p[k])
        limit = LONGEST_STEP / (1 + attempt / 4)
        for k in range(len(u)):
            step[k] += stiffness * p[k] / (1 + stiffness * p[k]) * along / share
            u[k] -= min(max(step[k], -limit), limit)
            longest = max(longest, abs(step[k]))
        softmax_into(u, p)
        if longest < SHORT_STEP:
            break


@parallel
def softmax_epoch(
    block: int,
    n_blocks: int,
    X: Sparse,
    target: Target,
    order: np.ndarray,
    first_visit: bool,
    tables: np.ndarray,
    duals: np.ndarray,
    totals: np.ndarray,
) -> None:
    """As `binary_epoch`. The last three lines of each table are scratch space."""
    lo, hi = block_range(block, n_blocks, len(order))
    table, buckets, n_classes = tables[block], order[lo:hi], duals.shape[2]
    intercept, margins, old, step = table[-4], table[-3], table[-2], table[-1]
    gap = curvature = 0.0
    for position in range(len(buckets)):
        prefetch_ahead(X, buckets, position, duals)
        first = buckets[position] * BUCKET_ROWS
        for i in range(first, min(first + BUCKET_ROWS, X.n_rows)):
            weight = target.weights[i] if len(target.weights) else 1.0
            if not weight:
                continue
            u, p, norm, start, stop = (
                duals[i, 0],
                duals[i, 1],
                intercept[n_classes],
                X.starts[i],
                X.starts[i + 1],
            )
            for k in range(n_classes):
                margins[k] = intercept[k] + (target.offsets[k, i] if target.offsets.size else 0.0)
            for entry in range(start, stop):
                prefetch_outputs(X, entry, table, n_classes + 1)
                line, value = table[X.columns[entry]], value_at(X.values, entry)
                for k in range(n_classes):
                    margins[k] += value * line[k]
                norm += value * value * line[n_classes]
            for k in range(n_classes):
                old[k], u[k] = (k == target.labels[i], margins[k]) if first_visit else (p[k], u[k])
            if first_visit:
                softmax_into(u, p)
            mean = square = 0.0
            for k in range(n_classes):
                mean += p[k] * (u[k] - margins[k])
                square += p[k] * (u[k] - margins[k]) ** 2
                curvature += weight * p[k] * (1 - p[k]) / 2
            gap += weight * (square - mean**2) / 2
            settle_logits(margins, old, weight * norm, u, p, step)
            for k in range(n_classes):
                step[k] = weight * (old[k] - p[k])
                intercept[k] += step[k] * intercept[n_classes]
            for entry in range(start, stop):
                line = table[X.columns[entry]]
                value = value_at(X.values, entry) * line[n_classes]
                for k in range(n_classes):
                    line[k] += value * step[k]
    totals[block, 0], totals[block, 1] = gap, curvature


@parallel
def average_tables(block: int, n_blocks: int, tables: np.ndarray) -> None:
    start, stop = block_range(block, n_blocks, tables.shape[1])
    first = tables[0, start:stop]
    for copy in range(1, len(tables)):
        other = tables[copy, start:stop]
        for j in range(len(first)):
            first[j] += (other[j] - first[j]) / (copy + 1)
    for copy in range(1, len(tables)):
        other = tables[copy, start:stop]
        for j in range(len(first)):
            other[j] = first[j]

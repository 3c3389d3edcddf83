"""The proximal term Σⱼ ρⱼ/2·|wⱼ - cⱼ|² of dual coordinate ascent: the sums that size it, and its update.

The notation and the layout of `tables` are those of `dual_epochs.py`.
"""

from typing import NamedTuple

import numpy as np
from numba import uint64

from fastlogreg.kernels.arguments import Sparse
from fastlogreg.kernels.dual_epochs import apply_l1
from fastlogreg.kernels.launch import block_range, parallel
from fastlogreg.kernels.tiles import value_at


class ProximalTerm(NamedTuple):
    """Column j's ridge, l2ⱼ + ρⱼ, is max(l2ⱼ, min_ridgeⱼ, scale·shapeⱼ), for a scale common to all."""

    coef: np.ndarray  # w, columns × outputs, as the last epoch left it
    centres: np.ndarray  # c, columns × outputs
    l2: np.ndarray
    weights: np.ndarray  # ρ
    min_ridge: np.ndarray
    shape: np.ndarray


@parallel
def update_proximal_term(
    block: int,
    n_blocks: int,
    proximal: ProximalTerm,
    l1: np.ndarray | None,
    scale: float,
    momentum: float,
    tables: np.ndarray,
    totals: np.ndarray,
) -> None:
    """Average the tables, read off the coefficients w, and set new proximal centres and weights.

    With Δ the change in w since the last call, the centres become w + momentum·Δ. The loss's part of each
    linear term is kept. `totals[block]` receives four sums, under the old centres and weights:
    ρ·Δ²/2, l2·Δ²/2, ρ·(c - w)·Δ, and l2·w²/2.
    """
    start, stop = block_range(block, n_blocks, len(proximal.l2))
    n_outputs = proximal.coef.shape[1]
    sums = totals[block]
    proximal_energy = l2_energy = uphill = l2_penalty = 0.0
    for column in range(uint64(start), uint64(stop)):
        old_weight = proximal.weights[column]
        l2 = proximal.l2[column]
        inverse_ridge = tables[0, column, n_outputs]
        ridge = max(l2, proximal.min_ridge[column], scale * proximal.shape[column])
        # Under L2 most columns have no proximal term, so a single table needs no change.
        if ridge == l2 and not old_weight and len(tables) == 1:
            for output in range(n_outputs):
                value = apply_l1(tables[0, column, output], l1, column) * inverse_ridge
                proximal.coef[column, output] = value
                l2_penalty += l2 * value * value / 2
            continue
        for output in range(n_outputs):
            linear_term = 0.0
            for copy in range(len(tables)):
                linear_term += tables[copy, column, output]
            linear_term /= len(tables)
            value = apply_l1(linear_term, l1, column) * inverse_ridge
            move = value - proximal.coef[column, output]
            old_centre = proximal.centres[column, output]
            proximal_energy += old_weight * move * move / 2
            l2_energy += l2 * move * move / 2
            l2_penalty += l2 * value * value / 2
            uphill += old_weight * (old_centre - value) * move
            proximal.coef[column, output] = value
            proximal.centres[column, output] = value + momentum * move
            for copy in range(len(tables)):
                tables[copy, column, output] = (
                    linear_term - old_weight * old_centre + (ridge - l2) * proximal.centres[column, output]
                )
        proximal.weights[column] = ridge - l2
        for copy in range(len(tables)):
            tables[copy, column, n_outputs] = 1 / ridge if ridge else 0.0
    sums[0] = proximal_energy
    sums[1] = l2_energy
    sums[2] = uphill
    sums[3] = l2_penalty


@parallel
def sum_column_curvatures(
    block: int, n_blocks: int, X: Sparse, row_curvatures: np.ndarray, sums: np.ndarray
) -> None:
    """Add two sums over each column's entries to `sums[block]`: the row's curvature, and that times x²."""
    start, stop = block_range(block, n_blocks, X.n_rows)
    pairs = sums[block].flat
    for row in range(start, stop):
        curvature = row_curvatures[row]
        if not curvature:
            continue
        for entry in range(X.indptr[row], X.indptr[row + 1]):
            pair = uint64(2) * X.indices[entry]
            pairs[pair] += curvature
            pairs[pair + uint64(1)] += curvature * value_at(X.data, entry) ** 2

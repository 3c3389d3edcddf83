"""Evaluates several two-class models in one pass, so that X is read once for them all."""

import numpy as np

import fastlogreg.kernels.link as link
from fastlogreg.kernels.arguments import SPARE_ROWS, Storage, Targets
from fastlogreg.kernels.launch import block_range, parallel
from fastlogreg.kernels.simd import clear
from fastlogreg.kernels.tiles import add_margins, add_sums, load_tile


@parallel
def evaluate_several(
    block: int,
    n_blocks: int,
    X: Storage,
    tiles: np.ndarray,
    work: np.ndarray,
    targets: Targets,
    models: np.ndarray,
    coefs: np.ndarray,
    min_curvatures: np.ndarray,
    gradients: np.ndarray,
    totals: np.ndarray,
) -> None:
    """Write model k's gradient to `gradients[block]`, and its loss and total curvature to `totals[block, k]`.

    Row k of `coefs` is for the target numbered `models[k]`.
    Unless `min_curvatures` is empty, it is lowered to the smallest curvature that any model gives each row.
    """
    tile = tiles[block]
    spare, z = work[block, :SPARE_ROWS], work[block, SPARE_ROWS:]
    curvature = spare[1:2]  # which the binary loss does not use
    sums = totals[block]
    start, stop = block_range(block, n_blocks, X.n_rows)
    clear(gradients[block])
    clear(sums)
    for lo in range(start, stop, z.shape[1]):
        m = min(z.shape[1], stop - lo)
        tile_min = min_curvatures[lo:]
        load_tile(X, lo, m, tile)
        for k in range(len(z)):
            link.start_margins(targets.offsets, lo, m, z[k : k + 1])
        add_margins(X, lo, m, tile, coefs, z)
        for k in range(len(z)):
            labels = targets.labels[models[k] % len(targets.labels)]
            weights = targets.weights[models[k] % len(targets.weights)]
            loss, _ = link.loss(labels[lo:], weights[lo:], 0, m, z[k : k + 1], spare, curvature)
            total = 0.0
            for t in range(m):
                total += curvature[0, t]
            for t in range(min(m, len(tile_min))):
                tile_min[t] = tile_min[t] if tile_min[t] < curvature[0, t] else curvature[0, t]
            sums[k, 0] += loss
            sums[k, 1] += total
        add_sums(X, lo, m, tile, z, gradients[block], False)

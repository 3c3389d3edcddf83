"""Runs the parallel passes over all rows of X: loss and gradient, Hessian products, sums and predictions.

Each block of rows has its own entry of `tiles`, `work` and the summed outputs, which the caller adds up.
A block goes through its rows one tile at a time; `link.py` describes `lo`, `m`, `z`, `spare` and `state`.
"""

import numpy as np

import fastlogreg.kernels.link as link
from fastlogreg.kernels.arguments import LARGEST_ROW_NORM, SPARE_ROWS, Storage, Target
from fastlogreg.kernels.launch import block_range, parallel
from fastlogreg.kernels.simd import clear
from fastlogreg.kernels.tiles import add_margins, add_sums, load_tile, scan_tile


@parallel
def evaluate(
    block: int,
    n_blocks: int,
    X: Storage,
    tiles: np.ndarray,
    work: np.ndarray,
    target: Target,
    coef: np.ndarray,
    state: np.ndarray,
    gradients: np.ndarray,
    totals: np.ndarray,
) -> None:
    """Compute the loss and gradient in one read of X, and fill `state` for later Hessian products.

    `totals[block]` receives the block's loss and its number of saturated probabilities.
    """
    tile = tiles[block]
    spare, z = work[block, :SPARE_ROWS], work[block, SPARE_ROWS:]
    gradient = gradients[block]
    start, stop = block_range(block, n_blocks, X.n_rows)
    clear(gradient)
    loss = 0.0
    saturated = 0
    for lo in range(start, stop, z.shape[1]):
        m = min(z.shape[1], stop - lo)
        load_tile(X, lo, m, tile)
        link.start_margins(target.offsets, lo, m, z)
        add_margins(X, lo, m, tile, coef, z)
        tile_loss, tile_saturated = link.loss(target.labels, target.weights, lo, m, z, spare, state)
        add_sums(X, lo, m, tile, z, gradient, False)
        loss += tile_loss
        saturated += tile_saturated
    totals[block, 0] = loss
    totals[block, 1] = saturated


@parallel
def hessian_product(
    block: int,
    n_blocks: int,
    X: Storage,
    tiles: np.ndarray,
    work: np.ndarray,
    weights: np.ndarray,
    direction: np.ndarray,
    state: np.ndarray,
    products: np.ndarray,
) -> None:
    """Multiply `direction` by the Hessian X.T @ D @ X, with D given by the `state` from `evaluate`."""
    tile = tiles[block]
    spare, z = work[block, :SPARE_ROWS], work[block, SPARE_ROWS:]
    product = products[block]
    start, stop = block_range(block, n_blocks, X.n_rows)
    clear(product)
    for lo in range(start, stop, z.shape[1]):
        m = min(z.shape[1], stop - lo)
        load_tile(X, lo, m, tile)
        clear(z)
        add_margins(X, lo, m, tile, direction, z)
        link.apply_curvature(weights, lo, m, z, spare, state)
        add_sums(X, lo, m, tile, z, product, False)


@parallel
def moments(
    block: int,
    n_blocks: int,
    X: Storage,
    tiles: np.ndarray,
    work: np.ndarray,
    weights: np.ndarray,
    with_squares: bool,
    sums: np.ndarray,
    square_sums: np.ndarray,
) -> None:
    """Compute `weights @ X`, and if `with_squares` also `weights @ X²`, where `weights` is outputs × rows."""
    tile = tiles[block]
    z = work[block, SPARE_ROWS:]
    start, stop = block_range(block, n_blocks, X.n_rows)
    clear(sums[block])
    clear(square_sums[block])
    for lo in range(start, stop, z.shape[1]):
        m = min(z.shape[1], stop - lo)
        load_tile(X, lo, m, tile)
        link.start_margins(weights, lo, m, z)  # copies the tile's weights to `z`
        for moment in range(1 + int(with_squares)):
            square = moment == 1
            add_sums(X, lo, m, tile, z, square_sums[block] if moment else sums[block], square)


@parallel
def scan(
    block: int,
    n_blocks: int,
    X: Storage,
    tiles: np.ndarray,
    work: np.ndarray,
    scales: np.ndarray,
    row_norms: np.ndarray,
    square_bounds: np.ndarray,
) -> None:
    """Compute the scaled row norms, `1 + scales @ x²` for each row x, which are NaN where x holds a NaN.

    `square_bounds[block, 0]` receives an upper bound on the squares in each column. It and the scratch row
    `square_bounds[block, 1]` must start at zero.
    """
    tile = tiles[block]
    z = work[block, :2]  # the second row is scratch
    start, stop = block_range(block, n_blocks, X.n_rows)
    for lo in range(start, stop, z.shape[1]):
        m = min(z.shape[1], stop - lo)
        clear(z)
        scan_tile(X, lo, m, tile, scales, z, square_bounds[block])
        out = row_norms[lo:]
        for t in range(m):
            out[t] = LARGEST_ROW_NORM if z[0, t] > LARGEST_ROW_NORM else 1 + z[0, t]


@parallel
def predict(
    block: int,
    n_blocks: int,
    X: Storage,
    tiles: np.ndarray,
    work: np.ndarray,
    coef: np.ndarray,
    intercept: np.ndarray,
    offsets: np.ndarray,
    kind: int | None,
    out: np.ndarray,
    finite: np.ndarray,
) -> None:
    """Write predictions of this `kind` to `out`, and to `finite[block]` whether every margin was finite.

    A `kind` of None means margins, and compiles none of the code for probabilities.
    """
    tile = tiles[block]
    spare, z = work[block, :SPARE_ROWS], work[block, SPARE_ROWS:]
    start, stop = block_range(block, n_blocks, X.n_rows)
    all_finite = True
    for lo in range(start, stop, z.shape[1]):
        m = min(z.shape[1], stop - lo)
        load_tile(X, lo, m, tile)
        link.start_margins(offsets, lo, m, z)
        add_margins(X, lo, m, tile, coef, z)
        all_finite &= link.write_predictions(z, intercept, m, kind, spare, out[lo:])
    finite[block] = all_finite


@parallel
def add_blocks(block: int, n_blocks: int, parts: np.ndarray, out: np.ndarray) -> None:
    """Compute `out = parts.sum(axis=0)`."""
    start, stop = block_range(block, n_blocks, len(out))
    total = out[start:stop]
    for index in range(len(parts)):
        part = parts[index, start:stop]
        for j in range(len(total)):
            total[j] = total[j] + part[j] if index else part[j]

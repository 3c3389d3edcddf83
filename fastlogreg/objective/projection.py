"""The Hessian along a few directions, measured from X itself, so that it keeps its digits."""

import numpy as np

from fastlogreg.design.matrix import DesignMatrix

# This many margins are held at a time.
PROJECTED_MARGINS = 2**21


def projections(
    design: DesignMatrix, state: np.ndarray, weights: np.ndarray, directions: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Implement `HessianOperator.project`, given the `state` of a `MemoryHessian` and `Target.weights`."""
    n_outputs = len(state)
    stacked = directions.reshape(-1, design.n_features + 1)
    products = np.zeros(directions.shape)
    curvatures = np.zeros((len(directions), len(directions)))
    entries_per_row = len(stacked) + design.n_entries // design.n_rows
    block_rows = max(1, PROJECTED_MARGINS // entries_per_row)
    for first in range(0, design.n_rows, block_rows):
        rows = np.arange(first, min(first + block_rows, design.n_rows))
        block = design.take(rows, None)
        moves = block.predict(stacked, np.zeros(len(stacked))).T.reshape(-1, n_outputs, len(rows))
        own = state[:, rows]
        if n_outputs > 1:
            # Measured from the likeliest class, round-off counts only by the others' probabilities.
            moves = moves - np.take_along_axis(moves, own.argmax(axis=0)[None, None], axis=1)
            moves -= np.einsum("ki,mki->mi", own, moves)[:, None]
            own = own * weights[rows] if len(weights) else own
        weighted = np.multiply(moves, own, order="C")
        curvatures += moves.reshape(len(moves), -1) @ weighted.reshape(len(moves), -1).T
        products += block.sums(weighted.reshape(-1, len(rows))).reshape(directions.shape)
    return products, curvatures

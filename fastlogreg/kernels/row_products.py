"""Multiplies N_LANES vectors by the rows' inner products X·diag(scales)·Xᵀ, without forming that matrix.

X is read by columns, and a column's coefficients are used at once. So only arrays with an entry for each
row are read at random, and those fit the cache when the rows are few.
"""

import numpy as np

from fastlogreg.kernels.arguments import N_LANES, Sparse
from fastlogreg.kernels.jit import kernel
from fastlogreg.kernels.simd import add_row, clear
from fastlogreg.kernels.tiles import value_at


@kernel
def multiply(
    columns: Sparse, scales: np.ndarray, vectors: np.ndarray, coef: np.ndarray, out: np.ndarray
) -> None:
    """Compute `out = X·diag(scales)·Xᵀ·vectors`, for X in CSC form. Both arrays are rows × N_LANES.

    `coef` is scratch space of 1 × N_LANES.
    """
    clear(out)
    for j in range(columns.n_rows):
        for lane in range(N_LANES):
            coef[0, lane] = 0.0
        entries = range(columns.indptr[j], columns.indptr[j + 1])
        for entry in entries:
            add_row(coef, 0, 0, vectors, columns.indices[entry], N_LANES, value_at(columns.data, entry))
        for entry in entries:
            value = scales[j] * value_at(columns.data, entry)
            add_row(out, columns.indices[entry], 0, coef, 0, N_LANES, value)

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
    """Compute `coef = diag(scales)·Xᵀ·vectors` and `out = X·coef`, for X in CSC form and N_LANES vectors.

    If `coef` has one row, that is only scratch space. If `out` is empty, it is not computed.
    """
    clear(out)
    for j in range(len(columns.indptr) - 1):
        line = min(j, len(coef) - 1)
        for lane in range(N_LANES):
            coef[line, lane] = 0.0
        scale = scales[j]
        entries = range(columns.indptr[j], columns.indptr[j + 1])
        for entry in entries:
            add_row(
                coef, line, 0, vectors, columns.indices[entry], N_LANES, scale * value_at(columns.data, entry)
            )
        if len(out):
            for entry in entries:
                add_row(out, columns.indices[entry], 0, coef, line, N_LANES, value_at(columns.data, entry))

"""A dense matrix that is multiplied in float32, which is twice as quick when there are many outputs.

Results are right to about six digits. They are for finding steps, and never for a certificate.
"""

from typing import Any

import numpy as np

from fastlogreg import kernels
from fastlogreg.design.compiled_matrix import aligned_zeros
from fastlogreg.design.dense import DenseMatrix
from fastlogreg.design.matrix import DesignMatrix
from fastlogreg.kernels.arguments import InFloat32
from fastlogreg.kernels.factorisation import address_of, gram_of
from fastlogreg.kernels.tasks import by_rows

# BLAS copies the coefficients for each tile, which this many rows repay. Their margins then take up to 1 MB.
MOST_TILE_ROWS, FEWEST_TILE_ROWS = 256, 64
TILE_MARGINS = 2**18
# Values and weights must lie within this factor of 1, for their products to stay in the range of float32.
LARGEST_SCALE = 1e8
# From this many columns, a Gram matrix is quicker in float32 than from the kernels.
GRAM_FEATURES = 256
# Its rows are copied this many entries at a time, or else as many rows as it has columns.
GRAM_ENTRIES = 2**22


class Float32Matrix(DenseMatrix):
    """It reads the same array. Each tile is centred first, and only then rounded."""

    work_dtype = np.float32

    def reader(self, n_outputs: int) -> tuple[Any, int, tuple[int, int]]:
        rows = min(max(TILE_MARGINS // max(n_outputs, self.width), FEWEST_TILE_ROWS), MOST_TILE_ROWS)
        rows = kernels.simd.padded(rows)
        shape = (rows, self.width) if self.storage.by_row else (self.width, rows)
        storage = self.storage._replace(centre=self.storage.centre.astype(self.dtype))
        return InFloat32._make((*storage, address_of("sgemm"))), rows, shape

    def pack(self, coef: np.ndarray) -> np.ndarray:
        packed = aligned_zeros(len(coef), self.width, dtype=np.float32)
        with np.errstate(over="ignore"):  # a trial step may be that long, and is then rejected
            packed[:, : coef.shape[1]] = coef
        return packed


def in_float32(design: DesignMatrix, column_bounds: np.ndarray, mean_weight: float) -> DesignMatrix:
    """Return the matrix as a `Float32Matrix` if it is an array of floats in range, and otherwise as it is."""
    scales = np.append(column_bounds[column_bounds > 0], mean_weight)
    if type(design) is not DenseMatrix or design.dtype.char not in "fd":
        return design
    if 1 / LARGEST_SCALE < scales.min() <= scales.max() < LARGEST_SCALE:
        return Float32Matrix(design.array, design.n_jobs, design.has_intercept, design.centre)
    return design


def suits_float32_gram(design: DesignMatrix) -> bool:
    return isinstance(design, DenseMatrix) and design.n_features >= GRAM_FEATURES


def float32_gram(
    design: DesignMatrix, rows: np.ndarray, weights: np.ndarray, column_bounds: np.ndarray
) -> np.ndarray:
    """Return Σ weight·x·xᵀ over these rows of a dense matrix, as float64."""
    assert isinstance(design, DenseMatrix)
    size = design.n_features + 1
    # Columns and weights are scaled to at most 1, which keeps the sums in the range of float32.
    units = np.where(column_bounds > 0, column_bounds, 1)
    largest_weight = weights.max(initial=0) or 1
    roots = np.sqrt(weights / largest_weight)[:, None]
    step = max(size, GRAM_ENTRIES // size)
    scaled = np.empty((min(step, len(rows)), size), np.float32)
    gram = np.zeros((size, size), np.float32)

    def scale(values: np.ndarray, roots: np.ndarray) -> np.ndarray:
        return (values - design.centre) * inverse_units * roots

    inverse_units = 1 / units[:-1]
    for start in range(0, len(rows), step):
        own_roots = roots[start : start + step]
        part = scaled[: len(own_roots)]
        by_rows(
            scale, part[:, :-1], design.take(rows[start : start + step], None).array, own_roots, operations=3
        )
        part[:, -1:] = own_roots * (design.has_intercept / units[-1])
        by_rows(np.add, gram, gram, gram_of(part))
    units = units * np.sqrt(largest_weight)
    return by_rows(
        lambda lines, own: lines * (own * units), np.empty((size, size)), gram, units[:, None], operations=2
    )

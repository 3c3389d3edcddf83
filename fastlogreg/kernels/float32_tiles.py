"""The operations of `tiles.py` for `InFloat32`, whose tiles, margins, coefficients and sums are float32."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from fastlogreg.kernels.arguments import InFloat32
from fastlogreg.kernels.numba_internals import cgutils, function_at
from fastlogreg.kernels.simd import BYTE, INT32, Emitter, clear

# A smaller residual counts as zero. Its products could be subnormal, which some processors handle slowly.
LEAST_RESIDUAL = 1e-25


@intrinsic
def add_product(typing: Any, sgemm: Any, out: Any, left: Any, right: Any, transpose: Any) -> Any:
    """Compute `out += left @ right`, or with `right.T` if `transpose`, for contiguous row-major arrays."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        e = Emitter(context, builder, signature, values)
        address, out, left, right, transpose = e.args

        def by_reference(value: Any) -> Any:
            return cgutils.alloca_once_value(builder, value)

        def size(array: Any, axis: int) -> Any:
            return by_reference(builder.trunc(e.shape(array)[axis], INT32))

        def matrix(array: Any) -> list[Any]:
            return [array.data.pointer, size(array, 1)]

        # Fortran sees each array transposed, so it computes outᵀ += rightᵀ·leftᵀ.
        plain, transposed = BYTE(ord("N")), BYTE(ord("T"))
        modes = by_reference(builder.select(transpose, transposed, plain)), by_reference(plain)
        sizes = size(out, 1), size(out, 0), size(left, 1)
        one = by_reference(ir.FloatType()(1))
        arguments = [*modes, *sizes, one, *matrix(right), *matrix(left), one, *matrix(out)]
        kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
        builder.call(function_at(builder, address, kind), arguments)

    return types.void(types.int64, out, left, right, types.boolean), generate


def load_float32(X: InFloat32, lo: int, m: int, tile: np.ndarray) -> None:
    """Copy the tile in X's own order, centred in X's own dtype, with zeros from row `m` on."""
    if X.by_row:
        for t in range(m):
            values = X.data[(lo + t) * X.stride :]
            row = tile[t]
            for j in range(X.n_features):
                row[j] = values[j] - X.centre[j]
            row[X.n_features] = -X.centre[X.n_features]
        clear(tile[m:])
        return
    for j in range(X.n_features):
        values = X.data[j * X.stride + lo :]
        line = tile[j]
        centre = X.centre[j]
        for t in range(m):
            line[t] = values[t] - centre
        clear(line[m:])
    for t in range(tile.shape[1]):
        tile[X.n_features, t] = -X.centre[X.n_features] if t < m else 0


def float32_margins(X: InFloat32, lo: int, m: int, tile: np.ndarray, coef: np.ndarray, z: np.ndarray) -> None:
    add_product(X.sgemm, z, coef, tile, X.by_row)


def float32_sums(
    X: InFloat32, lo: int, m: int, tile: np.ndarray, z: np.ndarray, out: np.ndarray, square: bool
) -> None:
    """Implement `add_sums`. If `square`, the tile is left squared."""
    if square:
        entries = tile.flat
        for index in range(tile.size):
            entries[index] *= entries[index]
    residuals = z.flat
    for index in range(z.size):
        residuals[index] = (
            np.float32(0) if abs(residuals[index]) < np.float32(LEAST_RESIDUAL) else residuals[index]
        )
    add_product(X.sgemm, out, z, tile, not X.by_row)

"""The two inner steps of the active-set method: by kernels, or for small data by their twins in NumPy."""

import math

import numpy as np

from fastlogreg import kernels
from fastlogreg.deferred import blas

SWEEPS_PER_ROUND = 4
# Up to this many coordinates, Python sweeps once a round, since a sweep costs as much as the rest of it.
FEW_COORDINATES = 100
# The kernel does about this many multiply-adds before Python gets a turn to see Ctrl-C.
WORK_PER_CALL = 2**28


def sweep_coordinates(
    matrix: np.ndarray,
    limits: tuple[np.ndarray, np.ndarray, np.ndarray],
    x: np.ndarray,
    gradient: np.ndarray,
    is_compiled: bool,
) -> None:
    """Run cyclic coordinate descent on `x`, and keep `gradient` equal to the quadratic's gradient there.

    `limits` are each coordinate's L1 penalty, lower bound and upper bound.
    """
    if is_compiled:
        kernels.active_set.sweep_coordinates(matrix, *limits, SWEEPS_PER_ROUND, x, gradient)
        return
    constants = list(enumerate(zip(*(array.tolist() for array in (matrix.diagonal(), *limits)), strict=True)))
    for j, (curvature, l1, lower, upper) in constants * (
        1 if len(x) <= FEW_COORDINATES else SWEEPS_PER_ROUND
    ):
        value = x.item(j)
        derivative = gradient.item(j)
        unshrunk = value * curvature - derivative
        best = value - (derivative + math.copysign(l1, unshrunk)) / curvature if abs(unshrunk) > l1 else 0.0
        if not lower <= best <= upper:
            best = min(max(best, lower), upper)
        if best != value:
            x[j] = best
            blas.daxpy(matrix[j], gradient, len(x), best - value)


def minimise_in_box(
    factor: np.ndarray,
    gradient: np.ndarray,
    x: np.ndarray,
    lower: np.ndarray,
    upper: np.ndarray,
    is_compiled: bool,
) -> np.ndarray:
    """Move `x` towards the quadratic's minimum, fixing each coordinate that meets a bound on the way."""
    x = x.copy()
    if is_compiled:
        upper_factor = factor.T.copy()
        scratch = gradient.copy(), np.empty(len(x)), np.zeros(len(x), bool)
        most_steps = 1 + WORK_PER_CALL // (1 + factor.size)
        while not kernels.active_set.step_within_box(upper_factor, lower, upper, most_steps, x, *scratch):
            pass
        return x
    # With the matrix as L·Lᵀ, the step is L⁻ᵀ·v for v = −L⁻¹·gradient. Fixing coordinate j keeps v orthogonal
    # to L⁻¹·eⱼ, and `fixed` is an orthonormal basis of those vectors.
    factor = np.asfortranarray(factor)
    v = blas.dtrsv(factor, -gradient, lower=True)
    fixed = np.empty((0, len(x)))
    is_free = np.ones(len(x), bool)
    while True:
        step = blas.dtrsv(factor, v, lower=True, trans=True) * is_free
        ends = np.where(step > 0, upper, lower)
        room = ends - x
        blocked = (np.abs(step) > np.abs(room)).nonzero()[0]
        if not len(blocked):
            return np.minimum(np.maximum(x + step, lower), upper)
        lengths = room[blocked] / step[blocked]
        first = lengths.argmin()
        blocker = blocked[first]
        x = np.minimum(np.maximum(x + lengths[first] * step, lower), upper)
        x[blocker] = ends[blocker]
        is_free[blocker] = False
        normal = blas.dtrsv(factor, np.arange(len(x)) == blocker, lower=True)
        for _ in range(2):  # Gram-Schmidt needs a second pass to be accurate
            normal -= fixed.dot(normal).dot(fixed)
        normal /= blas.dnrm2(normal)
        fixed = np.concatenate([fixed, normal[None]])
        v = (1 - lengths[first]) * (v - normal.dot(v) * normal)

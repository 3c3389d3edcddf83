"""The inner loops that minimise a quadratic plus an L1 penalty within bounds, given its matrix."""

import numpy as np

from fastlogreg.kernels.jit import inlined, kernel
from fastlogreg.kernels.soft_threshold import soft_threshold


@inlined
def best_coordinate(
    value: float, gradient: float, curvature: float, l1: float, lower: float, upper: float
) -> float:
    """Return the minimum along one coordinate: soft_threshold(value·curvature − gradient) / curvature.

    It is written as a change of `value`, so that a coordinate that need not move keeps its bits.
    """
    shrunk = soft_threshold(value * curvature - gradient, l1)
    best = value - (gradient + np.copysign(l1, shrunk)) / curvature if shrunk else 0.0
    return min(max(best, lower), upper)


@kernel
def sweep_coordinates(
    matrix: np.ndarray,
    l1: np.ndarray,
    lower: np.ndarray,
    upper: np.ndarray,
    n_sweeps: int,
    x: np.ndarray,
    gradient: np.ndarray,
) -> None:
    """Run cyclic coordinate descent on `x`, and keep `gradient` equal to the quadratic's gradient there."""
    for _ in range(n_sweeps):
        for j in range(len(x)):
            best = best_coordinate(x[j], gradient[j], matrix[j, j], l1[j], lower[j], upper[j])
            if best != x[j]:
                change = best - x[j]
                x[j] = best
                for i in range(len(x)):
                    gradient[i] += change * matrix[j, i]


@inlined
def solve_without(factor: np.ndarray, removed: np.ndarray, vector: np.ndarray) -> None:
    """Solve RᵀR·x = vector in place, for the upper triangular `factor` R less its `removed` coordinates."""
    for j in range(len(vector)):
        solved = 0.0 if removed[j] else vector[j] / factor[j, j]
        vector[j] = solved
        line = factor[j, j + 1 :]
        rest = vector[j + 1 :]
        for i in range(len(rest)):
            rest[i] -= solved * line[i]
    for j in range(len(vector) - 1, -1, -1):
        line = factor[j, j + 1 :]
        rest = vector[j + 1 :]
        total = 0.0
        for i in range(len(rest)):
            total += line[i] * rest[i]
        vector[j] = 0.0 if removed[j] else (vector[j] - total) / factor[j, j]


@inlined
def remove_from_factor(factor: np.ndarray, removed: np.ndarray, coordinate: int) -> None:
    """Remove a coordinate from the factor, by Givens rotations that fold its row into those below."""
    removed[coordinate] = True
    for j in range(coordinate + 1, len(factor)):
        if not removed[j]:
            line = factor[j, j:]
            folded = factor[coordinate, j:]
            length = np.hypot(line[0], folded[0])
            cosine = line[0] / length
            sine = folded[0] / length
            for i in range(len(line)):
                line[i], folded[i] = cosine * line[i] + sine * folded[i], cosine * folded[i] - sine * line[i]


@kernel
def step_within_box(
    factor: np.ndarray,
    lower: np.ndarray,
    upper: np.ndarray,
    most_steps: int,
    x: np.ndarray,
    gradient: np.ndarray,
    step: np.ndarray,
    removed: np.ndarray,
) -> bool:
    """Take the Newton step as far as the first bound, fix that coordinate there, and repeat.

    Return whether a whole step fitted within `most_steps` of them. If not, the call can be repeated.
    """
    for _ in range(most_steps):
        for j in range(len(x)):
            step[j] = -gradient[j]
        solve_without(factor, removed, step)
        length = 1.0
        blocker = -1
        for j in range(len(x)):
            room = (upper[j] if step[j] > 0 else lower[j]) - x[j]
            if step[j] != 0 and room / step[j] < length:
                length = room / step[j]
                blocker = j
        for j in range(len(x)):
            x[j] = min(max(x[j] + length * step[j], lower[j]), upper[j])
            gradient[j] *= 1 - length
        if blocker < 0:
            return True
        x[blocker] = upper[blocker] if step[blocker] > 0 else lower[blocker]
        remove_from_factor(factor, removed, blocker)
    return False

"""The launch of the kernel that takes all the Newton steps of a small problem."""

from typing import NamedTuple

import numpy as np

from fastlogreg.design.matrix import aligned_zeros
from fastlogreg.kernels.small_newton_steps import COEF, DIAGONAL, STEP, newton_steps
from fastlogreg.objective.memory_loss import MemoryLoss
from fastlogreg.objective.penalty import Penalty

BATCH_ROWS = 64
N_VECTORS = 4


class CompiledSteps(NamedTuple):
    values: list[float]  # of the objective, at the start and after each step
    coef: np.ndarray  # at the last of them
    saturated: bool
    step: np.ndarray  # the next, which was not taken
    size: float  # of that step: for a smooth penalty, the squared Newton decrement
    factor: np.ndarray  # the Hessian's lower Cholesky factor, for a smooth penalty; singular if it had none
    diagonal: np.ndarray  # of the Hessian


def take_compiled_steps(
    loss: MemoryLoss, penalty: Penalty, start: np.ndarray, relative_size: float, most_steps: int
) -> CompiledSteps:
    """Take Newton steps until one is below `relative_size` times the objective. The caller meters them."""
    design = loss.design
    size = start.shape[1]
    width = design.packed_shape(1)[1]
    space = aligned_zeros(BATCH_ROWS + width + N_VECTORS, width)
    matrix = space[BATCH_ROWS:-N_VECTORS]
    vectors = space[-N_VECTORS:].reshape(N_VECTORS, 1, width)
    vectors[COEF, :, :size] = start
    values = np.empty(most_steps + 1)
    n_points, step_size, saturated = newton_steps(
        *design.scratch(1)[1:],
        loss.target,
        penalty.l2,
        None if penalty.is_smooth else np.array([penalty.l1, penalty.lower, penalty.upper]),
        relative_size,
        np.arange(design.n_rows),
        np.empty((1, design.n_rows)),
        space[:BATCH_ROWS],
        matrix,
        vectors,
        np.empty(size, bool),
        values,
    )
    if penalty.is_smooth:
        loss.note_diagonal(None, vectors[DIAGONAL, 0, :size] - penalty.l2)
    return CompiledSteps(
        values[:n_points].tolist(),
        vectors[COEF, :, :size],
        saturated,
        vectors[STEP, :, :size],
        step_size,
        matrix[:size, :size].T,
        vectors[DIAGONAL, 0, :size],
    )

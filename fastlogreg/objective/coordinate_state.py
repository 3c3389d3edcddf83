"""The state that coordinate descent on the loss's quadratic model keeps for each row, and its sweeps."""

from typing import NamedTuple

import numpy as np

from fastlogreg import kernels
from fastlogreg.objective.memory_loss import MemoryHessian
from fastlogreg.objective.penalised_loss import Point
from fastlogreg.objective.penalty import Penalty


class ColumnMoments(NamedTuple):
    """Curvature-weighted moments of the columns, as outputs × columns."""

    means: np.ndarray  # zero for the intercept
    diagonal: np.ndarray  # of the Hessian once the columns are centred on those means, plus the L2 penalty
    totals: np.ndarray  # the total curvature of each output, as a column


class CoordinateState:
    """Coefficients `x` of a quadratic model around `point`, of which those marked `swept` may move.

    With two classes the intercept follows every other move, so as to centre the columns.
    """

    def __init__(
        self,
        point: Point,
        penalty: Penalty,
        moments: ColumnMoments,
        x: np.ndarray,
        gradient: np.ndarray,
        swept: np.ndarray,
    ) -> None:
        hessian = point.loss.hessian
        assert isinstance(hessian, MemoryHessian)
        self.loss = hessian.loss
        self.probabilities = hessian.state
        self.is_binary = len(x) == 1
        self.all_x = x
        self.swept = outputs, columns = np.nonzero(swept)
        self.total_curvature = float(moments.totals[0, 0])

        diagonal = moments.diagonal
        if not self.is_binary:
            diagonal = diagonal + moments.means**2 * moments.totals
        per_coefficient = point.coef, point.loss.gradient, diagonal, moments.means
        per_column = penalty.l1, penalty.l2, penalty.lower, penalty.upper
        self.transposed, places = self.loss.compiled_design.by_column
        self.coordinates = kernels.column_sweeps.Coordinates(
            outputs.copy(),
            np.append(places, -1)[columns],
            *(values[self.swept] for values in per_coefficient),
            *(values[columns] for values in per_column),
        )

        self.x = x[self.swept]
        step = x - point.coef
        if self.is_binary:
            step[0, -1] = 0
            self.x[-1] -= gradient[0, -1] / self.total_curvature
        self.rows = self.row_state(step)
        self.moving = [self.x, self.rows.moves.reshape(-1)]
        if not self.is_binary:
            self.moving.append(self.rows.mean_moves)
        self.previous = [values.copy() for values in self.moving]

    def row_state(self, step: np.ndarray) -> "kernels.column_sweeps.RowState":
        shape = self.probabilities.shape
        if self.loss.is_sparse:  # its columns visit rows at random, so a row's two numbers share a cache line
            moves, curvatures = np.zeros((*shape, 2)).transpose(2, 0, 1)
        else:
            moves, curvatures = np.zeros((2, *shape))
        if step.any():
            moves[:] = self.loss.margins(step).T
        if self.is_binary:
            curvatures[:] = self.probabilities
            return kernels.column_sweeps.RowState(moves, curvatures, np.zeros(shape[1]))
        curvatures[:] = self.probabilities * self.loss.weights
        return kernels.column_sweeps.RowState(
            moves, curvatures, np.einsum("ki,ki->i", self.probabilities, moves)
        )

    def value(self) -> float:
        """Return the change of the model plus the penalty between `point` and `x`."""
        swept = self.coordinates
        step = self.x - swept.start
        intercept_move = step[-1] if self.is_binary and self.loss.has_intercept else 0.0
        value = kernels.column_sweeps.curvature_of_moves(self.rows, intercept_move) / 2
        value += step @ (swept.gradient + swept.l2 * (self.x + swept.start) / 2)
        return value + swept.l1 @ (np.abs(self.x) - np.abs(swept.start))

    def sweep(self, momentum: float, random: np.random.Generator) -> None:
        """Extrapolate along the last sweep's move, then minimise over each coordinate in random order."""
        for values, previous in zip(self.moving, self.previous, strict=True):
            kernels.column_sweeps.extrapolate(values, previous, momentum)
        arguments = self.transposed, self.coordinates
        if self.is_binary:
            order = random.permutation(len(self.x) - 1)
            kernels.column_sweeps.sweep_binary(*arguments, order, self.total_curvature, self.x, self.rows)
        else:
            order = random.permutation(len(self.x))
            kernels.column_sweeps.sweep_softmax(*arguments, order, self.probabilities, self.x, self.rows)
        self.loss.meter.entries += self.loss.n_entries

    def coef(self) -> np.ndarray:
        """Return all the coefficients, swept or not."""
        coef = self.all_x.copy("K")
        coef[self.swept] = self.x
        return coef

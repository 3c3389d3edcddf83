"""The coordinates in which models on wide sparse data move in lockstep: the span of the rows.

In the notation of `objective/row_span.py`, a vector is stored as (a, K·a, b). Sums and multiples of such
vectors keep that form, and their inner product is aᵀ·K·a′ + b·b′. So a position holds its own margins, and
the only pass of a step is the one that finds K·a for the gradient.
"""

from functools import partial

import numpy as np

from fastlogreg.kernels.arguments import Targets
from fastlogreg.objective.memory_loss import MemoryLoss
from fastlogreg.objective.numpy_link import derivatives
from fastlogreg.objective.penalised_loss import Objective
from fastlogreg.objective.row_span import MODELS_PER_PASS, RowSpan
from fastlogreg.objective.target import target_of
from fastlogreg.paths.lockstep import Descent, Measurement, descend
from fastlogreg.solvers.certificates.gradient_bound import GradientBound
from fastlogreg.solvers.subproblem.lbfgs_memory import LbfgsMemory
from fastlogreg.solvers.tolerance import Stop

# Vectors are long here, so that more pairs would cost more than the passes that they save.
MOST_PAIRS = 5
# K·a keeps enough digits for a certificate while the total weight × the longest row² is below this.
LARGEST_CONDITION = 1e8


def inner(first: np.ndarray, second: np.ndarray) -> float:
    n_rows = len(first) // 2
    return float(first[:n_rows] @ second[n_rows:-1] + first[-1] * second[-1])


def scaled(of_features: float, of_intercept: float, vector: np.ndarray) -> np.ndarray:
    result = of_features * vector
    result[-1] = of_intercept * vector[-1]
    return result


class SpanCoordinates:
    """Several threads may use it at once, each with its own models."""

    models_per_pass = MODELS_PER_PASS

    def __init__(self, objective: Objective) -> None:
        loss, penalty = objective
        assert isinstance(loss, MemoryLoss)
        self.loss = loss
        self.span = RowSpan(loss, penalty)
        self.bound = GradientBound(loss, penalty)
        self.largest_weight = LARGEST_CONDITION / self.bound.longest_row**2

    def fit(
        self, targets: Targets, models: list[int], starts: np.ndarray, stops: list[Stop]
    ) -> tuple[list[Descent], np.ndarray]:
        """Do as `SharedBasis.fit`, but start from only the intercepts."""
        positions = np.zeros((len(models), 2 * self.loss.design.n_rows + 1))
        positions[:, -1] = starts[:, -1]
        descents = [
            Descent(*own, LbfgsMemory(inner, MOST_PAIRS))
            for own in zip(models, stops, positions, strict=True)
        ]
        descend(partial(self.measure, targets), descents)
        positions = np.array([descent.position for descent in descents])
        return descents, self.span.coefs(positions[:, : self.loss.design.n_rows], positions[:, -1])

    def measure(self, targets: Targets, descents: list[Descent]) -> list[Measurement]:
        n_rows = self.loss.design.n_rows
        gradients = np.empty((len(descents), 2 * n_rows + 1))
        values = []
        curvatures = []
        for descent, gradient in zip(descents, gradients, strict=True):
            a, margins, intercept = np.split(descent.trial, [n_rows, -1])
            at = derivatives((margins + intercept)[None], target_of(targets, descent.number))
            values.append(at.value + float(a @ margins) / 2)
            curvatures.append(at.state[0])
            gradient[:n_rows] = at.residuals[0] + a
            gradient[-1] = at.residuals.sum() if self.loss.has_intercept else 0
        gradients[:, n_rows:-1] = self.span.multiply(gradients[:, :n_rows])
        return list(map(self.measurement, values, gradients, curvatures))

    def measurement(self, value: float, gradient: np.ndarray, curvatures: np.ndarray) -> Measurement:
        """It preconditions by the curvature along the features' gradient, and along the intercept."""
        a, moves, (of_intercept,) = np.split(gradient, [len(curvatures), -1])
        squared_norm = np.abs(a @ moves)
        total = curvatures.sum()
        # Along the gradient g, the inverse curvature is |g|² / (|g|² + Σᵢ Dᵢ·(xᵢ·g)²).
        of_features = squared_norm / (squared_norm + moves**2 @ curvatures) if squared_norm else 1.0
        # Less their mean, the rows can be twice as long. Doubling g₀ allows for that.
        gap = self.bound.gap(squared_norm, 2 * of_intercept, total)
        return Measurement(value, gradient, gap, partial(scaled, of_features, 1 / total))

"""Several two-class models, evaluated in one read of rows in memory."""

from typing import NamedTuple

import numpy as np

from fastlogreg.data.memory import MemoryCurvature, MemoryRows
from fastlogreg.kernels.several import evaluate_several


class Evaluations(NamedTuple):
    losses: np.ndarray
    gradients: np.ndarray
    curvatures: np.ndarray  # summed over the rows


class SeveralModels:
    def __init__(self, rows: MemoryRows) -> None:
        self.rows = rows
        # Each row's smallest so far, so its Hessian is a lower bound on that of every model evaluated.
        self.least = MemoryCurvature(rows, np.full((1, rows.matrix.n_rows), np.inf))

    def evaluate(self, coefs: np.ndarray) -> Evaluations:
        """`coefs` has a row for each model."""
        rows, matrix, n_models = self.rows, self.rows.matrix, len(coefs)
        gradients = matrix.new_sums(n_models)
        totals = np.empty((len(gradients), n_models, 2))
        evaluate_several(
            *matrix.scratch(n_models), rows.target, matrix.pack(coefs), self.least.state[0], gradients, totals
        )
        rows.meter.entries += rows.n_entries
        losses, curvatures = totals.sum(axis=0).T
        return Evaluations(losses, matrix.total(gradients), curvatures)

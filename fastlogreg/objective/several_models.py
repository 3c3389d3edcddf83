"""Several two-class models, evaluated in one read of rows in memory."""

from typing import NamedTuple

import numpy as np

from fastlogreg import kernels
from fastlogreg.kernels.arguments import SATURATED
from fastlogreg.objective.memory_loss import MemoryHessian, MemoryLoss


class Evaluations(NamedTuple):
    """One entry for each model."""

    losses: np.ndarray
    gradients: np.ndarray
    curvatures: np.ndarray  # summed over the rows


class SeveralModels:
    def __init__(self, loss: MemoryLoss) -> None:
        self.loss = loss
        # Each row keeps the smallest curvature that any model has given it, so this bounds their Hessians.
        self.least = MemoryHessian(loss, np.full((1, loss.design.n_rows), np.inf))

    def evaluate(self, coefs: np.ndarray) -> Evaluations:
        """Evaluate the loss at each row of `coefs`."""
        loss = self.loss
        design = loss.compiled_design
        n_models = len(coefs)
        coefs = coefs if n_models > 1 else coefs[[0, 0]]  # a lone model is too rare to compile apart
        gradients = design.new_sums(len(coefs))
        totals = np.empty((len(gradients), len(coefs), 2))
        least = self.least.state[0]
        kernels.multi_model_pass.evaluate_several(
            *design.scratch(len(coefs)), loss.target, design.pack(coefs), least, gradients, totals
        )
        loss.meter.entries += loss.n_entries
        losses, curvatures = totals.sum(axis=0)[:n_models].T
        return Evaluations(losses, design.total(gradients)[:n_models], curvatures)

    def has_saturated_rows(self) -> bool:
        """Return whether any model has put a row so far out that it has hardly any curvature."""
        return int(np.count_nonzero(self.least.state > SATURATED * self.loss.mean_weight)) < self.loss.n_rows

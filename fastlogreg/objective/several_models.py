"""Several two-class models, evaluated in one read of rows in memory."""

from typing import NamedTuple, cast

import numpy as np

from fastlogreg import kernels
from fastlogreg.caching import cached_property
from fastlogreg.design.compiled_matrix import CompiledMatrix
from fastlogreg.design.float32_matrix import in_float32
from fastlogreg.kernels.arguments import SATURATED, Targets
from fastlogreg.objective.memory_loss import MemoryHessian, MemoryLoss


class Evaluations(NamedTuple):
    """One entry for each model."""

    losses: np.ndarray
    gradients: np.ndarray
    curvatures: np.ndarray  # summed over the rows


class SeveralModels:
    def __init__(self, loss: MemoryLoss, targets: Targets | None = None) -> None:
        """Without `targets`, every model has the loss's own."""
        self.loss = loss
        labels, weights, offsets = loss.target
        self.targets = targets or Targets(labels[None], weights[None], offsets)
        # Each row keeps the smallest curvature that any model has given it, so this bounds their Hessians.
        # That is of use only if they share one target.
        self.least = MemoryHessian(loss, np.full((1, 0 if targets else loss.design.n_rows), np.inf))

    @cached_property
    def rough_design(self) -> CompiledMatrix:
        loss = self.loss
        mean_weight = float(self.targets.weights.mean()) if self.targets.weights.size else 1.0
        return cast(CompiledMatrix, in_float32(loss.design, loss.column_bounds, mean_weight))

    @property
    def has_rough_passes(self) -> bool:
        return self.rough_design is not self.loss.design

    def evaluate(
        self, coefs: np.ndarray, models: np.ndarray | None = None, is_rough: bool = False
    ) -> Evaluations:
        """Evaluate the rows of `coefs` for the targets numbered `models`, as `Loss.rough` if `is_rough`."""
        loss = self.loss
        design = self.rough_design if is_rough else loss.compiled_design
        n_models = len(coefs)
        models = np.arange(n_models) if models is None else models
        if n_models == 1:  # a lone model is too rare to compile apart
            coefs = coefs[[0, 0]]
            models = models[[0, 0]]
        gradients = design.new_sums(len(coefs))
        totals = np.empty((len(gradients), len(coefs), 2))
        least = self.least.state[0]
        kernels.multi_model_pass.evaluate_several(
            *design.scratch(len(coefs)), self.targets, models, design.pack(coefs), least, gradients, totals
        )
        loss.meter.entries += loss.n_entries
        losses, curvatures = totals.sum(axis=0)[:n_models].T
        return Evaluations(losses, design.total(gradients)[:n_models], curvatures)

    def has_saturated_rows(self) -> bool:
        """Return whether any model has put a row so far out that it has hardly any curvature."""
        return int(np.count_nonzero(self.least.state > SATURATED * self.loss.mean_weight)) < self.loss.n_rows

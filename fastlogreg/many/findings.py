"""The arrays that fits fill in, with a row for each model, and the attributes that they become."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fastlogreg.many.family import Family, Fit


class Findings:
    """Threads may record different models at once."""

    def __init__(self, family: Family, count: Callable[[int], Any]) -> None:
        """`count` is told how many more models are done."""
        self.family = family
        self.count = count
        n_models = len(family.outcomes.keys)
        whole = family.used.whole.loss
        self.columns = slice(None) if family.used.columns is None else family.used.columns
        # A sparse row reads all the models' coefficients for a few columns, so those lie together.
        self.coef = np.zeros((n_models, whole.n_features), order=whole.order)
        self.intercept = np.zeros(n_models)
        self.std_err = np.full((n_models, whole.n_features + 1), np.nan) if family.has_errors else None
        self.status = np.full(n_models, "", "U20")
        self.solver = np.full(n_models, "newton" if family.penalty.is_smooth else "cd", "U6")
        self.n_iterations = np.zeros(n_models, np.int32)
        self.total_weight = np.zeros(n_models)

    def record(self, models: np.ndarray, fit: Fit) -> None:
        """Keep a fit whose arrays have a row for each of the rising `models`, or one for them all."""
        is_run = len(models) and models[-1] - models[0] + 1 == len(models)  # a slice is quicker to write to
        rows = slice(models[0], models[-1] + 1) if is_run else models
        cells = (
            (rows, self.columns)
            if is_run or isinstance(self.columns, slice)
            else np.ix_(models, self.columns)
        )
        self.coef[cells] = fit.coef[..., :-1]
        self.intercept[models] = fit.coef[..., -1]
        if self.std_err is not None and fit.std_err is not None:
            self.std_err[:, :-1][cells] = fit.std_err[..., :-1]
            self.std_err[models, -1] = fit.std_err[..., -1]
        self.status[models] = fit.status
        self.n_iterations[models] = fit.n_iterations
        if fit.solver:
            self.solver[models] = fit.solver
        self.count(len(models))

    def attributes(self) -> dict[str, Any]:
        problem = self.family.used.whole
        encoder = problem.encoder
        converged = self.status == "converged"
        attributes = {
            "keys_": self.family.outcomes.keys,
            "classes_": problem.classes,
            "coef_": self.coef,
            "intercept_": self.intercept,
            "std_err_": None if self.std_err is None else self.std_err[:, :-1],
            "intercept_std_err_": None if self.std_err is None else self.std_err[:, -1],
            "status_": self.status,
            "converged_": converged,
            "n_iter_": np.maximum(self.n_iterations, converged),
            "solver_": self.solver,
            "weight_seen_": self.total_weight,
            "encoder_": encoder,
            "needs_offset_": problem.has_offset,
            "n_features_in_": encoder.n_features_in_ if encoder else problem.loss.n_features,
        }
        if encoder and hasattr(encoder, "feature_names_in_"):
            attributes["feature_names_in_"] = encoder.feature_names_in_
        return attributes

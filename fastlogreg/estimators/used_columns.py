"""A problem without its empty columns, so that fits of hashed features cost only the columns in use."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fastlogreg.estimators.diagnosis import warn_unless_converged
from fastlogreg.estimators.settings import Settings, per_coefficient
from fastlogreg.objective.memory_loss import MemoryLoss
from fastlogreg.objective.vectors import scatter
from fastlogreg.problem import Problem
from fastlogreg.solvers.outcome import Result

# Up to this width, empty columns cost too little to be worth a copy of X.
FEW_COLUMNS = 5000


@dataclass(frozen=True)
class UsedColumns:
    """Holds the problem to solve in place of `whole`, and maps its coefficients back."""

    whole: Problem
    problem: Problem
    settings: Settings  # for `problem`
    columns: np.ndarray | None = None  # the positions in `whole` of the columns kept; None if all are

    @classmethod
    def of(cls, whole: Problem, settings: Settings) -> Self:
        """Drop the empty columns of a wide sparse matrix in memory, if most of its columns are empty."""
        loss = whole.loss
        is_sparse_matrix = loss.is_sparse and not whole.encoder
        if not (isinstance(loss, MemoryLoss) and is_sparse_matrix and loss.n_features > FEW_COLUMNS):
            return cls(whole, whole, settings)
        lower, upper = settings.limits(whole)
        bounded_away_from_zero = np.flatnonzero((lower > 0) | (upper < 0))
        columns = loss.used_columns()
        if len(bounded_away_from_zero):
            columns = np.union1d(columns, bounded_away_from_zero)
        if not len(columns):
            columns = np.array([0])  # a matrix needs a column
        if 2 * len(columns) >= loss.n_features:
            return cls(whole, whole, settings)
        # With the rows listed, the copy keeps no link to the wide matrix, which it would otherwise transpose.
        design = loss.design.take(np.arange(loss.design.n_rows), columns)
        narrow = type(loss)(design, loss.target, loss.n_classes, loss.meter)
        narrow.resolution = loss.resolution
        return cls(whole, replace(whole, loss=narrow), settings_for(columns, settings, whole), columns)

    def widen(self, coef: np.ndarray) -> np.ndarray:
        """Return coefficients for all the columns, given those of the used ones along the last axis."""
        return coef if self.columns is None else scatter(coef, self.columns, self.whole.loss.n_features)

    def warn_unless_converged(self, result: Result, max_iter: int, where: str = "") -> None:
        """Warn if a fit of `problem` has failed, naming columns as the user knows them."""
        if self.columns is not None:
            width = self.whole.loss.n_features
            positions = np.append(self.columns, width)
            culprits = tuple(scatter(culprit, positions, width + 1) for culprit in result.culprits)
            result = replace(result, culprits=culprits)
        warn_unless_converged(self.whole, result, max_iter, where)


def settings_for(columns: np.ndarray, settings: Settings, whole: Problem) -> Settings:
    """Return the settings of a problem whose features are penalised and bounded like these of `whole`."""
    if settings.penalty_factor is not None:
        factors = per_coefficient(settings.penalty_factor, whole, "penalty_factor", 1.0)
        settings = replace(settings, penalty_factor=factors[columns])
    if settings.bounds is not None:
        settings = replace(settings, bounds=[side[columns] for side in settings.limits(whole)])
    return settings

"""Several two-class models, evaluated in one read of rows in memory."""

from typing import NamedTuple

import numpy as np

from fastlogreg.data.memory import MemoryCurvature, MemoryRows
from fastlogreg.data.rows import Curvature
from fastlogreg.kernels import several


class Evaluations(NamedTuple):
    losses: np.ndarray
    gradients: np.ndarray
    least: Curvature  # each row's smallest over the models, so its Hessian is a lower bound on all of theirs
    excess: np.ndarray  # each model's total curvature, over that of `least`


def evaluate_several(rows: MemoryRows, coefs: np.ndarray) -> Evaluations:
    """`coefs` has a row for each model."""
    matrix, n_models = rows.matrix, len(coefs)
    least, gradients = np.full((1, matrix.n_rows), np.inf), matrix.new_sums(n_models)
    totals = np.empty((len(gradients), n_models, 2))
    several.evaluate_several(
        *matrix.scratch(n_models), rows.target, matrix.pack(coefs), least[0], gradients, totals
    )
    rows.meter.entries += rows.n_entries
    losses, curvatures = totals.sum(axis=0).T
    return Evaluations(losses, matrix.total(gradients), MemoryCurvature(rows, least), curvatures / (least.sum() or 1))

"""How many rows of each class there are, in all and at each level."""

from functools import partial

import numpy as np

from fastlogreg.inference.observations import Observations
from fastlogreg.objective.memory_loss import MemoryLoss


def class_counts(data: Observations) -> np.ndarray:
    """Return classes × (1 + features): the count in all rows, and then in the rows of each level's column.

    Trials and frequency weights count, but sampling and class weights do not. A feature that is no level
    gets NaN, and so does everything if those weights have been folded into the trials.
    """
    problem = data.problem
    loss = problem.loss
    counts = np.full((loss.n_classes, 1 + loss.n_features), np.nan)
    if data.is_reweighted and data.trials is not None:
        return counts
    has_levels = bool(problem.encoder and problem.encoder.is_level_.any())
    if not (has_levels or data.is_reweighted):  # which spares a pass
        counts[:, 0] = loss.class_totals
        return counts
    counts[:] = loss.total(partial(column_sums, data.is_reweighted))
    counts[:, 1:][:, ~problem.encoder.is_level_ if problem.encoder else slice(None)] = np.nan
    return counts.round(6) + 0.0  # centred columns leave round-off, and perhaps −0


def column_sums(ignores_weights: bool, loss: MemoryLoss) -> np.ndarray:
    outcomes = loss.outcomes() if loss.n_outputs > 1 else np.vstack([1 - loss.outcomes(), loss.outcomes()])
    by_class = outcomes * (np.sign(loss.weights) if ignores_weights else loss.weights)
    totals = by_class.sum(axis=1, keepdims=True)
    # One class at a time, since kernels for two classes are compiled for one output.
    sums = np.vstack([loss.design.sums(own[None].copy())[:, :-1] for own in by_class])
    return np.hstack([totals, sums + totals * loss.centre])

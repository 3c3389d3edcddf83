"""What a likelihood is measured against: the null model, the saturated one, and binomial constants."""

from typing import Any

import numpy as np
from scipy.special import entr, gammaln

from fastlogreg.inputs.batch import check_batch
from fastlogreg.inputs.outcomes import weighted_outcomes
from fastlogreg.objective.penalised_loss import null_loss
from fastlogreg.objective.penalty import Penalty
from fastlogreg.paths.grid import fully_shrunk
from fastlogreg.problem import Problem
from fastlogreg.solvers.tolerance import Stop


def baseline_loss(problem: Problem, stop: Stop) -> float:
    """The least loss with only the intercept and the offsets."""
    loss = problem.loss
    if not problem.has_offset:
        return null_loss(loss)
    return loss.evaluate(fully_shrunk(loss, Penalty.on_features(loss.n_features, 0, 1), stop)).value


def saturated_loss(y: Any, sample_weight: Any, trials: Any, class_weight: Any) -> float:
    """The loss of a model that predicts each row's own share of successes, from which deviance counts."""
    if trials is None:
        return 0.0
    _, shares, weights = weighted_outcomes(
        check_batch(y, y, sample_weight, None, trials).outcomes, class_weight
    )
    return float(np.sum(weights * (entr(shares) + entr(1 - shares))))


def log_arrangements(y: Any, sample_weight: Any, trials: Any) -> float:
    """The sum of the rows' log binomial coefficients."""
    if trials is None:
        return 0.0
    y, trials = np.asarray(y, np.float64).ravel(), np.asarray(trials, np.float64)
    logs = gammaln(trials + 1) - gammaln(y + 1) - gammaln(trials - y + 1)
    return float(np.sum(logs if sample_weight is None else logs * np.asarray(sample_weight)))

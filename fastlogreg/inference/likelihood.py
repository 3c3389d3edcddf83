"""The parts of a likelihood that depend on the outcomes alone."""

from typing import Any

import numpy as np

from fastlogreg.deferred import special
from fastlogreg.inputs.batch import outcomes_of
from fastlogreg.inputs.outcomes import weighted_outcomes
from fastlogreg.out_of_core.sources import in_memory


def saturated_loss(y: Any, sample_weight: Any, trials: Any, class_weight: Any) -> float:
    """Return the loss of a model that predicts each row's own proportion, from which deviance counts."""
    if trials is None:
        return 0.0
    _, proportions, weights = weighted_outcomes(
        outcomes_of(*in_memory(y=y, sample_weight=sample_weight, trials=trials)), class_weight
    )
    return float(np.sum(weights * (special.entr(proportions) + special.entr(1 - proportions))))


def log_binomial_coefficients(successes: np.ndarray, trials: np.ndarray) -> np.ndarray:
    """Return the logarithm of the number of ways in which each row's successes can fall among its trials."""
    return (
        special.gammaln(trials + 1) - special.gammaln(successes + 1) - special.gammaln(trials - successes + 1)
    )

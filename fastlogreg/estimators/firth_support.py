"""What `penalty="firth"` cannot be combined with, and the choice between its fit and the ordinary one."""

import numpy as np

from fastlogreg.estimators.settings import Settings
from fastlogreg.inference.firth import fit_firth
from fastlogreg.objective.interface import Loss
from fastlogreg.objective.memory_loss import MemoryLoss
from fastlogreg.objective.penalised_loss import Objective
from fastlogreg.solvers.driver import solve
from fastlogreg.solvers.outcome import History, Result
from fastlogreg.solvers.plan import Request

# Each step takes rows × coefficients² operations however sparse X is, and an eigendecomposition.
MOST_FIRTH_COEFFICIENTS = 1000


def solve_model(
    objective: Objective, start: np.ndarray | None, settings: Settings, history: History
) -> Result:
    """Minimise the objective, to which Firth's penalty is added if the settings ask for it."""
    if not settings.is_firth:
        return solve(objective, start, settings.stop, Request(settings.solver), history)
    loss = objective.loss
    check_firth_size(loss)
    assert isinstance(loss, MemoryLoss)
    return fit_firth(loss, start, settings.stop, history)


def check_firth_size(loss: Loss) -> None:
    """Raise ValueError if there are too many classes or coefficients."""
    if loss.n_classes > 2:
        raise ValueError(
            f"penalty='firth' takes two classes, but y has {loss.n_classes:,}. "
            "Use an L2 penalty, or fit each class against the rest with OneVsRestClassifier."
        )
    if loss.n_features > MOST_FIRTH_COEFFICIENTS:
        raise ValueError(
            f"penalty='firth' takes at most {MOST_FIRTH_COEFFICIENTS:,} coefficients beside the intercept, "
            f"but the model has {loss.n_features:,}. Drop columns, pool levels with "
            "Encoder(min_frequency=...), or use an L2 penalty."
        )


def refuse_firth_in_parts(settings: Settings, what: str) -> None:
    """Raise ValueError if Firth's penalty is asked of a way of fitting that sees the rows in parts."""
    if settings.is_firth:
        raise ValueError(
            f"penalty='firth' needs all the rows in memory at once, so it does not work with {what}. "
            "Load the rows and call fit."
        )

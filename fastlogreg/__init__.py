"""Exact, fast, parallel logistic regression on a CPU."""

from fastlogreg import metrics, plot
from fastlogreg.compat import ConvergenceWarning, NotFittedError
from fastlogreg.estimators.logistic import LogisticRegression
from fastlogreg.functions import log_sigmoid, loss_and_gradient, sigmoid
from fastlogreg.inputs.encoder import Encoder

__all__ = [
    "ConvergenceWarning",
    "Encoder",
    "LogisticRegression",
    "NotFittedError",
    "log_sigmoid",
    "loss_and_gradient",
    "metrics",
    "plot",
    "sigmoid",
]

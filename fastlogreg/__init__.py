"""Exact, fast, parallel logistic regression on a CPU."""

from fastlogreg import metrics, plot
from fastlogreg.compat import ConvergenceWarning, NotFittedError
from fastlogreg.estimators.cross_validation import LogisticRegressionCV
from fastlogreg.estimators.logistic import LogisticRegression
from fastlogreg.estimators.path import regularization_path
from fastlogreg.frames.encoder import Encoder
from fastlogreg.functions import log_sigmoid, loss_and_gradient, sigmoid
from fastlogreg.loading import load
from fastlogreg.many.entry import fit_many
from fastlogreg.many.models import ManyModels
from fastlogreg.many.one_vs_rest import OneVsRestClassifier
from fastlogreg.storage.migrations import register_old_modules
from fastlogreg.warm_up import precompile

register_old_modules()

__all__ = [
    "ConvergenceWarning",
    "Encoder",
    "LogisticRegression",
    "LogisticRegressionCV",
    "ManyModels",
    "NotFittedError",
    "OneVsRestClassifier",
    "fit_many",
    "load",
    "log_sigmoid",
    "loss_and_gradient",
    "metrics",
    "plot",
    "precompile",
    "regularization_path",
    "sigmoid",
]

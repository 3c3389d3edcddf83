"""Plots of models and predictions. Each function draws on `ax`, or on a new figure, and returns the Axes."""

from fastlogreg.plot.estimates import effect, odds_ratios
from fastlogreg.plot.judging import calibration_curve, confusion_matrix, decision_boundary, roc_curve
from fastlogreg.plot.tuning import coefficient_path, cv_curve, loss_history

__all__ = [
    "calibration_curve",
    "coefficient_path",
    "confusion_matrix",
    "cv_curve",
    "decision_boundary",
    "effect",
    "loss_history",
    "odds_ratios",
    "roc_curve",
]

"""A fitted model as scikit-learn's own estimator."""

import copy
from typing import Any

import numpy as np

from fastlogreg.estimators.settings import Settings, reciprocal


def as_sklearn(model: Any, coef: np.ndarray, intercept: np.ndarray, settings: Settings) -> Any:
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import Pipeline

    if getattr(model, "needs_offset_", False):
        raise ValueError("This model was fitted with an offset, which scikit-learn's estimator cannot take.")
    shared = ("fit_intercept", "class_weight", "tol", "max_iter", "random_state")
    l1_ratio = settings.l1_ratio
    twin = LogisticRegression(l1_ratio=l1_ratio, solver="saga" if l1_ratio else "lbfgs")
    if hasattr(twin, "alpha"):  # scikit-learn 1.10 added it, and deprecated C
        twin.alpha = alpha_in_force(model, settings)
    else:
        twin.C = settings.C
    twin.set_params(**{name: copy.deepcopy(getattr(model, name)) for name in shared})
    twin.coef_, twin.intercept_, twin.classes_ = coef.copy(), intercept.copy(), np.array(model.classes_)
    twin.n_features_in_ = coef.shape[1]
    twin.n_iter_ = np.array([np.max(getattr(model, "n_iter_", 0))], np.int32)
    encoder = getattr(model, "encoder_", None)
    if encoder and not encoder.passes_through:
        return Pipeline([("encoder", copy.deepcopy(encoder)), ("model", twin)])
    if hasattr(model, "feature_names_in_"):
        twin.feature_names_in_ = np.array(model.feature_names_in_)
    return twin


def alpha_in_force(model: Any, settings: Settings) -> float:
    """Return 1 / C, as the model has it if it does: inverting a number twice can change its last digit."""
    own = getattr(model, "alpha_", getattr(model, "alpha", None))
    return float(reciprocal(settings.C) if own is None or np.isinf(settings.C) else own)

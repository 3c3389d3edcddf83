"""`model.summary`: checking that inference is valid for this model and these arguments."""

from dataclasses import replace
from typing import Any

import numpy as np

from fastlogreg.design.table_matrix import wide_count
from fastlogreg.estimators.classifier import LinearClassifier
from fastlogreg.estimators.firth_support import check_firth_size, refuse_firth_in_parts
from fastlogreg.estimators.fitting import centred, fitting
from fastlogreg.estimators.settings import Settings, coefficient_names, require, require_one_of
from fastlogreg.frames.encoder import Encoder
from fastlogreg.inference.analysis import summarise
from fastlogreg.inference.observations import Observations
from fastlogreg.inference.summary import Summary
from fastlogreg.inputs.classes import require_two_classes
from fastlogreg.inputs.containers import is_dask
from fastlogreg.messages import warn
from fastlogreg.objective.interface import CROSS_LIMIT, HESSIAN_LIMIT, fits_arrowhead
from fastlogreg.problem import Problem, Reading

COVARIANCES = ("auto", "hessian", "robust", "cluster")
# Tests and intervals by likelihood take about seven refits for each coefficient, which is hours beyond this.
MOST_PROFILED = 300
PENALISED = (
    "This model is penalised, and standard errors and p-values are not valid for shrunken coefficients. "
    "Fit LogisticRegression(penalty=None) and call summary on that."
)


class Summarising(LinearClassifier):
    def summary(
        self,
        X: Any,
        y: Any,
        *,
        sample_weight: Any = None,
        weight_type: str | None = None,
        offset: Any = None,
        trials: Any = None,
        cov: str = "auto",
        groups: Any = None,
        base_class: Any = None,
        method: str | None = None,
    ) -> Summary:
        """Return standard errors, tests, intervals and measures of fit, for an unpenalised or Firth model.

        Parameters
        ----------
        X, y, sample_weight, offset, trials
            The data that the model was fitted to. Other data is refused.
        weight_type : {"frequency", "sampling"}
            Required with `sample_weight`. A frequency weight says how often a row was observed. A sampling
            weight says how much one observation should count.
        cov : {"auto", "hessian", "robust", "cluster"}, default="auto"
            "auto" is "cluster" with `groups`, "robust" with sampling weights, class weights or fractional
            outcomes, and otherwise "hessian". It gives weighted counts the errors of one row for each trial,
            whereas an explicit "robust" takes each row as one unit.
        groups : array of shape (n_samples,), default=None
            Labels of clusters, within which rows may be correlated.
        base_class : label, default=None
            The class that the others are compared with. None means `classes_[0]`.
        method : {"wald", "likelihood"}, default=None
            "likelihood" gives likelihood-ratio tests and profile intervals, from refits. None means that for
            a Firth model of up to 300 coefficients, and otherwise "wald".
        """
        coef, intercept = self._coefficients()
        settings = self._settings()
        classes = np.asarray(self.classes_)
        check_model(coef, settings, getattr(self, "encoder_", None))
        if offset is None and getattr(self, "needs_offset_", False):
            raise ValueError("This model was fitted with an offset, so summary needs it too: pass offset=.")
        check_weight_type(weight_type, sample_weight)
        method = resolve_method(method, settings.is_firth, coef.shape[1] * (len(classes) - 1))
        if is_dask(X):
            refuse_firth_in_parts(settings, "Dask")
            require(method == "wald", "method", method, "'wald' for rows that are not in memory")
        reading = self._fitted_reading(settings)
        data = Observations(X, y, reading, sample_weight, weight_type, offset, trials, groups)
        check_covariance(cov, groups, data.is_reweighted)
        base = base_position(base_class, classes.tolist())

        problem = data.problem
        require_two_classes(problem.classes, problem.loss.class_totals)
        if settings.is_firth or method == "likelihood":
            require_likelihood(data, cov, settings.is_firth)
        if settings.is_firth:
            check_firth_size(problem.loss)
        if data.has_trials_as_frequencies:
            warn(
                "Frequency weights say that each fraction in y was observed that many times. If they are the "
                "numbers of trials behind rates, the errors are too small: pass `y * n` and `trials=n`."
            )
        with fitting(problem.loss):
            check_match(problem, classes.tolist(), coef, settings)
            return summarise(
                data,
                centred(problem.loss, coef, intercept),
                coef_names=coefficient_names(reading.learned, problem.loss.n_features).tolist(),
                classes=classes,
                base=base,
                cov=cov,
                stop=settings.stop,
                method=method,
                is_firth=settings.is_firth,
            )

    def _fitted_reading(self, settings: Settings) -> Reading:
        """Return the way to read data with this model's fitted encoder."""
        encoder = getattr(self, "encoder_", None)
        if encoder and not encoder.passes_through:  # then arrays are encoded too, as in a prediction
            return replace(settings.reading, learned=encoder, encoder=encoder)
        return replace(settings.reading, learned=encoder)


def check_model(coef: np.ndarray, settings: Settings, encoder: Encoder | None) -> None:
    """Refuse a model that is plainly penalised or too large, before any data is read."""
    if np.inf > settings.C and settings.penalty_factor is None:
        raise ValueError(PENALISED)
    n_in_widest = len(coef) * wide_count(map(len, encoder.level_ranges().values())) if encoder else 0
    n_others = coef.size + len(coef) - n_in_widest
    if fits_arrowhead(n_in_widest, n_others):
        return
    if not n_in_widest:
        raise ValueError(
            f"summary takes at most {HESSIAN_LIMIT:,} coefficients, but the model has {n_others:,}. "
            "Drop columns. If they are the levels of one factor, pass that as a column of a data frame."
        )
    raise ValueError(
        f"Beside the {n_in_widest:,} coefficients of the widest factor, summary takes at most "
        f"{min(HESSIAN_LIMIT, CROSS_LIMIT // n_in_widest):,} others, but the model has {n_others:,}. "
        "Drop columns, or pool levels with Encoder(min_frequency=...)."
    )


def resolve_method(method: str | None, is_firth: bool, n_coefficients: int) -> str:
    """Return the method of the tests and intervals, or refuse one that would take too long."""
    require_one_of(("wald", "likelihood", None), "method", method)
    is_affordable = n_coefficients <= MOST_PROFILED
    if method == "likelihood" and not is_affordable:
        raise ValueError(
            f"method='likelihood' takes at most {MOST_PROFILED} coefficients beside the intercepts, but the "
            f"model has {n_coefficients:,}. Use method='wald'."
        )
    return method or ("likelihood" if is_firth and is_affordable else "wald")


def require_likelihood(data: Observations, cov: str, is_firth: bool) -> None:
    """Raise ValueError unless the loss is the likelihood of independent observations."""
    if data.is_pseudo_likelihood:
        obstacle = "sampling weights, class weights or fractional outcomes, which give a pseudo-likelihood"
    elif cov == "robust" or data.groups is not None:
        obstacle = "robust or clustered errors"
    else:
        return
    if is_firth:
        raise ValueError(
            f"The summary of a Firth model is not valid with {obstacle}: sandwich errors are far too small "
            "under separation, and likelihood ratios do not apply. Fit with penalty=None for such errors."
        )
    raise ValueError(f"method='likelihood' is not valid with {obstacle}. Use method='wald'.")


def check_weight_type(weight_type: Any, sample_weight: Any) -> None:
    if sample_weight is None:
        require(weight_type is None, "weight_type", weight_type, "None if there is no sample_weight")
    else:
        expected = (
            "'frequency' if sample_weight counts repeats of a row, or 'sampling' if it says how much one "
            "observation should count, because the errors differ"
        )
        require(weight_type in ("frequency", "sampling"), "weight_type", weight_type, expected)


def check_covariance(cov: str, groups: Any, is_reweighted: bool) -> None:
    """Refuse a `cov` that does not suit the groups or the weights."""
    require_one_of(COVARIANCES, "cov", cov)
    if groups is None:
        require(cov != "cluster", "groups", groups, "given for cov='cluster'")
    else:
        require(cov in ("auto", "cluster"), "cov", cov, "'auto' or 'cluster' if groups are given")
    if is_reweighted:
        require(cov != "hessian", "cov", cov, "'auto' or 'robust' under sampling or class weights")


def base_position(base_class: Any, labels: list[Any]) -> int:
    """Return the position of the class that the others are compared with."""
    if base_class is None:
        return 0
    if base_class not in labels:
        raise ValueError(f"base_class is {base_class!r}, but the classes are {labels}.")
    return labels.index(base_class)


def check_match(problem: Problem, labels: list[Any], coef: np.ndarray, settings: Settings) -> None:
    if problem.classes.tolist() != labels:
        raise ValueError(f"y has the classes {problem.classes.tolist()}, but the model has {labels}.")
    if problem.loss.n_features != coef.shape[1]:
        raise ValueError(f"X has {problem.loss.n_features} features, but the model has {coef.shape[1]}.")
    if not np.isfinite(coef).all():
        raise ValueError("coef_ holds NaN or infinity. Fit the model again.")
    penalty = settings.penalty(problem)
    if penalty.l1.any() or penalty.l2.any():
        raise ValueError(PENALISED)
    if (held := (coef <= penalty.lower[:-1]) | (coef >= penalty.upper[:-1])).any():
        names = coefficient_names(problem.encoder, coef.shape[1])[held.any(axis=0)].tolist()
        raise ValueError(
            f"The coefficients of {names} are at their bounds, where standard errors are not valid. "
            "Fit without those bounds, or move the terms into the offset."
        )

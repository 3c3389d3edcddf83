"""`model.summary`: checking that inference is valid, and choosing the covariance."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from fastlogreg.estimators.classifier import LinearClassifier
from fastlogreg.estimators.fitting import centred, fitting
from fastlogreg.estimators.settings import Settings, coefficient_names, require, require_one_of
from fastlogreg.inference.information import Terms, information
from fastlogreg.inference.likelihood import baseline_loss, log_arrangements, saturated_loss
from fastlogreg.inference.summary import Summary
from fastlogreg.inputs.alignment import misalignment
from fastlogreg.inputs.arrays import check_length
from fastlogreg.inputs.labels import encode_labels
from fastlogreg.inputs.outcomes import class_factors
from fastlogreg.messages import warn
from fastlogreg.objective.interface import HESSIAN_LIMIT, Loss
from fastlogreg.objective.memory_loss import MemoryLoss
from fastlogreg.objective.scores import cluster_products, score_products
from fastlogreg.out_of_core.sources import read_source
from fastlogreg.problem import Problem

COVARIANCES = ("auto", "hessian", "robust", "cluster")
PENALISED = (
    "This model is penalised, and standard errors and p-values are not valid for shrunken coefficients. "
    "Fit LogisticRegression(penalty=None) and call summary on that."
)
TOO_FEW_TO_CLUSTER = "Clustered errors need at least 2 groups, and more rows than parameters."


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
    ) -> Summary:
        """Standard errors, tests, intervals and measures of fit, for a model without a penalty.

        Parameters
        ----------
        X, y, sample_weight, offset, trials
            The data that the model was fitted to. Other data is refused.
        weight_type : {"frequency", "sampling"}
            Required with `sample_weight`. A frequency weight says how often a row was observed. A sampling
            weight says how much one observation should count.
        cov : {"auto", "hessian", "robust", "cluster"}, default="auto"
            "auto" is "cluster" with `groups`, "robust" with sampling or class weights, otherwise "hessian".
        groups : array of shape (n_samples,), default=None
            Labels of clusters, within which rows may be correlated.
        base_class : label, default=None
            The class that the others are compared with. None means `classes_[0]`.
        """
        (coef, intercept), settings = self._coefficients(), self._settings()
        if np.inf > settings.C and settings.penalty_factor is None:
            raise ValueError(PENALISED)
        if coef.size + len(coef) > HESSIAN_LIMIT:
            raise ValueError(
                f"summary takes at most {HESSIAN_LIMIT:,} coefficients, but the model has "
                f"{coef.size + len(coef):,}. Drop columns, or pool levels with Encoder(min_frequency=...)."
            )
        if offset is None and getattr(self, "needs_offset_", False):
            raise ValueError("This model was fitted with an offset, so summary needs it too: pass offset=.")
        check_weight_type(weight_type, sample_weight)
        reweighted = weight_type == "sampling" or settings.reading.class_weight is not None
        cov = covariance_type(cov, groups, reweighted)
        labels = np.asarray(self.classes_).tolist()
        if base_class is not None and base_class not in labels:
            raise ValueError(f"base_class is {base_class!r}, but the classes are {labels}.")
        base = 0 if base_class is None else labels.index(base_class)
        encoder = getattr(self, "encoder_", None)
        reading = replace(settings.reading, learned=encoder)
        if encoder and not encoder.passes_through:  # then arrays are encoded too, as in a prediction
            reading = replace(reading, encoder=encoder)

        def read(weights: Any, class_weight: Any = reading.class_weight) -> Problem:
            return read_source(X, y, replace(reading, class_weight=class_weight), weights, offset, trials)

        problem = read(sample_weight)
        if warning := misalignment(("X", "groups"), (X, groups)):
            warn(warning)
        loss, terms = problem.loss, Terms(problem.loss, base)
        clusters = None if groups is None else cluster_codes(groups, loss)
        n_obs = observations(loss, sample_weight if weight_type == "frequency" else None, trials)
        unit_weight = loss.mean_weight if weight_type == "sampling" else min(1, loss.mean_weight)
        meat, n_groups = None, None
        with fitting(loss):
            check_match(problem, labels, coef, settings)
            at = centred(loss, coef, intercept)
            found = information(terms, at, unit_weight)
            if clusters is not None:
                meat, n_groups = cluster_products(loss, at, clusters)  # type: ignore[arg-type]
                if n_groups < 2 or n_obs <= found.rank:
                    raise ValueError(TOO_FEW_TO_CLUSTER)
                meat *= n_groups / (n_groups - 1) * (n_obs - 1) / (n_obs - found.rank)
            elif cov == "robust" and weight_type == "frequency":
                # A row seen f times adds its squared gradient f times, as one row of weight √f does.
                factors = settings.reading.class_weight
                if factors == "balanced":
                    totals = read(sample_weight, None).loss.class_totals
                    factors = dict(zip(labels, class_factors(factors, problem.classes, totals), strict=True))
                rooted = read(np.power(sample_weight, 0.5), factors).loss  # np.sqrt of uint8 is float16
                products = rooted.total(partial(score_products, centred(rooted, coef, intercept)))
                meat = shifted_products(products, rooted, loss)
            elif cov == "robust":
                meat = loss.total(partial(score_products, at))
            baseline = baseline_loss(problem, settings.stop)
            covariance = terms.covariance(found.inverse, meat)

        invalid = found.reasons != ""
        covariance[invalid], covariance[:, invalid] = np.nan, np.nan
        names = ["intercept"] * loss.has_intercept + coefficient_names(encoder, loss.n_features).tolist()
        shape = (len(names),) if len(labels) == 2 else (len(labels) - 1, len(names))
        saturated = saturated_loss(y, sample_weight, trials, settings.reading.class_weight)
        constant = 0 if reweighted else log_arrangements(y, sample_weight, trials)
        return Summary(
            names=np.array(names, object),
            classes=np.asarray(self.classes_)[[base, *np.delete(range(len(labels)), base)]],
            coef=np.where(invalid, np.nan, terms.values(at)).reshape(shape),
            reasons=found.reasons.reshape(shape),
            cov=covariance,
            cov_type=cov,
            log_likelihood=constant - found.loss_value,
            null_log_likelihood=constant - baseline,
            deviance=2 * (found.loss_value - saturated),
            null_deviance=2 * (baseline - saturated),
            is_pseudo_likelihood=reweighted,
            n_obs=n_obs,
            n_parameters=found.rank,
            n_groups=n_groups,
        )


def check_weight_type(weight_type: Any, sample_weight: Any) -> None:
    if sample_weight is None:
        require(weight_type is None, "weight_type", weight_type, "None if there is no sample_weight")
    else:
        expected = (
            "'frequency' if sample_weight counts repeats of a row, or 'sampling' if it says how much one "
            "observation should count, because the errors differ"
        )
        require(weight_type in ("frequency", "sampling"), "weight_type", weight_type, expected)


def covariance_type(cov: str, groups: Any, reweighted: bool) -> str:
    require_one_of(COVARIANCES, "cov", cov)
    if groups is not None:
        require(cov in ("auto", "cluster"), "cov", cov, "'auto' or 'cluster' if groups are given")
        return "cluster"
    require(cov != "cluster", "groups", groups, "given for cov='cluster'")
    if reweighted:
        require(cov != "hessian", "cov", cov, "'auto' or 'robust' under sampling or class weights")
    return ("robust" if reweighted else "hessian") if cov == "auto" else cov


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


def cluster_codes(groups: Any, loss: Loss) -> np.ndarray:
    if not isinstance(loss, MemoryLoss):
        raise ValueError("Clustered errors need X in memory. Use cov='robust', or load the data.")
    codes = encode_labels(groups, "groups")[1]
    check_length(codes, loss.design.n_rows, "groups")
    return codes


def observations(loss: Loss, frequencies: Any, trials: Any) -> float:
    if frequencies is None:
        return loss.n_rows
    counts = np.asarray(frequencies, np.float64)
    if not counts.ndim:
        return float(counts * loss.n_rows)
    return float(counts.sum(where=trials is None or np.asarray(trials) > 0))


def shifted_products(products: np.ndarray, source: Loss, loss: Loss) -> np.ndarray:
    """Sums of outer products of the columns of `source`, for the same columns about the centre of `rows`."""
    shift = np.eye(loss.n_features + 1)
    shift[:-1, -1] = source.centre - loss.centre
    shifts = np.kron(np.eye(loss.n_outputs), shift)
    return shifts @ products @ shifts.T

"""The steps from a fitted model and its data to a `Summary`."""

from typing import cast

import numpy as np

from fastlogreg.design.table_matrix import WIDE_LEVELS
from fastlogreg.inference.counts_by_level import class_counts
from fastlogreg.inference.covariance import estimate_covariance
from fastlogreg.inference.criteria import firth_criterion, ordinary_criterion
from fastlogreg.inference.firth import firth_information
from fastlogreg.inference.information import information
from fastlogreg.inference.null_model import null_model_loss
from fastlogreg.inference.observations import Observations
from fastlogreg.inference.profile import Profiler
from fastlogreg.inference.ratio_figures import RatioFigures
from fastlogreg.inference.solutions import Solutions
from fastlogreg.inference.summary import Summary
from fastlogreg.inference.terms import Terms
from fastlogreg.inference.whitening import Whitening
from fastlogreg.messages import unused_name
from fastlogreg.objective.memory_loss import MemoryLoss
from fastlogreg.problem import Problem
from fastlogreg.solvers.tolerance import Stop


def summarise(
    data: Observations,
    coef: np.ndarray,
    *,
    coef_names: list[str],
    classes: np.ndarray,
    base: int,
    cov: str,
    stop: Stop,
    method: str,
    is_firth: bool,
) -> Summary:
    """Return the summary of the optimum `coef`, which applies to the centred columns of `data`."""
    problem = data.problem
    terms = Terms(problem.loss, base)
    ratios = None
    if is_firth or method == "likelihood":
        space = Whitening(cast(MemoryLoss, problem.loss), base)
    found = firth_information(space, coef) if is_firth else information(terms, coef, data.unit_weight)
    if method == "likelihood":
        criterion = firth_criterion if is_firth else ordinary_criterion
        ratios = RatioFigures(Profiler(criterion, space, coef, found.reasons))
    covariance = estimate_covariance(data, terms, coef, found, cov)
    is_undetermined = found.reasons != ""

    null_loss = null_model_loss(problem, stop)
    saturated_loss = data.saturated_loss()
    constant = data.likelihood_constant()

    names = [unused_name("intercept", coef_names), *coef_names] if problem.loss.has_intercept else coef_names
    shape = (len(names),) if len(classes) == 2 else (len(classes) - 1, len(names))
    order = [base, *np.delete(range(len(classes)), base)]
    outcome = (
        None if hasattr(data.y, "chunks") else getattr(data.y, "name", None)
    )  # Dask names its arrays itself
    return Summary(
        names=np.array(names, object),
        classes=classes[order],
        coef=np.where(is_undetermined, np.nan, terms.values(coef)).reshape(shape),
        reasons=found.reasons.reshape(shape),
        cov_factors=covariance.factors,
        cov_type=covariance.kind,
        log_likelihood=constant - found.loss_value,
        null_log_likelihood=constant - null_loss,
        deviance=2 * (found.loss_value - saturated_loss),
        null_deviance=2 * (null_loss - saturated_loss),
        is_pseudo_likelihood=data.is_pseudo_likelihood,
        n_obs=data.n_observations,
        n_parameters=found.rank,
        n_groups=covariance.n_groups,
        is_per_trial=covariance.is_per_trial,
        references=reference_rows(problem, len(names)),
        wide_factors=wide_factors(problem, len(names)),
        is_firth=is_firth,
        outcome=outcome if isinstance(outcome, str) else None,
        encoder=problem.encoder,
        has_offset=problem.has_offset,
        class_counts=class_counts(data)[order],
        _solutions=Solutions(terms.values(coef), found.inverse.null_directions),
        _ratios=ratios,
    )


def reference_rows(problem: Problem, n_terms: int) -> tuple[tuple[int, str], ...]:
    """Return each reference level's place among the terms, and its name, in the order of the table.

    It heads the other levels of its column. If the column has no others, it comes last.
    """
    references = problem.encoder.reference_names() if problem.encoder else {}
    first_feature = n_terms - problem.loss.n_features
    rows = [
        (first_feature + int(others[0]) if len(others) else n_terms, name)
        for name, others in references.items()
    ]
    return tuple(sorted(rows))


def wide_factors(problem: Problem, n_terms: int) -> tuple[tuple[str, int, int], ...]:
    """Return the name of each column that has too many levels to print, and their range among the terms."""
    factors = problem.encoder.level_ranges() if problem.encoder else {}
    first_feature = n_terms - problem.loss.n_features
    return tuple(
        (str(name), first_feature + levels.start, first_feature + levels.stop)
        for name, levels in factors.items()
        if len(levels) >= WIDE_LEVELS
    )

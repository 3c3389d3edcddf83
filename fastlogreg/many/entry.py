"""`fit_many`: checks its arguments, has the models fitted, and warns once of those that fell short."""

from dataclasses import replace
from typing import Any

import numpy as np

from fastlogreg.compat import ConvergenceWarning
from fastlogreg.estimators.logistic import LogisticRegression
from fastlogreg.estimators.path import progress_counter
from fastlogreg.inputs.containers import refuse_dask
from fastlogreg.inputs.many_outcomes import check_many
from fastlogreg.kernels.blas import serial_blas
from fastlogreg.kernels.tasks import using_threads
from fastlogreg.many.family import Family
from fastlogreg.many.grouping import split_off_groups
from fastlogreg.many.models import ManyModels, unfitted_copy
from fastlogreg.many.routes import fit_all
from fastlogreg.messages import listing, warn

# What each status means for the user, after the number of models that have it.
EXPLANATIONS = {
    "one class": "only one class has any weight, and is predicted for every row",
    "no rows": "no row has any weight, so the coefficients are zero",
    "separated": "some rows' classes are perfectly separated, so only a penalty gives a finite optimum "
    "(try penalty='firth')",
    "out of iterations": "max_iter was reached",
    "stalled": "round-off keeps the optimum from being confirmed",
    "unrepresentable": "the optimum depends on the last digits of some columns",
}


def fit_many(
    model: LogisticRegression,
    X: Any,
    y: Any,
    *,
    by: Any = None,
    sample_weight: Any = None,
    offset: Any = None,
    trials: Any = None,
) -> ManyModels:
    """Fit a two-class model for each column of y, each column of `sample_weight`, or each value of `by`.

    Parameters
    ----------
    model : LogisticRegression
        Gives the parameters of every model, and is not changed. With `verbose`, a progress bar counts them.
    X : array, sparse matrix or data frame of shape (n_samples, n_features)
    y : array, sparse matrix or data frame of shape (n_samples,) or (n_samples, n_models)
        The same two labels throughout, or counts of successes if `trials` is given.
    by : array of shape (n_samples,), or the names of one or more columns of X, default=None
        Each row's group. Columns that it names are removed from X first.
    sample_weight, trials : of shape (n_samples,) or (n_samples, n_models), default=None
    offset : array of shape (n_samples,), default=None

    Returns
    -------
    ManyModels
        Its `status_` says how each fit ended. One warning counts those that did not converge.
    """
    return fit_keyed(model, X, y, by, sample_weight, offset, trials)


def fit_keyed(
    model: LogisticRegression,
    X: Any,
    y: Any,
    by: Any = None,
    sample_weight: Any = None,
    offset: Any = None,
    trials: Any = None,
    keys: np.ndarray | None = None,
) -> ManyModels:
    """Do the same, with these `keys` in place of those that the arguments give."""
    refuse_dask(X, "fit_many", "Load it, or call `fit` for each model.")
    template = unfitted_copy(model)
    settings = template._settings()
    with serial_blas(), using_threads(model.n_jobs):
        X, by = split_off_groups(X, by)
        outcomes = check_many(X, y, by, sample_weight, offset, trials, model.class_weight)
        family = Family.of(X, outcomes if keys is None else replace(outcomes, keys=keys), settings)
        with progress_counter(len(outcomes.keys), model.verbose) as count:
            found = fit_all(family, count)
    models = ManyModels(template, found.attributes())
    warn_of_statuses(models.keys_, models.status_)
    return models


def warn_of_statuses(keys: np.ndarray, statuses: np.ndarray) -> None:
    sentences = [
        f"For {len(own):,} ({listing(own.tolist())}), {explanation}."
        for status, explanation in EXPLANATIONS.items()
        if len(own := keys[statuses == status])
    ]
    if sentences:
        n_failed = np.count_nonzero(statuses != "converged")
        warn(
            f"{n_failed:,} of {len(keys):,} models did not converge; see status_. {' '.join(sentences)}",
            ConvergenceWarning,
        )

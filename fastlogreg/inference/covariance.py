"""The choice and the assembly of the covariance of the estimates.

If the loss is a negative log-likelihood, the covariance is H⁻¹, the inverse of its Hessian. Otherwise it is
the sandwich H⁻¹·M·H⁻¹. The meat M is Σ g·gᵀ over the gradients g of independent units, which are rows,
single trials or clusters.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from fastlogreg.design.centring import shifted
from fastlogreg.inference.information import Information, Inverse, Terms
from fastlogreg.inference.observations import Observations
from fastlogreg.objective.interface import Loss
from fastlogreg.objective.memory_loss import MemoryLoss
from fastlogreg.objective.scores import cluster_products, row_score_products, trial_score_products

# Beyond this variance inflation factor, a sandwich's meat has too few digits in the weakest direction.
LARGEST_INFLATION = 1e13

ScoreProducts = Callable[[np.ndarray, MemoryLoss], np.ndarray]


class Covariance(NamedTuple):
    """Holds the covariance of the reported terms, and how it was estimated."""

    matrix: np.ndarray
    kind: str  # "hessian", "robust" or "cluster"
    is_per_trial: bool = False
    n_groups: int | None = None


def estimate_covariance(
    data: Observations,
    terms: Terms,
    coef: np.ndarray,
    found: Information,
    cov: str,
) -> Covariance:
    """Return the covariance that the user's `cov` asks for, or for "auto" the one that suits the data.

    With groups it is the sandwich over clusters. Otherwise "auto" is H⁻¹ for a true likelihood, the sandwich
    over trials for whole counts under sampling or class weights, and the sandwich over rows for the rest.
    """
    # Weights call for a sandwich, but are no reason to doubt that the trials of a row are independent.
    is_per_trial = cov != "robust" and data.is_reweighted and data.has_whole_counts
    if (clusters := data.problem.groups) is not None:
        n_obs = data.n_trials if is_per_trial else data.n_observations
        meat, n_groups = cluster_meat(data.problem.loss, coef, clusters, n_obs, found.rank)
        return Covariance(sandwich(terms, found.inverse, meat), "cluster", is_per_trial, n_groups)
    if cov == "robust" or (cov == "auto" and data.is_pseudo_likelihood):
        meat = trial_meat(data, coef) if is_per_trial else row_meat(data, coef)
        return Covariance(sandwich(terms, found.inverse, meat), "robust", is_per_trial)
    root = terms.contrasts @ found.inverse.root  # nearly collinear terms cancel here, before they are squared
    return Covariance(root @ root.T, "hessian")


def sandwich(terms: Terms, inverse: Inverse, meat: np.ndarray) -> np.ndarray:
    """Return H⁻¹·M·H⁻¹ for the reported terms."""
    if (np.linalg.norm(inverse.root, axis=1) ** 2 > LARGEST_INFLATION * inverse.scale**2).any():
        raise ValueError(
            "Some columns are too nearly collinear for robust or clustered standard errors. Replace one "
            "by its difference from the others, as a duration replaces an end time, or centre a column "
            "before taking its powers."
        )
    bread = (terms.contrasts @ inverse.root) @ inverse.root.T
    product = bread @ meat[np.ix_(terms.used, terms.used)] @ bread.T
    return (product + product.T) / 2


def cluster_meat(
    loss: Loss, coef: np.ndarray, clusters: np.ndarray, n_obs: float, n_parameters: int
) -> tuple[np.ndarray, int]:
    """Return the meat over clusters, with its small-sample correction, and the number of clusters."""
    meat, n_groups = cluster_products(loss, coef, clusters)  # type: ignore[arg-type]
    if n_groups < 2 or n_obs <= n_parameters:
        raise ValueError("Clustered errors need at least 2 groups, and more rows than parameters.")
    meat *= n_groups / (n_groups - 1) * (n_obs - 1) / (n_obs - n_parameters)
    return meat, n_groups


def row_meat(data: Observations, coef: np.ndarray) -> np.ndarray:
    """Return the meat with each row as a unit, or each repeat of a row under frequency weights."""
    if data.weight_type != "frequency":
        return data.problem.loss.total(partial(row_score_products, coef))
    if data.trials is None:  # then each repeat is a single trial
        return trial_meat(data, coef)
    # A row seen f times adds its squared gradient f times, as one row of weight √f does.
    return reweighted_meat(data, coef, row_score_products, power=0.5)


def trial_meat(data: Observations, coef: np.ndarray) -> np.ndarray:
    """Return the meat that the data would have with one row for each trial."""
    products = partial(trial_score_products, data.class_weights)
    if data.weight_type != "sampling":
        return data.problem.loss.total(partial(products, coef))
    # A trial of sampling weight s adds as much as s² trials of weight 1.
    return reweighted_meat(data, coef, products, power=2)


def reweighted_meat(
    data: Observations, coef: np.ndarray, products: ScoreProducts, power: float
) -> np.ndarray:
    """Sum `products` with the sample weights raised to `power`."""
    reweighted = data.loss_with_weights_to(power)
    # Other weights may give the columns other centres, so the coefficients move there and the sum back.
    centre_change = reweighted.centre - data.problem.loss.centre
    meat = reweighted.total(partial(products, shifted(coef, centre_change)))
    shift = np.eye(reweighted.n_features + 1)
    shift[:-1, -1] = centre_change
    return shift @ meat @ shift.T  # rows with trials have two classes, and so one output

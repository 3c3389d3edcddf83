"""The choice and the assembly of the covariance of the estimates.

If the loss is a negative log-likelihood, the covariance is H⁻¹, the inverse of its Hessian. Otherwise it is
the sandwich H⁻¹·M·H⁻¹. The meat M is Σ g·gᵀ over the gradients g of independent units, which are rows,
single trials or clusters.

With `Inverse`'s H⁻¹ = E + V·Vᵀ, where E is sparse, the sandwich is the symmetric part of

    E·M·E + (2·E·M·V + V·(Vᵀ·M·V))·Vᵀ.

It is kept in these factors, so that nothing has the size of levels × levels.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np

from fastlogreg.design.arrowhead import Arrowhead, block_columns
from fastlogreg.design.centring import shifted
from fastlogreg.inference.factored import ProductSum
from fastlogreg.inference.information import Information
from fastlogreg.inference.inverse import Inverse
from fastlogreg.inference.observations import Observations
from fastlogreg.inference.terms import Terms
from fastlogreg.objective.memory_loss import MemoryLoss
from fastlogreg.objective.scores import cluster_products, row_score_products, trial_score_products

# Beyond this variance inflation factor, a sandwich's meat has too few digits in the weakest direction.
LARGEST_INFLATION = 1e13
# The most numbers, for groups × columns of V, that are held at a time.
GROUP_ENTRIES = 2**22

ScoreProducts = Callable[[np.ndarray, MemoryLoss], Arrowhead]


class Covariance(NamedTuple):
    """Holds the covariance of the reported terms, and how it was estimated."""

    factors: ProductSum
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
        meat, level_scores = cluster_products(cast(MemoryLoss, data.problem.loss), coef, clusters)
        n_groups = level_scores.shape[1]
        correction = cluster_correction(n_groups, n_obs, found.rank)
        factors = sandwich(terms, found.inverse, meat, level_scores)
        corrected = tuple((correction * left, right) for left, right in factors)
        return Covariance(corrected, "cluster", is_per_trial, n_groups)
    if cov == "robust" or (cov == "auto" and data.is_pseudo_likelihood):
        meat = trial_meat(data, coef) if is_per_trial else row_meat(data, coef)
        return Covariance(sandwich(terms, found.inverse, meat), "robust", is_per_trial)
    return Covariance(inverse_hessian(terms, found.inverse), "hessian")


def inverse_hessian(terms: Terms, inverse: Inverse) -> ProductSum:
    """Return H⁻¹ for the reported terms. Nearly collinear ones cancel here, before they are squared."""
    roots = terms.contrasts @ inverse.root, terms.contrasts @ inverse.level_root
    return tuple((root, root) for root in roots if root.shape[1])


def sandwich(terms: Terms, inverse: Inverse, meat: Arrowhead, level_scores: Any = None) -> ProductSum:
    """Return H⁻¹·M·H⁻¹ for the reported terms. M is `meat`, plus U·Uᵀ for the sparse U in `level_scores`."""
    if (np.linalg.norm(inverse.root, axis=1) ** 2 > LARGEST_INFLATION * inverse.scale**2).any():
        raise ValueError(
            "Some columns are too nearly collinear for robust or clustered standard errors. Replace one "
            "by its difference from the others, as a duration replaces an end time, or centre a column "
            "before taking its powers."
        )
    root = terms.contrasts @ inverse.root
    product = meat.product(inverse.root)
    if not len(meat.wide):
        return ((root @ (inverse.root.T @ product), root),)

    bread = terms.contrasts @ inverse.level_root @ inverse.level_root.T
    if level_scores is None:
        levels = meat.level_coordinates
        of_levels = bread @ block_columns(meat.blocks, levels, len(product)), bread[:, levels.ravel()]
    else:
        of_levels = (bread @ level_scores,) * 2
        step = max(1, GROUP_ENTRIES // level_scores.shape[1])
        for first in range(0, product.shape[1], step):
            columns = slice(first, first + step)
            product[:, columns] += level_scores @ (level_scores.T @ inverse.root[:, columns])
    return of_levels, (2 * (bread @ product) + root @ (inverse.root.T @ product), root)


def cluster_correction(n_groups: int, n_obs: float, n_parameters: int) -> float:
    """Return the factor by which a clustered covariance is corrected for a small sample."""
    if n_groups < 2 or n_obs <= n_parameters:
        raise ValueError("Clustered errors need at least 2 groups, and more rows than parameters.")
    return n_groups / (n_groups - 1) * (n_obs - 1) / (n_obs - n_parameters)


def row_meat(data: Observations, coef: np.ndarray) -> Arrowhead:
    """Return the meat with each row as a unit, or each repeat of a row under frequency weights."""
    if data.weight_type != "frequency":
        return data.problem.loss.total(partial(row_score_products, coef))
    if data.trials is None:  # then each repeat is a single trial
        return trial_meat(data, coef)
    # A row seen f times adds its squared gradient f times, as one row of weight √f does.
    return reweighted_meat(data, coef, row_score_products, power=0.5)


def trial_meat(data: Observations, coef: np.ndarray) -> Arrowhead:
    """Return the meat that the data would have with one row for each trial."""
    products = partial(trial_score_products, data.class_weights)
    if data.weight_type != "sampling":
        return data.problem.loss.total(partial(products, coef))
    # A trial of sampling weight s adds as much as s² trials of weight 1.
    return reweighted_meat(data, coef, products, power=2)


def reweighted_meat(data: Observations, coef: np.ndarray, products: ScoreProducts, power: float) -> Arrowhead:
    """Sum `products` with the sample weights raised to `power`."""
    reweighted = data.loss_with_weights_to(power)
    # Other weights may give the columns other centres, so the coefficients move there and the sum back.
    centre_change = reweighted.centre - data.problem.loss.centre
    meat = reweighted.total(partial(products, shifted(coef, centre_change)))
    shift = np.eye(len(meat.rest))  # rows with trials have two classes, and so one output
    shift[:-1, -1] = centre_change[meat.other_columns[:-1]]
    return replace(meat, cross=meat.cross @ shift.T, rest=shift @ meat.rest @ shift.T)

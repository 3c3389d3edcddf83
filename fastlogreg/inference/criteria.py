"""The functions that Firth's fit and a profile likelihood minimise, in the coordinates of `Whitening`.

The ordinary criterion is the loss L, which is the negative log-likelihood. Firth's is

    f = L − ½·log det H,    where    H = Σᵢ wᵢ·vᵢ·xᵢ·xᵢᵀ    and    vᵢ = pᵢ·(1 − pᵢ).

In these coordinates H never exceeds the identity, so f is positive, and the same in any units of X. With the
hat matrix Kᵢⱼ = √(wᵢ·vᵢ·wⱼ·vⱼ)·xᵢᵀ·H⁻¹·xⱼ, its diagonal hᵢ, and dᵢ = (1 − 2·pᵢ)·xᵢ, the derivatives are

    ∇f = ∇L − ½·Σᵢ hᵢ·dᵢ,
    ∇²f = Σᵢ (wᵢ + hᵢ)·vᵢ·xᵢ·xᵢᵀ − ¼·Σᵢⱼ Kᵢⱼ²·(dᵢ − dⱼ)·(dᵢ − dⱼ)ᵀ.

The first sum of ∇²f is the *augmented information*. The second can make f non-convex. It is taken over the
rows of the largest hᵢ only, which gives an upper bound on ∇²f that is exact for small data.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastlogreg.caching import cached_property
from fastlogreg.deferred import lapack
from fastlogreg.inference.whitening import Whitening
from fastlogreg.objective.memory_loss import MemoryHessian

# X·V is formed this many entries at a time, so that it stays in the cache.
BLOCK_ENTRIES = 2**18
# ∇²f is within a fraction max xᵢᵀ·H⁻¹·xᵢ of H. Up to this fraction, H makes steps that are nearly as good.
SMALL_VARIANCE = 0.02
# The sum over pairs takes this many rows for each coefficient: under separation, they hold most of Σ hᵢ.
PAIRED_ROWS_PER_COEFFICIENT = 16
# It may always take the first number of rows, which costs a millisecond. The second takes 128 MB.
FEWEST_PAIRED_ROWS, MOST_PAIRED_ROWS = 400, 4096


class Expansion(NamedTuple):
    """Holds a criterion's value at `theta`. Its derivatives cost more, so they are computed on demand."""

    theta: np.ndarray
    value: float
    derivatives: Callable[[], tuple[np.ndarray, np.ndarray]]  # gives the gradient and the Hessian


Criterion = Callable[[Whitening, np.ndarray], Expansion]


def ordinary_criterion(space: Whitening, theta: np.ndarray) -> Expansion:
    """Evaluate the negative log-likelihood."""
    at = space.loss.evaluate(space.coefficients(theta))
    return Expansion(theta, at.value, lambda: (at.gradient.ravel() @ space.basis, space.matrix(at.hessian)))


def firth_criterion(space: Whitening, theta: np.ndarray) -> Expansion:
    """Evaluate Firth's penalised negative log-likelihood, which is infinite where H is singular."""
    point = FirthPoint(space, theta)
    return Expansion(theta, point.value, point.derivatives)


class FirthPoint:
    """Holds what the value and the derivatives of Firth's criterion share at one point."""

    def __init__(self, space: Whitening, theta: np.ndarray) -> None:
        self.space = space
        self.coef = space.coefficients(theta)
        self.at = space.loss.evaluate(self.coef)
        assert isinstance(self.at.hessian, MemoryHessian)
        self.curvatures = self.at.hessian.state[0]  # wᵢ·vᵢ
        self.information = space.matrix(self.at.hessian)
        try:
            self.lower = np.linalg.cholesky(self.information)
        except np.linalg.LinAlgError:
            self.value = np.inf
        else:
            self.value = self.at.value - float(np.log(self.lower.diagonal()).sum())

    @cached_property
    def root(self) -> np.ndarray:
        """This is an R with Rᵀ·R = H⁻¹, whose rows apply to the centred columns of X."""
        if not self.space.rank:
            return np.zeros_like(self.coef)
        return lapack.dtrtri(self.lower, lower=True)[0] @ self.space.basis.T

    @cached_property
    def variances(self) -> np.ndarray:
        """These are xᵢᵀ·H⁻¹·xᵢ, the variances of the rows' log-odds."""
        loss = self.space.loss
        loss.meter.entries += loss.n_entries
        n_rows = loss.design.n_rows
        step = max(1, BLOCK_ENTRIES // len(self.root))
        variances = np.empty(n_rows)
        for first in range(0, n_rows, step):
            rows = slice(first, min(first + step, n_rows))
            block = loss.design if step >= n_rows else loss.design.row_range(rows)
            whitened = block.predict(self.root, np.zeros(len(self.root)))
            np.einsum("ij,ij->i", whitened, whitened, out=variances[rows])
        return np.where(self.curvatures > 0, variances, 0)

    @cached_property
    def hat_values(self) -> np.ndarray:
        """These are hᵢ, which add up to the rank."""
        return self.curvatures * self.variances

    def augmented_information(self) -> MemoryHessian:
        """Return Σᵢ (wᵢ + hᵢ)·vᵢ·xᵢ·xᵢᵀ."""
        loss = self.space.loss
        weights = np.where(loss.weights > 0, loss.weights, 1)
        return MemoryHessian(loss, (self.curvatures * (1 + self.hat_values / weights))[None])

    def derivatives(self) -> tuple[np.ndarray, np.ndarray]:
        """Return ∇f, and ∇²f or a close approximation of it."""
        space = self.space
        skews = -np.tanh(space.loss.log_odds(self.coef)[:, 0] / 2)  # 1 − 2·pᵢ
        space.loss.meter.entries += space.loss.n_entries
        adjustment = space.loss.design.sums((self.hat_values * skews)[None]) / 2
        gradient = (self.at.gradient - adjustment)[0] @ space.basis
        if self.variances.max() <= SMALL_VARIANCE:
            return gradient, self.information
        return gradient, space.matrix(self.augmented_information()) - self.sum_over_pairs(skews)

    def sum_over_pairs(self, skews: np.ndarray) -> np.ndarray:
        """Return ¼·Σᵢⱼ Kᵢⱼ²·(dᵢ − dⱼ)·(dᵢ − dⱼ)ᵀ, over the rows of the largest hat values."""
        space = self.space
        design = space.loss.design
        n_paired = min(max(PAIRED_ROWS_PER_COEFFICIENT * space.rank, FEWEST_PAIRED_ROWS), MOST_PAIRED_ROWS)
        rows: Any = slice(None)
        if n_paired < design.n_rows:
            rows = np.sort(np.argpartition(self.hat_values, -n_paired)[-n_paired:])
            design = design.take(rows, None)
        whitened = design.predict(self.root, np.zeros(len(self.root)))
        scaled = whitened * np.sqrt(self.curvatures[rows, None])
        squares = scaled @ scaled.T
        squares *= squares
        d = (whitened * skews[rows, None]) @ self.lower.T
        return d.T @ (squares.sum(axis=1)[:, None] * d - squares @ d) / 2

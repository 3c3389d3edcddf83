"""Coordinates in which a loss has no aliased columns, and no trace of its columns' units or offsets.

Let H₀ be the Hessian that the loss has where all classes are equally likely in every row. The columns of V
span an independent subset of the coefficients, with Vᵀ·H₀·V = I. The coordinates θ stand for β = V·θ.
"""

import numpy as np

from fastlogreg.caching import cached_property
from fastlogreg.inference.inverse import INVOLVED, invert
from fastlogreg.inference.terms import Terms
from fastlogreg.objective.interface import HessianOperator
from fastlogreg.objective.memory_loss import MemoryHessian, MemoryLoss

# Beyond this variance inflation factor a Gram matrix loses too many digits, so X·V is formed first.
LARGEST_GRAM_INFLATION = 1e4


class Whitening:
    """Converts coefficients, Hessians and constraints to the coordinates θ."""

    def __init__(self, loss: MemoryLoss, base: int = 0) -> None:
        """With more than two classes, the coefficients of the class `base` are held at zero."""
        self.loss = loss
        self.terms = Terms(loss, base)
        self.inverse = invert(self.terms, uniform_hessian(loss))
        self.basis = self.inverse.root
        if self.inverse.level_root.shape[1]:
            self.basis = np.hstack([self.inverse.level_root.toarray(), self.basis])
        self.rank = self.inverse.rank
        inflation = np.sum((self.basis / self.inverse.scale[:, None]) ** 2, axis=1)
        self.is_nearly_collinear = bool(inflation.max() > LARGEST_GRAM_INFLATION)
        if self.basis.shape[1] > self.rank:  # it also spans shifts of all classes, which change nothing
            eigenvalues, directions = np.linalg.eigh(self.matrix(uniform_hessian(loss)))
            kept = slice(len(eigenvalues) - self.rank, None)
            self.basis = self.basis @ (directions[:, kept] / np.sqrt(eigenvalues[kept]))
        # A step of this length changes the rows' log-odds by about 1, as a root mean square.
        self.unit_length = float(np.sqrt(loss.class_totals.sum() / 4))

    def coefficients(self, theta: np.ndarray) -> np.ndarray:
        """Return β = V·θ, shaped as the loss takes it."""
        return (self.basis @ theta).reshape(self.loss.n_outputs, -1)

    def coordinates(self, coef: np.ndarray) -> np.ndarray:
        """Return θ = Vᵀ·H₀·β, which predicts as `coef` does."""
        uniform = uniform_hessian(self.loss)
        theta = uniform.product(coef).ravel() @ self.basis
        if self.is_nearly_collinear:  # one step of iterative refinement restores the digits that cancelled
            theta += uniform.product(coef - self.coefficients(theta)).ravel() @ self.basis
        return theta

    def matrix(self, hessian: HessianOperator) -> np.ndarray:
        """Return Vᵀ·H·V."""
        if self.is_nearly_collinear:
            return hessian.project(np.ascontiguousarray(self.basis.T))[1]
        return self.basis.T @ hessian.matrix() @ self.basis

    @cached_property
    def term_rows(self) -> np.ndarray:
        """Each row gives one of the reported terms as a linear function of θ."""
        return self.terms.contrasts @ self.basis

    def constraints(self, terms: np.ndarray) -> np.ndarray:
        """Return independent rows A such that A·θ = 0 if, and only if, all these terms can be zero.

        Other columns can stand in for an aliased term, so only the combinations of such terms that the data
        determine are constraints.
        """
        is_aliased = self.inverse.is_undetermined[terms]
        rows = self.term_rows[terms[~is_aliased]]
        if not is_aliased.any():
            return rows
        aliased = terms[is_aliased]
        scale = self.inverse.scale
        contrasts = self.terms.contrasts[aliased] @ self.terms.against_base(np.eye(len(scale))).T
        norms = np.linalg.norm(contrasts * scale, axis=1, keepdims=True)
        # A contrast c is determined if c = c·V·Vᵀ·H₀.
        uniform = uniform_hessian(self.loss)
        products = [uniform.product(self.coefficients(axis)) for axis in np.eye(self.rank)]
        to_coordinates = np.reshape(products, (self.rank, len(scale)))
        undetermined_parts = (contrasts - self.term_rows[aliased] @ to_coordinates) * scale / norms
        combinations, sizes, _ = np.linalg.svd(undetermined_parts, full_matrices=False)
        return np.vstack([rows, combinations[:, sizes < INVOLVED].T @ (self.term_rows[aliased] / norms)])


def uniform_hessian(loss: MemoryLoss) -> MemoryHessian:
    """Return H₀, which depends on neither the labels nor the offsets."""
    if loss.n_outputs == 1:
        return MemoryHessian(loss, loss.weights[None] / 4)
    return MemoryHessian(loss, np.full((loss.n_outputs, loss.design.n_rows), 1 / loss.n_outputs))

"""Solves with a Hessian that has a wide factor, in time and memory proportional to its number of levels.

With the levels first, the system is an arrowhead (see `design/arrowhead.py`):

    ⎡ D   B ⎤ ⎡ u ⎤   ⎡ a ⎤
    ⎣ Bᵀ  A ⎦ ⎣ v ⎦ = ⎣ b ⎦

D has one small block for each level, so it is easy to find an R with R·Rᵀ = D⁻¹. Let W = Rᵀ·B. Then

    (A − Wᵀ·W)·v = b − Wᵀ·Rᵀ·a    and    u = R·(Rᵀ·a − W·v).

The matrix on the left is the Schur complement of D. Without a wide factor, it is the Hessian itself.
"""

from functools import partial
from typing import NamedTuple, Self

import numpy as np

from fastlogreg.design.arrowhead import Arrowhead
from fastlogreg.kernels.arguments import LEAST_CURVATURE
from fastlogreg.kernels.factorisation import gram_of
from fastlogreg.kernels.tasks import by_rows
from fastlogreg.objective.interface import HessianOperator
from fastlogreg.objective.penalty import Penalty
from fastlogreg.solvers.subproblem.cholesky import RELIABLE_EIGENVALUE, with_ridge
from fastlogreg.solvers.subproblem.refined_factor import ExactHessian, RefinedFactor, refined_factor


class BlockBasis(NamedTuple):
    """For each level's block D, directions that are orthogonal under D, and its curvature along each.

    With K > 2 classes, softmax ignores a shift of all of them. So the class with the most curvature is held
    still, and there are K − 1 directions.
    """

    directions: np.ndarray  # levels × K × directions
    curvatures: np.ndarray  # levels × directions; never below what round-off could be
    is_lost: np.ndarray  # marks the curvatures that round-off has hidden

    @property
    def is_null(self) -> np.ndarray:
        """This marks the directions that have no curvature at all, or none that shows."""
        return self.is_lost | (self.curvatures <= 2 * LEAST_CURVATURE)


def block_basis(blocks: np.ndarray, l2: np.ndarray) -> BlockBasis:
    """Orthogonalise each level's classes by Gram-Schmidt, under its block plus its L2 penalty."""
    n_levels, n_outputs, _ = blocks.shape
    if n_outputs == 1:
        curvatures = blocks[:, 0] + l2[:, None] + LEAST_CURVATURE
        return BlockBasis(np.ones(blocks.shape), curvatures, np.zeros(curvatures.shape, bool))
    identity = np.eye(n_outputs)
    # The penalty is that of coefficients which have been shifted to sum to zero.
    blocks = blocks + l2[:, None, None] * (identity - 1 / n_outputs) + LEAST_CURVATURE * identity
    diagonal = np.einsum("fkk->fk", blocks)
    moving = diagonal.argsort(axis=1)[:, :-1]
    least = RELIABLE_EIGENVALUE * np.take_along_axis(diagonal, moving, axis=1)
    directions = identity[moving]  # levels × directions × K, until they are returned
    curvatures = np.empty((n_levels, n_outputs - 1))
    for k in range(n_outputs - 1):
        own = directions[:, k]
        later = directions[:, k + 1 :]
        product = np.einsum("fkl,fl->fk", blocks, own)
        curvatures[:, k] = np.maximum(np.einsum("fk,fk->f", own, product), least[:, k])
        overlaps = np.einsum("fjk,fk->fj", later, product) / curvatures[:, k, None]
        later -= overlaps[:, :, None] * own[:, None]
    return BlockBasis(directions.transpose(0, 2, 1), curvatures, curvatures <= least)


class SchurComplement(ExactHessian):
    """The Hessian, with its ridge, over the coefficients outside the wide factor.

    A *full* vector has an entry for every flattened coefficient, and a *reduced* one only for those.
    """

    def __init__(self, arrowhead: Arrowhead, penalty: Penalty, whole: ExactHessian) -> None:
        """`arrowhead` is the matrix of `whole`, or of a sample of it. It is overwritten."""
        self.features = arrowhead.other_columns[:-1]
        super().__init__(whole.operator, whole.centre[self.features], whole.value)
        self.levels = arrowhead.level_coordinates
        self.others = arrowhead.other_coordinates
        self.loss_diagonal = arrowhead.diagonal()  # full, as outputs × columns
        self.penalty = penalty.columns(self.features)
        self.level_l2 = penalty.l2[arrowhead.wide]

        self.basis = block_basis(arrowhead.blocks, self.level_l2)
        self.root = self.basis.directions / np.sqrt(self.basis.curvatures)[:, None]
        whitened = np.empty((*self.basis.curvatures.shape, len(self.others)))
        by_rows(partial(np.einsum, "fkj,fkr->fjr"), whitened, self.root, arrowhead.cross, operations=2)
        self.whitened = whitened.reshape(-1, len(self.others))
        self.matrix = with_ridge(arrowhead.rest, self.penalty)
        self.original_diagonal = self.matrix.diagonal().copy()  # of A, against which round-off must be judged
        if len(self.levels):
            self.matrix -= gram_of(self.whitened)

    @classmethod
    def without_penalty(cls, operator: HessianOperator, centre: np.ndarray, n_terms: float = np.inf) -> Self:
        """Return the complement of the loss's Hessian alone, or of a lower bound from `n_terms` terms."""
        arrowhead = operator.arrowhead(n_terms, lower_bound=n_terms < np.inf)
        return cls(arrowhead, Penalty.on_features(len(centre), 0, 0), ExactHessian(operator, centre, 1.0))

    def whiten(self, full: np.ndarray) -> np.ndarray:
        """Return Rᵀ·a for a vector, or for each row of a matrix."""
        whitened = np.einsum("fkj,...fk->...fj", self.root, full[..., self.levels])
        return whitened.reshape(*full.shape[:-1], len(self.whitened))

    def reduce(self, full: np.ndarray) -> np.ndarray:
        """Return b − Wᵀ·Rᵀ·a, which is the complement's right-hand side."""
        return full[..., self.others] - self.whiten(full) @ self.whitened

    def expand(self, reduced: np.ndarray, right_side: np.ndarray | None = None) -> np.ndarray:
        """Return the full solution (u, v), given v. Without a full `right_side`, a is zero."""
        stack = reduced.shape[:-1]
        whitened = -reduced @ self.whitened.T
        if right_side is not None:
            whitened += self.whiten(right_side)
        of_levels = np.einsum(
            "fkj,...fj->...fk", self.root, whitened.reshape(*stack, *self.basis.is_lost.shape)
        )
        if self.levels.shape[1] > 1:
            of_levels -= of_levels.mean(axis=-1, keepdims=True)
        full = np.empty((*stack, self.loss_diagonal.size))
        full[..., self.levels] = of_levels
        full[..., self.others] = reduced
        return full

    def diagonal_before_elimination(self, matrix: np.ndarray) -> np.ndarray:
        return self.original_diagonal

    def project(self, directions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        full = self.expand(directions)
        products, curvatures = self.operator.project(full)
        of_levels = full[:, self.levels]
        from_penalty = self.level_l2[:, None] * of_levels
        products[:, self.levels] += from_penalty
        curvatures += np.tensordot(of_levels, from_penalty, axes=([1, 2], [1, 2]))
        # Round-off left each direction with a part along the levels, which is now taken out.
        overlaps = self.whiten(products)
        return self.reduce(products), curvatures - overlaps @ overlaps.T

    def refined_factor(self, is_kept: np.ndarray | None = None) -> RefinedFactor:
        """Factor the complement, over all its coordinates or over those that a full mask marks."""
        coordinates = np.arange(len(self.others)) if is_kept is None else np.flatnonzero(is_kept[self.others])
        return refined_factor(self.matrix, coordinates, self.penalty, self)

    def solve(self, factor: RefinedFactor, right_side: np.ndarray) -> np.ndarray:
        """Return the full solution, given the complement's factor."""
        return self.expand(factor.solve(factor.without_round_off(self.reduce(right_side))), right_side)

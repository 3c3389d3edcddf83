"""A generalised inverse of the Hessian, in factors that grow only in proportion to the number of levels.

In the notation of `solvers/subproblem/schur.py`, with L·Lᵀ the Schur complement,

    H⁻¹ = ⎡ R ⎤ ⎡ R ⎤ᵀ + V·Vᵀ,    where    V = ⎡ −R·W ⎤ L⁻ᵀ.
          ⎣ 0 ⎦ ⎣ 0 ⎦                          ⎣   I  ⎦

The first factor is sparse. The second has a column only for each coefficient outside the wide factor.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fastlogreg.deferred import sp
from fastlogreg.design.arrowhead import block_columns
from fastlogreg.inference.terms import Terms
from fastlogreg.objective.interface import HessianOperator
from fastlogreg.solvers.subproblem.refined_factor import solve_upper
from fastlogreg.solvers.subproblem.schur import SchurComplement

# A term with a larger part in a null direction is not determined.
INVOLVED = 1e-5


class Inverse(NamedTuple):
    """The arrays have a row for each flattened coefficient, and their columns are `Terms.against_base`."""

    level_root: sp.csc_array  # R, above zeros
    root: np.ndarray  # V
    scale: np.ndarray  # which gives the Hessian a unit diagonal, so that the columns' units do not matter
    is_undetermined: np.ndarray  # marks the terms that a null direction moves
    rank: int
    null_directions: sp.csr_array  # terms × directions: how those directions move the terms

    def squared_norm(self, gradient: np.ndarray) -> float:
        """Return gᵀ·H⁻¹·g."""
        return float(np.sum((gradient @ self.root) ** 2) + np.sum((self.level_root.T @ gradient) ** 2))

    def solve(self, gradient: np.ndarray) -> np.ndarray:
        return self.root @ (gradient @ self.root) + self.level_root @ (self.level_root.T @ gradient)


def invert(terms: Terms, hessian: HessianOperator) -> Inverse:
    """Invert the Hessian by the solvers' refined factor, which tells near collinearity from exact."""
    loss = terms.loss
    schur = SchurComplement.without_penalty(hessian, loss.centre)
    largest = schur.loss_diagonal.max(axis=0)
    largest[loss.constant_columns] = 0
    diagonal = np.tile(largest, loss.n_outputs)
    has_information = diagonal > 0
    diagonal[schur.others] = schur.original_diagonal
    scale = 1 / np.sqrt(np.where(has_information, diagonal, 1))

    factor = schur.refined_factor(has_information)
    rank = len(factor.order) - len(factor.null_directions)
    reduced_root = np.zeros((rank, len(schur.others)))
    reduced_root[:, factor.order[:rank]] = solve_upper(factor.lower[:rank, :rank].T, np.eye(rank), "T")
    root = terms.against_base(schur.expand(reduced_root)).T

    def by_level(directions: np.ndarray, is_kept: np.ndarray) -> sp.csc_array:
        if loss.n_outputs > 1:
            directions = directions - directions[:, [terms.base]]
        return block_columns(directions, schur.levels, loss.n_coefficients, is_kept)

    is_null = schur.basis.is_null
    level_root = by_level(schur.root, ~is_null)

    # Null directions are of three kinds: across columns, within one level, and along an empty column.
    scaled_contrasts = terms.contrasts.copy()
    scaled_contrasts.data *= scale[scaled_contrasts.indices]
    squares = scaled_contrasts.power(2)
    is_empty = np.zeros(len(scale))
    is_empty[schur.others] = ~has_information[schur.others]
    moves = [scaled_contrasts[:, np.flatnonzero(is_empty)]]
    if is_null.any():
        moves.append(scaled_contrasts @ by_level(schur.basis.directions, is_null))
    null_squares = sum(move.power(2).sum(axis=1) for move in moves)
    shared_moves = np.empty((len(terms), 0))
    if len(factor.null_directions):
        null = terms.against_base(schur.expand(factor.null_directions)) / scale
        basis = np.linalg.qr(null.T)[0]
        shared_moves = scaled_contrasts @ basis
        # A null direction that F levels share has entries near 1 / √F, and INVOLVED must not depend on F.
        basis[schur.levels] *= np.sqrt(len(schur.levels))
        null_squares += np.sum((scaled_contrasts @ basis) ** 2, axis=1)
    is_undetermined = null_squares > INVOLVED**2 * (squares @ np.ones(len(scale)))
    kept = sp.eye_array(len(terms), format="csr")[is_undetermined]  # the other terms move only by round-off
    null_directions = kept.T @ sp.hstack(
        [kept @ move for move in moves] + [sp.csr_array(kept @ shared_moves)]
    )

    # `with_ridge` gave curvature to each column's shift of all classes, but those are not parameters.
    n_shifts = np.count_nonzero(has_information[schur.others]) // loss.n_outputs if loss.n_outputs > 1 else 0
    rank += level_root.shape[1] - n_shifts
    return Inverse(level_root, root, scale, is_undetermined, rank, sp.csr_array(null_directions))

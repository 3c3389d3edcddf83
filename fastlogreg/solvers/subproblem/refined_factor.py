"""A Cholesky factor of the Hessian that stays accurate when columns are nearly collinear.

Forming H = XᵀDX squares the condition number of X. If an end time differs from a start time by 1e-11 of its
spread, the curvature along their difference is 1e-22 of the diagonal, and H holds no trace of it. So the
coordinates are eliminated in rounds, with H = RᵀR as the aim:

1. Pivoted Cholesky accepts the coordinates A whose pivots are reliable.
2. Each other coordinate j gives a direction v = eⱼ − R_AA⁻¹·R_Aj, along which the columns nearly cancel.
3. One pass forms X·v, and from it H·v and vᵀ·H·v. They give the Schur complement that the next round factors.

This is Gram-Schmidt with reorthogonalisation, as in Fukaya, Nakatsukasa, Yanagisawa and Yamamoto,
"CholeskyQR2: A Simple and Communication-Avoiding Algorithm for Computing a Tall-Skinny QR Factorization on a
Large-Scale Parallel System" (2014), applied only to the columns that need it.

If X·v is no larger than the round-off in X's own values, v is a *null direction*: the columns are exactly
collinear, and the loss has neither curvature nor gradient along it.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastlogreg.deferred import lapack, linalg
from fastlogreg.objective.interface import HessianOperator
from fastlogreg.objective.penalty import Penalty
from fastlogreg.solvers.subproblem.cholesky import cholesky, ridge_product, solve_factored

# A round accepts pivots down to this fraction of their diagonal, which leaves them several correct digits.
LEAST_PIVOT = 1e-9
# Each round resolves about four more digits of X, so this many reach round-off.
MOST_ROUNDS = 8
# X·v is round-off up to this fraction of Σⱼ |vⱼ·xⱼ|, with the columns uncentred.
ROUND_OFF_IN_X = 4 * float(np.finfo(float).eps)
# A coordinate takes part in a null direction if it adds this many times the round-off to X·v.
TAKES_PART = 100
# The L1 penalty has no curvature, so it stands in as a ridge of this × l1² / objective. Since l1·|w| never
# exceeds the objective, that changes the model's minimum by about this fraction of the objective at most.
L1_AS_RIDGE = 1e-10


@dataclass
class ExactHessian:
    """A Hessian's operator, with what is needed to tell its small curvatures from round-off."""

    operator: HessianOperator
    centre: np.ndarray  # of the features
    value: float  # of the objective

    def project(self, directions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return `HessianOperator.project`."""
        return self.operator.project(directions)

    def diagonal_before_elimination(self, matrix: np.ndarray) -> np.ndarray:
        """Return the diagonal that the matrix had before anything was subtracted from it."""
        return matrix.diagonal()


class RefinedFactor(NamedTuple):
    """L·Lᵀ is the matrix over the coordinates `order`."""

    order: np.ndarray
    lower: np.ndarray
    # One in each row, over all coordinates. Each is 1 at one of the last of `order`, and 0 at the others.
    null_directions: np.ndarray
    is_reliable: bool = True  # False if the rounds ran out, and doubtful pivots were accepted

    def without_round_off(self, loss_gradient: np.ndarray) -> np.ndarray:
        """Return the flat gradient less its components along the null directions, which are round-off."""
        cleaned = loss_gradient.copy()
        cleaned[self.order[len(self.order) - len(self.null_directions) :]] -= (
            self.null_directions @ loss_gradient
        )
        return cleaned

    def solve(self, vector: np.ndarray) -> np.ndarray:
        solution = np.zeros(len(vector))
        if len(self.order):
            solution[self.order] = solve_factored(self.lower, vector[self.order])
        return solution


def refined_factor(
    matrix: np.ndarray, coordinates: np.ndarray, penalty: Penalty, hessian: ExactHessian
) -> RefinedFactor:
    """Factor the part at `coordinates` of `matrix`, which is the Hessian after `with_ridge`."""
    elimination = Elimination(matrix, coordinates, penalty, hessian)
    schur = matrix[np.ix_(coordinates, coordinates)]
    elimination.accept(schur, *reliable_pivots(schur, elimination.diagonal[coordinates]))
    is_reliable = True
    for rounds_left in range(MOST_ROUNDS, 0, -1):
        if elimination.n_accepted == len(coordinates):
            break
        of_loss, of_penalty, magnitudes = elimination.measure()
        if not of_loss.any():
            return elimination.with_null_directions()
        # Pivots are judged by the loss alone. The penalty's curvature could hide a null direction among them.
        pivots, rank = reliable_pivots(of_loss, magnitudes)
        if rounds_left == 1 and rank < len(pivots):
            # Many copies of one penalised column take a round each, but the penalty makes their pivots sound.
            pivots, rank = reliable_pivots(of_loss + of_penalty, magnitudes + of_penalty.diagonal())
            is_reliable = rank == len(pivots)
            rank = len(pivots)
        elimination.accept(of_loss + of_penalty, pivots, rank)
    return RefinedFactor(elimination.order, elimination.R.T, np.empty((0, len(matrix))), is_reliable)


def reliable_pivots(matrix: np.ndarray, diagonal: np.ndarray) -> tuple[np.ndarray, int]:
    """Return the order of pivoted Cholesky, and how many pivots are at least LEAST_PIVOT times `diagonal`."""
    scale = np.sqrt(diagonal)
    scaled = matrix / scale / scale[:, None]
    if not scaled.diagonal().max(initial=0) > LEAST_PIVOT:  # LAPACK would accept the first pivot anyway
        return np.arange(len(matrix)), 0
    _, pivots, rank, _ = lapack.dpstrf(scaled.T, LEAST_PIVOT, overwrite_a=True)
    return pivots - 1, rank


def solve_upper(upper: np.ndarray, right_sides: np.ndarray, trans: str = "N") -> np.ndarray:
    """Solve with a triangular matrix that may be empty, which SciPy 1.13 refuses."""
    return (
        linalg.solve_triangular(upper, right_sides, trans, check_finite=False) if len(upper) else right_sides
    )


class Elimination:
    """The rows of R so far. Its columns follow `order`, in which the accepted coordinates come first."""

    def __init__(
        self, matrix: np.ndarray, coordinates: np.ndarray, penalty: Penalty, hessian: ExactHessian
    ) -> None:
        self.diagonal = hessian.diagonal_before_elimination(matrix)
        self.penalty = penalty
        self.hessian = hessian
        self.order = coordinates.copy()
        self.R = np.zeros((len(coordinates), len(coordinates)))
        self.n_accepted = 0

        n_outputs = len(matrix) // len(penalty.l2)
        self.shape = n_outputs, len(penalty.l2)
        self.l1_ridge = L1_AS_RIDGE * np.tile(penalty.l1**2, n_outputs) / (hessian.value or 1)
        self.is_penalised = np.tile(penalty.l1 + penalty.l2 > 0, n_outputs)
        diagonal = self.diagonal.reshape(self.shape)
        self.norms = np.sqrt(diagonal).ravel()
        self.uncentred_norms = np.sqrt(
            diagonal + diagonal[:, -1:] * np.append(hessian.centre, 0) ** 2
        ).ravel()

    def accept(self, schur: np.ndarray, pivots: np.ndarray, rank: int) -> None:
        """Put the pending coordinates in the order `pivots`, and eliminate the first `rank` of them."""
        if not rank:
            return
        first = self.n_accepted
        last = first + rank
        self.order[first:] = self.order[first:][pivots]
        self.R[:first, first:] = self.R[:first, first:][:, pivots]
        rows = schur[np.ix_(pivots[:rank], pivots)]
        lower = np.tril(cholesky(rows[:, :rank], least_damping=0))
        self.R[first:last, first:last] = lower.T
        self.R[first:last, last:] = linalg.solve_triangular(
            lower, rows[:, rank:], lower=True, check_finite=False
        )
        self.n_accepted = last

    def directions(self) -> np.ndarray:
        """Return the direction v of each pending coordinate, as rows over all coordinates."""
        n = self.n_accepted
        pending = self.order[n:]
        directions = np.zeros((len(pending), len(self.diagonal)))
        directions[:, self.order[:n]] = -solve_upper(self.R[:n, :n], self.R[:n, n:]).T
        directions[np.arange(len(pending)), pending] = 1
        return directions

    def penalty_products(self, directions: np.ndarray) -> np.ndarray:
        products = ridge_product(self.diagonal, self.penalty, directions.reshape(-1, *self.shape))
        return products.reshape(directions.shape) + self.l1_ridge * directions

    def round_off(self, directions: np.ndarray) -> np.ndarray:
        """Return the norm of the round-off in X·v, for each direction."""
        return ROUND_OFF_IN_X * np.abs(directions) @ self.uncentred_norms

    def measure(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Make a pass, and return the loss's and the penalty's parts of the pending Schur complement.

        The loss's part is zero along null directions. Last comes the diagonal that it was subtracted from.
        """
        n = self.n_accepted
        directions = self.directions()
        products, curvatures = self.hessian.project(directions)
        from_penalty = self.penalty_products(directions)
        products += from_penalty
        curvatures += directions @ from_penalty.T
        # Round-off left each direction with a part along the accepted coordinates, which is now taken out.
        overlap = solve_upper(self.R[:n, :n], products[:, self.order[:n]].T, "T")
        self.R[:n, n:] += overlap
        removed = overlap.T @ overlap

        directions = self.directions()
        of_penalty = directions @ self.penalty_products(directions).T
        of_loss = curvatures - removed - of_penalty
        least = np.maximum(self.round_off(directions) ** 2, LEAST_PIVOT * of_penalty.diagonal())
        is_null = of_loss.diagonal() <= least
        of_loss[is_null] = 0
        of_loss[:, is_null] = 0
        return of_loss, of_penalty, np.maximum(of_loss.diagonal() + removed.diagonal(), least)

    def with_null_directions(self) -> RefinedFactor:
        """Finish the factor when only null directions are pending, so that only the penalty has curvature."""
        n = self.n_accepted
        directions = self.directions()
        takes_part = np.abs(directions) * self.norms > TAKES_PART * self.round_off(directions)[:, None]
        takes_part[np.arange(len(directions)), self.order[n:]] = True
        significant = np.where(takes_part, directions, 0)
        schur = significant @ self.penalty_products(significant).T
        schur = (schur + schur.T) / 2  # pivoting and factoring read different triangles
        is_penalised = (takes_part & self.is_penalised).any(axis=1)
        is_penalised &= schur.diagonal() > 0  # round-off can make a tiny curvature negative
        diagonal = np.where(is_penalised, schur.diagonal(), 1)
        pivots, rank = reliable_pivots(schur * np.outer(is_penalised, is_penalised), diagonal)
        self.accept(schur, pivots, rank)
        # Nothing depends on the remaining directions, so a curvature like any other keeps steps out of them.
        idle = np.arange(n + rank, len(self.order))
        self.R[idle, idle] = self.norms[self.order[idle]]
        return RefinedFactor(self.order, self.R.T, directions[pivots])

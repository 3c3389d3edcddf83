"""The forms in which Newton's method holds a Hessian and its ridge: whole, or with a factor eliminated."""

from abc import ABC, abstractmethod
from copy import copy
from dataclasses import replace
from typing import Self

import numpy as np

from fastlogreg.caching import cached_property
from fastlogreg.design.arrowhead import Arrowhead
from fastlogreg.kernels.arguments import LEAST_CURVATURE
from fastlogreg.objective.penalised_loss import Objective, Point, smooth_gradient
from fastlogreg.solvers.subproblem.cholesky import cholesky, is_reliable, solve_factored, with_ridge
from fastlogreg.solvers.subproblem.explicit import Solution, solve_by_coordinates, solve_from_factor
from fastlogreg.solvers.subproblem.precise import solve_precisely
from fastlogreg.solvers.subproblem.refined_factor import ExactHessian
from fastlogreg.solvers.subproblem.schur import SchurComplement
from fastlogreg.solvers.subproblem.thresholded_levels import solve_with_thresholds


class NewtonSystem(ABC):
    """Gradients that are passed to it include the L2 penalty."""

    diagonal: np.ndarray  # with the ridge, as outputs × columns; a scale for round-off, which `scaled` keeps
    dense_features: np.ndarray | None = None  # those outside the eliminated factor; None stands for all

    @abstractmethod
    def solve(self, gradient: np.ndarray, coef: np.ndarray) -> Solution:
        """Return the step from `coef`. Nearly collinear columns are damped."""

    def solve_precisely(self, point: Point) -> Solution | None:
        """Make passes for the undamped step from the point of the system. Return None if it has no way to."""
        return None

    def is_singular(self) -> bool:
        """Return whether round-off and damping may hide the curvature in some direction."""
        return True

    def product(self, step: np.ndarray) -> np.ndarray | None:
        """Return the matrix times `step`, or None if the matrix itself is not kept."""
        return None

    @abstractmethod
    def scaled(self, scale: float) -> Self:
        """Return a copy of the system with its matrix multiplied by `scale`."""


class WholeSystem(NewtonSystem):
    def __init__(
        self, objective: Objective, point: Point, n_terms: float = np.inf, lower_bound: bool = False
    ) -> None:
        self.loss, self.penalty = objective
        self.matrix = with_ridge(point.loss.hessian.matrix(n_terms, lower_bound), self.penalty)
        self.diagonal = self.matrix.diagonal().reshape(point.coef.shape)

    def solve(self, gradient: np.ndarray, coef: np.ndarray) -> Solution:
        if not self.penalty.is_smooth:
            return solve_by_coordinates(self.matrix, gradient, coef, self.penalty, self.loss.is_compiled)
        return solve_from_factor(self.factor, self.matrix.diagonal(), gradient)

    @cached_property
    def factor(self) -> np.ndarray:
        return cholesky(self.matrix)

    def is_singular(self) -> bool:
        return not is_reliable(cholesky(self.matrix), self.matrix.diagonal())

    def product(self, step: np.ndarray) -> np.ndarray:
        return (self.matrix @ step.ravel()).reshape(step.shape)

    def solve_precisely(self, point: Point) -> Solution:
        exact = ExactHessian(point.loss.hessian, self.loss.centre, point.value)
        return solve_precisely(
            self.matrix, smooth_gradient(point, self.penalty), point.coef, self.penalty, exact
        )

    def scaled(self, scale: float) -> Self:
        scaled = copy(self)
        scaled.matrix = scale * self.matrix
        vars(scaled).pop("factor", None)
        return scaled


class SweptSystem(WholeSystem):
    """Even a smooth subproblem is solved by coordinate descent."""

    def solve(self, gradient: np.ndarray, coef: np.ndarray) -> Solution:
        return solve_by_coordinates(self.matrix, gradient, coef, self.penalty, self.loss.is_compiled)


def arrowhead_at(point: Point, n_terms: float, lower_bound: bool) -> Arrowhead:
    """Return the Hessian. A level that a sample has missed gets so much curvature that it hardly moves."""
    arrowhead = point.loss.hessian.arrowhead(n_terms, lower_bound)
    if n_terms < np.inf and not lower_bound:
        diagonal = np.einsum("fkk->fk", arrowhead.blocks)
        diagonal[diagonal == 0] = diagonal.max(initial=0)
    return arrowhead


class EliminatedSystem(NewtonSystem):
    """This is for a penalty without L1 or bounds."""

    def __init__(
        self, objective: Objective, point: Point, n_terms: float = np.inf, lower_bound: bool = False
    ) -> None:
        loss, self.penalty = objective
        exact = ExactHessian(point.loss.hessian, loss.centre, point.value)
        self.schur = SchurComplement(arrowhead_at(point, n_terms, lower_bound), self.penalty, exact)
        self.diagonal = self.schur.loss_diagonal + self.penalty.l2
        self.dense_features = self.schur.features
        self.factor = cholesky(self.schur.matrix, diagonal=self.schur.original_diagonal)
        self.scale = 1.0

    def solve(self, gradient: np.ndarray, coef: np.ndarray) -> Solution:
        descent = -gradient.ravel()
        step = (
            self.schur.expand(solve_factored(self.factor, self.schur.reduce(descent)), descent) / self.scale
        )
        is_solved = not self.schur.basis.is_lost.any()
        factor = self.factor, self.schur.original_diagonal
        return Solution(step.reshape(coef.shape), float(step @ descent) / 2, is_solved, factor)

    def solve_precisely(self, point: Point) -> Solution:
        schur = self.schur
        factor = schur.refined_factor()
        descent = -smooth_gradient(point, self.penalty).ravel()
        of_ridge = (self.penalty.l2 * point.coef).ravel()[schur.others]
        # Along a null direction only the ridge has a gradient. The loss's is round-off.
        reduced = factor.without_round_off(schur.reduce(descent) + of_ridge) - of_ridge
        solved = factor.solve(reduced)
        decrease = float(solved @ reduced + np.sum(schur.whiten(descent) ** 2)) / 2
        is_solved = factor.is_reliable and not schur.basis.is_lost.any()
        return Solution(schur.expand(solved, descent).reshape(point.coef.shape), decrease, is_solved, None)

    def is_singular(self) -> bool:
        return not is_reliable(self.factor, self.schur.original_diagonal)

    def scaled(self, scale: float) -> Self:
        scaled = copy(self)
        scaled.scale *= scale
        return scaled


class ThresholdedSystem(NewtonSystem):
    """This is for two classes under L1 or bounds, with a wide factor."""

    def __init__(
        self, objective: Objective, point: Point, n_terms: float = np.inf, lower_bound: bool = False
    ) -> None:
        self.penalty = objective.penalty
        self.value = point.value
        self.arrowhead = arrowhead_at(point, n_terms, lower_bound)
        self.dense_features = self.arrowhead.other_columns[:-1]
        with_ridge(self.arrowhead.rest, self.penalty.columns(self.dense_features))
        self.arrowhead.blocks[:, 0, 0] += self.penalty.l2[self.arrowhead.wide] + LEAST_CURVATURE
        self.diagonal = self.arrowhead.diagonal()

    def solve(self, gradient: np.ndarray, coef: np.ndarray) -> Solution:
        return solve_with_thresholds(self.arrowhead, gradient, coef, self.penalty, self.value)

    def product(self, step: np.ndarray) -> np.ndarray:
        return self.arrowhead.product(step.T).T

    def scaled(self, scale: float) -> Self:
        scaled = copy(self)
        own = self.arrowhead
        scaled.arrowhead = replace(
            own, blocks=scale * own.blocks, cross=scale * own.cross, rest=scale * own.rest
        )
        return scaled


SystemKind = type[WholeSystem] | type[EliminatedSystem] | type[ThresholdedSystem]

"""Newton steps for neighbouring two-class models on tall data, which share every pass and Hessian.

Model k steps by d = argmin gₖᵀd + ½·cₖ·dᵀHd + Pₖ(wₖ + d), where H is one sampled Hessian and cₖ scales it to
the model's total curvature. The certificates are those of `solvers/certificates/decrement.py`, all from one
matrix: it gives each row the smallest curvature that any of the models gave it, so it is below all their
Hessians.

This only ever saves time. A model that it cannot certify is left to the driver.
"""

from typing import NamedTuple

import numpy as np

from fastlogreg.objective.memory_loss import MemoryLoss
from fastlogreg.objective.penalised_loss import Objective
from fastlogreg.objective.penalty import Penalty
from fastlogreg.objective.several_models import SeveralModels
from fastlogreg.solvers.certificates.bound import Certificate
from fastlogreg.solvers.certificates.decrement import decrement_certificate, unsolved_gap
from fastlogreg.solvers.subproblem.cholesky import with_ridge
from fastlogreg.solvers.subproblem.explicit import Solution, solve_explicitly
from fastlogreg.solvers.tolerance import Stop

# A Hessian serves many steps here, so it may cost this many passes, and has at least TERMS_PER_COEFFICIENT.
HESSIAN_PASSES = 0.5
TERMS_PER_COEFFICIENT = 50
MOST_STEPS = 6
# A certificate from a fraction r of the rows is about 1 / r times the gap, so steps go this much further
# still.
CERTIFICATE_MARGIN = 2
# Models are neighbours while their log-odds differ by less than this, as a curvature-weighted RMS.
NEAR = 0.3


class Candidate(NamedTuple):
    coef: np.ndarray
    loss_value: float
    value: float  # of the objective
    n_iterations: int
    certificate: Certificate | None


class Expansion(NamedTuple):
    """The loss's quadratic model around one row of coefficients."""

    coef: np.ndarray
    gradient: np.ndarray
    hessian: np.ndarray

    def with_penalty(self, penalty: Penalty) -> tuple[np.ndarray, np.ndarray]:
        """Return the matrix and the gradient of the subproblem under this penalty."""
        return with_ridge(self.hessian.copy(), penalty), (self.gradient + penalty.l2 * self.coef)[None]

    def solve(self, penalty: Penalty) -> Solution:
        return solve_explicitly(*self.with_penalty(penalty), self.coef[None], penalty, is_compiled=True)


class BatchedNewton:
    def __init__(self, loss: MemoryLoss, stop: Stop) -> None:
        self.loss = loss
        self.stop = stop
        self.n_terms = max(
            TERMS_PER_COEFFICIENT * loss.n_coefficients, HESSIAN_PASSES * loss.pass_cost / loss.term_cost
        )
        self.last: Expansion | None = None

    def predict(self, coef: np.ndarray, penalties: list[Penalty]) -> np.ndarray:
        """Return starts for as many of the penalties as lie near `coef`, from the quadratic model there."""
        if self.last is None or not np.array_equal(self.last.coef, coef):
            evaluation = self.loss.evaluate(coef[None])
            self.last = Expansion(coef, evaluation.gradient[0], evaluation.hessian.matrix(self.n_terms))
        hessian = self.last.hessian
        total_curvature = hessian[-1, -1] or self.loss.class_totals.min() / 2  # a guess, without an intercept
        starts = []
        for penalty in penalties:
            step = self.last.solve(penalty).step[0]
            if not step @ hessian @ step <= NEAR**2 * total_curvature:
                break
            starts.append(penalty.clip(coef + step))
        return np.array(starts)

    def descend(self, coefs: np.ndarray, penalties: list[Penalty]) -> list[Candidate]:
        """Improve a row of starting coefficients for each penalty, and seek their certificates."""
        assert self.last is not None
        several = SeveralModels(self.loss)
        closeness = min(1, self.n_terms / self.loss.n_terms) / CERTIFICATE_MARGIN
        # Models closer than this are evaluated as one.
        negligible = self.stop.absolute_gap * closeness / 4 if self.stop.absolute_gap < np.inf else 0
        most_steps = min(MOST_STEPS, self.stop.max_iter)
        losses, values, curvatures, gaps = np.full((4, len(coefs)), np.inf)
        gradients = np.empty_like(coefs)
        n_iterations = np.zeros(len(coefs), int)
        hessian = self.last.hessian
        moving = list(range(len(coefs)))
        for iteration in range(most_steps + 1):
            distinct, source = merged(coefs[moving], hessian, negligible)
            coefs[moving] = distinct[source]
            losses[moving], gradients[moving], curvatures[moving] = (
                part[source] for part in several.evaluate(distinct)
            )
            n_iterations[moving] = iteration
            if not iteration:
                hessian = several.least.matrix(self.n_terms)
                total_curvature = several.least.state.sum() or 1
            for k in moving.copy():
                values[k] = losses[k] + penalties[k].value(coefs[k][None])
                solution = Expansion(
                    coefs[k], gradients[k], hessian * (curvatures[k] / total_curvature)
                ).solve(penalties[k])
                gap = 2 * solution.decrease
                if self.stop.target_gap(values[k]) * closeness < gap < gaps[k] / 2 and iteration < most_steps:
                    coefs[k] = penalties[k].clip(coefs[k] + solution.step[0])
                    gaps[k] = gap
                else:
                    moving.remove(k)
            if not moving:
                break
        self.last = Expansion(coefs[-1], gradients[-1], hessian * (curvatures[-1] / total_curvature))

        lower_bound = several.least.matrix(self.n_terms, lower_bound=True)
        candidates = []
        for k, penalty in enumerate(penalties):
            certificate = self.certify(
                Expansion(coefs[k], gradients[k], lower_bound), penalty, values[k], several
            )
            candidates.append(Candidate(coefs[k][None], losses[k], values[k], n_iterations[k], certificate))
        return candidates

    def certify(
        self, expansion: Expansion, penalty: Penalty, value: float, several: SeveralModels
    ) -> Certificate | None:
        coef = expansion.coef[None]
        matrix, gradient = expansion.with_penalty(penalty)
        solution = solve_explicitly(matrix, gradient, coef, penalty, is_compiled=True)
        unsolved = unsolved_gap(
            penalty, coef, value, gradient, lambda step: step @ matrix, matrix.diagonal(), solution
        )
        if not 2 * solution.decrease + unsolved <= self.stop.target_gap(value):
            return None
        if len(penalty.unpenalised_features) and several.has_saturated_rows():
            return None  # only the driver looks for separation
        return decrement_certificate(
            Objective(self.loss, penalty), coef, solution, unsolved, several.least, None
        )


def merged(coefs: np.ndarray, hessian: np.ndarray, negligible: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the models that differ noticeably from the one before, and which stands for each model."""
    kept = [coefs[0]]
    source = []
    for coef in coefs:
        change = coef - kept[-1]
        if change.any() and not abs(change @ hessian @ change) < negligible:
            kept.append(coef)
        source.append(len(kept) - 1)
    return np.array(kept), np.array(source)

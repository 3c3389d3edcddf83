"""Newton steps for neighbouring models on tall data, which share every pass and Hessian.

It only ever saves time: a model whose gap it cannot prove is left to `solve`.
"""

from typing import NamedTuple

import numpy as np

from fastlogreg.data.memory import MemoryRows
from fastlogreg.data.several import Evaluations, evaluate_several
from fastlogreg.solvers.penalty import Penalty
from fastlogreg.solvers.quadratic import cholesky, coordinate_step, solve_factored, with_ridge
from fastlogreg.solvers.stopping import SAFE_MOVE, Stop

# A Hessian serves many steps here, so it may cost this many passes; and it has at least this many terms.
HESSIAN_PASSES, TERMS_PER_COEFFICIENT = 0.5, 50
MOST_STEPS = 6
# The bound from a share s of the rows is about 1 / s times the gap, so steps go this much further still.
BOUND_MARGIN = 2
# Models are neighbours while their log-odds differ by less than this, as a curvature-weighted RMS.
NEAR = 0.3
MOVES_AT_ONCE = 4


class Candidate(NamedTuple):
    coef: np.ndarray
    loss: float
    n_iter: int
    proven: bool


def newton_step(
    hessian: np.ndarray, gradient: np.ndarray, coef: np.ndarray, penalty: Penalty
) -> tuple[np.ndarray, float]:
    """The step and twice its decrease, for one model's vectors. Overwrites `hessian`."""
    matrix, slope = with_ridge(hessian, penalty), gradient + penalty.l2 * coef
    if penalty.is_smooth:
        step = solve_factored(cholesky(matrix), -slope)
        return step, -float(step @ slope)
    step, decrease = coordinate_step(matrix, slope[None], coef[None], penalty)
    return step[0], 2 * decrease


class Lockstep:
    def __init__(self, rows: MemoryRows, stop: Stop) -> None:
        self.rows, self.stop = rows, stop
        pass_cost, term_cost = rows.costs
        self.n_terms = max(TERMS_PER_COEFFICIENT * rows.n_coefficients, HESSIAN_PASSES * pass_cost / term_cost)
        self.last: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None  # coefficients, gradient, Hessian

    def predict(self, coef: np.ndarray, penalties: list[Penalty]) -> np.ndarray:
        """Starts for as many of the penalties as lie near `coef`, from the quadratic model there."""
        if self.last is None or not np.array_equal(self.last[0], coef):
            at = self.rows.evaluate(coef[None])
            self.last = coef, at.gradient[0], at.curvature.matrix(self.n_terms)
        (_, gradient, hessian), starts = self.last, []
        for penalty in penalties:
            step = newton_step(hessian.copy(), gradient, coef, penalty)[0]
            if not step @ hessian @ step <= NEAR**2 * self.total_curvature(hessian):
                break
            starts.append(penalty.clip(coef + step))
        return np.array(starts)

    def total_curvature(self, hessian: np.ndarray) -> float:
        return hessian[-1, -1] or self.rows.class_totals.min() / 2  # without an intercept, a rough guess

    def descend(self, coefs: np.ndarray, penalties: list[Penalty]) -> list[Candidate]:
        """From a row of starting coefficients for each penalty."""
        share, n_iter = min(1, self.n_terms / self.rows.n_terms), np.zeros(len(coefs), int)
        at = evaluate_several(self.rows, coefs)
        hessian, previous = at.least.matrix(self.n_terms), np.full(len(coefs), np.inf)
        for _ in range(min(MOST_STEPS, self.stop.max_iter)):
            steps, gaps = self.steps(hessian, at.excess, at, coefs, penalties)
            moving = (gaps > self.allowed(at, coefs, penalties) * share / BOUND_MARGIN) & (gaps < previous / 2)
            if not moving.any():
                break
            coefs = np.array([p.clip(coef) for p, coef in zip(penalties, coefs + steps, strict=True)])
            at, previous, n_iter = evaluate_several(self.rows, coefs), gaps, n_iter + 1
        self.last = coefs[-1], at.gradients[-1], hessian * at.excess[-1]
        bound = at.least.matrix(self.n_terms, lower_bound=True)
        steps, gaps = self.steps(bound, np.ones(len(coefs)), at, coefs, penalties)
        proven = gaps <= self.allowed(at, coefs, penalties)
        doubtful = np.flatnonzero(proven & (np.abs(steps) @ self.rows.reach > SAFE_MOVE))
        for first in range(0, len(doubtful), MOVES_AT_ONCE):
            some = doubtful[first : first + MOVES_AT_ONCE]
            moves = self.rows.margins(steps[some])
            if max(moves.max(), -moves.min()) > SAFE_MOVE:
                proven[some] = np.abs(moves).max(axis=0) <= SAFE_MOVE
        return list(map(Candidate, coefs[:, None], at.losses, n_iter, proven))

    def steps(
        self, hessian: np.ndarray, scales: np.ndarray, at: Evaluations, coefs: np.ndarray, penalties: list[Penalty]
    ) -> tuple[np.ndarray, np.ndarray]:
        found = map(newton_step, (hessian * scale for scale in scales), at.gradients, coefs, penalties)
        steps, gaps = zip(*found, strict=True)
        return np.array(steps), np.array(gaps)

    def allowed(self, at: Evaluations, coefs: np.ndarray, penalties: list[Penalty]) -> np.ndarray:
        values = [penalty.value(coef[None]) for penalty, coef in zip(penalties, coefs, strict=True)]
        return np.array([self.stop.allowed_gap(objective) for objective in at.losses + values])

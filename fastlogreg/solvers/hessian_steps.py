"""Newton steps for tall data, from a Hessian of sampled rows that BFGS keeps up to date.

Such a Hessian may choose steps but never end a fit: a direction that only a few rows see can be missing from
it. The gap is proven with the exact Hessian, or with a sample that is not reweighted, which bounds it below.
Where every step has a dear, exact Hessian, the last point may make do with a bound from the one before.
"""

from functools import partial

import numpy as np
from scipy.linalg import blas

from fastlogreg.data.rows import Curvature, Rows
from fastlogreg.solvers.newton import Point, Proposal, Stepper, is_safe, move_bound
from fastlogreg.solvers.penalty import Penalty
from fastlogreg.solvers.quadratic import best_step, cholesky, solve_factored, with_ridge
from fastlogreg.solvers.quasi_newton import Corrections, corrected_step
from fastlogreg.solvers.stopping import SAFE_MOVE

# A sample errs by about √(coefficients / terms), so this many give a step that is right to a fifth.
TERMS_PER_COEFFICIENT = 30
# Beyond that, a Hessian may cost this share of a pass; and any Hessian this cheap is exact.
PASS_SHARE = 0.3
# Of deciding whether to draw one term, in the units of `Rows.costs`.
LOT_COST = 20
NEGLIGIBLE_COST = 3e7
# Of the Python around a Hessian product.
PASS_OVERHEAD = 2e6
# The Hessian is drawn afresh when a step leaves more than this share of the gap, or than a fresh one would.
POOR_PROGRESS = 0.01
# A lower bound is drawn this much larger than should just prove the gap, and has this many terms at least.
BOUND_MARGIN, BOUND_TERMS_PER_COEFFICIENT = 1.5, 100
# A point goes without a Hessian if its gap is forecast to be this many times smaller than it need be.
FORECAST_MARGIN = 10


def fixed_cost(rows: Rows) -> float:
    """Of drawing lots for every term of a Hessian, and of factoring it."""
    return LOT_COST * rows.n_terms + rows.n_coefficients**3 / 6


def hessian_passes(rows: Rows) -> float:
    """What it costs to draw and factor a Hessian, in passes."""
    size, (pass_cost, term_cost) = rows.n_coefficients, rows.costs
    n_terms = min(rows.n_terms, TERMS_PER_COEFFICIENT * size)
    return (fixed_cost(rows) + n_terms * term_cost) / (pass_cost + PASS_OVERHEAD)


class HessianSteps(Stepper):
    def __init__(self, rows: Rows, penalty: Penalty, by_coordinates: bool, proven: bool) -> None:
        self.rows, self.penalty, self.proven = rows, penalty, proven
        self.by_coordinates = by_coordinates or not penalty.is_smooth
        self.method = "cd" if self.by_coordinates else "newton"
        self.with_matrix = not rows.in_memory
        pass_cost, term_cost = rows.costs
        affordable = max(PASS_SHARE * pass_cost, fixed_cost(rows), NEGLIGIBLE_COST) / term_cost
        self.n_terms = max(TERMS_PER_COEFFICIENT * rows.n_coefficients, affordable)
        self.terms_per_pass = pass_cost / term_cost
        cheap = self.n_terms > rows.n_terms / 2
        dear = not cheap if self.with_matrix else cheap and rows.n_terms * term_cost > NEGLIGIBLE_COST
        self.may_reuse, self.reused, self.hopeful = dear, False, False
        if self.with_matrix or cheap:
            self.n_terms = np.inf
        self.bound_margin, self.sampling_floor = BOUND_MARGIN, rows.n_coefficients * rows.mean_weight
        self.matrix, self.last_objective = np.empty((0, 0)), np.inf
        self.corrections: Corrections = []
        self.drawn_from: Curvature
        self.last: tuple[np.ndarray, np.ndarray, float] | None = None  # coefficients, slope and estimated gap

    def propose(self, point: Point, allowed_gap: float) -> Proposal:
        slope = point.at.gradient + self.penalty.l2 * point.coef
        if self.may_reuse:
            return self.propose_reusing(point, slope, allowed_gap)
        if self.n_terms == np.inf:
            return Proposal(*self.step(self.draw(point, np.inf), slope, point), exact=True)

        stale = self.last is None or not self.update(point.coef, slope, *self.last)
        if self.last and not stale:
            step, gap = self.updated_step(slope, point)
            poor = max(POOR_PROGRESS, min(0.1, 5 * self.rows.n_coefficients / self.n_terms))
            stale = gap > max(poor * self.last[2], allowed_gap * self.n_terms / self.rows.n_terms)
        if stale:
            self.start_from(self.draw(point, self.n_terms))
            step, gap = self.updated_step(slope, point)
        if stale and self.last and self.last[2] / 8 < gap:
            # Slow progress shows a poor sample if the optimum is near, or if the last step gained little.
            gained = self.last_objective - point.objective
            self.n_terms *= 2 if gap < self.sampling_floor or gained < self.last[2] / 20 else 1
        self.last_objective = point.objective
        self.last = point.coef, slope, gap
        if not self.proven:
            return Proposal(step, gap)
        return (gap <= allowed_gap and self.prove(point, slope, step, gap / allowed_gap)) or Proposal(step)

    def propose_reusing(self, point: Point, slope: np.ndarray, allowed_gap: float) -> Proposal:
        in_memory, before, self.last = self.rows.in_memory, self.last, None
        move = self.largest_move(point.coef - before[0]) if before and self.hopeful else np.inf
        self.reused, self.hopeful, self.with_matrix = False, False, not in_memory
        if move <= SAFE_MOVE:  # each unit of log-odds moved costs a row at most a factor of e in curvature
            step, gap = self.step_on_bound(self.matrix * np.exp(-move), slope, point)
            if gap <= allowed_gap:  # after half a safe move, the step cannot be twice too long
                return Proposal(step, gap, exact=move <= SAFE_MOVE / 2, safe=True)
            if not in_memory:  # a Hessian here would cost a pass of its own
                self.reused = True
                return Proposal(self.step(self.matrix, slope, point)[0])
        self.matrix, self.drawn_from = self.draw(point, np.inf), point.at.curvature
        step, gap = self.step(self.matrix, slope, point)
        self.last = point.coef, slope, gap
        if before and 0 < gap < before[2]:  # Newton's method converges quadratically
            self.hopeful = FORECAST_MARGIN * gap * (gap / before[2]) ** 2 <= allowed_gap
        elif in_memory:  # a wrong guess costs little
            self.hopeful = FORECAST_MARGIN * gap * gap <= allowed_gap * point.objective
        if not in_memory:
            self.hopeful &= move_bound(self.rows, step) <= SAFE_MOVE
            self.with_matrix = not self.hopeful
        return Proposal(step, gap, exact=True)

    def largest_move(self, step: np.ndarray) -> float:
        """Among the rows of the last Hessian. Rows not in memory get a bound, which costs no pass."""
        return self.drawn_from.largest_move(step) if self.rows.in_memory else move_bound(self.rows, step)

    def prove(self, point: Point, slope: np.ndarray, step: np.ndarray, closeness: float) -> Proposal | None:
        """Bound the gap, unless one more iteration and a smaller sample would cost less."""
        rows, n_effective = self.rows, self.rows.n_rows * self.rows.n_outputs
        # A share s of the rows gives 1 / s times the gap, and times the step, which must still look safe.
        for_safety = n_effective * move_bound(rows, step) / SAFE_MOVE * self.bound_margin
        least = min(max(for_safety, BOUND_TERMS_PER_COEFFICIENT * rows.n_coefficients), self.n_terms)
        n_terms = max(closeness * n_effective, least / BOUND_MARGIN) * self.bound_margin
        if min(n_terms, rows.n_terms) > self.n_terms + self.terms_per_pass / 2 and closeness > 1e-4:
            return None
        self.bound_margin *= 16  # in case this one fails
        if n_terms > rows.n_terms / 2:
            self.start_from(self.draw(point, np.inf))
            step, gap = self.updated_step(slope, point)
            self.last = point.coef, slope, gap
            return Proposal(step, gap, exact=True)
        bound = self.draw(point, n_terms, lower_bound=True)
        return Proposal(step, self.step_on_bound(bound, slope, point)[1])

    def step_on_bound(self, bound: np.ndarray, slope: np.ndarray, point: Point) -> tuple[np.ndarray, float]:
        """The gap holds only if the bound's own step is safe. Another may be too short to reveal a tail."""
        longest, gap = self.step(bound, slope, point)
        return longest, gap if is_safe(self.rows, point, longest) else np.inf

    def retry(self) -> bool:
        sampled, self.n_terms = self.n_terms < np.inf, np.inf
        return sampled or self.reused

    def draw(self, point: Point, n_terms: float, lower_bound: bool = False) -> np.ndarray:
        return with_ridge(point.at.curvature.matrix(n_terms, lower_bound), self.penalty)

    def step(self, matrix: np.ndarray, slope: np.ndarray, point: Point) -> tuple[np.ndarray, float]:
        """The best step, and twice its decrease, which covers the curvature's change over a safe move."""
        step, decrease = best_step(matrix, slope, point.coef, self.penalty, self.by_coordinates)
        return step, 2 * decrease

    def start_from(self, matrix: np.ndarray) -> None:
        self.matrix, self.corrections = matrix, []
        self.factor = np.empty((0, 0)) if self.by_coordinates else cholesky(matrix)

    def updated_step(self, slope: np.ndarray, point: Point) -> tuple[np.ndarray, float]:
        """`step` for the matrix as updated, without factoring it again."""
        if self.by_coordinates:
            return self.step(self.matrix, slope, point)
        step = corrected_step(slope.ravel(), partial(solve_factored, self.factor), self.corrections)
        return step.reshape(slope.shape), -float(step @ slope.ravel())

    def update(
        self,
        coef: np.ndarray,
        slope: np.ndarray,
        last_coef: np.ndarray,
        last_slope: np.ndarray,
        last_gap: float,
    ) -> bool:
        """BFGS: make the matrix agree with the last change of slope. Fails if they disagree badly."""
        step, change = (coef - last_coef).ravel(), (slope - last_slope).ravel()
        found = step @ change
        if not self.by_coordinates:
            # The step is a multiple of the one that gave `last_gap`, so its curvature needs no product.
            self.corrections.append((step, change))
            return agree(found, (step @ last_slope.ravel()) ** 2 / (last_gap or np.inf))
        product = self.matrix @ step
        if not agree(found, expected := step @ product):
            return False
        blas.dger(1 / found, change, change, a=self.matrix.T, overwrite_a=True)
        blas.dger(-1 / expected, product, product, a=self.matrix.T, overwrite_a=True)
        return bool((self.matrix.diagonal() > 0).all())


def agree(found_curvature: float, expected_curvature: float) -> bool:
    return bool(0 < expected_curvature / 4 < found_curvature < 4 * expected_curvature)

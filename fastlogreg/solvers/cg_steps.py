"""Newton steps without a Hessian, by preconditioned conjugate gradients on its products.

Under L1 or bounds, they run on one face at a time: the coefficients that are free to move, with their signs.
"""

import numpy as np

from fastlogreg.data.rows import Rows
from fastlogreg.solvers.duality import duality_gap, penalty_gap
from fastlogreg.solvers.newton import Point, Proposal
from fastlogreg.solvers.penalty import Penalty, inner
from fastlogreg.solvers.preconditioner import Preconditioner
from fastlogreg.solvers.stopping import HESSIAN_LIMIT

MAX_PRODUCTS = 250
# Each step cuts the model's residual, in the preconditioner's squared norm, to between these shares.
LOOSEST_FORCING, TIGHTEST_FORCING = 0.03, 1e-4
# With too many free coefficients for a bound, the gap is taken to be this many times the step's decrease.
CAUTION = 100


class ConjugateSteps:
    method = "newton"
    with_matrix = False

    def __init__(self, rows: Rows, penalty: Penalty, proven: bool) -> None:
        self.rows, self.penalty = rows, penalty
        self.bounded = proven and rows.n_outputs * (len(penalty.free_features) + 1) <= HESSIAN_LIMIT
        self.caution = CAUTION if proven else 2

    def retry(self) -> bool:
        return False

    def propose(self, point: Point, allowed_gap: float) -> Proposal:
        model = Model(self.rows, self.penalty, point, allowed_gap if self.bounded else 0)
        model.minimise()
        step = model.x - point.coef
        if not self.bounded:
            return Proposal(step, self.caution * model.decrease())
        if (
            model.decrease() <= allowed_gap
            and penalty_gap(self.penalty, point.coef, model.slope, point.at.loss) <= allowed_gap
        ):
            corrected, gap = duality_gap(self.penalty, point, step, model.slope)
            if gap <= allowed_gap:
                return Proposal(corrected, gap)
        return Proposal(step)


class Model:
    """The loss's quadratic model at a point, plus the penalty, and the best `x` found for it so far."""

    def __init__(self, rows: Rows, penalty: Penalty, point: Point, allowed_gap: float) -> None:
        self.rows, self.penalty, self.point, self.allowed_gap = rows, penalty, point, allowed_gap
        self.x, self.slope = point.coef, point.at.gradient
        self.n_products = 0

    def decrease(self, x: np.ndarray | None = None, slope: np.ndarray | None = None) -> float:
        x, slope = self.x if x is None else x, self.slope if slope is None else slope
        start, penalty = self.point, self.penalty
        change = inner(x - start.coef, (start.at.gradient + slope + penalty.l2 * (x + start.coef)) / 2)
        return -change - (
            0 if penalty.is_smooth else float(((np.abs(x) - np.abs(start.coef)) @ penalty.l1).sum())
        )

    def product(self, direction: np.ndarray) -> np.ndarray:
        self.n_products += 1
        return self.point.at.curvature.product(direction)

    def solved(self, x: np.ndarray, slope: np.ndarray) -> bool:
        """Whether going on could not help to prove the gap."""
        return (
            bool(self.allowed_gap)
            and penalty_gap(self.penalty, x, slope, self.point.at.loss) <= self.allowed_gap / 4
        )

    def minimise(self) -> None:
        penalty = self.penalty
        if (
            self.solved(self.x, self.slope)
            and self.point.at.gradient[:, -1] @ self.point.at.gradient[:, -1] < 1e-3
        ):
            return
        preconditioner = Preconditioner(self.rows, penalty, self.point.at.curvature)
        goal = None
        while self.n_products < MAX_PRODUCTS:
            residual = -penalty.steepest(self.x, self.slope)
            face = lower = upper = None
            if not penalty.is_smooth:
                lower, upper = penalty.orthant(np.where(self.x == 0, residual, self.x))
                face = (residual != 0) | ((lower < self.x) & (self.x < upper))
            direction = preconditioner.apply(residual, face)
            size = inner(residual, direction)
            if goal is None:
                goal = size * np.clip(np.sqrt(size / self.point.objective), TIGHTEST_FORCING, LOOSEST_FORCING)
            if size <= goal or (self.n_products and self.solved(self.x, self.slope)):
                return
            x, slope, best_gain = self.x.copy("K"), self.slope.copy("K"), 0.0
            while size > goal and self.n_products < MAX_PRODUCTS:
                change = self.product(direction)
                bend = change + penalty.l2 * direction
                curvature = inner(direction, bend)
                if not curvature > 0:
                    break
                length = size / curvature
                x += length * direction
                slope += length * change
                residual -= length * (bend if face is None else bend * face)
                gain = length * size
                best_gain = max(best_gain, gain)
                if face is None:
                    if self.solved(x, slope):
                        break
                elif gain < 0.1 * best_gain and ((x < lower) | (x > upper)).any():
                    break
                preconditioned = preconditioner.apply(residual, face)
                size, previous = inner(residual, preconditioned), size
                direction = preconditioned + size / previous * direction
            if lower is None or upper is None:
                self.x, self.slope = x, slope
                return
            if not self.project(x, slope, lower, upper):
                return

    def project(self, x: np.ndarray, slope: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> bool:
        """Move towards `x`, clipped to the face's box, as far as lowers the model."""
        if ((lower <= x) & (x <= upper)).all():
            moved = (x != self.x).any()
            self.x, self.slope = x, slope
            return bool(moved)
        before = self.decrease()
        for length in 0.25 ** np.arange(20):
            trial = np.clip(self.x + length * (x - self.x), lower, upper)
            trial_slope = self.slope + self.product(trial - self.x)
            if self.decrease(trial, trial_slope) > before:
                self.x, self.slope = trial, trial_slope
                return True
        return False

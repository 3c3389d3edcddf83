"""Newton steps without a Hessian: sweeps settle which coefficients move, and conjugate gradients how far."""

from dataclasses import replace

import numpy as np

from fastlogreg.data.rows import Rows
from fastlogreg.solvers.conjugate import conjugate_gradients
from fastlogreg.solvers.duality import loss_gap, penalty_gap, prove
from fastlogreg.solvers.model import Model
from fastlogreg.solvers.newton import Point, Proposal
from fastlogreg.solvers.penalty import Penalty
from fastlogreg.solvers.preconditioner import Preconditioner
from fastlogreg.solvers.stopping import HESSIAN_LIMIT
from fastlogreg.solvers.sweeps import ColumnSweeps, GradientSteps
import os
E=lambda k,d:float(os.environ.get(k,d))

# The most passes spent on one step.
MAX_WORK = 2000
# A step is good enough when an iteration adds less than a share of its decrease that lies between these.
LOOSEST_FORCING, TIGHTEST_FORCING = E("LF",0.1), E("TF",1e-3)
# With too many free coefficients for a bound, the gap is taken to be this many times the step's decrease.
CAUTION = 1000
# A step that gains more than this many allowed gaps is too long to be the last.
LAST_STEP_GAPS = E("LS",3000)


class ConjugateSteps:
    with_matrix = False

    def __init__(self, rows: Rows, penalty: Penalty, by_columns: bool, proven: bool) -> None:
        self.rows, self.penalty, self.by_columns = rows, penalty, by_columns
        self.method = "cd" if by_columns else "newton"
        self.bounded = proven and rows.n_outputs * (len(penalty.free_features) + 1) <= HESSIAN_LIMIT
        self.caution = CAUTION if proven else 1
        self.preconditioner = Preconditioner(rows, penalty)

    def retry(self) -> bool:
        return self.preconditioner.discard_blocks()

    def propose(self, point: Point, allowed_gap: float) -> Proposal:
        self.preconditioner.refresh(point)
        model = Model(self.penalty, point)
        self.improve(model, allowed_gap)
        proposal = Proposal(model.x - point.coef, np.inf if self.bounded else self.caution * model.decrease())
        w0=model.work
        if self.bounded and self.could_be_last(model, allowed_gap):
            self.refine(model, allowed_gap)
            proposal = prove(model, self.penalty)
        if os.environ.get("V2"): print("   obj %.9g dec %.3g work %d+%d gap %.3g/%.3g heavy %d"%(point.objective,model.decrease(),w0,model.work-w0,proposal.gap,allowed_gap,len(self.preconditioner.heavy)))
        return proposal

    def could_be_last(self, model: Model, allowed_gap: float) -> bool:
        if model.decrease() > LAST_STEP_GAPS * allowed_gap:
            return False
        largest_move = model.point.at.curvature.largest_move(model.x - model.point.coef)
        return loss_gap(model, largest_move) <= allowed_gap / 10

    def improve(self, model: Model, allowed_gap: float) -> None:
        """Minimise the model as closely as it is worth trusting."""
        gains: list[float] = []

        def enough(gain: float) -> bool:
            gains.append(max(gain, 0))
            total, recent = sum(gains), max(gains[-2:])
            forcing = np.clip(np.sqrt(total / model.point.objective), TIGHTEST_FORCING, LOOSEST_FORCING)
            return recent <= max(forcing * total, allowed_gap / self.caution / 10) or model.work > MAX_WORK

        if self.penalty.is_smooth and not self.by_columns:
            conjugate_gradients(model, self.preconditioner, lambda x, slope, gain: enough(gain))
        elif self.by_columns:
            self.sweep(model, MAX_WORK, enough)
        else:
            for n_sweeps in 2 ** np.arange(1, 10):
                before = model.decrease()
                self.sweep(model, n_sweeps, lambda gain: enough(gain) and False)
                if conjugate_gradients(model, self.preconditioner, lambda x, slope, gain: enough(gain)) or model.decrease() - before < 0.1 * before:
                    break

    def refine(self, model: Model, allowed_gap: float) -> None:
        """Minimise the model until its slope is a dual point that proves the gap."""
        penalty, objective = self.penalty, model.point.objective

        def finished(x: np.ndarray, slope: np.ndarray, gain: float = np.inf) -> bool:
            gap = penalty_gap(penalty, x, slope, objective)
            return gap <= 0.7 * allowed_gap or model.work > MAX_WORK or gain < 1e-24 * objective

        if not penalty.is_smooth:
            # Aiming just inside the L1 limits leaves room for error, where passing them would be costly.
            slack = 0.5 * allowed_gap / max((np.abs(model.x) @ penalty.l1).sum(), 100 * allowed_gap)
            model.penalty = replace(penalty, l1=penalty.l1 * (1 - slack * (penalty.l2 == 0)))
        n_sweeps = int(E("NS",3))
        while not finished(model.x, model.slope):
            if penalty.is_smooth:
                conjugate_gradients(model, self.preconditioner, finished)
                return
            w0=model.work
            self.sweep(model, n_sweeps, lambda gain: False)
            w1=model.work; d1=model.decrease(); g1=penalty_gap(penalty, model.x, model.slope, objective)
            if finished(model.x, model.slope):
                return
            first: list[float] = []
            def face_done(x, slope, gain):
                first.append(gain)
                return finished(x, slope, gain) or (len(first)>2 and max(first[-2:]) < E("FD",1e-3) * first[0] and penalty.steepest(x, slope)[x==0].any())
            ok = conjugate_gradients(model, self.preconditioner, face_done)
            if os.environ.get("V3"): print("      sweeps %d dec %.6g gap %.3g cg %d dec %.6g gap %.3g"%(w1-w0,d1,g1,model.work-w1,model.decrease(),penalty_gap(penalty, model.x, model.slope, objective)),ok)
            n_sweeps = int(E("NS",3)) if ok else 2 * n_sweeps
            if model.decrease() > LAST_STEP_GAPS * allowed_gap:
                return

    def sweep(self, model: Model, limit: int, enough) -> None:
        sweeps = (ColumnSweeps if self.by_columns else GradientSteps)(model, self.preconditioner)
        steps = sweeps.steps()
        best = next(steps)
        for _, value in zip(range(limit), steps, strict=False):
            gain, best = best - value, min(best, value)
            if gain >= 0 and enough(gain):
                break
        sweeps.finish()

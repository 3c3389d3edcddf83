"""Fits in which most coefficients stay at zero: solve on a few columns, and let the full gradient add more."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from fastlogreg.data.rows import Rows
from fastlogreg.solvers.newton import null_model
from fastlogreg.solvers.penalty import Penalty
from fastlogreg.solvers.stopping import Progress, Result, Status, Stop
import os
E=lambda k,d:float(os.environ.get(k,d))
Solver = Callable[[Rows, Penalty, np.ndarray, Stop], Result]

# A round takes as many new columns as are in use, or enough for about this many entries of X.
LEAST_NEW_COLUMNS = 50
# While columns are still entering, a round is solved only to this relative gap.
ROUGH_GAP = E("RG",3e-3)


def solve_on_working_sets(
    rows: Rows, penalty: Penalty, start: np.ndarray | None, stop: Stop, progress: Progress, solve: Solver
) -> Result:
    """A proof on the working set holds for all columns if no other column's slope exceeds its L1 penalty."""
    coef = null_model(rows, penalty)[0] if start is None else start.copy("K")
    always = (penalty.l1[:-1] == 0) & (penalty.l2[:-1] == 0)
    chosen, subset = np.empty(0, np.intp), None
    result, final = None, False
    for iteration in range(stop.max_iter + 1):
        at = rows.evaluate(coef)
        progress.record(at.loss + penalty.value(coef))
        used = always | coef[:, :-1].any(axis=0)
        pull = pull_from_zero(penalty, at.gradient)
        pull[used] = np.inf
        entering = pull > 1
        entering[chosen] = False
        n_entering, n_used = np.count_nonzero(entering), np.count_nonzero(used)
        if os.environ.get("V"): print(" round",iteration,"ws",len(chosen),"used",n_used,"entering",n_entering,"passes %.1f"%progress.n_passes, progress.entries[-1],result and result.method)
        if result and final and (not n_entering or result.status is Status.SEPARATED):
            separated = None if result.separated is None else chosen[result.separated]
            return replace(result, coef=coef, separated=separated)
        if iteration == stop.max_iter:
            break
        final = n_entering <= FEW_ENTERING * n_used
        if subset is None or n_entering:
            room = max(LEAST_NEW_COLUMNS, int(E("GR",1)*n_used), int(rows.n_rows * E("RS",0.05)))
            if final:
                pull[chosen] = np.maximum(pull[chosen], NEARLY * 1.001)  # never dropped now, so rounds cannot cycle
                room = rows.n_features
            candidates = np.flatnonzero(pull > NEARLY)
            if len(candidates) > n_used + room:
                candidates = np.sort(candidates[np.argpartition(-pull[candidates], n_used + room)[: n_used + room]])
            chosen = candidates if len(candidates) else np.zeros(1, np.intp)
            subset = rows.columns(chosen)
        kept = np.append(chosen, -1)
        rough = Stop(max(ROUGH_GAP, stop.relative_gap), stop.max_iter, proven=False)
        result = solve(subset, penalty.columns(chosen), coef[:, kept], stop if final else rough)
        coef[:, kept] = result.coef
    return Result(coef, Status.OUT_OF_ITERATIONS, "cd")

FEW_ENTERING=E("FE",0.1)
NEARLY=E("NE",0.85)

def pull_from_zero(penalty: Penalty, gradient: np.ndarray) -> np.ndarray:
    """Each feature's largest slope that its bounds do not block, over its L1 penalty."""
    slope = np.maximum(gradient.max(axis=0) * (penalty.lower < 0), -gradient.min(axis=0) * (penalty.upper > 0))[:-1]
    return np.divide(slope, penalty.l1[:-1], out=np.where(slope > 0, np.inf, 0), where=penalty.l1[:-1] > 0)

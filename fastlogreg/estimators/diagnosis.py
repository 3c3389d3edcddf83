"""The warnings for a fit that has not converged or has only one class, with the cause in the user's terms."""

import numpy as np

from fastlogreg.compat import ConvergenceWarning
from fastlogreg.design.centring import shifted
from fastlogreg.estimators.settings import coefficient_names
from fastlogreg.inputs.classes import is_one_class
from fastlogreg.messages import listing, warn
from fastlogreg.problem import Problem
from fastlogreg.solvers.outcome import Result, Status

# Entries of a separating direction count as equal if they differ by less than this fraction of the largest.
SAME_ENTRY = 1e-6


def warn_of_one_class(problem: Problem) -> None:
    """Warn if all the weight lies in one class."""
    totals = problem.loss.class_totals
    if not is_one_class(totals):
        return
    if problem.loss.has_intercept:
        effect = "The model predicts it for every row."
    else:
        effect = "Without an intercept, the model favours it only as far as the columns and penalty allow."
    warn(
        f"Only one class has any weight: {problem.classes.tolist()[totals.argmax()]!r}. "
        f"sample_weight or class_weight is zero for all rows of the others. {effect}"
    )


def warn_unless_converged(
    problem: Problem, result: Result, max_iter: int, where: str = "", is_firth: bool = False
) -> None:
    if not result.has_failed:
        return
    lower_C = "use an L2 penalty" if is_firth else "lower C"
    if result.status is Status.SEPARATED:
        if is_one_class(problem.loss.class_totals):  # no column is to blame; see `warn_of_one_class`
            return
        cause = (
            "there is no finite optimum, because of perfect separation of some rows' classes by the columns "
            f"[{listing(separating_names(problem, result.culprits))}]. "
            "Add a penalty (a finite C, or an alpha above 0), or drop or merge those columns."
        )
        if problem.loss.n_classes == 2:
            cause += " For finite estimates with tests and intervals, use penalty='firth'."
    elif result.status is Status.UNREPRESENTABLE:
        names = coefficient_names(problem.encoder, problem.loss.n_features)
        cancelling = names[result.culprits[0][:, :-1].any(axis=0)].tolist()
        cause = (
            f"the optimum depends on the last digits of the columns [{listing(cancelling)}], "
            "and float64 cannot hold such a model. Subtract a typical value from each, or replace one by its "
            "difference from another."
        )
    elif result.status is Status.OUT_OF_ITERATIONS:
        cause = f"it used all of max_iter={max_iter} iterations. Raise max_iter, or {lower_C}."
    else:
        cause = (
            "no step lowers the objective, yet round-off keeps the optimum from being confirmed. Columns may "
            f"be nearly collinear or hold extreme values: {lower_C}, raise tol, or clean those columns."
        )
    warn(f"The fit failed to converge{where}: {cause}", ConvergenceWarning)


def separating_names(problem: Problem, directions: tuple[np.ndarray, ...]) -> list[str]:
    """Return the names of the columns and levels that the separating directions move.

    A reference level has no coefficient. It is separated by moving the intercept one way and all the other
    levels of its column the other way.
    """
    names = coefficient_names(problem.encoder, problem.loss.n_features)
    references = problem.encoder.reference_names() if problem.encoder else {}
    found: list[str] = []
    is_named = np.zeros(len(names), bool)
    for direction in directions:
        direction = shifted(direction, -problem.loss.centre)
        intercept = direction[:, -1]
        entries = direction[:, :-1]
        is_moved = np.count_nonzero(entries, axis=0) > 0
        for name, positions in references.items():
            # The levels that are already named have no rows left, so their entries mean nothing.
            positions = positions[~is_named[positions]]
            if not len(positions):
                continue
            common = np.median(entries[:, positions], axis=1)
            tolerance = SAME_ENTRY * np.abs(common).max()
            differs = (np.abs(entries[:, positions] - common[:, None]) > tolerance).any(axis=0)
            opposes_intercept = -(common @ intercept) > SAME_ENTRY * (common @ common)
            if opposes_intercept and 2 * np.count_nonzero(differs) < len(positions):
                found.insert(0, name)  # first, since it is the one that users cannot see in coef_
                is_moved[positions] = differs
        found += names[is_moved & ~is_named].tolist()
        is_named |= is_moved
    return list(dict.fromkeys(found))

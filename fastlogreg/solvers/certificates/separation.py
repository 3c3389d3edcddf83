"""The certificate that there is no finite optimum: a direction along which no row's loss rises and some fall.

Albert and Anderson, "On the Existence of Maximum Likelihood Estimates in Logistic Regression Models" (1984),
show that such a direction exists exactly when the optimum does not. `objective/contests.py` has the terms.

Near the infimum, every separated contest has a small loss. Those with a small loss are the *candidates*, and
all others are *held*. The coefficients themselves are a finite part plus a large separating part, so the
search projects them onto the directions that change no held contest, and then checks the result row by row.
If it lowers some candidates, those are held too and it tries again. If it separates, its contests are set
aside and the search goes on among the rest.

Correia, Guimarães and Zylkin, "Verifying the Existence of Maximum Likelihood Estimates for Generalized Linear
Models" (2019), treat the same problem for models with many fixed effects.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from fastlogreg.kernels.arguments import CANCELLATION, LEAST_CURVATURE
from fastlogreg.objective.contests import Contests, Counts
from fastlogreg.objective.interface import HESSIAN_LIMIT, Evaluation, HessianOperator
from fastlogreg.objective.penalised_loss import Objective, Point
from fastlogreg.objective.penalty import Penalty
from fastlogreg.solvers.subproblem.cholesky import cholesky, is_reliable
from fastlogreg.solvers.subproblem.conjugate_gradients import conjugate_gradients, until_gains_fall
from fastlogreg.solvers.subproblem.preconditioner import Preconditioner
from fastlogreg.solvers.subproblem.quadratic_model import QuadraticModel
from fastlogreg.solvers.subproblem.schur import SchurComplement

# A separated contest's loss is at most the gap, which an estimate may understate by this factor.
GAP_MARGIN = 4
MOST_DIRECTIONS = 12
# Each attempt to simplify a direction costs passes, and a longer list of culprits would help nobody.
MOST_SIMPLIFIED = 64
# A sample of this many held contests for each coefficient usually shows that they leave no direction free.
SCREEN_TERMS_PER_COEFFICIENT = 200
# In the projection, a candidate weighs this much beside a held contest. Each step leaves about this fraction.
CANDIDATE_WEIGHT = 1e-5
MOST_PROJECTION_STEPS = 8
# An entry of a direction that moves no margin further than this is round-off.
NEGLIGIBLE_ENTRY = 1e-7
# Past the Hessian's limit, each projection step is solved by conjugate gradients, to this fraction.
CG_ACCURACY = 1e-12
MOST_CG_ITERATIONS = 500


class Separation(NamedTuple):
    directions: tuple[np.ndarray, ...]  # a large enough multiple of each, plus the next, separates
    contests: Contests


class Trial(NamedTuple):
    direction: np.ndarray
    counts: Counts  # of what it does to the contests


def find_separation(objective: Objective, coef: np.ndarray, gap: float) -> Separation | None:
    """Return directions that separate some rows, given coefficients within about `gap` of the infimum."""
    search = Search(objective, coef, GAP_MARGIN * gap)
    directions = []
    for _ in range(MOST_DIRECTIONS):
        trial = search.next_direction()
        if trial is None:
            break
        direction, counts = trial
        separates = not counts.lowered_candidates
        if separates:
            directions.append(direction)
        search.contests = search.contests.after(direction, separates)
    return Separation(tuple(directions), search.contests) if directions else None


def lacking_classes(
    sums: np.ndarray, squares: np.ndarray, present: np.ndarray, column_bounds: np.ndarray
) -> np.ndarray:
    """Return the direction that makes each class less likely in the columns where it has no rows.

    `sums` and `squares` are each class's. It separates if each of those columns has values of one sign.
    """
    is_lacking = (squares == 0) & present[:, None]
    direction = np.where(is_lacking, -np.sign(sums.sum(axis=0)), 0) / np.where(
        column_bounds > 0, column_bounds, 1
    )
    return direction[1:] - direction[:1] if len(direction) == 2 else direction


class Search:
    def __init__(self, objective: Objective, coef: np.ndarray, largest_loss: float) -> None:
        self.loss, self.penalty = objective
        self.contests = Contests(coef, largest_loss, self.loss.class_totals > 0)
        self.features = self.penalty.unpenalised_features  # those that a direction may use

    def gram(self, candidate_weight: float, scales: np.ndarray | None = None) -> HessianOperator:
        return self.loss.hessian_from(partial(self.contests.gram, candidate_weight, scales))

    def count(self, direction: np.ndarray) -> Counts:
        return Counts(*self.loss.total(partial(self.contests.count, direction)))

    def next_direction(self) -> Trial | None:
        """Return a direction that lowers no held contest and changes some other, with what it does."""
        sums, squares = self.loss.total(self.contests.class_moments)
        is_used = squares.any(axis=0)
        # Some directions need no projection: a class that has no rows left, a level that lacks a class, and
        # complete separation.
        lacking = lacking_classes(sums, squares, self.contests.present, self.loss.column_bounds)
        for shortcut in np.pad(lacking[:, -1:], ((0, 0), (self.loss.n_features, 0))), lacking:
            if trial := self.if_separating(shortcut):
                return trial
        held = self.gram(0.0)
        held_diagonal = held.moments()[1]
        if not held_diagonal.any() and (
            trial := self.if_separating(np.where(is_used, self.contests.coef, 0))
        ):
            return self.simplified(trial)
        while len(self.features) and not self.is_determined(held, is_used):
            direction = self.projected(held, held_diagonal, is_used)
            blocked = np.flatnonzero(self.leaves_bounds(direction).any(axis=0))
            if not len(blocked):
                trial = self.checked(direction)
                return trial and self.simplified(trial)
            self.features = np.setdiff1d(self.features, blocked)
        return None

    def if_separating(self, direction: np.ndarray) -> Trial | None:
        """Return the trial of a direction's usable entries, if it separates."""
        direction = self.on_features(direction)
        trial = self.checked(np.where(self.leaves_bounds(direction), 0, direction))
        return trial if trial and not trial.counts.lowered_candidates else None

    def checked(self, direction: np.ndarray) -> Trial | None:
        if not direction.any():
            return None
        counts = self.count(direction)
        return Trial(direction, counts) if counts.raised and not counts.lowered_held else None

    def on_features(self, coef: np.ndarray) -> np.ndarray:
        """Return `coef` with zeros outside the usable features and the intercept."""
        columns = np.append(self.features, -1)
        direction = np.zeros_like(coef)
        direction[:, columns] = coef[:, columns]
        return direction

    def leaves_bounds(self, direction: np.ndarray) -> np.ndarray:
        """Mark the entries that head for a bound. With more classes, a shift common to all avoids any."""
        if len(direction) > 1:
            return np.zeros(direction.shape, bool)
        return (direction != 0) & np.isfinite(np.where(direction > 0, self.penalty.upper, self.penalty.lower))

    def unpenalised(self) -> Penalty:
        return Penalty.on_features(len(self.features), 0, 0)

    def fits_in_a_matrix(self) -> bool:
        if self.loss.n_wide:  # a table, whose columns are not copied
            return self.loss.columns(self.features).has_arrowhead
        return self.loss.n_outputs * (len(self.features) + 1) <= HESSIAN_LIMIT

    def is_determined(self, held: HessianOperator, is_used: np.ndarray) -> bool:
        """Return whether a sample of the held contests shows that every direction changes one of them."""
        if not self.fits_in_a_matrix():
            return False
        n_terms = SCREEN_TERMS_PER_COEFFICIENT * self.loss.n_outputs * (len(self.features) + 1)
        schur = self.eliminated(held.columns(self.features), n_terms)
        is_used = is_used[np.append(self.features, -1)]
        is_unseen = schur.loss_diagonal.max(axis=0) <= LEAST_CURVATURE
        if (is_unseen & is_used).any() or (
            schur.basis.is_null.any(axis=1) & is_used[schur.levels[:, 0]]
        ).any():
            return False
        return is_reliable(cholesky(schur.matrix, diagonal=schur.original_diagonal), schur.original_diagonal)

    def eliminated(self, gram: HessianOperator, n_terms: float = np.inf) -> SchurComplement:
        return SchurComplement.without_penalty(gram, self.loss.centre[self.features], n_terms)

    def projected(self, held: HessianOperator, held_diagonal: np.ndarray, is_used: np.ndarray) -> np.ndarray:
        """Return the direction that changes no held contest, and has leads nearest to the model's.

        With G the Gram matrix of the held contests, and M that of all with small weights on the candidates,
        v ← v − M⁻¹·G·v converges to it.
        """
        columns = np.append(self.features, -1)
        # Weights inverse to the rows' norms keep a candidate with a huge cell from outweighing the held.
        mean_squares = held_diagonal.sum(axis=0) / (held_diagonal[:, -1].sum() or self.loss.n_rows)
        scales = np.divide(1, mean_squares, out=np.zeros(len(mean_squares)), where=mean_squares > 0)
        weighted = self.gram(CANDIDATE_WEIGHT, scales[:-1]).columns(self.features)
        held = held.columns(self.features)
        solve = self.solver(weighted)
        bounds = self.loss.column_bounds[columns]

        # Solving for the model's own leads drops any part of it along exactly collinear columns.
        direction = solve(weighted.product(self.contests.coef[:, columns]))
        for _ in range(MOST_PROJECTION_STEPS):
            change = solve(held.product(direction))
            direction -= change
            if np.max(np.abs(change) * bounds) < CANCELLATION:
                break
        if len(direction) > 1:
            direction -= np.median(direction[self.contests.present], axis=0)
        wide = np.zeros_like(self.contests.coef)
        wide[:, columns] = np.where(np.abs(direction) * bounds > NEGLIGIBLE_ENTRY, direction, 0)
        return np.where(is_used, wide, 0)

    def solver(self, gram: HessianOperator) -> Callable[[np.ndarray], np.ndarray]:
        """Return the function that solves gram·x = b, for a Gram matrix over the usable features."""
        penalty = self.unpenalised()
        if self.fits_in_a_matrix():
            schur = self.eliminated(gram)
            factor = schur.refined_factor()
            return lambda vector: schur.solve(factor, vector.ravel()).reshape(vector.shape)

        is_whole = len(self.features) == self.loss.n_features
        preconditioner = Preconditioner(
            Objective(self.loss if is_whole else self.loss.columns(self.features), penalty)
        )
        origin = np.zeros((self.loss.n_outputs, len(self.features) + 1), order=self.loss.order)
        preconditioner.refresh(Point(origin, 0.0, Evaluation(0.0, origin, False, gram)))

        def solve(vector: np.ndarray) -> np.ndarray:
            model = QuadraticModel(penalty, Point(origin, 0.0, Evaluation(0.0, -vector, False, gram)))
            conjugate_gradients(model, preconditioner, until_gains_fall(CG_ACCURACY, MOST_CG_ITERATIONS))
            return model.x

        return solve

    def simplified(self, trial: Trial) -> Trial:
        """Keep a direction's 1, 2, 4, … most influential features, if they separate as much."""
        direction, counts = trial
        if counts.lowered_candidates:
            return trial
        influence = np.abs(direction).max(axis=0) * self.loss.column_bounds
        ranked = np.argsort(-influence[:-1])
        n_kept = 1
        while n_kept < min(int(np.count_nonzero(influence[:-1])), MOST_SIMPLIFIED):
            simpler = direction.copy("K")
            simpler[:, ranked[n_kept:]] = 0
            if self.count(simpler) == counts:
                return Trial(simpler, counts)
            n_kept *= 2
        return trial

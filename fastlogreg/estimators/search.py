"""Cross-validation's search: the path of each fold, its scores, and the growth of the grid."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fastlogreg.estimators.fitting import centred, uncentred
from fastlogreg.estimators.folds import Fold, Split, training_fold
from fastlogreg.estimators.path import check_storage, with_progress
from fastlogreg.estimators.scoring import FoldScorer
from fastlogreg.estimators.used_columns import UsedColumns
from fastlogreg.paths.continuation import Path
from fastlogreg.paths.grid import MOST_EXTENSIONS, extension
from fastlogreg.problem import LARGEST_TABLE, Problem
from fastlogreg.solvers.outcome import Result
from fastlogreg.solvers.plan import Request


class Failure(NamedTuple):
    """Holds a fit that did not converge, and the problem of its fold."""

    problem: Problem
    result: Result


@dataclass
class Fits:
    """Holds what the folds gave at each of `Cs`."""

    Cs: np.ndarray
    scores: np.ndarray  # folds × l1_ratios × Cs
    n_iter: np.ndarray  # the same
    paths: np.ndarray  # the same, then outputs × (features + 1)
    has_class: np.ndarray  # folds × classes: whether the fold trained on the class
    failed_Cs: list[float]
    last_failure: Failure | None = None

    def best(self) -> tuple[int, int]:
        """Return the positions, among the l1_ratios and the Cs, of the highest mean score."""
        means = self.scores.mean(axis=0)
        if np.isnan(means).all():
            raise ValueError("Every mean score is NaN. Check that `scoring` is defined on every fold.")
        return divmod(int(np.nanargmax(means)), len(self.Cs))

    def merge(self, other: "Fits") -> None:
        """Add the fits at other values of C, so that `Cs` still rise."""
        positions = np.searchsorted(self.Cs, other.Cs)
        self.Cs = np.insert(self.Cs, positions, other.Cs)
        self.scores = np.insert(self.scores, positions, other.scores, axis=2)
        self.n_iter = np.insert(self.n_iter, positions, other.n_iter, axis=2)
        self.paths = np.insert(self.paths, positions, other.paths, axis=2)


@dataclass(frozen=True)
class Search:
    """Fits and scores the same folds at any values of C."""

    used: UsedColumns
    weights: np.ndarray | None  # the user's, without class weights
    splits: list[Split]
    scorer: FoldScorer
    l1_ratios: np.ndarray
    verbose: int

    def run(self, Cs: np.ndarray, starts: np.ndarray | None = None) -> Fits:
        """Fit every fold at these values of C. `starts` is the `paths` of an earlier run, at a nearby C."""
        problem = self.used.problem
        loss = problem.loss
        check_storage(self.n_stored(len(Cs)))
        shape = len(self.splits), len(self.l1_ratios), len(Cs)
        fits = Fits(
            Cs,
            scores=np.empty(shape),
            n_iter=np.empty(shape, np.int32),
            paths=np.zeros((*shape, loss.n_outputs, loss.n_features + 1)),
            has_class=np.empty((len(self.splits), loss.n_classes), bool),
            failed_Cs=[],
        )
        guide = None
        for number, split in enumerate(self.splits):
            fold = training_fold(problem, self.used.settings, split.counts, self.weights)
            fits.has_class[number] = fold.problem.loss.class_totals > 0
            for ratio_index, l1_ratio in enumerate(self.l1_ratios):
                start = None if starts is None else start_in(fold, starts[number, ratio_index])
                # Under L1 the folds differ in which coefficients are zero, so one is a poor guide to another.
                if l1_ratio == 0 and fold.problem.encoder is problem.encoder:
                    guide = self.fit_path(fits, fold, number, ratio_index, start, guide)
                else:
                    self.fit_path(fits, fold, number, ratio_index, start, None)
        return fits

    def grow(self, fits: Fits) -> None:
        """Add values to a rising grid, for as long as the best score calls for them."""
        initial = fits.Cs
        for _ in range(MOST_EXTENSIONS):
            ratio_index, C_index = fits.best()
            Cs = extension(initial, fits.Cs, fits.scores[:, ratio_index].mean(axis=0))
            if not len(Cs) or fits.last_failure or self.n_stored(len(fits.Cs) + len(Cs)) > LARGEST_TABLE:
                return
            more = self.run(Cs, fits.paths[:, :, C_index])
            if more.last_failure:  # nobody asked for these values, so they are dropped without a warning
                return
            fits.merge(more)

    def n_stored(self, n_Cs: int) -> int:
        """Return how many numbers the paths hold for this many values of C."""
        return len(self.splits) * len(self.l1_ratios) * n_Cs * self.used.problem.loss.n_coefficients

    def fit_path(
        self,
        fits: Fits,
        fold: Fold,
        number: int,
        ratio_index: int,
        start: np.ndarray | None,
        guide: np.ndarray | None,
    ) -> np.ndarray:
        """Fill in `fits` for one fold and l1_ratio. Return the path as a guide to the next fold's."""
        loss = fold.problem.loss
        Cs = fits.Cs
        settings = replace(fold.settings, l1_ratio=float(self.l1_ratios[ratio_index]))
        path = Path(loss, settings.penalty(fold.problem), settings.stop, Request(settings.solver))
        rising = np.argsort(Cs, kind="stable")
        stages = with_progress(path.follow(Cs[rising], guide, start), len(Cs), self.verbose, f"fold {number}")
        found = np.empty((len(Cs), loss.n_outputs, loss.n_features + 1))
        coefs = np.empty_like(found[..., :-1])
        intercepts = np.empty_like(found[..., -1])
        for step, stage in enumerate(stages):
            C_index = rising[step]
            found[step] = stage.result.coef
            coefs[C_index], intercepts[C_index] = uncentred(loss, found[step])
            fits.n_iter[number, ratio_index, C_index] = stage.n_iterations
            if stage.result.has_failed:
                fits.failed_Cs.append(Cs[C_index])
                fits.last_failure = Failure(fold.problem, stage.result)
        test = self.splits[number].test
        fits.scores[number, ratio_index] = self.scorer.score_path(
            fold.problem, test, coefs, intercepts, Cs, settings.l1_ratio
        )
        stored = fits.paths[number, ratio_index]
        stored[..., :-1][..., fold.in_whole] = coefs[..., fold.in_fold]
        stored[..., -1] = intercepts
        return found


def start_in(fold: Fold, stored: np.ndarray) -> np.ndarray:
    """Return a model from `Fits.paths` as the solvers of this fold take it."""
    loss = fold.problem.loss
    coef = np.zeros((loss.n_outputs, loss.n_features))
    coef[:, fold.in_fold] = stored[:, :-1][:, fold.in_whole]
    return centred(loss, coef, stored[:, -1])

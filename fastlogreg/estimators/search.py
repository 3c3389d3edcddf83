"""Cross-validation's search: the path of each fold, its scores, and the growth of the grid."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from fastlogreg.estimators.fitting import centred, uncentred
from fastlogreg.estimators.folds import Fold, Split, training_fold
from fastlogreg.estimators.path import check_storage, path_of, progress_counter
from fastlogreg.estimators.scoring import FoldScorer
from fastlogreg.estimators.used_columns import UsedColumns
from fastlogreg.paths.continuation import Path, Stage
from fastlogreg.paths.grid import MOST_EXTENSIONS, extension
from fastlogreg.paths.side_by_side import follow_side_by_side, side_by_side_threads
from fastlogreg.problem import LARGEST_TABLE, Problem
from fastlogreg.solvers.outcome import Result

# Each fold holds a weight for every row, so at most this many for each thread are prepared at once.
PATHS_PER_THREAD = 3


class Failure(NamedTuple):
    """Holds a fit that did not converge, and the problem of its fold."""

    problem: Problem
    result: Result


class FoldPath(NamedTuple):
    """Holds the path of one fold at one l1_ratio, before it is followed."""

    fold: Fold
    number: int  # of the fold
    ratio_index: int
    l1_ratio: float
    path: Path
    start: np.ndarray | None


Digest = Callable[[Path, Stage], Stage]
Followed = Iterator[tuple[FoldPath, list[Stage]]]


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
        rising = np.argsort(Cs, kind="stable")
        n_paths = len(self.splits) * len(self.l1_ratios)
        typical = path_of(problem, self.used.settings, self.l1_ratios.max())
        n_threads = side_by_side_threads(typical, n_paths, len(Cs))
        with progress_counter(n_paths * len(Cs), self.verbose) as count:

            def digest(path: Path, stage: Stage) -> Stage:
                """Drop the certificate, whose dual point has a number for each row."""
                count()
                return stage._replace(result=replace(stage.result, certificate=None))

            if n_threads > 1:
                followed = side_by_side(self.fold_paths(starts), Cs[rising], digest, n_threads)
            else:
                followed = in_turn(self.fold_paths(starts), Cs[rising], digest, problem)
            for own, stages in followed:
                self.record(fits, own, rising, stages)
                stages.clear()  # before the next path is followed
        return fits

    def fold_paths(self, starts: np.ndarray | None) -> Iterator[FoldPath]:
        """Yield the path of each fold and l1_ratio. A fold is prepared only when it is reached."""
        for number, split in enumerate(self.splits):
            fold = training_fold(self.used.problem, self.used.settings, split.counts, self.weights)
            for ratio_index, l1_ratio in enumerate(self.l1_ratios.tolist()):
                start = None if starts is None else start_in(fold, starts[number, ratio_index])
                yield FoldPath(
                    fold, number, ratio_index, l1_ratio, path_of(fold.problem, fold.settings, l1_ratio), start
                )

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

    def record(self, fits: Fits, own: FoldPath, rising: np.ndarray, stages: list[Stage]) -> None:
        """Score the stages of one path, which are in the order of `rising`, and enter them in `fits`."""
        fold = own.fold
        loss = fold.problem.loss
        place = own.number, own.ratio_index
        fits.has_class[own.number] = loss.class_totals > 0
        coefs = np.empty((len(stages), loss.n_outputs, loss.n_features))
        intercepts = np.empty((len(stages), loss.n_outputs))
        for C_index, stage in zip(rising, stages, strict=True):
            coefs[C_index], intercepts[C_index] = uncentred(loss, stage.result.coef)
            fits.n_iter[place][C_index] = stage.n_iterations
            if stage.result.has_failed:
                fits.failed_Cs.append(fits.Cs[C_index])
                fits.last_failure = Failure(fold.problem, stage.result)
        test = self.splits[own.number].test
        fits.scores[place] = self.scorer.score_path(
            fold.problem, test, coefs, intercepts, fits.Cs, own.l1_ratio
        )
        stored = fits.paths[place]
        stored[..., :-1][..., fold.in_whole] = coefs[..., fold.in_fold]
        stored[..., -1] = intercepts


def in_turn(fold_paths: Iterator[FoldPath], Cs: np.ndarray, digest: Digest, whole: Problem) -> Followed:
    """Follow one path after another. Under L2, each is a guide to the next."""
    guide = None
    for own in fold_paths:
        # Under L1 the folds differ in which coefficients are zero, so one is a poor guide to another.
        is_guided = own.l1_ratio == 0 and own.fold.problem.encoder is whole.encoder
        stages = [
            digest(own.path, stage) for stage in own.path.follow(Cs, guide if is_guided else None, own.start)
        ]
        if is_guided:
            guide = np.array([stage.result.coef for stage in stages])
        yield own, stages


def side_by_side(fold_paths: Iterator[FoldPath], Cs: np.ndarray, digest: Digest, n_threads: int) -> Followed:
    """Follow the paths on a thread each. The caller scores them, as a scorer may not be thread-safe."""
    while group := list(islice(fold_paths, PATHS_PER_THREAD * n_threads)):
        paths = [own.path for own in group]
        starts = [own.start for own in group]
        yield from zip(group, follow_side_by_side(paths, starts, Cs, n_threads, digest), strict=True)


def start_in(fold: Fold, stored: np.ndarray) -> np.ndarray:
    """Return a model from `Fits.paths` as the solvers of this fold take it."""
    loss = fold.problem.loss
    coef = np.zeros((loss.n_outputs, loss.n_features))
    coef[:, fold.in_fold] = stored[:, :-1][:, fold.in_whole]
    return centred(loss, coef, stored[:, -1])

"""Cross-validation's folds: which rows they hold, and the problem that each one poses."""

from collections.abc import Iterable, Sized
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np

from fastlogreg.estimators.settings import Settings, is_whole, require, schedule_of
from fastlogreg.estimators.used_columns import settings_for
from fastlogreg.frames.encoder import Encoder
from fastlogreg.frames.readers.base_table import Table
from fastlogreg.inputs.arrays import check_length, check_matrix
from fastlogreg.inputs.outcomes import Outcomes
from fastlogreg.objective.chunked_loss import loss_type
from fastlogreg.objective.memory_loss import MemoryLoss
from fastlogreg.problem import Problem, Reading

USUAL_FOLDS = 5
KINDS_OF_CV = "a number of folds, a splitter, or pairs of training and test rows"


class Split(NamedTuple):
    counts: np.ndarray  # how often each row is trained on
    test: np.ndarray


def splits(
    model: Any, X: Any, outcomes: Outcomes, score_weights: np.ndarray | None, params: dict[str, Any]
) -> list[Split]:
    """Return the folds of `model.cv`, without the test rows that have no weight in the score.

    `params` are for a splitter.
    """
    weights = outcomes.weights
    n_rows = len(outcomes.labels)
    found = []
    for fold, pair in enumerate(pairs_of_rows(model, X, outcomes, params)):
        require(isinstance(pair, Sized) and len(pair) == 2, "cv", pair, KINDS_OF_CV)
        train, test = (row_numbers(rows, n_rows, fold) for rows in pair)
        test = test if score_weights is None else test[score_weights[test] > 0]
        if not len(test) or not (len(train) if weights is None else weights[train].any()):
            raise ValueError(f"Fold {fold} of cv has no training rows, or no test rows, with any weight.")
        counts = np.bincount(train, minlength=n_rows)
        found.append(Split(counts.astype(np.min_scalar_type(counts.max())), test))
    require(found, "cv", model.cv, "a source of at least one fold (a generator can be used only once)")
    return found


def pairs_of_rows(model: Any, X: Any, outcomes: Outcomes, params: dict[str, Any]) -> Iterable[Any]:
    """Return the training and test rows of each fold, from a number, a splitter, or such pairs."""
    classes, labels, weights = outcomes
    strata = (labels > labels.mean()).view(np.uint8) if outcomes.has_trials else labels
    cv = model.cv
    is_splitter = hasattr(cv, "split") and not isinstance(cv, str)
    if "groups" in params:
        check_length(params["groups"], len(labels), "groups")
        require(
            is_splitter, "cv", cv, "a splitter that takes groups, such as GroupKFold, if groups are given"
        )
    if is_splitter:
        return cv.split(X, classes[strata], **params)
    if cv is None or is_whole(cv):
        n_folds = USUAL_FOLDS if cv is None else cv
        fold_of = stratified_folds(strata, weights, n_folds, schedule_of(model).seed)
        return ((fold_of != fold, fold_of == fold) for fold in range(n_folds))
    require(np.iterable(cv) and not isinstance(cv, str), "cv", cv, KINDS_OF_CV)
    return cv


def row_numbers(given: Any, n_rows: int, fold: int) -> np.ndarray:
    rows = np.asarray(given)
    if rows.dtype == bool and rows.shape == (n_rows,):
        return np.flatnonzero(rows)
    numbers = rows.ndim == 1 and rows.dtype.kind in "iu"
    if rows.size and not (numbers and 0 <= rows.min() <= rows.max() < n_rows):
        raise ValueError(
            f"Fold {fold} of cv must hold row numbers from 0 to {n_rows - 1}, or a mask of rows."
        )
    return rows.astype(np.intp, copy=False)


def stratified_folds(strata: np.ndarray, weights: np.ndarray | None, n_folds: int, seed: int) -> np.ndarray:
    """Return each row's fold, as scikit-learn's shuffled StratifiedKFold has it; -1 if it has no weight."""
    used = np.arange(len(strata)) if weights is None else np.flatnonzero(weights)
    expected = f"at least 2 folds, and no more than there are rows with weight (n_samples={len(used)})"
    require(2 <= n_folds <= len(used), "cv", n_folds, expected)
    ordered = used[np.argsort(strata[used], kind="stable")]
    members = np.split(ordered, np.flatnonzero(np.diff(strata[ordered])) + 1)
    generator = np.random.RandomState(seed % 2**32)  # its stream is the same in every version of NumPy
    fold_of = np.full(len(strata), -1, np.int32)
    dealt = 0
    for rows in sorted(members, key=lambda rows: rows[0]):
        # Dealing rows out like cards gives the number that each fold gets.
        sizes = len(rows) // n_folds + ((np.arange(n_folds) - dealt) % n_folds < len(rows) % n_folds)
        fold_of[rows] = generator.permutation(np.repeat(np.arange(n_folds), sizes))
        dealt += len(rows)
    return fold_of


class Fold(NamedTuple):
    problem: Problem
    settings: Settings
    in_fold: np.ndarray | slice  # the fold's features that the whole problem has too
    in_whole: np.ndarray | slice  # and their positions there


def training_fold(whole: Problem, settings: Settings, counts: np.ndarray, weights: np.ndarray | None) -> Fold:
    """`counts` are a `Split`'s. `weights` are the user's, without class weights."""
    loss = cast(MemoryLoss, whole.loss)
    loss = loss.reweighted(counts * loss.target.weights if len(loss.target.weights) else counts)
    learned = whole.encoder
    if not learned or learned.passes_through:
        return Fold(replace(whole, loss=loss), settings, slice(None), slice(None))

    weights = counts if weights is None else counts * weights
    assert whole.table
    encoder = fold_encoder(whole.table, learned, settings.reading, weights)
    matrix = encoder.learn_table(whole.table, weights, settings.reading.drop_reference)
    loss = loss_type(loss.n_classes).of(
        check_matrix(matrix),
        loss.target,
        loss.n_classes,
        loss.has_intercept,
        loss.design.n_jobs,
        by_size=True,
    )
    loss.meter = whole.loss.meter

    position = {key: j for j, key in enumerate(learned.output_keys())}
    found = np.array([position.get(key, -1) for key in encoder.output_keys()])
    # A column that only the fold has, for its rare levels, is treated like the first of its kin.
    like = np.where(found < 0, np.searchsorted(learned.source_, encoder.source_), found)
    own = np.flatnonzero(found >= 0)
    problem = replace(whole, loss=loss, encoder=encoder)
    return Fold(problem, settings_for(like, settings, whole), own, found[own])


def fold_encoder(table: Table, learned: Encoder, reading: Reading, weights: np.ndarray) -> Encoder:
    """One that reads the same columns as categories as `learned` does, with the same reference levels."""
    state = learned.to_state()["columns"]
    columns = {column["name"]: column for column in state if "levels" in column and "edges" not in column}
    # The whole table has already drawn any warnings, and unseen levels are to be expected in a fold.
    encoder = reading.new_encoder().set_params(categorical=list(columns), unknown="ignore")
    references = {name: c["reference"][0] for name, c in columns.items() if len(c["reference"]) == 1}
    if references:  # coefficients against another reference could not be compared or averaged
        seen: Any = encoder.column_statistics(table, weights).columns
        references = {name: level for name, level in references.items() if level in seen[name].rows}
    return encoder.set_params(reference=references | learned.reference_numbers())

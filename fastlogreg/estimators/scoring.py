"""Scores of a path's models on rows that they were not fitted to."""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from fastlogreg.compat import HAS_SKLEARN
from fastlogreg.deferred import special
from fastlogreg.design.prediction import predict_rows
from fastlogreg.estimators.logistic import LogisticRegression
from fastlogreg.estimators.rows import take_metadata, take_rows
from fastlogreg.estimators.settings import require
from fastlogreg.estimators.used_columns import UsedColumns
from fastlogreg.functions import elementwise
from fastlogreg.inputs.arrays import check_weights
from fastlogreg.inputs.outcomes import Outcomes
from fastlogreg.kernels.arguments import MARGINS
from fastlogreg.kernels.tasks import OPERATION, map_tasks
from fastlogreg.metrics import roc_auc
from fastlogreg.problem import Problem

# As in scikit-learn, so that a class missing from the training rows costs a finite amount.
LEAST_LOG_PROBABILITY = np.log(np.finfo(np.float64).eps)
# The most margins that are held at once, and the most entries of X that are copied at once.
MARGINS_AT_ONCE, ENTRIES_AT_ONCE = 2**22, 2**19
# A score takes about this many operations on each margin.
SCORE_OPERATIONS = 20
# Their functions take labels and predictions, and are easily mistaken for scorers.
METRIC_MODULES = ("sklearn.metrics.", "fastlogreg.metrics")


class HeldOut(NamedTuple):
    rows: np.ndarray
    codes: np.ndarray
    weights: np.ndarray | None
    offsets: np.ndarray | None  # rows × outputs

    @classmethod
    def of(cls, rows: np.ndarray, outcomes: Outcomes, offsets: np.ndarray) -> Self:
        """A row of counts becomes two: its failures and its successes."""
        codes, weights = outcomes.labels[rows], None if outcomes.weights is None else outcomes.weights[rows]
        if outcomes.has_trials:
            weights = (np.array([1 - codes, codes]) * weights).ravel()
            rows, codes = np.tile(rows, 2), np.repeat([0, 1], len(rows))
        return cls(rows, codes, weights, offsets[:, rows].T if offsets.size else None)

    def mean(self, values: np.ndarray) -> float:
        return float(np.average(values, weights=self.weights))


def neg_log_loss(margins: np.ndarray, truth: HeldOut) -> float:
    if margins.shape[1] == 1:
        logs = elementwise(margins[:, 0] * (2.0 * truth.codes - 1), logarithm=True, n_jobs=1)
    else:
        logs = special.log_softmax(margins, axis=1)[np.arange(len(margins)), truth.codes]
    return truth.mean(np.maximum(logs, LEAST_LOG_PROBABILITY))


def share_correct(margins: np.ndarray, truth: HeldOut) -> float:
    return truth.mean((margins[:, 0] > 0 if margins.shape[1] == 1 else margins.argmax(axis=1)) == truth.codes)


def neg_brier_score(margins: np.ndarray, truth: HeldOut) -> float:
    if margins.shape[1] == 1:
        return -truth.mean((special.expit(margins[:, 0]) - truth.codes) ** 2)
    errors = special.softmax(margins, axis=1)
    errors[np.arange(len(errors)), truth.codes] -= 1
    return -truth.mean((errors**2).sum(axis=1))


def area_under_roc(margins: np.ndarray, truth: HeldOut) -> float:
    require(margins.shape[1] == 1, "scoring", "roc_auc", "'roc_auc_ovr' or the like with over two classes")
    counted = truth.codes if truth.weights is None else truth.codes[truth.weights > 0]
    if counted.all() or not counted.any():
        raise ValueError(
            "scoring='roc_auc' is undefined, because the rows to score hold only one class with weight. "
            "In cross-validation every test fold needs both: use fewer folds, stratified ones, or "
            "scoring='neg_log_loss'."
        )
    return roc_auc(truth.codes, margins[:, 0], sample_weight=truth.weights)


FROM_MARGINS = {
    "neg_log_loss": neg_log_loss,
    "accuracy": share_correct,
    "neg_brier_score": neg_brier_score,
    "roc_auc": area_under_roc,
}


def scorer_of(scoring: Any) -> str | Callable[..., float]:
    """A name in `FROM_MARGINS`, or a function of a model, X and y."""
    is_metric = inspect.isfunction(scoring) and scoring.__module__.startswith(METRIC_MODULES)
    require(not is_metric, "scoring", scoring, "a function of a model, X and y; wrap a metric in make_scorer")
    if callable(scoring) or (isinstance(scoring, str) and scoring in FROM_MARGINS):
        return scoring
    expected = f"a function or one of {list(FROM_MARGINS)}; other names need scikit-learn"
    require(isinstance(scoring, str) and HAS_SKLEARN, "scoring", scoring, expected)
    from sklearn.metrics import get_scorer

    return get_scorer(scoring)


def metric_parameters(scorer: Any) -> Mapping[str, inspect.Parameter]:
    """Return the parameters of the metric behind a scikit-learn scorer. Any other function has none."""
    return inspect.signature(scorer._score_func).parameters if hasattr(scorer, "_score_func") else {}


def with_defaults(scorer: Any, **defaults: Any) -> Any:
    """Return a copy of a scikit-learn scorer that passes these to its metric, unless it has its own."""
    scorer = copy.copy(scorer)
    scorer._kwargs = defaults | scorer._kwargs
    return scorer


def with_positive_class(scorer: Any, classes: np.ndarray) -> Any:
    """Return the scorer with the second of two classes as positive, if its default, 1, is neither."""
    if len(classes) == 2 and "pos_label" in metric_parameters(scorer) and 1 not in classes.tolist():
        return with_defaults(scorer, pos_label=classes[-1])
    return scorer


def for_folds(scorer: Any, classes: np.ndarray) -> Any:
    """Return the scorer as scikit-learn's `LogisticRegressionCV` prepares it.

    A test fold may lack a class, so a metric that takes `labels` is told them all. The second of two is then
    the positive one.
    """
    parameters = metric_parameters(scorer)
    if "labels" not in parameters:
        return with_positive_class(scorer, classes)
    if len(classes) == 2 and "pos_label" in parameters:
        return with_defaults(scorer, labels=classes, pos_label=classes[-1])
    return with_defaults(scorer, labels=classes)


def with_score_weights(outcomes: Outcomes, sample_weight: Any, trials: Any) -> Outcomes:
    """Return the outcomes under the scorer's sample weights, which metadata routing can make other ones."""
    weights = check_weights(sample_weight, len(outcomes.labels))
    counts = check_weights(trials, len(outcomes.labels), "trials")
    if counts is not None:
        weights = counts if weights is None else counts * weights
    return outcomes._replace(weights=weights)


class HeldOutModel(LogisticRegression):
    """What a scorer is handed. Scorers know nothing of offsets, so it brings those of the rows along."""

    offset_: np.ndarray | None

    def _predict(self, X: Any, offset: Any, kind: int) -> np.ndarray:
        return super()._predict(X, self.offset_ if offset is None else offset, kind)


def held_out_model(C: float, l1_ratio: float, n_jobs: int | None, **fitted: Any) -> HeldOutModel:
    """Return a model for a scorer, with this penalty and these fitted attributes."""
    model = HeldOutModel(C=C, l1_ratio=l1_ratio, n_jobs=n_jobs)
    model._adopt(fitted)
    return model


@dataclass(frozen=True)
class FoldScorer:
    """Scores the models of any fold on its test rows."""

    scorer: str | Callable[..., float]  # as `scorer_of` returns it
    X: Any
    used: UsedColumns
    outcomes: Outcomes  # of all rows, with the weights that count in the score
    params: dict[str, Any]  # the scorer's keyword arguments, for all rows; `outcomes` overrides the weights

    def score_path(
        self,
        fold: Problem,
        test: np.ndarray,
        coefs: np.ndarray,
        intercepts: np.ndarray,
        Cs: np.ndarray,
        l1_ratio: float,
    ) -> list[float]:
        """Return the score of each model in `coefs`, which is Cs × outputs × features."""
        loss: Any = fold.loss
        truth = HeldOut.of(test, self.outcomes, loss.target.offsets)
        if isinstance(self.scorer, str):
            score = partial(FROM_MARGINS[self.scorer], truth=truth)
            found: list[float] = []
            for margins in path_margins(self.X, fold, truth, coefs, intercepts):
                found += map_tasks(
                    score, margins, SCORE_OPERATIONS * OPERATION * len(margins) * margins[0].size
                )
            return found

        scorer = for_folds(self.scorer, fold.classes)
        X = take_rows(self.X, truth.rows)
        y = fold.classes[truth.codes]
        params = take_metadata(self.params, truth.rows, len(self.outcomes.labels))
        if truth.weights is not None:
            params["sample_weight"] = truth.weights
        offsets = truth.offsets[:, 0] if truth.offsets is not None and loss.n_outputs == 1 else truth.offsets
        shared = {"classes_": fold.classes, "encoder_": fold.encoder, "offset_": offsets}
        n_jobs = self.used.settings.reading.n_jobs
        scores = []
        for C, coef, intercept in zip(Cs.tolist(), coefs, intercepts, strict=True):
            fitted = shared | {"coef_": self.used.widen(coef), "intercept_": intercept}
            scores.append(float(scorer(held_out_model(C, l1_ratio, n_jobs, **fitted), X, y, **params)))
        return scores


def path_margins(
    X: Any, fold: Problem, truth: HeldOut, coefs: np.ndarray, intercepts: np.ndarray
) -> Iterator[list[np.ndarray]]:
    """Yield each model's margins, as rows × outputs, in groups that share one read of the rows."""
    loss: Any = fold.loss
    whole, n_outputs = loss.design, coefs.shape[1]
    n_models = max(1, MARGINS_AT_ONCE // (max(len(truth.rows), loss.n_features) * n_outputs))
    for first in range(0, len(coefs), n_models):
        coef = coefs[first : first + n_models].reshape(-1, loss.n_features)
        intercept = intercepts[first : first + n_models].ravel()
        if fold.encoder and not fold.encoder.passes_through:  # only the encoder can score an unseen level
            scored = fold.encoder.transform_for_scoring(take_rows(X, truth.rows), coef, whole.n_jobs)
            margins = predict_rows(*scored, intercept, None, MARGINS, whole.n_jobs)
        else:
            entries = loss.n_entries * len(truth.rows) // whole.n_rows
            n_blocks = min(1 + entries // max(ENTRIES_AT_ONCE, coef.size), len(truth.rows))
            blocks = np.array_split(truth.rows, n_blocks)
            padded = np.column_stack([coef, np.zeros(len(coef))])
            intercept = intercept + coef @ loss.centre
            margins = np.vstack([whole.take(block, None).predict(padded, intercept) for block in blocks])
        by_model = np.hsplit(margins, margins.shape[1] // n_outputs)
        yield by_model if truth.offsets is None else [own + truth.offsets for own in by_model]

"""The estimator that chooses its penalty by cross-validation."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np

from fastlogreg.estimators.classifier import PREDICTED_WITH
from fastlogreg.estimators.diagnosis import warn_unless_converged
from fastlogreg.estimators.fitting import (
    centred,
    fitted_attributes,
    fitting,
    uncentred,
)
from fastlogreg.estimators.folds import splits, training_fold
from fastlogreg.estimators.path import at_Cs, check_Cs, check_storage, grid, path_settings, with_progress
from fastlogreg.estimators.scoring import FROM_MARGINS, HeldOut, call_scorer, score_path, scorer_of
from fastlogreg.estimators.settings import PENALTIES, Settings, require, require_flags, require_one_of
from fastlogreg.estimators.summarising import Summarising
from fastlogreg.frames.encoder import Encoder
from fastlogreg.inputs.arrays import check_length, check_weights
from fastlogreg.inputs.batch import check_batch
from fastlogreg.inputs.containers import refuse_dask
from fastlogreg.inputs.labels import encode_labels
from fastlogreg.inputs.outcomes import Outcomes
from fastlogreg.messages import warn
from fastlogreg.objective.penalised_loss import Objective
from fastlogreg.paths.continuation import Path
from fastlogreg.problem import Problem, make_problem
from fastlogreg.solvers.driver import solve
from fastlogreg.solvers.outcome import Result, Status
from fastlogreg.solvers.plan import Request


class Search(NamedTuple):
    """Arrays that begin with folds × l1_ratios × Cs."""

    scores: np.ndarray
    n_iter: np.ndarray
    paths: np.ndarray  # then outputs × (features + 1)
    converged: bool


class LogisticRegressionCV(Summarising):
    """Logistic regression with `C` and `l1_ratio` chosen by cross-validation.

    Parameters
    ----------
    Cs : int or array, default=10
        The values of C, or how many to spread over the range that matters for this data.
    l1_ratios : array, default=(0.0,)
        The values of `l1_ratio`.
    cv : int, splitter or iterable of (train, test) rows, default=None
        A number gives stratified folds, not shuffled. None means 5.
    scoring : str or callable, default=None
        Higher is better. None chooses by "neg_log_loss". That, "accuracy", "roc_auc" and "neg_brier_score"
        are built in; other names are scikit-learn's. A function is called as `scoring(model, X, y)`.
    one_standard_error : bool, default=False
        Take the smallest C whose mean score is within one standard error of the best.
    refit : bool, default=True
        Fit all rows with the chosen penalty. If False, average each fold's best model, and
        `solver_` is "average".
    penalty : {"auto", "l1", "l2", "elasticnet"}, default="auto"
        "l1" and "l2" override `l1_ratios`.
    use_legacy_attributes : False
        Accepted for scikit-learn's sake.
    fit_intercept, class_weight, solver, tol, max_iter, random_state, verbose, n_jobs
        As in `LogisticRegression`.
    penalty_factor, bounds, standardize, encoder, dual, intercept_scaling
        As in `LogisticRegression`. Scales and encodings are learned from each fold's training rows.

    Attributes
    ----------
    C_, l1_ratio_ : float
    Cs_, l1_ratios_ : arrays
    scores_, n_iter_ : arrays of shape (n_folds, n_l1_ratios, n_Cs)
    coefs_paths_ : array of shape (n_folds, n_l1_ratios, n_Cs, len(coef_), n_coefficients + fit_intercept)
    converged_ : bool
        Whether every fit converged.
    coef_, intercept_, classes_, coef_names_, encoder_, feature_names_in_, n_features_in_, n_passes_
        As in `LogisticRegression`.
    """

    def __init__(
        self,
        *,
        Cs: Any = 10,
        l1_ratios: Any = (0.0,),
        cv: Any = None,
        scoring: Any = None,
        one_standard_error: bool = False,
        refit: bool = True,
        penalty: str = "auto",
        fit_intercept: bool = True,
        class_weight: Any = None,
        solver: str = "auto",
        tol: float = 1e-4,
        max_iter: int = 100,
        random_state: Any = None,
        verbose: int = 0,
        n_jobs: int | None = None,
        penalty_factor: Any = None,
        bounds: Any = None,
        standardize: bool = False,
        encoder: Encoder | None = None,
        dual: bool = False,
        intercept_scaling: float = 1,
        use_legacy_attributes: bool = False,
    ) -> None:
        self.Cs = Cs
        self.l1_ratios = l1_ratios
        self.cv = cv
        self.scoring = scoring
        self.one_standard_error = one_standard_error
        self.refit = refit
        self.penalty = penalty
        self.fit_intercept = fit_intercept
        self.class_weight = class_weight
        self.solver = solver
        self.tol = tol
        self.max_iter = max_iter
        self.random_state = random_state
        self.verbose = verbose
        self.n_jobs = n_jobs
        self.penalty_factor = penalty_factor
        self.bounds = bounds
        self.standardize = standardize
        self.encoder = encoder
        self.dual = dual
        self.intercept_scaling = intercept_scaling
        self.use_legacy_attributes = use_legacy_attributes

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        offset: Any = None,
        trials: Any = None,
        groups: Any = None,
    ) -> Self:
        """Choose the penalty and fit. If an input is refused, the model stays as it was.

        Parameters
        ----------
        X, y, sample_weight, offset, trials
            As in `LogisticRegression.fit`. `sample_weight` weights the scores too; `class_weight` does not.
        groups : array of shape (n_samples,), default=None
            Passed to a splitter such as scikit-learn's `GroupKFold`.
        """
        require_flags(self, "refit", "one_standard_error", "use_legacy_attributes")
        require(not self.use_legacy_attributes, "use_legacy_attributes", True, "False")
        Cs, ratios = check_Cs(self.Cs), self._l1_ratios()
        scorer = scorer_of("neg_log_loss" if self.scoring is None else self.scoring)
        settings = path_settings(self, Cs, ratios[0])
        refuse_dask(X, "LogisticRegressionCV", "Choose C on a sample of the rows.")
        batch = check_batch(X, y, sample_weight, offset, trials, groups)
        problem = make_problem(batch, settings.reading)
        loss = problem.loss
        outcomes = batch.outcomes
        with fitting(loss) as history:
            Cs = grid(Cs, problem, settings, ratios)
            search = self._search(X, problem, outcomes, groups, settings, scorer, Cs, ratios)
            folds = np.arange(len(search.scores))
            at_ratio, at_C = self._choose(search.scores, Cs)
            mean = search.paths[folds, at_ratio, at_C].mean(axis=0)
            settings = replace(settings, C=float(Cs[at_C].mean()), l1_ratio=float(ratios[at_ratio].mean()))
            coef = centred(loss, mean[:, :-1], mean[:, -1])
            objective = Objective.of(loss, settings.penalty(problem))
            if self.refit:
                result = solve(objective, coef, settings.stop, Request(settings.solver), history)
            else:
                result = Result(coef, objective.evaluate(coef).value, Status.ESTIMATED, "average")
                history.record([result.value])
        attributes = fitted_attributes(problem, result, history)
        attributes |= {
            "C_": settings.C,
            "l1_ratio_": settings.l1_ratio,
            "Cs_": Cs,
            "l1_ratios_": ratios,
            "scores_": search.scores,
            "n_iter_": search.n_iter,
            "coefs_paths_": search.paths if self.fit_intercept else search.paths[..., :-1],
            "converged_": search.converged and not result.has_failed,
        }
        self._adopt(attributes)
        warn_unless_converged(problem, result, self.max_iter)
        return self

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, offset: Any = None) -> float:
        """The score that `scoring` names; the accuracy if that is None."""
        if self.scoring is None:
            return super().score(X, y, sample_weight, offset=offset)
        refuse_dask(X, "A score other than the accuracy", "Compute the predictions, and score those.")
        self._check_fitted()
        check_batch(X, y, sample_weight, offset, classes=np.asarray(self.classes_))
        if not isinstance(scorer := scorer_of(self.scoring), str):
            fitted = {name: getattr(self, name) for name in ("coef_", "intercept_", *PREDICTED_WITH)}
            return call_scorer(scorer, X, y, sample_weight, self.n_jobs, offset_=offset, **fitted)
        margins = self.decision_function(X, offset=offset)
        (labels, codes), known = encode_labels(y), np.asarray(self.classes_).tolist()
        check_length(codes, len(margins), "y")
        if unknown := [label for label in labels.tolist() if label not in known]:
            raise ValueError(f"y has the labels {unknown}, but the model's classes are {known}.")
        codes = np.array([known.index(label) for label in labels.tolist()])[codes]
        truth = HeldOut(np.arange(len(codes)), codes, check_weights(sample_weight, len(codes)), None)
        return FROM_MARGINS[scorer](margins.reshape(len(codes), -1), truth)

    def _settings(self) -> Settings:
        return Settings.of(self, self.C_, self.l1_ratio_)

    def _l1_ratios(self) -> np.ndarray:
        require_one_of(PENALTIES, "penalty", self.penalty)
        unset = self.l1_ratios is None and self.penalty != "elasticnet"
        ratios = np.asarray((0.0,) if unset else self.l1_ratios)
        numbers = ratios.ndim == 1 and ratios.size and ratios.dtype.kind in "iuf"
        valid = numbers and ((ratios >= 0) & (ratios <= 1)).all()
        require(valid, "l1_ratios", self.l1_ratios, "a list of numbers from 0 to 1")
        if self.penalty not in ("l1", "l2"):
            return ratios.astype(np.float64)
        fixed = np.array([float(self.penalty == "l1")])
        if ratios.any() and (ratios != fixed).any():
            warn(f"l1_ratios is only used when penalty is 'elasticnet' or 'auto'. Got {self.penalty!r}.")
        return fixed

    def _search(
        self,
        X: Any,
        problem: Problem,
        outcomes: Outcomes,
        groups: Any,
        settings: Settings,
        scorer: str | Callable[..., float],
        Cs: np.ndarray,
        ratios: np.ndarray,
    ) -> Search:
        whole: Any = problem.loss
        shape, rising = (len(ratios), len(Cs)), np.argsort(Cs, kind="stable")
        scores, n_iter, paths, failed_Cs, failure = [], [], [], [], None
        guides: dict[int, np.ndarray] = {}
        for number, (counts, test) in enumerate(splits(self.cv, X, outcomes, groups)):
            check_storage(max(number + 1, 2) * len(ratios) * len(Cs) * whole.n_coefficients)
            fold = training_fold(X, problem, settings, counts, outcomes.weights)
            loss, truth = fold.problem.loss, HeldOut.of(test, outcomes, whole.target.offsets)
            scores.append(np.empty(shape))
            n_iter.append(np.empty(shape, np.int32))
            paths.append(np.zeros((*shape, whole.n_outputs, whole.n_features + 1)))
            for r, ratio in enumerate(ratios):
                unit = replace(fold.settings, l1_ratio=ratio).penalty(fold.problem)
                # Under L1 the folds differ in which coefficients are zero, so one is a poor guide to another.
                guide = guides.get(r) if fold.problem.encoder is problem.encoder and not ratio else None
                stages = Path(loss, unit, settings.stop, Request(settings.solver)).follow(Cs[rising], guide)
                found = np.empty((len(Cs), loss.n_outputs, loss.n_features + 1))
                coefs, intercepts = np.empty_like(found[..., :-1]), np.empty_like(found[..., -1])
                for k, stage in enumerate(with_progress(stages, len(Cs), self.verbose, f"fold {number}")):
                    i, found[k] = rising[k], stage.result.coef
                    (coefs[i], intercepts[i]), n_iter[-1][r, i] = (
                        uncentred(loss, found[k]),
                        stage.n_iterations,
                    )
                    if stage.result.has_failed:
                        failed_Cs.append(Cs[i])
                        failure = fold.problem, stage.result
                guides[r] = found
                scores[-1][r] = score_path(scorer, X, fold.problem, truth, coefs, intercepts, self.n_jobs)
                paths[-1][r][..., :-1][..., fold.shared] = coefs[..., fold.own]
                paths[-1][r][..., -1] = intercepts
        require(scores, "cv", self.cv, "a source of at least one fold (a generator can be used only once)")
        if failure:
            warn_unless_converged(*failure, self.max_iter, f" in a fold{at_Cs(failed_Cs)}")
        return Search(np.array(scores), np.array(n_iter), np.array(paths), not failure)

    def _choose(self, scores: np.ndarray, Cs: np.ndarray) -> tuple[Any, Any]:
        """Positions among the l1_ratios and the Cs: one pair for all folds, or one for each."""
        means = scores.mean(axis=0)
        if np.isnan(means).all():
            raise ValueError("Every mean score is NaN. Check that `scoring` is defined on every fold.")
        if not self.refit and not self.one_standard_error:
            return np.unravel_index(np.nanargmax(scores.reshape(len(scores), -1), axis=1), means.shape)
        at_ratio, at_C = np.unravel_index(np.nanargmax(means), means.shape)
        if self.one_standard_error:
            error = scores[:, at_ratio, at_C].std() / np.sqrt(max(1, len(scores) - 1))
            close = np.flatnonzero(means[at_ratio] >= means[at_ratio, at_C] - error)
            at_C = close[Cs[close].argmin()]
        return at_ratio, at_C

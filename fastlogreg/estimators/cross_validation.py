"""The estimator that chooses its penalty by cross-validation."""

from dataclasses import replace
from typing import Any, Self

import numpy as np

from fastlogreg.caching import cached_property
from fastlogreg.estimators.averaging import average_models, informative_folds
from fastlogreg.estimators.classifier import is_learned
from fastlogreg.estimators.diagnosis import warn_of_one_class, warn_unless_converged
from fastlogreg.estimators.fitting import centred, fitted_attributes, fitting
from fastlogreg.estimators.folds import splits
from fastlogreg.estimators.path import alphas_of, at_Cs, check_storage, grid, path_settings, resolve_Cs
from fastlogreg.estimators.routing import route, router_of
from fastlogreg.estimators.scoring import (
    FROM_MARGINS,
    FoldScorer,
    HeldOut,
    held_out_model,
    scorer_of,
    with_positive_class,
    with_score_weights,
)
from fastlogreg.estimators.search import Fits, Search
from fastlogreg.estimators.settings import (
    PENALTIES,
    Settings,
    reciprocal,
    require,
    require_flags,
    require_one_of,
)
from fastlogreg.estimators.summarising import Summarising
from fastlogreg.estimators.used_columns import UsedColumns
from fastlogreg.frames.encoder import Encoder
from fastlogreg.inputs.arrays import check_weights
from fastlogreg.inputs.batch import check_batch
from fastlogreg.inputs.classes import is_one_class
from fastlogreg.inputs.containers import refuse_dask
from fastlogreg.inputs.outcomes import weighted_outcomes
from fastlogreg.kernels.tasks import using_threads
from fastlogreg.messages import listing, warn
from fastlogreg.objective.penalised_loss import Objective
from fastlogreg.objective.vectors import scatter
from fastlogreg.paths.grid import count_harmless_columns
from fastlogreg.pickling import public
from fastlogreg.problem import make_problem
from fastlogreg.solvers.driver import solve
from fastlogreg.solvers.outcome import History, Result, Status
from fastlogreg.solvers.plan import Request

DEFAULT_CS = 10


@public
class LogisticRegressionCV(Summarising):
    """Logistic regression with `C` and `l1_ratio` chosen by cross-validation.

    Parameters
    ----------
    Cs : int or array, default=10
        The values of C, or how many to spread over the range that matters for this data. Such a grid
        grows while the best value lies at its weak end.
    alphas : int or array, default=None
        In place of `Cs`: the values of 1 / C, or how many.
    l1_ratios : array, default=(0.0,)
        The values of `l1_ratio`.
    cv : int, splitter or iterable of (train, test) rows, default=None
        A number gives stratified folds, shuffled by `random_state`. None means 5.
    scoring : str or callable, default=None
        Higher is better. None chooses by the log-loss, with class weights counted. "neg_log_loss",
        "accuracy", "roc_auc" and "neg_brier_score" are built in; other names are scikit-learn's. A function
        is called as `scoring(model, X, y)`.
    one_standard_error : bool, default=False
        Take the smallest C whose mean score is within one standard error of the best.
    refit : bool, default=True
        Fit all rows with the chosen penalty. If False, average each fold's best model, and
        `solver_` is "average".
    penalty : {"auto", "l1", "l2", "elasticnet"}, default="auto"
        "l1" and "l2" override `l1_ratios`.
    use_legacy_attributes : False
        Accepted for scikit-learn's sake.
    random_state : int or RandomState, default=None
        Seeds the folds, and the shuffles of "sgd". None is a fixed seed, so fits are repeatable.
    fit_intercept, class_weight, solver, tol, max_iter, verbose, n_jobs
        As in `LogisticRegression`.
    penalty_factor, bounds, standardize, encoder, dual, intercept_scaling
        As in `LogisticRegression`. Scales and encodings are learned from each fold's training rows.

    Attributes
    ----------
    C_, alpha_, l1_ratio_ : float
        `alpha_` is 1 / `C_`.
    Cs_, alphas_, l1_ratios_ : arrays
    scores_, n_iter_ : arrays of shape (n_folds, n_l1_ratios, n_Cs)
    coefs_paths_ : array of shape (n_folds, n_l1_ratios, n_Cs, len(coef_), n_coefficients + fit_intercept)
    used_columns_, used_coefs_paths_ : arrays
        Only if most columns of a wide sparse X are empty: the others, and `coefs_paths_` for those alone.
    converged_ : bool
        Whether every fit converged.
    coef_, intercept_, classes_, coef_names_, encoder_, feature_names_in_, n_features_in_, n_passes_
        As in `LogisticRegression`.
    """

    # Under metadata routing, it is the splitter that asks for groups.
    __metadata_request__fit = {"groups": False}
    alphas: Any = None  # a default on the class, since pickles of 0.2.0 lack it

    def __init__(
        self,
        *,
        Cs: Any = DEFAULT_CS,
        alphas: Any = None,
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
        self.alphas = alphas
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
        **params: Any,
    ) -> Self:
        """Choose the penalty and fit. If an input is refused, the model stays as it was.

        Parameters
        ----------
        X, y, sample_weight, offset, trials
            As in `LogisticRegression.fit`. `sample_weight` weights the scores too.
        groups : array of shape (n_samples,), default=None
            Passed to a splitter such as scikit-learn's `GroupKFold`.
        **params
            For the splitter and the scorer, if scikit-learn's metadata routing is on.
        """
        require_flags(self, "refit", "one_standard_error", "use_legacy_attributes")
        require(not self.use_legacy_attributes, "use_legacy_attributes", True, "False")
        Cs = resolve_Cs(self.Cs, self.alphas, DEFAULT_CS)
        ratios = self._l1_ratios()
        scorer = scorer_of("neg_log_loss" if self.scoring is None else self.scoring)
        settings = path_settings(self, Cs, ratios[0])
        routed = route(self, "fit", params, sample_weight, groups)
        refuse_dask(X, "LogisticRegressionCV", "Choose C on a sample of the rows.")
        with using_threads(settings.reading.n_jobs):
            batch = check_batch(X, y, sample_weight, offset, trials, groups)
            whole = make_problem(batch, settings.reading)
        outcomes = batch.outcomes

        if self.scoring is None:
            scored = weighted_outcomes(outcomes, self.class_weight)
        else:
            scored = with_score_weights(outcomes, routed.scorer.get("sample_weight"), trials)
        folds = splits(self, X, outcomes, scored.weights, routed.splitter)
        used = UsedColumns.of(whole, settings)
        fold_scorer = FoldScorer(scorer, X, used, scored, routed.scorer)
        search = Search(used, outcomes.weights, folds, fold_scorer, ratios, self.verbose)
        with fitting(used.problem.loss) as history:
            n_harmless = count_harmless_columns(used.problem.loss)
            fits = search.run(grid(Cs, used.problem, used.settings, ratios, n_harmless))
            if isinstance(Cs, int):
                search.grow(fits)
            self._warn_of_folds(fits, used)
            chosen, alpha, result = self._final_fit(fits, used, ratios, history)

        attributes = fitted_attributes(used.problem, result, history)
        attributes |= {
            "C_": chosen.C,
            "alpha_": alpha,
            "l1_ratio_": chosen.l1_ratio,
            "Cs_": fits.Cs,
            "alphas_": alphas_of(fits.Cs, self.alphas),
            "l1_ratios_": ratios,
            "scores_": fits.scores,
            "n_iter_": fits.n_iter,
            "converged_": not (fits.last_failure or result.has_failed),
        }
        paths = fits.paths if self.fit_intercept else fits.paths[..., :-1]
        if used.columns is None:
            attributes["coefs_paths_"] = paths
        else:
            attributes |= {
                "coef_": used.widen(attributes["coef_"]),
                "n_features_in_": whole.loss.n_features,
                "used_columns_": used.columns,
                "used_coefs_paths_": paths,
            }
        self._adopt(attributes)
        warn_of_one_class(whole)
        used.warn_unless_converged(result, self.max_iter)
        return self

    @cached_property
    def alpha_(self) -> float:
        """`fit` sets this. A model that version 0.2.0 stored has only `C_`."""
        self._check_fitted()
        return float(reciprocal(self.C_))

    @cached_property
    def alphas_(self) -> np.ndarray:
        """`fit` sets this. A model that version 0.2.0 stored has only `Cs_`."""
        self._check_fitted()
        return reciprocal(self.Cs_)

    @cached_property
    def coefs_paths_(self) -> np.ndarray:
        """`fit` sets this, unless it dropped empty columns. Then it is filled out when it is first read."""
        if not hasattr(self, "used_coefs_paths_"):
            raise self._not_fitted()
        paths = self.used_coefs_paths_
        positions = self.used_columns_
        width = self.n_features_in_
        if paths.shape[-1] > len(positions):  # the intercept
            positions = np.append(positions, width)
            width += 1
        check_storage(paths[..., 0].size * width, "Read `used_coefs_paths_` and `used_columns_` instead.")
        return scatter(paths, positions, width)

    def get_metadata_routing(self) -> Any:
        """Return scikit-learn's `MetadataRouter`, with the requests of the splitter and the scorer."""
        return router_of(self)

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, offset: Any = None, **params: Any) -> float:
        """Return the score that `scoring` names, or the accuracy if that is None.

        `params` are for the scorer, if scikit-learn's metadata routing is on.
        """
        routed = route(self, "score", params, sample_weight)
        if self.scoring is None:
            return super().score(X, y, sample_weight, offset=offset)
        refuse_dask(X, "A score other than the accuracy", "Compute the predictions, and score those.")
        self._check_fitted()
        outcomes = check_batch(X, y, sample_weight, offset, classes=np.asarray(self.classes_)).outcomes
        if not (len(outcomes.labels) if outcomes.weights is None else outcomes.weights.any()):
            raise ValueError("X is empty, or the sample weights are all zero.")
        if "sample_weight" in routed.scorer:
            routed.scorer["sample_weight"] = check_weights(
                routed.scorer["sample_weight"], len(outcomes.labels)
            )
        if not isinstance(scorer := scorer_of(self.scoring), str):
            fitted = {name: value for name, value in vars(self).items() if is_learned(name)}
            model = held_out_model(self.C_, self.l1_ratio_, self.n_jobs, offset_=offset, **fitted)
            return float(with_positive_class(scorer, self.classes_)(model, X, y, **routed.scorer))
        margins = self.decision_function(X, offset=offset)
        truth = HeldOut(np.arange(len(margins)), outcomes.labels, outcomes.weights, None)
        return FROM_MARGINS[scorer](margins.reshape(len(margins), -1), truth)

    def _settings(self) -> Settings:
        return Settings.of(self, self.C_, self.l1_ratio_)

    def _l1_ratios(self) -> np.ndarray:
        if isinstance(self.penalty, str) and self.penalty == "firth":
            raise ValueError(
                "penalty='firth' has no strength to tune. Use LogisticRegression(penalty='firth')."
            )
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

    def _warn_of_folds(self, fits: Fits, used: UsedColumns) -> None:
        """Warn of the folds' fits that failed, and of classes that an averaged model cannot predict."""
        if fits.last_failure:
            problem, result = fits.last_failure
            where = f" in a fold{at_Cs(fits.failed_Cs)}"
            if used.columns is None:  # the fold may have columns of its own
                warn_unless_converged(problem, result, self.max_iter, where)
            else:
                used.warn_unless_converged(result, self.max_iter, where)
        is_learned_in_a_fold = fits.has_class[fits.has_class.sum(axis=1) >= 2].any(axis=0)
        totals = used.problem.loss.class_totals
        is_lost = (totals > 0) & ~is_learned_in_a_fold
        if not self.refit and is_lost.any() and not is_one_class(totals):
            warn(
                f"No fold learned to tell the classes [{listing(used.problem.classes[is_lost].tolist())}] "
                "from others, so the average of the folds cannot. Use refit=True, or other folds."
            )

    def _final_fit(
        self, fits: Fits, used: UsedColumns, ratios: np.ndarray, history: History
    ) -> tuple[Settings, float, Result]:
        """Return the chosen settings and alpha, and the folds' average or the fit that starts from it."""
        loss = used.problem.loss
        folds = informative_folds(fits.has_class)
        ratio_index, C_index = self._choose(fits, folds)
        C, alpha = self._C_and_alpha(fits.Cs, C_index)
        settings = replace(used.settings, C=C, l1_ratio=float(ratios[ratio_index].mean()))
        objective = Objective.of(loss, settings.penalty(used.problem))
        mean = average_models(fits.paths[folds, ratio_index, C_index], fits.has_class[folds])
        coef = objective.penalty.clip(centred(loss, mean[:, :-1], mean[:, -1]))
        if self.refit:
            return settings, alpha, solve(objective, coef, settings.stop, Request(settings.solver), history)
        result = Result(coef, objective.evaluate(coef).value, Status.ESTIMATED, "average")
        history.record([result.value])
        return settings, alpha, result

    def _C_and_alpha(self, Cs: np.ndarray, index: Any) -> tuple[float, float]:
        """Return both at one position of the grid. Of one for each fold, average the kind that was given."""
        C = float(Cs[index].mean())
        alpha = float(alphas_of(Cs, self.alphas)[index].mean())
        if np.ndim(index) == 0:
            return C, alpha
        if self.alphas is None:
            return C, float(reciprocal(C))
        return float(reciprocal(alpha)), alpha

    def _choose(self, fits: Fits, folds: np.ndarray) -> tuple[Any, Any]:
        """Return positions among the l1_ratios and the Cs: one pair for all, or one for each of `folds`."""
        ratio_index, C_index = fits.best()
        if self.one_standard_error:
            scores = fits.scores[:, ratio_index]
            means = scores.mean(axis=0)
            error = scores[:, C_index].std() / np.sqrt(max(1, len(scores) - 1))
            close = np.append(
                np.flatnonzero(means >= means[C_index] - error), C_index
            )  # the error can be NaN
            return ratio_index, close[fits.Cs[close].argmin()]
        if self.refit:
            return ratio_index, C_index
        return np.divmod(np.nanargmax(fits.scores[folds].reshape(len(folds), -1), axis=1), len(fits.Cs))

"""The main estimator."""

from collections.abc import Callable, Iterable
from typing import Any, Self

import numpy as np

from fastlogreg.estimators.diagnosis import warn_of_one_class, warn_unless_converged
from fastlogreg.estimators.firth_support import refuse_firth_in_parts, solve_model
from fastlogreg.estimators.fitting import centred, fitted_attributes, fitting
from fastlogreg.estimators.incremental import OnlineClassifier, stream_start
from fastlogreg.estimators.settings import DEFAULT_C, Settings, require, resolve_penalty
from fastlogreg.estimators.summarising import Summarising
from fastlogreg.frames.encoder import Encoder
from fastlogreg.inputs.containers import is_dask
from fastlogreg.objective.penalised_loss import Objective
from fastlogreg.out_of_core.first_pass import read_batches
from fastlogreg.out_of_core.sources import read_source
from fastlogreg.pickling import public
from fastlogreg.problem import Problem


@public
class LogisticRegression(Summarising, OnlineClassifier):
    """Binary or multinomial logistic regression that reaches the optimum, or warns.

    It minimises the weighted sum of the rows' log-losses plus
    ``(l1_ratio * |W|_1 + (1 - l1_ratio) / 2 * |W|^2) / C``. The intercept is never penalised.

    Parameters
    ----------
    penalty : {"auto", "l1", "l2", "elasticnet", "firth", None}, default="auto"
        "auto" follows `l1_ratio`, and the others override it. None also overrides `C` and `alpha`.
        "firth" maximises log-likelihood + log det(Fisher information) / 2, for two classes in memory.
    C : float, default=1.0
        The inverse of the penalty's strength; `np.inf` means no penalty.
    alpha : float, default=None
        The penalty's strength, 1 / C; 0 means no penalty. If it is given, `C` must stay at its default.
    l1_ratio : float, default=0.0
        From 0 for L2 to 1 for L1.
    fit_intercept : bool, default=True
    class_weight : dict or "balanced", default=None
        Multiplies the rows' weights. "balanced" gives every class the same total weight.
    solver : {"auto", "cd", "newton", "sgd"}, default="auto"
        All reach the same optimum. scikit-learn's solver names mean "auto".
    tol : float, default=1e-4
        The objective ends within `tol / 100`, relative, of its optimum.
    max_iter : int, default=100
        The most iterations: Newton steps, epochs of "sgd", or groups of epochs on sparse data.
    warm_start : bool, default=False
        Start from the current `coef_` and `intercept_`, if they suit the data's classes and columns.
    random_state : int or RandomState, default=None
        Seeds the shuffles of "sgd". None is a fixed seed, so fits are repeatable.
    verbose : int, default=0
        Above 0, show a progress bar.
    n_jobs : int, default=None
        Threads. -1 means every core that this process may use, and None as many as the host's limits allow.
    penalty_factor : array or dict, default=None
        Multiplies each column's penalty; 0 leaves it free. A dict goes by column or coefficient name.
    bounds : (lower, upper) or dict of such pairs, default=None
        Limits on the coefficients: each side is None, a number, or one value for each column.
    standardize : bool, default=False
        Penalise as if numeric columns had unit variance. `coef_` stays in the data's units.
    batch_size, learning_rate : "auto" or a number, default="auto"
        For "sgd" and `partial_fit`.
    half_life : float, default=None
        For `partial_fit`: a row counts half as much once rows of this total weight have followed it.
    encoder : Encoder, default=None
        Changes how a data frame's columns are read.
    dual, intercept_scaling
        Accepted for scikit-learn's sake, without effect.

    Attributes
    ----------
    coef_ : float64 array of shape (1, n_coefficients), or (n_classes, n_coefficients) with more than two
    intercept_ : float64 array of shape (1,) or (n_classes,)
    classes_, coef_names_, feature_names_in_, n_features_in_, n_iter_
    encoder_ : Encoder or None
        Learned, if X was a data frame.
    needs_offset_ : bool
        Whether the model was fitted with an offset.
    weight_seen_ : float
        The total weight of the rows learned, by `fit` and any `partial_fit` since.
    converged_ : bool
    solver_ : str
        The solver that ran.
    n_passes_ : float
        How many times the fit read X. Reading a part of it counts as a fraction.
    history_ : dict of arrays
        "objective", "passes" and "seconds", at the start and after each iteration.
    """

    def __init__(
        self,
        penalty: str | None = "auto",
        *,
        C: float = DEFAULT_C,
        alpha: float | None = None,
        l1_ratio: float | None = 0.0,
        fit_intercept: bool = True,
        class_weight: Any = None,
        solver: str = "auto",
        tol: float = 1e-4,
        max_iter: int = 100,
        warm_start: bool = False,
        random_state: Any = None,
        verbose: int = 0,
        n_jobs: int | None = None,
        penalty_factor: Any = None,
        bounds: Any = None,
        standardize: bool = False,
        batch_size: int | str = "auto",
        learning_rate: float | str = "auto",
        half_life: float | None = None,
        encoder: Encoder | None = None,
        dual: bool = False,
        intercept_scaling: float = 1,
    ) -> None:
        self.penalty = penalty
        self.C = C
        self.alpha = alpha
        self.l1_ratio = l1_ratio
        self.fit_intercept = fit_intercept
        self.class_weight = class_weight
        self.solver = solver
        self.tol = tol
        self.max_iter = max_iter
        self.warm_start = warm_start
        self.random_state = random_state
        self.verbose = verbose
        self.n_jobs = n_jobs
        self.penalty_factor = penalty_factor
        self.bounds = bounds
        self.standardize = standardize
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.half_life = half_life
        self.encoder = encoder
        self.dual = dual
        self.intercept_scaling = intercept_scaling

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, *, offset: Any = None, trials: Any = None
    ) -> Self:
        """Fit the model. If an input is refused, the model stays as it was.

        Parameters
        ----------
        X : array, sparse matrix, data frame or Dask collection of shape (n_samples, n_features)
        y : array of shape (n_samples,)
            Labels of any type, or counts of successes if `trials` is given.
        sample_weight : array of shape (n_samples,), default=None
        offset : array of shape (n_samples,), or (n_samples, n_classes) with more than two classes
            Added to each row's score, with a coefficient fixed at 1.
        trials : array of shape (n_samples,), default=None
            The number of attempts behind each count in `y`. With 1, `y` may hold fractions or soft labels.
        """
        settings = self._settings()
        if is_dask(X):
            self._check_out_of_core(settings, "Dask")
        return self._fit(read_source(X, y, settings.reading, sample_weight, offset, trials), settings)

    def fit_batches(self, make_batches: Callable[[], Iterable[Any]]) -> Self:
        """Fit to data that does not fit in memory, with the same result as `fit` on all of it.

        Parameters
        ----------
        make_batches : callable
            Called once for each pass. Each call must yield the same rows, in any order and batches, as
            `(X, y)` or `(X, y, keywords)`, where the dict may hold `sample_weight`, `offset` and `trials`.
        """
        settings = self._settings()
        self._check_out_of_core(settings, "fit_batches")
        return self._fit(read_batches(make_batches, settings.reading), settings)

    def _check_out_of_core(self, settings: Settings, source: str) -> None:
        """Refuse what needs the rows in memory before a first pass over them, which may take hours."""
        refuse_firth_in_parts(settings, source)
        require(
            self.solver != "sgd", "solver", self.solver, "'auto', 'newton' or 'cd' for rows not in memory"
        )

    def _settings(self) -> Settings:
        return Settings.of(self, *resolve_penalty(self.penalty, self.C, self.l1_ratio, self.alpha))

    def _fit(self, problem: Problem, settings: Settings) -> Self:
        with fitting(problem.loss, self.verbose) as history:
            objective = Objective.of(problem.loss, settings.penalty(problem))
            result = solve_model(objective, self._warm_start(problem), settings, history)
            left_for_stream = stream_start(problem.loss, settings)
            self._adopt(fitted_attributes(problem, result, history) | left_for_stream)
        warn_of_one_class(problem)
        warn_unless_converged(problem, result, self.max_iter, is_firth=settings.is_firth)
        return self

    def _warm_start(self, problem: Problem) -> np.ndarray | None:
        """The current coefficients, matched to the problem's columns by name; None if they do not suit it."""
        if not (self.warm_start and hasattr(self, "coef_")):
            return None
        (coef, intercept), loss = self._coefficients(), problem.loss
        encoder = getattr(self, "encoder_", None)
        if encoder and problem.encoder and len(encoder.source_) == coef.shape[1]:
            known = {key: j for j, key in enumerate(encoder.output_keys())}
            positions = [known.get(key, -1) for key in problem.encoder.output_keys()]
            coef = np.pad(coef, ((0, 0), (0, 1)))[:, positions]  # a new column starts at zero
        same_classes = np.array_equal(getattr(self, "classes_", problem.classes), problem.classes)
        if not same_classes or coef.shape != (loss.n_outputs, loss.n_features):
            return None
        start = centred(loss, coef, intercept)
        return start if np.isfinite(start).all() else None

"""The regularization path."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fastlogreg.caching import cached_property
from fastlogreg.deferred import sp
from fastlogreg.estimators.fitting import fitting, uncentred
from fastlogreg.estimators.logistic import LogisticRegression
from fastlogreg.estimators.settings import (
    Settings,
    coefficient_names,
    is_whole,
    reciprocal,
    refuse_both,
    require,
    resolve_penalty,
)
from fastlogreg.estimators.used_columns import UsedColumns
from fastlogreg.inference.likelihood import saturated_loss
from fastlogreg.inputs.classes import require_two_classes
from fastlogreg.out_of_core.sources import read_source
from fastlogreg.paths.continuation import Path, Stage
from fastlogreg.paths.grid import spread, useful_ranges
from fastlogreg.paths.side_by_side import follow_side_by_side, side_by_side_threads
from fastlogreg.problem import LARGEST_TABLE, Problem
from fastlogreg.solvers.outcome import Result, Status
from fastlogreg.solvers.plan import Request

# A larger count is a slip, such as a value of C given as the number of them.
MOST_CS = 100_000
DEFAULT_PATH_CS = 100


@dataclass(frozen=True, eq=False)
class RegularizationPath:
    """The fits at each value of C.

    Attributes
    ----------
    Cs, alphas : arrays of shape (n_Cs,)
        Each alpha is 1 / C.
    coefs : array of shape (n_Cs, n_coefficients)
        Sparse (CSR) if there is an L1 penalty, or if most columns of a wide sparse X are empty.
        With more than two classes, a row holds each class's coefficients in turn.
    intercepts : array of shape (n_Cs,), or (n_Cs, n_classes) with more than two classes
    n_nonzero, deviance, converged : arrays of shape (n_Cs,)
    coef_names, classes : arrays
    n_passes : float
        How many times the whole path read X. Reading a part of it counts as a fraction.
    """

    Cs: np.ndarray
    alphas: np.ndarray
    coefs: Any
    intercepts: np.ndarray
    n_nonzero: np.ndarray
    deviance: np.ndarray
    converged: np.ndarray
    classes: np.ndarray
    n_passes: float
    _make_names: Callable[[], np.ndarray] = field(repr=False)

    @cached_property
    def coef_names(self) -> np.ndarray:
        """The names are made when first read, since millions of them take longer than the fits."""
        return self._make_names()


class PathPoint(NamedTuple):
    """Holds what a `RegularizationPath` keeps of one fit."""

    coef: Any  # flat, or as `nonzeros` returns it
    intercept: Any
    loss_value: float
    failure: Result | None  # the result, unless it converged


def regularization_path(
    X: Any,
    y: Any,
    l1_ratio: float = 1.0,
    Cs: Any = DEFAULT_PATH_CS,
    *,
    alphas: Any = None,
    sample_weight: Any = None,
    offset: Any = None,
    trials: Any = None,
    **params: Any,
) -> RegularizationPath:
    """Fit at many values of C, each as exactly as `LogisticRegression` does.

    Parameters
    ----------
    X, y, sample_weight, offset, trials
        As in `LogisticRegression.fit`.
    l1_ratio : float, default=1.0
        From 0 for L2 to 1 for L1.
    Cs : int or array, default=100
        The values of C, or how many to spread over the range that matters for this data. With an L1
        penalty that range starts where the first coefficient enters.
    alphas : int or array, default=None
        In place of `Cs`: the values of 1 / C, or how many.
    **params
        Other parameters of `LogisticRegression`, such as `standardize`, `bounds` or `tol`.
    """
    if clashing := sorted(params.keys() & {"C", "alpha", "penalty", "warm_start"}):
        raise ValueError(
            f"regularization_path takes no {clashing}: its penalty is set by Cs or alphas, and l1_ratio."
        )
    model = LogisticRegression(**params)
    Cs = resolve_Cs(Cs, alphas, DEFAULT_PATH_CS)
    settings = path_settings(model, Cs, resolve_penalty("auto", 1.0, l1_ratio)[1])
    used = UsedColumns.of(read_source(X, y, settings.reading, sample_weight, offset, trials), settings)
    problem = used.problem
    settings = used.settings
    loss = problem.loss
    require_two_classes(problem.classes, loss.class_totals)
    sparse = settings.l1_ratio > 0 or used.columns is not None
    with fitting(loss) as history:
        Cs = grid(Cs, problem, settings, [settings.l1_ratio])
        check_storage(0 if settings.l1_ratio else len(Cs) * loss.n_coefficients)
        rising = np.argsort(Cs, kind="stable")
        path = path_of(problem, settings, settings.l1_ratio)
        with progress_counter(len(Cs), model.verbose) as count:

            def digest(path: Path, stage: Stage) -> PathPoint:
                result, _, loss_value = stage
                coef, intercept = uncentred(loss, result.coef)
                count()
                return PathPoint(
                    nonzeros(coef, used) if sparse else coef.ravel(),
                    intercept if len(intercept) > 1 else intercept[0],
                    path.loss.evaluate(result.coef).value if loss_value is None else loss_value,
                    None if result.status is Status.CONVERGED else result,
                )

            if (n_threads := side_by_side_threads(path, 1, len(Cs))) > 1:
                (points,) = follow_side_by_side([path], [None], Cs[rising], n_threads, digest)
            else:
                points = [digest(path, stage) for stage in path.follow(Cs[rising])]
    if failures := [point.failure for point in points if point.failure]:
        has_failed = [point.failure is not None for point in points]
        used.warn_unless_converged(failures[-1], model.max_iter, at_Cs(Cs[rising][has_failed]))
    points = [points[i] for i in np.argsort(rising)]
    coefs = [point.coef for point in points]
    width = used.whole.loss.n_features
    table: Any = stacked(coefs, loss.n_outputs * width) if sparse else np.array(coefs)
    return RegularizationPath(
        Cs,
        alphas_of(Cs, alphas),
        table,
        np.array([point.intercept for point in points]),
        np.diff(table.indptr) if sparse else np.count_nonzero(table, axis=1),
        2
        * (
            np.array([point.loss_value for point in points])
            - saturated_loss(y, sample_weight, trials, model.class_weight)
        ),
        np.array([point.failure is None for point in points]),
        problem.classes,
        history.n_passes,
        partial(coefficient_names, problem.encoder, width),
    )


def nonzeros(coef: np.ndarray, used: UsedColumns) -> tuple[np.ndarray, np.ndarray]:
    """Return the values of one model that are not zero, and their positions in a row of `coefs`."""
    where = np.flatnonzero(coef != 0)
    values = coef.ravel()[where]
    if used.columns is None:
        return values, where
    outputs, features = np.divmod(where, len(used.columns))
    return values, outputs * used.whole.loss.n_features + used.columns[features]


def stacked(lines: list[tuple[np.ndarray, np.ndarray]], width: int) -> sp.csr_array:
    values, columns = zip(*lines, strict=True)
    starts = np.cumsum([0, *map(len, values)])
    return sp.csr_array((np.concatenate(values), np.concatenate(columns), starts), (len(lines), width))


def resolve_Cs(Cs: Any, alphas: Any, default_Cs: int) -> int | np.ndarray:
    """Return the values of C, or how many there are to be, from whichever of the two parameters is given."""
    if alphas is None:
        return check_grid("Cs", Cs, "positive numbers", lambda values: values > 0)
    refuse_both("alphas", alphas, "Cs", Cs, default_Cs)
    checked = check_grid(
        "alphas", alphas, "finite numbers of at least 0", lambda values: np.isfinite(values) & (values >= 0)
    )
    return checked if isinstance(checked, int) else reciprocal(checked)


def check_grid(
    name: str, given: Any, kind: str, is_valid: Callable[[np.ndarray], np.ndarray]
) -> int | np.ndarray:
    """Return a parameter that is either a count, or a list of numbers of this kind."""
    expected = f"a count from 1 to {MOST_CS:,}, or a list of {kind}"
    if is_whole(given):
        require(1 <= given <= MOST_CS, name, given, expected)
        return int(given)
    values = np.asarray(given)
    numbers = values.ndim == 1 and 1 <= values.size <= MOST_CS and values.dtype.kind in "iuf"
    require(numbers and is_valid(values).all(), name, given, expected)
    return values.astype(np.float64)


def alphas_of(Cs: np.ndarray, given_alphas: Any) -> np.ndarray:
    """Return 1 / C for each C. Listed alphas are kept, since inverting twice can change the last digit."""
    is_listed = not (given_alphas is None or is_whole(given_alphas))
    return np.asarray(given_alphas).astype(np.float64) if is_listed else reciprocal(Cs)


def check_storage(n_numbers: int, remedy: str = "Use fewer values of C, or fewer columns.") -> None:
    """Raise ValueError if paths of this many numbers are too large to hold."""
    if n_numbers > LARGEST_TABLE:
        raise ValueError(
            f"The paths would hold {n_numbers:,} coefficients, and the limit is {LARGEST_TABLE:,}. {remedy}"
        )


def path_settings(model: Any, Cs: int | np.ndarray, l1_ratio: float) -> Settings:
    """At C = 1, from which a path scales the penalty; but data is read as for the strongest penalty."""
    return replace(Settings.of(model, float(np.min(Cs)), l1_ratio), C=1.0)


def grid(
    Cs: int | np.ndarray,
    problem: Problem,
    settings: Settings,
    l1_ratios: Iterable[float],
    n_harmless: int = 0,
) -> np.ndarray:
    """Return the values of C that the user listed, or the given number of them that suit the data."""
    if not isinstance(Cs, int):
        return Cs
    units = (replace(settings, l1_ratio=ratio).penalty(problem) for ratio in l1_ratios)
    ranges = [part for unit in units for part in useful_ranges(problem.loss, unit, settings.stop, n_harmless)]
    return spread(ranges, Cs)


def path_of(problem: Problem, settings: Settings, l1_ratio: float) -> Path:
    unit = replace(settings, l1_ratio=float(l1_ratio)).penalty(problem)
    return Path(problem.loss, unit, settings.stop, Request(settings.solver))


@contextmanager
def progress_counter(n_fits: int, verbose: int) -> Iterator[Callable[..., Any]]:
    """Yield a function by which any thread counts its fits. It drives a progress bar if `verbose`."""
    if not verbose:
        yield lambda n_done=1: None
        return
    from tqdm import tqdm

    with tqdm(desc="fastlogreg", total=n_fits, unit=" fits") as bar:

        def count(n_done: int = 1) -> None:
            with bar.get_lock():
                bar.update(n_done)

        yield count


def at_Cs(Cs: Sequence[float] | np.ndarray) -> str:
    low, high = min(Cs), max(Cs)
    return f" at C={low:.3g}" if low == high else f" at some values of C from {low:.3g} to {high:.3g}"

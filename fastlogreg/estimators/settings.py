"""A model's parameters, checked, and turned into what the layers below take."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, Self

import numpy as np

from fastlogreg.frames.encoder import Encoder
from fastlogreg.messages import warn
from fastlogreg.objective.penalty import Penalty
from fastlogreg.problem import Problem, Reading
from fastlogreg.solvers.methods.svrg import Schedule
from fastlogreg.solvers.tolerance import Stop

SOLVERS = ("auto", "cd", "newton", "sgd")
SKLEARN_SOLVERS = (
    "lbfgs",
    "liblinear",
    "newton-cg",
    "newton-cholesky",
    "sag",
    "saga",
    "newton-cd",
    "newton-cd-gram",
)
PENALTIES = ("auto", "l1", "l2", "elasticnet")
DEFAULT_C = 1.0
BESIDE_FIRTH = "with penalty='firth', which cannot be combined with another penalty or with bounds"


def require(holds: Any, name: str, value: Any, expected: str) -> None:
    if not holds:
        raise ValueError(f"The {name!r} parameter must be {expected}. Got {value!r} instead.")


def require_one_of(choices: tuple[str | None, ...], name: str, value: Any) -> None:
    if not (isinstance(value, str | None) and value in choices):  # the text is slow to make
        require(False, name, value, f"one of {choices}")


def require_flags(model: Any, *names: str) -> None:
    for name in names:
        value = getattr(model, name)
        require(isinstance(value, bool | np.bool_), name, value, "True or False")


def is_number(value: Any) -> bool:
    return isinstance(value, float | int | Real)  # the concrete types are much quicker to test


def is_whole(value: Any) -> bool:
    return isinstance(value, int | Integral)


def reciprocal(values: Any) -> Any:
    """Turn values of C into values of alpha, or back. Zero and infinity stand for each other."""
    if type(values) is float and values > 0:  # a small fit would notice the cost of NumPy's way
        return 1 / values
    with np.errstate(divide="ignore", over="ignore"):
        return 1 / np.abs(values, dtype=np.float64)  # so that -0.0 is zero too


def refuse_both(name: str, value: Any, inverse_name: str, inverse: Any, default: float) -> None:
    """Raise ValueError if C or Cs was changed from its default although alpha or alphas is given.

    Only the value can show that. `clone` passes every parameter, and a stored model holds the plain default.
    """
    if not (is_number(inverse) and inverse == default):
        raise ValueError(
            f"Set either {name!r} or {inverse_name!r}, but not both: alpha is 1 / C. Got {name}={value!r} "
            f"and {inverse_name}={inverse!r}. Leave {name} at None, or {inverse_name} at {default}."
        )


def resolve_penalty(
    penalty: str | None, C: float, l1_ratio: float | None, alpha: float | None = None
) -> tuple[float, float]:
    """Return the `C` and `l1_ratio` that `penalty` and `alpha` leave in force."""
    require_one_of((*PENALTIES, "firth", None), "penalty", penalty)
    if alpha is not None:
        refuse_both("alpha", alpha, "C", C, DEFAULT_C)
        require(is_number(alpha) and 0 <= alpha < np.inf, "alpha", alpha, "None or finite and at least 0")
        C = reciprocal(float(alpha))
    require(is_number(C) and C > 0, "C", C, "a positive number, or np.inf for no penalty")
    require(
        l1_ratio is None or (is_number(l1_ratio) and 0 <= l1_ratio <= 1), "l1_ratio", l1_ratio, "from 0 to 1"
    )
    if penalty == "firth":
        require(not alpha, "alpha", alpha, f"None {BESIDE_FIRTH}")
        require(alpha is not None or C in (DEFAULT_C, np.inf), "C", C, f"left at {DEFAULT_C} {BESIDE_FIRTH}")
        require(not l1_ratio, "l1_ratio", l1_ratio, f"left at 0 {BESIDE_FIRTH}")
        return np.inf, 0.0
    if penalty is None:
        if alpha:
            warn("Setting penalty=None will ignore the alpha and l1_ratio parameters.")
        elif C not in (DEFAULT_C, np.inf) or l1_ratio:
            warn("Setting penalty=None will ignore the C and l1_ratio parameters.")
        return np.inf, 0.0
    if penalty == "elasticnet" and l1_ratio is None:
        raise ValueError("l1_ratio must be specified when penalty is elasticnet.")
    ratio = {"l1": 1.0, "l2": 0.0}.get(penalty, l1_ratio or 0.0)
    if l1_ratio and l1_ratio != ratio:
        warn(f"Inconsistent values: penalty={penalty} with l1_ratio={l1_ratio}. penalty is used.")
    return float(C), float(ratio)


def schedule_of(model: Any) -> Schedule:
    size: Any = getattr(model, "batch_size", "auto")
    rate: Any = getattr(model, "learning_rate", "auto")
    auto_size, auto_rate = (isinstance(value, str) and value == "auto" for value in (size, rate))
    require(
        auto_size or (is_whole(size) and size > 0), "batch_size", size, "'auto' or a whole number above 0"
    )
    require(auto_rate or (is_number(rate) and 0 < rate < np.inf), "learning_rate", rate, "'auto' or above 0")
    seed = model.random_state
    if isinstance(seed, np.random.RandomState | np.random.Generator):
        seed = int.from_bytes(seed.bytes(8))
    valid = seed is None or (is_whole(seed) and seed >= 0)
    require(valid, "random_state", seed, "None, a whole number of at least 0, or a random generator")
    return Schedule(None if auto_size else int(size), None if auto_rate else float(rate), int(seed or 0))


@dataclass(frozen=True)
class Settings:
    C: float
    l1_ratio: float
    solver: str | Schedule
    stop: Stop
    reading: Reading
    penalty_factor: Any
    bounds: Any
    standardize: bool
    is_firth: bool = False  # then C is infinite

    @classmethod
    def of(cls, model: Any, C: float, l1_ratio: float) -> Self:
        """From the parameters that all models share."""
        solver, tol, max_iter, n_jobs = model.solver, model.tol, model.max_iter, model.n_jobs
        encoder, weights = model.encoder, model.class_weight
        if not (isinstance(solver, str) and solver in SKLEARN_SOLVERS):
            require_one_of(SOLVERS, "solver", solver)
        require(is_number(tol) and 0 <= tol < np.inf, "tol", tol, "a number of at least 0")
        require(is_whole(max_iter) and max_iter >= 0, "max_iter", max_iter, "a whole number of at least 0")
        known = n_jobs is None or (is_whole(n_jobs) and n_jobs != 0)
        require(known, "n_jobs", n_jobs, "None or a whole number but 0")
        require_flags(model, "fit_intercept", "standardize")
        require(encoder is None or isinstance(encoder, Encoder), "encoder", encoder, "an Encoder or None")
        known = weights == "balanced" if isinstance(weights, str) else isinstance(weights, None | Mapping)
        require(known, "class_weight", weights, "a dict, 'balanced' or None")
        is_firth = model.penalty == "firth"
        if is_firth:
            require(solver != "sgd", "solver", solver, "'auto' or 'newton' with penalty='firth'")
            for name in ("penalty_factor", "bounds"):
                require(getattr(model, name) is None, name, getattr(model, name), f"None {BESIDE_FIRTH}")
        has_intercept = bool(model.fit_intercept)
        drop_reference = np.inf == C and has_intercept  # only an intercept can stand in for it
        reading = Reading(weights, has_intercept, n_jobs, encoder, drop_reference)
        solver = schedule_of(model) if solver == "sgd" else solver if solver in SOLVERS else "auto"
        stop = Stop(tol / 100, int(max_iter))
        return cls(
            C,
            l1_ratio,
            solver,
            stop,
            reading,
            model.penalty_factor,
            model.bounds,
            model.standardize,
            is_firth,
        )

    def penalty(self, problem: Problem) -> Penalty:
        strength: Any = 1 / self.C
        if self.penalty_factor is not None:
            factors = per_coefficient(self.penalty_factor, problem, "penalty_factor", 1.0)
            valid = (np.isfinite(factors) & (factors >= 0)).all()
            require(valid, "penalty_factor", self.penalty_factor, "finite and not negative")
            strength = strength * factors
        scale: Any = 1.0
        if self.standardize:
            scale = np.sqrt(problem.loss.moments()[1])
            scale[scale == 0] = 1
            if problem.encoder:
                scale[problem.encoder.is_level_] = 1
        l1, l2 = strength * self.l1_ratio * scale, strength * (1 - self.l1_ratio) * scale**2
        penalty = Penalty.on_features(problem.loss.n_features, l1, l2, *self.limits(problem))
        if self.l1_ratio == 1 and problem.encoder and self.reading.fit_intercept:
            return favouring_second_levels(penalty, problem.encoder.level_pairs())
        return penalty

    def limits(self, problem: Problem) -> tuple[Any, Any]:
        bounds = self.bounds
        if bounds is None:
            return -np.inf, np.inf
        by_column = hasattr(bounds, "items")  # a dict or a pandas Series
        pairs = [pair for _, pair in bounds.items()] if by_column else [bounds]
        paired = all(isinstance(pair, tuple | list | np.ndarray) and len(pair) == 2 for pair in pairs)
        require(paired, "bounds", bounds, "a pair (lower, upper), or a dict of such pairs by column name")
        sides = [{name: pair[i] for name, pair in bounds.items()} for i in (0, 1)] if by_column else bounds
        lower = per_coefficient(sides[0], problem, "bounds", -np.inf)
        upper = per_coefficient(sides[1], problem, "bounds", np.inf)
        if (empty := ~(lower <= upper) | (lower == np.inf) | (upper == -np.inf)).any():
            j = empty.argmax()
            name = coefficient_names(problem.encoder, len(lower))[j]
            raise ValueError(
                f"The bounds of {name!r} allow no value: they run from {lower[j]:g} to {upper[j]:g}."
            )
        return lower, upper


def favouring_second_levels(penalty: Penalty, firsts: list[int]) -> Penalty:
    """Return an L1 penalty with the same optimal fit, which leaves each first of two levels at zero.

    The two columns add up to the intercept's, so only the difference d of their coefficients matters, and any
    split of d between them costs the same |d|. Doubling the first level's penalty leaves one best split.
    """
    l1 = penalty.l1.copy()
    is_free = (penalty.lower == -np.inf) & (penalty.upper == np.inf)
    for first in firsts:
        if l1[first] == l1[first + 1] and is_free[first] and is_free[first + 1]:
            l1[first] *= 2
    return replace(penalty, l1=l1)


def coefficient_names(encoder: Encoder | None, n_features: int) -> np.ndarray:
    """Return the name of each coefficient. Columns without names are called x0, x1 and so on."""
    if encoder:
        return encoder.get_feature_names_out()
    return np.array([f"x{j}" for j in range(n_features)], dtype=object)


def per_coefficient(values: Any, problem: Problem, name: str, default: float) -> np.ndarray:
    """Return a value for each coefficient, from one number, a sequence, or a dict by name or position."""
    size, encoder = problem.loss.n_features, problem.encoder
    source = encoder.source_ if encoder else np.arange(size)
    n_columns = encoder.n_features_in_ if encoder else size
    if hasattr(values, "items"):  # a pandas Series too, so that its labels count and not its order
        spread = np.full(size, default)
        columns = encoder.positions_by_key(values.keys()) if encoder else {j: j for j in range(size)}
        coefficients = {column: j for j, column in enumerate(coefficient_names(encoder, size))}
        where: slice | int
        # A level's own entry comes last, to override its column's.
        for key, value in sorted(values.items(), key=lambda item: item[0] in coefficients):
            if key in columns:
                where = slice(*np.searchsorted(source, np.array([0, 1]) + columns[key]))
            elif key in coefficients:
                where = coefficients[key]
            else:
                raise ValueError(f"{name} names {key!r}, which is no column of X or coefficient.")
            require(value is None or is_number(value), name, values, "made of numbers")
            spread[where] = default if value is None else value
        return spread
    array = np.asarray(values)
    if array.dtype.kind not in "biuf":
        require(all(v is None or is_number(v) for v in array.flat), name, values, "made of numbers")
        array = np.reshape([default if value is None else value for value in array.flat], array.shape)
    array = array.astype(np.float64)
    if array.ndim == 0:
        return np.full(size, array)
    if array.shape not in ((n_columns,), (size,)):
        raise ValueError(
            f"{name} needs a value for each of the {n_columns} columns, but has shape {array.shape}."
        )
    if len(array) != n_columns:
        return array
    return np.append(array, default)[np.minimum(source, n_columns)]  # interactions get the default

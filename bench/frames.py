"""Races on data frames with categorical columns: fits, summaries, and scoring one row."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bench import fits, generators
from bench.contest import OURS, Contest, Entrant
from bench.measure import Call
from bench.workloads import scaled

# A frame whose categorical columns have the category dtype, and labels of 0 and 1.
Table = tuple[pd.DataFrame, np.ndarray]


def generated(scale: float, seed: int) -> Table:
    """Six numbers in mixed units, and five categories of 3 to 2,000 levels."""
    rng, n = np.random.default_rng(seed), scaled(300_000, scale)
    numbers = generators.correlated_normal(rng, n, 6, block=3, correlation=0.6)
    frame = pd.DataFrame((numbers + 2) * np.geomspace(1, 1000, 6)).add_prefix("number_")
    signal = numbers @ rng.standard_normal(6)
    for levels in (3, 12, 30, 100, 2000):
        codes = generators.zipf(rng, levels, n)
        signal += rng.standard_normal(levels)[codes]
        frame[f"category_{levels}"] = pd.Categorical(np.char.add("level ", codes.astype(str)))
    return frame, generators.draw_labels(rng, signal)


def with_factors(n_rows: int, n_numbers: int, widths: tuple[int, ...], seed: int) -> Table:
    """Numbers in mixed units, and factors whose first levels are several times as common as their last."""
    rng = np.random.default_rng(seed)
    numbers = generators.correlated_normal(rng, n_rows, n_numbers, block=5, correlation=0.6)
    frame = pd.DataFrame((numbers + 2) * np.geomspace(1, 1000, n_numbers)).add_prefix("number_")
    signal = numbers @ rng.normal(0, 0.3, n_numbers)
    for width in widths:
        codes = (width * rng.random(n_rows) ** 1.5).astype(int)
        signal += rng.normal(0, 0.5, width)[codes]
        frame[f"category_{width}"] = pd.Categorical.from_codes(codes, [f"level {k}" for k in range(width)])
    return frame, (signal + rng.logistic(size=n_rows) > 0).astype(int)


def large(scale: float, seed: int) -> Table:
    widths = (3, 10, 30, 100, 300, 1000)
    n_rows = scaled(5_000_000, scale)
    return with_factors(n_rows, 10, tuple(width for width in widths if 100 * width <= n_rows), seed)


def one_wide_factor(n_levels: int, scale: float, seed: int) -> Table:
    """Ten rows for each level, so that some levels have only one class."""
    n_rows = scaled(10 * n_levels, scale)
    return with_factors(n_rows, 5, (n_rows // 10,), seed)


def converted(frame: pd.DataFrame, library: str, as_text: bool) -> Any:
    if as_text:
        frame = frame.astype(dict.fromkeys(frame.select_dtypes("category"), "str"))
    if library == "polars":
        return import_module("polars").from_pandas(frame)
    return import_module("pyarrow").table(frame) if library == "arrow" else frame


def from_parquet(path: Path, target: str, categorical: list[str], scale: float, seed: int) -> Table:
    """The file's complete rows, without its date columns: what every entrant can read."""
    frame = pd.read_parquet(path).select_dtypes(exclude=["datetime", "datetimetz"]).dropna()
    if absent := {target, *categorical} - set(frame):
        raise ValueError(f"{path} has no column {sorted(absent)}; it has {list(frame)}")
    if scale < 1:
        frame = frame.sample(min(len(frame), scaled(len(frame), scale)), random_state=seed).sort_index()
    classes, y = np.unique(frame.pop(target), return_inverse=True)
    if len(classes) != 2:
        raise ValueError(f"column {target!r} must have two classes, but has {len(classes)}")
    for name in {*categorical, *frame.select_dtypes(exclude=["number", "bool"])}:
        frame[name] = frame[name].astype(str).astype("category")
    return frame.reset_index(drop=True), y


def ours(table: Table, library: str = "pandas", as_text: bool = False, **params: Any) -> Call:
    from fastlogreg import LogisticRegression

    return partial(LogisticRegression(**params).fit, converted(table[0], library, as_text), table[1])


def fit_and_summary(table: Table) -> Call:
    fit = ours(table, penalty=None)

    def call() -> Any:
        with warnings.catch_warnings(action="ignore"):  # of the separated levels
            model = fit()
        model.summary(*table).std_err  # noqa: B018
        return model

    return call


def pipeline(solver: str, table: Table, tol: float) -> Call:
    from sklearn.compose import make_column_transformer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder

    categories = list(table[0].select_dtypes("category"))
    encode = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), categories), remainder="passthrough"
    )
    model = LogisticRegression(solver=solver, tol=tol, max_iter=fits.MAX_ITER)
    return partial(make_pipeline(encode, model).fit, *table)


def glum(table: Table, tol: float, penalty: str | None = "l2") -> Call:
    from glum import GeneralizedLinearRegressor

    model = GeneralizedLinearRegressor(
        family="binomial",
        alpha=1 / len(table[1]) if penalty else 0,
        l1_ratio=float(penalty == "l1"),
        drop_first=not penalty,
        gradient_tol=tol,
    )
    return partial(model.fit, *table)


def objective(table: Table, model: Any, penalty: str | None = "l2") -> float:
    """From the model's own margins, since each library orders its encoded columns in its own way."""
    frame, y = table
    margins = (model.linear_predictor if hasattr(model, "linear_predictor") else model.decision_function)(
        frame
    )
    coef = (model[-1] if hasattr(model, "steps") else model).coef_
    cost = {"l2": np.square(coef).sum() / 2, "l1": np.abs(coef).sum(), None: 0}[penalty]
    return float(np.logaddexp(0, (1 - 2 * y) * np.asarray(margins)).sum() + cost)


def describe(frame: pd.DataFrame) -> str:
    levels = frame.select_dtypes("category").nunique()
    return (
        f"{len(frame):,} × {frame.shape[1]} frame, {len(levels)} categories of {levels.sum():,} levels in all"
    )


def fit(make: Callable[[float, int], Table], scale: float, seed: int) -> Contest:
    table = make(scale, seed)
    cg, cholesky = (
        Entrant("scikit-learn", f"OneHotEncoder, {solver}", partial(pipeline, solver), digits)
        for solver, digits in (("newton-cg", 6), ("newton-cholesky", 4))
    )
    peers = [cg, Entrant("glum", "", glum, 4), cholesky]
    if table[0].select_dtypes("category").nunique().sum() > 5000:  # too many for a Hessian to be quick
        peers.remove(cholesky)
    exact = Entrant(OURS, "exact", partial(ours, tol=fits.EXACT_TOL))
    return Contest(describe(table[0]), table, Entrant(OURS, "", ours), peers, objective, exact, required=3)


def large_fit(penalty: str | None, library: str, as_text: bool, scale: float, seed: int) -> Contest:
    """glum always gets pandas' categoricals, which it reads best."""
    table = large(scale, seed)
    form = f"{library}{', text' if as_text else ''}, {penalty.upper() if penalty else 'no penalty'}"
    return Contest(
        f"{describe(table[0])}; {form}",
        table,
        Entrant(OURS, "", partial(ours, library=library, as_text=as_text, penalty=penalty)),
        [Entrant("glum", "", partial(glum, penalty=penalty), 3)],
        partial(objective, penalty=penalty),
        Entrant(OURS, "exact", partial(ours, tol=fits.EXACT_TOL, penalty=penalty)),
        required=10,
    )


def large_memory(scale: float, seed: int) -> Contest:
    contest = large_fit("l2", "pandas", False, scale, seed)
    peer = Entrant("glum", "", partial(glum, tol=1e-5))
    description = f"extra memory, {contest.description}"
    ceiling = 64 * len(contest.data[1])
    return replace(
        contest, description=description, peers=[peer], required=None, unit="bytes", ceiling=ceiling
    )


def largest_gradient(table: Table, model: Any) -> float:
    """Return 1 plus the objective's largest derivative in any level, over the root of a level's mean rows."""
    frame, y = table
    residuals = pd.Series(model.predict_proba(frame)[:, 1] - y)
    largest = 0.0
    for name in frame.select_dtypes("category"):
        sums = residuals.groupby(frame[name], observed=True).sum()
        if model.penalty:
            sums += pd.Series(model.coef_[0], model.coef_names_)[
                [f"{name}={level}" for level in sums.index]
            ].to_numpy()
        largest = max(largest, sums.abs().max() / np.sqrt(len(y) / len(sums)))
    return 1 + largest


def wide_summary(make: Callable[[float, int], Table], scale: float, seed: int) -> Contest:
    """No peer gives standard errors of so many levels, so the yardstick is our own L2 fit."""
    table = make(scale, seed)
    sides = Entrant(OURS, "", fit_and_summary), [Entrant(OURS, "L2 fit", ours)]
    description = f"no penalty, with summary, {describe(table[0])}"
    return Contest(description, table, *sides, largest_gradient, accuracy=0.05, required=0.2)


def score_row(setup: Callable[[Table], Call], table: Table) -> Call:
    return partial(setup(table)().predict_proba, table[0].iloc[:1])


def score_dict(table: Table) -> Call:
    return partial(ours(table)().predict_proba, table[0].iloc[:1].to_dict("records")[0])


def first_row(table: Table, probabilities: np.ndarray) -> np.ndarray:
    return probabilities[0].max()


def one_row(make: Callable[[float, int], Table], scale: float, seed: int) -> Contest:
    """The models are fitted on a few rows, to keep the untimed part short."""
    frame, y = make(scale, seed)
    rows = np.random.default_rng(seed).permutation(len(y))[:2000]
    table = frame.iloc[rows], y[rows]
    peer = Entrant(
        "scikit-learn", "OneHotEncoder", partial(score_row, partial(pipeline, "newton-cg", tol=1e-8))
    )
    sides = Entrant(OURS, "", partial(score_row, ours)), [peer]
    # Two separate fits within 1e-6 of the optimum agree on a probability to about its square root.
    return Contest(f"one row of a {describe(table[0])}", table, *sides, first_row, accuracy=1e-2, required=10)


def dict_row(make: Callable[[float, int], Table], scale: float, seed: int) -> Contest:
    """The peer takes no dict, and is given the row as a frame that is already built."""
    contest = one_row(make, scale, seed)
    return replace(
        contest, description=f"as a dict, {contest.description}", ours=Entrant(OURS, "", score_dict)
    )


def frame_races(name: str, make: Callable[[float, int], Table]) -> dict[str, Callable[[float, int], Contest]]:
    return {f"{name}_fit": partial(fit, make), f"{name}_row": partial(one_row, make)}


LARGE_RACES: dict[str, Callable[[float, int], Contest]] = {
    **{
        f"large_frame_{penalty or 'none'}": partial(large_fit, penalty, "pandas", False)
        for penalty in ("l2", "l1", None)
    },
    **{f"large_frame_{name}": partial(large_fit, "l2", name, False) for name in ("polars", "arrow")},
    **{
        f"large_frame_{name}_text": partial(large_fit, "l2", name, True)
        for name in ("pandas", "polars", "arrow")
    },
    "large_frame_memory": large_memory,
    **{f"levels_{n}": partial(wide_summary, partial(one_wide_factor, n)) for n in (5000, 100_000)},
}

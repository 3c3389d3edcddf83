"""Races on a data frame with categorical columns: the fit, and scoring one row."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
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


def ours(table: Table, **params: Any) -> Call:
    from fastlogreg import LogisticRegression

    return partial(LogisticRegression(**params).fit, *table)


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


def glum(table: Table, tol: float) -> Call:
    from glum import GeneralizedLinearRegressor

    model = GeneralizedLinearRegressor(family="binomial", alpha=1 / len(table[1]), gradient_tol=tol)
    return partial(model.fit, *table)


def objective(table: Table, model: Any) -> float:
    """From the model's own margins, since each library orders its encoded columns in its own way."""
    frame, y = table
    margins = (model.linear_predictor if hasattr(model, "linear_predictor") else model.decision_function)(
        frame
    )
    coef = (model[-1] if hasattr(model, "steps") else model).coef_
    return float(np.logaddexp(0, (1 - 2 * y) * np.asarray(margins)).sum() + np.square(coef).sum() / 2)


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

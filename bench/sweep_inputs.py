"""The kinds of input that the sweep tries. Each can be cut to its first rows, and stays of its kind."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import scipy.sparse as sp

from bench import generators


@dataclass(frozen=True, eq=False)
class Data:
    X: Any
    y: Any
    weights: np.ndarray | None = None
    categories: tuple[str, ...] = ()  # the columns of X that peers must encode

    @cached_property
    def codes(self) -> np.ndarray:
        return np.unique(self.y, return_inverse=True)[1]

    @property
    def n_classes(self) -> int:
        return int(self.codes.max()) + 1

    @property
    def is_frame(self) -> bool:
        return hasattr(self.X, "columns")


@dataclass(frozen=True)
class Input:
    varies: str  # "shape", "X" or "y": a feature that never sees X skips the inputs that vary only X
    generate: Callable[..., generators.Data]
    convert: Callable[[Any, np.ndarray], Data] = Data


# Rows, columns and classes.
SHAPES = [
    *[(100, 3, 2), (100, 3, 3), (1000, 50, 2), (1000, 10, 5), (300, 500, 2), (1000, 500, 3)],
    *[(10_000, 500, 2), (10_000, 10, 100), (20_000, 100, 30), (100_000, 20, 3), (100_000, 500, 2)],
    (10_000_000, 3, 2),
]
TABLE = partial(generators.correlated, 200_000, 30)
LIBRARIES = {"pandas": pd.DataFrame, "polars": pl.DataFrame, "arrow": pa.table}


def thin(X: np.ndarray, form: str = "csr") -> Any:
    return sp.csr_array(np.where(X > 1.2, X, 0)).asformat(form)


def numeric_frame(library: str, X: np.ndarray, y: np.ndarray) -> Data:
    return Data(LIBRARIES[library]({f"x{j}": column.copy() for j, column in enumerate(X.T)}), y)


def mixed_frame(library: str, as_text: bool, X: np.ndarray, y: np.ndarray) -> Data:
    """Six numbers, and four columns cut into about 4 to 300 levels."""
    frame = pd.DataFrame(X[:, :6]).add_prefix("x")
    for column, step in zip(X.T[6:], (2, 0.5, 0.1, 0.025), strict=False):
        bins, codes = np.unique(column // step, return_inverse=True)
        levels = pd.Categorical.from_codes(codes, [f"level {k}" for k in range(len(bins))])
        frame[f"by {step}"] = levels.astype(str) if as_text else levels
    return Data(LIBRARIES[library](frame), y, categories=tuple(frame.columns[6:]))


def of_X(convert: Callable[[Any], Any], generate: Callable[..., generators.Data] = TABLE) -> Input:
    return Input("X", generate, lambda X, y: Data(convert(X), y))


def of_y(convert: Callable[[np.ndarray], Any], classes: int = 2) -> Input:
    return Input("y", partial(TABLE, classes=classes), lambda X, y: Data(X, convert(y)))


def named(y: np.ndarray) -> np.ndarray:
    return np.array([f"class {k}" for k in range(y.max() + 1)])[y]


def weighted(X: np.ndarray, y: np.ndarray) -> Data:
    return Data(X, y, np.random.default_rng(len(y)).exponential(size=len(y)))


INPUTS = {
    **{f"{n}x{p}x{k}": Input("shape", partial(generators.correlated, n, p, classes=k)) for n, p, k in SHAPES},
    "column_major": of_X(np.asfortranarray),
    "strided": of_X(lambda X: X[:, ::2]),
    "float32": of_X(lambda X: X.astype(np.float32)),
    "int64": of_X(lambda X: (X * 3).astype(np.int64)),
    "int8": of_X(lambda X: (X * 3).astype(np.int8)),
    "bool": of_X(lambda X: X > 0),
    **{form: of_X(partial(thin, form=form)) for form in ("csr", "csc", "coo")},
    **{
        form: of_X(partial(thin, form=form), partial(generators.correlated, 10_000, 30))
        for form in ("bsr", "lil", "dok")
    },
    "csr_3_classes": of_X(thin, partial(TABLE, classes=3)),
    "csr_full": of_X(sp.csr_array),
    "csr_counts": of_X(lambda X: (X * 20).ceil().astype(np.int64), partial(generators.tfidf, 20_000, 20_000)),
    **{name: Input("X", TABLE, partial(numeric_frame, name)) for name in LIBRARIES},
    **{f"{name}_categories": Input("X", TABLE, partial(mixed_frame, name, False)) for name in LIBRARIES},
    **{f"{name}_text": Input("X", TABLE, partial(mixed_frame, name, True)) for name in LIBRARIES},
    "text_labels": of_y(named, classes=6),
    "object_labels": of_y(lambda y: named(y).astype(object)),
    "series_labels": of_y(lambda y: pd.Series(named(y))),
    "weights": Input("y", TABLE, weighted),
}

"""Look for slow corners: `python -m bench.sweep` times fit and predict on many kinds of input.

scikit-learn runs at its default tolerance with the quicker of two solvers, so it is flattered: it may stop
short of the optimum. Use `bench.race` for a comparison at equal accuracy.
"""

import argparse
import time
import warnings
from collections.abc import Callable, Iterator
from fnmatch import fnmatch
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse as sp

from bench.generators import correlated
from fastlogreg import LogisticRegression

Case = tuple[Any, ...]  # X, y and perhaps weights
SEED = 2027
SHAPES = [
    (100, 3, 2),
    (100, 3, 3),
    (1000, 50, 2),
    (1000, 10, 5),
    (300, 500, 2),
    (1000, 500, 3),
    (10_000, 500, 2),
]
SHAPES += [
    (10_000, 10, 100),
    (20_000, 100, 30),
    (100_000, 3, 2),
    (100_000, 20, 3),
    (100_000, 500, 2),
    (10**7, 3, 2),
]
# scikit-learn's Newton solver is tried up to this many coefficients.
NEWTON_LIMIT = 1100


def cases() -> Iterator[tuple[str, Callable[[], Case]]]:
    import pandas as pd
    import polars as pl
    import pyarrow as pa

    for n, p, classes in SHAPES:
        yield f"{n}x{p}x{classes}", partial(correlated, n, p, SEED, classes)
    X, y = correlated(200_000, 30, SEED)
    columns, thin = {f"x{j}": X[:, j].copy() for j in range(30)}, np.where(X > 1.2, X, 0)
    kinds: dict[str, Callable[[], Case]] = {
        "column-major": lambda: (np.asfortranarray(X), y),
        "strided": lambda: (X[:, ::2], y),
        "float32": lambda: (X.astype(np.float32), y),
        "int64": lambda: ((X * 3).astype(np.int64), y),
        "int8": lambda: ((X * 3).astype(np.int8), y),
        "bool": lambda: (X > 0, y),
        "text labels": lambda: (X, np.array(["no", "yes"])[y]),
        "object labels": lambda: (X, np.array(["no", "yes"], dtype=object)[y]),
        "weights": lambda: (X, y, np.random.default_rng(SEED).exponential(size=len(y))),
        "pandas": lambda: (pd.DataFrame(columns), y),
        "polars": lambda: (pl.DataFrame(columns), y),
        "arrow": lambda: (pa.table(columns), y),
        "csr, 3 classes": lambda: (sp.csr_array(thin), y + (X[:, 0] > 1)),
        "csr, full": lambda: (sp.csr_array(X), y),
    }
    yield from kinds.items()
    for form in ("csr", "csc", "coo"):
        yield form, lambda form=form: (sp.csr_array(thin).asformat(form), y)


def seconds(call: Callable[[], Any]) -> float:
    """The best of a few runs; the first may compile."""
    times: list[float] = []
    while len(times) < 2 or (len(times) < 20 and sum(times[1:]) < 0.2):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    time.sleep(0.1)  # lets idle threads stop spinning
    return min(times)


def main() -> None:
    from sklearn.linear_model import LogisticRegression as Peer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["*"], help="cases to run, with * as a wildcard")
    names = parser.parse_args().names
    warnings.simplefilter("ignore")
    print(
        "| input | fit | scikit-learn / ours | predict_proba | scikit-learn / ours |\n|---|---|---|---|---|"
    )
    for name, make in cases():
        if not any(fnmatch(name, pattern) for pattern in names):
            continue
        data, ours = make(), LogisticRegression()
        fit = seconds(partial(ours.fit, *data))
        peers = [Peer(), Peer(solver="newton-cholesky")][: 1 + (ours.coef_.size <= NEWTON_LIMIT)]
        peer_fit = min(seconds(partial(peer.fit, *data)) for peer in peers)
        predict, peer_predict = (seconds(partial(model.predict_proba, data[0])) for model in (ours, peers[0]))
        cells = (
            f"{fit * 1e3:.3g} ms",
            f"{peer_fit / fit:.1f}×",
            f"{predict * 1e3:.3g} ms",
            f"{peer_predict / predict:.1f}×",
        )
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

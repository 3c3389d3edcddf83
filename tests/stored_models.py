"""One model of each kind that users store, and the rows that test it.

`python -m tests.stored_models FOLDER`, run at a release, writes that release's fixtures: for each kind a
model file, a pickle, and its predictions. A stream's predictions are also recorded after one more batch.
"""

import pickle
import sys
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse as sp

from fastlogreg import Encoder, LogisticRegression, LogisticRegressionCV, load, metrics

N_ROWS = 1200
# The last batch before a checkpoint is so short that its rows are still waiting to be learned.
STORED_BATCHES = (slice(0, 400), slice(400, 800), slice(800, 830))
NEXT_BATCH = slice(830, N_ROWS)


def rows(form):
    """X and y. NumPy guarantees that RandomState gives the same numbers in every version."""
    random = np.random.RandomState(0)
    numbers = random.standard_normal((N_ROWS, 4))
    levels = random.randint(600, size=N_ROWS)
    y = (numbers[:, 0] + levels % 3 - 1 + random.logistic(size=N_ROWS) > 0).astype(int)
    if form == "array":
        return numbers * [1, 10, 100, 1] + [0, 5, 0, 2000], y
    if form == "sparse":
        return sp.hstack([numbers, sp.eye_array(600, format="csr")[levels]], format="csr"), y
    if form == "levels":  # decimals that a float cannot hold, and bins that sort in another way as text
        prices = np.array([Decimal("0.1"), Decimal("0.12345678901234567891"), Decimal(2**53 + 1)])
        bands = pd.cut(levels, [-1, 30, 90, 140, 600])
        return pd.DataFrame({2020: prices[levels % 3], 2019: bands, 0: numbers[:, 0]}).astype(
            {2020: "category"}
        ), y
    income = np.where(levels % 7 == 0, np.nan, numbers[:, 1])
    job = np.array(["clerk", "nurse", "pilot"], object)[levels % 3]
    frame = pd.DataFrame({"age": 40 + 10 * numbers[:, 0], "income": income, "job": job})
    return frame, np.array(["no", "yes"])[y]


def flagging():
    return Encoder(missing="indicator")


# For each kind: the form of its rows, and its unfitted model.
KINDS = {
    "array": ("array", lambda: LogisticRegression(C=0.5)),
    "frame": ("frame", lambda: LogisticRegression(penalty=None, encoder=flagging())),
    "levels": ("levels", lambda: LogisticRegression(penalty=None)),
    "sparse": ("sparse", lambda: LogisticRegression(l1_ratio=1)),
    "cross-validated": ("frame", lambda: LogisticRegressionCV(Cs=3, cv=3, encoder=flagging())),
    "narrow-stream": ("frame", lambda: LogisticRegression(standardize=True, encoder=flagging())),
    "wide-stream": ("sparse", lambda: LogisticRegression(l1_ratio=0.5, solver="sgd")),
}


def write(folder):
    expected = {}
    for kind, (form, make) in KINDS.items():
        X, y = rows(form)
        model = make()
        if kind.endswith("stream"):
            for batch in STORED_BATCHES:
                model.partial_fit(X[batch], y[batch], classes=np.unique(y))
        else:
            model.fit(X, y)
        (folder / f"{kind}.pickle").write_bytes(pickle.dumps(model))
        model.save(folder / f"{kind}.flr")
        expected[kind] = model.predict_proba(X[:50])
        if kind.endswith("stream"):
            for suffix, resumed in (("pickle", model), ("flr", load(folder / f"{kind}.flr"))):
                resumed.partial_fit(X[NEXT_BATCH], y[NEXT_BATCH])
                expected[f"{kind}.{suffix} resumed"] = resumed.predict_proba(X[:50])
    X, y = rows("array")
    results = LogisticRegression(penalty=None).fit(X, y).summary(X, y), metrics.confusion_matrix(y, 1 - y)
    (folder / "results.pickle").write_bytes(pickle.dumps(results))
    np.savez(folder / "expected.npz", **expected)


if __name__ == "__main__":
    write(Path(sys.argv[1]))

"""Filling the disk cache ahead of time, by running modest jobs of each kind."""

import warnings
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from fastlogreg import kernels
from fastlogreg.compat import ConvergenceWarning
from fastlogreg.deferred import is_sparse_matrix, sp
from fastlogreg.design.matrix import NO_WEIGHTS, read_only
from fastlogreg.design.numpy_matrix import SMALL_ENTRIES
from fastlogreg.estimators.cross_validation import LogisticRegressionCV
from fastlogreg.estimators.logistic import LogisticRegression
from fastlogreg.frames.encoder import Encoder
from fastlogreg.functions import sigmoid
from fastlogreg.many.entry import fit_many
from fastlogreg.online.stream_batch import MIN_UPDATE_ROWS

# Rows, columns and share of non-zeros, for each kind of fit: a tall one, which starts from a sample and
# whose path shares its passes, and a wide one. None is small enough to do without kernels.
DENSE_SHAPES = ((30_000, 10, 1.0), (100, 1400, 1.0))
SPARSE_SHAPES = ((50_000, 10, 0.5), (3000, 3000, 0.011))
TABLE_LEVELS = 10
N_TARGETS = 6
# These jobs need only reach their kernels, not the optimum.
MOST_ITERATIONS, MOST_EPOCHS = 20, 2
NEIGHBOURING_CS = (1.0, 1.1, 1.2, 1.3)


def precompile(
    *,
    dtypes: Iterable[Any] = ("float64", "float32"),
    sparse: bool = True,
    multinomial: bool = True,
) -> None:
    """Compile kernels into the disk cache, as when building an image.

    It covers predictions, `fit` with every solver, `partial_fit`, `fit_batches`, `fit_many`, paths and
    cross-validation, and shows a progress bar for the few minutes that it takes.

    Kernels are specific to the CPU model and to the versions of Python, Numba and fastlogreg. Whatever is
    missing from the cache is compiled at its first use.

    Parameters
    ----------
    dtypes : iterable of dtypes, default=("float64", "float32")
        The floating-point types that X will have.
    sparse : bool, default=True
        Include sparse matrices, which streams make of data frames with many categories.
    multinomial : bool, default=True
        Include more than two classes.
    """
    dtypes, rng = [np.dtype(dtype) for dtype in dtypes], np.random.default_rng(0)
    if not all(dtype in (np.float64, np.float32) for dtype in dtypes):
        raise ValueError(f"dtypes must be float64 or float32, but are {[str(dtype) for dtype in dtypes]}.")
    from tqdm import tqdm

    kernels.compile_notice.TIMER.is_silent = True  # the progress bar says as much
    class_counts = (2, 3) if multinomial else (2,)
    jobs = [partial(exercise, *job) for job in product(matrices(dtypes, sparse, rng), class_counts)]
    jobs += [partial(exercise_table, n_classes) for n_classes in class_counts]
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        for job in tqdm(jobs, desc="fastlogreg: compiling", unit=" jobs"):
            job(rng)
    sigmoid(np.zeros(SMALL_ENTRIES + 1))
    compile_for_threads()


def compile_for_threads() -> None:
    """Compile the kernels that only fits on several threads reach."""
    for sums in (np.zeros((2, 1)), np.zeros((2, 1), np.float32)):
        kernels.passes.add_blocks(1, sums, np.zeros(1))
    for dtype in (np.uint8, np.uint16, np.uint32):
        kernels.table_fields.count_codes(1, read_only(np.zeros(1, dtype)), NO_WEIGHTS, np.zeros((1, 1)))
    kernels.launch.call_on_pool(lambda: None, 1)
    kernels.launch.start_pool()


def matrices(dtypes: list[np.dtype], sparse: bool, rng: np.random.Generator) -> Iterator[Any]:
    """Yield a matrix of each kind that has kernels of its own: by dtype, by order, and if it is all ones."""
    for dtype, (*shape, density) in product(dtypes, DENSE_SHAPES + SPARSE_SHAPES * sparse):
        X = sp.random_array(shape, density=density, format="csr", dtype=dtype, random_state=rng)
        yield from [X.toarray("C"), X.toarray("F")] if density == 1 else [X, X.tocsc(), X.sign()]


def exercise(X: Any, n_classes: int, rng: np.random.Generator) -> None:
    scores = X @ rng.standard_normal((X.shape[1], n_classes))
    y = np.argmax(scores - scores.mean(axis=0) + rng.gumbel(size=scores.shape), axis=1)
    for l1_ratio in (0.0, 1.0):
        model = LogisticRegression(l1_ratio=l1_ratio, max_iter=MOST_ITERATIONS).fit(X, y)
        model.predict_proba(X)
        model.partial_fit(X, y).predict(X)
        LogisticRegression(l1_ratio=l1_ratio, solver="sgd", max_iter=MOST_EPOCHS).fit(X, y)
    few = slice(MIN_UPDATE_ROWS)  # of wide sparse rows, these use only some of the columns
    LogisticRegression(learning_rate=0.1).partial_fit(X[few], y[few], range(n_classes))
    LogisticRegression(solver="cd", max_iter=MOST_EPOCHS).fit(X, y)
    if n_classes == 2:
        exercise_many(X, y, rng)
    if X.shape[0] > X.shape[1]:
        LogisticRegression(solver="sgd", batch_size=len(y), max_iter=MOST_EPOCHS).fit(X, y)
        by_column = X if is_sparse_matrix(X) else np.asfortranarray(X)  # as data frames are
        LogisticRegression(max_iter=MOST_ITERATIONS).fit_batches(lambda: [(X, y), (by_column, y)])
        LogisticRegressionCV(Cs=NEIGHBOURING_CS, cv=2, max_iter=MOST_ITERATIONS).fit(X, y)


def exercise_many(X: Any, y: np.ndarray, rng: np.random.Generator) -> None:
    """Fit groups within one kernel, and targets that share their passes."""
    model = LogisticRegression(n_jobs=1)
    fit_many(model, X, y, by=np.arange(len(y)) % 2)
    if X.shape[0] > X.shape[1] and not is_sparse_matrix(X):
        X = np.tile(X, (2, 1)).copy("F" if X.flags.f_contiguous else "C")  # too many rows for that kernel
    fit_many(model, X, rng.integers(0, 2, (X.shape[0], N_TARGETS)))


def exercise_table(n_classes: int, rng: np.random.Generator) -> None:
    """Fit a table with a factor. Its kernels serve every data frame, whatever the types of its columns."""
    n_rows, n_columns, _ = DENSE_SHAPES[0]
    X = rng.integers(0, TABLE_LEVELS, (n_rows, n_columns))
    y = rng.integers(0, n_classes, n_rows)
    encoder = Encoder(categorical=[0])
    LogisticRegression(penalty=None, encoder=encoder).fit(X, y).summary(X, y)
    LogisticRegression(solver="cd", encoder=encoder).fit(X, y)
    LogisticRegressionCV(Cs=NEIGHBOURING_CS, cv=2, encoder=encoder).fit(X, y)

"""Running a solver for a model: coefficients in the user's terms, and the progress bar."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np

from fastlogreg.design.centring import shifted
from fastlogreg.kernels.blas import SERIAL_PRODUCTS, serial_blas
from fastlogreg.kernels.tasks import using_threads
from fastlogreg.objective.interface import Loss
from fastlogreg.problem import Problem
from fastlogreg.solvers.outcome import History, Result, Status


def centred(loss: Loss, coef: np.ndarray, intercept: np.ndarray) -> np.ndarray:
    """A user's coefficients as solvers take them."""
    return shifted(np.column_stack([coef, intercept * loss.has_intercept]), loss.centre)


def uncentred(loss: Loss, coef: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A solver's coefficients as `coef_` and `intercept_`."""
    intercept = coef[:, -1] - coef[:, :-1] @ loss.centre
    return coef[:, :-1].copy("K"), intercept if len(coef) == 1 else intercept - intercept.mean()


def fitting(loss: Loss, verbose: int = 0) -> AbstractContextManager[History]:
    """Return the surroundings of a solve: BLAS held to one thread, and a progress bar if `verbose`."""
    is_small = max(loss.n_rows, loss.n_coefficients) * loss.n_coefficients**2 <= SERIAL_PRODUCTS
    return nullcontext(History(loss)) if is_small and not verbose else watched_history(loss, verbose)


@contextmanager
def watched_history(loss: Loss, verbose: int) -> Iterator[History]:
    """Hold BLAS to one thread and let tasks use ours. The history drives a progress bar if `verbose`."""
    with serial_blas(), using_threads(loss.n_jobs):
        history = History(loss)
        if not verbose:
            yield history
            return
        from tqdm import tqdm

        with tqdm(desc="fastlogreg", unit=" iterations") as bar:

            def show(objective: float) -> None:
                passes = f"{history.n_passes:.1f}"
                bar.set_postfix(objective=f"{objective:.10g}", passes=passes, refresh=False)
                bar.update(history.n_iterations - bar.n)

            history.on_entry = show
            yield history


def fitted_attributes(problem: Problem, result: Result, history: History) -> dict[str, Any]:
    coef, intercept = uncentred(problem.loss, result.coef)
    converged = result.status is Status.CONVERGED
    attributes = {
        "coef_": coef,
        "intercept_": intercept,
        "classes_": problem.classes,
        "encoder_": problem.encoder,
        "n_features_in_": problem.encoder.n_features_in_ if problem.encoder else problem.loss.n_features,
        "weight_seen_": float(problem.loss.class_totals.sum()),
        "needs_offset_": problem.has_offset,
        # scikit-learn's checks ask for at least 1, even if the start was already the optimum.
        "n_iter_": np.array([max(history.n_iterations, int(converged))], np.int32),
        "converged_": converged,
        "solver_": result.method,
        "n_passes_": history.n_passes,
        "history_": history.arrays(),
    }
    if problem.encoder and hasattr(problem.encoder, "feature_names_in_"):
        attributes["feature_names_in_"] = problem.encoder.feature_names_in_
    return attributes

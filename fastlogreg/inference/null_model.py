"""The null model, which keeps the offsets and any intercept, even one that lies among the columns."""

import operator
from functools import partial

import numpy as np

from fastlogreg.deferred import special
from fastlogreg.objective.interface import Loss
from fastlogreg.objective.memory_loss import MemoryHessian, MemoryLoss
from fastlogreg.objective.penalised_loss import null_loss
from fastlogreg.objective.penalty import Penalty
from fastlogreg.objective.target import make_target
from fastlogreg.paths.grid import fully_shrunk
from fastlogreg.problem import Problem
from fastlogreg.solvers.subproblem.schur import SchurComplement
from fastlogreg.solvers.tolerance import Stop

# Columns span the constant if they give 1 with this root mean square error. Float32 fractions are within it.
CONSTANT_TOLERANCE = 1e-6
# Most columns that do not span the constant show it in a sample of this many rows for each coefficient.
SAMPLE_ROWS_PER_COEFFICIENT = 20
# The passes start least squares, refine the answer, which nearly collinear columns need, and check it.
LEAST_SQUARES_PASSES = 3


def null_model_loss(problem: Problem, stop: Stop) -> float:
    """Return the least loss with only the offsets and the intercept, if the model has one in any form."""
    loss = problem.loss
    is_implicit = not loss.has_intercept and has_implicit_intercept(loss)
    if not problem.has_offset:
        total = loss.class_totals.sum()
        return (
            float(total * special.entr(loss.class_totals / total).sum()) if is_implicit else null_loss(loss)
        )
    if is_implicit:
        loss = intercept_only(loss)
    return loss.evaluate(fully_shrunk(loss, Penalty.on_features(loss.n_features, 0, 1), stop)).value


def has_implicit_intercept(loss: Loss) -> bool:
    """Return whether the columns span the constant, as a constant column or a full set of dummies does."""
    n_sampled = SAMPLE_ROWS_PER_COEFFICIENT * loss.n_coefficients
    if n_sampled < loss.n_rows and not spans_constant(loss.sample(n_sampled)):
        return False
    return spans_constant(loss)


def spans_constant(loss: Loss) -> bool:
    """Return whether least squares finds a v with X·v = 1 in all rows that have weight."""
    schur = SchurComplement.without_penalty(loss.hessian_from(gram_operator), loss.centre)
    is_used = schur.loss_diagonal[0] > 0
    if not is_used.any():
        return False
    factor = schur.refined_factor(is_used)
    v = np.zeros(len(is_used))
    for _ in range(LEAST_SQUARES_PASSES):
        squared_error, products = loss.total(partial(error_from_constant, v))
        if squared_error <= CONSTANT_TOLERANCE**2 * loss.n_rows:
            return True
        v = v + schur.solve(factor, products)
    return False


def gram_operator(part: MemoryLoss) -> MemoryHessian:
    """Return XᵀX over the rows that have weight."""
    return MemoryHessian(part, np.sign(part.weights)[None])


def error_from_constant(v: np.ndarray, part: MemoryLoss) -> tuple[float, np.ndarray]:
    """Return rᵀr and Xᵀr for the residuals r = 1 − X·v of the rows that have weight."""
    residuals = np.where(part.weights > 0, 1 - part.margins(v[None])[:, 0], 0)
    return float(residuals @ residuals), part.design.sums(residuals[None])[0]


def intercept_only(loss: Loss) -> MemoryLoss:
    """Return the loss of the same labels, weights and offsets in memory, with an intercept in place of X."""
    parts = loss.total(row_arrays, operator.add)
    labels, weights, offsets = (np.hstack(arrays) for arrays in zip(*parts, strict=True))
    target = make_target(labels, weights, offsets, loss.n_classes)
    return MemoryLoss.of(np.zeros((len(labels), 1)), target, loss.n_classes, True, n_jobs=1, by_size=True)


def row_arrays(part: MemoryLoss) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Return a part's labels, weights and offsets as a list of one entry, so that adding joins the parts."""
    return [(part.target.labels, part.weights, part.target.offsets)]

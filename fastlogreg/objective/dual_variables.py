"""The dual variables of a loss over sparse rows, and the passes that dual coordinate ascent makes on them.

`solvers/methods/dual_state.py` describes the method and makes its decisions. `kernels/dual_epochs.py` gives
the notation and the layout of the arrays.
"""

import math
from typing import NamedTuple

import numpy as np

from fastlogreg import kernels
from fastlogreg.deferred import special
from fastlogreg.design.compiled_matrix import added_up
from fastlogreg.design.matrix import PILOT_ROWS, spread_rows
from fastlogreg.kernels.arguments import LEAST_CURVATURE
from fastlogreg.kernels.tasks import by_rows, gathered, map_chunks
from fastlogreg.kernels.threads import block_count
from fastlogreg.objective.interface import Evaluation
from fastlogreg.objective.memory_loss import MemoryHessian, MemoryLoss
from fastlogreg.objective.penalty import Penalty

# A table's entries take several operations each to update, so each counts as this many entries of X.
WORK_PER_TABLE_ENTRY = 6


class ColumnCurvature(NamedTuple):
    """The loss's curvature at the dual probabilities, summed by column, with the intercept last."""

    total: float  # over all rows
    typical_row: float  # the mean of the rows' curvatures, weighted by themselves
    counts: np.ndarray  # the total curvature of the rows in which each column has an entry
    diagonal: np.ndarray  # of the Hessian
    condition: np.ndarray  # what each column would add to the rows' mean condition number under a ridge of 1


class EpochTotals(NamedTuple):
    """What an epoch measured as it visited the rows."""

    gap: float  # the sum of each row's duality gap just before its update; infinite on a cold start
    curvature: float
    condition: float  # the mean of the rows' condition numbers, weighted by their curvature


class MoveTotals(NamedTuple):
    """Sums over the coefficients w and their move Δ in one epoch."""

    proximal_energy: float  # Σ ρ·Δ²/2
    l2_energy: float  # Σ l2·Δ²/2
    uphill: float  # Σ ρ·(c - w)·Δ, where ρ·(c - w) estimates the objective's gradient at w
    l2_penalty: float  # Σ l2·w²/2


class DualVariables:
    """Each row's dual probabilities, the proximal term, and the coefficients that the two imply.

    Before the first epoch, call `start_cold` or `start_warm`, fill in `proximal.min_ridge` and
    `proximal.shape`, and call `add_proximal_term`.
    """

    def __init__(self, loss: MemoryLoss, penalty: Penalty, n_copies: int) -> None:
        """Each of `n_copies` threads will run its part of an epoch on its own copy of the coefficients."""
        self.loss = loss.by_rows()
        self.l1 = None if penalty.is_smooth else penalty.l1
        self.is_cold = True  # no row has contributed to the tables yet
        self.n_columns = loss.n_features + 1
        n_lines = (
            self.n_columns if loss.n_outputs == 1 else self.n_columns + kernels.dual_epochs.SCRATCH_LINES
        )
        self.tables = np.zeros((n_copies, n_lines, loss.n_outputs + 1))
        self.duals = np.zeros((loss.design.n_rows, 2, loss.n_outputs))
        self.proximal = kernels.proximal_term.ProximalTerm(
            coef=np.zeros((self.n_columns, loss.n_outputs)),
            centres=np.zeros((self.n_columns, loss.n_outputs)),
            l2=penalty.l2,
            weights=np.zeros(self.n_columns),
            min_ridge=np.zeros(self.n_columns),
            shape=np.zeros(self.n_columns),
        )
        # Drawing a permutation is serial and slow, so each epoch shuffles the last order in the same way.
        n_buckets = math.ceil(loss.design.n_rows / kernels.dual_epochs.BUCKET_ROWS)
        self.shuffle = np.random.default_rng(0).permutation(n_buckets)
        self.order = np.arange(n_buckets, dtype=np.uint32 if n_buckets < 2**32 else np.uint64)
        # These two are views, which the kernels keep up to date.
        self.probabilities = self.duals[:, kernels.dual_epochs.PROBABILITIES].T  # outputs × rows
        self.coef = self.proximal.coef.T  # outputs × columns

    def start_cold(self, coef: np.ndarray, priors: np.ndarray) -> None:
        """Start from `coef`, with `priors` standing in for each row's probabilities until its first visit."""
        self.coef[:] = coef
        self.duals[:, kernels.dual_epochs.PROBABILITIES] = priors

    def start_warm(self, coef: np.ndarray, evaluation: Evaluation) -> None:
        """Start from `coef` and the probabilities that it predicts, given the loss's evaluation there."""
        assert isinstance(evaluation.hessian, MemoryHessian)
        self.coef[:] = coef
        logits = self.loss.log_odds(coef)
        self.duals[:, kernels.dual_epochs.LOGITS] = logits
        self.probabilities[:] = special.expit(logits.T) if len(coef) == 1 else evaluation.hessian.state
        self.tables[0, : self.n_columns, :-1] = -evaluation.gradient.T
        self.is_cold = False

    def add_proximal_term(self, scale: float) -> None:
        """Centre the first proximal term on the starting coefficients, and add it to the tables."""
        proximal = self.proximal

        def add(columns: slice) -> None:
            l2 = proximal.l2[columns]
            ridge = np.maximum(np.maximum(l2, proximal.min_ridge[columns]), scale * proximal.shape[columns])
            proximal.weights[columns] = ridge - l2
            proximal.centres[columns] = proximal.coef[columns]
            lines = self.tables[0, columns]
            lines[:, :-1] += proximal.weights[columns, None] * proximal.centres[columns]
            np.divide(1, ridge, out=lines[:, -1], where=ridge > 0)
            self.tables[1:, columns] = lines

        map_chunks(add, self.n_columns, proximal.coef.size, 10 + 2 * len(self.tables))

    def row_curvatures(self, rows: np.ndarray | slice) -> np.ndarray:
        """Return the weight times the largest p·(1 - p) of each of these rows."""
        probabilities = self.probabilities.T[rows]
        curvatures = np.empty(len(probabilities))
        by_rows(
            lambda p: (p * (1 - p)).max(axis=1), curvatures, probabilities, operations=4 * self.loss.n_outputs
        )
        return self.loss.weighted(curvatures, rows)

    def column_curvature(self, one_row_in: int | None) -> ColumnCurvature:
        """Sum the rows' curvature by column, over all rows or over a sample `one_row_in` times smaller."""
        loss = self.loss
        curvatures = self.row_curvatures(slice(None))
        n_rows = len(curvatures)
        sampled = curvatures
        if one_row_in is not None:
            rows = spread_rows(n_rows, max(PILOT_ROWS, n_rows // one_row_in))
            sampled = np.zeros(n_rows)  # the kernel skips rows of zero curvature
            sampled[rows] = curvatures[rows] * (n_rows / len(rows))
        sums = np.zeros((loss.compiled_design.block_count(1), self.n_columns, 2))
        kernels.proximal_term.sum_column_curvatures(len(sums), loss.compiled_design.storage, sampled, sums)
        loss.meter.entries += loss.n_entries * np.count_nonzero(sampled) / n_rows

        total = curvatures.sum() + LEAST_CURVATURE
        if loss.has_intercept:
            sums[0, -1] = total
        counts, diagonal = added_up(sums, loss.n_jobs).T
        loss.note_diagonal(None, diagonal.copy())
        typical_row = curvatures @ curvatures / total
        condition = diagonal * (len(self.tables) * typical_row / total)
        return ColumnCurvature(total, typical_row, counts, diagonal, condition)

    def visit_rows(self) -> EpochTotals:
        """Update each row's probabilities once, in random order. `move_centres` must follow."""
        loss = self.loss
        epoch = kernels.dual_epochs.binary_epoch if loss.n_outputs == 1 else kernels.dual_epochs.softmax_epoch
        self.order = gathered(self.order, self.shuffle)
        n_copies = len(self.tables)
        totals = np.empty((n_copies, 3))
        X = loss.compiled_design.storage
        epoch(n_copies, X, loss.target, self.order, self.is_cold, self.l1, self.tables, self.duals, totals)
        loss.meter.entries += loss.n_entries

        gap, curvature, condition_sum = totals.sum(axis=0)
        curvature += LEAST_CURVATURE
        if self.is_cold:
            gap = np.inf
            self.is_cold = False
        return EpochTotals(gap, curvature, condition_sum / curvature)

    def move_centres(self, scale: float, momentum: float) -> MoveTotals:
        """Merge the threads' copies, update `coef`, and centre a proximal term of this scale ahead of it."""
        n_blocks = block_count(self.tables.size * WORK_PER_TABLE_ENTRY, self.loss.design.n_jobs)
        totals = np.empty((n_blocks, len(MoveTotals._fields)))
        kernels.proximal_term.update_proximal_term(
            n_blocks, self.proximal, self.l1, scale, momentum, self.tables, totals
        )
        return MoveTotals(*totals.sum(axis=0))

    def gradient(self) -> np.ndarray:
        """Return Σᵢ sᵢ·(pᵢ - yᵢ)·xᵢ, outputs × columns, from the linear terms and without a pass."""
        proximal = self.proximal
        terms = proximal.weights[:, None], proximal.centres, self.tables[0, : self.n_columns, :-1]
        return by_rows(lambda rho, c, v: rho * c - v, np.empty(proximal.coef.shape), *terms, operations=3).T

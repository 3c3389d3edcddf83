"""Rows in memory as a shuffled sequence of mini-batches, and the passes that SVRG makes over them.

`solvers/methods/svrg.py` describes the method, and chooses the sampling and the step sizes.
"""

import math

import numpy as np

from fastlogreg import kernels
from fastlogreg.caching import cached_property
from fastlogreg.design.centring import shifted
from fastlogreg.design.compiled_matrix import aligned_zeros
from fastlogreg.design.dense import DenseMatrix
from fastlogreg.design.sparse import SparseMatrix
from fastlogreg.kernels.arguments import SPARE_ROWS
from fastlogreg.objective.memory_loss import MemoryLoss
from fastlogreg.objective.penalty import Penalty

# Shuffled rows are copied in chunks of this many entries: few enough to stay in cache and let Ctrl-C through.
CHUNK_ENTRIES = 2**19
# Each chunk has a cost for every column, so it holds at least this many entries for each.
MIN_CHUNK_ENTRIES_PER_COLUMN = 4
# Whitened steps return to Python after this many multiply-adds, again to let Ctrl-C through.
CHUNK_STEP_WORK = 2**27
# A batch of this many entries × outputs is worth dividing among threads.
LEAST_SHARED_BATCH = 800_000


class Centring:
    """The same loss over columns less their `means`, and the change of coordinates that goes with it.

    Columns stay as they are, and `shift` is zero, if they are sparse or no intercept can absorb the shift.
    """

    def __init__(self, loss: MemoryLoss, means: np.ndarray) -> None:
        loss = loss.by_rows()
        design = loss.design
        if isinstance(design, DenseMatrix) and loss.has_intercept:
            centred = DenseMatrix(design.array, design.n_jobs, True, loss.centre + means)
            self.loss = MemoryLoss(centred, loss.target, len(loss.class_totals), loss.meter)
            self.shift = centred.centre - loss.centre
        else:
            self.loss = loss
            self.shift = np.zeros(loss.n_features)

    def centred_coef(self, coef: np.ndarray) -> np.ndarray:
        """Return the coefficients of the same model for the centred columns."""
        return shifted(coef, self.shift)

    def original_coef(self, coef: np.ndarray) -> np.ndarray:
        """Return the coefficients of the same model for the original columns."""
        return shifted(coef, -self.shift)

    def centred_gradient(self, gradient: np.ndarray) -> np.ndarray:
        """Return the same gradient with respect to the coefficients of the centred columns."""
        return gradient - gradient[:, -1:] * np.append(self.shift, 0)


def scaled_row_norms(loss: MemoryLoss, scales: np.ndarray) -> np.ndarray:
    """Return 1 + Σⱼ scalesⱼ·xⱼ² for each row."""
    loss.meter.entries += loss.n_entries
    return loss.design.norms(scales)[0]


class Minibatches:
    """One epoch's batches: row i occurs `repeats[i]` times, in random order, with its weight split evenly."""

    def __init__(
        self, loss: MemoryLoss, repeats: np.ndarray, batch_size: int, random: np.random.Generator
    ) -> None:
        self.loss = loss.by_rows()
        self.repeats = repeats
        self.order = np.repeat(np.arange(len(repeats)), repeats)
        random.shuffle(self.order)
        self.n_draws = len(self.order)

        # Even out the batches, so that the last is not much smaller than the rest.
        n_batches = 1 if batch_size >= loss.n_rows else math.ceil(self.n_draws / batch_size)
        self.batch_size = math.ceil(self.n_draws / n_batches)
        self.n_batches = math.ceil(self.n_draws / self.batch_size)

        row_entries = loss.n_entries / loss.design.n_rows + 1
        chunk_entries = max(CHUNK_ENTRIES / loss.n_outputs, MIN_CHUNK_ENTRIES_PER_COLUMN * loss.n_features)
        self.chunk_rows = int(chunk_entries / row_entries) + 1
        self.can_copy_batch = self.batch_size <= self.chunk_rows

        # A batch that is worth dividing among threads goes through the ordinary parallel passes.
        batch_work = self.batch_size * row_entries * loss.n_outputs
        worth_threads = batch_work >= max(LEAST_SHARED_BATCH, loss.n_coefficients)
        self.has_large_batches = self.n_batches == 1 or worth_threads

    def take(self, start: int, stop: int) -> MemoryLoss:
        """Return the loss over a copy of the rows from `start` to `stop` in the shuffled order."""
        rows = self.order[start:stop]
        return self.loss.take(rows, 1 / self.repeats[rows], None)

    def batch(self, index: int) -> MemoryLoss:
        """Return the loss over a copy of one batch."""
        return self.take(index * self.batch_size, (index + 1) * self.batch_size)

    @cached_property
    def packed_positions(self) -> np.ndarray:
        """Return the position of each coefficient, outputs × columns, in the kernels' flat vectors."""
        design = self.loss.compiled_design
        shape = design.packed_shape(self.loss.n_outputs)
        return np.ascontiguousarray(design.unpack(np.arange(np.prod(shape)).reshape(shape)))

    def expected_steps(self) -> np.ndarray:
        """Return how many of the epoch's steps each column can expect to take part in.

        A small sparse batch moves only the columns in which it has an entry. Any other batch moves them all.
        """
        design = self.loss.compiled_design
        n_steps = np.full(design.n_features + 1, float(self.n_batches))
        if isinstance(design, SparseMatrix) and not self.has_large_batches:
            pattern = SparseMatrix(design.storage._replace(data=None), design.n_jobs)
            column_sums, _ = pattern.moments(self.repeats[None].astype(np.float64))
            self.loss.meter.entries += design.n_entries
            chance_in_batch = min(1, self.batch_size / self.n_draws)
            n_steps[:-1] *= 1 - (1 - chance_in_batch) ** column_sums[0, :-1]
        return n_steps

    def run_scaled(
        self,
        snapshot: np.ndarray,
        gradient: np.ndarray,
        penalty: Penalty,
        step_sizes: np.ndarray,
        fractions: np.ndarray,
    ) -> np.ndarray:
        """Take a proximal step for each batch, starting from `snapshot`, and return the coefficients.

        `gradient` is the loss's at the snapshot. A step in column j has size `step_sizes[j]`, and includes
        `fractions[j]` of that gradient and of the penalty.
        """
        l1_thresholds = step_sizes * fractions * penalty.l1
        l2_shrinkages = 1 / (1 + step_sizes * fractions * penalty.l2)
        columns = np.column_stack(
            [step_sizes, fractions, l1_thresholds, l2_shrinkages, penalty.lower, penalty.upper]
        )
        rule = kernels.svrg_steps.StepRule(self.loss.compiled_design.pack(gradient).flatten(), columns)
        return self.run(rule, snapshot, snapshot)

    def run_whitened(
        self,
        snapshot: np.ndarray,
        gradient: np.ndarray,
        l2: np.ndarray,
        start: np.ndarray,
        free: np.ndarray,
        preconditioner: np.ndarray,
    ) -> np.ndarray:
        """Take a preconditioned step for each batch, starting from `start`, and return the coefficients.

        `gradient` is that of all but the L2 penalty, at the snapshot. Only the coefficients at the flat
        indices `free` move, and `preconditioner` is a square matrix over those.
        """
        rule = kernels.svrg_steps.StepRule(
            gradient.ravel()[free] / self.n_batches,
            free=self.packed_positions.ravel()[free],
            preconditioner=preconditioner,
            l2=np.tile(l2, self.loss.n_outputs)[free] / self.n_batches,
            batch_gradient=np.empty(len(free)),
        )
        return self.run(rule, snapshot, start)

    def run(self, rule: "kernels.svrg_steps.StepRule", snapshot: np.ndarray, start: np.ndarray) -> np.ndarray:
        """Take a step by `rule` for each batch, and return the coefficients."""
        design = self.loss.compiled_design
        vectors = aligned_zeros(3, *design.packed_shape(len(start)))
        svrg_steps = kernels.svrg_steps
        vectors[svrg_steps.SNAPSHOT] = design.pack(snapshot)
        vectors[svrg_steps.COEF] = design.pack(start)
        if self.has_large_batches:
            self.run_large_batches(rule, vectors)
        else:
            self.run_small_batches(rule, vectors)
        return design.unpack(vectors[svrg_steps.COEF]).copy("K")

    def run_large_batches(self, rule: "kernels.svrg_steps.StepRule", vectors: np.ndarray) -> None:
        """Update `vectors` in place, summing each batch's correction over chunks in parallel passes."""
        snapshot, coef, correction = map(self.loss.compiled_design.unpack, vectors)
        _, flat_coef, flat_correction = vectors.reshape(len(vectors), -1)
        for start in range(0, self.n_draws, self.batch_size):
            stop = min(start + self.batch_size, self.n_draws)
            if not np.array_equal(coef, snapshot):  # at the snapshot, the correction is zero
                n_chunks = math.ceil((stop - start) / self.chunk_rows)
                edges = np.linspace(start, stop, n_chunks + 1).astype(np.intp)
                for chunk in map(self.take, edges[:-1], edges[1:]):
                    correction += chunk.evaluate(coef).gradient - chunk.evaluate(snapshot).gradient
            kernels.svrg_steps.step_all(rule, self.packed_positions, flat_coef, flat_correction)

    def run_small_batches(self, rule: "kernels.svrg_steps.StepRule", vectors: np.ndarray) -> None:
        """Update `vectors` in place, with one serial kernel call for each chunk of whole batches."""
        affordable_steps = CHUNK_STEP_WORK // (rule.preconditioner.size + 1)
        batches_per_chunk = max(1, min(self.chunk_rows // self.batch_size, affordable_steps))
        rows_per_chunk = self.batch_size * batches_per_chunk
        flat_vectors = vectors.reshape(len(vectors), -1)
        stepped = np.zeros(self.loss.n_features + 1, bool)
        for start in range(0, self.n_draws, rows_per_chunk):
            chunk = self.take(start, start + rows_per_chunk)
            tile, work = self.scratch_for(chunk)
            X = chunk.compiled_design.storage
            kernels.svrg_steps.step_batches(
                X, chunk.target, self.batch_size, rule, tile, work, vectors, flat_vectors, stepped
            )
            chunk.meter.entries += chunk.n_entries

    def scratch_for(self, chunk: MemoryLoss) -> tuple[np.ndarray, np.ndarray]:
        """Return the `tile` and `work` arrays of `step_batches`, with no more rows than a batch needs."""
        design = chunk.compiled_design
        n_outputs = self.loss.n_outputs
        tile_rows, tile_shape = design.tile_shape(n_outputs)
        tile_rows = min(tile_rows, kernels.simd.padded(self.batch_size))
        if isinstance(design, DenseMatrix):
            tile_shape = (tile_rows, design.width) if design.storage.by_row else (design.width, tile_rows)
        return aligned_zeros(*tile_shape), aligned_zeros(SPARE_ROWS + 3 * n_outputs, tile_rows)

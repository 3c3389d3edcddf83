"""Weighted Gram matrices of a design matrix, from all of its rows or from a sample of them."""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fastlogreg import kernels
from fastlogreg.design.arrowhead import Arrowhead
from fastlogreg.design.compiled_matrix import CompiledMatrix, added_up, aligned_empty
from fastlogreg.design.matrix import DesignMatrix
from fastlogreg.design.numpy_matrix import NumpyMatrix
from fastlogreg.design.table_matrix import TableMatrix
from fastlogreg.kernels.tasks import by_rows
from fastlogreg.kernels.threads import affordable_copies, block_count

# Rows are gathered for each product: enough to amortise reading and writing the sum, which takes longer once
# it outgrows the caches.
BATCH_ROWS = 104
WIDTH_PER_EXTRA_ROW = 8
# A thread does this many multiply-adds, a fraction of a second, before Python gets a turn to see Ctrl-C.
WORK_PER_CALL = 4e9
# Multiply-adds that take as long as reading one entry of X, the unit in which threads are counted.
WORK_PER_ENTRY = 16
# Multiply-adds that take as long as the serial part of one entry of a copy of the sums: freeing its memory.
WORK_PER_SUM = 8
# A strip of the sums starts on a cache line, and has at least this many rows on average.
STRIP_ALIGNMENT = 8
STRIP_ROWS = 64
ONLY_PAIR = np.zeros((1, 2), np.intp)


class Sampling(NamedTuple):
    """A term is drawn with probability min(1, its weight × its row's norm / threshold)."""

    row_norms: np.ndarray
    threshold: float  # zero draws every term
    reweight: bool  # whether a drawn term is divided by its probability
    draw: int = 0  # each number gives another sample


def gram_matrix(
    design: DesignMatrix, factors: np.ndarray, weights: np.ndarray, sampling: Sampling, work: float
) -> Arrowhead:
    """Return Σᵢ Cᵢ ⊗ xᵢ·xᵢᵀ, which takes about `work` multiply-adds.

    With one row of `factors`, Cᵢ is factors[0, i]. With a row for each output, Cᵢ is the sum over pairs of
    outputs k < l of weights[i]·factors[k, i]·factors[l, i]·(eₖ − eₗ)(eₖ − eₗ)ᵀ. Empty `weights` are all 1.
    """
    n_outputs = len(factors)
    if isinstance(design, NumpyMatrix):
        return Arrowhead.of(design.gram(factors, weights), n_outputs)
    assert isinstance(design, CompiledMatrix)
    pairs = ONLY_PAIR if n_outputs == 1 else np.transpose(np.triu_indices(n_outputs, 1)).copy()
    height = width = batch_width = kernels.simd.padded(design.n_features + 1)
    if isinstance(design, TableMatrix):
        height = design.packed_shape(1)[1]
        width = height - design.n_left_out
        batch_width = design.tile_shape(1)[1][0]
    work += WORK_PER_ENTRY * design.n_rows * len(pairs)
    n_blocks, n_ranges, strips = division_of_work(design, work, len(pairs), height, width)
    sums = aligned_empty(n_ranges, len(pairs), height, width)
    batch_rows = BATCH_ROWS + batch_width // WIDTH_PER_EXTRA_ROW
    scratch = (
        np.empty((n_blocks, batch_rows), np.intp),
        np.empty((n_blocks, batch_rows)),
        aligned_empty(n_blocks, batch_rows, batch_width),
    )
    n_calls = math.ceil(work / (n_blocks * WORK_PER_CALL))
    for first, last in pairwise(design.n_rows * call // n_calls for call in range(n_calls + 1)):
        kernels.gram.outer_products(
            n_blocks, design.storage, first, last, factors, weights, pairs, strips, *sampling, *scratch, sums
        )
    sums = added_up(sums, design.n_jobs)
    if isinstance(design, TableMatrix):
        return table_arrowhead(design, sums, pairs, n_outputs)
    return Arrowhead.of(assembled(sums, pairs, design.n_features + 1, n_outputs, design.n_jobs), n_outputs)


def division_of_work(
    design: CompiledMatrix, work: float, n_pairs: int, height: int, width: int
) -> tuple[int, int, np.ndarray]:
    """Return the number of blocks, the number of ranges of X's rows, and the edges of the sums' strips.

    Blocks first take different pairs of outputs. Next they take ranges of rows, each of which needs a copy of
    the sums. If those would take too long or too much memory, they also take strips of the sums' rows.
    """
    n_blocks = block_count(work / WORK_PER_ENTRY, design.n_jobs)
    n_sums = n_pairs * height * width
    # With k copies the time is work / k + k · WORK_PER_SUM · n_sums, which is least at this k.
    best_copies = max(1, math.isqrt(int(work / (WORK_PER_SUM * n_sums))))
    n_copies = min(affordable_copies(8 * n_sums, n_blocks), best_copies)
    n_ranges = min(math.ceil(n_blocks / n_pairs), n_copies)
    n_strips = 1
    if not isinstance(design, TableMatrix) and n_ranges * n_pairs < n_blocks:
        n_strips = min(math.ceil(n_blocks / (n_ranges * n_pairs)), max(1, height // STRIP_ROWS))
        n_ranges = min(n_ranges, max(1, n_blocks // (n_strips * n_pairs)))
    # The strips hold equal parts of the upper triangle.
    fractions = [1 - math.sqrt(1 - strip / n_strips) for strip in range(n_strips)]
    starts = [STRIP_ALIGNMENT * int(fraction * height / STRIP_ALIGNMENT) for fraction in fractions]
    return min(n_blocks, n_pairs * n_ranges * n_strips), n_ranges, np.array([*starts, height])


def assembled(
    sums: np.ndarray, pairs: np.ndarray, size: int, n_outputs: int, n_jobs: int | None
) -> np.ndarray:
    """Return the whole symmetric matrix, from the upper triangle of each pair of outputs."""
    gram = np.empty((n_outputs * size, n_outputs * size))
    kernels.gram.assemble(block_count(3 * gram.size, n_jobs), sums, pairs, size, gram)
    return gram


def table_arrowhead(design: TableMatrix, sums: np.ndarray, pairs: np.ndarray, n_outputs: int) -> Arrowhead:
    """Return the same for a table, whose sums are laid out as `table_matrix.py` describes."""
    wide = design.wide_features
    of_others = sums[:, len(wide) :, bool(len(wide)) :]
    others = np.delete(design.positions, wide) - len(wide)
    size = int(others.max()) + 1
    rest = assembled(np.ascontiguousarray(of_others), pairs, size, n_outputs, design.n_jobs)
    if design.factors:
        order = (size * np.arange(n_outputs)[:, None] + others).ravel()
        by_position = rest
        rest = by_rows(
            lambda rows: by_position[rows].take(order, axis=1),
            np.empty((len(order),) * 2),
            order,
            operations=4,
        )
    if not len(wide):
        return Arrowhead.of(rest, n_outputs)

    columns = np.append(0, others + 1)  # the diagonal comes first
    by_pair = np.empty((len(wide), len(pairs), len(columns)))
    by_rows(
        lambda levels: levels.take(columns, axis=2),
        by_pair,
        sums[:, : len(wide)].transpose(1, 0, 2),
        operations=3,
    )
    by_outputs = by_pair[:, None]
    if n_outputs > 1:
        # Each pair k < l adds its sums, times (eₖ − eₗ)(eₖ − eₗ)ᵀ.
        by_outputs = np.zeros((len(wide), n_outputs, n_outputs, by_pair.shape[2]))
        by_outputs[:, pairs[:, 0], pairs[:, 1]] = by_outputs[:, pairs[:, 1], pairs[:, 0]] = -by_pair
        np.einsum("fkkj->fkj", by_outputs)[:] = -by_outputs.sum(axis=2)
    cross = by_outputs[..., 1:].reshape(len(wide), n_outputs, -1)
    return Arrowhead(wide, by_outputs[..., 0].copy(), cross, rest)


def plain_gram_matrix(design: DesignMatrix, weights: np.ndarray) -> np.ndarray:
    """Return Xᵀ·diag(weights)·X, from every row."""
    every_row = Sampling(np.ones(design.n_rows, np.float32), 0.0, False)
    no_weights = np.empty(0)
    no_weights.flags.writeable = False
    return gram_matrix(
        design, weights[None].copy(), no_weights, every_row, design.n_rows * design.costs(1)[1]
    ).toarray()

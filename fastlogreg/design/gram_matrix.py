"""Weighted Gram matrices of a design matrix, from all of its rows or from a sample of them."""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fastlogreg import kernels
from fastlogreg.design.compiled_matrix import CompiledMatrix, aligned_zeros
from fastlogreg.design.matrix import DesignMatrix
from fastlogreg.design.numpy_matrix import NumpyMatrix
from fastlogreg.kernels.threads import block_count

# Rows are gathered for each product: enough to amortise reading and writing the sum, which takes longer once
# it outgrows the caches.
BATCH_ROWS = 104
WIDTH_PER_EXTRA_ROW = 8
# A thread does this many multiply-adds, a fraction of a second, before Python gets a turn to see Ctrl-C.
WORK_PER_CALL = 4e9
# Multiply-adds that take as long as reading one entry of X, the unit in which threads are counted.
WORK_PER_ENTRY = 16
ONLY_PAIR = np.zeros((1, 2), np.intp)


class Sampling(NamedTuple):
    """A term is drawn with probability min(1, its weight × its row's norm / threshold)."""

    row_norms: np.ndarray
    threshold: float  # zero draws every term
    reweight: bool  # whether a drawn term is divided by its probability


def gram_matrix(
    design: DesignMatrix, factors: np.ndarray, weights: np.ndarray, sampling: Sampling, work: float
) -> np.ndarray:
    """Return Σᵢ Cᵢ ⊗ xᵢ·xᵢᵀ, which takes about `work` multiply-adds.

    With one row of `factors`, Cᵢ is factors[0, i]. With a row for each output, Cᵢ is the sum over pairs of
    outputs k < l of weights[i]·factors[k, i]·factors[l, i]·(eₖ − eₗ)(eₖ − eₗ)ᵀ. Empty `weights` are all 1.
    """
    if isinstance(design, NumpyMatrix):
        return design.gram(factors, weights)
    assert isinstance(design, CompiledMatrix)
    n_outputs = len(factors)
    size = design.n_features + 1
    width = kernels.simd.padded(size)
    pairs = ONLY_PAIR if n_outputs == 1 else np.transpose(np.triu_indices(n_outputs, 1)).copy()
    work += WORK_PER_ENTRY * design.n_rows * len(pairs)
    # Each thread needs sums of its own, which must not cost more than its part of the work.
    worth_threads = work > 4 * len(pairs) * width**2
    n_blocks = block_count(work / WORK_PER_ENTRY, design.n_jobs) if worth_threads else 1
    sums = aligned_zeros(len(pairs), math.ceil(n_blocks / len(pairs)), width, width)
    batch_rows = BATCH_ROWS + width // WIDTH_PER_EXTRA_ROW
    scratch = (
        np.empty((n_blocks, batch_rows), np.intp),
        np.empty((n_blocks, batch_rows)),
        aligned_zeros(n_blocks, batch_rows, width),
    )
    n_calls = math.ceil(work / (n_blocks * WORK_PER_CALL))
    for first, last in pairwise(design.n_rows * call // n_calls for call in range(n_calls + 1)):
        kernels.gram.outer_products(
            n_blocks, design.storage, first, last, factors, weights, pairs, *sampling, *scratch, sums
        )
    # The kernel reads before it writes, which would fault each page of `np.zeros` twice.
    gram = np.full((n_outputs * size, n_outputs * size), 0.0)
    kernels.gram.assemble(sums, pairs, size, gram)
    return gram


def plain_gram_matrix(design: DesignMatrix, weights: np.ndarray) -> np.ndarray:
    """Return Xᵀ·diag(weights)·X, from every row."""
    every_row = Sampling(np.ones(design.n_rows, np.float32), 0.0, False)
    no_weights = np.empty(0)
    no_weights.flags.writeable = False
    return gram_matrix(
        design, weights[None].copy(), no_weights, every_row, design.n_rows * design.costs(1)[1]
    )

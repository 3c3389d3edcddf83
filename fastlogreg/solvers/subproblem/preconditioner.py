"""An approximate inverse Hessian: for each class, a block of the most curved columns and a diagonal.

The intercept is eliminated first, which centres every column on its curvature-weighted mean.
"""

from functools import partial

import numpy as np

from fastlogreg.kernels.arguments import CANCELLATION, LEAST_CURVATURE
from fastlogreg.kernels.factorisation import cholesky_work
from fastlogreg.kernels.tasks import OPERATION, by_columns, map_tasks
from fastlogreg.objective.coordinate_state import ColumnMoments
from fastlogreg.objective.interface import Shape
from fastlogreg.objective.penalised_loss import Objective, Point
from fastlogreg.solvers.subproblem.cholesky import cholesky, solve_factored

# The blocks may cost this many passes to build, and as many to factor.
BLOCK_PASSES = 10
# One block for all classes of dense data may cost this many, since it helps little unless it is whole.
WHOLE_BLOCK_PASSES = 40
# A block is drawn from this many terms for each of its columns, and from no fewer than LEAST_TERMS.
TERMS_PER_COLUMN = 6
LEAST_TERMS = 2000
# A block of this many columns or more is dear enough to make do with fewer terms.
LARGE_BLOCK, LARGE_TERMS_PER_COLUMN = 1000, 4
# Such a block of s columns costs this times s³, in the units of `Shape.pass_cost`.
BLOCK_COST = 2
# Sparse terms are cheaper and say less, so this many times more are drawn.
SPARSE_TERMS = 10
# The blocks of all classes have this many entries at most, unless X has more. Past that, they share one
# block.
BLOCK_ENTRIES = 2**23
# A sample makes a block look more nearly singular than it is, so its diagonal is raised by this fraction.
BLOCK_DAMPING = 1e-4
# A sparse column is worth a place in a block if this fraction of the rows have it.
COMMON_COLUMN = 0.3
# Rows that are not in memory lend a sample of this size, since each block would otherwise cost a pass.
STREAM_SAMPLE = 100_000
# Blocks are worth stretching their budget, or doing without their lightest columns, by this ratio of size.
LEEWAY = 0.7


class Preconditioner:
    moments: ColumnMoments

    def __init__(self, objective: Objective) -> None:
        self.loss, self.penalty = objective
        self.block_features = np.empty(0, np.intp)
        self.blocks: list[np.ndarray] | None = None  # built when first applied
        self.factors: dict[int, tuple[np.ndarray, np.ndarray]] = {}  # by block: its free set and factor
        self.n_uses = 0

    def refresh(self, point: Point, with_blocks: bool = True) -> None:
        """Move to a new point. The blocks are kept until their use has cost as much as building them."""
        self.point = point
        sums, squares = point.loss.hessian.moments()
        if self.n_uses > max(BLOCK_PASSES, self.block_passes):
            self.discard_blocks()
        if self.blocks is None:
            self.block_features, self.shared = choose_block_features(self.loss, sums, squares)
            self.blocks = None if with_blocks else []
        totals = np.maximum(squares[:, -1:], LEAST_CURVATURE)
        # The two arrays turn into the means and the centred diagonal in place, since they can be large.
        sums *= 1 / totals if self.loss.has_intercept else 0
        sums[:, -1] = 0
        explained = np.square(sums)
        explained *= totals * (1 - CANCELLATION)
        squares -= explained
        squares += self.penalty.l2 + LEAST_CURVATURE
        self.moments = ColumnMoments(sums, squares, totals)

    @property
    def block_passes(self) -> float:
        """This is about what it costs to build and factor one block."""
        return BLOCK_COST * len(self.block_features) ** 3 / self.loss.pass_cost

    def discard_blocks(self) -> bool:
        """Have the blocks built again. Return whether there were any."""
        had_any = bool(self.blocks)
        self.blocks = None
        self.factors = {}
        self.n_uses = 0
        return had_any

    def correlations(self) -> list[np.ndarray]:
        """Return the correlations of the blocks, from rows drawn by curvature. The diagonal scales them."""
        loss = self.loss
        size = len(self.block_features)
        if not size:
            return []
        hessian = self.point.loss.hessian
        if not loss.in_memory:
            hessian = loss.sample(STREAM_SAMPLE).evaluate(self.point.coef).hessian
        n_terms = max(LEAST_TERMS, min(size, LARGE_BLOCK) * TERMS_PER_COLUMN, size * LARGE_TERMS_PER_COLUMN)
        n_terms *= SPARSE_TERMS if loss.is_sparse else 1
        if self.shared:
            hessian = hessian.pooled(slice(None))
        n_blocks = 1 if self.shared else loss.n_outputs
        hessian = hessian.columns(
            self.block_features, np.inf if size == loss.n_features else 3 * n_terms * n_blocks
        )
        grams = [hessian.pooled(slice(k, k + 1)).rough_matrix(n_terms) for k in range(n_blocks)]
        return map_tasks(self.correlation, grams, 4 * OPERATION * len(grams) * size**2)

    def correlation(self, gram: np.ndarray) -> np.ndarray:
        """Eliminate the intercept from a Gram matrix, and scale it to a unit diagonal. It is overwritten."""
        sums = gram[-1, :-1]
        squares = gram.diagonal()[:-1].copy()
        block = gram[:-1, :-1]
        block -= np.outer(sums, sums / max(gram[-1, -1], LEAST_CURVATURE))
        diagonal = np.maximum(block.diagonal(), CANCELLATION * squares)
        diagonal *= 1 + BLOCK_DAMPING
        scale = 1 / np.sqrt(diagonal + self.penalty.l2[self.block_features] + LEAST_CURVATURE)
        block *= scale
        block *= scale[:, None]
        np.fill_diagonal(block, 1)
        return block

    def update_factors(self, blocks: list[np.ndarray], free_sets: list[np.ndarray]) -> None:
        """Factor each block over its free set, unless it already has been."""

        def factor(index: int) -> None:
            is_free = free_sets[index]
            block = blocks[index] if is_free.all() else blocks[index][np.ix_(is_free, is_free)]
            self.factors[index] = is_free, cholesky(block)

        stale = [
            index
            for index, is_free in enumerate(free_sets)
            if is_free.any()
            and not (index in self.factors and np.array_equal(self.factors[index][0], is_free))
        ]
        map_tasks(factor, stale, sum(cholesky_work(int(free_sets[index].sum())) for index in stale))

    def apply(self, residual: np.ndarray, is_free: np.ndarray | None = None) -> np.ndarray:
        """Return about H⁻¹·residual, over the coefficients that are marked free, or over all."""
        means, diagonal, _ = self.moments
        direction = np.empty_like(means)
        of_intercept = -residual[:, -1:]

        def scale(out: np.ndarray, residual: np.ndarray, means: np.ndarray, diagonal: np.ndarray) -> None:
            np.multiply(means, of_intercept, out=out)
            out += residual
            out /= diagonal

        by_columns(scale, direction, residual, means, diagonal, operations=4)
        if is_free is not None:
            direction[~is_free] = 0
        self.n_uses += 1
        if self.blocks is None:
            self.blocks = self.correlations()
        n_blocks = len(self.blocks)
        groups = [slice(None)] if n_blocks == 1 else [slice(k, k + 1) for k in range(n_blocks)]
        is_kept = np.ones((len(direction), len(self.block_features)), bool)
        if is_free is not None:
            is_kept = is_free[:, self.block_features]
        free_sets = [is_kept[classes].min(axis=0) for classes in groups]
        self.update_factors(self.blocks, free_sets)
        for index, (classes, kept) in enumerate(zip(groups, free_sets, strict=True)):
            if kept.any():
                part = classes, self.block_features[kept]
                lengths = np.sqrt(diagonal[part])
                solved = solve_factored(self.factors[index][1], (direction[part] * lengths).T)
                direction[part] = solved.T / lengths
        direction[:, -1] -= sum(by_columns(partial(np.einsum, "kj,kj->k"), means, direction))
        return self.penalty.balance(direction)


def choose_block_features(shape: Shape, sums: np.ndarray, squares: np.ndarray) -> tuple[np.ndarray, bool]:
    """Return the columns of the blocks, and whether the classes must share one block."""
    diagonal = squares.sum(axis=0)
    if shape.is_sparse:
        is_common = sums.sum(axis=0)[:-1] ** 2 > COMMON_COLUMN * diagonal[:-1] * diagonal[-1]
        wanted = int(np.count_nonzero(is_common | (diagonal[:-1] > diagonal[-1])))
    else:
        wanted = shape.n_features if shape.is_tall else 0

    def affordable(n_blocks: int) -> int:
        by_time = (BLOCK_PASSES * shape.pass_cost / n_blocks / (TERMS_PER_COLUMN / 2)) ** (1 / 3)
        if n_blocks == 1 and not shape.is_sparse:
            by_time = (WHOLE_BLOCK_PASSES * shape.pass_cost / BLOCK_COST) ** (1 / 3)
        by_memory = (max(BLOCK_ENTRIES, shape.n_entries / 4) / n_blocks) ** 0.5
        return int(min(by_time, by_memory))

    shared = shape.is_chunked or affordable(shape.n_outputs) < LEEWAY * wanted
    size = min(wanted, int(affordable(1 if shared else shape.n_outputs) / LEEWAY))
    if size < 2:
        return np.empty(0, np.intp), shared
    return np.sort(np.argpartition(-diagonal[:-1], size - 1)[:size]), shared

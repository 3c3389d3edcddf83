"""The loss of many classes, which avoids holding a float64 for every row and class.

Each operation goes through the rows in chunks, as an ordinary `MemoryLoss` of each. The probabilities of the
latest evaluation are kept as float32, unless X is a memory map or they are too many. Then each operation
computes them again.

Rounding them changes the Hessian by a relative 1e-7. A certificate's dual point q = p + D·X·d may use any D
that keeps its sums at 1, so this adds only 1e-14 of dᵀHd to the gap. The gradient is never rounded.
"""

import math
from collections.abc import Iterator
from copy import copy
from functools import reduce
from typing import Self
from weakref import WeakSet

import numpy as np

from fastlogreg.caching import cached_property
from fastlogreg.design.arrowhead import Arrowhead
from fastlogreg.design.float32_matrix import in_float32
from fastlogreg.design.matrix import DesignMatrix
from fastlogreg.kernels.arguments import Target
from fastlogreg.kernels.tasks import converted
from fastlogreg.objective.interface import Evaluation, Meter, add_up
from fastlogreg.objective.memory_loss import MemoryHessian, MemoryLoss
from fastlogreg.objective.target import make_target

# A loss is chunked from this many classes, if rows × classes also exceeds MOST_UNCHUNKED.
MANY_CLASSES = 32
MOST_UNCHUNKED = 2**22
# A chunk has this many rows × classes for each thread, or as many as there are coefficients.
CHUNK_ENTRIES = 500_000
# No more probabilities than this are kept: 4 GB.
MOST_KEPT = 2**30
# A thread's rows are a multiple of this, since a tile that is partly empty takes as long as a full one.
WHOLE_TILES = 256


def loss_type(n_classes: int) -> type[MemoryLoss]:
    """Return the class of loss for rows in memory."""
    return ChunkedLoss if n_classes >= MANY_CLASSES else MemoryLoss


class ChunkedLoss(MemoryLoss):
    """With few rows, such as a sample's, it is not `is_chunked` and acts as an ordinary loss."""

    def __init__(
        self, design: DesignMatrix, target: Target, n_classes: int, meter: Meter | None = None
    ) -> None:
        super().__init__(design, target, n_classes, meter)
        n_probabilities = design.n_rows * n_classes
        self.exact: ChunkedLoss | None = None  # the loss of which this is the `rough` one
        self.is_chunked = self.is_compiled and n_probabilities > MOST_UNCHUNKED
        self.keeps_probabilities = n_probabilities <= MOST_KEPT and not design.is_mapped
        rows_per_thread = max(CHUNK_ENTRIES // n_classes, self.n_features + 1)
        self.chunk_rows = self.n_threads * math.ceil(rows_per_thread / WHOLE_TILES) * WHOLE_TILES
        # The one `Probabilities` that may hold memory, which is freed once no solver refers to it.
        self.latest: WeakSet[Probabilities] = WeakSet()

    @property
    def rough(self) -> "ChunkedLoss":
        if not self.is_chunked:
            return self
        design = in_float32(self.design, self.column_bounds, self.mean_weight)
        if design is self.design:
            return self
        rough = copy(self)  # which shares `latest`
        rough.design = design
        rough.exact = self
        return rough

    def chunks(self, chunk_rows: int) -> Iterator[MemoryLoss]:
        """Yield the loss of each chunk of rows."""
        labels, weights, offsets = self.target
        for start in range(0, len(labels), chunk_rows):
            rows = slice(start, start + chunk_rows)
            target = make_target(labels[rows], weights[rows], offsets[:, rows], self.n_classes)
            chunk = MemoryLoss(self.design.row_range(rows), target, self.n_classes, self.meter)
            chunk.n_draws = self.n_draws
            if "scan" in vars(self):
                chunk.scan = self.scan[0][rows], self.scan[1]
            yield chunk

    def evaluate(self, coef: np.ndarray, with_matrix: bool = False) -> Evaluation:
        if not self.is_chunked:
            return super().evaluate(coef)
        probabilities = Probabilities(self, coef.copy("K"))
        sums = ((at.value, at.gradient, int(at.saturated)) for at, _ in probabilities.compute())
        value, gradient, n_saturated = reduce(add_up, sums)
        return Evaluation(value, gradient, n_saturated > 0, ChunkedHessian(self.exact or self, probabilities))


class Probabilities:
    """The rows' probabilities at `coef`, as an array of classes × rows for each chunk."""

    def __init__(self, loss: ChunkedLoss, coef: np.ndarray) -> None:
        self.loss = loss
        self.coef = coef
        self.kept: list[np.ndarray] = []  # empty if they must be computed again

    def __iter__(self) -> Iterator[np.ndarray]:
        return iter(self.kept) if self.kept else (state for _, state in self.compute())

    def compute(self) -> Iterator[tuple[Evaluation, np.ndarray]]:
        """Yield each chunk's evaluation and probabilities. They take the memory of those kept last."""
        loss = self.loss
        spare: list[np.ndarray] = []
        if loss.latest:
            earlier = loss.latest.pop()
            spare, earlier.kept = earlier.kept, []
        states = []
        for chunk in loss.chunks(loss.chunk_rows):
            state = spare.pop(0) if spare else np.empty((loss.n_classes, chunk.design.n_rows), np.float32)
            if loss.keeps_probabilities:
                states.append(state)
            loss.meter.entries += chunk.n_entries
            yield chunk.evaluate_into(state, self.coef), state
        self.kept = states
        loss.latest.add(self)


class ChunkedHessian(MemoryHessian):
    """Its `loss` may have fewer columns than the one that gave the `probabilities`."""

    loss: ChunkedLoss

    def __init__(self, loss: ChunkedLoss, probabilities: Probabilities) -> None:
        self.loss = loss
        self.probabilities = probabilities

    @cached_property
    def state(self) -> np.ndarray:  # type: ignore[override]
        """The whole table, for SGD, coordinate descent and the search for separation, which need it."""
        return np.hstack(list(self.probabilities), dtype=np.float64)

    def parts(self, dtype: type = np.float32) -> Iterator[MemoryHessian]:
        """Yield each chunk's Hessian, with a `state` of this dtype."""
        chunks = self.loss.chunks(self.probabilities.loss.chunk_rows)
        for state, chunk in zip(self.probabilities, chunks, strict=True):
            yield MemoryHessian(chunk, converted(state, dtype))

    def arrowhead(self, n_terms: float = np.inf, lower_bound: bool = False) -> Arrowhead:
        terms_per_row = n_terms / self.loss.n_rows
        parts = (part for part in self.parts(np.float64) if part.loss.n_rows)
        matrices = (part.arrowhead(terms_per_row * part.loss.n_rows, lower_bound) for part in parts)
        matrix = reduce(add_up, matrices)
        self.loss.n_draws += 1
        if not lower_bound:
            self.loss.note_matrix(matrix)
        return matrix

    def product(self, direction: np.ndarray) -> np.ndarray:
        return reduce(add_up, (part.product(direction) for part in self.parts()))

    def rough_product(self, direction: np.ndarray) -> np.ndarray:
        return ChunkedHessian(self.loss.rough, self.probabilities).product(direction)

    def project(self, directions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return reduce(add_up, (part.project(directions) for part in self.parts(np.float64)))

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        moments = reduce(add_up, (part.moments() for part in self.parts()))
        self.loss.note_moments(*moments)
        return moments

    def largest_move(self, step: np.ndarray) -> float:
        return float(np.max([part.largest_move(step) for part in self.parts()]))

    def columns(self, subset: np.ndarray, n_rows: float = np.inf) -> Self:
        """It always keeps all the rows."""
        if len(subset) == self.loss.n_features:
            return self
        return type(self)(self.loss.columns(subset), self.probabilities)

    def pooled(self, classes: slice) -> MemoryHessian:
        return MemoryHessian(self.loss, np.hstack([part.pooled(classes).state for part in self.parts()]))

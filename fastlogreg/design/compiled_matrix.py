"""A design matrix that kernels read.

A pass splits the rows into blocks, one for each thread, and works through a block in cache-sized tiles.
"""

import ctypes
import math
from abc import abstractmethod
from typing import Any

import numpy as np

from fastlogreg import kernels
from fastlogreg.caching import cached_property
from fastlogreg.design.matrix import NO_OFFSETS, DesignMatrix, read_only
from fastlogreg.kernels.arguments import MARGINS, SPARE_ROWS, Sparse
from fastlogreg.kernels.threads import affordable_copies, block_count

# A row's loss takes as long as reading this many entries.
ROW_WORK = 8


def aligned_empty(*shape: int, dtype: Any = np.float64) -> np.ndarray:
    """Return an array that starts on a cache line, so that no vector load straddles two."""
    size = math.prod(shape)
    if not size:
        return np.empty(shape, dtype)
    memory = np.empty(size + 15, dtype)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory.data))
    skip = -address % 64 // memory.itemsize  # entries before the next 64-byte boundary
    return memory[skip : skip + size].reshape(shape)


def aligned_zeros(*shape: int, dtype: Any = np.float64) -> np.ndarray:
    array = aligned_empty(*shape, dtype=dtype)
    array.fill(0)
    return array


def added_up(parts: np.ndarray, n_jobs: int | None) -> np.ndarray:
    """Return `parts.sum(axis=0)`, for a contiguous array, as float64."""
    if len(parts) == 1:
        return parts[0].astype(np.float64, copy=False)
    total = aligned_empty(*parts.shape[1:])
    n_blocks = block_count(parts.size, n_jobs)
    kernels.passes.add_blocks(n_blocks, parts.reshape(len(parts), -1), total.reshape(-1))
    return total


class CompiledMatrix(DesignMatrix):
    is_compiled = True
    storage: Any  # the `Dense`, `Sparse` or `Tabular` record that kernels read
    work_dtype: Any = np.float64  # of a pass's tiles, margins and sums

    @abstractmethod
    def tile_shape(self, n_outputs: int) -> tuple[int, tuple[int, int]]:
        """Return the number of rows in a tile, and the shape of the tile's scratch array."""

    def reader(self, n_outputs: int) -> tuple[Any, int, tuple[int, int]]:
        """Return the storage as a pass with this many outputs reads it, followed by its `tile_shape`."""
        return self.storage, *self.tile_shape(n_outputs)

    @abstractmethod
    def packed_shape(self, n_outputs: int) -> tuple[int, ...]:
        """Return the shape of coefficients, and of sums over rows, as kernels lay them out."""

    @abstractmethod
    def pack(self, coef: np.ndarray) -> np.ndarray:
        """Convert coefficients, with one row for each output, to the kernels' layout."""

    @abstractmethod
    def unpack(self, packed: np.ndarray) -> np.ndarray:
        """Convert an array in the kernels' layout to outputs × (features + 1)."""

    @cached_property
    @abstractmethod
    def by_column(self) -> tuple[Sparse, np.ndarray]:
        """Return a centred copy of X in CSC form, and the index in that copy of each column."""

    def block_count(self, n_outputs: int) -> int:
        """Return how many blocks of rows a pass with this many outputs is split into."""
        # Each block has sums of its own to clear and add up, which must not cost more than its rows do.
        work = self.n_entries + ROW_WORK * self.n_rows
        n_blocks = min(block_count(work * n_outputs, self.n_jobs), max(1, work // (self.n_features + 1)))
        return min(n_blocks, affordable_copies(8 * n_outputs * self.n_features, n_blocks))

    @cached_property
    def _scratch(self) -> dict[int, tuple[int, Any, np.ndarray, np.ndarray]]:
        return {}

    def scratch(self, n_outputs: int) -> tuple[int, Any, np.ndarray, np.ndarray]:
        """Return the first arguments of every pass: the block count, storage, tiles and work space."""
        if n_outputs not in self._scratch:
            for other in self._scratch.keys() - {1}:  # models that share passes dwindle one by one
                del self._scratch[other]
            n_blocks = self.block_count(n_outputs)
            storage, tile_rows, shape = self.reader(n_outputs)
            work = aligned_zeros(n_blocks, SPARE_ROWS + n_outputs, tile_rows, dtype=self.work_dtype)
            tiles = aligned_zeros(n_blocks, *shape, dtype=self.work_dtype)
            self._scratch[n_outputs] = n_blocks, storage, tiles, work
        return self._scratch[n_outputs]

    def new_sums(self, n_outputs: int) -> np.ndarray:
        """Allocate the array in which a pass leaves each block's sums. `total` adds them up."""
        n_blocks = self.scratch(n_outputs)[0]
        return aligned_empty(n_blocks, *self.packed_shape(n_outputs), dtype=self.work_dtype)

    def total(self, sums: np.ndarray) -> np.ndarray:
        """Add up the blocks' sums, as outputs × (features + 1)."""
        return self.unpack(added_up(sums, self.n_jobs))

    def sums(self, weights: np.ndarray) -> np.ndarray:
        sums = self.new_sums(len(weights))
        kernels.passes.moments(*self.scratch(len(weights)), read_only(weights), False, sums, sums)
        return self.total(sums)

    def moments(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        sums, square_sums = self.new_sums(len(weights)), self.new_sums(len(weights))
        kernels.passes.moments(*self.scratch(len(weights)), read_only(weights), True, sums, square_sums)
        return self.total(sums), self.total(square_sums)

    def norms(self, scales: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        scratch = self.scratch(1)
        row_norms = np.empty(self.n_rows, np.float32)
        square_bounds = np.zeros((scratch[0], 2, self.packed_shape(1)[-1]))
        padded_scales = np.zeros((1, self.n_features + 1))
        padded_scales[0, :-1] = scales
        kernels.passes.scan(*scratch, self.pack(padded_scales), row_norms, square_bounds)
        largest = square_bounds[0, 0] if len(square_bounds) == 1 else square_bounds[:, 0].max(axis=0)
        return row_norms, np.sqrt(self.unpack(largest.reshape(self.packed_shape(1)))[0])

    def predict(
        self, coef: np.ndarray, intercept: np.ndarray, offsets: np.ndarray = NO_OFFSETS, kind: int = MARGINS
    ) -> np.ndarray:
        scratch = self.scratch(len(coef))
        out = np.empty((self.n_rows, len(coef) if kind == MARGINS else max(2, len(coef))))
        finite = np.empty(scratch[0], bool)
        link = None if kind == MARGINS else kind
        kernels.passes.predict(*scratch, self.pack(coef), intercept, offsets, link, out, finite)
        if not finite.all():
            self.refuse_margins()
        return out

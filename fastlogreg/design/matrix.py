"""Defines `DesignMatrix`, the operations that dense and sparse matrices in memory have in common.

An output is one row of coefficients: there is one for two classes, and otherwise one for each class. A pass
splits the rows into blocks, one for each thread, and works through a block in cache-sized tiles.
"""

import ctypes
import math
from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, Self

import numpy as np

from fastlogreg.kernels import passes
from fastlogreg.kernels.link import MARGINS, SPARE_ROWS
from fastlogreg.kernels.threads import block_count
from fastlogreg.kernels.tiles import Sparse
from fastlogreg.messages import RowError

# The square of a larger value, summed over rows, could overflow.
LARGEST_VALUE = 1e100
# The size of the sample of rows, spread over the whole matrix, from which column scales are estimated.
PILOT_ROWS = 1024
# The scale of a column that is constant in that sample. Rows in which it does vary get a huge scaled row
# norm, so every subsample includes them.
UNSEEN_SCALE = 1e30
GOLDEN_RATIO = (5**0.5 - 1) / 2


def read_only(array: np.ndarray) -> np.ndarray:
    """Return a read-only view. Numba compiles apart for these, so all users' arrays go in as such."""
    view = array.view(np.ndarray)
    view.flags.writeable = False
    return view


NO_WEIGHTS = read_only(np.empty(0))
NO_OFFSETS = read_only(np.empty((0, 0)))


def aligned_empty(*shape: int) -> np.ndarray:
    """Return a float64 array that starts on a cache line, so that no vector load straddles two."""
    size = math.prod(shape)
    if not size:
        return np.empty(shape)
    memory = np.empty(size + 7)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory.data))
    skip = -address % 64 // 8  # entries before the next 64-byte boundary
    return memory[skip : skip + size].reshape(shape)


def aligned_zeros(*shape: int) -> np.ndarray:
    array = aligned_empty(*shape)
    array.fill(0)
    return array


def stratum_positions(count: int) -> np.ndarray:
    strata = np.arange(count)
    return strata + strata * GOLDEN_RATIO % 1


FIRST_POSITIONS = stratum_positions(128)  # every fit needs these, and a small one would notice their cost


def spread_rows(n_rows: int, count: int) -> np.ndarray:
    """Return a deterministic stratified sample of up to `count` row numbers, one from each equal stratum.

    The position within a stratum follows the golden-ratio sequence, so periodic data does not bias it.
    """
    if n_rows <= count:
        return np.arange(n_rows)
    positions = FIRST_POSITIONS[:count] if count <= len(FIRST_POSITIONS) else stratum_positions(count)
    return (positions * (n_rows / count)).astype(np.intp)


def describe_value(value: float) -> str:
    """Name a value that is not finite or is too large."""
    if np.isnan(value):
        return "NaN"
    return "infinity" if np.isinf(value) else f"{value:g}, which is too large,"


def refuse_value(value: float, row: int, column: int) -> None:
    """Raise the ValueError for such an entry of X."""
    raise RowError(f"Input X contains {describe_value(value)} at row ", row, f", column {column}.")


class DesignMatrix(ABC):
    """The matrix `X - centre` in memory, with a last column of ones if it has an intercept."""

    storage: Any  # the `tiles.Dense` or `tiles.Sparse` that kernels read
    n_rows: int
    n_features: int
    n_entries: int
    centre: np.ndarray
    has_intercept: bool
    n_jobs: int | None
    order: str  # the memory order of coefficients, "C" or "F", that `pack` handles fastest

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

    @abstractmethod
    def costs(self, n_outputs: int) -> tuple[float, float]:
        """Estimate the times of a pass and of a term of the Hessian, in the units of `Shape.pass_cost`."""

    @abstractmethod
    def take(self, rows: np.ndarray | None, columns: np.ndarray | None) -> Self:
        """Return a copy of these rows and columns; None means all."""

    @cached_property
    @abstractmethod
    def by_column(self) -> tuple[Sparse, np.ndarray]:
        """Return a centred copy of X in CSC form, and the index in that copy of each column."""

    @abstractmethod
    def mean_squares(self, rows: np.ndarray) -> np.ndarray:
        """Estimate the mean square of each centred column from `rows`."""

    @abstractmethod
    def refuse_bad_values(self) -> None:
        """Raise a ValueError that locates a value that is not finite or is too large, if there is one."""

    def used_columns(self) -> np.ndarray:
        """Return the indices of the columns that have a stored entry."""
        return np.arange(self.n_features)

    def block_count(self, n_outputs: int) -> int:
        """Return how many blocks of rows a pass with this many outputs is split into."""
        # Each block has sums of its own to clear and add up, which must not cost more than its rows do.
        affordable = max(1, self.n_entries // (2 * self.n_features + 1))
        return min(block_count((self.n_entries + 8 * self.n_rows) * n_outputs, self.n_jobs), affordable)

    @cached_property
    def _scratch(self) -> dict[int, tuple[int, Any, np.ndarray, np.ndarray]]:
        return {}

    def scratch(self, n_outputs: int) -> tuple[int, Any, np.ndarray, np.ndarray]:
        """Return the first arguments of every pass: the block count, storage, tiles and work space."""
        if n_outputs not in self._scratch:
            n_blocks = self.block_count(n_outputs)
            storage, tile_rows, shape = self.reader(n_outputs)
            work = aligned_zeros(n_blocks, SPARE_ROWS + n_outputs, tile_rows)
            tiles = aligned_zeros(n_blocks, *shape)
            self._scratch[n_outputs] = n_blocks, storage, tiles, work
        return self._scratch[n_outputs]

    def new_sums(self, n_outputs: int) -> np.ndarray:
        """Allocate the array in which a pass leaves each block's sums. `total` adds them up."""
        n_blocks = self.scratch(n_outputs)[0]
        return aligned_empty(n_blocks, *self.packed_shape(n_outputs))

    def total(self, sums: np.ndarray) -> np.ndarray:
        """Add up the blocks' sums, as outputs × (features + 1)."""
        if len(sums) == 1:
            return self.unpack(sums[0])
        n_blocks = block_count(sums.size, self.n_jobs)
        if n_blocks == 1:
            return self.unpack(sums.sum(axis=0))
        total = np.empty(sums.shape[1:])
        passes.add_blocks(n_blocks, sums.reshape(len(sums), -1), total.reshape(-1))
        return self.unpack(total)

    def sums(self, weights: np.ndarray) -> np.ndarray:
        """Return `weights @ X`, where `weights` is outputs × rows."""
        sums = self.new_sums(len(weights))
        passes.moments(*self.scratch(len(weights)), read_only(weights), False, sums, sums)
        return self.total(sums)

    def moments(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return `weights @ X` and `weights @ X²`, with X squared entry by entry."""
        sums, square_sums = self.new_sums(len(weights)), self.new_sums(len(weights))
        passes.moments(*self.scratch(len(weights)), read_only(weights), True, sums, square_sums)
        return self.total(sums), self.total(square_sums)

    def scan(self, sample_rows: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """Return `scan_scaled` with each column scaled by 1 / its mean square over `sample_rows`.

        Without `sample_rows` the scales are zero, so every scaled row norm is 1.
        """
        scales = np.zeros(self.n_features)
        if sample_rows is not None:
            with np.errstate(all="ignore"):
                squares = self.mean_squares(sample_rows)
                scales = np.where(squares > 1 / LARGEST_VALUE, 1 / squares, UNSEEN_SCALE)
        return self.scan_scaled(scales)

    def scan_scaled(self, scales: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return `norms(scales)`, or raise a ValueError if a value is not finite or is too large."""
        row_norms, column_bounds = self.norms(scales)
        # Written so that NaN, which fails every comparison, counts as bad.
        if not (column_bounds.max() <= LARGEST_VALUE and row_norms.max(initial=1) >= 1):
            self.refuse_bad_values()
        return row_norms, column_bounds

    def norms(self, scales: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the scaled row norms, `1 + scales @ x²` for each row x, and the column bounds.

        A column bound is at least the largest absolute value in the column. The intercept's comes last.
        """
        scratch = self.scratch(1)
        row_norms = np.empty(self.n_rows, np.float32)
        square_bounds = np.zeros((scratch[0], 2, self.packed_shape(1)[-1]))
        padded_scales = np.zeros((1, self.n_features + 1))
        padded_scales[0, :-1] = scales
        passes.scan(*scratch, self.pack(padded_scales), row_norms, square_bounds)
        by_block = square_bounds[:, 0, : self.n_features + 1]
        return row_norms, np.sqrt(by_block[0] if len(by_block) == 1 else by_block.max(axis=0))

    def predict(
        self, coef: np.ndarray, intercept: np.ndarray, offsets: np.ndarray = NO_OFFSETS, kind: int = MARGINS
    ) -> np.ndarray:
        """Return margins (rows × outputs), or probabilities or their logarithms (rows × classes)."""
        scratch = self.scratch(len(coef))
        out = np.empty((self.n_rows, len(coef) if kind == MARGINS else max(2, len(coef))))
        finite = np.empty(scratch[0], bool)
        passes.predict(*scratch, self.pack(coef), intercept, offsets, kind, out, finite)
        if not finite.all():
            self.refuse_bad_values()
            raise ValueError("The margins are not finite: check the coefficients and the intercept.")
        return out

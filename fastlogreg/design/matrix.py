"""Defines `DesignMatrix`, the operations that all matrices in memory have in common.

An output is one row of coefficients: there is one for two classes, and otherwise one for each class.
"""

from abc import ABC, abstractmethod
from copy import copy
from typing import Any, NoReturn, Self

import numpy as np

from fastlogreg.kernels.arguments import MARGINS
from fastlogreg.messages import RowError

# The square of a larger value, summed over rows, could overflow.
LARGEST_VALUE = 1e100
# The size of the sample of rows, spread over the whole matrix, from which column scales are estimated.
PILOT_ROWS = 1024
# The scale of a column that is constant in that sample. Rows in which it does vary get a huge scaled row
# norm, so every subsample includes them.
UNSEEN_SCALE = 1e30
# Relative noise that sums and quotients leave in a column. Float32 has few bits, so less is put down to it.
FLOAT64_RESOLUTION = 8 * float(np.finfo(np.float64).eps)
FLOAT32_RESOLUTION = 2 * float(np.finfo(np.float32).eps)
MARGINS_NOT_FINITE = "The margins are not finite: check the coefficients and the intercept."
GOLDEN_RATIO = (5**0.5 - 1) / 2


def read_only(array: np.ndarray) -> np.ndarray:
    """Return a read-only view. Numba compiles apart for these, so all users' arrays go in as such."""
    view = array.view(np.ndarray)
    view.flags.writeable = False
    return view


NO_WEIGHTS = read_only(np.empty(0))
NO_OFFSETS = read_only(np.empty((0, 0)))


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


def resolution_of(values: Any) -> float:
    return FLOAT32_RESOLUTION if values.dtype.char in "ef" else FLOAT64_RESOLUTION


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

    is_compiled: bool  # whether kernels do the work, and not NumPy
    is_sparse = False  # whether most columns are zero in most rows, and cost nothing there
    is_mapped = False  # whether the values lie in a memory map, and so may not fit in memory
    wide_features = np.empty(0, np.intp)  # the levels of a factor that Hessians hold as a diagonal
    dtype: np.dtype  # of the stored values
    n_rows: int
    n_features: int
    n_entries: int
    centre: np.ndarray
    has_intercept: bool
    n_jobs: int | None

    @abstractmethod
    def costs(self, n_outputs: int) -> tuple[float, float]:
        """Estimate the times of a pass and of a term of the Hessian, in the units of `Shape.pass_cost`."""

    @abstractmethod
    def take(self, rows: np.ndarray | None, columns: np.ndarray | None) -> Self:
        """Return a copy of these rows and columns; None means all."""

    def row_range(self, rows: slice) -> Self:
        """Return these consecutive rows, as a view if the format allows that."""
        return self.take(np.arange(self.n_rows)[rows], None)

    @abstractmethod
    def mean_squares(self, rows: np.ndarray) -> np.ndarray:
        """Estimate the mean square of each centred column from `rows`."""

    @abstractmethod
    def refuse_bad_values(self) -> None:
        """Raise a ValueError that locates a value that is not finite or is too large, if there is one."""

    def used_columns(self) -> np.ndarray:
        """Return the indices of the columns that have a stored entry."""
        return np.arange(self.n_features)

    @abstractmethod
    def sums(self, weights: np.ndarray) -> np.ndarray:
        """Return `weights @ X`, where `weights` is outputs × rows."""

    @abstractmethod
    def moments(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return `weights @ X` and `weights @ X²`, with X squared entry by entry."""

    def on_one_thread(self) -> Self:
        """Return the same matrix with work space of its own, so that another thread may use it meanwhile."""
        alone = copy(self)
        alone.n_jobs = 1
        for cached in ("_scratch", "copied"):
            vars(alone).pop(cached, None)
        return alone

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

    @abstractmethod
    def norms(self, scales: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the scaled row norms, `1 + scales @ x²` for each row x, as float32, and the column bounds.

        A column bound is at least the largest absolute value in the column. The intercept's comes last.
        """

    @abstractmethod
    def predict(
        self, coef: np.ndarray, intercept: np.ndarray, offsets: np.ndarray = NO_OFFSETS, kind: int = MARGINS
    ) -> np.ndarray:
        """Return margins (rows × outputs), or probabilities or their logarithms (rows × classes)."""

    def refuse_margins(self) -> NoReturn:
        """Raise the ValueError that says why some margins are not finite."""
        self.refuse_bad_values()
        raise ValueError(MARGINS_NOT_FINITE)

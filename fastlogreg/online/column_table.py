"""The diagonal quadratics of a stream, stored only for the columns in use."""

import numpy as np

from fastlogreg import kernels
from fastlogreg.design.wide_zeros import scattered


class ColumnTable:
    """Maps a column to its quadratics, outputs × (COEF, GRADIENT, CURVATURE). The intercept comes last.

    Each column also has the time of its last update, which is the stream's total weight at that point.
    """

    def __init__(self, n_features: int, n_outputs: int) -> None:
        # Slot 0 is all zeros, and stands for every column that is not in use. The system commits the pages of
        # `slots` only as they are written.
        self.slots = np.zeros(n_features + 1, np.int32)
        self.n_slots = np.ones(1, np.int32)  # an array, so that a kernel changes it along with the rest
        self.quadratics = np.zeros((1, n_outputs, 3))
        self.times = np.zeros(1)

    def used_columns(self) -> np.ndarray:
        return np.flatnonzero(self.slots)

    def gather(self, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return copies of the quadratics and times of these columns."""
        slots = self.slots.take(columns)
        return self.quadratics.take(slots, axis=0), self.times.take(slots)

    def store(self, columns: np.ndarray, quadratics: np.ndarray, time: float) -> None:
        """Overwrite the entries of distinct columns, in one call that Ctrl-C cannot cut short."""
        self.reserve(int(self.n_slots[0]) + len(columns) - int(np.count_nonzero(self.slots.take(columns))))
        table = self.quadratics.reshape(len(self.times), -1)
        values = np.require(quadratics, requirements=["C", "W"]).reshape(len(columns), table.shape[1])
        columns = np.require(columns, np.intp, ["C", "W"])
        kernels.column_slots.store_columns(
            columns, values, float(time), self.slots, self.n_slots, table, self.times
        )

    def restore(self, columns: np.ndarray, quadratics: np.ndarray, times: np.ndarray | float) -> None:
        """Fill an empty table with columns that each have their own time. This needs no kernel."""
        if quadratics.shape != (len(columns), *self.quadratics.shape[1:]):
            raise ValueError(f"the quadratics of {len(columns)} columns have the shape {quadratics.shape}")
        if len(columns) and not (columns[0] >= 0 and (np.diff(columns) > 0).all()):
            raise ValueError("the columns are not in rising order")
        used = slice(1, len(columns) + 1)
        self.reserve(used.stop)
        self.slots = scattered(self.slots.shape, (columns,), np.arange(1, used.stop), dtype=np.int32)
        self.quadratics[used] = quadratics
        self.times[used] = times
        self.n_slots[0] = used.stop

    def reserve(self, n_slots: int) -> None:
        """Make room for this many slots, growing by half so that each costs a constant."""
        if n_slots > len(self.times):
            capacity = max(n_slots, 3 * len(self.times) // 2)
            quadratics = np.zeros((capacity, *self.quadratics.shape[1:]))
            times = np.zeros(capacity)
            quadratics[: len(self.times)] = self.quadratics
            times[: len(self.times)] = self.times
            vars(self).update(quadratics=quadratics, times=times)

"""What design matrices over a NumPy array share, whether kernels or NumPy compute with them."""

import numpy as np

from fastlogreg.design.matrix import LARGEST_VALUE, DesignMatrix, refuse_value
from fastlogreg.kernels.tasks import OPERATION, map_slices

# Entries that NumPy code examines at once, which limits the size of its temporary arrays.
SCAN_ENTRIES = 2**20


class ArrayMatrix(DesignMatrix):
    array: np.ndarray  # not centred

    def __init__(
        self, X: np.ndarray, n_jobs: int | None, has_intercept: bool = False, centre: np.ndarray | None = None
    ) -> None:
        self.array = X
        self.dtype = X.dtype
        self.n_jobs = n_jobs
        self.has_intercept = has_intercept
        self.n_rows, self.n_features = X.shape
        self.n_entries = X.size
        self.centre = np.zeros(self.n_features) if centre is None else centre

    @staticmethod
    def centre_of(X: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return each column's median over `rows`.

        Unlike means, medians ignore sentinel values, and make constant columns exactly zero.
        """
        centre = np.empty(X.shape[1])

        def find_medians(columns: slice) -> None:
            sample = X[rows, columns]
            sample.sort(axis=0)
            centre[columns] = sample[len(rows) // 2]

        map_slices(find_medians, len(centre), 7 * OPERATION * len(rows) * len(centre))
        return centre

    def mean_squares(self, rows: np.ndarray) -> np.ndarray:
        step = 1 + len(rows) * self.n_features // SCAN_ENTRIES
        sample = self.array[rows[::step]] - self.centre
        return np.einsum("ij,ij->j", sample, sample) / len(sample)

    def refuse_bad_values(self) -> None:
        step = 1 + SCAN_ENTRIES // self.n_features
        for start in range(0, self.n_rows, step):
            bad = ~(np.abs(self.array[start : start + step], dtype=np.float64) <= LARGEST_VALUE)
            if bad.any():
                row, column = np.argwhere(bad)[0]
                refuse_value(self.array[start + row, column], start + row, column)

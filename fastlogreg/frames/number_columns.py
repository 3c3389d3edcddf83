"""A table's numeric columns where they lie, for a table whose copy as one block would be large."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fastlogreg.kernels.tasks import map_slices, map_tasks


@dataclass(frozen=True)
class ChunkedColumns:
    """Stands in for a block of rows × columns. Each column is a list of chunks, in a dtype of its own."""

    n_rows: int
    chunks: Sequence[list[np.ndarray]]

    def __len__(self) -> int:
        return self.n_rows

    @property
    def shape(self) -> tuple[int, int]:
        return self.n_rows, len(self.chunks)


NumberColumns = np.ndarray | ChunkedColumns


def chunks_of(numbers: NumberColumns, j: int) -> list[np.ndarray]:
    return [numbers[:, j]] if isinstance(numbers, np.ndarray) else numbers.chunks[j]


def column_of(numbers: NumberColumns, j: int) -> np.ndarray:
    """Return one column in one piece, which is a copy only if it has several."""
    chunks = chunks_of(numbers, j)
    return chunks[0] if len(chunks) == 1 else np.concatenate(chunks)


def float_sums(numbers: NumberColumns) -> np.ndarray:
    """Return sums that are NaN or huge for each column that holds such a value. Integers are not read."""
    n_rows, n_columns = numbers.shape
    work = n_rows * n_columns
    if isinstance(numbers, np.ndarray):
        return np.sum(map_slices(lambda rows: np.einsum("ij->j", numbers[rows]), n_rows, work), axis=0)

    def column_sum(chunks: list[np.ndarray]) -> float:
        floats = (chunk for chunk in chunks if chunk.dtype.kind == "f")
        return sum(np.einsum("i->", chunk, dtype=np.float64).item() for chunk in floats)

    return np.array(map_tasks(column_sum, numbers.chunks, work))


def weighted_sums(numbers: NumberColumns, weights: np.ndarray) -> np.ndarray:
    if isinstance(numbers, np.ndarray):
        return np.einsum("ij,i->j", numbers, weights)
    return np.array([np.einsum("i,i", column_of(numbers, j), weights) for j in range(numbers.shape[1])])

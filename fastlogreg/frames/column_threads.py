"""Works on several columns at once, in steps for which NumPy and the frame libraries release the GIL."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fastlogreg.kernels.threads import block_count


def map_columns(
    function: Callable[[Any], Any], columns: Sequence[Any], n_cells: int, n_jobs: int | None
) -> list[Any]:
    """Return `function` of each column, on as many threads as `n_cells` of work repay."""
    n_threads = min(len(columns), block_count(n_cells, n_jobs))
    if n_threads < 2:
        return list(map(function, columns))
    with ThreadPoolExecutor(n_threads) as pool:
        return list(pool.map(function, columns))

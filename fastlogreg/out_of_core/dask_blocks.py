"""Dask arrays and data frames as blocks of rows, with y and the like rechunked to match. Imports Dask."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import dask
import numpy as np
import scipy.sparse as sp

from fastlogreg.inputs.arrays import check_length, check_shape, check_weights
from fastlogreg.inputs.labels import as_labels
from fastlogreg.out_of_core.batch import RawBatch, length
from fastlogreg.out_of_core.dask_parts import DaskParts, identity, persist_on_cluster, task
from fastlogreg.out_of_core.first_pass import read_parts
from fastlogreg.out_of_core.parts import Place
from fastlogreg.problem import Problem, Reading


class Blocks(NamedTuple):
    """Holds a Dask collection as delayed blocks of rows."""

    blocks: list[Any]
    lengths: list[int] | None  # None if Dask does not know them

    def compute_lengths(self) -> list[int]:
        """Return the blocks' lengths, making a pass over them if they are unknown."""
        return self.lengths or list(dask.compute(*(task("length", length, block) for block in self.blocks)))


def hstack_blocks(*blocks: Any) -> Any:
    """Join dense or sparse blocks that hold different columns of the same rows."""
    return sp.hstack(blocks, format="csr") if any(map(sp.issparse, blocks)) else np.hstack(blocks)


def blocks_of(collection: Any) -> Blocks:
    """Split a Dask collection into blocks of whole rows."""
    # Optimised apart, X and y would each redo their common steps, and a shuffle could misalign their rows.
    grid = collection.to_delayed(optimize_graph=False)
    if not hasattr(collection, "chunks"):
        return Blocks(list(grid), None)
    grid_rows = grid.reshape(len(grid), -1)
    blocks = [row[0] if len(row) == 1 else task("join", hstack_blocks, *row) for row in grid_rows]
    return Blocks(blocks, None if np.isnan(collection.shape[0]) else list(collection.chunks[0]))


def concatenate_slices(cuts: list[slice], *blocks: Any) -> np.ndarray:
    """Join one slice of each block into an array."""
    return np.concatenate([np.asarray(block)[cut] for block, cut in zip(blocks, cuts, strict=True)])


def rechunk(values: Any, lengths: list[int], name: str) -> list[Any]:
    """Cut `Blocks`, or an array in this process, into blocks of these lengths."""
    spans = list(pairwise(accumulate(lengths, initial=0)))
    if not isinstance(values, Blocks):
        check_length(values, sum(lengths), name)
        return [values[start:stop] for start, stop in spans]
    current_lengths = values.compute_lengths()
    check_length(np.broadcast_to(0, sum(current_lengths)), sum(lengths), name)
    if current_lengths == lengths:
        return values.blocks
    starts = np.cumsum([0, *current_lengths[:-1]])
    blocks = []
    for start, stop in spans:
        first = int(np.searchsorted(starts, start, "right")) - 1
        last = max(first + 1, int(np.searchsorted(starts, stop)))
        cuts = [slice(max(0, start - begins), stop - begins) for begins in starts[first:last]]
        blocks.append(task("cut", partial(concatenate_slices, cuts), *values.blocks[first:last]))
    return blocks


def as_column(values: Any, name: str) -> Any:
    """Return a per-row argument as `Blocks`, as an array, or as one value for all the rows."""
    if dask.is_dask_collection(values):
        return blocks_of(values) if values.ndim else values.compute().item()
    if name == "y":
        return as_labels(values)
    return np.asanyarray(values) if np.ndim(values) else np.asarray(values).item()


def aligned_parts(build: Callable[..., Any], X: Any, persist: bool = False, **per_row: Any) -> DaskParts:
    """Return parts that are `build(X, *per_row)` for each block of rows. With `persist`, workers keep X."""
    check_shape(X.shape if hasattr(X, "chunks") else X._meta.shape)
    columns = {"X": blocks_of(X)} | {name: as_column(values, name) for name, values in per_row.items()}
    lazy = {name: column for name, column in columns.items() if isinstance(column, Blocks)}
    if persist:
        persisted = persist_on_cluster({name: column.blocks for name, column in lazy.items()})
        lazy = {name: column._replace(blocks=persisted[name]) for name, column in lazy.items()}
    columns |= lazy
    blocks, lengths = columns.pop("X")

    def is_aligned_with_x(column: Any) -> bool:
        """Return whether the column and X have equally many blocks, all of unknown length.

        Such blocks are assumed to hold the same rows.
        """
        return (
            isinstance(column, Blocks)
            and not (lengths or column.lengths)
            and len(column.blocks) == len(blocks)
        )

    to_rechunk = [
        name
        for name, column in columns.items()
        if isinstance(column, Blocks | np.ndarray) and not is_aligned_with_x(column)
    ]
    sizes = lengths or []
    n_passes = 0
    if to_rechunk and lengths is None:
        sizes = lazy["X"].compute_lengths()
        n_passes = 1
    column_blocks = []
    for name, column in columns.items():
        if name in to_rechunk:
            column_blocks.append(rechunk(column, sizes, name))
        elif name in lazy:
            column_blocks.append(column.blocks)
        else:
            column_blocks.append([column] * len(blocks))
    starts: Sequence[int | None] = list(accumulate(sizes, initial=0)) if sizes else [None] * len(blocks)
    places = [Place(f"block {number}", starts[number]) for number in range(len(blocks))]
    arguments = [list(part) for part in zip(blocks, *column_blocks, strict=True)]
    return DaskParts(places, arguments, build, n_passes)


def read_dask(X: Any, y: Any, reading: Reading, sample_weight: Any, offset: Any, trials: Any) -> Problem:
    """Return the problem that a Dask X and its labels pose."""
    parts = aligned_parts(
        RawBatch, X, persist=True, y=y, sample_weight=sample_weight, offset=offset, trials=trials
    )
    return read_parts(parts, reading)


def weighted_score(score: Callable[..., float], X: Any, y: Any, sample_weight: Any, offset: Any) -> Any:
    """Return one block's score times its weight, and that weight. Return None if it has no weight."""
    check_length(y, length(X), "y")
    weights = check_weights(sample_weight, len(y))
    weight = len(y) if weights is None else weights.sum()
    return np.array([score(X, y, weights, offset=offset), 1]) * weight if weight else None


def mean_score(score: Callable[..., float], X: Any, y: Any, sample_weight: Any, offset: Any) -> float:
    """Return the weighted mean of the blocks' scores."""
    parts = aligned_parts(partial(weighted_score, score), X, y=y, sample_weight=sample_weight, offset=offset)
    if (sums := parts.total(identity, np.add)) is None:
        raise ValueError("X has no rows, or every row's weight is zero.")
    return float(sums[0] / sums[1])


def with_offset(function: Callable[..., np.ndarray], X: Any, offset: Any) -> np.ndarray:
    return function(X, offset=offset)


def lazy_rows(function: Callable[..., np.ndarray], X: Any, offset: Any) -> Any:
    """Return a Dask array of `function(X, offset=)` by block. A trial on no rows raises errors early."""
    import dask.array as da

    parts = aligned_parts(partial(with_offset, function), X, offset=offset)
    empty = np.empty((0, X.shape[1])) if hasattr(X, "chunks") else X._meta
    meta = function(empty, offset=None if offset is None else 0.0)
    lengths = X.chunks[0] if hasattr(X, "chunks") else [np.nan] * len(parts.places)
    blocks = zip(parts.tasks("predict", identity), lengths, strict=True)
    return da.concatenate([da.from_delayed(block, (n, *meta.shape[1:]), meta=meta) for block, n in blocks])

"""Dask arrays and data frames as blocks of rows, with y and the like rechunked to match. Imports Dask."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from operator import attrgetter
from typing import Any, NamedTuple

import dask
import numpy as np

from fastlogreg.deferred import is_sparse_matrix, sp
from fastlogreg.inputs.alignment import has_index, joined_index, misalignment
from fastlogreg.inputs.arrays import check_length, check_shape, count_rows
from fastlogreg.inputs.containers import as_array
from fastlogreg.inputs.labels import as_labels
from fastlogreg.messages import warn
from fastlogreg.out_of_core.coded_batch import RawBatch
from fastlogreg.out_of_core.dask_order import check_same_order, unordered_shuffles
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
        return self.lengths or list(
            dask.compute(*(task("length", count_rows, block) for block in self.blocks))
        )


def hstack_blocks(*blocks: Any) -> Any:
    """Join dense or sparse blocks that hold different columns of the same rows."""
    return sp.hstack(blocks, format="csr") if any(map(is_sparse_matrix, blocks)) else np.hstack(blocks)


def is_dask_array(collection: Any) -> bool:
    """Return whether the collection is an array. A frame answers to the names of its columns too."""
    return hasattr(type(collection), "chunks")


def repair_aliases(blocks: list[Any]) -> None:
    """Rewrite the aliases that `.loc` files under a key that is not theirs. Dask's optimiser loses those."""
    for layer in blocks[0].dask.layers.values():
        for key, node in layer.items():
            if hasattr(node, "target") and node.key != key:
                layer.mapping[key] = node.target


def blocks_of(collection: Any) -> Blocks:
    """Split a Dask collection into blocks of whole rows."""
    # Optimised apart, X and y would each redo their common steps, and a shuffle could misalign their rows.
    grid = collection.to_delayed(optimize_graph=False)
    if not is_dask_array(collection):
        repair_aliases(grid)
        return Blocks(list(grid), None)
    grid_rows = grid.reshape(len(grid), -1)
    blocks = [row[0] if len(row) == 1 else task("join", hstack_blocks, *row) for row in grid_rows]
    return Blocks(blocks, None if np.isnan(collection.shape[0]) else list(collection.chunks[0]))


def concatenate_slices(name: str, cuts: list[slice], *blocks: Any) -> Any:
    """Join one slice of each block. Those of pandas keep their index."""
    pairs = list(zip(blocks, cuts, strict=True))
    if has_index(blocks[0]):
        return sys.modules["pandas"].concat([block.iloc[cut] for block, cut in pairs])
    return np.concatenate([as_array(block, name)[cut] for block, cut in pairs])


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
        blocks.append(task("cut", partial(concatenate_slices, name, cuts), *values.blocks[first:last]))
    return blocks


def as_column(values: Any, name: str) -> Any:
    """Return a per-row argument as `Blocks`, as an array, or as one value for all the rows."""
    if dask.is_dask_collection(values):
        return blocks_of(values) if values.ndim else values.compute().item()
    if name == "y":
        return as_labels(values)
    array = as_array(values, name)
    return array if array.ndim else array.item()


def check_shuffles(columns: dict[str, Any]) -> None:
    """Raise ValueError if a shuffle may have left two of the arguments in different row orders."""
    shuffles = {
        name: unordered_shuffles(column.blocks) if isinstance(column, Blocks) else set()
        for name, column in columns.items()
        if isinstance(column, Blocks | np.ndarray)
    }
    check_same_order(shuffles)


def lengths_of_x(X: Any, x_blocks: Blocks, per_row: dict[str, Any]) -> list[int]:
    """Return the lengths of X's blocks, and warn if the indexes of X and of pandas arguments disagree."""
    indexed = {name: values for name, values in per_row.items() if has_index(values)}
    if indexed and not is_dask_array(X):
        indexes = dask.compute(*(task("index", attrgetter("index"), block) for block in x_blocks.blocks))
        indexed = {"X": joined_index(indexes)} | indexed
        lengths = list(map(len, indexes))
    else:
        lengths = x_blocks.compute_lengths()
    if warning := misalignment(list(indexed), list(indexed.values())):
        warn(warning)
    return lengths


def aligned_parts(build: Callable[..., Any], X: Any, persist: bool = False, **per_row: Any) -> DaskParts:
    """Return parts that are `build(X, *per_row)` for each block of rows. With `persist`, workers keep X."""
    check_shape(X.shape if is_dask_array(X) else X._meta.shape)
    columns = {"X": blocks_of(X)} | {name: as_column(values, name) for name, values in per_row.items()}
    lazy = {name: column for name, column in columns.items() if isinstance(column, Blocks)}
    check_shuffles(columns)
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
    sizes = lengths_of_x(X, lazy["X"], per_row) if to_rechunk or lengths else []
    n_passes = 1 if to_rechunk and lengths is None else 0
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


def fetch_together(arguments: dict[str, Any]) -> list[Any]:
    """Compute the Dask collections among the arguments in one graph, so that they share any shuffle."""
    columns = {name: as_column(values, name) for name, values in arguments.items()}
    check_shuffles(columns)
    lazy = {name: column.blocks for name, column in columns.items() if isinstance(column, Blocks)}
    (computed,) = dask.compute(lazy)
    return [np.concatenate(computed[name]) if name in lazy else values for name, values in arguments.items()]


def score_block(count_correct: Callable[..., np.ndarray], *arguments: Any) -> tuple[np.ndarray, list[str]]:
    """Return the weight of one block's correct rows and of all its rows, and any warnings."""
    notices: list[str] = []
    return count_correct(*arguments, notify=notices.append), notices


def add_scores(
    a: tuple[np.ndarray, list[str]], b: tuple[np.ndarray, list[str]]
) -> tuple[np.ndarray, list[str]]:
    return a[0] + b[0], a[1] or b[1]


def count_correct_by_block(
    count_correct: Callable[..., np.ndarray], X: Any, y: Any, sample_weight: Any, offset: Any
) -> np.ndarray:
    """Return the sum of `count_correct` over the blocks."""
    parts = aligned_parts(
        partial(score_block, count_correct), X, y=y, sample_weight=sample_weight, offset=offset
    )
    sums, notices = parts.total(identity, add_scores)
    for notice in notices:
        warn(notice)
    return sums


def with_offset(function: Callable[..., np.ndarray], X: Any, offset: Any) -> np.ndarray:
    return function(X, offset=offset)


def lazy_rows(function: Callable[..., np.ndarray], X: Any, offset: Any) -> Any:
    """Return a Dask array of `function(X, offset=)` by block. A trial on no rows raises errors early."""
    import dask.array as da

    parts = aligned_parts(partial(with_offset, function), X, offset=offset)
    empty = np.empty((0, X.shape[1])) if is_dask_array(X) else X._meta
    meta = function(empty, offset=None if offset is None else 0.0)
    lengths = X.chunks[0] if is_dask_array(X) else [np.nan] * len(parts.places)
    blocks = zip(parts.tasks("predict", identity), lengths, strict=True)
    return da.concatenate([da.from_delayed(block, (n, *meta.shape[1:]), meta=meta) for block, n in blocks])

"""The reader for Arrow, whose columns pandas can hold too.

Each gain below is for that step alone against `NarwhalsTable`.
"""

import sys
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from fastlogreg.frames.readers.base_table import (
    Factors,
    as_chunk,
    counted_from_one,
)
from fastlogreg.frames.readers.narwhals_table import NarwhalsTable


class ArrowTable(NarwhalsTable):
    """Reads an Arrow table."""

    def _values(self, position: int) -> list[Any]:
        # One row is read 4 times as fast.
        return self.native.column(position).to_pylist()

    def _floats(self, position: int) -> np.ndarray:
        # 200 rows are read 3 times as fast.
        column = self.native.column(position)
        if not sys.modules["pyarrow"].types.is_floating(column.type):
            column = column.cast("float64", safe=False)
        return column.to_numpy()

    def is_one_block(self, positions: Sequence[int]) -> bool:
        return False

    def chunks(self, position: int) -> list[np.ndarray]:
        return arrow_chunks(self.native.column(position))

    def factorize(self, position: int) -> Factors:
        # On 300,000 rows, this is 1.7 times as fast for text, and 13 times for a dictionary.
        return factorize_arrow(self.native.column(position))

    def declared_order(self, position: int) -> list[Any]:
        # narwhals does not say whether a dictionary is ordered.
        return dictionary_order(self.native.column(position))


def factorize_arrow(column: Any) -> Factors:
    """Return a chunked Arrow column as codes and values."""
    import pyarrow as pa

    if not len(column):  # Arrow cannot combine zero chunks of every type
        return np.zeros(0, np.intp), [None]
    chunks = column.dictionary_encode().chunks
    dictionaries = [chunk.dictionary for chunk in chunks]
    indices = [chunk.indices for chunk in chunks]
    dictionary = dictionaries[0]
    if not _are_equal(dictionaries):
        # Arrow's own unification refuses nulls, and more values than the chunks' index type can count.
        merged = pa.chunked_array(dictionaries).dictionary_encode().combine_chunks()
        dictionary = merged.dictionary
        starts = accumulate(map(len, dictionaries[:-1]), initial=0)
        indices = [merged.indices[start:].take(own) for own, start in zip(indices, starts, strict=True)]
    pieces = (own.cast("int64").fill_null(-1) if own.null_count else own for own in indices)
    codes = [counted_from_one(piece.to_numpy(), len(dictionary)) for piece in pieces]
    return np.concatenate(codes), [None, *dictionary.to_pylist()]


def arrow_chunks(column: Any) -> list[np.ndarray]:
    """Return a chunked Arrow column of numbers. Only nulls, booleans and decimals make a copy."""
    types = sys.modules["pyarrow"].types
    is_plain = any(test(column.type) for test in (types.is_floating, types.is_integer, types.is_boolean))
    chunks = (
        chunk if is_plain and not chunk.null_count else chunk.cast("float64", safe=False)
        for chunk in column.chunks
    )
    return [as_chunk(chunk.to_numpy(zero_copy_only=False)) for chunk in chunks]


def _are_equal(arrays: list[Any]) -> bool:
    """Return whether these Arrow arrays all hold the same values."""
    return all(map(arrays[0].equals, arrays[1:]))


def dictionary_order(column: Any) -> list[Any]:
    """Return the values of an Arrow dictionary that is marked as ordered, and the same in every chunk.

    Any other dictionary may list its values in the order in which they happened to appear.
    """
    if not getattr(column.type, "ordered", False):
        return []
    dictionaries = [chunk.dictionary for chunk in column.chunks if chunk.null_count < len(chunk)]
    return dictionaries[0].to_pylist() if dictionaries and _are_equal(dictionaries) else []

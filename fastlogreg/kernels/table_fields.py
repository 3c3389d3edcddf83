"""Reads the fields of a table as float64. One kernel serves any mix of dtypes, told apart at run time."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types, uint64
from numba.extending import intrinsic

from fastlogreg.kernels.arguments import (
    ADDRESS,
    CENTRE,
    DTYPE,
    FIELD_DTYPES,
    FILL,
    SCALE,
    STOP_ROW,
    STRIDE,
    Tabular,
)
from fastlogreg.kernels.jit import inlined, kernel
from fastlogreg.kernels.launch import block_range, parallel
from fastlogreg.kernels.numba_internals import cgutils
from fastlogreg.kernels.simd import BYTE, INDEX, LANES, POINTER, Address, Emitter, element_type


class FieldReader:
    """Emits the loads from one piece of a field, and their conversion."""

    def __init__(self, e: Emitter, piece: Any, conversion: Any) -> None:
        self.e = e
        b = e.builder
        self.start, self.stride, self.dtype = (
            b.load(e.at(piece, INDEX(column)).pointer, typ=INDEX) for column in (ADDRESS, STRIDE, DTYPE)
        )
        self.origin = b.inttoptr(self.start, POINTER)
        self.conversion = [
            b.load(e.at(conversion, INDEX(k)).pointer, typ=conversion.data.element)
            for k in (FILL, SCALE, CENTRE)
        ]

    def for_each_dtype(self, emit: Callable[[np.dtype], None]) -> None:
        b = self.e.builder
        end = b.append_basic_block()
        switch = b.switch(self.dtype, end)
        for code, dtype in enumerate(FIELD_DTYPES):
            case = b.append_basic_block()
            switch.add_case(INDEX(code), case)
            b.position_at_end(case)
            emit(dtype)
            b.branch(end)
        b.position_at_end(end)

    def address(self, row: Any, dtype: np.dtype) -> Address:
        origin = Address(self.origin, element_type(dtype))
        return self.e.advance(origin, self.e.builder.mul(row, self.stride), BYTE)

    def converted(self, value: Any, constants: list[Any]) -> Any:
        b = self.e.builder
        fill, scale, centre = constants
        return b.select(b.fcmp_unordered("uno", value, value), fill, b.fsub(b.fmul(value, scale), centre))

    def gathered(self, row: Any, dtype: np.dtype) -> Any:
        """Return the vector of the rows from this one on, which need not lie side by side."""
        b = self.e.builder
        vector = ir.VectorType(element_type(dtype), LANES)(ir.Undefined)
        for lane in range(LANES):
            address = self.address(b.add(row, INDEX(lane)), dtype)
            vector = b.insert_element(
                vector, b.load(address.pointer, align=1, typ=address.element), INDEX(lane)
            )
        return self.e.as_float64(vector, dtype)

    def number(self, row: Any, dtype: np.dtype) -> Any:
        address = self.address(row, dtype)
        value = self.e.builder.load(address.pointer, align=1, typ=address.element)
        return self.converted(self.e.as_float64(value, dtype), self.conversion)


@intrinsic
def read_run(typing: Any, piece: Any, conversion: Any, first: Any, count: Any, out: Any) -> Any:
    """Write `count` rows of a piece, from row `first` on, to the contiguous `out`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        e = Emitter(context, builder, signature, values)
        piece, conversion, first, count, out = e.args
        field = FieldReader(e, piece, conversion)
        constants = [e.broadcast(constant) for constant in field.conversion]

        def emit(dtype: np.dtype) -> None:
            n_in_vectors = e.last_vector(count)[0]
            vectors = partial(cgutils.for_range_slice, builder, INDEX(0), n_in_vectors, INDEX(LANES))
            is_contiguous = builder.icmp_signed("==", field.stride, INDEX(dtype.itemsize))
            with builder.if_else(is_contiguous) as (contiguous, strided):
                with contiguous, vectors() as (t, _):
                    address = field.address(builder.add(first, t), dtype)
                    e.prefetch(e.advance(address, count).pointer)  # for the next tile
                    e.store(field.converted(e.load_real(address, dtype), constants), e.at(out, t))
                with strided, vectors() as (t, _):
                    row = builder.add(first, t)
                    # The columns of a row-major block take turns to prefetch its rows.
                    turn = builder.and_(
                        builder.lshr(field.start, INDEX(dtype.itemsize.bit_length() - 1)), INDEX(LANES - 1)
                    )
                    e.prefetch(field.address(builder.add(builder.add(row, count), turn), dtype).pointer)
                    e.store(field.converted(field.gathered(row, dtype), constants), e.at(out, t))
            with cgutils.for_range_slice(builder, n_in_vectors, count, INDEX(1)) as (t, _):
                builder.store(field.number(builder.add(first, t), dtype), e.at(out, t).pointer)

        field.for_each_dtype(emit)

    return types.void(piece, conversion, types.int64, types.int64, out), generate


@intrinsic
def read_rows(typing: Any, piece: Any, conversion: Any, rows: Any, out: Any, column: Any) -> Any:
    """Write these rows of a piece down a column of `out`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        e = Emitter(context, builder, signature, values)
        piece, conversion, rows, out, column = e.args
        field = FieldReader(e, piece, conversion)

        def emit(dtype: np.dtype) -> None:
            with cgutils.for_range(builder, e.shape(rows)[0]) as loop:
                row = builder.load(e.at(rows, loop.index).pointer, typ=INDEX)
                builder.store(field.number(row, dtype), e.at(out, loop.index, column).pointer)

        field.for_each_dtype(emit)

    return types.void(piece, conversion, rows, out, types.int64), generate


@inlined
def piece_with(X: Tabular, field: int, row: int) -> int:
    """Return the piece of a field that holds this row, by bisection."""
    low = X.first_piece[field]
    high = X.first_piece[field + 1] - 1
    while low < high:
        middle = (low + high) // 2
        if X.pieces[middle, STOP_ROW] > row:
            high = middle
        else:
            low = middle + 1
    return low


@inlined
def read_field(X: Tabular, field: int, lo: int, m: int, out: np.ndarray) -> None:
    """Write rows `lo` to `lo + m` of a field to `out`."""
    piece = piece_with(X, field, lo)
    done = 0
    while done < m:
        stop = min(m, X.pieces[piece, STOP_ROW] - lo)
        read_run(X.pieces[piece], X.conversions[field], lo + done, stop - done, out[done:])
        done = stop
        piece += 1


@inlined
def gather_field(X: Tabular, field: int, rows: np.ndarray, out: np.ndarray, column: int) -> None:
    """Write the rising `rows` of a field down a column of `out`."""
    done = 0
    while done < len(rows):
        piece = piece_with(X, field, rows[done])
        stop = len(rows)
        while rows[stop - 1] >= X.pieces[piece, STOP_ROW]:
            stop -= 1
        read_rows(X.pieces[piece], X.conversions[field], rows[done:stop], out[done:], column)
        done = stop


@kernel
def gather_numbers(X: Tabular, rows: np.ndarray, out: np.ndarray) -> None:
    """Write the rising `rows` of each numeric field down its column of `out`."""
    for field in range(X.n_numbers):
        gather_field(X, field, rows, out, field)


@parallel
def count_codes(
    block: int, n_blocks: int, codes: np.ndarray, weights: np.ndarray, counts: np.ndarray
) -> None:
    """Add each row's weight, or 1, to `counts[block]` at its code. Codes past the end count as the last."""
    start, stop = block_range(block, n_blocks, len(codes))
    own = counts[block]
    last = uint64(len(own) - 1)
    for row in range(uint64(start), uint64(stop)):
        own[min(uint64(codes[row]), last)] += weights[row] if len(weights) else 1.0

"""Emits matrix products on small tiles as vector instructions, since LLVM does not register-block loops.

Nothing here checks bounds. Arrays are float64, and rows are contiguous and a multiple of LANES long,
except where a docstring says otherwise. A `stream` argument says what to prefetch: see `Emitter.prefetcher`.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.extending import intrinsic

from fastlogreg.kernels.jit import inlined
from fastlogreg.kernels.numba_internals import cgutils

CPU_FEATURES = numba.config.CPU_FEATURES
if CPU_FEATURES is None:
    CPU_FEATURES = binding.get_host_cpu_features().flatten()
# The float64 values in one vector.
LANES = 8 if "+avx512f" in CPU_FEATURES else 4
# Vectors across one register block: four rows of them must fit in the registers, with their operands.
STRIP = 4 if LANES == 8 else 3

INDEX = ir.IntType(64)
INT32 = ir.IntType(32)
BYTE = ir.IntType(8)
POINTER = ir.PointerType()
VECTOR = ir.VectorType(ir.DoubleType(), LANES)
ZERO = ir.Constant(VECTOR, [0.0] * LANES)


def padded(size: int) -> int:
    """Round `size` up to a multiple of LANES."""
    return -(-size // LANES) * LANES


def dtype_of(kind: Any) -> np.dtype:
    """Return the dtype of the numbers in a Numba array type. The only records are those of `HALF`."""
    return np.dtype(np.float16 if isinstance(kind.dtype, types.Record) else kind.dtype.name)


def element_type(dtype: np.dtype) -> Any:
    """Return the LLVM type as which a number is loaded. For float16 that is its bits."""
    return {"d": ir.DoubleType(), "f": ir.FloatType()}.get(dtype.char) or ir.IntType(8 * dtype.itemsize)


class Address(NamedTuple):
    """An LLVM pointer, which is opaque, and the type of the elements that it points to."""

    pointer: Any
    element: Any


class Array(NamedTuple):
    """The LLVM values that make up an array."""

    data: Address
    shape: Any
    strides: Any


class Emitter:
    """Emits LLVM instructions for an intrinsic. Methods run at compile time, and handle LLVM values."""

    def __init__(self, context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> None:
        self.context = context
        self.builder = builder
        self.args = self.unwrap_arrays(signature.args, values)

    def unwrap_arrays(self, kinds: Iterable[Any], values: Sequence[Any]) -> list[Any]:
        """Return the values, with each array as an `Array`."""
        return [
            self.array(kind, value) if isinstance(kind, types.Array) else value
            for kind, value in zip(kinds, values, strict=True)
        ]

    def array(self, kind: Any, value: Any) -> Array:
        fields = self.context.make_array(kind)(self.context, self.builder, value)
        data = Address(fields.data, element_type(dtype_of(kind)))
        return Array(data, fields.shape, fields.strides)

    def plus(self, index: Any, constant: int) -> Any:
        return self.builder.add(index, INDEX(constant))

    def shape(self, array: Any) -> list[Any]:
        return cgutils.unpack_tuple(self.builder, array.shape)

    def advance(self, address: Address, count: Any, unit: Any = None) -> Address:
        """Return the address moved on by `count` of its elements, or of another `unit`."""
        pointer = self.builder.gep(address.pointer, [count], source_etype=unit or address.element)
        pointer.type = POINTER  # Numba's own pointers are still typed
        return Address(pointer, address.element)

    def at(self, array: Array, *indices: Any) -> Address:
        """Return the address of an element. The last axis is taken to be contiguous."""
        address = array.data
        if len(indices) == 2:
            address = self.strided(array, address, 0, indices[0])
        return self.advance(address, indices[-1])

    def strided(self, array: Array, address: Address, axis: int, index: Any) -> Address:
        """Return `address` advanced by `index` steps along an axis of `array`."""
        b = self.builder
        return self.advance(address, b.mul(index, b.extract_value(array.strides, axis)), BYTE)

    def load(self, address: Address) -> Any:
        return self.builder.load(address.pointer, align=1, typ=ir.VectorType(address.element, LANES))

    def load_broadcast(self, address: Address) -> Any:
        """Load one element into every lane."""
        return self.broadcast(self.builder.load(address.pointer, typ=address.element))

    def load_real(self, address: Address, dtype: np.dtype, limit: Any = None) -> Any:
        """Load a vector of any real dtype as float64. Lanes from `limit` on are not read, and are zero."""
        b = self.builder
        if limit is None:
            vector = self.load(address)
        else:
            kind = ir.VectorType(address.element, LANES)
            mask = b.icmp_signed("<", ir.VectorType(INDEX, LANES)(list(range(LANES))), self.broadcast(limit))
            arguments = [address.pointer, INT32(1), mask, kind(None)]
            name = f"llvm.masked.load.v{LANES}{address.element.intrinsic_name}.p0"
            call = ir.FunctionType(kind, [argument.type for argument in arguments])
            vector = b.call(cgutils.get_or_insert_function(b.module, call, name), arguments)
        return self.as_float64(vector, dtype)

    def as_float64(self, value: Any, dtype: np.dtype) -> Any:
        """Convert a number or a vector that was loaded as `element_type(dtype)`."""
        b = self.builder

        def like(element: Any) -> Any:
            return ir.VectorType(element, LANES) if isinstance(value.type, ir.VectorType) else element

        double = like(ir.DoubleType())
        if dtype.kind != "f":
            return b.sitofp(value, double) if dtype.kind == "i" else b.uitofp(value, double)
        if dtype != np.float16:
            return value if dtype == np.float64 else b.fpext(value, double)
        # Not every processor converts float16. Put in a float32, its bits are 2⁻¹¹² times the number.
        word, single = like(INT32), like(ir.FloatType())
        bits = b.and_(b.shl(b.sext(value, word), word(13)), word(~0x70000000))
        is_not_finite = b.icmp_unsigned("==", b.and_(bits, word(0x0F800000)), word(0x0F800000))
        bits = b.select(is_not_finite, b.or_(bits, word(0x70000000)), bits)
        return b.fpext(b.fmul(b.bitcast(bits, single), single(2.0**112)), double)

    def last_vector(self, count: Any) -> tuple[Any, Any]:
        """Return where the whole vectors of `count` entries end, and how many entries are left."""
        rest = self.builder.urem(count, INDEX(LANES))
        return self.builder.sub(count, rest), rest

    def store(self, vector: Any, address: Address) -> None:
        self.builder.store(vector, address.pointer, align=1)

    def add_to(self, address: Address, vector: Any) -> None:
        self.store(self.builder.fadd(self.load(address), vector), address)

    def shuffle(self, first: Any, second: Any, lanes: Sequence[int]) -> Any:
        return self.builder.shuffle_vector(
            first, second, ir.Constant(ir.VectorType(INT32, LANES), list(lanes))
        )

    def broadcast(self, scalar: Any) -> Any:
        """Return a vector with `scalar` in every lane."""
        vector = self.builder.insert_element(
            ir.VectorType(scalar.type, LANES)(ir.Undefined), scalar, INT32(0)
        )
        return self.shuffle(vector, vector, [0] * LANES)

    def accumulators(self, rows: int, columns: int) -> list[list[Any]]:
        """Return a rows × columns grid of vector variables, set to zero."""
        return [[cgutils.alloca_once_value(self.builder, ZERO) for _ in range(columns)] for _ in range(rows)]

    def accumulate(self, sums: Iterable[Sequence[Any]], streamed: Iterable[Any], resident: list[Any]) -> None:
        """Emit `sums[i][j] += streamed[i] * resident[j]`.

        If `streamed` is a generator, each vector is loaded just before use, so all else stays in registers.
        """
        b = self.builder
        for row_sums, vector in zip(sums, streamed, strict=True):
            for total, other in zip(row_sums, resident, strict=True):
                product = b.fmul(vector, other, flags=["contract"])
                b.store(b.fadd(b.load(total), product, flags=["contract"]), total)

    def horizontal_sums(self, vectors: list[Any]) -> Any:
        """Return the vector whose lane i is the sum of the lanes of `vectors[i]`, for LANES vectors."""
        span = 1
        while len(vectors) > 1:
            low = [lane + (LANES - span if lane & span else 0) for lane in range(LANES)]
            high = [lane + span for lane in low]
            vectors = [
                self.builder.fadd(self.shuffle(a, b, low), self.shuffle(a, b, high))
                for a, b in zip(vectors[::2], vectors[1::2], strict=True)
            ]
            span *= 2
        return vectors[0]

    def chunks(self, stop: Any, sizes: Sequence[int], body: Callable[[Any, int], None]) -> None:
        """Cover `range(stop)` with the largest of `sizes` that fit, calling `body(start, size)`."""
        b = self.builder
        start = INDEX(0)
        for size in sizes:
            end = b.sub(stop, b.urem(b.sub(stop, start), INDEX(size)))
            with cgutils.for_range_slice(b, start, end, INDEX(size)) as (index, _):
                body(index, size)
            start = end

    def prefetcher(self, stream: Any) -> Callable[[], None]:
        """Return a function that emits a prefetch, for a `stream` of `(address, step)` or None.

        The address moves on by `step` bytes each time the prefetch runs. Spread through the arithmetic, such
        prefetches keep memory busy; issued together, they would stall.
        """
        b = self.builder
        if not isinstance(stream.type, ir.ArrayType):  # the kernel passed None
            return lambda: None
        address = cgutils.alloca_once_value(b, b.extract_value(stream, 0))

        def advance() -> None:
            self.prefetch(b.inttoptr(b.load(address), POINTER))
            b.store(b.add(b.load(address), b.extract_value(stream, 1)), address)

        return advance

    def prefetch(self, pointer: Any) -> None:
        b = self.builder
        kind = ir.FunctionType(ir.VoidType(), [POINTER, INT32, INT32, INT32])
        function = cgutils.get_or_insert_function(b.module, kind, "llvm.prefetch.p0")
        # The constants ask for a read, into every level of cache, of data rather than instructions.
        b.call(function, [pointer, INT32(0), INT32(3), INT32(1)])


@intrinsic
def combine(typing: Any, out: Any, left: Any, right: Any, depth: Any, upper: Any, stream: Any) -> Any:
    """Compute `out += left[:, :depth] @ right[:depth]`, for `left` in any layout.

    If `upper`, register blocks that lie wholly below the diagonal of `out` are skipped.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        e = Emitter(context, builder, signature, values)
        out, left, right, depth, upper, stream = e.args
        prefetch_next = e.prefetcher(stream)
        n_rows, n_columns = e.shape(out)

        def block(i: Any, height: int, j: Any, width: int) -> None:
            rows = [e.plus(i, row) for row in range(height)]
            columns = [e.plus(j, lane) for lane in range(0, width, LANES)]
            sums = e.accumulators(height, len(columns))
            with cgutils.for_range(builder, depth) as loop:
                prefetch_next()
                line = e.strided(left, left.data, 1, loop.index)
                lefts = (e.load_broadcast(e.strided(left, line, 0, row)) for row in rows)
                e.accumulate(sums, lefts, [e.load(e.at(right, loop.index, column)) for column in columns])
            for row, row_sums in zip(rows, sums, strict=True):
                for column, total in zip(columns, row_sums, strict=True):
                    e.add_to(e.at(out, row, column), builder.load(total))

        def strip(j: Any, width: int) -> None:
            diagonal = e.plus(j, width)
            ends_early = builder.and_(upper, builder.icmp_signed("<", diagonal, even_rows))
            stop = builder.select(ends_early, diagonal, even_rows)
            e.chunks(stop, (4, 2), lambda i, height: block(i, height, j, width))

        even_rows = builder.and_(n_rows, INDEX(-2))
        e.chunks(n_columns, (STRIP * LANES, 2 * LANES, LANES), strip)
        with builder.if_then(builder.icmp_signed("<", even_rows, n_rows)):
            # A single row needs a wider block to hide the latency of its additions.
            e.chunks(n_columns, (6 * LANES, 2 * LANES, LANES), lambda j, width: block(even_rows, 1, j, width))

    return types.void(out, left, right, types.int64, types.boolean, stream), generate


@intrinsic
def dots(typing: Any, out: Any, left: Any, right: Any, stream: Any) -> Any:
    """Compute `out += left @ right.T`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        e = Emitter(context, builder, signature, values)
        out, left, right, stream = e.args
        prefetch_next = e.prefetcher(stream)
        n_rows, n_columns = e.shape(out)

        def strip(j: Any, width: int) -> None:
            def block(i: Any, height: int) -> None:
                rows = [e.plus(i, row) for row in range(height)]
                sums = e.accumulators(height, width)
                with cgutils.for_range_slice(builder, INDEX(0), e.shape(right)[1], INDEX(LANES)) as (k, _):
                    prefetch_next()
                    lefts = [e.load(e.at(left, row, k)) for row in rows]
                    rights = (e.load(e.at(right, e.plus(j, column), k)) for column in range(width))
                    e.accumulate(zip(*sums, strict=True), rights, lefts)
                for row, row_sums in zip(rows, sums, strict=True):
                    e.add_to(
                        e.at(out, row, j), e.horizontal_sums([builder.load(total) for total in row_sums])
                    )

            e.chunks(n_rows, (3, 1), block)

        e.chunks(n_columns, (LANES,), strip)

    return types.void(out, left, right, stream), generate


@intrinsic
def copy_row(
    typing: Any, out: Any, row: Any, source: Any, start: Any, count: Any, centre: Any, scale: Any, ahead: Any
) -> Any:
    """Set `out[row] = (source[start : start + count] - centre) * scale`, reading zeros after `count`.

    The whole vector in which `count` falls is written. `source` has any real dtype, and is prefetched
    `ahead` entries in advance.
    """
    dtype = dtype_of(source)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        e = Emitter(context, builder, signature, values)
        out, row, source, start, count, centre, scale, ahead = e.args

        def put(j: Any, limit: Any = None) -> None:
            address = e.at(source, builder.add(start, j))
            e.prefetch(e.advance(address, ahead).pointer)
            centred = builder.fsub(e.load_real(address, dtype, limit), e.load(e.at(centre, j)))
            e.store(builder.fmul(centred, e.broadcast(scale)), e.at(out, row, j))

        e.chunks(count, (LANES,), lambda j, _: put(j))
        put(*e.last_vector(count))

    index = types.int64
    return types.void(out, index, source, index, index, centre, types.float64, index), generate


@intrinsic
def add_row(
    typing: Any, out: Any, row: Any, start: Any, source: Any, line: Any, count: Any, scale: Any
) -> Any:
    """Compute `out[row, start : start + count] += scale * source[line, :count]`, for whole vectors."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        e = Emitter(context, builder, signature, values)
        out, row, start, source, line, count, scale = e.args

        def add(j: Any, _: int) -> None:
            product = builder.fmul(e.load(e.at(source, line, j)), e.broadcast(scale))
            e.add_to(e.at(out, row, builder.add(start, j)), product)

        e.chunks(count, (LANES,), add)

    index = types.int64
    return types.void(out, index, index, source, index, index, types.float64), generate


@intrinsic
def number_at(typing: Any, array: Any, index: Any) -> Any:
    """Return `array[index]` as float64, for a contiguous array of any real dtype."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        e = Emitter(context, builder, signature, values)
        address = e.at(*e.args)
        return e.as_float64(builder.load(address.pointer, align=1, typ=address.element), dtype_of(array))

    return types.float64(array, types.uint64), generate


@intrinsic
def prefetch(typing: Any, array: Any, index: Any) -> Any:
    """Start loading `array.flat[index]`. An index out of range is harmless."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        e = Emitter(context, builder, signature, values)
        e.prefetch(e.at(*e.args).pointer)

    return types.void(array, types.int64), generate


@inlined
def clear(array: np.ndarray) -> None:
    flat = array.flat
    for index in range(array.size):
        flat[index] = 0

"""Matrix products on small tiles, written as vector instructions because LLVM does not register-block loops.

Nothing here checks bounds. Arrays are float64, and rows are contiguous and a multiple of LANES long,
except where a docstring says otherwise.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numba
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

CPU_FEATURES = numba.config.CPU_FEATURES
LANES = (
    8
    if "+avx512f" in (binding.get_host_cpu_features().flatten() if CPU_FEATURES is None else CPU_FEATURES)
    else 4
)
# Vectors across one register block: four rows of them must fit in the registers, with their operands.
STRIP = 4 if LANES == 8 else 3
# The same for one row of sums: enough to hide the latency of additions.
SUM_STRIP = 4
# Memory delivers several streams at once faster than one.
STREAMS = 4
# Each of a pass's two phases fetches half the bytes that it reads, so a cache line for this many vectors.
PER_FETCH = 16 // LANES

INDEX, INT32 = ir.IntType(64), ir.IntType(32)
VECTOR = ir.VectorType(ir.DoubleType(), LANES)
ZERO = ir.Constant(VECTOR, [0.0] * LANES)


def padded(size: int) -> int:
    return -(-size // LANES) * LANES


class Emitter:
    """Shorthand for the instructions below."""

    def __init__(self, context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> None:
        self.context, self.builder = context, builder
        self.args = self.opened(signature.args, values)

    def opened(self, kinds: Iterable[Any], values: Sequence[Any]) -> list[Any]:
        """The values, with the fields of arrays within reach."""
        context, builder = self.context, self.builder
        return [
            context.make_array(kind)(context, builder, value) if isinstance(kind, types.Array) else value
            for kind, value in zip(kinds, values, strict=True)
        ]

    def plus(self, index: Any, constant: int) -> Any:
        return self.builder.add(index, INDEX(constant))

    def shape(self, array: Any) -> list[Any]:
        return cgutils.unpack_tuple(self.builder, array.shape)

    def at(self, array: Any, *indices: Any) -> Any:
        """The address of an element; the last axis is taken to be contiguous."""
        b = self.builder
        pointer = array.data
        if len(indices) == 2:
            pointer = self.strided(array, pointer, 0, indices[0])
        return b.gep(pointer, [indices[-1]])

    def strided(self, array: Any, pointer: Any, axis: int, index: Any) -> Any:
        b = self.builder
        offset = b.mul(index, b.extract_value(array.strides, axis))
        return b.bitcast(b.gep(b.bitcast(pointer, cgutils.voidptr_t), [offset]), pointer.type)

    def load(self, pointer: Any) -> Any:
        kind = ir.VectorType(pointer.type.pointee, LANES)
        return self.builder.load(self.builder.bitcast(pointer, kind.as_pointer()), align=1)

    def load_real(self, pointer: Any, dtype: Any, limit: Any = None) -> Any:
        """As float64, from any real dtype. Lanes from `limit` on are not read, and are zero."""
        b = self.builder
        if limit is None:
            vector = self.load(pointer)
        else:
            kind = ir.VectorType(pointer.type.pointee, LANES)
            mask = b.icmp_signed("<", ir.VectorType(INDEX, LANES)(list(range(LANES))), self.spread(limit))
            arguments = [b.bitcast(pointer, kind.as_pointer()), INT32(1), mask, kind(None)]
            name = f"llvm.masked.load.v{LANES}{pointer.type.pointee.intrinsic_name}.p0"
            call = ir.FunctionType(kind, [argument.type for argument in arguments])
            vector = b.call(cgutils.get_or_insert_function(b.module, call, name), arguments)
        if isinstance(dtype, types.Integer):
            return (b.sitofp if dtype.signed else b.uitofp)(vector, VECTOR)
        return vector if dtype == types.float64 else b.fpext(vector, VECTOR)

    def last_vector(self, count: Any) -> tuple[Any, Any]:
        """Where the whole vectors of `count` entries end, and how many entries are left."""
        rest = self.builder.urem(count, INDEX(LANES))
        return self.builder.sub(count, rest), rest

    def store(self, vector: Any, pointer: Any) -> None:
        self.builder.store(vector, self.builder.bitcast(pointer, VECTOR.as_pointer()), align=1)

    def add_to(self, pointer: Any, vector: Any) -> None:
        self.store(self.builder.fadd(self.load(pointer), vector), pointer)

    def shuffle(self, first: Any, second: Any, lanes: Sequence[int]) -> Any:
        return self.builder.shuffle_vector(
            first, second, ir.Constant(ir.VectorType(INT32, LANES), list(lanes))
        )

    def spread(self, scalar: Any) -> Any:
        vector = self.builder.insert_element(
            ir.VectorType(scalar.type, LANES)(ir.Undefined), scalar, INT32(0)
        )
        return self.shuffle(vector, vector, [0] * LANES)

    def accumulators(self, rows: int, columns: int) -> list[list[Any]]:
        return [[cgutils.alloca_once_value(self.builder, ZERO) for _ in range(columns)] for _ in range(rows)]

    def accumulate(self, sums: Iterable[Sequence[Any]], streamed: Iterable[Any], held: list[Any]) -> None:
        """`sums[i][j] += streamed[i] * held[j]`. Loading `streamed` lazily keeps all else in registers."""
        b = self.builder
        for totals, vector in zip(sums, streamed, strict=True):
            for total, other in zip(totals, held, strict=True):
                product = b.fmul(vector, other, flags=["contract"])
                b.store(b.fadd(b.load(total), product, flags=["contract"]), total)

    def totals(self, vectors: list[Any]) -> Any:
        """One vector of the sums of LANES vectors."""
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
        b, start = self.builder, INDEX(0)
        for size in sizes:
            end = b.sub(stop, b.urem(b.sub(stop, start), INDEX(size)))
            with cgutils.for_range_slice(b, start, end, INDEX(size)) as (index, _):
                body(index, size)
            start = end

    def pacer(self, stream: Any) -> Callable[..., None]:
        """For `(address, bytes)`: emits a prefetch that moves on by that many bytes for each of `steps`.

        Spread through the arithmetic, such prefetches keep memory busy; issued together, they would stall.
        """
        b = self.builder
        if not isinstance(stream.type, ir.ArrayType):  # None
            return lambda: None
        address = cgutils.alloca_once_value(b, b.extract_value(stream, 0))

        def advance(steps: int = 1) -> None:
            self.prefetch(b.inttoptr(b.load(address), cgutils.voidptr_t))
            b.store(b.add(b.load(address), b.mul(b.extract_value(stream, 1), INDEX(steps))), address)

        return advance

    def prefetch(self, pointer: Any) -> None:
        b = self.builder
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, INT32, INT32, INT32])
        function = cgutils.get_or_insert_function(b.module, kind, "llvm.prefetch.p0")
        b.call(function, [b.bitcast(pointer, cgutils.voidptr_t), INT32(0), INT32(3), INT32(1)])


@intrinsic
def combine(typing: Any, out: Any, left: Any, right: Any, depth: Any, upper: Any, stream: Any) -> Any:
    """`out += left[:, :depth] @ right[:depth]`, for `left` in any layout. `upper` skips lower blocks."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        e = Emitter(context, builder, signature, values)
        out, left, right, depth, upper, stream = e.args
        advance = e.pacer(stream)
        n_rows, n_columns = e.shape(out)

        def block(i: Any, height: int, j: Any, width: int) -> None:
            rows = [e.plus(i, row) for row in range(height)]
            columns = [e.plus(j, lane) for lane in range(0, width, LANES)]
            sums = e.accumulators(height, len(columns))
            with cgutils.for_range(builder, depth) as loop:
                advance()
                line = e.strided(left, left.data, 1, loop.index)
                lefts = (e.spread(builder.load(e.strided(left, line, 0, row))) for row in rows)
                e.accumulate(sums, lefts, [e.load(e.at(right, loop.index, column)) for column in columns])
            for row, row_sums in zip(rows, sums, strict=True):
                for column, total in zip(columns, row_sums, strict=True):
                    e.add_to(e.at(out, row, column), builder.load(total))

        def strip(j: Any, width: int) -> None:
            stop = builder.select(upper, e.plus(j, width), even_rows)
            e.chunks(stop, (4, 2), lambda i, height: block(i, height, j, width))

        even_rows = builder.and_(n_rows, INDEX(-2))
        e.chunks(n_columns, (STRIP * LANES, LANES), strip)
        with builder.if_then(builder.icmp_signed("<", even_rows, n_rows)):
            # A single row needs a wider block to hide the latency of its additions.
            e.chunks(n_columns, (6 * LANES, 2 * LANES, LANES), lambda j, width: block(even_rows, 1, j, width))

    return types.void(out, left, right, types.int64, types.boolean, stream), generate


@intrinsic
def dots(typing: Any, out: Any, left: Any, right: Any, stream: Any) -> Any:
    """`out += left @ right.T`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        e = Emitter(context, builder, signature, values)
        out, left, right, stream = e.args
        advance = e.pacer(stream)
        n_rows, n_columns = e.shape(out)

        def strip(j: Any, width: int) -> None:
            def block(i: Any, height: int) -> None:
                rows = [e.plus(i, row) for row in range(height)]
                sums = e.accumulators(height, width)
                with cgutils.for_range_slice(builder, INDEX(0), e.shape(right)[1], INDEX(LANES)) as (k, _):
                    advance()
                    lefts = [e.load(e.at(left, row, k)) for row in rows]
                    rights = (e.load(e.at(right, e.plus(j, column), k)) for column in range(width))
                    e.accumulate(zip(*sums, strict=True), rights, lefts)
                for row, row_sums in zip(rows, sums, strict=True):
                    e.add_to(e.at(out, row, j), e.totals([builder.load(total) for total in row_sums]))

            e.chunks(n_rows, (3, 1), block)

        e.chunks(n_columns, (LANES,), strip)

    return types.void(out, left, right, stream), generate


@intrinsic
def copy_row(
    typing: Any, out: Any, row: Any, source: Any, start: Any, count: Any, centre: Any, scale: Any, ahead: Any
) -> Any:
    """`out[row] = (source[start : start + count] - centre) * scale`, reading zeros after `count`.

    Fills the whole vector in which `count` falls. `source` has any real dtype, and is prefetched `ahead`.
    """
    dtype = source.dtype

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        e = Emitter(context, builder, signature, values)
        out, row, source, start, count, centre, scale, ahead = e.args

        def put(j: Any, limit: Any = None) -> None:
            pointer = e.at(source, builder.add(start, j))
            e.prefetch(builder.gep(pointer, [ahead]))
            centred = builder.fsub(e.load_real(pointer, dtype, limit), e.load(e.at(centre, j)))
            e.store(builder.fmul(centred, e.spread(scale)), e.at(out, row, j))

        e.chunks(count, (LANES,), lambda j, _: put(j))
        put(*e.last_vector(count))

    index = types.int64
    return types.void(out, index, source, index, index, centre, types.float64, index), generate


class RowReader:
    """Centred vectors, squared if so asked, from the fields of a `tiles.Dense` that is stored by row."""

    def __init__(self, e: Emitter, kind: Any, X: Any, square: Any, stream: Any) -> None:
        fields = dict(zip(kind.fields, e.opened(kind, cgutils.unpack_tuple(e.builder, X)), strict=True))
        self.e, self.dtype, self.square = e, kind[0].dtype, square
        self.base, self.pace, self.span = cgutils.unpack_tuple(e.builder, stream)
        self.ahead, self.turn = (cgutils.alloca_once_value(e.builder, INDEX(0)) for _ in range(2))
        self.values, self.stride, self.count, self.centre = (
            fields[name] for name in ("values", "stride", "n_features", "centre")
        )

    def fetch_ahead(self, n_vectors: int) -> None:
        """Prefetch `pace` bytes for each vector, taking turns among streams that lie `span` apart."""
        b = self.e.builder
        for first in range(0, n_vectors, PER_FETCH):
            ahead, turn = b.load(self.ahead), b.load(self.turn)
            offset = b.add(b.udiv(ahead, INDEX(STREAMS)), b.mul(b.urem(turn, INDEX(STREAMS)), self.span))
            self.e.prefetch(b.inttoptr(b.add(self.base, offset), cgutils.voidptr_t))
            b.store(b.add(ahead, b.mul(self.pace, INDEX(min(PER_FETCH, n_vectors - first)))), self.ahead)
            b.store(self.e.plus(turn, 1), self.turn)

    def centre_at(self, j: Any) -> Any:
        return self.e.load(self.e.at(self.centre, j))

    def read(self, row: Any, j: Any, centre: Any, limit: Any) -> Any:
        e, b = self.e, self.e.builder
        vector = e.load_real(e.at(self.values, b.add(b.mul(row, self.stride), j)), self.dtype, limit)
        centred = b.fsub(vector, centre)
        return b.select(self.square, b.fmul(centred, centred), centred)


@intrinsic
def row_dots(typing: Any, out: Any, coef: Any, X: Any, lo: Any, m: Any, square: Any, stream: Any) -> Any:
    """`out[:m] += X[lo : lo + m] @ coef`, read in place. The last vector of `out` repeats the last row."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        e = Emitter(context, builder, signature, values)
        out, coef, fields, lo, m, square, stream = e.args
        rows, last = RowReader(e, X, fields, square, stream), e.plus(builder.add(lo, m), -1)
        with cgutils.for_range_slice(builder, INDEX(0), m, INDEX(LANES)) as (t, _):
            group = [e.plus(builder.add(lo, t), lane) for lane in range(LANES)]
            group = [builder.select(builder.icmp_signed("<", row, last), row, last) for row in group]
            sums = e.accumulators(LANES, 1)

            def add(j: Any, limit: Any = None) -> None:
                rows.fetch_ahead(LANES)
                centre = rows.centre_at(j)
                e.accumulate(sums, (rows.read(i, j, centre, limit) for i in group), [e.load(e.at(coef, j))])

            e.chunks(rows.count, (LANES,), lambda j, _: add(j))
            add(*e.last_vector(rows.count))
            e.add_to(e.at(out, t), e.totals([builder.load(total) for (total,) in sums]))

    return types.void(out, coef, X, types.int64, types.int64, types.boolean, stream), generate


@intrinsic
def row_sums(typing: Any, out: Any, weights: Any, X: Any, lo: Any, m: Any, square: Any, stream: Any) -> Any:
    """`out += weights[:m] @ X[lo : lo + m]`, read in place."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        e = Emitter(context, builder, signature, values)
        out, weights, fields, lo, m, square, stream = e.args
        rows = RowReader(e, X, fields, square, stream)

        def strip(j: Any, width: int, limit: Any = None) -> None:
            columns = [e.plus(j, lane) for lane in range(0, width, LANES)]
            sums, centres = e.accumulators(len(columns), 1), [rows.centre_at(k) for k in columns]
            limits = [None] * (len(columns) - 1) + [limit]
            with cgutils.for_range(builder, m) as loop:
                rows.fetch_ahead(len(columns))
                i = builder.add(lo, loop.index)
                vectors = (rows.read(i, *place) for place in zip(columns, centres, limits, strict=True))
                e.accumulate(sums, vectors, [e.spread(builder.load(e.at(weights, loop.index)))])
            for column, (total,) in zip(columns, sums, strict=True):
                e.add_to(e.at(out, column), builder.load(total))

        # The last strip takes all the vectors left, since strips of one would wait on their additions.
        last, rest = e.last_vector(rows.count)
        left = builder.urem(last, INDEX(SUM_STRIP * LANES))
        first = builder.sub(last, left)
        e.chunks(first, (SUM_STRIP * LANES,), strip)
        for width in range(0, SUM_STRIP * LANES, LANES):
            with builder.if_then(builder.icmp_signed("==", left, INDEX(width))):
                strip(first, width + LANES, rest)

    return types.void(out, weights, X, types.int64, types.int64, types.boolean, stream), generate


@intrinsic
def prefetch(typing: Any, array: Any, index: Any) -> Any:
    """Start loading `array.flat[index]`. An index out of range is harmless."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        e = Emitter(context, builder, signature, values)
        e.prefetch(e.at(*e.args))

    return types.void(array, types.int64), generate

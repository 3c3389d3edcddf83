"""Multiplies a vector by a tile of a row-major matrix (`tiles.InRows`), without copying the tile.

The products are emitted as LLVM vector instructions, and prefetch the next tile as they go.
"""

from typing import Any

from numba import types
from numba.extending import intrinsic

from fastlogreg.kernels.numba_internals import cgutils
from fastlogreg.kernels.simd import INDEX, LANES, POINTER, Emitter, dtype_of

# Vectors across one strip of sums: enough to hide the latency of additions.
SUM_STRIP = 4
# Memory delivers several streams at once faster than one.
STREAMS = 4
# A pass reads each tile twice, for margins and for sums, and each read prefetches half of the next tile.
# That comes to one cache line for this many vectors read.
VECTORS_PER_PREFETCH = 16 // LANES


class RowReader:
    """Emits the loads and prefetches for a `tiles.Dense` that is stored by row."""

    def __init__(self, e: Emitter, kind: Any, X: Any, square: Any, stream: Any) -> None:
        members = e.unwrap_arrays(kind, cgutils.unpack_tuple(e.builder, X))
        fields = dict(zip(kind.fields, members, strict=True))
        self.e = e
        self.dtype = dtype_of(kind[0])
        self.square = square
        self.base, self.pace, self.span = cgutils.unpack_tuple(e.builder, stream)  # see `tiles.next_rows`
        self.bytes_prefetched = cgutils.alloca_once_value(e.builder, INDEX(0))
        self.turn = cgutils.alloca_once_value(e.builder, INDEX(0))
        self.data = fields["data"]
        self.stride = fields["stride"]
        self.n_features = fields["n_features"]
        self.centre = fields["centre"]

    def prefetch_for(self, n_vectors: int) -> None:
        """Prefetch `pace` bytes for each vector read, taking turns among streams `span` bytes apart."""
        b = self.e.builder
        for first in range(0, n_vectors, VECTORS_PER_PREFETCH):
            prefetched = b.load(self.bytes_prefetched)
            turn = b.load(self.turn)
            within_stream = b.udiv(prefetched, INDEX(STREAMS))
            stream_start = b.mul(b.urem(turn, INDEX(STREAMS)), self.span)
            address = b.add(self.base, b.add(within_stream, stream_start))
            self.e.prefetch(b.inttoptr(address, POINTER))
            step = b.mul(self.pace, INDEX(min(VECTORS_PER_PREFETCH, n_vectors - first)))
            b.store(b.add(prefetched, step), self.bytes_prefetched)
            b.store(self.e.plus(turn, 1), self.turn)

    def centre_at(self, j: Any) -> Any:
        return self.e.load(self.e.at(self.centre, j))

    def read(self, row: Any, j: Any, centre: Any, limit: Any) -> Any:
        """Load `X[row, j : j + LANES] - centre`, squared if so asked. `limit` is as in `load_real`."""
        e = self.e
        b = e.builder
        vector = e.load_real(e.at(self.data, b.add(b.mul(row, self.stride), j)), self.dtype, limit)
        centred = b.fsub(vector, centre)
        return b.select(self.square, b.fmul(centred, centred), centred)


@intrinsic
def row_dots(typing: Any, out: Any, coef: Any, X: Any, lo: Any, m: Any, square: Any, stream: Any) -> Any:
    """Compute `out[:m] += X[lo : lo + m] @ coef`. Lanes of `out`'s last vector past `m` repeat row m - 1."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        e = Emitter(context, builder, signature, values)
        out, coef, fields, lo, m, square, stream = e.args
        rows = RowReader(e, X, fields, square, stream)
        last = e.plus(builder.add(lo, m), -1)
        with cgutils.for_range_slice(builder, INDEX(0), m, INDEX(LANES)) as (t, _):
            group = [e.plus(builder.add(lo, t), lane) for lane in range(LANES)]
            group = [builder.select(builder.icmp_signed("<", row, last), row, last) for row in group]
            sums = e.accumulators(LANES, 1)

            def add(j: Any, limit: Any = None) -> None:
                rows.prefetch_for(LANES)
                centre = rows.centre_at(j)
                e.accumulate(sums, (rows.read(i, j, centre, limit) for i in group), [e.load(e.at(coef, j))])

            e.chunks(rows.n_features, (LANES,), lambda j, _: add(j))
            add(*e.last_vector(rows.n_features))
            e.add_to(e.at(out, t), e.horizontal_sums([builder.load(total) for (total,) in sums]))

    return types.void(out, coef, X, types.int64, types.int64, types.boolean, stream), generate


@intrinsic
def row_sums(typing: Any, out: Any, weights: Any, X: Any, lo: Any, m: Any, square: Any, stream: Any) -> Any:
    """Compute `out += weights[:m] @ X[lo : lo + m]`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        e = Emitter(context, builder, signature, values)
        out, weights, fields, lo, m, square, stream = e.args
        rows = RowReader(e, X, fields, square, stream)

        def strip(j: Any, width: int, limit: Any = None) -> None:
            columns = [e.plus(j, lane) for lane in range(0, width, LANES)]
            sums = e.accumulators(len(columns), 1)
            centres = [rows.centre_at(k) for k in columns]
            limits = [None] * (len(columns) - 1) + [limit]
            with cgutils.for_range(builder, m) as loop:
                rows.prefetch_for(len(columns))
                i = builder.add(lo, loop.index)
                vectors = (rows.read(i, *args) for args in zip(columns, centres, limits, strict=True))
                e.accumulate(sums, vectors, [e.load_broadcast(e.at(weights, loop.index))])
            for column, (total,) in zip(columns, sums, strict=True):
                e.add_to(e.at(out, column), builder.load(total))

        # The last strip takes all the vectors left, since strips of one would wait on their additions.
        last, rest = e.last_vector(rows.n_features)
        leftover = builder.urem(last, INDEX(SUM_STRIP * LANES))
        first = builder.sub(last, leftover)
        e.chunks(first, (SUM_STRIP * LANES,), strip)
        for width in range(0, SUM_STRIP * LANES, LANES):
            with builder.if_then(builder.icmp_signed("==", leftover, INDEX(width))):
                strip(first, width + LANES, rest)

    return types.void(out, weights, X, types.int64, types.int64, types.boolean, stream), generate

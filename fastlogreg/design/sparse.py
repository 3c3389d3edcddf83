"""Validates a SciPy sparse matrix and wraps it as a design matrix in CSR form."""

from functools import partial
from typing import Any, Self

import numpy as np

from fastlogreg import kernels
from fastlogreg.caching import cached_property
from fastlogreg.deferred import sp
from fastlogreg.design.compiled_matrix import CompiledMatrix
from fastlogreg.design.matrix import LARGEST_VALUE, read_only, refuse_value
from fastlogreg.kernels.arguments import Sparse
from fastlogreg.kernels.tasks import by_columns, by_rows, extremes
from fastlogreg.kernels.threads import block_count

TILE_ROWS = 64
# A column this many interquartile ranges from zero is centred, at the price of a copy, to keep its digits.
FAR_FROM_ZERO = 100
# So is one this large, such as times in milliseconds, whose differences may be all that matters.
HUGE_VALUE = 1e11
# Looking up an entry's column and copying it takes this many times as long as reading it in a pass.
SELECTION_COST = 2


def unsigned(indices: np.ndarray) -> np.ndarray:
    """View the indices as unsigned, so that Numba skips its handling of negative indices."""
    return np.ascontiguousarray(indices).view(f"u{indices.itemsize}")


def checked_storage(X: Any) -> Sparse:
    """Return the arrays of a CSR matrix, or of a CSC matrix as the CSR form of its transpose.

    Indices may be unsorted. A ValueError is raised if kernels would read out of bounds.
    """
    indptr = X.indptr
    n_lines, line_length = X.shape if X.format == "csr" else X.shape[::-1]
    if (
        len(indptr) != n_lines + 1
        or indptr[0] != 0
        or indptr[-1] > min(len(X.indices), len(X.data))
        or (indptr[1:] < indptr[:-1]).any()
    ):
        raise ValueError(
            "The sparse matrix X is broken: its indptr must rise from 0 to its number of entries."
        )
    indices = unsigned(X.indices)
    if indptr[-1] and extremes(indices[: indptr[-1]])[1] >= line_length:
        entry = np.argmax(indices >= line_length)
        line = np.searchsorted(indptr, entry, "right") - 1
        raise ValueError(
            f"Sparse X has an index out of range: {X.indices[entry]} in compressed row or column {line}."
        )
    return Sparse(np.ascontiguousarray(X.data), indices, indptr.astype(np.uint64), n_lines, line_length, 0.0)


def checked_rows(X: Any) -> Any:
    """Return CSR, CSC or checked COO as CSR. Indices that SciPy would follow out of bounds are refused."""
    if X.format != "coo":
        checked_storage(X)
    return X.tocsr()


def check_structure(X: Any, n_jobs: int | None) -> tuple[Sparse, bool, bool]:
    """Return `checked_storage(X)`, whether it is canonical, and whether it has a bad value.

    Canonical means that indices rise strictly within each row. A bad value is not finite or is too large.
    If every value is 1, the storage's `data` is None.
    """
    storage = checked_storage(X)
    n_blocks = block_count(storage.indptr[-1], n_jobs)
    counts = np.empty((n_blocks, 3), np.uint64)
    arrays: Any = storage.data, storage.indices, storage.indptr
    kernels.selection.inspect_sparse(n_blocks, *map(read_only, arrays), LARGEST_VALUE, counts)
    n_out_of_order, n_not_one, n_bad = counts.max(axis=0)
    if not n_not_one:
        storage = storage._replace(data=None)
    return storage, not n_out_of_order, bool(n_bad)


def has_bad_value(X: Any) -> bool:
    """Return whether an array, CSR or CSC of few entries has one that is not finite or is too large."""
    if not isinstance(X, np.ndarray):
        checked_storage(X)
        X = X.data[: X.nnz]
    return not float(np.abs(X).max(initial=0)) <= LARGEST_VALUE


def used_columns_of(X: Any) -> tuple[np.ndarray, Any]:
    """Return the columns that a valid CSR matrix uses, and the matrix of only those."""
    columns, positions = np.unique(X.indices[: X.nnz], return_inverse=True)
    arrays = X.data[: X.nnz], positions.astype(X.indices.dtype), X.indptr
    return columns, sp.csr_array(arrays, (X.shape[0], len(columns)))


def empty_storage(like: Sparse, indptr: np.ndarray, n_features: int) -> Sparse:
    """Allocate CSR storage for `indptr`, with the dtype and the intercept's column of `like`."""
    data = None if like.data is None else np.empty(int(indptr[-1]), like.data.dtype)
    indices = np.empty(int(indptr[-1]), np.uint32 if n_features < 2**32 else np.uint64)
    return Sparse(data, indices, indptr, len(indptr) - 1, n_features, like.one)


def read_only_storage(storage: Sparse) -> Sparse:
    data = None if storage.data is None else read_only(storage.data)
    return storage._replace(data=data, indices=read_only(storage.indices))


def indptr_from_counts(counts: np.ndarray) -> np.ndarray:
    indptr = np.zeros(len(counts) + 1, np.uint64)
    np.cumsum(counts, out=indptr[1:])
    return indptr


class SparseMatrix(CompiledMatrix):
    """A sparse design matrix in CSR form. Unlike a dense one, it stores its values already centred."""

    is_sparse = True
    # Set by `take` when it keeps every row: the matrix that this one came from, and the columns kept.
    column_subset_of: "tuple[SparseMatrix, np.ndarray] | None" = None

    def __init__(self, storage: Sparse, n_jobs: int | None, centre: np.ndarray | None = None) -> None:
        """Wrap `storage`, from which `centre` has already been subtracted."""
        self.storage = read_only_storage(storage)
        self.dtype = np.dtype(np.uint32) if storage.data is None else storage.data.dtype
        self.n_jobs = n_jobs
        self.has_intercept = bool(storage.one)
        self.n_rows = storage.n_rows
        self.n_features = storage.n_features
        self.n_entries = int(storage.indptr[-1])
        if centre is not None:
            self.centre = centre

    @cached_property
    def centre(self) -> np.ndarray:  # type: ignore[override]
        """Return zeros, made on demand so that wrapping a few wide rows costs only their entries."""
        return np.zeros(self.n_features)

    @classmethod
    def from_scipy(cls, X: Any, n_jobs: int | None, has_intercept: bool = False) -> Self:
        """Wrap CSR or CSC with float32 or float64 values. A broken matrix or a bad value is refused."""
        storage, canonical, has_bad_values = check_structure(X, n_jobs)
        if not canonical and not has_bad_values:
            X = type(X)((X.data.copy(), X.indices.copy(), X.indptr.copy()), X.shape)
            X.sum_duplicates()
            storage, _, has_bad_values = check_structure(X, n_jobs)
        matrix = cls(storage._replace(one=float(has_intercept)), n_jobs)
        if X.format != "csr":
            matrix = matrix.transposed()
        if has_bad_values:
            matrix.refuse_bad_values()
        return matrix

    def narrowed(self, kept: np.ndarray) -> tuple[np.ndarray, Self]:
        """Return the rising columns that have an entry or are `kept`, and the matrix of only those."""
        X = self.storage
        indices = np.concatenate([X.indices[: self.n_entries], kept.astype(X.indices.dtype)])
        keys = np.zeros(2 ** (2 * len(indices)).bit_length(), np.int64)
        columns = np.empty(len(indices), np.intp)
        columns = np.sort(columns[: kernels.column_slots.collect_columns(indices, keys, columns)])
        kernels.column_slots.renumber_columns(columns, keys, np.empty(len(keys), indices.dtype), indices)
        storage = X._replace(indices=indices[: self.n_entries], n_features=len(columns))
        return columns, type(self)(storage, self.n_jobs)

    def to_scipy(self) -> Any:
        X = self.storage
        nnz = self.n_entries
        data = np.ones(nnz) if X.data is None else X.data[:nnz]
        indices = X.indices[:nnz].view(f"i{X.indices.itemsize}")
        indptr = X.indptr.astype(indices.dtype if nnz < 2**31 else np.int64)
        return sp.csr_array((data, indices, indptr), (X.n_rows, X.n_features))

    def centre_of(self, rows: np.ndarray) -> np.ndarray:
        """Return a centre for each column, which is zero wherever possible to keep X sparse.

        A column that is stored in all of `rows` and is far from zero, such as Unix times, gets its median.
        """
        centre = np.zeros(self.n_features)
        if self.storage.data is None:
            return centre
        sample = self.take(rows, None).storage
        columns, counts = np.unique(sample.indices, return_counts=True)
        full = columns[counts == len(rows)]
        if full.size:
            values = np.sort(sample.data[np.isin(sample.indices, full)].reshape(len(rows), -1), axis=0)
            low, median, high = values[[len(rows) // 4, len(rows) // 2, 3 * len(rows) // 4]]
            spread = np.where(values[-1] > values[0], high - low, 1)
            centre[full] = np.where(
                np.abs(median) > np.minimum(FAR_FROM_ZERO * spread, HUGE_VALUE), median, 0
            )
        return centre

    def centred(self, centre: np.ndarray) -> Self:
        """Return the matrix with `centre` subtracted, which is a copy unless `centre` is all zero."""
        if not centre.any():
            return self
        shifted = self.to_scipy() - sp.csr_array(np.ones((self.n_rows, 1))) @ sp.csr_array(centre[None])
        storage = self.from_scipy(shifted, self.n_jobs, self.has_intercept).storage
        return type(self)(storage, self.n_jobs, centre)

    def used_columns(self) -> np.ndarray:
        counts = np.zeros((1, self.n_features), np.uint64)
        kernels.selection.count_columns(1, self.storage, counts)
        return np.flatnonzero(counts)

    def transposed(self) -> Self:
        """Return the transpose in CSR form, by a parallel counting sort."""
        counts = np.zeros((self.block_count(1), self.n_features), np.uint64)
        kernels.selection.count_columns(len(counts), self.storage, counts)
        totals = by_rows(
            partial(np.sum, axis=1), np.empty(self.n_features, np.uint64), counts.T, operations=len(counts)
        )
        out = empty_storage(self.storage, indptr_from_counts(totals), self.n_rows)

        def count_to_start(counts: np.ndarray, column_starts: np.ndarray) -> None:
            """Within a column, each block's entries follow those of the blocks before it."""
            counts[:] = counts.cumsum(axis=0) - counts + column_starts

        by_columns(count_to_start, counts, out.indptr[:-1], operations=6)
        kernels.selection.transpose(len(counts), self.storage, counts, out)
        return type(self)(out, self.n_jobs)

    @cached_property
    def by_column(self) -> tuple[Sparse, np.ndarray]:
        if self.column_subset_of:
            whole, columns = self.column_subset_of
            # One large subset is followed by others, so the whole is transposed once for them all.
            if "by_column" in vars(whole) or 4 * self.n_entries > whole.n_entries:
                transposed, positions = whole.by_column
                return transposed, positions[columns]
        return self.transposed().storage, np.arange(self.n_features)

    def tile_shape(self, n_outputs: int) -> tuple[int, tuple[int, int]]:
        # The 16 extra entries keep blocks off each other's cache lines.
        return TILE_ROWS, (1, kernels.simd.padded(n_outputs) + 16)

    def packed_shape(self, n_outputs: int) -> tuple[int, ...]:
        return ((self.n_features + 1) * n_outputs,)

    def pack(self, coef: np.ndarray) -> np.ndarray:
        return read_only(coef.ravel(order="F"))

    def unpack(self, packed: np.ndarray) -> np.ndarray:
        return packed.reshape(self.n_features + 1, -1).T

    def costs(self, n_outputs: int) -> tuple[float, float]:
        row_length = self.n_entries / max(1, self.n_rows) + 1
        entry_cost = 30 if n_outputs == 1 else 100 + 5 * n_outputs
        row_cost = row_length * entry_cost + 150 * n_outputs
        hessian_term_cost = 12 * row_length**2 + 100 * row_length
        return self.n_rows * row_cost, hessian_term_cost

    def take(self, rows: np.ndarray | None, columns: np.ndarray | None) -> Self:
        all_rows = rows is None
        rows = np.arange(self.n_rows) if rows is None else rows
        columns = np.arange(self.n_features) if columns is None else columns
        new_index = np.full(self.n_features, -1, np.int32 if len(columns) < 2**31 else np.int64)
        new_index[columns] = np.arange(len(columns))
        n_blocks = block_count(SELECTION_COST * self.n_entries * len(rows) / max(1, self.n_rows), self.n_jobs)
        indptr = np.zeros(len(rows) + 1, np.uint64)
        if len(columns):
            kernels.selection.count_kept(n_blocks, self.storage, rows, new_index, indptr[1:])
            np.cumsum(indptr, out=indptr)
        out = empty_storage(self.storage, indptr, len(columns))
        if out.indptr[-1]:
            kernels.selection.take_sparse(n_blocks, self.storage, rows, new_index, out)
        taken = type(self)(out, self.n_jobs, self.centre[columns])
        taken.column_subset_of = (self, columns) if all_rows else None
        return taken

    def row_range(self, rows: slice) -> Self:
        X = self.storage
        indptr = X.indptr[rows.start : rows.stop + 1]
        entries = slice(int(indptr[0]), int(indptr[-1]))
        data = None if X.data is None else X.data[entries]
        part = Sparse(data, X.indices[entries], indptr - indptr[0], len(indptr) - 1, X.n_features, X.one)
        return type(self)(part, self.n_jobs, self.centre)

    def mean_squares(self, rows: np.ndarray) -> np.ndarray:
        sample = self.take(rows, None).storage
        squares = None if sample.data is None else np.square(sample.data, dtype=np.float64)
        return np.bincount(sample.indices.astype(np.intp), squares, self.n_features) / len(rows)

    def refuse_bad_values(self) -> None:
        X = self.storage
        if X.data is None:
            return
        bad = ~(np.abs(X.data[: self.n_entries], dtype=np.float64) <= LARGEST_VALUE)
        if bad.any():
            entry = bad.argmax()
            row = np.searchsorted(X.indptr, entry, "right") - 1
            refuse_value(X.data[entry], row, X.indices[entry])

"""One batch of a larger data set, checked, before the classes and levels of the whole are known."""

import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from fastlogreg import kernels
from fastlogreg.deferred import is_sparse_matrix
from fastlogreg.design.matrix import read_only
from fastlogreg.design.sparse import SparseMatrix
from fastlogreg.frames.columns import Columns, Name, as_level
from fastlogreg.frames.readers.tables import read
from fastlogreg.inputs.arrays import check_matrix, count_rows
from fastlogreg.inputs.batch import check_batch
from fastlogreg.inputs.counts import CountEvidence
from fastlogreg.inputs.labels import encode_labels
from fastlogreg.inputs.outcomes import Outcomes
from fastlogreg.out_of_core.partitioned import Fingerprint
from fastlogreg.out_of_core.parts import Place
from fastlogreg.problem import Reading

KEYWORDS = ("sample_weight", "offset", "trials")

# This many cells stay in cache.
CONVERTED_CELLS = 2**17


class RawBatch(NamedTuple):
    """Holds a batch as the user gave it."""

    X: Any
    y: Any
    sample_weight: Any = None
    offset: Any = None
    trials: Any = None


@dataclass(frozen=True)
class CodedBatch:
    """Holds a batch's checked columns and outcomes, coded by its own classes and levels."""

    columns: Columns  # an array or sparse matrix is all `numbers`, without names
    names: list[Name] | None  # of a table's columns
    outcomes: Outcomes
    offsets: np.ndarray | None  # rows, or rows × classes
    evidence: CountEvidence = CountEvidence.NONE
    notices: tuple[str, ...] = ()  # warnings for the user

    def __len__(self) -> int:
        return len(self.outcomes.labels)

    @property
    def schema(self) -> str:
        """This describes, for messages, what all the batches of a data set must have in common."""
        X = "a data frame" if self.names else f"an array of {self.columns.numbers.shape[1]} columns"
        offset = "no offset" if self.offsets is None else f"{self.offsets[0].size} offset(s) a row"
        trials = "trials" if self.outcomes.has_trials else "no trials"
        return f"{X} with {offset} and {trials}"

    def fingerprint(self) -> Fingerprint:
        """Return the row count and a checksum that does not depend on the order of the rows."""
        hashes = np.zeros(len(self), np.uint64)
        columns = self.columns
        classes, labels, weights = self.outcomes
        X: Any = columns.numbers
        if is_sparse_matrix(X):
            kernels.hashing.hash_sparse(*map(read_only, (X.data, X.indices, X.indptr)), hashes)
        else:
            hash_numbers(X, hash_keys(columns.numeric if self.names else range(X.shape[1])), hashes)
        for name, (codes, levels) in columns.factors.items():
            hashes += (level_hashes(levels) * hash_keys([name])).take(codes)
        if self.outcomes.has_trials:
            hash_numbers(labels[:, None], hash_keys(["<y>"]), hashes)
        else:
            hashes += (level_hashes(list(map(as_level, classes.tolist()))) * hash_keys(["<y>"])).take(labels)
        if weights is not None:  # minus 1, so that no weights are the same as weights of 1
            hash_numbers(weights[:, None] - 1, hash_keys(["<weight>"]), hashes)
        if self.offsets is not None:
            offsets = self.offsets.reshape(len(self), -1)
            hash_numbers(offsets, hash_keys([f"<offset {k}>" for k in range(offsets.shape[1])]), hashes)
        return Fingerprint(len(self), int(kernels.hashing.scrambled_sum(hashes)))


def stable_hash(value: Any) -> int:
    """Return a hash that is the same in every process, unlike Python's own hash of a string."""
    return zlib.crc32(ascii(value).encode())


def hash_keys(names: Sequence[Name]) -> np.ndarray:
    """Return a hash multiplier for each column, derived from its name or position."""
    keys = np.array(
        [stable_hash(name) if isinstance(name, str) else name % 2**64 for name in names], np.uint64
    )
    kernels.hashing.column_keys(keys)
    return keys


def level_hashes(levels: Sequence[Any]) -> np.ndarray:
    """Return each level's hash. A missing level hashes as NaN, which an all-missing column is read as."""
    return np.array(
        [kernels.hashing.MISSING_HASH if x is None else stable_hash(x) for x in levels], np.uint64
    )


def hash_numbers(X: np.ndarray, keys: np.ndarray, hashes: np.ndarray) -> None:
    """Add the hash of each row of a dense X to `hashes`, reading X in its memory order."""
    if X.dtype == np.float16:  # which Numba lacks, so it is converted a few rows at a time
        step = 1 + CONVERTED_CELLS // X.shape[1]
        for first in range(0, len(X), step):
            hash_numbers(X[first : first + step].astype(np.float64), keys, hashes[first : first + step])
    elif abs(X.strides[0]) < abs(X.strides[1]) or X.shape[1] == 1:
        kernels.hashing.hash_columns(read_only(X.T), keys, hashes)
    else:
        kernels.hashing.hash_rows(read_only(X), keys, hashes)


def code_batch(batch: RawBatch, reading: Reading) -> CodedBatch | None:
    """Check a batch and read its columns, or return None if it is empty."""
    X = batch.X
    n_rows = count_rows(X)
    if not n_rows and not count_rows(batch.y, "y"):
        return None
    notices: list[str] = []
    checked = check_batch(*batch, notify=notices.append)
    names = None
    if reading.encodes(X):
        table = read(X)
        if not reading.learned and not table.is_named and table.names != list(range(len(table.names))):
            raise ValueError(
                "A batch has column labels that are not strings, so they cannot be matched across batches. "
                "Use `X.columns = X.columns.astype(str)`."
            )
        if reading.learned:
            columns, names = reading.learned.read_for_transform(X)
        else:
            columns, names = reading.new_encoder().read_for_fit(X)
    else:
        X = check_matrix(X)
        X = SparseMatrix.from_scipy(X, reading.n_jobs).to_scipy() if is_sparse_matrix(X) else X
        columns = Columns([], X, [], {}, set())
    offsets = checked.offsets
    if offsets is not None and not offsets.ndim:
        offsets = np.full(n_rows, offsets)
    return CodedBatch(columns, names, checked.outcomes, offsets, checked.evidence, tuple(notices))


def batches_of(make_batches: Callable[[], Any]) -> Iterator[tuple[Place, RawBatch]]:
    """Make one pass over a user's source, and yield each batch with its place."""
    if not callable(make_batches):
        raise ValueError(
            "make_batches must be a function that returns the batches afresh each time it is called, "
            f"but is a {type(make_batches).__name__}. For a list, pass `lambda: batches`."
        )
    items = make_batches()
    if not hasattr(items, "__iter__") and not hasattr(items, "__getitem__"):
        raise ValueError(f"make_batches must yield batches or return an iterable, but returned {items!r}.")
    first_row = 0
    for number, item in zip(count(), items):
        place = Place(f"batch {number}", first_row)
        batch = place.call(as_batch, item)
        first_row += place.call(count_rows, batch.X)
        yield place, batch


def as_batch(item: Any) -> RawBatch:
    """Check that an item is (X, y) or (X, y, keywords), and return it as a batch."""
    if not (isinstance(item, tuple | list) and len(item) in (2, 3)):
        raise ValueError(f"A batch must be (X, y) or (X, y, keywords), but is a {type(item).__name__}.")
    keywords = item[2] if len(item) == 3 else {}
    if not isinstance(keywords, Mapping) or not set(keywords) <= set(KEYWORDS):
        found = (
            f"has {list(keywords)}" if isinstance(keywords, Mapping) else f"is a {type(keywords).__name__}"
        )
        raise ValueError(f"A batch's third item must be a dict with keys among {KEYWORDS}, but {found}.")
    return RawBatch(item[0], item[1], **keywords)


def merge_classes(groups: Sequence[np.ndarray]) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return the union of the groups' classes, and the positions in it of each group's classes."""
    if all(group.dtype == groups[0].dtype and np.array_equal(group, groups[0]) for group in groups):
        return groups[0], [np.arange(len(groups[0]))] * len(groups)
    kinds = {group.dtype.kind for group in groups}
    alike = len(kinds) == 1 or kinds <= set("biuf")  # otherwise NumPy would turn numbers into text
    classes, codes = encode_labels(np.concatenate(groups, dtype=None if alike else object))
    return classes, np.split(codes, np.cumsum([len(group) for group in groups[:-1]]))


def recode_outcomes(outcomes: Outcomes, classes: np.ndarray, positions: np.ndarray) -> Outcomes:
    """Return the outcomes coded by `classes`, in which their own classes are at `positions`."""
    labels = outcomes.labels
    same = outcomes.has_trials or len(classes) == len(outcomes.classes)
    return Outcomes(classes, labels if same else positions.take(labels), outcomes.weights)

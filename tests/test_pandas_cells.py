"""Each route by which a pandas frame is read gives the values that the frame was made from."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from fastlogreg.frames.readers.tables import read

pytestmark = pytest.mark.filterwarnings("error")
BIG = 2**62 + 1  # no float holds it
NUMBERS = [([BIG, -1], "int64"), ([2**64 - 1, 0], "uint64"), ([float(np.float32(0.1)), 2.0], "float32")]
PLAIN = [*NUMBERS, ([True, False], "bool"), (["a", None], "string"), ([BIG, "b"], object)]
EXTENDED = [
    *NUMBERS,
    ([BIG, None], "Int64"),
    ([BIG, None], "int64[pyarrow]"),
    ([BIG, None], pd.CategoricalDtype([3, BIG])),
    (["a", None], pd.ArrowDtype(pa.dictionary(pa.int8(), pa.string()))),
]
LABELS = {
    "text": lambda n: [f"x{j}" for j in range(n)],
    "repeated": lambda n: ["x"] * n,
    "integers": lambda n: range(n)[::-1],
    "tuples": lambda n: pd.MultiIndex.from_product([["x"], range(n)]),
}


def as_python(value):
    if pd.isna(value):
        return None
    return value.item() if isinstance(value, np.generic) else value


@pytest.mark.parametrize("labels", LABELS)
@pytest.mark.parametrize("repeats", [1, 4, 16])
@pytest.mark.parametrize("columns", [NUMBERS, PLAIN, EXTENDED], ids=["numbers", "plain", "extended"])
def test_rows_and_levels_are_exact(columns, repeats, labels):
    series = [pd.Series(values * repeats, dtype=dtype) for values, dtype in columns]
    frame = pd.concat(series, axis=1).set_axis(LABELS[labels](len(columns)), axis=1)
    table = read(frame.set_axis([7] * len(frame)))
    expected = [values * repeats for values, _ in columns]
    rows = table.rows(list(range(len(columns)))[::-1])
    assert [list(map(as_python, column)) for column in zip(*rows, strict=True)] == expected[::-1]
    for position, column in enumerate(expected):
        codes, values = table.factorize(position)
        assert [values[code] for code in codes] == column


@pytest.mark.parametrize("labels", LABELS)
@pytest.mark.parametrize("n_rows", [9000, 21_000])
@pytest.mark.parametrize("order", [1, -1])
def test_chunks_of_a_frame_of_several_blocks(n_rows, order, labels):
    values = np.random.default_rng(0).integers(100, size=(n_rows, 130))
    frame = pd.DataFrame(values).astype({3: "float32"}).set_axis(LABELS[labels](130), axis=1)
    chunks = [chunk.copy() for chunk in read(frame).row_chunks(list(range(130))[::order])]
    assert len(chunks) > 1
    assert_array_equal(np.vstack(chunks), values[:, ::order])


def test_a_frame_of_one_block_is_not_copied():
    values = np.ones((9000, 130))
    (chunk,) = read(pd.DataFrame(values, copy=False)).row_chunks(list(range(130)))
    assert np.shares_memory(chunk, values)

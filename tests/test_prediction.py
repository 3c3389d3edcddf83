"""Every route from stored rows to margins gives the plain product."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from scipy.special import softmax

from fastlogreg import Encoder, LogisticRegression

pytestmark = pytest.mark.usefixtures("both_routes")
libraries = pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table])


@pytest.mark.parametrize("form", ["csr", "csc", "coo"])
@pytest.mark.parametrize("n_outputs", [1, 3, 12])
@pytest.mark.parametrize("n_rows", [0, 1, 50])
def test_sparse_entries_may_repeat_and_come_in_any_order(form, n_outputs, n_rows):
    rng = np.random.default_rng(0)
    shape, size = (n_rows, 9), 6 * n_rows
    values, rows, columns = rng.normal(size=size), rng.permutation(size) // 6, rng.integers(9, size=size)
    dense = np.zeros(shape)
    np.add.at(dense, (rows, columns), values)
    X = sp.coo_array((values, (rows, columns)), shape)
    if form != "coo":
        lines, places, n_lines = (rows, columns, n_rows) if form == "csr" else (columns, rows, 9)
        order = np.argsort(lines)
        starts = lines[order].searchsorted(np.arange(n_lines + 1))
        X = getattr(sp, f"{form}_array")((values[order], places[order], starts), shape)
    model = LogisticRegression()
    model.coef_, model.intercept_ = rng.normal(size=(n_outputs, 9)), rng.normal(size=n_outputs)
    offset = rng.normal(size=(n_rows, n_outputs))
    margins = dense @ model.coef_.T + model.intercept_ + offset
    if n_outputs == 1:
        margins, offset = np.c_[0 * margins, margins], offset[:, 0]
    assert_allclose(model.predict_proba(X, offset=offset), softmax(margins, axis=1))
    assert X.nnz == size
    if n_rows:
        X.data[-1], entries = np.nan, X.tocoo()
        with pytest.raises(ValueError, match=f"NaN at row {entries.row[-1]}, column {entries.col[-1]}"):
            model.predict_proba(X)


@libraries
@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize("n_classes", [2, 3])
def test_a_large_table_of_numbers(make, mixed, n_classes):
    rng = np.random.default_rng(0)
    columns = {f"x{j}": rng.normal(size=70_001) for j in range(8)}
    if mixed:
        columns |= {"count": rng.poisson(3, 70_001), "flag": columns["x0"] > 1}
    X, y = np.column_stack(list(columns.values())), np.arange(300) % n_classes
    train = make({name: column[:300] for name, column in columns.items()})
    model = LogisticRegression().fit(train, y)
    expected = (X @ model.coef_.T + model.intercept_).squeeze()
    for table in (columns, dict(reversed(columns.items()), extra=X[:, 0])):
        assert_allclose(model.decision_function(make(table)), expected, atol=1e-12)

    columns["x3"][-2] = np.nan
    with pytest.raises(ValueError, match="'x3' has 1 missing.* row 69999"):
        model.predict(make(columns))
    model.set_params(encoder=Encoder(missing="indicator")).fit(train, y)
    X[-2, 3] = X[:300, 3].mean()
    expected = (X @ model.coef_.T + model.intercept_).squeeze()
    with pytest.warns(UserWarning, match="Column 'x3' has 1"):
        assert_allclose(model.decision_function(make(columns)), expected, atol=1e-12)


def test_categories_without_rows_count_for_nothing():
    numbers = np.arange(100) % 3
    spare = pd.DataFrame({"x": pd.Categorical(numbers, categories=["?", 2, 1, 0])})
    assert Encoder().fit(spare).get_feature_names_out().tolist() == ["x=2", "x=1", "x=0"]
    assert_allclose(Encoder().fit(pd.DataFrame({"x": numbers})).transform(spare)[:, 0], numbers)


@pytest.mark.parametrize("n_repeats", [1, 1000])
@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        *((["b", None, "a", "b"], dtype) for dtype in (pl.String, pl.Categorical, pl.Enum(["z", "a", "b"]))),
        ([2.0, np.nan, 1.0, 2.0], pl.Float64),
        ([True, None, False, True], pl.Boolean),
    ],
)
def test_short_and_long_polars_columns_have_the_same_levels(n_repeats, values, dtype):
    frame = pl.DataFrame({"x": values * n_repeats, "empty": None}, {"x": dtype, "empty": pl.String})
    expected = [[0, 1, 0, 1], [0, 0, 1, 1], [1, 0, 0, 1], [0, 1, 0, 1]] * n_repeats
    assert_allclose(Encoder(categorical=["x"]).fit_transform(frame), expected)

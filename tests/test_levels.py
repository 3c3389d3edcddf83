"""How a column's levels are told apart, ordered and named, and when they draw a warning."""

import pickle
from decimal import Decimal
from itertools import permutations
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose, assert_array_equal

from fastlogreg import Encoder, LogisticRegression, LogisticRegressionCV, load

pytestmark = pytest.mark.filterwarnings("error")
DATA = Path(__file__).parents[2] / "shared/data"
DOSES = ["none", "low", "high"]
ROWS = ["high", "low", None, "none", "high", None, None]


def names(frame, **params):
    """The output names of an encoder that drops a reference level."""
    encoder = Encoder(**params)
    encoder.learn_transform(frame, drop_reference=True)
    return encoder.get_feature_names_out().tolist()


def arrow_dictionary(values, dictionary, ordered):
    indices = pa.array([None if value is None else dictionary.index(value) for value in values], pa.int8())
    return pa.table({"c": pa.DictionaryArray.from_arrays(indices, dictionary, ordered=ordered)})


def as_pandas(table):
    return table.to_pandas(types_mapper=pd.ArrowDtype)


COLUMN_MAKERS = {
    "objects": lambda values: pd.DataFrame({"c": values}, dtype=object),
    "array": lambda values: np.array(values, object)[:, None],
    "array-with-NA": lambda values: np.array([pd.NA if v is None else v for v in values], object)[:, None],
    "nullable": lambda values: pd.DataFrame({"c": pd.array(values)}),
    "category": lambda values: pd.DataFrame({"c": pd.Series(values, dtype=object).astype("category")}),
    "pandas-arrow": lambda values: as_pandas(pa.table({"c": values})),
    "polars": lambda values: pl.DataFrame({"c": values}),
    "arrow": lambda values: pa.table({"c": values}),
}


@pytest.mark.parametrize("make", COLUMN_MAKERS.values(), ids=COLUMN_MAKERS)
@pytest.mark.parametrize("repeats", [1, 700])
@pytest.mark.parametrize(
    "pair",
    [
        (2**62, 2**62 + 1),
        (Decimal(2**62), Decimal(2**62 + 1)),
        (Decimal("0.10000000000000000000"), Decimal("0.10000000000000000001")),
    ],
)
def test_levels_that_share_a_float_are_told_apart(make, repeats, pair):
    frame = make([*pair, None] * repeats)
    encoder = Encoder(categorical=[0])
    assert_array_equal(encoder.fit_transform(frame), np.tile(np.eye(3), (repeats, 1)))
    assert len(set(encoder.get_feature_names_out())) == 3
    margins, _ = encoder.transform_for_scoring(frame, np.array([[1.0, 2, 3]]))
    assert margins[:][:, 0].tolist() == [1, 2, 3] * repeats


def test_decimal_levels_match_equal_numbers_and_are_stored_exactly(tmp_path):
    values = [Decimal("0.10"), Decimal("0.1000000000000000000100"), Decimal("3.0")]
    X = pd.DataFrame({"c": values * 4})
    model = LogisticRegression(encoder=Encoder(["c"])).fit(X, [0, 1, 0] * 2 + [0, 1, 1] * 2)
    model.save(tmp_path / "model")
    for copy in load(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        assert copy.coef_names_.tolist() == ["c=0.1", "c=0.10000000000000000001", "c=3"]
        assert_array_equal(copy.encoder_.transform(X[:3]), np.eye(3))
        assert_array_equal(copy.encoder_.transform(pd.DataFrame({"c": [0.1, 3]})), np.eye(3)[[0, 2]])


@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame({"c": pd.Categorical(ROWS, ["unused", *DOSES])}),
        pd.DataFrame({"c": pd.Categorical(ROWS, DOSES, ordered=True)}),
        pl.DataFrame({"c": ROWS}, {"c": pl.Enum(DOSES)}),
        pa.table(pl.DataFrame({"c": ROWS}, {"c": pl.Enum(DOSES)})),
        arrow_dictionary(ROWS, DOSES, ordered=True),
        as_pandas(arrow_dictionary(ROWS, DOSES, ordered=True)),
    ],
)
def test_a_declared_order_is_kept(frame):
    assert names(frame) == ["c=low", "c=high", "c=<missing>"]


@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame({"c": ROWS[::-1]}),
        pl.DataFrame({"c": ROWS[::-1]}, {"c": pl.Categorical}),
        arrow_dictionary(ROWS, DOSES, ordered=False),
        pa.concat_tables([arrow_dictionary(ROWS, order, ordered=True) for order in (DOSES, DOSES[::-1])]),
    ],
)
def test_other_levels_are_sorted(frame):
    assert names(frame) == ["c=low", "c=none", "c=<missing>"]


def test_bins_sort_by_value():
    values = [200.0, -20, 50, -5, 100]
    edges = [-np.inf, -10, 30, 90, 140, np.inf]
    bins = pd.DataFrame({"c": pd.cut(values, edges)})
    expected = ["c=(-10.0, 30.0]", "c=(30.0, 90.0]", "c=(90.0, 140.0]", "c=(140.0, inf]"]
    for frame in bins, bins.astype(object), bins.astype(str), bins.astype(str).astype("category"):
        assert names(frame) == expected
    quantiles = ["(99.5, inf]", "(-1e-3, 99.5]", "(-inf, -1e-3]"]  # as Polars' qcut writes them
    assert names(pl.DataFrame({"c": quantiles}, {"c": pl.Categorical})) == [
        "c=(-1e-3, 99.5]",
        "c=(99.5, inf]",
    ]


def test_the_rare_and_missing_levels_are_the_reference_only_if_there_is_no_other():
    assert names(pd.DataFrame({"c": ["a", "z", "z", None, None, None]}), min_frequency=2) == [
        "c=<missing>",
        "c=<rare>",
    ]
    assert names(pd.DataFrame({"c": ["a", "b", None, None]}), min_frequency=2) == ["c=<missing>"]
    assert names(pd.DataFrame({"c": [None, None]}), categorical=["c"]) == []


def trial(n=300):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"c": pd.Categorical(rng.choice(DOSES, n, p=[0.2, 0.3, 0.5]), DOSES)})
    return X, pd.Series(rng.random(n) < 0.3 + 0.15 * X.c.cat.codes).astype(int)


def test_memory_batches_and_dask_agree_with_statsmodels():
    X, y = trial()
    expected = smf.logit("y ~ c", X.assign(y=y)).fit(disp=0).params
    batches = [(X.loc[rows], y[rows]) for rows in X.groupby("c").groups.values()]
    lazy = dd.from_pandas(X.assign(y=y), npartitions=3)
    for model in (
        LogisticRegression(None).fit(X, y),
        LogisticRegression(None).fit_batches(lambda: batches[::-1]),
        LogisticRegression(None).fit(lazy[["c"]], lazy.y),
    ):
        assert model.coef_names_.tolist() == ["c=low", "c=high"]
        assert {name: at.tolist() for name, at in model.encoder_.reference_names().items()} == {
            "c=none": [0, 1]
        }
        assert_allclose([*model.intercept_, *model.coef_[0]], expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("other_order", "expected"),
    [(DOSES, ["c=low", "c=high", "c=<missing>"]), (DOSES[::-1], ["c=low", "c=none", "c=<missing>"])],
)
def test_the_order_of_batches_does_not_matter(other_order, expected):
    frames = [pd.DataFrame({"c": pd.Categorical(ROWS, order)}) for order in (DOSES, DOSES, other_order)]
    frames.append(pd.DataFrame({"c": [np.nan]}))
    for first, *others in permutations(map(Encoder().column_statistics, frames)):
        encoder = Encoder().fit_statistics(sum(others, first), drop_reference=True)
        assert encoder.get_feature_names_out().tolist() == expected


@pytest.mark.parametrize(
    ("data", "params", "expected"),
    [
        ({"c": [1, "1", "2"]}, {}, ["c=1", "c='1'", "c=2"]),
        ({"c": [1, "1", "'1'"]}, {}, ["c=1", "c='1'", "c='1'#2"]),
        ({"c": [1, "1"]}, {"reference": {"c": 1}}, ["c='1'"]),
        ({"c": ["<missing>", None]}, {}, ["c='<missing>'", "c=<missing>"]),
        ({"c": ["<rare>", "<rare>", "a"]}, {"min_frequency": 2}, ["c='<rare>'", "c=<rare>"]),
        ({"c": ["a", "b"], "c=b": [1.0, 2.0]}, {}, ["c=a", "c='b'", "c=b"]),
        ({"c": [1, 2], "c=1": [1.0, 2.0]}, {}, ["c=1#2", "c=2", "c=1"]),
        ({"c": ["a=b"], "c=a": ["b"]}, {}, ["c='a=b'", "c=a='b'"]),
        (
            {"c": ["a", "a"], "x": [1, None], "x=<missing>": [1, 2]},
            {"missing": "indicator"},
            ["c=a", "x", "x=<missing>#2", "x=<missing>"],
        ),
    ],
)
def test_names_are_distinct(data, params, expected):
    encoder = Encoder(categorical=["c"], **params).fit(pd.DataFrame(data))
    assert encoder.get_feature_names_out().tolist() == expected
    assert not set(expected) & set(encoder.reference_names())


def test_a_fold_that_lacks_one_of_two_lookalikes_keeps_them_apart():
    X = pd.DataFrame({"c": ["1", "1", "1", "2", "2", "2", 1, 1]})
    y = np.array([1, 1, 0, 0, 0, 1, 0, 1])
    train = np.arange(6)
    model = LogisticRegressionCV(
        Cs=[1.0], cv=[(train, np.array([6, 7]))], refit=False, encoder=Encoder(["c"])
    )
    expected = LogisticRegression(encoder=Encoder(["c"])).fit(X.iloc[train], y[train]).coef_[0]
    assert_allclose(model.fit(X, y).coef_[0, 1:], expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["nurse", "Nurse", "pilot"], "case, spaces or type, such as 'nurse' and 'Nurse'"),
        (pd.Categorical(["nurse", "nurse\xa0"]), "case, spaces or type"),
        (["New York", "New  York"], "case, spaces or type"),
        ([1, "1", "a", "b"], "such as 1 and '1'"),
        ([0.5, 1.5, 2.5] * 9 + ["?"], r"like numbers, such as 0.5, with text such as '\?'"),
        (["0", "1"] * 50 + ["see note"], "with text such as 'see note'"),
        (["0", "1", "n/a"], "with text such as 'n/a'"),
        (["0"] * 9000 + [f"note {k}" for k in range(500)], "like numbers, such as '0'"),
        ([str(k) for k in range(50)] + ["refused"] * 500, "with text such as 'refused'"),
        ([f"{k} kg" for k in range(12)], "like numbers, such as '0 kg'"),
        ([f"{k}.5°C" for k in range(12)] + ["3"], "like numbers"),
        (["1,5", "2,25"], "like numbers"),
        (["1.234,5", "12 345,50 €"], "like numbers"),
    ],
)
def test_suspect_levels_draw_one_warning_unless_confirmed(values, message):
    frame = pd.DataFrame({"c": values})
    with pytest.warns(UserWarning, match=f"Column 'c'.*{message}") as caught:
        Encoder().fit(frame)
    assert len(caught) == 1
    Encoder(categorical=["c"]).fit(frame)


@pytest.mark.parametrize(
    "values",
    [
        ["36 months", "60 months"],
        ["1st", "2nd", "3rd", *(f"{k}th" for k in range(4, 13))],
        [f"{row}{seat}" for row in range(1, 30) for seat in "ABCDEF"],
        ["0"] * 30 + ["1", "2", "3+"],
        ["1", "X", "2"],
        ["18-24", "25-34", "65+"],
        ["A+", "A-", "none", "unknown"],
    ],
)
def test_ordinary_categories_draw_no_warning(values):
    Encoder().fit(pd.DataFrame({"c": values * 5}))


@pytest.mark.skipif(not DATA.exists(), reason="needs the real data")
@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.table])
def test_real_tables_draw_no_warning(convert):
    tables = [pd.read_parquet(DATA / f"{name}.parquet") for name in ("adult", "bank")]
    for table in *tables, pd.read_csv(DATA / "titanic.csv").drop(columns="Name"):
        Encoder(missing="indicator").fit(convert(table))

"""One set of bad and of doubtful inputs, through every entry point that takes labels."""

import io
import pickle
import warnings

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from reference import make_data

from fastlogreg import Encoder, LogisticRegression, LogisticRegressionCV, metrics, regularization_path
from fastlogreg.messages import RowError

N = 120
X, CODES = make_data(N, 2)
FRAME = pd.DataFrame(X, columns=["a", "b"])
Y = np.array(["no", "yes"], object)[CODES]


def fitted(**parameters):
    return LogisticRegression(**parameters).fit(FRAME, Y)


def lazy(frame):
    return dd.from_pandas(frame, 3, sort=False)


def probabilities(frame):
    return pd.Series(fitted().predict_proba(frame)[:, 1], frame.index)


def summary(X, y, **rows):
    weight_type = "frequency" if "sample_weight" in rows else None
    return fitted(penalty=None).summary(X, y, weight_type=weight_type, **rows)


FITS = {
    "fit": lambda X, y, **rows: LogisticRegression().fit(X, y, **rows),
    "fit_batches": lambda X, y, **rows: LogisticRegression().fit_batches(lambda: [(X, y, rows)]),
    "dask": lambda X, y, **rows: LogisticRegression().fit(lazy(X), y, **rows),
    "cv": lambda X, y, **rows: LogisticRegressionCV(Cs=[1.0], cv=2).fit(X, y, **rows),
    "path": lambda X, y, **rows: regularization_path(X, y, Cs=[1.0], **rows),
}
WITH_CLASSES = {
    "partial_fit": lambda X, y, **rows: LogisticRegression().partial_fit(X, y, ["no", "yes"], **rows),
    "score": lambda X, y, **rows: fitted().score(X, y, **rows),
    "dask score": lambda X, y, **rows: fitted().score(lazy(X), y, **rows),
    **{
        f"cv score by {scoring}": lambda X, y, scoring=scoring, **rows: (
            LogisticRegressionCV(Cs=[1.0], cv=2, scoring=scoring).fit(FRAME, Y).score(X, y, **rows)
        )
        for scoring in ("neg_log_loss", "balanced_accuracy")
    },
}
METRICS = {
    metric.__name__: lambda X, y, metric=metric, **rows: metric(y, probabilities(X), **rows)
    for metric in (metrics.accuracy, metrics.report, metrics.log_loss, metrics.roc_auc)
}
ENTRY_POINTS = FITS | WITH_CLASSES | METRICS | {"summary": summary}


def at_row_70(values, value, dtype=object):
    changed = np.array(values, dtype)
    changed[70] = value
    return changed


def from_parquet(labels):
    file = pd.DataFrame({"y": pd.Categorical(labels)}).to_parquet()
    return pq.read_table(io.BytesIO(file))


WITH_NONE = at_row_70(Y, None)
MISSING_LABELS = {
    "None": WITH_NONE,
    "NaN in a list": at_row_70(Y, np.nan).tolist(),
    "masked": np.ma.array(Y.astype(str), mask=np.arange(N) == 70),
    "NumPy text": WITH_NONE.astype(np.dtypes.StringDType(na_object=None)),
    "pandas text": pd.array(WITH_NONE, "string"),
    "pandas categories": pd.Series(WITH_NONE, dtype="category"),
    "Polars": pl.Series(WITH_NONE.tolist(), dtype=pl.Categorical),
    "Arrow": pa.array(WITH_NONE),
    "Parquet categories": from_parquet(WITH_NONE)["y"],
    "Parquet table": from_parquet(WITH_NONE),
}
ONES = np.ones(N)
NULL_WEIGHT = pa.chunked_array([pa.array(at_row_70(ONES, None)).dictionary_encode()])
BAD_ROWS = {
    **{name: ({"y": y}, "missing label at row 70") for name, y in MISSING_LABELS.items()},
    "negative weight": ({"sample_weight": at_row_70(ONES, -1, float)}, "sample_weight: -1 at row 70"),
    "NaN weight": ({"sample_weight": at_row_70(ONES, np.nan, float)}, "sample_weight contains NaN.* row 70"),
    "NA weight": ({"sample_weight": pd.array(at_row_70(ONES, None), "Float64")}, "sample_weight.* row 70"),
    "null weight": ({"sample_weight": NULL_WEIGHT}, "sample_weight contains NaN.* row 70"),
    "text weight": ({"sample_weight": at_row_70(ONES, "?")}, "sample_weight must hold numbers.* row 70"),
}
BAD_WHOLES = {
    "short y": ({"y": Y[:-1]}, "has 119 rows"),
    "short weights": ({"sample_weight": ONES[:-1]}, "sample_weight has 119"),
    "wide y": ({"y": np.c_[Y, Y]}, "1d array"),
    "no y": ({"y": None}, "y is None"),
    "lazy y": ({"y": pl.LazyFrame({"y": Y.tolist()})}, "collect"),
    "probabilities as y": ({"y": np.linspace(0.1, 0.9, N)}, "continuous|but the classes are"),
}


@pytest.mark.filterwarnings("ignore:A column-vector")
@pytest.mark.parametrize("entry", ENTRY_POINTS)
def test_a_bad_row_is_named_everywhere(entry):
    for arguments, message in BAD_ROWS.values():
        with pytest.raises(RowError, match=message) as caught:
            ENTRY_POINTS[entry](**{"X": FRAME, "y": Y} | arguments)
        assert pickle.loads(pickle.dumps(caught.value)).row == 70


@pytest.mark.parametrize("entry", ENTRY_POINTS)
def test_bad_arguments_are_refused_everywhere(entry):
    for arguments, message in BAD_WHOLES.values():
        with pytest.raises(ValueError, match=message):
            ENTRY_POINTS[entry](**{"X": FRAME, "y": Y} | arguments)


@pytest.mark.parametrize("entry", FITS | METRICS)
@pytest.mark.parametrize("dtype", ["Int64", "Float64", "boolean"])
def test_a_missing_label_in_a_nullable_array_is_named(entry, dtype):
    with pytest.raises(RowError, match="missing label at row 70"):
        ENTRY_POINTS[entry](FRAME, pd.array(at_row_70(CODES, None), dtype))


@pytest.mark.parametrize("entry", WITH_CLASSES)
def test_a_label_that_the_model_lacks_is_refused(entry):
    with pytest.raises(RowError, match="'No' at row 70, but the classes are"):
        WITH_CLASSES[entry](FRAME, at_row_70(Y, "No"))


SHUFFLED = np.random.default_rng(0).permutation(N)
LABELS = np.arange(N + 1)
FOLD = np.delete(np.arange(150), np.s_[30:60])
DISAGREEING = {
    "another order": (np.arange(N), SHUFFLED),
    "X in another order": (SHUFFLED, np.arange(N)),
    "repeated labels": (np.arange(N) % 60, SHUFFLED % 60),
    "each lost another row": (np.delete(LABELS, 3), np.delete(LABELS, 110)),
    "each lost a tenth": (
        np.delete(np.arange(132), np.s_[1:121:10]),
        np.delete(np.arange(132), np.s_[60:120:5]),
    ),
    "another order, and a row lost": (np.delete(LABELS, 3), SHUFFLED),
    "text": (SHUFFLED.astype(str), np.arange(N).astype(str)),
}
AGREEING = {
    "equal": (SHUFFLED % 60, SHUFFLED % 60),
    "X made from an array": (np.arange(N), 2 * SHUFFLED),
    "y made from an array": (np.delete(LABELS, 3), np.arange(N)),
    "y made after a concat": (np.arange(N) % 60, np.arange(N)),
    "a fold of shuffled rows, with X reset": (FOLD, np.random.default_rng(0).permutation(150)[FOLD]),
    "a fold of filtered rows, with X reset": (FOLD, np.delete(np.arange(152), [7, 90])[FOLD]),
    "a split of filtered rows, with y reset": (
        np.delete(np.arange(152), [7, 90])[FOLD[SHUFFLED]],
        FOLD[SHUFFLED],
    ),
    "dates and numbers": (pd.date_range("2020", periods=N), 2 * SHUFFLED),
}


@pytest.mark.parametrize("entry", ENTRY_POINTS)
def test_indexes_that_disagree_are_noticed_everywhere(entry):
    call = ENTRY_POINTS[entry]
    for x_index, index in DISAGREEING.values():
        frame = FRAME.set_axis(x_index)
        with pytest.warns(UserWarning, match="paired by position") as caught:
            call(frame, pd.Series(Y, index))
        assert len(caught) == 1
        with pytest.warns(UserWarning, match="sample_weight has the index"):
            call(frame, Y, sample_weight=pd.Series(ONES, index))
    for x_index, index in AGREEING.values():
        with warnings.catch_warnings(action="error"):
            call(FRAME.set_axis(x_index), pd.Series(Y, index))


@pytest.mark.parametrize("n_partitions", [3, 4])
def test_indexes_of_two_dask_collections_are_compared(n_partitions):
    frame = lazy(FRAME.set_axis(np.delete(LABELS, 3)))
    y = dd.from_pandas(pd.Series(Y, np.delete(LABELS, 110)), n_partitions)
    for call in (LogisticRegression().fit, fitted().score):
        with pytest.warns(UserWarning, match="paired by position"):
            call(frame, y)


def test_a_shuffled_dask_frame_is_paired_only_with_its_own_columns():
    rows = lazy(FRAME.assign(y=CODES, key=np.arange(N) % 7)).shuffle("key")
    expected = LogisticRegression().fit(FRAME, CODES)
    columns = ["a", "b"]
    separate = [
        (rows[columns], rows.y.compute()),
        (rows[columns], da.from_array(CODES, 40)),
        (rows[columns].values, rows.y.values),
        (lazy(FRAME), rows.y),
    ]
    for pair in separate:
        for call in (LogisticRegression().fit, expected.score):
            with pytest.raises(ValueError, match="order of its rows is not fixed"):
                call(*pair)
    with pytest.raises(ValueError, match="separate offset"):
        expected.predict(rows, offset=ONES)
    kept = rows.persist()
    for pair in (rows[columns], rows.y), (kept[columns], kept.y.compute()):
        np.testing.assert_allclose(LogisticRegression().fit(*pair).coef_, expected.coef_, atol=1e-4)


def test_a_slice_of_a_dask_frame_with_a_column_named_chunks():
    frame = FRAME.rename(columns={"a": "chunks"})
    rows = dd.from_pandas(frame, 6)
    model = LogisticRegression().fit(rows, Y)
    np.testing.assert_allclose(model.coef_, fitted().coef_, atol=1e-4)
    np.testing.assert_array_equal(model.predict(rows.loc[10:90]).compute(), model.predict(frame.loc[10:90]))


DOUBTFUL_LABELS = {
    "case": (np.where(np.arange(N) % 5, Y, "No"), "only in case or spaces.*'No', 'no'"),
    "space": (np.where(np.arange(N) % 5, Y, "yes "), "only in case or spaces.*'yes', 'yes '"),
    "blank": (np.where(np.arange(N) % 5, Y, " "), "blank class ' '"),
    "question mark": (np.where(np.arange(N) % 5, Y, "?"), r"blank class '\?'"),
    "nan as text": (np.where(np.arange(N) % 5, Y, "nan"), "blank class 'nan'"),
    "totals row": (at_row_70(CODES, CODES.sum(), int), f"just one row of {CODES.sum()}"),
    "quantity": (np.arange(N) % 61, "61 classes in 120 rows"),
}


@pytest.mark.parametrize("entry", FITS)
@pytest.mark.parametrize("case", DOUBTFUL_LABELS)
def test_doubtful_classes_draw_a_warning(entry, case):
    y, message = DOUBTFUL_LABELS[case]
    with pytest.warns(UserWarning) as caught:
        FITS[entry](FRAME, y)
    assert any(pd.Series([str(warning.message) for warning in caught]).str.contains(message))


def test_a_stream_warns_of_its_classes():
    with pytest.warns(UserWarning, match="only in case or spaces"):
        LogisticRegression().partial_fit(X, Y, classes=["no", "No", "yes"])


def test_classes_are_judged_over_all_batches():
    y = np.where(np.arange(N) % 30, CODES, 2)
    batches = [(X[i : i + 30], y[i : i + 30]) for i in range(0, N, 30)]
    with warnings.catch_warnings(action="error"):
        assert LogisticRegression().fit_batches(lambda: batches).classes_.tolist() == [0, 1, 2]


@pytest.mark.parametrize("entry", FITS)
def test_over_a_thousand_classes_of_under_two_rows_are_refused(entry):
    with pytest.raises(ValueError, match="1,001 classes in 2,001 rows"):
        FITS[entry](pd.DataFrame({"a": np.arange(2001.0)}), np.arange(2001) % 1001)


TRIALS = 20 + np.arange(N) % 30
SUCCESSES = np.random.default_rng(0).binomial(TRIALS, 1 / (1 + np.exp(-X[:, 0])))


@pytest.mark.parametrize("entry", FITS)
def test_rates_with_trials_are_refused_with_the_remedy(entry):
    with pytest.raises(ValueError, match=r"Pass `y \* trials`"):
        FITS[entry](FRAME, SUCCESSES / TRIALS, trials=TRIALS)
    with pytest.raises(ValueError, match="trials=1"):
        FITS[entry](FRAME, SUCCESSES / TRIALS)


def test_the_remedies_for_rates_give_the_fit_of_the_counts():
    rates = SUCCESSES / TRIALS
    rows = np.repeat(np.arange(N), TRIALS)
    expanded = np.concatenate([np.arange(n) < k for k, n in zip(SUCCESSES, TRIALS, strict=True)])
    expected = LogisticRegression().fit(X[rows], expanded).coef_
    np.testing.assert_allclose(
        LogisticRegression().fit(X, rates * TRIALS, trials=TRIALS).coef_, expected, 1e-5
    )
    np.testing.assert_allclose(LogisticRegression().fit(X, rates, TRIALS, trials=1).coef_, expected, 1e-5)


def test_counts_with_halves_are_counts_even_in_a_batch_that_looks_like_rates():
    y = np.where(np.arange(N) < 10, 0.5, SUCCESSES)
    batches = [(X[rows], y[rows], {"trials": TRIALS[rows]}) for rows in (slice(10), slice(10, None))]
    expected = LogisticRegression().fit(X, y, trials=TRIALS).coef_
    np.testing.assert_allclose(LogisticRegression().fit_batches(lambda: batches).coef_, expected, 1e-5)


def test_the_summary_of_shuffled_dask_counts_keeps_each_count_with_its_trials():
    frame = FRAME.assign(k=SUCCESSES, n=TRIALS, key=np.arange(N) % 7)
    model = LogisticRegression(penalty=None).fit(FRAME, SUCCESSES, trials=TRIALS)
    found, expected = (
        model.summary(rows, rows.k, trials=rows.n) for rows in (lazy(frame).shuffle("key"), frame)
    )
    assert found.deviance == pytest.approx(expected.deviance)
    assert found.log_likelihood == pytest.approx(expected.log_likelihood)


def test_counts_that_were_computed_in_float32_are_whole():
    trials = 17 * TRIALS
    successes = np.where(np.arange(N) == 0, trials, 17 * SUCCESSES - (SUCCESSES > 0))
    computed = (successes / trials).astype(np.float32) * trials * (1 + 1e-7)
    found, expected = (
        LogisticRegression(penalty=None).fit(X, y, trials=trials).summary(X, y, trials=trials)
        for y in (computed, successes)
    )
    assert found.cov_type == "hessian"
    assert found.log_likelihood == pytest.approx(expected.log_likelihood, rel=1e-5)


def test_pandas_arguments_are_compared_beside_a_dask_array():
    with pytest.warns(UserWarning, match="sample_weight has the index of y"):
        LogisticRegression().fit(da.from_array(X, (40, 2)), pd.Series(Y), pd.Series(ONES, SHUFFLED))


def test_cross_validation_reads_lists_and_masks_as_a_fit_does():
    def scores(rows, **encoding):
        return LogisticRegressionCV(Cs=[1.0], encoder=Encoder(**encoding)).fit(rows, Y).scores_

    rows = [[int(a > 0), "ab"[int(b > 0)]] for a, b in X]
    for container in list, tuple:
        np.testing.assert_allclose(
            scores(container(rows), categorical=[0]), scores(np.array(rows, object), categorical=[0])
        )
    is_missing = X > 1
    masked = np.ma.array(np.where(is_missing, -999, X), mask=is_missing)
    np.testing.assert_allclose(
        scores(masked, missing="indicator"), scores(np.where(is_missing, np.nan, X), missing="indicator")
    )


@pytest.mark.parametrize("entry", [name for name in WITH_CLASSES if "score" in name])
def test_a_score_needs_some_weight(entry):
    with pytest.raises(ValueError, match="weights are all zero"):
        WITH_CLASSES[entry](FRAME, Y, sample_weight=0 * ONES)
    assert WITH_CLASSES[entry](FRAME, Y, sample_weight=2.0) == pytest.approx(WITH_CLASSES[entry](FRAME, Y))


@pytest.mark.parametrize("metric", [metrics.accuracy, metrics.log_loss, metrics.roc_auc])
def test_metrics_pair_lazy_predictions_with_their_own_labels(metric):
    model = fitted()
    rows = lazy(FRAME.assign(y=Y, key=np.arange(N) % 7)).shuffle("key")
    assert metric(rows.y, model.predict_proba(rows)) == pytest.approx(metric(Y, model.predict_proba(FRAME)))
    with pytest.raises(ValueError, match="order of its rows is not fixed"):
        metric(rows.y.compute(), model.predict_proba(rows))


def test_a_summary_notices_trials_that_were_passed_as_frequencies():
    rates = SUCCESSES / TRIALS
    model = LogisticRegression(penalty=None).fit(X, rates, TRIALS, trials=1)
    with pytest.warns(UserWarning, match="numbers of trials behind rates"):
        model.summary(X, rates, sample_weight=TRIALS, weight_type="frequency", trials=1)


def test_a_metric_is_refused_as_a_scorer():
    with pytest.raises(ValueError, match="make_scorer"):
        LogisticRegressionCV(scoring=metrics.accuracy).fit(X, Y)

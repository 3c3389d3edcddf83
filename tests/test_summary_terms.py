"""The summary's null model when the intercept is among the columns, and the rows that it prints."""

import pickle
from pathlib import Path

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import statsmodels.api as sm
from numpy.testing import assert_allclose
from reference import make_data
from scipy.special import log_softmax

from fastlogreg import Encoder, LogisticRegression, plot

N_ROWS = 400
DUMMIES = np.eye(3)[np.arange(N_ROWS) % 3]
FRACTIONS = np.random.default_rng(0).dirichlet([1, 1, 1], N_ROWS)
CONSTANTS = {
    "ones": np.ones(N_ROWS),
    "tiny and negative": np.full(N_ROWS, -3e-9),
    "twice, and zeros": np.tile([7.0, 0.1, 0.0], (N_ROWS, 1)),
    "dummies": DUMMIES,
    "scaled dummies of two factors": np.c_[DUMMIES * [1, -50, 0.01], np.eye(2)[np.arange(N_ROWS) % 2]],
    "fractions": FRACTIONS,
}
FORMS = {"array": np.asarray, "sparse": sp.csr_array, "dask": lambda X: da.from_array(X, (250, -1))}


def summarise(X, y, form=None, weight_type=None, **options):
    data = {name: options.pop(name) for name in ("sample_weight", "offset", "trials") if name in options}
    model = LogisticRegression(penalty=None, **options).fit(X, y, **data)
    return model.summary(FORMS[form](X) if form else X, y, weight_type=weight_type, **data)


def printed_rows(summary):
    lines = str(summary).splitlines()
    first = next(number for number, line in enumerate(lines) if "std err" in line) + 1
    return [line.split() for line in lines[first:]]


@pytest.mark.parametrize("constant", CONSTANTS)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("classes", [2, 3])
def test_the_null_model_keeps_a_constant_that_the_columns_span(constant, form, classes):
    X, y = make_data(N_ROWS, 2, classes)
    X = np.c_[X, CONSTANTS[constant]]
    ours = summarise(X, y, form, fit_intercept=False)
    basis = np.linalg.svd(X / np.maximum(np.abs(X).max(axis=0), 1e-300), full_matrices=False)
    theirs = sm.MNLogit(y, basis.U[:, basis.S > 1e-9]).fit(disp=False)
    assert ours.null_deviance - ours.deviance == pytest.approx(theirs.llr)
    assert ours.pseudo_r2 == pytest.approx(theirs.prsquared)
    assert ours.n_parameters - (classes - 1) == theirs.df_model


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("classes", [2, 3])
def test_dummies_stand_in_for_the_intercept_with_offsets_and_weights(form, classes):
    X, y = make_data(N_ROWS, 2, classes)
    weights = np.arange(N_ROWS) % 4
    given = {"sample_weight": weights, "weight_type": "frequency", "class_weight": "balanced"}
    given["offset"] = FRACTIONS[:, 0] if classes == 2 else FRACTIONS
    dummies = DUMMIES * (weights > 0)[:, None]  # rows without weight have no say
    ours = summarise(np.c_[X, dummies], y, form, fit_intercept=False, **given)
    theirs = summarise(np.c_[X, dummies[:, 1:]], y, **given)
    assert_allclose([ours.null_deviance, ours.pseudo_r2], [theirs.null_deviance, theirs.pseudo_r2])


def test_a_frame_without_intercept_agrees_with_statsmodels_on_counts_and_offsets():
    X, _ = make_data(N_ROWS, 1)
    y = np.random.default_rng(0).binomial(5, 0.1, N_ROWS)
    frame = pd.DataFrame({"x": X[:, 0], "job": np.resize(["a", "b", "c"], N_ROWS)})
    ours = summarise(frame, y, fit_intercept=False, trials=5, offset=FRACTIONS[:, 0])
    theirs = sm.GLM(np.c_[y, 5 - y], np.c_[X, DUMMIES], sm.families.Binomial(), offset=FRACTIONS[:, 0]).fit()
    assert_allclose([ours.null_log_likelihood, ours.null_deviance], [theirs.llnull, theirs.null_deviance])


def test_a_constant_is_found_beside_nearly_collinear_columns():
    X, y = make_data(N_ROWS, 2)
    start = 1.7e9 + 1e7 * X[:, 0]
    ours = summarise(np.c_[start, start + 0.1 * X[:, 1], DUMMIES], y, fit_intercept=False)
    assert ours.null_deviance == pytest.approx(summarise(X, y).null_deviance)


@pytest.mark.parametrize(
    "columns",
    [DUMMIES[:, 1:], 2000 + FRACTIONS[:, 0], np.arange(N_ROWS) != 123, np.zeros(N_ROWS)],
    ids=["a level left out", "years", "all rows but one", "zeros"],
)
@pytest.mark.parametrize("offset", [None, FRACTIONS[:, 1]], ids=["plain", "offset"])
def test_without_a_constant_the_null_model_has_no_parameters(columns, offset):
    X, y = make_data(N_ROWS, 2)
    ours = summarise(np.c_[X, columns], y, fit_intercept=False, offset=offset)
    margins = np.c_[np.zeros(N_ROWS), np.zeros(N_ROWS) if offset is None else offset]
    assert ours.null_log_likelihood == pytest.approx(log_softmax(margins, axis=1)[np.arange(N_ROWS), y].sum())


@pytest.mark.parametrize("fit_intercept", [True, False])
def test_a_reference_level_heads_the_levels_of_its_column(fit_intercept):
    X, y = make_data(N_ROWS, 1)
    jobs = np.resize(["admin", "cook", "nurse"], N_ROWS)
    frame = pd.DataFrame({"job": jobs, "site": "x", "age": X[:, 0], "sex": np.resize(["f", "m"], N_ROWS)})
    references = {"job": "cook", "site": "x", "sex": "f"}
    summary = summarise(frame, y, fit_intercept=fit_intercept, encoder=Encoder(reference=references))
    rows = printed_rows(summary)
    expected = ["job=cook", "job=admin", "job=nurse", "age", "sex=f", "sex=m", "site=x"]
    assert [row[0] for row in rows] == (["intercept", *expected] if fit_intercept else expected)
    assert [row[0] for row in rows if row[1:] == ["reference"]] == ["job=cook", "sex=f", "site=x"]
    assert summary.to_frame().index.tolist() == [row[0] for row in rows if len(row) > 2]


def test_reference_levels_are_printed_as_text_for_each_class():
    _, y = make_data(N_ROWS, classes=3)
    frame = pd.DataFrame({"job": np.resize(["<b>\n", "cook"], N_ROWS)})
    summary = summarise(frame, y, encoder=Encoder(reference={"job": "<b>\n"}))
    assert printed_rows(summary).count(["job=<b>\\n", "reference"]) == 2
    assert summary._repr_html_().count("<td>job=&lt;b&gt;\n</td><td>reference</td>") == 2


@pytest.mark.parametrize(
    ("columns", "name"),
    [(["intercept", "x"], "(intercept)"), (["(intercept)", "intercept"], "((intercept))")],
)
def test_the_intercept_gives_way_to_a_column_of_its_name(columns, name):
    X, y = make_data(N_ROWS, 2)
    summary = summarise(pd.DataFrame(X, columns=columns), y)
    assert summary.to_frame().index.tolist() == [name, *columns]
    ax = pytest.importorskip("matplotlib.figure").Figure().subplots()
    assert [label.get_text() for label in plot.odds_ratios(summary, ax=ax).get_yticklabels()] == columns


def test_a_summary_pickled_by_an_earlier_release_prints():
    summary, _ = pickle.loads((Path(__file__).parent / "models/0.2.0/results.pickle").read_bytes())
    assert [row[0] for row in printed_rows(summary)] == summary.names.tolist()
    assert "<td>intercept</td>" in summary._repr_html_()

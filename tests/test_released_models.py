"""Model files and pickles that a release wrote open whole, and streams go on from them."""

import pickle
import subprocess
import sys
from pathlib import Path

import joblib
import numpy as np
import pytest
from numpy.testing import assert_allclose

from fastlogreg import LogisticRegression, load
from tests.stored_models import KINDS, NEXT_BATCH, rows

FOLDER = Path(__file__).parent / "models" / "0.2.0"
READERS = {"flr": load, "pickle": lambda path: pickle.loads(path.read_bytes())}
STREAMS = [kind for kind in KINDS if kind.endswith("stream")]


def expected(name):
    with np.load(FOLDER / ("expected-levels.npz" if name == "levels" else "expected.npz")) as arrays:
        return arrays[name]


@pytest.mark.parametrize("suffix", READERS)
@pytest.mark.parametrize("kind", KINDS)
def test_a_stored_model_predicts_as_it_did(kind, suffix):
    form, make = KINDS[kind]
    model = READERS[suffix](FOLDER / f"{kind}.{suffix}")
    assert repr(model) == repr(make())
    assert_allclose(model.predict_proba(rows(form)[0][:50]), expected(kind), rtol=1e-9)


@pytest.mark.parametrize("suffix", READERS)
@pytest.mark.parametrize("kind", STREAMS)
def test_a_stored_stream_goes_on_as_it_would_have(kind, suffix):
    X, y = rows(KINDS[kind][0])
    model = READERS[suffix](FOLDER / f"{kind}.{suffix}")
    model = pickle.loads(pickle.dumps(model))
    model.partial_fit(X[NEXT_BATCH], y[NEXT_BATCH])
    resumed = expected(f"{kind}.{suffix} resumed")
    error = np.abs(model.predict_proba(X[:50]) - resumed).max()
    # The diagonal's whole state goes on as it did. Today's block is damped a little differently.
    is_exact = (kind, suffix) == ("wide-stream", "pickle")
    assert error < (1e-7 if is_exact else 0.05) * np.abs(resumed - expected(kind)).max()


@pytest.mark.parametrize("kind", KINDS)
def test_an_unpickled_model_can_be_fitted_again(kind):
    form, make = KINDS[kind]
    X, y = rows(form)
    model = joblib.load(FOLDER / f"{kind}.pickle").set_params(solver="auto")
    assert_allclose(model.fit(X, y).coef_, make().set_params(solver="auto").fit(X, y).coef_)


def test_a_pickled_summary_and_confusion_matrix_open():
    summary, confusion = READERS["pickle"](FOLDER / "results.pickle")
    X, y = rows("array")
    assert_allclose(summary.std_err, LogisticRegression(penalty=None).fit(X, y).summary(X, y).std_err)
    assert np.asarray(confusion).tolist() == [[0, (y == 0).sum()], [y.sum(), 0]]


def test_a_pickle_opens_before_the_package_is_imported():
    program = "import pickle, sys; print(pickle.load(open(sys.argv[1], 'rb')).weight_seen_)"
    command = [sys.executable, "-c", program, FOLDER / "wide-stream.pickle"]
    assert float(subprocess.check_output(command, cwd=FOLDER.parents[2])) == 830

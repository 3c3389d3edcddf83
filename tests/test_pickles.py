"""A pickle holds a version and plain values, and names only public classes."""

import io
import pickle

import pytest
from numpy.testing import assert_array_equal
from test_serving import FRAME, y

import fastlogreg
from fastlogreg import Encoder, LogisticRegression, LogisticRegressionCV, pickling

X = FRAME.dropna()
WIDE = X.assign(job=[f"job {row}" for row in range(len(X))])
LABELS = y[: len(X)] % 2
MODELS = {
    "unfitted": lambda: LogisticRegression(encoder=Encoder(min_frequency=3)),
    "fit": lambda: LogisticRegression(standardize=True).fit(X, LABELS),
    "cross-validated": lambda: LogisticRegressionCV(Cs=2).fit(X, LABELS),
    "rows waiting": lambda: LogisticRegression().partial_fit(X[:9], LABELS[:9], [0, 1]),
    "stream after a fit": lambda: MODELS["fit"]().partial_fit(X, LABELS).partial_fit(X[:9], LABELS[:9]),
    "sparse rows waiting": lambda: LogisticRegression().partial_fit(WIDE[:60], LABELS[:60], [0, 1]),
    "diagonal stream": lambda: LogisticRegression(learning_rate=0.1).partial_fit(X, LABELS, [0, 1]),
    "encoder": lambda: Encoder().fit(X),
}


class PublicOnly(pickle.Unpickler):
    def find_class(self, module, name):
        is_ours = module == "fastlogreg" and name in fastlogreg.__all__
        assert is_ours or module.partition(".")[0] == "numpy"
        return super().find_class(module, name)


@pytest.mark.parametrize("name", MODELS)
def test_only_public_names_are_needed(name):
    model = MODELS[name]()
    twin = PublicOnly(io.BytesIO(pickle.dumps(model))).load()
    assert repr(twin) == repr(model)
    if name == "encoder":
        assert_array_equal(twin.transform(X), model.transform(X))
    elif name != "unfitted":
        rows = WIDE[:60] if name.startswith("sparse") else X
        assert_array_equal(twin.predict_proba(rows), model.predict_proba(rows))


def test_a_stream_keeps_the_penalty_of_its_last_batch():
    model = MODELS["rows waiting"]().set_params(C=1e-3)
    twin = pickle.loads(pickle.dumps(model))
    assert_array_equal(twin.coef_, MODELS["rows waiting"]().coef_)
    assert_array_equal(twin.partial_fit(X, LABELS).coef_, model.partial_fit(X, LABELS).coef_)


def test_a_newer_pickle_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(pickling, "FORMAT_VERSION", 99)
        stored = pickle.dumps(MODELS["fit"]())
    with pytest.raises(ValueError, match="format version 99.*Upgrade"):
        pickle.loads(stored)


def test_the_sigmoid_is_pickled_by_name():
    assert pickle.loads(pickle.dumps(fastlogreg.sigmoid)) is fastlogreg.sigmoid

"""Small jobs need no Numba, and large ones say why they wait."""

import logging
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

import fastlogreg
from fastlogreg import LogisticRegression
from fastlogreg.kernels import compile_notice
from tests.reference import make_data, reached

ROOT = Path(__file__).parent.parent
TOUR = """
import pickle, sys, warnings
import numpy as np, pandas as pd, scipy.sparse as sp
from sklearn import datasets
from fastlogreg import *

warnings.simplefilter("ignore")
rng = np.random.default_rng(0)
tables = [load_set(return_X_y=True) for load_set in (datasets.load_iris, datasets.load_breast_cancer)]
tables.append((rng.standard_normal((40, 700)), np.arange(40) % 2))
tables.append((sp.random_array((200, 300), density=0.05, format="csr", rng=rng), np.arange(200) % 2))
frame = pd.DataFrame({"age": rng.normal(40, 9, 400), "town": rng.integers(0, 60, 400).astype(str)})
tables.append((frame, rng.integers(0, 2, 400)))
for X, y in tables:
    for options in ({"l1_ratio": 1}, {"bounds": (0, 1)}, {"solver": "cd"}, {"C": np.inf}, {"alpha": 2}):
        model = LogisticRegression(**options).fit(X, y)
        metrics.log_loss(y, model.predict_proba(X))
    LogisticRegressionCV(Cs=3, cv=2, l1_ratios=(0, 1)).fit(X, y).score(X, y)
    regularization_path(X, y, 1, 5)
    model.save(sys.argv[1])
    load(sys.argv[1]).predict_log_proba(X[:1])
LogisticRegression(C=np.inf).fit(X, y).summary(X, y, cov="robust")
for X, y in tables[0], tables[1], tables[3], tables[4]:
    model = LogisticRegression(standardize=True).partial_fit(X[:9], y[:9], np.unique(y))
    pickle.loads(pickle.dumps(model)).partial_fit(X, y).predict(X)
    model.fit(X, y).partial_fit(X, y).predict(X)
LogisticRegression().fit(*datasets.load_digits(return_X_y=True))
X, y = tables[0]
plot.decision_boundary(LogisticRegression().fit(X[:, :2], y), X[:, :2], y)
loss_and_gradient([[1.0]], [1], [sigmoid(0.5)])
hashed = sp.eye_array(3, 2**20, format="csr")
for path in sys.argv[2:]:
    load(path).predict_proba(hashed)
    load(path).sparsify().predict_proba(hashed[[0]])
assert not {"numba", "llvmlite"} & sys.modules.keys()
try:
    LogisticRegression().fit(np.ones((100_000, 2)), np.arange(100_000) % 2)
except RuntimeError as error:
    print(error)
"""


def test_small_jobs_never_import_numba_and_large_ones_name_a_disabled_jit(tmp_path):
    rows = sp.eye_array(300, 2**20, format="csr")
    LogisticRegression().partial_fit(rows, np.arange(300) % 3, range(3)).save(tmp_path / "stream")
    command = [sys.executable, "-c", TOUR, tmp_path / "model", tmp_path / "stream"]
    environment = os.environ | {"NUMBA_DISABLE_JIT": "1", "MPLBACKEND": "agg"}
    done = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert "NUMBA_DISABLE_JIT is set" in done.stdout, done.stderr


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_the_two_routes_agree(n_classes, l1_ratio, request):
    X, y = make_data(500, 8, n_classes)
    small = LogisticRegression(l1_ratio=l1_ratio).fit(X, y)
    expected = small.predict_proba(X)
    request.getfixturevalue("compiled")
    large = LogisticRegression(l1_ratio=l1_ratio).fit(X, y)
    assert reached(large, X, y) == pytest.approx(reached(small, X, y), rel=1e-12)
    assert_allclose(large.predict_proba(X), expected, atol=1e-7)


@pytest.mark.parametrize("is_watched", [False, True])
def test_two_seconds_of_compiling_are_reported_once(is_watched, monkeypatch, capsys, caplog):
    clock = SimpleNamespace(now=100.0)
    monkeypatch.setattr(compile_notice, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_watched)
    timer = compile_notice.CompileTimer()

    def notices_after_compiling(function, seconds):
        compilation = SimpleNamespace(data={"dispatcher": SimpleNamespace(py_func=function)})
        caplog.clear()
        timer.on_start(compilation)
        clock.now += seconds
        timer.on_end(compilation)
        logged = [record for record in caplog.records if record.levelno == logging.WARNING]
        return capsys.readouterr().err.count("compiling"), len(logged)

    assert notices_after_compiling(np.testing.assert_allclose, 5) == (0, 0)  # the host's own
    assert notices_after_compiling(fastlogreg.load, 1.5) == (0, 0)
    assert notices_after_compiling(fastlogreg.load, 0.6) == ((1, 0) if is_watched else (0, 1))
    assert notices_after_compiling(fastlogreg.load, 5) == (0, 0)


def test_numba_reports_its_compiling_to_the_timer(tmp_path):
    code = """
import logging, numpy as np, fastlogreg
logging.basicConfig()
fastlogreg.kernels.compile_notice.NOTICE_SECONDS = 1e-3
fastlogreg.sigmoid(np.zeros(200_000))
"""
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", code]
    runs = [
        subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True) for _ in range(2)
    ]
    assert [(run.returncode, run.stderr.count("is compiling")) for run in runs] == [(0, 1), (0, 0)]


def test_numbas_private_modules_are_imported_in_one_place():
    private = re.compile(r"numba\.(core|cpython|np|_[a-z])")
    sources = (ROOT / "fastlogreg").rglob("*.py")
    assert [path.name for path in sources if private.search(path.read_text("utf-8"))] == [
        "numba_internals.py"
    ]

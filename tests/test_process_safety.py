import os
import subprocess
import sys
from pathlib import Path

import joblib
import pytest

from fastlogreg.kernels.threads import BLAS_VARIABLES

TESTS = Path(__file__).parent
pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or joblib.cpu_count() < 2, reason="needs fork, GNU OpenMP and two cores"
)


@pytest.fixture(autouse=True)
def no_thread_limits(monkeypatch):
    for variable in ("OMP_NUM_THREADS", *BLAS_VARIABLES):
        monkeypatch.delenv(variable, raising=False)


def run_host(name, layer, folder):
    settings = {"NUMBA_THREADING_LAYER": layer, "NUMBA_NUM_THREADS": "2", "PYTHONPATH": str(TESTS.parent)}
    command = [sys.executable, TESTS / "hosts.py", name]
    done = subprocess.run(
        command, env=os.environ | settings, cwd=folder, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("layer", ["omp", "workqueue"])
@pytest.mark.parametrize(
    "name",
    [
        "python_threads",
        "fork_after_fit",
        "import_after_fork",
        "joblib_workers",
        "one_core",
        "interrupt",
        "settings",
        "limits_of_the_host",
    ],
)
def test_host_program(name, layer, tmp_path):
    run_host(name, layer, tmp_path)


@pytest.mark.parametrize("name", ["limit_before_the_first_fit", "blas_limits_with_workers"])
def test_threadpoolctl(name, tmp_path):
    run_host(name, "omp", tmp_path)


BOUND_HOST = """
import os, sys, time
{first}
import numpy as np, fastlogreg
from fastlogreg.kernels.threads import thread_count
X = np.random.default_rng(0).standard_normal((100_000, 20))
fastlogreg.LogisticRegression().fit(X, X[:, 0] > X[::-1, 1])
cores = set().union(*(os.sched_getaffinity(int(thread)) for thread in os.listdir("/proc/self/task")))
print(thread_count(None) > 1, sys.modules["numba"].get_num_threads() > 1, len(cores) > 1)
"""


@pytest.mark.parametrize(
    ("binding", "first"),
    [
        ({"OMP_PROC_BIND": "true"}, "import sklearn, numba"),
        ({"OMP_PLACES": "threads"}, ""),
        ({"OMP_PLACES": "threads"}, "sys.modules['sklearn'] = None"),
    ],
)
def test_openmp_binding_leaves_us_every_core(binding, first):
    # With BLAS on one thread, only Numba's threads can be on a second core.
    environment = os.environ | binding | {"OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-c", BOUND_HOST.format(first=first)]
    done = subprocess.run(command, env=environment, cwd=TESTS.parent, capture_output=True, text=True)
    assert done.stdout.split() == ["True"] * 3, done.stderr


FORKING_HOST = """
import faulthandler, multiprocessing, sys, threading, time
import numpy as np
from fastlogreg import LogisticRegression
faulthandler.dump_traceback_later(200, exit=True)
X = np.random.default_rng(0).standard_normal((20_000, 20))
fit = lambda: LogisticRegression().fit(X, X[:, 0] > X[::-1, 1])
threading.Thread(target=fit).start()
while "numba" not in sys.modules:
    time.sleep(1e-3)
child = multiprocessing.get_context("fork").Process(target=fit)
child.start()
child.join()
sys.exit(child.exitcode)
"""


def test_a_fork_while_another_thread_imports_the_kernels():
    done = subprocess.run(
        [sys.executable, "-c", FORKING_HOST], cwd=TESTS.parent, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def test_importing_and_small_fits_start_nothing(tmp_path):
    run_host("importing", "omp", tmp_path)


def test_scikit_learn_is_optional(tmp_path):
    run_host("without_sklearn", "omp", tmp_path)


def test_precompile_leaves_ordinary_fits_nothing_to_compile(tmp_path):
    run_host("precompiled", "omp", tmp_path)

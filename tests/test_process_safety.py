import os
import subprocess
import sys
from pathlib import Path

import joblib
import pytest

TESTS = Path(__file__).parent
pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or joblib.cpu_count() < 2, reason="needs fork, GNU OpenMP and two cores"
)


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
    ],
)
def test_host_program(name, layer, tmp_path):
    run_host(name, layer, tmp_path)


def test_importing_and_small_fits_start_nothing(tmp_path):
    run_host("importing", "omp", tmp_path)


def test_scikit_learn_is_optional(tmp_path):
    run_host("without_sklearn", "omp", tmp_path)


def test_precompile_leaves_ordinary_fits_nothing_to_compile(tmp_path):
    run_host("precompiled", "omp", tmp_path)

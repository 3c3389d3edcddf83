import os
from unittest.mock import patch

import pytest
import scipy.linalg  # noqa: F401 (SciPy's own BLAS must be loaded to be limited)
from threadpoolctl import threadpool_limits


@pytest.fixture(autouse=True, scope="session")
def serial_blas():
    """NumPy's and SciPy's BLAS threads spin against each other, which slows the references."""
    with threadpool_limits(1, "blas"):
        yield


@pytest.fixture(autouse=True)
def restored_environment():
    """A local Dask cluster sets OMP_NUM_THREADS=1 in this process, and later tests would inherit it."""
    with patch.dict(os.environ):
        yield


def pytest_addoption(parser):
    parser.addoption("--threads", type=int, help="cut even small work into blocks for this many threads")
    parser.addoption("--compiled", action="store_true", help="send small data through the kernels too")


@pytest.fixture
def compiled(monkeypatch):
    """Make no data count as small, so that tests of kernels can use little of it."""
    monkeypatch.setattr("fastlogreg.design.numpy_matrix.SMALL_ENTRIES", -1)


@pytest.fixture(params=["numpy", "kernels"])
def both_routes(request):
    if request.param == "kernels":
        request.getfixturevalue("compiled")


@pytest.fixture(autouse=True)
def route_from_command_line(request):
    if request.config.getoption("--compiled"):
        request.getfixturevalue("compiled")


@pytest.fixture
def cut_for(monkeypatch):
    """A function that makes fits act as on that many cores, and share out work however small it is."""

    def pretend(n_threads, work_per_block=500):
        monkeypatch.setattr("fastlogreg.kernels.threads.usable_cores", lambda: n_threads)
        monkeypatch.setattr("fastlogreg.kernels.threads.host_limits", list)
        monkeypatch.setattr("fastlogreg.kernels.threads.WORK_PER_BLOCK", work_per_block)
        monkeypatch.setattr("fastlogreg.kernels.tasks.CACHED_ENTRIES", work_per_block)
        monkeypatch.setattr("fastlogreg.solvers.costs.WORK_PER_COPY", 4 * work_per_block)

    return pretend


@pytest.fixture(autouse=True)
def threads_from_command_line(request):
    if n_threads := request.config.getoption("--threads"):
        request.getfixturevalue("cut_for")(n_threads)
        request.getfixturevalue("monkeypatch").setattr("tests.promise.DEFAULTS", {})

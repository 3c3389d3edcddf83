import pytest
import scipy.linalg  # noqa: F401 (SciPy's own BLAS must be loaded to be limited)
from threadpoolctl import threadpool_limits


@pytest.fixture(autouse=True, scope="session")
def serial_blas():
    """NumPy's and SciPy's BLAS threads spin against each other, which slows the references."""
    with threadpool_limits(1, "blas"):
        yield

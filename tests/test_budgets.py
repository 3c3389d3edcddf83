"""Ceilings on passes over the data and on memory, which unlike times are much the same on any machine."""

import numpy as np
import pytest
import scipy.sparse as sp

from bench.measure import peak_bytes
from tests.promise import draw_labels, quiet_fit
from tests.reference import make_data

TALL = {
    "plain": lambda X, y: (X, y),
    "sorted by class": lambda X, y: (X[np.argsort(y)], np.sort(y)),
    "raw units": lambda X, y: ((X + 3) * np.logspace(-2, 5, X.shape[1]), y),
}
BYTES_PER_ROW, FIXED_BYTES = 48, 32e6


@pytest.fixture(scope="module")
def tall():
    X = np.random.default_rng(0).standard_normal((600_000, 40))
    return X, draw_labels(X @ np.linspace(-0.4, 0.4, 40))


def peak_of_fit(X, y, **parameters):
    quiet_fit(X, y, **parameters)  # compiling allocates too
    return peak_bytes(lambda: quiet_fit(X, y, **parameters))


@pytest.mark.parametrize("kind", TALL)
def test_a_tall_fit_takes_a_few_passes(tall, kind):
    X, y = TALL[kind](*tall)
    for l1_ratio in (0, 1):
        assert quiet_fit(X, y, l1_ratio=l1_ratio).n_passes_ <= 8


@pytest.mark.parametrize(
    ("n", "p", "classes", "density", "l2_passes", "l1_passes"),
    [
        (200, 5, 2, 1, 20, 22),
        (30_000, 6, 3, 1, 14, 14),
        (40_000, 30, 2, 0.2, 14, 14),
        (900, 50, 13, 1, 90, 200),
        (50, 650, 2, 1, 16, 14),
        (600, 650, 2, 0.02, 30, 40),
        (500, 220, 3, 0.04, 45, 100),
    ],
)
def test_passes_on_other_shapes(n, p, classes, density, l2_passes, l1_passes):
    X, y = make_data(n, p, classes, density=density)
    X = X + 0.5 if density == 1 else sp.csr_array(X)
    assert quiet_fit(X, y).n_passes_ <= l2_passes
    assert quiet_fit(X, y, l1_ratio=1).n_passes_ <= l1_passes


@pytest.mark.parametrize(("order", "dtype", "l1_ratio"), [("C", "f8", 0), ("F", "f8", 1), ("C", "f4", 0)])
def test_a_tall_fit_makes_no_copy(tall, order, dtype, l1_ratio):
    X, y = np.asarray(tall[0], dtype, order), tall[1]
    assert (
        peak_of_fit(X, y, l1_ratio=l1_ratio, n_jobs=2)[0] <= BYTES_PER_ROW * len(y) + FIXED_BYTES < X.nbytes
    )


@pytest.mark.parametrize(("l1_ratio", "multiple"), [(0, 12), (1, 7)])
def test_hashed_features_take_a_small_multiple_of_the_coefficients(l1_ratio, multiple):
    n, p, rng = 400, 2**16, np.random.default_rng(0)
    X = sp.csr_array((np.ones(12 * n), (np.arange(n).repeat(12), rng.integers(p, size=12 * n))), (n, p))
    peak, model = peak_of_fit(X, np.arange(n) % 8, C=3, l1_ratio=l1_ratio)
    assert peak <= multiple * model.coef_.nbytes

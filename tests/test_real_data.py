"""The default fit's distance from the optimum on real data, proven by a dual point that NumPy checks."""

import numpy as np
import pytest
import scipy.sparse as sp

from tests.exact import Objective
from tests.promise import quiet_fit
from tests.reference import SHARED, needs_shared

pytestmark = needs_shared

NAMES = """adult agaricus amazon_access bank credit_default flights flights_onehot letter leukemia news20
prostate sarcoma skin sms_spam usps w8a""".split()  # noqa: SIM905
SLOW = {"news20", "flights_onehot", "usps"}


def load(name):
    with np.load(SHARED / "data" / f"{name}.npz") as file:
        if "X" in file:
            return file["X"], file["y"]
        return sp.csr_array((file["data"], file["indices"], file["indptr"]), tuple(file["shape"])), file["y"]


@pytest.mark.parametrize("l1_ratio", [0, 1])
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in NAMES]
)
def test_the_default_fit_is_within_a_millionth_of_the_optimum(name, l1_ratio):
    X, y = load(name)
    model = quiet_fit(X, y, l1_ratio=l1_ratio)
    reference = Objective(model, X, y)
    coef = reference.coef_of(model)
    needed = reference.value(coef) / (1 + 1e-6)
    # Any coefficients give a valid bound, wherever they come from. Better ones give a tighter one.
    for tol in (1e-9, 1e-12):
        if reference.lower_bound(coef) < needed:
            coef = reference.coef_of(model.set_params(tol=tol, warm_start=True).fit(X, y))
        if reference.lower_bound(coef) < needed:
            coef = reference.polish(coef, iterations=5)
    assert needed <= reference.lower_bound(coef) <= needed * (1 + 1.001e-6)

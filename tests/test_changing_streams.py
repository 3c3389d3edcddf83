"""A stream stays near a fit of the same rows when its columns, coefficients or parameters change."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from test_deployed_streams import feed, unpickled

from fastlogreg import Encoder, LogisticRegression, load, metrics

pytestmark = pytest.mark.filterwarnings("error")

N_ROWS = 12_000
TRAIN, TEST = slice(0, 9000), slice(9000, None)
rng = np.random.default_rng(0)
Z = rng.standard_normal((N_ROWS, 4))
y = (Z @ [2, -1, 1, 0.5] + rng.logistic(size=N_ROWS) > 0) * 1
FLAGS = sp.eye_array(2000, format="csr")[rng.integers(0, 2000, N_ROWS)]


def loss_ratio(model, X, y=y, **params):
    """Return the model's held-out log-loss over that of a fit."""
    exact = LogisticRegression(**params).fit(X[TRAIN], y[TRAIN])
    stream_loss, fit_loss = (metrics.log_loss(y[TEST], m.predict_proba(X[TEST])) for m in (model, exact))
    return stream_loss / fit_loss


@pytest.mark.parametrize(
    ("others", "size"), [("flags", 500), ("flags", 7), ("flags", 9000), ("both", 500), ("dense", 500)]
)
@pytest.mark.parametrize("first_row", [1000, 6100])
def test_raw_columns_that_start_late_in_a_wide_model_are_learned(others, size, first_row):
    late = 10 * Z + 100
    late[:first_row] = 0
    noise = 100 + np.random.default_rng(1).standard_normal((N_ROWS, 560))
    if others == "dense":
        X = np.hstack([noise, late])
    else:
        X = sp.hstack([FLAGS, late, noise[:, : 3 * (others == "both")]], format="csr")
    model = feed(LogisticRegression(), X[TRAIN], y[TRAIN], size)
    assert loss_ratio(model, X) < 1.03
    assert_array_equal(feed(unpickled(model), X[TEST], y[TEST]).coef_, feed(model, X[TEST], y[TEST]).coef_)


def test_late_columns_are_learned_with_three_classes_after_a_fit():
    labels = y + (Z[:, 1] > 0.5)
    late = 10 * Z + 100
    late[:2000] = 0
    X = sp.hstack([FLAGS, late], format="csr")
    model = LogisticRegression().fit(X[:1000], labels[:1000])
    for start in range(1000, 9000, 500):
        model.partial_fit(X[start : start + 500], labels[start : start + 500])
    assert loss_ratio(model, X, labels) < 1.03


@pytest.mark.parametrize("rate", [0.01, 0.001])
@pytest.mark.parametrize("time", [np.arange(N_ROWS), 1.7e9 + np.arange(N_ROWS) // 1000 * 86400 + Z[::-1, 0]])
def test_a_learning_rate_copes_with_a_column_that_outgrows_its_first_scale(rate, time):
    X = np.c_[Z, time]
    assert loss_ratio(feed(LogisticRegression(learning_rate=rate), X[TRAIN], y[TRAIN]), X) < 1.05


@pytest.mark.parametrize("is_saved", [False, True])
def test_a_coefficient_that_is_set_to_zero_keeps_its_history(is_saved, tmp_path):
    X = np.c_[Z, np.zeros(N_ROWS)]
    model, twin = (feed(LogisticRegression(), X[TRAIN], y[TRAIN]) for _ in range(2))
    model.coef_[0, 0], twin.coef_[0, 0] = 0, 1e-9
    if is_saved:
        model.save(tmp_path / "model")
        model = load(tmp_path / "model")
    new = np.c_[Z[-500:], 2.0 * y[-500:] - 1]
    assert_allclose(feed(model, new, y[-500:]).coef_, feed(twin, new, y[-500:]).coef_, atol=1e-6)
    assert model.coef_[0, -1] > 3  # that column was never seen


def test_bounds_hold_for_columns_never_seen():
    X = sp.hstack([FLAGS, sp.csr_array((N_ROWS, 30_000))], format="csr")
    model = feed(LogisticRegression(bounds=(0.01, 0.5)), X[:1000], y[:1000])
    unseen = sp.eye_array(1, X.shape[1], k=20_000, format="csr")
    margin = model.decision_function(unseen)
    assert model.coef_.min() == 0.01
    assert_allclose(margin, model.intercept_ + 0.01)


def test_a_stream_recovers_from_losing_its_intercept():
    X = Z + 50
    model = feed(LogisticRegression(), X[:4000], y[:4000]).set_params(fit_intercept=False)
    assert loss_ratio(feed(model, X[4000:9000], y[4000:9000]), X, fit_intercept=False) < 1.03


def test_gaps_that_begin_later_get_a_flag():
    frame = pd.DataFrame(Z, columns=list("abcd")).assign(e=np.tile(["u", "v"], N_ROWS // 2))
    frame.loc[(frame.index >= 500) & (y == 1) & (Z[::-1, 1] > 0), "b"] = np.nan
    encoder = Encoder(missing="indicator")
    model = feed(LogisticRegression(encoder=encoder), frame[TRAIN], y[TRAIN])
    assert "b=<missing>" in model.coef_names_
    assert loss_ratio(model, frame, encoder=encoder) < 1.03


def test_a_value_that_is_too_large_is_refused_by_its_column_name():
    frame = pd.DataFrame({"a": list("wxyz") * 25, "b": np.where(np.arange(100) == 3, 1e160, 1.0)})
    for learn in (LogisticRegression().fit, lambda X, y: LogisticRegression().partial_fit(X, y, [0, 1])):
        with pytest.raises(ValueError, match=r"'b' contains 1e\+160, which is too large, first at row 3"):
            learn(frame, y[:100])

import pickle

import numpy as np
import pytest
import scipy.sparse as sp
from reference import STORAGES, make_data

from fastlogreg import LogisticRegression

X, y = make_data(60, 4)


def with_value(array, index, value, dtype=float):
    changed = np.array(array, dtype)
    changed[index] = value
    return changed


def broken(format, part, index, value):
    matrix = sp.bsr_array(X, blocksize=(2, 2)) if format == "bsr" else sp.csr_array(X).asformat(format)
    getattr(matrix, part)[index] = value
    return matrix


BAD_X = {
    **{
        f"{cause} in {name}": (store(with_value(X, (41, 2), value)), f"{cause}.* row 41, column 2")
        for name, store in STORAGES.items()
        for cause, value in [("NaN", np.nan), ("infinity", -np.inf)]
    },
    "None": (with_value(X, (41, 2), None, object), "NaN at row 41, column 2"),
    "text": (with_value(X, (41, 2), "n/a", object), "row 41, column 2.*'n/a'"),
    "object": (with_value(X, (41, 2), {}, object), "row 41, column 2.*dict"),
    "masked": (np.ma.masked_equal(X, X[41, 2]), r"masked value at \[41, 2\]"),
    "ragged": ([[1, 2], [3]], "same length"),
    "complex": (X + 1j, "Complex"),
    "dates": (np.zeros((60, 4), "datetime64[D]"), "dates"),
    "one dimension": (X[:, 0], r"2D array.*\(60,\)"),
    "three dimensions": (X[:, :, None], "2D array"),
    "no columns": (X[:, :0], "0 feature"),
    "csr index": (broken("csr", "indices", 9, 4), "out of range: 4 .* 2"),
    "negative index": (broken("csr", "indices", 9, -1), "out of range: -1"),
    "csc index": (broken("csc", "indices", 9, 60), "out of range: 60"),
    "coo index": (broken("coo", "row", 9, 10**6), "out of range: 1000000 in entry 9"),
    "bsr index": (broken("bsr", "indices", 9, 10**6), "index values must be <"),
    "indptr": (broken("csr", "indptr", 9, 10**6), "indptr"),
}
BAD_FITS = {
    **{name: ({"X": bad}, message) for name, (bad, message) in BAD_X.items()},
    "huge": ({"X": with_value(X, (41, 2), 1e200)}, "too large, at row 41, column 2"),
    "no rows": ({"X": X[:0], "y": y[:0]}, "0 sample"),
    "short y": ({"y": y[:-1]}, "X has 60 rows, y has 59"),
    "no y": ({"y": None}, "y is None"),
    "wide y": ({"y": np.c_[y, y]}, r"1d array.*\(60, 2\)"),
    "NaN label": ({"y": with_value(y, 7, np.nan)}, "y contains NaN.* row 7"),
    "None label": ({"y": with_value(y, 7, None, object)}, "missing label at row 7"),
    "NaN among strings": ({"y": ["a", "b", np.nan] * 20}, "missing label at row 2"),
    "masked label": ({"y": np.ma.array(y, mask=np.arange(60) == 7)}, "missing label at row 7"),
    "mixed labels": ({"y": ["a", 1] * 30}, "mixes.*int.*str"),
    "list labels": ({"y": np.fromiter([[0], [1]] * 30, object)}, "one label for each row"),
    "continuous": ({"y": X[:, 0]}, "continuous"),
    "one class": ({"y": ["a"] * 60}, "only one class: 'a'"),
    "counts of one class": ({"y": 0 * y, "trials": 3}, "only one class: 0"),
    "zero weights": ({"sample_weight": 0 * y}, "all zero"),
    "negative weight": ({"sample_weight": with_value(y, 7, -2)}, "sample_weight: -2 at row 7"),
    "NaN weight": ({"sample_weight": with_value(y, 7, np.nan)}, "sample_weight contains NaN.* row 7"),
    "short weights": ({"sample_weight": y[:5]}, "X has 60 rows, sample_weight has 5"),
    "infinite offset": ({"offset": with_value(y, 7, np.inf)}, "offset contains NaN or infinity at row 7"),
    "too many successes": ({"y": with_value(y, 7, 3), "trials": 2}, "row 7 has 3 of 2"),
}


@pytest.fixture
def model():
    """A fitted model, which must be the same after the test."""
    model = LogisticRegression(warm_start=True).fit(X[:, ::-1].copy(), np.array(["no", "yes"])[y])

    def learned():
        return pickle.dumps({name: value for name, value in vars(model).items() if name.endswith("_")})

    before = learned()
    yield model
    assert learned() == before


@pytest.mark.parametrize("case", BAD_FITS)
def test_fit_names_the_cause_and_changes_nothing(model, case):
    arguments, message = BAD_FITS[case]
    with pytest.raises(ValueError, match=message):
        model.fit(**{"X": X, "y": y} | arguments)


@pytest.mark.parametrize("case", BAD_X)
def test_predict_names_the_cause(model, case):
    with pytest.raises(ValueError, match=BAD_X[case][1]):
        model.predict_proba(BAD_X[case][0])


def test_predict_checks_single_rows_and_the_width(model):
    with pytest.raises(ValueError, match="NaN at row 0, column 2"):
        model.predict([[0, 0, np.nan, 0]])
    with pytest.raises(ValueError, match="X has 3 features, but LogisticRegression is expecting 4"):
        model.predict(X[:, :3])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("C", value) for value in (0, -1, np.nan, "1", None)),
        *(("l1_ratio", value) for value in (-0.1, 1.1, np.nan)),
        *(("class_weight", value) for value in ("equal", {0: -1}, {"cat": 2}, [1, 2])),
        *(("penalty_factor", value) for value in (-1, [1, 2], {"x9": 1})),
        *(("bounds", value) for value in (0, (1, 0), (np.nan, 1))),
        ("penalty", "l3"),
        ("solver", "adam"),
        ("tol", -1),
        ("max_iter", 1.5),
        ("n_jobs", 0),
        ("fit_intercept", "no"),
        ("encoder", "onehot"),
    ],
)
def test_bad_parameters_are_named(model, name, value):
    with pytest.raises(ValueError, match=name):
        model.set_params(**{name: value}).fit(X, y)


def test_an_identifier_as_y_is_refused_before_memory_is_taken(model):
    with pytest.raises(ValueError, match="100,000 classes"):
        model.fit(np.zeros((100_000, 1)), np.arange(100_000))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("intercept_", [0, 0], "does not match intercept_"),
        ("classes_", [0, 1, 2], "classes_ has shape"),
        ("coef_", [[np.nan] * 4], "check the coefficients"),
    ],
)
def test_bad_edits_are_named(name, value, message):
    model = LogisticRegression().fit(X, y)
    setattr(model, name, value)
    with pytest.raises(ValueError, match=message):
        model.predict(X)

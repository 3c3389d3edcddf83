"""A model file costs time and memory in proportion to its size, whatever it claims to hold."""

import copy
import io
import json
import pickle
import sys
import tracemalloc
import zipfile
from contextlib import contextmanager
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_array_equal
from reference import make_data

from fastlogreg import LogisticRegression, load

X, y = make_data(80, 3)
WIDE = 2**24
FEW_BYTES = 2**23  # a sixteenth of one row of that width


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.flr"


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def header(descr, shape):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, {"descr": descr, "fortran_order": False, "shape": shape})
    return file.getvalue()


MEMBERS = {
    "ones": npy(np.ones(2**12)),
    "no positions": npy(np.empty(0, int)),
    "no values": npy(np.empty(0)),
    "key": npy(np.ones(624, np.uint32)),
    "short": header("<f8", (WIDE,)),
    "zero width": header("|V0", (WIDE,)),
    "zero-width field": header([("a", "|u1"), ("b", "|u1", (WIDE, 0))], (1,)) + b"\0",
    "empty rows": header("<f8", (WIDE, 0)),
}


def array(name):
    return {"array": name}


def zeros(*shape):
    return {"scattered": [list(shape), False, array("no positions"), array("no values")]}


def mapping(**items):
    return {"dict": [list(pair) for pair in items.items()]}


def random_state(key, position):
    state = mapping(bit_generator="MT19937", state=mapping(key=key, pos=position), has_gauss=0, gauss=0.0)
    return {"random_state": [state]}


def encoder(shares, reference=None):
    column = mapping(name="a", levels=[], rare=[], reference=[], shares=shares)
    return {"encoder": [mapping(params=mapping(reference=reference), columns=[column])]}


def write_with(path, keys, value):
    """Save a stream, with the JSON `value` at these nested keys."""
    LogisticRegression().partial_fit(X, y, classes=[0, 1]).save(path)
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    place = document = json.loads(members["model.json"])
    *parents, last = keys.split()
    for key in parents:
        place = dict(place["dict"])[key] if "dict" in place else place[key]
    if "dict" in place:
        place["dict"].append([last, value])
    else:
        place[last] = value
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in (members | MEMBERS | {"model.json": json.dumps(document)}).items():
            archive.writestr(name, content)


@contextmanager
def allocating_under(n_bytes):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < n_bytes
    finally:
        tracemalloc.stop()


def assert_refused(path, reason):
    with allocating_under(FEW_BYTES), pytest.raises(ValueError, match=f"is damaged: .*{reason}"):
        load(path)


COLLIDING = [[k * sys.hash_info.modulus, 0] for k in range(200)]
BAD_VALUES = {
    "a member used twice": ([array("ones")] * 2, "used twice"),
    "a header that claims too much": (array("short"), "header"),
    "a dtype of zero width": (array("zero width"), "header"),
    "a field of zero width": (array("zero-width field"), "header"),
    "an exponent in a fraction": ({"fraction": "1e100000"}, "1e100000"),
    "a tuple of empty rows": ({"tuple": array("empty rows")}, "wrong content"),
    "a tuple of unstored zeros": ({"tuple": zeros(WIDE)}, "wrong content"),
    "objects from unstored zeros": ({"objects": [[WIDE], zeros(WIDE)]}, "wrong content"),
    "too many zeros": (zeros(2**17, 2**16), "shape"),
    "text in a shape": (zeros("a", WIDE), "integer"),
    "unstored sparse entries": ({"csr_array": [[], zeros(WIDE), [0, 0], [1, 1]]}, "more entries"),
    "a decimal index": ({"csr_array": [[1], [{"decimal": "1e99999"}], [0, 1], [1, 1]]}, "wrong content"),
    "a decimal key": (random_state([{"decimal": "1e99999"}] * 624, 0), "wrong content"),
    "a position outside the key": (random_state(array("key"), 625), "wrong content"),
    "unstored levels": (encoder(zeros(WIDE)), "more entries"),
    "keys with one hash": ({"dict": COLLIDING}, "same hash"),
    "references with one hash": (encoder([], COLLIDING), "same hash"),
}


@pytest.mark.parametrize("case", BAD_VALUES)
def test_a_value_that_would_cost_too_much(path, case):
    value, reason = BAD_VALUES[case]
    write_with(path, "attributes extra_", value)
    assert_refused(path, reason)


@pytest.mark.parametrize(
    ("keys", "value", "reason"),
    [
        ("attributes coef_", zeros(WIDE, 3), "do not suit"),
        ("attributes coef_", [zeros(WIDE)], "features"),
        ("attributes intercept_", zeros(WIDE), "more entries"),
        ("attributes intercept_", [zeros(WIDE)], "more entries"),
        ("attributes classes_", [zeros(WIDE)], "classes_"),
        ("attributes classes_", ["a" * 5000] + [""] * 5000, "classes_"),
        ("attributes _stream learner n_features", 2**31, "features"),
        ("attributes _stream moments n_features", 2**31, "features"),
        ("attributes _stream learner quadratics", zeros(0, WIDE, 3), ""),
        ("attributes _stream learner quadratics", zeros(WIDE, 1, 3), "more entries"),
        ("attributes _stream learner columns", zeros(WIDE), "more entries"),
        ("attributes _stream learner times", [zeros(WIDE)], "more entries"),
        ("parameters C", zeros(*[2] * 20), "more entries"),  # whose repr would show every entry
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_model_whose_check_would_cost_too_much(path, keys, value, reason):
    write_with(path, keys, value)
    assert_refused(path, reason)


@pytest.mark.parametrize("name", ["ones", "other"])
def test_members_that_share_their_bytes(path, name):
    write_with(path, "metadata", None)
    with zipfile.ZipFile(path, "a") as archive:
        twin = copy.copy(archive.getinfo("ones"))
        twin.filename = name
        archive.filelist.append(twin)
        archive.writestr("padding", bytes(2**16))
    assert_refused(path, "overlap")


def test_deep_nesting(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("model.json", "[" * 10**6)
    assert_refused(path, "")


def test_odd_values_that_save_writes_still_load(path):
    model = LogisticRegression().fit(X, y)
    model.extra_ = [
        Fraction(-(10**400), 3),
        Decimal("1e999999999"),
        {2.0**k: k for k in range(-1074, 1024)},
        np.empty((0, WIDE)),
        np.array([(1, [2.0, 3.0])], [("a", "i1"), ("b", "f8", (2,))]),
        (np.zeros(10**6), {"paths": np.eye(300, order="F")}),
    ]
    model.coef_ = sp.csr_array((np.zeros(5000), np.arange(5000), [0, 5000]), shape=(1, 2**40))
    model.save(path)
    twin = load(path)
    assert twin.extra_[:3] == model.extra_[:3]
    np.testing.assert_equal(twin.extra_[3:], model.extra_[3:])
    assert (twin.coef_.shape, twin.coef_.nnz) == ((1, 2**40), 5000)
    model.extra_ = np.empty(5, "V0")
    with pytest.raises(ValueError, match="Cannot save extra_.*zero width"):
        model.save(path)


def test_a_stream_of_many_classes_whose_quadratics_are_nearly_all_zero(path):
    model = LogisticRegression(learning_rate=0.1)
    model.coef_, model.intercept_, model.classes_ = np.eye(600), np.zeros(600), np.arange(600)
    model.n_features_in_ = 600
    model.partial_fit(sp.csr_array((1, 600)), [0], sample_weight=[1.0]).save(path)
    assert_array_equal(load(path).coef_, model.coef_)


def resident_bytes():
    if sys.platform != "linux":
        return 0
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith("RssAnon"))


@pytest.mark.parametrize("form", [np.asarray, sp.csr_matrix, list])
@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_hashed_coefficients_load_without_their_zeros(path, method, form):
    columns = np.arange(80) * (WIDE // 80)  # one in each huge page
    rows = sp.csr_array((np.ones(80), columns, np.arange(81)), shape=(80, WIDE))
    model = LogisticRegression()
    model.fit(rows, y) if method == "fit" else model.partial_fit(rows, y, classes=[0, 1])
    expected = model.decision_function(rows)
    model.coef_ = form(model.coef_)
    model.save(path)
    # A stream reserves an index of its columns, but does not touch it.
    allowed = FEW_BYTES + (4 * WIDE if method == "partial_fit" else 0)
    resident = resident_bytes()
    with allocating_under(allowed):
        twin = load(path)
    assert resident_bytes() - resident < allowed  # which counts mapped pages too
    assert type(twin.coef_) is type(model.coef_)
    assert_array_equal(twin.decision_function(rows), expected)
    if method == "partial_fit":
        assert_array_equal(twin.partial_fit(rows, y).coef_, model.partial_fit(rows, y).coef_)


def test_an_edit_of_loaded_hashed_coefficients_reaches_the_stream(path):
    rows = sp.csr_array((np.ones(80), np.arange(80), np.arange(81)), shape=(80, 2**18))
    LogisticRegression().partial_fit(rows, y, classes=[0, 1]).save(path)
    twin = load(path)
    twin.coef_[0, -1] = 5.0
    assert pickle.loads(pickle.dumps(twin)).coef_[0, -1] == 5.0
    assert twin.partial_fit(rows, y).coef_[0, -1] == 5.0

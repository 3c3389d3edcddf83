import datetime
import decimal
import json
import os
import uuid
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from reference import make_data
from scipy.special import expit
from sklearn.model_selection import KFold

from fastlogreg import Encoder, LogisticRegression, LogisticRegressionCV, NotFittedError, load

X, y = make_data(80, 3)
FRAME = pd.DataFrame({"age": np.where(X[:, 0] > 1, np.nan, X[:, 0]), "job": np.resize(["a", "é", None], 80)})


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.flr"


def reloaded(model, path, **keywords):
    model.save(path, **keywords)
    return load(path)


def rewrite(path, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    document = json.loads(members["model.json"])
    change(document)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in (members | {"model.json": json.dumps(document)}).items():
            archive.writestr(name, content)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("kind", [LogisticRegression, LogisticRegressionCV])
def test_everything_learned_comes_back(path, kind, classes):
    X, y = make_data(80, 3, classes)
    model = kind().fit(X, y)
    twin = reloaded(model, path)
    assert type(twin) is kind
    np.testing.assert_equal(vars(twin), vars(model) | {"metadata_": None})
    assert_array_equal(twin.predict_proba(X), model.predict_proba(X))
    assert twin.coef_.flags.writeable


@pytest.mark.parametrize(
    "labels",
    [
        np.array([False, True]),
        np.array([-1, 2**62]),
        np.array([0, 1], np.float32),
        np.array(["nö", "yes"]),
        np.array(["no", "yes"], np.dtypes.StringDType()),
        np.array([b"no", b"\xff"]),
        np.array(["2020-01-01", "2021-01-01"], "datetime64[D]"),
        *(
            np.fromiter(pair, object)
            for pair in [
                ("no", "yes"),
                (1, 2**80),
                (np.int8(1), np.int8(2)),
                (b"a", b"b"),
                ((1, "a"), (2, "b")),
                (decimal.Decimal("0.1"), decimal.Decimal("0.2")),
                (datetime.date(2020, 1, 1), datetime.date(2021, 1, 1)),
                (pd.Timestamp("2020", tz="UTC"), pd.Timestamp("2021", tz="Asia/Tokyo")),
                (datetime.timedelta(0, 1), datetime.timedelta(1)),
                (uuid.UUID(int=1), uuid.UUID(int=2)),
                (pd.Interval(0, 1.5), pd.Interval(1.5, np.inf)),
            ]
        ),
    ],
    ids=lambda labels: f"{labels.dtype}-{type(labels[0]).__name__}",
)
def test_labels_of_any_type(path, labels):
    model = LogisticRegression(class_weight={labels[0]: 2}).fit(X, labels[y])
    twin = reloaded(model, path)
    assert twin.predict(X).tolist() == model.predict(X).tolist()
    assert twin.class_weight == model.class_weight
    assert twin.classes_.dtype == (object if labels.dtype.kind == "T" else labels.dtype)


@pytest.mark.parametrize(
    "parameters",
    [
        {"C": np.inf},
        {"C": np.float32(0.1), "max_iter": np.int64(50), "fit_intercept": np.True_},
        {"penalty": None, "class_weight": "balanced"},
        {"class_weight": {0: 1, 1: 2.5}, "penalty_factor": {0: 0, "x1": 2.0}},
        {"penalty_factor": np.array([1, 0, 2]), "bounds": (None, [np.inf, 0, 1])},
        {"bounds": {1: (-np.inf, None)}},
    ],
    ids=str,
)
def test_parameters_keep_their_values_and_types(path, parameters):
    model = LogisticRegression(**parameters).fit(X, y)
    twin = reloaded(model, path)
    assert repr(twin.get_params()) == repr(model.get_params())
    assert_array_equal(twin.fit(X, y).coef_, model.coef_)


def test_a_splitter_is_left_out_with_a_warning(path):
    model = LogisticRegressionCV(Cs=2, cv=KFold(2), scoring="roc_auc").fit(X, y)
    with pytest.warns(UserWarning, match="default cv, because a KFold"):
        twin = reloaded(model, path)
    assert (twin.cv, twin.score(X, y)) == (None, model.score(X, y))


def test_random_state_goes_on_from_where_it_was(path):
    model = LogisticRegression(random_state=np.random.RandomState(3)).fit(X, y)
    assert reloaded(model, path).random_state.rand() == model.random_state.rand()


def test_frames_are_still_matched_by_name_and_level(path):
    encoder = Encoder(missing="indicator", unknown="ignore", reference={"job": "a"})
    model = LogisticRegression(encoder=encoder, penalty_factor=pd.Series({"job": 2.0})).fit(FRAME, y)
    twin, later = reloaded(model, path), FRAME[["job", "age"]].replace("é", "new")
    assert_array_equal(twin.predict_proba(later), model.predict_proba(later))
    assert_array_equal(twin.feature_names_in_, ["age", "job"])
    assert_array_equal(twin.coef_names_, model.coef_names_)
    assert_array_equal(twin.fit(FRAME, y).coef_, model.coef_)


def test_an_offset_is_still_required(path):
    twin = reloaded(LogisticRegression().fit(X, y, offset=X[:, 0]), path)
    with pytest.raises(ValueError, match="offset"):
        twin.predict(X)


def test_edited_and_sparsified_coefficients(path):
    model = LogisticRegression().fit(X, y)
    model.coef_[0] = [0, 2, 0]
    model.intercept_ = 0.5
    twin = reloaded(model.sparsify(), path)
    assert sp.issparse(twin.coef_)
    assert_allclose(twin.predict_proba(X)[:, 1], expit(2 * X[:, 1] + 0.5))


def test_a_model_set_by_hand_and_a_subclass(path):
    class Mine(LogisticRegression):
        def __init__(self):
            super().__init__(C=3)

    model = Mine()
    with pytest.raises(NotFittedError):
        model.save(path)
    model.coef_, model.intercept_, model.classes_ = [[1, 0, 0]], [0], ["a", "b"]
    twin = reloaded(model, path)
    assert (type(twin), twin.C) == (LogisticRegression, 3)
    assert_array_equal(twin.predict(X), np.where(X[:, 0] > 0, "b", "a"))


def test_metadata(path):
    twin = reloaded(LogisticRegression().fit(X, y), path, metadata={"array": "0.npy", "auc": np.float32(0.5)})
    assert twin.metadata_ == {"array": "0.npy", "auc": 0.5}
    assert reloaded(twin, path).metadata_ == twin.metadata_
    assert reloaded(twin, path, metadata={}).metadata_ == {}


def test_a_failed_save_leaves_the_old_file(path, monkeypatch):
    model = LogisticRegression().fit(X, y)
    model.save(path)
    before = path.read_bytes()
    for metadata in ({"when": datetime.date.today()}, {"auc": np.nan}):
        with pytest.raises(ValueError, match="metadata must be JSON"):
            model.save(path, metadata)

    def disk_full(*args, **keywords):
        raise OSError("No space left on device")

    monkeypatch.setattr(np.lib.format, "write_array", disk_full)
    with pytest.raises(OSError, match="No space"):
        model.save(path, {"new": 1})
    model.classes_ = np.array([object(), object()])
    with pytest.raises(ValueError, match="Cannot save classes_"):
        model.save(path)
    assert path.read_bytes() == before
    assert os.listdir(path.parent) == [path.name]


def test_saving_keeps_permissions_and_links(path):
    path.touch(0o600)
    (link := path.with_name("current")).symlink_to(path)
    LogisticRegression(C=2).fit(X, y).save(link)
    assert link.is_symlink() and load(path).C == 2
    assert path.stat().st_mode & 0o777 == 0o600


def test_damage_is_refused_or_harmless(path):
    model = LogisticRegression().fit(X, y)
    model.save(path)
    whole, refused = path.read_bytes(), 0
    for at in range(0, len(whole), 7):
        path.write_bytes(whole[:at])
        with pytest.raises(ValueError, match="not a fastlogreg model file, or is damaged"):
            load(path)
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        try:
            np.testing.assert_equal(vars(load(path)), vars(model) | {"metadata_": None})
        except ValueError:
            refused += 1
    assert refused > len(whole) / 14


def test_foreign_files(tmp_path):
    np.savez(tmp_path / "arrays.npz", X)
    pd.to_pickle(X, tmp_path / "model.pkl")
    for foreign in tmp_path.iterdir():
        with pytest.raises(ValueError, match=f"{foreign.name} is not a fastlogreg model file"):
            load(foreign)
    with pytest.raises(FileNotFoundError):
        load(tmp_path / "absent")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d.update(version=3), "format version 3.*Upgrade"),
        (lambda d: d.update(format="other"), "not a fastlogreg model"),
        (lambda d: d.update({"class": "Ridge"}), "holds a Ridge"),
        (lambda d: d["parameters"].update(novel=1), "novel.*Upgrade"),
        (lambda d: d["attributes"].update(predict=1), "predict"),
        (lambda d: d["attributes"].update(classes_=[0, 1, 2]), "damaged.*classes_"),
    ],
)
def test_documents_that_this_version_cannot_honour(path, change, message):
    LogisticRegression().fit(X, y).save(path)
    rewrite(path, change)
    with pytest.raises(ValueError, match=message):
        load(path)


def test_version_1_still_loads():
    model = load(Path(__file__).parent / "models" / "version-1.flr")
    rows = pd.DataFrame({"job": ["nurse", "cook"], "age": [30, np.nan]})
    # The file holds age: 0.05 (mean 40), age=<missing>: -1, job=nurse: 0.5, and an intercept of -1.25.
    assert_allclose(model.decision_function(rows), [0.75, -0.25])
    assert model.predict(rows).tolist() == ["yes", "no"]
    assert (model.C, model.class_weight, model.metadata_) == (np.inf, {"yes": 2}, {"owner": "risk"})


def test_a_stream_goes_on_after_loading(path):
    X, y = make_data(6000, 3)
    model = LogisticRegression(C=1e-3).partial_fit(X[:5000], y[:5000], classes=[0, 1])
    twin = reloaded(model, path)
    assert_array_equal(twin.predict_proba(X), model.predict_proba(X))
    twin.partial_fit(X[5000:], y[5000:])
    assert twin.weight_seen_ == 6000
    assert_allclose(twin.coef_, LogisticRegression(C=1e-3).fit(X, y).coef_, atol=0.05)


def test_a_generator_is_left_out_with_a_warning(path):
    model = LogisticRegression(random_state=np.random.default_rng(0)).fit(X, y)
    with pytest.warns(UserWarning, match="default random_state, because a Generator"):
        assert_array_equal(reloaded(model, path).coef_, model.coef_)


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="no folder .*absent"):
        LogisticRegression().fit(X, y).save(tmp_path / "absent" / "model.flr")


def test_a_parameter_may_be_any_kind_of_array(path):
    model = LogisticRegression(penalty_factor=pd.Index([1.0, 0.0, 2.0])).fit(X, y)
    assert_array_equal(reloaded(model, path).penalty_factor, [1, 0, 2])


@pytest.mark.parametrize(
    "parameters",
    [
        {"Cs": pd.Series([1.0, 0.01, 0.1], index=[7, 0, 7])},
        {"Cs": 2, "l1_ratios": pd.Series({"ridge": 0, "lasso": 1})},
        {"Cs": 2, "cv": [(FRAME.job == "a", FRAME.job != "a")]},
    ],
    ids=["Cs", "l1_ratios", "cv"],
)
def test_a_series_that_is_read_in_order_can_be_fitted_with_again(path, parameters):
    model = LogisticRegressionCV(**parameters).fit(X, y)
    assert_array_equal(reloaded(model, path).fit(X, y).scores_, model.scores_)


@pytest.mark.skipif(not hasattr(os, "geteuid") or os.geteuid(), reason="only root may give a file away")
def test_saving_keeps_the_owner_and_group(path):
    path.touch(0o640)
    os.chown(path, 1234, 5678)
    assert reloaded(LogisticRegression(C=2).fit(X, y), path).C == 2
    assert (path.stat().st_uid, path.stat().st_gid, path.stat().st_mode & 0o777) == (1234, 5678, 0o640)


@pytest.mark.skipif(not hasattr(os, "fchown"), reason="files have no owner to set")
def test_saving_keeps_the_group_if_it_may_not_keep_the_owner(path, monkeypatch):
    groups = []

    def as_ordinary_user(descriptor, owner, group):
        if owner != -1:
            raise PermissionError
        groups.append(group)

    path.touch()
    group = path.stat().st_gid
    monkeypatch.setattr(os, "fchown", as_ordinary_user)
    assert reloaded(LogisticRegression(C=2).fit(X, y), path).C == 2
    assert groups == [group]


def test_saving_without_the_calls_that_windows_lacks(path, monkeypatch):
    path.touch(0o600)
    mode = path.stat().st_mode
    monkeypatch.delattr(os, "fchown", raising=False)
    monkeypatch.setattr(os, "supports_fd", set())
    assert reloaded(LogisticRegression(C=2).fit(X, y), path).C == 2
    assert path.stat().st_mode == mode


@pytest.mark.parametrize("through_link", [False, True])
@pytest.mark.parametrize(("make", "message"), [("mkdir", "is a folder"), ("mkfifo", "not a regular file")])
def test_only_a_regular_file_is_replaced(path, make, message, through_link):
    if not hasattr(os, make):
        pytest.skip(f"there is no {make}")
    getattr(os, make)(path)
    (link := path.with_name("current")).symlink_to(path)
    before = path.stat()
    with pytest.raises(OSError, match=f"Cannot save .*{message}"):
        LogisticRegression().fit(X, y).save(link if through_link else path)
    assert path.stat() == before
    assert sorted(path.parent.iterdir()) == [link, path]

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

from bench import fits, frames, race, reference
from bench.workloads import WORKLOADS


@pytest.mark.parametrize("name", WORKLOADS)
def test_every_workload_has_a_peer(name):
    assert fits.shortlist(WORKLOADS[name](0.002, 0))


@pytest.mark.parametrize(
    ("name", "solver"), [("bootstrap", "newton-cholesky"), ("multiclass", "newton-cg"), ("tfidf_l1", "saga")]
)
def test_room_to_improve_tells_right_from_wrong(name, solver):
    w = replace(WORKLOADS[name](0.002, 0), C=3.0)
    model = LogisticRegression(**w.params, solver=solver, tol=1e-10, max_iter=5000, random_state=0)
    model.fit(w.X, w.y, w.sample_weight)
    assert abs(reference.room_to_improve(w, model.coef_, model.intercept_)) < 1e-9
    assert reference.room_to_improve(w, 0.99 * model.coef_, 0.99 * model.intercept_) > 3e-6


def test_own_files_are_selected_by_name(tmp_path, capsys):
    np.savez(tmp_path / "mine.npz", X=np.eye(4), y=["a", "b", "a", "b"])
    assert race.main(["--data", str(tmp_path), "*_l1", "--C", "10", "--list"]) == 0
    assert capsys.readouterr().out == "mine_l1 C=10\n"
    with pytest.raises(SystemExit):
        race.main(["gausian"])
    assert "nothing matches 'gausian'" in capsys.readouterr().err


def test_parquet_is_read_for_every_entrant(tmp_path):
    frame = pd.DataFrame({"id": [7, 8, 7], "x": [1, 2, None], "city": ["a", "b", "a"], "y": ["n", "y", "y"]})
    frame.to_parquet(tmp_path / "t.parquet")
    read, y = frames.from_parquet(tmp_path / "t.parquet", "y", ["id"], 1.0, 0)
    assert list(read.select_dtypes("category")) == ["id", "city"]
    assert list(y) == [0, 1]
    with pytest.raises(ValueError, match="no column .'label'"):
        frames.from_parquet(tmp_path / "t.parquet", "label", [], 1.0, 0)

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from bench import compare
from bench.intervals import MAX_ROUNDS, MIN_ROUNDS, interval, settle

NAMES = [f"case{i}" for i in range(8)]


def machine(seed, noise, slow=(), spikes=0.0):
    """Rounds on a made-up machine: log-normal noise, and now and then one side at half speed."""
    rng = np.random.default_rng(seed)

    def ratio(name):
        spike = rng.choice([0.5, 2.0]) if rng.random() < spikes else 1.0
        return (1.25 if name in slow else 1.0) * spike * rng.lognormal(0, noise)

    return lambda names: {name: ratio(name) for name in names}


def slower(intervals):
    return [name for name, found in intervals.items() if found.verdict == "slower"]


@pytest.mark.parametrize(("noise", "spikes"), [(0.01, 0), (0.05, 0), (0.05, 0.05), (0.15, 0.1)])
def test_identical_code_raises_no_alarm(noise, spikes):
    for seed in range(10):
        assert not slower(settle(machine(seed, noise, spikes=spikes), NAMES, 0.1))


@pytest.mark.parametrize(("noise", "spikes"), [(0.01, 0), (0.05, 0), (0.05, 0.05)])
def test_a_quarter_slower_is_named(noise, spikes):
    for seed in range(10):
        assert slower(settle(machine(seed, noise, ["case3"], spikes), NAMES, 0.1)) == ["case3"]


def test_intervals_cover_the_true_ratio():
    rng = np.random.default_rng(0)
    found = [interval(1.1 * rng.lognormal(0, 0.1, 10), cases=1, threshold=0.1) for _ in range(600)]
    assert 0.92 < np.mean([i.low < 1.1 < i.high for i in found]) < 0.98


def test_rounds_go_only_to_open_cases():
    calm, wild = machine(0, 0.002), machine(0, 2.0)
    found = settle(lambda names: calm(names) | wild(set(names) & {"wild"}), ["calm", "wild"], 0.1)
    assert (found["calm"].rounds, found["calm"].verdict) == (MIN_ROUNDS, "same")
    assert (found["wild"].rounds, found["wild"].verdict) == (MAX_ROUNDS, "inconclusive")


def test_a_speed_up_is_no_regression():
    assert interval([0.8, 0.81, 0.79, 0.8], cases=1, threshold=0.1).verdict == "faster"


def test_report_names_regressions_and_failures(capsys):
    match = compare.Match(("python", Path()), ("python", Path()), 1.0)
    match.times.update({("fit", "base"): [1.0], ("fit", "new"): [1.25]})
    same, slow = ({"fit": interval(np.linspace(r, r + 0.01, 4), 1, 0.1)} for r in (1.0, 1.245))
    assert compare.report(match, same) == 0
    assert compare.report(match, {}) == 2
    assert compare.report(match, slow) == 1
    assert "REGRESSION: fit takes 25% longer" in capsys.readouterr().out
    match.errors["new"]["predict"] = "AssertionError: wrong"
    assert compare.report(match, same) == 1
    assert "FAILED: predict" in capsys.readouterr().out


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_the_base_side_runs_the_revision(tmp_path, monkeypatch):
    package = tmp_path / "fastlogreg"
    package.mkdir()
    (package / "__init__.py").write_text("def sigmoid(x): return x")
    git = ["git", "-C", tmp_path, "-c", "user.name=a", "-c", "user.email=a@example.org"]
    for command in (["init"], ["add", "."], ["commit", "-m", "Wrong"]):
        subprocess.run(git + command, check=True, capture_output=True)
    (package / "__init__.py").write_text("from scipy.special import expit as sigmoid")
    with monkeypatch.context() as patch:
        patch.setattr(compare, "ROOT", tmp_path)
        base = compare.export("HEAD")
        with pytest.raises(ValueError, match="cannot read revision 'nowhere'"):
            compare.export("nowhere")

    match = compare.Match((sys.executable, base), (sys.executable, tmp_path), 1e-4)
    assert match.play_round(["kernel-sigmoid"]) == {}
    assert "AssertionError" in match.errors["base"]["kernel-sigmoid"]
    assert not match.errors["new"]

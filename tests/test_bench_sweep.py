import joblib

from bench import sweep
from bench.serial import serial_share
from bench.sweep_features import FEATURES
from bench.workloads import WORKLOADS


def test_the_sweep_reaches_every_feature(capsys):
    sweep.main(["--inputs", "100x3x2", "--seed", "1"])
    sweep.main(["encoder_*", "--inputs", "pandas_text", "--seconds", "1e-6"])
    output = capsys.readouterr().out
    assert all(f"| {name} |" in output for name in FEATURES)
    assert "Worst against peers" in output and "OURS" not in output


def test_only_passes_of_several_blocks_count_as_parallel():
    assert serial_share(WORKLOADS["small"](1, 0)) == 1
    if joblib.cpu_count() > 1:
        assert 0 < serial_share(WORKLOADS["gaussian"](0.02, 0)) < 1

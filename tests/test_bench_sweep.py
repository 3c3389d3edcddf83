from bench import sweep
from bench.sweep_features import FEATURES


def test_the_sweep_reaches_every_feature(capsys):
    sweep.main(["--inputs", "100x3x2", "--seed", "1"])
    sweep.main(["encoder_*", "--inputs", "pandas_text", "--seconds", "1e-6"])
    output = capsys.readouterr().out
    assert all(f"| {name} |" in output for name in FEATURES)
    assert "Worst against peers" in output and "OURS" not in output

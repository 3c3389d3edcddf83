"""The projection's bookkeeping. Its times are not asserted."""

import sys
import time

import numpy as np
import pytest

from bench import cores
from fastlogreg import kernels

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the GIL is sampled by a signal")


def test_a_launch_lasts_as_long_as_its_busiest_thread():
    assert cores.makespan([3, 1, 1, 1, 2], 2) == 5
    assert cores.makespan([3, 1], 64) == 3


def test_every_block_is_run_and_timed():
    parts, total = np.arange(200.0).reshape(2, 100), np.empty(100)
    assert cores.project(lambda: kernels.passes.add_blocks(7, parts, total), 16) > 0
    assert len(cores.block_seconds) == 7 and (total == parts.sum(axis=0)).all()


def test_the_sampler_tells_whether_the_gil_is_held():
    def held_fraction(work):
        with cores.sampling_the_gil():
            while cores.gil_samples.sum() < 200:
                work()
        return cores.gil_samples[1] / cores.gil_samples.sum()

    assert held_fraction(lambda: sum(range(100_000))) > 0.9
    assert held_fraction(lambda: time.sleep(0.01)) < 0.5


def test_the_command_prints_a_row_for_each_job(capsys):
    cores.main(["gaussian", "cv_small", "--scale", "0.02", "--threads", "4", "--repeats", "1"])
    lines = capsys.readouterr().out.splitlines()
    assert "projected for 4" in lines[0] and len(lines) == 4
    assert all("work" in line and "MB" in line for line in lines[2:])

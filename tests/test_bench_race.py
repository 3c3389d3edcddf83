import os
import time
from contextlib import closing
from dataclasses import asdict, replace
from functools import partial

import joblib
import numpy as np
import pytest

from bench import measure, report
from bench.contest import OURS, Contest, Entrant, Referee, Standing, search


def searched(gap_at, start, slow_from=99):
    tried = []

    def attempt(digits):
        tried.append(digits)
        if digits >= slow_from:
            return Standing("peer", "limit", [10.0], digits)
        gap = gap_at(digits)
        return Standing("peer", "arrived" if gap <= 1e-6 else "short", [1.0], digits, gap)

    return search(attempt, start, accuracy=1e-6, budget=30), tried


@pytest.mark.parametrize("start", range(1, 7))
def test_search_finds_the_loosest_tolerance_in_few_runs(start):
    found, tried = searched(lambda digits: 3 * 100.0**-digits, start)
    assert (found.status, found.digits) == ("arrived", 4)
    assert len(tried) <= 4


def test_search_accepts_a_stall_only_near_the_optimum():
    near, _ = searched(lambda digits: max(9e-6, 100.0**-digits), 2)
    assert (near.status, near.gap) == ("stalled", 9e-6)
    far, _ = searched(lambda digits: max(1e-2, 100.0**-digits), 2)
    assert (far.status, far.gap) == ("short", 1e-2)


def test_search_loosens_after_a_time_limit():
    assert searched(lambda digits: 0.5 * 100.0**-digits, 4, slow_from=4)[0].arrived
    assert searched(lambda digits: 0.1, 4, slow_from=4)[0].status == "limit"


def answer(value, data, tol=0.0):
    return lambda: value + tol**2


def sleeper(data):
    return partial(time.sleep, 600)


def crasher(data):
    return partial(os._exit, 1)


def itself(data, value):
    return value


def row(ours, peers):
    target = {"description": "a | b", "unit": "s", "required": 2, "ceiling": None}
    return target | {"ours": asdict(ours), "peers": [asdict(peer) for peer in peers]}


def test_referee_survives_bad_peers_and_catches_our_wrong_answer():
    ours = Entrant(OURS, "", partial(answer, 1.001))
    peers = [
        Entrant("numpy", "good", partial(answer, 1.0), 4),
        Entrant("numpy", "crashes", crasher),
        Entrant("no-such-library", "", sleeper),
    ]
    with closing(Referee(repeats=1, limit=60, memory={})) as referee:
        contest = Contest("made up", None, ours, peers, itself, exact=replace(ours, method="exact"))
        standing, found = referee.run(contest, "key")
        assert [peer.status for peer in found] == ["arrived", "failed", "missing"]
        assert standing.gap == pytest.approx(1e-3, rel=1e-2)
        assert report.summarise(row(standing, found))[2:] == (None, "WRONG")

        _, again = referee.run(replace(contest, peers=[replace(peers[0], digits=-3)]), "key")
        assert again[0].digits == found[0].digits  # remembered, not searched from the new start


def test_a_call_past_its_limit_is_ended(tmp_path):
    joblib.dump(None, tmp_path / "data")
    child = measure.Child()
    with pytest.raises(TimeoutError):
        child.run(tmp_path / "data", sleeper, measure.seconds, None, limit=0.01)
    assert child.process is None


def test_peak_memory_sees_a_temporary_array():
    peak, total = measure.peak_bytes(lambda: np.ones(1_000_000).sum())
    assert total == 1_000_000
    assert 8e6 <= peak < 9e6


def test_report_uses_medians_and_marks_bounds(tmp_path):
    ours = Standing(OURS, "arrived", [1.0, 2.0, 90.0], gap=1e-9)
    quick_but_wrong = Standing("wrong", "short", [0.1], gap=0.1)
    rows = {
        "$won^{$": row(ours, [quick_but_wrong, Standing("right", "arrived", [5.0, 6.0, 7.0], gap=1e-7)]),
        "cut": row(ours, [quick_but_wrong, Standing("slow", "limit", [3.0])]),
        "alone": row(ours, [Standing("absent", "missing")]),
    }
    about = {"date": "today", "hardware": "a CPU", "versions": "numba 1"}
    text = report.markdown(rows, about)
    assert "| a \\| b | 2 s | 1e-09 | right | 6 s | 1e-07 | 3.0× | 2× | met |" in text
    assert "| slow | > 3 s |  | > 1.50× | 2× | unknown |" in text
    assert "| absent | missing |" in text
    report.chart(rows, about, tmp_path / "chart.png")
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")

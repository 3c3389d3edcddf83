"""Look for slow corners: time every feature on every kind of input, beside the quickest peer.

Ratios are the peer's time over ours. A pair that would be slow runs on the input's first rows. Peers run at
their defaults, which flatters them: use `bench.race` for a comparison at equal accuracy.
"""

import argparse
import time
import warnings
from collections import deque
from collections.abc import Iterator
from functools import cache
from timeit import Timer
from typing import Any, NamedTuple

import joblib
from numba.core.event import install_recorder

from bench.arguments import matching, positive
from bench.measure import Call, format_figure
from bench.sweep_features import FEATURES, PLAIN, Feature, Match
from bench.sweep_inputs import INPUTS, Data

ACCURACY = 1e-6
# An input is never cut below this many rows, nor below this many for each class.
FEWEST_ROWS, ROWS_PER_CLASS = 500, 10
GROWTH = 4
# A quick call is repeated for this long, and its best time counts.
REPEAT_SECONDS = 0.02
# A first run may pay for an import, so one shorter than this is not trusted alone.
TRUSTED_SECONDS = 0.12
# Idle BLAS and OpenMP threads spin, and would slow the other side's.
PAUSE_SECONDS = 0.15
WORST = 15


class Timing(NamedTuple):
    seconds: float
    answer: Any


class Line(NamedTuple):
    ratio: float
    peer: str
    text: str


def timed(call: Call, at_least: float = 0) -> Timing:
    times: list[float] = []
    answers: deque[Any] = deque(maxlen=1)
    # Timer turns off the garbage collector, whose pauses would fall on either side at random.
    timer = Timer(lambda: answers.append(call()))
    if at_least and joblib.cpu_count() > 1:
        time.sleep(PAUSE_SECONDS)
    while not times or sum(times) < at_least or (at_least and len(times) == 1 and times[0] < TRUSTED_SECONDS):
        with install_recorder("numba:compiler_lock") as compiling:
            seconds = timer.timeit(1)
        if not compiling.buffer:
            times.append(seconds)
    return Timing(min(times), answers[0])


def largest_match(
    feature: Feature, heads: Iterator[Data], last: int, seconds: float
) -> tuple[int, Match | None]:
    """Take more and more rows, until the next step would add over `seconds` to the sides' times."""
    before = None
    for data in heads:
        if len(data.y) == last:
            return last, feature.match(data)
        if match := feature.match(data):
            spent = sum(timed(call).seconds for call in (match.ours, *match.peers.values()))
            if (spent if before is None else GROWTH * (spent - before)) > seconds:
                break
            before = spent
    return len(data.y), match


def compare(match: Match) -> Line:
    ours = timed(match.ours, REPEAT_SECONDS)
    peers = {name: timed(call, REPEAT_SECONDS) for name, call in match.peers.items()}
    peer = min(peers, key=lambda name: peers[name].seconds)
    ratio, note = peers[peer].seconds / ours.seconds, ""
    if match.objective:
        best = match.objective(ours.answer)
        gaps = {name: match.objective(timing.answer) / best - 1 for name, timing in peers.items()}
        if min(gaps.values()) < -ACCURACY:
            note = f"OURS stops short by {-min(gaps.values()):.0e}"
        elif gaps[peer] > ACCURACY:
            note = f"stops short by {gaps[peer]:.0e}"
            for name in (name for name in peers if gaps[name] <= ACCURACY):
                note += f"; {name} arrives, {peers[name].seconds / ours.seconds:.2f}×"
    return Line(ratio, peer, f"{format_figure(ours.seconds)} | {ratio:.2f}× | {peer} | {note}")


def sweep(name: str, features: list[str], seed: int, seconds: float) -> Iterator[Line]:
    kind = INPUTS[name]
    X, y = kind.generate(seed=seed)
    head = cache(lambda rows: kind.convert(X[:rows], y[:rows]))
    fewest = min(len(y), max(FEWEST_ROWS, ROWS_PER_CLASS * (y.max() + 1)))
    sizes = [rows for k in range(16, -1, -1) if (rows := len(y) // GROWTH**k) >= fewest]
    for title in features:
        if kind.varies in (feature := FEATURES[title]).inputs:
            rows, match = largest_match(feature, map(head, sizes), len(y), seconds * feature.patience)
            if match:
                line = compare(match)
                yield line._replace(text=f"| {title} | {name} | {rows:,} | {line.text} |")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "features", nargs="*", default=["*"], help=f"with * as a wildcard: {', '.join(FEATURES)}"
    )
    parser.add_argument("--inputs", nargs="+", default=["*"], help=f"likewise: {', '.join(INPUTS)}")
    parser.add_argument("--seed", type=int, default=0, help="of the generated data")
    parser.add_argument("--seconds", type=positive, default=0.1, help="the time to which a pair is cut")
    options = parser.parse_args(argv)
    try:
        features, inputs = matching(list(FEATURES), options.features), matching(list(INPUTS), options.inputs)
    except ValueError as error:
        parser.error(str(error))
    header = "| feature | input | rows | ours | ratio | peer | note |\n" + "|---" * 7 + "|"
    print(header)
    lines = []
    with warnings.catch_warnings(action="ignore"):
        for name in inputs:
            for line in sweep(name, features, options.seed, options.seconds):
                lines.append(line)
                print(line.text, flush=True)
    for title, own in (("peers", False), (PLAIN, True)):
        if worst := sorted(line for line in lines if line.peer.startswith(PLAIN) == own)[:WORST]:
            print(f"\nWorst against {title}:\n", header, *(line.text for line in worst), sep="\n")


if __name__ == "__main__":
    main()

"""Compare the working tree's speed with a git revision's, or one Python environment's with another's.

Exits with 1 if a case is slower, or fails or gives a wrong answer on the new side.
"""

import argparse
import contextlib
import io
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
import zipfile
from collections import defaultdict
from pathlib import Path
from typing import Any

from bench import measure
from bench.arguments import matching, positive
from bench.cases import CASES, SCALES
from bench.intervals import Interval, settle

ROOT = Path(__file__).resolve().parent.parent
# Turns that each side gets within a round. Its best one counts, since disturbances only ever add time.
TURNS = 3
# A call this slow averages out short disturbances by itself, and gets one turn.
SLOW_SECONDS = 1.0
# Longer than OpenBLAS's threads spin after their last call.
PAUSE_SECONDS = 0.08


class Side:
    """A new process that runs the working tree's cases on the package in `folder`."""

    def __init__(self, python: str, folder: Path) -> None:
        self.process = subprocess.Popen(
            [python, "-m", "bench.side"],
            cwd=folder,  # comes before PYTHONPATH, and before any installed copy
            env=os.environ | {"PYTHONPATH": str(ROOT)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def send(self, **request: Any) -> None:
        with contextlib.suppress(BrokenPipeError):  # the missing reply reports it
            print(json.dumps(request), file=self.process.stdin, flush=True)

    def receive(self) -> dict[str, Any]:
        if line := self.process.stdout.readline():
            return json.loads(line)
        raise measure.Failed(f"{self.process.args[0]} ended with status {self.process.wait()}")

    def close(self) -> None:
        self.process.kill()
        self.process.communicate()


class Match:
    """Rounds between the two sides. Each round starts new processes, because a process can be lucky."""

    def __init__(self, base: tuple[str, Path], new: tuple[str, Path], scale: float) -> None:
        self.sources, self.scale, self.played = {"base": base, "new": new}, scale, 0
        self.times: dict[tuple[str, str], list[float]] = defaultdict(list)
        self.errors: dict[str, dict[str, str]] = {"base": {}, "new": {}}

    def play_round(self, names: list[str]) -> dict[str, float]:
        self.played += 1
        print(f"round {self.played}: {len(names)} open", file=sys.stderr, flush=True)
        order = ["base", "new"] if self.played % 2 else ["new", "base"]
        with contextlib.ExitStack() as stack:
            sides = {
                side: stack.enter_context(contextlib.closing(Side(*self.sources[side]))) for side in order
            }
            return {name: ratio for name in names if (ratio := self.play_case(name, sides))}

    def play_case(self, name: str, sides: dict[str, Side]) -> float | None:
        def failed(side: str, reply: dict[str, Any]) -> bool:
            if "error" in reply:
                self.errors[side][name] = reply["error"]
            return "error" in reply

        for process in sides.values():
            process.send(case=name, scale=self.scale, check=self.played == 1)
        if any([failed(side, process.receive()) for side, process in sides.items()]):  # both must be read
            return None
        best, order = dict.fromkeys(sides, float("inf")), list(sides)
        for _ in range(TURNS):
            for side in order:
                time.sleep(PAUSE_SECONDS)
                sides[side].send()
                if failed(side, reply := sides[side].receive()):
                    return None
                best[side] = min(best[side], reply["seconds"])
            if min(best.values()) > SLOW_SECONDS:
                break
            order.reverse()
        for side, figure in best.items():
            self.times[name, side].append(figure)
        return best["new"] / best["base"]


def export(revision: str) -> Path:
    """A folder with the package as it was at `revision`. It is kept, for the sake of its JIT cache."""

    def git(*arguments: str) -> bytes:
        done = subprocess.run(["git", "-C", str(ROOT), *arguments], capture_output=True)
        if done.returncode:
            raise ValueError(f"cannot read revision {revision!r}: {done.stderr.decode().strip()}")
        return done.stdout

    tree = git("rev-parse", "--verify", "--end-of-options", f"{revision}:fastlogreg").decode().strip()
    folder = ROOT / ".benchmarks" / "revisions" / tree
    zipfile.ZipFile(io.BytesIO(git("archive", "--format=zip", tree))).extractall(folder / "fastlogreg")
    return folder


def report(match: Match, intervals: dict[str, Interval]) -> int:
    print(f"{'case':<28}{'base':>10}{'new':>10}{'ratio':>8}  {'interval':<16}{'rounds':>6}  verdict")
    for name, (low, ratio, high, rounds, verdict) in intervals.items():
        base, new = (
            measure.format_figure(statistics.median(match.times[name, side])) for side in ("base", "new")
        )
        span = f"{low:.3f} to {high:.3f}"
        print(f"{name:<28}{base:>10}{new:>10}{ratio:>8.3f}  {span:<16}{rounds:>6}  {verdict}")
    for name, error in match.errors["base"].items():
        print(f"Not compared: {name} fails on the base side. {error}")
    for name, error in match.errors["new"].items():
        print(f"FAILED: {name}. {error}")
    slower = [name for name, found in intervals.items() if found.verdict == "slower"]
    for name in slower:
        print(f"REGRESSION: {name} takes {intervals[name].ratio - 1:.0%} longer")
    if unsure := [name for name, found in intervals.items() if found.verdict == "inconclusive"]:
        print(f"Too noisy to tell: {', '.join(unsure)}")
    if slower or match.errors["new"]:
        return 1
    print("No regression found." if intervals else "Nothing could be compared.")
    return 0 if intervals else 2


def interpreter(text: str) -> str:
    if (found := shutil.which(text)) is None:
        raise argparse.ArgumentTypeError(f"{text} is not a program")
    return os.path.abspath(found)  # not resolved: a virtual environment's Python is a link


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.compare", description=__doc__)
    add = parser.add_argument
    add(
        "revision",
        nargs="?",
        help="the base side's code (default: HEAD; with another Python, the working tree)",
    )
    add("--base-python", type=interpreter, default=sys.executable, help="the base side's interpreter")
    add("--new-python", type=interpreter, default=sys.executable, help="the new side's interpreter")
    add("--cases", nargs="+", default=["*"], help="cases to run, with * as a wildcard (default: all)")
    add("--list", action="store_true", help="print the cases' names and stop")
    add("--size", choices=list(SCALES), default="quick")
    add("--threshold", type=positive, default=10, help="slowdown that matters, in %% (default: 10)")
    options = parser.parse_args(arguments)
    try:
        names = matching(list(CASES), options.cases)
    except ValueError as error:
        parser.error(str(error))
    if options.list:
        print("\n".join(names))
        return 0

    measure.unpin_blas()
    revision = options.revision or ("HEAD" if options.base_python == options.new_python else None)
    try:
        base = export(revision) if revision else ROOT
        match = Match((options.base_python, base), (options.new_python, ROOT), SCALES[options.size])
        return report(match, settle(match.play_round, names, options.threshold / 100))
    except (ValueError, measure.Failed) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")


if __name__ == "__main__":
    sys.exit(main())

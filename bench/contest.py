"""One row of the race: find each peer's loosest good tolerance, then alternate it with fastlogreg."""

import math
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import joblib
import numpy as np

from bench import measure

OURS = "fastlogreg"
# A peer that cannot get closer than this (it penalises the intercept, or sums in float32) still arrives.
NEAR_GAP = 1e-4
# Tolerances are searched between 10**-LOOSEST and 10**-TIGHTEST.
LOOSEST, TIGHTEST = -3, 14
# A peer this many times slower than the best is out of the running: it is cut off, and not timed again.
OUT_OF_REACH = 1.3
# Cutting a peer off costs a new process, so it always gets this long beyond the best time.
GRACE_SECONDS = 1.0
# A side's repeats stop once they would take longer than this in all.
REPEAT_SECONDS = 5.0


@dataclass(frozen=True)
class Entrant:
    """`setup(data)` does the untimed preparation and returns the call to measure.

    An entrant with `digits` takes `setup(data, tol=...)`, and its search starts at `10**-digits`.
    """

    library: str
    method: str
    setup: Callable[..., measure.Call]
    digits: int | None = None

    @property
    def label(self) -> str:
        return f"{self.library} {self.method}".strip()


@dataclass(frozen=True)
class Contest:
    """`score(data, answer)` gives numbers that must lie within `accuracy`, relative, of the true ones.

    With `exact`, a tight fit, they are objectives, and the truth is the lowest that anyone reaches.
    Otherwise the truth is the first peer's answer. The target is a `required` ratio or a `ceiling`.
    """

    description: str
    data: Any
    ours: Entrant
    peers: list[Entrant]
    score: Callable[[Any, Any], Any]
    exact: Entrant | None = None
    accuracy: float = 1e-6
    required: float | None = None
    ceiling: float | None = None
    unit: str = "s"
    warm_up: bool = True


@dataclass(frozen=True)
class Standing:
    """`status` is "arrived", "stalled" (near enough), "short", "limit", "failed" or "missing"."""

    label: str
    status: str
    figures: list[float] = field(default_factory=list)
    digits: int | None = None
    gap: float | None = None
    note: str = ""

    @property
    def figure(self) -> float:
        return statistics.median(self.figures)

    @property
    def arrived(self) -> bool:
        return self.status in ("arrived", "stalled")


def version(library: str) -> str | None:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return None


def search(attempt: Callable[[int], Standing], digits: int, accuracy: float, budget: float) -> Standing:
    """The loosest power of ten that arrives, in few attempts; failing that, the closest approach."""
    too_loose, tight_enough = LOOSEST - 1, TIGHTEST + 1
    tried: list[Standing] = []
    while too_loose < digits < tight_enough:
        now = attempt(digits)
        if now.status == "failed":
            return min((s for s in tried if s.arrived), key=lambda s: s.figure, default=now)
        if now.status == "short":
            before = tried[-1] if tried and tried[-1].status == "short" else None
            if before and before.gap < NEAR_GAP and now.gap > before.gap / 2:
                tried.append(replace(before, status="stalled"))
                break
            # A gap falls about as the square of a tolerance on the gradient.
            too_loose, step = digits, math.ceil(math.log10(min(now.gap, 1) / accuracy) / 2)
            digits = min(digits + step, tight_enough - 1)
        else:
            tight_enough, digits = digits, digits - 1
        tried.append(now)
        barely_arrived = now.arrived and now.gap > accuracy / 5  # ten times looser would miss
        spent = sum(s.figure for s in tried if not s.arrived)
        if barely_arrived or spent > budget or sum(s.status == "limit" for s in tried) == 2:
            break
    if arrived := [s for s in tried if s.arrived]:
        return min(arrived, key=lambda s: s.digits)
    closest = min((s for s in tried if s.status == "short"), key=lambda s: s.gap, default=None)
    if closest and closest.gap < NEAR_GAP and not any(s.status == "limit" for s in tried):
        return replace(closest, status="stalled")
    return next((s for s in tried if s.status == "limit"), closest)


def rival(peers: list[Standing]) -> Standing | None:
    """The fastest peer to arrive; else one that ran out of time; else the one that came closest."""
    return (
        min((s for s in peers if s.arrived), key=lambda s: s.figure, default=None)
        or min((s for s in peers if s.status == "limit"), key=lambda s: s.figure, default=None)
        or min((s for s in peers if s.status == "short"), key=lambda s: s.gap, default=None)
    )


class Referee:
    """Runs contests, with a child process per library. `memory` keeps what each search found."""

    def __init__(self, repeats: int, limit: float, memory: dict[str, Any]) -> None:
        self.repeats, self.limit, self.memory = repeats, limit, memory
        self.children: dict[str, measure.Child] = defaultdict(measure.Child)

    def close(self) -> None:
        for child in self.children.values():
            child.stop()

    def run(self, contest: Contest, key: str) -> tuple[Standing, list[Standing]]:
        """Our standing and the peers'. `key` identifies the data among the remembered searches."""
        self.contest, self.truth, self.scores = contest, None, {}
        with tempfile.TemporaryDirectory() as folder:
            self.data = Path(folder, "data.pickle")
            joblib.dump(contest.data, self.data)
            if contest.exact:
                self.attempt(contest.exact, measure.UNTIMED_LIMIT_SECONDS)
            if contest.warm_up:
                self.attempt(contest.ours, measure.UNTIMED_LIMIT_SECONDS, scored=False)
            ours = self.attempt(contest.ours, measure.UNTIMED_LIMIT_SECONDS)
            if ours.status in ("failed", "limit"):
                return ours, []
            ours, peers = self.alternate(ours, self.qualify(key))
        return self.judged(ours), peers

    def attempt(
        self, entrant: Entrant, limit: float, digits: int | None = None, scored: bool = True
    ) -> Standing:
        contest = self.contest
        setup = entrant.setup if digits is None else partial(entrant.setup, tol=10.0**-digits)
        meter = measure.seconds if contest.unit == "s" else measure.peak_bytes
        try:
            figure, score = self.children[entrant.library].run(
                self.data, setup, meter, contest.score if scored else None, limit
            )
        except TimeoutError:
            return Standing(entrant.label, "limit", [limit], digits)
        except measure.Failed as error:
            return Standing(entrant.label, "failed", note=str(error))
        if scored:
            if not np.all(np.isfinite(score)):
                return Standing(entrant.label, "failed", note="the answer is not finite")
            self.scores[entrant.label] = score
            if contest.exact:
                self.truth = score if self.truth is None else np.minimum(self.truth, score)
            elif self.truth is None and entrant is not contest.ours:
                self.truth = score
        return self.judged(Standing(entrant.label, "arrived", [figure], digits))

    def judged(self, standing: Standing) -> Standing:
        """With the gap between the entrant's latest score and the truth as it is known now."""
        if self.truth is None or standing.label not in self.scores:
            return standing
        error = np.abs(self.scores[standing.label] - self.truth)
        gap = float(np.max(error / np.maximum(np.abs(self.truth), np.finfo(float).tiny)))
        return replace(standing, gap=gap, status="arrived" if gap <= self.contest.accuracy else "short")

    def qualify(self, key: str) -> dict[Entrant, Standing]:
        """Each peer's standing. A remembered one is run again only if it can be the fastest."""
        peers = self.contest.peers
        keys = {peer: f"{key} | {peer.label} {version(peer.library)} | {self.limit:g}" for peer in peers}
        known = {peer: Standing(**self.memory[keys[peer]]) for peer in peers if keys[peer] in self.memory}
        favourite = rival(list(known.values()))
        standings: dict[Entrant, Standing] = {}
        for peer in sorted(peers, key=lambda peer: peer not in known or known[peer] is not favourite):
            best = min((s.figure for s in standings.values() if s.arrived), default=math.inf)
            limit = min(self.limit, max(best * OUT_OF_REACH, best + GRACE_SECONDS))
            old = known.get(peer)
            if peer.library != OURS and version(peer.library) is None:
                now = Standing(peer.label, "missing")
            elif old and not (old is favourite and old.status != "limit" or contends(old, favourite)):
                now = replace(old, note="from an earlier run")
            elif old or peer.digits is None:
                now = self.attempt(peer, limit, old.digits if old else None)
                if now.status == "short" and now.gap < NEAR_GAP:
                    now = replace(now, status="stalled")
            else:
                attempt = partial(self.attempt, peer, limit)
                now = search(attempt, peer.digits, self.contest.accuracy, budget=self.limit)
            standings[peer] = now
            if now.figures:
                self.memory[keys[peer]] = asdict(now)
        return standings

    def alternate(self, ours: Standing, peers: dict[Entrant, Standing]) -> tuple[Standing, list[Standing]]:
        """Further turns for each side. A slow peer keeps its one run, between two of ours."""
        best = rival(list(peers.values()))
        sides = {self.contest.ours: ours} | {
            p: s for p, s in peers.items() if contends(s, best) and not s.note
        }
        for turn in range(1, self.repeats):
            for entrant, standing in sides.items():
                closing = turn == 1 and standing is ours and self.contest.warm_up
                if self.contest.unit == "s" and (closing or (turn + 1) * standing.figure <= REPEAT_SECONDS):
                    again = self.attempt(entrant, measure.UNTIMED_LIMIT_SECONDS, standing.digits, False)
                    standing.figures.extend(again.figures)
        return ours, list(peers.values())


def contends(standing: Standing, best: Standing | None) -> bool:
    return standing.arrived and best is not None and standing.figure <= best.figure * OUT_OF_REACH

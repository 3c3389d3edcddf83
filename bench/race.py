"""Race fastlogreg against other libraries at equal accuracy: `python -m bench.race --help`."""

import argparse
import json
import sys
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bench import fits, frames, many, measure, report
from bench.arguments import matching, positive
from bench.contest import Contest, Referee
from bench.firth_race import firth
from bench.jobs import JOBS
from bench.workloads import WORKLOADS, Maker, file_workloads


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench.race", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", help="races to run, with * as a wildcard (default: all)")
    add("--list", action="store_true", help="print the names and stop")
    add("--data", type=Path, help="your own data: an .npz file, a folder of them, or a .parquet file")
    add("--target", help="the column of labels in a .parquet file")
    add("--categorical", nargs="+", default=[], help="its numeric columns that are categories")
    add("--scale", type=positive, default=1.0, help="size of the data, relative to the standard one")
    add("--seed", type=int, default=0)
    add("--C", type=positive, help="replaces the C of each fit")
    add("--float32", action="store_true", help="converts the X of each fit")
    add("--peers", nargs="+", choices=[*fits.PEERS, "all"], help="for fits (default: the likely fastest)")
    add("--repeats", type=int, default=3, help="most runs of each side; slow ones run once (default: 3)")
    add("--limit", type=positive, default=30.0, help="seconds allowed for a peer's run (default: 30)")
    add("--out", type=Path, default=Path(".benchmarks/race"), help="folder for results, which accumulate")
    return parser


def fit_contest(make: Maker, options: argparse.Namespace, scale: float, seed: int) -> Contest:
    workload = make(scale, seed)
    if options.C:
        workload = replace(workload, C=options.C)
    if options.float32:
        workload = replace(workload, X=workload.X.astype(np.float32))
    return fits.fit_contest(workload, list(fits.PEERS) if "all" in (options.peers or []) else options.peers)


def select(options: argparse.Namespace) -> dict[str, Callable[[float, int], Contest]]:
    """The chosen races, by the name that their results get."""
    if options.data is None:
        workloads, others = (
            WORKLOADS,
            frames.frame_races("frame", frames.generated) | frames.LARGE_RACES | JOBS | many.RACES,
        )
        others["firth"] = firth
        others["dict_row"] = partial(frames.dict_row, frames.generated)
    elif options.data.suffix == ".parquet":
        if options.target is None:
            raise ValueError("a .parquet file needs --target, the name of its column of labels")
        read = partial(frames.from_parquet, options.data, options.target, options.categorical)
        workloads, others = {}, frames.frame_races(f"{options.data.stem}_frame", read)
        others[f"{options.data.stem}_frame_summary"] = partial(frames.wide_summary, read)
    else:
        workloads, others = file_workloads(options.data), {}
        for name in [name.removesuffix("_halves_l2") for name in workloads if name.endswith("_halves_l2")]:
            others |= many.text_races(name, partial(many.tags_of, workloads[f"{name}_l2"]))
    races = {name: partial(fit_contest, make, options) for name, make in workloads.items()} | others
    # Variants get names of their own, so that they do not replace the standard results.
    variant = f" scale={options.scale:g}" * (options.scale != 1)
    variant += f" seed={options.seed}" * (options.seed != 0)
    fit_variant = (f" C={options.C:g}" if options.C else "") + " float32" * options.float32
    chosen = matching(list(races), options.names or ["*"])
    return {name + variant + fit_variant * (name in workloads): races[name] for name in chosen}


def read_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text()) if path.exists() else {}


def write_json(path: Path, content: dict[str, Any]) -> None:
    draft = path.with_suffix(".tmp")  # an interrupted race must not lose the earlier results
    draft.write_text(json.dumps(content, indent=1))
    draft.replace(path)


def main(arguments: list[str] | None = None) -> int:
    """Returns 1 if one of our answers was wrong or missing. A ratio short of its target is only reported."""
    parser = make_parser()
    options = parser.parse_args(arguments)
    try:
        races = select(options)
    except (ValueError, OSError) as error:
        parser.error(str(error))
    if options.list:
        print("\n".join(races))
        return 0

    measure.unpin_blas()
    out = options.out
    out.mkdir(parents=True, exist_ok=True)
    rows = read_json(out / "race.json").get("races", {})
    with closing(Referee(options.repeats, options.limit, read_json(out / "tolerances.json"))) as referee:
        for name, make in races.items():
            start = time.perf_counter()
            try:
                contest = make(options.scale, options.seed)
            except (ValueError, OSError) as error:
                parser.error(f"{name}: {error}")
            ours, peers = referee.run(contest, f"{name} | {contest.description}")
            rows[name] = {
                **{key: getattr(contest, key) for key in ("description", "unit", "required", "ceiling")},
                "libraries": [peer.library for peer in contest.peers],
                "ours": asdict(ours),
                "peers": [asdict(peer) for peer in peers],
            }
            about = report.environment({library for row in rows.values() for library in row["libraries"]})
            write_json(out / "tolerances.json", referee.memory)
            write_json(out / "race.json", {**about, "races": rows})
            (out / "race.md").write_text(report.markdown(rows, about), encoding="utf-8")
            report.chart(rows, about, out / "race.png")
            print(report.summary_line(name, rows[name]), f"{time.perf_counter() - start:.0f} s", flush=True)
            for standing in [ours, *peers]:
                if standing.status in ("failed", "missing"):
                    print(f"    {standing.label}: {standing.status} {standing.note[:300]}", flush=True)
    print(f"Wrote race.md, race.json and race.png in {out}")
    return int(any(rows[name]["ours"]["status"] != "arrived" for name in races))


if __name__ == "__main__":
    sys.exit(main())

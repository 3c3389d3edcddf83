"""The race's results as a Markdown table and a chart."""

import platform
from datetime import date
from functools import cache
from pathlib import Path
from typing import Any

import cpuinfo
import joblib
import psutil

from bench.contest import OURS, Standing, rival, version
from bench.measure import format_figure

Row = dict[str, Any]


@cache
def hardware() -> str:
    cpu = cpuinfo.get_cpu_info().get("brand_raw", platform.machine())
    memory = psutil.virtual_memory().total / 2**30
    return f"{cpu}, {joblib.cpu_count()} cores, {memory:.0f} GB, {platform.system()}"


def environment(libraries: set[str]) -> dict[str, str]:
    names = [OURS, "numba", "numpy", "scipy", *sorted(libraries - {OURS})]
    return {
        "date": date.today().isoformat(),
        "hardware": hardware(),
        "versions": f"Python {platform.python_version()}, "
        + ", ".join(
            f"{name} {version(name) or ('(source tree)' if name == OURS else 'missing')}" for name in names
        ),
    }


def summarise(row: Row) -> tuple[Standing, Standing | None, float | None, str]:
    """Our standing, the rival's, the ratio between them and the verdict."""
    ours, best = Standing(**row["ours"]), rival([Standing(**peer) for peer in row["peers"]])
    if not ours.arrived:
        return ours, best, None, "WRONG" if ours.status == "short" else "FAILED"
    cut_off = best is not None and best.status == "limit"
    ratio = best.figure / ours.figure if best and not (cut_off and row["unit"] != "s") else None
    if row["ceiling"] is not None:
        verdict = "met" if ours.figure <= row["ceiling"] else "short"
    elif ratio is None:
        verdict = "no peer"
    else:
        verdict = "met" if ratio >= row["required"] else "unknown" if cut_off else "short"
    return ours, best, ratio, verdict


def figure_text(standing: Standing, unit: str) -> str:
    if standing.status == "limit":
        return f"> {format_figure(standing.figure)}"
    return format_figure(standing.figure, unit) if standing.figures else standing.status


def gap_text(standing: Standing) -> str:
    return "" if standing.gap is None else f"{standing.gap:.0e}" if standing.gap else "0"


def ratio_text(ratio: float, best: Standing) -> str:
    return (
        f"{'> ' if best.status == 'limit' else ''}{ratio:.{0 if ratio >= 20 else 1 if ratio >= 2 else 2}f}×"
    )


def table_line(*cells: str) -> str:
    return "| " + " | ".join(" ".join(cell.split()).replace("|", "\\|") for cell in cells) + " |"


def table(header: list[str], lines: list[str]) -> str:
    return "\n".join([table_line(*header), "|---" * len(header) + "|", *lines])


def summary_line(name: str, row: Row) -> str:
    ours, best, ratio, verdict = summarise(row)
    unit = row["unit"]
    return table_line(
        name,
        row["description"],
        figure_text(ours, unit),
        gap_text(ours),
        best.label if best else "",
        figure_text(best, unit) if best else "",
        gap_text(best) if best else "",
        ratio_text(ratio, best) if ratio else "",
        f"{row['required']:g}×" if row["ceiling"] is None else f"≤ {format_figure(row['ceiling'], unit)}",
        verdict,
    )


def detail_lines(name: str, row: Row) -> list[str]:
    return [
        table_line(
            name,
            s.label,
            s.status,
            figure_text(s, row["unit"]) if s.figures else "",
            str(len(s.figures)),
            "" if s.digits is None else f"1e{-s.digits}",
            gap_text(s),
            s.note[:200],
        )
        for s in (Standing(**fields) for fields in [row["ours"], *row["peers"]])
    ]


def markdown(rows: dict[str, Row], about: dict[str, str]) -> str:
    summary = table(
        ["race", "job", OURS, "gap", "best peer", "peer", "its gap", "ratio", "target", "verdict"],
        [summary_line(name, row) for name, row in rows.items()],
    )
    details = table(
        ["race", "entrant", "status", "median", "runs", "tolerance", "gap", "note"],
        [line for name, row in rows.items() for line in detail_lines(name, row)],
    )
    heading = f"{about['date']}. {about['hardware']}.\n\n{about['versions']}."
    return f"# Race\n\n{heading}\n\n{summary}\n\n## Every entrant\n\n{details}\n"


def chart(rows: dict[str, Row], about: dict[str, str], path: Path) -> None:
    """A bar per timed race, from 1× to its ratio on a log scale, so that losses point left."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator

    summaries = {name: summarise(row) for name, row in rows.items() if row["unit"] == "s"}
    bars = [(name, ratio, best) for name, (_, best, ratio, _) in summaries.items() if ratio]
    figure = Figure(figsize=(9, 1.8 + 0.26 * len(bars)), layout="constrained")
    axes = figure.subplots()
    for place, (_, ratio, best) in enumerate(bars):
        axes.barh(place, ratio - 1, left=1, color="#2a7ab0" if ratio >= 1 else "#c8553d")
        label = f" {ratio_text(ratio, best)}  {best.label}"
        axes.text(max(ratio, 1), place, label, va="center", size=8, parse_math=False)
    ratios = [1, *(ratio for _, ratio, _ in bars)]
    axes.set(xscale="log", xlim=(min(ratios) / 1.2, max(ratios) * 6), ylim=(len(bars), -1))
    axes.set_yticks(range(len(bars)), [name for name, _, _ in bars], size=9, parse_math=False)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.tick_params(axis="x", which="minor", labelbottom=False)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title(f"{OURS}'s speed over the fastest peer, at equal accuracy")
    figure.supxlabel(f"{about['hardware']}. {about['versions']}.", size=7, wrap=True, parse_math=False)
    figure.savefig(path, dpi=130)

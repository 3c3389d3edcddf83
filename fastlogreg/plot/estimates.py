"""Plots of a summary's estimates with their intervals."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from fastlogreg.plot.canvas import GUIDE, add_legend, axes_or_new, require_attribute

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# The labels of this many rows fit a figure of odds ratios.
MOST_ROWS = 150
# Tick labels may have this many characters in all, with two between neighbours.
TICK_CHARACTERS = 30
# An axis of odds ratios reaches no further from 1 than this factor.
WIDEST_RATIO = 1e30
# The ticks within each power of ten, from many to few.
TICK_PATTERNS = ((1, 1.2, 1.5, 2, 3, 4, 5, 6, 8), (1, 1.5, 2, 3, 5, 7), (1, 2, 5), (1, 3), (1,))


def odds_ratios(
    summary: Any, *, level: float = 0.95, per: Mapping[str, float] | None = None, ax: "Axes | None" = None
) -> "Axes":
    """A forest plot of `summary.odds_ratios(level, per)`, with its figures at the right.

    Past 150 rows, the levels of wide factors are left out.
    """
    require_attribute(summary, "odds_ratio", "the result of `model.summary`")
    keys, columns = summary._odds_columns(level, per)
    labels = summary.classes.tolist()
    table = {name: np.array(values).reshape(len(labels) - 1, -1) for name, values in (keys | columns).items()}
    if table["name"].shape[1] > MOST_ROWS:
        is_drawn = ~np.isin(table["term"][0], [name for name, *_ in summary.wide_factors])
        table = {name: values[:, is_drawn] for name, values in table.items()}
    n_classes, n_rows = table["name"].shape
    ax = axes_or_new(ax, height=min(1.3 + 0.12 * n_rows * (1 + n_classes), 40))
    heights = np.arange(n_rows) + 0.7 * ((np.arange(n_classes)[:, None] + 0.5) / n_classes - 0.5)
    ends = np.clip([table["lower"], table["upper"]], 1 / WIDEST_RATIO, WIDEST_RATIO)
    left, right = ratio_limits(np.append(ends, table["odds_ratio"]))
    is_reference = table["note"] == "reference"
    for k in range(n_classes):
        ratios = np.where(is_reference[k], np.nan, table["odds_ratio"][k])
        (dots,) = ax.plot(
            ratios, heights[k], "o", markersize=4, label=str(labels[k + 1]) if n_classes > 1 else None
        )
        ax.hlines(heights[k], *np.clip(ends[:, k], left, right), color=dots.get_color())
    ax.axvline(1, **GUIDE)
    references = np.flatnonzero(is_reference[0])
    ax.scatter(np.ones(len(references)), references, 16, "white", marker="s", edgecolors="0.3", zorder=3)

    names = [
        name if np.isnan(unit) or unit == 1 else f"{name}, per {unit:g}"
        for name, unit in zip(table["name"][0], table["per"][0], strict=True)
    ]
    ax.set_yticks(range(n_rows), names, parse_math=False)
    figures = map(ratio_text, *(table[name].ravel() for name in ("odds_ratio", "lower", "upper", "note")))
    side = ax.secondary_yaxis("right")
    side.set_yticks(heights.ravel(), list(figures), fontsize="small" if n_classes == 1 else "xx-small")
    side.tick_params(length=0)
    ax.set(xscale="log", xlim=(left, right), ylim=(max(n_rows, 1) - 0.5, -0.5))
    ticks = ratio_ticks(left, right)
    ax.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    ax.set_xticks([], minor=True)
    ax.set_xlabel(f"Odds ratio, with {100 * level:g}% interval")
    event = labels[1] if n_classes == 1 else "each class"
    outcome = f"{summary.outcome} = " if summary.outcome else ""
    ax.set_title(f"Odds of {outcome}{event} against {labels[0]}", parse_math=False, fontsize="medium")
    if n_classes > 1:
        add_legend(ax, loc="best")
    return ax


def ratio_text(ratio: float, lower: float, upper: float, note: str) -> str:
    if note == "reference":
        return "reference"
    if np.isnan(ratio):
        return (
            f"not estimable ({note})"
            if np.isnan([lower, upper]).all()
            else f"{note} ({lower:.3g} to {upper:.3g})"
        )
    # Ratios that lie close to 1 get the digits that show it.
    closeness = max(abs(lower - 1), abs(upper - 1), 1e-9)
    digits = 3 if not closeness < 0.1 else 2 - int(np.floor(np.log10(closeness)))
    return "{} ({} to {})".format(*(f"{value:#.{digits}g}".rstrip(".") for value in (ratio, lower, upper)))


def ratio_limits(ratios: np.ndarray) -> tuple[float, float]:
    """Return the ends of an axis that shows 1, and all these ratios that are in range."""
    logs = np.log(np.append(ratios[(ratios > 1 / WIDEST_RATIO) & (ratios < WIDEST_RATIO)], 1))
    margin = 0.06 * np.ptp(logs) or 0.5
    return float(np.exp(logs.min() - margin)), float(np.exp(logs.max() + margin))


def ratio_ticks(left: float, right: float) -> np.ndarray:
    """Return as many round ratios as leave room between their labels. One of them is 1."""
    from matplotlib.ticker import MaxNLocator

    powers = np.arange(np.floor(np.log10(left)), np.ceil(np.log10(right)) + 1)
    if right / left < 3:  # the scale is then nearly linear
        choices = [
            np.asarray(MaxNLocator(n, steps=[1, 2, 5, 10]).tick_values(left, right)) for n in (6, 4, 3, 2)
        ]
    else:
        choices = [np.outer(10**powers, pattern).ravel() for pattern in TICK_PATTERNS]
        choices += [10 ** powers[powers % step == 0] for step in (2, 3, 5, 10, 20)]
    for choice in choices:
        ticks = choice[(left <= choice) & (choice <= right)]
        sizes = np.array([len(f"{tick:g}") + 2 for tick in ticks])
        room = np.diff(np.log(ticks)) / np.log(right / left) * TICK_CHARACTERS
        if (room >= (sizes[1:] + sizes[:-1]) / 2).all():
            return ticks
    return np.ones(1)


def effect(
    summary: Any,
    X: Any,
    column: str,
    *,
    level: float = 0.95,
    sample_weight: Any = None,
    offset: Any = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """The mean predicted probability over the rows of X, if all of them had each value of one `column`.

    A number gets a curve with its pointwise band, over its range in X. Levels and bins get intervals.
    """
    require_attribute(summary, "odds_ratio", "the result of `model.summary`")
    values, (middle, lower, upper) = summary._effect_curve(X, column, level, sample_weight, offset)
    ax = axes_or_new(ax)
    if isinstance(values, list):
        (dots,) = ax.plot(middle, "o")
        ax.vlines(range(len(values)), lower, upper, color=dots.get_color())
        rotation = 90 if len(values) * max(map(len, values)) > 70 else 0
        ax.set_xticks(range(len(values)), values, parse_math=False, rotation=rotation)
        ax.set_xlim(-0.5, len(values) - 0.5)
    else:
        (line,) = ax.plot(values, middle)
        ax.fill_between(values, lower, upper, color=line.get_color(), alpha=0.2, linewidth=0)
    ax.set_xlabel(column, parse_math=False)
    outcome = f"{summary.outcome} = " if summary.outcome else ""
    ax.set_ylabel(
        f"Probability of {outcome}{summary.classes.tolist()[1]}, with {100 * level:g}% interval",
        parse_math=False,
    )
    return ax

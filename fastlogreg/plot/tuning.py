"""Plots of how a fit went, and of how it depends on the penalty."""

from typing import TYPE_CHECKING, Any

import numpy as np

from fastlogreg.deferred import sp
from fastlogreg.plot.canvas import GUIDE, add_legend, axes_or_new, require_attribute

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Past this many lines a picture gains nothing but drawing time.
_PATH_LINES = 500
# matplotlib's default cycle has this many colours.
_COLOURS = 10


def coefficient_path(path: Any, *, ax: "Axes | None" = None) -> "Axes":
    """Coefficients against C, from `regularization_path`. It names the 10 that enter first.

    Among those that enter together, the largest come first. At most 500 are drawn.
    """
    require_attribute(path, "coefs", "the result of `regularization_path`")
    rising = np.argsort(path.Cs)
    Cs, coefs = np.take(path.Cs, rising), sp.csc_array(path.coefs)
    sizes = abs(coefs).max(axis=0).toarray().ravel()
    points, columns = coefs.nonzero()
    entries = np.full(len(sizes), np.inf)  # the least C at which each is not zero
    np.minimum.at(entries, columns, np.take(path.Cs, points))
    drawn = np.lexsort((-sizes, entries))[: min(_PATH_LINES, np.count_nonzero(sizes))]
    lines = coefs[:, drawn].toarray()[rising]
    ax = axes_or_new(ax)
    width = len(path.coef_names)
    for line, j in zip(lines.T[:_COLOURS], drawn, strict=False):
        name = str(path.coef_names[j % width])
        ax.plot(Cs, line, label=name if width == len(sizes) else f"{name} ({path.classes[j // width]})")
    if len(drawn) > _COLOURS:
        ax.plot(Cs, lines[:, _COLOURS:], color="0.75", linewidth=0.6, zorder=1)
    ax.axhline(0, **GUIDE)
    ax.set(xscale="log", xlabel="C (weaker penalty →)", ylabel="Coefficient")
    if len(drawn):
        add_legend(ax, loc="upper left", bbox_to_anchor=(1, 1))
    return ax


def score_name(scoring: Any) -> str:
    """Return the name of a score, a function or a scorer of scikit-learn's."""
    if scoring is None or isinstance(scoring, str):
        return scoring or "neg_log_loss"
    name = getattr(getattr(scoring, "_score_func", scoring), "__name__", "score")
    name = name if name.isidentifier() else "score"
    return f"neg_{name}" if getattr(scoring, "_sign", 1) < 0 else name


def cv_curve(model: Any, *, ax: "Axes | None" = None) -> "Axes":
    """A fitted `LogisticRegressionCV`'s mean score against C, with a band of one standard error."""
    require_attribute(model, "scores_", "a fitted LogisticRegressionCV")
    rising = np.argsort(model.Cs_)
    Cs, scores = np.take(model.Cs_, rising), np.take(model.scores_, rising, axis=-1)
    means = scores.mean(axis=0)
    errors = scores.std(axis=0) / np.sqrt(max(len(scores) - 1, 1))
    ax = axes_or_new(ax)
    for ratio, mean, error in zip(model.l1_ratios_, means, errors, strict=True):
        (line,) = ax.plot(Cs, mean, "o-", markersize=3, label=f"l1_ratio = {ratio:g}")
        ax.fill_between(Cs, mean - error, mean + error, color=line.get_color(), alpha=0.2, linewidth=0)
    ax.axvline(model.C_, label=f"chosen C = {model.C_:.3g}", **GUIDE)
    ax.set(xscale="log", xlabel="C (weaker penalty →)")
    ax.set_ylabel(f"Held-out {score_name(model.scoring)} (higher is better)", parse_math=False)
    add_legend(ax)
    return ax


def loss_history(
    model: Any, *, x: str = "passes", name: str | None = None, ax: "Axes | None" = None
) -> "Axes":
    """The objective during a fit, against `x`: "passes" over the data, "seconds" or "iteration"."""
    require_attribute(model, "history_", "a fitted model")
    objective = model.history_["objective"]
    if not len(objective):
        raise ValueError("This model has no history: `fit` records one, but `partial_fit` does not.")
    steps = {"iteration": np.arange(len(objective))} | dict(model.history_)
    titles = {"passes": "Passes over the data", "seconds": "Seconds", "iteration": "Iteration"}
    if x not in titles:
        raise ValueError(f"x must be one of {list(titles)}, got {x!r}.")
    ax = axes_or_new(ax)
    ax.plot(steps[x], objective, "o-", markersize=3, label=name)
    ax.set(xlabel=titles[x], ylabel="Objective")
    if name:
        add_legend(ax)
    return ax

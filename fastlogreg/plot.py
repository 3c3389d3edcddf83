"""Plots of models and predictions. Each function draws on `ax`, or on a new figure, and returns the Axes."""

from itertools import compress
from typing import TYPE_CHECKING, Any

import numpy as np

from fastlogreg import metrics
from fastlogreg.deferred import sp
from fastlogreg.frames.columns import names_of
from fastlogreg.frames.readers.base_table import Kind
from fastlogreg.frames.readers.tables import read
from fastlogreg.inputs.containers import is_frame
from fastlogreg.inputs.predictions import Truth, check_probabilities, match_scores, ranking_scores, read_truth
from fastlogreg.out_of_core.sources import in_memory

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = [
    "calibration_curve",
    "coefficient_path",
    "confusion_matrix",
    "cv_curve",
    "decision_boundary",
    "loss_history",
    "odds_ratios",
    "roc_curve",
]

_MOST_TERMS = 150  # whose labels fit a figure of odds ratios
_GUIDE: dict[str, Any] = {"color": "0.5", "linestyle": "--", "linewidth": 1}
# Past these sizes a picture gains nothing but drawing time.
_ANNOTATED_CLASSES = 15
_NAMED_CLASSES = 50
_PATH_LINES = 500
_POINTS = 5000
_GRID_STEPS = 256  # the most for which the grid is small data, and compiles nothing
# matplotlib's default cycle has this many colours.
_COLOURS = 10


def _axes(ax: "Axes | None", height: float | None = None) -> "Axes":
    if ax is not None:
        return ax
    import matplotlib.pyplot as plt

    width, usual_height = plt.rcParams["figure.figsize"]
    return plt.subplots(figsize=(width, height or usual_height), layout="constrained")[1]


def _require(source: Any, attribute: str, expected: str) -> None:
    if not hasattr(source, attribute):
        raise ValueError(f"This plot needs {expected}, but this {type(source).__name__} has no {attribute}.")


def _legend(ax: "Axes", **options: Any) -> None:
    """A legend whose names are shown as they are, even with "$" or a leading "_"."""
    handles = [line for line in ax.lines if not str(line.get_label()).startswith("_child")]
    legend = ax.legend(handles, ["name"] * len(handles), fontsize="small", **options)
    for text, handle in zip(legend.get_texts(), handles, strict=True):
        text.set(text=handle.get_label(), parse_math=False)


def confusion_matrix(
    y_true: Any,
    y_pred: Any,
    *,
    sample_weight: Any = None,
    threshold: float | None = None,
    labels: Any = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Counts, shaded by their share of the true class. Parameters are as in `metrics.confusion_matrix`."""
    matrix = metrics.confusion_matrix(
        y_true, y_pred, sample_weight=sample_weight, threshold=threshold, labels=labels
    )
    counts, names = np.asarray(matrix), [str(label) for label in np.asarray(matrix.labels)]
    support = counts.sum(axis=1, keepdims=True)
    shares = counts / np.where(support, support, 1)
    ax = _axes(ax)
    ax.figure.colorbar(ax.imshow(shares, cmap="Blues", vmin=0, vmax=1), ax=ax, label="Share of true class")
    ticks, size = range(len(names)), min(10.0, 250 / len(names))
    if len(names) <= _NAMED_CLASSES:
        rotation = 90 if len(names) * max(map(len, names)) > 40 else 0
        ax.set_xticks(ticks, names, parse_math=False, fontsize=size, rotation=rotation)
        ax.set_yticks(ticks, names, parse_math=False, fontsize=size)
    if len(names) <= _ANNOTATED_CLASSES:
        size = min(12.0, 80 / len(names))
        for (i, j), count in np.ndenumerate(counts):
            text = f"{count:,.0f}" if count >= 100 else f"{count:.3g}"
            colour = "white" if shares[i, j] > 0.5 else "black"
            ax.text(j, i, text, ha="center", va="center", color=colour, fontsize=size)
    ax.set(xlabel="Predicted", ylabel="True")
    return ax


def roc_curve(
    y_true: Any,
    y_score: Any,
    *,
    sample_weight: Any = None,
    labels: Any = None,
    name: str | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """The ROC curve and its area; for several classes, each against the rest.

    `name` tells models apart in the legend. The other parameters are as in `metrics.roc_auc`.
    """
    y_true, predictions, weights = in_memory(y_true=y_true, y_score=y_score, sample_weight=sample_weight)
    truth, scores = match_scores(y_true, predictions, weights, labels, "y_score")
    sides = _one_against_rest(truth, ranking_scores(scores, "y_score"), name)
    curves = [
        (title, *metrics.roc_curve(is_positive, scores, sample_weight=weights))
        for title, is_positive, scores, weights in sides
    ]
    ax = _axes(ax)
    for title, false_rate, true_rate, _ in curves:
        area = f"AUC {np.trapezoid(true_rate, false_rate):.3f}"
        ax.plot(false_rate, true_rate, label=f"{title}: {area}" if title else area)
    ax.plot([0, 1], [0, 1], **_GUIDE)
    ax.set(xlabel="False positive rate", ylabel="True positive rate", aspect="equal")
    _legend(ax, loc="lower right")
    return ax


def calibration_curve(
    y_true: Any,
    y_prob: Any,
    *,
    bins: int = 10,
    sample_weight: Any = None,
    labels: Any = None,
    name: str | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Observed frequency against predicted probability, in `bins` groups of about equal weight.

    `name` tells models apart in the legend. The other parameters are as in `metrics.log_loss`.
    """
    if not isinstance(bins, int | np.integer) or bins < 1:
        raise ValueError(f"bins must be a positive integer, got {bins!r}.")
    y_true, predictions, weights = in_memory(y_true=y_true, y_prob=y_prob, sample_weight=sample_weight)
    truth, scores = match_scores(y_true, predictions, weights, labels, "y_prob")
    check_probabilities(scores, "y_prob")
    sides = _one_against_rest(truth, scores, name)
    ax = _axes(ax)
    for title, is_positive, probabilities, weights in sides:
        weights = np.ones(len(probabilities)) if weights is None else weights
        _, ranks = np.unique(probabilities, return_inverse=True)  # tied rows share a bin
        mass = np.bincount(ranks, weights)
        groups = np.minimum((np.cumsum(mass) - mass / 2) / mass.sum() * bins, bins - 1).astype(int)[ranks]
        total = np.bincount(groups, weights)
        predicted = np.bincount(groups, weights * probabilities)
        observed = np.bincount(groups, weights * is_positive)
        used = total > 0
        ax.plot(predicted[used] / total[used], observed[used] / total[used], "o-", label=title)
    top = min(1.0, 1.05 * max(ax.dataLim.x1, ax.dataLim.y1))
    ax.plot([0, top], [0, top], **_GUIDE)
    ax.set(xlabel="Predicted probability", ylabel="Observed frequency", aspect="equal")
    if any(title for title, *_ in sides):
        _legend(ax, loc="upper left")
    return ax


def _one_against_rest(
    truth: Truth, scores: np.ndarray, name: str | None
) -> list[tuple[str, np.ndarray, np.ndarray, np.ndarray | None]]:
    """A title, the positive rows, their scores and the weights, for each curve."""
    if len(truth.classes) == 2:
        return [(name or "", truth.codes == 1, scores if scores.ndim == 1 else scores[:, 1], truth.weights)]
    titles = [f"{name} ({label})" for label in truth.classes.tolist()] if name else map(str, truth.classes)
    return [(title, truth.codes == k, scores[:, k], truth.weights) for k, title in enumerate(titles)]


def coefficient_path(path: Any, *, ax: "Axes | None" = None) -> "Axes":
    """Coefficients against C, from `regularization_path`. Draws the 500 largest and names the top 10."""
    _require(path, "coefs", "the result of `regularization_path`")
    rising = np.argsort(path.Cs)
    Cs, coefs = np.take(path.Cs, rising), sp.csc_array(path.coefs)
    sizes = abs(coefs).max(axis=0).toarray().ravel()
    largest = np.argsort(-sizes, kind="stable")[: min(_PATH_LINES, np.count_nonzero(sizes))]
    lines = coefs[:, largest].toarray()[rising]
    ax = _axes(ax)
    width = len(path.coef_names)
    for line, j in zip(lines.T[:_COLOURS], largest, strict=False):
        name = str(path.coef_names[j % width])
        ax.plot(Cs, line, label=name if width == len(sizes) else f"{name} ({path.classes[j // width]})")
    if len(largest) > _COLOURS:
        ax.plot(Cs, lines[:, _COLOURS:], color="0.75", linewidth=0.6, zorder=1)
    ax.axhline(0, **_GUIDE)
    ax.set(xscale="log", xlabel="C (weaker penalty →)", ylabel="Coefficient")
    if len(largest):
        _legend(ax, loc="upper left", bbox_to_anchor=(1, 1))
    return ax


def cv_curve(model: Any, *, ax: "Axes | None" = None) -> "Axes":
    """A fitted `LogisticRegressionCV`'s mean score against C, with a band of one standard error."""
    _require(model, "scores_", "a fitted LogisticRegressionCV")
    rising = np.argsort(model.Cs_)
    Cs, scores = np.take(model.Cs_, rising), np.take(model.scores_, rising, axis=-1)
    means = scores.mean(axis=0)
    errors = scores.std(axis=0) / np.sqrt(max(len(scores) - 1, 1))
    ax = _axes(ax)
    for ratio, mean, error in zip(model.l1_ratios_, means, errors, strict=True):
        (line,) = ax.plot(Cs, mean, "o-", markersize=3, label=f"l1_ratio = {ratio:g}")
        ax.fill_between(Cs, mean - error, mean + error, color=line.get_color(), alpha=0.2, linewidth=0)
    ax.axvline(model.C_, label=f"chosen C = {model.C_:.3g}", **_GUIDE)
    ax.set(xscale="log", xlabel="C (weaker penalty →)", ylabel="Held-out score (higher is better)")
    _legend(ax)
    return ax


def odds_ratios(summary: Any, *, level: float = 0.95, ax: "Axes | None" = None) -> "Axes":
    """Odds ratios and their `level` confidence intervals, from `model.summary`, without the intercept.

    Past 150 terms, the levels of wide factors are left out too.
    """
    from matplotlib.ticker import LogFormatter

    _require(summary, "odds_ratio", "the result of `model.summary`")
    is_drawn = np.ones(len(summary.names), bool)
    is_drawn[0] = summary.names[0].strip("()") != "intercept"
    if len(is_drawn) > _MOST_TERMS:
        for _, start, stop in summary.wide_factors:
            is_drawn[start:stop] = False
    names = [str(name) for name in compress(summary.names, is_drawn)]
    ratios = np.atleast_2d(summary.odds_ratio)[:, is_drawn]
    limits = np.exp(np.reshape(summary.conf_int(level), (len(ratios), -1, 2))[:, is_drawn])
    ax = _axes(ax, height=min(1.2 + 0.12 * (ratios.size + len(names)), 40))
    for k, (ratio, (low, high)) in enumerate(zip(ratios, limits.transpose(0, 2, 1), strict=True)):
        rows = np.arange(len(names)) + 0.7 * ((k + 0.5) / len(ratios) - 0.5)
        label = str(summary.classes[k + 1]) if len(ratios) > 1 else None
        (dots,) = ax.plot(np.where(np.isnan(low), np.nan, ratio), rows, "o", markersize=4, label=label)
        ax.hlines(rows, low, high, color=dots.get_color())
    for row in np.flatnonzero(np.isnan(limits).all(axis=(0, 2))):
        names[row] += " (not estimable)"
    ax.axvline(1, **_GUIDE)
    ax.set_yticks(range(len(names)), names, parse_math=False)
    ax.set(xscale="log", xlabel=f"Odds ratio, with {100 * level:g}% interval", ylim=(len(names) - 0.5, -0.5))

    class Plain(LogFormatter):
        """0.5 rather than 5e-01, at the ticks that matplotlib would label."""

        def __call__(self, x: float, pos: int | None = None) -> str:
            return super().__call__(x, pos) and f"{x:g}"

    ax.xaxis.set_major_formatter(Plain())
    ax.xaxis.set_minor_formatter(Plain(minor_thresholds=(2, 0.4)))
    if len(ratios) > 1:
        _legend(ax, loc="upper left", bbox_to_anchor=(1, 1))
    return ax


def loss_history(
    model: Any, *, x: str = "passes", name: str | None = None, ax: "Axes | None" = None
) -> "Axes":
    """The objective during a fit, against `x`: "passes" over the data, "seconds" or "iteration"."""
    _require(model, "history_", "a fitted model")
    objective = model.history_["objective"]
    if not len(objective):
        raise ValueError("This model has no history: `fit` records one, but `partial_fit` does not.")
    steps = {"iteration": np.arange(len(objective))} | dict(model.history_)
    titles = {"passes": "Passes over the data", "seconds": "Seconds", "iteration": "Iteration"}
    if x not in titles:
        raise ValueError(f"x must be one of {list(titles)}, got {x!r}.")
    ax = _axes(ax)
    ax.plot(steps[x], objective, "o-", markersize=3, label=name)
    ax.set(xlabel=titles[x], ylabel="Objective")
    if name:
        _legend(ax)
    return ax


def decision_boundary(model: Any, X: Any, y: Any = None, *, ax: "Axes | None" = None) -> "Axes":
    """The regions in which a model of two numeric features predicts each class, over the range of X.

    Colours fade where the model is unsure. Up to 5,000 rows of X are drawn, coloured by `y` if it is given.
    """
    from matplotlib.colors import to_rgba_array

    table = read(X)
    if len(table.names) != 2 or set(table.kinds([0, 1])) != {Kind.NUMBER}:
        raise ValueError(
            f"X must have two numeric columns for a decision boundary; it has {len(table.names)}."
        )
    points, names = table.numbers([0, 1]), names_of(table)
    truth = None if y is None else read_truth(y, X, None, "X").among(np.asarray(model.classes_))
    low, high = np.nanmin(points, axis=0), np.nanmax(points, axis=0)
    margin = np.where(high > low, 0.05 * (high - low), 1)
    across, up = np.linspace(low - margin, high + margin, _GRID_STEPS).T
    grid = np.stack(np.meshgrid(across, up), axis=-1).reshape(-1, 2)
    probabilities = model.predict_proba(_like(X, grid, table.names)).reshape(_GRID_STEPS, _GRID_STEPS, -1)
    n_classes = probabilities.shape[-1]
    colours = to_rgba_array([f"C{k}" for k in range(n_classes)])
    image = colours[probabilities.argmax(axis=-1)]
    image[..., 3] = 0.35 * (probabilities.max(axis=-1) - 1 / n_classes).clip(0) / (1 - 1 / n_classes)
    ax = _axes(ax)
    ax.imshow(image, extent=(across[0], across[-1], up[0], up[-1]), origin="lower", aspect="auto")
    for k in range(n_classes - 1):
        lead = probabilities[..., k] - np.delete(probabilities, k, axis=-1).max(axis=-1)
        if lead.min() < 0 < lead.max():
            ax.contour(across, up, lead, levels=[0], colors="black", linewidths=1)
    shown = np.random.default_rng(0).choice(len(points), min(len(points), _POINTS), replace=False)
    if truth is None:
        ax.scatter(points[shown, 0], points[shown, 1], s=10, color="0.3", linewidths=0)
    else:
        ax.scatter(points[shown, 0], points[shown, 1], s=10, c=colours[truth.codes[shown]], linewidths=0)
        for label, colour in zip(truth.classes, colours, strict=True):
            ax.plot([], [], "o", color=colour, label=str(label))
        _legend(ax, loc="upper left", bbox_to_anchor=(1, 1))
    for axis, name in zip((ax.xaxis, ax.yaxis), names, strict=True):
        axis.set_label_text(name if isinstance(name, str) else f"x{name}", parse_math=False)
    return ax


def _like(X: Any, grid: np.ndarray, names: list[Any]) -> Any:
    """The grid as the same kind of table as X, so that the model matches its columns by name."""
    if not isinstance(names[0], str):  # only pandas has such labels, and narwhals cannot set them
        return type(X)(grid, columns=names) if is_frame(X) else grid
    import narwhals as nw

    return nw.from_numpy(grid, schema=names, backend=nw.get_native_namespace(X)).to_native()

"""Plots by which to judge a model's predictions."""

from typing import TYPE_CHECKING, Any

import numpy as np

from fastlogreg import metrics
from fastlogreg.frames.columns import names_of
from fastlogreg.frames.readers.base_table import Kind
from fastlogreg.frames.readers.tables import read
from fastlogreg.inputs.containers import is_frame
from fastlogreg.inputs.predictions import Truth, check_probabilities, match_scores, ranking_scores, read_truth
from fastlogreg.out_of_core.sources import in_memory
from fastlogreg.plot.canvas import GUIDE, add_legend, axes_or_new

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Past these sizes a picture gains nothing but drawing time.
_ANNOTATED_CLASSES = 15
_NAMED_CLASSES = 50
_POINTS = 5000
_GRID_STEPS = 256  # the most for which the grid is small data, and compiles nothing
# An interval of this many standard errors has a level of 95%.
_REACH = 1.959964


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
    ax = axes_or_new(ax)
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
    ax = axes_or_new(ax)
    for title, false_rate, true_rate, _ in curves:
        area = f"AUC {np.trapezoid(true_rate, false_rate):.3f}"
        ax.plot(false_rate, true_rate, label=f"{title}: {area}" if title else area)
    ax.plot([0, 1], [0, 1], **GUIDE)
    ax.set(xlabel="False positive rate", ylabel="True positive rate", aspect="equal")
    add_legend(ax, loc="lower right")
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

    Each has a Wilson interval, for which weighted rows count as (Σw)² / Σw².
    `name` tells models apart in the legend. The other parameters are as in `metrics.log_loss`.
    """
    if not isinstance(bins, int | np.integer) or bins < 1:
        raise ValueError(f"bins must be a positive integer, got {bins!r}.")
    y_true, predictions, weights = in_memory(y_true=y_true, y_prob=y_prob, sample_weight=sample_weight)
    truth, scores = match_scores(y_true, predictions, weights, labels, "y_prob")
    check_probabilities(scores, "y_prob")
    sides = _one_against_rest(truth, scores, name)
    ax = axes_or_new(ax)
    for title, is_positive, probabilities, weights in sides:
        weights = np.ones(len(probabilities)) if weights is None else weights
        _, ranks = np.unique(probabilities, return_inverse=True)  # tied rows share a bin
        mass = np.bincount(ranks, weights)
        groups = np.minimum((np.cumsum(mass) - mass / 2) / mass.sum() * bins, bins - 1).astype(int)[ranks]
        total = np.bincount(groups, weights)
        predicted = np.bincount(groups, weights * probabilities)
        observed = np.bincount(groups, weights * is_positive)
        used = total > 0
        centres, frequencies = predicted[used] / total[used], observed[used] / total[used]
        (line,) = ax.plot(centres, frequencies, "o-", markersize=4, label=title)
        effective_rows = total[used] ** 2 / np.bincount(groups, weights**2)[used]
        ax.vlines(
            centres, *_wilson_interval(frequencies, effective_rows), color=line.get_color(), linewidth=1
        )
    top = min(1.0, 1.05 * max(ax.dataLim.x1, ax.dataLim.y1))
    ax.plot([0, top], [0, top], **GUIDE)
    ax.set(xlabel="Predicted probability", ylabel="Observed frequency, with 95% interval", aspect="equal")
    if any(title for title, *_ in sides):
        add_legend(ax, loc="upper left")
    return ax


def _wilson_interval(frequency: np.ndarray, n_rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the lower and upper ends of the 95% score interval for a binomial probability."""
    pseudo = _REACH**2 / n_rows
    reach = np.sqrt(pseudo * np.maximum(frequency * (1 - frequency), 0) + pseudo**2 / 4)
    return (frequency + pseudo / 2 - reach) / (1 + pseudo), (frequency + pseudo / 2 + reach) / (1 + pseudo)


def _one_against_rest(
    truth: Truth, scores: np.ndarray, name: str | None
) -> list[tuple[str, np.ndarray, np.ndarray, np.ndarray | None]]:
    """A title, the positive rows, their scores and the weights, for each curve."""
    if len(truth.classes) == 2:
        return [(name or "", truth.codes == 1, scores if scores.ndim == 1 else scores[:, 1], truth.weights)]
    titles = [f"{name} ({label})" for label in truth.classes.tolist()] if name else map(str, truth.classes)
    return [(title, truth.codes == k, scores[:, k], truth.weights) for k, title in enumerate(titles)]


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
    ax = axes_or_new(ax)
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
        add_legend(ax, loc="upper left", bbox_to_anchor=(1, 1))
    for axis, name in zip((ax.xaxis, ax.yaxis), names, strict=True):
        axis.set_label_text(name if isinstance(name, str) else f"x{name}", parse_math=False)
    return ax


def _like(X: Any, grid: np.ndarray, names: list[Any]) -> Any:
    """The grid as the same kind of table as X, so that the model matches its columns by name."""
    if not isinstance(names[0], str):  # only pandas has such labels, and narwhals cannot set them
        return type(X)(grid, columns=names) if is_frame(X) else grid
    import narwhals as nw

    return nw.from_numpy(grid, schema=names, backend=nw.get_native_namespace(X)).to_native()

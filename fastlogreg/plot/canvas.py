"""What all the plots share."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.axes import Axes

GUIDE: dict[str, Any] = {"color": "0.5", "linestyle": "--", "linewidth": 1}


def axes_or_new(ax: "Axes | None", height: float | None = None) -> "Axes":
    if ax is not None:
        return ax
    import matplotlib.pyplot as plt

    width, usual_height = plt.rcParams["figure.figsize"]
    return plt.subplots(figsize=(width, height or usual_height), layout="constrained")[1]


def require_attribute(source: Any, attribute: str, expected: str) -> None:
    if not hasattr(source, attribute):
        raise ValueError(f"This plot needs {expected}, but this {type(source).__name__} has no {attribute}.")


def add_legend(ax: "Axes", **options: Any) -> None:
    """A legend whose names are shown as they are, even with "$" or a leading "_"."""
    handles = [line for line in ax.lines if not str(line.get_label()).startswith("_child")]
    legend = ax.legend(handles, ["name"] * len(handles), fontsize="small", **options)
    for text, handle in zip(legend.get_texts(), handles, strict=True):
        text.set(text=handle.get_label(), parse_math=False)

"""Noticing pandas arguments whose indexes disagree."""

import sys
from typing import Any

from fastlogreg.messages import warn

# Two indexes of different rows almost always show it within this many labels.
_LABELS_COMPARED = 64


def warn_if_misaligned(X: Any, **per_row: Any) -> None:
    """Warn if a pandas argument has X's index in another order, since a fit pairs rows by position."""
    if not (pandas := sys.modules.get("pandas")) or not isinstance(X, pandas.DataFrame):
        return
    for name, values in per_row.items():
        if not isinstance(values, pandas.Series | pandas.DataFrame) or len(values) != len(X):
            continue
        x_index = X.index
        index = values.index
        if x_index.equals(index) or not all(label in x_index for label in index[:_LABELS_COMPARED]):
            continue
        if index.is_unique and index.isin(x_index).all():
            warn(
                f"{name} has the index of X in another order, but rows are paired by position. Pass "
                f"`{name}.loc[X.index]` to pair them by index, or `{name}.to_numpy()` if they are in order."
            )

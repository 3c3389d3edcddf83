"""The argument `by`: a column of X or an array, whose values are matched to the models' keys."""

from datetime import date
from typing import Any

import numpy as np

from fastlogreg.frames.readers.tables import read
from fastlogreg.inputs.arrays import check_length
from fastlogreg.inputs.containers import is_frame, is_records
from fastlogreg.inputs.labels import encode_labels
from fastlogreg.messages import RowError, listing


def split_off_column(X: Any, by: Any) -> tuple[Any, Any]:
    """If `by` names a column of X, return the other columns and that one. Otherwise change nothing."""
    if not isinstance(by, str):
        return X, by
    if not is_frame(X) or by not in (table := read(X)).names:
        raise ValueError(
            f"by is {by!r}, which is no column of X. Pass a column's name, or a group for each row."
        )
    if is_records(X):
        rows = X if isinstance(X, list | tuple) else [X]
        others = [{name: value for name, value in row.items() if name != by} for row in rows]
        return others, np.fromiter((row.get(by) for row in rows), object)
    import narwhals as nw

    frame = nw.from_native(table.native, eager_only=True)
    return frame.drop(by).to_native(), frame[by].to_native()


def model_of_each_row(by: Any, n_rows: int, positions: dict[Any, int]) -> np.ndarray:
    """Return the position of each row's key. A group that has no model is refused."""
    groups, codes = encode_labels(by, "by")
    check_length(codes, n_rows, "by")
    found = np.array([positions.get(key, -1) for key in map(plain_key, groups)], np.intp)
    if (is_unseen := found < 0).any():
        unseen = listing(groups[is_unseen].tolist())
        raise RowError(
            f"by holds groups that have no model: {unseen}. The first is at row ", is_unseen[codes].argmax()
        )
    return found[codes]


def plain_key(key: Any) -> Any:
    """Return a key in a form that equals the same value from any library, or a time in any unit."""
    if isinstance(key, date) and getattr(key, "tzinfo", None) is None:
        key = key.to_datetime64() if hasattr(key, "to_datetime64") else np.datetime64(key)
    if isinstance(key, np.datetime64):
        return "time", str(np.datetime_as_string(key, "auto"))
    return key.item() if isinstance(key, np.generic) else key

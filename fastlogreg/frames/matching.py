"""Finding columns: the training columns in a later table, and those that a parameter names."""

import re
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any

from fastlogreg.frames.columns import Name, check_distinct, labels_of
from fastlogreg.frames.readers.base_table import Table
from fastlogreg.messages import listing, warn

_NUMPY_SCALAR = re.compile(r"np\.\w+\((.*)\)")


def positions_by_key(names: Sequence[Name], keys: Iterable[Any]) -> dict[Any, int]:
    """Return the position of the column that each valid key of a parameter stands for.

    Integer keys are positions, unless one of them is a column's label. Then they are all labels.
    """
    by_name = {name: j for j, name in enumerate(names)}
    if any(isinstance(key, Integral | float) and key in by_name for key in keys):
        return by_name
    return by_name | {j: j for j in range(len(names))}


def columns_named(parameter: str, keys: list[Any], names: list[Name]) -> list[Name]:
    """Return the column that each key of a parameter stands for, or raise ValueError."""
    if not keys:
        return []
    positions = positions_by_key(names, keys)
    if absent := [key for key in keys if key not in positions]:
        raise ValueError(f"{parameter} names {listing(absent)}, but X has the columns {listing(names)}.")
    return [names[positions[key]] for key in keys]


def training_positions(table: Table, names: list[Name], training_labels: Sequence[str]) -> list[int]:
    """Return the position in the table of each training column. `training_labels` are from `labels_of`."""
    was_named = isinstance(names[0], str)
    if was_named and table.names == names:
        return list(range(len(names)))
    if was_named and any(isinstance(name, str) for name in table.names):
        return _match_by_name(table.names, names)
    if training_labels and (labels := labels_of(table)):
        return _match_by_label(labels, list(training_labels))
    positions = _match_by_position(len(table.names), len(names))
    if was_named or table.is_named:
        warn_of_names("Encoder", was_named)
    return positions


def warn_of_names(estimator: str, was_named: bool) -> None:
    """Warn, in scikit-learn's words, that the columns had names only in training or have them only now."""
    has = "does not have valid" if was_named else "has"
    had = "with" if was_named else "without"
    warn(
        f"X {has} feature names, but {estimator} was fitted {had} feature names. "
        "Its columns are taken in order."
    )


def _match_by_name(found: Sequence[Any], wanted: Sequence[Name]) -> list[int]:
    positions = {name: j for j, name in enumerate(found)}
    if len(positions) < len(found):
        check_distinct(found)
    if absent := [name for name in wanted if name not in positions]:
        raise ValueError(f"X lacks the training column(s) {listing(absent)}.")
    return [positions[name] for name in wanted]


def _match_by_position(n_found: int, n_wanted: int) -> list[int]:
    if n_found != n_wanted:
        raise ValueError(f"X has {n_found} features, but Encoder is expecting {n_wanted} features as input.")
    return list(range(n_wanted))


def _match_by_label(found: list[str], wanted: list[str]) -> list[int]:
    """Match the reprs of labels that are not strings, such as years or the codes from `get_dummies`."""
    if found == wanted:
        return list(range(len(wanted)))
    found = list(map(_without_number_type, found))
    wanted = list(map(_without_number_type, wanted))
    if found == wanted or (_are_positions(found) and _are_positions(wanted)):
        return _match_by_position(len(found), len(wanted))
    positions = {label: j for j, label in enumerate(found)}
    if len(positions) == len(found) and len(positions.keys() & wanted) == len(wanted):
        return [positions[label] for label in wanted]
    fault = "X or the training table repeats a column label"
    if absent := [label for label in wanted if label not in positions]:
        fault = f"X lacks the training column(s) {listing(absent, str)}"  # these are reprs already
    if not _are_positions(found) or len(found) != len(wanted):
        raise ValueError(f"{fault}. To ignore the labels and take the columns in order, pass `X.to_numpy()`.")
    warn(f"{fault}. Its columns are taken in order.")
    return list(range(len(wanted)))


def _without_number_type(label: str) -> str:
    """Return a label's repr in a form that is the same for 3, 3.0 and np.int64(3)."""
    scalar = _NUMPY_SCALAR.fullmatch(label)
    return (scalar[1] if scalar else label).removesuffix(".0")


def _are_positions(labels: list[str]) -> bool:
    """Return whether the labels are 0, 1, 2…, which pandas gives to a frame that is made from an array."""
    return all(label == str(j) for j, label in enumerate(labels))

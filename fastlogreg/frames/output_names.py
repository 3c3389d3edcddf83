"""A distinct name for each of the encoder's output columns."""

from collections import Counter
from collections.abc import Mapping, Sequence
from enum import Enum
from typing import NamedTuple

from fastlogreg.frames.columns import Level, Name


class Role(Enum):
    """Marks an output column that stands for no single level."""

    VALUE = "value"  # a numeric column itself
    RARE = "rare"  # the pooled rare levels


class Knot(NamedTuple):
    """Marks one function of a spline."""

    number: int


# An output column: its input column, and what it stands for. None stands for missing values.
OutputKey = tuple[Name, Level | Role | Knot]

_MISSING = "<missing>"
_RARE = "<rare>"


def output_names(keys: Sequence[OutputKey], prefixes: Mapping[Name, str]) -> list[str]:
    """Return a name for each output, given the name of each input column.

    Text is quoted where its name would clash, as in `code=1` and `code='1'`. A name that still clashes is
    numbered, as in `a=1#2`. Only a numeric column itself has the name of an input column.
    """
    names = [_name(prefixes[column], level) for column, level in keys]
    value = Role.VALUE  # which is slow to look up
    numeric = {column for column, level in keys if level is value}
    in_use = names + [prefix for column, prefix in prefixes.items() if column not in numeric]
    if len(set(in_use)) == len(in_use):
        return names
    counts = Counter(in_use)
    taken = set(prefixes.values())
    for j, (column, level) in enumerate(keys):
        if level is Role.VALUE:
            continue
        if isinstance(level, str) and counts[names[j]] > 1:
            names[j] = f"{prefixes[column]}={level!r}"
        stem = names[j]
        number = 1
        while names[j] in taken:
            number += 1
            names[j] = f"{stem}#{number}"
        taken.add(names[j])
    return names


def _name(prefix: str, level: Level | Role | Knot) -> str:
    if isinstance(level, Knot):
        return f"spline({prefix})[{level.number}]"
    if isinstance(level, str):
        return f"{prefix}={level!r}" if level in (_MISSING, _RARE) else f"{prefix}={level}"
    if level is Role.VALUE:
        return prefix
    if level is Role.RARE:
        return f"{prefix}={_RARE}"
    return f"{prefix}={_MISSING if level is None else level}"

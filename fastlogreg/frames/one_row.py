"""Scores a row of Python values directly, which is quicker than reading a table of it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastlogreg.design.encoded_table import REFERENCE
from fastlogreg.frames.columns import Level, Name, as_level
from fastlogreg.frames.features import UNSEEN, Categorical, Numeric
from fastlogreg.frames.layout import Layout, Unseen

_NUMBER_TYPES = frozenset({float, int, bool, *(np.dtype(code).type for code in "?bBhHiIlLqQefd")})
_LEVEL_TYPES = _NUMBER_TYPES | {str, type(None)}


def row_margins(layout: Layout, row: Sequence[Any], coef: np.ndarray, unseen: Unseen) -> np.ndarray | None:
    """Return the margins of one row of Python values, and add its unseen levels to `unseen`.

    Return None if a value is invalid or of an unusual type, so that the caller falls back to `code`.
    """
    if layout.has_terms:
        return None
    outputs = []
    values = []
    averaged = []
    for feature, start, value in zip(layout.features, layout.starts, row, strict=True):
        if isinstance(feature, Numeric):
            if value is not None and type(value) not in _NUMBER_TYPES:
                return None
            if value is None or not math.isfinite(value):
                if feature.fill is None or (value is not None and math.isinf(value)):
                    return None
                value = feature.fill
                if feature.flagged:
                    outputs.append(start + 1)
                    values.append(1.0)
                else:
                    _add_unseen(unseen, feature.name, None)
            outputs.append(start)
            values.append(float(value))
            continue
        if type(value) not in _LEVEL_TYPES or not isinstance(feature, Categorical):
            return None
        level = value if type(value) is str else as_level(value)
        if (code := feature.code_of.get(level, UNSEEN)) == UNSEEN:
            _add_unseen(unseen, feature.name, level)
            averaged.append(np.einsum("kj,j->k", coef[:, start : start + feature.width], feature.average))
        elif code != REFERENCE:
            outputs.append(start + code)
            values.append(1.0)
    margins = coef.take(outputs, axis=1).dot(values)
    return sum(averaged, margins) if averaged else margins


def _add_unseen(unseen: Unseen, name: Name, level: Level) -> None:
    """Count one more row that has an unseen level."""
    count, levels = unseen.get(name, (0, []))
    unseen[name] = count + 1, levels if level in levels else [*levels, level]

"""The lines of the table of odds ratios: one for each coefficient but the intercept, and each reference."""

from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from fastlogreg.frames.curves import Spline, number_labels
from fastlogreg.frames.features import Categorical, Numeric
from fastlogreg.frames.interactions import Interaction
from fastlogreg.frames.layout import Layout
from fastlogreg.messages import listing


class Line(NamedTuple):
    name: str
    term: str
    position: int | None  # of its coefficient among the features; None for a reference
    unit: float = np.nan  # the change of a number that the odds ratio is for
    others: range | None = None  # for a reference level, the positions of its column's other levels


def checked_units(per: Any, layout: Layout, term_names: list[str]) -> dict[Any, float]:
    """Return the unit of each plain numeric column, by the name that its feature has."""
    if not isinstance(per, Mapping | None):
        raise ValueError(
            f"per must be a dict from a numeric column to its unit, such as {{'age': 10}}. Got {per!r}."
        )
    columns = {
        name: f.name for name, f in zip(term_names, layout.features, strict=False) if isinstance(f, Numeric)
    }
    units = dict.fromkeys(columns.values(), 1.0)
    for name, unit in (per or {}).items():
        if name not in columns:
            raise ValueError(
                f"per names {name!r}, but the plain numeric columns are [{listing(list(columns))}]."
            )
        if not (isinstance(unit, Real) and 0 < abs(float(unit)) < np.inf):
            raise ValueError(f"per must give {name!r} a finite number other than 0, but has {unit!r}.")
        units[columns[name]] = float(unit)
    return units


def lines_of(layout: Layout, term_names: list[str], per: Any) -> Iterator[Line]:
    units = checked_units(per, layout, term_names)
    names = layout.output_names
    reference_names = iter(names[layout.width :])
    for term, title, start in zip(layout.terms, term_names, layout.starts, strict=True):
        positions = range(start, start + term.width)
        own = [Line(names[j], title, j) for j in positions]
        if isinstance(term, Numeric):
            own[0] = own[0]._replace(unit=units[term.name])
        elif isinstance(term, Interaction):
            factors = [units[member.name] for member in term.members if isinstance(member, Numeric)]
            own = [line._replace(unit=float(np.prod(factors))) for line in own] if factors else own
        elif isinstance(term, Spline):  # whose coefficients compare each knot with the first
            first, *others = (f"{title}={label}" for label in number_labels(term.knots))
            own[: len(others)] = (Line(name, title, j) for name, j in zip(others, positions, strict=False))
            yield Line(first, title, None)
        elif isinstance(term, Categorical) and term.reference:
            yield Line(next(reference_names), title, None, others=positions)
        yield from own

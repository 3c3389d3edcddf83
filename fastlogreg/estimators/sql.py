"""A fitted model as one SQL expression over the raw columns, in standard SQL.

Names and levels are always quoted, so they stay text. Numbers are written as floats, with all their digits.
"""

from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from fastlogreg.frames.curves import Binned, Spline, in_float32
from fastlogreg.frames.features import UNSEEN, Categorical, Numeric
from fastlogreg.frames.interactions import Feature, Interaction, member_width, unseen_encoding
from fastlogreg.frames.layout import Layout

# A longer sum is split in halves, since databases limit the depth of an expression.
LONGEST_SUM = 50


def quoted(text: str, mark: str) -> str:
    if "\0" in text:
        raise ValueError(f"{text!r} holds a NUL character, which SQL cannot express.")
    return mark + text.replace(mark, 2 * mark) + mark


def identifier(name: str) -> str:
    return quoted(name, '"')


def number(value: Any) -> str:
    """The exponent keeps databases from reading it as a decimal, whose products can overflow."""
    text = repr(float(value))
    text = text if "e" in text else f"{text}e0"
    return f"({text})" if text.startswith("-") else text


def literal(level: Any) -> str:
    if isinstance(level, str):
        return quoted(level, "'")
    if isinstance(level, bool):
        return "TRUE" if level else "FALSE"
    return format(level, "f") if isinstance(level, Decimal) else repr(level)


def added(parts: Sequence[str]) -> str:
    if len(parts) > LONGEST_SUM:
        return added([added(parts[: len(parts) // 2]), added(parts[len(parts) // 2 :])])
    return "(" + "\n + ".join(parts or ["0"]) + ")"


def case(branches: Sequence[tuple[str, str]], otherwise: str, subject: str = "") -> str:
    listed = " ".join(f"WHEN {condition} THEN {value}" for condition, value in branches)
    opening = f"CASE {subject}" if subject else "CASE"
    return f"{opening} {listed} ELSE {otherwise} END" if branches else otherwise


def at_most(value: str, edge: float) -> str:
    """Return the condition that a value is in the bin with this upper edge, or in a lower one."""
    or_rounded = f" OR {value} = {number(in_float32(edge))}" if in_float32(edge) > edge else ""
    return f"{value} <= {number(edge)}{or_rounded}"


class Writer:
    def __init__(self, layout: Layout, names: Sequence[str]) -> None:
        """`names` are those of the input columns in the database."""
        self.layout = layout
        self.columns = {key: identifier(name) for key, name in zip(layout.names, names, strict=True)}

    def probability(self, coef: np.ndarray, intercept: np.ndarray, offset: list[str]) -> str:
        """Return 1 / (1 + Σₖ exp(zₖ)), where zₖ is another class's margin less the wanted one's.

        `coef` and `intercept` have a row for each zₖ. `offset` holds any SQL that is added to it.
        """
        odds = []
        for own, constant in zip(coef, intercept, strict=True):
            parts = [number(constant), *self.terms(own), *offset]
            odds.append(f"EXP{added(parts)}")
        return f"1e0 / {added(['1e0', *odds])}"

    def terms(self, coef: np.ndarray) -> list[str]:
        parts = []
        for term, start in zip(self.layout.terms, self.layout.starts, strict=True):
            own = coef[start : start + term.width]
            if not own.any():
                continue
            if isinstance(term, Interaction):
                parts.append(self.product(term.members, own.reshape(term.shape), is_interaction=True))
                continue
            parts.append(self.product([term], own[: member_width(term)], is_interaction=False))
            if not isinstance(term, Categorical) and term.flagged:
                parts.append(case([(f"{self.or_null(term)} IS NULL", number(own[-1]))], "0"))
        return parts

    def product(self, members: Sequence[Feature], coef: np.ndarray, is_interaction: bool) -> str:
        """Return the members' product with `coef`, which has an axis for each."""
        if not members:
            return number(coef)
        first, *others = members

        def rest(own: np.ndarray) -> str:
            return self.product(others, own, is_interaction)

        if isinstance(first, Numeric):
            return f"{self.filled(first)} * {rest(coef[0])}"
        if isinstance(first, Spline):
            if not others:
                return self.spline(first, coef)
            return added(
                [
                    f"{self.spline(first, unit)} * {rest(own)}"
                    for unit, own in zip(np.eye(len(coef)), coef, strict=True)
                ]
            )
        unseen = rest(np.tensordot(unseen_encoding(first) if is_interaction else first.average, coef, 1))

        def of_level(level: Any) -> str:
            code = first.code_of.get(level, UNSEEN)
            if code == UNSEEN:
                return unseen
            return rest(coef[code]) if code >= 0 else "0"

        return self.category(first, of_level, unseen)

    def category(self, feature: Categorical, of_level: Any, unseen: str) -> str:
        if isinstance(feature, Binned):
            value = self.or_null(feature)
            below = [
                (at_most(value, edge), of_level(label))
                for edge, label in zip(feature.edges, feature.labels, strict=False)
            ]
            return case([(f"{value} IS NULL", of_level(None)), *below], of_level(feature.labels[-1]))
        column = self.columns[feature.name]
        by_code: dict[int, list[Any]] = {}  # pooled rare levels share a code, and so a branch
        for level, code in feature.code_of.items():
            if level is not None:
                by_code.setdefault(code, []).append(level)
        single = [
            (literal(levels[0]), of_level(levels[0])) for levels in by_code.values() if len(levels) == 1
        ]
        pooled = [
            (f"{column} IN ({', '.join(map(literal, levels))})", of_level(levels[0]))
            for levels in by_code.values()
            if len(levels) > 1
        ]
        return case([(f"{column} IS NULL", of_level(None)), *pooled], case(single, unseen, column))

    def spline(self, feature: Spline, coef: np.ndarray) -> str:
        value = self.filled(feature)
        origins, polynomials = feature.pieces
        pieces = []
        for origin, powers in zip(origins, (polynomials @ coef).T, strict=True):
            distance = f"({value} - {number(origin)})"
            highest, *lower = powers if powers[:2].any() else powers[2:]
            piece = number(highest)
            for factor in lower:  # Horner's rule
                piece = f"({piece} * {distance} + {number(factor)})"
            pieces.append(piece)
        below = [
            (f"{value} < {number(knot)}", piece) for knot, piece in zip(feature.knots, pieces, strict=False)
        ]
        return case(below, pieces[-1])

    def as_float(self, feature: Feature) -> str:
        return f"CAST({self.columns[feature.name]} AS DOUBLE PRECISION)"

    def or_null(self, feature: Feature) -> str:
        """Databases that have NaN sort it above every number, so this turns it into NULL."""
        value = self.as_float(feature)
        return f"CASE WHEN {value} < 1e308 THEN {value} END"

    def filled(self, feature: Numeric | Spline) -> str:
        return (
            self.as_float(feature)
            if feature.fill is None
            else f"COALESCE({self.or_null(feature)}, {number(feature.fill)})"
        )

"""Signs that a column's levels are not the categories that the user meant."""

import re
from collections.abc import Sequence

from fastlogreg.frames.columns import Level, Name
from fastlogreg.frames.statistics import LevelCounts
from fastlogreg.inputs.labels import plain_spelling
from fastlogreg.messages import warn

# Fewer rows than this are too few to call a column an identifier.
_MIN_IDENTIFIER_ROWS = 30
# A stream's first batch is only a sample, in which any factor of many levels has few repeats.
_MIN_IDENTIFIER_ROWS_IN_STREAM = 5000
# "Nearly all": leaves room for a few repeats, or for some notes among numbers.
_NEARLY_ALL = 0.9
# Patterns are tried on about this many of a column's levels, which keeps the checks cheap.
_LEVELS_INSPECTED = 200
# A few amounts ("36 months", "60 months") are categories, and so are those of many units (seats "12A"-"12F").
_MIN_AMOUNTS = 10
_MAX_UNITS = 3
# What files write for a missing value. However often it occurs, it is no sign of a category.
_PLACEHOLDERS = {"", "?", "-", "--", ".", "na", "n/a", "#n/a", "nan", "null", "none", "missing", "unknown"}

_DIGIT = re.compile(r"\d")
_DATE = re.compile(r"(\d{4}[-/]\d\d?[-/]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d)([T ].*)?")
_MAGNITUDE = r"\d[\d,]*(?:\.\d*)?|[.,]\d+|\d{1,3}(?:[.'’\s]\d{3})+(?:[.,]\d+)?"  # 1,234.5 or ,5 or 1.234,5
_NUMBER = re.compile(rf"[-+−]?(?:[$€£]\s?)?(?:{_MAGNITUDE})(?:[eE][-+]?\d+)?(?:\s?[%$€£])?")
_AMOUNT = re.compile(rf"{_NUMBER.pattern}\s?(?P<unit>(?:°|[^\W\d])[\w/]{{0,9}}\.?)")
_TOP_GROUP = re.compile(r"\d+\+")  # the "3+" that makes categories of 0, 1 and 2


def warn_of_suspect_levels(name: Name, counts: LevelCounts, is_first_batch: bool) -> None:
    """Warn if the column's values are probably not categories, or if two levels are probably one."""
    confirm = f"or confirm this with `Encoder(categorical=[{name!r}])`."
    if counts.is_text and (reason := _why_not_categories(counts.rows, is_first_batch)):
        warn(f"Column {name!r} holds {reason}, and each becomes a level. Convert or drop it, {confirm}")
    elif pair := _lookalikes(counts.rows):
        warn(
            f"Column {name!r} has levels that differ only in case, spaces or type, such as {pair[0]!r} and "
            f"{pair[1]!r}, and each gets its own coefficient. Make them the same, {confirm}"
        )


def _why_not_categories(rows: dict[Level, int], is_first_batch: bool) -> str | None:
    """Return the reason why levels with these row counts are probably not categories, if there is one."""
    levels: list[Level] = [level for level in rows if level is not None]
    has_digits = _DIGIT.search("".join(map(str, levels)))  # which spares most columns the other patterns
    if has_digits and (reason := _why_quantities(levels, rows)):
        return reason
    n_rows = sum(rows.values()) - rows.get(None, 0)
    least_rows = _MIN_IDENTIFIER_ROWS_IN_STREAM if is_first_batch else _MIN_IDENTIFIER_ROWS
    if n_rows >= least_rows and len(levels) >= _NEARLY_ALL * n_rows:
        return f"strings that are nearly all distinct ({len(levels):,} in {n_rows:,} rows)"
    return None


def _why_quantities(levels: list[Level], rows: dict[Level, int]) -> str | None:
    """Return the reason why these levels are probably dates or numbers, if there is one."""
    sample = levels[:: 1 + len(levels) // _LEVELS_INSPECTED]
    dates = [level for level in sample if _DATE.fullmatch(_text(level))]
    if len(dates) >= _NEARLY_ALL * len(sample):
        return f"strings that look like dates, such as {dates[0]!r}"
    if numbers := _prevailing_numbers(sample, levels, rows):
        reason = f"values that look like numbers, such as {numbers[0]!r}"
        stray = next((level for level in levels if not _NUMBER.fullmatch(_text(level))), numbers[0])
        return reason if stray == numbers[0] else f"{reason}, with text such as {stray!r}"
    return None


def _prevailing_numbers(sample: list[Level], levels: list[Level], rows: dict[Level, int]) -> list[Level]:
    """Return some levels that look like numbers, if those make up nearly all the levels or the rows."""
    numbers, others = _split_numbers(sample)
    if len(numbers) >= _NEARLY_ALL * (len(numbers) + len(others)):
        return numbers
    n_rows = sum(rows.values()) - rows.get(None, 0)
    if len(sample) < len(levels):  # the rows are judged by the most frequent levels
        sample = sorted(levels, key=rows.__getitem__)[-_LEVELS_INSPECTED:]
        numbers, others = _split_numbers(sample)
    n_rows -= sum(rows[level] for level in set(sample).difference(numbers, others))  # the placeholders
    prevails = sum(rows[level] for level in numbers) >= _NEARLY_ALL * n_rows
    return numbers if prevails and not all(_TOP_GROUP.fullmatch(_text(level)) for level in others) else []


def _split_numbers(levels: Sequence[Level]) -> tuple[list[Level], list[Level]]:
    """Return the levels that look like numbers, perhaps with a unit, and the others but placeholders."""
    numbers = []
    others = []
    units = {}
    for level in levels:
        text = _text(level)
        if _NUMBER.fullmatch(text):
            numbers.append(level)
        elif amount := _AMOUNT.fullmatch(text):
            units[level] = amount["unit"].casefold()
        elif text.casefold() not in _PLACEHOLDERS:
            others.append(level)
    if len(numbers) + len(units) >= _MIN_AMOUNTS and len(set(units.values())) <= _MAX_UNITS:
        return [*numbers, *units], others
    return numbers, [*others, *units]


def _text(level: Level) -> str:
    return str(level).strip()


def _lookalikes(rows: dict[Level, int]) -> tuple[Level, Level] | None:
    """Return two levels that are written the same but for case and white space, if there are any."""
    if not any(isinstance(level, str) for level in rows):
        return None
    spellings = plain_spelling("\0".join(map(str, rows))).split("\0")  # far quicker than one at a time
    if len(set(spellings)) == len(spellings):
        return None
    first_spelling: dict[str, Level] = {}
    for level in rows:
        if level is not None:
            first = first_spelling.setdefault(plain_spelling(level), level)
            if first is not level:
                return first, level
    return None

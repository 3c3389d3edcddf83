"""What the user is told: warnings that point at their own line, and errors that point at a row."""

import sys
import warnings
from collections.abc import Callable, Container, Sequence
from types import FrameType
from typing import Any, Self

# scikit-learn wraps `transform` and `fit_transform`.
_INTERNAL_MODULES = ("fastlogreg.", "sklearn.utils._set_output")
_NAMES_IN_MESSAGE = 10


class RowError(ValueError):
    """Reports a fault in one row. The message is `before`, the number of the `row`, and `after`."""

    def __init__(self, before: str, row: int | Any, after: str = ".") -> None:
        super().__init__(f"{before}{row}{after}")
        self.before = before
        self.row = int(row)
        self.after = after

    def within(self, place: str, first_row: int) -> Self:
        """Return the same error for rows that are part of a larger data set, and start at `first_row`."""
        return type(self)(place + self.before, first_row + self.row, self.after)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.before, self.row, self.after)


def listing(names: Sequence[Any], show: Callable[[Any], str] = repr) -> str:
    """Format the first few names for a message."""
    more = len(names) - _NAMES_IN_MESSAGE
    return ", ".join(map(show, names[:_NAMES_IN_MESSAGE])) + (f" and {more} more" if more > 0 else "")


def unused_name(name: str, taken: Container[str]) -> str:
    """Return the name in as many brackets as it takes to differ from the user's names."""
    while name in taken:
        name = f"({name})"
    return name


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Issue a warning that is attributed to the first caller outside this package."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").startswith(_INTERNAL_MODULES):
        frame = frame.f_back
        level += 1
    warnings.warn(message, category, stacklevel=level)

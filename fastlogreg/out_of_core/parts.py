"""Data in parts that are never in memory together, and so can only be read by map and reduce."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

from fastlogreg.messages import RowError

Function = Callable[[Any], Any]
Adder = Callable[[Any, Any], Any]


@dataclass(frozen=True)
class Place:
    """Says where a part lies in the whole data set, for error messages."""

    name: str
    first_row: int | None

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call `function` on this part's data, and add the part's place to any ValueError."""
        try:
            return function(*arguments)
        except ValueError as error:
            first = self.first_row
            place = f"In {self.name}, whose first row is number {first}: "
            if first is None:
                place = f"In {self.name}, counting rows from its start: "
            if isinstance(error, RowError):
                raise error.within(place, first or 0) from error
            raise ValueError(f"{place}{error}") from error


PlacedParts = Iterable[tuple[Place, Any]]


class Parts(ABC):
    """Offers map and reduce over the parts of a data set."""

    n_jobs: int | None  # threads for work on one part
    sample_fraction: float = 1.0  # the largest fraction of the sample that one part needs to supply
    n_passes: int = 0  # the passes over the data that it took to set the parts up

    @abstractmethod
    def total(self, function: Function, add: Adder) -> Any:
        """Sum `function` over the parts, in order, in one pass. Return None if every result is None."""

    @abstractmethod
    def prepared(self, function: Function) -> "Parts":
        """Return the results of `function` as parts, cached between passes if there is room for them."""


def add_all(add: Adder, values: Iterable[Any]) -> Any:
    """Reduce the values that are not None with `add`. Return None if there are none."""
    present = (value for value in values if value is not None)
    return reduce(add, present, next(present, None))


def compose(first: Function, second: Function, part: Any) -> Any:
    """Apply `first` and then `second`. Unlike a lambda, a `partial` of this can be pickled."""
    return second(first(part))


@dataclass
class StreamedParts(Parts):
    """Reads the parts afresh, one at a time, in every pass."""

    read: Callable[[], PlacedParts]
    n_jobs: int | None
    prepare: Function = lambda part: part
    gather: Callable[[PlacedParts], PlacedParts] = iter  # joins prepared parts

    def total(self, function: Function, add: Adder) -> Any:
        parts = ((place, place.call(self.prepare, part)) for place, part in self.read())
        return add_all(add, (place.call(function, part) for place, part in self.gather(parts)))

    def prepared(self, function: Function) -> "StreamedParts":
        return StreamedParts(self.read, self.n_jobs, partial(compose, self.prepare, function))

"""Rows in parts, on disk or on a cluster. Their loss is the sum of each part's `MemoryLoss`."""

import copy
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import attrgetter, methodcaller
from typing import Any, NamedTuple, Self

import numpy as np

from fastlogreg.caching import cached_property
from fastlogreg.design.arrowhead import Arrowhead
from fastlogreg.design.formats import stacked
from fastlogreg.kernels.arguments import Target
from fastlogreg.objective.interface import Evaluation, HessianOperator, Loss, Meter, add_up
from fastlogreg.objective.memory_loss import MemoryLoss
from fastlogreg.objective.target import make_target
from fastlogreg.out_of_core.parts import Adder, Function, Parts, Place

SAME_ROWS = "Every pass must give the same rows, in any order."


class Fingerprint(NamedTuple):
    """Sums over rows, so neither their order nor the parts' boundaries matter."""

    n_rows: int = 0
    checksum: int = 0

    def plus(self, other: "Fingerprint") -> "Fingerprint":
        return Fingerprint(self.n_rows + other.n_rows, (self.checksum + other.checksum) % 2**64)

    def confirm(self, later: "Fingerprint") -> None:
        if not later.n_rows:
            raise ValueError(
                f"The source gave {self.n_rows:,} rows on the first pass and none on a later one. "
                "It must start afresh each time: create the generator or reader inside make_batches."
            )
        if later != self:
            found = "other values" if later.n_rows == self.n_rows else f"{later.n_rows:,} rows"
            raise ValueError(
                f"The source changed between passes: it gave {self.n_rows:,} rows on the first, "
                f"and {found} on a later one. {SAME_ROWS}"
            )


@dataclass
class Part:
    X: Any
    target: Target
    build: Callable[[Any, Target], MemoryLoss]
    fingerprint: Fingerprint

    @cached_property
    def loss(self) -> MemoryLoss:
        return self.build(self.X, self.target)

    def __reduce__(self) -> tuple[Any, ...]:
        """Leave out `loss`, whose views of X would be pickled as copies."""
        return Part, (self.X, self.target, self.build, self.fingerprint)

    def __sizeof__(self) -> int:
        """By this Dask knows to send tasks to the data, and when to spill it."""
        arrays = [self.X] if hasattr(self.X, "nbytes") else [self.X.data, self.X.indices]
        return sum(array.nbytes for array in (*arrays, *self.target))


def joined_parts(n_outputs: int, parts: list[Part]) -> Part:
    labels, weights, offsets = zip(*(part.target for part in parts), strict=True)
    weights = tuple(own if len(own) else np.ones(len(y)) for own, y in zip(weights, labels, strict=True))
    offset = np.hstack(offsets) if offsets[0].size else None
    target = make_target(np.concatenate(labels), np.concatenate(weights), offset, max(2, n_outputs))
    fingerprint = reduce(Fingerprint.plus, (part.fingerprint for part in parts))
    return Part(stacked([part.X for part in parts]), target, parts[0].build, fingerprint)


def gathered(
    n_outputs: int, n_bytes: int, parts: Iterable[tuple[Place, Part | None]]
) -> Iterator[tuple[Place, Part]]:
    """Small parts joined until they take about `n_bytes`, with a number for each row and output."""
    waiting: list[Part] = []
    held, several = 0, Place("some batches that were joined", None)
    for place, part in parts:
        if part is None:
            continue
        size = part.__sizeof__() + 8 * n_outputs * part.fingerprint.n_rows
        if 2 * size >= n_bytes:
            yield place, part
            continue
        # Copied, since the source may write the next batch into the same arrays.
        waiting.append(replace(part, X=part.X.copy(), target=copy.deepcopy(part.target)))
        if (held := held + size) >= n_bytes:
            part, waiting, held = joined_parts(n_outputs, waiting), [], 0
            yield several, part
    if waiting:
        yield several, joined_parts(n_outputs, waiting)


class Reply(NamedTuple):
    value: Any
    fingerprint: Fingerprint
    column_bounds: np.ndarray | None


def fingerprint_of(part: Part | None) -> Fingerprint | None:
    return None if part is None else part.fingerprint


def through(steps: tuple[Function, ...], value: Any) -> Any:
    for step in steps:
        value = step(value)
    return value


def reply(
    views: tuple[Function, ...], function: Function, with_bounds: bool, part: Part | None
) -> Reply | None:
    if part is None:
        return None
    loss = through(views, part.loss)
    return Reply(function(loss), part.fingerprint, loss.column_bounds if with_bounds else None)


def add_replies(add: Adder, a: Reply, b: Reply) -> Reply:
    column_bounds = (
        None
        if a.column_bounds is None or b.column_bounds is None
        else np.maximum(a.column_bounds, b.column_bounds)
    )
    return Reply(add(a.value, b.value), a.fingerprint.plus(b.fingerprint), column_bounds)


def evaluation_sums(coef: np.ndarray, with_matrix: bool, loss: MemoryLoss) -> tuple[Any, ...]:
    at = loss.evaluate(coef)
    return at.value, at.gradient, int(at.saturated), at.hessian.arrowhead() if with_matrix else 0


class StoppedMeter(Meter):
    """For rows that have been taken into memory, where work reads nothing from their source."""

    def __init__(self, entries: float) -> None:
        vars(self)["entries"] = entries

    def __setattr__(self, name: str, value: float) -> None:
        pass


class PartitionedLoss(Loss):
    def __init__(
        self,
        parts: Parts,
        fingerprint: Fingerprint,
        sample: MemoryLoss,
        n_rows: int,
        class_totals: np.ndarray,
    ) -> None:
        """Build it from what a first pass found. `parts` are `Part`s with the sample's centre, or None."""
        n_sampled = sample.design.n_rows
        super().__init__(
            n_rows,
            sample.n_features,
            n_entries=max(1, sample.n_entries * n_rows // n_sampled),  # an estimate, if X is sparse
            n_classes=sample.n_classes,
            is_sparse=sample.is_sparse,
            in_memory=False,
            pass_cost=sample.pass_cost * n_rows / n_sampled,
            term_cost=sample.term_cost,
            n_wide=sample.n_wide,
        )
        self.n_jobs = parts.n_jobs
        self.parts = parts
        self.fingerprint = fingerprint
        self.kept = sample
        self.class_totals = class_totals
        self.centre = sample.centre
        self.has_intercept = sample.has_intercept
        self.resolution = sample.resolution
        self.meter = Meter(self.n_entries * (parts.n_passes + 1))
        self.views: tuple[Function, ...] = ()
        self.known_bounds: np.ndarray | None = None

    def total(self, function: Callable[[MemoryLoss], Any], add: Adder = add_up) -> Any:
        ask = partial(reply, self.views, function, self.known_bounds is None)
        answer = self.parts.total(ask, partial(add_replies, add))
        self.meter.entries += self.n_entries
        self.fingerprint.confirm(answer.fingerprint if answer else Fingerprint())
        if self.known_bounds is None:
            self.known_bounds = answer.column_bounds
        return answer.value

    def held(self) -> MemoryLoss:
        """Return the sample, if it has every row. One more pass shows that the source does not change."""
        self.fingerprint.confirm(self.parts.total(fingerprint_of, Fingerprint.plus) or Fingerprint())
        self.kept.meter = StoppedMeter(2 * max(1, self.kept.n_entries))
        return self.kept

    @property
    def column_bounds(self) -> np.ndarray:
        """They come along with the first pass that is made, so they seldom cost one of their own."""
        if self.known_bounds is None:
            return self.total(attrgetter("column_bounds"), np.maximum)
        return self.known_bounds

    def nearly_constant_columns(self) -> np.ndarray:
        return self.kept.nearly_constant_columns()

    def evaluate(self, coef: np.ndarray, with_matrix: bool = False) -> Evaluation:
        value, gradient, n_saturated, matrix = self.total(partial(evaluation_sums, coef, with_matrix))
        steps = methodcaller("evaluate", coef.copy("K")), attrgetter("hessian")
        hessian = PartitionedHessian(self, steps, matrix if with_matrix else None)
        return Evaluation(value, gradient, n_saturated > 0, hessian)

    def hessian_from(self, build: Function) -> HessianOperator:
        return PartitionedHessian(self, (build,))

    def sample(self, n_rows: int) -> MemoryLoss:
        """It was drawn in the first pass. Work on it reads nothing from the source, and is not counted."""
        return self.kept if self.kept.n_rows <= n_rows else self.kept.sample(n_rows)

    def columns(self, subset: np.ndarray) -> Self:
        view = copy.copy(self)
        view.views = (*self.views, methodcaller("columns", subset))
        view.kept = self.kept.columns(subset)
        view.n_features = len(subset)
        view.centre = self.centre[subset]
        view.pass_cost = view.kept.pass_cost * self.n_rows / view.kept.design.n_rows
        view.term_cost = view.kept.term_cost
        view.n_wide = view.kept.n_wide
        view.known_moments = view.curvature_sums = None
        view.known_bounds = None if self.known_bounds is None else self.known_bounds[np.append(subset, -1)]
        vars(view).pop("constant_columns", None)
        return view


@dataclass(frozen=True)
class PartitionedHessian(HessianOperator):
    """It keeps nothing for each row: in every pass, each part works out its own Hessian again."""

    loss: PartitionedLoss
    steps: tuple[Function, ...]  # which, applied in turn, make a part's Hessian from its loss
    known_matrix: Arrowhead | None = None  # if it came along with the gradient

    def total(self, method: str, *arguments: Any, add: Adder = add_up) -> Any:
        return self.loss.total(partial(through, (*self.steps, methodcaller(method, *arguments))), add)

    def then(self, method: str, *arguments: Any) -> Self:
        return type(self)(self.loss, (*self.steps, methodcaller(method, *arguments)))

    def arrowhead(self, n_terms: float = np.inf, lower_bound: bool = False) -> Arrowhead:
        """It is always exact, since a sample would save no reading."""
        matrix = self.total("arrowhead") if self.known_matrix is None else copy.deepcopy(self.known_matrix)
        self.loss.note_matrix(matrix)
        return matrix

    def product(self, direction: np.ndarray) -> np.ndarray:
        return self.total("product", direction)

    def project(self, directions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.total("project", directions)

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        moments = self.total("moments")
        self.loss.note_moments(*moments)
        return moments

    def largest_move(self, step: np.ndarray) -> float:
        return self.total("largest_move", step, add=max)

    def columns(self, subset: np.ndarray, n_rows: float = np.inf) -> HessianOperator:
        if n_rows < np.inf:
            return through(self.steps, self.loss.kept).columns(subset, n_rows)
        return self if len(subset) == self.loss.n_features else self.then("columns", subset)

    def pooled(self, classes: slice) -> Self:
        return self.then("pooled", classes)

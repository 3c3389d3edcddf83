"""The row-by-row arithmetic of the search for separation.

A *contest* sets a row's own class against one other class. Its *lead* is the difference of their margins, and
the row's loss falls as any lead grows. A direction separates the data if it lowers no lead and raises some.

Nothing is stored for each row. Every part of a source works out its contests' status again from a `Contests`
record, so the search runs on rows on disk or on a cluster as it does in memory.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from fastlogreg.kernels.arguments import SATURATED
from fastlogreg.objective.memory_loss import MemoryHessian, MemoryLoss

# A contest may be separated only if the other class is less than this many times as likely as the row's own.
CLOSEST_CANDIDATE = 0.1
# A change of lead counts as zero below this fraction of the products that make it, and below LARGEST_TIE.
RELATIVE_TIE = 1e-11
LARGEST_TIE = 1e-6
# Row norms are 1 + Σ scale·x² in float32, so small products must be magnified to show in them.
MAGNIFICATION = 1e6


class ContestMasks(NamedTuple):
    """Masks of outputs × rows. A contest that is in none has no weight, or does not exist."""

    held: np.ndarray  # a separating direction must leave their leads unchanged
    candidates: np.ndarray  # it may raise theirs
    separated: np.ndarray  # an earlier direction did


class Counts(NamedTuple):
    raised: int
    lowered_candidates: int
    lowered_held: int


def leads(loss: MemoryLoss, margins: np.ndarray) -> np.ndarray:
    """Turn margins, rows × outputs, into leads, outputs × rows."""
    labels = loss.target.labels
    if loss.n_outputs == 1:
        return margins.T * (2.0 * (labels > 0) - 1)  # several times as fast as `np.where`
    return margins[np.arange(len(labels)), labels] - margins.T


def sums_by_class(loss: MemoryLoss, is_counted: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Return each class's sums of x and of x², over the marked rows or else over those with any weight."""
    outcomes = loss.outcomes()
    is_in_class = np.vstack([outcomes < 1, outcomes > 0]) if loss.n_outputs == 1 else outcomes
    is_counted = loss.weights > 0 if is_counted is None else is_counted
    loss.meter.entries += loss.n_entries
    return loss.design.moments(np.asarray(is_in_class & is_counted, float, order="C"))


def lead_changes(loss: MemoryLoss, direction: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Mark the contests whose leads `direction` raises, and those that it lowers, beyond round-off."""
    changes = leads(loss, loss.margins(direction))
    largest = np.abs(direction).max(axis=0)
    norms = loss.row_norms((MAGNIFICATION * largest[:-1]) ** 2).astype(np.float64)
    products = np.sqrt(norms - 1) / MAGNIFICATION + largest[-1]
    tie = np.minimum(RELATIVE_TIE * products, LARGEST_TIE)
    lowered = changes < -tie
    if loss.n_outputs == 1:  # a row that has both successes and failures loses by any change
        lowered |= (changes > tie) & (loss.target.labels > 0) & (loss.target.labels < 1)
    return changes > LARGEST_TIE, lowered


@dataclass(frozen=True)
class Contests:
    """The state of the search. Its methods take one part of the loss."""

    coef: np.ndarray  # a nearly stationary point
    largest_loss: float  # that a contest may still have there, if it is separated
    present: np.ndarray  # marks the classes that have any weight
    # The directions tried so far, each with whether it separated. If not, the leads that it lowered are held.
    tried: tuple[tuple[np.ndarray, bool], ...] = ()

    def after(self, direction: np.ndarray, separates: bool) -> Self:
        return replace(self, tried=(*self.tried, (direction, separates)))

    def status(self, loss: MemoryLoss) -> ContestMasks:
        labels = loss.target.labels
        weights = loss.weights
        live = np.tile(weights > 0, (loss.n_outputs, 1))
        divisors = np.where(weights > 0, weights, 1) if len(loss.target.weights) else 1
        odds = np.clip(self.largest_loss / divisors, SATURATED, CLOSEST_CANDIDATE)
        is_clear = leads(loss, loss.log_odds(self.coef)) > -np.log(odds)
        if loss.n_outputs == 1:
            is_clear &= (labels == 0) | (labels == 1)
        else:
            live &= self.present[:, None] & ~loss.outcomes()
        separated = np.zeros_like(live)
        for direction, separates in self.tried:
            raised, lowered = lead_changes(loss, direction)
            if separates:
                separated |= raised & live
                live &= ~raised
            else:
                is_clear &= ~lowered
        return ContestMasks(live & ~is_clear, live & is_clear, separated)

    def count(self, direction: np.ndarray, loss: MemoryLoss) -> Counts:
        """Count what `direction` does to the contests that are not yet separated."""
        held, candidates, _ = self.status(loss)
        raised, lowered = lead_changes(loss, direction)
        masks = raised & (held | candidates), lowered & candidates, lowered & held
        return Counts(*(int(np.count_nonzero(mask)) for mask in masks))

    def class_moments(self, loss: MemoryLoss) -> tuple[np.ndarray, np.ndarray]:
        """Return each class's sums of x and of x², over its rows that have a contest left."""
        held, candidates, _ = self.status(loss)
        return sums_by_class(loss, (held | candidates).any(axis=0))

    def gram(self, candidate_weight: float, scales: np.ndarray | None, loss: MemoryLoss) -> MemoryHessian:
        """Return the Hessian of a weighted sum of squared leads, in which a held contest has weight 1.

        A candidate has `candidate_weight`, divided by its row's norm under the column `scales`.
        """
        held, candidates, _ = self.status(loss)
        weights = (
            candidate_weight if scales is None else candidate_weight / loss.row_norms(scales).astype(float)
        )
        state = np.where(held, 1.0, np.where(candidates, weights, 0.0))
        if loss.n_outputs > 1:
            state += loss.outcomes()
            state /= state.sum(axis=0)
        return MemoryHessian(loss, np.ascontiguousarray(state))

    def hessian_without_separated(self, loss: MemoryLoss) -> MemoryHessian:
        """Return the limit of the loss's Hessian at `coef` along the separating directions."""
        hessian = loss.evaluate(self.coef).hessian
        assert isinstance(hessian, MemoryHessian)
        state = np.where(self.status(loss).separated, 0, hessian.state)
        if loss.n_outputs > 1:  # the other classes take up their probability
            state /= state.sum(axis=0)
        return MemoryHessian(loss, state)

"""From a checked batch to the loss that a fit minimises."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fastlogreg.frames.encoder import Encoder
from fastlogreg.frames.readers.base_table import Table
from fastlogreg.frames.readers.tables import read_for_fit
from fastlogreg.inputs.arrays import check_matrix, check_offsets
from fastlogreg.inputs.batch import CheckedBatch
from fastlogreg.inputs.classes import (
    check_class_sizes,
    check_class_totals,
    class_sizes,
    refuse_one_class,
    warn_of_misspellings,
)
from fastlogreg.inputs.containers import is_frame
from fastlogreg.inputs.counts import CountEvidence, refuse_rates
from fastlogreg.inputs.outcomes import weighted_outcomes
from fastlogreg.objective.chunked_loss import loss_type
from fastlogreg.objective.interface import Loss
from fastlogreg.objective.target import make_target

# The most numbers that a fit may keep for rows × classes or features × classes: 32 GB of float64.
LARGEST_TABLE = 2**32


@dataclass(frozen=True)
class Reading:
    """Holds the model's parameters that decide how data is read. Pickles store these fields by name."""

    class_weight: Any = None
    fit_intercept: bool = True
    n_jobs: int | None = None
    encoder: Encoder | None = None  # the user's, which is only a template and is never fitted
    drop_reference: bool = False
    learned: Encoder | None = None  # a fitted model's encoder, to be used without refitting

    def new_encoder(self) -> Encoder:
        """Return an unfitted encoder with the user's parameters."""
        return Encoder() if self.encoder is None else type(self.encoder)(**self.encoder.get_params())

    def encodes(self, X: Any) -> bool:
        """Return whether X has to go through an encoder."""
        return is_frame(X) or (self.encoder is not None and isinstance(X, np.ndarray | list | tuple))


@dataclass(frozen=True)
class Problem:
    """Holds the loss to minimise, and what is needed to map its solution back to the user's data."""

    loss: Loss
    classes: np.ndarray
    encoder: Encoder | None  # learned, if X is a data frame or the model was given one
    has_offset: bool
    groups: np.ndarray | None = None  # each row's cluster, as a small integer
    table: Table | None = None  # that the encoder read, if it is in memory


def check_size(shape: tuple[int, int], n_classes: int) -> None:
    """Raise ValueError if X has no rows, or there are too many classes for its size."""
    if not shape[0]:
        raise ValueError(f"X has 0 sample(s) (shape={shape}) while a minimum of 1 is required.")
    if n_classes > 2 and max(shape) * n_classes > LARGEST_TABLE:
        raise ValueError(
            f"y has {n_classes:,} classes, too many for X of shape {shape}: "
            f"rows or features × classes may not exceed {LARGEST_TABLE:,}. Is y an identifier or a quantity?"
        )


def check_outcomes(classes: np.ndarray, sizes: np.ndarray | None, evidence: CountEvidence) -> None:
    """Check what can only be judged from all the rows of a fit. Two classes need no `sizes`, in rows."""
    refuse_rates(evidence)
    if sizes is not None and len(classes) > 2:
        check_class_sizes(classes, sizes)
    warn_of_misspellings(classes)


def encoded(X: Any, reading: Reading, weights: np.ndarray | None) -> tuple[Any, Encoder | None, Table | None]:
    """Return X as a checked matrix. If it needs an encoder, return that and the table it read too."""
    if not reading.encodes(X):
        return check_matrix(X), None, None
    table = read_for_fit(X)
    if encoder := reading.learned:
        return check_matrix(encoder.encode_table(table)), encoder, table
    encoder = reading.new_encoder()
    return check_matrix(encoder.learn_table(table, weights, reading.drop_reference)), encoder, table


def make_problem(batch: CheckedBatch, reading: Reading) -> Problem:
    """Encode checked rows that are in memory, and build their loss."""
    outcomes = batch.outcomes
    classes = outcomes.classes
    sizes = class_sizes(outcomes)
    check_outcomes(classes, sizes, batch.evidence)
    X, encoder, table = encoded(batch.X, reading, outcomes.weights)
    check_size(X.shape, len(classes))
    if len(classes) < 2:
        refuse_one_class(classes.tolist()[0])
    _, labels, weights = weighted_outcomes(outcomes, reading.class_weight)
    offsets = check_offsets(batch.offsets, X.shape[0], 1 if len(classes) == 2 else len(classes))
    target = make_target(labels, weights, offsets, len(classes))
    loss = loss_type(len(classes)).of(
        X, target, len(classes), reading.fit_intercept, reading.n_jobs, by_size=True
    )
    check_class_totals(classes, loss.class_totals, sizes)
    return Problem(loss, classes, encoder, offsets is not None, batch.groups, table)

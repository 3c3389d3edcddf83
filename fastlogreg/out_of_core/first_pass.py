"""The first pass over data in parts: it finds the classes, levels and a sample, and builds the `Problem`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from fastlogreg.frames.columns import Columns
from fastlogreg.frames.layout import missing_value_error
from fastlogreg.frames.statistics import ColumnStatistics
from fastlogreg.inputs.arrays import check_matrix, check_offsets
from fastlogreg.inputs.classes import check_class_totals
from fastlogreg.inputs.counts import CountEvidence
from fastlogreg.inputs.outcomes import class_factors, with_class_factors
from fastlogreg.kernels.arguments import Target
from fastlogreg.messages import warn
from fastlogreg.objective.memory_loss import MemoryLoss
from fastlogreg.objective.target import class_totals_of, make_target
from fastlogreg.out_of_core.coded_batch import (
    CodedBatch,
    RawBatch,
    batches_of,
    code_batch,
    merge_classes,
    recode_outcomes,
)
from fastlogreg.out_of_core.partitioned import SAME_ROWS, Fingerprint, Part, PartitionedLoss, gathered
from fastlogreg.out_of_core.parts import Parts, StreamedParts
from fastlogreg.out_of_core.sampling import concatenate_samples, sample_capacity, subsample, typical_rows
from fastlogreg.problem import Problem, Reading, check_outcomes, check_size

# Samples are joined and subsampled when there are this many, or their rows exceed the capacity by this ratio.
MAX_SAMPLES = 64
MAX_OVERFILL_RATIO = 1.5
# The check for too many classes assumes that at least this many rows are in memory at a time.
MIN_TABLE_ROWS = 2**16
# Each part costs a whole Hessian, so a stream's batches are joined until they are as large as one, or this.
MAX_GATHERED_BYTES = 2**25


@dataclass(frozen=True)
class FirstPass:
    """Holds what the first pass found in one or more batches."""

    schema: str
    fingerprint: Fingerprint
    classes: np.ndarray
    class_totals: np.ndarray  # 3 × classes: the total weight, the rows of positive weight, and all the rows
    evidence: CountEvidence
    notices: tuple[str, ...]  # the warnings of the first batch that had any
    statistics: ColumnStatistics | None  # if an encoder is to be fitted
    samples: list[CodedBatch]
    capacity: int  # the most rows that the final sample should have
    max_batch_rows: int
    has_every_row: bool  # whether the samples hold every row, with its own weight


def summarise_batch(reading: Reading, sample_fraction: float, batch: RawBatch) -> FirstPass | None:
    """Check one batch and return its part of the first pass, or None if it is empty."""
    if (checked := code_batch(batch, reading)) is None:
        return None
    columns = checked.columns
    classes, labels, weights = checked.outcomes
    check_size(columns.numbers.shape, len(classes))
    statistics = None
    if checked.names and not reading.learned:
        encoder = reading.new_encoder()
        if encoder.missing == "error":
            refuse_missing_values(columns, encoder.binned_columns(checked.names))
        statistics = encoder.statistics_of(columns, checked.names, weights)
    totals = np.tile(class_totals_of(labels, np.empty(0), len(classes)), (3, 1))
    if weights is not None:
        totals[:2] = [class_totals_of(labels, w, len(classes)) for w in (weights, np.sign(weights))]
    fingerprint = checked.fingerprint()
    capacity = sample_capacity(checked)
    sample_rows = sample_fraction * capacity
    return FirstPass(
        schema=checked.schema,
        fingerprint=fingerprint,
        classes=classes,
        class_totals=totals,
        evidence=checked.evidence,
        notices=checked.notices,
        statistics=statistics,
        samples=[subsample(checked, sample_rows, fingerprint.checksum, reading.n_jobs)],
        capacity=capacity,
        max_batch_rows=len(checked),
        has_every_row=len(checked) <= sample_rows,
    )


def refuse_missing_values(columns: Columns, binned: list[Any]) -> None:
    """Raise ValueError if a numeric column is partly missing. A wholly missing one may be a text column."""
    for j in columns.with_missing:
        is_missing = np.isnan(columns.numbers[:, j])
        if not (is_missing.all() or columns.numeric[j] in binned):
            raise missing_value_error(columns.numeric[j], int(is_missing.sum()), int(is_missing.argmax()))


def merge_first_passes(n_jobs: int | None, a: FirstPass, b: FirstPass) -> FirstPass:
    """Combine the results for two sets of batches, keeping the sample within its capacity."""
    if a.schema != b.schema:
        raise ValueError(
            f"Every batch must have the same form, but one is {a.schema}, and a later one is {b.schema}."
        )
    fingerprint = a.fingerprint.plus(b.fingerprint)
    max_batch_rows = max(a.max_batch_rows, b.max_batch_rows)
    statistics = a.statistics + b.statistics if a.statistics and b.statistics else None
    classes, positions = merge_classes([a.classes, b.classes])
    table_rows = min(fingerprint.n_rows, max(max_batch_rows, MIN_TABLE_ROWS))
    check_size((table_rows, a.samples[0].columns.numbers.shape[1]), len(classes))
    totals = np.zeros((3, len(classes)))
    totals[:, positions[0]] += a.class_totals
    totals[:, positions[1]] += b.class_totals
    samples = a.samples + b.samples
    capacity = min(a.capacity, b.capacity)
    has_every_row = a.has_every_row and b.has_every_row
    if len(samples) >= MAX_SAMPLES or sum(map(len, samples)) > MAX_OVERFILL_RATIO * capacity:
        sample = concatenate_samples(samples)
        capacity = sample_capacity(sample)
        if len(sample) > capacity:
            sample = subsample(sample, capacity, fingerprint.checksum, n_jobs)
            has_every_row = False
        samples = [sample]
    return FirstPass(
        schema=a.schema,
        fingerprint=fingerprint,
        classes=classes,
        class_totals=totals,
        evidence=max(a.evidence, b.evidence),
        notices=a.notices or b.notices,
        statistics=statistics,
        samples=samples,
        capacity=capacity,
        max_batch_rows=max_batch_rows,
        has_every_row=has_every_row,
    )


@dataclass(frozen=True)
class BatchPreprocessor:
    """Turns any batch into a matrix and a target, with the classes and levels that the first pass found."""

    reading: Reading  # with the fitted encoder
    schema: str
    classes: np.ndarray
    class_weights: np.ndarray | None
    centre: np.ndarray | None = None

    def matrix_and_target(self, batch: CodedBatch) -> tuple[Any, Target]:
        """Encode the batch's columns and labels, and apply the class weights."""
        n_classes = len(self.classes)
        classes, (_, positions) = merge_classes([self.classes, batch.outcomes.classes])
        if batch.schema != self.schema or len(classes) > n_classes:
            raise ValueError(f"The source changed between passes: its classes or columns differ. {SAME_ROWS}")
        encoder = self.reading.learned
        X = encoder.table_of(batch.columns) if encoder else batch.columns.numbers
        outcomes = recode_outcomes(batch.outcomes, self.classes, positions)
        if self.class_weights is not None:
            outcomes = with_class_factors(outcomes, self.class_weights)
        offsets = check_offsets(batch.offsets, len(batch), 1 if n_classes == 2 else n_classes)
        return check_matrix(X), make_target(outcomes.labels, outcomes.weights, offsets, n_classes)

    @property
    def make_loss(self) -> "partial[MemoryLoss]":
        """This function builds the loss of a matrix and a target, and can be pickled."""
        return partial(
            MemoryLoss.of,
            n_classes=len(self.classes),
            has_intercept=self.reading.fit_intercept,
            n_jobs=self.reading.n_jobs,
            centre=self.centre,
        )

    def make_part(self, batch: RawBatch) -> Part | None:
        """Check and encode a batch of a later pass. Return None if it is empty."""
        checked = code_batch(batch, self.reading)
        if checked is None:
            return None
        return Part(*self.matrix_and_target(checked), self.make_loss, checked.fingerprint())


def read_parts(parts: Parts, reading: Reading) -> Problem:
    """Make the first pass over parts that are each a `RawBatch`, and return the problem that they pose."""
    part_reading = replace(reading, n_jobs=parts.n_jobs)
    first_pass = parts.total(
        partial(summarise_batch, part_reading, parts.sample_fraction),
        partial(merge_first_passes, parts.n_jobs),
    )
    if first_pass is None:
        raise ValueError("The source gave no rows, while a minimum of 1 is required.")
    classes = first_pass.classes
    totals, counts, sizes = first_pass.class_totals
    for notice in first_pass.notices:
        warn(notice)
    check_outcomes(classes, sizes, first_pass.evidence)
    check_class_totals(classes, totals, sizes)
    class_weights = None
    if reading.class_weight is not None:
        class_weights = class_factors(reading.class_weight, classes, totals)
        totals = totals * class_weights
        counts = np.where(class_weights > 0, counts, 0)
        check_class_totals(classes, totals)

    sample = concatenate_samples(first_pass.samples)
    encoder = reading.learned
    if first_pass.statistics:
        encoder = reading.new_encoder().fit_statistics(first_pass.statistics, reading.drop_reference)
    reading = replace(reading, learned=encoder)
    preprocessor = BatchPreprocessor(reading, first_pass.schema, classes, class_weights)
    X, target = preprocessor.matrix_and_target(sample)
    check_size(X.shape, len(classes))

    # Every part must use the same column centres, so they are fixed here, from typical rows of the sample.
    typical = typical_rows(target.weights)
    typical_target = make_target(target.labels[typical], None, None, len(classes))
    centre = preprocessor.make_loss(X[typical], typical_target).centre.copy()
    preprocessor = replace(preprocessor, centre=centre)

    part_preprocessor = replace(preprocessor, reading=replace(part_reading, learned=encoder))
    prepared = parts.prepared(part_preprocessor.make_part)
    sample_loss = preprocessor.make_loss(X, target)
    loss = PartitionedLoss(prepared, first_pass.fingerprint, sample_loss, round(counts.sum()), totals)
    has_offset = sample.offsets is not None
    if isinstance(prepared, StreamedParts):
        if first_pass.has_every_row:
            return Problem(loss.held(), classes, encoder, has_offset)
        if loss.has_arrowhead:
            n_bytes = min(8 * loss.n_coefficients * loss.n_other_coefficients, MAX_GATHERED_BYTES)
            prepared.gather = partial(gathered, loss.n_outputs, n_bytes)
    return Problem(loss, classes, encoder, has_offset)


def read_batches(make_batches: Callable[[], Any], reading: Reading) -> Problem:
    """Return the problem posed by the batches that `make_batches` yields each time it is called."""
    return read_parts(StreamedParts(partial(batches_of, make_batches), reading.n_jobs), reading)

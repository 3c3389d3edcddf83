"""The learner behind `partial_fit`. Its state is the coefficients, and a quadratic for the rows seen so far.

The quadratic's curvature is a dense block for the heaviest columns, and a diagonal for the rest
(`partition.py`). New rows update the two parts in turn, each with the other's margins as an offset: first the
block (`dense_block.py`), then the diagonal (`diagonal.py`).

With a half-life T, a row that came a weight t before the latest counts 2^(−t/T) times. So the quadratic is
multiplied by that factor as time passes, while the penalty stays whole.

`update` computes on copies of the columns that a batch uses, and changes nothing. `commit` adopts its result.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np

from fastlogreg.design.numpy_matrix import is_small
from fastlogreg.design.sparse import SparseMatrix
from fastlogreg.kernels.arguments import COEF, PROBABILITIES
from fastlogreg.objective.penalty import Penalty
from fastlogreg.online.column_table import ColumnTable
from fastlogreg.online.dense_block import UPDATE_ROWS_PER_COEFFICIENT, DenseBlock
from fastlogreg.online.diagonal import faded, kernel_state, learn_rows
from fastlogreg.online.fit_moments import FitMoments
from fastlogreg.online.local_problem import LocalProblem, grown_block, learn_in_turn
from fastlogreg.online.partition import (
    BLOCK_COEFFICIENTS,
    LAST_ROWS,
    MIN_SAMPLE_ROWS,
    NO_COLUMNS,
    Partition,
    choose_partition,
    filled_columns,
    is_narrow,
)
from fastlogreg.online.stream_batch import MIN_UPDATE_ROWS, Batch

# A stage may copy its rows, so it has about this many entries at most.
STAGE_ENTRIES = 2**22
# Every SEARCH_PERIOD rows, a learner with a diagonal waits for LAST_ROWS, to look for filled columns.
SEARCH_PERIOD = 512


class Options(NamedTuple):
    """Holds the parameters that may change from one batch to the next."""

    penalty_of: Callable[[np.ndarray], Penalty]  # for some columns, in rising order
    is_smooth: bool  # whether that penalty has no L1 part and no bounds
    half_life: float = np.inf
    batch_size: int | None = None

    def remaining(self, elapsed: Any) -> Any:
        """Return the fraction of its weight that a row keeps after `elapsed` more weight."""
        return 0.5 ** (elapsed / self.half_life)


class Core(NamedTuple):
    """Holds all of the state but the column table. It is replaced, and never changed."""

    partition: Partition | None = None  # chosen by the first update
    block: DenseBlock | None = None
    time: float = 0.0  # the total weight of the rows that the stream has learned
    inherited_weight: float = 0.0  # of the rows that gave the initial coefficients
    inherited_curvature: np.ndarray = np.empty(0)  # their total second derivative, for each output
    fit_moments: FitMoments | None = None  # of those rows, if they are known


class Update(NamedTuple):
    """Holds the state after some rows: a new core, and new entries of the table for the rising `columns`."""

    core: Core
    columns: np.ndarray = NO_COLUMNS
    quadratics: np.ndarray = np.empty((0, 1, 3))


def inherited_moments(
    core: Core, features: np.ndarray, quadratics: np.ndarray, penalty: Penalty
) -> np.ndarray:
    """Return `FitMoments.at` for these features, with NaN where the inherited rows' spread is not known.

    Even without moments, a coefficient of exactly zero without an L1 penalty shows a column of zeros.
    """
    if not core.inherited_weight:
        return np.zeros((2, len(features)))
    if core.fit_moments:
        return core.fit_moments.at(features)
    was_absent = penalty.smooth_columns[:-1] & ~quadratics[:-1, :, COEF].any(axis=1)
    return np.tile(np.where(was_absent, 0, np.nan), (2, 1))


class Learner:
    def __init__(
        self, n_features: int, n_outputs: int, has_intercept: bool, learning_rate: float | None
    ) -> None:
        self.n_features = n_features
        self.n_outputs = n_outputs
        self.has_intercept = has_intercept
        self.learning_rate = learning_rate  # with one there is no block
        self.core = Core()
        self.table = ColumnTable(n_features, n_outputs)

    def inherit(self, coef: np.ndarray, weight: float, moments: FitMoments | None) -> None:
        """Start from `coef`, intercept last, which was fitted to rows of this total weight."""
        columns = np.flatnonzero(coef.any(axis=0) if self.has_intercept else coef[:, :-1].any(axis=0))
        quadratics = np.zeros((len(columns), self.n_outputs, 3))
        quadratics[:, :, COEF] = coef[:, columns].T
        self.table.restore(columns, quadratics, 0.0)
        self.core = Core(inherited_weight=weight, fit_moments=moments)

    def min_rows(self, options: Options) -> int:
        """Return how many rows the next update should have, to be worth its fixed cost."""
        block = self.core.block
        if partition := self.core.partition:
            least = 1
            if block:
                least = options.batch_size or max(
                    MIN_UPDATE_ROWS, UPDATE_ROWS_PER_COEFFICIENT * block.coef.size
                )
            is_due = self.core.time / partition.mean_weight % SEARCH_PERIOD < LAST_ROWS
            can_grow = not self.learning_rate and len(partition.block) < self.n_features
            return max(least, LAST_ROWS) if is_due and can_grow else least
        # The block's size is not known yet. This guess is exact for a narrow model, and falls for wider ones.
        n_coefficients = self.n_outputs * (self.n_features + 1)
        size = 0 if self.learning_rate else min(n_coefficients, BLOCK_COEFFICIENTS**2 // n_coefficients)
        return max(MIN_UPDATE_ROWS, options.batch_size or UPDATE_ROWS_PER_COEFFICIENT * size)

    def stays_small(self, batch: Batch) -> bool:
        """Return whether the model is all block, and its rows so far, with the batch, are small data."""
        block = self.core.block
        if self.learning_rate or not is_narrow(batch) or (block and block.has_loose_bounds):
            return False
        n_rows = len(batch.labels) * (1 + self.core.time / batch.weight)
        return is_small(n_rows * self.n_features, self.n_outputs)

    def update(self, batch: Batch, options: Options) -> Update:
        """Return the state after a batch that has some weight. Raise ValueError for a bad value in X."""
        core = self.core._replace(time=self.core.time + batch.weight)  # `self.core` keeps the time before
        mean_weight = batch.weight / len(batch.labels)
        if options.half_life < np.inf:
            if core.block:
                core = core._replace(block=core.block.faded(options.remaining(batch.weight)))
            weights = np.ones(len(batch.labels)) if batch.weights is None else batch.weights
            later_weight = np.cumsum(weights[::-1])[::-1] - weights
            batch = batch._replace(weights=weights * options.remaining(later_weight))
        if core.block and core.partition and len(core.partition.block) == self.n_features:
            block = core.block.learned(batch, options.penalty_of(core.partition.block))
            return Update(core._replace(block=block))
        if core.partition or self.learning_rate or not is_narrow(batch):
            return self.update_wide(core, batch, options)
        # This is the first update of a model that is all block.
        columns = np.arange(self.n_features)
        partition = Partition(columns, mean_weight=mean_weight)
        core, local = self.local_problem(core, partition, columns, batch, options)
        assert core.block
        core = core._replace(block=core.block.learned(batch, local.penalty))
        return Update(core, np.append(columns, self.n_features), local.quadratics)

    def update_wide(self, core: Core, batch: Batch, options: Options) -> Update:
        """Update the diagonal and any block, in a problem that has only the columns that the batch needs."""
        matrix = batch.checked_matrix()
        partition = core.partition or choose_partition(
            batch, self.has_intercept, has_block=not self.learning_rate, is_smooth=options.is_smooth
        )
        if not self.learning_rate:
            partition = partition.including(filled_columns(batch, matrix), self.n_outputs)
        kept = np.concatenate([partition.block, partition.centred])
        if isinstance(matrix, SparseMatrix) and matrix.n_entries + len(kept) < self.n_features:
            columns, matrix = matrix.narrowed(kept)
        else:
            columns = np.arange(self.n_features)
        if isinstance(matrix, SparseMatrix) and (
            len(partition.block) or (core.inherited_weight and not core.partition)
        ):
            batch = batch._replace(X=matrix.to_scipy())  # only the block and `first_core` read `batch.X`
        core, local = self.local_problem(core, partition, columns, batch, options)
        block = core.block
        state = kernel_state(
            local.quadratics,
            local.penalty,
            local.partition,
            has_intercept=self.has_intercept and not block,
            inherited_curvature=core.inherited_curvature * options.remaining(core.time),
            inherited_moments=local.moments,
            learning_rate=self.learning_rate,
        )
        weight_seen = self.core.time
        if block:
            for rows in self.stages(batch):
                block = learn_in_turn(block, state, rows, local, weight_seen)
                weight_seen += rows.weight
        else:
            learn_rows(matrix, batch.target(), state, weight_seen)
        return Update(core._replace(block=block), np.append(columns, self.n_features), local.quadratics)

    def local_problem(
        self, core: Core, partition: Partition, columns: np.ndarray, batch: Batch, options: Options
    ) -> tuple[Core, LocalProblem]:
        """Return the core, which a first update sets up, and a copy of the state of the batch's `columns`."""
        penalty = options.penalty_of(columns)
        quadratics = self.quadratics_of(columns, Update(self.core), options, core.time)
        renumbered = partition._replace(
            block=columns.searchsorted(partition.block), centred=columns.searchsorted(partition.centred)
        )
        local = LocalProblem(
            renumbered, penalty, quadratics, inherited_moments(core, columns, quadratics, penalty)
        )
        if not core.partition:
            core = self.first_core(core._replace(partition=partition), local, batch, options)
        elif partition is not core.partition:
            positions = partition.block.searchsorted(core.partition.block)
            weight = min(self.core.time, options.half_life / np.log(2))
            block = core.block or DenseBlock.of_intercept(quadratics[-1], weight, self.has_intercept)
            core = core._replace(partition=partition, block=grown_block(block, positions, local))
        return core, local

    def stages(self, batch: Batch) -> Iterator[Batch]:
        """Cut a batch into stages that at most double the rows seen, which keeps the two parts in step."""
        n_rows = len(batch.labels)
        n_before = int(self.core.time / batch.weight * n_rows)
        most_rows = STAGE_ENTRIES * n_rows // max(1, batch.X.size)
        start = 0
        while start < n_rows:
            size = max(min(n_before + start, most_rows), UPDATE_ROWS_PER_COEFFICIENT * BLOCK_COEFFICIENTS)
            stop = start + size if 2 * size <= n_rows - start else n_rows
            if (rows := batch.rows(start, stop)).weight:
                yield rows
            start = stop

    def first_core(self, core: Core, problem: LocalProblem, batch: Batch, options: Options) -> Core:
        """Return the core with its block, whose coefficients are taken out of the problem in place."""
        local, penalty, quadratics, moments = problem
        coef = quadratics[:, :, COEF].T
        coef[:] = penalty.clip(coef)
        curvature = np.zeros(self.n_outputs)
        if core.inherited_weight:
            probabilities = batch.predict(coef[:, :-1], coef[:, -1], PROBABILITIES)[-self.n_outputs :]
            curvature = np.average(probabilities * (1 - probabilities), axis=1, weights=batch.weights)
            if len(batch.labels) < MIN_SAMPLE_ROWS:  # so few rows may all be saturated, and show no means
                curvature = np.maximum(curvature, 1 / 4 / self.n_outputs)
                moments = np.array([np.nan_to_num(moments[0]), moments[1]])  # so unknown means count as zero
        coef[:, -1] += coef[:, local.centred] @ local.centres  # from now on those columns are centred
        core = core._replace(inherited_curvature=curvature * core.inherited_weight)
        if not len(local.block):
            return core
        positions = np.append(local.block, -1)
        weight = core.inherited_weight * options.remaining(core.time)
        block = DenseBlock.starting_at(coef[:, positions].copy(), weight, self.has_intercept)
        block = replace(block, inherited_moments=moments[:, local.block], mean_inherited_curvature=curvature)
        coef[:, positions] = 0
        return core._replace(block=block)

    def commit(self, update: Update) -> None:
        """Adopt an update of the current state. If this is interrupted, it can be run again."""
        partition = update.core.partition
        if len(update.columns) and partition and len(partition.block) == self.n_features:
            self.table = ColumnTable(self.n_features, self.n_outputs)  # the block has taken every column
        elif len(update.columns):
            self.table.store(update.columns, update.quadratics, update.core.time)
        self.core = update.core

    def quadratics_of(
        self, features: np.ndarray, update: Update, options: Options, time: float
    ) -> np.ndarray:
        """Return the entries of the rising `features` and the intercept, after `update`, at `time`."""
        columns = np.append(features, self.n_features)
        quadratics, times = self.table.gather(columns)
        if len(update.columns):
            found = update.columns.searchsorted(columns)  # both end with the intercept
            is_updated = update.columns[found] == columns
            quadratics[is_updated] = update.quadratics[found[is_updated]]
            times[is_updated] = update.core.time
        if options.half_life < np.inf:
            return faded(quadratics, options.remaining(time - times), options.penalty_of(features))
        return quadratics

    def coefficients(self, features: np.ndarray, update: Update, options: Options) -> np.ndarray:
        """Return the coefficients of the rising `features`, and last the intercept, after `update`."""
        core = update.core
        partition = core.partition or Partition(NO_COLUMNS)
        columns = np.sort(np.concatenate([features, partition.block, partition.centred]))
        columns = columns[np.diff(columns, prepend=-1) > 0]  # several times quicker than `np.unique`
        coef = self.quadratics_of(columns, update, options, core.time)[:, :, COEF].T.copy("F")
        coef[:, -1] -= coef[:, columns.searchsorted(partition.centred)] @ partition.centres
        if core.block:
            coef[:, np.append(columns.searchsorted(partition.block), -1)] += core.block.coefficients()
        penalty = options.penalty_of(columns)
        coef = penalty.balance(coef if options.is_smooth else penalty.clip(coef))
        return coef[:, np.append(columns.searchsorted(features), -1)]

    def used_features(self, update: Update) -> np.ndarray:
        """Return the features that may have a coefficient after `update`, in rising order."""
        is_used = self.table.slots > 0
        is_used[update.columns] = True
        if update.core.partition:
            is_used[update.core.partition.block] = True
        return np.flatnonzero(is_used[:-1])

    def widened(self, positions: np.ndarray, n_features: int) -> Self:
        """Return a learner with more columns, among which this one's are at the rising `positions`."""
        learner = type(self)(n_features, self.n_outputs, self.has_intercept, self.learning_rate)
        columns = self.table.used_columns()
        learner.table.restore(np.append(positions, n_features)[columns], *self.table.gather(columns))
        core = self.core
        if core.partition:
            partition = core.partition.moved(positions)
            has_room = self.n_outputs * (n_features + 1) <= BLOCK_COEFFICIENTS
            if core.block and len(partition.block) == self.n_features and has_room:
                partition = partition._replace(block=np.arange(n_features))
                core = core._replace(block=core.block.widened(positions, n_features))
            core = core._replace(partition=partition)
        if core.fit_moments:
            core = core._replace(fit_moments=core.fit_moments.moved(positions))
        learner.core = core
        return learner

    def to_state(self) -> dict[str, Any]:
        """Return the state as plain values and arrays."""
        columns = self.table.used_columns()
        quadratics, times = self.table.gather(columns)
        core = self.core
        return {
            "n_features": self.n_features,
            "has_intercept": self.has_intercept,
            "learning_rate": self.learning_rate,
            "time": core.time,
            "inherited_weight": core.inherited_weight,
            "inherited_curvature": core.inherited_curvature,
            "fit_moments": core.fit_moments and core.fit_moments._asdict(),
            "partition": core.partition and core.partition._asdict(),
            "block": core.block and vars(core.block),
            "columns": columns,
            "quadratics": quadratics,
            "times": times,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        """Rebuild the learner that `to_state` described."""
        quadratics = state["quadratics"]
        learner = cls(
            state["n_features"], quadratics.shape[1], state["has_intercept"], state["learning_rate"]
        )
        learner.table.restore(state["columns"], quadratics, state["times"])
        learner.core = Core(
            state["partition"] and Partition(**state["partition"]),
            state["block"] and DenseBlock(**state["block"]),
            state["time"],
            state["inherited_weight"],
            state["inherited_curvature"],
            state["fit_moments"] and FitMoments(**state["fit_moments"]),
        )
        return learner

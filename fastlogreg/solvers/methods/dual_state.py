"""Stochastic dual coordinate ascent (SDCA) inside an accelerated proximal-point method, for sparse rows.

The problem, for rows xᵢ with labels yᵢ and weights sᵢ, is to minimise

    f(w) = Σᵢ sᵢ·loss(xᵢ·w, yᵢ) + Σⱼ l1ⱼ·|wⱼ| + l2ⱼ/2·wⱼ².

Each outer iteration solves a better conditioned problem roughly, by one epoch of SDCA, and then extrapolates:

    w⁺ ≈ argmin f(w) + Σⱼ ρⱼ/2·(wⱼ - cⱼ)²,    c⁺ = w⁺ + momentum·(w⁺ - w).

The proximal term, with centres c and weights ρ, vanishes at a fixed point, so it does not move the optimum.
SDCA keeps dual probabilities pᵢ for each row and maximises the dual over one row at a time, with

    wⱼ = soft_threshold(ρⱼ·cⱼ - Σᵢ sᵢ·(pᵢ - yᵢ)·xᵢⱼ, l1ⱼ) / (l2ⱼ + ρⱼ).

Collinear columns, such as nested one-hot ones, slow coordinate descent on columns but hardly affect SDCA.
Its rate depends on the rows' condition numbers, pᵢ·(1 - pᵢ) times the Lipschitz constant
sᵢ·Σⱼ xᵢⱼ² / (l2ⱼ + ρⱼ). A large ρ lowers them but shortens the outer steps, so ρ is adapted after each
epoch in favour of whichever iteration lags. That rule, and a separate ρ for each column, are not in the
papers.

The method follows Shalev-Shwartz and Zhang, "Accelerated Proximal Stochastic Dual Coordinate Ascent for
Regularized Loss Minimization" (2013). Momentum restarts as in O'Donoghue and Candès, "Adaptive Restart for
Accelerated Gradient Schemes" (2015). Threads combine their work as in CoCoA+: Ma, Smith, Jaggi, Jordan,
Richtárik and Takáč, "Adding vs. Averaging in Distributed Primal-Dual Optimization" (2015).
"""

from typing import NamedTuple

import numpy as np

from fastlogreg.kernels.arguments import LEAST_CURVATURE
from fastlogreg.kernels.tasks import map_chunks
from fastlogreg.objective.dual_variables import DualVariables, EpochTotals, MoveTotals
from fastlogreg.objective.memory_loss import MemoryLoss
from fastlogreg.objective.penalised_loss import Objective, Point, log_class_priors
from fastlogreg.solvers.certificates.dual_point import entropies
from fastlogreg.solvers.subproblem.momentum import Momentum

# Below this mean condition number of the rows, an epoch gains no more.
MIN_CONDITION = 0.45
# Above this one, a single epoch solves the inner problem too poorly.
MAX_CONDITION = 1.5
# An L2 penalty often meets this one with no proximal term, so smooth problems start there.
SMOOTH_CONDITION = 1.0
# The more columns there are for each row, the more nearly independent the rows are, and the less a high
# condition number slows SDCA. So under L2, MAX_CONDITION and SMOOTH_CONDITION are multiplied by a *leeway*:
# this number times columns / rows, but at least 1 and at most MOST_LEEWAY.
LEEWAY_PER_COLUMN = 3
MOST_LEEWAY = 30
# No column may add more than this fraction of the condition number, which is taken to lie between 1 and the
# leeway. Otherwise the intercept or a column in raw units would dominate every row.
MAX_COLUMN_CONDITION = 0.02

# Below this ratio of the objective's curvature along a move to the proximal term's, the outer iteration lags.
OUTER_LAG_RATIO = 1.2
# Above this ratio, the inner iteration lags.
INNER_LAG_RATIO = 3
# Under L2 the duality gap magnifies the outer error, so the weights grow only if they are all but idle.
SMOOTH_INNER_LAG_RATIO = 300
# One epoch is weak evidence, so it changes the proximal weights by at most this factor.
MAX_SCALE_CHANGE = 2
# Once the total curvature has changed by this factor, the columns' sums are stale and are measured again.
STALE_CURVATURE_RATIO = 2

# A column counts as having this fraction of a row more, so it keeps a weight when its rows lose curvature.
EXTRA_ROWS = 0.1
# Under L2 only common columns need a proximal term at first, and one row in this many finds them.
FIRST_SAMPLE_RATIO = 8
# The scale need only be roughly right, since every epoch adapts it.
MAX_SIZING_STEPS = 4
# For the same reason, reaching this fraction of the target condition number is enough.
SIZING_TOLERANCE = 0.8

# Gaps are measured during an epoch; about this multiple of their rate of decrease remains at its end.
REMAINING_PER_RATE = 1.4
# One sharp drop may not last, so at least this fraction of the measured gap is taken to remain.
MIN_REMAINING = 0.3
# With this many classes or more, fewer rows estimate the entropy as well.
MANY_CLASSES = 8


class Estimates(NamedTuple):
    """Cheap estimates of the state after an epoch. None of them is a bound."""

    loss_gap: float  # the loss's part of the duality gap
    drift: float  # the decrease in the objective that moving the proximal centres has yet to bring
    objective: float


class DualState:
    """The state of the method between epochs.

    `coef` (outputs × columns) and `probabilities` (outputs × rows) are updated in place by each epoch.
    `diagonal`, the Hessian's, and `total_curvature` date from the last time the proximal term was sized.
    """

    def __init__(self, objective: Objective, start: Point | None, n_copies: int) -> None:
        """Start the dual variables at the predictions of `start`, unless its coefficients are all zero."""
        loss, penalty = objective
        assert isinstance(loss, MemoryLoss)
        self.loss = loss
        self.penalty = penalty
        self.duals = DualVariables(loss, penalty, n_copies)
        self.coef = self.duals.coef
        self.probabilities = self.duals.probabilities
        self.proximal_weights = self.duals.proximal.weights
        self.proximal_shape = self.duals.proximal.shape

        if start and start.coef[:, :-1].any():
            self.duals.start_warm(start.coef, start.loss)
        else:
            self.duals.start_cold(objective.null_model(), np.exp(log_class_priors(loss))[-loss.n_outputs :])
        self.size_proximal_term(None)
        self.duals.add_proximal_term(self.proximal_scale)

        self.last_gap = np.inf
        self.nesterov = Momentum()
        self.momentum = 0.0
        self.curvature_ratio = 1.0  # the objective's curvature along the last move, over the proximal term's

    def size_proximal_term(self, last_condition: float | None) -> None:
        """Choose the shape and scale of the proximal weights, which set the rows' mean condition number.

        Column j adds conditionⱼ / ridgeⱼ to it, where ridgeⱼ = l2ⱼ + ρⱼ. In units of each column's mean
        square, the ridges that reach a target with the least sum grow as the root of the column's count.
        """
        is_smooth = self.penalty.is_smooth
        columns = self.duals.column_curvature(
            FIRST_SAMPLE_RATIO if self.duals.is_cold and is_smooth else None
        )
        self.total_curvature = columns.total
        self.diagonal = columns.diagonal
        leeway = 1.0
        if is_smooth:
            columns_per_row = np.count_nonzero(columns.diagonal) / self.loss.n_rows
            leeway = np.clip(LEEWAY_PER_COLUMN * columns_per_row, 1, MOST_LEEWAY)
        self.max_condition = leeway * MAX_CONDITION
        if last_condition is not None:
            target_condition = np.clip(last_condition, MIN_CONDITION, self.max_condition)
        else:
            target_condition = leeway * SMOOTH_CONDITION if is_smooth else MIN_CONDITION
        condition_under_l2 = columns.condition @ self.penalty.inverse_l2
        column_limit = MAX_COLUMN_CONDITION * np.clip(condition_under_l2, 1, leeway)

        def set_shape(part: slice) -> float:
            """Fill in these columns, and return their condition under the ridge of a scale of 1."""
            counts = columns.counts[part]
            mean_squares = columns.diagonal[part] / (counts + LEAST_CURVATURE)
            proximal.shape[part] = mean_squares * np.sqrt(counts + EXTRA_ROWS * columns.typical_row)
            proximal.min_ridge[part] = columns.condition[part] / column_limit
            return (columns.condition[part] / (proximal.shape[part] + LEAST_CURVATURE)).sum()

        def condition_of(part: slice) -> float:
            floor = np.maximum(proximal.min_ridge[part], proximal.l2[part]) + LEAST_CURVATURE
            return (columns.condition[part] / np.maximum(floor, scale * proximal.shape[part])).sum()

        proximal = self.duals.proximal
        n_columns = len(proximal.shape)
        scale = sum(map_chunks(set_shape, n_columns, n_columns, 14)) / target_condition
        # Some columns have a larger ridge than that scale gives them, so a smaller scale may do.
        for _ in range(MAX_SIZING_STEPS):
            condition = sum(map_chunks(condition_of, n_columns, n_columns, 8))
            if condition > SIZING_TOLERANCE * target_condition:
                break
            scale *= (condition / target_condition) ** 2
        self.proximal_scale = scale

    def epoch(self) -> Estimates:
        """Run one outer iteration: an epoch of SDCA, then new proximal weights and centres."""
        rows = self.duals.visit_rows()
        self.adapt_proximal_scale(rows)
        move = self.duals.move_centres(self.proximal_scale, self.momentum)
        self.adapt_momentum(rows.gap, move)

        remaining = 1.0
        if rows.gap < np.inf:
            remaining = np.clip(REMAINING_PER_RATE * rows.gap / self.last_gap, MIN_REMAINING, 1)
        self.last_gap = rows.gap
        drift = move.proximal_energy * (1 + self.nesterov.n_steps)
        dual_objective = self.estimate_entropy(rows.curvature) - move.l2_penalty
        # Far from the optimum the dual can be negative, whereas the loss is never below its curvature.
        objective = max(rows.curvature, dual_objective)
        return Estimates(remaining * rows.gap, remaining * drift, objective)

    def adapt_proximal_scale(self, rows: EpochTotals) -> None:
        """Raise the proximal weights if the inner iteration lags, and lower them if the outer one does."""
        inner_lag_ratio = SMOOTH_INNER_LAG_RATIO if self.penalty.is_smooth else INNER_LAG_RATIO
        inner_lags = self.curvature_ratio > inner_lag_ratio
        outer_lags = self.curvature_ratio < OUTER_LAG_RATIO
        curvature_change = rows.curvature / self.total_curvature
        if not 1 / STALE_CURVATURE_RATIO < curvature_change < STALE_CURVATURE_RATIO:
            self.size_proximal_term(rows.condition)
        elif inner_lags and rows.condition > MIN_CONDITION:
            self.proximal_scale *= min(rows.condition / MIN_CONDITION, MAX_SCALE_CHANGE)
        elif outer_lags or rows.condition > self.max_condition:
            factor = rows.condition / self.max_condition  # aims at that limit, from either side
            self.proximal_scale *= np.clip(factor, 1 / MAX_SCALE_CHANGE, MAX_SCALE_CHANGE)

    def adapt_momentum(self, gap: float, move: MoveTotals) -> None:
        """Set the next momentum, restarting it if the move went uphill or the objective needs none."""
        self.curvature_ratio = (gap + move.l2_energy) / (move.proximal_energy + LEAST_CURVATURE)
        self.nesterov.advance(restart=move.uphill > 0 or self.curvature_ratio > 1)
        # The more strongly convex the objective is along the move, the less momentum it can use.
        limit = 1 - np.sqrt(self.curvature_ratio) / 2
        self.momentum = max(0.0, min(self.nesterov.factor, limit))

    def estimate_entropy(self, curvature: float) -> float:
        """Estimate the rows' total entropy from their curvature, by the ratio of the two in a sample."""
        sample = self.loss.pilot_rows[:: 1 + self.loss.n_outputs // MANY_CLASSES]
        sample_entropy = self.loss.weighted(entropies(self.probabilities[:, sample]), sample).sum()
        return curvature * sample_entropy / (self.duals.row_curvatures(sample).sum() + LEAST_CURVATURE)

    def gradient(self) -> np.ndarray:
        """Return the gradient that the loss would have if the rows had their dual probabilities."""
        return self.duals.gradient()

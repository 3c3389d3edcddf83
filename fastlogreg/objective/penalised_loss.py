"""The objective f(W) = loss(W) + penalty(W), its null model, and its restriction to some columns."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fastlogreg.kernels.arguments import UNDERFLOW_MARGIN
from fastlogreg.objective.interface import Evaluation, Loss
from fastlogreg.objective.penalty import Penalty

# The probability of a class without weight. It is small enough for its rows' curvature to underflow.
LEAST_PRIOR = math.exp(-UNDERFLOW_MARGIN - 100)


class Point(NamedTuple):
    """Coefficients at which the objective has been evaluated."""

    coef: np.ndarray
    value: float  # of the objective
    loss: Evaluation

    def with_gradient(self, loss_gradient: np.ndarray) -> "Point":
        return self._replace(loss=self.loss._replace(gradient=loss_gradient))


class Objective(NamedTuple):
    loss: Loss
    penalty: Penalty

    @classmethod
    def of(cls, loss: Loss, penalty: Penalty) -> "Objective":
        """Return the objective of a user's fit, in which a column that varies by round-off stays at zero.

        A ridge as heavy as the uncentred column holds it there. Dropping it would take a copy of X.
        """
        constant = loss.constant_columns
        if not len(constant):
            return cls(loss, penalty)
        constant = constant[(penalty.lower[constant] <= 0) & (penalty.upper[constant] >= 0)]
        l2 = penalty.l2.copy()
        l2[constant] += loss.class_totals.sum() * loss.centre[constant] ** 2
        return cls(loss, replace(penalty, l2=l2))

    def evaluate(self, coef: np.ndarray, with_matrix: bool = False) -> Point:
        evaluation = self.loss.evaluate(coef, with_matrix)
        return Point(coef, evaluation.value + self.penalty.value(coef), evaluation)

    def null_model(self) -> np.ndarray:
        """Return the coefficients that predict the class frequencies, or the nearest within the bounds."""
        loss = self.loss
        logs = log_class_priors(loss)
        coef = np.zeros((loss.n_outputs, loss.n_features + 1), order=loss.order)
        coef[:, -1] = logs[1] - logs[0] if loss.n_outputs == 1 else np.subtract(logs, np.mean(logs))
        return self.penalty.clip(coef)

    def first_point(self, start: np.ndarray | None, with_matrix: bool = False) -> Point:
        """Evaluate `start`, or the null model if there is no start or if that is better."""
        if start is None:
            return self.evaluate(self.null_model(), with_matrix)
        point = self.evaluate(start, with_matrix)
        if point.value <= null_loss(self.loss):
            return point
        null_point = self.evaluate(self.null_model(), with_matrix)
        return point if point.value < null_point.value else null_point

    def restrict(self, features: np.ndarray) -> "Restriction":
        """Return the objective over these features, in rising order, with all others held at zero."""
        narrow = Objective(self.loss.columns(features), self.penalty.columns(features))
        return Restriction(narrow, features, self.loss.n_features)


class Restriction(NamedTuple):
    """An objective over some of the features, and the way to and from the coefficients of all of them."""

    objective: Objective
    features: np.ndarray
    n_all_features: int

    def narrow(self, coef: np.ndarray) -> np.ndarray:
        return np.asarray(coef[:, np.append(self.features, -1)], order=self.objective.loss.order)

    def widen(self, coef: np.ndarray) -> np.ndarray:
        wide = np.zeros((len(coef), self.n_all_features + 1), order=self.objective.loss.order)
        wide[:, self.features] = coef[:, :-1]
        wide[:, -1] = coef[:, -1]
        return wide


def smooth_gradient(point: Point, penalty: Penalty) -> np.ndarray:
    """Return the gradient of the objective's smooth part, which is the loss plus the L2 penalty."""
    return point.loss.gradient + penalty.l2 * point.coef


def log_class_priors(loss: Loss) -> list[float]:
    """Return the log-probabilities that the null model predicts. That of an absent class underflows."""
    totals = loss.class_totals.tolist() if loss.has_intercept else [1.0] * loss.n_classes
    total = sum(totals)
    return [math.log(max(weight / total, LEAST_PRIOR)) for weight in totals]


def null_loss(loss: Loss) -> float:
    """Return the null model's loss, if there are no offsets or bounds."""
    return -float(loss.class_totals @ log_class_priors(loss))

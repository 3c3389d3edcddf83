"""The elastic-net penalty and the bounds on coefficients."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from fastlogreg.caching import cached_property
from fastlogreg.kernels.tasks import by_columns
from fastlogreg.objective.vectors import inner


@dataclass(frozen=True, eq=False)
class Penalty:
    """P(W) = Σⱼ l1ⱼ·|Wⱼ|₁ + l2ⱼ/2·|Wⱼ|², with lowerⱼ ≤ Wⱼ ≤ upperⱼ.

    Wⱼ holds the coefficients of column j in all outputs. The arrays end with the intercept.
    """

    l1: np.ndarray
    l2: np.ndarray
    lower: np.ndarray
    upper: np.ndarray

    @classmethod
    def on_features(
        cls,
        n_features: int,
        l1: np.ndarray | float,
        l2: np.ndarray | float,
        lower: np.ndarray | float = -np.inf,
        upper: np.ndarray | float = np.inf,
    ) -> Self:
        """Return a penalty that leaves the intercept alone."""
        table = np.empty((4, n_features + 1))
        table[0, :-1], table[1, :-1], table[2, :-1], table[3, :-1] = l1, l2, lower, upper
        table[:, -1] = 0, 0, -np.inf, np.inf
        penalty = cls(table[0], table[1], table[2], table[3])
        if isinstance(l1, float) and isinstance(lower, float) and isinstance(upper, float):
            # Finding this from the arrays would be a thirtieth of a small fit.
            vars(penalty)["is_smooth"] = (l1, lower, upper) == (0, -np.inf, np.inf)
        return penalty

    @cached_property
    def smooth_columns(self) -> np.ndarray:
        """Marks the columns that have neither an L1 penalty nor a bound."""
        return (self.l1 == 0) & (self.lower == -np.inf) & (self.upper == np.inf)

    @cached_property
    def is_smooth(self) -> bool:
        return np.count_nonzero(self.smooth_columns) == len(self.l1)

    @cached_property
    def is_ridge(self) -> bool:
        """This tells whether every feature has an L2 penalty, and none has L1 or a bound."""
        return self.is_smooth and bool(self.l2[:-1].all())

    @cached_property
    def is_bounded(self) -> bool:
        return bool(self.lower.max() > -np.inf or self.upper.min() < np.inf)

    @cached_property
    def unpenalised_features(self) -> np.ndarray:
        """The features whose coefficients neither a penalty nor two bounds keep finite."""
        unpenalised = (self.l1[:-1] + self.l2[:-1] == 0).nonzero()[0]
        if not len(unpenalised):
            return unpenalised
        return unpenalised[self.upper[unpenalised] - self.lower[unpenalised] == np.inf]

    @cached_property
    def inverse_l2(self) -> np.ndarray:
        """1 / l2, or zero where there is no L2 penalty."""
        return np.divide(1, self.l2, out=np.zeros(len(self.l2)), where=self.l2 > 0)

    @cached_property
    def ends_at_zero(self) -> tuple[np.ndarray, np.ndarray]:
        """The lower and the upper bounds, each moved inwards to zero where the L1 penalty has a kink."""
        reach = np.where(self.l1 > 0, 0, np.inf)
        return np.maximum(self.lower, -reach), np.minimum(self.upper, reach)

    def columns(self, subset: np.ndarray) -> Self:
        """Restrict the penalty to these features and the intercept."""
        kept = np.append(subset, -1)
        return type(self)(self.l1[kept], self.l2[kept], self.lower[kept], self.upper[kept])

    def __getitem__(self, index: Any) -> Self:
        """Return a view of a slice of the columns, for `by_columns`. It need not end with the intercept."""
        part = type(self)(self.l1[index], self.l2[index], self.lower[index], self.upper[index])
        vars(part).update(
            is_smooth=self.is_smooth, is_bounded=self.is_bounded, inverse_l2=self.inverse_l2[index]
        )
        return part

    def value(self, coef: np.ndarray) -> float:
        def of_chunk(coef: np.ndarray, penalty: Penalty) -> float:
            ridge = inner(penalty.l2 * coef, coef) / 2
            return ridge if penalty.is_smooth else ridge + sum((np.abs(coef) @ penalty.l1).tolist())

        return sum(by_columns(of_chunk, coef, self, operations=3))

    def change(self, coef: np.ndarray, step: np.ndarray) -> float:
        """Return P(coef + step) − P(coef), without the cancellation of subtracting the two."""

        def of_chunk(coef: np.ndarray, step: np.ndarray, penalty: Penalty) -> float:
            weighted_step = penalty.l2 * step
            ridge = inner(weighted_step, coef) + inner(weighted_step, step) / 2
            return ridge if penalty.is_smooth else ridge + penalty.l1_change(coef, step)

        return sum(by_columns(of_chunk, coef, step, self, operations=4))

    def l1_change(self, coef: np.ndarray, step: np.ndarray) -> float:
        return sum(((np.abs(coef + step) - np.abs(coef)) @ self.l1).tolist())

    def clip(self, coef: np.ndarray) -> np.ndarray:
        return coef if self.is_smooth or not self.is_bounded else np.clip(coef, self.lower, self.upper)

    def min_norm_subgradient(self, coef: np.ndarray, loss_gradient: np.ndarray) -> np.ndarray:
        """Return the objective's smallest subgradient, which is zero only at the optimum."""
        gradient = loss_gradient + self.l2 * coef
        if self.is_smooth:
            return gradient
        gradient += self.l1 * np.sign(coef)
        kink = self.l1 * (coef == 0)
        upwards = np.minimum(gradient + kink, 0)
        downwards = np.maximum(gradient - kink, 0)
        if not self.is_bounded:
            return upwards + downwards
        return np.where(coef < self.upper, upwards, 0) + np.where(coef > self.lower, downwards, 0)

    def orthant(self, signs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the lower and upper ends of the box in which P is smooth for coefficients of these signs."""
        least_positive, greatest_negative = self.ends_at_zero
        lower = np.where(signs >= 0, least_positive, self.lower)
        upper = np.where(signs <= 0, greatest_negative, self.upper)
        return lower, upper

    def best_shifts(self, coef: np.ndarray) -> np.ndarray:
        """Return for each column the c that minimises P(coef + c), where c is common to all K classes.

        With i of the shifted coefficients positive, the derivative vanishes at cᵢ = −mean − l1·(2i −
        K)/(K·l2). The minimum is the median of these K + 1 points and the K kinks. Among equal minima it is
        the smallest.
        """
        n_classes = len(coef)
        imbalance = (2 * np.arange(n_classes + 1)[:, None] - n_classes) / n_classes
        with_l2 = -coef.mean(axis=0) - imbalance * self.l1 * self.inverse_l2
        without_l2 = np.where(imbalance * self.l1 == 0, 0, np.copysign(np.inf, -imbalance))
        shifts = np.median(np.vstack([-coef, np.where(self.l2 > 0, with_l2, without_l2)]), axis=0)
        return np.clip(shifts, self.lower - coef.min(axis=0), self.upper - coef.max(axis=0))

    def balance(self, coef: np.ndarray) -> np.ndarray:
        """Make each smooth column sum to zero over the classes, in place. Softmax ignores such a shift."""
        if len(coef) > 1:
            coef -= np.einsum("kj->j", coef) * np.where(self.smooth_columns, 1 / len(coef), 0)
        return coef


def shrink(values: np.ndarray, threshold: np.ndarray | float) -> np.ndarray:
    """Apply the soft threshold, which is the proximal operator of the L1 penalty, to an array."""
    return values - np.clip(values, -threshold, threshold)

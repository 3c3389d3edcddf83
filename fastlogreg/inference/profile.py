"""Likelihood-ratio tests and profile intervals, from refits with some terms held still.

A term is one row of the summary's table here, as in `terms.py`.

Let f be the criterion, and P(t) its minimum with one term held at a distance t from its estimate. The ends of
an interval solve r(t) = z, where r = √(2·(P(t) − min f)) and z is a normal quantile. Since r is nearly
linear, Newton's method takes few refits. Firth's refits all keep the penalty of the whole model.
"""

from operator import attrgetter

import numpy as np

from fastlogreg.caching import cached_property
from fastlogreg.compat import ConvergenceWarning
from fastlogreg.inference.criteria import Criterion, firth_criterion
from fastlogreg.inference.firth import is_worth_restarting
from fastlogreg.inference.local_minimum import Goal, Minimum, descend
from fastlogreg.inference.whitening import Whitening
from fastlogreg.kernels.arguments import ROUND_OFF
from fastlogreg.messages import warn
from fastlogreg.solvers.outcome import Status

# Refits aim for the first gap, in units of log-likelihood. The second will do if round-off stops them.
TARGET_GAP, REQUIRED_GAP = 1e-10, 1e-5
# Separated rows gain about 1 in log-odds at each step, and take a few dozen.
REFIT = Goal(
    lambda value: max(TARGET_GAP, ROUND_OFF * value), lambda value: max(REQUIRED_GAP, ROUND_OFF * value), 200
)
# A warm start that is this far above the optimum may be a poor one, and is compared with a cold start.
DOUBTFUL_RISE = 10.0
# Once r is this close to z, one more Newton step for t leaves an error of about its square.
ROOT_TOLERANCE = 1e-4
# This many refits are enough to bracket an end and bisect down to round-off.
MOST_REFITS = 80
# Until an end is bracketed, the distance grows by at most this factor.
GROWTH = 3.0
# A separated term's end is infinite if r stays below FLAT out to FAR times the length of the whole estimate.
FLAT, FAR = 1e-2, 8.0
# Other local minima of Firth's criterion are sought from these multiples of the free part of the estimate.
RESTART_MULTIPLES = (0, 2, 4)
# The criterion may differ by this fraction between evaluations of the same data.
SAME_VALUE = 1e-9


class Profiler:
    """Refits a model, and so keeps its data. Terms are numbered as in `Summary.coef.ravel()`."""

    def __init__(self, criterion: Criterion, space: Whitening, coef: np.ndarray, reasons: np.ndarray) -> None:
        self.criterion = criterion
        self.space = space
        self.reasons = reasons
        self.estimate = space.coordinates(coef)
        self.value_at_estimate = criterion(space, self.estimate).value

    def check_data(self) -> None:
        """Raise ValueError if the data, which is not copied, has changed since the summary was made."""
        value = self.criterion(self.space, self.estimate).value
        if not abs(value - self.value_at_estimate) <= SAME_VALUE * self.value_at_estimate:
            raise ValueError(
                "The data was changed in place after summary was called, and likelihood-ratio tests and "
                "profile intervals need it as it was. Call summary again."
            )

    @cached_property
    def optimum(self) -> Minimum:
        """This is the estimate, polished to the accuracy of the refits."""
        return descend(self.criterion, self.space, self.criterion(self.space, self.estimate), REFIT)

    @cached_property
    def covariance(self) -> np.ndarray:
        """This is the inverse Hessian at the optimum, which predicts how the other terms follow one."""
        eigenvalues, directions = np.linalg.eigh(self.optimum.hessian)
        return directions / np.maximum(eigenvalues, ROUND_OFF) @ directions.T

    def refit(self, start: np.ndarray, free: np.ndarray) -> Minimum:
        """Minimise over `start` plus the span of the orthonormal columns of `free`."""
        point = self.criterion(self.space, start)
        if not point.value <= self.optimum.value + DOUBTFUL_RISE:
            cold = self.criterion(self.space, start - free @ (start @ free))
            point = min(cold, point, key=attrgetter("value"))
        return descend(self.criterion, self.space, point, REFIT, free)

    @cached_property
    def restarts(self) -> bool:
        """This tells whether a refit that decides a figure is repeated from other starts."""
        return self.criterion is firth_criterion and is_worth_restarting(self.space, self.optimum.theta)

    def lowest_refit(self, refit: Minimum, free: np.ndarray) -> Minimum:
        """Return `refit`, or a clearly lower local minimum under the same constraints if one is found."""
        if not self.restarts:
            return refit
        held_part = refit.theta - free @ (refit.theta @ free)
        for multiple in RESTART_MULTIPLES:
            start = held_part + multiple * free @ (self.optimum.theta @ free)
            other = descend(self.criterion, self.space, self.criterion(self.space, start), REFIT, free)
            if other.status is Status.CONVERGED and other.value < refit.value - REQUIRED_GAP:
                refit = other
        return refit

    def deviance(self, refit: Minimum) -> float:
        """Return twice the rise of the criterion above its optimum."""
        return max(0.0, 2 * (refit.value - self.optimum.value))

    def test(self, terms: np.ndarray) -> tuple[float, int]:
        """Return the likelihood-ratio statistic, and its degrees of freedom, for zeros in all these terms."""
        constraints = self.space.constraints(terms)
        if not len(constraints):
            return 0.0, 0
        held, free = split_directions(constraints)
        theta = self.optimum.theta
        responses = self.covariance @ held
        start = theta - responses @ np.linalg.lstsq(held.T @ responses, theta @ held)[0]
        refit = self.lowest_refit(self.refit(free @ (start @ free), free), free)
        statistic = self.deviance(refit) if refit.status is Status.CONVERGED else failed()
        return statistic, len(constraints)

    def interval(self, term: int, z: float) -> tuple[float, float]:
        """Return the values of a term at which the likelihood-ratio statistic reaches z²."""
        row = self.space.term_rows[term]
        length = float(np.linalg.norm(row))
        _, free = split_directions(row[None])
        is_separated = self.reasons[term] == "separated"
        down, up = (self.distance(sign * row / length, free, z, is_separated) for sign in (-1, 1))
        estimate = float(row @ self.optimum.theta)
        return estimate - length * down, estimate + length * up

    def distance(self, direction: np.ndarray, free: np.ndarray, z: float, is_separated: bool) -> float:
        """Return the t at which r(t) = z along a unit direction, by Newton's method within a bracket."""
        theta = self.optimum.theta
        size = float(np.linalg.norm(theta)) + 1
        variance = float(direction @ self.covariance @ direction)
        tangent = self.covariance @ direction / variance
        t = min(z * np.sqrt(variance), z * size)
        short, beyond = 0.0, np.inf  # the bracket: r(short) < z ≤ r(beyond)
        for _ in range(MOST_REFITS):
            refit = self.refit(theta + t * tangent, free)
            is_closed = beyond - short <= ROOT_TOLERANCE**2 * t
            is_end = is_closed or abs(np.sqrt(self.deviance(refit)) - z) <= ROOT_TOLERANCE
            if is_end and (lowest := self.lowest_refit(refit, free)) is not refit:
                refit = lowest
                is_end = False
                beyond = np.inf
            r = np.sqrt(self.deviance(refit))
            if r < z:
                short = t
            elif refit.status is Status.CONVERGED:
                beyond = t
            else:  # it is only an upper bound on P, so a shorter step is tried
                t = (short + t) / 2
                continue
            if is_separated and r < min(FLAT, z) and t > FAR * size:
                return np.inf
            derivative = float(refit.gradient @ direction)  # of P
            proposal = t + (z - r) * r / derivative if derivative > 0 and r > FLAT * z else np.inf
            if is_end:
                if refit.status is not Status.CONVERGED:
                    break
                return proposal if short <= proposal <= min(beyond, GROWTH * t) else t
            # The next start lies on the line through this refit. One beyond the end may be in another local
            # minimum, so it sets the line only while there is no refit short of the end.
            if r < z or not short:
                tangent = (refit.theta - theta) / t
            if not short < proposal < beyond:
                proposal = (short + beyond) / 2
            t = min(proposal, GROWTH * t)
        return failed()


def split_directions(constraints: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return orthonormal columns that span these independent rows, and others that span all the rest."""
    directions = np.linalg.qr(constraints.T, mode="complete")[0]
    return directions[:, : len(constraints)], directions[:, len(constraints) :]


def failed() -> float:
    """Warn that a refit has not converged, and return NaN in place of its result."""
    warn(
        "A refit for a likelihood-ratio test or a profile interval failed to converge, so that figure is "
        "NaN. Columns may be nearly collinear or hold extreme values.",
        ConvergenceWarning,
    )
    return np.nan

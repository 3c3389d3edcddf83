"""L-BFGS steps for two-class models with different targets on one dense X, which share every pass.

They also share a preconditioner. With G one sampled Hessian and L the ridge, model k's Hessian is taken to
be cₖ·G + L, where cₖ scales G to the model's total curvature. The models move in coordinates θ, with w = V·θ,
in which G and L are both diagonal. So the preconditioner of each is diagonal too.

Passes are in float32 until a model looks done, and then in float64, which gives the certificate of
`solvers/certificates/gradient_bound.py`. This only ever saves time: the driver finishes any other model.
"""

from dataclasses import dataclass, field

import numpy as np

from fastlogreg.deferred import linalg
from fastlogreg.objective.memory_loss import MemoryLoss
from fastlogreg.objective.penalised_loss import Objective
from fastlogreg.objective.several_models import SeveralModels
from fastlogreg.solvers.certificates.gradient_bound import GradientBound
from fastlogreg.solvers.methods.lbfgs import ROUGH_NOISE
from fastlogreg.solvers.methods.line_search import DEEPEST_CUT
from fastlogreg.solvers.subproblem.cholesky import cholesky, with_ridge
from fastlogreg.solvers.subproblem.lbfgs_memory import LbfgsMemory
from fastlogreg.solvers.tolerance import Stop

MOST_STEPS = 60
# A model stops after this many steps in a row that raise its objective.
MOST_FAILURES = 4
# The shared Hessian has this many terms for each coefficient, and at least LEAST_TERMS.
TERMS_PER_COEFFICIENT = 30
LEAST_TERMS = 5000
# Its diagonal is raised by this fraction, which is more than the round-off of float32.
DAMPING = 1e-6
# A model stops at this estimated gap, in allowed gaps. The second applies if a certificate may yet come.
CLOSE_ENOUGH = 1e-2
HOPELESS = 1e-8
# A rough gradient must give a bound this far within the allowed gap, so that the exact one will too.
ROUGH_MARGIN = 0.7


@dataclass
class Descent:
    """One model's progress. `position`, `gradient` and `step` are in the coordinates θ."""

    number: int  # of its target
    stop: Stop
    position: np.ndarray
    step: np.ndarray | float = 0.0  # to the point that the next pass evaluates
    value: float = np.inf
    gradient: np.ndarray | None = None
    gap: float = np.inf  # a bound, if the last pass was exact
    n_steps: int = 0
    n_failures: int = 0
    memory: LbfgsMemory = field(default_factory=LbfgsMemory)

    def accepts(self, value: float, gradient: np.ndarray) -> bool:
        """Move to the point that has been evaluated, or else shorten the step. Return whether it moved."""
        if not value <= self.value * (1 + ROUGH_NOISE):
            self.step = DEEPEST_CUT * self.step
            self.n_failures += 1
            return False
        if self.gradient is not None and isinstance(self.step, np.ndarray):
            self.memory.add(self.step, gradient - self.gradient)
            self.position = self.position + self.step
            self.n_steps += 1
        self.value = value
        self.gradient = gradient
        self.n_failures = 0
        return True

    def choose_step(self, diagonal: np.ndarray) -> float:
        """Find the next step, given the diagonal of the approximate Hessian. Return the estimated gap."""
        assert self.gradient is not None
        scale = 1.0
        if self.memory.pairs:
            move, change = self.memory.pairs[-1]
            scale = (move @ change) / (change**2 @ (1 / diagonal))
        self.step = self.memory.step(self.gradient, lambda vector: scale * vector / diagonal)
        return -float(self.step @ self.gradient)


class Lockstep:
    def __init__(self, objective: Objective, typical: np.ndarray) -> None:
        """The shared Hessian is that of `objective` at the coefficients `typical`."""
        loss, self.penalty = objective
        assert isinstance(loss, MemoryLoss)
        self.bound = GradientBound(loss, self.penalty)
        hessian = loss.evaluate(typical).hessian
        self.total_curvature = float(hessian.state.sum()) or 1.0  # type: ignore[attr-defined]
        gram = hessian.rough_matrix(max(LEAST_TERMS, TERMS_PER_COEFFICIENT * loss.n_coefficients))
        gram[np.diag_indices_from(gram)] += loss.column_bounds == 0  # an empty column has no gradient either
        # With G + L = R·Rᵀ, and U the eigenvectors of R⁻¹·L·R⁻ᵀ, the basis is V = R⁻ᵀ·U.
        factor = np.tril(cholesky(with_ridge(gram, self.penalty), DAMPING))
        inverse = linalg.solve_triangular(factor, np.eye(len(gram)), lower=True)
        root = inverse * np.sqrt(self.penalty.l2)
        ridge, rotation = np.linalg.eigh(root @ root.T)
        self.ridge = np.clip(ridge, 0, 1)  # VᵀLV, and so VᵀGV is 1 − ridge
        self.basis = inverse.T @ rotation
        self.inverse_basis = rotation.T @ factor.T

    def fit(
        self, several: SeveralModels, models: np.ndarray, starts: np.ndarray, stops: list[Stop]
    ) -> list[Descent]:
        """Improve a start for each of the `models`. A descent's `gap` is then a certificate, or infinite."""
        descents = list(map(Descent, models.tolist(), stops, starts @ self.inverse_basis.T))
        with np.errstate(all="ignore"):  # a step may overflow, and is then shortened
            if several.has_rough_passes:
                self.descend(several, descents, is_rough=True)
                for descent in descents:
                    descent.step = 0.0
                    descent.value = descent.gap = np.inf
                    descent.n_failures = 0
            if self.bound.applies or not several.has_rough_passes:
                self.descend(several, descents, is_rough=False)
        return descents

    def coefs(self, descents: list[Descent]) -> np.ndarray:
        """Return the coefficients at each one's position."""
        return np.array([descent.position for descent in descents]) @ self.basis.T

    def descend(self, several: SeveralModels, moving: list[Descent], is_rough: bool) -> None:
        l2 = self.penalty.l2
        while moving:
            coefs = np.array([descent.position + descent.step for descent in moving]) @ self.basis.T
            numbers = np.array([descent.number for descent in moving])
            losses, gradients, curvatures = several.evaluate(coefs, numbers, is_rough)
            values = losses + coefs**2 @ l2 / 2
            gradients = gradients + l2 * coefs
            still_moving = []
            for k, (descent, gradient) in enumerate(zip(moving, gradients @ self.basis, strict=True)):
                if descent.accepts(values[k], gradient):
                    descent.gap = self.bound.gap(gradients[k], curvatures[k])
                    if not self.goes_on(descent, curvatures[k], ROUGH_MARGIN if is_rough else 1):
                        continue
                if descent.n_failures < MOST_FAILURES:
                    still_moving.append(descent)
            moving = still_moving

    def goes_on(self, descent: Descent, total_curvature: float, margin: float) -> bool:
        """Return whether the model should take another step, and if so choose it."""
        allowed_gap = descent.stop.target_gap(descent.value)
        if descent.gap <= margin * allowed_gap or descent.n_steps >= min(MOST_STEPS, descent.stop.max_iter):
            return False
        diagonal = total_curvature / self.total_curvature * (1 - self.ridge) + self.ridge
        return descent.choose_step(diagonal) > allowed_gap * (
            HOPELESS if self.bound.applies else CLOSE_ENOUGH
        )

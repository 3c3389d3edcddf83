"""The coordinates in which models on tall dense data move in lockstep.

With G one sampled Hessian and L the ridge, model k's Hessian is taken to be cₖ·G + L, where cₖ scales G to
the model's total curvature. In the coordinates θ, with w = V·θ, both G and L are diagonal. So that is a
diagonal preconditioner for every model.

Passes are in float32 until the models look done. Then they are in float64, which gives the certificates.
"""

from functools import partial

import numpy as np

from fastlogreg.deferred import linalg
from fastlogreg.kernels.arguments import Targets
from fastlogreg.objective.memory_loss import MemoryHessian, MemoryLoss
from fastlogreg.objective.penalised_loss import Objective
from fastlogreg.objective.several_models import SeveralModels
from fastlogreg.paths.lockstep import Descent, Measurement, descend
from fastlogreg.solvers.certificates.gradient_bound import GradientBound
from fastlogreg.solvers.subproblem.cholesky import cholesky, with_ridge
from fastlogreg.solvers.subproblem.lbfgs_memory import LbfgsMemory
from fastlogreg.solvers.tolerance import Stop

# The shared Hessian has this many terms for each coefficient, and at least LEAST_TERMS.
TERMS_PER_COEFFICIENT = 30
LEAST_TERMS = 5000
# Its diagonal is raised by this fraction, which is more than the round-off of float32.
DAMPING = 1e-6
# A bound from float32 is multiplied by this, so that the one from float64 will be met too.
ROUGH_SAFETY = 1.5
# With fewer models than this, a pass is no quicker in float32.
FEWEST_ROUGH_MODELS = 6


class SharedBasis:
    models_per_pass = 64  # more gain little more

    def __init__(self, objective: Objective, typical: np.ndarray) -> None:
        """G is the Hessian of `objective` at the coefficients `typical`."""
        loss, self.penalty = objective
        assert isinstance(loss, MemoryLoss)
        self.loss = loss
        self.bound = GradientBound(loss, self.penalty)
        hessian = loss.evaluate(typical).hessian
        assert isinstance(hessian, MemoryHessian)
        self.total_curvature = float(hessian.state.sum()) or 1.0
        gram = hessian.rough_matrix(max(LEAST_TERMS, TERMS_PER_COEFFICIENT * loss.n_coefficients))
        gram[np.diag_indices_from(gram)] += loss.column_bounds == 0  # an empty column has no gradient either
        # With G + L = R·Rᵀ, and U the eigenvectors of R⁻¹·L·R⁻ᵀ, the basis is V = R⁻ᵀ·U.
        factor = np.tril(cholesky(with_ridge(gram, self.penalty), DAMPING))
        inverse = linalg.solve_triangular(factor, np.eye(len(gram)), lower=True)
        root = inverse * np.sqrt(self.penalty.l2)
        ridge, rotation = np.linalg.eigh(root @ root.T)
        self.ridge = np.clip(ridge, 0, 1)  # the diagonal of VᵀLV. That of VᵀGV is 1 − ridge.
        self.basis = inverse.T @ rotation
        self.inverse_basis = rotation.T @ factor.T

    def fit(
        self, targets: Targets, models: list[int], starts: np.ndarray, stops: list[Stop]
    ) -> tuple[list[Descent], np.ndarray]:
        """Improve a start for each of the `models`. Return their descents and their coefficients."""
        positions = starts @ self.inverse_basis.T
        descents = [Descent(*own, LbfgsMemory()) for own in zip(models, stops, positions, strict=True)]
        several = SeveralModels(self.loss, targets)
        if several.has_rough_passes:
            descend(partial(self.measure, several, True), descents, FEWEST_ROUGH_MODELS)
            for descent in descents:
                descent.forget_measurement()
        descend(partial(self.measure, several, False), descents)
        return descents, np.array([descent.position for descent in descents]) @ self.basis.T

    def measure(self, several: SeveralModels, is_rough: bool, descents: list[Descent]) -> list[Measurement]:
        coefs = np.array([descent.trial for descent in descents]) @ self.basis.T
        numbers = np.array([descent.number for descent in descents])
        losses, gradients, curvatures = several.evaluate(coefs, numbers, is_rough)
        values = losses + coefs**2 @ self.penalty.l2 / 2
        gradients = gradients + self.penalty.l2 * coefs
        gaps = map(self.bound.gap, gradients**2 @ self.penalty.inverse_l2, gradients[:, -1], curvatures)
        inverses = 1 / (np.outer(curvatures / self.total_curvature, 1 - self.ridge) + self.ridge)
        safety = ROUGH_SAFETY if is_rough else 1
        return [
            Measurement(value, gradient, safety * gap, inverse.__mul__)
            for value, gradient, gap, inverse in zip(
                values, gradients @ self.basis, gaps, inverses, strict=True
            )
        ]

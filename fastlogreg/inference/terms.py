"""The figures that a summary reports, as linear functions of the coefficients that solvers use."""

import numpy as np

from fastlogreg.deferred import sp
from fastlogreg.objective.interface import Loss


class Terms:
    """For each class against the base, these are the intercept and then the features."""

    def __init__(self, loss: Loss, base: int) -> None:
        self.loss = loss
        self.base = base
        n_features = loss.n_features
        outputs = np.delete(np.arange(loss.n_outputs), base) if loss.n_outputs > 1 else np.zeros(1, int)
        # The intercept's row undoes the centring, and each other row picks one coefficient.
        first = np.append(-loss.centre, 1) if loss.has_intercept else np.empty(0)
        sign = -1 if loss.n_outputs == 1 and base else 1
        values = np.tile(sign * np.append(first, np.ones(n_features)), len(outputs))
        columns = (
            np.append(np.arange(len(first)), np.arange(n_features)) + (n_features + 1) * outputs[:, None]
        )
        lengths = np.tile(
            np.append(np.full(int(loss.has_intercept), len(first)), np.ones(n_features, int)), len(outputs)
        )
        starts = np.append(0, np.cumsum(lengths))
        # It applies to flattened coefficients that are `against_base`.
        self.contrasts = sp.csr_array((values, columns.ravel(), starts), (len(lengths), loss.n_coefficients))
        self.contrasts.eliminate_zeros()

    def __len__(self) -> int:
        return self.contrasts.shape[0]

    def against_base(self, coefs: np.ndarray) -> np.ndarray:
        """Subtract the base class's coefficients from those of all, in each flattened model of `coefs`."""
        if self.loss.n_outputs == 1:
            return coefs
        by_class = coefs.reshape(-1, self.loss.n_outputs, self.loss.n_features + 1)
        return (by_class - by_class[:, [self.base]]).reshape(coefs.shape)

    def values(self, coef: np.ndarray) -> np.ndarray:
        return self.contrasts @ self.against_base(coef.ravel())

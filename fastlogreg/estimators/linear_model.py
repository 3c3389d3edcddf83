"""From the user's rows and the current `coef_` and `intercept_` to what prediction takes."""

from typing import Any

import numpy as np

from fastlogreg.compat import NotFittedError
from fastlogreg.deferred import is_sparse_matrix
from fastlogreg.design.best_classes import Scoring
from fastlogreg.design.sparse_coef import with_dense_coef
from fastlogreg.estimators.settings import coefficient_names
from fastlogreg.frames.matching import warn_of_names
from fastlogreg.frames.readers.tables import read
from fastlogreg.inputs.alignment import misalignment
from fastlogreg.inputs.arrays import check_matrix, check_offsets
from fastlogreg.inputs.containers import is_frame
from fastlogreg.messages import warn


def as_coefficients(coef: Any, intercept: Any) -> tuple[Any, np.ndarray]:
    """Return `coef_`, which may be CSR, and `intercept_` as float64, outputs × features and outputs."""
    if type(coef) is not np.ndarray and is_sparse_matrix(coef):
        coef = coef.tocsr().astype(np.float64, copy=False)
    else:
        coef = np.array(coef, np.float64, copy=None, ndmin=2)
    intercept = np.array(intercept, np.float64, ndmin=1)
    n_outputs = coef.shape[0]
    if coef.ndim != 2 or intercept.shape not in ((n_outputs,), (1,)):
        raise ValueError(f"coef_ of shape {coef.shape} does not match intercept_ of shape {intercept.shape}.")
    return coef, intercept if len(intercept) == n_outputs else intercept.repeat(n_outputs)


class LinearModel:
    coef_: Any
    intercept_: Any
    n_jobs: int | None

    @property
    def coef_names_(self) -> np.ndarray:
        """The name of each column of `coef_`."""
        return coefficient_names(getattr(self, "encoder_", None), self._stored_coefficients()[0].shape[1])

    def _not_fitted(self) -> NotFittedError:
        return NotFittedError(f"This {type(self).__name__} is not fitted yet. Call `fit` first.")

    def _stored_coefficients(self) -> tuple[Any, np.ndarray]:
        """`coef_`, which may be CSR, and `intercept_` as float64, outputs × features and outputs."""
        try:
            return as_coefficients(self.coef_, self.intercept_)
        except AttributeError:
            raise self._not_fitted() from None

    def _snapshot(self, X: Any) -> tuple[Any, Any, np.ndarray, Any]:
        """Return X, and the coefficients, intercept and encoder with which to predict it."""
        return X, *self._stored_coefficients(), getattr(self, "encoder_", None)

    def _check_width(self, found: int, expected: int) -> None:
        if found != expected:
            raise ValueError(
                f"X has {found} features, but {type(self).__name__} is expecting {expected} "
                "features as input."
            )

    def _warn_if_names_are_lost(self, X: Any, encoder: Any) -> None:
        """Warn if only one of the training rows and X, which bypasses the encoder, has column names."""
        if encoder and hasattr(encoder, "feature_names_in_"):
            warn_of_names(type(self).__name__, was_named=True)
        elif type(X) is not np.ndarray and is_frame(X) and read(X).is_named:
            warn_of_names(type(self).__name__, was_named=False)

    def _scoring(self, X: Any, offset: Any, n_offsets: int | None = None) -> Scoring:
        """Check and encode the rows to be predicted. Each has `n_offsets`, or else one for each output."""
        X, coef, intercept, encoder = self._snapshot(X)
        if offset is not None and (warning := misalignment(("X", "offset"), (X, offset))):
            warn(warning)
        if offset is None and getattr(self, "needs_offset_", False):
            raise ValueError(
                "This model was fitted with an offset, so it needs one to predict: pass offset=."
            )
        if encoder and (is_frame(X) or not encoder.passes_through):
            dense = coef if type(coef) is np.ndarray else coef.toarray()
            X, coef = encoder.transform_for_scoring(X, dense, self.n_jobs)
        else:
            given = X
            X = check_matrix(X, keep_coo=True)
            self._check_width(X.shape[1], coef.shape[1])
            self._warn_if_names_are_lost(given, encoder)
            if type(coef) is not np.ndarray:
                X, coef = with_dense_coef(X, coef)
        return X, coef, intercept, check_offsets(offset, X.shape[0], n_offsets or len(intercept))

"""Prediction from `coef_`, `intercept_` and `classes_`, read afresh at every call."""

from typing import Any

import numpy as np
import scipy.sparse as sp

from fastlogreg.compat import BaseEstimator, ClassifierMixin, NotFittedError
from fastlogreg.data.prediction import predict_rows
from fastlogreg.estimators.settings import coefficient_names
from fastlogreg.inputs.arrays import check_matrix, check_offsets
from fastlogreg.inputs.frames import is_frame
from fastlogreg.kernels.link import LOG_PROBABILITIES, MARGINS, PROBABILITIES
from fastlogreg.metrics import accuracy


class LinearClassifier(ClassifierMixin, BaseEstimator):
    coef_: Any
    intercept_: Any
    classes_: np.ndarray
    n_jobs: int | None

    def decision_function(self, X: Any, *, offset: Any = None) -> np.ndarray:
        """The log-odds of `classes_[1]` for each row, or with more classes a score for each row and class.

        Parameters
        ----------
        X : array, sparse matrix or data frame of shape (n_samples, n_features)
        offset : array of shape (n_samples,), or (n_samples, n_classes) with more than two classes
            Added to the scores. Required if the model was fitted with one.
        """
        margins = self._predict(X, offset, MARGINS)
        return margins[:, 0] if margins.shape[1] == 1 else margins

    def predict_proba(self, X: Any, *, offset: Any = None) -> np.ndarray:
        """The probability of each class, in the order of `classes_`. Parameters as in `decision_function`."""
        return self._predict(X, offset, PROBABILITIES)

    def predict_log_proba(self, X: Any, *, offset: Any = None) -> np.ndarray:
        """The logarithms of `predict_proba`, finite even where the probability rounds to zero."""
        return self._predict(X, offset, LOG_PROBABILITIES)

    def predict(self, X: Any, *, offset: Any = None) -> np.ndarray:
        """The most probable class of each row. Parameters as in `decision_function`."""
        margins = self._predict(X, offset, MARGINS)
        best = (margins[:, 0] > 0).view(np.uint8) if margins.shape[1] == 1 else margins.argmax(axis=1)
        return np.asarray(self.classes_).take(best)

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, offset: Any = None) -> float:
        """The weighted share of rows whose class is predicted correctly."""
        return accuracy(y, self.predict(X, offset=offset), sample_weight=sample_weight)

    @property
    def coef_names_(self) -> np.ndarray:
        """The name of each column of `coef_`."""
        return coefficient_names(getattr(self, "encoder_", None), self._coefficients()[0].shape[1])

    def _coefficients(self) -> tuple[np.ndarray, np.ndarray]:
        """`coef_` and `intercept_` as float64, outputs × features and outputs."""
        try:
            coef, intercept = self.coef_, self.intercept_
        except AttributeError:
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call `fit` first.") from None
        if type(coef) is not np.ndarray and sp.issparse(coef):
            coef = coef.toarray()
        coef, intercept = (
            np.array(coef, np.float64, copy=None, ndmin=2),
            np.array(intercept, np.float64, ndmin=1),
        )
        if coef.ndim != 2 or intercept.shape not in ((len(coef),), (1,)):
            raise ValueError(
                f"coef_ of shape {coef.shape} does not match intercept_ of shape {intercept.shape}."
            )
        return coef, intercept if len(intercept) == len(coef) else intercept.repeat(len(coef))

    def _predict(self, X: Any, offset: Any, kind: int) -> np.ndarray:
        coef, intercept = self._coefficients()
        if offset is None and getattr(self, "needs_offset_", False):
            raise ValueError(
                "This model was fitted with an offset, so it needs one to predict: pass offset=."
            )
        encoder = getattr(self, "encoder_", None)
        if encoder and (is_frame(X) or encoder.missing == "indicator" or encoder.is_level_.any()):
            X, coef = encoder.transform_for_scoring(X, coef)
        else:
            X = check_matrix(X)
            if X.shape[1] != coef.shape[1]:
                raise ValueError(
                    f"X has {X.shape[1]} features, but {type(self).__name__} is expecting {coef.shape[1]} "
                    "features as input."
                )
        offsets = check_offsets(offset, X.shape[0], len(intercept))
        return predict_rows(X, coef, intercept, offsets, kind, self.n_jobs)

    def _adopt(self, attributes: dict[str, Any]) -> None:
        """Replace all that an earlier fit learned."""
        for name in [name for name in vars(self) if name.endswith("_") and not name.startswith("_")]:
            delattr(self, name)
        self.__dict__.update(attributes)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

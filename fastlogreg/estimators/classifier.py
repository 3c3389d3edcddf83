"""Prediction from `coef_`, `intercept_` and `classes_`, read afresh at every call."""

import inspect
import os
from collections.abc import Callable
from copy import deepcopy
from typing import Any, Self

import numpy as np

from fastlogreg.compat import ClassifierMixin, NotFittedError
from fastlogreg.deferred import is_sparse_matrix, sp
from fastlogreg.design.prediction import predict_rows
from fastlogreg.design.sparse_coef import with_dense_coef
from fastlogreg.estimators.export import as_sklearn
from fastlogreg.estimators.settings import Settings, coefficient_names
from fastlogreg.frames.matching import warn_of_names
from fastlogreg.frames.readers.tables import read
from fastlogreg.inputs.alignment import misalignment
from fastlogreg.inputs.arrays import check_matrix, check_offsets
from fastlogreg.inputs.batch import check_batch
from fastlogreg.inputs.containers import is_dask, is_frame
from fastlogreg.inputs.labels import encode_known_labels
from fastlogreg.kernels.arguments import LOG_PROBABILITIES, MARGINS, PROBABILITIES
from fastlogreg.messages import warn
from fastlogreg.pickling import VersionedEstimator
from fastlogreg.storage import model_file

# Parameters that may hold any object. No prediction depends on them, so a model can be saved without them.
DISPENSABLE_PARAMETERS = ("cv", "scoring", "random_state")
PREDICTED_WITH = ("classes_", "encoder_", "needs_offset_")  # besides the coefficients
STREAM_STATE = ("_stream", "_curvature", "_scaling")


def is_learned(name: str) -> bool:
    return name.endswith("_") and not name.startswith("_")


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


class LinearClassifier(ClassifierMixin, VersionedEstimator):
    coef_: Any
    intercept_: Any
    classes_: np.ndarray
    n_jobs: int | None

    def decision_function(self, X: Any, *, offset: Any = None) -> np.ndarray:
        """The log-odds of `classes_[1]` for each row, or with more classes a score for each row and class.

        Parameters
        ----------
        X : array, sparse matrix or data frame of shape (n_samples, n_features)
            A dict is one row, and a list of dicts is several. A Dask collection gives a lazy Dask array.
        offset : array of shape (n_samples,), or (n_samples, n_classes) with more than two classes
            Added to the scores. Required if the model was fitted with one.
        """
        if is_dask(X):
            return self._lazily("decision_function", X, offset)
        margins = self._predict(X, offset, MARGINS)
        return margins[:, 0] if margins.shape[1] == 1 else margins

    def predict_proba(self, X: Any, *, offset: Any = None) -> np.ndarray:
        """The probability of each class, in the order of `classes_`. Parameters as in `decision_function`."""
        if is_dask(X):
            return self._lazily("predict_proba", X, offset)
        return self._predict(X, offset, PROBABILITIES)

    def predict_log_proba(self, X: Any, *, offset: Any = None) -> np.ndarray:
        """The logarithms of `predict_proba`, finite even where the probability rounds to zero."""
        if is_dask(X):
            return self._lazily("predict_log_proba", X, offset)
        return self._predict(X, offset, LOG_PROBABILITIES)

    def predict(self, X: Any, *, offset: Any = None) -> np.ndarray:
        """The most probable class of each row. Parameters as in `decision_function`."""
        if is_dask(X):
            return self._lazily("predict", X, offset)
        margins = self._predict(X, offset, MARGINS)
        best = margins[:, 0] > 0.0 if margins.shape[1] == 1 else margins.argmax(axis=1)
        return self._classes(margins.shape[1]).take(best)

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, offset: Any = None) -> float:
        """The weighted fraction of rows whose class is predicted correctly. y may hold only `classes_`."""
        if is_dask(X):
            from fastlogreg.out_of_core.dask_blocks import count_correct_by_block

            count_correct = self._for_workers()._count_correct
            correct, total = count_correct_by_block(count_correct, X, y, sample_weight, offset)
        else:
            correct, total = self._count_correct(X, y, sample_weight, offset)
        if not total:
            raise ValueError("X is empty, or the sample weights are all zero.")
        return float(correct / total)

    def sparsify(self) -> Self:
        """Hold `coef_` as a CSR matrix, which is smaller if most of it is zero. Predictions stay the same."""
        self.coef_ = sp.csr_matrix(self._stored_coefficients()[0])
        return self

    def densify(self) -> Self:
        """Hold `coef_` as an array again."""
        self.coef_ = self._coefficients()[0]
        return self

    def save(self, path: str | os.PathLike[str], metadata: Any = None) -> None:
        """Write the model to one file, without pickle, for `fastlogreg.load`.

        An existing file is replaced in one step, or stays as it was if saving fails.

        Parameters
        ----------
        path : str or path
        metadata : JSON value, default=None
            Becomes the loaded model's `metadata_`. None keeps the `metadata_` that this model has.
        """
        self._check_fitted()
        kind = next(kind for kind in type(self).__mro__ if kind.__module__.partition(".")[0] == "fastlogreg")
        parameters = {name: getattr(self, name) for name in inspect.signature(kind).parameters}
        for name in DISPENSABLE_PARAMETERS:
            try:
                model_file.encode(parameters.get(name), {})
            except model_file.Unstorable as error:
                warn(f"The loaded model will have the default {name}, because {error}.")
                del parameters[name]
        model = self._at_rest()
        attributes = {name: value for name, value in vars(model).items() if is_learned(name)}
        attributes |= {"coef_": model.coef_, "intercept_": model.intercept_}
        own = attributes.pop("metadata_", None)
        attributes |= model._stream_state()
        model_file.write(path, kind.__name__, parameters, attributes, own if metadata is None else metadata)

    def to_sklearn(self) -> Any:
        """A fitted copy of scikit-learn's own class, for tools that check `isinstance`, such as skl2onnx.

        Returns
        -------
        sklearn.linear_model.LogisticRegression
            If this model encodes categories or fills gaps, a Pipeline of its Encoder and that estimator.
        """
        self._check_fitted()
        return as_sklearn(self, *self._coefficients(), self._settings())

    @property
    def coef_names_(self) -> np.ndarray:
        """The name of each column of `coef_`."""
        return coefficient_names(getattr(self, "encoder_", None), self._stored_coefficients()[0].shape[1])

    def _settings(self) -> Settings:
        """The checked parameters, with the `C` and `l1_ratio` that are in force."""
        raise NotImplementedError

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

    def _at_rest(self) -> Self:
        """Return the model, or a copy of it if another thread could be changing it."""
        return self

    def _stream_state(self) -> dict[str, Any]:
        """Return what a model file holds so that `partial_fit` can go on, by the names in STREAM_STATE."""
        return {}

    def _resume(self, stored: dict[str, Any]) -> None:
        """Take up what `_stream_state` returned."""

    def _coefficients(self) -> tuple[np.ndarray, np.ndarray]:
        """As `_stored_coefficients`, but always dense."""
        coef, intercept = self._stored_coefficients()
        return coef if type(coef) is np.ndarray else coef.toarray(), intercept

    def _classes(self, n_outputs: int) -> np.ndarray:
        if not hasattr(self, "classes_"):
            raise self._not_fitted()
        classes = np.asarray(self.classes_)
        if classes.shape != (max(2, n_outputs),):
            raise ValueError(f"coef_ has {n_outputs} row(s), but classes_ has shape {classes.shape}.")
        return classes

    def _check_fitted(self) -> None:
        self._classes(len(self._stored_coefficients()[1]))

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

    def _predict(self, X: Any, offset: Any, kind: int) -> np.ndarray:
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
        offsets = check_offsets(offset, X.shape[0], len(intercept))
        return predict_rows(X, coef, intercept, offsets, kind, self.n_jobs)

    def _count_correct(
        self, X: Any, y: Any, sample_weight: Any, offset: Any, notify: Callable[[str], None] = warn
    ) -> np.ndarray:
        """Return the weight of the rows that are predicted correctly, and that of all the rows."""
        if not hasattr(self, "classes_"):
            raise self._not_fitted()
        classes = np.asarray(self.classes_)
        batch = check_batch(X, y, sample_weight, offset, classes=classes, notify=notify)
        _, labels, weights = batch.outcomes
        is_correct = encode_known_labels(self.predict(X, offset=batch.offsets), classes) == labels
        if weights is None:
            return np.array([np.count_nonzero(is_correct), len(labels)])
        return np.array([(weights * is_correct).sum(), weights.sum()])

    def _lazily(self, method: str, X: Any, offset: Any) -> Any:
        from fastlogreg.out_of_core.dask_blocks import lazy_rows

        return lazy_rows(getattr(self._for_workers(), method), X, offset)

    def _for_workers(self) -> "LinearClassifier":
        """Just what prediction needs, as it is now, on one thread: the model may change before tasks run."""
        current = self._at_rest()
        model = LinearClassifier()
        model.n_jobs, model.coef_, model.intercept_ = 1, *(a.copy() for a in current._stored_coefficients())
        model.__dict__.update(
            {name: deepcopy(value) for name, value in vars(current).items() if name in PREDICTED_WITH}
        )
        return model

    def _adopt(self, attributes: dict[str, Any]) -> None:
        """Replace all that an earlier fit learned."""
        for name in [name for name in vars(self) if name[-1] == "_" and name not in attributes]:
            if is_learned(name):
                delattr(self, name)
        self.__dict__.pop("_stream", None)
        self.__dict__.pop("_scaling", None)
        self.__dict__.update(attributes)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        encoder = getattr(self, "encoder", None)
        tags.input_tags.allow_nan = getattr(encoder, "missing", None) == "indicator"
        return tags

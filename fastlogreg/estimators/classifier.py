"""Prediction from `coef_`, `intercept_` and `classes_`, read afresh at every call."""

import inspect
import os
from collections.abc import Callable
from copy import deepcopy
from typing import Any, Self

import numpy as np

from fastlogreg.compat import ClassifierMixin
from fastlogreg.deferred import sp
from fastlogreg.design.best_classes import best_class, best_classes
from fastlogreg.design.prediction import predict_rows
from fastlogreg.estimators.export import as_sklearn
from fastlogreg.estimators.handover import Handover
from fastlogreg.estimators.settings import Settings, is_whole, require
from fastlogreg.inputs.batch import check_batch
from fastlogreg.inputs.containers import is_dask, refuse_dask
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


class LinearClassifier(Handover, ClassifierMixin, VersionedEstimator):
    classes_: np.ndarray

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
        scoring = self._scoring(X, offset)
        return self._classes(len(scoring[2])).take(best_class(scoring, self.n_jobs))

    def predict_top_k(self, X: Any, k: int, *, offset: Any = None) -> tuple[np.ndarray, np.ndarray]:
        """The k most probable classes of each row, best first. Other parameters as in `decision_function`.

        Returns
        -------
        labels, probabilities : arrays of shape (n_samples, k)
        """
        refuse_dask(X, "predict_top_k", "Call it on each block.")
        scoring = self._scoring(X, offset)
        classes = self._classes(len(scoring[2]))
        require(
            is_whole(k) and k is not True and 1 <= k <= len(classes),
            "k",
            k,
            f"a whole number from 1 to {len(classes)}",
        )
        positions, probabilities = best_classes(scoring, int(k), self.n_jobs)
        return classes.take(positions), probabilities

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
        kind, parameters = self._storable_parameters()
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

    def _settings(self) -> Settings:
        """The checked parameters, with the `C` and `l1_ratio` that are in force."""
        raise NotImplementedError

    def _storable_parameters(self) -> tuple[type, dict[str, Any]]:
        """Return this package's class of the model, and the parameters that a model file can hold."""
        kind = next(kind for kind in type(self).__mro__ if kind.__module__.partition(".")[0] == "fastlogreg")
        parameters = {name: getattr(self, name) for name in inspect.signature(kind).parameters}
        for name in DISPENSABLE_PARAMETERS:
            try:
                model_file.encode(parameters.get(name), {})
            except model_file.Unstorable as error:
                warn(f"The loaded model will have the default {name}, because {error}.")
                del parameters[name]
        return kind, parameters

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

    def _predict(self, X: Any, offset: Any, kind: int) -> np.ndarray:
        return predict_rows(*self._scoring(X, offset), kind, self.n_jobs)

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

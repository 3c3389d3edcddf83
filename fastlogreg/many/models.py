"""The result of `fit_many`."""

import os
from collections.abc import Iterator, Mapping
from copy import copy, deepcopy
from datetime import date
from numbers import Number
from typing import Any, Self

import numpy as np

from fastlogreg.caching import cached_property
from fastlogreg.deferred import special
from fastlogreg.design.matrix import MARGINS_NOT_FINITE
from fastlogreg.design.own_products import own_products
from fastlogreg.design.prediction import predict_rows
from fastlogreg.estimators.classifier import is_learned
from fastlogreg.estimators.linear_model import LinearModel
from fastlogreg.estimators.logistic import LogisticRegression
from fastlogreg.frames.products import TableProducts
from fastlogreg.inference.reports import as_frame
from fastlogreg.inputs.alignment import misalignment
from fastlogreg.inputs.containers import refuse_dask
from fastlogreg.kernels.arguments import MARGINS
from fastlogreg.kernels.tasks import by_rows, using_threads
from fastlogreg.many.grouping import as_keys, model_of_each_row, plain_key, split_off_groups
from fastlogreg.messages import unused_name, warn
from fastlogreg.pickling import FORMAT_VERSION, VERSION_KEY, public, without_version
from fastlogreg.storage import model_file
from fastlogreg.storage.values import dict_of

# The attributes with one entry for each model, besides the standard errors, which may be None.
PER_MODEL = ("keys_", "intercept_", "status_", "converged_", "n_iter_", "solver_", "weight_seen_")
# Those that every model has in common.
SHARED = ("classes_", "encoder_", "needs_offset_", "n_features_in_", "feature_names_in_")


def unfitted_copy(model: Any) -> LogisticRegression:
    """Return a model with the same parameters, or raise TypeError if it is of another kind."""
    if not isinstance(model, LogisticRegression):
        raise TypeError(
            f"The model must be an instance of fastlogreg.LogisticRegression, but is a {type(model)}."
        )
    return type(model)(**deepcopy(model.get_params(deep=False)))


@public
class ManyModels(LinearModel, Mapping[Any, LogisticRegression]):
    """Two-class models from `fit_many`. It maps each key to a copy of its `LogisticRegression`.

    Attributes
    ----------
    keys_ : array of shape (n_models,)
        The sorted values of `by`, or else the names or positions of the columns.
    coef_ : float64 array of shape (n_models, n_coefficients)
    intercept_ : float64 array of shape (n_models,)
    std_err_, intercept_std_err_ : arrays of the same shapes, or None
        From the Hessian, with weights as frequencies. NaN for a coefficient that the data do not determine.
        None under a penalty, bounds or class weights, and past the size that `summary` takes.
    status_ : array of str
        "converged", "one class", "no rows", "separated", "out of iterations", "stalled" or "unrepresentable".
    converged_, n_iter_, solver_, weight_seen_ : arrays of shape (n_models,)
    classes_, coef_names_, encoder_, feature_names_in_, n_features_in_, needs_offset_
        As in each model.
    model : LogisticRegression
        Unfitted, with the parameters of them all.
    """

    keys_: np.ndarray
    status_: np.ndarray
    classes_: np.ndarray
    n_features_in_: int
    feature_names_in_: np.ndarray
    std_err_: np.ndarray | None
    intercept_std_err_: np.ndarray | None

    def __init__(self, model: LogisticRegression, attributes: dict[str, Any]) -> None:
        self.model = model
        self.n_jobs = model.n_jobs
        vars(self).update(attributes)

    def __len__(self) -> int:
        return len(self.keys_)

    def __iter__(self) -> Iterator[Any]:
        return iter(as_keys(self.keys_))

    def __contains__(self, key: Any) -> bool:
        return plain_key(key) in self._positions

    def __getitem__(self, key: Any) -> LogisticRegression:
        if key not in self:
            raise KeyError(f"No model has the key {key!r}.")
        k = self._positions[plain_key(key)]
        state = vars(self)
        own = {name: state[name][k].item() for name in ("converged_", "solver_", "weight_seen_")}
        own |= {name: state[name][k : k + 1].copy() for name in ("coef_", "intercept_", "n_iter_")}
        model = unfitted_copy(self.model)
        model._adopt(own | {name: copy(state[name]) for name in SHARED if name in state})
        return model

    __eq__ = object.__eq__  # a mapping's own would build every model
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        n_converged = np.count_nonzero(self.status_ == "converged")
        return f"<{len(self):,} models of {self.model!r}, {n_converged:,} converged>"

    def decision_function(self, X: Any, by: Any = None, *, offset: Any = None) -> np.ndarray:
        """The log-odds of `classes_[1]`, as rows × models. With `by`, each row gets only its own model's.

        Parameters
        ----------
        X : array, sparse matrix or data frame of shape (n_samples, n_features)
        by : array of shape (n_samples,) or str, default=None
            Each row's key, or the name of the column of X that holds it. A key without a model is refused.
        offset : array of shape (n_samples,), default=None
            Required if the models were fitted with one.
        """
        refuse_dask(X, "ManyModels", "Predict each block by itself.")
        if by is None:
            X, coef, intercept, offsets = self._scoring(X, offset, n_offsets=1)
            margins = predict_rows(X, coef, intercept, None, MARGINS, self.n_jobs)
            return margins if offsets is None else np.add(margins, offsets.T, out=margins)
        if warning := misalignment(("X", "by"), (X, by)):
            warn(warning)
        X, by = split_off_groups(X, by)
        X, coef, intercept, offsets = self._scoring(X, offset, n_offsets=1)
        with using_threads(self.n_jobs):
            models = model_of_each_row(by, X.shape[0], self._positions)
            if coef is not None:
                products = own_products(X, coef, models)
            else:
                products = X.own(models) if isinstance(X, TableProducts) else X[np.arange(len(X)), models]
        margins = products + intercept[models] + (0 if offsets is None else offsets[0])
        if not np.isfinite(margins).all():
            raise ValueError(MARGINS_NOT_FINITE)
        return margins

    def predict_proba(self, X: Any, by: Any = None, *, offset: Any = None) -> np.ndarray:
        """The probability of `classes_[1]`. Parameters and shape as in `decision_function`."""
        margins = self.decision_function(X, by, offset=offset)
        with using_threads(self.n_jobs):
            return by_rows(special.expit, margins, margins, operations=10)

    def to_frame(self, backend: str = "pandas") -> Any:
        """A "pandas", "polars" or "pyarrow" table with a row for each model, and its key as pandas' index.

        The columns are the status, the intercept and the coefficients, and then any standard errors.
        """
        names = self.coef_names_.tolist()
        figures = {unused_name("intercept", names): self.intercept_} | dict(
            zip(names, self.coef_.T, strict=True)
        )
        if self.std_err_ is not None:
            errors = zip(list(figures), [self.intercept_std_err_, *self.std_err_.T], strict=True)
            figures |= {unused_name(f"std_err({name})", figures): values for name, values in errors}
        key = unused_name("key", figures)
        keys = self.keys_.tolist() if self.keys_.dtype.kind in "OU" else self.keys_
        if backend != "pandas" and not all(isinstance(own, str | Number | date | np.generic) for own in keys):
            keys = list(map(str, keys))  # as for tuples, and pandas' periods and intervals
        return as_frame(
            {key: keys}, {unused_name("status", figures): self.status_.tolist()} | figures, backend
        )

    def save(self, path: str | os.PathLike[str], metadata: Any = None) -> None:
        """Write all the models to one file for `fastlogreg.load`, as `LogisticRegression.save` does one."""
        attributes = {name: value for name, value in vars(self).items() if is_learned(name)}
        own = attributes.pop("metadata_", None)
        parameters = self.model._storable_parameters()[1]
        model_file.write(
            path, ManyModels.__name__, parameters, attributes, own if metadata is None else metadata
        )

    @classmethod
    def restored(cls, model: LogisticRegression, attributes: dict[str, Any]) -> Self:
        """Return the models that a file holds, or raise ValueError if their attributes disagree."""
        n_models, width = attributes["coef_"].shape
        shapes = dict.fromkeys(PER_MODEL, (n_models,)) | {"classes_": (2,)}
        if attributes["std_err_"] is not None:
            shapes |= {"std_err_": (n_models, width), "intercept_std_err_": (n_models,)}
        if wrong := [name for name, shape in shapes.items() if attributes[name].shape != shape]:
            raise ValueError(f"the shapes of {wrong} do not suit {n_models:,} models.")
        return cls(model, attributes)

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name != "_positions"}
        return state | {VERSION_KEY: FORMAT_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(without_version(state))

    @cached_property
    def _positions(self) -> dict[Any, int]:
        return dict_of((plain_key(key), k) for k, key in enumerate(self))

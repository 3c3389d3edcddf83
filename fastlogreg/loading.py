"""Reading a saved model."""

import os
from typing import Any

import numpy as np

from fastlogreg.deferred import is_sparse_matrix
from fastlogreg.design.wide_zeros import scattered
from fastlogreg.estimators.classifier import STREAM_STATE, is_learned
from fastlogreg.estimators.cross_validation import LogisticRegressionCV
from fastlogreg.estimators.logistic import LogisticRegression
from fastlogreg.many.models import ManyModels
from fastlogreg.storage import model_file
from fastlogreg.storage.array_members import count_entries
from fastlogreg.storage.values import COPIED_ENTRIES_PER_BYTE, are_numeric

MODELS = {kind.__name__: kind for kind in (LogisticRegression, LogisticRegressionCV)}
# A pandas Series is saved with its labels, but a fit reads these parameters by position.
READ_IN_ORDER = ("Cs", "alphas", "l1_ratios", "cv")
# These may have an entry for each hashed column. Resuming a stream reads only the other parameters.
PER_COLUMN = ("penalty_factor", "bounds")


def load(path: str | os.PathLike[str]) -> Any:
    """Read a file written by `model.save`. Nothing in the file is executed.

    Parameters
    ----------
    path : str or path

    Returns
    -------
    model : LogisticRegression, LogisticRegressionCV or ManyModels
        With the saved metadata, or None, as `metadata_`.

    Raises
    ------
    ValueError
        If the file is damaged, is no model file, or comes from a newer fastlogreg.
    """
    contents = model_file.read(path, READ_IN_ORDER)
    is_many = contents.kind == ManyModels.__name__
    if not (is_many or contents.kind in MODELS):
        raise ValueError(f"{path} holds a {contents.kind}, which this fastlogreg lacks. Upgrade fastlogreg.")
    model = LogisticRegression() if is_many else MODELS[contents.kind]()
    unknown = contents.parameters.keys() - model.get_params()
    unknown |= {name for name in contents.attributes if not (is_learned(name) or name in STREAM_STATE)}
    if unknown:
        raise ValueError(f"{path} sets {sorted(unknown)}, which this fastlogreg lacks. Upgrade fastlogreg.")
    model.set_params(**contents.parameters)
    try:
        if is_many:
            return ManyModels.restored(model, contents.attributes | {"metadata_": contents.metadata})
        restore(model, contents)
    except Exception as error:  # the values may have any type and size
        raise ValueError(f"{path} is damaged: {error}") from error
    return model


def restore(model: Any, contents: model_file.Contents) -> None:
    """Give the model its attributes and its stream, and check that they agree.

    The model's own methods convert and copy whole arrays, which could be far larger than the file. So they
    run on stand-ins: for `classes_`, and for a `coef_` that is mostly zeros that were not stored.
    """
    attributes = contents.attributes | {"metadata_": contents.metadata}
    stored = {name: attributes.pop(name) for name in STREAM_STATE if name in attributes}
    coef = attributes["coef_"]
    shape = shape_of(coef)
    is_wide = count_entries(coef) > contents.file_size
    model._adopt(attributes | {"classes_": np.broadcast_to(0, shape_of(attributes["classes_"]))})
    if is_wide:
        model.coef_ = np.empty((*shape[:-1], 0))
    copied = [model.coef_, attributes["intercept_"]]
    if stream := stored.get("_stream"):
        check_stream(stream, shape)
        copied += [stream["learner"][name] for name in ("columns", "quadratics", "times")]
        copied += [value for name, value in contents.parameters.items() if name not in PER_COLUMN]
    if count_entries(copied) > COPIED_ENTRIES_PER_BYTE * contents.file_size:
        raise ValueError("its arrays have more entries than the file holds.")
    model._check_fitted()
    model._resume(stored)
    vars(model).update(attributes)
    if stream and is_wide:  # the stream keeps a copy of the coefficients, to detect edits
        spare = as_dense(coef) if is_sparse_matrix(coef) else contents.spare_coef
        model._stream.shown = None if spare is None else (np.atleast_2d(spare), model._stream.shown[1])


def check_stream(stream: dict[str, Any], coef_shape: tuple[int, ...]) -> None:
    """Raise ValueError unless the stream has the size of the coefficients, and arrays that it can store."""
    learner = stream["learner"]
    *_, n_outputs, n_features = (1, 1, *coef_shape)
    if not learner["n_features"] == stream["moments"]["n_features"] == n_features:
        raise ValueError(f"its stream does not have the {n_features} features of coef_.")
    quadratics = learner["quadratics"]
    if not (are_numeric([learner["columns"]]) and quadratics.shape[1:] == (n_outputs, 3)):
        raise ValueError(f"its stream's columns do not suit coef_ of shape {coef_shape}.")


def shape_of(value: Any) -> tuple[int, ...]:
    """Return `np.shape(value)`, without making an array of nested lists."""
    if not (isinstance(value, list | tuple) and value):
        return getattr(value, "shape", ())
    shapes = set(map(shape_of, value))
    if len(shapes) > 1:
        raise ValueError("the rows of an array differ in length.")
    return len(value), *shapes.pop()


def as_dense(matrix: Any) -> np.ndarray:
    """Return a sparse matrix as an array, without touching its zeros."""
    entries = matrix.tocoo(copy=True)
    entries.sum_duplicates()
    return scattered(entries.shape, entries.coords, entries.data)

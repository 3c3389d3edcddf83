"""Reading a saved model."""

import os
from typing import Any

from fastlogreg.estimators.classifier import STREAM_STATE, is_learned
from fastlogreg.estimators.cross_validation import LogisticRegressionCV
from fastlogreg.estimators.logistic import LogisticRegression
from fastlogreg.storage import model_file

MODELS = {kind.__name__: kind for kind in (LogisticRegression, LogisticRegressionCV)}
# A pandas Series is saved with its labels, but a fit reads these parameters by position.
READ_IN_ORDER = ("Cs", "l1_ratios", "cv")


def load(path: str | os.PathLike[str]) -> Any:
    """Read a file written by `model.save`. Nothing in the file is executed.

    Parameters
    ----------
    path : str or path

    Returns
    -------
    model : LogisticRegression or LogisticRegressionCV
        With the saved metadata, or None, as `metadata_`.

    Raises
    ------
    ValueError
        If the file is damaged, is no model file, or comes from a newer fastlogreg.
    """
    kind, parameters, attributes, metadata = model_file.read(path, READ_IN_ORDER)
    if kind not in MODELS:
        raise ValueError(f"{path} holds a {kind}, which this fastlogreg lacks. Upgrade fastlogreg.")
    model = MODELS[kind]()
    stream = {name: attributes.pop(name) for name in STREAM_STATE if name in attributes}
    unknown = (parameters.keys() - model.get_params()) | {name for name in attributes if not is_learned(name)}
    if unknown:
        raise ValueError(f"{path} sets {sorted(unknown)}, which this fastlogreg lacks. Upgrade fastlogreg.")
    model.set_params(**parameters)._adopt(attributes | {"metadata_": metadata})
    try:
        model._check_fitted()
        model._resume(stream)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    return model

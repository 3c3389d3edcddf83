"""The one check of a batch of rows, which every entry point makes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastlogreg.inputs.alignment import misalignment
from fastlogreg.inputs.arrays import as_numbers, check_length, check_weights, count_rows, per_row
from fastlogreg.inputs.counts import CountEvidence, read_counts
from fastlogreg.inputs.labels import as_labels, encode_known_labels, encode_labels, refuse_continuous
from fastlogreg.inputs.outcomes import Outcomes
from fastlogreg.messages import warn


class CheckedBatch(NamedTuple):
    """Holds rows whose arguments are valid and agree with each other."""

    X: Any  # as it was given; its values are checked when they are first read
    outcomes: Outcomes
    offsets: np.ndarray | None  # one number, rows, or rows × classes
    groups: np.ndarray | None  # small integer codes
    evidence: CountEvidence  # of whether a y that came with trials holds counts


def check_batch(
    X: Any,
    y: Any,
    sample_weight: Any = None,
    offset: Any = None,
    trials: Any = None,
    groups: Any = None,
    *,
    classes: np.ndarray | None = None,
    names: tuple[str, str] = ("X", "y"),
    check_labels: Callable[[np.ndarray], None] = refuse_continuous,
    notify: Callable[[str], None] = warn,
) -> CheckedBatch:
    """Check all that can be judged from one batch. `classes.py` judges a fit's rows as a whole.

    Parameters
    ----------
    classes
        The labels that y may hold, if a model already has them. Otherwise y's own are the classes.
    names
        What messages call X and y. For a metric, X is the predictions.
    check_labels
        Raises ValueError if y's own classes, which it is given, cannot be meant as labels.
    notify
        Is given any warning. A Dask task cannot show one to the user itself.
    """
    x_name, y_name = names
    n_rows = count_rows(X, x_name)
    labels = as_labels(y, y_name)
    check_length(labels, n_rows, y_name, x_name)
    weights = check_weights(sample_weight, n_rows, against=x_name)
    evidence = CountEvidence.NONE
    if trials is not None:
        outcomes, evidence = read_counts(labels, trials, weights)
    elif classes is not None:
        outcomes = Outcomes(classes, encode_known_labels(labels, classes), weights)
    else:
        outcomes = Outcomes(*encode_labels(labels, y_name), weights)
        check_labels(outcomes.classes)
    offsets = None if offset is None else check_offset_rows(offset, n_rows)
    group_codes = None
    if groups is not None:
        group_codes = encode_labels(groups, "groups")[1]
        check_length(group_codes, n_rows, "groups")
    argument_names = (*names, "sample_weight", "offset", "trials", "groups")
    if warning := misalignment(argument_names, (X, y, sample_weight, offset, trials, groups)):
        notify(warning)
    return CheckedBatch(X, outcomes, offsets, group_codes, evidence)


def outcomes_of(y: Any, sample_weight: Any, trials: Any) -> Outcomes:
    """Return the outcomes of rows that have already been checked, without repeating any warning."""
    labels = np.asarray(y).ravel()
    return check_batch(labels, labels, sample_weight, trials=trials, notify=lambda _: None).outcomes


def check_offset_rows(offset: Any, n_rows: int) -> np.ndarray:
    """Return finite offsets, in the shape that they came in, which may not suit the number of classes."""
    offset = as_numbers(offset, "offset")
    shape = offset.shape
    if not shape:
        return per_row(offset, 1, "offset").reshape(())
    return per_row(offset, n_rows, "offset", shape[1] if len(shape) == 2 else 1)

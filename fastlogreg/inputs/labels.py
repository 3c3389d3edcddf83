"""Labels of any type, as sorted classes and small integer codes."""

from typing import Any

import numpy as np

from fastlogreg.compat import DataConversionWarning
from fastlogreg.inputs.containers import as_array, is_missing
from fastlogreg.kernels.tasks import by_columns, extremes
from fastlogreg.messages import RowError, listing, warn

# Whole numbers within this range are coded by table look-up, without sorting.
TABLE_RANGE = 2**16
# The classes in this many evenly spaced rows are tried first, so that long text is never sorted.
SAMPLE_ROWS = 512
# Comparing every row with this many classes is quicker than a binary search.
FEW_CLASSES = 4
# Up to this many labels are looked up one by one among known classes.
FEW_LABELS = 64


def as_labels(y: Any, name: str = "y") -> np.ndarray:
    """Return y as a one-dimensional array."""
    if type(y) is np.ndarray and y.ndim == 1:
        return y
    if y is None:
        raise ValueError("This estimator requires y to be passed, but the target y is None.")
    labels = as_array(y, name)
    if labels.dtype.kind in "US" and isinstance(y, list | tuple) and len(set(map(type, y))) > 1:
        labels = np.asarray(y, dtype=object)  # NumPy would turn a NaN among strings into the text "nan"
    if labels.ndim == 2 and labels.shape[1] == 1:
        message = f"A column-vector {name} was passed when a 1d array was expected. Use {name}.ravel()."
        warn(message, DataConversionWarning)
        labels = labels[:, 0]
    if labels.ndim != 1:
        raise ValueError(f"{name} should be a 1d array of labels, but has shape {labels.shape}.")
    return labels


def encode_labels(y: Any, name: str = "y") -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted distinct labels, and each row's position among them as a small integer."""
    labels = as_labels(y, name)
    if not len(labels):
        return labels, np.empty(0, np.uint8)
    if labels.dtype.kind == "c":
        raise ValueError(f"Complex data not supported in {name}.")
    if labels.dtype.kind in "biuf":
        return encode_numbers(labels, name)
    if labels.dtype.kind == "O" or hasattr(labels.dtype, "na_object"):  # NumPy's text can have missing values
        return encode_objects(labels, name)
    if labels.dtype.kind in "mM":
        refuse_missing(np.isnat(labels), name)
    return encode_by_comparing(labels)


def encode_known_labels(y: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Return each row's position among a model's classes, and refuse any other label."""
    present = y
    codes = None
    if len(y) > FEW_LABELS:
        present, codes = encode_labels(y)
    position = {label: code for code, label in enumerate(classes.tolist())}
    try:
        positions = [position[label] for label in present.tolist()]
    except (KeyError, TypeError):
        encode_labels(y)  # raises a more specific error if the label is missing, or is no label at all
        row, label = next((row, label) for row, label in enumerate(y.tolist()) if label not in position)
        known = f", but the classes are [{listing(list(position))}]."
        raise RowError(f"y holds {label!r} at row ", row, known) from None
    table = np.array(positions, code_type(len(classes)))
    if codes is None:
        return table
    return codes if positions == list(range(len(positions))) else table.take(codes)


def plain_spelling(label: Any) -> str:
    """Return a label or level as text without case or white space."""
    text = label.decode(errors="backslashreplace") if isinstance(label, bytes) else str(label)
    return "".join(text.casefold().split())


def has_fractions(values: np.ndarray) -> bool:
    """Return whether any value is a float that is not whole."""
    if values.dtype == object:
        return any(isinstance(value, float | np.floating) and value % 1 != 0 for value in values.flat)
    return values.dtype.kind == "f" and bool((values != np.floor(values)).any())


def refuse_continuous(classes: np.ndarray) -> None:
    """Raise ValueError if a class is a float with a fraction."""
    if has_fractions(classes):
        raise ValueError(
            "Unknown label type: y holds continuous values, not classes. To fit fractional outcomes or soft "
            "labels, from 0 to 1, pass `trials=1`. For rates out of n trials, pass `y * n` and `trials=n`."
        )


def encode_by_comparing(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Encode labels against the classes of a sample of rows, adding any class that the sample missed."""
    classes = np.unique(labels[:: len(labels) // SAMPLE_ROWS + 1])
    if len(classes) <= FEW_CLASSES:
        matches = [labels == label for label in classes]
        if sum(map(np.count_nonzero, matches)) == len(labels):
            terms = [match.view(np.uint8) * np.uint8(code) for code, match in enumerate(matches)]
            return classes, np.add.reduce(terms, dtype=np.uint8)
    codes = classes.searchsorted(labels)
    if len(missed := labels[classes.take(codes, mode="clip") != labels]):
        classes = np.union1d(classes, missed)
        codes = classes.searchsorted(labels)
    return classes, codes.astype(code_type(len(classes)))


def code_type(n_classes: int | np.integer) -> np.dtype:
    """Return the smallest integer dtype that holds a code for each class."""
    return np.min_scalar_type(n_classes - 1)


def encode_numbers(labels: np.ndarray, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Encode numeric labels, without sorting if there are two classes or they are nearby integers."""
    low, high = extremes(labels)
    if labels.dtype.kind == "f" and not (np.isfinite(low) and np.isfinite(high)):
        refuse_missing(~np.isfinite(labels), name)
    is_high = np.empty(len(labels), bool)

    def count_extremes(labels: np.ndarray, is_high: np.ndarray) -> int:
        return int(np.count_nonzero(np.equal(labels, high, out=is_high)) + np.count_nonzero(labels == low))

    if low != high and sum(by_columns(count_extremes, labels, is_high, operations=2)) == len(labels):
        return np.array([low, high], labels.dtype), is_high.view(np.uint8)
    if labels.dtype.kind in "iu" and int(high) - int(low) < TABLE_RANGE and abs(int(high)) < 2**62:
        shifted = labels.astype(np.intp, copy=False) - int(low)
        present = np.bincount(shifted) > 0
        table = (np.cumsum(present) - 1).astype(code_type(int(present.sum())))
        return (np.flatnonzero(present) + int(low)).astype(labels.dtype), table[shifted]
    return encode_by_comparing(labels)


def encode_objects(labels: np.ndarray, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Encode labels that are Python objects, by hashing them."""
    values = labels.tolist()
    try:
        distinct = set(values)
    except TypeError as error:
        raise ValueError(f"{name} must hold one label for each row, but holds an {error}.") from None
    if any(map(is_missing, distinct)):
        refuse_missing(np.array([is_missing(value) for value in values]), name)
    try:
        ordered = sorted(distinct)
    except TypeError:
        kinds = sorted({type(label).__name__ for label in distinct})
        raise ValueError(f"{name} mixes labels of types that cannot be ordered: {kinds}.") from None
    code_of = {label: code for code, label in enumerate(ordered)}
    codes = np.fromiter(map(code_of.__getitem__, values), code_type(len(ordered)), len(values))
    return np.fromiter(ordered, object, len(ordered)), codes


def refuse_missing(missing: np.ndarray, name: str) -> None:
    """Raise ValueError naming the first row that the mask marks, if there is one."""
    if missing.any():
        raise RowError(f"Input {name} contains NaN, infinity or a missing label at row ", missing.argmax())

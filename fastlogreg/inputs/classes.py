"""Whether the classes of a fit make sense, judged over all its rows."""

from typing import Any

import numpy as np

from fastlogreg.inputs.labels import plain_spelling
from fastlogreg.inputs.outcomes import Outcomes
from fastlogreg.messages import listing, warn
from fastlogreg.objective.target import class_totals_of

# Up to this many rows, rare classes are no sign of a mistake.
FEW_ROWS = 20
# Past this many classes, fewer than two rows for each is refused: the fit would take gigabytes to no purpose.
MOST_SPARSE_CLASSES = 1000
# A larger total could overflow in a Hessian.
LARGEST_TOTAL_WEIGHT = 1e100
# What a missing value becomes in a file, or through `astype(str)`, in lower case.
BLANK_LABELS = ("", "nan", "<na>", "nat", "?", "n/a", "#n/a", "null")


def class_sizes(outcomes: Outcomes) -> np.ndarray | None:
    """Return the number of rows in each class. It is None for two labels, each of which must have a row."""
    n_classes = len(outcomes.classes)
    if n_classes <= 2 and not outcomes.has_trials:
        return None
    return class_totals_of(outcomes.labels, np.empty(0), n_classes)


def check_class_totals(classes: np.ndarray, totals: np.ndarray, sizes: np.ndarray | None = None) -> None:
    """Refuse a fit without weight, or whose `sizes`, in rows, show that y holds only one class.

    The weight may lie in one class, as it can by chance in a bootstrap sample.
    """
    if not np.count_nonzero(totals):
        raise ValueError("Sample weights are all zero: at least one weight must be a non-zero number.")
    if sizes is not None:
        require_two_classes(classes, sizes)
    check_weight_size(sum(totals.tolist()), LARGEST_TOTAL_WEIGHT)


def is_one_class(totals: np.ndarray) -> bool:
    """Return whether only one of the classes' totals is above zero."""
    return bool(np.count_nonzero(totals) == 1)


def require_two_classes(classes: np.ndarray, totals: np.ndarray) -> None:
    """Raise ValueError if only one of the classes' totals is above zero."""
    if is_one_class(totals):
        refuse_one_class(classes.tolist()[totals.argmax()])


def refuse_one_class(label: Any) -> None:
    raise ValueError(
        "A fit needs samples of at least 2 classes, but the rows with weight contain only one class: "
        f"{label!r}."
    )


def check_weight_size(weight: float, limit: float) -> None:
    """Raise ValueError unless the weight is below the limit."""
    if not weight < limit:
        raise ValueError("The sample weights are too large: rescale them, and C with them.")


def check_class_sizes(classes: np.ndarray, sizes: np.ndarray) -> None:
    """Warn or refuse if the numbers of rows in the classes show a quantity, or a stray label."""
    n_rows = int(sizes.sum())
    if n_rows <= FEW_ROWS:
        return
    if n_rows < 2 * len(classes):
        message = (
            f"y has {len(classes):,} classes in {n_rows:,} rows. Is it an identifier or a quantity? "
            "The number of unique classes is greater than 50% of the number of samples."
        )
        if len(classes) > MOST_SPARSE_CLASSES:
            raise ValueError(f"{message} That is refused past {MOST_SPARSE_CLASSES:,} classes.")
        warn(message)
    elif np.count_nonzero(sizes > 1) == 2 and len(strays := classes[sizes == 1]):
        warn(
            f"y has the two classes {listing(classes[sizes > 1].tolist())}, and just one row of "
            f"{listing(strays.tolist())}. That makes the model multinomial, with other columns in "
            "predict_proba. Correct or drop the row if it is a mistake."
        )


def warn_of_misspellings(classes: np.ndarray, name: str = "y") -> None:
    """Warn of a blank class, and of classes that differ only in case or spaces."""
    if classes.dtype.kind not in "OSUT":
        return
    spellings: dict[str, list[str | bytes]] = {}
    for label in classes.tolist():
        if isinstance(label, str | bytes):
            spellings.setdefault(plain_spelling(label), []).append(label)
    if blank := [label for key in BLANK_LABELS for label in spellings.pop(key, [])]:
        warn(f"{name} has the blank class {listing(blank)}. If those rows have no label, drop them.")
    if alike := [label for labels in spellings.values() if len(labels) > 1 for label in labels]:
        warn(f"{name} has classes that differ only in case or spaces, and are kept apart: {listing(alike)}.")

"""Products of input columns. Each output multiplies one output of each member, the last varying fastest."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from fastlogreg.deferred import sp
from fastlogreg.design.encoded_table import Factor
from fastlogreg.frames.curves import Spline
from fastlogreg.frames.features import UNSEEN, Categorical, Numeric

Feature = Numeric | Spline | Categorical

# The most outputs of one interaction.
LARGEST_WIDTH = 10**6
# In a matrix, an unseen level costs a stored value per level. Past this many levels it is left as zeros.
MOST_AVERAGED_LEVELS = 128


def member_width(feature: Feature) -> int:
    """Return how many of its outputs take part. The flag of a missing number does not."""
    return feature.width if isinstance(feature, Categorical) else feature.width - feature.flagged


def unseen_encoding(feature: Categorical) -> np.ndarray:
    """Return the outputs that stand for an unseen level, in a matrix or an interaction."""
    return feature.average if feature.width <= MOST_AVERAGED_LEVELS else np.zeros(feature.width)


@dataclass(frozen=True)
class Interaction:
    members: Sequence[Feature]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(member_width, self.members))

    @property
    def width(self) -> int:
        return math.prod(self.shape)

    @property
    def is_factor(self) -> bool:
        """This tells whether all its members are categories, so that it is one too."""
        return all(isinstance(member, Categorical) for member in self.members)

    def matrix(self, values: Sequence[np.ndarray]) -> sp.csr_array:
        """Return rows × outputs, given each member's filled numbers or its levels' offsets."""
        return reduce(row_products, map(member_matrix, self.members, values))


def member_matrix(feature: Feature, values: np.ndarray) -> sp.csr_array:
    if isinstance(feature, Numeric):
        return sp.csr_array(values[:, None])
    if isinstance(feature, Spline):
        return sp.csr_array(feature.functions(values))
    # Negative offsets count from the end: UNSEEN is the last row but one, and REFERENCE the last.
    last_rows = np.zeros((2, feature.width))
    last_rows[UNSEEN] = unseen_encoding(feature)
    return sp.vstack([sp.eye_array(feature.width), sp.csr_array(last_rows)], format="csr")[values]


def row_products(left: sp.csr_array, right: sp.csr_array) -> sp.csr_array:
    """Return the Kronecker product of each row of `left` with the same row of `right`."""
    # Each entry of `left` scales a copy of its row of `right`.
    copies = right[np.repeat(np.arange(left.shape[0]), np.diff(left.indptr))]
    lengths = np.diff(copies.indptr)
    data = copies.data * np.repeat(left.data, lengths)
    indices = copies.indices + np.repeat(left.indices * right.shape[1], lengths)
    return sp.csr_array(
        (data, indices, copies.indptr[left.indptr]), (left.shape[0], left.shape[1] * right.shape[1])
    )


def is_factor(term: Feature | Interaction) -> bool:
    """Return whether the term's outputs are 0 or 1, and at most one of them is 1 in a row."""
    return term.is_factor if isinstance(term, Interaction) else isinstance(term, Categorical)


def factor_of(outputs: sp.csr_array, start: int) -> Factor:
    """Return the outputs of such an interaction as codes. A row with an unseen level gets none."""
    n_rows, width = outputs.shape
    codes = np.zeros(n_rows, np.min_scalar_type(width))
    rows = np.flatnonzero(np.diff(outputs.indptr) == 1)
    rows = rows[outputs.data[outputs.indptr[rows]] == 1]
    codes[rows] = outputs.indices[outputs.indptr[rows]] + 1
    return Factor(start, width, codes, np.arange(-1, width))

"""What solvers may ask of a loss, wherever its rows are kept.

Coefficients are outputs × (features + 1), with the intercept last. They apply to the columns of X less their
`centre`. Without an intercept, the last column of X is zero.

The Hessian is a sum of *terms*: one outer product x·xᵀ for each row and pair of classes, times a weight that
is called the term's curvature.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from operator import methodcaller
from typing import Any, Literal, NamedTuple

import numpy as np

from fastlogreg.caching import cached_property
from fastlogreg.design.arrowhead import Arrowhead
from fastlogreg.kernels.arguments import CANCELLATION

# The most coefficients for which a Hessian is ever formed: 200 MB of it.
HESSIAN_LIMIT = 5000
# A wide factor's do not count. Their number times that of the others may be this: 1 GB of the Hessian.
CROSS_LIMIT = 2**27
# A difference of ordinary numbers, such as (a + 0.1) − a, is blurred by more than its own last bits. The
# absolute limit spares times and identifiers, whose small relative spread is real.
RELATIVE_BLUR = 1e-12
LARGEST_BLUR = 1e-11
# A column bound can be this many times the standard deviation, even if no value lies far out.
BOUND_SLACK = 32

Adder = Callable[[Any, Any], Any]


def add_up(first: Any, second: Any) -> Any:
    """Add two numbers, two arrays, or two tuples of them."""
    return tuple(map(add_up, first, second)) if isinstance(first, tuple) else first + second


def may_be_constant(bounds: np.ndarray, centre: np.ndarray, resolution: float) -> np.ndarray:
    """Mark the columns that vary, but whose distance from their centre may be only round-off."""
    is_narrow = bounds < BOUND_SLACK * max(resolution, RELATIVE_BLUR) * np.abs(centre)
    return is_narrow & (bounds > 0) if np.count_nonzero(is_narrow) else is_narrow


def fits_arrowhead(n_in_wide_factor: int, n_others: int) -> bool:
    """Return whether a Hessian is formed for so many coefficients."""
    return n_others <= HESSIAN_LIMIT and n_in_wide_factor * n_others <= CROSS_LIMIT


@dataclass
class Meter:
    """Counts the entries of X that were read, by a loss and by all that is derived from it."""

    entries: float = 0.0


@dataclass(eq=False)
class Shape:
    """All that the choice of a method may know about the data."""

    n_rows: int  # those with weight
    n_features: int
    n_entries: int  # stored in X
    n_classes: int
    is_sparse: bool
    in_memory: bool
    # Rough times, in vector multiply-adds for each lane, of one pass and of one term of the Hessian.
    pass_cost: float
    term_cost: float
    is_compiled: bool = True  # small data is not, and so has no use of methods that exist only as kernels
    n_wide: int = 0  # the levels of the factor that `HessianOperator.arrowhead` holds as a diagonal
    n_threads: int = 1  # that share a pass
    is_chunked: bool = False  # whether rows × classes is so large that no method should keep such a table

    @property
    def is_tall(self) -> bool:
        return self.n_rows > 2 * self.n_features

    @property
    def n_outputs(self) -> int:
        """Two classes share one row of coefficients. More classes have one each."""
        return 1 if self.n_classes == 2 else self.n_classes

    @property
    def n_coefficients(self) -> int:
        return self.n_outputs * (self.n_features + 1)

    @property
    def n_other_coefficients(self) -> int:
        """These are the coefficients outside the wide factor."""
        return self.n_coefficients - self.n_outputs * self.n_wide

    @property
    def has_arrowhead(self) -> bool:
        """This tells whether `HessianOperator.arrowhead` is within the limits of size."""
        return fits_arrowhead(self.n_outputs * self.n_wide, self.n_other_coefficients)

    @property
    def n_terms(self) -> int:
        return self.n_rows * self.n_classes * (self.n_classes - 1) // 2


class HessianOperator(ABC):
    """The loss's Hessian H at one point."""

    is_compiled = True  # as its loss is

    @abstractmethod
    def arrowhead(self, n_terms: float = np.inf, lower_bound: bool = False) -> Arrowhead:
        """Return H over flattened coefficients, from about `n_terms` of its terms.

        A sample is reweighted to be unbiased. With `lower_bound` it is not, and so never exceeds H.
        """

    def matrix(self, n_terms: float = np.inf, lower_bound: bool = False) -> np.ndarray:
        """Return the same as an array, which the caller may change."""
        return self.arrowhead(n_terms, lower_bound).toarray()

    def rough_matrix(self, n_terms: float) -> np.ndarray:
        """Return the same to about six digits, if that is quicker. It is for preconditioners."""
        return self.matrix(n_terms)

    @abstractmethod
    def product(self, direction: np.ndarray) -> np.ndarray:
        """Return H·direction."""

    def rough_product(self, direction: np.ndarray) -> np.ndarray:
        """Return the same to about six digits, if that is quicker. It is for steps, and not certificates."""
        return self.product(direction)

    @abstractmethod
    def project(self, directions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return V·H and V·H·Vᵀ, for a matrix V whose rows are flattened directions.

        X·Vᵀ is formed first. So the results keep their digits where the columns of X nearly cancel.
        """

    @abstractmethod
    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each output's curvature-weighted sums of x, and of x², which are the diagonal of H."""

    @abstractmethod
    def largest_move(self, step: np.ndarray) -> float:
        """Return the largest change of log-odds that `step` makes in a row that has any curvature."""

    @abstractmethod
    def columns(self, subset: np.ndarray, n_rows: float = np.inf) -> "HessianOperator":
        """Restrict H to these features, in rising order, and the intercept; from about `n_rows` rows."""

    @abstractmethod
    def pooled(self, classes: slice) -> "HessianOperator":
        """Return a Hessian with one output, whose curvature in each row is the mean of these classes'."""


class Evaluation(NamedTuple):
    """The loss at one point."""

    value: float
    gradient: np.ndarray
    saturated: bool  # whether any row has a probability below `kernels.arguments.SATURATED`
    hessian: HessianOperator


class CurvatureSums(NamedTuple):
    """Sums over the rows and outputs of each feature less its `centre`, weighted by the curvature."""

    total: float  # of the curvature itself
    sums: np.ndarray | None  # None if they are not known
    squares: np.ndarray
    centre: np.ndarray
    features: np.ndarray | None = None  # that the arrays are for; None stands for all


class Loss(Shape, ABC):
    """The weighted sum of the rows' log-losses, as a function of the coefficients."""

    n_jobs: int | None = 1  # for the work outside passes
    has_intercept: bool
    class_totals: np.ndarray  # the weight of each class
    centre: np.ndarray  # of each feature
    resolution: float  # the relative noise that sums and quotients leave in a column
    meter: Meter
    # From the last Hessian that was formed in any way. A stream goes on from these.
    curvature_sums: CurvatureSums | None = None
    known_moments: tuple[np.ndarray, np.ndarray] | None = None

    @property
    def order(self) -> Literal["C", "F"]:
        """The memory layout in which coefficients are cheapest to read."""
        return "F" if self.is_sparse else "C"

    @property
    def mean_weight(self) -> float:
        return float(self.class_totals.sum()) / self.n_rows

    @property
    @abstractmethod
    def column_bounds(self) -> np.ndarray:
        """An upper bound on each column's distance from its centre, the intercept's included."""

    @abstractmethod
    def evaluate(self, coef: np.ndarray, with_matrix: bool = False) -> Evaluation:
        """Make one pass. `with_matrix` announces a call of `hessian.arrowhead`, which may save another."""

    @abstractmethod
    def total(self, function: Callable[[Any], Any], add: Adder = add_up) -> Any:
        """Sum `function` over the parts of this loss, each a `MemoryLoss`. Both must be fit to pickle."""

    @abstractmethod
    def hessian_from(self, build: Callable[[Any], Any]) -> HessianOperator:
        """Return the sum of the Hessians that `build` makes of the parts."""

    @abstractmethod
    def sample(self, n_rows: int) -> "Loss":
        """Return at most about `n_rows` rows in memory, weighted so that their loss estimates this one."""

    @abstractmethod
    def columns(self, subset: np.ndarray) -> "Loss":
        """Restrict the loss to these features, in rising order, and the intercept."""

    @abstractmethod
    def nearly_constant_columns(self) -> np.ndarray:
        """Mark the features that may vary by round-off alone. This makes no pass over a source."""

    @property
    def rough(self) -> "Loss":
        """The same loss to about six digits, if that is quicker. It is for steps, and not certificates."""
        return self

    def note_diagonal(self, sums: np.ndarray | None, squares: np.ndarray) -> None:
        """Keep a Hessian's row for the intercept and its diagonal, each summed over the outputs."""
        total = squares[-1]
        if not self.has_intercept:  # the null model's will do
            total = self.class_totals.sum() * (0.25 if self.n_outputs == 1 else 1 - 1 / self.n_outputs)
        known_sums = sums[:-1] if sums is not None and self.has_intercept else None
        self.curvature_sums = CurvatureSums(total, known_sums, squares[:-1], self.centre)

    def note_matrix(self, matrix: Arrowhead) -> None:
        """Keep the sums that a Hessian's matrix holds, unless it is for only some columns or classes."""
        if matrix.n_outputs * matrix.n_columns == self.n_coefficients:
            self.note_diagonal(*matrix.column_sums())

    def note_moments(self, sums: np.ndarray, squares: np.ndarray) -> None:
        """Keep a Hessian's `moments`, unless they are for only some columns or classes."""
        if sums.shape == (self.n_outputs, self.n_features + 1):
            self.note_diagonal(sums.sum(axis=0), squares.sum(axis=0))

    def note_columns_alone(self) -> None:
        """Make a pass for the sums, as if every row had the same curvature."""
        sums, squares = self.total(methodcaller("power_sums"))
        self.note_diagonal(sums[0] / 4, squares[0] / 4)

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each feature's weighted mean and variance. A variance that is only round-off is zero."""
        if self.known_moments is None:
            sums, squares = self.total(methodcaller("power_sums"))
            mean = sums[0, :-1] / self.class_totals.sum()
            mean_square = squares[0, :-1] / self.class_totals.sum()
            variance = mean_square - mean**2
            round_off = np.maximum(CANCELLATION * mean_square, self.round_off_spreads() ** 2)
            self.known_moments = mean + self.centre, np.where(variance > round_off, variance, 0)
        return self.known_moments

    def round_off_spreads(self) -> np.ndarray:
        """Return the standard deviation that arithmetic could leave in each column, were it constant."""
        sizes = np.abs(self.centre)
        return np.maximum(self.resolution * sizes, np.minimum(RELATIVE_BLUR * sizes, LARGEST_BLUR))

    @cached_property
    def constant_columns(self) -> np.ndarray:
        """The features that vary, but only in their last few bits, as a sum of fractions does."""
        suspects = self.nearly_constant_columns().nonzero()[0]
        return suspects[self.moments()[1][suspects] == 0] if len(suspects) else suspects

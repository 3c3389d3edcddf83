"""The records and constants that Python shares with kernels. This module needs no Numba."""

from typing import Any, NamedTuple

import numpy as np

# The rows of scratch space that `link.py` needs beside a tile's margins.
SPARE_ROWS = 5
# Beyond this margin a row's curvature counts as zero, which keeps slow subnormal numbers out of the sums.
UNDERFLOW_MARGIN = 600.0
# A probability below this is saturated: the row has too little curvature to constrain the coefficients.
SATURATED = 1e-8
# A variance below this fraction of the mean square is lost in cancellation.
CANCELLATION = 1e-12
# The relative gap below which sums in float64 can tell nothing.
ROUND_OFF = 1e-14

# Scaled row norms are stored as float32.
LARGEST_ROW_NORM = float(np.finfo(np.float32).max)

# The kinds of prediction.
MARGINS, PROBABILITIES, LOG_PROBABILITIES = range(3)
# Stands in for a diagonal of zero. Any gradient there gives a huge step and decrease, as it should.
LEAST_CURVATURE = 1e-150

# Dense column bounds come from sums of squares over groups of this many rows. More would be too loose.
BOUNDED_ROWS = 128

# Positions in the last axis of `SGDState.quadratics`, and of `SGDState.penalty`.
COEF, GRADIENT, CURVATURE = range(3)
L1, L2, LOWER, UPPER = range(4)
# The position among the centred columns of one that is not centred, and of one that is learned elsewhere.
UNCENTRED = -1
SKIPPED = -2

# `row_products.py` multiplies this many vectors at once, so that a row's entries fill a cache line.
N_LANES = 8
# The rows of `SmallSpaces.numbers` that follow its matrices.
N_VECTORS = 8

# The columns of `Tabular.pieces`. ADDRESS is where row 0 would lie, and DTYPE is a position in FIELD_DTYPES.
STOP_ROW, ADDRESS, STRIDE, DTYPE = range(4)
# The columns of `Tabular.conversions`.
FILL, SCALE, CENTRE = range(3)
FIELD_DTYPES = tuple(map(np.dtype, ("f8", "f4", "f2", "i8", "i4", "i2", "i1", "u4", "u2", "u1")))
# Numba has no float16, so kernels are given such an array as records of its bits.
HALF = np.dtype([("bits", np.uint16)])


class Target(NamedTuple):
    """The labels, weights and offsets of the rows. An empty array means weights of 1, or no offsets."""

    labels: np.ndarray  # with two classes the fraction of successes (float64); otherwise the class (int32)
    weights: np.ndarray
    offsets: np.ndarray  # outputs × rows


class Targets(NamedTuple):
    """The `Target` of each of several two-class models. Model k has row `k % len(array)` of each array."""

    labels: np.ndarray
    weights: np.ndarray  # 1 × 0 if all are 1
    offsets: np.ndarray  # 1 × rows, or empty


class SmallJobs(NamedTuple):
    """What `small_newton.py` is to fit. Model k has the rows `rows[starts[k] : stops[k]]`."""

    rows: np.ndarray
    starts: np.ndarray
    stops: np.ndarray
    target_numbers: np.ndarray  # which of the `targets` each model has
    targets: Targets
    penalty: np.ndarray  # (L1, L2, LOWER, UPPER) × coefficients
    is_standardised: np.ndarray  # for each coefficient
    is_smooth: bool
    most_steps: int
    final_size: float  # the step whose decrement is below this fraction of the objective is the last


class SmallSpaces(NamedTuple):
    """Memory for `small_newton.py`, with an entry for each block. `Space` there names its parts."""

    rows: np.ndarray
    outcomes: np.ndarray
    tiles: np.ndarray
    work: np.ndarray
    numbers: np.ndarray  # two matrices and N_VECTORS vectors
    none_removed: np.ndarray  # shared by the blocks


class SmallFits(NamedTuple):
    """What `small_newton.py` finds, with a row for each model. Coefficients end with the intercept."""

    coef: np.ndarray  # of the centred columns
    centre: np.ndarray
    column_bounds: np.ndarray  # the largest distance of each column from its centre
    variances: np.ndarray  # the diagonal of H⁻¹, with the intercept's for columns that are not centred
    value: np.ndarray  # of the objective
    decrement: np.ndarray  # sᵀH⁻¹s, for the minimum-norm subgradient s; infinite if the model was given up
    move: np.ndarray  # a bound on the change that H⁻¹s makes in any row's log-odds
    inflation: np.ndarray  # the trace of H⁻¹, when H is scaled to a unit diagonal
    n_saturated: np.ndarray
    n_iterations: np.ndarray


class Dense(NamedTuple):
    """A dense matrix. Passes copy each tile to float64 scratch space, centring it on the way."""

    data: np.ndarray  # flat, of any real dtype
    stride: int  # between rows if `by_row`, otherwise between columns
    by_row: bool
    n_rows: int
    n_features: int
    centre: np.ndarray  # padded; entry `n_features` is -1 with an intercept, and otherwise 0


class InRows(Dense):
    """A row-major matrix that is read in place: one output uses each entry too few times to repay a copy."""


class InColumns(Dense):
    """A column-major matrix that is read in place, for the same reason as `InRows`."""


class InFloat32(NamedTuple):
    """A `Dense` matrix whose tiles are copied to float32 and multiplied by BLAS, for steps only."""

    data: np.ndarray
    stride: int
    by_row: bool
    n_rows: int
    n_features: int
    centre: np.ndarray  # of the same dtype as `data`, which is float32 or float64
    sgemm: int  # the address of that routine


class Sparse(NamedTuple):
    """A matrix in CSR form."""

    data: np.ndarray | None  # None if all are 1
    indices: Any  # unsigned, and rising within a row. Column sweeps take None for rows that are full.
    indptr: np.ndarray
    n_rows: int
    n_features: int
    one: float  # the value in the intercept's column: 1 with an intercept, and otherwise 0


class Tabular(NamedTuple):
    """A table's columns, each read where it lies. Its type does not depend on theirs.

    A *field* is a column of numbers or a factor's codes; the numbers come first.
    `design/table_matrix.py` shows how the coefficients are laid out.
    """

    pieces: np.ndarray  # (STOP_ROW, ADDRESS, STRIDE, DTYPE) for each chunk of each field
    first_piece: np.ndarray  # of each field, and last their number
    # (FILL, SCALE, CENTRE) for each field: x becomes SCALE·x − CENTRE, or FILL if it is NaN.
    conversions: np.ndarray
    lookup: np.ndarray  # the position of each code's coefficient, for one factor after another
    first_code: np.ndarray  # of each factor in `lookup`
    n_rows: int
    n_numbers: int
    n_number_lines: int  # of a tile: the numbers, the intercept and padding
    first_number: int  # the position of its coefficient
    one: float  # the value in the intercept's column


Storage = Dense | InFloat32 | Sparse | Tabular


class SGDState(NamedTuple):
    """Holds all that the kernel keeps between rows."""

    quadratics: np.ndarray  # columns × outputs × (COEF, GRADIENT, CURVATURE); the intercept is last
    penalty: np.ndarray  # columns × (L1, L2, LOWER, UPPER)
    centred_columns: np.ndarray  # those that are non-zero in most rows; only these are centred
    centres: np.ndarray  # of the centred columns
    mean_squares: np.ndarray  # of the centred columns, once centred
    centred_position: np.ndarray  # each column's position in `centred_columns`, UNCENTRED or SKIPPED
    inherited_curvature: np.ndarray  # by output, the total over the rows that were fitted before the stream
    inherited_squares: np.ndarray  # each column's mean square in those rows, or NaN if it is not known
    max_curvature: float  # where a column of ones stops gaining curvature, so that its rate stops falling
    mean_weight: float  # of a row
    median_sparse_square: float  # of the non-zero entries outside the centred columns

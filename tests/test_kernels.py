"""The kernels and their NumPy twins against references. CI runs this file with bounds checks too."""

from types import SimpleNamespace

import mpmath
import numba
import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, log_softmax, softmax

from fastlogreg import LogisticRegression, log_sigmoid, loss_and_gradient, sigmoid
from fastlogreg.design.sparse import SparseMatrix
from fastlogreg.inputs.arrays import MIN_UNCONVERTED_SIZE, check_matrix
from fastlogreg.kernels import launch as threads
from fastlogreg.objective.memory_loss import MemoryLoss
from fastlogreg.objective.target import make_target
from tests.reference import class_scores, gradient, objective

pytestmark = pytest.mark.usefixtures("both_routes")

FEW_ULP = 4
LARGEST = np.finfo(float).max
SIZES = np.r_[
    0, np.logspace(-20, 0, 40), np.random.default_rng(0).uniform(0, 40, 300), np.linspace(40, 590, 40)
]
MARGINS = np.r_[SIZES, -SIZES]
EXTREMES = np.outer([1, -1], [5e-324, 700, 709.9, 745.2, 1e4, 1e18, 1e300, LARGEST]).ravel()


@pytest.fixture(autouse=True)
def enough_digits():
    with mpmath.workdps(300):
        yield


def ulps(found, exact):
    return max(
        abs(mpmath.mpf(float(a)) - b) / np.spacing(abs(float(b))) for a, b in zip(found, exact, strict=True)
    )


def exact_log_softmax(scores):
    total = mpmath.log(sum(mpmath.exp(score) for score in scores))
    return [score - total for score in map(mpmath.mpf, scores)]


def model_of(coef, intercept):
    model = LogisticRegression()
    model.coef_, model.intercept_, model.classes_ = coef, intercept, np.arange(max(2, len(coef)))
    return model


def test_sigmoid_and_its_logarithm_are_right_to_a_few_ulp():
    z = np.r_[MARGINS, 700, -700]
    assert ulps(sigmoid(z), [1 / (1 + mpmath.exp(-value)) for value in z]) <= FEW_ULP
    assert ulps(log_sigmoid(z), [-mpmath.log1p(mpmath.exp(-value)) for value in z]) <= FEW_ULP


def test_sigmoid_at_the_extremes():
    z = np.r_[EXTREMES, np.inf, -np.inf]
    assert_allclose(sigmoid(z), expit(z), rtol=1e-15, atol=1e-307)
    assert_allclose(log_sigmoid(z), -np.logaddexp(0, -z), rtol=1e-15, atol=1e-307)
    assert np.isnan(sigmoid(np.nan)) and np.isnan(log_sigmoid(np.nan))


@pytest.mark.parametrize(
    "z",
    [
        2,
        [1, -3],
        np.ones((2, 0)),
        np.arange(12, dtype="f4").reshape(3, 4).T[::2],
        np.arange(24.0).reshape(2, 3, 4).transpose(1, 2, 0)[::-1],
    ],
)
def test_sigmoid_keeps_the_shape_and_leaves_its_input(z):
    before = np.array(z, float)
    assert np.shape(sigmoid(z)) == before.shape
    assert_allclose(sigmoid(z), expit(before), rtol=1e-15)
    assert_array_equal(z, before)


def test_sigmoid_in_a_users_jitted_function():
    z = MARGINS.reshape(2, -1)
    of_array, of_integer, of_number = numba.njit(lambda z: (log_sigmoid(z), sigmoid(2), sigmoid(z[1, 50])))(z)
    assert_allclose(of_array, -np.logaddexp(0, -z), rtol=1e-15)
    assert_allclose([of_integer, of_number], expit([2, z[1, 50]]), rtol=1e-15)


@pytest.mark.parametrize("label", [0, 1])
def test_binary_loss_and_gradient_are_right_to_a_few_ulp(label):
    losses, _, slopes = zip(*(loss_and_gradient([[z]], [label], [1.0]) for z in MARGINS), strict=True)
    sign = 1 - 2 * label
    assert ulps(losses, [mpmath.log1p(mpmath.exp(sign * z)) for z in MARGINS]) <= FEW_ULP
    assert ulps(slopes, [sign / (1 + mpmath.exp(-sign * z)) for z in MARGINS]) <= FEW_ULP


@pytest.mark.parametrize("spread", [0, 1, 10, 80])
def test_softmax_is_right_to_a_few_ulp(spread):
    # Sixty-fourths subtract exactly, so the only errors are the kernel's own.
    scores = np.round(np.random.default_rng(1).standard_normal((30, 4)) * spread * 64) / 64
    model = model_of(np.eye(4), np.zeros(4))
    for row, logs, shares in zip(
        scores, model.predict_log_proba(scores), model.predict_proba(scores), strict=True
    ):
        exact = exact_log_softmax(row)
        assert ulps(logs, exact) <= FEW_ULP
        assert ulps(shares, map(mpmath.exp, exact)) <= FEW_ULP
        for label in range(4):
            loss, _, slopes = loss_and_gradient([row], [label], np.eye(4))
            assert ulps([loss], [-exact[label]]) <= FEW_ULP
            assert ulps(slopes, [mpmath.exp(log) - (k == label) for k, log in enumerate(exact)]) <= FEW_ULP


@pytest.mark.parametrize("pattern", [[1.0], [0.0, 1.0, 0.0]])
def test_the_loss_is_finite_for_any_finite_margin(pattern):
    for z in EXTREMES[np.abs(EXTREMES) > 1]:
        loss, _, slopes = loss_and_gradient([[1.0]], [1], z * np.c_[pattern])
        assert loss == pytest.approx(max(-z, 0), rel=1e-2, abs=1e-250)
        assert slopes[len(pattern) // 2] == pytest.approx(-float(z < 0))


def test_log_probabilities_are_finite_for_any_finite_margin():
    logs = model_of(np.ones((1, 1)), np.zeros(1)).predict_log_proba(EXTREMES[:, None])
    assert_allclose(logs, -np.logaddexp(0, np.c_[EXTREMES, -EXTREMES]), rtol=1e-15, atol=1e-307)
    logs = model_of(np.c_[[1.0, 0, -1]], np.zeros(3)).predict_log_proba(EXTREMES[:, None])
    assert np.isfinite(logs).all()
    assert_allclose(np.exp(logs).sum(axis=1), 1)


def with_wide_indices(X):
    X = sp.csr_array(X)
    X.indices, X.indptr = X.indices.astype(np.int64), X.indptr.astype(np.int64)
    return X


def unsorted_with_duplicates(X):
    twice = sp.csr_array(np.c_[X[:, ::-1] / 4, X * 0.75])
    columns = np.r_[np.arange(X.shape[1])[::-1], np.arange(X.shape[1])].astype(np.int32)
    return sp.csr_array((twice.data, columns[twice.indices], twice.indptr), X.shape)


def unaligned(X):
    moved = np.ndarray(X.shape, X.dtype, bytearray(X.nbytes + 1), offset=1)
    moved[:] = X
    return moved


LAYOUTS = {
    "unaligned": unaligned,
    "unaligned F": lambda X: unaligned(X.T).T,
    "C": np.ascontiguousarray,
    "F": np.asfortranarray,
    "some rows": lambda X: np.repeat(X, 2, axis=0)[::2],
    "some columns": lambda X: np.c_[X, X * np.nan][:, : X.shape[1]],
    "some rows of F": lambda X: np.asfortranarray(np.r_[X * np.nan, X])[len(X) :],
    "reversed": lambda X: X[::-1, ::-1].copy()[::-1, ::-1],
    "float32": lambda X: X.astype(np.float32),
    "float32 F": lambda X: np.asfortranarray(X, np.float32),
    "csr": sp.csr_array,
    "csc": sp.csc_array,
    "ones": lambda X: sp.csr_array((X != 0) * 1.0),
    "64-bit indices": with_wide_indices,
    "unsorted duplicates": unsorted_with_duplicates,
}
SHAPES = [(1, 1), (2, 9), (7, 3), (33, 7), (65, 8), (257, 17), (9, 131), (2501, 31)]


def as_array(X):
    return X.toarray() if sp.issparse(X) else np.asarray(X, float)


def buffers(X):
    return [X.data, X.indices, X.indptr] if sp.issparse(X) else [X]


class Case:
    """Seeded rows at a seeded point, and the same in NumPy."""

    def __init__(self, layout, shape, n_classes, plain=False, n_jobs=1):
        self.rng = rng = np.random.default_rng(shape)
        (n, p), K = shape, 1 if n_classes == 2 else n_classes
        self.X = layout(rng.standard_normal(shape) * (rng.random(shape) < 0.6))
        self.before = [array.copy() for array in buffers(self.X)]
        self.y, self.coef = rng.integers(n_classes, size=n), rng.standard_normal((K, p + 1)) / np.sqrt(p)
        self.weights = np.ones(n) if plain else rng.exponential(size=n) * (np.arange(n) % 5 != 1)
        self.offsets = rng.standard_normal((K, n)) * (not plain)
        target = make_target(self.y, *((None, None) if plain else (self.weights, self.offsets)), n_classes)
        self.rows = MemoryLoss.of(self.X, target, n_classes, True, n_jobs)
        self.A = np.c_[as_array(self.X) - self.rows.centre, np.ones(n)]
        self.at = self.rows.evaluate(self.coef)
        self.P = softmax(class_scores(self.A, self.coef, self.offsets.T), axis=1)[:, -K:]

    def hessian(self):
        P, A = self.P.T, self.A
        return np.block(
            [
                [A.T * (self.weights * a * ((k == m) - b)) @ A for m, b in enumerate(P)]
                for k, a in enumerate(P)
            ]
        )


def assert_close(found, expected):
    assert_allclose(found, expected, rtol=1e-11, atol=1e-12 * np.abs(expected).max() + 1e-15)


def check_every_pass(case):
    A, curvature, hessian = case.A, case.at.hessian, case.hessian()
    assert_close(case.at.value, objective(A, case.y, case.coef, case.offsets.T, np.inf, 0, case.weights))
    assert_close(case.at.gradient, gradient(A, case.y, case.coef, case.offsets.T, case.weights)[0])
    assert_close(case.rows.margins(case.coef), A @ case.coef.T)
    assert_close(
        case.rows.column_bounds[:-1],
        case.rows.column_bounds.clip(np.abs(A).max(axis=0), np.linalg.norm(A, axis=0))[:-1],
    )
    assert_close(curvature.matrix(), hessian)
    direction = case.rng.standard_normal(case.coef.shape)
    assert_close(curvature.product(direction).ravel(), hessian @ direction.ravel())
    firsts, seconds = curvature.moments()
    assert_close(firsts, (case.P * (1 - case.P)).T * case.weights @ A)
    assert_close(seconds.ravel(), hessian.diagonal())
    moves = np.ptp(class_scores(A, direction, 0), axis=1)
    assert_close(curvature.largest_move(direction), moves[case.weights > 0].max())
    mean, variance = case.rows.moments()
    assert_close(mean, np.average(as_array(case.X), axis=0, weights=case.weights))
    assert_close(variance, np.average((as_array(case.X) - mean) ** 2, axis=0, weights=case.weights))
    for now, before in zip(buffers(case.X), case.before, strict=True):
        assert_array_equal(now, before)
        assert now.flags.writeable


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_binary_pass(layout):
    for shape in SHAPES:
        for plain in (False, True):
            check_every_pass(Case(LAYOUTS[layout], shape, 2, plain))


@pytest.mark.parametrize("layout", ["C", "F", "some columns", "some rows of F", "csr"])
@pytest.mark.parametrize("n_classes", [3, 4, 5, 9])
def test_every_softmax_pass(layout, n_classes):
    for shape in SHAPES:
        check_every_pass(Case(LAYOUTS[layout], shape, n_classes, plain=n_classes == 4))


@pytest.mark.parametrize("layout", ["C", "F", "csr"])
@pytest.mark.parametrize("n_classes", [2, 3])
def test_every_pass_in_several_blocks(layout, n_classes):
    check_every_pass(Case(LAYOUTS[layout], (40_003, 21), n_classes, n_jobs=2))


@pytest.mark.parametrize("layout", ["C", "F", "csr"])
@pytest.mark.parametrize("n_classes", [2, 4])
def test_a_sampled_hessian_estimates_the_exact_one_or_bounds_it_below(layout, n_classes):
    case = Case(LAYOUTS[layout], (20_001, 5), n_classes)
    size = case.coef.size - 6 * (n_classes > 2)  # without the direction that softmax ignores
    whitener = np.linalg.inv(np.linalg.cholesky(case.hessian()[:size, :size]))

    def ratios(n_terms, lower_bound):
        matrix = case.at.hessian.matrix(n_terms, lower_bound)[:size, :size]
        return np.linalg.eigvalsh(whitener @ matrix @ whitener.T)

    assert 1e-3 < np.abs(ratios(4000, False) - 1).max() < 0.3
    for n_terms in (300, 4000, 15_000):
        assert 0 < ratios(n_terms, True).min() <= ratios(n_terms, True).max() < 1


@pytest.mark.parametrize("layout", ["C", "F", "some columns", "some rows of F", "float32", "csr", "ones"])
def test_taking_rows_and_columns(layout):
    for n, p in SHAPES:
        case = Case(LAYOUTS[layout], (n, p), 2)
        for rows, columns in [
            (np.arange(0, n, 3), None),
            (None, np.arange(0, p, 2)),
            (np.r_[n - 1], np.r_[0]),
        ]:
            expected = case.A[:, :-1][slice(None) if rows is None else rows]
            expected = expected if columns is None else expected[:, columns]
            taken, size = case.rows.design.take(rows, columns), expected.shape[1]
            coef = case.rng.standard_normal((1, size + 1))
            assert_close(taken.predict(coef, np.zeros(1))[:, 0], expected @ coef[0, :-1] + coef[0, -1])


@pytest.mark.parametrize("layout", ["csr", "ones", "64-bit indices", "unsorted duplicates"])
def test_transposing(layout):
    for shape in [*SHAPES, (40_003, 21)]:
        X = Case(LAYOUTS[layout], shape, 2).X
        assert_array_equal(SparseMatrix.from_scipy(X, 2).transposed().to_scipy().toarray(), X.toarray().T)


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.float16, ">f8", object])
def test_other_dtypes_give_the_same_loss_and_predictions(dtype):
    rng = np.random.default_rng(0)
    X, y, coef = (
        rng.integers(0, 200, (37, 5)).astype(dtype),
        rng.integers(2, size=37),
        rng.normal(0, 0.01, (1, 5)),
    )
    loss, slope, _ = loss_and_gradient(X, y, coef, 0.5)
    assert_close(loss, objective(as_array(X), y, coef, 0.5, np.inf))
    assert_close(slope, gradient(as_array(X), y, coef, 0.5)[0])
    logs = log_softmax(class_scores(as_array(X), coef, 0.5), axis=1)
    assert_close(model_of(coef, np.r_[0.5]).predict_log_proba(X), logs)


@pytest.mark.parametrize(
    ("dtype", "low", "high", "order"),
    [(bool, 0, 2, "C"), (np.uint8, 0, 250, "C"), (np.int16, -300, 300, "F")],
)
def test_large_integer_arrays_are_read_in_place(dtype, low, high, order):
    rng, n_features = np.random.default_rng(0), 21
    X = np.asarray(
        rng.integers(low, high, (MIN_UNCONVERTED_SIZE // n_features + 1, n_features)), dtype, order
    )
    assert np.shares_memory(check_matrix(X), X)
    y, coef = rng.integers(2, size=len(X)), rng.normal(0, 1 / high, (1, n_features))
    loss, found, _ = loss_and_gradient(X, y, coef, 0.5)
    assert_allclose(loss, objective(X.astype(float), y, coef, 0.5, np.inf), rtol=1e-11)
    assert_allclose(found, gradient(X.astype(float), y, coef, 0.5)[0], rtol=1e-9)
    ours, converted = (LogisticRegression().fit(form, y) for form in (X, X.astype(float)))
    assert_allclose(ours.predict_proba(X), converted.predict_proba(X.astype(float)), rtol=1e-6)


def test_an_unaligned_array_is_not_copied():
    X = unaligned(np.ones((100, 3)))
    assert not X.flags.aligned
    assert np.shares_memory(MemoryLoss.of(X, make_target(X[:, 0], None, None, 2), 2, True, 1).design.array, X)


def test_a_pool_that_gave_no_help_rests_and_the_answer_stays_the_same(monkeypatch):
    case, launches = Case(LAYOUTS["C"], (40_003, 21), 2, n_jobs=2), []
    if case.rows.design.block_count(1) == 1:
        pytest.skip("needs two cores")
    launch, clock = threads.launch, SimpleNamespace(now=1.0)

    def stalled(job, loop):
        result = launch(job, loop)
        if not loop:
            return result
        launches.append(result)
        clock.now += 0.008
        return True

    monkeypatch.setattr(threads, "launch", stalled)
    monkeypatch.setattr(threads, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(threads.Process, "resting_until", 0.0)
    for wait, expected in ((0, 1), (0.01, 1), (0.1, 2)):
        clock.now += wait
        assert_array_equal(case.rows.evaluate(case.coef).gradient, case.at.gradient)
        assert len(launches) == expected


def test_float32_is_summed_in_float64():
    X = np.full((300_001, 1), 0.1, np.float32)
    slope = loss_and_gradient(X, np.zeros(len(X)), [0.0])[1]
    assert_allclose(slope, len(X) * float(X[0, 0]) / 2, rtol=1e-12)


def test_other_spellings_of_a_binary_problem():
    case = Case(np.asarray, (33, 7), 2)
    X, y, (*coef, intercept) = case.X, case.y, case.coef[0]
    pair = np.array([np.ones(7), np.add(coef, 1)])
    loss, slope, _ = loss_and_gradient(X, y, pair, [0, intercept])
    assert_close(loss, objective(X, y, pair, np.r_[0, intercept], np.inf))
    assert_close(slope, gradient(X, y, pair, np.r_[0, intercept])[0])
    assert_close(loss_and_gradient(X, 2 * y - 1, coef, intercept)[0], loss)
    opposite = loss_and_gradient(X, 1 - y, coef, intercept)[0]
    assert_close(loss_and_gradient(X, 0.25 + y / 2, coef, intercept)[0], 0.75 * loss + 0.25 * opposite)


def test_two_rows_of_unsigned_coefficients_do_not_wrap_around():
    loss = loss_and_gradient([[1.0]], [1], np.uint8([[1], [0]]), np.uint8([2, 0]))[0]
    assert loss == pytest.approx(np.log1p(np.exp(3)))

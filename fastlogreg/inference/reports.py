"""What a `Summary` offers beyond its coefficients: odds ratios, tests of terms, and effects on the risk."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np

from fastlogreg.deferred import special
from fastlogreg.frames.encoder import Encoder
from fastlogreg.frames.features import Numeric
from fastlogreg.frames.layout import Layout
from fastlogreg.frames.term_names import term_positions
from fastlogreg.frames.what_if import EncodedRows
from fastlogreg.inference.effects import DeltaMethod, Population, marginal_effects
from fastlogreg.inference.factored import ProductSum, matrix_from
from fastlogreg.inference.odds_table import Line, lines_of
from fastlogreg.inference.ratio_figures import normal_quantile
from fastlogreg.inference.solutions import Solutions
from fastlogreg.inputs.alignment import misalignment
from fastlogreg.inputs.arrays import check_offsets, check_weights
from fastlogreg.messages import listing, warn
from fastlogreg.objective.interface import HESSIAN_LIMIT

# A covariance scaled to a unit diagonal is singular if it has an eigenvalue below this.
SINGULAR = 1e-13


def as_frame(keys: dict[str, Any], columns: dict[str, Any], backend: str) -> Any:
    """Return a table that pandas indexes by the `keys`."""
    import narwhals as nw

    frame = nw.from_dict(keys | columns, backend=backend)  # type: ignore[arg-type]
    return nw.maybe_set_index(frame, list(keys)).to_native()


class Reports(ABC):
    names: np.ndarray
    classes: np.ndarray
    coef: np.ndarray
    reasons: np.ndarray
    cov_factors: ProductSum | None
    encoder: Encoder | None
    class_counts: np.ndarray | None
    has_offset: bool
    _solutions: Solutions | None

    @property
    @abstractmethod
    def method(self) -> str: ...

    @property
    @abstractmethod
    def p_value(self) -> np.ndarray: ...

    @abstractmethod
    def conf_int(self, level: float = 0.95) -> np.ndarray: ...

    @abstractmethod
    def _ratio_test(self, positions: np.ndarray) -> tuple[float, int]: ...

    def odds_ratios(
        self, level: float = 0.95, per: Mapping[str, float] | None = None, backend: str = "pandas"
    ) -> Any:
        """A table of odds ratios, with a row for each coefficient but the intercept, and for each reference.

        Parameters
        ----------
        level : float, default=0.95
        per : dict, default=None
            The change of a numeric column that its odds ratio is for, such as `{"age": 10}`, if not 1.
        backend : {"pandas", "polars", "pyarrow"}, default="pandas"

        Returns
        -------
        table with the columns term, odds_ratio, lower, upper, p_value, per, rows, events and note
        """
        return as_frame(*self._odds_columns(level, per), backend)

    def _odds_columns(self, level: float, per: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the index and the other columns of that table."""
        lines = list(lines_of(self._layout(), list(self._terms()), per))
        units = np.array([line.unit for line in lines])
        # A reference reads the entry that is appended to each array.
        positions = np.array(
            [-1 if line.position is None else self._first() + line.position for line in lines], np.intp
        )

        def by_line(values: np.ndarray, of_reference: Any) -> np.ndarray:
            values = np.atleast_2d(values)
            return np.hstack([values, np.full((len(values), 1), of_reference, values.dtype)])[:, positions]

        scales = np.where(np.isnan(units), 1, units)
        ends = np.array([by_line(end, np.nan) * scales for end in np.moveaxis(self.conf_int(level), -1, 0)])
        ends = np.where(scales < 0, ends[::-1], ends)
        with np.errstate(over="ignore"):
            ratios, lower, upper = np.exp([by_line(self.coef, 0) * scales, *ends]).reshape(3, -1)
        counts = np.array(list(map(self._counts_of, lines))).reshape(len(lines), len(self.classes))
        n_others = len(self.classes) - 1
        keys = {"name": [line.name for line in lines] * n_others}
        if n_others > 1:
            keys = {"class": self.classes[1:].repeat(len(lines)).tolist()} | keys
        columns = {
            "term": [line.term for line in lines] * n_others,
            "odds_ratio": ratios,
            "lower": lower,
            "upper": upper,
            "p_value": by_line(self.p_value, np.nan).ravel(),
            "per": np.tile(units, n_others),
            "rows": np.tile(counts.sum(axis=1), n_others),
            "events": counts[:, 1:].T.ravel(),
            "note": by_line(self.reasons, "reference").ravel().tolist(),
        }
        return keys, columns

    def test_terms(self, backend: str = "pandas") -> Any:
        """A table with the χ² test that all of each term's coefficients are zero: statistic, df and p_value.

        It is a Wald test, or a likelihood-ratio test if `method` is "likelihood".
        """
        terms = self._terms()
        tests = [self._test(self._first() + positions) for positions in terms.values()]
        statistics, degrees = map(np.array, zip(*tests, strict=True))
        columns = {"statistic": statistics, "df": degrees, "p_value": special.chdtrc(degrees, statistics)}
        return as_frame({"term": list(terms)}, columns, backend)

    def predict_interval(self, X: Any, level: float = 0.95, *, offset: Any = None) -> np.ndarray:
        """A confidence interval for each row's probability of `classes[1]`, as rows × 2.

        It is the Wald interval of the margin, turned into probabilities.
        """
        reach = normal_quantile(level)
        delta, rows, offsets = self._read(X, offset)
        errors = delta.by_rows(delta.errors, rows.matrix)
        return special.expit(delta.margins(rows.matrix, offsets)[:, None] + np.outer(errors, [-reach, reach]))

    def marginal_effects(
        self,
        X: Any,
        level: float = 0.95,
        *,
        sample_weight: Any = None,
        offset: Any = None,
        backend: str = "pandas",
    ) -> Any:
        """A table of each input's average effect on the probability of `classes[1]`, over the rows of X.

        For a number it is the derivative. For a level it is the change from the column's reference, with
        every row set to each in turn. The table has the columns effect, std_err, p_value, lower and upper.
        Columns of 64 or more levels are left out.
        """
        reach = normal_quantile(level)
        delta, rows, offsets = self._read(X, offset)
        fractions = weight_fractions(X, sample_weight, rows.matrix.shape[0])
        names, effects, errors = [], [], []
        for key, (effect, gradient) in marginal_effects(Population(delta, rows, offsets, fractions)):
            names.append(key if isinstance(key, str) else rows.layout.output_names[key])
            effects.append(effect)
            errors.append(delta.errors(gradient[None])[0])
        effect, error = np.where(np.isnan(errors), np.nan, [effects, errors])
        columns = {"effect": effect, "std_err": error, "p_value": 2 * special.ndtr(-np.abs(effect / error))}
        return as_frame(
            {"name": names},
            columns | {"lower": effect - reach * error, "upper": effect + reach * error},
            backend,
        )

    def _effect_curve(
        self, X: Any, column: str, level: float, sample_weight: Any, offset: Any
    ) -> tuple[Any, np.ndarray]:
        """Return a column's grid of numbers or list of levels, and 3 × those of `plot.effect`'s figures."""
        reach = normal_quantile(level)
        delta, rows, offsets = self._read(X, offset)
        fractions = weight_fractions(X, sample_weight, rows.matrix.shape[0])
        values, matrices = rows.variations(column)
        estimates = map(Population(delta, rows, offsets, fractions).mean_probability, matrices)
        means, gradients = map(np.array, zip(*estimates, strict=True))
        if np.isnan(means).all():
            unknown = listing(self.names[self.reasons != ""].tolist())
            raise ValueError(f"The effect of {column!r} depends on aliased or separated terms: {unknown}.")
        # The band is made in log-odds, which keeps it between 0 and 1.
        errors = delta.errors(gradients) / (means * (1 - means))
        return values, special.expit(special.logit(means) + np.outer([0, -reach, reach], errors))

    def _first(self) -> int:
        """Return the position in `names` of the first feature, which follows any intercept."""
        if self.class_counts is None:  # as in a pickle of version 0.2.0
            return int(self.names[0].strip("()") == "intercept")
        n_features = self.class_counts.shape[1] - 1  # its first column holds the totals
        return len(self.names) - n_features

    def _n_features(self) -> int:
        return len(self.names) - self._first()

    def _layout(self) -> Layout:
        if self.encoder:
            return self.encoder._fitted_layout()
        return Layout(list(map(Numeric, self.names[self._first() :])))

    def _terms(self) -> dict[str, np.ndarray]:
        if self.encoder:
            return term_positions(self.encoder, self._n_features())
        return {name: np.array([j]) for j, name in enumerate(self.names[self._first() :])}

    def _estimates(self) -> tuple[Solutions, ProductSum]:
        if self._solutions is None or self.cov_factors is None:
            raise ValueError("This summary was stored by fastlogreg 0.2.0. Call `summary` again for this.")
        return self._solutions, self.cov_factors

    def _counts_of(self, line: Line) -> np.ndarray:
        """Return the rows of each class at the line's level, or NaN if it is no level."""
        if self.class_counts is None:
            return np.full(len(self.classes), np.nan)
        totals, by_feature = self.class_counts[:, 0], self.class_counts[:, 1:]
        if line.position is not None:
            return by_feature[:, line.position]
        return totals * np.nan if line.others is None else totals - by_feature[:, line.others].sum(axis=1)

    def _test(self, positions: np.ndarray) -> tuple[float, int]:
        """Return the statistic and its degrees of freedom. Only what the data determine is tested."""
        if self.method == "likelihood":
            return self._ratio_test(positions)
        solutions, factors = self._estimates()
        flat = (positions + len(self.names) * np.arange(len(self.classes) - 1)[:, None]).ravel()
        reasons = self.reasons.ravel()[flat]
        if len(flat) > HESSIAN_LIMIT or "separated" in reasons:
            return np.nan, int(np.count_nonzero(reasons != "aliased"))
        functions = solutions.testable(flat)
        values = functions @ solutions.coef
        cov = matrix_from(
            tuple((functions @ left, functions @ right) for left, right in factors), len(values)
        )
        return wald_statistic(values, cov), len(values)

    def _read(self, X: Any, offset: Any) -> tuple[DeltaMethod, EncodedRows, np.ndarray | float]:
        if len(self.classes) > 2:
            raise ValueError(f"This needs a model of two classes, but this one has {len(self.classes)}.")
        if offset is None and self.has_offset:
            raise ValueError(
                "This model was fitted with an offset, so it needs one to predict: pass offset=."
            )
        if warning := misalignment(("X", "offset"), (X, offset)):
            warn(warning)
        rows = EncodedRows(X, self.encoder, self._n_features())
        offsets = check_offsets(offset, rows.matrix.shape[0], 1)
        # An offset is for the log-odds of the later class, even if that is the base.
        sign = 1 if self.classes[0] < self.classes[1] else -1
        return (
            DeltaMethod(*self._estimates(), bool(self._first())),
            rows,
            0.0 if offsets is None else sign * offsets[0],
        )


def wald_statistic(values: np.ndarray, cov: np.ndarray) -> float:
    """Return vᵀ·cov⁻¹·v, or NaN if cov is singular, as it is with fewer clusters than values."""
    errors = np.sqrt(cov.diagonal())
    if not len(values) or not errors.all():
        return np.nan
    variances, directions = np.linalg.eigh(cov / np.outer(errors, errors))
    if variances[0] < SINGULAR:
        return np.nan
    return float(((values / errors) @ directions) ** 2 @ (1 / variances))


def weight_fractions(X: Any, sample_weight: Any, n_rows: int) -> np.ndarray:
    """Return each row's fraction of the total weight."""
    if warning := misalignment(("X", "sample_weight"), (X, sample_weight)):
        warn(warning)
    weights = check_weights(sample_weight, n_rows)
    weights = np.ones(n_rows) if weights is None else weights
    if not weights.any():
        raise ValueError("X is empty, or the sample weights are all zero.")
    return weights / weights.sum()

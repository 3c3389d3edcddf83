"""What a fit leaves for a stream: the mean and the spread of each column, weighted by the rows' curvature.

They come from the last diagonal of a Hessian that the solver formed, so they cost the fit next to nothing. A
stream takes the correlations between columns from its own rows, and these moments say where the fitted rows
differed from those: in a column that was rare or absent, in other units, or at an earlier time.
"""

from typing import NamedTuple, Self

import numpy as np

from fastlogreg.design.arrowhead import Arrowhead
from fastlogreg.objective.interface import CurvatureSums

# A mean is worth storing if its square is at least this fraction of the variance.
LEAST_SQUARED_MEAN = 0.25
# With fewer columns in use than this fraction, listing them takes less room than storing every column.
LEAST_USED_FRACTION = 1 / 3
# Moments of the stream's rows within these limits of the fit's are taken for the same, up to sampling noise.
SAME_VARIANCE_RATIO = 3
SAME_SQUARED_SHIFT = 0.25


class FitMoments(NamedTuple):
    """Model files store these fields by name."""

    features: np.ndarray | None  # those in use, in rising order; None stands for all
    spreads: np.ndarray  # of each: its root mean square about its stored mean, or else about zero
    shifted_features: np.ndarray  # those with a stored mean, in rising order
    means: np.ndarray  # of those

    @classmethod
    def of(cls, curvature: CurvatureSums, n_features: int) -> Self:
        """Normalise and compact the sums."""
        total = curvature.total or 1.0
        shifts = 0.0 if curvature.sums is None else curvature.sums / total
        variances = np.maximum(curvature.squares / total - shifts**2, 0)
        means = curvature.centre + shifts
        has_mean = means**2 > LEAST_SQUARED_MEAN * variances
        spreads = np.sqrt(np.where(has_mean, variances, variances + means**2))
        spreads = np.minimum(spreads, np.finfo(np.float32).max).astype(np.float32)
        features = np.arange(len(spreads)) if curvature.features is None else curvature.features
        used = np.flatnonzero(spreads)
        if len(spreads) == n_features and len(used) > LEAST_USED_FRACTION * n_features:
            return cls(None, spreads, features[has_mean], means[has_mean])
        return cls(features[used], spreads[used], features[has_mean], means[has_mean])

    @classmethod
    def unknown(cls, features: np.ndarray) -> Self:
        """Return moments that say only which features were in use."""
        return cls(features, np.full(len(features), np.nan, np.float32), features[:0], np.empty(0))

    def at(self, features: np.ndarray) -> np.ndarray:
        """Return a row of means, which are NaN unless they were stored, and a row of squared spreads."""
        if self.features is None:
            spreads = self.spreads[features]
        else:
            spreads = look_up(features, self.features, self.spreads, 0.0)
        means = look_up(features, self.shifted_features, self.means, np.nan)
        return np.array([means, np.square(spreads, dtype=np.float64)])

    def moved(self, positions: np.ndarray) -> Self:
        """Return the same moments after each column has moved to its entry of the rising `positions`."""
        features = positions if self.features is None else positions[self.features]
        return self._replace(features=features, shifted_features=positions[self.shifted_features])


def look_up(wanted: np.ndarray, keys: np.ndarray, values: np.ndarray, default: float) -> np.ndarray:
    """Return the value of each wanted key among the rising `keys`, or the default."""
    if not len(keys):
        return np.full(len(wanted), default)
    found = np.minimum(keys.searchsorted(wanted), len(keys) - 1)
    return np.where(keys[found] == wanted, values[found], default)


def with_moments(
    hessian: np.ndarray, centre: np.ndarray, moments: np.ndarray, curvature: np.ndarray
) -> np.ndarray:
    """Return the Hessian that some rows would have, were their columns' moments those of the fitted rows.

    `hessian` is over outputs × (columns less `centre`, then the intercept), and is overwritten. `moments` is
    as `FitMoments.at` returns it, with NaN for a spread that is not known. `curvature` is the rows' total
    second derivative for each output. A column x of mean m̂ and variance v̂ becomes

        x' = m + s·(x − m̂) + e,    s = min(1, √(v / v̂)),

    where e is independent noise of variance v − s²·v̂. Scaling up instead would magnify chance correlations.
    """
    n_outputs = len(curvature)
    blocks = hessian.reshape(n_outputs, len(centre) + 1, n_outputs, len(centre) + 1)
    sums, squares = Arrowhead.of(hessian, n_outputs).column_sums()
    has_intercept = sums[-1] > 0
    total = (sums[-1] if has_intercept else curvature.sum()) or 1.0
    shifts = sums[:-1] / total
    variances = np.maximum(squares[:-1] / total - shifts**2, 0)
    fit_means, fit_variances = with_missing_means(moments, centre + shifts, variances, has_intercept)
    larger = np.maximum(variances, fit_variances)
    differs = larger > SAME_VARIANCE_RATIO * np.minimum(variances, fit_variances)
    differs |= (fit_means - centre - shifts) ** 2 > SAME_SQUARED_SHIFT * larger
    columns = np.flatnonzero(differs)  # an unknown moment fails both comparisons
    scales = np.sqrt(fit_variances[columns] / np.where(larger[columns] > 0, larger[columns], 1))
    moves = (fit_means - centre)[columns] - scales * shifts[columns]
    blocks[:, columns] = scales[:, None, None] * blocks[:, columns] + moves[:, None, None] * blocks[:, -1:]
    blocks[..., columns] = scales * blocks[..., columns] + moves * blocks[..., -1:]
    noise = fit_variances[columns] - scales**2 * variances[columns]
    outputs = np.arange(n_outputs)[:, None]
    blocks[outputs, columns, outputs, columns] += np.outer(curvature, np.maximum(noise, 0))
    return hessian


def with_missing_means(
    moments: np.ndarray, new_means: np.ndarray, new_variances: np.ndarray, has_intercept: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the fitted rows' means and variances. A mean that is not stored follows the new rows'."""
    means, squares = moments
    if not has_intercept:  # then only the mean squares are known of the new rows
        return np.zeros(len(means)), squares + np.nan_to_num(means) ** 2
    new_squares = new_variances + new_means**2
    ratios = np.divide(squares, new_squares, out=np.zeros(len(means)), where=new_squares > 0)
    # If a flag was rarer, its mean fell by the same ratio. If a number was larger, its mean grew by the root.
    guesses = new_means * np.minimum(ratios, np.sqrt(ratios))
    is_stored = ~np.isnan(means)
    return np.where(is_stored, means, guesses), np.where(
        is_stored, squares, np.maximum(squares - guesses**2, 0)
    )

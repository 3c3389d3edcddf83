"""A table of estimates with their uncertainty, and how it is printed."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from operator import itemgetter
from typing import Any

import numpy as np

from fastlogreg.caching import cached_property
from fastlogreg.deferred import special
from fastlogreg.frames.encoder import Encoder
from fastlogreg.inference.factored import ProductSum, diagonal_of, matrix_from
from fastlogreg.inference.ratio_figures import PRINTED_LEVEL, RatioFigures, normal_quantile
from fastlogreg.inference.reports import Reports, as_frame
from fastlogreg.inference.solutions import Solutions

HEADINGS = ("coef", "std err", "z", "p", "[2.5%", "97.5%]", "odds ratio", "[2.5%", "97.5%]")
EXPLANATIONS = {
    "aliased": "the term is a linear combination of others. Drop one of them, or merge levels.",
    "separated": "the term predicts some rows perfectly, so it has no finite estimate. Merge or drop it.",
}
# Clustered errors tend to be too small with fewer groups than this.
FEW_GROUPS = 30
# `cov` has at most this many rows: 5 GB.
LARGEST_COV = 25_000
# This many of a wide factor's levels are printed.
PRINTED_LEVELS = 3


@dataclass(frozen=True, eq=False, repr=False)
class Summary(Reports):
    """Estimates and their uncertainty, from `model.summary`.

    Arrays have an entry for each of `names`; with more than two classes, a row of them for each of
    `classes[1:]`. A term that the data do not determine is NaN throughout, except that the method
    "likelihood" gives a separated term a p-value and an interval.

    Attributes
    ----------
    names : array of str
        "intercept", if there is one, and then the model's `coef_names_`. If a column has taken that name,
        the model's own intercept is "(intercept)".
    classes : array
        The base class, and then the others.
    coef, std_err, z, p_value, odds_ratio : arrays
    method : {"wald", "likelihood"}
        How `p_value` and `conf_int` are found. With "likelihood" they come from refits, when first read.
    is_firth : bool
        Whether the estimates are Firth's. The measures of fit leave his penalty out.
    reasons : array of str
        "aliased" or "separated" where the figures are NaN, and otherwise empty.
    cov : square array, over `coef.ravel()`
        It is built when it is first read, for up to 25,000 coefficients.
    cov_type : {"hessian", "robust", "cluster"}
    is_per_trial : bool
        Whether robust or clustered errors take each trial as an observation, instead of each row.
    log_likelihood, null_log_likelihood, deviance, null_deviance, aic, bic, pseudo_r2 : float
        Under sampling or class weights, and for fractional outcomes, these rest on a pseudo-likelihood, and
        `aic` and `bic` are NaN.
    n_obs, n_parameters, n_groups
    n_events : float
        The rows or trials outside the base class, with frequency weights but no others. It may be NaN.
    outcome : str or None
        The name of y, if it had one.
    references : tuple of (int, str)
        For each reference level, the position in `names` before which it is printed, and its name.
    wide_factors : tuple of (str, int, int)
        For each column of 64 or more levels, its name and the slice of `names` that they take. Only the first
        three are printed.
    """

    names: np.ndarray
    classes: np.ndarray
    coef: np.ndarray
    reasons: np.ndarray
    cov_type: str
    log_likelihood: float
    null_log_likelihood: float
    deviance: float
    null_deviance: float
    is_pseudo_likelihood: bool
    n_obs: float
    n_parameters: int
    n_groups: int | None
    # Pickles of version 0.2.0 lack these fields, and read the defaults.
    is_per_trial: bool = False
    references: tuple[tuple[int, str], ...] = ()
    wide_factors: tuple[tuple[str, int, int], ...] = ()
    cov_factors: ProductSum | None = None  # those pickles hold `cov` itself
    is_firth: bool = False
    outcome: str | None = None
    encoder: Encoder | None = None
    has_offset: bool = False
    class_counts: np.ndarray | None = None  # as `counts_by_level.py` describes
    _solutions: Solutions | None = None
    _ratios: RatioFigures | None = None

    @property
    def method(self) -> str:
        return "wald" if self._ratios is None else "likelihood"

    @cached_property
    def cov(self) -> np.ndarray:
        if self.coef.size > LARGEST_COV:
            raise ValueError(
                f"cov would have {self.coef.size:,} rows and columns, but the limit is {LARGEST_COV:,}. "
                "std_err, p_value, conf_int and to_frame have no such limit."
            )
        cov = matrix_from(self.cov_factors or (), self.coef.size)
        is_undetermined = self.reasons.ravel() != ""
        cov[is_undetermined] = np.nan
        cov[:, is_undetermined] = np.nan
        return cov

    def __getstate__(self) -> dict[str, Any]:
        """Leave out whatever can be built again from `cov_factors`, and the data that refits need."""
        cached = () if self.cov_factors is None else ("cov", "_variances")
        state = {name: value for name, value in vars(self).items() if name not in cached}
        return state | {"_ratios": self._ratios and self._ratios.without_data()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        figures = state.get("_ratios")
        vars(self).update(state, _ratios=figures and RatioFigures(**figures))

    @property
    def std_err(self) -> np.ndarray:
        return np.sqrt(self._variances)

    @cached_property
    def _variances(self) -> np.ndarray:
        factors = self.cov_factors
        variances = self.cov.diagonal() if factors is None else diagonal_of(factors, self.coef.size)
        return np.where(self.reasons == "", np.maximum(variances, 0).reshape(self.coef.shape), np.nan)

    @property
    def z(self) -> np.ndarray:
        return self.coef / self.std_err

    @property
    def p_value(self) -> np.ndarray:
        if self._ratios:
            return self._ratios.p_values().reshape(self.coef.shape)
        return 2 * special.ndtr(-np.abs(self.z))

    @property
    def odds_ratio(self) -> np.ndarray:
        with np.errstate(over="ignore"):
            return np.exp(self.coef)

    @property
    def n_events(self) -> float:
        return np.nan if self.class_counts is None else float(self.class_counts[1:, 0].sum())

    @property
    def aic(self) -> float:
        return self._criterion(2)

    @property
    def bic(self) -> float:
        return self._criterion(float(np.log(self.n_obs)))

    @property
    def pseudo_r2(self) -> float:
        """McFadden's."""
        return 1 - self.log_likelihood / self.null_log_likelihood

    def conf_int(self, level: float = 0.95) -> np.ndarray:
        """Return Wald or profile intervals for `coef`, with the lower and upper ends along a last axis."""
        quantile = normal_quantile(level)
        if self._ratios:
            return self._ratios.intervals(level).reshape(*self.coef.shape, 2)
        reach = quantile * self.std_err
        return np.stack([self.coef - reach, self.coef + reach], axis=-1)

    def to_frame(self, level: float = 0.95, backend: str = "pandas") -> Any:
        """A "pandas", "polars" or "pyarrow" table with a row for each term, which pandas has as its index."""
        keys = {"term": self.names.tolist() * (len(self.classes) - 1)}
        if len(self.classes) > 2:
            keys = {"class": self.classes[1:].repeat(len(self.names)).tolist()} | keys
        figures = {name: values.ravel() for name, values in self._figures(level).items()}
        return as_frame(keys, figures | {"reason": self.reasons.ravel().tolist()}, backend)

    def __repr__(self) -> str:
        tables = {
            printable(title): [[printable(cell) for cell in line] for line in lines]
            for title, lines in self._tables()
        }
        widths = np.max([[len(cell) for cell in line] for lines in tables.values() for line in lines], axis=0)
        text = self._preamble()
        for title, lines in tables.items():
            text += ["", title]
            for name, *figures, reason in lines:
                cells = [name.ljust(widths[0]), *map(str.rjust, figures, widths[1:]), reason]
                text.append("  ".join(cells).rstrip())
        if notes := self._notes():
            text += ["", *notes]
        return "\n".join(text)

    def _repr_html_(self) -> str:
        def row(tag: str, cells: list[str]) -> str:
            return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

        def paragraph(lines: list[str]) -> str:
            return f"<p>{'<br>'.join(map(escape, lines))}</p>"

        tables = "".join(
            f"<table><caption>{escape(title)}</caption><thead>{row('th', head)}</thead>"
            f"<tbody>{''.join(row('td', line) for line in lines)}</tbody></table>"
            for title, (head, *lines) in self._tables()
        )
        # The classes keep notebooks from reading names with "$" as formulas.
        content = paragraph(self._preamble()) + tables + paragraph(self._notes())
        return f'<div class="tex2jax_ignore mathjax_ignore">{content}</div>'

    def _ratio_test(self, positions: Sequence[int] | np.ndarray) -> tuple[float, int]:
        """Test for zeros at these positions of `names`, in all classes, by the likelihood ratio."""
        if not self._ratios:
            raise ValueError("Likelihood-ratio tests need summary(..., method='likelihood').")
        terms = np.arange(self.coef.size).reshape(-1, len(self.names))
        return self._ratios.test(np.unique(terms[:, np.asarray(positions, np.intp)]))

    def _criterion(self, price: float) -> float:
        return np.nan if self.is_pseudo_likelihood else price * self.n_parameters - 2 * self.log_likelihood

    def _figures(self, level: float) -> dict[str, np.ndarray]:
        lower, upper = np.moveaxis(self.conf_int(level), -1, 0)
        tests = {name: getattr(self, name) for name in ("coef", "std_err", "z", "p_value")}
        return tests | {"lower": lower, "upper": upper, "odds_ratio": self.odds_ratio}

    def _preamble(self) -> list[str]:
        errors = {
            "hessian": "errors from the Hessian",
            "robust": "robust (sandwich) errors",
            "cluster": f"errors clustered in {self.n_groups} groups",
        }
        likelihood = "Pseudo-log-likelihood" if self.is_pseudo_likelihood else "Log-likelihood"
        criteria = "" if self.is_pseudo_likelihood else f"AIC {self.aic:,.2f}   BIC {self.bic:,.2f}   "
        has_events = len(self.classes) == 2 and not np.isnan(self.n_events)
        events = f"{self.n_events:,.15g} events, " if has_events else ""
        title = "Firth's logistic regression" if self.is_firth else "Logistic regression"
        return [
            f"{title}: {self.n_obs:,.15g} observations, {events}{self.n_parameters:,} parameters, "
            f"{errors[self.cov_type]}",
            f"{likelihood} {self.log_likelihood:,.2f}   Deviance {self.deviance:,.2f}   "
            f"Null deviance {self.null_deviance:,.2f}",
            f"{criteria}Pseudo-R² (McFadden) {self.pseudo_r2:.4f}",
        ]

    def _tables(self) -> list[tuple[str, list[list[str]]]]:
        """Return a title and lines of cells for each class, with the headings as the first line."""
        base, *others = self.classes.tolist()
        columns = self._figures(PRINTED_LEVEL)
        with np.errstate(over="ignore"):
            ratio_ends = np.exp([columns["lower"], columns["upper"]])
        figures = np.stack(list(map(np.atleast_2d, [*columns.values(), *ratio_ends])), axis=-1)
        tables = []
        for label, block, reasons in zip(others, figures, np.atleast_2d(self.reasons), strict=True):
            # Each line has its position in `names`. Those that stand for no term come first there.
            lines = [
                (position, [name, "reference", *[""] * len(HEADINGS)]) for position, name in self.references
            ]
            is_printed = np.ones(len(self.names), bool)
            for column, start, stop in self.wide_factors:
                hidden = slice(start + PRINTED_LEVELS, stop)
                is_printed[hidden] = False
                lines.append((hidden.start, elided(column, reasons[hidden])))
            for j in np.flatnonzero(is_printed).tolist():
                cells = [cell.replace("nan", "NaN") for cell in formatted(*block[j])]
                lines.append((j, [str(self.names[j]), *cells, reasons[j]]))
            ordered = [line for _, line in sorted(lines, key=itemgetter(0))]
            tables.append((f"Log-odds of {label!r} against {base!r}", [["", *HEADINGS, ""], *ordered]))
        return tables

    def _notes(self) -> list[str]:
        notes = [f"{reason}: {why}" for reason, why in EXPLANATIONS.items() if (self.reasons == reason).any()]
        is_separated = np.atleast_2d(self.reasons == "separated")
        # Its first two levels stand for a column. The intercept is the reference's own log-odds.
        for position, name in self.references:
            if (is_separated[:, 0] & is_separated[:, position : position + 2].all(axis=1)).any():
                notes.append(
                    f"If the reference {name} lacks a class, no level can be compared with it. "
                    "Choose another with Encoder(reference=...)."
                )
        if self.wide_factors:
            notes.append("to_frame() lists every level.")
        if self.wide_factors and self.n_groups:
            notes.append(
                "Clustered errors mean nothing for a level, or a reference, that lies within one group."
            )
        if self._ratios:
            kind = "penalised likelihood" if self.is_firth else "likelihood"
            notes.append(f"p-values are from ratio tests, and intervals from profiles, of the {kind}.")
        if self.is_per_trial:
            notes.append("The errors are those of the same data with one row for each trial.")
        if self.n_groups and self.n_groups < FEW_GROUPS:
            notes.append(f"With only {self.n_groups} groups, clustered errors tend to be too small.")
        return notes


def formatted(coef: float, error: float, z: float, p: float, *others: float) -> list[str]:
    p_value = "<0.0001" if p < 1e-4 else f"{p:.4f}"
    return [f"{coef:#.4g}", f"{error:#.4g}", f"{z:.2f}", p_value, *(f"{value:#.4g}" for value in others)]


def elided(column: str, reasons: np.ndarray) -> list[str]:
    """Return the line that stands for a wide factor's other levels, which have these reasons."""
    counts = [(np.count_nonzero(reasons == reason), reason) for reason in EXPLANATIONS]
    remark = ", ".join(f"{count:,} {reason}" for count, reason in counts if count)
    return [f"{column}: {len(reasons):,} more levels", *[""] * len(HEADINGS), remark]


def printable(text: str) -> str:
    """Line breaks and terminal codes in a name are shown as escapes."""
    return text if text.isprintable() else repr(text)[1:-1]

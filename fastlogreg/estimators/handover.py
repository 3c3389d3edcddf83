"""A fitted model term by term: which coefficients each term has, what it adds to a row's margin, and SQL."""

from typing import Any

import numpy as np

from fastlogreg.deferred import is_sparse_matrix
from fastlogreg.design.prediction import predict_rows
from fastlogreg.estimators.linear_model import LinearModel
from fastlogreg.estimators.sql import Writer, identifier
from fastlogreg.frames.products import term_products
from fastlogreg.frames.term_names import column_names, term_positions
from fastlogreg.frames.what_if import layout_of
from fastlogreg.inputs.alignment import has_index
from fastlogreg.inputs.arrays import check_matrix, count_rows
from fastlogreg.inputs.containers import is_frame, refuse_dask
from fastlogreg.kernels.arguments import MARGINS
from fastlogreg.messages import listing

# `contributions` makes a table of at most this many cells: 8 GB.
MOST_CELLS = 2**30


class Handover(LinearModel):
    classes_: np.ndarray

    @property
    def terms_(self) -> dict[str, np.ndarray]:
        """The positions in `coef_` of each term: each input column, and then each interaction."""
        return term_positions(getattr(self, "encoder_", None), self._stored_coefficients()[0].shape[1])

    def contributions(self, X: Any, *, label: Any = None, backend: str = "pandas") -> Any:
        """A table of what each term adds to each row's margin. The intercept and any offset make up the rest.

        Parameters
        ----------
        X : array, sparse matrix or data frame of shape (n_samples, n_features)
        label : class label, default=None
            The class whose margin it is. With two classes, the default is `classes_[1]`.
        backend : {"pandas", "polars", "pyarrow"}, default="pandas"
        """
        import narwhals as nw

        refuse_dask(X, "contributions", "Call it on each block.")
        coefs, _ = self._by_class()
        position = self._position_of(label)
        coef = coefs[position] - coefs[1 - position] if len(coefs) == 2 else coefs[position]
        encoder = getattr(self, "encoder_", None)
        if count_rows(X) * (len(encoder.term_names()) if encoder else len(coef)) > MOST_CELLS:
            raise ValueError(f"The table would have over {MOST_CELLS:,} cells. Pass fewer rows at a time.")
        if encoder and (is_frame(X) or not encoder.passes_through):
            layout, coded = encoder.coded(X)
            parts = term_products(layout, coded, coef)
        else:
            matrix = check_matrix(X)
            self._check_width(matrix.shape[1], len(coef))
            self._warn_if_names_are_lost(X, encoder)
            predict_rows(matrix, coef[None], np.zeros(1), None, MARGINS, self.n_jobs)  # refuses bad values
            parts = list(((matrix.toarray() if is_sparse_matrix(matrix) else matrix) * coef).T)
        table: Any = nw.from_dict(dict(zip(self.terms_, parts, strict=True)), backend=backend).to_native()  # type: ignore[arg-type]
        return table.set_axis(X.index) if has_index(table) and has_index(X) else table

    def to_sql(self, *, label: Any = None, offset: str | None = None) -> str:
        """One SQL expression for the probability of a class, from columns with the training columns' names.

        It is standard SQL. Do not run it where a backslash escapes a quote, as in MySQL.

        Parameters
        ----------
        label : class label, default=None
            With two classes, the default is `classes_[1]`.
        offset : str, default=None
            The name of a column that holds the offset. Required if the model was fitted with one.
        """
        coef, intercept = self._by_class()
        position = self._position_of(label)
        if not (np.isfinite(coef).all() and np.isfinite(intercept).all()):
            raise ValueError("coef_ or intercept_ holds NaN or infinity.")
        if len(coef) > 2 and (offset is not None or getattr(self, "needs_offset_", False)):
            raise ValueError("to_sql takes an offset only with two classes.")
        if offset is None and getattr(self, "needs_offset_", False):
            raise ValueError("This model was fitted with an offset, so name its column: pass offset=.")
        layout = layout_of(getattr(self, "encoder_", None), coef.shape[1])
        sign = "-" if position else "+"
        offsets = [] if offset is None else [f"({sign}{identifier(offset)})"]
        others, constants = (np.delete(own - own[position], position, axis=0) for own in (coef, intercept))
        return Writer(layout, column_names(layout.names)).probability(others, constants, offsets)

    def _by_class(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the coefficients and intercepts with a row for every class, even if there are two."""
        coef, intercept = self._stored_coefficients()
        coef = coef.toarray() if is_sparse_matrix(coef) else coef
        return (coef, intercept) if len(coef) > 1 else (np.vstack([0 * coef, coef]), np.append(0, intercept))

    def _position_of(self, label: Any) -> int:
        classes = np.asarray(self.classes_).tolist()
        if label is None and len(classes) == 2:
            return 1
        if label not in classes:
            raise ValueError(f"Pass label= one of the classes [{listing(classes)}]. Got {label!r}.")
        return classes.index(label)

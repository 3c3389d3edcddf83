"""The products of a table's encoded rows with coefficients, found without building the encoded matrix."""

import numpy as np

from fastlogreg.design.own_products import own_products
from fastlogreg.design.prediction import predict_rows
from fastlogreg.frames.features import UNSEEN, Categorical
from fastlogreg.frames.layout import CodedColumns, Layout
from fastlogreg.kernels.arguments import MARGINS


def level_effects(category: Categorical, coef: np.ndarray) -> np.ndarray:
    """Return what each level adds to each output. UNSEEN and REFERENCE count from the end of it."""
    effects = np.zeros((category.width + 2, len(coef)))
    effects[: category.width] = coef.T
    effects[UNSEEN] = np.einsum("kj,j->k", coef, category.average)
    return effects


def term_products(layout: Layout, coded: CodedColumns, coef: np.ndarray) -> list[np.ndarray]:
    """Return each term's part of X·coef, for one row of coefficients."""
    parts = []
    for term, start in zip(layout.terms, layout.starts, strict=True):
        own = coef[start : start + term.width]
        if isinstance(term, Categorical):
            parts.append(level_effects(term, own[None])[coded.values(term), 0])
        else:
            parts.append(coded.outputs(term) @ own)
    return parts


class TableProducts:
    """Stands for the array X·coefᵀ, of rows × outputs. Slicing it computes those rows."""

    def __init__(self, layout: Layout, coded: CodedColumns, coef: np.ndarray, n_jobs: int | None) -> None:
        columns = coded.columns
        self.n_jobs = n_jobs
        self.coded = coded
        self.built = [(term, coef[:, start : start + term.width]) for term, start in layout.built]
        self.numbers = layout.filled_numbers(columns)
        self.number_coef = coef[:, layout.number_outputs]
        self.shape = len(self.numbers), len(coef)
        # For each flag and factor: a code for each row, and codes × outputs of what they add.
        self.lookups: list[tuple[np.ndarray, np.ndarray]] = []
        for j in columns.with_missing:
            number, start = layout.numeric[j]
            if number.flagged:
                effects = np.vstack([np.zeros(len(coef)), coef[:, start + 1]])
                self.lookups.append((np.isnan(columns.numbers[:, j]), effects))
        for category, start in layout.categorical:
            effects = level_effects(category, coef[:, start : start + category.width])
            self.lookups.append((columns.factors[category.name][0], effects[coded.levels[category.name]]))

    def __getitem__(self, rows: slice) -> np.ndarray:
        numbers = self.numbers[rows]
        n_outputs = self.shape[1]
        if numbers.size:
            products = predict_rows(
                numbers, self.number_coef, np.zeros(n_outputs), None, MARGINS, self.n_jobs
            )
        else:
            products = np.zeros((len(numbers), n_outputs))
        for codes, effects in self.lookups:
            products += effects.take(codes[rows], axis=0)
        for term, coef in self.built:
            products += self.coded.outputs(term, rows) @ coef.T
        return products

    def own(self, models: np.ndarray) -> np.ndarray:
        """Return only one entry of each row: that of output `models[i]` for row i."""
        products = own_products(self.numbers, self.number_coef, models)
        for codes, effects in self.lookups:
            products += effects[codes.astype(np.intp), models]
        for term, coef in self.built:
            products += own_products(self.coded.outputs(term), coef, models)
        return products

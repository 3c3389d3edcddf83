"""What the data determine when some coefficients are aliased or separated.

The solutions are β + N·t for any t, where the columns of N are the null directions of the Hessian. A linear
function gᵀβ has the same value for all of them, and is called estimable, if gᵀN = 0.
"""

from typing import Any, NamedTuple

import numpy as np

from fastlogreg.deferred import is_sparse_matrix, sp
from fastlogreg.inference.inverse import INVOLVED


class Solutions(NamedTuple):
    """Both fields are over `Summary.coef.ravel()`. Their order is part of a summary's pickle."""

    coef: np.ndarray  # one of the solutions, without NaN
    null_directions: Any  # N, as a CSR array

    def sizes(self) -> np.ndarray:
        """Return the length of each row of N, which is zero for a determined coefficient."""
        return row_norms(self.null_directions)

    def is_estimable(self, functions: Any, errors: np.ndarray) -> np.ndarray:
        """Return this for each row g of `functions`, given the standard errors that they would then have.

        gᵀN is measured against its terms, and against the error, since a column's offset inflates the terms.
        """
        scales = np.minimum(abs(functions) @ self.sizes(), errors)
        return row_norms(functions @ self.null_directions) <= INVOLVED * scales

    def testable(self, positions: np.ndarray) -> Any:
        """Return independent rows that span the estimable functions of these coefficients."""
        picks = sp.eye_array(len(self.coef), format="csr")[positions]
        sizes = self.sizes()[positions]
        if not sizes.any():
            return picks
        scaled = sp.diags_array(1 / sizes[sizes > 0]) @ picks[sizes > 0]
        moves = scaled @ self.null_directions
        squares, combinations = np.linalg.eigh((moves @ moves.T).toarray())
        still = sp.csr_array(combinations[:, squares < INVOLVED**2].T)
        return sp.vstack([picks[sizes == 0], still @ scaled], format="csr")


def row_norms(matrix: Any) -> np.ndarray:
    squares = matrix.power(2) if is_sparse_matrix(matrix) else matrix**2
    return np.sqrt(squares.sum(axis=1))

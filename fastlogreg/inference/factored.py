"""A symmetric matrix that is kept as factors, since it may be too large to build."""

from typing import Any

import numpy as np

from fastlogreg.deferred import is_sparse_matrix

# Pairs (P, Q) of arrays or sparse matrices. They stand for the sum of (P·Qᵀ + Q·Pᵀ) / 2.
ProductSum = tuple[tuple[Any, Any], ...]
# The matrix is built in this many rows at a time, so that it is the only large array.
BLOCK_ROWS = 512


def diagonal_of(factors: ProductSum, size: int) -> np.ndarray:
    diagonal = np.zeros(size)
    for left, right in factors:
        diagonal += (
            (left * right).sum(axis=1) if is_sparse_matrix(left) else np.einsum("ij,ij->i", left, right)
        )
    return diagonal


def matrix_from(factors: ProductSum, size: int) -> np.ndarray:
    matrix = np.zeros((size, size))
    for first in range(0, size, BLOCK_ROWS):
        rows = slice(first, first + BLOCK_ROWS)
        products = (left[rows] @ right.T for left, right in factors)
        half = sum(product.toarray() if is_sparse_matrix(product) else product for product in products) / 2
        matrix[rows] += half
        matrix[:, rows] += np.transpose(half)
    return matrix

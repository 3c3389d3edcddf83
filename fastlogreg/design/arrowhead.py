"""A symmetric matrix over coefficients, in which the levels of one factor meet each other only on a diagonal.

With those *wide* features first, it has the shape of an arrowhead:

    ⎡ D   B ⎤    D is block diagonal, with a block of outputs × outputs for each level.
    ⎣ Bᵀ  A ⎦    A is over the other features and the intercept.

So it takes memory in proportion to the number of levels, and not to its square.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

import numpy as np

from fastlogreg.caching import cached_property
from fastlogreg.deferred import sp


@dataclass(frozen=True, eq=False)
class Arrowhead:
    """K is the number of outputs, and r that of the other columns. There may be no wide features."""

    wide: np.ndarray  # those features, in rising order
    blocks: np.ndarray  # D, as levels × K × K
    cross: np.ndarray  # B, as levels × K × K·r
    rest: np.ndarray  # A, as K·r × K·r

    @classmethod
    def of(cls, matrix: np.ndarray, n_outputs: int) -> Self:
        """Return an ordinary matrix as one without wide features."""
        no_blocks = np.empty((0, n_outputs, n_outputs))
        return cls(np.empty(0, np.intp), no_blocks, np.empty((0, n_outputs, len(matrix))), matrix)

    @property
    def n_outputs(self) -> int:
        return self.blocks.shape[1]

    @property
    def n_columns(self) -> int:
        """This counts all the features and the intercept."""
        return len(self.wide) + len(self.rest) // self.n_outputs

    @cached_property
    def other_columns(self) -> np.ndarray:
        """These are the other features in rising order, and last the intercept."""
        return np.delete(np.arange(self.n_columns), self.wide)

    @cached_property
    def level_coordinates(self) -> np.ndarray:
        """These are the positions of D's rows among the flattened coefficients, as levels × K."""
        return self.wide[:, None] + self.n_columns * np.arange(self.n_outputs)

    @cached_property
    def other_coordinates(self) -> np.ndarray:
        """These are the positions of A's rows among the flattened coefficients."""
        return (self.n_columns * np.arange(self.n_outputs)[:, None] + self.other_columns).ravel()

    def __add__(self, other: Self) -> Self:
        return type(self)(
            self.wide, self.blocks + other.blocks, self.cross + other.cross, self.rest + other.rest
        )

    def diagonal(self) -> np.ndarray:
        """Return the diagonal, as outputs × columns."""
        diagonal = np.empty(self.n_outputs * self.n_columns)
        diagonal[self.level_coordinates] = np.einsum("fkk->fk", self.blocks)
        diagonal[self.other_coordinates] = self.rest.diagonal()
        return diagonal.reshape(self.n_outputs, -1)

    def column_sums(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the intercept's row and the diagonal, each summed over the outputs."""
        K = self.n_outputs
        rest = self.rest.reshape(K, len(self.rest) // K, K, -1)
        of_others = np.einsum("kjk->j", rest[..., -1]).copy()
        if not len(self.wide):
            return of_others, np.einsum("kjkj->j", rest).copy()
        sums = np.empty(self.n_columns)
        sums[self.wide] = np.einsum("fkk->f", self.cross.reshape(len(self.wide), K, K, -1)[..., -1])
        sums[self.other_columns] = of_others
        return sums, self.diagonal().sum(axis=0)

    def product(self, columns: np.ndarray) -> np.ndarray:
        """Return the matrix times an array that has a row for each flattened coefficient."""
        of_levels = columns[self.level_coordinates]
        of_others = columns[self.other_coordinates]
        cross = self.cross.reshape(-1, len(self.rest))
        product = np.empty(columns.shape)
        product[self.level_coordinates.ravel()] = cross @ of_others
        product[self.level_coordinates] += np.einsum("fkl,flm->fkm", self.blocks, of_levels)
        product[self.other_coordinates] = self.rest @ of_others + cross.T @ of_levels.reshape(
            len(cross), columns.shape[1]
        )
        return product

    def toarray(self) -> np.ndarray:
        """Return the whole matrix, which is `rest` itself if no feature is wide."""
        if not len(self.wide):
            return self.rest
        levels = self.level_coordinates
        others = self.other_coordinates
        matrix = np.zeros((self.n_outputs * self.n_columns,) * 2)
        matrix[np.ix_(others, others)] = self.rest
        matrix[levels[:, :, None], others] = self.cross
        matrix[others, levels[:, :, None]] = self.cross
        matrix[levels[:, :, None], levels[:, None]] = self.blocks
        return matrix


def block_columns(
    blocks: np.ndarray, coordinates: np.ndarray, size: int, is_kept: np.ndarray | None = None
) -> sp.csc_array:
    """Return the columns of all the levels' blocks, or those that are marked, as columns of a sparse matrix.

    It has `size` rows, among which `coordinates` are the levels'.
    """
    levels, columns = np.nonzero(np.ones(blocks[:, 0].shape, bool) if is_kept is None else is_kept)
    starts = np.arange(len(levels) + 1) * blocks.shape[1]
    entries = blocks[levels, :, columns].ravel(), coordinates[levels].ravel(), starts
    return sp.csc_array(entries, (size, len(levels)))

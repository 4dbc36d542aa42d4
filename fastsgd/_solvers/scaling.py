"""Coordinates in which raw data is safe to compute with, found without copying X.

Column scales are the preconditioner's job. Here a column whose mean dwarfs its
spread is centred, before products with it cancel, and columns of a very wide
sparse matrix that hold nothing are set aside.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import scipy.sparse as sp

from fastsgd._compilation import Array
from fastsgd._data.blocks import Block, Summary
from fastsgd.kernels._lanes import padded
from fastsgd.kernels._matrices import as_matrix, column_label

# Squares and products of values in this range neither overflow nor vanish.
LARGEST, SMALLEST = 1e100, 1e-100
_OFFSET_IN_SPREADS = 16
_PILOT_ROWS = 64
_WIDE = 1 << 12


@dataclass(frozen=True)
class Coordinates:
    """The columns that the solver works on, and what it subtracts from them."""

    summary: Summary
    centre: Array
    occupied: Array | None  # None for all columns
    sparse: bool
    names: Any

    @classmethod
    def of(cls, block: Block, fit_intercept: bool) -> "Coordinates":
        n_features, sparse, occupied = block.X.shape[1], sp.issparse(block.X), None
        if sparse and n_features > max(_WIDE, block.X.nnz // 8):
            occupied = np.zeros(n_features, bool)
            occupied[block.X.indices] = True
        centred = fit_intercept and not block.is_weightless
        centre = _large_offsets(block) if centred else np.zeros(n_features)
        return cls(Summary.of(block), centre, occupied, sparse, block.names)

    def __add__(self, other: Self) -> "Coordinates":
        known = self.occupied is not None and other.occupied is not None
        occupied = np.logical_or(self.occupied, other.occupied) if known else None  # type: ignore[arg-type]
        # A column has a large offset only if every block says so.
        centre = np.where(other.centre == 0, 0.0, self.centre)
        if not (self.summary.weight and other.summary.weight):
            centre = self.centre + other.centre
        return replace(self, summary=self.summary + other.summary, occupied=occupied, centre=centre)

    def kept_columns(self) -> Array | slice:
        if self.occupied is None or not 0 < np.count_nonzero(self.occupied) < len(self.centre) / 2:
            return slice(None)
        return np.flatnonzero(self.occupied)

    def to_solver(self, model: Array, columns: Array | slice) -> Array:
        return np.append(model[:-1][columns], model[-1] + model[:-1] @ self.centre)

    def to_caller(self, model: Array, columns: Array | slice) -> Array:
        result = np.zeros(len(self.centre) + 1)
        result[:-1][columns] = model[:-1]
        result[-1] = model[-1] - model[:-1] @ self.centre[columns]
        return result

    def refuse_column(self, faulty: Array, columns: Array | slice, fault: str) -> None:
        if faulty.any():
            column = np.arange(len(self.centre))[columns][np.argmax(faulty)]
            raise ValueError(
                f"The values in {column_label(column, self.names)} of X are {fault}. Rescale "
                f"the column so that its spread lies between {SMALLEST:g} and {LARGEST:g}."
            )


def _large_offsets(block: Block) -> Array:
    """Return the mean of each column whose mean dwarfs its spread, and zero for the others."""
    rows = np.flatnonzero(block.weights) if len(block.weights) else range(len(block.y))
    pilot = block.X[np.asarray(rows[:: -(-len(rows) // _PILOT_ROWS)])]
    centre = np.zeros(pilot.shape[1])
    columns: Any = slice(None)
    if sp.issparse(pilot):
        columns, counts = np.unique(pilot.indices, return_counts=True)
        columns = columns[counts == pilot.shape[0]]
        pilot = pilot[:, columns].toarray()
    deviations = pilot - pilot[0].astype(
        np.float64
    )  # So a constant column centres to exactly zero.
    shift = deviations.mean(axis=0)
    mean, spread = pilot[0] + shift, np.abs(deviations - shift).max(axis=0)
    centre[columns] = np.where(np.abs(mean) > _OFFSET_IN_SPREADS * spread, mean, 0.0)
    return centre


def in_coordinates(block: Block, centre: Array, columns: Array | slice) -> Block:
    """Return the block in the solver's coordinates. A dense one is centred as it is read."""
    X, centre = block.X, centre[columns]
    if not isinstance(columns, slice):
        position = np.zeros(X.shape[1], X.indices.dtype)
        position[columns] = np.arange(len(columns))
        X = sp.csr_array((X.data, position[X.indices], X.indptr), (X.shape[0], len(columns)))
    if sp.issparse(X):
        if centre.any():
            X = as_matrix(X - sp.csr_array(np.ones((X.shape[0], 1))) @ sp.csr_array(centre[None]))
        return replace(block, X=X)
    return replace(block, centre=padded(centre))

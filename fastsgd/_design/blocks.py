"""Checked rows that are in memory together."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.sparse as sp

from fastsgd._design.column_matrix import refuse_non_finite
from fastsgd._design.label_matrix import LabelMatrix
from fastsgd._jit.compilation import Array
from fastsgd._jit.matrices import NO_VALUES, Matrix, as_matrix


@dataclass(slots=True)  # Never changed in place; frozen, it would be slow for single rows.
class Block:
    """Checked rows that are in memory together. X may still hold NaN: passes reveal it."""

    X: Matrix
    y: Any  # an array or a `LabelMatrix`
    weights: Array  # empty if all are one
    index: int = 0  # its place in the source, which seeds its random choices
    n_threads: int = 1
    names: Any = None  # of the columns, for error messages
    # The columns that hold plain numbers, in order. Each other one belongs to a level of a frame.
    number_columns: Array | None = None  # None if there are no levels

    @property
    def is_weightless(self) -> bool:
        return len(self.weights) > 0 and not self.weights.any()

    def generator(self, *seeds: int) -> np.random.Generator:
        return np.random.default_rng([*seeds, self.index])

    def subset(self, rows: Array) -> "Block":
        """Return a copy of some rows."""
        weights = self.weights[rows] if len(self.weights) else self.weights
        return replace(self, X=as_matrix(self.X[rows]), y=self.y[rows], weights=weights)

    def refuse_non_finite(self) -> int:
        refuse_non_finite(self.X, self.names)
        return 0


def coalesced(blocks: Iterable[Block]) -> Iterator[Block]:
    """Join successive sparse blocks until they have twice as many entries as columns.

    A sum over a block costs its width, which would dwarf the rows of a short hashed chunk.
    The joined block is no larger than a few models.
    """
    waiting: list[Block] = []
    n_entries = 0
    for block in blocks:
        if not sp.issparse(block.X):
            yield block
            continue
        waiting.append(block)
        n_entries += block.X.nnz + len(block.y)
        if n_entries >= 2 * block.X.shape[1]:
            yield _joined(waiting)
            waiting, n_entries = [], 0
    if waiting:
        yield _joined(waiting)


def _joined(blocks: list[Block]) -> Block:
    if len(blocks) == 1:
        return blocks[0]
    X, parts = sp.vstack([block.X for block in blocks]), [block.y for block in blocks]
    y = LabelMatrix(sp.vstack(parts)) if sp.issparse(parts[0]) else np.concatenate(parts)
    weights = NO_VALUES
    if any(len(block.weights) for block in blocks):
        weights = np.concatenate(
            [b.weights if len(b.weights) else np.ones(len(b.y)) for b in blocks]
        )
    return replace(blocks[0], X=as_matrix(X), y=y, weights=weights)

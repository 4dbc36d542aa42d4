"""Checked rows that are in memory together, and their totals."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import scipy.sparse as sp

from fastsgd._design.column_matrix import refuse_non_finite
from fastsgd._design.label_matrix import LabelMatrix
from fastsgd._jit.compilation import Array
from fastsgd._jit.matrices import NO_VALUES, Matrix, as_matrix, entries_per_row


@dataclass(slots=True)  # Never changed in place; frozen, it would be slow for single rows.
class Block:
    """Checked rows that are in memory together. X may still hold NaN: passes reveal it."""

    X: Matrix
    y: Any  # an array or a `LabelMatrix`
    weights: Array  # empty if all are one
    index: int = 0  # its place in the source, which seeds its random choices
    n_threads: int = 1
    names: Any = None  # of the columns, for error messages
    centre: Array = field(default_factory=lambda: NO_VALUES)  # subtracted from dense rows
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


@dataclass(frozen=True)
class Summary:
    """Totals over the rows of a source."""

    n_features: int
    n_rows: int
    n_entries: float
    weight: float
    mean_target: float
    largest_target: float
    least_weight: float  # above zero

    @classmethod
    def of(cls, block: Block) -> "Summary":
        y, weights, n_rows = block.y, block.weights, len(block.y)
        if block.is_weightless:
            return cls(block.X.shape[1], n_rows, 0.0, 0.0, 0.0, 0.0, np.inf)
        if len(weights):
            y, weights = y[weights > 0], weights[weights > 0]
        weight = float(weights.sum()) if len(weights) else float(n_rows)
        with np.errstate(all="ignore"):
            mean = float(y @ (weights / weight) if len(weights) else y.mean())
        low, high = float(y.min()), float(y.max())
        n_entries = n_rows * entries_per_row(block.X)
        mean = min(max(mean, low), high)  # Exact for a constant target.
        least = float(weights.min()) if len(weights) else 1.0
        return cls(block.X.shape[1], n_rows, n_entries, weight, mean, max(-low, high), least)

    def check_weight(self) -> None:
        if not self.weight:
            raise ValueError("The weights of all rows are zero. Give some row a positive weight.")

    def __add__(self, other: Self) -> "Summary":
        weight = self.weight + other.weight
        return Summary(
            self.n_features,
            self.n_rows + other.n_rows,
            self.n_entries + other.n_entries,
            weight,
            self.mean_target
            + (other.mean_target - self.mean_target) * (other.weight / (weight or 1)),
            max(self.largest_target, other.largest_target),
            min(self.least_weight, other.least_weight),
        )

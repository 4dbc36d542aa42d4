"""A few numbers that tell whether two passes over a stream gave the same rows.

Each row and each target is projected on a fixed random direction (Johnson and
Lindenstrauss, 1984), and the weighted Gram matrix of (1, row, target) is summed.
Unlike a hash, that is blind to the order of the rows, their chunks and their
layout, and forgives the rounding of a source that computes its features anew.
"""

from dataclasses import dataclass, replace
from itertools import combinations_with_replacement
from typing import Any, Self

import numpy as np

from fastsgd._design.blocks import Block
from fastsgd._design.label_matrix import LabelMatrix
from fastsgd._jit.compilation import Array, Kernel, Output
from fastsgd._jit.matrices import NO_VALUES, Matrix, entries_per_row

# The relative change allowed in each entry: some hundred roundings of float32.
_ROUNDING = 1e-5


@dataclass(frozen=True)
class Sketch:
    n_rows: int
    gram: Array  # the upper triangle, 3 by 3

    @classmethod
    def of_nothing(cls) -> Self:
        return cls(0, np.zeros((3, 3)))

    @property
    def lacks_columns(self) -> bool:
        """Whether some blocks had only targets. The sums over X are then NaN, and never differ."""
        return bool(np.isnan(self.gram[1, 1]))

    def __add__(self, other: Self) -> "Sketch":
        return Sketch(self.n_rows + other.n_rows, self.gram + other.gram)

    @np.errstate(all="ignore")
    def differs_from(self, other: Self) -> bool:
        # Adding the total weight allows for a projection that is small by cancellation.
        lengths = np.sqrt(np.diag(self.gram) + self.gram[0, 0])
        allowed = _ROUNDING * np.outer(lengths, lengths) / np.sqrt(self.n_rows)
        return bool(np.any(np.abs(self.gram - other.gram) > allowed))


class Sketcher:
    """The directions, in the units of a first block, so that all columns count alike."""

    def __init__(self) -> None:
        self._generator = np.random.default_rng(0)
        self._centre = self._row_direction = self._target_direction = NO_VALUES

    @np.errstate(all="ignore")
    def copy_and_project(self, block: Block) -> tuple[Block, Array]:
        """Return a copy of the block, and its rows' projections. Refuses NaN and infinity."""
        X, rows = block.X, np.full(len(block.y), np.nan)
        if X.shape[1]:
            if not len(self._row_direction):
                self._row_direction = _direction(X, self._generator)
            X, rows = copy_and_project(X, self._row_direction)
            if not np.isfinite(rows.sum()):
                block.refuse_non_finite()
        return replace(block, X=X, y=block.y.copy(), weights=block.weights.copy()), rows

    @np.errstate(all="ignore")
    def sketch(self, block: Block, rows: Array) -> Sketch:
        targets = _as_numbers(block.y)
        if not len(self._centre):
            self._centre = targets[0].copy()
            self._target_direction = _direction(targets - self._centre, self._generator)
        targets = (targets - self._centre).dot(self._target_direction)
        terms, weights = (np.ones(len(rows)), rows, targets), block.weights
        weighted = [term * weights for term in terms] if len(weights) else terms
        gram = np.zeros((3, 3))
        for j, k in combinations_with_replacement(range(3), 2):
            gram[j, k] = weighted[j] @ terms[k]
        return Sketch(len(rows), gram)


def _as_numbers(y: Any) -> Array:
    """Return the targets as columns of floats. Text stands for its hash."""
    if isinstance(y, LabelMatrix):  # The sum of a fixed random number for each of a row's labels.
        y = y @ np.random.default_rng(0).normal(size=y.shape[1])
    if y.dtype.kind not in "biuf":
        y = np.fromiter(map(hash, y.tolist()), np.int64, len(y))
    return np.asarray(y, np.float64).reshape(len(y), -1)


def _direction(X: Matrix, generator: np.random.Generator) -> Array:
    if isinstance(X, np.ndarray):
        sizes: Any = np.maximum(X.max(axis=0), -X.min(axis=0))
    else:
        sizes = np.zeros(X.shape[1], X.dtype)
        np.fmax.at(sizes, X.indices, np.abs(X.data))
    sizes = np.where(sizes > np.finfo(sizes.dtype).tiny, sizes, 1).astype(np.float64)
    factors = generator.uniform(0.5, 1.5, len(sizes)) * generator.choice([-1, 1], len(sizes))
    return factors / sizes / np.sqrt(max(entries_per_row(X), 1))


def copy_and_project(X: Matrix, direction: Array) -> tuple[Matrix, Array]:
    """Return a copy of X, and ``X @ direction`` in float64."""
    if not isinstance(X, np.ndarray):
        return X.copy(), X @ direction
    copy, projections = np.empty_like(X), np.empty(len(X))
    _copy_and_project(X, direction, copy, projections)
    return copy, projections


@Kernel
def _copy_and_project(X: Array, direction: Array, copy: Output, projections: Output) -> None:
    for row in range(X.shape[0]):
        total = 0.0
        for column in range(X.shape[1]):
            copy[row, column] = X[row, column]
            total += X[row, column] * direction[column]
        projections[row] = total

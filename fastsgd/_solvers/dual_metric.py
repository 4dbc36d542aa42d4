"""The metric M in which the dual solver steps: the L2 penalty plus a proximal term.

A row's step is short if the row is long in M^-1. So M is stiffened wherever the
data is so strong that the penalty hardly matters: along large columns, and along
a few directions that many columns share. Elsewhere M is the penalty alone.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from fastsgd._compilation import Array
from fastsgd._data.blocks import Block
from fastsgd._solvers.ground import Ground
from fastsgd._solvers.sampling import gather
from fastsgd.kernels._lanes import padded
from fastsgd.kernels._matrices import entries_per_row

# The proximal term is this many times weaker than the curvature that the data gives.
_SLACK = 30.0
_MOST_DIRECTIONS, _DIRECTION_VALUES = 24, 1 << 24
_POWER_ITERATIONS = 2
_LASSO_STIFFNESS = 3.0


class DualMetric:
    """M^-1 = diag(reach) + B diag(gains) B', over the columns and the intercept.

    ``projections`` holds X B, and ``lengths`` each row's x' M^-1 x.
    """

    def __init__(self, ground: Ground, block: Block, generator: np.random.Generator) -> None:
        problem, n_rows, width = ground.problem, len(block.y), ground.natural_width
        evenly = ground.objective.reread(floor=1e6).at(ground.first.model).curvature
        sizes = np.append(evenly.second / evenly.total, 1.0)
        penalised = np.arange(len(sizes)) < len(sizes) - 1
        self.ridge = problem.penalty.l2 * penalised
        # With more rows than columns, less slack lets every column be stiffened to its own scale.
        rows_per_column = n_rows / np.count_nonzero(sizes)
        slack = min(rows_per_column / 2, _SLACK) if rows_per_column > 2 else _SLACK
        # L1 holds a weight of typical size as firmly as an L2 penalty of this strength would.
        least = (
            problem.penalty.l2
            + _LASSO_STIFFNESS * problem.penalty.l1 * typical_entry(block) / width
        )
        level = _level(sizes / least, width, n_rows, slack)
        self._diagonal = np.maximum(least * penalised, sizes / level)
        self.reach = 1 / self._diagonal
        self.reach[-1] *= problem.fit_intercept

        shares = block.weights if len(block.weights) else np.ones(n_rows)
        shares = shares / ground.summary.weight
        root = np.sqrt(self.reach)[:, None]
        basis = _telling_directions(
            block, shares, root, sizes * (self._diagonal > least * penalised), generator
        )
        projections = np.concatenate([part for _, _, part in _project(block, root * basis)])
        strengths, rotation = np.linalg.eigh((projections.T * shares) @ projections)
        basis, self.projections = basis @ rotation, projections @ rotation
        rest = max(sizes @ self.reach - strengths.sum(), 0.0)
        level = _level(strengths, width + rest / n_rows, n_rows, _SLACK)
        # A direction in which large columns nearly cancel is softened, but not below the penalty,
        # and not at all under L1, whose steps rely on M^-1 <= diag(reach).
        softest = np.maximum(
            self.ridge * self.reach @ basis**2, 1.0 if problem.penalty.l1 else 1e-10
        )
        self._stiffening = np.maximum(strengths / level, softest)
        self.basis, self.gains = root * basis, 1 / self._stiffening - 1

        anchor = ground.objective.anchor(ground.first.model)
        lengths = anchor.describe(block, np.arange(n_rows), padded(self.reach))[2] + self.reach[-1]
        self.lengths = np.maximum(lengths + self.projections**2 @ self.gains, 1e-14 * lengths)

    def solve(self, vector: Array) -> Array:
        """Return M^-1 vector."""
        return self.reach * vector + self.basis @ (self.gains * (vector @ self.basis))

    def proximal_force(self, move: Array) -> Array:
        """Return (M - penalty) move."""
        along = (self._stiffening - 1) * ((self._diagonal * move) @ self.basis)
        return (self._diagonal - self.ridge) * move + self._diagonal * (self.basis @ along)


def typical_entry(block: Block) -> float:
    """Return the median size of the non-zeros in a few rows."""
    rows = np.arange(0, len(block.y), len(block.y) // 32 + 1)
    X = gather(block, rows, slice(None))
    entries = np.abs(X.ravel() if isinstance(X, np.ndarray) else X.data)
    return float(np.median(entries[entries > 0])) if entries.any() else 1.0


def _level(strengths: Array, width: float, n_rows: int, slack: float) -> float:
    """Return the strength above which a direction is stiffened.

    The curvature that rows give falls as other directions let them fit themselves,
    so this is the fixed point of level = slack * (width + sum(min(strengths, level)) / n).
    """
    level = slack * width
    for _ in range(200):
        level, last = slack * (width + np.minimum(strengths, level).sum() / n_rows), level
        if level < 1.01 * last:
            break
    return level


def _telling_directions(
    block: Block, shares: Array, root: Array, stiffened_sizes: Array, generator: np.random.Generator
) -> Array:
    """Return an orthonormal basis of the strongest directions and the largest columns."""
    length = len(root)
    count = int(np.clip(_DIRECTION_VALUES // length, 2, min(_MOST_DIRECTIONS, length))) // 2
    strong = generator.standard_normal((length, count))
    for _ in range(_POWER_ITERATIONS):
        image = np.zeros_like(strong)
        for rows, X, part in _project(block, root * strong):
            part *= shares[rows, None]
            image[:-1] += X.T @ part
            image[-1] += part.sum(axis=0)
        strong = np.linalg.qr(root * image)[0]
    priority = np.append(stiffened_sizes[:-1], np.inf if root[-1] else 0.0)
    largest = np.argpartition(-priority, count)[:count]
    largest = largest[priority[largest] > 0]
    units = np.zeros((length, len(largest)))
    units[largest, np.arange(len(largest))] = 1.0
    return np.linalg.qr(np.hstack([units, strong]))[0]


def _project(block: Block, basis: Array) -> Iterator[tuple[Array, Any, Array]]:
    """Yield rows, their copy, and their product with a basis that ends in the intercept."""
    n_rows, d = block.X.shape
    step = int(max(32 * d, 1 << 20) / max(entries_per_row(block.X), 1))
    for start in range(0, n_rows, step):
        rows = np.arange(start, min(start + step, n_rows))
        X = gather(block, rows, slice(None))
        yield rows, X, X @ basis[:-1] + basis[-1]

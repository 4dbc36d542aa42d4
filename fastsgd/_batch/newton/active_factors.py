"""Solving with a matrix among some active coordinates, as those come and go.

The matrix is ``metric + diag(ridge)``, and has a diagonal of about one. It may be singular.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Self, TypeAlias

import numpy as np
from scipy.linalg import blas, cho_factor, cho_solve, lapack, qr

from fastsgd._batch import tuning
from fastsgd._batch.newton.preconditioners.base import NULL_CURVATURE
from fastsgd._batch.newton.proximal_kernels import combine_rows, drop_columns
from fastsgd._jit.compilation import Array

_LEAST_PIVOT = 1e-6  # Below it, a factor of a Gram matrix has fewer than four digits left.
_PROJECTIONS = 3  # Each gains five digits or more, even on the worst factor that is kept.
_LEAST_RIDGE = 1e-6  # Woodbury's identity loses up to twice these digits.


class RootMetric:
    """``vectors @ vectors.T``. This form holds twice the digits of that product."""

    def __init__(self, vectors: Array, null_curvature: float = NULL_CURVATURE) -> None:
        self.vectors, self.null_curvature = np.ascontiguousarray(vectors), null_curvature

    @property
    def root(self) -> Self:
        return self

    def blocks(self, new: Array, old: Array) -> tuple[Array, Array]:
        """Return the entries of some coordinates against others, and among themselves."""
        vectors, n_others = self.vectors[new], len(self.vectors) - len(old)
        if len(new) * n_others * tuning.MULTIPLY_ADD < len(old) * tuning.COPIED_ENTRY:
            return (self.vectors @ vectors.T)[old].T, vectors @ vectors.T
        return vectors @ self.vectors[old].T, vectors @ vectors.T

    def times(self, vector: Array) -> Array:
        return self.vectors @ _combination(self.vectors, vector)


class GramMetric:
    """``gram * outer(scale, scale)``, and a way to its root in case it is nearly singular."""

    def __init__(self, gram: Array, scale: Array, find_root: Callable[[], RootMetric]) -> None:
        self._gram, self._scale, self._find_root = gram, scale, find_root

    @cached_property
    def root(self) -> RootMetric:
        return self._find_root()

    def blocks(self, new: Array, old: Array) -> tuple[Array, Array]:
        rows = self._gram[new] * self._scale[new, None] * self._scale
        return rows.take(old, axis=1), rows.take(new, axis=1)

    def times(self, vector: Array) -> Array:
        if "root" in vars(self):
            return self.root.times(vector)
        return _combination(self._gram, vector * self._scale) * self._scale


Metric: TypeAlias = RootMetric | GramMetric


def _combination(rows: Array, factors: Array) -> Array:
    total = np.zeros(rows.shape[1])
    combine_rows(rows, factors, total)
    return total


class UpdatedCholesky:
    """R' R among coordinates that are linearly independent, in the order in which they came."""

    def __init__(self, metric: Metric, ridge: Array) -> None:
        self._metric, self._ridge = metric, ridge
        self.active, self._storage = np.empty(0, np.intp), np.zeros((0, 0))

    def append(self, new: Array) -> Array:
        """Add the coordinates that are clearly independent, and return the others."""
        cross, own = self._metric.blocks(new, self.active)
        coupling = self._substitute(cross.T, forward=True)
        own.flat[:: len(own) + 1] += self._ridge[new]
        own -= coupling.T @ coupling
        # Rounding leaves an error in proportion to the terms that cancel in a column's remainder.
        sizes = 1 + np.linalg.norm(self._substitute(coupling, forward=False), axis=0)
        own /= sizes * sizes[:, None]
        if not own.diagonal().max() > _LEAST_PIVOT**2:
            return new
        corner, order, rank, _ = lapack.dpstrf(own.T, _LEAST_PIVOT**2, overwrite_a=True)
        kept, rest = order[:rank] - 1, order[rank:] - 1
        self._extend(new[kept], coupling[:, kept], np.triu(corner[:rank, :rank]) * sizes[kept])
        return new[rest]

    def append_all(self, new: Array) -> Array:
        """Add all that are independent, if need be by a new QR factorisation. Return the others."""
        while len(new) and len(rest := self.append(new)) < len(new):
            new = rest
        if not len(new):
            return new
        remainders = self.null_directions(new)[1]
        corner, order = qr(remainders, mode="r", pivoting=True, check_finite=False)
        pivots = corner.diagonal()[: max(len(remainders) - len(self.active), 0)]
        rank = np.count_nonzero(pivots**2 > self._metric.root.null_curvature)
        if rank:
            active, self.active = np.append(self.active, new[order[:rank]]), new[:0]
            upper = np.asarray(np.linalg.qr(self._roots(active).T, mode="r"))
            self._extend(active, np.empty((0, len(active))), upper)
        return new[order[rank:]]

    def renumber(self, metric: Metric, places: Array) -> None:
        """Go on in another metric without ridge, which has the old coordinates at these places."""
        self._metric, self._ridge = metric, np.zeros(len(metric.root.vectors))
        self.active = places[self.active]

    def drop(self, places: Array) -> None:
        """Remove some entries of ``active``, given in order."""
        drop_columns(self._storage, len(self.active), places)
        self.active = np.delete(self.active, places)

    def solve(self, values: Array) -> Array:
        return self._substitute(self._substitute(values, forward=True), forward=False)

    def bends(self, places: Array, moves: Array) -> Array:
        """Return m' P m for each row m of ``moves``, which are at some places of ``active``."""
        return np.sum((self._storage[: len(self.active), places] @ moves.T) ** 2, axis=0)

    def times(self, places: Array, move: Array) -> Array:
        upper = self._storage[: places[-1] + 1, : len(self.active)]
        return (upper[:, places] @ move) @ upper

    def null_directions(self, new: Array) -> tuple[Array, Array]:
        """Return, for each new coordinate, the unit move in which the active ones best offset it.

        Also returns what remains of each in the root, by the corrected seminormal equations
        (Bjorck, 1987). Both have a column for each move.
        """
        roots, size = self._roots(np.append(self.active, new)), len(self.active)
        directions, remainders = np.zeros((len(self._ridge), len(new))), roots[size:].T
        directions[new] = np.eye(len(new))
        for _ in range(_PROJECTIONS):
            change = self.solve(roots[:size] @ remainders)
            remainders = remainders - roots[:size].T @ change
            directions[self.active] -= change
        lengths = np.linalg.norm(directions, axis=0)
        return directions / lengths, remainders / lengths

    def _roots(self, coordinates: Array) -> Array:
        ridge, vectors = self._ridge[coordinates], self._metric.root.vectors[coordinates]
        return (
            np.hstack([vectors, np.diag(np.sqrt(ridge))[:, ridge > 0]]) if ridge.any() else vectors
        )

    def _substitute(self, values: Array, forward: bool) -> Array:
        """Solve with R' (forward) or with R, where it lies in its storage."""
        if not values.size:
            return values
        lower = self._storage[: len(self.active)].T
        return lapack.dtrtrs(lower, values, lower=True, trans=not forward, lda=len(lower))[0]

    def _extend(self, new: Array, coupling: Array, corner: Array) -> None:
        size, end = len(self.active), len(self.active) + len(new)
        if end > len(self._storage):
            larger = np.zeros((min(2 * end, len(self._ridge)),) * 2)
            larger[:size, :size] = self._storage[:size, :size]
            self._storage = larger
        self._storage[:size, size:end], self._storage[size:end, size:end] = coupling, corner
        self.active = np.append(self.active, new)


class UpdatedWoodbury:
    """For an elastic net with more coordinates than rows: it factors a matrix among the rows.

    That is I + sum(z z' / ridge), over the active roots z. One coordinate may lack a ridge.
    """

    def __init__(self, metric: RootMetric, ridge: Array) -> None:
        self._vectors, self._ridge = metric.vectors, ridge
        self._inverse_ridge = np.where(ridge > _LEAST_RIDGE, 1 / ridge, 0.0)
        self._among_rows = np.eye(self._vectors.shape[1], order="F")
        self.active = np.empty(0, np.intp)

    def append(self, new: Array) -> Array:
        self._update(new, 1.0)
        self.active = np.append(self.active, new)
        return new[:0]

    append_all = append

    def drop(self, places: Array) -> None:
        self._update(self.active[places], -1.0)
        self.active = np.delete(self.active, places)

    def _update(self, coordinates: Array, sign: float) -> None:
        scaled = self._vectors[coordinates] * np.sqrt(self._inverse_ridge[coordinates, None])
        self._among_rows = blas.dsyrk(sign, scaled.T, 1.0, self._among_rows, overwrite_c=True)

    def solve(self, values: Array) -> Array:
        factor = cho_factor(self._among_rows, check_finite=False)
        inverse_ridge = self._inverse_ridge[self.active]
        changes = cho_solve(factor, self._margins(values * inverse_ridge), check_finite=False)
        solution = np.zeros(len(values))
        for place in np.flatnonzero(inverse_ridge == 0):
            root, ridge = self._vectors[self.active[place]], self._ridge[self.active[place]]
            solved = cho_solve(factor, root, check_finite=False)
            solution[place] = (values[place] - root @ changes) / (root @ solved + ridge)
            changes += solution[place] * solved
        return solution + (values - (self._vectors @ changes)[self.active]) * inverse_ridge

    def bends(self, places: Array, moves: Array) -> Array:
        moved = self.active[places]
        return np.sum((moves @ self._vectors[moved]) ** 2, axis=1) + moves**2 @ self._ridge[moved]

    def times(self, places: Array, move: Array) -> Array:
        product = (self._vectors @ (move @ self._vectors[self.active[places]]))[self.active]
        product[places] += self._ridge[self.active[places]] * move
        return product

    def _margins(self, weights: Array) -> Array:
        factors = np.zeros(len(self._ridge))
        factors[self.active] = weights
        return _combination(self._vectors, factors)


def empty_factor(metric: Metric, ridge: Array) -> UpdatedCholesky | UpdatedWoodbury:
    """Return the kind of factor that suits a matrix, with no coordinate active."""
    has_ridge = np.count_nonzero(ridge <= _LEAST_RIDGE) <= 1
    if has_ridge and isinstance(metric, RootMetric) and len(ridge) > 2 * metric.vectors.shape[1]:
        return UpdatedWoodbury(metric, ridge)
    return UpdatedCholesky(metric, ridge)

"""Square roots R' R of a dense block of the Hessian, in units that give it a diagonal of one."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from scipy.linalg import blas, eigh, lapack, solve_triangular

from fastsgd._batch.newton.preconditioners.base import NULL_CURVATURE, inverse_or_zero
from fastsgd._jit.compilation import Array
from fastsgd._objective.passes import Task

# A Gram matrix of standardised columns knows eigenvalues below this only roughly.
WEAK = 1e-9
# The square of what subtracting a column's offset loses, relative to that offset, with a margin.
_CENTRING_ERROR = 1e-26

Remeasure: TypeAlias = Callable[[Array], Task[Array]]  # from a basis to the Hessian in it


def gram_error(n_rows: int) -> float:
    """Return the curvature that rounding in a Gram matrix can lend to a direction that has none.

    That is the square of a sum's error, with a margin of ten. Few rows so resolve finer directions.
    """
    return min((10 * max(n_rows, 100) * float(np.finfo(float).eps)) ** 2, NULL_CURVATURE)


class CholeskyRoot:
    nearly_singular = False

    def __init__(self, upper: Array, scale: Array) -> None:
        self.scale, self._size = scale, len(scale)
        self._packed = lapack.dtrttp(upper)[0]  # Every output may hold one, so halve it.

    def matrix(self) -> Array:
        return lapack.dtpttr(self._size, self._packed)[0]

    def whiten(self, gradient: Array) -> Array:
        """Return a with a' a = g' P^-1 g, for one gradient or a column each."""
        if gradient.ndim == 2:
            scaled = np.multiply(gradient.T, self.scale, order="F")  # Long columns solve faster.
            return blas.dtrsm(1.0, self.matrix(), scaled, side=1, overwrite_b=True).T
        return blas.dtpsv(self._size, self._packed, gradient * self.scale, trans=1)

    def to_move(self, whitened: Array) -> Array:
        """Return P^-1 g, given ``whiten(g)``."""
        return blas.dtpsv(self._size, self._packed, whitened) * self.scale


class PivotedRoot:
    """For a nearly singular matrix: a pivoted Cholesky factor, then its weak directions.

    Directions that hold nothing are left out of the inverse, so no move has a part along them.
    """

    nearly_singular = True

    def __init__(self, factor: Array, order: Array, scale: Array) -> None:
        """``factor`` has a row for each strong pivot, and its columns in that ``order``."""
        self.scale, self._order, self._rank = scale, order, len(factor)
        self._factor, self._strong = factor, np.asfortranarray(factor[:, : self._rank])
        weak = np.zeros((len(scale), len(scale) - self._rank))
        weak[order[: self._rank]] = -self._solve(factor[:, self._rank :], trans=0)
        weak[order[self._rank :]] = np.eye(weak.shape[1])
        self.weak = np.linalg.qr(weak)[0]  # orthonormal columns, which the factor maps to zero
        self._roots = self._inverse_roots = np.empty(0)  # one for each, from ``complete``

    def complete(self, weak_hessian: Array, centring_errors: Array, error: float) -> None:
        """Take in the curvature among the weak directions. ``error`` is a `gram_error`."""
        # NumPy's divide-and-conquer routine can fail to converge on clustered eigenvalues.
        values, rotation = eigh(weak_hessian, check_finite=False)
        self.weak = self.weak @ rotation
        least_pivot = np.min(self._strong.diagonal() ** 2, initial=1.0)
        floors = min(error / least_pivot, NULL_CURVATURE) + centring_errors @ self.weak**2
        self._roots = np.sqrt(np.maximum(values, floors))
        self._inverse_roots = (values > floors) / self._roots

    def _solve(self, values: Array, trans: int) -> Array:
        return solve_triangular(self._strong, values, trans=trans, check_finite=False)

    def matrix(self) -> Array:
        weak = (self.weak * self._roots).T[self._inverse_roots > 0]
        return np.vstack([self._factor[:, np.argsort(self._order)], weak])

    def whiten(self, gradient: Array) -> Array:
        scaled = (gradient.T * self.scale).T
        along_weak = self.weak.T @ scaled
        rest = (scaled - self.weak @ along_weak)[self._order[: self._rank]]
        return np.concatenate([self._solve(rest, trans=1), (along_weak.T * self._inverse_roots).T])

    def to_move(self, whitened: Array) -> Array:
        move = np.zeros(len(self.scale))
        move[self._order[: self._rank]] = self._solve(whitened[: self._rank], trans=0)
        along_weak = whitened[self._rank :] * self._inverse_roots - move @ self.weak
        return (move + self.weak @ along_weak) * self.scale


Root: TypeAlias = CholeskyRoot | PivotedRoot


def root_of(
    gram: Array,
    ridge: Array,
    diagonal: Array,
    offsets: Array,
    remeasure: Remeasure,
    error: float = NULL_CURVATURE,
) -> Task[Root]:
    """Factor gram + diag(ridge), using up ``gram``.

    ``diagonal`` is that of the true Hessian of the loss. ``offsets`` were subtracted from
    the columns, and are weighted like them. Weak directions are measured again on the data.
    """
    scale = np.sqrt(inverse_or_zero(diagonal + ridge))
    empty = scale == 0
    scale[empty] = 1.0
    ridge = np.where(empty, 1.0, ridge * scale**2)
    gram *= scale
    gram *= scale[:, None]
    gram.flat[:: len(gram) + 1] += ridge
    upper, failed = lapack.dpotrf(gram.T if gram.flags.c_contiguous else gram, clean=False)
    if not failed and lapack.dpocon(upper, 1.0)[0] > WEAK:
        return CholeskyRoot(upper, scale)
    del upper
    factor, pivots, rank, _ = lapack.dpstrf(
        gram.T if gram.flags.c_contiguous else gram, WEAK, overwrite_a=True
    )
    root = PivotedRoot(np.triu(factor[:rank]), pivots - 1, scale)
    if rank < len(scale):
        hessian = (root.weak.T * ridge) @ root.weak + (yield from remeasure(root.weak.T * scale))
        root.complete(hessian, _CENTRING_ERROR * (offsets * scale) ** 2, error)
    return root

"""Square roots R' R of a dense block of the Hessian, in units that give it a diagonal of one."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from scipy.linalg import blas, eigh, lapack

from fastsgd._compilation import Array
from fastsgd._objective.scheduling import Task
from fastsgd._solvers.preconditioners.base import NULL_CURVATURE, inverse_or_zero

# A Gram matrix of standardised columns knows eigenvalues below this only roughly.
_WEAK = 1e-9
# The square of what subtracting a column's offset loses, relative to that offset, with a margin.
_CENTRING_ERROR = 1e-26

Remeasure: TypeAlias = Callable[[Array], Task[Array]]  # from a basis to the Hessian in it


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
            return blas.dtrsm(
                1.0, self.matrix(), gradient * self.scale[:, None], trans_a=1, overwrite_b=True
            )
        return blas.dtpsv(self._size, self._packed, gradient * self.scale, trans=1)

    def to_move(self, whitened: Array) -> Array:
        """Return P^-1 g, given ``whiten(g)``."""
        return blas.dtpsv(self._size, self._packed, whitened) * self.scale


class EigenRoot:
    """For a nearly singular matrix. Directions that hold nothing are left out of its inverse."""

    nearly_singular = True

    def __init__(self, values: Array, vectors: Array, floors: Array, scale: Array) -> None:
        self.scale, self._vectors = scale, vectors
        self._roots = np.sqrt(np.maximum(values, floors))
        self._inverse_roots = (values > floors) / self._roots

    def matrix(self) -> Array:
        return self._vectors.T * self._roots[:, None]

    def whiten(self, gradient: Array) -> Array:
        return ((gradient.T * self.scale) @ self._vectors * self._inverse_roots).T

    def to_move(self, whitened: Array) -> Array:
        return self._vectors @ (whitened * self._inverse_roots) * self.scale


Root: TypeAlias = CholeskyRoot | EigenRoot


def root_of(
    gram: Array, ridge: Array, diagonal: Array, offsets: Array, remeasure: Remeasure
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
    if not failed and lapack.dpocon(upper, 1.0)[0] > _WEAK:
        return CholeskyRoot(upper, scale)
    del upper
    # NumPy's divide-and-conquer routine can fail to converge on clustered eigenvalues.
    values, vectors = eigh(gram, overwrite_a=True, check_finite=False)
    floors, weak = np.zeros(len(values)), vectors[:, values < _WEAK]
    if count := weak.shape[1]:
        hessian = (yield from remeasure(weak.T * scale)) + (weak.T * ridge) @ weak
        values[:count], rotation = eigh(hessian, check_finite=False)
        weak = vectors[:, :count] = weak @ rotation
        floors[:count] = NULL_CURVATURE + _CENTRING_ERROR * (offsets * scale) ** 2 @ weak**2
    return EigenRoot(values, vectors, floors, scale)

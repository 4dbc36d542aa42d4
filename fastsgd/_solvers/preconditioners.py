"""Approximations P of the Hessian that are cheap to invert.

All work on centred columns, which takes the intercept out of the problem.
"""

from collections.abc import Callable
from copy import copy
from functools import cached_property

import numpy as np
import scipy.sparse as sp
from scipy.linalg import blas, cho_factor, cho_solve, eigh, lapack

from fastsgd._compilation import Array
from fastsgd._objective.penalty import soft_threshold
from fastsgd._solvers.lasso import MetricProx
from fastsgd._solvers.objective import Curvature
from fastsgd.kernels._matrices import Matrix

# A Gram matrix of standardised columns knows eigenvalues below this only roughly.
_WEAK = 1e-9
# Below this, even the data cannot tell a direction from rounding.
_NULL = 1e-21


class Preconditioner:
    """The part that all share: the intercept."""

    exact = False  # Whether P is the Hessian itself.
    cost = 0.0  # Matrix entries read by one solve.
    blindness = 1.0  # By how much P may overstate the curvature, and so understate the excess.

    def __init__(self, curvature: Curvature) -> None:
        self.curvature = curvature

    def solve(self, gradient: Array) -> Array:
        """Return P^-1 gradient."""
        return self._with_intercept(self._solve(self._centred(gradient)), gradient[-1])

    def proximal_move(self, model: Array, gradient: Array, rate: float, l1: float) -> Array:
        """Return the m that minimises gradient . m + m' P m / (2 rate) + l1 * |w + m|_1."""
        target = self._prox(model[:-1], rate * self._centred(gradient), rate * l1)
        return self._with_intercept(target - model[:-1], -rate * gradient[-1])

    def doubt(self, gradient: Array, promise: float) -> float:
        """Return how large g' H^-1 g may be, given the promise g' P^-1 g."""
        return promise if self.blindness == 1 else 2 * promise * self.blindness

    def _centred(self, gradient: Array) -> Array:
        return gradient[:-1] - gradient[-1] * self.curvature.mean

    def _with_intercept(self, move: Array, slope: float) -> Array:
        return np.append(move, slope / self.curvature.total - self.curvature.mean @ move)

    def _solve(self, gradient: Array) -> Array:
        raise NotImplementedError

    def _prox(self, coef: Array, gradient: Array, l1: float) -> Array:
        raise NotImplementedError


def inverse_or_zero(values: Array) -> Array:
    return np.where(values > 1e-300, 1 / values, 0.0)


class ColumnBlock(Preconditioner):
    """A full matrix for some columns (the head, which may be all) and a diagonal for the rest.

    ``remeasure(basis)`` returns the Hessian of all rows in a basis of head
    columns. ``offsets`` were subtracted from those columns beforehand.
    """

    is_working_set = False

    def __init__(
        self,
        curvature: Curvature,
        l2: float,
        head: Array | slice,
        gram: Array,
        offsets: Array,
        remeasure: Callable[[Array], Array],
    ) -> None:
        super().__init__(curvature)
        self.head, self.gram, self._l2 = head, gram, l2
        self.inverse_diagonal = inverse_or_zero(curvature.variance + l2)
        self._scale = np.sqrt(self.inverse_diagonal[head])
        empty = self._scale == 0
        self._scale[empty] = 1.0
        self._ridge = np.where(empty, 1.0, l2 * self._scale**2)
        metric = gram * self._scale
        metric *= self._scale[:, None]
        metric[np.diag_indices_from(metric)] += self._ridge
        # R with R' R = the standardised P. The inverse is that of P, or if P is nearly
        # singular that of R', which holds twice the digits.
        factors = _root_and_inverse(metric)
        self._nearly_singular = factors is None
        if factors is None:
            relative_offsets = offsets * self._scale * np.sqrt(curvature.total)
            factors = self._careful_roots(metric, relative_offsets, remeasure)
        self._root, self._inverse = factors
        self.cost = 2 * gram.size

    def doubt(self, gradient: Array, promise: float) -> float:
        if self._l2 == 0 or isinstance(self.head, slice) or self.is_working_set:
            return super().doubt(gradient, promise)
        # Along a combination of columns that cancels, as one-hot ones do, only the penalty bends.
        surplus = np.minimum(self.curvature.variance / self._l2, self.blindness)
        surplus[self.head] = 0.0
        return promise + float((surplus * self.inverse_diagonal) @ self._centred(gradient) ** 2)

    def lent_to(self, curvature: Curvature) -> "ColumnBlock | None":
        """Return this matrix for use on other rows, if their columns look the same."""
        low, high = self.curvature.variance / 1.5, self.curvature.variance * 1.5
        alike = np.all((low <= curvature.variance) & (curvature.variance <= high))
        if self._nearly_singular or not alike:
            return None
        lent = copy(self)
        lent.curvature, lent.exact = curvature, False
        return lent

    def _careful_roots(
        self, metric: Array, relative_offsets: Array, remeasure: Callable[[Array], Array]
    ) -> tuple[Array, Array]:
        """Measure the weak directions again on the data, and leave out those that hold nothing."""
        # NumPy's divide-and-conquer routine can fail to converge on clustered eigenvalues.
        values, vectors = eigh(metric, check_finite=False)
        rounding = np.zeros(len(values))
        weak = vectors[:, values < _WEAK]
        if weak.size:
            hessian = remeasure(weak * self._scale[:, None]) + (weak.T * self._ridge) @ weak
            values[: weak.shape[1]], rotation = eigh(hessian, check_finite=False)
            weak = vectors[:, : weak.shape[1]] = weak @ rotation
            rounding[: weak.shape[1]] = _NULL + 1e-26 * relative_offsets**2 @ weak**2
        roots = np.sqrt(np.maximum(values, rounding))[:, None]
        return vectors.T * roots, vectors.T * (values > rounding)[:, None] / roots

    def _solve(self, gradient: Array) -> Array:
        move = gradient * self.inverse_diagonal
        head = gradient[self.head] * self._scale
        if self._nearly_singular:
            head = (self._inverse @ head) @ self._inverse
        else:
            head = blas.dsymv(1.0, self._inverse, head)
        move[self.head] = head * self._scale
        return move

    @cached_property
    def _head_prox(self) -> MetricProx:
        return MetricProx(self._root, self._nearly_singular)

    def _prox(self, coef: Array, gradient: Array, l1: float) -> Array:
        steps, scale = self.inverse_diagonal, self._scale
        target = soft_threshold(coef - steps * gradient, steps * l1)
        head = self._head_prox(coef[self.head] / scale, gradient[self.head] * scale, l1 * scale)
        target[self.head] = head * scale
        return target


def _root_and_inverse(matrix: Array) -> tuple[Array, Array] | None:
    """Return the upper triangles of both, or None if the matrix has weak directions."""
    root, failed = lapack.dpotrf(matrix.T, clean=True)
    if failed:
        return None
    inverse = lapack.dpotri(root)[0]
    return (root, inverse) if np.trace(inverse) < 1 / _WEAK else None


class RowSample(Preconditioner):
    """A diagonal plus the Hessian of a few rows, inverted by the Woodbury identity.

    It removes the strong directions that many columns share, in time and memory
    linear in d (subsampled Newton; see PROMISE, arXiv 2309.02014).
    """

    def __init__(self, curvature: Curvature, rows: Matrix, weights: Array, diagonal: Array) -> None:
        super().__init__(curvature)
        self._rows, self._roots = rows, np.sqrt(weights)
        self._inverse_diagonal = inverse_or_zero(diagonal)
        inner = row_products(rows, weights, curvature.mean, self._inverse_diagonal)
        inner[np.diag_indices_from(inner)] += 1 + 1e-14 * np.trace(inner)
        self._factor = cho_factor(inner, overwrite_a=True, check_finite=False)
        self.cost = 2 * (rows.size + inner.size)

    def _solve(self, gradient: Array) -> Array:
        move, mean = gradient * self._inverse_diagonal, self.curvature.mean
        seen = self._roots * (self._rows @ move - mean @ move)
        mix = self._roots * cho_solve(self._factor, seen, check_finite=False)
        return move - (mix @ self._rows - mix.sum() * mean) * self._inverse_diagonal


def row_products(rows: Matrix, weights: Array, mean: Array, metric: Array) -> Array:
    """Return A diag(metric) A' for A = sqrt(weights) * (rows - mean), without forming A."""
    if sp.issparse(rows):
        products = (rows @ sp.diags_array(metric) @ rows.T).toarray()
    else:
        products = np.zeros((len(rows), len(rows)))
        for start in range(0, rows.shape[1], 4096):
            part = rows[:, start : start + 4096] * np.sqrt(metric[start : start + 4096])
            products += part @ part.T
    shift = rows @ (metric * mean) - (metric * mean) @ mean / 2
    roots = np.sqrt(weights)
    return (products - shift - shift[:, None]) * roots * roots[:, None]

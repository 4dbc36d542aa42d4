"""The minimum of one output's quadratic under one L2 penalty after another."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import cholesky, solve_triangular
from scipy.optimize import brentq

from fastsgd._auto.quadratic import ROUNDING, Quadratic
from fastsgd._jit.compilation import Array

_MOST_ITERATIONS = 10  # The next penalty goes on from where this one stopped.
_CLOSE_ENOUGH = 1e-3  # The share of the noise that conjugate gradients may leave unexplained.


class Solution(NamedTuple):
    l2: Array
    coef: Array
    freedom: Array  # The share of each coefficient that the data determine, and not the penalty.
    dispersion: float  # for least squares, the variance of the noise
    crowding: float  # A row's leverage from the columns outside the core.


class Ridge:
    """Without a ``dispersion``, the quadratic is of least squares and its residuals tell it."""

    def __init__(
        self,
        quadratic: Quadratic,
        output: int = 0,
        dispersion: float | None = None,
        start: Array | None = None,
    ) -> None:
        self.quadratic = quadratic
        self._cross, self._variance = quadratic.cross[output], quadratic.variance(output)
        self._dispersion, self._core_freedom = dispersion, 0.0
        self._w = self._product = np.zeros_like(self._cross)
        if start is not None and start.any() and not quadratic.is_exact:
            self._w = start * quadratic.deviations
            self._product = quadratic.times(self._w)

    def solve(self, l2: Array) -> Solution:
        quadratic = self.quadratic
        ridge = np.maximum(l2 / quadratic.curvature / quadratic.deviations**2, ROUNDING)
        if quadratic.is_exact:
            inverse = quadratic.inverse(ridge)
            self._w, freedom = inverse @ self._cross, 1 - ridge * inverse.diagonal()
            self._product = self._cross - ridge * self._w
            self._core_freedom, crowding = freedom.sum(), 0.0
        else:
            room = max(quadratic.n_free - self._core_freedom, 1.0)
            nearly = _NystromInverse(quadratic, ridge, room)
            self._conjugate_gradients(ridge, nearly)
            freedom, self._core_freedom, crowding = nearly.freedom, nearly.used, nearly.crowding
        rows_left = max((quadratic.n_free - self._core_freedom) * (1 - crowding), ROUNDING)
        dispersion = self._dispersion or min(
            self._noise() * quadratic.n_rows / rows_left, self._variance
        )
        coef = self._w / quadratic.deviations
        return Solution(l2, coef, np.clip(freedom, ROUNDING, 1.0), dispersion, crowding)

    def _noise(self) -> float:
        if self._dispersion:
            return self._dispersion / self.quadratic.curvature
        explained = self._w @ (2 * self._cross - self._product)
        return max(self._variance - explained, ROUNDING * self._variance)

    def _conjugate_gradients(self, ridge: Array, inverse: "_NystromInverse") -> None:
        direction, last = np.zeros_like(self._w), np.inf
        for _ in range(_MOST_ITERATIONS):
            residual = self._cross - self._product - ridge * self._w
            preconditioned = inverse.times(residual)
            gain = residual @ preconditioned
            if gain <= _CLOSE_ENOUGH * min(self._noise(), abs(self._w @ self._cross)):
                return
            direction, last = preconditioned + gain / last * direction, gain
            product = self.quadratic.times(direction)
            step = gain / (direction @ (product + ridge * direction))
            self._w, self._product = self._w + step * direction, self._product + step * product


class _NystromInverse:
    """The inverse of ``root.T @ root + diag(rest + ridge)``, and its degrees of freedom.

    The columns outside the core are eliminated by Woodbury's identity. What remains for the core
    is inverted directly, which keeps the difference of two nearly equal columns.
    """

    def __init__(self, quadratic: Quadratic, ridge: Array, n_rows: float) -> None:
        self._core = core = quadratic.core
        self.crowding, rest = _crowded(quadratic.rest, ridge, quadratic.columns.counts, n_rows)
        root, identity = quadratic.root * (1 - self.crowding) ** 0.5, np.eye(len(quadratic.root))
        self._reciprocals = 1 / np.maximum(rest + ridge, ROUNDING**0.5)
        self._reciprocals[core] = 0.0
        factor = cholesky((root * self._reciprocals) @ root.T + identity, lower=True)
        self._outer = solve_triangular(factor, root, lower=True)
        self._inner = inner = self._outer[:, core]
        self._schur = np.linalg.inv(inner.T @ inner + np.diag(ridge[core]))

        beside_core = identity - inner @ self._schur @ inner.T
        shared = np.sum(self._outer * (beside_core @ self._outer), axis=0) * self._reciprocals
        shared[core] = 1 - ridge[core] * self._schur.diagonal()
        self.used, self.freedom = shared.sum(), shared + (1 - shared) * rest / (rest + ridge)

    def times(self, vector: Array) -> Array:
        latent = self._outer @ (vector * self._reciprocals)
        of_core = self._schur @ (vector[self._core] - latent @ self._inner)
        result = (vector - (latent + self._inner @ of_core) @ self._outer) * self._reciprocals
        result[self._core] = of_core
        return result


def _crowded(variances: Array, ridge: Array, counts: Array, n_rows: float) -> tuple[float, Array]:
    """Return the mean leverage of unrelated columns, and what is left of each one's variance.

    A row tells a column only what the row's other columns cannot absorb. With leverage L, of
    which the column's own is freedom / count, that is (1 - L) / (1 - freedom / count) of it:
    the cavity method, which is exact for one-hot columns and for many independent ones.
    """

    def freedom(leverage: float) -> Array:
        left = (1 - leverage) * variances
        total = left + ridge
        return 2 * left / (total + np.sqrt(np.maximum(total**2 - 4 * left * ridge / counts, 0.0)))

    leverage = brentq(lambda guess: freedom(guess).sum() / n_rows - guess, 0.0, 1.0)
    leverage = min(leverage, 1 - ROUNDING)
    return leverage, variances * (1 - leverage) / (
        1 - np.minimum(freedom(leverage) / counts, leverage)
    )

"""The preconditioner of `WhitenedSGD`: the inverse covariance of a sample of the rows."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.linalg import blas, cho_factor, cho_solve

from fastsgd._jit.compilation import Array

_LEAST_DAMPING = 1e-10  # Enough for the Cholesky factor of collinear columns.


@dataclass(frozen=True)
class Whitening:
    """P = covariance + (damping + prior) * diag(covariance) + ridge * I."""

    mean: Array
    covariance: Array  # Its lower triangle; only its diagonal while it rests on no rows.
    n_rows: float = 0.0
    ridge: float = 0.0
    prior: float = 0.0

    @property
    def variance(self) -> Array:
        return self.covariance if self.covariance.ndim == 1 else self.covariance.diagonal()

    def with_rows(self, X: Array, weights: Array, centre: bool) -> "Whitening":
        """Return it with more rows in the sample (Chan, Golub and LeVeque, 1979)."""
        n_rows = self.n_rows + len(X)
        share = len(X) / n_rows
        mean, deviations = deviations_from_mean(X, weights, centre)
        shift = mean - self.mean
        rows = np.vstack([deviations, np.sqrt(1 - share) * shift])
        if self.n_rows:
            covariance = blas.dsyrk(share, rows.T, 1 - share, self.covariance.T).T
            return replace(
                self, mean=self.mean + share * shift, covariance=covariance, n_rows=n_rows
            )
        return replace(self, mean=mean, covariance=blas.dsyrk(1.0, rows.T).T, n_rows=n_rows)

    def solve(self, gradients: Array) -> Array:
        """Return P^-1 gradients, and zero for a column that has never varied."""
        scale, factor = self._factored
        return scale * cho_solve(factor, scale * gradients, check_finite=False)

    def ignores(self, gradients: Array) -> bool:
        return bool(gradients[self._factored[0][:, 0] == 0].any())

    @cached_property
    def _factored(self) -> tuple[Array, tuple[Array, bool]]:
        damping = _damping(len(self.mean), self.n_rows) + self.prior
        scale = _inverse_root((1 + damping) * self.variance + self.ridge)
        correlation = self.covariance * scale
        correlation *= scale.T
        np.fill_diagonal(correlation, 1.0)
        return scale, cho_factor(correlation.T, overwrite_a=True, check_finite=False)


@dataclass(frozen=True)
class FewRowsWhitening:
    """The same for the first rows, at the cost of their number, by the Woodbury identity."""

    mean: Array
    scale: Array
    rows: Array

    @classmethod
    def of(cls, known: Whitening, X: Array, weights: Array, centre: bool) -> "FewRowsWhitening":
        mean, deviations = deviations_from_mean(X, weights, centre)
        if known.variance.any():  # A fit knows the mean better than these rows.
            mean, deviations = known.mean, (X - known.mean) * _root_shares(weights)
        variance = np.maximum(known.variance, np.einsum("ij,ij->j", deviations, deviations))
        scale = _inverse_root((_damping(X.shape[1], len(X)) + known.prior) * variance + known.ridge)
        return cls(mean, scale, deviations * scale.T)

    def solve(self, gradients: Array) -> Array:
        scaled, inner = self.scale * gradients, self.rows @ self.rows.T + np.eye(len(self.rows))
        factor = cho_factor(inner, check_finite=False)
        seen = cho_solve(factor, self.rows @ scaled, check_finite=False)
        return self.scale * (scaled - self.rows.T @ seen)


def deviations_from_mean(X: Array, weights: Array, centre: bool) -> tuple[Array, Array]:
    """Return the mean, or zero, and rows whose Gram matrix is the covariance about it."""
    # Measured from the first row, a constant column has no variance at all.
    mean = X[0] + (weights / weights.sum()) @ (X - X[0]) if centre else np.zeros(X.shape[1])
    return mean, (X - mean) * _root_shares(weights)


def _root_shares(weights: Array) -> Array:
    return np.sqrt(weights / weights.sum())[:, None]


def _damping(n_features: int, n_rows: float) -> float:
    """A sample of fewer than d rows misses directions. Beyond that, any damping slows learning."""
    return float(np.clip((n_features / (3 * n_rows)) ** 6, _LEAST_DAMPING, 1.0))


def _inverse_root(diagonal: Array) -> Array:
    return np.divide(1, np.sqrt(diagonal), np.zeros(len(diagonal)), where=diagonal > 0)[:, None]

"""The objective in plain NumPy. It shares no code with fastsgd, so that it can judge it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray
from scipy.sparse.linalg import LinearOperator
from scipy.special import expit, logit, xlogy

Array = NDArray[Any]
_BLOCK_ROWS = 4096


class Loss(NamedTuple):
    """Functions of the target and the margin, and the best constant margin for a mean target."""

    value: Callable[[Array, Array], Array]
    slope: Callable[[Array, Array], Array]
    curvature: Callable[[Array, Array], Array]
    constant: Callable[[float], float]


LOSSES = {
    "squared_error": Loss(
        lambda y, m: (m - y) ** 2 / 2, lambda y, m: m - y, lambda y, m: np.ones_like(m), float
    ),
    "poisson": Loss(
        lambda y, m: np.exp(m) - y * m + xlogy(y, y) - y,
        lambda y, m: np.exp(m) - y,
        lambda y, m: np.exp(m),
        np.log,
    ),
    "log_loss": Loss(
        lambda y, m: np.logaddexp(0, -y * m),
        lambda y, m: -y * expit(-y * m),
        lambda y, m: expit(m) * expit(-m),
        lambda mean: logit((1 + mean) / 2),
    ),
}


@dataclass(frozen=True, eq=False)
class Problem:
    """``mean(loss) + alpha * |coef|^2 / 2``. A model is the coefficients, then the intercept."""

    X: Any
    y: Array
    loss: str = "squared_error"
    n_raw_columns: int = 0  # The leading columns, whose units are arbitrary.
    alpha: float = 1e-4

    @property
    def is_sparse(self) -> bool:
        return sp.issparse(self.X)

    def margins(self, model: Array) -> Array:
        return self.X @ model[:-1] + model[-1]

    def objective(self, model: Array) -> float:
        with np.errstate(all="ignore"):
            loss = LOSSES[self.loss].value(self.y, self.margins(model)).mean()
            value = float(loss + self.alpha * model[:-1] @ model[:-1] / 2)
        return value if np.isfinite(value) else np.inf


class Standardised:
    """The same objective in the coordinates of standardised columns. X is never copied."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.loss = problem, LOSSES[problem.loss]
        X, n_rows = problem.X, len(problem.y)
        ones = np.ones(n_rows)
        self.mean = ones @ X / n_rows
        squares = ones @ X.power(2) if problem.is_sparse else np.einsum("ij,ij->j", X, X)
        # The penalty is curvature too. Without it a rare column would set the step for all.
        self.scale = np.sqrt(np.maximum(squares / n_rows - self.mean**2, 0) + problem.alpha)
        self.penalty = np.append(problem.alpha / self.scale**2, 0.0)
        self.start = np.append(np.zeros(X.shape[1]), self.loss.constant(problem.y.mean()))

    def model(self, point: Array) -> Array:
        coef = point[:-1] / self.scale
        return np.append(coef, point[-1] - self.mean @ coef)

    def gradient(self, point: Array) -> Array:
        slopes = self.loss.slope(self.problem.y, self._margins(point))
        return self._mean_row(slopes) + self.penalty * point

    def hessian(self, point: Array) -> Any:
        """Return a matrix for dense X, and an operator for sparse X."""
        weights = self.loss.curvature(self.problem.y, self._margins(point))
        if self.problem.is_sparse:
            return LinearOperator(
                (len(point), len(point)),
                lambda v: self._mean_row(weights * self._margins(v)) + self.penalty * v,
                dtype=np.float64,
            )
        hessian = np.diag(self.penalty)
        for first in range(0, len(weights), _BLOCK_ROWS):
            block = slice(first, first + _BLOCK_ROWS)
            rows = (self.problem.X[block] - self.mean) / self.scale
            rows = np.column_stack([rows, np.ones(len(rows))])
            rows *= np.sqrt(weights[block, None] / len(weights))
            hessian += rows.T @ rows
        return hessian

    def _margins(self, point: Array) -> Array:
        return self.problem.margins(self.model(point))

    def _mean_row(self, factors: Array) -> Array:
        mean_factor = factors.mean()
        raw = factors @ self.problem.X / len(factors)
        return np.append((raw - self.mean * mean_factor) / self.scale, mean_factor)

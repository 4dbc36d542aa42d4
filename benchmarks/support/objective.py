"""The objective in plain NumPy. It shares no code with fastsgd, so that it can judge it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray
from scipy.sparse.linalg import LinearOperator
from scipy.special import expit, logit, logsumexp, softmax, xlogy

Array = NDArray[Any]
_BLOCK_ROWS = 4096


class Loss(NamedTuple):
    """Functions of the target and the margin, and the best constant margin for a mean target."""

    value: Callable[[Array, Array], Array]
    slope: Callable[[Array, Array], Array]
    curvature: Callable[[Array, Array], Array] = lambda y, m: np.ones_like(m)
    constant: Callable[[float], float] = float


LOSSES = {
    "squared_error": Loss(lambda y, m: (m - y) ** 2 / 2, lambda y, m: m - y),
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
    "multinomial": Loss(
        lambda y, m: logsumexp(m, axis=1) - m[np.arange(len(y)), y],
        lambda y, m: softmax(m, axis=1) - np.eye(m.shape[1])[y],
    ),
}


class Kink(NamedTuple):
    """The loss ``max(low * r, high * r)`` of the residual ``r = margin - y``, row by row."""

    low: Any
    high: Any

    def value(self, y: Array, margins: Array) -> Array:
        return np.maximum(self.low * (margins - y), self.high * (margins - y))


@dataclass(frozen=True, eq=False)
class Problem:
    """``mean(loss) + alpha * |coef|^2 / 2``, or with ``alpha * |coef|_1`` if the penalty is "l1".

    A model is the coefficients, then the intercept. Two classes are -1 and 1. Under the
    multinomial loss they count from 0, and a model has a column for each.
    """

    X: Any
    y: Array
    loss: str = "squared_error"
    n_raw_columns: int = 0  # The leading columns, whose units are arbitrary.
    alpha: float = 1e-4
    penalty: str = "l2"
    quantile: float = 0.5
    chunk_rows: int | None = None  # If given, solvers see only so many rows at a time.

    @property
    def is_sparse(self) -> bool:
        return sp.issparse(self.X)

    @property
    def is_classification(self) -> bool:
        return self.loss in ("log_loss", "hinge", "multinomial")

    @property
    def kink(self) -> Kink | None:
        if self.loss == "hinge":
            return Kink(np.minimum(-self.y, 0), np.maximum(-self.y, 0))
        return Kink(-self.quantile, 1 - self.quantile) if self.loss == "quantile" else None

    @cached_property
    def chunks(self) -> list[tuple[Any, Array]]:
        size = self.chunk_rows or len(self.y)
        return [(self.X[i : i + size], self.y[i : i + size]) for i in range(0, len(self.y), size)]

    def margins(self, model: Array) -> Array:
        return self.X @ model[:-1] + model[-1]

    def objective(self, model: Array) -> float:
        coef = model[:-1]
        with np.errstate(all="ignore"):
            loss = (self.kink or LOSSES[self.loss]).value(self.y, self.margins(model)).mean()
            penalty = np.abs(coef).sum() if self.penalty == "l1" else np.vdot(coef, coef) / 2
            value = float(loss + self.alpha * penalty)
        return value if np.isfinite(value) else np.inf


class Standardised:
    """A smooth objective with L2 in the coordinates of standardised columns. X is not copied."""

    def __init__(self, problem: Problem, loss: Loss | None = None) -> None:
        self.problem, self.loss = problem, loss or LOSSES[problem.loss]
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

    def value(self, point: Array) -> float:
        with np.errstate(all="ignore"):
            loss = self.loss.value(self.problem.y, self._margins(point)).mean()
        return float(np.nan_to_num(loss, nan=np.inf) + self.penalty @ point**2 / 2)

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
        curved = np.flatnonzero(weights)
        for first in range(0, len(curved), _BLOCK_ROWS):
            block = curved[first : first + _BLOCK_ROWS]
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

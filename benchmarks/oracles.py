"""Slow, exact solvers for every loss and penalty. They share no code with fastsgd."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import NDArray
from scipy.special import expit, log_softmax, softmax, xlogy

Array = NDArray[Any]

CLASSIFICATION = "hinge", "log_loss", "squared_hinge", "modified_huber", "multinomial"
LOG_LINK = "poisson", "gamma", "tweedie"


@dataclass(frozen=True)
class Task:
    """A table and an objective. Targets of the classification losses are -1 and 1.

    For "multinomial", y has such a column for each class. Only `losses` and `slopes_of` take that.
    """

    X: Any
    y: Array
    loss: str = "squared_error"
    l1: Any = 0.0  # Each is one strength, or one for each column.
    l2: Any = 1e-4
    weights: Array | None = None
    fit_intercept: bool = True
    epsilon: float = 0.1
    quantile: float = 0.5
    power: float = 1.5

    @property
    def shares(self) -> Array:
        weights = np.ones(len(self.y)) if self.weights is None else self.weights
        return weights / weights.sum()

    @property
    def dense(self) -> Array:
        return np.asarray(self.X.toarray() if sp.issparse(self.X) else self.X, np.float64)

    def losses(self, z: Array) -> Array:
        y, e, p, q = self.y, self.epsilon, self.power, self.quantile
        r = z - y
        return {
            "squared_error": lambda: r**2 / 2,
            "absolute_error": lambda: abs(r),
            "quantile": lambda: np.maximum(-q * r, (1 - q) * r),
            "huber": lambda: np.where(abs(r) < e, r**2 / 2, e * (abs(r) - e / 2)),
            "epsilon_insensitive": lambda: np.maximum(abs(r) - e, 0),
            "squared_epsilon_insensitive": lambda: np.maximum(abs(r) - e, 0) ** 2,
            "hinge": lambda: np.maximum(1 - y * z, 0),
            "perceptron": lambda: np.maximum(-y * z, 0),
            "squared_hinge": lambda: np.maximum(1 - y * z, 0) ** 2,
            "modified_huber": lambda: np.where(
                y * z < -1, -4 * y * z, np.maximum(1 - y * z, 0) ** 2
            ),
            "log_loss": lambda: np.logaddexp(0, -y * z),
            "multinomial": lambda: np.where(y > 0, -log_softmax(z, axis=1), 0),
            "poisson": lambda: xlogy(y, y) - y * z - y + np.exp(z),
            "gamma": lambda: z - np.log(y) + y * np.exp(-z) - 1,
            "tweedie": lambda: (
                y ** (2 - p) / ((1 - p) * (2 - p))
                - y * np.exp((1 - p) * z) / (1 - p)
                + np.exp((2 - p) * z) / (2 - p)
            ),
        }[self.loss]()

    def objective(self, coef: Array, intercept: Any) -> float:
        coef = np.ravel(coef)
        margins = self.dense @ coef.astype(np.longdouble) + np.ravel(intercept)[0]
        return float(self.shares @ self.losses(margins) + self.penalty(coef))

    def penalty(self, coef: Array) -> float:
        return np.sum(self.l1 * np.abs(coef) + self.l2 * coef**2 / 2)

    @cached_property
    def optimum(self) -> float:
        return self.objective(*self.solve())

    def excess(self, model: Any) -> float:
        """Return objective / optimum - 1 for a fitted estimator."""
        return self.objective(model.coef_, model.intercept_) / self.optimum - 1

    def rounding(self, model: Any) -> float:
        """Return how far the loss moves if each margin is off by 16 units in its last place."""
        coef, intercept = np.ravel(model.coef_), np.ravel(model.intercept_)[0]
        margins = self.dense @ coef.astype(np.longdouble) + intercept
        error = 16 * np.finfo(float).eps * (np.abs(self.dense) @ np.abs(coef) + abs(intercept))
        moved = np.maximum(self.losses(margins + error), self.losses(margins - error))
        return float(self.shares @ (moved - self.losses(margins)))

    def solve(self) -> tuple[Array, float]:
        """Return the optimal coefficients and intercept."""
        X = self.dense
        first = X[np.argmax(self.shares)]
        mean = (first + self.shares @ (X - first)) * self.fit_intercept
        scale = np.abs(X - mean).max(axis=0)
        scale[scale == 0] = 1
        design = np.column_stack([(X - mean) / scale, np.full(len(X), float(self.fit_intercept))])
        with np.errstate(all="ignore"):
            solution = _interior_point(self, design, np.append(1 / scale, 0))
        coef = solution[:-1] / scale
        return coef, solution[-1] * self.fit_intercept - mean @ coef


def ramps_of(task: Task) -> list[tuple[Any, Any, float, float, float]]:
    """Write a loss as a sum of max(u * (a * z - b) - c * u^2 / 2) over low <= u <= high."""
    y, e, q = task.y, task.epsilon, task.quantile
    far = 100 * len(y) * (np.abs(y).max() + 1)  # A bound on the slope that is never reached.
    return {
        "absolute_error": [(1, y, 0, -1, 1)],
        "quantile": [(1, y, 0, -q, 1 - q)],
        "huber": [(1, y, 1, -e, e)],
        "epsilon_insensitive": [(1, y + e, 0, 0, 1), (-1, e - y, 0, 0, 1)],
        "squared_epsilon_insensitive": [(1, y + e, 0.5, 0, far), (-1, e - y, 0.5, 0, far)],
        "hinge": [(-y, -1, 0, 0, 1)],
        "squared_hinge": [(-y, -1, 0.5, 0, far)],
        "modified_huber": [(-y, -1, 0.5, 0, 4)],
    }.get(task.loss, [])


def slopes_of(task: Task, z: Array, kink_width: Any = 1e-15) -> Array:
    """Return the derivative of each loss, with a kink rounded off over this width around it."""
    if task.loss == "multinomial":
        return softmax(z, axis=1) - (task.y > 0)
    if not (ramps := ramps_of(task)):
        return _smooth_derivatives(task, z)[0]
    return sum(
        a
        * np.clip((a * z - b) / c if c else (low + high) / 2 + (a * z - b) / kink_width, low, high)
        for a, b, c, low, high in ramps
    )


def _smooth_derivatives(task: Task, z: Array) -> tuple[Array, Array]:
    if task.loss == "squared_error":
        return z - task.y, np.ones(len(z))
    if task.loss == "log_loss":
        return -task.y * expit(-task.y * z), expit(z) * expit(-z)
    p = {"poisson": 1, "gamma": 2}.get(task.loss, task.power)
    up, down = np.exp((2 - p) * z), task.y * np.exp((1 - p) * z)
    return up - down, (2 - p) * up + (p - 1) * down


def _interior_point(task: Task, design: Array, unit: Array) -> Array:
    """Primal-dual Newton steps on the ramps and the L1 term, plain Newton steps on the rest."""
    n, d = design.shape
    shares, ramps = task.shares, ramps_of(task)
    parts = [
        (design * np.reshape(a, (-1, 1)), *(np.broadcast_to(v, n) for v in rest), shares)
        for a, *rest in ramps
    ]
    l1, l2 = np.broadcast_to(task.l1, d - 1), np.append(np.broadcast_to(task.l2, d - 1), 0.0)
    parts.append((np.diag(unit)[:-1], *np.outer([0, 0, -1, 1], np.ones(d - 1)), l1))
    empty = np.empty((0, d)), *np.empty((5, 0))
    A, b, c, low, high, w = (np.concatenate(part) for part in zip(empty, *parts, strict=True))
    A, b, c, low, high, w = (part[w > 0] for part in (A, b, c, low, high, w))

    def value(theta: Array) -> float:
        return shares @ task.losses(design @ theta) + task.penalty((unit * theta)[:-1])

    theta = np.zeros(d)
    if task.fit_intercept and task.loss in LOG_LINK:
        theta[-1] = np.log(shares @ task.y)
    best = theta
    below, above = (high - low) / 2, (high - low) / 2  # The distances of u from its two bounds.
    # Multipliers that outweigh every residual keep the first steps long.
    residuals = np.abs(A @ theta - b - c * (low + below))
    lower = upper = ((w * below) @ residuals + value(theta)) / np.maximum(w * below, 1e-300)
    for _ in range(400):
        u = np.where(below < above, low + below, high - above)
        barrier = w @ (lower * below + upper * above) / (2 * len(w) or 1)
        aim = 0.2 * barrier / w
        stiffness = c + lower / below + upper / above
        pull = A @ theta - b - c * u + aim / below - aim / above
        gradient = A.T @ (w * (u + pull / stiffness)) + l2 * unit**2 * theta
        roots = [A * np.sqrt(w / stiffness)[:, None], np.diag(np.sqrt(l2) * unit)]
        if not ramps:
            slopes, curvatures = _smooth_derivatives(task, design @ theta)
            gradient += design.T @ (shares * slopes)
            roots.append(design * np.sqrt(shares * curvatures)[:, None])
        if not all(np.isfinite(part).all() for part in (gradient, *roots)):
            break
        step = -_solve_normal(np.vstack(roots), gradient)
        du = (A @ step + pull) / stiffness
        d_lower, d_upper = (aim - lower * du) / below - lower, (aim + upper * du) / above - upper
        shrinking = np.concatenate([-du / below, du / above, -d_lower / lower, -d_upper / upper])
        length = 0.99 / shrinking.max(initial=0.99)
        while (
            not ramps
            and length > 1e-9
            and not value(theta + length * step) <= value(theta) + 2 * len(w) * barrier
        ):
            length /= 2
        theta, below, above = theta + length * step, below + length * du, above - length * du
        lower, upper = lower + length * d_lower, upper + length * d_upper
        best = min(best, theta, key=value)
        if 2 * len(w) * barrier + abs(gradient @ step) < 1e-13 * value(best):
            break
    return best


def _solve_normal(root: Array, gradient: Array) -> Array:
    """Solve root' root x = gradient through the singular values, which keeps twice the digits."""
    norms = np.linalg.norm(root, axis=0)
    norms[norms == 0] = 1
    _, values, directions = np.linalg.svd(np.linalg.qr(root / norms, mode="r"), full_matrices=False)
    directions, values = directions[values > 1e-11], values[values > 1e-11]
    return (directions @ (gradient / norms) / values**2) @ directions / norms

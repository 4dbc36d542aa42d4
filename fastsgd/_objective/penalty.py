"""The elastic net."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastsgd._compilation import Array


class Penalty(NamedTuple):
    """l1 * |w|_1 + l2 * |w|^2 / 2, as an estimator's parameters state it."""

    l1: float
    l2: float

    def of_model(self, model: Array) -> float:
        """Return the penalty of models that end in their intercept, summed over the outputs."""
        coef = model[..., :-1]
        lasso = self.l1 * np.abs(coef).sum() if self.l1 else 0.0
        return float(lasso + (self.l2 * float(np.vdot(coef, coef)) / 2 if self.l2 else 0.0))

    def over(self, width: int, fit_intercept: bool) -> "ColumnPenalty":
        """Return the penalty on each column of a design, whose last is the intercept's."""
        factors = np.append(np.ones(width - 1), 0.0)
        free = np.append(np.ones(width - 1, bool), fit_intercept)
        return ColumnPenalty(self.l1 * factors if self.l1 else None, self.l2 * factors, free)


@dataclass(frozen=True)
class ColumnPenalty:
    """sum(l1 * |w| + l2 * w^2 / 2), with strengths for each column, over any number of outputs."""

    l1: Array | None
    l2: Array
    free: Array  # A column that is not free keeps the weight it starts with.

    def value(self, model: Array) -> float:
        return self.lasso(model) + float(np.vdot(self.l2 * model, model)) / 2

    def lasso(self, model: Array) -> float:
        return 0.0 if self.l1 is None else float((np.abs(model) @ self.l1).sum())

    def with_ridge(self, gradient: Array, model: Array) -> Array:
        """Add the gradient of the L2 term to that of the loss, in the free columns."""
        return (gradient + self.l2 * model) * self.free

    def lasso_slope(self, model: Array, move: Array, side: int) -> float:
        """Return the L1 term's derivative along a move, just after (1) or before (-1) a model."""
        if self.l1 is None:
            return 0.0
        slopes = np.where(model == 0, side * np.abs(move), np.sign(model) * move)
        return float((slopes @ self.l1).sum())

    def linear_gain(self, model: Array, gradient: Array, move: Array) -> float:
        """Return how much a move would lower the objective if all but the L1 term were linear."""
        rise = 0.0 if self.l1 is None else ((np.abs(model + move) - np.abs(model)) @ self.l1).sum()
        return -float(np.vdot(gradient, move) + rise)


def soft_threshold(values: Array, thresholds: Array | float) -> Array:
    return values - np.clip(values, -thresholds, thresholds)

"""The elastic net, with a strength and perhaps a sign for each column."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fastsgd._design.dataset import Dataset
from fastsgd._jit.compilation import Array
from fastsgd.losses import Loss


class Penalty(NamedTuple):
    """l1 * |w|_1 + l2 * |w|^2 / 2, as an estimator's parameters state it.

    The rest, which only the automatic solver takes, has a value for each column of X.
    """

    l1: float
    l2: float
    factors: Array | None = None
    standardized: Array | None = None  # Its weight counts in units of the column's spread.
    positive: Array | None = None

    @property
    def is_smooth(self) -> bool:
        return not self.l1 and self.positive is None

    def of_model(self, model: Array) -> float:
        """Return the plain penalty of models that end in their intercept, summed over outputs."""
        coef = model[..., :-1]
        lasso = self.l1 * np.abs(coef).sum() if self.l1 else 0.0
        return float(lasso + (self.l2 * float(np.vdot(coef, coef)) / 2 if self.l2 else 0.0))

    def over(self, dataset: Dataset, fit_intercept: bool) -> "ColumnPenalty":
        """Return the penalty on each column of a design, whose last is the intercept's."""
        factors, free = np.ones(dataset.width), np.ones(dataset.width, bool)
        factors[-1], free[-1] = 0.0, fit_intercept
        if self.factors is not None:
            factors[:-1] = dataset.kept(self.factors)
        variances: Array | float = 1.0
        if self.standardized is not None:
            measured = dataset.column_variances
            variances = np.append(
                np.where(dataset.kept(self.standardized) & (measured > 0), measured, 1.0), 1.0
            )
        l1 = None if self.is_smooth else self.l1 * factors * np.sqrt(variances)
        positive = np.zeros(dataset.width, bool)
        if self.positive is not None:
            positive[:-1] = dataset.kept(self.positive)
        return ColumnPenalty(l1, self.l2 * factors * variances, positive, free)


@dataclass(frozen=True)
class ColumnPenalty:
    """sum(l1 * |w| + l2 * w^2 / 2), with strengths for each column, over any number of outputs."""

    l1: Array | None  # None only if no column has an L1 term or a sign.
    l2: Array
    positive: Array  # Its weight may not be negative.
    free: Array  # A column that is not free keeps the weight it starts with.

    @cached_property
    def has_kink(self) -> Array:
        """Whether each column's weight can come to rest at zero."""
        return self.positive if self.l1 is None else self.positive | (self.l1 > 0)

    @cached_property
    def covers_all(self) -> bool:
        """Whether every column but the intercept has some penalty."""
        return bool(np.all((self.l2 + (0 if self.l1 is None else self.l1))[:-1]))

    def value(self, model: Array) -> float:
        lasso = 0.0 if self.l1 is None else (np.abs(model) @ self.l1).sum()
        return float(lasso + np.vdot(self.l2 * model, model) / 2)

    def nearest_allowed(self, model: Array) -> Array:
        return np.where(self.positive, np.maximum(model, 0.0), model)

    def pull(self, gradient: Array) -> Array:
        """Return how hard a gradient pulls each weight away from zero, in an allowed direction."""
        return np.where(self.positive, -gradient, np.abs(gradient))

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


class Problem(NamedTuple):
    """sum(s * loss(y, x . w + b)) / sum(s) + penalty(w)."""

    loss: Loss
    penalty: Penalty
    fit_intercept: bool

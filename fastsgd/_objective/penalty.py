"""The elastic net, with a strength and perhaps a sign for each column, and the problem it is in."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from fastsgd._design.dataset import Dataset
from fastsgd._jit.compilation import Array
from fastsgd.losses import Loss

# What epsilon="auto" takes, in standard deviations of the residuals. Under normal noise the first
# keeps 95% of the efficiency of least squares (Huber, 1964), the second the most that its loss
# can (Smola et al., 1998), and the third nearly all.
EPSILON_SHARES = {"huber": 1.345, "epsilon_insensitive": 0.612, "squared_epsilon_insensitive": 0.1}


@dataclass(frozen=True, eq=False)
class Penalty:
    """sum(l1 * |w| + l2 * w^2 / 2), over any number of outputs.

    Each field is one value for all columns, or an array with one for each.
    """

    l1: Any = 0.0
    l2: Any = 0.0
    positive: Any = False  # The weight may not be negative.
    free: Any = True  # A weight that is not free keeps the value it starts with.

    def over(self, dataset: Dataset, fit_intercept: bool) -> "Penalty":
        """Return it with a value for each column of a design, whose last is the intercept's."""

        def spelt_out(values: Any, of_intercept: Any) -> Array:
            result = np.full(dataset.width, of_intercept)
            result[:-1] = dataset.kept(values) if np.ndim(values) else values
            return result

        strengths = spelt_out(self.l1, 0.0), spelt_out(self.l2, 0.0)
        return Penalty(*strengths, spelt_out(self.positive, False), spelt_out(True, fit_intercept))

    def times(self, alpha: float) -> Self:
        return replace(self, l1=alpha * self.l1, l2=alpha * self.l2)

    @cached_property
    def has_l1(self) -> bool:
        return bool(np.count_nonzero(self.l1))

    @cached_property
    def has_l2(self) -> bool:
        return bool(np.count_nonzero(self.l2))

    @cached_property
    def has_signs(self) -> bool:
        return bool(np.count_nonzero(self.positive))

    @property
    def is_smooth(self) -> bool:
        return not (self.has_l1 or self.has_signs)

    @cached_property
    def has_kink(self) -> Array:
        """Whether each column's weight can come to rest at zero."""
        return self.positive | (self.l1 > 0)

    @cached_property
    def covers_all(self) -> bool:
        """Whether every column of a design but the intercept has some penalty."""
        return bool(np.all((self.l1 + self.l2)[:-1]))

    def value(self, weights: Array) -> float:
        lasso = (self.l1 * np.abs(weights)).sum() if self.has_l1 else 0.0
        return float(lasso + np.vdot(self.l2 * weights, weights) / 2 if self.has_l2 else lasso)

    def nearest_allowed(self, model: Array) -> Array:
        return np.where(self.positive, np.maximum(model, 0.0), model)

    def common_shifts(self, model: Array) -> Array:
        """Return what to take from every output's weight in a column, to leave the least penalty.

        That is their mean, or under L1 the median of Li and Osher (2009).
        """
        shifts, n_outputs = model.mean(axis=0) * self.free, len(model)
        columns = np.flatnonzero(self.has_kink & model.any(axis=0))
        weights, balance = model[:, columns], np.arange(-n_outputs, n_outputs + 1, 2)[:, None]
        with np.errstate(divide="ignore", invalid="ignore"):
            roots = shifts[columns] + balance * self.l1[columns] / (n_outputs * self.l2[columns])
        roots[np.isnan(roots)] = 0.0  # Without L2, any shift between the middle two is as good.
        median = np.median(np.vstack([weights, roots]), axis=0)
        shifts[columns] = np.where(self.positive[columns], weights.min(axis=0), median)
        return shifts

    def slope_off_zero(self, gradient: Array) -> Array:
        """Return how fast the loss falls as each weight leaves zero in an allowed direction."""
        return np.where(self.positive, -gradient, np.abs(gradient))

    def with_ridge(self, gradient: Array, model: Array) -> Array:
        """Add the gradient of the L2 term to that of the loss, in the free columns."""
        return (gradient + self.l2 * model) * self.free

    def lasso_slope(self, model: Array, move: Array, side: int) -> float:
        """Return the L1 term's derivative along a move, just after (1) or before (-1) a model."""
        if not self.has_l1:
            return 0.0
        slopes = np.where(model == 0, side * np.abs(move), np.sign(model) * move)
        return float((slopes @ self.l1).sum())

    def linear_gain(self, model: Array, gradient: Array, move: Array) -> float:
        """Return how much a move would lower the objective if all but the L1 term were linear."""
        rise = ((np.abs(model + move) - np.abs(model)) @ self.l1).sum() if self.has_l1 else 0.0
        return -float(np.vdot(gradient, move) + rise)


class Problem(NamedTuple):
    """sum(s * loss(y, x . w + b)) / sum(s) + penalty(w), in the caller's columns."""

    loss: Loss
    penalty: Penalty
    fit_intercept: bool

    @property
    def epsilon(self) -> float | None:
        """The threshold of a built-in Huber or epsilon-insensitive loss."""
        term: Any = self.loss.value
        return term.parameter if getattr(term, "formula", None) in EPSILON_SHARES else None


class Auto(NamedTuple):
    """What is left to the data. For ``alpha``, the problem's penalty is that at an alpha of one."""

    alpha: bool = False
    epsilon: bool = False


def soft_threshold(values: Array, thresholds: Array | float) -> Array:
    return values - np.clip(values, -thresholds, thresholds)

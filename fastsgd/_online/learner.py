"""What `partial_fit` asks of an online method, and what the methods share."""

import math
from collections.abc import Iterator
from typing import Any, Self, TypeAlias

import numpy as np
import scipy.sparse as sp

from fastsgd._design.blocks import Block
from fastsgd._jit.compilation import Array
from fastsgd._jit.loss_calls import CompiledLoss
from fastsgd._jit.matrices import Matrix
from fastsgd._jit.threads import rows_per_call
from fastsgd._objective.penalty import Problem
from fastsgd._online.terms import (
    CURVATURE,
    LOSS,
    MEMORY,
    N_STATS,
    ROWS,
    SQUARED_SLOPE,
    WEIGHT,
    OnlineRule,
)

State: TypeAlias = dict[str, Any]  # plain data

LARGEST_VALUE = 1e100  # Sums of squares stay finite below this.


class Overflow(ArithmeticError):
    """The rows hold a value that is not finite, or make one."""


class Learner:
    """The models of all outputs, and what a method remembers of the rows behind them.

    Learning returns a new learner, which may have taken over this one's arrays.
    """

    name: str  # for solver_, and the key of the method in a pickle
    rule: OnlineRule
    model: Array  # a row for each output: the coefficients, then the intercept

    @classmethod
    def started(cls, rule: OnlineRule, block: Block, n_outputs: int, fit: State | None) -> Self:
        """Return zero models. ``fit`` is what a fit handed over; the block's rows come next."""
        raise NotImplementedError

    @classmethod
    def restored(cls, rule: OnlineRule, saved: State) -> Self:
        raise NotImplementedError

    def saved(self) -> State:
        """Return plain data for a pickle. Its keys are part of the format."""
        raise NotImplementedError

    @property
    def stats(self) -> Array:
        """The running statistics of the first output."""
        raise NotImplementedError

    def learn(self, block: Block, order: Array, loss: CompiledLoss) -> tuple[Self, float]:
        """Return the learner after these rows, and their weighted sum of losses. y is a matrix."""
        raise NotImplementedError

    def placed(self, coef: Matrix, intercept: Array) -> Self:
        """Return the learner at other models. ``coef`` is CSR."""
        raise NotImplementedError

    def discounted(self, rule: OnlineRule, share: float) -> Self:
        """Return the learner under a new rule, with a share of its memory. Place it afterwards."""
        raise NotImplementedError

    def undo(self) -> None:
        """Be usable again after `learn`, finished or not, and spoil the learner that it made."""

    def coef(self) -> Array:
        return self.model[:, :-1] + 0.0  # No negative zeros, which sparsify would not keep.

    def sparse_coef(self) -> Matrix:
        return sp.csr_matrix(self.coef())

    def intercept(self) -> Array:
        return self.model[:, -1] + 0.0

    def products(self, X: Matrix) -> Array:
        """Return X @ coef.T."""
        return X @ self.coef().T

    def penalty(self) -> float:
        return self._penalty_of(self.coef())

    def _penalty_of(self, coef: Array) -> float:
        return float(self.rule.l1 * np.abs(coef).sum() + self.rule.l2 * np.vdot(coef, coef) / 2)


def online_rule(
    problem: Problem, half_life: float | None, classifies: bool, n_outputs: int
) -> OnlineRule:
    return OnlineRule(
        l1=problem.penalty.l1,
        l2=problem.penalty.l2,
        decay=1.0 if half_life is None else 0.5 ** (1 / float(half_life)),
        fit_intercept=problem.fit_intercept,
        quadratic=problem.loss.constant_hessian,
        kinked=problem.loss.has_kinks,
        log_link=problem.loss.link == "log",
        classifies=classifies,
        softmax=problem.loss.is_multiclass and n_outputs > 1,
    )


def horizon(rule: OnlineRule) -> float:
    """Return the number of rows that an endless stream amounts to."""
    return math.inf if rule.decay == 1 else 1 / (1 - rule.decay)


def stats_after_fit(fit: State, rule: OnlineRule) -> Array:
    """Return the running statistics of each output as if the fit's rows had been streamed."""
    stats = np.zeros((len(fit["loss"]), N_STATS))
    stats[:, [ROWS, MEMORY, WEIGHT]] = fit["n_rows"], fit["n_rows"], fit["weight"]
    stats[:, LOSS], stats[:, SQUARED_SLOPE] = fit["loss"], fit["squared_slope"]
    stats[:, CURVATURE] = fit["curvature"]
    if rule.kinked:
        np.divide(fit["squared_slope"], fit["loss"], stats[:, CURVATURE], where=fit["loss"] > 0)
    return stats


def fitted_columns(fit: State) -> Array:
    return np.arange(fit["mean"].shape[1]) if fit["columns"] is None else fit["columns"]


def first_weighted_row(block: Block) -> int:
    return int(np.argmax(block.weights > 0)) if len(block.weights) else 0


def brief_spans(order: Array, row_cost: float) -> Iterator[Array]:
    """Cut an order into kernel calls of a few milliseconds, so that Ctrl-C is seen."""
    step = rows_per_call(0, row_cost)
    return (order[start : start + step] for start in range(0, len(order), step))

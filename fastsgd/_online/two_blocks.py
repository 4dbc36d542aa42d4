"""A frame with many levels: a method that sees correlations for its numbers, FTRL for the rest.

They take turns on each span of rows, with the other's margins as offsets: backfitting
(Buja, Hastie and Tibshirani, 1989).
"""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import scipy.sparse as sp

from fastsgd._design.blocks import Block
from fastsgd._jit.compilation import Array
from fastsgd._jit.loss_calls import CompiledLoss
from fastsgd._jit.matrices import Matrix
from fastsgd._objective.penalty import Penalty
from fastsgd._online.method import NO_OFFSETS, Method, State, fitted_columns
from fastsgd._online.newton.learner import OnlineNewton
from fastsgd._online.terms import MEMORY, N_STATS, RESIDUAL, ROWS, WEIGHT, OnlineRule

# A span is this share of the rows remembered, so that offsets are never far out of date.
_SPAN_SHARE, _LEAST_SPAN = 1 / 8, 16


@dataclass(eq=False)
class TwoBlocks(Method):
    """For the numbers, row t counts t times: the first ones met levels that were still unknown."""

    name = "online_two_blocks"

    columns: Array  # of the numbers
    numbers: Method
    levels: Method  # as wide as X, with nothing in the numbers' columns
    _changed: list[Method] = field(default_factory=list, init=False)  # in place, by the last call

    @classmethod
    def of(
        cls,
        kinds: tuple[type[Method], type[Method]],
        rule: OnlineRule,
        penalty: Penalty,
        block: Block,
        stats: Array,
        fit: State | None,
    ) -> Self:
        columns = np.array(block.number_columns)
        numbers, levels = (replace(block, X=X) for X in _split(block.X, columns))
        of_numbers, of_levels, own_stats = fit, fit, stats.copy()
        if fit is not None:
            is_number = np.isin(fitted_columns(fit), columns)
            of_numbers, of_levels = _some_columns(fit, is_number), _some_columns(fit, ~is_number)
            of_numbers["columns"] = np.searchsorted(columns, of_numbers["columns"])
            own_stats[:, WEIGHT] = of_numbers["weight"] = fit["weight"] * fit["n_rows"]
        return cls(
            rule,
            penalty,
            columns,
            kinds[0].started(rule, penalty, numbers, own_stats, of_numbers),
            kinds[1].started(rule, penalty, levels, stats, of_levels),
        )

    @classmethod
    def beside(cls, levels: Method, block: Block) -> Self:
        """Take on the first numbers of a frame that had none."""
        columns, stats = new_numbers(block, levels.width), np.zeros((levels.n_outputs, N_STATS))
        stats[:, RESIDUAL] = levels.stats[:, RESIDUAL]
        dense = replace(block, X=_split(block.X, columns)[0])
        numbers = OnlineNewton.started(levels.rule, levels.penalty, dense, stats, None)
        return cls(levels.rule, levels.penalty, columns, numbers, levels)

    @property
    def stats(self) -> Array:
        return self.levels.stats

    @property
    def n_outputs(self) -> int:
        return self.levels.n_outputs

    @property
    def width(self) -> int:
        return self.levels.width

    def learn(
        self, block: Block, order: Array, loss: CompiledLoss, offsets: Array = NO_OFFSETS
    ) -> tuple[Self, float]:
        numbers, levels, loss_sum, self._changed = self.numbers, self.levels, 0.0, []
        columns = np.union1d(self.columns, new_numbers(block, self.width))
        while len(order):
            n_rows, memory = levels.stats[0, [ROWS, MEMORY]]
            rows, order = np.split(order, [max(int(_SPAN_SHARE * memory), _LEAST_SPAN)])
            span, steps = block.subset(rows), np.arange(len(rows))
            dense, sparse = _split(span.X, columns)
            weights = (n_rows + 1 + steps) * (span.weights if len(span.weights) else 1.0)
            offsets = levels.products(sparse) + levels.intercept()
            numbers, _ = numbers.learn(
                replace(span, X=dense, weights=weights), steps, loss, offsets
            )
            offsets = numbers.products(dense) + numbers.intercept()
            self._changed.append(levels)
            levels, span_loss = levels.learn(replace(span, X=sparse), steps, loss, offsets)
            loss_sum += span_loss
        return replace(self, columns=columns, numbers=numbers, levels=levels), loss_sum

    def undo(self) -> None:
        while self._changed:
            self._changed.pop().undo()

    def placed(self, coef: Matrix, intercept: Array) -> Self:
        dense, sparse = _split(coef, self.columns)
        numbers = self.numbers.placed(sp.csr_array(dense), intercept)
        return replace(self, numbers=numbers, levels=self.levels.placed(sparse, 0 * intercept))

    def discounted(self, rule: OnlineRule, penalty: Penalty, share: float) -> Self:
        parts = (part.discounted(rule, penalty, share) for part in (self.numbers, self.levels))
        return type(self)(rule, penalty, self.columns, *parts)

    def coef(self) -> Array:
        return self._joined(self.numbers.coef(), self.levels.coef())

    def intercept(self) -> Array:
        return self.numbers.intercept() + self.levels.intercept()

    def products(self, X: Matrix) -> Array:
        dense, sparse = _split(X, self.columns)
        return self.numbers.products(dense) + self.levels.products(sparse)

    def chosen_penalty(self) -> Penalty:
        numbers, levels = self.numbers.chosen_penalty(), self.levels.chosen_penalty()
        return Penalty(self._joined(numbers.l1, levels.l1), self._joined(numbers.l2, levels.l2))

    def penalty_value(self) -> float:
        return self.numbers.penalty_value() + self.levels.penalty_value()

    def _joined(self, of_numbers: Any, of_levels: Any) -> Array:
        joined = of_levels + np.zeros((self.n_outputs, self.width))
        joined[:, self.columns] = of_numbers
        return joined


def new_numbers(block: Block, width: int) -> Array:
    """Return the columns of numbers that a frame has gained since it had this width."""
    columns = np.arange(0) if block.number_columns is None else block.number_columns
    return columns[columns >= width]


def _split(X: Matrix, columns: Array) -> tuple[Array, Matrix]:
    """Return some columns as an array, and X without their entries. It never costs the width."""
    X = sp.csr_array(X)
    places = np.minimum(np.searchsorted(columns, X.indices), len(columns) - 1)
    is_number = columns[places] == X.indices
    ends = np.append(0, np.cumsum(is_number))[X.indptr]
    dense = sp.csr_array((X.data[is_number], places[is_number], ends), (X.shape[0], len(columns)))
    sparse = X.data[~is_number], X.indices[~is_number], X.indptr - ends
    return dense.toarray(), sp.csr_array(sparse, X.shape)


def _some_columns(fit: State, kept: Array) -> State:
    part = fit | {key: fit[key][:, kept] for key in fit.keys() & {"mean", "variance", "l1", "l2"}}
    if "covariance" in fit:
        part["covariance"] = fit["covariance"][:, kept][:, :, kept]
    return part | {"columns": fitted_columns(fit)[kept]}

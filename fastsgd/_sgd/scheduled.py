"""Textbook SGD over the blocks of a source: the caller's rates, on X as given."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import scipy.sparse as sp

from fastsgd._design.blocks import Block
from fastsgd._jit.compilation import Array
from fastsgd._jit.matrices import as_contiguous, as_rows
from fastsgd._objective.penalty import Problem
from fastsgd._sgd.epochs import Epoch, Span, run_epoch
from fastsgd._sgd.merging import threads_that_pay
from fastsgd._sgd.optimizers import LAST_STEP
from fastsgd._sgd.shuffle import Shuffle
from fastsgd._sgd.slopes import Data, PassiveAggressive, RowLoss, Softmax
from fastsgd._sgd.state import N_AVERAGED, NO_AVERAGE, State, arrays_of, merge_states
from fastsgd.losses import Loss
from fastsgd.schedules import Schedule


class ScheduledOptions(NamedTuple):
    tol: float | None
    patience: int
    schedule: Schedule
    adaptive: bool
    batch_size: int | None  # None for all rows
    optimizer: int
    momentum: float
    passive_aggressive: int  # 1 or 2 for PA-I or PA-II, else 0
    average_after: int  # rows; zero for no averaging
    shuffle: bool
    seed: int

    def blank_state(self, problem: Problem, shape: tuple[int, ...], n_rows: int) -> State:
        size = self.batch_size or n_rows
        first = (self.average_after - 1) // size if self.average_after else NO_AVERAGE
        return State._blank(shape, self.optimizer, self.momentum, first, problem.penalty.has_l1)

    def row_loss(self, loss: Loss, n_outputs: int) -> RowLoss:
        if self.passive_aggressive:
            return PassiveAggressive(loss.compiled, self.passive_aggressive)
        return row_loss(loss, n_outputs)

    def epoch(self, problem: Problem, data: Data, n_outputs: int, *visit: Any) -> Epoch:
        """``visit`` is the rows, their number, and the rates."""
        loss = self.row_loss(problem.loss, n_outputs)
        (rows, n_rows, rates), penalty = visit, problem.penalty
        given = self.batch_size or n_rows, penalty.l1, penalty.l2, problem.fit_intercept
        return Epoch(data, loss, rows, n_rows, rates, *given)


def row_loss(loss: Loss, n_outputs: int) -> RowLoss:
    """Return a loss as the loop takes it. A multinomial of one margin is the log loss."""
    return Softmax(n_outputs) if loss.is_multiclass and n_outputs > 1 else loss.compiled


def data_of(block: Block, weight_scale: float = 1.0) -> Data:
    y = block.y if isinstance(block.y, np.ndarray) else (block.y.indices, block.y.indptr)
    return as_rows(block.X), y, block.weights, weight_scale


@dataclass(slots=True)
class Descent:
    """The last iterate of each output, and its state."""

    coef: Array
    intercept: Array
    state: State
    seen: Any = 0.0  # the sums that `run_epoch` returns, over the blocks of a pass

    def copy(self) -> "Descent":
        return Descent(self.coef.copy(), self.intercept.copy(), self.state.copy(), self.seen)

    def of_outputs(self, outputs: list[int]) -> "Descent":
        arrays: Any = {
            name: np.asarray(array[outputs], order="F" if name == "moments" else "C")
            for name, array in arrays_of(self.state).items()
        }
        return Descent(self.coef[outputs], self.intercept[outputs], self.state._replace(**arrays))

    def set_outputs(self, outputs: list[int], part: Self) -> None:
        self.coef[outputs], self.intercept[outputs] = part.coef, part.intercept
        for name, array in arrays_of(self.state).items():
            array[outputs] = getattr(part.state, name)

    def merged_with(self, branches: Sequence[Self], shares: Sequence[float]) -> "Descent":
        """Average descents that each started from here on rows of their own (local SGD)."""
        state, factors = self.state.copy(), np.divide(shares, sum(shares))
        merge_states(state, [branch.state for branch in branches], shares)
        coef, intercept = (
            sum(f * getattr(branch, name) for f, branch in zip(factors, branches, strict=True))
            for name in ("coef", "intercept")
        )
        return Descent(coef, intercept, state, sum(branch.seen for branch in branches))  # type: ignore[arg-type]

    def model(self, has_l1: bool) -> tuple[Array, Array]:
        """Return the coefficients and intercepts to predict with: the average, once it begins."""
        if self.state.total is None:
            return self.coef, self.intercept
        last, counts = np.column_stack([self.coef, self.intercept]), self.state.counts
        mean = self.state.total / np.maximum(counts[:, [N_AVERAGED]], 1)
        # An average is never exactly zero, so under L1 it keeps the zeros of the last iterate.
        mean = np.where((counts[:, [N_AVERAGED]] == 0) | (has_l1 & (last == 0)), last, mean)
        return mean[:, :-1].copy(), mean[:, -1].copy()


def with_outputs(block: Block, outputs: list[int], n_outputs: int) -> Block:
    """Return the block with the targets of some outputs only."""
    if sp.issparse(block.y):
        y = block.y[:, outputs] if len(outputs) > 1 else block.y.signs(outputs[0])
    elif block.y.ndim == 2:
        y = as_contiguous(block.y[:, outputs if len(outputs) > 1 else outputs[0]], np.float64)
    elif len(outputs) == 1:
        y = np.where(block.y == outputs[0], 1.0, -1.0)
    else:
        numbers = np.full(n_outputs, -1)
        numbers[outputs] = range(len(outputs))
        y = numbers[block.y]
    return replace(block, y=y)


def descend_block(
    block: Block,
    descent: Descent,
    in_place: bool,
    problem: Problem,
    options: ScheduledOptions,
    weight_scale: float,
    rates: Span,
    n_epochs: int,
) -> Descent:
    """Make an epoch on one block. If it diverges, ``seen`` becomes NaN."""
    descent, (n_rows, n_features) = descent if in_place else descent.copy(), block.X.shape
    rows: Any = np.arange
    if options.shuffle and (options.batch_size or n_rows) < n_rows:
        rows = Shuffle(n_rows, n_features, block.generator(options.seed, n_epochs)).rows
    coef, data = descent.coef, data_of(block, weight_scale)
    epoch = options.epoch(problem, data, len(coef), rows, n_rows, rates)
    n_threads = threads_that_pay(epoch.cost(len(coef)), coef.size, block.n_threads)
    seen = run_epoch(epoch, coef, descent.intercept, descent.state, n_threads)
    if (moments := descent.state.moments) is not None:  # Any output may be the next pass's first.
        moments[1:, LAST_STEP] = moments[0, LAST_STEP]
    descent.seen = descent.seen + (np.full(1 + len(coef), np.nan) if seen is None else seen)
    return descent

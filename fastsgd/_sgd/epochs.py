"""A whole epoch of `descend`, cut into slices for Ctrl-C and for threads."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fastsgd._jit.compilation import Array
from fastsgd._jit.matrices import NO_VALUES
from fastsgd._jit.threads import map_in_threads, rows_per_call
from fastsgd._sgd.descent import SCALE, descend
from fastsgd._sgd.merging import (
    Copies,
    fewest_merges,
    merges_that_pay,
    momentum_for,
    shortest_slice,
)
from fastsgd._sgd.optimizers import SGD
from fastsgd._sgd.slopes import Data, RowLoss
from fastsgd._sgd.state import NO_AVERAGE, State, merge_states
from fastsgd._sgd.workspace import (
    ALL_COLUMNS,
    Workspace,
    moving_columns,
    open_workspace,
    packed_sizes,
    save_model,
    save_state,
)

Span: TypeAlias = Callable[[int, int], Array]  # (start, stop) to the rows or rates between them

_SCATTERED_COST = 4  # An entry of CSR takes about as long as this many dense ones.


class Epoch(NamedTuple):
    """The rows to visit, and what to minimise on them."""

    data: Data
    loss: RowLoss
    rows: Span
    n_rows: int
    rates: Span  # by the step
    batch_size: int = 1
    l1: float = 0.0
    l2: float = 0.0
    fit_intercept: bool = True

    def row_entries(self) -> float:
        X = self.data[0]
        return X.shape[1] if isinstance(X, np.ndarray) else len(X[0]) / (len(X[2]) - 1)

    def cost(self, n_outputs: int) -> float:
        """Return the work of the epoch, in dense entries."""
        each = 1 if isinstance(self.data[0], np.ndarray) else _SCATTERED_COST
        return self.n_rows * self.row_entries() * n_outputs * each


def span_of(values: Array) -> Span:
    return lambda start, stop: values[start:stop]


def no_state(n_outputs: int) -> State:
    """Return the state of plain SGD that starts afresh, and keeps only the count of its steps."""
    return State._make((SGD, 0.0, NO_AVERAGE, (), np.zeros((n_outputs, 2), int), None, None, None))


def run_epoch(
    epoch: Epoch,
    coef: Array,
    intercept: Array,
    state: State,
    n_threads: int = 1,
    merge: str = "momentum",
) -> Array | None:
    """Update ``coef``, of shape (n_outputs, n_features), ``intercept`` and ``state`` in place.

    Return the sum of the sample weights, then that of the losses seen for each output.
    If these or the model are not finite, return None and change nothing.
    """
    n_updates = -(-epoch.n_rows // epoch.batch_size)
    if n_threads > 1:
        plan = _plan(epoch, coef, state, n_updates, n_threads, merge)
        if plan is not None:
            return _run_threads(epoch, coef[:, None], intercept, state, plan, merge)
    coef, sparse = coef[:, None], not isinstance(epoch.data[0], np.ndarray)
    work, columns = _run_slices(epoch, coef, intercept, state, n_updates)
    if not save_model(work, coef, intercept, sparse, columns):
        return None
    save_state(work, state, sparse, columns)
    return work.gradient.seen


def summed_losses(data: Data, loss: RowLoss, rows: Array, coef: Array, intercept: Array) -> Array:
    """Return each output's weighted loss on some rows. At a rate of zero, an epoch only reads."""
    epoch = Epoch(data, loss, span_of(rows), len(rows), lambda *_: np.zeros(1))
    work, _ = _run_slices(epoch, coef[:, None], intercept, no_state(len(coef)), len(rows))
    return work.gradient.seen[1:]


def _run_slices(
    epoch: Epoch, coef: Array, intercept: Array, state: State, n_updates: int
) -> tuple[Workspace, Array]:
    """Descend on one thread. Return the workspace, and the columns that it holds."""
    X, first, columns = epoch.data[0], state.steps, ALL_COLUMNS
    longest = 1 if n_updates <= 1 else _longest_slice(epoch, coef, state)
    if n_updates <= longest and not isinstance(X, np.ndarray):
        order = epoch.rows(0, epoch.n_rows)
        columns = moving_columns(X, order, coef.shape[2], state, epoch.l1, epoch.l2)
    work = _open(epoch, coef, intercept, state, min(longest, n_updates), columns, NO_VALUES)
    for start in range(0, n_updates, longest):
        if not math.isfinite(work.gradient.seen.item(1)):
            break
        _descend(epoch, work, state, start, min(start + longest, n_updates), first + start)
    return work, columns


def _longest_slice(epoch: Epoch, coef: Array, state: State) -> int:
    """Return a number of updates that is brief, yet outweighs a pass over the model and state."""
    width = coef.size if state.moments is None else coef.size + state.moments.size
    return max(rows_per_call(width, epoch.row_entries() * len(coef)) // epoch.batch_size, 1)


def _open(
    epoch: Epoch, coef: Array, intercept: Array, state: State, n_steps: int, *arrays: Array
) -> Workspace:
    size = min(epoch.batch_size, epoch.n_rows)  # It sets the room for slopes.
    kernel = len(coef) if len(coef) > 1 else None, size if size > 1 else None, epoch.l1 or None
    return open_workspace(epoch.data[0], coef, intercept, state, *kernel, n_steps, *arrays)


def _descend(epoch: Epoch, work: Workspace, state: State, start: int, stop: int, step: int) -> None:
    """Visit the batches from ``start`` to ``stop``, the first of them at ``step``."""
    data, loss, rows, n_rows, rates, size, l1, l2, fit_intercept = epoch
    visit = rows(start * size, min(stop * size, n_rows)), rates(step, step + stop - start)
    descend(data, *visit, loss, l1, l2, fit_intercept, state.average_from - step, *work)


def _plan(
    epoch: Epoch, coef: Array, state: State, n_updates: int, n_threads: int, merge: str
) -> Array | None:
    """Return the start, stop and step of `_descend` for each merge and thread; None for one thread.

    Each thread works through its own part of the order. Neighbouring slices can be much alike,
    and then the curvature swings from merge to merge, which momentum amplifies without bound.
    """
    has_momentum = merge == "momentum"
    unit = shortest_slice(state) if has_momentum else 1
    n_units, n_merges = n_updates // unit, 1
    while n_threads > 1 and n_threads * (fewest_merges(n_threads) if has_momentum else 1) > n_units:
        n_threads -= 1
    if n_threads == 1:
        return None
    if has_momentum:
        n_merges = merges_that_pay(epoch.cost(len(coef)), coef.size, n_threads)
    n_brief = -(-n_updates // (_longest_slice(epoch, coef, state) * n_threads))
    n_merges = min(max(n_merges, n_brief), n_units // n_threads)
    cuts = np.arange(n_merges * n_threads + 1) * n_units // (n_merges * n_threads) * unit
    cuts[-1] = n_updates
    starts, stops = (ends.reshape(n_threads, n_merges).T for ends in (cuts[:-1], cuts[1:]))
    n_before = (stops - starts).cumsum().reshape(starts.shape) - (stops - starts)
    return np.stack([starts, stops, state.steps + n_before], axis=-1)


@np.errstate(all="ignore")
def _run_threads(
    epoch: Epoch, coef: Array, intercept: Array, state: State, plan: Array, merge: str
) -> Array | None:
    """Threads share nothing between merges, so the result is repeatable."""
    (n_merges, n_threads, _), (n_outputs, _, n_features) = plan.shape, coef.shape
    sparse, lengths = not isinstance(epoch.data[0], np.ndarray), plan[..., 1] - plan[..., 0]
    size, length = packed_sizes(n_outputs, n_features, sparse)
    momentum = momentum_for(n_threads, n_merges) if merge == "momentum" else 0.0
    copies, longest = Copies(n_threads, length, momentum, sparse), int(lengths.max())
    state = state if epoch.l1 else state._replace(paid=None)
    works: list[Any] = [None] * n_threads

    def run_slice(slices: list[list[int]], thread: int) -> float:
        if works[thread] is None:
            room = longest, ALL_COLUMNS, copies.values[thread]
            works[thread] = _open(epoch, coef, intercept, state, *room)
            copies.note_start(thread)
        work = works[thread]
        _descend(epoch, work, state, *slices[thread])
        scale, work.tally[SCALE] = work.tally[SCALE], 1.0  # The merge folds it into the weights.
        return scale

    for number, slices in enumerate(plan.tolist(), 1):
        scales = np.array(map_in_threads(partial(run_slice, slices), range(n_threads)))
        copies.merge(size, n_outputs, scales, lengths[number - 1], number == n_merges)

    seen = works[0].gradient.seen
    for work in works[1:]:
        seen += work.gradient.seen
    if not save_model(works[0], coef, intercept, sparse, ALL_COLUMNS):
        return None
    branches = [state.copy() for _ in works]
    for work, branch in zip(works, branches, strict=True):
        save_state(work, branch, sparse, ALL_COLUMNS)
    merge_states(state, branches, lengths.sum(axis=0).tolist())
    return seen

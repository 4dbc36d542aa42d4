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
    Wave,
    fewest_merges,
    merges_that_pay,
    momentum_for,
    plan_waves,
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

# From (start, stop) to the rows or rates between them. Rates take a stride too.
Span: TypeAlias = Callable[..., Array]

_SCATTERED_COST = 4  # An entry of CSR takes about as long as this many dense ones.
_RATE_SAMPLES = 2048  # of an epoch's rates, which place the merges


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

    @property
    def n_updates(self) -> int:
        return -(-self.n_rows // self.batch_size)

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
    if n_threads > 1 and (waves := _plan(epoch, coef, intercept, state, n_threads, merge)):
        return _run_threads(epoch, coef, intercept, state, waves)
    sparse = not isinstance(epoch.data[0], np.ndarray)
    work, columns = _run_slices(epoch, coef, intercept, state)
    if not save_model(work, coef, intercept, sparse, columns):
        return None
    save_state(work, state, sparse, columns)
    return work.gradient.seen


def summed_losses(data: Data, loss: RowLoss, rows: Array, coef: Array, intercept: Array) -> Array:
    """Return each output's weighted loss on some rows. At a rate of zero, an epoch only reads."""
    epoch = Epoch(data, loss, span_of(rows), len(rows), lambda *_: np.zeros(1))
    work, _ = _run_slices(epoch, coef, intercept, no_state(len(coef)))
    return work.gradient.seen[1:]


def _run_slices(
    epoch: Epoch, coef: Array, intercept: Array, state: State
) -> tuple[Workspace, Array]:
    """Descend on one thread. Return the workspace, and the columns that it holds."""
    X, first, n_updates, columns = epoch.data[0], state.steps, epoch.n_updates, ALL_COLUMNS
    longest = 1 if n_updates <= 1 else _longest_slice(epoch, coef, state)
    if n_updates <= longest and not isinstance(X, np.ndarray):
        order = epoch.rows(0, epoch.n_rows)
        columns = moving_columns(X, order, coef.shape[1], state, epoch.l1, epoch.l2)
    work = _open(epoch, coef, intercept, state, min(longest, n_updates), columns, NO_VALUES)
    for start in range(0, n_updates, longest):
        if not math.isfinite(work.gradient.seen.item(1)):
            break
        stop = min(start + longest, n_updates)
        rates = epoch.rates(first + start, first + stop)
        _descend(epoch, work, start, stop, rates, state.average_from - first - start)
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


def _descend(
    epoch: Epoch, work: Workspace, start: int, stop: int, rates: Array, average_from: int
) -> None:
    """Visit the batches from ``start`` to ``stop``."""
    data, loss, rows, n_rows, _, size, l1, l2, fit_intercept = epoch
    order = rows(start * size, min(stop * size, n_rows))
    descend(data, order, rates, loss, l1, l2, fit_intercept, average_from, *work)


def _plan(
    epoch: Epoch, coef: Array, intercept: Array, state: State, n_threads: int, merge: str
) -> list[Wave]:
    """Return no waves if the updates are too few for more than one thread."""
    has_momentum, n_updates = merge == "momentum", epoch.n_updates
    unit = shortest_slice(state) if has_momentum else 1
    n_units, n_merges = n_updates // unit, 1
    while n_threads > 1 and n_threads * (fewest_merges(n_threads) if has_momentum else 1) > n_units:
        n_threads -= 1
    if n_threads == 1:
        return []
    rates = epoch.rates(state.steps, state.steps + n_updates, n_updates // _RATE_SAMPLES + 1)
    if has_momentum:
        # The move from zero is the longest, and a rate that falls fast cannot take one back.
        must_be_exact = rates.max() > 2 * rates.min() or not (intercept.any() or coef.any())
        n_merges = merges_that_pay(epoch.cost(len(coef)), coef.size, n_threads, must_be_exact)
    n_brief = -(-n_updates // (_longest_slice(epoch, coef, state) * n_threads))
    n_merges = min(max(n_merges, n_brief), n_units // n_threads)
    momentum = momentum_for(n_threads, n_merges) if has_momentum else 0.0
    return plan_waves(
        n_updates, unit, n_threads, n_merges, momentum, rates if has_momentum else np.ones(1)
    )


@np.errstate(all="ignore")
def _run_threads(
    epoch: Epoch, coef: Array, intercept: Array, state: State, waves: list[Wave]
) -> Array | None:
    """Threads share nothing between merges, so the result is repeatable."""
    (n_outputs, n_features), lengths = coef.shape, np.array([wave.lengths for wave in waves])
    sparse, n_threads = not isinstance(epoch.data[0], np.ndarray), lengths.shape[1]
    size, length = packed_sizes(n_outputs, n_features, sparse)
    copies = Copies(n_threads, length, sparse)
    state = state if epoch.l1 else state._replace(paid=None)
    works: list[Any] = [None] * n_threads

    def run_slice(wave: Wave, thread: int) -> float:
        if works[thread] is None:
            room = int(lengths.max()), ALL_COLUMNS, copies.values[thread]
            works[thread] = _open(epoch, coef, intercept, state, *room)
            copies.note_start(thread)
        work, (start, count, n_earlier) = works[thread], (part.item(thread) for part in wave[:3])
        # The threads take the rates of a wave in turn, as they run at the same time.
        first = state.steps + wave.n_earlier.item(0) + thread
        rates = epoch.rates(first, first + count * n_threads, n_threads)
        rates = np.pad(rates, (0, count - len(rates)), "edge") if 1 < len(rates) < count else rates
        average_from = state.average_from - state.steps - n_earlier
        _descend(epoch, work, start, start + count, np.ascontiguousarray(rates), average_from)
        scale, work.tally[SCALE] = work.tally[SCALE], 1.0  # The merge folds it into the weights.
        return scale

    for wave in waves:
        scales = map_in_threads(partial(run_slice, wave), range(n_threads))
        copies.merge(wave, size, n_outputs, np.array(scales))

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

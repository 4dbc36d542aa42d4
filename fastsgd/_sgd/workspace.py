"""The copy of a model and its `State` that `descend` works on, for Python and ``@njit`` alike.

Nothing is written back until the descent has ended finite, so an error changes nothing.
A short descent on wide CSR copies only the columns of its rows, where no others can move.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.extending import overload, register_jitable

from fastsgd._jit.compilation import Array, Kernel, Output
from fastsgd._jit.lanes import WIDTH
from fastsgd._jit.quads import QUAD
from fastsgd._jit.rows import Rows, list_columns
from fastsgd._sgd.averaging import Average
from fastsgd._sgd.coasting import MAP_SIZE, Coasting
from fastsgd._sgd.descent import SCALE, STEPS_AVERAGED, STEPS_MADE
from fastsgd._sgd.gradients import Factored, Gradient, OneRow, Summed
from fastsgd._sgd.layouts import (
    ByColumn,
    ByOutput,
    Model,
    OneOutput,
    copy_moments,
    is_finite,
    pack,
    unpack,
)
from fastsgd._sgd.optimizers import ADAGRAD, N_MOMENTS, SGD, Moments
from fastsgd._sgd.products import BLOCK_ROWS, GROUP
from fastsgd._sgd.state import N_AVERAGED, NO_AVERAGE, STEPS, State
from fastsgd._sgd.truncation import LEDGER_WIDTH, Lasso

ALL_COLUMNS = np.empty(0, np.int64)
# Reaching a listed column costs about as much as streaming through this many.
_LISTING_COST = 8
_HUGE_PAGE = 1 << 18  # float64 values in two megabytes


class Workspace(NamedTuple):
    """The last arguments of `descend`."""

    tally: Array
    model: Model
    gradient: Gradient
    lasso: Lasso | None
    moments: Moments | None
    coasting: Coasting | None
    average: Average | None


def by_types(select: Callable[..., Callable[..., Any]]) -> Any:
    """Return the function that ``select`` picks for the arguments, or in Numba for their types."""

    def function(*arguments: Any) -> Any:
        return select(*arguments)(*arguments)

    overload(function, strict=False)(lambda *arguments: select(*arguments))
    return function


def is_none(value: Any) -> bool:
    return value is None or type(value) is types.NoneType


def is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or isinstance(value, types.Array)  # noqa: SIM101  (quicker)


def _unless_none(function: Callable[..., Any]) -> Any:
    """Make it return None if its first argument is."""
    return by_types(lambda *arguments: _nothing if is_none(arguments[0]) else function)


def _nothing(*arguments: Any) -> None:
    return None


@by_types
def is_csr(X: Any) -> Any:
    return (lambda X: False) if is_array(X) else (lambda X: True)


@register_jitable
def _padded(count: int) -> int:
    return -(-count // WIDTH) * WIDTH


@register_jitable
def packed_sizes(n_outputs: int, n_features: int, sparse: bool) -> tuple[int, int]:
    """Return where the intercepts begin, and a length with a whole lane after each weight."""
    size = n_outputs * (n_features if sparse else _padded(n_features))
    return size, _padded(size + n_outputs + WIDTH)


@register_jitable
def room(count: int, is_zero: bool) -> Array:
    """Return a vector with cache lines of its own. Unless ``is_zero``, only its use takes time.

    A long one fills whole huge pages, as small ones at its ends would cost a fault each.
    """
    unit = _HUGE_PAGE if count >= 2 * _HUGE_PAGE and not is_zero else WIDTH
    memory = np.zeros(count + 2 * unit) if is_zero else np.empty(count + 2 * unit)
    start = -(np.int64(memory.ctypes.data) // 8) % unit
    return memory[start : start + count]


@register_jitable
def _packed(array: Array, length: int, n_features: int, sparse: bool, columns: Array) -> Array:
    vector = room(length, not sparse)  # Dense rows also read the padding.
    pack(array, vector, n_features, sparse, columns)
    return vector


@by_types
def _model(X: Any, several: Any, values: Any, size: Any) -> Any:
    if is_none(several):
        return lambda X, several, values, size: OneOutput(values, size)
    if is_array(X):
        return lambda X, several, values, size: ByOutput(values, size, several, size // several)
    return lambda X, several, values, size: ByColumn(values, size, several)


def _one_row(X: Rows, batch_size: None, n_slopes: int, seen: Array, length: int) -> OneRow:
    return OneRow(room(n_slopes, True).reshape(1, -1), seen)


def _summed(X: Rows, batch_size: int, n_slopes: int, seen: Array, length: int) -> Summed:
    slopes = np.zeros((BLOCK_ROWS, n_slopes + GROUP) if n_slopes > 1 else (QUAD, 1))
    halves = room((length + slopes.size) // 2 if n_slopes > 1 else 0, False).view(np.float32)
    singles = halves[:length], halves[length:]
    return Summed(slopes, seen, batch_size, room(length, False), singles)


def _factored(X: Rows, batch_size: int, n_slopes: int, seen: Array, length: int) -> Factored:
    return Factored(np.empty((batch_size, n_slopes)), seen, batch_size)


@by_types
def _gradient(X: Any, batch_size: Any, n_slopes: Any, seen: Any, length: Any) -> Any:
    return _one_row if is_none(batch_size) else _summed if is_array(X) else _factored


@by_types
def _lasso(l1: Any, X: Any, moments: Any, *_: Any) -> Any:
    def lasso(l1: float, X: Rows, moments: Any, paid: Array, stride: int, n_steps: int) -> Lasso:
        ledger = np.empty((n_steps + 1, LEDGER_WIDTH))
        return Lasso(paid, ledger, np.empty(stride, np.int64), np.empty(stride, np.int64))

    return _nothing if is_none(l1) or (is_array(X) and not is_none(moments)) else lasso


@by_types
def _coasting(l1: Any, X: Any, moments: Any, *_: Any) -> Any:
    def coasting(l1: None, X: Rows, moments: Moments, size: int) -> Coasting:
        # A new era takes a step for each earlier one, and a full table two for each weight.
        n_eras = int(2 * math.sqrt(size)) + 3 if moments.optimizer < ADAGRAD else 0
        return Coasting(np.empty((n_eras, MAP_SIZE)))

    return coasting if is_none(l1) and not (is_array(X) or is_none(moments)) else _nothing


@_unless_none
def _moments(array: Array, start: State, shape: tuple[int, int, bool, Array]) -> Moments:
    length, _, sparse, columns = shape
    values = room(N_MOMENTS * length, not sparse)
    copy_moments(array.T.reshape(-1), array.shape, values, sparse, columns, True)
    scratch = np.empty(length if sparse else 0), room(len(array), False)
    return Moments(values, *scratch, start.optimizer_number, start.momentum)


@_unless_none
def _save_moments(array: Array, moments: Moments, sparse: bool, columns: Array) -> None:
    copy_moments(array.T.reshape(-1), array.shape, moments.values, sparse, columns, False)


@_unless_none
def _average(total: Array, shape: tuple[int, int, bool, Array]) -> Average:
    return Average(_packed(total, *shape), room(1, True))


@by_types
def _paid(l1: Any, paid: Any, shape: Any) -> Any:
    if is_none(l1):
        return _nothing
    if is_none(paid):
        return lambda l1, paid, shape: np.zeros(shape[0])
    return lambda l1, paid, shape: _packed(paid, *shape)


@register_jitable
def open_workspace(
    X: Rows,
    coef: Array,
    intercept: Array,
    start: State,
    several: int | None,
    batch_size: int | None,
    l1: float | None,
    n_steps: int,
    columns: Array,
    values: Array,
) -> Workspace:
    """Copy ``coef``, of shape (n_outputs, n_features), for calls of up to ``n_steps`` steps.

    None picks the simpler kernel: for one output, for batches of one row, and without L1.
    The model goes into ``values``, unless that is empty.
    """
    (n_outputs, n_features), sparse = coef.shape, is_csr(X)
    size, length = packed_sizes(n_outputs, n_features, sparse)
    shape = length, n_features, sparse, columns
    vector = values if len(values) else room(length, not sparse)
    pack(coef, vector, n_features, sparse, columns)
    for k in range(n_outputs):
        vector[size + k] = intercept[k]
    counters = room(WIDTH + 1 + n_outputs, True)
    counters[SCALE], counters[STEPS_MADE] = 1.0, start.counts[0, STEPS]
    n_slopes = 1 if several is None else _padded(n_outputs)
    moments = _moments(start.moments, start, shape)
    return Workspace(
        counters,
        _model(X, several, vector, size),
        _gradient(X, batch_size, n_slopes, counters[WIDTH:], length),
        _lasso(l1, X, moments, _paid(l1, start.paid, shape), size // n_outputs, n_steps),
        moments,
        _coasting(l1, X, moments, size),
        _average(start.total, shape),
    )


@Kernel
def note_columns(X: Rows, rows: Array, columns: Output) -> int:
    return list_columns(X, rows, columns)


@register_jitable
def moving_columns(
    X: Rows, order: Array, n_features: int, start: State, l1: float, l2: float
) -> Array:
    """Return the only columns that a descent can change, perhaps with repeats, if they are few."""
    is_lazy = start.optimizer_number >= ADAGRAD or (start.optimizer_number == SGD and l2 == 0)
    most = n_features // _LISTING_COST
    if is_lazy and l1 == 0 and start.average_from == NO_AVERAGE and len(order) < most:
        columns = np.empty(most, np.int64)
        count = note_columns(X, order, columns)
        return columns[: count if count < most else 0]
    return np.empty(0, np.int64)


@register_jitable
def save_model(
    work: Workspace, coef: Array, intercept: Array, sparse: bool, columns: Array
) -> bool:
    """Write the model back if it and the loss are finite, and return whether they are."""
    values, size, n_outputs = work.model.values, work.model.size, len(coef)
    if not is_finite(work.gradient.seen, values, size, n_outputs, columns):
        return False
    unpack(coef, values, coef.shape[1], sparse, columns, work.tally[SCALE])
    for k in range(n_outputs):
        intercept[k] = values[size + k]
    return True


@by_types
def _unpack_first(array: Any, part: Any, sparse: Any, columns: Any) -> Any:
    def write(array: Array, part: Any, sparse: bool, columns: Array) -> None:
        unpack(array, part[0], array.shape[1] - 1, sparse, columns, 1.0)

    return _nothing if is_none(array) or is_none(part) else write


@register_jitable
def save_state(work: Workspace, end: State, sparse: bool, columns: Array) -> None:
    _unpack_first(end.paid, work.lasso, sparse, columns)
    _save_moments(end.moments, work.moments, sparse, columns)
    _unpack_first(end.total, work.average, sparse, columns)
    for k in range(len(end.counts)):
        end.counts[k, STEPS] = work.tally[STEPS_MADE]
        end.counts[k, N_AVERAGED] += int(work.tally[STEPS_AVERAGED])

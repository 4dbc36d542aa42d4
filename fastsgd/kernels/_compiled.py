"""The serial kernels as compiled code, for a user's ``@njit`` function and for short calls."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.extending import overload, register_jitable

from fastsgd._jit.loss_calls import SQUARED_ADDRESS, CompiledLoss
from fastsgd._sgd.one_call import AllocatingKernel, descend_at_once, or_default
from fastsgd._sgd.optimizers import SGD
from fastsgd._sgd.slopes import Softmax
from fastsgd._sgd.state import NO_AVERAGE, State, StateFields
from fastsgd._sgd.workspace import is_array, is_none
from fastsgd.kernels import _arguments as arguments


def _only_compiled(select: Callable[..., Any]) -> Any:
    """Return a function for compiled code. ``select`` picks its body by the arguments' types."""

    def function(*_: Any) -> Any:
        raise NotImplementedError("This operation runs in compiled code only.")

    overload(function, strict=False)(select)
    return function


def _is_a(kind: Any, cls: type) -> bool:
    return getattr(kind, "instance_class", None) is cls


@_only_compiled
def _rows_and_shape(X: Any) -> Any:
    if _is_a(X, arguments.Prepared):
        return lambda X: (X.rows, X.shape)
    if not (is_array(X) and X.ndim == 2):
        raise TypeError("Inside @njit, X must be a two-dimensional array, or come from prepare.")
    dtype = np.float32 if X.dtype == types.float32 else np.float64
    return lambda X: (np.ascontiguousarray(np.asarray(X, dtype)), X.shape)


@_only_compiled
def _values_of(rows: Any) -> Any:
    return (lambda rows: rows) if is_array(rows) else (lambda rows: rows[0])


@_only_compiled
def _as_order(order: Any) -> Any:
    if not (is_array(order) and order.dtype in types.integer_domain):
        raise TypeError("order must be an array of integer row numbers.")
    return lambda order: np.ascontiguousarray(np.asarray(order, np.int64))


@_only_compiled
def _as_floats(values: Any, order: Any) -> Any:
    if is_none(values):
        return lambda values, order: np.empty(0)
    if values.dtype == types.float64 and values.layout == "C":
        return lambda values, order: values

    def visited_as_floats(values: Any, order: Any) -> Any:
        floats = np.empty(values.shape)
        for row in order:
            floats[row] = values[row]
        return floats

    return visited_as_floats


@_only_compiled
def _as_rates(eta: Any) -> Any:
    """Return them as an array, and whether there is one for each update."""
    if is_array(eta):
        return lambda eta: (np.ascontiguousarray(np.asarray(eta, np.float64)), True)
    return lambda eta: (np.full(1, float(eta)), False)


@_only_compiled
def _as_loss(loss: Any) -> Any:
    if is_none(loss):
        return lambda loss: CompiledLoss(SQUARED_ADDRESS, 0.0, True, False)
    if not _is_a(loss, CompiledLoss):
        raise TypeError("Inside @njit, pass the loss in as an argument: get_loss(name).compiled.")
    return lambda loss: loss


@_only_compiled
def _outputs(coef: Any, intercept: Any, y: Any, loss: Any) -> Any:
    """Return the number of outputs, or None for a vector, and the loss as the loop takes it."""
    if not all(kind.dtype == types.float64 and kind.mutable for kind in (coef, intercept)):
        raise TypeError("coef and intercept are updated in place: pass writable float64 arrays.")
    if coef.ndim == 1:
        return lambda coef, intercept, y, loss: (None, loss)
    if y.ndim == 1:
        return lambda coef, intercept, y, loss: (len(coef), Softmax(len(coef)))
    return lambda coef, intercept, y, loss: (len(coef), loss)


@_only_compiled
def _as_state(state: Any, coef: Any, n_outputs: Any) -> Any:
    def fresh(state: None, coef: Any, n_outputs: int) -> StateFields:
        counts = np.zeros((n_outputs, 2), np.int64)
        return StateFields(SGD, 0.0, NO_AVERAGE, coef.shape, counts, None, None, None)

    if not (is_none(state) or _is_a(state, State)):
        raise TypeError("state must be a kernels.State, made outside the @njit function.")
    return fresh if is_none(state) else lambda state, coef, n_outputs: state


@_only_compiled
def _copy_back(coef: Any, model: Any) -> Any:
    def copy(coef: Any, model: Any) -> None:
        for position, value in enumerate(model.flat):
            coef.flat[position] = value

    return (lambda coef, model: None) if coef.layout == "C" else copy


@_only_compiled
def _at_most(batch_size: Any, n_rows: Any) -> Any:
    """The batch size sets the room for slopes. None stays, and picks the per-sample loop."""
    if is_none(batch_size):
        return lambda batch_size, n_rows: None
    return lambda batch_size, n_rows: min(int(batch_size), max(n_rows, 1))


@register_jitable
def minibatch_epoch(
    X: Any,
    y: Any,
    coef: Any,
    intercept: Any,
    order: Any,
    eta: Any,
    batch_size: Any,
    loss: Any = None,
    l1: Any = None,
    l2: Any = 0.0,
    sample_weight: Any = None,
    state: Any = None,
) -> float:
    (rows, shape), visits, formula = _rows_and_shape(X), _as_order(order), _as_loss(loss)
    n_outputs, size = len(coef) if coef.ndim == 2 else 1, or_default(batch_size, 1)
    offsets, (rates, one_each) = or_default(intercept, np.zeros(n_outputs)), _as_rates(eta)
    arguments.check_shapes(shape, y, coef, offsets, formula.is_multiclass)
    arguments.check_steps(shape[0], visits, size, or_default(l1, 0.0), l2)
    arguments.check_rates(rates, one_each, -(-len(visits) // size))
    if sample_weight is not None:
        arguments.check_weights(sample_weight, shape[0], visits)
    start = _as_state(state, coef, n_outputs)
    arguments.check_state(start.shape, coef.shape)

    several, row_loss = _outputs(coef, offsets, y, formula)
    data = rows, _as_floats(y, visits), _as_floats(sample_weight, visits), 1.0
    weights = np.ascontiguousarray(coef).reshape(n_outputs, shape[1])
    given = data, visits, rates, row_loss, weights, offsets, intercept is not None, start, several
    if l1 is not None and l1 > 0:
        seen = descend_at_once(*given, _at_most(batch_size, len(visits)), float(l1), float(l2))
    else:
        seen = descend_at_once(*given, _at_most(batch_size, len(visits)), None, float(l2))
    if not len(seen):
        arguments.explain_failure(arguments.all_finite(_values_of(rows)), y, coef, offsets)
    _copy_back(coef, weights)
    total = 0.0
    for k in range(n_outputs):
        total += seen[1 + k]
    return total / seen[0] if seen[0] else 0.0


def sgd_epoch(
    X: Any,
    y: Any,
    coef: Any,
    intercept: Any,
    order: Any,
    eta: Any,
    loss: Any = None,
    l1: Any = None,
    l2: Any = 0.0,
    sample_weight: Any = None,
    state: Any = None,
) -> float:
    return minibatch_epoch(
        X, y, coef, intercept, order, eta, None, loss, l1, l2, sample_weight, state
    )


def full_batch_step(
    X: Any,
    y: Any,
    coef: Any,
    intercept: Any,
    eta: Any,
    loss: Any = None,
    l1: Any = None,
    l2: Any = 0.0,
    sample_weight: Any = None,
    state: Any = None,
) -> float:
    rows, size = np.arange(len(y)), max(len(y), 1)
    return minibatch_epoch(
        X, y, coef, intercept, rows, eta, size, loss, l1, l2, sample_weight, state
    )


short_epoch = AllocatingKernel(minibatch_epoch)

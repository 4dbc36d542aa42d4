"""The serial kernels as a user's ``@njit`` function calls them."""

from typing import Any

import numpy as np
from numba import njit, types
from numba.extending import overload, register_jitable

from fastsgd._jit.compilation import FLAGS
from fastsgd._jit.lanes import WIDTH
from fastsgd._jit.loss_calls import SQUARED_ADDRESS, CompiledLoss
from fastsgd._jit.quads import QUAD
from fastsgd._sgd.descent import Rule, descend
from fastsgd._sgd.gradients import OneRow, Summed
from fastsgd._sgd.layouts import OneOutput
from fastsgd._sgd.optimizers import SGD
from fastsgd._sgd.truncation import LEDGER_WIDTH, Lasso
from fastsgd.exceptions import DivergenceError
from fastsgd.kernels._arguments import (
    DIVERGED,
    all_finite,
    check_rates,
    check_shapes,
    check_steps,
    check_weights,
)
from fastsgd.kernels._public import full_batch_step, minibatch_epoch, sgd_epoch

# Not inlined: the caller's own compile flags must not reach the loop.
_descend = njit(_nrt=False, **FLAGS)(descend.function)


def _as_vector(values: Any) -> Any:
    """Return a number or an array as a C-ordered float64 array, and whether it was an array."""


@overload(_as_vector, strict=False)
def _select_as_vector(values: Any) -> Any:
    if isinstance(values, types.Array):
        return lambda values: (np.ascontiguousarray(np.asarray(values, np.float64)), True)
    if isinstance(values, types.Number):
        return lambda values: (np.full(1, float(values)), False)
    return lambda values: (np.empty(0), False)


def _as_loss(loss: Any) -> Any:
    """Return the compiled loss, which is the squared loss for None."""


@overload(_as_loss, strict=False)
def _select_as_loss(loss: Any) -> Any:
    if isinstance(loss, types.NamedTuple):
        return lambda loss: loss
    if isinstance(loss, types.NoneType | types.Omitted):
        return lambda loss: CompiledLoss(SQUARED_ADDRESS, 0.0, True, False)
    raise TypeError("Inside @njit, pass the loss in as an argument: get_loss(name).compiled.")


def _as_dense(X: Any, coef: Any, intercept: Any, order: Any) -> Any:
    """Return X in C order, once the types of the arrays are known to be right."""


@overload(_as_dense, strict=False)
def _select_as_dense(X: Any, coef: Any, intercept: Any, order: Any) -> Any:
    if not (isinstance(X, types.Array) and X.ndim == 2):
        raise TypeError("Inside @njit, X must be a two-dimensional array.")
    if not (coef.dtype == intercept.dtype == types.float64 and order.dtype in types.integer_domain):
        raise TypeError("coef and intercept must be float64 arrays, and order an integer array.")
    dtype = np.float32 if X.dtype == types.float32 else np.float64
    return lambda X, coef, intercept, order: np.ascontiguousarray(np.asarray(X, dtype))


@register_jitable
def _epoch(
    X: Any,
    y: Any,
    coef: Any,
    intercept: Any,
    order: Any,
    eta: Any,
    batch_size: Any,
    loss: Any = None,
    l1: Any = 0.0,
    l2: Any = 0.0,
    sample_weight: Any = None,
) -> float:
    rows, targets = _as_dense(X, coef, intercept, order), _as_vector(y)[0]
    (rates, one_each), (weights, weighted) = _as_vector(eta), _as_vector(sample_weight)
    n_rows, d = rows.shape
    check_shapes(n_rows, d, targets, coef, intercept, weights if weighted else targets)
    check_steps(n_rows, order, batch_size, l1, l2)
    n_updates = -(-len(order) // batch_size)
    check_rates(rates, one_each, n_updates)
    check_weights(weights)

    size = -(-d // WIDTH) * WIDTH
    model, seen, slopes = np.zeros(size + 1), np.zeros(2), np.zeros((QUAD, 1))
    for j in range(d):
        model[j] = coef[j]
    model[size] = intercept[0]
    rule = Rule(int(batch_size), float(l1), float(l2), True, SGD, 0.0, 0, -1, 1.0)
    data, visits = (rows, targets, weights, 1.0), np.ascontiguousarray(np.asarray(order, np.int64))
    given = data, visits, rates, _as_loss(loss), rule, OneOutput(model, size)
    summed = Summed(slopes, seen, rule.batch_size, np.zeros(size + 1))
    if l1 > 0:
        ledger, columns = np.zeros((n_updates + 1, LEDGER_WIDTH)), np.zeros(d, np.int64)
        lasso = Lasso(np.zeros(d), ledger, columns.copy(), columns)
        scale, _ = _descend(*given, summed, lasso, None, None, 1.0)
    elif batch_size > 1:
        scale, _ = _descend(*given, summed, None, None, None, 1.0)
    else:
        scale, _ = _descend(*given, OneRow(slopes, seen), None, None, None, 1.0)

    weight_sum, loss_sum = seen[0], seen[1]
    if not (np.isfinite(loss_sum) and all_finite(model)):
        if not (all_finite(rows) and all_finite(targets)):
            raise ValueError("X or y contains NaN or infinity. Drop or correct those rows.")
        raise DivergenceError(DIVERGED)
    for j in range(d):
        coef[j] = scale * model[j]
    intercept[0] = model[size]
    return loss_sum / weight_sum if weight_sum else 0.0


def _full_batch_step(
    X: Any,
    y: Any,
    coef: Any,
    intercept: Any,
    eta: Any,
    loss: Any = None,
    l1: Any = 0.0,
    l2: Any = 0.0,
    sample_weight: Any = None,
) -> float:
    rows = np.arange(len(X))
    return _epoch(X, y, coef, intercept, rows, eta, len(X), loss, l1, l2, sample_weight)


def _compile_as(public: Any, implementation: Any) -> None:
    def select(*arguments: Any, **keywords: Any) -> Any:
        return implementation

    overload(public, strict=False)(select)


_compile_as(minibatch_epoch, _epoch)
_compile_as(sgd_epoch, sgd_epoch)
_compile_as(full_batch_step, _full_batch_step)

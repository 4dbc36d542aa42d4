"""Checks on the arguments of the public kernels, shared by Python and ``@njit`` callers."""

from typing import Any, NamedTuple

import numpy as np
from numba.extending import register_jitable

from fastsgd._jit.compilation import Array, Kernel
from fastsgd._jit.matrices import as_matrix, as_rows, refuse_non_finite
from fastsgd._jit.rows import Rows
from fastsgd._sgd.one_call import linked
from fastsgd.exceptions import DivergenceError

_DIVERGED = (
    "The descent diverged: the loss or the coefficients are no longer finite. "
    "Lower eta, or scale the columns of X. coef and intercept are unchanged."
)
# Reaching a row out of order costs about as much as reading this many in order.
_JUMP_COST = 8
_LOWEST = float(np.finfo(float).min)


class Prepared(NamedTuple):
    """A matrix that `prepare` has checked."""

    rows: Rows
    shape: tuple[int, int]


def prepare(X: Any) -> Prepared:
    """Check X once, so that each call of a kernel costs only the rows that it visits.

    Parameters
    ----------
    X : array or sparse matrix of shape (n_rows, n_features)
        Its values are not copied if they are float32 or float64, in C order or sorted CSR.
        So if you change X, prepare it again.

    Returns
    -------
    object
        The kernels take it in place of X, also inside an ``@njit`` function. It has a ``shape``.
    """
    if isinstance(X, Prepared):
        return X
    refuse_masked("X", X)
    X = as_matrix(X)
    refuse_non_finite(X)
    rows = as_rows(X)
    if isinstance(rows, tuple):  # The indices are trusted from now on, so nobody may share them.
        rows = rows[0], rows[1].copy(), rows[2].copy()
    return Prepared(rows, (int(X.shape[0]), int(X.shape[1])))


def refuse_masked(name: str, values: Any) -> None:
    """Converting a masked array would uncover whatever lies under its mask."""
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        raise ValueError(f"{name} has masked (missing) values. Drop those rows or fill them.")


@register_jitable
def check_shapes(
    shape: tuple[int, int], y: Array, coef: Array, intercept: Array, is_multiclass: bool
) -> None:
    (n_rows, n_features), n_outputs = shape, len(coef) if coef.ndim == 2 else 1
    if n_rows == 0 or n_features == 0:
        raise ValueError("X has no rows or no columns; it needs at least one of each.")
    if not 1 <= coef.ndim <= 2 or coef.shape[-1] != n_features or n_outputs == 0:
        raise ValueError("coef must have shape (n_features,), or (n_outputs, n_features).")
    if intercept.ndim != 1 or len(intercept) != n_outputs:
        raise ValueError("intercept must have shape (n_outputs,), which is (1,) for one output.")
    if is_multiclass and n_outputs < 2:
        raise ValueError("The multinomial loss needs a coef of shape (n_classes, n_features).")
    if is_multiclass or coef.ndim == 1:
        if y.ndim != 1 or len(y) != n_rows:
            raise ValueError("y must have shape (n_rows,), one target or class for each row of X.")
    elif y.ndim != 2 or len(y) != n_rows or y.shape[-1] != n_outputs:
        raise ValueError(
            "y must have shape (n_rows, n_outputs), a column for each row of coef. "
            "For class numbers, use the multinomial loss."
        )


@register_jitable
def check_state(state_shape: tuple[int, ...], coef_shape: tuple[int, ...]) -> None:
    if state_shape != coef_shape:
        raise ValueError("state was made for a coef of another shape. Pass State(coef).")


@register_jitable
def check_steps(n_rows: int, order: Array, batch_size: int, l1: float, l2: float) -> None:
    if order.ndim != 1:
        raise ValueError("order must be a one-dimensional array of row numbers.")
    if not _all_within(order, 0, n_rows):
        raise ValueError("order holds an index out of range; use 0 to n_rows - 1.")
    if batch_size < 1:
        raise ValueError("batch_size must be 1 or more.")
    if not (0 <= l1 < np.inf and 0 <= l2 < np.inf):
        raise ValueError("l1 and l2 must be finite and not negative.")


@register_jitable
def check_rates(rates: Array, one_each: bool, n_updates: int) -> None:
    if rates.ndim != 1 or (one_each and len(rates) != n_updates):
        raise ValueError("eta must be a number, or an array with one rate for each update.")
    if not _all_within(rates, 0.0, np.inf):
        raise ValueError("eta must be finite and not negative.")


@register_jitable
def check_weights(weights: Array, n_rows: int, order: Array) -> None:
    if weights.ndim != 1 or len(weights) != n_rows:
        raise ValueError("sample_weight must have shape (n_rows,), one for each row of X.")
    visited = weights[order] if visits_few(order, n_rows) else weights.ravel()
    if not _all_within(visited, 0.0, np.inf):
        raise ValueError("sample_weight must be finite and not negative.")


@linked
@Kernel
def _all_within(values: Array, low: Any, beyond: Any) -> bool:
    n_within = 0
    for j in range(len(values)):
        n_within += (low <= values[j]) & (values[j] < beyond)
    return n_within == len(values)


@register_jitable
def visits_few(order: Array, n_rows: int) -> bool:
    return len(order) * _JUMP_COST < n_rows


@register_jitable
def explain_failure(X_is_finite: bool, y: Array, coef: Array, intercept: Array) -> None:
    """Raise for a descent that did not end finite. Looking for the cause is put off until then."""
    if not X_is_finite:
        raise ValueError("X contains NaN or infinity. Drop or correct those rows.")
    if not all_finite(y):
        raise ValueError("y contains NaN or infinity. Drop or correct those rows.")
    if not (all_finite(coef) and all_finite(intercept)):
        raise ValueError("coef or intercept contains NaN or infinity. Start from finite values.")
    raise DivergenceError(_DIVERGED)


@register_jitable
def all_finite(values: Array) -> bool:
    return _all_within(values.ravel(), _LOWEST, np.inf)

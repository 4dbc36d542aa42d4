"""Checks on the arguments of the public kernels, shared by Python and ``@njit`` callers."""

import numpy as np
from numba.extending import register_jitable

from fastsgd._jit.compilation import Array

DIVERGED = (
    "The descent diverged: the loss or the coefficients are no longer finite. "
    "Lower eta, or scale the columns of X. coef and intercept are unchanged."
)


@register_jitable
def check_shapes(
    n_rows: int, n_features: int, y: Array, coef: Array, intercept: Array, weights: Array
) -> None:
    if n_rows == 0 or n_features == 0:
        raise ValueError("X has no rows or no columns; it needs at least one of each.")
    if y.ndim != 1 or len(y) != n_rows:
        raise ValueError("y must have shape (n_rows,), one target for each row of X.")
    if coef.ndim != 1 or len(coef) != n_features:
        raise ValueError("coef must have shape (n_features,), one value for each column of X.")
    if intercept.ndim != 1 or len(intercept) != 1:
        raise ValueError("intercept must have shape (1,); pass np.zeros(1) to start from zero.")
    if weights.ndim != 1 or len(weights) != n_rows:
        raise ValueError("sample_weight must have shape (n_rows,), one for each row of X.")


@register_jitable
def check_steps(n_rows: int, order: Array, batch_size: int, l1: float, l2: float) -> None:
    if order.ndim != 1:
        raise ValueError("order must be a one-dimensional array of row numbers.")
    for row in _extremes(order):
        if row < 0 or row >= n_rows:
            raise ValueError("order holds an index out of range; use 0 to n_rows - 1.")
    if batch_size < 1:
        raise ValueError("batch_size must be 1 or more.")
    if not (0 <= l1 < np.inf and 0 <= l2 < np.inf):
        raise ValueError("l1 and l2 must be finite and not negative.")


@register_jitable
def check_rates(rates: Array, one_each: bool, n_updates: int) -> None:
    if rates.ndim != 1 or (one_each and len(rates) != n_updates):
        raise ValueError("eta must be a number, or an array with one rate for each update.")
    for rate in _extremes(rates):
        if not 0 <= rate < np.inf:
            raise ValueError("eta must be finite and not negative.")


@register_jitable
def check_weights(weights: Array) -> None:
    for weight in _extremes(weights):
        if not 0 <= weight < np.inf:
            raise ValueError("sample_weight must be finite and not negative.")


@register_jitable
def all_finite(values: Array) -> bool:
    return bool(np.isfinite(values.min()) and np.isfinite(values.max())) if values.size else True


@register_jitable
def _extremes(values: Array) -> tuple[float, float]:
    return (float(values.min()), float(values.max())) if values.size else (0.0, 0.0)

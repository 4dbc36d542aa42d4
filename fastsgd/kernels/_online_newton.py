"""One implicit Newton step per row, with a running curvature matrix A = U' D U.

For the squared loss this is recursive least squares. Keeping the factors of A
(Gentleman, 1973) instead of its inverse makes it indifferent to column scales.
"""

import math

from fastsgd._compilation import Array, Kernel, Output, helper
from fastsgd.kernels._gauge import (
    GAUGE_LENGTH,
    LARGEST_TARGET,
    ROWS,
    WEIGHT,
    OnlineRule,
    observe,
    observe_curvature,
)
from fastsgd.kernels._loss_calls import loss_terms, smoothed_terms
from fastsgd.kernels._rows import Rows, add_row
from fastsgd.losses import SQUARED_ADDRESS, CompiledLoss

# The state is one array. These are its rows; U, without its unit diagonal, starts at FACTOR.
GAUGE, MODEL, ORIGIN, REACH, PIVOTS, ROW, WORK, FACTOR = range(8)
RIDGE_WEIGHT = GAUGE_LENGTH  # The weight of rows that the L2 penalty in A already answers for.

# A column's prior, in rows at its largest value so far. The squared loss needs next to none.
PRIOR_ROWS, _SQUARED_PRIOR_ROWS = 0.25, 1e-9
# The penalty in A is kept within this factor of the true one. Topping it up costs O(d^3).
_RIDGE_SLACK = 1.025


@Kernel
def online_newton(
    X: Rows,
    y: Array,
    weights: Array,
    order: Array,
    loss: CompiledLoss,
    rule: OnlineRule,
    state: Output,
    result: Output,
) -> float:
    """For each row: w <- w - s * loss'(y, x . w_new) * A^-1 x, then A <- A + s * h * x x'.

    Writes the model to ``result``. Returns the mean loss seen, or NaN for bad data.
    """
    d = len(result) - 1
    gauge, model, origin, x = state[GAUGE], state[MODEL], state[ORIGIN], state[ROW]
    quadratic = loss.address == SQUARED_ADDRESS
    loss_sum = weight_sum = 0.0
    for row in order:
        for j in range(len(x)):
            x[j] = 0.0
        add_row(X, row, 1.0, x, None, row)
        weight = weights[row] if len(weights) else 1.0
        if gauge[ROWS] == 0 and weight > 0 and rule.fit_intercept:
            for j in range(d):
                origin[j] = x[j]  # Measuring from the first row removes offsets.
                model[d] += x[j] * model[j]
        margin = model[d]
        for j in range(d):
            x[j] -= origin[j]
            margin += x[j] * model[j]
        x[d] = rule.fit_intercept
        if not math.isfinite(margin) or (weight > 0 and not abs(y[row]) < LARGEST_TARGET):
            return math.nan
        if weight == 0:
            continue

        gauge[ROWS] += 1
        value, typical = observe(gauge, loss, rule, y[row], margin)
        loss_sum, weight_sum = loss_sum + weight * value, weight_sum + weight
        # Other losses are expanded around models that were still poor, so early rows must fade.
        weight *= 1.0 if quadratic else math.sqrt(gauge[ROWS])
        gauge[WEIGHT] += weight
        if typical == 0:
            continue
        prior = _SQUARED_PRIOR_ROWS if quadratic else PRIOR_ROWS
        _widen_prior(state, d, prior * typical * gauge[WEIGHT] / gauge[ROWS])

        width = weight * _solve(state, d)
        slope = smoothed_terms(loss, y[row], margin, width)[1]
        _move(state, d, weight * slope)
        margin -= width * slope
        if rule.kinked:
            curvature = smoothed_terms(loss, y[row], margin, 0.5 / typical)[2]
        else:
            curvature = loss_terms(loss, y[row], margin)[2]
        observe_curvature(gauge, rule, curvature)
        _absorb(state, d, 0, weight * curvature)
        if rule.l2 and gauge[WEIGHT] > _RIDGE_SLACK * gauge[RIDGE_WEIGHT]:
            _add_ridge(state, d, rule.l2)

    check, result[d] = 0.0, model[d]
    for j in range(d):
        result[j] = model[j]
        result[d] -= origin[j] * model[j]
        check += state[PIVOTS, j]
    if not math.isfinite(check + result[d]):
        return math.nan
    return loss_sum / weight_sum if weight_sum else 0.0


@helper
def _solve(state: Array, d: int) -> float:
    """Put A^-1 x in WORK, for x in ROW, and return x' A^-1 x."""
    work, leverage = state[WORK], 0.0
    for j in range(d + 1):
        work[j] = state[ROW, j]
    for i in range(d + 1):
        part = work[i]
        if part != 0:
            rest, factors = work[i + 1 : d + 1], state[FACTOR + i, i + 1 : d + 1]
            for k in range(len(rest)):
                rest[k] -= part * factors[k]
            work[i] = part / state[PIVOTS, i]
            leverage += part * work[i]
    for i in range(d - 1, -1, -1):
        rest, factors, total = work[i + 1 : d + 1], state[FACTOR + i, i + 1 : d + 1], 0.0
        for k in range(len(rest)):
            total += factors[k] * rest[k]
        work[i] -= total
    return leverage


@helper
def _move(state: Array, d: int, slope: float) -> None:
    for j in range(d + 1):
        state[MODEL, j] -= slope * state[WORK, j]


@helper
def _absorb(state: Array, d: int, first: int, weight: float, source: int = ROW) -> None:
    """A <- A + weight * x x', using up the x in row ``source``; it starts at ``first``."""
    x = state[source]
    for i in range(first, d + 1):
        part, pivot = x[i], state[PIVOTS, i]
        grown = pivot + weight * part * part
        if part != 0 and grown > 0:
            keep, gain = pivot / grown, weight * part / grown
            state[PIVOTS, i] = grown
            weight *= keep
            rest, factors = x[i + 1 : d + 1], state[FACTOR + i, i + 1 : d + 1]
            for k in range(len(rest)):
                old = rest[k]
                rest[k] = old - part * factors[k]
                factors[k] = keep * factors[k] + gain * old


@helper
def _set_unit(vector: Array, j: int) -> None:
    for k in range(len(vector)):
        vector[k] = k == j


@helper
def _widen_prior(state: Array, d: int, strength: float) -> None:
    """Tie a weight to where it is whenever its column goes twice as far out as ever before."""
    for j in range(d + 1):
        size = abs(state[ROW, j])
        if size > 2 * state[REACH, j]:
            state[REACH, j] = size
            _set_unit(state[WORK], j)
            _absorb(state, d, j, max(strength * size * size, 1e-300), WORK)


@helper
def _add_ridge(state: Array, d: int, l2: float) -> None:
    """The penalty is d more rows of least squares, each asking one weight to be zero."""
    covered = _RIDGE_SLACK * state[GAUGE, WEIGHT]
    weight = l2 * (covered - state[GAUGE, RIDGE_WEIGHT])
    state[GAUGE, RIDGE_WEIGHT] = covered
    for j in range(d):
        _set_unit(state[WORK], j)
        _absorb(state, d, j, weight, WORK)
        _set_unit(state[ROW], j)
        if state[MODEL, j] != 0:
            _solve(state, d)
            _move(state, d, weight * state[MODEL, j])

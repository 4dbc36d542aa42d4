"""One implicit, diagonally scaled step per row, at the cost of its non-zeros.

Each weight is the minimiser of its summed gradients, the penalty, and a pull
towards its earlier values (FTRL-Proximal; McMahan, 2011), so penalties are lazy
and zeros exact. The pull grows as the root of the rows seen, in each column's
own scale, and the model that comes out is the average of the iterates.
"""

import math

from fastsgd._compilation import Array, Kernel, Output, helper
from fastsgd.kernels._gauge import (
    CURVATURE,
    GAUGE_LENGTH,
    LARGEST_TARGET,
    ROWS,
    WEIGHT,
    OnlineRule,
    observe,
    observe_curvature,
)
from fastsgd.kernels._loss_calls import loss_terms, smoothed_terms
from fastsgd.kernels._rows import Rows, add_row, list_columns, listed_column
from fastsgd.losses import CompiledLoss

# The state has a row for each column, then one for the intercept, then the gauge.
# DRIVE is weight * pull less the summed gradients; LAG is the average less the weight, unscaled.
COEF, DRIVE, PULL, SQUARES, COUNT, LAG, CENTRE, IS_CENTRED = range(8)
STATE_WIDTH = 8  # One cache line.
ENTRIES, AVERAGING_WEIGHT, MEAN_INTERCEPT = range(GAUGE_LENGTH, GAUGE_LENGTH + 3)


@Kernel
def online_diagonal(
    X: Rows,
    y: Array,
    weights: Array,
    order: Array,
    loss: CompiledLoss,
    rule: OnlineRule,
    state: Output,
    centred: Output,
    x: Output,
    columns: Output,
    active: Output,
) -> float:
    """Return the mean loss seen, or NaN for bad data.

    ``centred`` lists the columns that are mostly non-zero, which are measured from
    their running mean; -1 marks one that has left. The last three arrays are scratch.
    """
    d = len(columns)
    gauge = state[d + 1]
    loss_sum = weight_sum = 0.0
    for position, row in enumerate(order):
        weight = weights[row] if len(weights) else 1.0
        add_row(X, row, 1.0, x, None, order[min(position + 1, len(order) - 1)])
        gauge[ROWS] += weight > 0
        gauge[WEIGHT] += weight
        n_active = _recentre(state, d, centred, x, active) if weight else 0
        n_listed = list_columns(X, order[position : position + 1], columns)
        for k in range(n_listed):
            j = listed_column(X, columns, n_listed, k)
            if x[j] != 0 and not (weight and state[j, IS_CENTRED]):
                active[n_active], n_active = j, n_active + 1
        if rule.fit_intercept:
            x[d], active[n_active], n_active = 1.0, d, n_active + 1
        margin = 0.0 if rule.fit_intercept else state[d, COEF]
        for j in active[:n_active]:
            margin += x[j] * state[j, COEF]
        if not math.isfinite(margin) or (weight > 0 and not abs(y[row]) < LARGEST_TARGET):
            return math.nan

        if weight:
            value, typical = observe(gauge, loss, rule, y[row], margin)
            loss_sum, weight_sum = loss_sum + weight * value, weight_sum + weight
            gauge[ENTRIES] += (n_active - gauge[ENTRIES]) / gauge[ROWS]
            if typical and not _step(state, d, active[:n_active], x, y[row], weight, loss, rule):
                return math.nan
            _average_intercept(state, d, centred)
        for j in active[:n_active]:
            x[j] = 0.0
    return loss_sum / weight_sum if weight_sum else 0.0


@helper
def _recentre(state: Array, d: int, centred: Array, x: Array, active: Array) -> int:
    """Move the running means, with the intercept making up for it; centre x and list them."""
    n_rows, n_active = state[d + 1, ROWS], 0
    for k, j in enumerate(centred):
        if j < 0:
            continue
        stays = x[j] != 0 or 2 * state[j, COUNT] >= n_rows
        shift = (x[j] - state[j, CENTRE]) / n_rows if stays else -state[j, CENTRE]
        state[j, CENTRE] += shift
        state[d, COEF] += shift * state[j, COEF]
        state[d, DRIVE] = state[d, COEF] * state[d, PULL]
        state[j, IS_CENTRED] = stays
        if stays:
            state[j, COUNT] -= x[j] == 0
            x[j] -= state[j, CENTRE]
            active[n_active], n_active = j, n_active + 1
        else:
            state[j, SQUARES] += state[d + 1, WEIGHT] * shift * shift
            centred[k] = -1
    return n_active


@helper
def _step(
    state: Array,
    d: int,
    active: Array,
    x: Array,
    y: float,
    weight: float,
    loss: CompiledLoss,
    rule: OnlineRule,
) -> bool:
    gauge = state[d + 1]
    margin, width, check = 0.0 if rule.fit_intercept else state[d, COEF], 0.0, 0.0
    for j in active:
        state[j, SQUARES] += weight * x[j] * x[j]
        state[j, COUNT] += 1
        boost = math.sqrt(max(1.0, state[j, COUNT] / gauge[ENTRIES]))
        pull = gauge[CURVATURE] * state[j, SQUARES] / boost
        state[j, DRIVE] += (pull - state[j, PULL]) * state[j, COEF]
        state[j, PULL] = pull
        width += weight * x[j] * x[j] * _settle(state, d, j, rule)
        margin += x[j] * state[j, COEF]
        check += pull
    slope = smoothed_terms(loss, y, margin, width)[1]
    for j in active:
        state[j, DRIVE] -= weight * slope * x[j]
        _settle(state, d, j, rule)
    observe_curvature(gauge, rule, loss_terms(loss, y, margin - width * slope)[2])
    return math.isfinite(check + slope)


@helper
def _settle(state: Array, d: int, j: int, rule: OnlineRule) -> float:
    """Set a weight to its minimiser, and return how far a unit of gradient moves it."""
    penalised = state[d + 1, WEIGHT] if j < d else 0.0
    stiffness = state[j, PULL] + rule.l2 * penalised
    if stiffness < 1e-300:
        return 0.0
    drive = state[j, DRIVE]
    coef = math.copysign(max(abs(drive) - rule.l1 * penalised, 0.0), drive) / stiffness
    state[j, LAG] -= state[d + 1, AVERAGING_WEIGHT] * (coef - state[j, COEF])
    state[j, COEF] = coef
    return 1 / stiffness


@helper
def _average_intercept(state: Array, d: int, centred: Array) -> None:
    """Count this iterate, with a weight in proportion to its number."""
    gauge, intercept = state[d + 1], state[d, COEF]
    for j in centred:
        if j >= 0:
            intercept -= state[j, CENTRE] * state[j, COEF]
    gauge[AVERAGING_WEIGHT] += gauge[ROWS]
    gauge[MEAN_INTERCEPT] += (
        (intercept - gauge[MEAN_INTERCEPT]) * gauge[ROWS] / gauge[AVERAGING_WEIGHT]
    )

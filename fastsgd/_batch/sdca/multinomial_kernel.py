"""Dual steps under the multinomial loss: a row's dual variable is a probability for each class.

``duals`` holds those probabilities less one for the row's own class. Dense weights have a row
for each class; sparse ones a row for each column, so that a non-zero reads all classes together.
"""

import math

import numpy as np

from fastsgd._batch.sdca.kernel import STEP_ERROR
from fastsgd._jit.compilation import Array, Kernel, Output, helper
from fastsgd._jit.lane_math import LEAST_EXPONENT, at_least, at_most, exp, magnitude, where_less
from fastsgd._jit.lanes import WIDTH, lane_sum, load, prefetch, splat, store
from fastsgd._jit.rows import (
    Rows,
    add_scaled_row,
    by_layout,
    dot,
    prefetch_stored,
    row_at,
    stored,
)

CONJUGATE, LOSS = range(2)  # the columns of ``losses``
_MOST_ROOT_STEPS = 30
ABSENT = -1e4  # the margin of the lanes beyond the last class


def _dense_margins(X: Rows, row: int, coef: Array, centre: Array, ahead: int, out: Array) -> None:
    for k in range(len(coef)):
        out[k] += dot(X, row, coef[k], centre, ahead)


def _sparse_margins(X: Rows, row: int, coef: Array, centre: Array, ahead: int, out: Array) -> None:
    prefetch_stored(X, ahead)
    for entry in stored(X, row):
        x, first = splat(np.float64(X[0][entry])), np.int64(X[1][entry]) * coef.shape[1]
        for k in range(0, coef.shape[1], WIDTH):
            store(out, k, load(out, k) + x * load(coef, first + k))


def _dense_add(X: Rows, row: int, changes: Array, steps: Array, coef: Array, centre: Array) -> None:
    for k in range(len(coef)):
        add_scaled_row(X, row, changes[k], steps, coef[k], centre)


def _sparse_add(
    X: Rows, row: int, changes: Array, steps: Array, coef: Array, centre: Array
) -> None:
    for entry in stored(X, row):
        x, first = splat(steps[X[1][entry]] * X[0][entry]), np.int64(X[1][entry]) * coef.shape[1]
        for k in range(0, coef.shape[1], WIDTH):
            store(coef, first + k, load(coef, first + k) + x * load(changes, k))


def _sparse_prefetch(X: Rows, row: int, coef: Array) -> None:
    for entry in stored(X, row):
        for k in range(0, min(coef.shape[1], 8 * WIDTH), WIDTH):  # The hardware sees to the rest.
            prefetch(coef, np.int64(X[1][entry]) * coef.shape[1] + k)


add_margins = by_layout(_dense_margins, _sparse_margins)
add_outer_product = by_layout(_dense_add, _sparse_add)
prefetch_weights = by_layout(lambda X, row, coef: None, _sparse_prefetch)


@helper
def _normalise(logs: Array, chances: Array, total: float) -> float:
    log_total = math.log(total)
    for k in range(0, len(logs), WIDTH):
        store(logs, k, load(logs, k) - splat(log_total))
        store(chances, k, load(chances, k) * splat(1 / total))
    return log_total


@helper
def _softmax(margins: Array, logs: Array, chances: Array) -> float:
    """Write the probabilities and their logarithms. Return log(sum(exp(margins)))."""
    tops, total = load(margins, 0), splat(0.0)
    for k in range(WIDTH, len(margins), WIDTH):
        tops = where_less(tops, load(margins, k), load(margins, k), tops)
    store(logs, 0, tops)
    top = logs[0]
    for k in range(WIDTH):
        top = logs[k] if logs[k] > top else top
    for k in range(0, len(margins), WIDTH):
        store(logs, k, at_least(load(margins, k) - splat(top), LEAST_EXPONENT))
        store(chances, k, exp(load(logs, k)))
        total = total + load(chances, k)
    return top + _normalise(logs, chances, lane_sum(total))


@helper
def _dual_step(margins: Array, old: Array, width: float, logs: Array, chances: Array) -> None:
    """Solve q = softmax(margins - width * (q - old)) for ``chances``, from their present value.

    In log(q) the equations are convex, so after the first, Newton's steps do not overshoot.
    """
    total, one, widths = 1.0, splat(1.0), splat(width)
    for _ in range(_MOST_ROOT_STEPS):
        weight = weighted = totals = error = change = splat(0.0)
        for k in range(0, len(logs), WIDTH):
            q = load(chances, k)
            residual = load(margins, k) - load(logs, k) - widths * (q - load(old, k))
            curvature = q / (one + widths * q)
            weight, weighted = weight + curvature, weighted + curvature * residual
        shift = splat((lane_sum(weighted) + total - 1) / lane_sum(weight))
        for k in range(0, len(logs), WIDTH):
            q = load(chances, k)
            residual = load(margins, k) - load(logs, k) - widths * (q - load(old, k))
            move = (residual - shift) / (one + widths * q)
            store(logs, k, at_most(at_least(load(logs, k) + move, LEAST_EXPONENT), 0.0))
            new = exp(load(logs, k))
            store(chances, k, new)
            totals, change = totals + new, change + magnitude(new - load(old, k))
            error = error + magnitude(new - q * (one + move))
        total = lane_sum(totals)
        if not lane_sum(error) > STEP_ERROR * lane_sum(change) + 1e-13:
            break
    _normalise(logs, chances, total)


@Kernel
def multinomial_sweep(
    X: Rows,
    centre: Array,
    rows: Array,
    classes: Array,
    shares: Array,
    lengths: Array,
    steps: Array,
    intercept_step: float,
    negligible: float,
    coef: Output,
    intercepts: Output,
    duals: Output,
    losses: Output,
    scratch: Output,
) -> tuple[float, float, float]:
    """Step on each row whose duality gap is more than negligible, and note every row's loss.

    Returns the weighted sums of the loss, the squared slope and the gap, each before its step.
    """
    margins, old, logs, chances = scratch[0], scratch[1], scratch[2], scratch[3]
    count, total, squares, gap = len(margins), 0.0, 0.0, 0.0
    for i in range(len(rows)):
        row, upcoming = row_at(rows, i), row_at(rows, i + 2)
        share, own, slopes = shares[row], classes[row], duals[row]
        for k in range(0, count, WIDTH):
            prefetch(duals, upcoming * count + k)
            store(margins, k, load(intercepts, k))
        prefetch_weights(X, row_at(rows, i + 1), coef)
        add_margins(X, row, coef, centre, upcoming, margins)
        product = conjugate = splat(0.0)
        for k in range(0, count, WIDTH):
            product = product + load(slopes, k) * load(margins, k)
            store(old, k, load(slopes, k))
        losses[row, LOSS] = value = _softmax(margins, logs, chances) - margins[own]
        own_gap = share * (value + losses[row, CONJUGATE] - lane_sum(product))
        total, gap = total + share * value, gap + own_gap
        squares += share * slopes[own] ** 2
        if not own_gap > negligible:
            continue
        old[own] += 1
        _dual_step(margins, old, share * (lengths[row] + intercept_step), logs, chances)
        for k in range(0, count, WIDTH):
            conjugate = conjugate + load(chances, k) * load(logs, k)
        losses[row, CONJUGATE], chances[own] = lane_sum(conjugate), chances[own] - 1
        for k in range(0, count, WIDTH):
            store(old, k, splat(share) * (load(slopes, k) - load(chances, k)))
            store(slopes, k, load(chances, k))
            store(intercepts, k, load(intercepts, k) + splat(intercept_step) * load(old, k))
        add_outer_product(X, row, old, steps, coef, centre)
    return total, squares, gap

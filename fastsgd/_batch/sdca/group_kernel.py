"""Dual steps for several binary classifiers on one sparse table, each in a lane of its own.

A lane keeps a = |u| for each row. It is stored as u and is never zero, so its sign tells y.
Under the log loss the conjugates follow the slopes in each row of ``duals``.
"""

from typing import Any, NamedTuple

import numpy as np

from fastsgd._batch.sdca.kernel import (
    LENGTH,
    SHARE,
    STEP_ERROR,
    SWEEP_VISITS,
    Cursor,
    next_random,
    shuffle,
)
from fastsgd._jit.compilation import Array, Kernel, Output, helper
from fastsgd._jit.lane_math import (
    LEAST_EXPONENT,
    at_least,
    at_most,
    exp,
    log1p,
    magnitude,
    where_less,
)
from fastsgd._jit.lanes import WIDTH, lane_sum, load, prefetch_near, splat, store
from fastsgd._jit.rows import Rows, prefetch_stored, row_at, stored

LANES = 2 * WIDTH
LEAST_SLOPE = 1e-100
# The rows of ``lanes``. An intercept moves by its step, and is held near its centre.
# A row's gap is negligible by one measure in the sweeps, and by the next epoch's in the check.
INTERCEPT, CENTRE, STEP, SWEPT_GAP, AIM, NEGLIGIBLE, NEXT_NEGLIGIBLE = range(7)
# The weighted sums of a check. The last three are those of the positive rows alone.
GAP, SQUARES, CURVATURE, LOSS, SLOPE, REACH = range(6)
N_TOTALS = 9
_MOST_ROOT_STEPS = 64
_AHEAD = 4  # rows


class MarginLoss(NamedTuple):
    """The log loss, or max(a * (shift - y z) - softness * a^2 / 2) over 0 <= a <= high."""

    is_logistic: bool
    shift: float = 0.0
    high: float = 0.0
    softness: float = 0.0


@helper
def _terms(loss: MarginLoss, agreement: Any) -> tuple[Any, Any, Any]:
    """Return the loss at y z, the size of its slope, and its curvature."""
    zero, one = splat(0.0), splat(1.0)
    if loss.is_logistic:
        tail = exp(at_least(zero - magnitude(agreement), LEAST_EXPONENT))
        larger = one / (one + tail)
        slope = where_less(zero, agreement, tail * larger, larger)
        return log1p(tail) - at_most(agreement, 0.0), slope, tail * larger * larger
    excess, steepness = splat(loss.shift) - agreement, splat(1 / (loss.softness + LEAST_SLOPE))
    slope = at_most(at_least(excess * steepness, 0.0), loss.high)
    curvature = where_less(zero, slope * (splat(loss.high) - slope), steepness, zero)
    return slope * (excess - splat(loss.softness / 2) * slope), slope, curvature


@helper
def _measure(loss: MarginLoss, margins: Any, duals: Array, at: int) -> tuple[Any, ...]:
    """Return y, y z, the old a, the gap of the row, and its `_terms`."""
    signs = where_less(load(duals, at), splat(0.0), splat(1.0), splat(-1.0))
    agreement, old = signs * margins, magnitude(load(duals, at))
    value, slope, curvature = _terms(loss, agreement)
    if loss.is_logistic:
        conjugate = load(duals, at + LANES)
    else:
        conjugate = old * (splat(loss.softness / 2) * old - splat(loss.shift))
    return signs, agreement, old, value + conjugate + old * agreement, value, slope, curvature


@helper
def _step(loss: MarginLoss, margins: Any, width: Any, duals: Array, at: int) -> tuple[Any, Any]:
    """Solve u = loss'(margin - width * (u - old)). Return the gap before, and the fall of u."""
    zero, one = splat(0.0), splat(1.0)
    signs, agreement, old, gap, value, slope, curvature = _measure(loss, margins, duals, at)
    if loss.is_logistic:
        end = agreement
        for _ in range(_MOST_ROOT_STEPS):
            residual = end - agreement - width * (slope - old)
            size, room = magnitude(residual), splat(STEP_ERROR) * magnitude(slope - old)
            is_off = where_less(room, curvature * size - splat(1e-14), one, zero)
            if not lane_sum(where_less(one, size, one, is_off)):
                break
            # From zero, where the slope turns, Newton's steps do not overshoot.
            further = end - residual / (one + width * curvature)
            end = where_less(end * further, zero, zero, further)
            value, slope, curvature = _terms(loss, end)
        store(duals, at + LANES, zero - value - slope * end)
    else:
        pushed = splat(loss.shift) - agreement + width * old
        slope = at_most(pushed / (splat(loss.softness + LEAST_SLOPE) + width), loss.high)
    slope = at_least(slope, LEAST_SLOPE)
    store(duals, at, zero - signs * slope)
    return gap, signs * (slope - old)


@helper
def _margins(X: Rows, row: int, coef: Array, lanes: Array) -> tuple[Any, Any]:
    first, second = load(lanes, INTERCEPT * LANES), load(lanes, INTERCEPT * LANES + WIDTH)
    for entry in stored(X, row):
        x, at = splat(np.float64(X[0][entry])), np.int64(X[1][entry]) * LANES
        first, second = first + x * load(coef, at), second + x * load(coef, at + WIDTH)
    return first, second


@helper
def _prefetch_weights(X: Rows, row: int, coef: Array) -> None:
    for entry in stored(X, row):
        prefetch_near(coef, np.int64(X[1][entry]) * LANES)
        prefetch_near(coef, np.int64(X[1][entry]) * LANES + WIDTH)


@helper
def _add(sums: Array, at: int, values: Any) -> None:
    store(sums, at, load(sums, at) + values)


@helper
def _count_unsettled(gaps: Any, lanes: Array, half: int) -> Any:
    return where_less(load(lanes, NEGLIGIBLE * LANES + half), gaps, splat(1.0), splat(0.0))


@Kernel
def group_sweeps(
    X: Rows,
    row_data: Array,
    loss: MarginLoss,
    steps: Array,
    margin: float,
    coef: Output,
    lanes: Output,
    duals: Output,
    rows: Output,
    cursor: Cursor,
    most_visits: int,
    seed: int,
) -> tuple[int, int, int, float, int]:
    """As `dual_sweeps`, until every lane has met its aim. ``margin`` is a typical one."""
    count, position, n_kept, _ = cursor
    random, n_visits, stride = np.uint64(seed), 0, duals.shape[1]
    while count and n_visits < most_visits:
        if not position:
            for k in range(LANES):
                move, lanes[CENTRE, k] = lanes[INTERCEPT, k] - lanes[CENTRE, k], lanes[INTERCEPT, k]
                lanes[INTERCEPT, k], lanes[SWEPT_GAP, k] = lanes[INTERCEPT, k] + move, 0.0
            random = shuffle(rows, count, random)
        stop = min(count, position + most_visits)
        for i in range(position, stop):
            row, upcoming = row_at(rows, i), row_at(rows, i + _AHEAD)
            prefetch_near(X[2], row_at(rows, i + 2 * _AHEAD))
            prefetch_stored(X, upcoming)
            prefetch_near(row_data, row_data.shape[1] * upcoming)
            for k in range(0, stride, WIDTH):
                prefetch_near(duals, stride * upcoming + k)
            _prefetch_weights(X, row_at(rows, i + 1), coef)
            share, length = splat(row_data[row, SHARE]), splat(row_data[row, LENGTH])
            margins = _margins(X, row, coef, lanes)
            first = second = unsettled = splat(0.0)
            for half in (0, WIDTH):
                step, own = load(lanes, STEP * LANES + half), margins[1] if half else margins[0]
                gap, fall = _step(loss, own, share * (length + step), duals, stride * row + half)
                first, second = second, share * fall
                _add(lanes, INTERCEPT * LANES + half, step * second)
                _add(lanes, SWEPT_GAP * LANES + half, share * gap)
                unsettled = unsettled + _count_unsettled(share * gap, lanes, half)
            random, rows[np.uint64(n_kept)] = next_random(random), row
            n_kept += (lane_sum(unsettled) > 0) | (np.int64(random) < 0)
            if lane_sum(first * first + second * second):
                for entry in stored(X, row):
                    x, at = splat(steps[X[1][entry]] * X[0][entry]), np.int64(X[1][entry]) * LANES
                    _add(coef, at, x * first)
                    _add(coef, at + WIDTH, x * second)
        n_visits, position = n_visits + stop - position + SWEEP_VISITS, stop
        if position == count:
            is_met = True
            for k in range(LANES):
                imbalance = abs(lanes[INTERCEPT, k] - lanes[CENTRE, k]) / (lanes[STEP, k] or 1.0)
                is_met &= not lanes[SWEPT_GAP, k] + margin * imbalance > lanes[AIM, k]
            count, position, n_kept = 0 if is_met else n_kept, 0, 0
    return count, position, n_kept, 0.0, n_visits


@Kernel
def group_check(
    X: Rows,
    start: int,
    stop: int,
    row_data: Array,
    loss: MarginLoss,
    coef: Array,
    lanes: Array,
    duals: Array,
    unsettled: Output,
    totals: Output,
) -> None:
    """Add to the totals of each lane, and note the rows with more than a negligible gap in any."""
    zero = splat(0.0)
    for row in range(start, stop):
        unsettled[row] = False
        if not row_data[row, SHARE]:
            continue
        _prefetch_weights(X, min(row + 2, stop - 1), coef)
        margins, count = _margins(X, row, coef, lanes), zero
        share, root = splat(row_data[row, SHARE]), splat(np.sqrt(row_data[row, LENGTH]))
        for half in (0, WIDTH):
            own, at = margins[1] if half else margins[0], duals.shape[1] * row + half
            signs, _, slope, gap, value, _, curvature = _measure(loss, own, duals, at)
            count = count + _count_unsettled(share * gap, lanes, half)
            _add(totals, GAP * LANES + half, share * gap)
            _add(totals, SQUARES * LANES + half, share * slope * slope)
            _add(totals, CURVATURE * LANES + half, share * curvature)
            for first, weight in ((0, share), (3, where_less(zero, signs, share, zero))):
                _add(totals, (first + LOSS) * LANES + half, weight * value)
                _add(totals, (first + SLOPE) * LANES + half, weight * slope)
                _add(totals, (first + REACH) * LANES + half, weight * slope * root)
        unsettled[row] = lane_sum(count) > 0

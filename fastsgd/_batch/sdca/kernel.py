"""Coordinate steps on the dual variable of each row, and their duality gaps."""

import math
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fastsgd._jit.compilation import Array, Kernel, Output, helper
from fastsgd._jit.formulas import soft_threshold
from fastsgd._jit.lanes import prefetch_near
from fastsgd._jit.loss_calls import SQUARED_ADDRESS, CompiledLoss, loss_terms, smoothed_terms
from fastsgd._jit.rows import (
    Rows,
    add_row,
    add_scaled_row,
    by_layout,
    dot,
    lookahead,
    row_at,
    stored,
)
from fastsgd._jit.threads import CACHED_VALUES

# What all outputs know of a row: its weight, x' M^-1 x, and from HEAD on its whitened columns.
SHARE, LENGTH, HEAD = range(3)
# What one output knows of it: y, the dual variable u, the conjugate loss at u, and its last loss.
TARGET, SLOPE, CONJUGATE, LOSS = range(4)
# The rows of ``head``: whitened weights, their proximal centre, and that term's share of M.
WEIGHTS, CENTRE, PROXIMAL_SHARE = range(3)
SWEEP_VISITS = 16  # What a sweep costs besides its rows, so that a few rows cannot cycle for ever.
STEP_ERROR = 0.25  # A dual step this far from exact still gains over nine tenths.
# A sweep beyond any cache visits neighbours together. Longer runs cost passes on sorted rows.
_LONG_SWEEP, _RUN = 1 << 19, 4

Lasso: TypeAlias = tuple[Array, Array]  # each weight before soft thresholding; its threshold


class Goal(NamedTuple):
    """When sweeps end, and which rows they drop."""

    gap: float
    negligible: float  # a row's gap
    imbalance_price: float  # what a unit of the head's proximal gradient adds to the gap
    sweep_visits: int  # what a sweep counts for besides its rows, which limits the centre's moves


class Cursor(NamedTuple):
    """How far a sweep has come, so that a long one can take several calls."""

    n_rows: int  # zero once the goal is met
    position: int = 0
    n_kept: int = 0
    gap: float = 0.0


@helper
def _dual_step(
    loss: CompiledLoss, y: float, margin: float, old: float, width: float
) -> tuple[float, float, float]:
    """Solve u = loss'(margin - width * (u - old)). Return the loss before, u and its conjugate."""
    before, slope, curvature = loss_terms(loss, y, margin)
    value, end = before, margin
    if slope == old:
        return before, slope, slope * end - value
    if not (loss.smooths_itself or loss.address == SQUARED_ADDRESS):
        for _ in range(3):
            residual = end - margin + width * (slope - old)
            if abs(residual) < 1 and curvature * abs(residual) <= STEP_ERROR * abs(slope - old):
                return before, slope, slope * end - value
            end -= residual / (1 + width * curvature)
            value, slope, curvature = loss_terms(loss, y, end)
    without_row = margin + width * old
    value, slope, _ = smoothed_terms(loss, y, without_row, width)
    return before, slope, slope * (without_row - width * slope / 2) - value


def _sparse_prefetch_weights(X: Rows, row: int, coef: Array) -> None:
    for entry in stored(X, row):
        prefetch_near(coef, np.int64(X[1][entry]))


_prefetch_weights = by_layout(lambda X, row, coef: None, _sparse_prefetch_weights)
prefetch_bounds = by_layout(lambda X, row: None, lambda X, row: prefetch_near(X[2], row))


@helper
def next_random(state: Any) -> Any:
    """Knuth's linear congruential generator. Only its high bits are any good."""
    return state * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)


@helper
def shuffle(rows: Array, count: int, random: Any) -> Any:
    run = _RUN if count > _LONG_SWEEP else 1
    for i in range(1, count // run):
        random = next_random(random)
        j = np.int64(((random >> np.uint64(32)) * np.uint64(i + 1)) >> np.uint64(32))
        for k in range(run):
            rows[i * run + k], rows[j * run + k] = rows[j * run + k], rows[i * run + k]
    return random


@helper
def _move_centre(head: Array) -> None:
    for k in range(head.shape[1]):
        move, head[CENTRE, k] = head[WEIGHTS, k] - head[CENTRE, k], head[WEIGHTS, k]
        head[WEIGHTS, k] += head[PROXIMAL_SHARE, k] * move


@helper
def _imbalance(head: Array) -> float:
    total = 0.0
    for k in range(head.shape[1]):
        total += (head[PROXIMAL_SHARE, k] * (head[WEIGHTS, k] - head[CENTRE, k])) ** 2
    return math.sqrt(total)


@Kernel
def dual_sweeps(
    X: Rows,
    centre: Array,
    row_data: Array,
    loss: CompiledLoss,
    steps: Array,
    goal: Goal,
    lasso: Output | None,
    coef: Output,
    head: Output,
    duals: Output,
    rows: Output,
    cursor: Cursor,
    most_visits: int,
    seed: int,
) -> tuple[int, int, int, float, int]:
    """For each row: maximise the dual over its u; then w <- w - s * (change of u) * M^-1 x.

    M^-1 is ``steps`` column by column, or its only entry for all, and one for the ``head``.
    Each sweep has a new order, and drops half of the rows that look settled from ``rows``.
    Returns the fields of the next cursor, and the number of visits.
    """
    count, position, n_kept, gap = cursor
    ahead, random, n_visits = lookahead(X), np.uint64(seed), 0
    while count and n_visits < most_visits:
        if not position:
            _move_centre(head)
            random = shuffle(rows, count, random)
        stop = min(count, position + most_visits)
        for i in range(position, stop):
            row, upcoming = row_at(rows, i), row_at(rows, i + ahead)
            prefetch_bounds(X, row_at(rows, i + 2 * ahead))
            prefetch_near(duals, duals.shape[1] * upcoming)
            prefetch_near(row_data, row_data.shape[1] * upcoming)
            if len(coef) > 2 * CACHED_VALUES:
                _prefetch_weights(X, row_at(rows, i + ahead // 4), coef)
            margin = dot(X, row, coef, centre, upcoming)
            for k in range(head.shape[1]):
                margin += row_data[row, HEAD + k] * head[WEIGHTS, k]
            share, old = row_data[row, SHARE], duals[row, SLOPE]
            width = share * row_data[row, LENGTH]
            value, slope, conjugate = _dual_step(loss, duals[row, TARGET], margin, old, width)
            own_gap = share * (value + duals[row, CONJUGATE] - old * margin)
            gap, random, rows[np.uint64(n_kept)] = gap + own_gap, next_random(random), row
            n_kept += (own_gap > goal.negligible) | (np.int64(random) < 0)
            if slope == old:
                continue
            duals[row, SLOPE], duals[row, CONJUGATE] = slope, conjugate
            change = share * (old - slope)
            for k in range(head.shape[1]):
                head[WEIGHTS, k] += change * row_data[row, HEAD + k]
            if lasso is not None:
                for entry in stored(X, row):
                    j = X[1][entry]
                    lasso[0][j] += change * steps[j] * X[0][entry]
                    coef[j] = soft_threshold(lasso[0][j], lasso[1][j])
            elif len(steps) == 1:
                add_row(X, row, change * steps[0], coef, centre, upcoming)
            else:
                add_scaled_row(X, row, change, steps, coef, centre)
        n_visits, position = n_visits + stop - position + goal.sweep_visits, stop
        if position == count:
            is_met = gap + goal.imbalance_price * _imbalance(head) <= goal.gap
            count, position, n_kept, gap = 0 if is_met else n_kept, 0, 0, 0.0
    return count, position, n_kept, gap, n_visits


@Kernel
def dual_gaps(
    row_data: Array,
    margins: Array,
    loss: CompiledLoss,
    negligible: float,
    duals: Output,
    unsettled: Output,
) -> tuple[float, float, float, float]:
    """Note each row's loss, and whether its duality gap is more than negligible.

    Returns the weighted sums of the loss, the curvature, u^2 and the gap.
    """
    total = curvature_sum = squares = gap = 0.0
    for i in range(len(margins)):
        share, y, slope = row_data[i, SHARE], duals[i, TARGET], duals[i, SLOPE]
        value, _, curvature = loss_terms(loss, y, margins[i]) if share else (0.0, 0.0, 0.0)
        own_gap = share * (value + duals[i, CONJUGATE] - slope * margins[i])
        duals[i, LOSS], unsettled[i] = value, own_gap > negligible
        total, curvature_sum = total + share * value, curvature_sum + share * curvature
        squares, gap = squares + share * slope * slope, gap + own_gap
    return total, curvature_sum, squares, gap


@Kernel
def take_slopes(margins: Array, loss: CompiledLoss, duals: Output) -> None:
    """Set each row's u to the slope of its loss."""
    for i in range(len(margins)):
        value, slope, _ = loss_terms(loss, duals[i, TARGET], margins[i])
        duals[i, SLOPE], duals[i, CONJUGATE] = slope, slope * margins[i] - value


@Kernel
def shrink_slopes(
    row_data: Array, duals: Array, rows: Array, normal: Array, cuts: Output, sums: Output
) -> tuple[float, float]:
    """Cut each u by the share t = clip(sign(u) * h . normal, 0, 1), for the whitened head h.

    Writes s t u to ``cuts``. Adds to ``sums`` the derivative of sum(s t u h) in ``normal``, then
    sum(s (1 - t) u h) and sum(|s u h|). Returns sum(s t loss) and sum(|s t u| * sqrt(length)).
    """
    size, price, reach = len(normal), 0.0, 0.0
    for i in range(len(rows)):
        row, along = row_at(rows, i), 0.0
        share, slope = row_data[row, SHARE], duals[row, SLOPE]
        for k in range(size):
            along += row_data[row, HEAD + k] * normal[k]
        along *= math.copysign(1.0, slope)
        cut = min(max(along, 0.0), 1.0)
        cuts[i] = share * cut * slope
        price += share * cut * duals[row, LOSS]
        reach += abs(cuts[i]) * math.sqrt(row_data[row, LENGTH])
        for k in range(size):
            term = share * slope * row_data[row, HEAD + k]
            sums[size, k] += (1 - cut) * term
            sums[size + 1, k] += abs(term)
            if cut == along:
                for j in range(k + 1):
                    sums[k, j] += math.copysign(1.0, slope) * term * row_data[row, HEAD + j]
    return price, reach

"""One implicit, diagonally scaled step of FTRL-Proximal per row, at the cost of its non-zeros.

A column's quadratic grows as the root of the rows seen, in that column's own scale, and the
model is the average of the iterates.
"""

import math

import numpy as np

from fastsgd._jit.compilation import Array, Kernel, Output, helper
from fastsgd._jit.lanes import fence
from fastsgd._jit.loss_calls import CompiledLoss, smoothed_terms
from fastsgd._jit.rows import Rows, row_at
from fastsgd._online.ftrl.rows import (
    FACTOR,
    MARGIN,
    SHRINKAGE,
    SLOPE,
    TARGET,
    THRESHOLD,
    VALUE,
    is_jump,
    moved_centre,
    prefetch_rows,
    read_row,
    shrink_after_jump,
)
from fastsgd._online.ftrl.table import (
    COUNT,
    ENTRIES,
    INTERCEPT,
    LASSO,
    LAST_ROW,
    LINEAR,
    QUADRATIC,
    RIDGE,
    SCALE,
    SQUARES,
    STRENGTH,
    STRENGTH_SQUARES,
    catch_up,
    linear_for,
    prox_of,
    weight_of,
)
from fastsgd._online.terms import (
    CURVATURE,
    LOSS,
    MEMORY,
    ROWS,
    SQUARED_SLOPE,
    WEIGHT,
    OnlineRule,
    count_row,
    level_shift,
    loss_in_force,
    loss_share,
    observe_curvature,
    observe_loss,
    observe_residual,
    scoring_terms,
    target_of,
    to_log_odds,
    trusted_share,
)

MAX_L1_ROUNDS = 8


@Kernel
def online_ftrl(
    X: Rows,
    y: Array,
    weights: Array,
    offsets: Array,
    order: Array,
    rounding: float,
    stated_loss: CompiledLoss,
    rule: OnlineRule,
    mix: tuple[float, float],
    state: Output,
    journal: Output,
    journalled: tuple[int, float],
    scratch: Output,
    several: int | None,
    l1_rounds: int | None,
) -> float:
    """Learn from CSR rows whose indices are rows of the table. Return the summed loss, or NaN.

    The first slots hold columns that are mostly non-zero. They are measured from their running
    means, ``centres``, where NaN marks one that has left. The last two arguments are the number
    of outputs and `MAX_L1_ROUNDS`; where they are None, the code for them is not compiled.
    """
    (stats, table, centres), (slots, entries, outputs, uncentred) = state, scratch
    n, loss_sum = np.int64(1) if several is None else several, 0.0
    for position in range(len(order)):
        index = row_at(order, position)
        prefetch_rows(X, row_at(order, position + 1), row_at(order, position + 2), table)
        first_centred, count = read_row(X, index, centres, uncentred, slots, entries)
        weight = weights[index] if len(weights) else 1.0
        count_row(stats, rule, weight)
        stats[ENTRIES] += (count - stats[ENTRIES]) / stats[MEMORY]
        usual_weight = min(weight, stats[WEIGHT] / stats[MEMORY])
        for a in range(first_centred, count):
            entries[a, VALUE] *= abs(entries[a, VALUE]) > rounding * abs(uncentred[slots[a]])
        for k in range(n):
            outputs[TARGET, k], outputs[SHRINKAGE, k] = target_of(y, index, k, n), 0.0
            outputs[MARGIN, k] = offsets[index, k] if len(offsets) else 0.0

        has_jumped = False
        for a in range(count):
            j = slots[a]
            if (j < journalled[0]) & (table[j, LAST_ROW] <= journalled[1]):
                _note_in_journal(table, j, journal)
            _add_to_margins(table, j, n, entries[a], outputs, stats, rule.decay)
            has_jumped |= is_jump(table, j, usual_weight * entries[a, VALUE] ** 2)
        for a in range(1, count if has_jumped else 0):
            j, square = slots[a], usual_weight * entries[a, VALUE] ** 2
            if is_jump(table, j, square):
                loss = loss_in_force(stated_loss, stats, rule)
                shrink_after_jump(
                    table[j], entries[a], square, outputs, stats, loss, rule.classifies
                )
        shift = level_shift(rule, outputs[TARGET, 0], outputs[MARGIN, 0], stats[ROWS])
        table[INTERCEPT, LINEAR] += shift * (table[INTERCEPT, QUADRATIC] or 1.0)
        outputs[MARGIN, 0] += shift
        if several is not None and rule.softmax:
            to_log_odds(outputs[MARGIN])

        observe_residual(stats, rule, outputs[TARGET, 0], outputs[MARGIN, 0])
        loss = loss_in_force(stated_loss, stats, rule)
        loss_sum += weight * _observe(outputs, n, stats, loss, rule)
        if rule.auto_alpha:
            set_automatic_penalty(stats, mix)
        for a in range(first_centred, count):
            j = slots[a]
            is_zero, uncentred[j] = uncentred[j] == 0, 0.0
            centres[j] = moved_centre(table, j, n, entries[a], centres[j], is_zero, stats)
        if stats[CURVATURE] == 0:
            continue

        entries[0, VALUE], width, spread = rule.fit_intercept, 0.0, 0.0
        for a in range(count):
            reach = _count_value(table, slots[a], n, entries[a], weight, stats)
            width, spread = width + reach[0], spread + reach[1]
        spread *= fence(weight / stats[WEIGHT])
        curvatures, check = 0.0, width
        for k in range(n):
            target, margin, reach = outputs[TARGET, k], outputs[MARGIN, k], width
            if l1_rounds is not None:
                row = slots[:count], entries, weight
                margin, reach = _linear_piece(table, row, k, loss, target, margin, l1_rounds)
            slope = smoothed_terms(loss, target, margin, reach)[1]  # It is that after the step.
            slope *= trusted_share(rule, slope, spread)
            outputs[SLOPE, k], check = slope, check + margin + slope
            if not rule.kinked:
                curvatures += scoring_terms(loss, rule, target, margin - reach * slope)[2]
        observe_curvature(stats, rule, curvatures / n)
        if not math.isfinite(check + stats[CURVATURE]):
            return math.nan
        for a in range(count if n > 1 or outputs[SLOPE, 0] else 0):
            _descend(table[slots[a]], n, entries[a], weight, outputs)
    return loss_sum


@helper
def _note_in_journal(table: Array, j: int, journal: Array) -> None:
    """Append a row of the table and its number. ``journal[0, 0]`` counts the rows after it.

    The kernel notes each slot below ``journalled[0]`` that was last visited by ``journalled[1]``.
    """
    journal[0, 0] += 1
    position = np.uint64(journal[0, 0])
    journal[position, 0] = j
    for field in range(table.shape[1]):
        journal[position, 1 + field] = table[j, field]


@helper
def _add_to_margins(
    table: Array, j: int, n: int, entry: Array, outputs: Array, stats: Array, decay: float
) -> None:
    entry[THRESHOLD], entry[FACTOR] = threshold, factor = catch_up(table, j, n, stats, decay)
    value, shrunk = entry[VALUE], stats[RIDGE] * table[j, SCALE] * factor
    for k in range(n):
        part = value * weight_of(table[j, LINEAR + k], threshold, factor)
        outputs[MARGIN, k] += part
        outputs[SHRINKAGE, k] += part * shrunk


@helper
def _observe(outputs: Array, n: int, stats: Array, loss: CompiledLoss, rule: OnlineRule) -> float:
    """Note the mean terms of the outputs in the statistics, and return the row's loss.

    The row is not yet learnt, so its loss is a held-out one. The logarithm of the automatic
    strength takes an Adagrad step on that (compare Baydin and others, 2018).
    """
    row_loss = values = squared_slopes = curvatures = gradient = 0.0
    for k in range(n):
        value, slope, curvature = scoring_terms(loss, rule, outputs[TARGET, k], outputs[MARGIN, k])
        row_loss += loss_share(rule, outputs[TARGET, k], value)
        values, squared_slopes = values + value, squared_slopes + slope * slope
        curvatures, gradient = curvatures + curvature, gradient - slope * outputs[SHRINKAGE, k]
    observe_loss(stats, rule, values / n, squared_slopes / n, curvatures / n)
    if gradient:
        gradient = max(-1.0, min(gradient / (n * stats[LOSS]), 1.0))
        stats[STRENGTH_SQUARES] = rule.decay * stats[STRENGTH_SQUARES] + gradient * gradient
        step = _STRENGTH_RATE * gradient / math.sqrt(stats[STRENGTH_SQUARES])
        stats[STRENGTH] = max(_WEAKEST, min(stats[STRENGTH] * (1 - step), _STRONGEST))
    return row_loss


# The strength is a ratio of noise to signal. The rate is the largest share that a row changes.
FIRST_STRENGTH, _WEAKEST, _STRONGEST, _STRENGTH_RATE = 0.3, 1e-4, 30.0, 0.3


@helper
def set_automatic_penalty(stats: Array, mix: tuple[float, float]) -> None:
    """The lasso is a gradient's standard error, and the ridge some rows at a column's scale."""
    stats[LASSO] = mix[0] * math.sqrt(stats[SQUARED_SLOPE] * stats[WEIGHT] / stats[MEMORY])
    stats[RIDGE] = mix[1] * stats[STRENGTH] * stats[ENTRIES] * stats[CURVATURE]


@helper
def _count_value(
    table: Array, j: int, n: int, entry: Array, weight: float, stats: Array
) -> tuple[float, float]:
    """Add a value to its column's sums, keeping the weights.

    Return how far a unit slope moves the row's margin through it, and the same for all rows.
    """
    column, square = table[j], weight * entry[VALUE] ** 2
    old, squares, count = column[QUADRATIC], column[SQUARES] + square, column[COUNT] + 1
    # As a column grows, weights that suited its old scale must leave the average.
    kept = min(1.0, column[SQUARES] * count / (squares * max(count - 1, 1.0) + 1e-300))
    column[SQUARES], column[COUNT] = squares, count
    # Newton's quadratic, weakened so that steps fall as 1 / sqrt(t), which suits an average.
    quadratic = stats[CURVATURE] * squares * math.sqrt(stats[ENTRIES] / max(count, stats[ENTRIES]))
    if quadratic < 1e-300:
        return 0.0, 0.0
    scale = (j != INTERCEPT) * squares / max(count, 1.0)
    growth = fence(entry[FACTOR] * (quadratic - old + stats[RIDGE] * (scale - column[SCALE])))
    column[QUADRATIC], column[SCALE] = quadratic, scale
    threshold, factor = prox_of(table, j, 1.0, stats[WEIGHT], stats)
    for k in range(LINEAR, LINEAR + n):
        grown = column[k] + weight_of(column[k], entry[THRESHOLD], growth)
        column[k] = grown if old else linear_for(column[k], threshold, factor)
        column[n + k] *= kept
    for k in range(LINEAR, LINEAR + n * ((old != 0) & (threshold != entry[THRESHOLD]))):
        before = weight_of(column[k], entry[THRESHOLD], factor)  # An automatic lasso has grown.
        column[n + k] -= weight_of(column[k], threshold, factor) - before
    entry[THRESHOLD], entry[FACTOR], reach = threshold, factor, fence(square * factor)
    return reach + 0.0 * quadratic, reach * fence(squares * factor)  # An overflow must show.


@helper
def _linear_piece(
    table: Array, row: tuple, k: int, loss: CompiledLoss, y: float, margin: float, rounds: int
) -> tuple[float, float]:
    """Return the start and the width for which an output's step ends on start - width * slope.

    Under L1 a weight at zero does not move at first, so the margin is a piecewise linear
    function of the slope. Newton's method on that function finds the piece.
    """
    (slots, entries, weight), slope, start, last = row, 0.0, margin, math.nan
    for _ in range(rounds):
        move = width = 0.0
        for a, j in enumerate(slots):
            value, threshold, factor = entries[a, VALUE], entries[a, THRESHOLD], entries[a, FACTOR]
            if table[j, QUADRATIC] > 0:
                before = table[j, LINEAR + k]
                after = before - weight * slope * value
                change = weight_of(after, threshold, factor) - weight_of(before, threshold, factor)
                move += value * change
                width += weight * value * value * factor * (abs(after) >= threshold)
        if width == last:
            break
        start, last = margin + move + width * slope, width
        slope = smoothed_terms(loss, y, start, width)[1]
    return start, last


@helper
def _descend(column: Array, n: int, entry: Array, weight: float, outputs: Array) -> None:
    value, threshold, factor = weight * entry[VALUE], entry[THRESHOLD], entry[FACTOR]
    for k in range(n if column[QUADRATIC] > 0 else 0):
        before = column[LINEAR + k]
        column[LINEAR + k] = after = before - value * outputs[SLOPE, k]
        change = weight_of(after, threshold, factor) - weight_of(before, threshold, factor)
        column[LINEAR + n + k] -= change

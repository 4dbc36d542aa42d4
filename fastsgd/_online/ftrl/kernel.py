"""One implicit, diagonally scaled step of FTRL-Proximal per row, at the cost of its non-zeros.

A column's quadratic grows as the root of the rows seen, in that column's own scale, and the
model is the average of the iterates.
"""

import math

import numpy as np

from fastsgd._jit.compilation import Array, Kernel, Output, helper
from fastsgd._jit.lanes import fence
from fastsgd._jit.loss_calls import CompiledLoss, smoothed_terms
from fastsgd._jit.rows import Rows
from fastsgd._online.ftrl.rows import (
    FACTOR,
    THRESHOLD,
    VALUE,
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
    Row,
    catch_up,
    prox_of,
    row_of,
    weight_of,
)
from fastsgd._online.terms import (
    CURVATURE,
    JUMP,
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
# The strength is a ratio of noise to signal. The rate is the largest share that a row changes.
FIRST_STRENGTH, _WEAKEST, _STRONGEST, _STRENGTH_RATE = 0.3, 1e-4, 100.0, 0.3
_WILD_GRADIENT = 100.0  # in typical losses. A larger one would end the tuning.
# Over this much of a classifier's margin, a parabola stands in for the search of an implicit step.
_SHORT_MOVE = 0.5
N_OUTPUT_ROWS = 5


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
    means, ``centres``, where NaN marks one that has left. A slot below ``journalled[0]`` that was
    last visited by row ``journalled[1]`` is noted in the journal before it changes. The last two
    arguments are the number of outputs and `MAX_L1_ROUNDS`; None leaves their code uncompiled.
    """
    (all_stats, table, centres), (slots, entries, outputs, uncentred) = state, scratch
    stats, intercept = row_of(all_stats, 0), row_of(table, INTERCEPT)
    targets, margins, slopes = row_of(outputs, 0), row_of(outputs, 1), row_of(outputs, 2)
    curvatures, shrinkages = row_of(outputs, 3), row_of(outputs, 4)
    n, loss_sum, slots[0] = np.int64(1) if several is None else several, 0.0, INTERCEPT
    for position in range(len(order)):
        index = order[position]
        if position + 2 < len(order):
            prefetch_rows(X, order[position + 1], order[position + 2], table)
        first_centred = count = read_row(X, index, centres, uncentred, slots, entries)
        for j in range(1, len(centres)):
            value = uncentred[j] - centres[j]
            if not math.isnan(value):
                row_of(entries, count)[VALUE] = value * (abs(value) > rounding * abs(centres[j]))
                slots[count], count = j, count + 1
        weight, row_of(entries, 0)[VALUE] = weights[index] if len(weights) else 1.0, 1.0
        count_row(stats, rule, weight)
        stats[ENTRIES] += (count - stats[ENTRIES]) / stats[MEMORY]
        for k in range(n):
            targets[k], shrinkages[k] = target_of(y, index, k, n), 0.0
            margins[k] = offsets[index, k] if len(offsets) else 0.0

        usual_weight, has_jumped = min(weight, stats[WEIGHT] / stats[MEMORY]), False
        for a in range(count):
            column, entry = row_of(table, slots[a]), row_of(entries, a)
            if (slots[a] < journalled[0]) & (column[LAST_ROW] <= journalled[1]):
                _note_in_journal(slots[a], column, n, journal)
            entry[THRESHOLD], entry[FACTOR] = catch_up(column, a > 0, n, stats, rule.decay)
            _add_to_margins(column, entry, n, stats[RIDGE], margins, shrinkages)
            has_jumped |= _is_jump(column, usual_weight * entry[VALUE] * entry[VALUE])
        loss = loss_in_force(stated_loss, stats, rule)
        for a in range(1, count * has_jumped):
            column, entry = row_of(table, slots[a]), row_of(entries, a)
            square = usual_weight * entry[VALUE] * entry[VALUE]
            if _is_jump(column, square):
                # A label cannot bear a weight out, as a wild margin may have the right sign.
                least_harm = math.inf if rule.classifies else JUMP * JUMP * stats[LOSS]
                shrink_after_jump(column, entry, n, square, targets, margins, least_harm, loss)
        shift = level_shift(rule, targets[0], margins[0], stats[ROWS])
        intercept[LINEAR] += shift * (intercept[QUADRATIC] or 1.0)
        margins[0] += shift
        if several is not None and rule.softmax:
            to_log_odds(outputs[1])

        observe_residual(stats, rule, targets[0], margins[0])
        loss = loss_in_force(stated_loss, stats, rule)
        loss_sum += weight * _observe(
            targets, margins, shrinkages, n, stats, loss, rule, slopes, curvatures
        )
        if rule.auto_alpha:
            set_automatic_penalty(stats, mix)
        for a in range(first_centred, count):
            j, entry = slots[a], row_of(entries, a)
            is_zero, uncentred[j], column = uncentred[j] == 0, 0.0, row_of(table, j)
            centres[j] = moved_centre(column, entry, n, intercept, centres[j], is_zero, stats)
        if stats[CURVATURE] == 0:
            continue

        row_of(entries, 0)[VALUE], width, spread = rule.fit_intercept, 0.0, 0.0
        for a in range(count):
            column, entry = row_of(table, slots[a]), row_of(entries, a)
            reach = _count_value(column, a > 0, entry, n, weight, stats, l1_rounds)
            width, spread = width + reach, spread + reach * fence(column[SQUARES] * entry[FACTOR])
        spread *= fence(weight / stats[WEIGHT])
        curvature_sum, check = 0.0, width
        may_linearise = rule.auto_alpha & rule.classifies & (not rule.kinked) & (l1_rounds is None)
        for k in range(n):
            margin, reach = margins[k], width
            if l1_rounds is not None:
                row = slots[:count], entries, weight
                margin, reach = _linear_piece(table, row, k, loss, targets[k], margin, l1_rounds)
            if may_linearise and abs(reach * slopes[k]) < _SHORT_MOVE:
                slope = slopes[k] / (1 + reach * curvatures[k])
            else:
                slope = smoothed_terms(loss, targets[k], margin, reach)[1]  # That after the step.
                slope *= trusted_share(rule, slope, spread)
                if not rule.kinked:
                    curvatures[k] = scoring_terms(loss, rule, targets[k], margin - reach * slope)[2]
            slopes[k], check = weight * slope, check + margin + slope
            curvature_sum += curvatures[k]
        observe_curvature(stats, rule, curvature_sum / n)
        if not math.isfinite(check + stats[CURVATURE]):
            return math.nan
        if n > 1 or slopes[0]:
            for a in range(count):
                _descend(row_of(table, slots[a]), row_of(entries, a), n, slopes)
    return loss_sum


@helper
def _note_in_journal(slot: int, column: Row, n: int, journal: Array) -> None:
    """Append a slot and its row of the table. The journal's first number counts its entries."""
    head = row_of(journal, 0)
    head[0] += 1
    note = row_of(journal, np.int64(head[0]))
    note[0] = slot
    for field in range(LINEAR + 2 * n):
        note[1 + field] = column[field]


@helper
def _add_to_margins(
    column: Row, entry: Row, n: int, ridge: float, margins: Row, shrinkages: Row
) -> None:
    """``shrinkages`` are what the automatic ridge takes from the margins."""
    value, threshold, factor = entry[VALUE], entry[THRESHOLD], entry[FACTOR]
    shrunk = ridge * column[SCALE] * factor
    for k in range(n):
        part = value * weight_of(column[LINEAR + k], threshold, factor)
        margins[k] += part
        shrinkages[k] += part * shrunk


@helper
def _is_jump(column: Row, square: float) -> bool:
    limit = JUMP * JUMP * column[SQUARES]
    return (square * min(column[COUNT], 1.0) > limit) & (limit > 0)  # Both may have faded.


@helper
def _observe(
    targets: Row,
    margins: Row,
    shrinkages: Row,
    n: int,
    stats: Row,
    loss: CompiledLoss,
    rule: OnlineRule,
    slopes: Row,
    curvatures: Row,
) -> float:
    """Write the terms of the outputs, note their means in the statistics, and return the loss.

    The row is not yet learnt, so its loss is a held-out one. The logarithm of the automatic
    strength takes an Adagrad step on that (compare Baydin and others, 2018).
    """
    row_loss = values = squared_slopes = curvature_sum = gradient = 0.0
    for k in range(n):
        value, slope, curvature = scoring_terms(loss, rule, targets[k], margins[k])
        row_loss += loss_share(rule, targets[k], value)
        values, squared_slopes = values + value, squared_slopes + slope * slope
        slopes[k], curvatures[k] = slope, curvature
        curvature_sum, gradient = curvature_sum + curvature, gradient - slope * shrinkages[k]
    observe_loss(stats, rule, values / n, squared_slopes / n, curvature_sum / n)
    if gradient:
        gradient = max(-_WILD_GRADIENT, min(gradient / (n * stats[LOSS]), _WILD_GRADIENT))
        stats[STRENGTH_SQUARES] = rule.decay * stats[STRENGTH_SQUARES] + gradient * gradient
        step = _STRENGTH_RATE * gradient / math.sqrt(stats[STRENGTH_SQUARES])
        stats[STRENGTH] = max(_WEAKEST, min(stats[STRENGTH] * (1 - step), _STRONGEST))
    return row_loss


@helper
def set_automatic_penalty(stats: Row, mix: tuple[float, float]) -> None:
    """The lasso is a gradient's standard error, and the ridge some rows at a column's scale."""
    stats[LASSO] = mix[0] * math.sqrt(stats[SQUARED_SLOPE] * stats[WEIGHT] / stats[MEMORY])
    stats[RIDGE] = mix[1] * stats[STRENGTH] * stats[ENTRIES] * stats[CURVATURE]


@helper
def _count_value(
    column: Row,
    is_penalised: bool,
    entry: Row,
    n: int,
    weight: float,
    stats: Row,
    l1_rounds: int | None,
) -> float:
    """Add a value to its column's sums, keeping the weights. Return what it adds to the width."""
    square, old, old_threshold = (
        weight * entry[VALUE] * entry[VALUE],
        column[QUADRATIC],
        entry[THRESHOLD],
    )
    squares, count, entries = column[SQUARES] + square, column[COUNT] + 1, stats[ENTRIES]
    # As a column grows, weights that suited its old scale must leave the average.
    kept = min(1.0, column[SQUARES] * count / (squares * max(count - 1, 1.0) + 1e-300))
    column[SQUARES], column[COUNT], per_count = squares, count, 1 / max(count, 1.0)
    # Newton's quadratic, weakened so that steps fall as 1 / sqrt(t), which suits an average.
    quadratic = stats[CURVATURE] * squares * math.sqrt(min(entries * per_count, 1.0))
    if quadratic < 1e-300:
        return 0.0
    scale = is_penalised * squares * per_count
    growth = fence(entry[FACTOR] * (quadratic - old + stats[RIDGE] * (scale - column[SCALE])))
    column[QUADRATIC], column[SCALE] = quadratic, scale
    threshold, factor = prox_of(column, is_penalised, 1.0, stats[WEIGHT], stats)
    entry[THRESHOLD], entry[FACTOR] = threshold, factor
    for k in range(LINEAR, LINEAR + n):
        if old:
            column[k] += weight_of(column[k], old_threshold, growth)
        else:  # Until now the linear term was the weight.
            column[k] = column[k] / factor + math.copysign(threshold, column[k]) * (column[k] != 0)
        column[n + k] *= kept
        if l1_rounds is not None and old:  # The average must know what a larger lasso takes.
            before = weight_of(column[k], old_threshold, factor)
            column[n + k] -= weight_of(column[k], threshold, factor) - before
    return fence(square * factor) + 0.0 * quadratic  # An overflow must show.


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
            column, entry = row_of(table, j), row_of(entries, a)
            value, threshold, factor = entry[VALUE], entry[THRESHOLD], entry[FACTOR]
            if column[QUADRATIC] > 0:
                before = column[LINEAR + k]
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
def _descend(column: Row, entry: Row, n: int, slopes: Row) -> None:
    value, threshold, factor = entry[VALUE], entry[THRESHOLD], entry[FACTOR]
    if column[QUADRATIC] > 0:
        for k in range(n):
            before = column[LINEAR + k]
            column[LINEAR + k] = after = before - value * slopes[k]
            change = weight_of(after, threshold, factor) - weight_of(before, threshold, factor)
            column[LINEAR + n + k] -= change

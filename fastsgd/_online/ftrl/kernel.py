"""One implicit, diagonally scaled step of FTRL-Proximal per row, at the cost of its non-zeros.

A column's pull grows as the root of the rows seen, in that column's own scale, and the
model is the average of the iterates.
"""

import math

from fastsgd._jit.compilation import Array, Kernel, Output, helper
from fastsgd._jit.lanes import fence
from fastsgd._jit.loss_calls import CompiledLoss, smoothed_terms
from fastsgd._jit.rows import Rows, row_at
from fastsgd._online.ftrl.rows import (
    Row,
    is_jump,
    prefetch_rows,
    read_row,
    recentre,
    shrink_after_jumps,
    usual_weight,
)
from fastsgd._online.ftrl.table import (
    COUNT,
    INTERCEPT,
    LAST_ROW,
    PULL,
    SQUARES,
    Table,
    catch_up,
    drive_for,
    note_in_journal,
    prox_of,
    scaled,
    unpacked,
    weight_of,
)
from fastsgd._online.terms import (
    CURVATURE,
    MEMORY,
    N_STATS,
    ROWS,
    WEIGHT,
    OnlineRule,
    count_row,
    level_shift,
    loss_share,
    observe_curvature,
    observe_loss,
    scoring_terms,
    target_of,
    to_log_odds,
    trusted_share,
)

ENTRIES = N_STATS  # Beside the running statistics: the mean number of non-zeros in a row.
_MAX_L1_ROUNDS = 8


@Kernel
def online_ftrl(
    X: Rows,
    y: Array,
    weights: Array,
    order: Array,
    loss: CompiledLoss,
    rule: OnlineRule,
    stats: Output,
    arrays: Output,
    centres: Output,
    journal: Output,
    journal_limits: tuple[int, float],
    scratch: Output,
    several_outputs: int | None,
) -> float:
    """Learn from CSR rows whose indices are rows of the table. Return the summed loss, or NaN.

    The first slots hold columns that are mostly non-zero. They are measured from their running
    means, ``centres``, where NaN marks one that has left. A slot below ``journal_limits[0]``,
    last visited by row ``journal_limits[1]``, is noted in the journal before it changes.
    """
    table = unpacked(arrays[0]) if several_outputs is None else arrays
    (slots, values, uncentred, numbers), loss_sum = scratch, 0.0
    n = table[1].shape[1]
    targets, margins, slopes = numbers[0, :n], numbers[1, :n], numbers[2, :n]
    for position, index in enumerate(order):
        prefetch_rows(X, row_at(order, position + 1), row_at(order, position + 2), arrays)
        weight = weights[index] if len(weights) else 1.0
        if weight == 0:
            continue
        count = read_row(X, index, centres, uncentred, slots, values)
        row = Row(slots[:count], values[:count], weight, targets, margins, slopes)
        for k in range(n):
            targets[k] = target_of(y, index, k, n)
        count_row(stats, rule, weight)
        stats[ENTRIES] += (count - stats[ENTRIES]) / stats[MEMORY]

        has_jumped = _predict(row, table, stats, rule, journal, journal_limits)
        if has_jumped:
            shrink_after_jumps(row, table, stats, loss, rule)
        shift = level_shift(rule, targets[0], margins[0], stats[ROWS])
        table[1][INTERCEPT, 0] += shift * (table[0][INTERCEPT, PULL] or 1.0)
        margins[0] += shift
        loss_sum += weight * _observe(row, stats, loss, rule)
        recentre(row, table, stats, rule, centres, uncentred)
        if stats[CURVATURE] != 0:
            width, spread = _raise_pulls(row, table, stats, rule)
            if not _find_slopes(row, table, stats, loss, rule, width, spread):
                return math.nan
            _descend(row, table, stats, rule)
    return loss_sum


@helper
def _predict(
    row: Row,
    table: Table,
    stats: Array,
    rule: OnlineRule,
    journal: Array,
    journal_limits: tuple[int, float],
) -> bool:
    """Bring the row's columns up to date and find its margins. Return whether any has jumped."""
    (fields, drive, _), margins, has_jumped = table, row.margins, False
    weight = usual_weight(row, stats)
    for k in range(len(margins)):
        margins[k] = 0.0
    for a in range(len(row.slots)):
        j, value = row.slots[a], row.values[a]
        if (j < journal_limits[0]) & (fields[j, LAST_ROW] <= journal_limits[1]):
            note_in_journal(table, j, journal)
        prox = catch_up(table, j, stats, rule)
        for k in range(len(margins)):
            margins[k] += value * weight_of(drive[j, k], prox)
        has_jumped |= is_jump(fields, j, weight * value * value)
    return has_jumped


@helper
def _observe(row: Row, stats: Array, loss: CompiledLoss, rule: OnlineRule) -> float:
    """Note the mean terms of the outputs in the statistics, and return the row's loss."""
    n, margins = len(row.margins), row.slopes  # The slopes are free until the step.
    for k in range(n):
        margins[k] = row.margins[k]
    if rule.softmax:
        to_log_odds(margins)
    row_loss = values = squared_slopes = curvatures = 0.0
    for k in range(n):
        value, slope, curvature = scoring_terms(loss, rule, row.targets[k], margins[k])
        row_loss += loss_share(rule, row.targets[k], value)
        values, squared_slopes = values + value, squared_slopes + slope * slope
        curvatures += curvature
    observe_loss(stats, rule, values / n, squared_slopes / n, curvatures / n)
    return row_loss


@helper
def _raise_pulls(row: Row, table: Table, stats: Array, rule: OnlineRule) -> tuple[float, float]:
    """Count the row's values, keeping the weights.

    Return how far a unit slope moves its margins, and the mean square of that for all rows.
    """
    (fields, drive, lag), spread = table, 0.0
    width, curvature, entries, total = 0.0, stats[CURVATURE], stats[ENTRIES], stats[WEIGHT]
    for a in range(len(row.slots)):
        j, square = row.slots[a], row.weight * row.values[a] ** 2
        old, squares, count = fields[j, PULL], fields[j, SQUARES] + square, fields[j, COUNT] + 1
        # As a column grows, weights that suited its old scale must leave the average.
        kept = min(1.0, fields[j, SQUARES] * count / (squares * max(count - 1, 1.0) + 1e-300))
        fields[j, SQUARES], fields[j, COUNT] = squares, count
        # Newton's pull, weakened so that steps fall as 1 / sqrt(t), which suits an average.
        pull = curvature * squares * math.sqrt(entries / max(count, entries))
        if pull < 1e-300:
            continue
        before, after = prox_of(old, j, total, rule), prox_of(pull, j, total, rule)
        fields[j, PULL], anchor = pull, scaled(before, pull - old)
        for k in range(drive.shape[1]):
            anchored = drive[j, k] + weight_of(drive[j, k], anchor)
            drive[j, k] = anchored if old else drive_for(drive[j, k], after)
            lag[j, k] *= kept
        reach = fence(square * after[1])
        width += reach + 0.0 * pull  # An overflow must show.
        spread += reach * fence(squares * after[1])
    return width, spread * fence(row.weight / total)


@helper
def _find_slopes(
    row: Row,
    table: Table,
    stats: Array,
    loss: CompiledLoss,
    rule: OnlineRule,
    width: float,
    spread: float,
) -> bool:
    """Find each output's slope at the end of its step. Return whether all is finite.

    Under L1 a weight at zero does not move at first, so the margin is a piecewise linear
    function of the slope. Newton's method on that function finds the piece.
    """
    if rule.softmax:
        to_log_odds(row.margins)
    curvatures, check = 0.0, width
    for k, target in enumerate(row.targets):
        slope, move, reach = 0.0, 0.0, width
        for attempt in range(_MAX_L1_ROUNDS if rule.l1 else 1):
            if rule.l1:
                last = reach
                move, reach = _response(row, table, stats, rule, k, slope)
                if attempt and reach == last:
                    break
            start = row.margins[k] + move + reach * slope
            slope = smoothed_terms(loss, target, start, reach)[1]
        slope *= trusted_share(rule, slope, spread)
        row.slopes[k], check = slope, check + start + slope
        if not rule.kinked:
            curvatures += scoring_terms(loss, rule, target, start - reach * slope)[2]
    observe_curvature(stats, rule, curvatures / len(row.targets))
    return math.isfinite(check + stats[CURVATURE])


@helper
def _response(
    row: Row, table: Table, stats: Array, rule: OnlineRule, k: int, slope: float
) -> tuple[float, float]:
    """Return how far a step with this slope moves a margin, and minus the derivative of that."""
    fields, drive, _ = table
    move = width = 0.0
    for a in range(len(row.slots)):
        j, value = row.slots[a], row.values[a]
        if fields[j, PULL] > 0:
            prox = prox_of(fields[j, PULL], j, stats[WEIGHT], rule)
            stepped = drive[j, k] - row.weight * slope * value
            move += value * (weight_of(stepped, prox) - weight_of(drive[j, k], prox))
            width += row.weight * value * value * prox[1] * (abs(stepped) >= prox[0])
    return move, width


@helper
def _descend(row: Row, table: Table, stats: Array, rule: OnlineRule) -> None:
    fields, drive, lag = table
    if len(row.slopes) == 1 and row.slopes[0] == 0:
        return
    for a in range(len(row.slots)):
        j, value = row.slots[a], row.weight * row.values[a]
        if fields[j, PULL] > 0:
            prox = prox_of(fields[j, PULL], j, stats[WEIGHT], rule)
            for k in range(len(row.slopes)):
                before, after = drive[j, k], drive[j, k] - value * row.slopes[k]
                drive[j, k] = after
                lag[j, k] -= weight_of(after, prox) - weight_of(before, prox)

"""One implicit Newton step per row, with a running curvature matrix A = U' D U for each output.

An implicit step cannot overshoot (Toulis and Airoldi, 2017).
For the squared loss this is recursive least squares. Keeping the factors of A
(Gentleman, 1973) instead of its inverse makes it indifferent to column scales.
Columns are measured from their running mean, weighted as in A, so the intercept stands apart.
"""

import math

from fastsgd._jit.compilation import Array, Kernel, Output, helper
from fastsgd._jit.lanes import WIDTH, fence, lane_sum, load, splat, store
from fastsgd._jit.loss_calls import CompiledLoss, smoothed_terms
from fastsgd._jit.rows import Rows, add_row
from fastsgd._online.terms import (
    CURVATURE,
    LOSS,
    MEMORY,
    N_STATS,
    ROWS,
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

# An output's state is a matrix with these rows, padded to whole lanes. EXTENT is the size of a
# column that its prior was made for. The next four are sums over the rows: of a column's non-zeros,
# its weighted squares, and an automatic penalty. PIVOTS is D, and U, without its unit diagonal,
# starts at FACTOR. ROW and WORK are scratch.
STATS, MODEL, MEAN, EXTENT, NON_ZEROS, SQUARES, RIDGE, LASSO, PIVOTS, ROW, WORK, FACTOR = range(12)
# Beside the running statistics: the margin at the mean, and its curvature; the least value of
# twice the quadratic; the weight of rows that a stated L2 penalty in A already answers for; the
# mean curvature of a smoothed kink; and the row at which an automatic penalty is next chosen.
LEVEL, LEVEL_PIVOT, MINIMUM, RIDGE_WEIGHT, KINK, NEXT_CHOICE = range(N_STATS, N_STATS + 6)

# A column's prior, in rows at its largest value so far. The squared loss needs next to none.
PRIOR_ROWS, _SQUARED_PRIOR_ROWS = 0.25, 1e-11
# Adding the L2 penalty to A costs as much as d / 4 rows, so it is added ahead: for a share of the
# rows so far, and for at least this many rows per entry of A, which at 300 columns is that cost.
_RIDGE_SLACK, _RIDGE_ROWS_PER_ENTRY = 0.025, 1e-3
# Under softmax the classes step at once, as if alone. But a class's rivals move its odds as far
# again, and the whole Hessian is once to twice its diagonal.
_SOFTMAX_WIDTH, _SOFTMAX_CURVATURE = 2.0, 1.5
# Until this many rows for each column, too few lie near a kink to judge a penalty by. So every
# row counts with half the mean curvature.
_KINK_ROWS = 200
_SLIVER, _TINY = 1e-6, 1e-300


@Kernel
def online_newton(
    X: Rows,
    y: Array,
    weights: Array,
    offsets: Array,
    order: Array,
    rounding: float,
    loss: CompiledLoss,
    rule: OnlineRule,
    l2: float,
    states: Output,
    models: Output,
) -> float:
    """For each row: w <- w - s * loss'(y, x . w_new) * A^-1 x, then A <- A + s * h * x x'.

    Writes a row of ``models`` for each output. Returns the summed loss, or NaN for bad data.
    """
    n_outputs, d = len(models), models.shape[1] - 1
    margins = models.reshape(-1)[:n_outputs]  # Scratch until the end.
    together = n_outputs if rule.softmax else 1  # One at a time, a state stays in the cache.
    loss_sum = 0.0
    for first in range(0, n_outputs, together):
        for row in order:
            weight = weights[row] if len(weights) else 1.0
            for k in range(first, first + together):
                margins[k] = _read_row(states[k], d, X, row, rounding)
                margins[k] += offsets[row, k] if len(offsets) else 0.0
                if not math.isfinite(margins[k]):
                    return math.nan
            if rule.softmax:
                to_log_odds(margins)
            for k in range(first, first + together):
                state, target = states[k], target_of(y, row, k, n_outputs)
                value = _learn_row(state, d, target, margins[k], weight, loss, rule)
                loss_sum += weight * loss_share(rule, target, value)
                is_due = state[STATS, WEIGHT] > (1 + _RIDGE_SLACK) * state[STATS, RIDGE_WEIGHT]
                if l2 and is_due and state[STATS, CURVATURE]:
                    _add_ridge(state, d, l2)
    for k in range(n_outputs):
        if not _write_model(states[k], d, models[k]):
            return math.nan
    return loss_sum


@helper
def _read_row(state: Array, d: int, X: Rows, row: int, rounding: float) -> float:
    """Put the row in ROW, measured from the mean, and return its margin."""
    model, mean, non_zeros, x = state[MODEL], state[MEAN], state[NON_ZEROS], state[ROW]
    _clear(x)
    add_row(X, row, 1.0, x, None, row)
    margin, squares = state[STATS, LEVEL], 0.0
    for j in range(d):
        non_zeros[j] += x[j] != 0
        deviation = x[j] - mean[j]
        x[j] = 0.0 if abs(deviation) <= rounding * abs(mean[j]) else deviation
        margin += x[j] * model[j]
        squares += x[j] * x[j]
    return margin if math.isfinite(squares) else math.nan


@helper
def _learn_row(
    state: Array,
    d: int,
    y: float,
    margin: float,
    weight: float,
    loss: CompiledLoss,
    rule: OnlineRule,
) -> float:
    """Take the step for the row in ROW, and return its loss from before."""
    stats = state[STATS]
    if stats[ROWS] == 0 and rule.fit_intercept:
        _move_mean(state, d, 1.0)
        _clear(state[ROW])
    # Other losses are expanded around models that were still poor, so early rows must fade.
    weight *= 1.0 if rule.quadratic else math.sqrt(stats[ROWS] + 1)
    count_row(stats, rule, weight)
    if rule.decay < 1:
        _forget(state, d, rule.decay)
    for j in range(d):
        state[SQUARES, j] += weight * state[ROW, j] ** 2
    shift = level_shift(rule, y, margin, stats[ROWS])
    stats[LEVEL], margin = stats[LEVEL] + shift, margin + shift
    observe_residual(stats, rule, y, margin)
    loss = loss_in_force(loss, stats, rule)
    value, slope, curvature = scoring_terms(loss, rule, y, margin)
    observe_loss(stats, rule, value, slope * slope, curvature)
    if stats[CURVATURE] != 0:
        _widen_prior(state, d, _SQUARED_PRIOR_ROWS if rule.quadratic else PRIOR_ROWS)
        curvature = _step(state, d, y, margin, slope, weight, loss, rule)
    _add_row(state, d, weight * curvature * (stats[CURVATURE] != 0), rule)
    return value


@helper
def _step(
    state: Array,
    d: int,
    y: float,
    margin: float,
    slope: float,
    weight: float,
    loss: CompiledLoss,
    rule: OnlineRule,
) -> float:
    """Move the model, and return the curvature with which the row counts."""
    stats, share = state[STATS], 1.0
    if slope != 0:
        _copy(state[ROW], state[WORK])
        of_level = 1 / stats[LEVEL_PIVOT] if rule.fit_intercept else 0.0
        width = weight * (_solve(state, d) + of_level) * (_SOFTMAX_WIDTH if rule.softmax else 1.0)
        after = smoothed_terms(loss, y, margin, width)[1]  # It is the slope after the step.
        share = trusted_share(rule, after, weight * width / (stats[WEIGHT] * stats[CURVATURE]))
        _move(state, d, share * weight * after)
        stats[LEVEL] -= share * weight * after * of_level
        stats[MINIMUM] += weight * slope * after if rule.quadratic else 0.0
        # A step that ends on a kink must count as just short of it, whatever the rounding.
        margin -= width * after * (1 - _SLIVER * rule.kinked)
    if rule.kinked:
        curvature = smoothed_terms(loss, y, margin, 0.5 / stats[CURVATURE])[2]
        stats[KINK] += (curvature - stats[KINK]) * min(4 / (stats[MEMORY] + 3), 1.0)
        if rule.auto_alpha and stats[MEMORY] < _KINK_ROWS * d:
            curvature = (curvature + stats[KINK]) / 2
    else:  # A row counts as far as it was followed.
        curvature = share * share * scoring_terms(loss, rule, y, margin)[2]
    observe_curvature(stats, rule, curvature)
    return curvature * (_SOFTMAX_CURVATURE if rule.softmax else 1.0)


@helper
def _add_row(state: Array, d: int, weight: float, rule: OnlineRule) -> None:
    """Add the row in ROW to the mean and to A (West, 1979)."""
    stats = state[STATS]
    if rule.fit_intercept:
        earlier, total = stats[LEVEL_PIVOT], max(stats[LEVEL_PIVOT] + weight, _TINY)
        share = weight / total
        if not rule.quadratic and _ignores_row(state, d):
            share = max(share, 1 / stats[MEMORY])  # Else the mean would stay at the first row.
        _move_mean(state, d, share)
        stats[LEVEL_PIVOT], weight = earlier + weight, weight * fence(earlier / total)
    _add_outer_product(state, d, state[ROW], 0, weight)


@helper
def _move_mean(state: Array, d: int, share: float) -> None:
    """Move the mean a share of the way to the row in ROW, keeping all margins."""
    mean, model, x, change = state[MEAN], state[MODEL], state[ROW], 0.0
    for j in range(d):
        mean[j] += share * x[j]
        change += x[j] * model[j]
    state[STATS, LEVEL] += share * change


@helper
def _write_model(state: Array, d: int, model: Array) -> bool:
    """Return whether all is finite."""
    check, intercept = 0.0, state[STATS, LEVEL]
    for j in range(d):
        model[j] = state[MODEL, j]
        intercept -= state[MEAN, j] * state[MODEL, j]
        check += state[PIVOTS, j]
    model[d] = intercept
    _clear(state[ROW])  # Either would give the last row away in a pickle.
    _clear(state[WORK])
    return math.isfinite(check + intercept)


@helper
def _forget(state: Array, d: int, decay: float) -> None:
    """Let A fade. The extents shrink with the priors, which are thus renewed in time."""
    for position in range(LEVEL_PIVOT, RIDGE_WEIGHT + 1):
        state[STATS, position] *= decay
    shrinkage = math.sqrt(decay)
    for j in range(d):
        state[PIVOTS, j] = max(decay * state[PIVOTS, j], _TINY)
        state[EXTENT, j] *= shrinkage
    for row in range(NON_ZEROS, LASSO + 1):
        for j in range(d):
            state[row, j] *= decay


@helper
def _widen_prior(state: Array, d: int, prior_rows: float) -> None:
    """Tie a weight to where it is whenever its column goes twice as far out as ever before.

    A weight learnt on smaller values may be wrong by its whole size, so a move that large
    never costs more than the loss of a typical row.
    """
    stats = state[STATS]
    row_weight, creep = stats[WEIGHT] / stats[MEMORY], 1 / stats[ROWS]
    stats[LEVEL_PIVOT] = max(stats[LEVEL_PIVOT], row_weight * prior_rows * stats[CURVATURE], _TINY)
    for j in range(d):
        size, extent = abs(state[ROW, j]), state[EXTENT, j]
        if size > 2 * extent:
            state[EXTENT, j] = size
            strength = prior_rows * stats[CURVATURE] * size * size
            if strength * state[MODEL, j] ** 2 > 2 * stats[LOSS] > 0:
                strength = 2 * stats[LOSS] / state[MODEL, j] ** 2
            _add_to_diagonal(state, d, j, max(row_weight * strength, _TINY))
        else:  # The extents must not stay a copy of an early row.
            state[EXTENT, j] = extent + creep * max(size - extent, 0.0)


@helper
def _add_ridge(state: Array, d: int, l2: float) -> None:
    """Add more of the L2 penalty to the quadratic, and move to its new minimum."""
    stats = state[STATS]
    share_ahead = max(_RIDGE_SLACK, _RIDGE_ROWS_PER_ENTRY * d * d / stats[MEMORY])
    covered = (1 + share_ahead) * stats[WEIGHT]
    ridge = l2 * (covered - stats[RIDGE_WEIGHT])
    stats[RIDGE_WEIGHT] = covered
    for j in range(d):
        _add_to_diagonal(state, d, j, ridge)
    _copy(state[MODEL], state[WORK])
    _solve(state, d)
    _move(state, d, ridge)


@helper
def _solve(state: Array, d: int) -> float:
    """Replace the x in WORK by A^-1 x, and return x' A^-1 x."""
    work, leverage = state[WORK], 0.0
    for i in range(d):
        part, factors = work[i], state[FACTOR + i]
        if part != 0:
            for k in _lanes_after(i, d):
                store(work, k, load(work, k) - splat(part) * load(factors, k))
            work[i] = part / state[PIVOTS, i]
            leverage += part * work[i]
    for i in range(d - 1, -1, -1):
        total, factors = splat(0.0), state[FACTOR + i]
        for k in _lanes_after(i, d):
            total = total + load(factors, k) * load(work, k)
        work[i] -= lane_sum(total)
    return leverage


@helper
def _add_outer_product(state: Array, d: int, x: Array, first: int, weight: float) -> None:
    """A <- A + weight * x x', by Givens rotations that use up x. It is zero before ``first``."""
    for i in range(first, d):
        if weight == 0:
            return
        part, pivot, factors = x[i], state[PIVOTS, i], state[FACTOR + i]
        grown, x[i] = pivot + weight * part * part, 0.0
        if part != 0 and grown > 0:
            keep, gain = pivot / grown, weight * part / grown
            state[PIVOTS, i] = grown
            weight *= keep
            for k in _lanes_after(i, d):
                old, factor = load(x, k), load(factors, k)
                store(x, k, old - splat(part) * factor)
                store(factors, k, splat(keep) * factor + splat(gain) * old)


@helper
def _add_to_diagonal(state: Array, d: int, j: int, amount: float) -> None:
    _clear(state[WORK])
    state[WORK, j] = 1.0
    _add_outer_product(state, d, state[WORK], j, amount)


@helper
def _lanes_after(i: int, d: int) -> range:
    """The lanes that hold the columns after i. U is zero in the rest of them."""
    return range((i + 1) & -WIDTH, d, WIDTH)


@helper
def _move(state: Array, d: int, slope: float) -> None:
    for j in range(d):
        state[MODEL, j] -= slope * state[WORK, j]


@helper
def _ignores_row(state: Array, d: int) -> bool:
    """Whether the model is a constant, as it is while all targets are the same."""
    total = 0.0
    for j in range(d):
        total += abs(state[ROW, j] * state[MODEL, j])
    return total <= _SLIVER * abs(state[STATS, LEVEL])


@helper
def _clear(vector: Array) -> None:
    for k in range(0, len(vector), WIDTH):
        store(vector, k, splat(0.0))


@helper
def _copy(source: Array, vector: Array) -> None:
    for k in range(0, len(vector), WIDTH):
        store(vector, k, load(source, k))

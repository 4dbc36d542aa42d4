"""The one loop of textbook SGD, for every loss, layout, batch size and update rule."""

import math
from typing import NamedTuple, TypeAlias

from fastsgd._compilation import Array, Kernel, Output, helper
from fastsgd.kernels._lanes import fence, prefetch
from fastsgd.kernels._loss_calls import loss_terms
from fastsgd.kernels._optimizers import SGD, bias_corrections, optimizer_step
from fastsgd.kernels._quads import QUAD, add_group, dot_group, group_at
from fastsgd.kernels._rows import (
    Rows,
    add_row,
    is_sparse,
    list_columns,
    listed_column,
    lookahead,
    squared_norm,
)
from fastsgd.kernels._truncation import OWED, missed_truncations, record, truncation
from fastsgd.losses import CompiledLoss

# The scale is folded into the weights before it can cost the running average its precision.
_SMALLEST_SCALE = 1e-4

Batch: TypeAlias = tuple[Array, Array]  # the summed gradient; room to list columns
Lasso: TypeAlias = tuple[Array, Array, Array]  # payments; each column's ledger entry; the ledger


class Rule(NamedTuple):
    """How gradients become updates."""

    batch_size: int = 1
    l1: float = 0.0
    l2: float = 0.0
    fit_intercept: bool = True
    optimizer: int = SGD
    momentum: float = 0.9
    passive_aggressive: int = 0  # 1 or 2 for PA-I or PA-II
    average_from: int = -1  # the first step that counts towards the average; -1 for none
    weight_scale: float = 1.0  # multiplies every sample weight


@Kernel
def descend(
    X: Rows,
    y: Array,
    weights: Array,
    order: Array,
    rates: Array,
    loss: CompiledLoss,
    rule: Rule,
    first_step: int,
    d: int,
    model: Output,
    batch: Output | None,
    lasso: Output | None,
    moments: Output | None,
    iterate_sum: Output | None,
    slopes: Output | None,
) -> tuple[float, float]:
    """One update per batch: w <- (1 - eta * l2) * w - eta * mean(s * loss'(y, x . w + b) * x).

    ``model`` holds w, then b. Inside the loop w is ``scale * model[:d]``, so the
    L2 penalty costs one multiplication; likewise the sum of the iterates is
    ``iterate_sum + averaging_weight * model``. State that is None compiles away.
    Given room for four ``slopes``, a batch is read four rows at a time.
    Returns the weighted sum of the losses seen, and the sum of the weights.
    """
    scale, averaging_weight, intercept, intercept_sum = 1.0, 0.0, model[d], 0.0
    loss_sum = weight_sum = 0.0
    group = 1 if slopes is None else QUAD
    ahead = max(lookahead(X), group)
    batch_size = 1 if batch is None else rule.batch_size
    update = 0
    for start in range(0, len(order), batch_size):
        stop = min(start + batch_size, len(order))
        eta = rates[min(update, len(rates) - 1)]
        if batch is not None:
            n_listed = list_columns(X, order[start:stop], batch[1])
            _catch_up(X, model, batch[1], n_listed, lasso, update, iterate_sum)

        slope_sum = 0.0
        for first in range(start, start + 1 if batch is None else stop, group):
            rows, upcoming = group_at(slopes, order, first), group_at(slopes, order, first + ahead)
            products = dot_group(slopes, X, rows, model, upcoming)
            for k in range(len(rows)):
                row, margin, slope = rows[k], scale * products[k] + intercept, 0.0
                if k == 0 or first + k < stop:
                    prefetch(y, upcoming[k])
                    value, slope, _ = loss_terms(loss, y[row], margin)
                    weight = 1.0
                    if batch is not None and rule.passive_aggressive:
                        slope = _passive_aggressive_slope(X, row, value, slope, eta, rule)
                    if len(weights):
                        prefetch(weights, upcoming[k])
                        weight = weights[row] * rule.weight_scale
                        if weight == 0 and math.isfinite(margin):
                            value = slope = 0.0
                        slope *= weight
                    loss_sum += weight * value
                    weight_sum += weight
                    slope_sum = slope if batch is None else slope_sum + slope
                if slopes is not None:
                    slopes[k] = slope
            if batch is not None:
                add_group(slopes, slope, X, rows, batch[0], upcoming)

        mean = 1.0 if batch is None else 1 / (stop - start)
        if moments is None:
            shrink = max(0.0, 1 - eta * rule.l2)
            if scale * shrink < _SMALLEST_SCALE:
                _fold(
                    X, model, d, batch, lasso, update, iterate_sum, averaging_weight, scale * shrink
                )
                scale, averaging_weight = 1.0, 0.0
            else:
                scale *= shrink
            if batch is None:
                # The fence keeps the division out of the chain from one update to the next.
                add_row(X, row, slope_sum * fence(-eta / scale), model, None, upcoming[0])
            else:
                _apply(
                    X, model, batch, n_listed, -eta * mean / scale, iterate_sum, averaging_weight
                )
                if lasso is not None:
                    record(lasso[2], update + 1, eta * rule.l1, scale, averaging_weight)
                    _truncate(
                        X,
                        model,
                        batch[1],
                        n_listed,
                        lasso,
                        update + 1,
                        scale,
                        iterate_sum,
                        averaging_weight,
                    )
            if rule.fit_intercept:
                intercept -= eta * mean * slope_sum
        elif batch is not None:
            model[d], batch[0][d] = intercept, slope_sum
            step = first_step + update
            _optimize(
                model, d, batch[0], mean, eta, rule, step, moments, iterate_sum, averaging_weight
            )
            intercept = model[d]
        if iterate_sum is not None and first_step + update >= rule.average_from:
            averaging_weight += scale
            intercept_sum += intercept
        update += 1

    _fold(X, model, d, batch, lasso, update, iterate_sum, averaging_weight, scale)
    model[d] = intercept
    if iterate_sum is not None:
        iterate_sum[d] += intercept_sum
    return loss_sum, weight_sum


@helper
def _passive_aggressive_slope(
    X: Rows, row: int, value: float, slope: float, eta: float, rule: Rule
) -> float:
    """Return the slope that makes the step of Crammer et al. (2006), with C = eta."""
    norm = eta * squared_norm(X, row, None, None)
    if rule.passive_aggressive == 2:
        return slope * value / (norm + 0.5)
    return slope * min(1.0, value / norm) if norm > 0 else 0.0


@helper
def _move(model: Array, j: int, change: float, iterate_sum: Array | None, weight: float) -> None:
    model[j] += change
    if iterate_sum is not None:
        iterate_sum[j] -= weight * change  # Earlier iterates did not have this change.


@helper
def _apply(
    X: Rows,
    model: Array,
    batch: Batch,
    n_listed: int,
    factor: float,
    iterate_sum: Array | None,
    averaging_weight: float,
) -> None:
    gradient, columns = batch
    for k in range(n_listed):
        j = listed_column(X, columns, n_listed, k)
        _move(model, j, factor * gradient[j], iterate_sum, averaging_weight)
        gradient[j] = 0.0


@helper
def _truncate(
    X: Rows,
    model: Array,
    columns: Array,
    n_listed: int,
    lasso: Lasso,
    entry: int,
    scale: float,
    iterate_sum: Array | None,
    averaging_weight: float,
) -> None:
    paid, settled, ledger = lasso
    owed = ledger[entry, OWED]
    for k in range(n_listed):
        j = listed_column(X, columns, n_listed, k)
        change = truncation(model[j], paid[j], owed, scale)
        _move(model, j, change, iterate_sum, averaging_weight)
        paid[j] += scale * change
        settled[j] = entry


@helper
def _catch_up(
    X: Rows,
    model: Array,
    columns: Array,
    n_listed: int,
    lasso: Lasso | None,
    entry: int,
    iterate_sum: Array | None,
) -> None:
    if lasso is None:
        return
    paid, settled, ledger = lasso
    for k in range(n_listed if is_sparse(X) else 0):
        j = listed_column(X, columns, n_listed, k)
        if model[j] != 0 and settled[j] < entry:
            change, payment, averaged = missed_truncations(model[j], ledger, settled[j], entry)
            model[j] += change
            paid[j] += payment
            if iterate_sum is not None:
                iterate_sum[j] -= averaged
        settled[j] = entry


@helper
def _fold(
    X: Rows,
    model: Array,
    d: int,
    batch: Batch | None,
    lasso: Lasso | None,
    entry: int,
    iterate_sum: Array | None,
    averaging_weight: float,
    scale: float,
) -> None:
    """Carry out everything that was put off, so that the arrays hold plain values."""
    if batch is not None:
        _catch_up(X, model, batch[1], d, lasso, entry, iterate_sum)
    for j in range(d):
        if iterate_sum is not None:
            iterate_sum[j] += averaging_weight * model[j]
        model[j] *= scale


@helper
def _optimize(
    model: Array,
    d: int,
    gradient: Array,
    mean: float,
    eta: float,
    rule: Rule,
    step: int,
    moments: Array,
    iterate_sum: Array | None,
    averaging_weight: float,
) -> None:
    """Step every coordinate: these rules move a weight even where its column is zero."""
    corrections = bias_corrections(rule.optimizer, rule.momentum, step)
    for j in range(d + rule.fit_intercept):
        slope = mean * gradient[j] + (rule.l2 * model[j] if j < d else 0.0)
        move, gain = optimizer_step(rule.optimizer, rule.momentum, corrections, moments, j, slope)
        gradient[j] = 0.0
        moved = model[j] - eta * move
        if j < d:
            moved += truncation(moved, 0.0, eta * gain * rule.l1, 1.0)
            _move(model, j, moved - model[j], iterate_sum, averaging_weight)
        model[j] = moved

"""Momentum, Adagrad and Adam: one formula for a weight, and the weights that a batch moves.

Dense rows move every weight. A batch of CSR rows moves the columns that it stores, and each
takes the L2 gradient of all the steps since it last moved, so that the optimum stays the same.
"""

import math
from typing import NamedTuple

import numpy as np

from fastsgd._jit.compilation import Array, by_class, helper
from fastsgd._jit.lanes import WIDTH, prefetch_near
from fastsgd._jit.rows import Rows, by_layout, is_sparse, row_at, stored
from fastsgd._jit.threads import CACHED_VALUES
from fastsgd._sgd.averaging import Average, averaging_weight
from fastsgd._sgd.gradients import Batch, Factored, Gradient, OneRow, Summed, add_gradient
from fastsgd._sgd.layouts import Model, n_outputs, start_of

OPTIMIZERS = ("sgd", "momentum", "nesterov", "adagrad", "adam")
SGD, MOMENTUM, NESTEROV, ADAGRAD, ADAM = range(len(OPTIMIZERS))
# What is kept for each weight: two moments of its gradient, and the steps made when it last moved.
# The weights of a column move together, so the kernel keeps that count for the first output only.
N_MOMENTS = 3
FIRST, SECOND, LAST_STEP = range(N_MOMENTS)

_ADAGRAD_EPSILON = 1e-10
_ADAM_EPSILON = 1e-8
_ADAM_DECAY = 0.999
_NEGLIGIBLE = 1e-290
_NEAR_VALUES = 8 * CACHED_VALUES  # So many stay in the last cache while X streams through it.


class RepeatedColumnError(Exception):
    """A CSR row holds a column twice. Its entries must be added up first."""


class Moments(NamedTuple):
    values: Array
    gradient: Array  # room for that of a CSR batch
    slopes: Array  # room for that of the intercepts
    optimizer: int
    momentum: float


class Formula(NamedTuple):
    """An optimizer at one step. With the gradient g, a weight's moments become

    first = decay1 * first + share1 * g, and second = decay2 * second + share2 * g^2.
    The weight goes against direct * g + factor1 * first; if adaptive, that is divided
    by sqrt(factor2 * second) + epsilon.
    """

    is_adaptive: bool
    decay1: float
    share1: float
    decay2: float
    share2: float
    direct: float
    factor1: float
    factor2: float
    epsilon: float


@helper
def adam_fill(momentum: float, n_steps: float) -> tuple[float, float]:
    """Return 1 - decay^n_steps for each moment: the share of it that gradients have filled."""
    return 1 - momentum**n_steps, 1 - _ADAM_DECAY**n_steps


@helper
def next_fill(momentum: float, fill: tuple[float, float]) -> tuple[float, float]:
    return momentum * fill[0] + (1 - momentum), _ADAM_DECAY * fill[1] + (1 - _ADAM_DECAY)


@helper
def formula_of(optimizer: int, momentum: float, fill: tuple[float, float]) -> Formula:
    if optimizer == ADAM:  # Kingma and Ba (2015)
        decays = momentum, 1 - momentum, _ADAM_DECAY, 1 - _ADAM_DECAY
        return Formula(True, *decays, 0.0, 1 / fill[0], 1 / fill[1], _ADAM_EPSILON)
    if optimizer == ADAGRAD:  # Duchi, Hazan and Singer (2011)
        return Formula(True, 0.0, 1.0, 1.0, 1.0, 0.0, 1.0, 1.0, _ADAGRAD_EPSILON)
    if optimizer == NESTEROV:  # as by Sutskever et al. (2013)
        return Formula(False, momentum, 1.0, 0.0, 0.0, 1.0, momentum, 0.0, 0.0)
    decay = momentum if optimizer == MOMENTUM else 0.0  # Polyak (1964)
    return Formula(False, decay, 1.0, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0)


@helper
def optimizer_step(
    formula: Formula, first: float, second: float, gradient: float
) -> tuple[float, float, float, float]:
    """Return the new moments, then the step and the gain, both per unit of rate.

    The gain is the step that a steady gradient of one would bring about. An L1
    threshold is scaled by it, so that every optimizer settles on the same optimum.
    """
    first = formula.decay1 * first + formula.share1 * gradient
    if not formula.is_adaptive:
        step = formula.direct * gradient + formula.factor1 * first
        return first, second, step, 1 / (1 - formula.decay1)
    second = formula.decay2 * second + formula.share2 * gradient * gradient
    gain = 1 / (math.sqrt(formula.factor2 * second) + formula.epsilon)
    return first, second, gain * formula.factor1 * first, gain


@helper
def without_subnormal(moment: float) -> float:
    """A moment that only decays ends among the subnormal numbers, where some processors crawl."""
    return 0.0 if abs(moment) < _NEGLIGIBLE else moment


@helper
def resting_gain(moments: Moments, model: Model, column: int, k: int) -> float:
    """Return the gain that a weight of CSR data had when it last moved."""
    if moments.optimizer < ADAGRAD:
        return 1 / (1 - moments.momentum)
    count = n_outputs(model)
    second = moments.values[(N_MOMENTS * column + SECOND) * count + k]
    if moments.optimizer == ADAGRAD:
        return 1 / (math.sqrt(second) + _ADAGRAD_EPSILON)
    n_steps = max(moments.values[(N_MOMENTS * column + LAST_STEP) * count], 1.0)
    return 1 / (math.sqrt(second / (1 - _ADAM_DECAY**n_steps)) + _ADAM_EPSILON)


class Update(NamedTuple):
    formula: Formula
    eta: float
    l1: float
    l2: float
    n_steps: float  # once it is made


@helper
def update_intercepts(
    update: Update, gradient: Gradient, X: Rows, batch: Batch, model: Model, moments: Moments
) -> None:
    count, free = n_outputs(model), Update(update.formula, update.eta, 0.0, 0.0, 0.0)
    place = (N_MOMENTS * model.size, count) if is_sparse(X) else _apart(moments, model.size)
    _sum_slopes(gradient, batch, model, moments.slopes)
    _step(free, model, model.size, count, moments, place, moments.slopes, _mean(batch), None)


def _sum_rows(gradient: OneRow | Factored, batch: Batch, model: Model, sums: Array) -> None:
    for k in range(n_outputs(model)):
        sums[k] = gradient.slopes[0, k]
        for i in range(1, batch.stop - batch.start):
            sums[k] += gradient.slopes[i, k]


def _copy_sums(gradient: Summed, batch: Batch, model: Model, sums: Array) -> None:
    for k in range(n_outputs(model)):
        sums[k] = gradient.total[model.size + k]


_sum_slopes = by_class({OneRow: _sum_rows, Factored: _sum_rows, Summed: _copy_sums})


@helper
def _mean(batch: Batch) -> float:
    return 1 / (batch.stop - batch.start)


def _prefetch_weights(X: Rows, batch: Batch, model: Model, moments: Moments | None) -> None:
    count, n_values = n_outputs(model), model.size * (1 if moments is None else 1 + N_MOMENTS)
    for position in range(batch.start, batch.stop if n_values > _NEAR_VALUES else 0):
        # The indices of that row are on their way already.
        for entry in stored(X, row_at(batch.order, position + batch.ahead // 4)):
            first = np.int64(X[1][entry]) * count
            for offset in range(0, count, WIDTH):
                prefetch_near(model.values, first + offset)
            if moments is not None:
                for offset in range(0, LAST_STEP * count, WIDTH):
                    prefetch_near(moments.values, N_MOMENTS * first + offset)
                prefetch_near(moments.values, N_MOMENTS * first + LAST_STEP * count)


# Ask for what the columns of a later row hold, if the model is large.
prefetch_weights = by_layout(lambda X, batch, model, moments: None, _prefetch_weights)


@helper
def _apart(moments: Moments, start: int) -> tuple[int, int]:
    return start, len(moments.values) // N_MOMENTS


@helper
def _step(
    update: Update,
    model: Model,
    start: int,
    count: int,
    moments: Moments,
    place: tuple[int, int],
    slopes: Array,
    factor: float,
    average: Average | None,
) -> None:
    """Move ``count`` neighbouring weights, whose loss has the gradient ``factor * slopes``.

    ``place`` gives where their first moments begin, and how much further on the second do.
    """
    (formula, eta, l1, l2, _), values, kept = update, model.values, moments.values
    weight = averaging_weight(average)
    for i in range(count):
        j, first = np.uint64(start + i), np.uint64(place[0] + i)
        old, second = values[j], first + np.uint64(place[1])
        gradient = factor * slopes[i] + l2 * old
        mean, square, step, gain = optimizer_step(formula, kept[first], kept[second], gradient)
        if count > 1:  # A single weight of CSR data rests while its gradient is zero.
            mean, square = without_subnormal(mean), without_subnormal(square)
        kept[first], kept[second] = mean, square
        new = old - eta * step
        if l1 > 0:
            threshold = eta * gain * l1
            new = 0.0 if abs(new) <= threshold else new - math.copysign(threshold, new)
        values[j] = new
        if average is not None:
            average.total[j] -= weight * (new - old)


@helper
def _step_column(
    update: Update,
    model: Model,
    column: int,
    moments: Moments,
    slopes: Array,
    factor: float,
    average: Average | None,
) -> bool:
    """Move the weights of a CSR column. Return False if this update has moved them already."""
    count, kept = n_outputs(model), moments.values
    last = (N_MOMENTS * column + LAST_STEP) * count
    n_steps = update.n_steps - kept[np.uint64(last)]
    # As in plain SGD, the penalty may take a weight to zero at most. Adaptive steps are bounded.
    most = math.inf if update.formula.is_adaptive else max(1 / update.eta, update.l2)
    if n_steps > 0:
        l2 = n_steps * update.l2
        due = Update(update.formula, update.eta, update.l1, l2 if l2 < most else most, 0.0)
        place = N_MOMENTS * column * count, count
        _step(due, model, column * count, count, moments, place, slopes, factor, average)
        kept[np.uint64(last)] = update.n_steps
    return n_steps > 0


def _update_by_sum(
    gradient: Summed,
    X: Rows,
    batch: Batch,
    update: Update,
    model: Model,
    moments: Moments,
    average: Average | None,
) -> None:
    mean = _mean(batch)
    _step(update, model, 0, model.size, moments, _apart(moments, 0), gradient.total, mean, average)


def _update_by_dense_row(
    X: Rows,
    row: int,
    slopes: Array,
    update: Update,
    model: Model,
    moments: Moments,
    average: Average | None,
) -> None:
    for k in range(n_outputs(model)):
        start = start_of(model, k)
        place = _apart(moments, start)
        _step(update, model, start, X.shape[1], moments, place, X[row], slopes[k], average)


def _update_by_sparse_row(
    X: Rows,
    row: int,
    slopes: Array,
    update: Update,
    model: Model,
    moments: Moments,
    average: Average | None,
) -> None:
    data, indices, _ = X
    for entry in stored(X, row):
        column, x = np.int64(indices[entry]), np.float64(data[entry])
        if not _step_column(update, model, column, moments, slopes, x, average):
            raise RepeatedColumnError


def _update_by_sparse_batch(
    gradient: Factored,
    X: Rows,
    batch: Batch,
    update: Update,
    model: Model,
    moments: Moments,
    average: Average | None,
) -> None:
    indices, total, count = X[1], moments.gradient, n_outputs(model)
    rows, mean = batch.order[batch.start : batch.stop], _mean(batch)
    for row in rows:
        for entry in stored(X, row):
            for k in range(count):
                total[np.uint64(np.int64(indices[entry]) * count + k)] = 0.0
    add_gradient(gradient, X, batch, (1.0, 0.0), model, total)
    for row in rows:
        for entry in stored(X, row):
            column = np.int64(indices[entry])
            _step_column(update, model, column, moments, total[column * count :], mean, average)


_update_by_row = by_layout(_update_by_dense_row, _update_by_sparse_row)
update_coefficients = by_class(
    {
        OneRow: lambda gradient, X, batch, update, model, moments, average: _update_by_row(
            X, row_at(batch.order, batch.start), gradient.slopes[0], update, model, moments, average
        ),
        Factored: _update_by_sparse_batch,
        Summed: _update_by_sum,
    }
)

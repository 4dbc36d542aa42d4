"""The gradient of a batch, sum(slope * x), in the form that is cheapest for its rows."""

from typing import NamedTuple, TypeAlias

import numpy as np

from fastsgd._jit.compilation import Array, by_class
from fastsgd._jit.quads import QUAD, add_quad, dot_quad, quad_at
from fastsgd._jit.rows import Rows, row_at
from fastsgd._sgd.layouts import Model, add_outer, multiply, n_outputs, start_of
from fastsgd._sgd.slopes import Data, RowLoss, differentiate, prefetch_targets

Factors: TypeAlias = tuple[float, float]  # for the coefficients, and for the intercepts


class Batch(NamedTuple):
    """The rows ``order[start:stop]``."""

    order: Array
    start: int
    stop: int
    ahead: int  # how many rows further on to prefetch


class OneRow(NamedTuple):
    """The slopes of a single row. Knowing its size, the compiler drops the loops over a batch."""

    slopes: Array  # (rows, outputs)
    seen: Array  # the sum of the sample weights so far, then that of each output's losses


class Factored(NamedTuple):
    """The slopes of every row of a batch. Adding it costs the non-zeros, not the width."""

    slopes: Array
    seen: Array
    batch_size: int


class Summed(NamedTuple):
    """The sum itself. Dense rows are added four at a time, while they are still in the cache."""

    slopes: Array
    seen: Array
    batch_size: int
    total: Array


Gradient: TypeAlias = OneRow | Factored | Summed


def _row_batch(gradient: OneRow, order: Array, step: int, ahead: int) -> Batch:
    return Batch(order, step, step + 1, ahead)


def _full_batch(gradient: Factored | Summed, order: Array, step: int, ahead: int) -> Batch:
    start = step * gradient.batch_size
    return Batch(order, start, min(start + gradient.batch_size, len(order)), ahead)


def _accumulate_slopes(
    gradient: OneRow | Factored,
    data: Data,
    batch: Batch,
    loss: RowLoss,
    eta: float,
    model: Model,
    scale: float,
) -> None:
    X, (order, start, stop, ahead) = data[0], batch
    for i in range(stop - start):
        row, upcoming = row_at(order, start + i), row_at(order, start + i + ahead)
        prefetch_targets(data, upcoming)
        multiply(model, X, row, upcoming, gradient.slopes[i])
        differentiate(loss, data, row, eta, model, scale, gradient.slopes[i], gradient.seen)


def _add_rows(
    gradient: OneRow | Factored,
    X: Rows,
    batch: Batch,
    factors: Factors,
    model: Model,
    vector: Array,
) -> None:
    order, start, stop, ahead = batch
    for i in range(stop - start):
        row, upcoming = row_at(order, start + i), row_at(order, start + i + ahead)
        slopes = gradient.slopes[i]
        add_outer(model, X, row, upcoming, slopes, factors[0], vector)
        for k in range(n_outputs(model)):
            vector[np.uint64(model.size + k)] += factors[1] * slopes[k]


def _accumulate_sum(
    gradient: Summed,
    data: Data,
    batch: Batch,
    loss: RowLoss,
    eta: float,
    model: Model,
    scale: float,
) -> None:
    X, (order, start, stop, ahead) = data[0], batch
    slopes, seen, _, total = gradient
    for j in range(len(total)):
        total[j] = 0.0
    for first in range(start, stop, QUAD):
        rows, upcoming = quad_at(order, first), quad_at(order, first + max(ahead, QUAD))
        for k in range(n_outputs(model)):
            products = dot_quad(X, rows, model.values[start_of(model, k) :], None, upcoming)
            slopes[0, k], slopes[1, k], slopes[2, k], slopes[3, k] = products
        for i in range(QUAD):
            prefetch_targets(data, upcoming[i])
            if first + i < stop:
                differentiate(loss, data, rows[i], eta, model, scale, slopes[i], seen)
            else:
                for k in range(n_outputs(model)):
                    slopes[i, k] = 0.0
        for k in range(n_outputs(model)):
            four = slopes[0, k], slopes[1, k], slopes[2, k], slopes[3, k]
            add_quad(X, rows, four, total[start_of(model, k) :], None, upcoming)
            total[np.uint64(model.size + k)] += four[0] + four[1] + four[2] + four[3]


def _add_sum(
    gradient: Summed, X: Rows, batch: Batch, factors: Factors, model: Model, vector: Array
) -> None:
    for j in range(model.size):
        vector[j] += factors[0] * gradient.total[j]
    for j in range(model.size, model.size + n_outputs(model)):
        vector[j] += factors[1] * gradient.total[j]


batch_at = by_class({OneRow: _row_batch, Factored: _full_batch, Summed: _full_batch})
# gradient = sum(s * loss'(y, scale * x . coefficients + intercept) * x) over the batch
accumulate_gradient = by_class(
    {OneRow: _accumulate_slopes, Factored: _accumulate_slopes, Summed: _accumulate_sum}
)
# vector += factors * gradient
add_gradient = by_class({OneRow: _add_rows, Factored: _add_rows, Summed: _add_sum})

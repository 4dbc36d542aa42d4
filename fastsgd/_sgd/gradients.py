"""The gradient of a batch, sum(slope * x), in the form that is cheapest for its rows."""

from typing import NamedTuple, TypeAlias

import numpy as np

from fastsgd._jit.compilation import Array, by_class
from fastsgd._jit.quads import QUAD, add_quad, dot_quad, quad_at
from fastsgd._jit.rows import Rows, row_at
from fastsgd._sgd.layouts import ByOutput, Model, OneOutput, add_outer, multiply, n_outputs
from fastsgd._sgd.products import add_block, as_factors, multiply_block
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
    """The sum itself, for dense rows. They are added while they are still in the cache."""

    slopes: Array
    seen: Array
    batch_size: int
    total: Array
    singles: tuple[Array, Array]  # float32 room for the model, and for the slopes


Gradient: TypeAlias = OneRow | Factored | Summed


def _stated_size(gradient: Factored | Summed) -> int:
    return gradient.batch_size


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
    for j in range(len(gradient.total)):
        gradient.total[j] = 0.0
    _add_to_sum(model, gradient, data, batch, loss, eta, scale)


def _add_quads(
    model: OneOutput,
    gradient: Summed,
    data: Data,
    batch: Batch,
    loss: RowLoss,
    eta: float,
    scale: float,
) -> None:
    X, (order, start, stop, ahead) = data[0], batch
    slopes, seen, _, total, _ = gradient
    for first in range(start, stop, QUAD):
        rows, upcoming = quad_at(order, first), quad_at(order, first + max(ahead, QUAD))
        products = dot_quad(X, rows, model.values, None, upcoming)
        slopes[0, 0], slopes[1, 0], slopes[2, 0], slopes[3, 0] = products
        for i in range(QUAD):
            prefetch_targets(data, upcoming[i])
            if first + i < stop:
                differentiate(loss, data, rows[i], eta, model, scale, slopes[i], seen)
            else:
                slopes[i, 0] = 0.0
        four = slopes[0, 0], slopes[1, 0], slopes[2, 0], slopes[3, 0]
        add_quad(X, rows, four, total, None, upcoming)
        total[np.uint64(model.size)] += four[0] + four[1] + four[2] + four[3]


def _add_blocks(
    model: ByOutput,
    gradient: Summed,
    data: Data,
    batch: Batch,
    loss: RowLoss,
    eta: float,
    scale: float,
) -> None:
    X, (order, start, stop, _) = data[0], batch
    slopes, seen, _, total, singles = gradient
    values = as_factors(model.values, X, loss, singles[0])
    for first in range(start, stop, len(slopes)):
        n_rows = min(len(slopes), stop - first)
        multiply_block(model, values, X, order[first:], n_rows, slopes)
        for i in range(n_rows):
            prefetch_targets(data, row_at(order, first + n_rows + i))
            differentiate(loss, data, row_at(order, first + i), eta, model, scale, slopes[i], seen)
            for k in range(model.n_outputs):
                total[model.size + k] += slopes[i, k]
        factors = as_factors(slopes, X, loss, singles[1])
        add_block(model, X, order[first : first + n_rows], factors, slopes.shape[1], total)


def _add_sum(
    gradient: Summed, X: Rows, batch: Batch, factors: Factors, model: Model, vector: Array
) -> None:
    for j in range(model.size):
        vector[j] += factors[0] * gradient.total[j]
    for j in range(model.size, model.size + n_outputs(model)):
        vector[j] += factors[1] * gradient.total[j]


_add_to_sum = by_class({OneOutput: _add_quads, ByOutput: _add_blocks})
batch_size_of = by_class({OneRow: lambda gradient: 1, Factored: _stated_size, Summed: _stated_size})
batch_at = by_class({OneRow: _row_batch, Factored: _full_batch, Summed: _full_batch})
# gradient = sum(s * loss'(y, scale * x . coefficients + intercept) * x) over the batch
accumulate_gradient = by_class(
    {OneRow: _accumulate_slopes, Factored: _accumulate_slopes, Summed: _accumulate_sum}
)
# vector += factors * gradient
add_gradient = by_class({OneRow: _add_rows, Factored: _add_rows, Summed: _add_sum})

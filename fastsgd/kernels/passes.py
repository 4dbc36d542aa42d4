"""The loops of the automatic solver: the objective, its gradient and its curvature.

Each reads the loss at ``x . w + b + offset``, smoothed by ``width``, with
``floor`` added to its curvature. Absent weights and offsets are empty arrays.
"""

import math
from typing import NamedTuple, TypeAlias

from fastsgd.compilation import Array, Kernel, Output, helper
from fastsgd.formulas import Terms
from fastsgd.kernels.lanes import prefetch
from fastsgd.kernels.loss_calls import loss_terms, smoothed_terms
from fastsgd.kernels.rows import (
    Rows,
    add_moments,
    add_row,
    add_scaled_row,
    dot,
    lookahead,
    row_at,
    squared_norm,
)
from fastsgd.losses import SQUARED_ADDRESS, CompiledLoss

Table: TypeAlias = tuple[Rows, Array, Array, Array, Array]  # X, y, weights, offsets, centre


class Reading(NamedTuple):
    """How a pass reads the loss."""

    weight_scale: float
    width: float  # of the Moreau envelope; if negative, the height of a barrier
    floor: float


@helper
def _weighted_terms(
    table: Table, row: int, margin: float, loss: CompiledLoss, reading: Reading
) -> tuple[float, float, Terms]:
    _, y, weights, offsets, _ = table
    weight = reading.weight_scale * (weights[row] if len(weights) else 1.0)
    if weight == 0:
        return 0.0, 0.0, (0.0, 0.0, 0.0)  # Its target may be anything, even one that overflows.
    offset = offsets[row] if len(offsets) else 0.0
    if reading.width == 0:
        return weight, offset, loss_terms(loss, y[row], margin)
    return weight, offset, smoothed_terms(loss, y[row], margin + offset, reading.width)


@Kernel
def measure(
    table: Table,
    rows: Array,
    d: int,
    model: Array,
    loss: CompiledLoss,
    reading: Reading,
    with_moments: bool,
    sums: Output,
) -> tuple[float, float, float, float]:
    """Add sum(s * slope * x), sum(s * h * x) and sum(s * h * x^2) to the rows of ``sums``.

    Here h is the curvature and x ends in a one. Returns the weighted sums of the
    loss, the smoothed loss, the squared slope, and the duality gap of the smoothing.
    """
    X, y, _, _, centre = table
    gradient, first, second = sums[0], sums[1], sums[2]
    exact = smoothed = squares = gap = slope_sum = curvature_sum = 0.0
    ahead = lookahead(X)
    for position in range(len(rows)):
        row, upcoming = row_at(rows, position), row_at(rows, position + ahead)
        prefetch(y, upcoming)
        margin = dot(X, row, model, centre, upcoming) + model[d]
        weight, offset, (value, slope, curvature) = _weighted_terms(
            table, row, margin, loss, reading
        )
        smoothed += weight * value + 0.0 * margin  # NaN in X shows even under a zero weight.
        if reading.width and weight:
            unsmoothed = loss_terms(loss, y[row], margin)[0]
            if reading.width > 0:
                gap += weight * (unsmoothed - value - slope * (reading.width * slope / 2 - offset))
            else:
                gap -= weight * reading.width  # A barrier leaves each row a gap of its height.
            value = unsmoothed
        exact += weight * value
        squares += weight * slope * slope
        slope_sum += weight * slope
        add_row(X, row, weight * slope, gradient, centre, upcoming)
        if with_moments:
            curvature_sum += weight * (curvature + reading.floor)
            add_moments(X, row, weight * (curvature + reading.floor), first, second, centre)
    gradient[d] += slope_sum
    first[d] += curvature_sum
    second[d] += curvature_sum
    return exact, smoothed, squares, gap


@Kernel
def curvature_product(
    table: Table,
    rows: Array,
    d: int,
    model: Array,
    loss: CompiledLoss,
    reading: Reading,
    direction: Array,
    product: Output,
) -> None:
    """Add sum(s * h * (x . direction) * x): how the gradient of these rows changes on a move."""
    X, _, _, _, centre = table
    factor_sum = 0.0
    ahead = lookahead(X)
    for position in range(len(rows)):
        row, upcoming = row_at(rows, position), row_at(rows, position + ahead)
        margin = 0.0
        if loss.address != SQUARED_ADDRESS:
            margin = dot(X, row, model, centre, upcoming) + model[d]
        weight, _, (_, _, curvature) = _weighted_terms(table, row, margin, loss, reading)
        change = dot(X, row, direction, centre, upcoming) + direction[d]
        factor = weight * (curvature + reading.floor) * change
        factor_sum += factor
        add_row(X, row, factor, product, centre, upcoming)
    product[d] += factor_sum


@Kernel
def describe_rows(
    table: Table,
    rows: Array,
    d: int,
    model: Array,
    loss: CompiledLoss,
    reading: Reading,
    metric: Array,
    described: Output,
) -> None:
    """Write each row's slope, its weighted curvature, and its squared length in ``metric``."""
    X, _, _, _, centre = table
    ahead = lookahead(X)
    for position in range(len(rows)):
        row, upcoming = row_at(rows, position), row_at(rows, position + ahead)
        margin = dot(X, row, model, centre, upcoming) + model[d]
        weight, _, (_, slope, curvature) = _weighted_terms(table, row, margin, loss, reading)
        length = squared_norm(X, row, metric, centre) if len(metric) and weight else 0.0
        described[0, position] = slope
        described[1, position] = weight * (curvature + reading.floor)
        described[2, position] = length if math.isfinite(length) else 0.0


@Kernel
def dual_pass(
    table: Table,
    rows: Array,
    d: int,
    model: Output,
    loss: CompiledLoss,
    reading: Reading,
    reach: Array,
    projections: Array,
    gains: Array,
    along: Output,
    state: Output,
) -> None:
    """For each row: renew its slope u by an implicit step; w <- w - s * (change of u) * M^-1 x.

    M^-1 is diag(reach) + B diag(gains) B', and w is ``model + B @ along``. ``state``
    holds each row's u, the conjugate of its loss at u, and x' M^-1 x.
    """
    X, y, weights, _, centre = table
    ahead = lookahead(X)
    for position in range(len(rows)):
        row, upcoming = row_at(rows, position), row_at(rows, position + ahead)
        weight = reading.weight_scale * (weights[row] if len(weights) else 1.0)
        if weight == 0:
            continue
        margin = dot(X, row, model, centre, upcoming) + model[d]
        for k in range(len(along)):
            margin += projections[row, k] * along[k]
        old, width = state[0, row], weight * state[2, row]
        without_row = margin + width * old
        value, slope, _ = smoothed_terms(loss, y[row], without_row, width)
        state[0, row] = slope
        state[1, row] = slope * (without_row - width * slope / 2) - value
        if slope != old:
            change = weight * (old - slope)
            add_scaled_row(X, row, change, reach, model, centre)
            model[d] += change * reach[d]
            for k in range(len(along)):
                along[k] += change * gains[k] * projections[row, k]

"""The loops of the automatic solver: the objective, its gradient and its curvature.

Each reads the loss at ``x . w + b + offset``, smoothed by ``width``, with
``floor`` added to its curvature. Absent weights and offsets are empty arrays.
"""

import math
from typing import NamedTuple, TypeAlias

from fastsgd._compilation import Array, Kernel, Output, helper
from fastsgd._formulas import Terms
from fastsgd.kernels._lanes import prefetch
from fastsgd.kernels._loss_calls import loss_terms, smoothed_terms
from fastsgd.kernels._quads import QUAD, add_quad, add_quad_moments, dot_quad, quad_at
from fastsgd.kernels._rows import (
    Rows,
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


@helper
def _smoothing_gap(surplus: float, slope: float, offset: float, width: float) -> float:
    """Return a row's duality gap, given its loss less the smoothed one; or a barrier's height."""
    return surplus - slope * (width * slope / 2 - offset) if width > 0 else -width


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
    factors: Output,
) -> tuple[float, float, float, float, float, float]:
    """Add sum(s * slope * x) to ``sums``; with moments, also sum(s * h * x) and sum(s * h * x^2).

    Here h is the curvature, and ``factors`` is scratch. Returns the weighted sums of the loss,
    the smoothed loss, the squared slope, the duality gap of the smoothing, the slope, and h.
    """
    X, y, _, _, centre = table
    slopes, curvatures = factors, factors[QUAD:]
    exact = smoothed = squares = gap = slope_sum = curvature_sum = 0.0
    ahead = max(lookahead(X), QUAD)
    for start in range(0, len(rows), QUAD):
        quad, upcoming = quad_at(rows, start), quad_at(rows, start + ahead)
        products = dot_quad(X, quad, model, centre, upcoming)
        for k in range(QUAD):
            slopes[k] = curvatures[k] = 0.0
        for k in range(min(QUAD, len(rows) - start)):
            prefetch(y, upcoming[k])
            row, margin = quad[k], products[k] + model[d]
            weight, offset, (value, slope, curvature) = _weighted_terms(
                table, row, margin, loss, reading
            )
            smoothed += weight * value + 0.0 * margin  # NaN in X shows even under a zero weight.
            if reading.width and weight:
                smooth, value = value, loss_terms(loss, y[row], margin)[0]
                gap += weight * _smoothing_gap(value - smooth, slope, offset, reading.width)
            slopes[k], curvatures[k] = weight * slope, weight * (curvature + reading.floor)
            exact += weight * value
            squares += weight * slope * slope
            slope_sum += slopes[k]
            curvature_sum += curvatures[k]
        if with_moments:
            add_quad_moments(X, quad, factors, sums, centre, upcoming)
        else:
            add_quad(X, quad, slopes, sums[0], centre, upcoming)
    return exact, smoothed, squares, gap, slope_sum, curvature_sum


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

"""The loss of many rows at once: its sum, and each row's slope and curvature.

Absent weights and offsets are empty arrays.
"""

from typing import NamedTuple, TypeAlias

from fastsgd._compilation import Array, Kernel, Output
from fastsgd.kernels._lanes import prefetch
from fastsgd.kernels._loss_calls import loss_terms, smoothed_terms
from fastsgd.kernels._quads import QUAD, add_quad, add_quad_moments, dot_quad, quad_at
from fastsgd.kernels._rows import Rows, lookahead
from fastsgd.losses import CompiledLoss

# Weighted sums of the loss, the smoothed loss, the squared slope, and the smoothing's duality gap.
Totals: TypeAlias = tuple[float, float, float, float]


class Smoothing(NamedTuple):
    """How a loss is made fit for Newton steps."""

    width: float = 0.0  # of its Moreau envelope
    damping: float = 0.0  # added to its curvature


@Kernel
def row_terms(
    y: Array,
    weights: Array,
    weight_scale: float,
    margins: Array,
    shifts: Array,
    loss: CompiledLoss,
    smoothing: Smoothing,
    slopes: Output,
    curvatures: Output,
) -> Totals:
    """Write the weighted slopes and curvatures of the smoothed loss at ``margins + shifts``."""
    exact = smoothed = squares = gap = 0.0
    for i in range(len(y)):
        weight = weight_scale * (weights[i] if len(weights) else 1.0)
        value = smooth = slope = curvature = 0.0
        if weight:  # Otherwise the target may be anything, even one that overflows.
            value, slope, curvature = loss_terms(loss, y[i], margins[i])
            smooth = value
        if weight and smoothing.width:
            shift = shifts[i] if len(shifts) else 0.0
            smooth, slope, curvature = smoothed_terms(
                loss, y[i], margins[i] + shift, smoothing.width
            )
            gap += weight * (value - smooth - slope * (smoothing.width * slope / 2 - shift))
        slopes[i], curvatures[i] = weight * slope, weight * (curvature + smoothing.damping)
        exact += weight * value
        smoothed += weight * smooth + 0.0 * margins[i]  # NaN shows even under a zero weight.
        squares += weight * slope * slope
    return exact, smoothed, squares, gap


@Kernel
def gradient_pass(
    X: Rows,
    centre: Array,
    d: int,
    rows: Array,
    y: Array,
    weights: Array,
    weight_scale: float,
    model: Array,
    loss: CompiledLoss,
    damping: float,
    with_moments: bool,
    sums: Output,
    factors: Output,
) -> tuple[float, float, float, float]:
    """Margins, loss and gradient of one output, in one read of each row.

    Adds sum(s * slope * x) to ``sums``; with moments, also sum(s * h * x) and sum(s * h * x^2)
    for the curvature h. Returns the weighted sums of the loss, squared slope, slope and h.
    """
    slopes, curvatures = factors, factors[QUAD:]
    total = squares = slope_sum = curvature_sum = 0.0
    ahead = max(lookahead(X), QUAD)
    for start in range(0, len(rows), QUAD):
        quad, upcoming = quad_at(rows, start), quad_at(rows, start + ahead)
        products = dot_quad(X, quad, model, centre, upcoming)
        for k in range(QUAD):
            slopes[k] = curvatures[k] = 0.0
        for k in range(min(QUAD, len(rows) - start)):
            prefetch(y, upcoming[k])
            margin = products[k] + model[d]
            weight = weight_scale * (weights[quad[k]] if len(weights) else 1.0)
            total += 0.0 * margin
            if weight:
                value, slope, curvature = loss_terms(loss, y[quad[k]], margin)
                slopes[k], curvatures[k] = weight * slope, weight * (curvature + damping)
                total += weight * value
                squares += weight * slope * slope
                slope_sum += slopes[k]
                curvature_sum += curvatures[k]
        if with_moments:
            add_quad_moments(X, quad, factors, sums, centre, upcoming)
        else:
            add_quad(X, quad, slopes, sums[0], centre, upcoming)
    return total, squares, slope_sum, curvature_sum

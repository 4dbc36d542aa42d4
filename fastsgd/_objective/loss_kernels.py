"""The loss of many rows at once: its sum, and each row's slope and curvature.

Absent weights and offsets are empty arrays.
"""

from typing import NamedTuple, TypeAlias

from fastsgd._design.column_kernels import add_column_products, add_column_sums
from fastsgd._jit.compilation import Array, Kernel, Output, helper
from fastsgd._jit.lanes import prefetch
from fastsgd._jit.loss_calls import CompiledLoss, loss_terms, smoothed_terms
from fastsgd._jit.quads import QUAD, add_quad, add_quad_moments, dot_quad, quad_at
from fastsgd._jit.rows import Rows, lookahead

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


BLOCK_ROWS = 1024  # Long runs in each column, yet a hundred columns of them fit in L2.

_products, _terms = helper(add_column_products.function), helper(row_terms.function)
_sums = helper(add_column_sums.function)


@Kernel
def column_gradient_pass(
    columns: tuple[Array, Array, Array, Array],
    centre: Array,
    start: int,
    stop: int,
    y: Array,
    weights: Array,
    weight_scale: float,
    model: Array,
    loss: CompiledLoss,
    smoothing: Smoothing,
    sums: Output,
    factors: Output,
) -> Totals:
    """Add sum(s * slope * x) to ``sums``; if it has three rows, also sum(s * h * (x, x^2)).

    ``factors`` is scratch with three rows. ``smoothing`` must have no width.
    """
    like, places, origins, edges = columns
    d, total, squares = len(places), 0.0, 0.0
    for first in range(start, stop, factors.shape[1]):
        last = min(first + factors.shape[1], stop)
        count = last - first
        slopes, curvatures, margins = factors[0, :count], factors[1, :count], factors[2, :count]
        for i in range(count):
            margins[i] = model[d]
        _products(like, places, origins, edges, centre, first, model, margins, False)
        targets, shares, shifts = y[first:last], weights[first:last], margins[:0]
        terms = _terms(
            targets, shares, weight_scale, margins, shifts, loss, smoothing, slopes, curvatures
        )
        total, squares = total + terms[1], squares + terms[2]
        slope = curvature = 0.0
        for i in range(count):
            slope, curvature = slope + slopes[i], curvature + curvatures[i]
            margins[i] = curvatures[i]  # The factors of x^2.
        for v in range(len(sums)):
            sums[v, d] += curvature if v else slope
        _sums(like, places, origins, edges, centre, first, last, factors, 2, sums, False)
    return total, total, squares, 0.0

"""The gradient pass for columns: its three steps, on a few rows that stay in the cache."""

from fastsgd._compilation import Array, Kernel, Output, helper
from fastsgd.kernels._columns import add_column_products, add_column_sums
from fastsgd.kernels._passes import Smoothing, Totals, row_terms
from fastsgd.losses import CompiledLoss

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
        _products(like, places, origins, edges, centre, first, model, margins)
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
        _sums(like, places, origins, edges, centre, first, last, factors, 2, sums)
    return total, total, squares, 0.0

"""Running totals by which the online rules size their steps without knowing the units."""

from typing import NamedTuple

from fastsgd._compilation import Array, helper
from fastsgd.kernels._loss_calls import loss_terms
from fastsgd.losses import CompiledLoss

# Positions in a gauge. The last three are means that favour recent rows.
ROWS, WEIGHT, LOSS, SQUARED_SLOPE, CURVATURE = range(5)
GAUGE_LENGTH = 5
LARGEST_TARGET = 1e100


class OnlineRule(NamedTuple):
    l1: float
    l2: float
    fit_intercept: bool
    kinked: bool


@helper
def _follow(gauge: Array, position: int, value: float) -> None:
    if gauge[position] > 0:
        # One wild prediction must not set the scale for thousands of rows.
        value = min(value, 100 * gauge[position])
        gauge[position] += (value - gauge[position]) * 4 / (gauge[ROWS] + 3)
    else:
        gauge[position] = value


@helper
def observe(
    gauge: Array, loss: CompiledLoss, rule: OnlineRule, y: float, margin: float
) -> tuple[float, float]:
    """Note a row before its step. Return its loss and the typical curvature, zero if unknown."""
    value, slope, curvature = loss_terms(loss, y, margin)
    if rule.kinked:
        _follow(gauge, LOSS, abs(value))
        _follow(gauge, SQUARED_SLOPE, slope * slope)
        if gauge[LOSS] > 0:
            gauge[CURVATURE] = gauge[SQUARED_SLOPE] / gauge[LOSS]
    elif gauge[CURVATURE] == 0:
        gauge[CURVATURE] = curvature if curvature > 0 or value == 0 else slope * slope / value
    return value, gauge[CURVATURE]


@helper
def observe_curvature(gauge: Array, rule: OnlineRule, curvature: float) -> None:
    """Note the curvature after a step. A kink has none, so there the slope stands in for it."""
    if not rule.kinked:
        _follow(gauge, CURVATURE, max(curvature, 1e-3 * gauge[CURVATURE]))

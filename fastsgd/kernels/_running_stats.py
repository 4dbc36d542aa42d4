"""Running totals by which the online methods size their steps without knowing the units."""

from fastsgd._compilation import Array, helper
from fastsgd.kernels._online_terms import OnlineRule

# Positions in an array of statistics, which pickles hold. MEMORY and WEIGHT are the number and
# the weight of the rows not yet forgotten. The next three are means that favour recent rows.
ROWS, MEMORY, WEIGHT, LOSS, SQUARED_SLOPE, CURVATURE = range(6)
N_STATS = 6

# One wild row must not set the scale for thousands, so it counts as at most this many times the
# mean, and a curvature as at least this share of it.
_LARGEST_RATIO, _SMALLEST_RATIO = 100.0, 1e-3


@helper
def count_row(stats: Array, rule: OnlineRule, weight: float) -> None:
    stats[ROWS] += 1
    stats[MEMORY] = rule.decay * stats[MEMORY] + 1
    stats[WEIGHT] = rule.decay * stats[WEIGHT] + weight


@helper
def _follow(stats: Array, position: int, value: float) -> None:
    """Update a mean in which row t counts as t^3 (Shamir and Zhang, 2013)."""
    if stats[position] > 0:
        value = min(value, _LARGEST_RATIO * stats[position])
        stats[position] += (value - stats[position]) * 4 / (stats[MEMORY] + 3)
    else:
        stats[position] = value


@helper
def observe_loss(
    stats: Array, rule: OnlineRule, value: float, squared_slope: float, curvature: float
) -> None:
    """Note a row before its step. The typical curvature stays zero while it is unknown."""
    _follow(stats, LOSS, abs(value))
    _follow(stats, SQUARED_SLOPE, squared_slope)
    if rule.kinked:  # A kink has no curvature, so that of a parabola with this slope stands in.
        if stats[LOSS] > 0:
            stats[CURVATURE] = stats[SQUARED_SLOPE] / stats[LOSS]
    elif stats[CURVATURE] == 0:
        stats[CURVATURE] = curvature if curvature > 0 or value == 0 else squared_slope / value


@helper
def observe_curvature(stats: Array, rule: OnlineRule, curvature: float) -> None:
    if not rule.kinked:
        _follow(stats, CURVATURE, max(curvature, _SMALLEST_RATIO * stats[CURVATURE]))

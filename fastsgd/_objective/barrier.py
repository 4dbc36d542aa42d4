"""A ramp under a logarithmic barrier, for many rows at once.

The ramp of an excess e is max(u * e - softness * u^2 / 2) over low <= u <= high. The barrier
adds height * (log(u - low) + log(high - u)) inside that maximum. A u is held as its distance
from the nearer bound, negative if that is the upper one, so that it keeps its digits there.
"""

import math

from fastsgd._jit.compilation import Array, Kernel, Output, helper
from fastsgd._jit.formulas import Ramp
from fastsgd._objective.loss_kernels import Totals

_MOST_ROOT_STEPS, _ROOT_TOLERANCE = 8, 1e-9
# A step leaves a dual variable at least this share of its distance from a bound.
_FRACTION_TO_BOUNDARY = 0.1
_TINY = 1e-300


@helper
def _excess(ramp: Ramp, y: float, margin: float) -> tuple[float, float]:
    """Return the excess, and its derivative in the margin."""
    if ramp.sign == 0:
        return ramp.shift - y * margin, -y
    return ramp.shift + ramp.sign * (margin - y), ramp.sign


@helper
def _maximiser(excess: float, ramp: Ramp, height: float) -> float:
    span, softness = ramp.high - ramp.low, ramp.softness
    if softness == 0:
        offset = 2 * height / span
        near = 2 * height / (offset + abs(excess) + math.sqrt(excess**2 + offset**2))
        return -near if excess > 0 else near
    upper = 2 * excess > softness * (ramp.low + ramp.high)
    inward = softness * ramp.high - excess if upper else excess - softness * ramp.low
    # This root of a quadratic is exact for a single bound, and Newton's method does the rest.
    offset = 2 * height / span
    if inward > offset:
        near = (
            (inward - offset + math.sqrt((inward - offset) ** 2 + 4 * softness * height))
            / softness
            / 2
        )
    else:
        near = (
            2
            * height
            / (offset - inward + math.sqrt(inward**2 + offset**2 + 4 * softness * height))
        )
    for _ in range(_MOST_ROOT_STEPS):
        close, far = 1 / near, 1 / (span - near)
        residual = inward - softness * near + height * (close - far)
        step = residual / (softness + height * close * close + height * far * far)
        near += step
        if abs(step) <= _ROOT_TOLERANCE * near:
            break
    return -near if upper else near


@helper
def _distances(held: float, ramp: Ramp) -> tuple[float, float]:
    """Return u - low and high - u."""
    span = ramp.high - ramp.low
    return (span + held, -held) if held < 0 else (held, span - held)


@helper
def _curvature(held: float, dual: float, ramp: Ramp, height: float) -> float:
    """The curvature of a primal-dual step. Where the dual is the maximiser, it is the true one."""
    (below, above), (dual_below, dual_above) = _distances(held, ramp), _distances(dual, ramp)
    return 1 / (ramp.softness + height / (below * dual_below) + height / (above * dual_above))


@helper
def _best(excess: float, ramp: Ramp) -> float:
    """Return the maximiser without a barrier."""
    if ramp.softness == 0:
        return ramp.high if excess > 0 else ramp.low
    return min(max(excess / ramp.softness, ramp.low), ramp.high)


@helper
def _duality_gap(excess: float, ramp: Ramp, held: float) -> float:
    """Return how far a u falls short of the maximum."""
    bound, best = ramp.high if held < 0 else ramp.low, _best(excess, ramp)
    return (best - bound - held) * (excess - ramp.softness * (best + bound + held) / 2)


@Kernel
def barrier_terms(
    y: Array,
    weights: Array,
    margins: Array,
    duals: Array,
    ramp: Ramp,
    height: float,
    tilt: float,
    slopes: Output,
    curvatures: Output,
    slacks: Output,
) -> Totals:
    """Add the weighted slopes and curvatures, with ``tilt * excess`` taken off the loss.

    The smoothed total lacks height * log(slacks): a logarithm here would stop vectorisation.
    """
    exact = smoothed = squares = gap = 0.0
    for i in range(len(y)):
        weight = weights[i]
        excess, sign = _excess(ramp, y[i], margins[i])
        excess = excess if weight else 0.0 * margins[i]
        held = _maximiser(excess, ramp, height)
        u, best = (ramp.high if held < 0 else ramp.low) + held, _best(excess, ramp)
        below, above = _distances(held, ramp)
        slacks[i] = below * above if above < math.inf else below
        slopes[i] += weight * sign * (u - tilt)
        curvatures[i] += weight * _curvature(held, duals[i] if len(duals) else held, ramp, height)
        exact += weight * best * (excess - ramp.softness * best / 2)
        smoothed += weight * (u * (excess - ramp.softness * u / 2) - tilt * excess)
        squares += weight * u * u
        gap += weight * (_duality_gap(excess, ramp, held) + tilt * abs(excess))
    return exact, smoothed, squares, gap


@Kernel
def step_duals(
    y: Array,
    weights: Array,
    margins: Array,
    changes: Array,
    duals: Array,
    ramp: Ramp,
    height: float,
    curvature_height: float,
    stepped: Output,
) -> tuple[float, float]:
    """Write the duals that a Newton step implies, kept inside their bounds.

    Returns the weighted sums of their duality gaps, and of how far out of bounds they would be.
    """
    gap = overshoot = 0.0
    for i in range(len(y)):
        excess, sign = _excess(ramp, y[i], margins[i])
        excess = excess if weights[i] else 0.0
        held = _maximiser(excess, ramp, height)
        dual = duals[i] if len(duals) else held
        curvature = _curvature(held, dual, ramp, height)
        if curvature_height:
            higher = _maximiser(excess, ramp, curvature_height)
            curvature = _curvature(higher, higher, ramp, curvature_height)
        rise = curvature * sign * changes[i]
        (below, above), (dual_below, dual_above) = _distances(held, ramp), _distances(dual, ramp)
        below, above = below + rise, above - rise
        gap += weights[i] * _duality_gap(
            excess, ramp, max(below, 0.0) if below <= above else -max(above, _TINY)
        )
        overshoot += weights[i] * max(-min(below, above), 0.0)
        lower = max(below, _FRACTION_TO_BOUNDARY * dual_below)
        upper = max(above, _FRACTION_TO_BOUNDARY * dual_above)
        stepped[i] = lower if below <= above else -upper
    return gap, overshoot

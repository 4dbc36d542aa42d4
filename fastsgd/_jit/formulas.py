"""The built-in losses as compiled code: each gives its value, slope and curvature at a margin.

All have the arguments (y, z, parameter, width). For a positive width, a piecewise loss
gives the terms of its Moreau envelope.
"""

import math
from typing import NamedTuple, TypeAlias

from fastsgd._jit.compilation import helper

Terms: TypeAlias = tuple[float, float, float]  # value, slope, curvature


class Ramp(NamedTuple):
    """max(u * e - softness * u^2 / 2) over low <= u <= high, for e = shift + sign * (z - y).

    A sign of zero stands for the excess of a classifier, e = shift - y * z.
    """

    sign: float
    shift: float
    low: float
    high: float
    softness: float


def ramps_of(formula: str, parameter: float) -> list[Ramp]:
    """Return the ramps that add up to a loss; none if it is smooth."""
    sides = 1.0, -1.0
    return {
        "absolute_error": [Ramp(1.0, 0.0, -1.0, 1.0, 0.0)],
        "quantile": [Ramp(1.0, 0.0, -parameter, 1 - parameter, 0.0)],
        "huber": [Ramp(1.0, 0.0, -parameter, parameter, 1.0)],
        "epsilon_insensitive": [Ramp(side, -parameter, 0.0, 1.0, 0.0) for side in sides],
        "squared_epsilon_insensitive": [
            Ramp(side, -parameter, 0.0, math.inf, 0.5) for side in sides
        ],
        "hinge": [Ramp(0.0, parameter, 0.0, 1.0, 0.0)],
        "squared_hinge": [Ramp(0.0, 1.0, 0.0, math.inf, 0.5)],
        "modified_huber": [Ramp(0.0, 1.0, 0.0, 4.0, 0.5)],
    }.get(formula, [])


@helper
def _ramp(
    excess: float, sign: float, low: float, high: float, softness: float, width: float
) -> Terms:
    """Terms of max(u * excess - softness * u^2 / 2) over low <= u <= high.

    ``sign`` is the derivative of ``excess`` in z. The piecewise losses have this form,
    and the Moreau envelope of one just adds the width to its softness.
    """
    softness += width
    if excess <= softness * low:
        slope, curvature = low, 0.0
    elif excess >= softness * high:
        slope, curvature = high, 0.0
    else:
        slope, curvature = excess / softness, 1 / softness
    return slope * (excess - softness * slope / 2), sign * slope, curvature


@helper
def _tube(residual: float, epsilon: float, high: float, softness: float, width: float) -> Terms:
    """A ramp on each side, of which only the nearer can count."""
    return _ramp(abs(residual) - epsilon, math.copysign(1.0, residual), 0.0, high, softness, width)


@helper
def squared_terms(y: float, z: float, width: float) -> Terms:
    curvature = 1 / (1 + width)
    return curvature * (z - y) * (z - y) / 2, curvature * (z - y), curvature


def squared_error(y: float, z: float, _: float, width: float) -> Terms:
    return squared_terms(y, z, width)


def absolute_error(y: float, z: float, _: float, width: float) -> Terms:
    return _ramp(z - y, 1.0, -1.0, 1.0, 0.0, width)


def quantile(y: float, z: float, quantile: float, width: float) -> Terms:
    return _ramp(z - y, 1.0, -quantile, 1 - quantile, 0.0, width)


def huber(y: float, z: float, epsilon: float, width: float) -> Terms:
    return _ramp(z - y, 1.0, -epsilon, epsilon, 1.0, width)


def epsilon_insensitive(y: float, z: float, epsilon: float, width: float) -> Terms:
    if epsilon == 0 and y == z and width > 0:
        return 0.0, 0.0, 1 / width  # The two ramps meet here, so this is no flat spot.
    return _tube(z - y, epsilon, 1.0, 0.0, width)


def squared_epsilon_insensitive(y: float, z: float, epsilon: float, width: float) -> Terms:
    return _tube(z - y, epsilon, math.inf, 0.5, width)


def hinge(y: float, z: float, threshold: float, width: float) -> Terms:
    if width == 0 and y * z == threshold:
        return 0.0, -y, 0.0  # A row on the kink moves the model, or a perceptron never starts.
    return _ramp(threshold - y * z, -y, 0.0, 1.0, 0.0, width)


def squared_hinge(y: float, z: float, _: float, width: float) -> Terms:
    return _ramp(1 - y * z, -y, 0.0, math.inf, 0.5, width)


def modified_huber(y: float, z: float, _: float, width: float) -> Terms:
    return _ramp(1 - y * z, -y, 0.0, 4.0, 0.5, width)


def log_loss(y: float, z: float, _: float, __: float) -> Terms:
    tail = math.exp(-abs(z))
    larger = 1 / (1 + tail)
    wrong = tail * larger if y * z > 0 else larger
    return math.log1p(tail) + max(-y * z, 0.0), -y * wrong, tail * larger**2


def tweedie(y: float, z: float, power: float, _: float) -> Terms:
    """Half the deviance, in terms of log(mean / y) so that large counts do not cancel."""
    rise, fall = 2 - power, 1 - power
    if y == 0:
        slope = math.exp(rise * z)
        return slope / rise, slope, rise * slope
    log_ratio = z - math.log(y)
    if abs(log_ratio) * power < 1e-4:  # Near a perfect fit only the series keeps any digits.
        second = (rise + fall) * log_ratio
        third = (rise**2 + rise * fall + fall**2) * log_ratio**2
        scale = y**rise
        value = scale * log_ratio**2 * (1 / 2 + second / 6 + third / 24)
        return value, scale * log_ratio * (1 + second / 2 + third / 6), scale * (1 + second)
    if power == 1:
        ratio = math.exp(log_ratio)
        return y * (ratio - 1 - log_ratio), y * (ratio - 1), y * ratio
    if power == 2:
        ratio = math.exp(-log_ratio)
        return ratio - 1 + log_ratio, 1 - ratio, ratio
    scale, up, down = y**rise, math.exp(rise * log_ratio), math.exp(fall * log_ratio)
    # Above a power of 2 the loss is not convex; its expected curvature is still positive.
    curvature = max(rise * up - fall * down, up if power > 2 else 0.0)
    return scale * ((up - 1) / rise - (down - 1) / fall), scale * (up - down), scale * curvature


@helper
def soft_threshold(value: float, threshold: float) -> float:
    return math.copysign(max(abs(value) - threshold, 0.0), value)

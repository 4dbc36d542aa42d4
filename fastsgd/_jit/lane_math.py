"""Choices, quotients and exponentials in eight lanes at once."""

import operator
from typing import Any

from numba.extending import intrinsic

from fastsgd._jit.compilation import helper
from fastsgd._jit.lanes import _LANES, _define_arithmetic, splat

LEAST_EXPONENT = -64.0

_define_arithmetic(operator.truediv, "fdiv")


@intrinsic
def where_less(typing_context: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    """``then if left < right else otherwise``, lane by lane."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", *values[:2]), *values[2:])

    return _LANES(_LANES, _LANES, _LANES, _LANES), generate


@helper
def at_least(values: Any, floor: float) -> Any:
    """NaN stays, here and in `at_most`."""
    return where_less(values, splat(floor), splat(floor), values)


@helper
def at_most(values: Any, ceiling: float) -> Any:
    return where_less(splat(ceiling), values, splat(ceiling), values)


@helper
def magnitude(values: Any) -> Any:
    return where_less(values, splat(0.0), splat(0.0) - values, values)


@helper
def exp(values: Any) -> Any:
    """Good to 13 digits from `LEAST_EXPONENT` to zero: a Taylor series, squared seven times."""
    x = values * splat(1 / 128)
    even = odd = splat(0.0)  # Two series in turn hide the latency of the multiplication.
    factor = 1 / 6227020800  # 13!
    for degree in range(13, 0, -2):
        odd, even = odd * (x * x) + splat(factor), even * (x * x) + splat(factor * degree)
        factor *= degree * (degree - 1)
    power = even + x * odd
    for _ in range(7):
        power = power * power
    return power


@helper
def log1p(values: Any) -> Any:
    """Good to 14 digits from zero to one: the series of 2 atanh(x / (2 + x))."""
    ratio, total = values / (splat(2.0) + values), splat(0.0)
    for degree in range(27, 0, -2):
        total = total * (ratio * ratio) + splat(2 / degree)
    return ratio * total

"""A user's own function: compiling it once for each definition, and testing its derivative."""

import hashlib
import inspect
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType, ModuleType
from typing import Any, Self

import numba
import numpy as np
from numba.core.errors import NumbaError, UnsupportedBytecodeError

from fastsgd._jit.compilation import FLAGS, Array, check_jit_is_enabled

COMPILE_ERRORS = NumbaError, UnsupportedBytecodeError, TypeError
# Steps of finite differences, as shares of a variable's size. That size need only be a guess.
SHRINKING_STEPS = 0.2 ** np.arange(-4, 18)
# Difference quotients within this share of each other count as equal.
_AGREEMENT = 0.002


@dataclass(frozen=True)
class Definition:
    """A function, equal to another if Numba would compile both to the same code.

    So a changed global gives a new definition, and the copies that Dask sends give the same.
    """

    function: Any = field(compare=False)
    identity: Any

    @classmethod
    def of(cls, function: Any) -> Self:
        function = getattr(function, "py_func", function)
        if not inspect.isfunction(function):
            raise TypeError(
                f"A loss must be a plain or @njit function; got {function!r}. "
                "To give it settings, define it inside a function that takes them."
            )
        # Numba freezes the globals and closure variables that it reads, so they count too.
        names = sorted(set(_names_in(function.__code__)))
        values = [function.__globals__.get(name) for name in names]
        values += [cell.cell_contents for cell in function.__closure__ or ()]
        values.append(function.__defaults__)
        return cls(function, (function.__code__, _frozen(tuple(values), names)))

    def compile(self) -> Any:
        """Return it jitted, in memory only. A bad index must be an error, not foreign memory."""
        check_jit_is_enabled()
        return numba.njit(**FLAGS, boundscheck=True, forceinline=True, _nrt=True)(self.function)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _frozen(value: Any, names: list[str], parents: tuple[ModuleType, ...] = ()) -> Any:
    """Return a hashable stand-in that changes when ``value`` does."""
    if isinstance(value, np.ndarray | np.generic | float):  # NaN would not equal its own copy.
        value = np.asarray(value)
        return value.dtype, value.shape, hashlib.sha256(value.tobytes()).digest()
    if isinstance(value, tuple):
        return type(value), *(_frozen(part, names, parents) for part in value)
    if isinstance(value, ModuleType) and value not in parents:
        return value, _frozen(tuple(map(vars(value).get, names)), names, (*parents, value))
    try:
        hash(value)
    except TypeError:
        return type(value)  # Numba cannot read a list or a dict, so the name means something else.
    return type(value), value


@np.errstate(all="ignore")
def contradicting_slope(slope: float, values: Array, steps: Array) -> float | None:
    """Return the slope that finite differences show at x, if it rules out ``slope``.

    ``values`` holds f(x), then f(x - steps), then f(x + steps). The shortest step decides at
    which both one-sided quotients have settled, since neither curvature nor rounding spoils
    them there. At a kink they settle apart, and any slope between them is right.
    """
    rises = (values[1:].reshape(2, -1) - values[0]) * [[-1], [1]]
    if not np.isfinite(slope + values[0]):
        return None
    short = len(steps) // 2
    if slope == 0 and not rises[:, short:].any():
        return None
    if not rises.any():  # A value that never moves has no slope that its digits could show.
        return None if values[0] + slope * steps[short] == values[0] else 0.0
    quotients = rises / steps
    size = np.abs(quotients).max(axis=0)
    is_steady = np.abs(np.diff(quotients)).max(axis=0) < _AGREEMENT * size[1:]
    settled = np.flatnonzero(is_steady[:-1] & is_steady[1:]) + 1
    if not len(settled):
        return None
    low, high = np.sort(quotients[:, settled[-1]])
    slack = 5 * _AGREEMENT * size[settled[-1]]
    return None if low - slack <= slope <= high + slack else float(low + high) / 2

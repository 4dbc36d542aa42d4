"""Calling a loss from compiled code, as it is or smoothed."""

import math
from typing import Any, NamedTuple

from numba import types
from numba.extending import intrinsic

from fastsgd._jit.compilation import helper
from fastsgd._jit.formulas import Terms, squared_terms

_MAX_ROOT_STEPS = 200

# Every formula has the arguments (y, z, parameter, width) and returns its terms.
FORMULA_SIGNATURE = types.UniTuple(types.float64, 3)(*[types.float64] * 4)
SQUARED_ADDRESS = 0  # The kernels inline the squared loss and call the others by address.


class CompiledLoss(NamedTuple):
    """What a kernel needs to call a loss. It is valid in this process only."""

    address: int
    parameter: float
    smooths_itself: bool
    is_multiclass: bool = False  # With several outputs, the kernels then use the softmax.


@intrinsic
def _call_formula(
    typing_context: Any, address: Any, y: Any, z: Any, parameter: Any, width: Any
) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        # Numba's own calling convention, unlike C's, lets an exception through to Python.
        convention, kinds = context.call_conv, (signature.return_type, FORMULA_SIGNATURE.args)
        formula = builder.inttoptr(values[0], convention.get_function_type(*kinds).as_pointer())
        status, terms = convention.call_function(builder, formula, *kinds, values[1:])
        with builder.if_then(status.is_error, likely=False):
            convention.return_status_propagate(builder, status)
        return terms

    return FORMULA_SIGNATURE.return_type(types.int64, *FORMULA_SIGNATURE.args), generate


def address_of(formula: Any) -> int:
    """Return where the machine code of a function with `FORMULA_SIGNATURE` starts."""
    (compiled,) = formula.overloads.values()
    return compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)


@helper
def loss_terms(loss: CompiledLoss, y: float, z: float) -> Terms:
    """Return the value, slope and curvature. A margin that is not finite makes the value NaN."""
    if loss.address == SQUARED_ADDRESS:
        return squared_terms(y, z, 0.0)
    value, slope, curvature = _call_formula(loss.address, y, z, loss.parameter, 0.0)
    return value + 0.0 * z, slope, curvature


@helper
def smoothed_terms(loss: CompiledLoss, y: float, z: float, width: float) -> Terms:
    """Return the terms of the Moreau envelope, min over p of loss(p) + (z - p)^2 / (2 width).

    Its slope is also that of an implicit step: the slope at the margin the step ends on.
    """
    if loss.address == SQUARED_ADDRESS:
        return squared_terms(y, z, width)
    if loss.smooths_itself or width == 0:
        return _call_formula(loss.address, y, z, loss.parameter, width)
    return _envelope_by_search(loss, y, z, width)


@helper
def _envelope_by_search(loss: CompiledLoss, y: float, z: float, width: float) -> Terms:
    """Solve u = loss'(z - width * u) by Newton steps kept inside a bracket."""
    value, slope, curvature = _call_formula(loss.address, y, z, loss.parameter, 0.0)
    # The root lies between zero and the slope at z, which may have overflowed.
    far = slope if math.isfinite(slope) else math.copysign((abs(z) + 745) / width, z)
    low, high = min(0.0, far), max(0.0, far)
    u, last_move = 0.0, math.inf
    for _ in range(_MAX_ROOT_STEPS):
        move = (slope - u) / (1 + width * curvature)
        if abs(move) <= 1e-13 * abs(u) or width * abs(slope - u) <= 1e-15 * abs(z):
            break
        if high - low <= 1e-13 * abs(u):
            # The bracket closed with no root: the slope jumps here, unless rounding hid the root.
            if abs(slope - u) > 1e-6 * abs(u):
                curvature = 1e12 / width
            break
        if not (low <= u + move <= high and abs(move) < last_move / 2):
            move = (low + high) / 2 - u
        u, last_move = u + move, abs(move)
        value, slope, curvature = _call_formula(loss.address, y, z - width * u, loss.parameter, 0.0)
        if slope > u:
            low = u
        else:
            high = u
    return value + width * u * u / 2, u if u else slope, curvature / (1 + width * curvature)

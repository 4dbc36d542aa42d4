"""Eight float64 values handled as one, and the prefetch instruction.

LLVM lowers the vector to whatever the processor has. Spelling it out keeps
rows of ten columns vectorised, which the automatic vectoriser does not, and
lets a loop prefetch as it goes. Positions count elements of a C-ordered array.
"""

import operator
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from fastsgd._jit.compilation import Array

WIDTH = 8
COUNTED = 16  # the integers that `count_below` compares at once

_INT32 = ir.IntType(32)
_INT64 = ir.IntType(64)
_VECTOR = ir.VectorType(ir.DoubleType(), WIDTH)
_FAST = ("reassoc", "contract")
_L1, _L2 = 3, 2  # LLVM's "locality" of a prefetch


class _LanesType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="Lanes")


_LANES = _LanesType()


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _VECTOR)


def padded_zeros(count: int, length: int) -> Array:
    """Return ``count`` vectors with room for ``length`` values in whole lanes.

    Each starts a cache line, so no store straddles two and no two threads share one.
    """
    room = -(-length // WIDTH) * WIDTH
    memory = np.zeros(count * room + WIDTH)
    start = (WIDTH - memory.ctypes.data // 8 % WIDTH) % WIDTH
    return memory[start : start + count * room].reshape(count, room)


def padded(vector: Array) -> Array:
    """Return a copy of ``vector`` that fills whole lanes."""
    result = padded_zeros(1, len(vector))[0]
    result[: len(vector)] = vector
    return result


def _broadcast(builder: Any, value: Any) -> Any:
    empty = ir.Constant(ir.VectorType(value.type, WIDTH), ir.Undefined)
    first = builder.insert_element(empty, value, _INT32(0))
    return builder.shuffle_vector(first, empty, ir.Constant(ir.VectorType(_INT32, WIDTH), None))


def _call(builder: Any, name: str, result: Any, arguments: list[Any], **flags: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, kind, name)
    return builder.call(function, arguments, **flags)


def _address(context: Any, builder: Any, signature: Any, values: Any, count: Any = None) -> Any:
    """Point at ``array[position]``; under NUMBA_BOUNDSCHECK, check ``count`` elements."""
    array = context.make_array(signature.args[0])(context, builder, values[0])
    if numba.config.BOUNDSCHECK and count is not None:
        for position in (values[1], builder.add(values[1], builder.sub(count, _INT64(1)))):
            cgutils.do_boundscheck(context, builder, position, array.nitems)
    element = builder.gep(array.data, [values[1]])
    vector = ir.VectorType(context.get_data_type(signature.args[0].dtype), WIDTH)
    return builder.bitcast(element, vector.as_pointer())


def _widened(builder: Any, vector: Any) -> Any:
    return vector if vector.type == _VECTOR else builder.fpext(vector, _VECTOR)


@intrinsic
def splat(typing_context: Any, value: Any) -> Any:
    """Repeat one number in every lane."""
    return _LANES(types.float64), lambda _, builder, __, values: _broadcast(builder, values[0])


@intrinsic
def load(typing_context: Any, array: Any, position: Any) -> Any:
    """Read eight float32 or float64 elements."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = _address(context, builder, signature, values, _INT64(WIDTH))
        return _widened(builder, builder.load(address, align=1))

    return _LANES(array, types.int64), generate


@intrinsic
def load_first(typing_context: Any, array: Any, position: Any, count: Any) -> Any:
    """Read ``count`` elements, fewer than eight, and fill up with zeros."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = _address(context, builder, signature, values, values[2])
        vector = ir.VectorType(context.get_data_type(array.dtype), WIDTH)
        lane_numbers = ir.Constant(ir.VectorType(_INT64, WIDTH), list(range(WIDTH)))
        mask = builder.icmp_signed("<", lane_numbers, _broadcast(builder, values[2]))
        name = f"llvm.masked.load.v{WIDTH}f{array.dtype.bitwidth}.p0"
        arguments = [address, _INT32(1), mask, ir.Constant(vector, None)]
        return _widened(builder, _call(builder, name, vector, arguments))

    return _LANES(array, types.int64, types.int64), generate


@intrinsic
def store(typing_context: Any, array: Any, position: Any, lanes: Any) -> Any:
    """Write eight float64 elements."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = _address(context, builder, signature, values, _INT64(WIDTH))
        builder.store(values[2], address, align=1)

    return types.void(array, types.int64, _LANES), generate


@intrinsic
def lane_sum(typing_context: Any, lanes: Any) -> Any:
    """Add up the eight lanes."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        name, arguments = f"llvm.vector.reduce.fadd.v{WIDTH}f64", [ir.DoubleType()(-0.0), *values]
        return _call(builder, name, ir.DoubleType(), arguments, fastmath=_FAST)

    return types.float64(_LANES), generate


@intrinsic
def count_below(typing_context: Any, array: Any, position: Any, count: Any, limit: Any) -> Any:
    """Count the integers below ``limit`` among ``count`` elements, or ``COUNTED`` if fewer."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def repeated(value: Any) -> Any:
            single = builder.insert_element(ir.VectorType(value.type, 1)(None), value, _INT32(0))
            return builder.shuffle_vector(single, single, ir.VectorType(_INT32, COUNTED)(None))

        bits = ir.IntType(COUNTED)
        address = _address(context, builder, signature, values, _INT64(1))
        limits, counts = repeated(values[3]), repeated(builder.trunc(values[2], _INT32))
        mask = builder.icmp_signed("<", counts.type(list(range(COUNTED))), counts)
        arguments = [builder.bitcast(address, limits.type.as_pointer()), _INT32(1), mask, limits]
        name = f"llvm.masked.load.v{COUNTED}i{array.dtype.bitwidth}.p0"
        below = builder.icmp_signed("<", _call(builder, name, limits.type, arguments), limits)
        return builder.zext(builder.ctpop(builder.bitcast(below, bits)), _INT64)

    return types.int64(array, types.int64, types.int64, array.dtype), generate


def _ask_for(builder: Any, pointer: Any, locality: int) -> None:
    read, data = _INT32(0), _INT32(1)
    arguments = [builder.bitcast(pointer, cgutils.voidptr_t), read, _INT32(locality), data]
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), arguments)


def _prefetcher(locality: int) -> Any:
    @intrinsic
    def ask(typing_context: Any, array: Any, position: Any) -> Any:
        """Ask for the cache line of one element. Any position is safe."""

        def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
            if isinstance(array, types.Array):  # `Ones` lie nowhere.
                _ask_for(builder, _address(context, builder, signature, values), locality)

        return types.void(array, types.int64), generate

    return ask


# Into L2: it keeps far more misses in flight than L1, which halves the time of long rows.
prefetch = _prefetcher(_L2)
# Into L1, for short rows whose values lead to further loads.
prefetch_near = _prefetcher(_L1)


@intrinsic
def fence(typing_context: Any, value: Any) -> Any:
    """Return a number as it is. LLVM neither reorders nor vectorises arithmetic across this."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _call(builder, "llvm.arithmetic.fence.f64", ir.DoubleType(), list(values))

    return types.float64(types.float64), generate


def _define_arithmetic(operation: Any, instruction: str) -> None:
    @type_callable(operation)
    def infer(typing_context: Any) -> Any:
        return lambda left, right: _LANES if left == right == _LANES else None

    @lower_builtin(operation, _LanesType, _LanesType)
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return getattr(builder, instruction)(*values, flags=_FAST)


_define_arithmetic(operator.add, "fadd")
_define_arithmetic(operator.sub, "fsub")
_define_arithmetic(operator.mul, "fmul")

"""A vector register of values: four float64, or eight float32.

Unlike lanes, a register keeps the precision of the array that it is ``like``.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model

from fastsgd._jit.lanes import _FAST, _INT32, _INT64, _address, _call

REGISTER_BYTES = 32


def _vector(element: Any, length: int | None = None) -> Any:
    scalar = ir.FloatType() if element == types.float32 else ir.DoubleType()
    return ir.VectorType(scalar, length or 8 * REGISTER_BYTES // element.bitwidth)


class _Register(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(name=f"Register({dtype})")


@register_model(_Register)
class _RegisterModel(models.PrimitiveModel):
    def __init__(self, manager: Any, register: _Register) -> None:
        super().__init__(manager, register, _vector(register.dtype))


def _repeated(builder: Any, value: Any, length: int) -> Any:
    single = builder.insert_element(ir.VectorType(value.type, 1)(None), value, _INT32(0))
    return builder.shuffle_vector(single, single, ir.VectorType(_INT32, length)(None))


@intrinsic
def repeat(typing_context: Any, value: Any, like: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _repeated(builder, values[0], _vector(like.dtype).count)

    return _Register(like.dtype)(like.dtype, like), generate


@intrinsic
def read(typing_context: Any, array: Any, position: Any, count: Any, like: Any) -> Any:
    """Read ``count`` elements, and fill up with zeros. A count of None is a whole register."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        register = _vector(like.dtype)
        stored = _vector(array.dtype, register.count)
        n_read = _INT64(register.count) if count == types.none else values[2]
        checked = n_read if count == types.none else None  # A count of zero may lie past the end.
        address = _address(context, builder, signature, values, checked)
        address = builder.bitcast(address, stored.as_pointer())
        places = ir.VectorType(_INT64, register.count)(list(range(register.count)))
        mask = builder.icmp_signed("<", places, _repeated(builder, n_read, register.count))
        name = f"llvm.masked.load.v{register.count}f{array.dtype.bitwidth}.p0"
        loaded = _call(builder, name, stored, [address, _INT32(1), mask, stored(None)])
        return loaded if stored == register else builder.fpext(loaded, register)

    counted = count if count == types.none else types.int64
    return _Register(like.dtype)(array, types.int64, counted, like), generate


@intrinsic
def add_product(typing_context: Any, total: Any, left: Any, right: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.fadd(values[0], builder.fmul(*values[1:], flags=_FAST), flags=_FAST)

    return total(total, total, total), generate


@intrinsic
def total_of(typing_context: Any, register: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = values[0].type
        name = f"llvm.vector.reduce.fadd.v{vector.count}f{register.dtype.bitwidth}"
        return _call(builder, name, vector.element, [vector.element(-0.0), *values], fastmath=_FAST)

    return register.dtype(register), generate


@intrinsic
def add_to(typing_context: Any, array: Any, position: Any, register: Any) -> Any:
    """Add a register to as many float64 elements."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        wide = _vector(types.float64, values[2].type.count)
        address = _address(context, builder, signature, values, _INT64(wide.count))
        address = builder.bitcast(address, wide.as_pointer())
        change = values[2] if values[2].type == wide else builder.fpext(values[2], wide)
        builder.store(builder.fadd(builder.load(address, align=1), change), address, align=1)

    return types.void(array, types.int64, register), generate

"""Operations that compile differently for each class of state."""

from collections.abc import Callable
from typing import Any

from numba.extending import overload

from fastsgd._compilation import HELPER_FLAGS


def by_class(implementations: dict[type, Callable[..., Any]]) -> Any:
    """Return an operation chosen by the class of its first argument, a named tuple."""

    def operation(*arguments: Any) -> Any:
        raise NotImplementedError("This operation runs in compiled code only.")

    def select(*arguments: Any) -> Any:
        return implementations[arguments[0].instance_class]

    overload(operation, jit_options=HELPER_FLAGS, strict=False)(select)
    return operation

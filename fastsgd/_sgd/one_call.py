"""A whole descent in one compiled call: for ``@njit`` callers, and where Python would dominate."""

from typing import Any

import numba
import numpy as np
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin

from fastsgd._jit.compilation import Array, Kernel, compile_cached
from fastsgd._sgd.descent import descend
from fastsgd._sgd.layouts import copy_moments, is_finite, pack, unpack
from fastsgd._sgd.slopes import Data, RowLoss
from fastsgd._sgd.state import STEPS, State
from fastsgd._sgd.workspace import (
    by_types,
    is_csr,
    is_none,
    moving_columns,
    note_columns,
    open_workspace,
    save_model,
    save_state,
)


class AllocatingKernel(Kernel):
    """A kernel with reference counts, for set-up around the loops. It takes arrays as they are."""

    def variant(self, kinds: tuple[Any, ...]) -> Any:
        signature = tuple(map(numba.types.unliteral, kinds))
        if signature not in self._variants:
            self._variants[signature] = compile_cached(self.function, signature, nogil=True)
        return self._variants[signature]


def linked(kernel: Kernel) -> Kernel:
    """Let compiled code call a kernel's cached machine code, which its own flags do not reach."""

    def machine_code(kinds: tuple[Any, ...]) -> Any:
        (compiled,) = kernel.variant(kinds).overloads.values()
        return compiled

    class Template(AbstractTemplate):  # An overload would optimise all that code once more.
        key, prefer_literal = kernel, False

        def generic(self, kinds: tuple[Any, ...], _: Any) -> Any:
            return machine_code(kinds).signature

    @lower_builtin(kernel, numba.types.VarArg(numba.types.Any))
    def call(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        compiled = machine_code(signature.args)
        context.add_linking_libs([compiled.library])
        return context.call_internal(builder, compiled.fndesc, signature, values)

    infer_global(kernel, numba.types.Function(Template))
    return kernel


for _kernel in descend, pack, unpack, copy_moments, is_finite, note_columns:
    linked(_kernel)


@by_types
def or_default(value: Any, default: Any) -> Any:
    return (lambda value, default: default) if is_none(value) else (lambda value, default: value)


@linked
@AllocatingKernel
def descend_at_once(
    data: Data,
    order: Array,
    rates: Array,
    loss: RowLoss,
    coef: Array,
    intercept: Array,
    fit_intercept: bool,
    state: State,
    several: int | None,
    batch_size: int | None,
    l1: float | None,
    l2: float,
) -> Array:
    """As `run_epoch` on one thread, but an empty result stands for None. See `open_workspace`."""
    X, sparse, strength = data[0], is_csr(data[0]), or_default(l1, 0.0)
    columns = moving_columns(X, order, coef.shape[1], state, strength, l2)
    space = -(-len(order) // or_default(batch_size, 1)), columns, np.empty(0)
    work = open_workspace(X, coef, intercept, state, several, batch_size, l1, *space)
    average_from = state.average_from - state.counts[0, STEPS]
    descend(data, order, rates, loss, strength, l2, fit_intercept, average_from, *work[:])
    if not save_model(work, coef, intercept, sparse, columns):
        return np.empty(0)
    save_state(work, state, sparse, columns)
    return work.gradient.seen

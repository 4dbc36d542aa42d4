"""The two matrix products of a dense batch with several outputs, blocked for the registers.

Two registers of X at a time serve five outputs, whose sums then take ten of the sixteen
registers of AVX2. A last, short group repeats its last output, so each row of slopes needs
room for a whole group after its last. Likewise a block needs room for an even number of rows.
The products have the precision of the coefficients or slopes that they are given.
"""

from typing import Any, TypeAlias

import numpy as np
from numba import types
from numba.extending import overload

from fastsgd._jit.compilation import HELPER_FLAGS, Array, helper
from fastsgd._jit.lanes import prefetch
from fastsgd._jit.rows import row_at
from fastsgd._sgd.layouts import ByOutput
from fastsgd._sgd.registers import REGISTER_BYTES, add_product, add_to, read, repeat, total_of
from fastsgd._sgd.slopes import RowLoss, Softmax

Five: TypeAlias = tuple[Any, Any, Any, Any, Any]

BLOCK_ROWS = 32  # They stay in the second cache from one product to the other.
GROUP = 5
_TILE = 100  # registers of columns, whose coefficients for a group fill half of the first cache


def as_factors(values: Array, X: Array, loss: RowLoss, singles: Array) -> Array:
    """Return ``values``, or for softmax on float32 rows their copy in the float32 ``singles``.

    That halves the time. Other losses have the units of y, which float32 might not hold.
    """
    raise NotImplementedError("This operation runs in compiled code only.")


@overload(as_factors, jit_options=HELPER_FLAGS, strict=False)
def _select_factors(values: Any, X: Any, loss: Any, singles: Any) -> Any:
    def rounded(values: Array, X: Array, loss: RowLoss, singles: Array) -> Array:
        for j in range(values.size):
            singles[j] = values.flat[j]
        return singles

    is_single = X.dtype == types.float32 and loss.instance_class is Softmax
    return rounded if is_single else lambda values, X, loss, singles: values


@helper
def _group(model: ByOutput, k: int) -> Five:
    """Return where the coefficients of five outputs begin."""
    first, last, stride = k * model.stride, model.size - model.stride, model.stride
    return (
        first,
        min(first + stride, last),
        min(first + 2 * stride, last),
        min(first + 3 * stride, last),
        min(first + 4 * stride, last),
    )


@helper
def _read_five(values: Array, starts: Five, j: int) -> Five:
    return (
        read(values, starts[0] + j, None, values),
        read(values, starts[1] + j, None, values),
        read(values, starts[2] + j, None, values),
        read(values, starts[3] + j, None, values),
        read(values, starts[4] + j, None, values),
    )


@helper
def _repeat_five(values: Array, first: int) -> Five:
    return (
        repeat(values.flat[np.uint64(first)], values),
        repeat(values.flat[np.uint64(first + 1)], values),
        repeat(values.flat[np.uint64(first + 2)], values),
        repeat(values.flat[np.uint64(first + 3)], values),
        repeat(values.flat[np.uint64(first + 4)], values),
    )


@helper
def _multiply_add(sums: Five, x: Any, factors: Five) -> Five:
    return (
        add_product(sums[0], x, factors[0]),
        add_product(sums[1], x, factors[1]),
        add_product(sums[2], x, factors[2]),
        add_product(sums[3], x, factors[3]),
        add_product(sums[4], x, factors[4]),
    )


@helper
def multiply_block(
    model: ByOutput, values: Array, X: Array, order: Array, n_rows: int, products: Array
) -> None:
    """products[i, k] = X[order[i]] . the coefficients of output k in ``values``"""
    width, step, zero = X.shape[1], REGISTER_BYTES // values.itemsize, repeat(0.0, values)
    n_groups = -(-model.n_outputs // GROUP)
    for start in range(0, width, _TILE * step):
        stop = min(start + _TILE * step, width)
        whole = stop & -step
        for group in range(n_groups):
            starts = _group(model, group * GROUP)
            # Each group prefetches its share of the next block, so that memory is never idle.
            share, pace = start + (stop - start) * group // n_groups, -(-2 * step // n_groups)
            for i in range(0, n_rows, 2):
                upper, lower = row_at(order, i) * width, row_at(order, i + 1) * width
                uppers = lowers = zero, zero, zero, zero, zero
                ahead = row_at(order, n_rows + i) * width + share
                next_ahead = row_at(order, n_rows + i + 1) * width + share
                for j in range(start, whole, step):
                    prefetch(X, ahead)
                    ahead, next_ahead = next_ahead, ahead + pace
                    five = _read_five(values, starts, j)
                    uppers = _multiply_add(uppers, read(X, upper + j, None, values), five)
                    lowers = _multiply_add(lowers, read(X, lower + j, None, values), five)
                if whole < stop:
                    five, rest = _read_five(values, starts, whole), stop - whole
                    uppers = _multiply_add(uppers, read(X, upper + whole, rest, values), five)
                    lowers = _multiply_add(lowers, read(X, lower + whole, rest, values), five)
                _write_sums(products[i], group * GROUP, uppers, start > 0)
                _write_sums(products[i + 1], group * GROUP, lowers, start > 0)


@helper
def _write_sums(products: Array, first: int, sums: Five, adds: bool) -> None:
    s0, s1, s2, s3, s4 = sums
    totals = total_of(s0), total_of(s1), total_of(s2), total_of(s3), total_of(s4)
    for place in range(GROUP):
        k = np.uint64(first + place)
        products[k] = totals[place] + (products[k] if adds else 0.0)


@helper
def add_block(
    model: ByOutput, X: Array, rows: Array, slopes: Array, pitch: int, total: Array
) -> None:
    """total's coefficients of output k += sum over i of slopes.flat[i * pitch + k] * X[rows[i]]"""
    width, step = X.shape[1], REGISTER_BYTES // slopes.itemsize
    whole = width & (-2 * step)
    for j in range(0, whole, 2 * step):
        _add_columns(model, X, rows, j, (None, None), slopes, pitch, total)
    if whole < width:
        counts = min(width - whole, step), max(width - whole - step, 0)
        _add_columns(model, X, rows, whole, counts, slopes, pitch, total)


@helper
def _add_columns(
    model: ByOutput,
    X: Array,
    rows: Array,
    j: int,
    counts: tuple[Any, Any],
    slopes: Array,
    pitch: int,
    total: Array,
) -> None:
    zero, step = repeat(0.0, slopes), REGISTER_BYTES // slopes.itemsize
    for first in range(0, model.n_outputs, GROUP):
        lefts = rights = zero, zero, zero, zero, zero
        for i in range(len(rows)):
            position, five = rows[i] * X.shape[1] + j, _repeat_five(slopes, i * pitch + first)
            lefts = _multiply_add(lefts, read(X, position, counts[0], slopes), five)
            rights = _multiply_add(rights, read(X, position + step, counts[1], slopes), five)
        for place in range(GROUP):
            if first + place < model.n_outputs:
                add_to(total, (first + place) * model.stride + j, lefts[place])
                add_to(total, (first + place) * model.stride + j + step, rights[place])

"""Products with columns that lie anywhere in memory, and copies of their rows.

Numba would compile a tuple of arrays anew for each length, so columns come as addresses.
Chunk c holds the rows from edges[c] up to edges[c + 1]. In it, column places[j] of row i is at
origins[c, j] + i * strides[c, j], and has the type of the array ``like``. Where it is NaN, it
stands for like[j].
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fastsgd._jit.compilation import Array, Kernel, Output, helper
from fastsgd._jit.quads import QUAD, Factors, Quad, quad_at
from fastsgd._jit.rows import row_at

_CACHED_ROWS = 128  # Memory fetches as many for the next call while these are summed, from L1.
_LINE_BYTES = 64
_NOT_NEGATIVE = 2**63 - 1  # An index masked by this needs no test for a minus sign.


@intrinsic
def _value(typing_context: Any, like: Any, address: Any, index: Any) -> Any:
    """Read an entry of the array that starts at an address."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = builder.inttoptr(values[1], context.get_data_type(like.dtype).as_pointer())
        return builder.load(builder.gep(pointer, [values[2]]), align=1)

    return like.dtype(like, types.int64, types.int64), generate


@intrinsic
def _prefetch(typing_context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer, flag = builder.inttoptr(values[0], cgutils.voidptr_t), cgutils.int32_t
        kind = ir.FunctionType(ir.VoidType(), [pointer.type, flag, flag, flag])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [pointer, flag(0), flag(2), flag(1)])  # a read of data, into L2
        return context.get_dummy_value()

    return types.none(types.int64), generate


@helper
def _filled(like: Array, address: int, index: int, fill: float, has_gaps: bool) -> float:
    """A caller that passes a constant False is compiled without the test."""
    value = _value(like, address, index)
    return fill if has_gaps & (value != value) else value


@helper
def _four(values: Array, j: int) -> tuple[int, int, int, int]:
    """Like `quad_at`, for values that may be negative."""
    last = len(values) - 1
    return (
        values[min(j, last)],
        values[min(j + 1, last)],
        values[min(j + 2, last)],
        values[min(j + 3, last)],
    )


@helper
def _chunk_of(edges: Array, row: int) -> int:
    low, high = 0, len(edges) - 1
    while high - low > 1:
        middle = (low + high) >> 1
        low, high = (middle, high) if edges[middle] <= row else (low, middle)
    return low


@Kernel
def gather_rows(
    like: Array,
    places: Array,
    origins: Array,
    strides: Array,
    edges: Array,
    rows: Array,
    out: Output,
) -> bool:
    """Copy ``rows`` to ``out``. Returns False at a row that does not exist."""
    first = 0
    while first < len(rows):
        c, last = _chunk_of(edges, rows[first]), first
        while last < len(rows) and edges[c] <= rows[last] < edges[c + 1]:
            last += 1
        if last == first:
            return False
        for j in range(0, len(places), QUAD):  # Memory serves a few streams faster than one.
            to, at, by = quad_at(places, j), _four(origins[c], j), _four(strides[c], j)
            next_at, next_by = _four(origins[c], j + QUAD), _four(strides[c], j + QUAD)
            fills = _four(like, j)
            for i in range(first, last):
                row, copy = row_at(rows, i), out[i & _NOT_NEGATIVE]
                for k in range(QUAD):
                    _prefetch(next_at[k] + row * next_by[k])
                    copy[to[k]] = _filled(like, at[k] + row * by[k], 0, fills[k], True)
        first = last
    return True


# The rest is for the rows from ``start`` on, of columns whose values lie side by side.


@helper
def _centred(
    like: Array, at: Quad, fills: Factors, centres: Factors, row: int, has_gaps: bool
) -> Factors:
    return (
        _filled(like, at[0], row, fills[0], has_gaps) - centres[0],
        _filled(like, at[1], row, fills[1], has_gaps) - centres[1],
        _filled(like, at[2], row, fills[2], has_gaps) - centres[2],
        _filled(like, at[3], row, fills[3], has_gaps) - centres[3],
    )


@helper
def _picked(values: Array, to: Quad) -> Factors:
    return values[to[0]], values[to[1]], values[to[2]], values[to[3]]


@Kernel
def add_column_products(
    like: Array,
    places: Array,
    origins: Array,
    edges: Array,
    centre: Array,
    start: int,
    vector: Array,
    out: Output,
    has_gaps: bool,
) -> None:
    """out[i] += (x[start + i] - centre) . vector"""
    stop = start + len(out)
    for c in range(_chunk_of(edges, start), _chunk_of(edges, stop - 1) + 1):
        first = max(edges[c], start)
        sums = out[first - start : min(edges[c + 1], stop) - start]
        for j in range(0, len(places), QUAD):
            to, at, left = quad_at(places, j), _four(origins[c], j), len(places) - j
            centres, (v0, v1, v2, v3) = _picked(centre, to), _picked(vector, to)
            v1, v2, v3 = v1 * (left > 1), v2 * (left > 2), v3 * (left > 3)  # The last repeats.
            fills = _four(like, j)
            for i in range(len(sums)):
                x0, x1, x2, x3 = _centred(like, at, fills, centres, first + i, has_gaps)
                sums[i] += v0 * x0 + v1 * x1 + v2 * x2 + v3 * x3


@Kernel
def add_column_sums(
    like: Array,
    places: Array,
    origins: Array,
    edges: Array,
    centre: Array,
    start: int,
    stop: int,
    factors: Array,
    n_linear: int,
    sums: Output,
    has_gaps: bool,
) -> None:
    """sums[v] += factors[v] @ (x[start:stop] - centre); from ``n_linear`` on, of its square."""
    for c in range(_chunk_of(edges, start), _chunk_of(edges, stop - 1) + 1):
        last = min(edges[c + 1], stop)
        for j in range(0, len(places), QUAD):
            to, at = quad_at(places, j), _four(origins[c], j)
            centres, fills = _picked(centre, to), _four(like, j)
            for first in range(max(edges[c], start), last, _CACHED_ROWS):
                ahead = (first + stop - start) * like.itemsize  # The next call starts there.
                for offset in range(ahead, ahead + _CACHED_ROWS * like.itemsize, _LINE_BYTES):
                    for k in range(QUAD):
                        _prefetch(at[k] + offset)
                for v in range(len(sums)):
                    some = factors[v, first - start : min(first + _CACHED_ROWS, last) - start]
                    s0 = s1 = s2 = s3 = 0.0
                    for i in range(len(some)):
                        x0, x1, x2, x3 = _centred(like, at, fills, centres, first + i, has_gaps)
                        if v >= n_linear:
                            x0, x1, x2, x3 = x0 * x0, x1 * x1, x2 * x2, x3 * x3
                        f = some[i]
                        s0, s1, s2, s3 = s0 + f * x0, s1 + f * x1, s2 + f * x2, s3 + f * x3
                    for k in range(min(QUAD, len(places) - j)):
                        sums[v, to[k]] += (s0, s1, s2, s3)[k]

"""Copying rows out of columns that lie anywhere in memory.

Numba would compile a tuple of arrays anew for each length, so columns come as addresses.
"""

from typing import Any

from numba import types
from numba.extending import intrinsic

from fastsgd._compilation import Array, Kernel, Output, helper
from fastsgd.kernels._quads import QUAD, quad_at
from fastsgd.kernels._rows import row_at


@intrinsic
def _value_at(typing_context: Any, like: Any, address: Any) -> Any:
    """Read one value, of the type that the array ``like`` holds."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = builder.inttoptr(values[1], context.get_data_type(like.dtype).as_pointer())
        return builder.load(pointer, align=1)

    return like.dtype(like, types.int64), generate


@helper
def _four(values: Array, j: int) -> tuple[int, int, int, int]:
    """Like `quad_at`, for values that may be negative."""
    last = len(values) - 1
    return values[j], values[min(j + 1, last)], values[min(j + 2, last)], values[min(j + 3, last)]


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
    """out[i, places[j]] = the value at origins[c, j] + rows[i] * strides[c, j].

    Chunk c holds the rows from edges[c] up to edges[c + 1]. Returns False at a row in none.
    """
    first = 0
    while first < len(rows):
        c, last = _chunk_of(edges, rows[first]), first
        while last < len(rows) and edges[c] <= rows[last] < edges[c + 1]:
            last += 1
        if last == first:
            return False
        for j in range(0, len(places), QUAD):  # Memory serves a few streams faster than one.
            to, at, by = quad_at(places, j), _four(origins[c], j), _four(strides[c], j)
            for i in range(first, last):
                row, copy = row_at(rows, i), out[i & (2**63 - 1)]
                for k in range(QUAD):
                    copy[to[k]] = _value_at(like, at[k] + row * by[k])
        first = last
    return True

"""Operations on one row of X, for dense arrays and for CSR.

This is the only compiled code that knows the layout. Vectors come from
`padded_zeros`. A dense row is read less ``centre`` unless that is None; a CSR
row is always read as stored. `dot` and `add_row` each prefetch half of the row
``upcoming``, so that memory is kept busy through both.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numba import types
from numba.extending import overload

from fastsgd._jit.compilation import HELPER_FLAGS, Array, helper
from fastsgd._jit.lanes import (
    WIDTH,
    fence,
    lane_sum,
    load,
    load_first,
    prefetch,
    prefetch_near,
    splat,
    store,
)

# A C-ordered array, or the (data, indices, indptr) of a CSR matrix with unsigned indices.
Rows: TypeAlias = Any

_SHORT_ROW = 3 * WIDTH  # entries
_ONE, _TWO = np.uint64(1), np.uint64(2)  # Unsigned plus signed would be signed.


class Ones(NamedTuple):
    """Stands for the data of a CSR matrix that stores only ones. It saves two bytes in three."""


@overload(operator.getitem, jit_options=HELPER_FLAGS, strict=False)
def _one_at(data: Any, _: Any) -> Any:
    return (lambda data, _: 1.0) if getattr(data, "instance_class", None) is Ones else None


def by_layout(dense: Callable[..., Any], sparse: Callable[..., Any]) -> Any:
    """Return an operation that compiles as one or the other, by the X that it gets first."""

    def operation(*arguments: Any) -> Any:
        raise NotImplementedError("Row operations run in compiled code only.")

    def select(*arguments: Any) -> Any:
        return dense if isinstance(arguments[0], types.Array) else sparse

    overload(operation, jit_options=HELPER_FLAGS, strict=False)(select)
    return operation


@helper
def row_at(order: Array, position: int) -> int:
    """Return an entry of ``order``, or its last, in a way that needs no test for a minus sign."""
    last = len(order) - 1
    return order[np.uint64(position if position < last else last)] & (2**63 - 1)


@helper
def lanes_at(X: Array, row: int, column: int, count: int, centre: Array | None) -> Any:
    position = row * X.shape[1] + column
    lanes = load(X, position) if count == WIDTH else load_first(X, position, count)
    if centre is not None:
        return lanes - load(centre, column)
    return lanes


@helper
def stored(X: Rows, row: int) -> range:
    return range(np.uint64(X[2][row]), np.uint64(X[2][row + 1]))


def _dense_dot(X: Rows, row: int, vector: Array, centre: Array | None, upcoming: int) -> float:
    whole, rest = X.shape[1] & -WIDTH, X.shape[1] & (WIDTH - 1)
    ahead = upcoming * X.shape[1]
    even = odd = splat(0.0)  # Two sums in turn hide the latency of the addition.
    for j in range(0, whole, WIDTH):
        prefetch(X, ahead + (j >> 1))
        even, odd = odd, even + lanes_at(X, row, j, WIDTH, centre) * load(vector, j)
    prefetch(X, ahead + (whole >> 1))
    if rest:
        even = even + lanes_at(X, row, whole, rest, centre) * load(vector, whole)
    return lane_sum(even + odd)


@helper
def prefetch_stored(X: Rows, row: int) -> None:
    data, indices, indptr = X
    first, last = np.int64(indptr[row]), np.int64(indptr[row + 1]) - 1
    # Short rows get a fixed number of requests: a loop over their length is mispredicted.
    for offset in range(0, _SHORT_ROW, WIDTH):
        prefetch_near(data, first + offset)
    prefetch_near(indices, first)
    prefetch_near(indices, first + _SHORT_ROW - WIDTH)
    k = first + _SHORT_ROW
    while k < last:
        prefetch_near(data, k)
        prefetch_near(indices, k)
        k += WIDTH
    prefetch_near(data, last)
    prefetch_near(indices, last)
    prefetch_near(indptr, row + 2 * WIDTH)  # A shuffle visits runs of rows.


# The two loops below are unrolled by hand, with an exit after each entry. LLVM would add a
# second loop for the remainder, and so a second mispredicted branch in every row.
def _sparse_dot(X: Rows, row: int, vector: Array, centre: Array | None, upcoming: int) -> float:
    data, indices, indptr = X
    prefetch_stored(X, upcoming)
    k, end, even, odd = np.uint64(indptr[row]), np.uint64(indptr[row + 1]), 0.0, 0.0
    while k < end:
        even += data[k] * fence(vector[indices[k]])  # Gathers would be slower.
        if k + _ONE >= end:
            break
        odd += data[k + _ONE] * fence(vector[indices[k + _ONE]])
        k += _TWO
    return even + odd


def _sparse_add_row(
    X: Rows, row: int, factor: float, vector: Array, centre: Array | None, upcoming: int
) -> None:
    data, indices, indptr = X
    k, end = np.uint64(indptr[row]), np.uint64(indptr[row + 1])
    if factor == 0:
        return
    while k < end:
        vector[indices[k]] += factor * data[k]
        if k + _ONE >= end:
            break
        vector[indices[k + _ONE]] += factor * data[k + _ONE]
        k += _TWO


def _dense_add_row(
    X: Rows, row: int, factor: float, vector: Array, centre: Array | None, upcoming: int
) -> None:
    whole, rest = X.shape[1] & -WIDTH, X.shape[1] & (WIDTH - 1)
    ahead, factors = upcoming * X.shape[1], splat(factor)
    for j in range(0, whole, WIDTH):
        prefetch(X, ahead + ((X.shape[1] + j) >> 1))
        store(vector, j, load(vector, j) + factors * lanes_at(X, row, j, WIDTH, centre))
    prefetch(X, ahead + X.shape[1] - 1)
    if rest:
        store(vector, whole, load(vector, whole) + factors * lanes_at(X, row, whole, rest, centre))


def _dense_add_scaled_row(
    X: Rows, row: int, factor: float, scales: Array, vector: Array, centre: Array | None
) -> None:
    for j in range(0, X.shape[1], WIDTH):
        lanes = lanes_at(X, row, j, min(WIDTH, X.shape[1] - j), centre)
        store(vector, j, load(vector, j) + splat(factor) * load(scales, j) * lanes)


def _sparse_add_scaled_row(
    X: Rows, row: int, factor: float, scales: Array, vector: Array, centre: Array | None
) -> None:
    data, indices, _ = X
    for k in stored(X, row):
        vector[indices[k]] += factor * scales[indices[k]] * data[k]


def _dense_squared_norm(X: Rows, row: int, metric: Array | None, centre: Array | None) -> float:
    total = splat(0.0)
    for j in range(0, X.shape[1], WIDTH):
        lanes = lanes_at(X, row, j, min(WIDTH, X.shape[1] - j), centre)
        total = total + lanes * (lanes if metric is None else lanes * load(metric, j))
    return lane_sum(total)


def _sparse_squared_norm(X: Rows, row: int, metric: Array | None, centre: Array | None) -> float:
    data, indices, _ = X
    total = 0.0
    for k in stored(X, row):
        total += np.float64(data[k]) ** 2 * (1.0 if metric is None else fence(metric[indices[k]]))
    return total


def _dense_list_columns(X: Rows, rows: Array, columns: Array) -> int:
    return len(columns)


def _sparse_list_columns(X: Rows, rows: Array, columns: Array) -> int:
    count = 0
    for row in rows:
        if count + len(stored(X, row)) >= len(columns):
            return len(columns)
        for k in stored(X, row):
            columns[count] = X[1][k]
            count += 1
    return count


def _dense_listed_column(X: Rows, columns: Array, count: int, k: int) -> int:
    return k


def _sparse_listed_column(X: Rows, columns: Array, count: int, k: int) -> int:
    return k if count == len(columns) else columns[k]


def _dense_lookahead(X: Rows) -> int:
    fitting = 16384 // (X.shape[1] * X.itemsize)
    return 32 if fitting > 32 else fitting or 1  # Numba would compile min and max apart.


def _sparse_lookahead(X: Rows) -> int:
    return 8


# x . vector
dot = by_layout(_dense_dot, _sparse_dot)
# vector += factor * x
add_row = by_layout(_dense_add_row, _sparse_add_row)
# vector += factor * scales * x
add_scaled_row = by_layout(_dense_add_scaled_row, _sparse_add_scaled_row)
# sum(metric * x^2)
squared_norm = by_layout(_dense_squared_norm, _sparse_squared_norm)
# Note the columns that some rows touch, perhaps with repeats, and return their count.
# A count of len(columns) stands for all of them.
list_columns = by_layout(_dense_list_columns, _sparse_list_columns)
listed_column = by_layout(_dense_listed_column, _sparse_listed_column)
# How many rows ahead to prefetch.
lookahead = by_layout(_dense_lookahead, _sparse_lookahead)
is_sparse = by_layout(lambda X: False, lambda X: True)

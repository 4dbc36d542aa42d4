"""Operations on four rows at once, for passes in which the model stands still.

Dense rows then share each load and store of a vector, and are read as four streams,
which memory serves faster than one. Adjacent CSR rows of one length, as in a table of
categories, share a loop. Other CSR rows take turns.
"""

from typing import Any, TypeAlias

import numpy as np

from fastsgd._jit.compilation import Array, helper
from fastsgd._jit.lanes import (
    WIDTH,
    fence,
    lane_sum,
    load,
    padded_zeros,
    prefetch,
    prefetch_near,
    splat,
    store,
)
from fastsgd._jit.rows import Rows, add_row, by_layout, dot, lanes_at, row_at, stored
from fastsgd._jit.threads import CACHED_VALUES

QUAD = 4
Quad: TypeAlias = tuple[int, int, int, int]
Factors: TypeAlias = tuple[float, float, float, float]


@helper
def quad_at(order: Array, k: int) -> Quad:
    """Return four entries of ``order``. Past its end, the last one repeats."""
    return row_at(order, k), row_at(order, k + 1), row_at(order, k + 2), row_at(order, k + 3)


@helper
def _quad_lanes(X: Array, rows: Quad, j: int, count: int, centre: Array) -> tuple:
    return (
        lanes_at(X, rows[0], j, count, centre),
        lanes_at(X, rows[1], j, count, centre),
        lanes_at(X, rows[2], j, count, centre),
        lanes_at(X, rows[3], j, count, centre),
    )


@helper
def _prefetch_quad(X: Array, rows: Quad, column: int) -> None:
    for row in rows:
        prefetch(X, row * X.shape[1] + column)


def _dense_dot_quad(X: Rows, rows: Quad, vector: Array, centre: Array, upcoming: Quad) -> Factors:
    s0 = s1 = s2 = s3 = splat(0.0)
    for j in range(0, X.shape[1], WIDTH):
        _prefetch_quad(X, upcoming, j >> 1)
        x0, x1, x2, x3 = _quad_lanes(X, rows, j, min(WIDTH, X.shape[1] - j), centre)
        v = load(vector, j)
        s0, s1, s2, s3 = s0 + x0 * v, s1 + x1 * v, s2 + x2 * v, s3 + x3 * v
    return lane_sum(s0), lane_sum(s1), lane_sum(s2), lane_sum(s3)


@helper
def _shared_length(X: Rows, rows: Quad) -> Any:
    """Return the length of four rows if they are adjacent and equally long, and else zero."""
    starts, (a, b, c, d) = X[2], rows
    length = starts[a + 1] - starts[a]
    are_alike = (b == a + 1) & (c == a + 2) & (d == a + 3) & (starts[c] - starts[b] == length)
    are_alike &= (starts[d] - starts[c] == length) & (starts[d + 1] - starts[d] == length)
    return np.uint64(length if are_alike else 0)


@helper
def _prefetch_adjacent(X: Rows, row: int, length: Any) -> None:
    for k in range(np.int64(X[2][row]), np.int64(X[2][row]) + QUAD * np.int64(length), WIDTH):
        prefetch_near(X[0], k)
        prefetch_near(X[1], k)


def _sparse_dot_quad(X: Rows, rows: Quad, vector: Array, centre: Array, upcoming: Quad) -> Factors:
    data, indices, _ = X
    length = _shared_length(X, rows)
    if length:
        _prefetch_adjacent(X, upcoming[0], length)
        s0 = s1 = s2 = s3 = t0 = t1 = t2 = t3 = 0.0  # Two sums in turn give the bits of `dot`.
        for a in stored(X, rows[0]):
            b, c, d = a + length, a + length + length, a + length + length + length
            s0, t0 = t0, s0 + data[a] * fence(vector[indices[a]])
            s1, t1 = t1, s1 + data[b] * fence(vector[indices[b]])
            s2, t2 = t2, s2 + data[c] * fence(vector[indices[c]])
            s3, t3 = t3, s3 + data[d] * fence(vector[indices[d]])
        return s0 + t0, s1 + t1, s2 + t2, s3 + t3
    return (
        dot(X, rows[0], vector, None, upcoming[0]),
        dot(X, rows[1], vector, None, upcoming[1]),
        dot(X, rows[2], vector, None, upcoming[2]),
        dot(X, rows[3], vector, None, upcoming[3]),
    )


def _dense_add_quad(
    X: Rows, rows: Quad, factors: Array, vector: Array, centre: Array, upcoming: Quad
) -> None:
    f0, f1, f2, f3 = splat(factors[0]), splat(factors[1]), splat(factors[2]), splat(factors[3])
    for j in range(0, X.shape[1], WIDTH):
        _prefetch_quad(X, upcoming, (X.shape[1] + j + WIDTH) >> 1)
        x0, x1, x2, x3 = _quad_lanes(X, rows, j, min(WIDTH, X.shape[1] - j), centre)
        store(vector, j, load(vector, j) + f0 * x0 + f1 * x1 + f2 * x2 + f3 * x3)


def _sparse_add_quad(
    X: Rows, rows: Quad, factors: Array, vector: Array, centre: Array, upcoming: Quad
) -> None:
    data, indices, _ = X
    length = _shared_length(X, rows)
    if length:
        f0, f1, f2, f3 = factors[0], factors[1], factors[2], factors[3]
        for a in stored(X, rows[0]):
            b, c, d = a + length, a + length + length, a + length + length + length
            vector[indices[a]] += f0 * data[a]
            vector[indices[b]] += f1 * data[b]
            vector[indices[c]] += f2 * data[c]
            vector[indices[d]] += f3 * data[d]
        return
    for k in range(QUAD):
        add_row(X, rows[k], factors[k], vector, None, upcoming[k])


def _dense_add_quad_moments(
    X: Rows, rows: Quad, factors: Array, sums: Array, centre: Array, upcoming: Quad
) -> None:
    add_quad(X, rows, factors, sums[0], centre, upcoming)
    weights, first, second = factors[QUAD:], sums[1], sums[2]
    f0, f1, f2, f3 = splat(weights[0]), splat(weights[1]), splat(weights[2]), splat(weights[3])
    for j in range(0, X.shape[1], WIDTH):
        x0, x1, x2, x3 = _quad_lanes(X, rows, j, min(WIDTH, X.shape[1] - j), centre)
        w0, w1, w2, w3 = f0 * x0, f1 * x1, f2 * x2, f3 * x3
        store(first, j, load(first, j) + w0 + w1 + w2 + w3)
        store(second, j, load(second, j) + w0 * x0 + w1 * x1 + w2 * x2 + w3 * x3)


def _sparse_add_quad_moments(
    X: Rows, rows: Quad, factors: Array, sums: Array, centre: Array, upcoming: Quad
) -> None:
    data, indices, _ = X
    for k in range(QUAD):
        factor, weight = factors[k], factors[QUAD + k]
        if sums.size > CACHED_VALUES:
            for entry in stored(X, rows[k]):
                prefetch(sums, 4 * np.int64(indices[entry]))
        for entry in stored(X, rows[k]):
            x, column = np.float64(data[entry]), sums[indices[entry]]
            column[0], column[1], column[2] = (
                column[0] + factor * x,
                column[1] + weight * x,
                column[2] + weight * x * x,
            )


def moment_sums(n_features: int, sparse: bool) -> tuple[Array, Array]:
    """Return zeros for `add_quad_moments`, and a view of them with a row for each of its sums.

    For CSR the sums of a column lie side by side, so that they cost one cache miss.
    """
    if sparse:
        sums = padded_zeros(1, 4 * n_features)[0, : 4 * n_features].reshape(n_features, 4)
        return sums, sums.T[:3]
    sums = padded_zeros(3, n_features)
    return sums, sums[:, :n_features]


# x . vector, for each row
dot_quad = by_layout(_dense_dot_quad, _sparse_dot_quad)
# vector += sum(factor * x)
add_quad = by_layout(_dense_add_quad, _sparse_add_quad)
# sums += sum(factor * x), sum(weight * x), sum(weight * x^2); four weights follow the factors
add_quad_moments = by_layout(_dense_add_quad_moments, _sparse_add_quad_moments)

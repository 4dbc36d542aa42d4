"""Operations on four rows at once, for passes in which the model stands still.

Dense rows then share each load and store of a vector, and are read as four streams,
which memory serves faster than one. CSR rows gain nothing, and take turns.
"""

from typing import TypeAlias

import numpy as np

from fastsgd._jit.compilation import Array, helper
from fastsgd._jit.lanes import WIDTH, lane_sum, load, padded_zeros, prefetch, splat, store
from fastsgd._jit.rows import Rows, add_row, by_layout, dot, lanes_at, row_at, stored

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


def _sparse_dot_quad(X: Rows, rows: Quad, vector: Array, centre: Array, upcoming: Quad) -> Factors:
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

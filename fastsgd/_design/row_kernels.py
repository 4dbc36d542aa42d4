"""Products of some rows of X with vectors, and of their transpose with factors.

A vector has a value for each of the d columns, then one for the intercept, and is
padded to whole lanes. Results for rows are in the order of ``rows``.
"""

import numpy as np

from fastsgd._jit.compilation import Array, Kernel, Output, helper
from fastsgd._jit.lanes import WIDTH, fence, load, prefetch, splat, store
from fastsgd._jit.quads import QUAD, add_quad, dot_quad, quad_at
from fastsgd._jit.rows import (
    Rows,
    add_row,
    by_layout,
    dot,
    lanes_at,
    lookahead,
    row_at,
    squared_norm,
    stored,
)


@Kernel
def row_products(X: Rows, centre: Array, d: int, rows: Array, vectors: Array, out: Output) -> None:
    """out[v, i] = x_i . vectors[v], for a few vectors."""
    ahead = max(lookahead(X), QUAD)
    for start in range(0, len(rows), QUAD):
        quad, upcoming = quad_at(rows, start), quad_at(rows, start + ahead)
        for v in range(len(vectors)):
            products = dot_quad(X, quad, vectors[v], centre, upcoming)
            for k in range(min(QUAD, len(rows) - start)):
                out[v, start + k] = products[k] + vectors[v, d]


def _dense_add_squares(X: Rows, row: int, factor: float, vector: Array, centre: Array) -> None:
    for j in range(0, X.shape[1], WIDTH):
        x = lanes_at(X, row, j, min(WIDTH, X.shape[1] - j), centre)
        store(vector, j, load(vector, j) + splat(factor) * x * x)


def _sparse_add_squares(X: Rows, row: int, factor: float, vector: Array, centre: Array) -> None:
    for k in stored(X, row):
        vector[X[1][k]] += factor * X[0][k] * X[0][k]


_add_squares = by_layout(_dense_add_squares, _sparse_add_squares)


@Kernel
def add_rows(
    X: Rows, centre: Array, rows: Array, factors: Array, n_linear: int, sums: Output, four: Output
) -> None:
    """sums[v] += factors[v, i] * x_i, for a few v; from ``n_linear`` on, with x_i squared."""
    ahead = max(lookahead(X), QUAD)
    for start in range(0, len(rows), QUAD):
        quad, upcoming = quad_at(rows, start), quad_at(rows, start + ahead)
        for v in range(n_linear):
            for k in range(QUAD):
                four[k] = factors[v, start + k] if start + k < len(rows) else 0.0
            add_quad(X, quad, four, sums[v], centre, upcoming)
        for v in range(n_linear, len(sums)):
            for k in range(min(QUAD, len(rows) - start)):
                _add_squares(X, quad[k], factors[v, start + k], sums[v], centre)


@Kernel
def add_gram_product(
    X: Rows, centre: Array, d: int, rows: Array, weights: Array, vector: Array, sums: Output
) -> None:
    """sums += weights[i] * (x_i . vector) * x_i, in one read of each row."""
    ahead, total = lookahead(X), 0.0
    for i in range(len(rows)):
        row, upcoming = row_at(rows, i), row_at(rows, i + ahead)
        factor = weights[i] * (dot(X, row, vector, centre, upcoming) + vector[d])
        add_row(X, row, factor, sums, centre, upcoming)
        total += factor
    sums[d] += total


@Kernel
def row_lengths(X: Rows, centre: Array, rows: Array, metric: Array, out: Output) -> None:
    """out[i] = sum(metric * x_i^2), without the intercept."""
    for i in range(len(rows)):
        out[i] = squared_norm(X, row_at(rows, i), metric, centre)


@Kernel
def copy_rows(X: Array, centre: Array, rows: Array, out: Output) -> None:
    """Write centred dense rows to the first columns of ``out``."""
    d = X.shape[1]
    for i in range(len(rows)):
        source, copy, upcoming = X[row_at(rows, i)], out[i], row_at(rows, i + QUAD)
        for j in range(0, d, WIDTH):
            prefetch(X, upcoming * d + j)
        for j in range(d):
            copy[j] = source[j] - centre[j]


# With many vectors, those of a CSR matrix lie column by column: a non-zero reads them together.


@Kernel
def sparse_products(X: Rows, rows: Array, by_column: Array, out: Output) -> None:
    """out[i] = x_i @ by_column, whose last row is the intercept's."""
    data, indices, _ = X
    count = by_column.shape[1]
    for i in range(len(rows)):
        for k in stored(X, row_at(rows, i + 1)):
            for v in range(0, count, WIDTH):
                prefetch(by_column, np.int64(indices[k]) * count + v)
        for v in range(0, count, WIDTH):
            total = load(by_column, (len(by_column) - 1) * count + v)
            for k in stored(X, row_at(rows, i)):
                total = total + splat(data[k]) * load(by_column, np.int64(indices[k]) * count + v)
            store(out, i * count + v, total)


@Kernel
def add_sparse_rows(X: Rows, rows: Array, factors: Array, squared: bool, by_column: Output) -> None:
    """by_column += outer(x_i, factors[i]), or the same with x_i squared."""
    data, indices, _ = X
    count = by_column.shape[1]
    for i in range(len(rows)):
        for k in stored(X, row_at(rows, i + 1)):
            for v in range(0, count, WIDTH):
                prefetch(by_column, np.int64(indices[k]) * count + v)
        for k in stored(X, row_at(rows, i)):
            x, first = np.float64(data[k]), np.int64(indices[k]) * count
            entry = splat(x * x if squared else x)
            for v in range(0, count, WIDTH):
                added = entry * load(factors, i * count + v)
                store(by_column, first + v, load(by_column, first + v) + added)


@Kernel
def add_sparse_gram(
    X: Rows,
    rows: Array,
    weights: Array,
    places: Array,
    others: Array,
    kept: Output,
    values: Output,
    gram: Output,
) -> None:
    """gram[others[j], places[k]] += weights[i] * x_ij * x_ik, where neither is -1.

    Of two columns that both have a place, only k <= j is added. The last of ``places``
    and ``others`` is the intercept's. ``kept`` and ``values`` are scratch.
    """
    data, indices, _ = X
    for i in range(len(rows)):
        count = n_before = 0
        for k in stored(X, rows[i]):
            kept[count], values[count] = places[indices[k]], weights[i] * data[k]
            count += kept[count] >= 0
        kept[count], values[count] = places[-1], weights[i]
        count += places[-1] >= 0
        for k in stored(X, rows[i]):
            has_place = places[indices[k]] >= 0
            n_before += has_place
            _add_line(
                gram, others[indices[k]], data[k], kept, values, n_before if has_place else count
            )
        _add_line(gram, others[-1], 1.0, kept, values, count)


@helper
def _add_line(
    gram: Array, line: int, factor: float, kept: Array, values: Array, count: int
) -> None:
    if line >= 0:
        sums = gram[np.uint64(line)]
        for a in range(count):
            sums[np.uint64(kept[a])] += values[a] * fence(
                np.float64(factor)
            )  # Scatters are slower.


@Kernel
def copy_columns(X: Rows, rows: Array, places: Array, out: Output) -> None:
    """out[i, places[j]] = x_ij for a CSR matrix. Its last column takes what is not wanted."""
    data, indices, _ = X
    for i in range(len(rows)):
        for k in stored(X, row_at(rows, i)):
            out[i, places[indices[k]]] = data[k]

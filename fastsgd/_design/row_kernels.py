"""Products of some rows of X with vectors, and of their transpose with factors.

A vector has a value for each of the d columns, then one for the intercept, and is
padded to whole lanes. Results for rows are in the order of ``rows``.
"""

from typing import Any

import numpy as np

from fastsgd._jit.compilation import Array, Kernel, Output, helper
from fastsgd._jit.lane_math import where_less
from fastsgd._jit.lanes import WIDTH, fence, load, prefetch, splat, store
from fastsgd._jit.quads import QUAD, add_quad, dot_quad, quad_at
from fastsgd._jit.rows import Rows, by_layout, lanes_at, lookahead, row_at, squared_norm, stored
from fastsgd._jit.threads import CACHED_VALUES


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
    X: Rows,
    centre: Array,
    d: int,
    rows: Array,
    weights: Array,
    vector: Array,
    sums: Output,
    four: Output,
) -> None:
    """sums += weights[i] * (x_i . vector) * x_i, in one read of each row."""
    ahead, total = max(lookahead(X), QUAD), 0.0
    for start in range(0, len(rows), QUAD):
        quad, upcoming = quad_at(rows, start), quad_at(rows, start + ahead)
        products = dot_quad(X, quad, vector, centre, upcoming)
        for k in range(QUAD):
            weight = weights[np.uint64(start + k)] if start + k < len(rows) else 0.0
            four[k] = weight * (products[k] + vector[d])
            total += four[k]
        add_quad(X, quad, four, sums, centre, upcoming)
    sums[d] += total


@Kernel
def row_lengths(X: Rows, centre: Array, rows: Array, metric: Array | None, out: Output) -> None:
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


@helper
def _prefetch_columns(X: Rows, row: int, by_column: Array) -> None:
    if by_column.size > CACHED_VALUES:
        for k in stored(X, row):
            for v in range(0, by_column.shape[1], WIDTH):
                prefetch(by_column, np.int64(X[1][k]) * by_column.shape[1] + v)


@Kernel
def sparse_products(X: Rows, rows: Array, by_column: Array, out: Output) -> None:
    """out[i] = x_i @ by_column, whose last row is the intercept's."""
    data, indices, _ = X
    count = by_column.shape[1]
    for i in range(len(rows)):
        _prefetch_columns(X, row_at(rows, i + 1), by_column)
        for v in range(0, count, WIDTH):
            total = load(by_column, (len(by_column) - 1) * count + v)
            for k in stored(X, row_at(rows, i)):
                total = total + splat(data[k]) * load(by_column, np.int64(indices[k]) * count + v)
            store(out, i * count + v, total)


@Kernel
def add_sparse_rows(
    X: Rows, rows: Array, factors: Array, is_squared: Array, by_column: Output, tile: Output
) -> None:
    """by_column[:, v] += factors[v, i] * x_i, with x_i squared where ``is_squared`` is one.

    ``tile`` is scratch for the factors of a few rows.
    """
    data, indices, _ = X
    count = by_column.shape[1]
    for first in range(0, len(rows), len(tile)):
        size = min(len(tile), len(rows) - first)
        for v in range(len(factors)):
            for i in range(size):
                tile[i, v] = fence(factors[v, np.uint64(first + i)])
        for i in range(size):
            _prefetch_columns(X, row_at(rows, first + i + 1), by_column)
            for v in range(0, count, WIDTH):
                own, flags = load(tile, i * count + v), load(is_squared, v)
                for k in stored(X, row_at(rows, first + i)):
                    x, at = splat(data[k]), np.int64(indices[k]) * count + v
                    factor = own * where_less(splat(0.0), flags, x, splat(1.0))
                    store(by_column, at, load(by_column, at) + factor * x)


@Kernel
def add_sparse_gram(
    X: Rows,
    rows: Array,
    weights: Array,
    places: Array,
    lines: Array,
    kept: Output,
    values: Output,
    gram: Output,
) -> None:
    """gram[lines[j], places[k]] += weights[i] * x_ij * x_ik, unless one of the two is negative.

    Of two columns that have a place, only k <= j is added. A place below -1 is left to
    `add_sparse_block`, with its line. The last of ``places`` and ``lines`` is the intercept's,
    which has no place here. ``kept`` and ``values`` are scratch.
    """
    data, indices, _ = X
    for i in range(len(rows)):
        row, count, n_before = row_at(rows, i), 0, 0
        for k in stored(X, row):
            place = places[indices[k]]
            kept[np.uint64(count)], values[np.uint64(count)] = place, weights[i] * data[k]
            count += place >= 0
        for k in stored(X, row) if count else range(np.uint64(0), np.uint64(0)):
            place = places[indices[k]]
            n_before += place >= 0
            if place >= -1:
                n_pairs = n_before if place >= 0 else count
                _add_line(gram, lines[indices[k]], data[k], kept, values, n_pairs)
        if places[-1] == -1:
            _add_line(gram, lines[-1], 1.0, kept, values, count)


@Kernel
def add_sparse_block(
    X: Rows, rows: Array, weights: Array, places: Array, lines: Array, tile: Output, sums: Output
) -> None:
    """The same for a few columns, whose place -2 - v stands for ``sums[:, v]``.

    They are made dense in ``tile`` a few rows ahead, or loading them would stall. That is zeros,
    with a further column for all others.
    """
    data, indices, _ = X
    width, waste = sums.shape[1], tile.shape[1] - 1
    for first in range(0, len(rows), len(tile)):
        size = min(len(tile), len(rows) - first)
        for i in range(size):
            dense, weight = tile[i], weights[np.uint64(first + i)]
            for k in stored(X, row_at(rows, first + i)):
                place = places[indices[k]]
                dense[np.uint64(-2 - place if place < -1 else waste)] = weight * data[k]
            dense[np.uint64(-2 - places[-1] if places[-1] < -1 else waste)] = weight
        for v in range(0, width, QUAD * WIDTH):
            for i in range(size):
                lanes = _take_lanes(tile, i * tile.shape[1] + v)
                for k in stored(X, row_at(rows, first + i)):
                    _add_lanes(sums, lines[indices[k]], v, data[k], lanes)
                _add_lanes(sums, lines[-1], v, 1.0, lanes)


@helper
def _take_lanes(tile: Array, at: int) -> Any:
    lanes = (
        load(tile, at),
        load(tile, at + WIDTH),
        load(tile, at + 2 * WIDTH),
        load(tile, at + 3 * WIDTH),
    )
    for q in range(QUAD):
        store(tile, at + q * WIDTH, splat(0.0))
    return lanes


@helper
def _add_lanes(sums: Array, line: int, v: int, factor: float, lanes: Any) -> None:
    for q in range(QUAD):
        if line >= 0 and v + q * WIDTH < sums.shape[1]:
            at = line * sums.shape[1] + v + q * WIDTH
            store(sums, at, load(sums, at) + splat(factor) * lanes[q])


@helper
def _add_line(
    gram: Array, line: int, factor: float, kept: Array, values: Array, count: int
) -> None:
    if line >= 0:
        sums = gram[np.uint64(line)]
        for a in range(count):  # The fence keeps out scatters, which are slower.
            sums[np.uint64(kept[a])] += values[a] * fence(np.float64(factor))


@Kernel
def copy_columns(X: Rows, rows: Array, places: Array, out: Output) -> None:
    """out[i, places[j]] = x_ij for a CSR matrix. Its last column takes what is not wanted."""
    data, indices, _ = X
    for i in range(len(rows)):
        for k in stored(X, row_at(rows, i)):
            out[i, places[indices[k]]] = data[k]

"""The two matrix products of a dense batch with several outputs, blocked for the registers.

Each load of eight entries of X serves five outputs, whose sums then take ten of
the sixteen registers of AVX2. A last, short group repeats its last output, so
each row of slopes needs room for a whole group after its last.
"""

from typing import Any, TypeAlias

import numpy as np

from fastsgd._jit.compilation import Array, helper
from fastsgd._jit.lanes import WIDTH, lane_sum, load, load_first, prefetch, splat, store
from fastsgd._jit.rows import lanes_at, row_at
from fastsgd._sgd.layouts import ByOutput

Five: TypeAlias = tuple[Any, Any, Any, Any, Any]

BLOCK_ROWS = 32  # They stay in the second cache from one product to the other.
GROUP = 5
_TILE = 400  # columns, whose coefficients for a group fill half of the first cache


@helper
def _group(model: ByOutput, k: int) -> Five:
    last = model.n_outputs - 1
    return k, min(k + 1, last), min(k + 2, last), min(k + 3, last), min(k + 4, last)


@helper
def _load_five(vector: Array, outputs: Five, stride: int, j: int) -> Five:
    k0, k1, k2, k3, k4 = outputs
    return (
        load(vector, k0 * stride + j),
        load(vector, k1 * stride + j),
        load(vector, k2 * stride + j),
        load(vector, k3 * stride + j),
        load(vector, k4 * stride + j),
    )


@helper
def _multiply_add(sums: Five, x: Any, factors: Five) -> Five:
    (s0, s1, s2, s3, s4), (f0, f1, f2, f3, f4) = sums, factors
    return s0 + x * f0, s1 + x * f1, s2 + x * f2, s3 + x * f3, s4 + x * f4


@helper
def multiply_block(
    model: ByOutput, X: Array, order: Array, first: int, n_rows: int, products: Array
) -> None:
    """products[i, k] = X[order[first + i]] . coefficients of output k"""
    values, stride, width, zero = model.values, model.stride, X.shape[1], splat(0.0)
    n_groups = -(-model.n_outputs // GROUP)
    for start in range(0, width, _TILE):
        stop = min(start + _TILE, width)
        whole = stop & -WIDTH
        for group in range(n_groups):
            outputs = _group(model, group * GROUP)
            # Each group prefetches its share of the next block, so that memory is never idle.
            share, pace = start + (stop - start) * group // n_groups, -(-WIDTH // n_groups)
            for i in range(n_rows):
                row, sums = row_at(order, first + i), (zero, zero, zero, zero, zero)
                ahead = row_at(order, first + n_rows + i) * width + share
                for j in range(start, whole, WIDTH):
                    prefetch(X, ahead)
                    x, ahead = load(X, row * width + j), ahead + pace
                    sums = _multiply_add(sums, x, _load_five(values, outputs, stride, j))
                if whole < stop:
                    x = load_first(X, row * width + whole, stop - whole)
                    sums = _multiply_add(sums, x, _load_five(values, outputs, stride, whole))
                s0, s1, s2, s3, s4 = sums
                totals = lane_sum(s0), lane_sum(s1), lane_sum(s2), lane_sum(s3), lane_sum(s4)
                for place in range(GROUP):
                    k = np.uint64(group * GROUP + place)
                    products[i, k] = totals[place] + (products[i, k] if start else 0.0)


@helper
def add_block(model: ByOutput, X: Array, rows: Array, slopes: Array, total: Array) -> None:
    """total's coefficients of output k += sum over i of slopes[i, k] * X[rows[i]]"""
    whole = X.shape[1] & -WIDTH
    for j in range(0, whole, WIDTH):
        _add_columns(model, X, rows, j, WIDTH, slopes, total)
    if whole < X.shape[1]:
        _add_columns(model, X, rows, whole, X.shape[1] - whole, slopes, total)


@helper
def _add_columns(
    model: ByOutput, X: Array, rows: Array, j: int, count: int, slopes: Array, total: Array
) -> None:
    for first in range(0, model.n_outputs, GROUP):
        outputs = _group(model, first)
        sums = _load_five(total, outputs, model.stride, j)
        for i in range(len(rows)):
            row = slopes[i, first:]
            factors = splat(row[0]), splat(row[1]), splat(row[2]), splat(row[3]), splat(row[4])
            sums = _multiply_add(sums, lanes_at(X, rows[i], j, count, None), factors)
        for place in range(GROUP - 1, -1, -1):  # The true sum of a repeated output comes last.
            store(total, outputs[place] * model.stride + j, sums[place])

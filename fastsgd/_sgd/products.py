"""The two matrix products of a dense batch with several outputs, blocked for the registers.

Each load of eight entries of X serves five outputs, whose sums then take ten of
the sixteen registers of AVX2. A last, short group repeats its last output.
"""

import numpy as np

from fastsgd._jit.compilation import Array, helper
from fastsgd._jit.lanes import WIDTH, lane_sum, load, prefetch, splat, store
from fastsgd._jit.rows import lanes_at, row_at
from fastsgd._sgd.layouts import ByOutput

BLOCK_ROWS = 32  # They stay in the second cache from one product to the other.
_GROUP = 5
_TILE = 400  # columns, whose coefficients for a group fill half of the first cache


@helper
def _group(model: ByOutput, k: int) -> tuple[int, int, int, int, int]:
    last = model.n_outputs - 1
    return k, min(k + 1, last), min(k + 2, last), min(k + 3, last), min(k + 4, last)


@helper
def multiply_block(
    model: ByOutput, X: Array, order: Array, first: int, n_rows: int, products: Array
) -> None:
    """products[i, k] = X[order[first + i]] . coefficients of output k"""
    values, stride, width = model.values, model.stride, X.shape[1]
    n_groups = -(-model.n_outputs // _GROUP)
    for start in range(0, width, _TILE):
        stop = min(start + _TILE, width)
        for group in range(n_groups):
            k0, k1, k2, k3, k4 = _group(model, group * _GROUP)
            # Each group prefetches its share of the next block, so that memory is never idle.
            share, pace = start + (stop - start) * group // n_groups, -(-WIDTH // n_groups)
            for i in range(n_rows):
                row = row_at(order, first + i)
                ahead = row_at(order, first + n_rows + i) * width + share
                s0 = s1 = s2 = s3 = s4 = splat(0.0)
                for j in range(start, stop, WIDTH):
                    prefetch(X, ahead)
                    x, ahead = lanes_at(X, row, j, min(WIDTH, stop - j), None), ahead + pace
                    s0 = s0 + x * load(values, k0 * stride + j)
                    s1 = s1 + x * load(values, k1 * stride + j)
                    s2 = s2 + x * load(values, k2 * stride + j)
                    s3 = s3 + x * load(values, k3 * stride + j)
                    s4 = s4 + x * load(values, k4 * stride + j)
                sums = lane_sum(s0), lane_sum(s1), lane_sum(s2), lane_sum(s3), lane_sum(s4)
                for k in range(k4 + 1 - k0):
                    products[i, k0 + k] = sums[k] + (products[i, k0 + k] if start else 0.0)


@helper
def add_block(model: ByOutput, X: Array, rows: Array, slopes: Array, total: Array) -> None:
    """total's coefficients of output k += sum over i of slopes[i, k] * X[rows[i]]"""
    stride, width = model.stride, X.shape[1]
    for j in range(0, width, WIDTH):
        count = min(WIDTH, width - j)
        for k in range(0, model.n_outputs, _GROUP):
            k0, k1, k2, k3, k4 = _group(model, k)
            s0, s1 = load(total, k0 * stride + j), load(total, k1 * stride + j)
            s2, s3 = load(total, k2 * stride + j), load(total, k3 * stride + j)
            s4 = load(total, k4 * stride + j)
            for i in range(len(rows)):
                x, factors = lanes_at(X, rows[i], j, count, None), slopes[i]
                s0 = s0 + x * splat(factors[np.uint64(k0)])
                s1 = s1 + x * splat(factors[np.uint64(k1)])
                s2 = s2 + x * splat(factors[np.uint64(k2)])
                s3 = s3 + x * splat(factors[np.uint64(k3)])
                s4 = s4 + x * splat(factors[np.uint64(k4)])
            store(total, k0 * stride + j, s0)
            store(total, k1 * stride + j, s1)
            store(total, k2 * stride + j, s2)
            store(total, k3 * stride + j, s3)
            store(total, k4 * stride + j, s4)

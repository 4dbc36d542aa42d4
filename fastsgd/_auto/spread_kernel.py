"""Sums over the entries of each column that are not zero, and lie within a window."""

import numpy as np

from fastsgd._jit.compilation import Array, Kernel, Output, helper
from fastsgd._jit.rows import Rows, by_layout, stored


@helper
def _add_entry(x: float, j: int, weight: float, limits: Array, sums: Array) -> None:
    weight = weight if x != 0 else 0.0
    inside = 0.0 if (x < limits[1, j]) | (x > limits[2, j]) else weight
    distance = x - limits[0, j]
    sums[0, j] += inside
    sums[1, j] += inside * distance
    sums[2, j] += inside * distance * distance
    sums[3, j] += weight


def _dense_add_row(X: Rows, row: int, weight: float, limits: Array, sums: Array) -> None:
    for j in range(X.shape[1]):
        _add_entry(np.float64(X[row, j]), j, weight, limits, sums)


def _sparse_add_row(X: Rows, row: int, weight: float, limits: Array, sums: Array) -> None:
    for k in stored(X, row):
        _add_entry(np.float64(X[0][k]), X[1][k], weight, limits, sums)


_add_row = by_layout(_dense_add_row, _sparse_add_row)


@Kernel
def add_spreads(X: Rows, first: int, shares: Array, limits: Array, sums: Output) -> None:
    """Add the rows from ``first`` on, one for each share.

    ``limits`` holds an origin, and the two ends of the window. ``sums`` holds the moments of
    order 0, 1 and 2 within the window, and then the share of all entries that are not zero.
    """
    for i in range(len(shares)):
        _add_row(X, first + i, shares[i], limits, sums)

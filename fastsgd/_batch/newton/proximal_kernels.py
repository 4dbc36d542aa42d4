"""The inner loops of the active-set method and of coordinate descent."""

import math

import numpy as np

from fastsgd._jit.compilation import Array, Kernel, Output
from fastsgd._jit.formulas import soft_threshold
from fastsgd._jit.lanes import fence, prefetch_near
from fastsgd._jit.rows import Rows, row_at, stored


@Kernel
def combine_rows(rows: Array, factors: Array, total: Output) -> None:
    """Add ``factors @ rows`` to the total, without reading the rows whose factor is zero."""
    for i in range(len(rows)):
        row, factor = rows[i], factors[i]
        if factor != 0:
            for j in range(len(total)):
                total[j] += factor * row[j]


@Kernel
def unit_roots(
    by_column: Array,
    columns: Array,
    rows: Array,
    roots: Array,
    ridge: Array,
    out: Output,
    scale: Output,
) -> None:
    """Copy some rows of some columns, times ``roots``, and scale each to |z|^2 + ridge = 1."""
    for k in range(len(columns)):
        column, copy, size = by_column[columns[k]], out[k], ridge[k]
        for i in range(len(rows)):
            copy[i] = column[np.uint64(rows[i])] * roots[i]
        for i in range(len(rows)):
            size += copy[i] * copy[i]
        scale[k] = factor = 1 / math.sqrt(size) if size > 0 else 1.0
        for i in range(len(rows)):
            copy[i] *= factor


@Kernel
def drop_columns(upper: Output, size: int, columns: Array) -> None:
    """Delete columns, given in order, of the R in the leading block of this size.

    Givens rotations make it triangular again: the factor of R' R without those rows and columns.
    """
    end, n_gone = size - len(columns), 0
    for i in range(size):
        for k in range(len(columns)):
            first, last = max(columns[k] + 1, i), columns[k + 1] if k + 1 < len(columns) else size
            source, target = upper[i, first:last], upper[i, first - k - 1 :]
            for j in range(len(source)):
                target[j] = source[j]
    for column in range(columns[0], end):
        while n_gone < len(columns) and columns[n_gone] <= column + n_gone:
            n_gone += 1
        # The column now reaches so many rows below the diagonal.
        for below in range(column + n_gone, column, -1):
            top, bottom = upper[below - 1, column:end], upper[below, column:end]
            length = math.hypot(top[0], bottom[0])
            cosine, sine = top[0] / length, bottom[0] / length
            for j in range(len(top)):
                top[j], bottom[j] = (
                    cosine * top[j] + sine * bottom[j],
                    cosine * bottom[j] - sine * top[j],
                )
            bottom[0] = 0.0


@Kernel
def coordinate_sweep(
    by_column: Rows,
    columns: Array,
    terms: Array,
    curvatures: Array,
    order: Array,
    coef: Output,
    slope_changes: Output,
    gains: Output,
    change_sum: float,
) -> float:
    """Minimise a quadratic model with an L1 term over each weight in turn, the intercept following.

    ``slope_changes`` holds how far each row's slope has changed. For each of ``columns``,
    ``terms`` has its slope, variance, mean, weighted sum, l1, l2, and least and greatest weight.
    Writes what each step gains, and returns the new sum of those changes.
    """
    data, indices, _ = by_column
    for i in range(len(order)):
        k, upcoming = order[i], columns[row_at(order, i + 1)]
        j, slope, variance, mean = columns[k], terms[k, 0], terms[k, 1], terms[k, 2]
        total, l1, l2, least, most = terms[k, 3], terms[k, 4], terms[k, 5], terms[k, 6], terms[k, 7]
        prefetch_near(data, np.int64(by_column[2][upcoming]))
        prefetch_near(indices, np.int64(by_column[2][upcoming]))
        old, curvature, even, odd = coef[j], variance + l2, 0.0, 0.0
        for entry in stored(by_column, j):
            even, odd = odd, even + data[entry] * fence(slope_changes[indices[entry]])
        slope += even + odd - mean * change_sum + l2 * old
        new = soft_threshold(old - slope / curvature, l1 / curvature)
        new = min(max(new, least), most)
        change = new - old
        gains[k] = -change * (slope + curvature * change / 2) - l1 * (abs(new) - abs(old))
        if change != 0:
            coef[j], change_sum = new, change_sum + change * total
            for entry in stored(by_column, j):
                slope_changes[indices[entry]] += change * data[entry] * curvatures[indices[entry]]
    return change_sum

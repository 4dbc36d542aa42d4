"""A linear model as the loop holds it: one flat vector, whatever the number of outputs.

The first ``size`` values are coefficients, and an intercept for each output follows.
Gradients, moments and averages lie the same way, so update rules need not know the order.
"""

from typing import NamedTuple, TypeAlias

import numpy as np

from fastsgd._jit.compilation import Array, Kernel, Output, by_class, helper
from fastsgd._jit.lanes import WIDTH, load, splat, store
from fastsgd._jit.rows import Rows, add_row, dot, prefetch_stored, stored

_TILE = 256  # columns that are copied for one output after another, within the first cache


class OneOutput(NamedTuple):
    values: Array
    size: int


class ByOutput(NamedTuple):
    """For dense rows: the coefficients of one output, ``stride`` long, then those of the next."""

    values: Array
    size: int
    n_outputs: int
    stride: int


class ByColumn(NamedTuple):
    """For CSR: the coefficients of a column side by side, so that a non-zero reads them at once."""

    values: Array
    size: int
    n_outputs: int


Model: TypeAlias = OneOutput | ByOutput | ByColumn


@helper
def _strides(n_outputs: int, n_features: int, sparse: bool) -> tuple[int, int, int]:
    """Return the steps in a packed vector between outputs and columns, and to the intercepts."""
    if sparse:
        return 1, n_outputs, n_features * n_outputs
    stride = -(-n_features // WIDTH) * WIDTH
    return stride, 1, n_outputs * stride


@Kernel
def pack(array: Array, vector: Output, n_features: int, sparse: bool, columns: Array) -> None:
    """Copy some columns, or all if none is given, of an array (outputs, n_features [+ 1])."""
    by_output, by_column, intercepts = _strides(len(array), n_features, sparse)
    for first in range(0, len(columns) or n_features, _TILE):
        for k in range(len(array)):
            row, start = array[k], k * by_output
            for j in columns[first : first + _TILE]:
                vector[start + j * by_column] = row[j]
            for j in range(first, 0 if len(columns) else min(first + _TILE, n_features)):
                vector[np.uint64(start + j * by_column)] = row[np.uint64(j)]
    for k in range(len(array) if array.shape[1] > n_features else 0):
        vector[intercepts + k] = array[k, n_features]


@Kernel
def unpack(
    array: Output, vector: Array, n_features: int, sparse: bool, columns: Array, scale: float
) -> None:
    """Undo `pack`, and multiply the coefficients by ``scale``."""
    by_output, by_column, intercepts = _strides(len(array), n_features, sparse)
    for first in range(0, len(columns) or n_features, _TILE):
        for k in range(len(array)):
            row, start = array[k], k * by_output
            for j in columns[first : first + _TILE]:
                row[j] = scale * vector[start + j * by_column]
            for j in range(first, 0 if len(columns) else min(first + _TILE, n_features)):
                row[np.uint64(j)] = scale * vector[np.uint64(start + j * by_column)]
    for k in range(len(array) if array.shape[1] > n_features else 0):
        array[k, n_features] = vector[intercepts + k]


@Kernel
def copy_moments(
    kept: Output, shape: tuple[int, ...], vector: Output, sparse: bool, columns: Array, packs: bool
) -> None:
    """Pack or unpack moments, which are kept flat, by column, then by kind, then by output.

    CSR rows read them just so, since a column then costs one cache miss.
    For dense rows each kind is a vector of its own.
    """
    n_outputs, n_kinds, width = shape
    count, by_kind = n_outputs * n_kinds, len(vector) // n_kinds
    if sparse:
        for j in columns:
            _exchange(kept, j * count, vector, j * count, count, packs)
        first = (width - 1) * count if len(columns) else 0
        _exchange(kept, first, vector, first, len(kept) - first, packs)
        return
    stride, _, intercepts = _strides(n_outputs, width - 1, False)
    for j in range(width):
        for kind in range(n_kinds):
            for k in range(n_outputs):
                place = kind * by_kind + (k * stride + j if j < width - 1 else intercepts + k)
                _exchange(kept, j * count + kind * n_outputs + k, vector, place, 1, packs)


@helper
def _exchange(kept: Array, start: int, vector: Array, place: int, count: int, packs: bool) -> None:
    for i in range(count if packs else 0):
        vector[np.uint64(place + i)] = kept[np.uint64(start + i)]
    for i in range(0 if packs else count):
        kept[np.uint64(start + i)] = vector[np.uint64(place + i)]


@Kernel
def is_finite(losses: Array, values: Array, size: int, n_outputs: int, columns: Array) -> bool:
    """Return whether losses are finite, and a packed model's intercepts and given columns."""
    total = 0.0
    for loss in losses:
        total += 0.0 * loss
    for j in range(size if len(columns) else 0, size + n_outputs):
        total += 0.0 * values[np.uint64(j)]
    for column in columns:
        for k in range(n_outputs):
            total += 0.0 * values[column * n_outputs + k]
    return total == 0


def _multiply_one(model: OneOutput, X: Rows, row: int, upcoming: int, products: Array) -> None:
    products[0] = dot(X, row, model.values, None, upcoming)


def _multiply_by_output(model: ByOutput, X: Rows, row: int, upcoming: int, products: Array) -> None:
    for k in range(model.n_outputs):
        products[k] = dot(X, row, model.values[k * model.stride :], None, upcoming)


def _multiply_by_column(model: ByColumn, X: Rows, row: int, upcoming: int, products: Array) -> None:
    data, indices, _ = X
    prefetch_stored(X, upcoming)
    for k in range(0, model.n_outputs, WIDTH):
        total = splat(0.0)
        for entry in stored(X, row):
            position = np.int64(indices[entry]) * model.n_outputs + k
            total = total + splat(data[entry]) * load(model.values, position)
        store(products, k, total)
    for k in range(model.n_outputs, len(products)):
        products[k] = 0.0  # These lanes read the next column, to which they must add nothing.


def _add_one(
    model: OneOutput, X: Rows, row: int, upcoming: int, slopes: Array, factor: float, vector: Array
) -> None:
    add_row(X, row, slopes[0] * factor, vector, None, upcoming)


def _add_by_output(
    model: ByOutput, X: Rows, row: int, upcoming: int, slopes: Array, factor: float, vector: Array
) -> None:
    for k in range(model.n_outputs):
        if slopes[k] != 0:
            add_row(X, row, slopes[k] * factor, vector[k * model.stride :], None, upcoming)


def _add_by_column(
    model: ByColumn, X: Rows, row: int, upcoming: int, slopes: Array, factor: float, vector: Array
) -> None:
    data, indices, _ = X
    for k in range(0, model.n_outputs, WIDTH):
        factors = splat(factor) * load(slopes, k)
        for entry in stored(X, row):
            position = np.int64(indices[entry]) * model.n_outputs + k
            store(vector, position, load(vector, position) + splat(data[entry]) * factors)


n_outputs = by_class(
    {
        OneOutput: lambda model: 1,
        ByOutput: lambda model: model.n_outputs,
        ByColumn: lambda model: model.n_outputs,
    }
)
# Where the coefficients of output k begin, for dense rows.
start_of = by_class({OneOutput: lambda model, k: 0, ByOutput: lambda model, k: k * model.stride})
# products[k] = x . coefficients of output k
multiply = by_class(
    {OneOutput: _multiply_one, ByOutput: _multiply_by_output, ByColumn: _multiply_by_column}
)
# vector's coefficients of output k += factor * slopes[k] * x
add_outer = by_class({OneOutput: _add_one, ByOutput: _add_by_output, ByColumn: _add_by_column})

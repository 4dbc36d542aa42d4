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
def _strides(array: Array, vector: Array, n_features: int, sparse: bool) -> tuple[int, ...]:
    """Return the steps in ``vector`` between outputs, slots and columns, and to the intercepts.

    An array of moments has several slots for each weight. For dense rows each slot is a
    vector of its own. For CSR those of a column lie together, and cost one cache miss.
    """
    n_outputs, n_slots, _ = array.shape
    if sparse:
        return 1, n_outputs, n_slots * n_outputs, n_features * n_slots * n_outputs
    stride = -(-n_features // WIDTH) * WIDTH
    return stride, len(vector) // n_slots, 1, n_outputs * stride


@Kernel
def pack(array: Array, vector: Output, n_features: int, sparse: bool, columns: Array) -> None:
    """Copy some columns, or all if none is given, of (outputs, slots, n_features [+ 1])."""
    by_output, by_slot, by_column, intercepts = _strides(array, vector, n_features, sparse)
    for first in range(0, len(columns) or n_features, _TILE):
        for k in range(array.shape[0]):
            for slot in range(array.shape[1]):
                row, start = array[k, slot], k * by_output + slot * by_slot
                for j in columns[first : first + _TILE]:
                    vector[start + j * by_column] = row[j]
                for j in range(first, 0 if len(columns) else min(first + _TILE, n_features)):
                    vector[np.uint64(start + j * by_column)] = row[np.uint64(j)]
                if first == 0 and len(row) > n_features:
                    vector[intercepts + slot * by_slot + k] = row[n_features]


@Kernel
def unpack(
    array: Output, vector: Array, n_features: int, sparse: bool, columns: Array, scale: float
) -> None:
    """Undo `pack`, and multiply the coefficients by ``scale``."""
    by_output, by_slot, by_column, intercepts = _strides(array, vector, n_features, sparse)
    for first in range(0, len(columns) or n_features, _TILE):
        for k in range(array.shape[0]):
            for slot in range(array.shape[1]):
                row, start = array[k, slot], k * by_output + slot * by_slot
                for j in columns[first : first + _TILE]:
                    row[j] = scale * vector[start + j * by_column]
                for j in range(first, 0 if len(columns) else min(first + _TILE, n_features)):
                    row[np.uint64(j)] = scale * vector[np.uint64(start + j * by_column)]
                if first == 0 and len(row) > n_features:
                    row[n_features] = vector[intercepts + slot * by_slot + k]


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

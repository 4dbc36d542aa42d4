"""A linear model as the loop holds it: one flat vector, whatever the number of outputs.

The first ``size`` values are coefficients, and an intercept for each output follows.
Gradients, moments and averages lie the same way, so update rules need not know the order.
"""

from typing import NamedTuple, Self, TypeAlias

import numpy as np

from fastsgd._jit.compilation import Array, by_class
from fastsgd._jit.lanes import WIDTH, load, padded_zeros, splat, store
from fastsgd._jit.matrices import Matrix
from fastsgd._jit.rows import Rows, add_row, dot, prefetch_stored, stored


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


class Packing:
    """Converts arrays of shape ([n_outputs,] n_features + 1) to flat vectors and back."""

    def __init__(self, shape: tuple[int, ...], sparse: bool) -> None:
        self._shape, self.sparse = shape, sparse
        self.n_outputs, self._n_features = shape[0] if len(shape) == 2 else 1, shape[-1] - 1
        self.stride = self._n_features if sparse else -(-self._n_features // WIDTH) * WIDTH
        self.size = self.n_outputs * self.stride

    @classmethod
    def of(cls, X: Matrix, model: Array) -> Self:
        return cls(model.shape, sparse=not isinstance(X, np.ndarray))

    def zeros(self, count: int) -> Array:
        """Return vectors with room for whole lanes at any coefficient."""
        return padded_zeros(count, self.size + self.n_outputs + WIDTH)

    def pack(self, array: Array | None, vector: Array | None = None) -> Array:
        """Return ``array`` as a vector, new or given. None stands for zeros."""
        vector = self.zeros(1)[0] if vector is None else vector
        if array is not None:
            self._coefficients(vector)[:] = array[..., :-1]
            vector[self.size : self.size + self.n_outputs] = array[..., -1]
        return vector

    def unpack(self, vector: Array) -> Array:
        used = vector[: self.size + self.n_outputs]
        if self.sparse:
            return used.reshape(self._shape[::-1]).T
        parts = self._coefficients(vector), used[self.size :, None]
        return np.concatenate(parts, axis=1).reshape(self._shape)

    def model(self, values: Array) -> Model:
        if self.n_outputs == 1:
            return OneOutput(values, self.size)
        if self.sparse:
            return ByColumn(values, self.size, self.n_outputs)
        return ByOutput(values, self.size, self.n_outputs, self.stride)

    def _coefficients(self, vector: Array) -> Array:
        if self.sparse:
            return vector[: self.size].reshape(-1, self.n_outputs).T
        return vector[: self.size].reshape(self.n_outputs, -1)[:, : self._n_features]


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
# Where the coefficients of output k begin.
start_of = by_class({OneOutput: lambda model, k: 0, ByOutput: lambda model, k: k * model.stride})
# products[k] = x . coefficients of output k
multiply = by_class(
    {OneOutput: _multiply_one, ByOutput: _multiply_by_output, ByColumn: _multiply_by_column}
)
# vector's coefficients of output k += factor * slopes[k] * x
add_outer = by_class({OneOutput: _add_one, ByOutput: _add_by_output, ByColumn: _add_by_column})

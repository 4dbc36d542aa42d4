"""The design matrix: X in the solver's coordinates, with a last column for the intercept.

This is all that the automatic solvers know of a layout. Nothing here copies more than a
few rows. Vectors, factors and results have a row for each output.
"""

import sys
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from fastsgd._design import row_kernels as kernels
from fastsgd._jit.compilation import Array
from fastsgd._jit.lanes import padded, padded_zeros
from fastsgd._jit.matrices import NO_VALUES, Matrix, as_rows, entries_per_row
from fastsgd._jit.quads import QUAD

RowSet: TypeAlias = slice | Array  # A slice has a start and a stop.

FEW_VECTORS = 3  # Up to this many, reading a row again for each beats a matrix product.
_CACHED_ENTRIES = 1 << 16  # Dense rows are copied out this many entries at a time, to stay in L2.
_GRAM_ROWS = 1024  # Rows enough for a product to outweigh adding up its result.
SPARSE_GRAM_DENSITY = 0.15  # Above it, BLAS on rows made dense beats a sparse product.


def listed(rows: RowSet) -> Array:
    return np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows


def _spans(count: int, step: int) -> Iterator[slice]:
    return (slice(start, start + step) for start in range(0, count, step))


def _padded_rows(vectors: Array) -> Array:
    result = padded_zeros(*vectors.shape)
    result[:, : vectors.shape[1]] = vectors
    return result


class Design:
    """What dense and sparse rows share."""

    longest_slice = sys.maxsize

    def __init__(self, X: Matrix, centre: Array) -> None:
        self.X, self._centre = X, centre
        self.n_rows, self.n_features = X.shape
        self.width, self.row_entries = self.n_features + 1, max(entries_per_row(X), 1.0)

    def kernel_view(self) -> tuple[Any, Array, int]:
        """Return X, the centre and the number of features, as the kernels take them."""
        return as_rows(self.X), self._centre, self.n_features

    def take(self, rows: Array, columns: Array | None = None) -> Array:
        """Return a dense float64 copy of some rows, and of some or all columns."""
        raise NotImplementedError

    def multiplier(self, vectors: Array) -> Callable[[RowSet], Array]:
        """Return the function from rows to ``vectors @ X[rows].T``."""
        if not vectors[:, :-1].any():
            return lambda rows: np.repeat(vectors[:, -1:], len(listed(rows)), axis=1)
        if len(vectors) > FEW_VECTORS:
            return self._many_products(vectors)
        packed = _padded_rows(vectors)

        def multiply(rows: RowSet) -> Array:
            products = np.empty((len(packed), len(rows := listed(rows))))
            kernels.row_products(*self.kernel_view(), rows, packed, products)
            return products

        return multiply

    def _many_products(self, vectors: Array) -> Callable[[RowSet], Array]:
        raise NotImplementedError

    def column_sums(self, count: int, n_linear: int) -> "ColumnSums":
        """Return sums of ``factors @ X[rows]``; from ``n_linear`` on, of X squared."""
        kind = ColumnSums if count <= FEW_VECTORS else self._many_sums
        return kind(self, count, n_linear)

    _many_sums: type["ColumnSums"]

    def gram_product(self, rows: RowSet, weights: Array, vector: Array) -> Array:
        """Return ``X[rows].T @ (weights * (X[rows] @ vector))``."""
        sums = padded_zeros(1, self.width)[0]
        kernels.add_gram_product(*self.kernel_view(), listed(rows), weights, padded(vector), sums)
        return sums[: self.width]

    def lengths(self, rows: Array, metric: Array) -> Array:
        """Return ``X[rows] ** 2 @ metric``."""
        lengths = np.empty(len(rows))
        kernels.row_lengths(*self.kernel_view()[:2], rows, padded(metric[:-1]), lengths)
        return lengths + metric[-1]

    def dense_parts(self, rows: Array, columns: Array | None) -> Iterator[tuple[slice, Array]]:
        """Yield spans of ``rows``, each with a dense copy of those rows."""
        width = self.width if columns is None else len(columns)
        for span in _spans(len(rows), max(_GRAM_ROWS, _CACHED_ENTRIES // width)):
            yield span, self.take(rows[span], columns)

    def gram(self, rows: Array, weights: Array, columns: Array, against_all: bool) -> Array:
        """Return ``(X[rows, columns].T * weights) @ X[rows]``, or its part for those columns."""
        chosen = None if against_all or len(columns) == self.width else columns
        gram = np.zeros((len(columns), self.width if against_all else len(columns)))
        for span, part in self.dense_parts(rows, chosen):
            if against_all:
                gram += (part[:, columns].T * weights[span]) @ part
            elif weights[span].min() == weights[span].max():
                gram += weights[span][0] * (part.T @ part)
            else:
                part *= np.sqrt(weights[span])[:, None]
                gram += part.T @ part
        return gram


class ColumnSums:
    """Sums of a few kinds, which the kernel adds to row by row."""

    def __init__(self, design: Design, count: int, n_linear: int) -> None:
        self._design, self._n_linear = design, n_linear
        self._intercepts = np.zeros(count)
        self._sums = self._zeros(count)

    def _zeros(self, count: int) -> Any:
        return padded_zeros(count, self._design.width)

    def add(self, rows: RowSet, factors: Array) -> None:
        self._intercepts += factors.sum(axis=1)
        self._add(listed(rows), factors)

    def _add(self, rows: Array, factors: Array) -> None:
        X, centre, _ = self._design.kernel_view()
        kernels.add_rows(X, centre, rows, factors, self._n_linear, self._sums, np.empty(QUAD))

    def _by_output(self) -> Array:
        return self._sums[:, : self._design.width]

    def total(self) -> Array:
        sums = self._by_output()
        sums[:, -1] = self._intercepts
        return sums


class _DenseSums(ColumnSums):
    def _zeros(self, count: int) -> Array:
        return np.zeros((count, self._design.width))

    def _add(self, rows: Array, factors: Array) -> None:
        n_linear, design = self._n_linear, self._design
        for span in _spans(len(rows), _CACHED_ENTRIES // design.width + QUAD):
            part = design.take(rows[span])
            self._sums[:n_linear] += factors[:n_linear, span] @ part
            if n_linear < len(factors):
                self._sums[n_linear:] += factors[n_linear:, span] @ np.square(part, out=part)


class _SparseSums(ColumnSums):
    def _zeros(self, count: int) -> list[Array]:
        self._kinds = slice(0, self._n_linear), slice(self._n_linear, count)
        return [padded_zeros(self._design.width, kind.stop - kind.start) for kind in self._kinds]

    def _add(self, rows: Array, factors: Array) -> None:
        X = self._design.kernel_view()[0]
        for squared, kind, sums in zip((False, True), self._kinds, self._sums, strict=True):
            if sums.size:
                kernels.add_sparse_rows(X, rows, _padded_rows(factors[kind].T), squared, sums)

    def _by_output(self) -> Array:
        result = np.empty((len(self._intercepts), self._design.width))
        for kind, sums in zip(self._kinds, self._sums, strict=True):
            result[kind] = sums[:, : kind.stop - kind.start].T
        return result


class DenseDesign(Design):
    """C-ordered float32 or float64 rows, which are centred as they are read."""

    _many_sums = _DenseSums

    def __init__(self, X: Array, centre: Array) -> None:
        super().__init__(X, padded(centre))

    def take(self, rows: Array, columns: Array | None = None) -> Array:
        if columns is None:
            part = np.empty((len(rows), self.width))
            kernels.copy_rows(self.X, self._centre, rows, part)
            part[:, -1] = 1.0
            return part
        if 4 * len(columns) > self.width:  # Whole rows copy four times as fast as single entries.
            return self.take(rows)[:, columns]
        features = np.minimum(columns, self.n_features - 1)
        part = self.X[np.ix_(rows, features)] - self._centre[features]
        part[:, columns == self.n_features] = 1.0
        return part

    def _many_products(self, vectors: Array) -> Callable[[RowSet], Array]:
        by_column = np.ascontiguousarray(vectors.T)

        def multiply(rows: RowSet) -> Array:
            products = np.empty((len(vectors), len(rows := listed(rows))))
            for span in _spans(len(rows), _CACHED_ENTRIES // self.width + QUAD):
                products[:, span] = (self.take(rows[span]) @ by_column).T
            return products

        return multiply


class SparseDesign(Design):
    """Canonical CSR rows, read as they are stored."""

    _many_sums = _SparseSums

    def __init__(self, X: Matrix) -> None:
        super().__init__(X, NO_VALUES)

    @cached_property
    def by_column(self) -> Any:
        """A transposed copy, as the kernels take it."""
        return as_rows(self.X.tocsc())

    @cached_property
    def largest_entries(self) -> Array:
        """The largest magnitude in each column that is not empty."""
        data, _, starts = self.by_column
        return np.maximum.reduceat(np.append(np.abs(data), 0.0), starts[:-1].astype(np.intp))

    def take(self, rows: Array, columns: Array | None = None) -> Array:
        columns = np.arange(self.width) if columns is None else columns
        places = np.full(self.width, len(columns), np.uint32)
        places[columns] = np.arange(len(columns))
        part = np.zeros((len(rows), len(columns) + 1))
        kernels.copy_columns(as_rows(self.X), rows, places, part)
        part[:, places[-1]] = 1.0
        return part[:, :-1]

    def _many_products(self, vectors: Array) -> Callable[[RowSet], Array]:
        by_column = _padded_rows(vectors.T)

        def multiply(rows: RowSet) -> Array:
            products = np.empty((len(rows := listed(rows)), by_column.shape[1]))
            kernels.sparse_products(as_rows(self.X), rows, by_column, products)
            return np.ascontiguousarray(products[:, : len(vectors)].T)

        return multiply

    def gram(self, rows: Array, weights: Array, columns: Array, against_all: bool) -> Array:
        if self.row_entries > SPARSE_GRAM_DENSITY * self.width:
            return super().gram(rows, weights, columns, against_all)
        places = np.full(self.width, -1, np.int32)
        places[columns] = np.arange(len(columns))
        others = np.arange(self.width, dtype=np.int32) if against_all else places
        gram = np.zeros((self.width if against_all else len(columns), len(columns)))
        scratch = np.empty(len(columns) + 1, np.int64), np.empty(len(columns) + 1)
        kernels.add_sparse_gram(as_rows(self.X), rows, weights, places, others, *scratch, gram)
        among = columns if against_all else slice(None)
        half = gram[among]
        half.flat[:: len(half) + 1] /= 2
        gram[among] = half + half.T
        return gram.T

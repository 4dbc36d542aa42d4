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
from fastsgd._jit.lanes import WIDTH, padded, padded_zeros
from fastsgd._jit.matrices import NO_VALUES, Matrix, as_rows, entries_per_row
from fastsgd._jit.quads import QUAD
from fastsgd._jit.rows import Ones
from fastsgd._jit.threads import CACHED_VALUES

RowSet: TypeAlias = slice | Array  # A slice has a start and a stop.

FEW_VECTORS = 3  # Up to this many, reading a row again for each beats a matrix product.
_TILE_ROWS = 32  # Factors are transposed for so many rows ahead, or loading them would stall.
BLOCK_COLUMNS = 4 * WIDTH  # A sparse product treats up to so many columns as dense.
_PROBED_ROWS = 64  # Enough to tell the columns that nearly all rows have.
_FULL_SHARE = 0.75  # Even the commonest words and levels are, as a rule, in fewer of the rows.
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

    longest_slice, _few_vectors = sys.maxsize, FEW_VECTORS
    is_binary = False  # whether it is known to hold only zeros and ones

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
        if len(vectors) > self._few_vectors:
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
        kind = ColumnSums if count <= self._few_vectors else self._many_sums
        return kind(self, count, n_linear)

    _many_sums: type["ColumnSums"]

    def gram_product(self, rows: RowSet, weights: Array, vector: Array) -> Array:
        """Return ``X[rows].T @ (weights * (X[rows] @ vector))``."""
        sums, given = padded_zeros(1, self.width)[0], (listed(rows), weights, padded(vector))
        kernels.add_gram_product(*self.kernel_view(), *given, sums, np.empty(QUAD))
        return sums[: self.width]

    def lengths(self, rows: Array, metric: Array) -> Array:
        """Return ``X[rows] ** 2 @ metric``."""
        lengths, is_uniform = np.empty(len(rows)), np.all(metric[:-1] == metric[0])
        varying = None if is_uniform else padded(metric[:-1])
        kernels.row_lengths(*self.kernel_view()[:2], rows, varying, lengths)
        return lengths * (metric[0] if is_uniform else 1.0) + metric[-1]

    def dense_parts(self, rows: Array, columns: Array | None) -> Iterator[tuple[slice, Array]]:
        """Yield spans of ``rows``, each with a dense copy of those rows."""
        width = self.width if columns is None else len(columns)
        for span in _spans(len(rows), max(_GRAM_ROWS, CACHED_VALUES // width)):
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
        for span in _spans(len(rows), CACHED_VALUES // design.width + QUAD):
            part = design.take(rows[span])
            self._sums[:n_linear] += factors[:n_linear, span] @ part
            if n_linear < len(factors):
                self._sums[n_linear:] += factors[n_linear:, span] @ np.square(part, out=part)


class _SparseSums(ColumnSums):
    def _zeros(self, count: int) -> Array:
        self._is_squared = padded(np.arange(count) >= self._n_linear)
        return padded_zeros(self._design.width, count)

    def _add(self, rows: Array, factors: Array) -> None:
        X, tile = self._design.kernel_view()[0], padded_zeros(_TILE_ROWS, len(factors))
        kernels.add_sparse_rows(X, rows, factors, self._is_squared, self._sums, tile)

    def _by_output(self) -> Array:
        return self._sums[:, : len(self._intercepts)].T.copy()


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
            for span in _spans(len(rows), CACHED_VALUES // self.width + QUAD):
                products[:, span] = (self.take(rows[span]) @ by_column).T
            return products

        return multiply


class SparseDesign(Design):
    """Canonical CSR rows, read as they are stored."""

    _many_sums = _SparseSums

    def __init__(self, X: Matrix) -> None:
        super().__init__(X, NO_VALUES)
        self.is_binary = all(np.all(X.data[span] == 1) for span in _spans(X.nnz, CACHED_VALUES))
        self._rows = (Ones(), *as_rows(X)[1:]) if self.is_binary else as_rows(X)
        if WIDTH * self.width <= CACHED_VALUES:  # Then a lane for each costs no cache misses.
            self._few_vectors = 1

    def kernel_view(self) -> tuple[Any, Array, int]:
        return self._rows, self._centre, self.n_features

    @cached_property
    def _is_full(self) -> Array:
        """Whether nearly all rows store a column, as they do numbers and the intercept."""
        X, rows = self.X, range(0, self.n_rows, self.n_rows // _PROBED_ROWS + 1)
        stored = np.concatenate([X.indices[X.indptr[row] : X.indptr[row + 1]] for row in rows])
        counts = np.bincount(stored, minlength=self.n_features)
        return np.append(counts > _FULL_SHARE * len(rows), True)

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
        kernels.copy_columns(self._rows, rows, places, part)
        part[:, places[-1]] = 1.0
        return part[:, :-1]

    def _many_products(self, vectors: Array) -> Callable[[RowSet], Array]:
        by_column = _padded_rows(vectors.T)

        def multiply(rows: RowSet) -> Array:
            products = np.empty((len(rows := listed(rows)), by_column.shape[1]))
            kernels.sparse_products(self._rows, rows, by_column, products)
            return np.ascontiguousarray(products[:, : len(vectors)].T)

        return multiply

    def gram(self, rows: Array, weights: Array, columns: Array, against_all: bool) -> Array:
        if self.row_entries > SPARSE_GRAM_DENSITY * self.width:
            return super().gram(rows, weights, columns, against_all)
        in_block = self._is_full[columns] | (len(columns) <= BLOCK_COLUMNS)
        places = np.full(self.width, -1, np.int32)
        places[columns] = np.arange(len(columns))
        lines = np.arange(self.width, dtype=np.int32) if against_all else places.copy()
        places[columns[in_block]] = -2 - np.arange(n_block := int(in_block.sum()))
        given = self._rows, rows, weights, places, lines
        block = padded_zeros(self.width if against_all else len(columns), n_block)
        if n_block:
            kernels.add_sparse_block(
                *given, padded_zeros(_TILE_ROWS, n_block + BLOCK_COLUMNS), block
            )
        if in_block.all():
            return block[:, :n_block].T
        gram = np.zeros((len(block), len(columns)))
        scratch = np.empty(len(columns) + 1, np.int32), np.empty(len(columns) + 1)
        kernels.add_sparse_gram(*given, *scratch, gram)
        among = columns if against_all else slice(None)
        half = gram[among]
        half.flat[:: len(half) + 1] /= 2
        gram[among] = half + half.T
        gram[lines[columns[in_block]]] = block[among, :n_block].T
        gram[:, in_block] = block[:, :n_block]
        return gram.T

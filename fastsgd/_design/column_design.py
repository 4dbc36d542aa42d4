"""The design of a table that is kept by column.

A run of rows is read where it lies. Any other set of rows is gathered into a dense design.
"""

import threading
from collections.abc import Callable, Iterator
from copy import copy
from functools import cached_property
from typing import Any

import numpy as np

from fastsgd._design.column_matrix import ColumnMatrix
from fastsgd._design.design import FEW_VECTORS, ColumnSums, DenseDesign, Design, RowSet, listed
from fastsgd._jit.compilation import Array

_PART_ENTRIES = 1 << 21  # It holds a slice of a shared pass, which then is gathered only once.
_CACHED_ENTRIES = 1 << 19  # A pass reads a slice twice, the second time from the cache,
_LEAST_SLICE_ROWS = 4096  # unless that leaves too short a run in each column.


class _Latest(threading.local):
    """The rows that a thread gathered last."""

    rows: Array = np.empty(0, np.int64)
    buffer: Array = np.empty(0)


class ColumnDesign(Design):
    def __init__(self, X: ColumnMatrix, centre: Array) -> None:
        self._empty = DenseDesign(np.empty((0, X.shape[1]), X.dtype), centre)
        super().__init__(X, self._empty.kernel_view()[1])
        self._latest = _Latest()
        self.longest_slice = max(_CACHED_ENTRIES // self.width, _LEAST_SLICE_ROWS)

    @cached_property
    def _all_rows(self) -> Array:
        return np.asarray(self.X)

    def kernel_view(self) -> tuple[Any, Array, int]:
        """Copy the table, for a method that visits all rows one by one in random order."""
        return self._all_rows, self._centre, self.n_features

    def column_view(self) -> tuple[Any, Array]:
        """Return the columns, or None unless one kernel call can read all, and the centre."""
        return self.X.as_one_type(), self._centre

    def reads_in_place(self, rows: RowSet, n_vectors: int) -> bool:
        """Whether to go column by column. With many vectors, gathering pays for itself."""
        return isinstance(rows, slice) and self.X.is_contiguous and n_vectors <= FEW_VECTORS

    def parts(self, rows: RowSet) -> Iterator[tuple[slice, DenseDesign, Array]]:
        """Yield spans of ``rows``, each with a design of just those rows and their places in it."""
        rows, step, latest = listed(rows), _PART_ENTRIES // self.width + 1, self._latest
        for start in range(0, len(rows), step):
            some, part = rows[start : start + step], copy(self._empty)
            if not np.array_equal(some, latest.rows):
                if len(latest.buffer) < len(some):
                    latest.buffer = np.empty((len(some), self.n_features), self.X.dtype)
                self.X.gather(some, latest.buffer[: len(some)])
                latest.rows = some.copy()
            part.X, part.n_rows = latest.buffer[: len(some)], len(some)
            yield slice(start, start + step), part, np.arange(len(some))

    def take(self, rows: Array, columns: Array | None = None) -> Array:
        result = np.empty((len(rows), self.width if columns is None else len(columns)))
        for span, part, places in self.parts(rows):
            result[span] = part.take(places, columns)
        return result

    def multiplier(self, vectors: Array) -> Callable[[RowSet], Array]:
        if not vectors[:, :-1].any():
            return super().multiplier(vectors)
        vectors = vectors.copy()

        def multiply(rows: RowSet) -> Array:
            if self.reads_in_place(rows, len(vectors)):
                return self.X.products(rows, self._centre, vectors) + vectors[:, -1:]
            products = np.empty((len(vectors), len(rows := listed(rows))))
            for span, part, places in self.parts(rows):
                products[:, span] = part.multiplier(vectors)(places)
            return products

        return multiply

    def column_sums(self, count: int, n_linear: int) -> ColumnSums:
        return _SumsOfParts(self, count, n_linear)

    def gram_product(self, rows: RowSet, weights: Array, vector: Array) -> Array:
        if self.reads_in_place(rows, 1):
            sums = self.column_sums(1, 1)
            sums.add(rows, weights * self.multiplier(vector[None])(rows))
            return sums.total()[0]
        parts = self.parts(rows)
        products = (part.gram_product(places, weights[k], vector) for k, part, places in parts)
        return sum(products, np.zeros(self.width))

    def lengths(self, rows: Array, metric: Array) -> Array:
        lengths = np.empty(len(rows))
        for span, part, places in self.parts(rows):
            lengths[span] = part.lengths(places, metric)
        return lengths


class _SumsOfParts(ColumnSums):
    _design: ColumnDesign

    def add(self, rows: RowSet, factors: Array) -> None:
        design = self._design
        if not design.reads_in_place(rows, len(factors)):
            return super().add(rows, factors)
        self._intercepts += factors.sum(axis=1)
        design.X.add_sums(rows, design._centre, factors, self._n_linear, self._sums)

    def _add(self, rows: Array, factors: Array) -> None:
        for span, part, places in self._design.parts(rows):
            sums = part.column_sums(len(factors), self._n_linear)
            sums.add(places, np.ascontiguousarray(factors[:, span]))
            self._sums[:, : part.width] += sums.total()

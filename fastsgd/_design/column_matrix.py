"""A long table whose columns stay where the caller keeps them. Rows are copied out on demand."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np
import scipy.sparse as sp

from fastsgd._design.column_kernels import add_column_products, add_column_sums, gather_rows
from fastsgd._jit import matrices as _matrices
from fastsgd._jit.compilation import Array

# Up to this many entries (32 MB) one copy is cheaper than gathering the rows in every pass.
COPIED_ENTRIES = 1 << 22
_TILE_ENTRIES = 1 << 16  # Rows gathered at once stay in L2,
_LEAST_TILE_ROWS = 256  # unless that leaves too short a run in each column for the prefetcher.


def is_long(n_rows: int, n_columns: int) -> bool:
    """Whether a table is worth reading in place. A wide one is read by rows far too often."""
    return n_rows * n_columns > COPIED_ENTRIES and n_rows >= n_columns


def is_readable(values: Array) -> bool:
    """Whether compiled code knows the type of these values."""
    return values.dtype.isnative and values.dtype.char in "?bBhHiIlLqQfd"


class Indicators(NamedTuple):
    """The one-hot columns of a categorical column."""

    codes: Array  # -1 for a row with none of the levels
    n_levels: int


class ColumnMatrix:
    """Each column is a list of readable arrays, its chunks, or else `Indicators`."""

    def __init__(self, columns: list[Any], n_rows: int, dtype: Any) -> None:
        self._columns = columns  # They keep the addresses valid.
        self._indicators: list[tuple[int, Indicators]] = []
        by_type: dict[np.dtype, dict[int, list[Array]]] = defaultdict(dict)
        width = 0
        for column in columns:
            if isinstance(column, Indicators):
                self._indicators.append((width, column))
                width += column.n_levels
            else:
                by_type[column[0].dtype][width] = column
                width += 1
        self._groups = [_addresses(kind, group) for kind, group in by_type.items()]
        self.shape, self.dtype, self.nnz = (n_rows, width), np.dtype(dtype), n_rows * width
        self.tile_rows = max(_TILE_ENTRIES // width, _LEAST_TILE_ROWS)
        self.is_contiguous = not self._indicators and all(
            np.all(strides == like.itemsize) for like, _, _, strides, _ in self._groups
        )

    @classmethod
    def of_array(cls, X: Array) -> Self:
        dtype = np.float32 if np.can_cast(X.dtype, np.float32) else np.float64
        return cls([[column] for column in X.T], len(X), dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._columns, self.shape[0], self.dtype)  # A copy has new addresses.

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Array) -> Array:
        """Return a C-ordered copy of the rows with these numbers."""
        return self.gather(rows, np.empty((len(rows), self.shape[1]), self.dtype))

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        return np.asarray(self[np.arange(self.shape[0])], dtype)

    def gather(self, rows: Array, out: Array) -> Array:
        rows = np.ascontiguousarray(rows, np.int64)
        for start in range(0, len(rows), self.tile_rows):
            some, tile = rows[start : start + self.tile_rows], out[start : start + self.tile_rows]
            for group in self._groups:
                if not gather_rows(*group, some, tile):
                    raise IndexError(f"A row lies outside 0 to {self.shape[0] - 1}.")
            for first, (codes, n_levels) in self._indicators:
                tile[:, first : first + n_levels] = (np.arange(n_levels)[:, None] == codes[some]).T
        return out

    def as_one_type(self) -> tuple[Array, ...] | None:
        """Return the columns as the kernels take them, if they are contiguous and of one type."""
        if not (self.is_contiguous and len(self._groups) == 1):
            return None
        like, places, origins, _, edges = self._groups[0]
        return like, places, origins, edges

    def products(self, rows: slice, centre: Array, vectors: Array) -> Array:
        """Return ``vectors @ (X[rows] - centre).T``, if the columns are contiguous."""
        products = np.zeros((len(vectors), rows.stop - rows.start))
        for like, places, origins, _, edges in self._groups:
            for vector, out in zip(vectors, products, strict=True):
                add_column_products(like, places, origins, edges, centre, rows.start, vector, out)
        return products

    def add_sums(
        self, rows: slice, centre: Array, factors: Array, n_linear: int, sums: Array
    ) -> None:
        """Add ``factors @ (X[rows] - centre)``; from ``n_linear`` on, with that squared."""
        for like, places, origins, _, edges in self._groups:
            add_column_sums(
                like, places, origins, edges, centre, rows.start, rows.stop, factors, n_linear, sums
            )

    def tiles(self) -> Iterator[tuple[slice, Array]]:
        """Yield all rows in order, a few at a time. Each tile overwrites the last."""
        buffer = np.empty((self.tile_rows, self.shape[1]), self.dtype)
        for start in range(0, self.shape[0], self.tile_rows):
            stop = min(start + self.tile_rows, self.shape[0])
            yield slice(start, stop), self.gather(np.arange(start, stop), buffer[: stop - start])


def refuse_non_finite(X: Any, names: Any) -> None:
    """Raise if any layout holds NaN or infinity."""
    for _, rows in X.tiles() if isinstance(X, ColumnMatrix) else [(None, X)]:
        _matrices.refuse_non_finite(rows if sp.issparse(rows) else _matrices.as_matrix(rows), names)


def _addresses(dtype: np.dtype, columns: dict[int, list[Array]]) -> tuple[Array, ...]:
    """Return the first arguments of `gather_rows`, with all columns cut at the same rows."""
    bounds = [np.cumsum([0, *map(len, chunks)]) for chunks in columns.values()]
    edges = np.unique(np.concatenate(bounds))
    origins, strides = np.empty((2, len(edges) - 1, len(columns)), np.int64)
    for j, (chunks, own) in enumerate(zip(columns.values(), bounds, strict=True)):
        holder = np.searchsorted(own, edges[:-1], "right") - 1
        address, stride = np.array([(chunk.ctypes.data, *chunk.strides) for chunk in chunks]).T
        origins[:, j], strides[:, j] = (address - own[:-1] * stride)[holder], stride[holder]
    like = np.empty(0, np.uint8 if dtype.kind == "b" else dtype)
    return like, np.array(list(columns)), origins, strides, edges

"""A long table whose columns stay where the caller keeps them. Rows are copied out on demand."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np
import scipy.sparse as sp

from fastsgd._design.column_kernels import add_column_products, add_column_sums, gather_rows
from fastsgd._jit import matrices as _matrices
from fastsgd._jit.compilation import Array
from fastsgd._jit.threads import rows_in_cache

# Up to this many entries (32 MB) one copy is cheaper than gathering the rows in every pass.
COPIED_ENTRIES = 1 << 22
_LEAST_TILE_ROWS = 256  # Fewer leave too short a run in each column for the prefetcher.


def is_long(n_rows: int, n_columns: int) -> bool:
    """Whether a table is worth reading in place. A wide one is read by rows far too often."""
    return n_rows * n_columns > COPIED_ENTRIES and n_rows >= n_columns


def is_readable(values: Array) -> bool:
    """Whether compiled code knows the type of these values."""
    return values.dtype.isnative and values.dtype.char in "?bBhHiIlLqQfd"


def joined(chunks: list[Array]) -> Array:
    return chunks[0] if len(chunks) == 1 else np.concatenate(chunks)


class Numbers(NamedTuple):
    """The column at ``place``, in readable chunks of one type. NaN in them stands for ``fill``."""

    place: int
    chunks: list[Array]
    fill: float = np.nan

    def filled(self, n_rows: int) -> Array:
        values = joined(self.chunks)
        return np.where(np.isnan(values), np.float64(self.fill), values)


class Indicators(NamedTuple):
    """Columns of which a row has at most one: row i has ``values[i]`` at ``places[codes[i]]``."""

    places: Array  # -1 for none
    codes: Array
    values: Array | None = None  # None if all are one


class ColumnMatrix:
    """A matrix whose ``entries`` are `Numbers` and `Indicators`."""

    def __init__(self, entries: list[Any], shape: tuple[int, int], dtype: Any) -> None:
        self._entries = entries  # They keep the addresses valid.
        self.indicators = [entry for entry in entries if isinstance(entry, Indicators)]
        by_type: dict[np.dtype, list[Numbers]] = defaultdict(list)
        for entry in entries:
            if isinstance(entry, Numbers):
                by_type[entry.chunks[0].dtype].append(entry)
        self._groups = [_addresses(kind, group) for kind, group in by_type.items()]
        self.shape, self.dtype, self.nnz = shape, np.dtype(dtype), shape[0] * shape[1]
        self.tile_rows = rows_in_cache(shape[1], _LEAST_TILE_ROWS)
        self.is_contiguous = not self.indicators and all(
            np.all(strides == like.itemsize) for like, _, _, strides, _ in self._groups
        )

    @classmethod
    def of_array(cls, X: Array) -> Self:
        dtype = np.float32 if np.can_cast(X.dtype, np.float32) else np.float64
        return cls([Numbers(j, [column]) for j, column in enumerate(X.T)], X.shape, dtype)

    def with_fills(self, fills: Array) -> Self:
        entries = [entry._replace(fill=fills[entry.place]) for entry in self._entries]
        return type(self)(entries, self.shape, self.dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._entries, self.shape, self.dtype)  # A copy has new addresses.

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
            if self.indicators:
                tile[:] = 0
            for group in self._groups:
                if not gather_rows(*group, some, tile):
                    raise IndexError(f"A row lies outside 0 to {self.shape[0] - 1}.")
            for places, codes, values in self.indicators:
                known = np.flatnonzero((columns := places[codes[some]]) >= 0)
                tile[known, columns[known]] = 1 if values is None else values[some[known]]
        return out

    def as_one_type(self) -> tuple[Array, ...] | None:
        """Return the columns as the kernels take them, if they are contiguous and of one type.

        Such training rows have no gaps to fill, since the indicators of gaps are of another type.
        """
        if not (self.is_contiguous and len(self._groups) == 1):
            return None
        like, places, origins, _, edges = self._groups[0]
        return like, places, origins, edges

    def products(self, rows: slice, centre: Array, vectors: Array) -> Array:
        """Return ``vectors @ (X[rows] - centre).T``, if the columns are contiguous."""
        products = np.zeros((len(vectors), rows.stop - rows.start))
        for like, places, origins, _, edges in self._groups:
            for vector, out in zip(vectors, products, strict=True):
                add_column_products(
                    like, places, origins, edges, centre, rows.start, vector, out, True
                )
        return products

    def add_sums(
        self, rows: slice, centre: Array, factors: Array, n_linear: int, sums: Array
    ) -> None:
        """Add ``factors @ (X[rows] - centre)``; from ``n_linear`` on, with that squared."""
        for like, places, origins, _, edges in self._groups:
            where = like, places, origins, edges, centre, rows.start, rows.stop
            add_column_sums(*where, factors, n_linear, sums, True)

    def totals(self, weights: Array) -> Array:
        """Return ``weights @ X``. Empty weights are all one."""
        weights = weights if len(weights) else np.broadcast_to(1.0, len(self))
        if not self.is_contiguous:
            return np.sum([weights[rows] @ tile for rows, tile in self.tiles()], axis=0)
        sums, origin = np.zeros((1, self.shape[1])), np.zeros(self.shape[1])
        for rows in self.spans():
            self.add_sums(rows, origin, weights[None, rows].copy(), 1, sums)
        return sums[0]

    def spans(self) -> Iterator[slice]:
        """Yield runs of rows so short that a number for each stays in the cache."""
        step = rows_in_cache(2)
        return (slice(k, min(k + step, len(self))) for k in range(0, len(self), step))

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


def _addresses(dtype: np.dtype, columns: list[Numbers]) -> tuple[Array, ...]:
    """Return the first arguments of `gather_rows`, with all columns cut at the same rows."""
    bounds = [np.cumsum([0, *map(len, chunks)]) for _, chunks, _ in columns]
    edges = np.unique(np.concatenate(bounds))
    origins, strides = np.empty((2, len(edges) - 1, len(columns)), np.int64)
    for j, ((_, chunks, _), own) in enumerate(zip(columns, bounds, strict=True)):
        holder = np.searchsorted(own, edges[:-1], "right") - 1
        address, stride = np.array([(chunk.ctypes.data, *chunk.strides) for chunk in chunks]).T
        origins[:, j], strides[:, j] = (address - own[:-1] * stride)[holder], stride[holder]
    like = np.zeros(len(columns), np.uint8 if dtype.kind == "b" else dtype)
    if dtype.kind == "f":
        like[:] = [column.fill for column in columns]
    return like, np.array([column.place for column in columns]), origins, strides, edges

"""Arrays with a row for each column of X that has been seen, and none for the others."""

from collections.abc import Sequence

import numpy as np

from fastsgd._jit.compilation import Array, Kernel, Output, helper
from fastsgd._jit.lanes import padded_zeros, prefetch

# The arrays grow fourfold, but by no more than this many bytes or a quarter, whichever is more.
_SPARE_BYTES = 1 << 25


class ColumnTable:
    """A column's row is its slot. Slots count from 1 in the order of arrival; 0 is no column's.

    It keeps the ``arrays`` that it is given. Beyond its ``size`` they are zero.
    """

    def __init__(self, n_features: int, columns: Array, arrays: Sequence[Array]) -> None:
        self.n_features, self.arrays = n_features, list(arrays)
        self._index = _indexed(columns, len(columns))

    @property
    def size(self) -> int:
        return int(self._index[2][0])

    @property
    def columns(self) -> Array:
        """The column in each slot from 1 on."""
        return self._index[1][1 : self.size]

    def filled(self) -> list[Array]:
        return [array[: self.size] for array in self.arrays]

    def find(self, columns: Array) -> Array:
        """Return the slots, with 0 for a column that has none."""
        slots = np.empty(len(columns), np.uint32)
        find_slots(self._index[0], columns.astype(np.uint32), slots)
        return slots

    def assign(self, columns: Array) -> Array:
        """Return the slots, with new ones where needed."""
        most = min(self.size + len(columns), self.n_features)
        if most + 2 > len(self._index[1]):
            self._index = _indexed(self.columns, most)
        slots = _assigned(self._index, columns)
        if self.size > len(self.arrays[-1]):
            self._grow()
        return slots

    def truncate(self, size: int) -> None:
        """Drop the columns that came since the table had this size."""
        for array in self.arrays:
            array[size : self.size] = 0.0
        self._index = _indexed(self.columns[: size - 1], size)

    def _grow(self) -> None:
        size, row_bytes = self.size, sum(array[0].nbytes for array in self.arrays)
        capacity = size + min(3 * size, max(_SPARE_BYTES // row_bytes, size // 4))
        for position, array in enumerate(self.arrays):  # One at a time, for a lower peak.
            grown = aligned_zeros(min(capacity, self.n_features + 1), array.shape[1])
            grown[: min(size, len(array))] = array[:size]
            self.arrays[position] = grown


def aligned_zeros(n_rows: int, width: int) -> Array:
    return padded_zeros(1, n_rows * width)[0, : n_rows * width].reshape(n_rows, width)


def _indexed(columns: Array, capacity: int) -> tuple[Array, Array, Array]:
    """Return a hash table that is at most half full with ``capacity`` columns, and its lists."""
    room = 1 << (capacity + 2).bit_length()
    index = np.zeros((2 * room, 2), np.uint32), np.zeros(room, np.uint32), np.ones(1, np.int64)
    _assigned(index, columns)
    return index


def _assigned(index: tuple[Array, Array, Array], columns: Array) -> Array:
    slots = np.empty(len(columns), np.uint32)
    assign_slots(index[0], columns.astype(np.uint32), slots, *index[1:])
    return slots


_GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # 2^64 / the golden ratio: Fibonacci hashing.
_LOOKAHEAD = 24


@helper
def _home(pairs: Array, column: int) -> np.int64:
    return np.int64(np.uint64(column) * _GOLDEN >> np.uint64(32)) & (len(pairs) - 1)


@helper
def _position(pairs: Array, columns: Array, k: int) -> np.uint64:
    """Return where ``columns[k]`` is, or else the free pair where it belongs."""
    prefetch(pairs, 2 * _home(pairs, columns[min(k + _LOOKAHEAD, len(columns) - 1)]))
    position = _home(pairs, columns[k])
    while (pairs[position, 0] != columns[k]) & (pairs[position, 1] != 0):
        position = (position + 1) & (len(pairs) - 1)
    return np.uint64(position)


@Kernel
def find_slots(pairs: Array, columns: Array, slots: Output) -> None:
    """Write the slot of each column, or 0."""
    for k in range(len(columns)):
        slots[k] = pairs[_position(pairs, columns, k), 1]


@Kernel
def assign_slots(pairs: Output, columns: Array, slots: Output, known: Output, size: Output) -> None:
    """Write the slot of each column. A new one is appended to the ``size[0]`` that are known."""
    count = size[0]
    for k in range(len(columns)):
        pair = pairs[_position(pairs, columns, k)]
        is_new = pair[1] == 0  # Too hard to predict for a branch.
        slots[k] = count if is_new else pair[1]
        pair[0], pair[1], known[count] = columns[k], slots[k], columns[k]
        count += is_new
    size[0] = count

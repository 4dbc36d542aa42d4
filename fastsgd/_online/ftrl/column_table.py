"""A matrix with a row for each column of X that has been seen, and none for the others."""

import numpy as np

from fastsgd._jit.compilation import Array, Kernel, Output, helper
from fastsgd._jit.lanes import padded_zeros, prefetch

# The matrix grows fourfold, but by no more than this many bytes or a quarter, whichever is more.
_SPARE_BYTES = 1 << 25
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # 2^64 / the golden ratio: Fibonacci hashing.
_LOOKAHEAD = 24


class ColumnTable:
    """A column's row is its slot. Slots count from 1 in the order of arrival; 0 is no column's.

    Beyond the table's ``size``, its ``values`` are zero.
    """

    def __init__(self, columns: Array, width: int) -> None:
        self.values = _aligned_zeros(1 + len(columns), width)
        self._index = _indexed(columns, len(columns))

    @property
    def size(self) -> int:
        return int(self._index[2][0])

    @property
    def columns(self) -> Array:
        """The column in each slot from 1 on."""
        return self._index[1][1 : self.size]

    @property
    def filled(self) -> Array:
        return self.values[: self.size]

    def find(self, columns: Array) -> Array:
        """Return the slots, with 0 for a column that has none."""
        return _slots(self._index, columns, False)

    def assign(self, columns: Array, n_features: int) -> Array:
        """Return the slots, with new ones where needed."""
        most = min(self.size + len(columns), n_features)
        if most + 2 > len(self._index[1]):
            self._index = _indexed(self.columns, most)
        slots = _slots(self._index, columns, True)
        if (size := self.size) > len(self.values):
            spare = min(3 * size, max(_SPARE_BYTES // self.values[0].nbytes, size // 4))
            grown = _aligned_zeros(size + spare, self.values.shape[1])
            grown[: len(self.values)] = self.values
            self.values = grown
        return slots

    def truncate(self, size: int) -> None:
        """Drop the columns that came since the table had this size."""
        self.values[size : self.size] = 0.0
        self._index = _indexed(self.columns[: size - 1], size)


def _aligned_zeros(n_rows: int, width: int) -> Array:
    return padded_zeros(1, n_rows * width)[0, : n_rows * width].reshape(n_rows, width)


def _indexed(columns: Array, capacity: int) -> tuple[Array, Array, Array]:
    """Return a hash table that is at most half full with ``capacity`` columns, and its lists."""
    room = 1 << (capacity + 2).bit_length()
    index = np.zeros((2 * room, 2), np.uint32), np.zeros(room, np.uint32), np.ones(1, np.int64)
    _slots(index, columns, True)
    return index


def _slots(index: tuple[Array, Array, Array], columns: Array, adds: bool) -> Array:
    slots = columns.astype(np.uint32)
    _look_up(*index, slots, adds)
    return slots


@helper
def _home(pairs: Array, column: int) -> np.int64:
    return np.int64(np.uint64(column) * _GOLDEN >> np.uint64(32)) & (len(pairs) - 1)


@Kernel
def _look_up(pairs: Output, known: Output, size: Output, columns: Output, adds: bool) -> None:
    """Replace each column by its slot. A new one gets 0, or joins the ``size[0]`` known ones."""
    for k in range(len(columns)):
        prefetch(pairs, 2 * _home(pairs, columns[min(k + _LOOKAHEAD, len(columns) - 1)]))
        column, position = columns[k], _home(pairs, columns[k])
        while (pairs[position, 0] != column) & (pairs[position, 1] != 0):
            position = (position + 1) & (len(pairs) - 1)
        slot = pairs[position, 1]
        if adds:
            count, is_new = size[0], slot == 0  # Too hard to predict for a branch.
            slot = np.uint32(count) if is_new else slot
            pairs[position, 0], pairs[position, 1], known[count] = column, slot, column
            size[0] = count + is_new
        columns[k] = slot

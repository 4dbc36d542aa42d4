"""A hash table from column numbers to slots, with linear probing.

It is a matrix of (column, slot) pairs with a power of two of rows. Slot 0 marks a free pair.
"""

import numpy as np

from fastsgd._compilation import Array, Kernel, Output, helper
from fastsgd.kernels._lanes import prefetch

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

"""How FTRL reads a row: centred on running means, and with an eye on jumps in scale."""

import math

import numpy as np

from fastsgd._jit.compilation import Array, helper
from fastsgd._jit.lanes import fence, prefetch_near
from fastsgd._jit.loss_calls import CompiledLoss, loss_terms
from fastsgd._jit.rows import Rows, stored
from fastsgd._online.ftrl.table import (
    COUNT,
    INTERCEPT,
    LINEAR,
    QUADRATIC,
    SQUARES,
    linear_for,
    weight_of,
)
from fastsgd._online.terms import JUMP, LOSS, MEMORY, WEIGHT

# The row in hand is a list of ``slots``, with these fields for each in ``entries``: its value, and
# its prox. The intercept comes first and the centred columns last.
VALUE, THRESHOLD, FACTOR = range(3)
# ``outputs`` has these rows. SHRINKAGE is minus the margin's derivative in log(STRENGTH).
TARGET, MARGIN, SHRINKAGE, SLOPE = range(4)


@helper
def prefetch_rows(X: Rows, next_row: int, later_row: int, table: Array) -> None:
    data, slots, indptr = X
    for entry in range(indptr[later_row], indptr[later_row + 1], 8):
        prefetch_near(data, entry)
        prefetch_near(slots, entry)
    for entry in stored(X, next_row):
        prefetch_near(table, np.int64(slots[entry]) * table.shape[1])


@helper
def read_row(
    X: Rows, index: int, centres: Array, uncentred: Array, slots: Array, entries: Array
) -> tuple[int, int]:
    """List a row's slots and values. Return where the centred ones start, and where they end."""
    count = 1
    slots[0], entries[0, VALUE] = INTERCEPT, 1.0
    for entry in stored(X, index):
        j, value = X[1][entry], X[0][entry]
        if j < len(centres) and not math.isnan(centres[j]):
            uncentred[j] = value
        elif value != 0:
            slots[count], entries[count, VALUE], count = j, value, count + 1
    first_centred = count
    for j in range(1, len(centres)):
        if not math.isnan(centres[j]):
            slots[count], entries[count, VALUE], count = j, uncentred[j] - centres[j], count + 1
    return first_centred, count


@helper
def is_jump(table: Array, j: int, square: float) -> bool:
    limit = JUMP * JUMP * table[j, SQUARES]
    return (square * min(table[j, COUNT], 1.0) > limit) & (limit > 0)  # Faded like the others.


@helper
def shrink_after_jump(
    column: Array,
    entry: Array,
    square: float,
    outputs: Array,
    stats: Array,
    loss: CompiledLoss,
    classifies: bool,
) -> None:
    """Scale a weight down as its column scales up (Ross, Mineiro and Langford, 2013).

    Else the new, far larger quadratic would hold it where it is. A numeric target that jumps
    along with it bears the weight out; a label cannot, as a wild margin may have the right sign.
    """
    n, kept = outputs.shape[1], math.sqrt(column[SQUARES] / (column[COUNT] * square))
    for k in range(n):
        weight = weight_of(column[LINEAR + k], entry[THRESHOLD], entry[FACTOR])
        target, before = outputs[TARGET, k], outputs[MARGIN, k]
        after = before - (1 - kept) * weight * entry[VALUE]
        harm = loss_terms(loss, target, after)[0] - loss_terms(loss, target, before)[0]
        if classifies | (harm <= JUMP * JUMP * stats[LOSS]):
            column[LINEAR + k] = linear_for(kept * weight, entry[THRESHOLD], entry[FACTOR])
            column[LINEAR + n + k] *= kept
            outputs[MARGIN, k] = after


@helper
def moved_centre(
    table: Array, j: int, n: int, entry: Array, centre: float, is_zero: bool, stats: Array
) -> float:
    """Return a column's running mean with this row in it, or NaN once it is mostly zero.

    From then on the column is measured from zero, and costs nothing in rows that lack it.
    """
    stays = not is_zero or 2 * table[j, COUNT] >= stats[MEMORY]
    shift = entry[VALUE] / stats[MEMORY] if stays else -centre
    entry[VALUE] -= shift
    table[j, COUNT] -= is_zero
    table[j, SQUARES] += 0.0 if stays else stats[WEIGHT] * shift * shift
    # The intercept makes up for the shift, in the latest model and in the average.
    factor = fence(entry[FACTOR] * (table[INTERCEPT, QUADRATIC] or 1.0))
    blend = table[j, QUADRATIC] * entry[FACTOR]
    for k in range(LINEAR, LINEAR + n):
        table[INTERCEPT, k] += shift * weight_of(table[j, k], entry[THRESHOLD], factor)
        table[INTERCEPT, n + k] += blend * shift * table[j, n + k]
    return centre + shift if stays else math.nan

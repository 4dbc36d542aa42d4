"""How FTRL reads a row: centred on running means, and with an eye on jumps in scale."""

import math

import numpy as np

from fastsgd._jit.compilation import Array, helper
from fastsgd._jit.lanes import fence, prefetch_near
from fastsgd._jit.loss_calls import CompiledLoss, loss_terms
from fastsgd._jit.rows import Rows
from fastsgd._online.ftrl.table import COUNT, LINEAR, QUADRATIC, SQUARES, Row, row_of, weight_of
from fastsgd._online.terms import MEMORY, WEIGHT

# The row in hand is a list of ``slots``, with these fields for each in ``entries``: its value, and
# its prox. The intercept comes first and the centred columns last.
VALUE, THRESHOLD, FACTOR = range(3)


@helper
def prefetch_rows(X: Rows, next_row: int, later_row: int, table: Array) -> None:
    """The later row is taken to be as long as the next."""
    data, slots, indptr = X
    gap = indptr[later_row] - indptr[next_row]
    for entry in range(indptr[next_row], indptr[next_row + 1]):
        prefetch_near(data, entry + gap)
        prefetch_near(slots, entry + gap)
        prefetch_near(table, slots[np.uint64(entry)] * table.shape[1])


@helper
def read_row(
    X: Rows, index: int, centres: Array, uncentred: Array, slots: Array, entries: Array
) -> np.int64:
    """List a row's slots and values after the intercept's, and return where the list ends.

    The values of centred columns go to ``uncentred`` instead.
    """
    (data, columns, indptr), count = X, np.int64(1)
    for entry in range(indptr[index], indptr[index + 1]):
        j, value = columns[np.uint64(entry)], data[np.uint64(entry)]
        if j < len(centres) and not math.isnan(centres[j]):
            uncentred[j] = value
        elif value != 0:
            slots[np.uint64(count)], row_of(entries, count)[VALUE], count = j, value, count + 1
    return count


@helper
def shrink_after_jump(
    column: Row,
    entry: Row,
    n: int,
    square: float,
    targets: Row,
    margins: Row,
    least_harm: float,
    loss: CompiledLoss,
) -> None:
    """Scale a weight down as its column scales up (Ross, Mineiro and Langford, 2013).

    Else the new, far larger quadratic would hold it where it is. A weight stays if that would add
    ``least_harm`` to the loss: the target has jumped along with the column.
    """
    kept = math.sqrt(column[SQUARES] / (column[COUNT] * square))
    for k in range(n):
        linear = column[LINEAR + k]
        lost = (1 - kept) * weight_of(linear, entry[THRESHOLD], 1.0)
        after = margins[k] - fence(lost * entry[FACTOR]) * entry[VALUE]
        harm = loss_terms(loss, targets[k], after)[0] - loss_terms(loss, targets[k], margins[k])[0]
        if not harm > least_harm:
            column[LINEAR + k], margins[k] = linear - lost, after
            column[LINEAR + n + k] *= kept


@helper
def moved_centre(
    column: Row, entry: Row, n: int, intercept: Row, centre: float, is_zero: bool, stats: Row
) -> float:
    """Return a column's running mean with this row in it, or NaN once it is mostly zero.

    From then on the column is measured from zero, and costs nothing in rows that lack it.
    """
    memory = stats[MEMORY]
    shift, earlier_weight = entry[VALUE] / memory, stats[WEIGHT] * (1 - 1 / memory)
    if is_zero and 2 * column[COUNT] < memory:
        shift, centre = -centre, math.nan
    if is_zero or column[COUNT] + 2 <= memory:
        # A column that may leave needs exact squares, or they would mark the first row's words.
        column[SQUARES] += earlier_weight * shift * shift
    entry[VALUE] -= shift
    column[COUNT] -= is_zero
    # The intercept makes up for the shift, in the latest model and in the average.
    factor = fence(entry[FACTOR] * (intercept[QUADRATIC] or 1.0))
    blend = column[QUADRATIC] * entry[FACTOR]
    for k in range(LINEAR, LINEAR + n):
        intercept[k] += shift * weight_of(column[k], entry[THRESHOLD], factor)
        intercept[n + k] += blend * shift * column[n + k]
    return centre + shift

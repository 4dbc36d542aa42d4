"""How FTRL reads a row: centred on running means, and with an eye on jumps in scale."""

import math
from typing import NamedTuple

from fastsgd._jit.compilation import Array, helper
from fastsgd._jit.lanes import prefetch_near
from fastsgd._jit.loss_calls import CompiledLoss, loss_terms
from fastsgd._jit.rows import Rows, stored
from fastsgd._online.ftrl.table import (
    COUNT,
    INTERCEPT,
    PULL,
    SQUARES,
    Table,
    drive_for,
    prox_of,
    scaled,
    weight_of,
)
from fastsgd._online.terms import JUMP, LOSS, MEMORY, WEIGHT, OnlineRule


class Row(NamedTuple):
    """The row in hand: the slots that it moves with their values, and a number for each output."""

    slots: Array
    values: Array
    weight: float
    targets: Array
    margins: Array
    slopes: Array


@helper
def prefetch_rows(X: Rows, next_row: int, later_row: int, arrays: tuple[Array, ...]) -> None:
    data, slots, indptr = X
    for entry in range(indptr[later_row], indptr[later_row + 1], 8):
        prefetch_near(data, entry)
        prefetch_near(slots, entry)
    for entry in stored(X, next_row):
        for array in arrays:
            prefetch_near(array, int(slots[entry]) * array.shape[1])


@helper
def read_row(
    X: Rows, index: int, centres: Array, uncentred: Array, slots: Array, values: Array
) -> int:
    """List the slots that a row moves and its values there, the intercept first. Count them."""
    count = 1
    slots[0], values[0] = INTERCEPT, 1.0
    for entry in stored(X, index):
        j, value = X[1][entry], X[0][entry]
        if j < len(centres) and not math.isnan(centres[j]):
            uncentred[j] = value
        elif value != 0:
            slots[count], values[count], count = j, value, count + 1
    for j in range(1, len(centres)):
        if not math.isnan(centres[j]):
            slots[count], values[count], count = j, uncentred[j] - centres[j], count + 1
    return count


@helper
def usual_weight(row: Row, stats: Array) -> float:
    return min(row.weight, stats[WEIGHT] / stats[MEMORY])


@helper
def is_jump(fields: Array, j: int, square: float) -> bool:
    limit = JUMP * JUMP * fields[j, SQUARES]
    return (square * min(fields[j, COUNT], 1.0) > limit) & (limit > 0)  # Faded like the others.


@helper
def shrink_after_jumps(
    row: Row, table: Table, stats: Array, loss: CompiledLoss, rule: OnlineRule
) -> None:
    """Scale a weight down as its column scales up (Ross, Mineiro and Langford, 2013).

    Else the new, far larger pull would hold it where it is. A numeric target that jumps
    along with it bears the weight out; a label cannot, as a wild margin may have the right sign.
    """
    fields, drive, lag = table
    for a in range(1, len(row.slots)):
        j, square = row.slots[a], usual_weight(row, stats) * row.values[a] ** 2
        if not is_jump(fields, j, square):
            continue
        factor = math.sqrt(fields[j, SQUARES] / (fields[j, COUNT] * square))
        prox = prox_of(fields[j, PULL], j, stats[WEIGHT], rule)
        for k, target in enumerate(row.targets):
            old, before = weight_of(drive[j, k], prox), row.margins[k]
            after = before - (1 - factor) * old * row.values[a]
            gain = loss_terms(loss, target, after)[0] - loss_terms(loss, target, before)[0]
            if rule.classifies or not gain > JUMP * JUMP * stats[LOSS]:
                drive[j, k], row.margins[k] = drive_for(factor * old, prox), after
                lag[j, k] *= factor


@helper
def recentre(
    row: Row, table: Table, stats: Array, rule: OnlineRule, centres: Array, uncentred: Array
) -> None:
    """Move the running means, with the intercept making up for it."""
    fields, drive, lag = table
    row.values[0], pull = rule.fit_intercept, fields[INTERCEPT, PULL] or 1.0
    for a in range(len(row.slots) - 1, 0, -1):
        j = row.slots[a]
        if j >= len(centres) or math.isnan(centres[j]):
            return
        value, uncentred[j] = uncentred[j], 0.0
        stays = value != 0 or 2 * fields[j, COUNT] >= stats[MEMORY]
        shift = row.values[a] / stats[MEMORY] if stays else -centres[j]
        prox = prox_of(fields[j, PULL], j, stats[WEIGHT], rule)
        pulled = scaled(prox, pull)
        for k in range(drive.shape[1]):
            drive[INTERCEPT, k] += shift * weight_of(drive[j, k], pulled)
            lag[INTERCEPT, k] += fields[j, PULL] * prox[1] * shift * lag[j, k]
        fields[j, COUNT] -= value == 0
        fields[j, SQUARES] += 0.0 if stays else stats[WEIGHT] * shift * shift
        row.values[a] = value - (centres[j] + shift)
        centres[j] = centres[j] + shift if stays else math.nan

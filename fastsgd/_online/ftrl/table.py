"""What FTRL-Proximal (McMahan, 2011) keeps for one column, and how that ages.

Each weight is the minimiser of its summed gradients, the penalty, and a proximal pull
towards its earlier values:

    w = soft_threshold(drive, l1 * W) / (pull + l2 * W)

where W is the weight of all rows. So penalties are lazy and zeros exact.
"""

import math
from typing import TypeAlias

from numba.extending import register_jitable

from fastsgd._jit.compilation import Array, Kernel, Output, helper
from fastsgd._jit.lanes import fence
from fastsgd._jit.rows import Rows
from fastsgd._online.terms import ROWS, WEIGHT, OnlineRule

# Three matrices with a row for each column: the fields below, which all outputs share, and for
# each output the drive and the lag (the average of the iterates less the latest). While a column
# has no pull, its drive is its weight. Row INTERCEPT is a column of ones that is not penalised.
Table: TypeAlias = tuple[Array, Array, Array]
PULL, SQUARES, COUNT, LAST_WEIGHT, LAST_ROW = range(5)  # The last two are of its latest visit.
N_FIELDS = 5
INTERCEPT = 0
# For one output the three are stored side by side in one matrix, whose rows are cache lines.
PACKED_WIDTH = 8

Prox: TypeAlias = tuple[float, float]  # the threshold and the factor that make a drive a weight

LEAST_FADE = 1e-30  # Keeps an unpenalised weight from becoming 0 / 0 while its column is absent.


@register_jitable(inline="always")
def unpacked(packed: Array) -> Table:
    rows = packed.reshape(len(packed), PACKED_WIDTH)  # Known widths compile the output loops away.
    return (
        rows[:, :N_FIELDS],
        rows[:, N_FIELDS : N_FIELDS + 1],
        rows[:, N_FIELDS + 1 : N_FIELDS + 2],
    )


@helper
def prox_of(pull: float, j: int, total_weight: float, rule: OnlineRule) -> Prox:
    penalised = total_weight * ((j != INTERCEPT) & (pull != 0))
    return rule.l1 * penalised, 1 / (pull + (pull == 0) + rule.l2 * penalised)


@helper
def weight_of(drive: float, prox: Prox) -> float:
    return (drive - min(max(drive, -prox[0]), prox[0])) * prox[1]


@helper
def scaled(prox: Prox, factor: float) -> Prox:
    """Return the prox that gives ``factor`` times the weight, where factor * drive may overflow."""
    return prox[0], fence(factor * prox[1])


@helper
def drive_for(weight: float, prox: Prox) -> float:
    return weight / prox[1] + math.copysign(prox[0], weight) * (weight != 0)


@helper
def _ageing(
    fields: Array, j: int, stats: Array, rule: OnlineRule
) -> tuple[float, float, Prox, Prox]:
    """Return how far the rows up to a column's latest visit have faded, their share of the
    weight now, and the column's prox then and now."""
    pull, fade = fields[j, PULL], 1.0
    if rule.decay < 1 and pull > 0:
        fade = max(fence(rule.decay) ** (stats[ROWS] - fields[j, LAST_ROW]), LEAST_FADE)
    then = prox_of(pull, j, fields[j, LAST_WEIGHT], rule)
    share = fade * fields[j, LAST_WEIGHT] / max(stats[WEIGHT], 1e-300)
    return fade, share, then, prox_of(fade * pull, j, stats[WEIGHT], rule)


@helper
def _aged_lag(lag: float, share: float, change: float) -> float:
    """Iterate t counts t times in the average. This is exact for a weight that fell as 1 / t."""
    return share * (share * lag - change)


@helper
def catch_up(table: Table, j: int, stats: Array, rule: OnlineRule) -> Prox:
    """Apply the penalty and the forgetting that a column missed while it was absent."""
    fields, drive, lag = table
    fade, share, then, now = _ageing(fields, j, stats, rule)
    for k in range(drive.shape[1]):
        before, after = drive[j, k], fade * drive[j, k]
        drive[j, k] = after
        lag[j, k] = _aged_lag(lag[j, k], share, weight_of(after, now) - weight_of(before, then))
    if rule.decay < 1:
        fields[j, PULL] *= fade
        fields[j, SQUARES] *= fade
        fields[j, COUNT] *= fade
    fields[j, LAST_WEIGHT], fields[j, LAST_ROW] = stats[WEIGHT], stats[ROWS]
    return now


@Kernel
def averaged_products(
    X: Rows,
    first_slot: int,
    rule: OnlineRule,
    stats: Array,
    arrays: tuple[Array, ...],
    several_outputs: int | None,
    out: Output,
) -> None:
    """Add X @ averaged weights to ``out``. The indices of X are rows of the table.

    Entries before ``first_slot`` are left out.
    """
    data, slots, indptr = X
    fields, drive, lag = unpacked(arrays[0]) if several_outputs is None else arrays
    for row in range(len(out)):
        for entry in range(indptr[row], indptr[row + 1]):
            j = slots[entry]
            if not first_slot <= j < len(lag):
                continue
            fade, share, then, now = _ageing(fields, j, stats, rule)
            # As far as the L2 penalty outweighs the pull, the iterate is an average already.
            blend = fade * fields[j, PULL] * now[1]
            for k in range(drive.shape[1]):
                latest = weight_of(fade * drive[j, k], now)
                behind = _aged_lag(lag[j, k], share, latest - weight_of(drive[j, k], then))
                average = latest + blend * behind if latest or not now[0] else 0.0
                out[row, k] += fence(data[entry] * average)  # Rounds as SciPy does with coef_.


@helper
def note_in_journal(table: Table, j: int, journal: Array) -> None:
    """Append a row's number and values. ``journal[0, 0]`` counts the entries after it."""
    fields, drive, lag = table
    journal[0, 0] += 1
    entry, n_outputs = journal[int(journal[0, 0])], drive.shape[1]
    entry[0] = j
    for field in range(N_FIELDS):
        entry[1 + field] = fields[j, field]
    for k in range(n_outputs):
        entry[1 + N_FIELDS + k] = drive[j, k]
    for k in range(n_outputs):
        entry[1 + N_FIELDS + n_outputs + k] = lag[j, k]

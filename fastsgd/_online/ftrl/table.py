"""What FTRL-Proximal (McMahan, 2011) keeps for one column, and how that ages.

Each weight minimises its summed gradients, the penalty of all rows, and a quadratic that ties it
to its earlier values:

    w = soft_threshold(linear, lasso) / (quadratic + ridge)

So penalties are lazy and zeros exact. For a stated alpha, lasso and ridge are l1 and l2 times the
weight of all rows. For an automatic one they follow the column's own scale.
"""

import math
from typing import TypeAlias

import numpy as np

from fastsgd._jit.compilation import Array, Kernel, Output, helper
from fastsgd._jit.lanes import fence
from fastsgd._jit.rows import Rows
from fastsgd._online.terms import N_STATS, ROWS, WEIGHT, OnlineRule

# The table has a row for each column of X. Its first fields serve all outputs: SQUARES and COUNT
# sum over the non-zeros, SCALE is their ratio, and the LAST two date the latest visit. Each of the
# n outputs k has its linear term at LINEAR + k, and at LINEAR + n + k its average iterate less its
# latest. While QUADRATIC is zero, the linear term is the weight. One output fills a cache line.
QUADRATIC, SQUARES, COUNT, LAST_WEIGHT, LAST_ROW, SCALE, LINEAR = range(7)
INTERCEPT = 0  # The row of a column of ones that is not penalised.

# Beside the running statistics: the mean number of non-zeros in a row; the stated penalty; and
# for an automatic one the lasso per root of SQUARES, the ridge per SCALE, and what tunes that.
ENTRIES, L1, L2, LASSO, RIDGE, STRENGTH, STRENGTH_SQUARES = range(N_STATS, N_STATS + 7)
N_FTRL_STATS = STRENGTH_SQUARES + 1

Prox: TypeAlias = tuple[float, float]  # the threshold and the factor that give a weight

LEAST_FADE = 1e-30  # Keeps an unpenalised weight from becoming 0 / 0 while its column is absent.


@helper
def prox_of(table: Array, j: int, fade: float, total_weight: float, stats: Array) -> Prox:
    quadratic = fade * table[j, QUADRATIC]
    if (quadratic == 0) | (j == INTERCEPT):
        return 0.0, 1 / (quadratic + (quadratic == 0))
    lasso = stats[L1] * total_weight
    if stats[LASSO]:
        lasso = stats[LASSO] * math.sqrt(fade * table[j, SQUARES])
    return lasso, 1 / (quadratic + stats[L2] * total_weight + stats[RIDGE] * table[j, SCALE])


@helper
def weight_of(linear: float, threshold: float, factor: float) -> float:
    return (linear - min(max(linear, -threshold), threshold)) * factor


@helper
def linear_for(weight: float, threshold: float, factor: float) -> float:
    return weight / factor + math.copysign(threshold, weight) * (weight != 0)


@helper
def _ageing(table: Array, j: int, stats: Array, decay: float) -> tuple[float, float, Prox, Prox]:
    """Return how far the rows up to a column's latest visit have faded, their share of the
    weight now, and the column's prox then and now."""
    fade, last_weight = 1.0, table[j, LAST_WEIGHT]
    if decay < 1 and table[j, QUADRATIC] > 0:
        fade = max(fence(decay) ** (stats[ROWS] - table[j, LAST_ROW]), LEAST_FADE)
    then = prox_of(table, j, 1.0, last_weight, stats)
    share = fade * last_weight / max(stats[WEIGHT], 1e-300)
    return fade, share, then, prox_of(table, j, fade, stats[WEIGHT], stats)


@helper
def _aged(linear: float, behind: float, ageing: tuple) -> tuple[float, float]:
    """Return the latest weight, and the average less that.

    Iterate t counts t times in the average. This is exact for a weight that fell as 1 / t.
    """
    fade, share, then, now = ageing
    latest = weight_of(fade * linear, now[0], now[1])
    return latest, share * (share * behind - (latest - weight_of(linear, then[0], then[1])))


@helper
def catch_up(table: Array, j: int, n: int, stats: Array, decay: float) -> Prox:
    """Apply the penalty and the forgetting that a column missed while it was absent."""
    ageing, row = _ageing(table, j, stats, decay), table[j]
    for k in range(LINEAR, LINEAR + n):
        row[n + k] = _aged(row[k], row[n + k], ageing)[1]
        row[k] *= ageing[0]
    for field in range(COUNT + 1):
        row[field] *= ageing[0]
    row[LAST_WEIGHT], row[LAST_ROW] = stats[WEIGHT], stats[ROWS]
    return ageing[3]


@Kernel
def catch_up_all(table: Output, stats: Array, rule: OnlineRule) -> None:
    for j in range(len(table)):
        catch_up(table, j, (table.shape[1] - LINEAR) // 2, stats, rule.decay)


@Kernel
def averaged_products(
    X: Rows, first_slot: int, rule: OnlineRule, stats: Array, table: Array, out: Output
) -> None:
    """Add X @ averaged weights to ``out``. The indices of X are rows of the table.

    Entries before ``first_slot`` are left out.
    """
    (data, slots, indptr), n = X, out.shape[1]
    for row in range(len(out)):
        for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            j = slots[entry]
            if not first_slot <= j < len(table):
                continue
            ageing = _ageing(table, j, stats, rule.decay)
            fade, _, _, (threshold, factor) = ageing
            # As far as the ridge outweighs the quadratic, the iterate is an average already.
            blend = fade * table[j, QUADRATIC] * factor
            if rule.auto_alpha and blend:  # So it is while its steps still fall as 1 / t.
                blend *= 1 - math.sqrt(stats[ENTRIES] / max(fade * table[j, COUNT], stats[ENTRIES]))
            for k in range(n):
                latest, behind = _aged(table[j, LINEAR + k], table[j, LINEAR + n + k], ageing)
                average = latest + blend * behind if latest or not threshold else 0.0
                out[row, k] += fence(data[entry] * average)  # Rounds as SciPy does with coef_.

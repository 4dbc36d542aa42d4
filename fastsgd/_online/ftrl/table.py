"""What FTRL-Proximal (McMahan, 2011) keeps for one column, and how that ages.

Each weight minimises its summed gradients, the penalty of all rows, and a quadratic that ties it
to its earlier values:

    w = soft_threshold(linear, lasso) / (quadratic + ridge)

So penalties are lazy and zeros exact. For a stated alpha, lasso and ridge are l1 and l2 times the
weight of all rows. For an automatic one they follow the column's own scale.
"""

import math
from typing import Any, TypeAlias

import numba
import numpy as np
from numba.core import cgutils
from numba.extending import intrinsic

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

Row: TypeAlias = Any  # from `row_of`
Prox: TypeAlias = tuple[float, float]  # the threshold and the factor that give a weight

LEAST_FADE = 1e-30  # Keeps an unpenalised weight from becoming 0 / 0 while its column is absent.


@intrinsic
def row_of(typing_context: Any, matrix: Any, row: Any) -> Any:
    """Return the address of a row. It compiles and runs far quicker than ``matrix[row]``."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        array = context.make_array(matrix)(context, builder, values[0])
        n_rows, width = cgutils.unpack_tuple(builder, array.shape)
        if numba.config.BOUNDSCHECK:
            cgutils.do_boundscheck(context, builder, values[1], n_rows)
        return builder.gep(array.data, [builder.mul(values[1], width)])

    return numba.types.CPointer(numba.float64)(matrix, numba.int64), generate


@helper
def prox_of(column: Row, is_penalised: bool, fade: float, total_weight: float, stats: Row) -> Prox:
    quadratic = fade * column[QUADRATIC]
    if quadratic == 0 or not is_penalised:
        return 0.0, 1 / (quadratic or 1.0)
    lasso = stats[L1] * total_weight
    if stats[LASSO]:
        lasso = stats[LASSO] * math.sqrt(fade * column[SQUARES])
    return lasso, 1 / (quadratic + stats[L2] * total_weight + stats[RIDGE] * column[SCALE])


@helper
def weight_of(linear: float, threshold: float, factor: float) -> float:
    return (linear - min(max(linear, -threshold), threshold)) * factor


@helper
def catch_up(column: Row, is_penalised: bool, n: int, stats: Row, decay: float) -> Prox:
    """Apply the penalty and the forgetting that a column missed while it was absent.

    Iterate t counts t times in the average. This is exact for a weight that fell as 1 / t.
    """
    fade, last_weight, total_weight = 1.0, column[LAST_WEIGHT], stats[WEIGHT]
    if decay < 1 and column[QUADRATIC] > 0:
        fade = max(fence(decay) ** (stats[ROWS] - column[LAST_ROW]), LEAST_FADE)
    share = fade * last_weight / max(total_weight, 1e-300)
    threshold, factor = prox_of(column, is_penalised, fade, total_weight, stats)
    if fade == 1 and stats[L1] + stats[L2] == 0:
        for k in range(LINEAR + n, LINEAR + 2 * n):
            column[k] *= share * share
    else:
        old_threshold, old_factor = prox_of(column, is_penalised, 1.0, last_weight, stats)
        for k in range(LINEAR, LINEAR + n):
            before, column[k] = weight_of(column[k], old_threshold, old_factor), fade * column[k]
            change = weight_of(column[k], threshold, factor) - before
            column[n + k] = share * (share * column[n + k] - change)
        for field in range(COUNT + 1):
            column[field] *= fade
    column[LAST_WEIGHT], column[LAST_ROW] = total_weight, stats[ROWS]
    return threshold, factor


@Kernel
def catch_up_all(table: Output, stats: Array, rule: OnlineRule) -> None:
    n = (table.shape[1] - LINEAR) // 2
    for j in range(len(table)):
        catch_up(row_of(table, j), j != INTERCEPT, n, row_of(stats, 0), rule.decay)


@Kernel
def averaged_products(
    X: Rows,
    first_slot: int,
    rule: OnlineRule,
    all_stats: Array,
    table: Array,
    scratch: Output,
    out: Output,
) -> None:
    """Add X @ averaged weights to ``out``. The indices of X are rows of the table.

    Entries before ``first_slot`` are left out. ``scratch`` has room for a row of the table.
    """
    (data, slots, indptr), n = X, out.shape[1]
    stats, column = row_of(all_stats, 0), row_of(scratch, 0)
    for row in range(len(out)):
        for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            j = slots[entry]
            if not first_slot <= j < len(table):
                continue
            for field in range(LINEAR + 2 * n):
                column[field] = row_of(table, j)[field]
            threshold, factor = catch_up(column, j != INTERCEPT, n, stats, rule.decay)
            # As far as the ridge outweighs the quadratic, the iterate is an average already.
            blend = column[QUADRATIC] * factor
            if rule.auto_alpha and blend:  # So it is while its steps still fall as 1 / t.
                blend *= 1 - math.sqrt(stats[ENTRIES] / max(column[COUNT], stats[ENTRIES]))
            for k in range(n):
                latest = weight_of(column[LINEAR + k], threshold, factor)
                average = (
                    latest + blend * column[LINEAR + n + k] if latest or not threshold else 0.0
                )
                out[row, k] += fence(data[entry] * average)  # Rounds as SciPy does with coef_.

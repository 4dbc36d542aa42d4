"""The cumulative L1 penalty of Tsuruoka, Tsujii and Ananiadou (2009).

Each weight owes the penalty of all updates so far, less what it has paid. The
weights here are stored divided by a shared ``scale`` (see `descend`). Updates
write to a ledger, from which a column of sparse data that was left out of many
of them catches up to exactly where dense data would have taken it.
"""

import math

from fastsgd._compilation import Array, helper

# Ledger entry k describes the first k updates of a kernel call: the penalty summed as it is, in
# stored units, and in stored units times the averaging weight; then update k's scale and weight.
OWED, OWED_STORED, OWED_AVERAGED, SCALE, AVERAGING_WEIGHT = range(5)
LEDGER_WIDTH = 5


@helper
def record(ledger: Array, k: int, penalty: float, scale: float, averaging_weight: float) -> None:
    ledger[k, OWED] = ledger[k - 1, OWED] + penalty
    ledger[k, OWED_STORED] = ledger[k - 1, OWED_STORED] + penalty / scale
    ledger[k, OWED_AVERAGED] = ledger[k - 1, OWED_AVERAGED] + averaging_weight * penalty / scale
    ledger[k, SCALE] = scale
    ledger[k, AVERAGING_WEIGHT] = averaging_weight


@helper
def truncation(weight: float, paid: float, owed: float, scale: float) -> float:
    """Return the change that collects a weight's debt, stopping at zero."""
    if weight > 0:
        return -min(weight, (owed + paid) / scale)
    if weight < 0:
        return min(-weight, (owed - paid) / scale)
    return 0.0


@helper
def missed_truncations(
    weight: float, ledger: Array, since: int, until: int
) -> tuple[float, float, float]:
    """Return the changes to a weight, its payments and its average that it missed."""
    size, sign = abs(weight), -math.copysign(1.0, weight)
    last, beyond = since, until + 1  # Find the last update that leaves it above zero.
    while beyond - last > 1:
        middle = until if beyond > until else (last + beyond) // 2
        if ledger[middle, OWED_STORED] - ledger[since, OWED_STORED] < size:
            last = middle
        else:
            beyond = middle
    change = ledger[last, OWED_STORED] - ledger[since, OWED_STORED]
    paid = ledger[last, OWED] - ledger[since, OWED]
    averaged = ledger[last, OWED_AVERAGED] - ledger[since, OWED_AVERAGED]
    if last < until:
        paid += (size - change) * ledger[beyond, SCALE]
        averaged += (size - change) * ledger[beyond, AVERAGING_WEIGHT]
        change = size
    return sign * change, sign * paid, sign * averaged

"""The cumulative L1 penalty of Tsuruoka, Tsujii and Ananiadou (2009).

Each weight owes the penalty of all updates so far, less what it has paid. The
weights here are stored divided by a shared ``scale`` (see `descend`). Updates
write to a ledger, from which a column of sparse data that was left out of many
of them catches up to exactly where dense data would have taken it. The other
optimizers truncate as they step, and use the ledger only for the steps that a column missed.
"""

import math
from typing import NamedTuple

from fastsgd._jit.compilation import Array, helper
from fastsgd._jit.rows import Rows, by_layout, is_sparse, list_columns, listed_column, stored
from fastsgd._sgd.averaging import Average, averaging_weight, move
from fastsgd._sgd.gradients import Batch
from fastsgd._sgd.layouts import Model, n_outputs
from fastsgd._sgd.optimizers import Moments, resting_gain

# Ledger entry k describes the first k updates of a kernel call: the penalty summed as it is, in
# stored units, and in stored units times the averaging weight; then update k's scale and weight.
OWED, OWED_STORED, OWED_AVERAGED, SCALE, AVERAGING_WEIGHT = range(5)
LEDGER_WIDTH = 5


class Lasso(NamedTuple):
    paid: Array  # by each weight; the total owed is in the place of the intercepts
    ledger: Array
    settled: Array  # the entry of the ledger that each column has reached
    columns: Array  # room to list those of a batch


@helper
def open_ledger(lasso: Lasso, model: Model) -> None:
    lasso.ledger[0, OWED] = lasso.paid[model.size]
    lasso.ledger[0, OWED_STORED] = lasso.ledger[0, OWED_AVERAGED] = 0.0
    for column in range(len(lasso.settled)):
        lasso.settled[column] = 0


@helper
def catch_up_batch(
    lasso: Lasso,
    X: Rows,
    batch: Batch,
    step: int,
    model: Model,
    moments: Moments | None,
    average: Average | None,
) -> int:
    """List the columns of a batch, collect what they owe, and return their count."""
    n_listed = list_columns(X, batch.order[batch.start : batch.stop], lasso.columns)
    _catch_up(lasso, X, n_listed, step, model, moments, average)
    return n_listed


@helper
def catch_up_all(
    lasso: Lasso, X: Rows, step: int, model: Model, moments: Moments | None, average: Average | None
) -> None:
    """Collect what all columns owe. The stored units may then change."""
    _catch_up(lasso, X, len(lasso.columns), step, model, moments, average)
    lasso.ledger[step, OWED_STORED] = lasso.ledger[step, OWED_AVERAGED] = 0.0
    for k in range(n_outputs(model)):
        lasso.paid[model.size + k] = lasso.ledger[step, OWED]


@helper
def _catch_up(
    lasso: Lasso,
    X: Rows,
    n_listed: int,
    step: int,
    model: Model,
    moments: Moments | None,
    average: Average | None,
) -> None:
    """Make the truncations that the listed columns missed before ``step``."""
    paid, ledger, settled, columns = lasso
    for position in range(n_listed if is_sparse(X) else 0):
        column = listed_column(X, columns, n_listed, position)
        since, settled[column] = settled[column], step
        for k in range(n_outputs(model)):
            j = column * n_outputs(model) + k
            if since < step and model.values[j] != 0:
                gain = 1.0 if moments is None else resting_gain(moments, model, column, k)
                change, payment, weighted = _missed(model.values[j], gain, ledger, since, step)
                move(model, j, change, average, weighted)
                if moments is None:
                    paid[j] += payment


def _settle_batch(X: Rows, lasso: Lasso, batch: Batch, step: int) -> None:
    for position in range(batch.start, batch.stop):
        for entry in stored(X, batch.order[position]):
            lasso.settled[X[1][entry]] = step + 1


# Note that an optimizer has truncated the columns of a batch in this step.
settle_batch = by_layout(lambda X, lasso, batch, step: None, _settle_batch)


@helper
def enter_penalty(
    lasso: Lasso, step: int, penalty: float, scale: float, average: Average | None
) -> None:
    before, entry, weight = lasso.ledger[step], lasso.ledger[step + 1], averaging_weight(average)
    entry[OWED] = before[OWED] + penalty
    entry[OWED_STORED] = before[OWED_STORED] + penalty / scale
    entry[OWED_AVERAGED] = before[OWED_AVERAGED] + weight * penalty / scale
    entry[SCALE], entry[AVERAGING_WEIGHT] = scale, weight


@helper
def truncate(
    lasso: Lasso,
    X: Rows,
    n_listed: int,
    step: int,
    model: Model,
    scale: float,
    average: Average | None,
) -> None:
    """Collect from the listed columns, once the penalty of this step is in the ledger."""
    (paid, ledger, settled, columns), weight = lasso, averaging_weight(average)
    owed = ledger[step + 1, OWED]
    for position in range(n_listed):
        column = listed_column(X, columns, n_listed, position)
        settled[column] = step + 1
        for k in range(n_outputs(model)):
            j = column * n_outputs(model) + k
            change = _truncation(model.values[j], paid[j], owed, scale)
            move(model, j, change, average, weight * change)
            paid[j] += scale * change


@helper
def _truncation(weight: float, paid: float, owed: float, scale: float) -> float:
    """Return the change that collects a weight's debt, stopping at zero."""
    if weight > 0:
        return -min(weight, (owed + paid) / scale)
    if weight < 0:
        return min(-weight, (owed - paid) / scale)
    return 0.0


@helper
def _missed(
    weight: float, gain: float, ledger: Array, since: int, until: int
) -> tuple[float, float, float]:
    """Return the changes to a weight, its payments and its average that it missed."""
    size, sign = abs(weight) / gain, -math.copysign(1.0, weight)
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
    return sign * gain * change if last == until else -weight, sign * paid, sign * gain * averaged

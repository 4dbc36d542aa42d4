"""One call of `descend`: the state that it works on, and the progress that comes of it."""

from typing import Any

import numpy as np

from fastsgd._compilation import Array
from fastsgd.kernels._averaging import Average
from fastsgd.kernels._descent import Rule, descend
from fastsgd.kernels._gradients import Factored, Gradient, OneRow, Summed
from fastsgd.kernels._lanes import padded_zeros
from fastsgd.kernels._matrices import Matrix, as_rows
from fastsgd.kernels._models import Packing
from fastsgd.kernels._optimizers import SGD, Moments
from fastsgd.kernels._progress import Progress
from fastsgd.kernels._quads import QUAD
from fastsgd.kernels._slopes import PassiveAggressive, RowLoss
from fastsgd.kernels._truncation import LEDGER_WIDTH, OWED, Lasso
from fastsgd.losses import CompiledLoss


def run_slice(
    X: Matrix,
    y: Array,
    weights: Array,
    start: Progress,
    loss: RowLoss,
    rule: Rule,
    order: Array,
    rates: Array,
    steps: range,
) -> tuple[Progress, Any, float]:
    """Make the updates numbered ``steps``; return the new state, and the losses and weight seen."""
    packing = Packing(start.model.shape, sparse=not isinstance(X, np.ndarray))
    model, gradient = (
        packing.model(start.model),
        _gradient(packing, min(rule.batch_size, len(order))),
    )
    moments = _moments(packing, start, steps) if rule.optimizer != SGD else None
    lasso = _lasso(packing, start, steps) if rule.l1 and moments is None else None
    average = _average(packing, rule, steps) if rule.average_from >= 0 else None
    if rule.passive_aggressive and isinstance(loss, CompiledLoss):
        loss = PassiveAggressive(loss, rule.passive_aggressive)

    data = as_rows(X), y, weights, rule.weight_scale
    descend(data, order, rates, loss, rule, model, gradient, lasso, moments, average)

    end = Progress(
        packing.unpack(model.values),
        start.steps + len(steps),
        None if lasso is None else _payments(packing, lasso),
        None if moments is None else np.array([*map(packing.unpack, moments.values)]),
        *_new_average(packing, start, average, len(steps)),
    )
    weight, losses = gradient.seen[0], gradient.seen[1 : 1 + packing.n_outputs]
    return end, losses if start.model.ndim == 2 else float(losses[0]), float(weight)


def _gradient(packing: Packing, batch_size: int) -> Gradient:
    seen = padded_zeros(1, 1 + packing.n_outputs)[0]
    if batch_size == 1:
        return OneRow(padded_zeros(1, packing.n_outputs), seen)
    if not packing.sparse:
        return Summed(padded_zeros(QUAD, packing.n_outputs), seen, batch_size, packing.pack(None))
    if packing.n_outputs == 1:
        return Factored(np.zeros((batch_size, 1)), seen, batch_size)
    return Factored(padded_zeros(batch_size, packing.n_outputs), seen, batch_size)


def _moments(packing: Packing, start: Progress, steps: range) -> Moments:
    values = packing.zeros(2)
    if start.moments is not None:
        for moment, vector in zip(start.moments, values, strict=True):
            packing.pack(moment, vector)
    return Moments(values, packing.pack(None), steps.start)


def _lasso(packing: Packing, start: Progress, steps: range) -> Lasso:
    paid, ledger = packing.pack(start.paid), np.zeros((len(steps) + 1, LEDGER_WIDTH))
    ledger[0, OWED] = paid[packing.size]  # The total owed is kept in the place of the intercept.
    settled, columns = np.zeros((2, packing.stride), np.int64)
    return Lasso(paid, ledger, settled, columns)


def _payments(packing: Packing, lasso: Lasso) -> Array:
    lasso.paid[packing.size :] = lasso.ledger[-1, OWED]
    return packing.unpack(lasso.paid)


def _average(packing: Packing, rule: Rule, steps: range) -> Average:
    return Average(
        packing.pack(None), padded_zeros(1, 1)[0], max(rule.average_from - steps.start, 0)
    )


def _new_average(
    packing: Packing, start: Progress, average: Average | None, n_steps: int
) -> tuple[Array | None, int]:
    """Return the average of all iterates so far, and their count."""
    if average is None or average.first_step >= n_steps:
        return start.average, start.n_averaged
    count = start.n_averaged + n_steps - average.first_step
    with np.errstate(all="ignore"):
        earlier = 0.0 if start.average is None else start.n_averaged * start.average
        return (earlier + packing.unpack(average.total)) / count, count

"""The state that `descend` works on: unpacked from a `Progress`, and packed into the next."""

from typing import Any

import numpy as np

from fastsgd._jit.compilation import Array
from fastsgd._jit.lanes import padded_zeros
from fastsgd._jit.loss_calls import CompiledLoss
from fastsgd._jit.matrices import Matrix, as_rows
from fastsgd._jit.quads import QUAD
from fastsgd._sgd.averaging import Average
from fastsgd._sgd.descent import Rule, descend
from fastsgd._sgd.gradients import Factored, Gradient, OneRow, Summed
from fastsgd._sgd.layouts import Packing
from fastsgd._sgd.optimizers import SGD, Moments
from fastsgd._sgd.progress import Progress
from fastsgd._sgd.slopes import PassiveAggressive, RowLoss
from fastsgd._sgd.truncation import LEDGER_WIDTH, OWED, Lasso


class Descent:
    """One thread's descent from ``start``, on a copy of its model or on the vector ``values``."""

    def __init__(
        self,
        data: tuple[Matrix, Array, Array],
        start: Progress,
        loss: RowLoss,
        rule: Rule,
        values: Array | None = None,
    ) -> None:
        X, y, weights = data
        if rule.passive_aggressive and isinstance(loss, CompiledLoss):
            loss = PassiveAggressive(loss, rule.passive_aggressive)
        self._data = as_rows(X), y, weights, rule.weight_scale
        self._start, self._loss, self._rule = start, loss, rule
        self._packing = packing = Packing.of(X, start.model)
        self._model = packing.model(packing.pack(start.model) if values is None else values)
        self._seen = padded_zeros(1, 1 + packing.n_outputs)[0]
        self._gradient = _gradient(packing, rule.batch_size, self._seen)
        self._n_steps = self._n_averaged = 0
        self._moments = self._paid = self._total = None
        if rule.optimizer != SGD:
            self._moments = _packed_moments(packing, start.moments)
        elif rule.l1:
            self._paid = packing.pack(start.paid)
        if rule.average_from >= 0:
            self._total = packing.pack(None)

    def run(self, order: Array, rates: Array, steps: range, scale: float) -> tuple[float, bool]:
        """Make the updates numbered ``steps``. Return what `descend` does."""
        packing, rule = self._packing, self._rule
        lasso = moments = average = None
        if self._paid is not None:
            lasso = _lasso(packing, self._paid, len(steps))
        if self._moments is not None:
            moments = Moments(self._moments, packing.pack(None), steps.start)
        if self._total is not None:
            average = Average(self._total, padded_zeros(1, 1)[0], rule.average_from - steps.start)
            self._n_averaged += len(range(max(steps.start, rule.average_from), steps.stop))
        state = self._model, self._gradient, lasso, moments, average
        outcome = descend(self._data, order, rates, self._loss, rule, *state, scale)
        self._n_steps += len(steps)
        if lasso is not None:
            lasso.paid[packing.size :] = lasso.ledger[-1, OWED]
        return outcome

    def seen(self) -> tuple[Any, float]:
        """Return the sums of the losses, one for each output, and of the sample weights."""
        losses = self._seen[1 : 1 + self._packing.n_outputs]
        return losses if self._start.model.ndim == 2 else float(losses[0]), float(self._seen[0])

    @np.errstate(all="ignore")
    def progress(self, scale: float) -> Progress:
        """End the descent."""
        start, unpack = self._start, self._packing.unpack
        if scale != 1:
            self._model.values[: self._packing.size] *= scale
        paid = None if self._paid is None else unpack(self._paid)
        moments = None if self._moments is None else np.array([*map(unpack, self._moments)])
        average, count = start.average, start.n_averaged + self._n_averaged
        if self._total is not None and self._n_averaged:
            earlier = 0.0 if average is None else start.n_averaged * average
            average = (earlier + unpack(self._total)) / count
        model, steps = unpack(self._model.values), start.steps + self._n_steps
        return Progress(model, steps, paid, moments, average, count)


def _gradient(packing: Packing, batch_size: int, seen: Array) -> Gradient:
    if batch_size == 1:
        return OneRow(padded_zeros(1, packing.n_outputs), seen)
    if not packing.sparse:
        return Summed(padded_zeros(QUAD, packing.n_outputs), seen, batch_size, packing.pack(None))
    if packing.n_outputs == 1:
        return Factored(np.zeros((batch_size, 1)), seen, batch_size)
    return Factored(padded_zeros(batch_size, packing.n_outputs), seen, batch_size)


def _packed_moments(packing: Packing, moments: Array | None) -> Array:
    vectors = packing.zeros(2)
    if moments is not None:
        for moment, vector in zip(moments, vectors, strict=True):
            packing.pack(moment, vector)
    return vectors


def _lasso(packing: Packing, paid: Array, n_steps: int) -> Lasso:
    ledger = np.zeros((n_steps + 1, LEDGER_WIDTH))
    ledger[0, OWED] = paid[packing.size]  # The total owed is kept in the place of the intercept.
    settled, columns = np.zeros((2, packing.stride), np.int64)
    return Lasso(paid, ledger, settled, columns)

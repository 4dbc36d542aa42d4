"""Folds as weights on the rows of one table, so that they copy nothing and can share passes."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fastsgd._design.dataset import Dataset
from fastsgd._design.design import RowSet
from fastsgd._design.table import Table
from fastsgd._jit.compilation import Array
from fastsgd._objective.datafit import Datafit, Envelope, Multinomial
from fastsgd._objective.passes import Answer, Job, Request, Result, Task
from fastsgd.losses import Loss

_SLICE_MARGINS = 1 << 17  # of all models together; they stay in L2.


@dataclass(frozen=True)
class Fold:
    training: Dataset  # Rows outside the training set have no weight in it.
    held_out: Array  # row numbers
    weights: Array  # of all rows, whichever side they are on

    def held_out_losses(self, loss: Loss, models: Array) -> Array:
        """Return the mean loss of each model, summed over outputs. Without weight it is NaN."""
        rows = self.held_out[self.weights[self.held_out] > 0]
        if not len(rows):
            return np.full(len(models), np.nan)
        table = replace(self.training.table, weights=self.weights)
        datafits = datafits_of(loss, models.shape[1], self.weights[rows].sum())
        vectors = models.reshape(-1, models.shape[-1])
        multiply = table.design.multiplier(vectors)

        def losses(rows: Array) -> Array:
            margins = multiply(rows).reshape(len(models), len(datafits), -1, len(rows))
            return np.array(
                [
                    sum(part.terms(table, rows, own[part.output]).totals[0] for part in datafits)
                    for own in margins
                ]
            )

        most_rows = max(_SLICE_MARGINS // len(vectors), 1024)
        total = table.total(lambda slices: sum(map(losses, slices)), rows, most_rows, len(vectors))
        return np.where(np.isnan(total), np.inf, total)

    def own(self, task: Task[Result]) -> Task[Result]:
        """Run a task so that a pass which other folds share answers it by this fold's weights."""
        weights, answer = self.training.table.weights, None
        while True:
            try:
                request = task.send(answer)
            except StopIteration as end:
                return end.value
            if isinstance(request, Job):
                request = _reweighted_job(request, weights)
            elif request is not None:
                request = _Reweighted(request, weights)
            answer = yield request


def datafits_of(loss: Loss, n_outputs: int, weight: float) -> list[Datafit]:
    """Return the loss term of each problem, unsmoothed."""
    if loss.is_multiclass and n_outputs > 1:
        return [Multinomial(loss, 0, 1 / weight)]
    return [Envelope(loss, output, 1 / weight) for output in range(n_outputs)]


def _reweighted_job(job: Job, weights: Array) -> Job:
    return Job(lambda table: job.function(replace(table, weights=weights)))


class _Reweighted(Request):
    def __init__(self, request: Request, weights: Array) -> None:
        self._request, self._weights, self.vectors = request, weights, request.vectors
        self.n_linear, self.n_squared = request.n_linear, request.n_squared
        if batch := request.batch:  # Another fold may draw other rows under the same key.
            self.batch = batch._replace(key=(id(weights), batch.key))

    def respond(self, table: Table, rows: RowSet, products: Array) -> tuple[Any, list[Array]]:
        return self._request.respond(replace(table, weights=self._weights), rows, products)

    def answer_alone(self, table: Table) -> Answer:
        return self._request.answer_alone(replace(table, weights=self._weights))

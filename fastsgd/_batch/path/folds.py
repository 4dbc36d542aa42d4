"""Folds as weights on the rows of one table, so that they copy nothing and can share passes."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from fastsgd._design.dataset import Dataset
from fastsgd._design.design import Design, RowSet, SparseDesign
from fastsgd._design.table import Table
from fastsgd._jit.compilation import Array
from fastsgd._jit.threads import rows_in_cache
from fastsgd._objective.datafit import Envelope, Multinomial
from fastsgd._objective.passes import Answer, Job, Request, Result, Task
from fastsgd.losses import Loss

_LEAST_SLICE_ROWS = 1024  # Enough for a product to outweigh the Python around it.
_GATHERED_SHARE = 1 / 8  # Fewer columns are quicker to pick out than to multiply by zeros.
# A held-out margin is far out if it is this many times as far from the middle of the training
# rows' margins as any of them. For normal data that is about six standard deviations.
_FAR_OUT = 2.0
_SCREENED_SHARE = 8  # One training row in so many shows, as a rule, that no margin is far out.


class Fence(NamedTuple):
    """The least and the greatest margin that is not far out, for each model and output."""

    low: Array
    high: Array

    def excludes(self, margins: Array) -> Array:
        """Return, for each model and row, whether some output's margin is far out."""
        return np.any((margins < self.low[..., None]) | (margins > self.high[..., None]), axis=1)


@dataclass(frozen=True)
class Fold:
    training: Dataset  # Rows outside the training set have no weight in it.
    held_out: Array  # The numbers of the held-out rows that have a sample weight.
    weights: Array  # The weights of all rows, whichever side they are on.

    def without(self, rows: Array) -> "Fold":
        return replace(self, held_out=self.held_out[~np.isin(self.held_out, rows)])

    def held_out_losses(self, losses: Sequence[Loss], models: Array) -> tuple[Array, list[Array]]:
        """Return each model's mean loss, summed over outputs, and its far-out held-out rows.

        Without held-out weight the loss is NaN.
        """
        weighted = self.held_out[self.weights[self.held_out] > 0]
        if not len(weighted):
            return np.full(len(models), np.nan), [weighted] * len(models)
        table = replace(self.training.table, weights=self.weights)
        weight_scale = 1 / self.weights[weighted].sum()
        training = np.flatnonzero(self.training.table.weights)
        fence = _fence(table, models, training[::_SCREENED_SHARE].copy())

        def measure(rows: Array, margins: Array) -> tuple[Array, Array]:
            totals = _summed_losses(losses, table, rows, margins, weight_scale)
            return totals, rows[fence.excludes(margins).any(axis=0)]

        totals, suspects = zip(*_over_margins(table, models, weighted, measure), strict=True)
        total, rows = np.sum(totals, axis=0), np.concatenate(suspects)
        is_far = np.zeros((len(models), 0), bool)
        if len(rows):
            fence = _fence(table, models, training)
            is_far = np.hstack(_over_margins(table, models, rows, lambda _, z: fence.excludes(z)))
        return np.where(np.isnan(total), np.inf, total), [rows[own] for own in is_far]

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


def _over_margins(
    table: Table, models: Array, rows: Array, function: Callable[[Array, Array], Any]
) -> list[Any]:
    """Return ``function(rows, margins)`` for slices. Margins are models x outputs x rows."""
    vectors = models.reshape(-1, models.shape[-1])
    multiply = _multiplier(table.design, vectors)

    def read(slices: Iterator[Array]) -> list[Any]:
        return [function(part, multiply(part).reshape(*models.shape[:2], -1)) for part in slices]

    most_rows = rows_in_cache(len(vectors), _LEAST_SLICE_ROWS)
    return table.total(read, rows, most_rows, len(vectors))


def _multiplier(design: Design, vectors: Array) -> Callable[[Array], Array]:
    """`Design.multiplier`, which skips the dense columns that a lasso leaves out."""
    used = np.flatnonzero(vectors.any(axis=0))
    if isinstance(design, SparseDesign) or len(used) > _GATHERED_SHARE * design.width:
        return design.multiplier(vectors)
    return lambda rows: vectors[:, used] @ design.take(rows, used).T


def _fence(table: Table, models: Array, rows: Array) -> Fence:
    extremes = _over_margins(table, models, rows, lambda _, z: (z.min(axis=2), z.max(axis=2)))
    low, high = np.min(extremes, axis=(0, 1)), np.max(extremes, axis=(0, 1))
    beyond = (_FAR_OUT - 1) * (high - low) / 2
    return Fence(low - beyond, high + beyond)


def _summed_losses(
    losses: Sequence[Loss], table: Table, rows: Array, margins: Array, weight_scale: float
) -> Array:
    if losses[0].is_multiclass and len(losses) > 1:
        coupled = Multinomial(losses[0], 0, weight_scale)
        return np.array([coupled.terms(table, rows, own).totals[0] for own in margins])
    totals = np.zeros(len(margins))
    for loss, outputs in outputs_by_loss(losses).items():
        y = np.concatenate([table.targets(output, rows) for output in outputs])
        datafit, weights = (
            Envelope(loss, 0, weight_scale),
            np.tile(table.weights[rows], len(outputs)),
        )
        totals += [datafit.terms_of(y, weights, own[outputs].ravel()).totals[0] for own in margins]
    return totals


def outputs_by_loss(losses: Sequence[Loss]) -> dict[Loss, list[int]]:
    """Outputs have the same loss, unless each has an epsilon of its own."""
    outputs = defaultdict(list)
    for output, loss in enumerate(losses):
        outputs[loss].append(output)
    return outputs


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

"""Comparing a model with trivial ones on a few rows, since a run can blow up yet stay finite."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy.sparse as sp

from fastsgd._design.blocks import Block
from fastsgd._design.sources import Source
from fastsgd._jit.compilation import Array
from fastsgd._jit.matrices import entries_per_row
from fastsgd._objective.penalty import Problem
from fastsgd._sgd.epochs import summed_losses
from fastsgd._sgd.scheduled import data_of, row_loss
from fastsgd.exceptions import DivergenceError
from fastsgd.losses import Loss

# A loss this many times that of the zero model and of the first model has blown up.
BLOW_UP = 1e3
_PROBE_ENTRIES, _PROBE_ROWS = 1 << 17, 64


@dataclass(frozen=True)
class Totals:
    """Sums over the rows of a source."""

    n_features: int
    n_rows: int
    n_entries: float
    weight: float

    @classmethod
    def of(cls, block: Block) -> Self:
        (n_rows, n_features), weights = block.X.shape, block.weights
        weight = float(weights.sum()) if len(weights) else float(n_rows)
        return cls(n_features, n_rows, n_rows * entries_per_row(block.X), weight)

    def __add__(self, other: Self) -> "Totals":
        sums = self.n_rows + other.n_rows, self.n_entries + other.n_entries
        return Totals(self.n_features, *sums, self.weight + other.weight)


def mean_losses(source: Source, totals: Totals, loss: Loss, *models: tuple[Array, Array]) -> Array:
    """Return the loss of each model, for each objective, on evenly spaced rows."""
    stride = int(min(totals.n_entries / _PROBE_ENTRIES, totals.n_rows / _PROBE_ROWS)) + 1
    sums = source.total(_probe, loss, models, stride)
    losses = sums[1:] / sums[0, 0]
    return losses.sum(axis=1, keepdims=True) if loss.is_multiclass else losses


def _probe(block: Block, loss: Loss, models: list[tuple[Array, Array]], stride: int) -> Array:
    """Return a row that holds the weight of the chosen rows, then one for each model's losses."""
    weights, n_outputs = block.weights, len(models[0][1])
    rows = (np.flatnonzero(weights) if len(weights) else np.arange(len(block.y)))[::stride].copy()
    weight = np.full(n_outputs, weights[rows].sum() if len(weights) else len(rows))
    given = data_of(block), row_loss(loss, n_outputs), rows
    return np.array([weight, *(summed_losses(*given, *model) for model in models)])


def constant_margins(source: Source, problem: Problem, n_outputs: int) -> Array:
    """Return the intercepts of the model that predicts the mean target of each output."""
    if not problem.fit_intercept:
        return np.zeros(n_outputs)
    weights, means = zip(*source.total(_mean_targets, n_outputs), strict=True)
    mean = _mean(np.array(means), np.array(weights))
    if problem.loss.is_multiclass and n_outputs > 1:
        return np.log(np.maximum((mean + 1) / 2, np.finfo(float).tiny))
    return np.array([*map(problem.loss.constant_margin, mean)])


def _mean_targets(block: Block, n_outputs: int) -> list[tuple[float, Array]]:
    """Return the block's weight and mean targets, in a list. Classes and labels are -1 or 1."""
    y, weights = block.y, block.weights if len(block.weights) else np.ones(len(block.y))
    if not (weight := weights.sum()):
        return []
    if sp.issparse(y):
        return [(weight, 2 * (weights @ y) / weight - 1)]
    if y.dtype.kind == "i":
        return [(weight, 2 * np.bincount(y, weights, n_outputs) / weight - 1)]
    return [(weight, np.atleast_1d(_mean(y, weights)))]


def _mean(values: Array, weights: Array) -> Array:
    """It is exact for a constant, whose loss must be zero and not rounding."""
    origin = values[weights.argmax()]
    return origin + weights @ (values - origin) / weights.sum()


def diverged(symptom: str) -> DivergenceError:
    return DivergenceError(
        f"The descent diverged: the loss {symptom}. The learning rate is too high for this data. "
        "Use learning_rate='auto' without eta0 and power_t, which needs no scaling; or lower eta0 "
        "(fastsgd.lr_range_test suggests one), or standardise the columns of X."
    )

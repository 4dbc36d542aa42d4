"""The objective as the automatic solver sees it: smoothed, and measured a pass at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from fastsgd._compilation import Array
from fastsgd._data.blocks import Block
from fastsgd._data.sources import Source
from fastsgd._objective.problem import Problem
from fastsgd.kernels._lanes import padded, padded_zeros
from fastsgd.kernels._matrices import NO_VALUES, as_rows, entries_per_row, work_per_row
from fastsgd.kernels._passes import Reading, describe_rows, measure
from fastsgd.kernels._quads import QUAD, moment_sums
from fastsgd.kernels._threads import map_in_threads, rows_per_call, useful_threads, waves
from fastsgd.losses import Loss


class Anchor(NamedTuple):
    """A model and a way to read the loss: all that a worker needs to run a pass."""

    model: Array  # padded
    loss: Loss
    reading: Reading

    def run(self, kernel: Callable[..., Any], block: Block, rows: Array, *arguments: Any) -> Any:
        table = as_rows(block.X), block.y, block.weights, block.offsets, block.centre
        d = block.X.shape[1]
        return kernel(table, rows, d, self.model, self.loss.compiled, self.reading, *arguments)

    def describe(self, block: Block, rows: Array, metric: Array = NO_VALUES) -> Array:
        """Return the slopes, weighted curvatures and squared lengths of some rows."""
        described = np.empty((3, len(rows)))
        self.run(describe_rows, block, rows, metric, described)
        return described


def in_slices(block: Block, rows: Array | None, function: Callable[[Array], Any]) -> Iterator[Any]:
    """Yield ``function`` of consecutive slices of the rows (None for all), run on the threads."""
    count = len(block.y) if rows is None else len(rows)
    n_threads = useful_threads(count * work_per_row(block.X), block.n_threads)
    share = rows_per_call(block.X.shape[1], entries_per_row(block.X))

    def run(span: tuple[int, int]) -> Any:
        with np.errstate(all="ignore"):
            return function(np.arange(*span) if rows is None else rows[slice(*span)])

    for spans in waves(count, share, n_threads):
        yield from map_in_threads(run, spans)


def measure_block(
    block: Block, anchor: Anchor, with_moments: bool, rows: Array | None = None
) -> Array:
    """Return four totals of `measure`, then its vectors, as one array that can be summed."""
    d, dense = block.X.shape[1], isinstance(block.X, np.ndarray)
    in_order = dense and rows is None

    def run(rows: Array) -> Array:
        if in_order:  # Memory serves a few distant streams faster than one.
            rows[: len(rows) & -QUAD] = rows[: len(rows) & -QUAD].reshape(QUAD, -1).T.ravel()
        sums, vectors = moment_sums(d, not dense) if with_moments else (padded_zeros(1, d),) * 2
        scratch = padded_zeros(1, 2 * QUAD)[0]
        *totals, slope, curvature = anchor.run(measure, block, rows, with_moments, sums, scratch)
        result = np.empty(4 + len(vectors) * (d + 1))
        result[:4], by_column = totals, result[4:].reshape(len(vectors), d + 1)
        by_column[:, :d], by_column[0, d], by_column[1:, d] = vectors[:, :d], slope, curvature
        return result

    return reduce(np.add, in_slices(block, rows, run))


@dataclass(frozen=True)
class Curvature:
    """The columns as the curvature h of the loss weighs them."""

    total: float  # mean(h)
    mean: Array  # mean(h * x) / mean(h); zero without an intercept
    variance: Array  # mean(h * (x - mean)^2)
    second: Array  # mean(h * x^2)

    @classmethod
    def from_moments(cls, first: Array, second: Array, fit_intercept: bool) -> "Curvature":
        total, second = max(first[-1], 1e-300), second[:-1]
        mean = first[:-1] / total if fit_intercept else np.zeros(len(second))
        return cls(total, mean, np.maximum(second - first[:-1] * mean, 1e-14 * second), second)


@dataclass(frozen=True)
class Point:
    """What one pass tells about a model."""

    model: Array
    objective: float
    value: float  # of the smoothed objective
    gradient: Array  # of the smoothed objective, but for its L1 term
    curvature: Curvature
    squared_slope: float
    smoothing_gap: float  # what smoothing adds to the excess, once the smooth problem is solved

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.value + self.gradient.sum() + self.curvature.second.sum()))


@dataclass(frozen=True)
class Objective:
    """A problem on a source, read in one way."""

    source: Source
    problem: Problem
    reading: Reading

    def anchor(self, model: Array) -> Anchor:
        return Anchor(padded(model), self.problem.loss, self.reading)

    def at(self, model: Array, curvature: Curvature | None = None) -> Point:
        """Make a pass. It measures the curvature too, unless that is given."""
        sums = self.source.total(measure_block, self.anchor(model), curvature is None)
        exact, smoothed, squared_slope, gap = map(float, sums[:4])
        gradient, *moments = sums[4:].reshape(-1, len(model))
        if curvature is None:
            curvature = Curvature.from_moments(moments[0], moments[1], self.problem.fit_intercept)
        gradient = ridge_gradient(self.problem, gradient, model)
        penalty = self.problem.penalty.of_model(model)
        return Point(
            model, exact + penalty, smoothed + penalty, gradient, curvature, squared_slope, gap
        )

    def reread(self, **changes: float) -> "Objective":
        return replace(self, reading=self.reading._replace(**changes))


def ridge_gradient(problem: Problem, gradient: Array, model: Array) -> Array:
    """Return the gradient of the loss plus that of the L2 term, for the free parameters."""
    result = gradient + problem.penalty.l2 * model
    result[-1] = gradient[-1] if problem.fit_intercept else 0.0
    return result

"""The objective of one problem, measured a pass at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fastsgd._design.dataset import Dataset
from fastsgd._design.design import RowSet
from fastsgd._design.table import Table
from fastsgd._jit.compilation import Array
from fastsgd._objective.datafit import Datafit, Terms
from fastsgd._objective.passes import Job, Minibatch, Task
from fastsgd._objective.penalty import Penalty
from fastsgd._objective.requests import Gradient, HessianProduct, Margins, Snapshot

_SLICE_MARGINS = 1 << 15  # The arrays that a loss makes of this many margins stay in L2.
_LOSS_IN_ENTRIES = 16  # The loss of a margin costs about as much as reading this many entries.


class CurvatureMoments(NamedTuple):
    """The columns as the curvature h of the loss weighs them, for each output."""

    first: Array  # mean(h * x): the Hessian's row for the intercept
    second: Array  # mean(h * x^2): the Hessian's diagonal

    @property
    def total(self) -> Array:
        """mean(h), as a column."""
        return np.maximum(self.second[:, -1:], np.finfo(float).tiny)

    def means(self, fit_intercept: bool) -> Array:
        return self.first / self.total * fit_intercept

    def variances(self, fit_intercept: bool) -> Array:
        """Return the Hessian's diagonal once the intercept is eliminated."""
        return self.unexplained(self.second, self.first * self.means(fit_intercept))

    @staticmethod
    def unexplained(second: Array, explained: Array) -> Array:
        """Subtract, but not below the rounding error of doing so."""
        return np.maximum(second - explained, 64 * np.finfo(float).eps * second)

    def of_output(self, output: int) -> "CurvatureMoments":
        return (
            self
            if len(self.first) == 1
            else CurvatureMoments(self.first[output, None], self.second[output, None])
        )


@dataclass(frozen=True)
class Iterate:
    """What one pass tells about a model."""

    snapshot: Snapshot
    objective: float
    value: float  # of the smoothed objective
    squared_slope: float
    smoothing_gap: float  # what smoothing adds to the excess, once the smooth problem is solved
    gradient: Array  # of the smoothed objective, but for its L1 term
    moments: CurvatureMoments

    @property
    def model(self) -> Array:
        return self.snapshot.model

    @property
    def datafit(self) -> Datafit:
        return self.snapshot.datafit

    @property
    def margin_error(self) -> float:
        """The rounding error of a typical margin."""
        sizes = np.sqrt(self.moments.second / self.moments.total)
        return 4 * np.finfo(float).eps * float(np.vdot(np.abs(self.model), sizes))

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.value + self.gradient.sum() + self.moments.second.sum()))


@dataclass(frozen=True)
class Objective:
    """A dataset and a penalty. The loss comes with each snapshot, since its smoothing changes."""

    dataset: Dataset
    penalty: Penalty

    def at(self, snapshot: Snapshot, moments: CurvatureMoments | None = None) -> Task[Iterate]:
        """Make a pass. It measures the moments too, unless they are given."""
        answer = yield (request := Gradient(snapshot, moments is None))
        snapshot = replace(snapshot, curvatures=request.curvatures)
        exact, smoothed, squared_slope, gap = answer.totals.tolist()
        model = snapshot.model
        gradient, *measured = answer.sums.reshape(-1, *model.shape)
        gradient, penalty = self.penalty.with_ridge(gradient, model), self.penalty.value(model)
        totals = exact + penalty, smoothed + penalty, squared_slope, gap
        return Iterate(snapshot, *totals, gradient, moments or CurvatureMoments(*measured))

    def margins(self, model: Array) -> Task[Array]:
        """Return the margins of all rows, which must be in memory."""
        request = Margins(model, self.dataset.n_rows)
        yield request
        return request.margins

    def hessian_product(
        self, snapshot: Snapshot, direction: Array, batch: Minibatch | None = None
    ) -> Task[Array]:
        answer = yield HessianProduct(snapshot, direction, batch)
        scale = self.dataset.n_rows / len(batch.rows) if batch else 1.0
        return self.penalty.with_ridge(scale * answer.sums, direction)

    def total(self, function: Callable[[Table], Any]) -> Task[Any]:
        """Return the sum of a function over the blocks.

        In memory there is no read to share, and waiting would keep every output's result alive.
        """
        if self.dataset.in_memory:
            return function(self.dataset.table)
        return (yield Job(function))

    def constant_loss(self, datafit: Datafit, intercepts: Array) -> Task[float]:
        """Return the loss of a model without coefficients, which needs no X."""
        return float((yield from self.total(partial(_constant_loss, datafit, intercepts))))


def sum_over_terms(
    table: Table,
    datafit: Datafit,
    n_outputs: int,
    margins_of: Callable[[RowSet], Array],
    function: Callable[[RowSet, Terms], Any],
) -> Any:
    """Return the sum of a function of the loss, over slices whose margins need no read of X."""

    def read(slices: Iterator[RowSet]) -> Any:
        return sum(function(rows, datafit.terms(table, rows, margins_of(rows))) for rows in slices)

    return over_margins(table, n_outputs, read)


def over_margins(table: Table, n_outputs: int, function: Callable[[Iterator[RowSet]], Any]) -> Any:
    """`Table.total` for work on the loss alone."""
    n_reads = _LOSS_IN_ENTRIES * n_outputs / table.design.row_entries
    return table.total(function, None, _SLICE_MARGINS // n_outputs + 1, n_reads)


def _constant_loss(datafit: Datafit, intercepts: Array, table: Table) -> float:
    def margins_of(rows: RowSet) -> Array:
        assert isinstance(rows, slice)
        return np.repeat(intercepts[:, None], rows.stop - rows.start, axis=1)

    return sum_over_terms(
        table, datafit, len(intercepts), margins_of, lambda _, terms: terms.totals[0]
    )

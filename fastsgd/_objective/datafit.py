"""The loss term of one problem: an output on its own, or all classes under the multinomial loss.

Margins, slopes and curvatures have a row for each output of the problem.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from fastsgd._design.design import RowSet
from fastsgd._design.table import Table
from fastsgd._jit.compilation import Array
from fastsgd._jit.matrices import NO_VALUES
from fastsgd._objective.barrier import barrier_terms, step_duals
from fastsgd._objective.loss_kernels import Smoothing, row_terms
from fastsgd.losses import Loss

# Newton's step cuts the curvature of a row that holds it back to a half or less.
_LASTING = 2 / 3
_GONE = 200.0  # So many such cuts leave nothing, whatever the row holds.


class Terms(NamedTuple):
    """The loss of some rows. All of it is weighted."""

    totals: Array  # the loss, the smoothed loss, the squared slope, the smoothing's duality gap
    slopes: Array
    curvatures: Array


class StepEnd(NamedTuple):
    """Some rows after a Newton step."""

    totals: Array  # under a barrier, the duality gap of the slopes and how far they were clipped
    slopes: Array
    lasts: Array  # whether the curvature stays


@dataclass(frozen=True)
class Datafit:
    """sum(s * loss(y, z)) / sum(s) for one output."""

    loss: Loss
    output: int
    weight_scale: float  # 1 / sum(s)

    def terms(self, table: Table, rows: RowSet, margins: Array) -> Terms:
        raise NotImplementedError

    def diagonal(self, curvatures: Array) -> Array:
        """Return the second derivative of each row's loss in each of its margins."""
        return curvatures

    def times(self, curvatures: Array, changes: Array) -> Array:
        """Return how the slopes change with the margins."""
        return curvatures * changes

    def after_step(
        self, table: Table, rows: RowSet, margins: Array, changes: Array, diagonal: Array
    ) -> StepEnd:
        """``diagonal`` is that of the curvatures before the step."""
        _, slopes, curvatures = self.terms(table, rows, margins + changes)
        return StepEnd(np.zeros(2), slopes, self.diagonal(curvatures) >= _LASTING * diagonal)

    def without_fleeting(self, table: Table, rows: RowSet, margins: Array, move: Array) -> Array:
        """Return the margins after a move, and those that lost their curvature far beyond."""
        changes = table.design.multiplier(move)(rows)
        start = margins - changes
        diagonal = self.diagonal(self.terms(table, rows, start).curvatures)
        lasts = self.after_step(table, rows, start, changes, diagonal).lasts
        return np.where(lasts, margins, self._far_beyond(margins, changes))

    def _far_beyond(self, margins: Array, changes: Array) -> Array:
        return margins + _GONE * changes


@dataclass(frozen=True)
class Envelope(Datafit):
    """The loss as it is or, given a width, its Moreau envelope at margins shifted row by row."""

    smoothing: Smoothing = field(default_factory=Smoothing)
    shifts: Array | None = None

    def terms(self, table: Table, rows: RowSet, margins: Array) -> Terms:
        shifts = NO_VALUES if self.shifts is None else self.shifts[rows]
        return self.terms_of(
            table.targets(self.output, rows), table.weights_of(rows), margins[0], shifts
        )

    def terms_of(
        self, y: Array, weights: Array, margins: Array, shifts: Array = NO_VALUES
    ) -> Terms:
        slopes, curvatures = np.empty((1, len(y))), np.empty((1, len(y)))
        given = y, weights, self.weight_scale, margins, shifts, self.loss.compiled, self.smoothing
        return Terms(np.array(row_terms(*given, slopes[0], curvatures[0])), slopes, curvatures)


@dataclass(frozen=True)
class Barrier(Datafit):
    """A piecewise loss under a logarithmic barrier, which adds about its height to the excess.

    Every row has curvature, the more the nearer it is to a kink. That curvature comes from
    ``duals`` where rows are in memory to hold them, as in a primal-dual interior-point method.
    """

    height: float
    tilt: float = 0.0  # A slope of tilt * height stops rows that the barrier would push for ever.
    duals: tuple[Array, ...] = ()  # for each ramp
    curvature_height: float | None = None  # without duals, the barrier that gives the curvature

    def terms(self, table: Table, rows: RowSet, margins: Array) -> Terms:
        y, shares = table.targets(self.output, rows), table.shares(rows, self.weight_scale)
        totals, slopes, curvatures = np.zeros(4), np.zeros((1, len(y))), np.zeros((1, len(y)))
        slacks, tilt = np.empty(len(y)), self.tilt * self.height
        for k, ramp in enumerate(self.loss.ramps):
            given = y, shares, margins[0], self._duals_of(k, rows), ramp, self.height, tilt
            totals += barrier_terms(*given, slopes[0], curvatures[0], slacks)
            totals[1] += self.height * (shares @ np.log(slacks, out=slacks))
        if self.curvature_height:
            higher = replace(self, height=self.curvature_height, curvature_height=None)
            curvatures = higher.terms(table, rows, margins).curvatures
        return Terms(totals, slopes, curvatures)

    def stepped_duals(
        self, table: Table, rows: RowSet, margins: Array, changes: Array
    ) -> tuple[tuple[Array, ...], Array]:
        """Return the duals after a Newton step, with their duality gap and their overshoot."""
        y, shares = table.targets(self.output, rows), table.shares(rows, self.weight_scale)
        duals, totals = tuple(np.empty(len(y)) for _ in self.loss.ramps), np.zeros(2)
        for k, ramp in enumerate(self.loss.ramps):
            given = y, shares, margins[0], changes[0], self._duals_of(k, rows), ramp, self.height
            totals += step_duals(*given, self.curvature_height or 0.0, duals[k])
        return duals, totals

    def after_step(
        self, table: Table, rows: RowSet, margins: Array, changes: Array, diagonal: Array
    ) -> StepEnd:
        """The slopes are those that the step implies. Curvature goes as they near a bound."""
        duals, totals = self.stepped_duals(table, rows, margins, changes)
        before = [own[rows] for own in self.duals]
        before = before or [*self.stepped_duals(table, rows, margins, np.zeros_like(changes))[0]]
        y, slopes = table.targets(self.output, rows), np.zeros_like(margins)
        for ramp, dual in zip(self.loss.ramps, duals, strict=True):
            u = np.where(dual < 0, ramp.high, ramp.low) + dual - self.tilt * self.height
            slopes += (ramp.sign or -y) * u
        lasts = np.abs(duals).sum(axis=0) >= _LASTING * np.abs(before).sum(axis=0)
        return StepEnd(totals, slopes * table.shares(rows, self.weight_scale), lasts)

    def lowered_to(self, height: float) -> Self:
        """The old curvature stays for one step, which then follows the central path."""
        return replace(self, height=height, curvature_height=None if self.duals else self.height)

    def _duals_of(self, ramp: int, rows: RowSet) -> Array:
        return self.duals[ramp][rows] if self.duals else NO_VALUES


@dataclass(frozen=True)
class Multinomial(Datafit):
    """log(sum(exp(z))) - z[class]. Its ``curvatures`` are the weighted probabilities.

    The likeliest class is kept apart throughout, so that a loss near zero keeps its digits.
    """

    def terms(self, table: Table, rows: RowSet, margins: Array) -> Terms:
        classes, shares = table.y[rows], table.shares(rows, self.weight_scale)
        each, top = np.arange(len(classes)), margins.max(axis=0)
        odds = margins - top
        shortfall = -odds[classes, each]
        np.exp(odds, out=odds)
        own, odds[classes, each] = odds[classes, each], 0.0
        others = odds.sum(axis=0)
        loss = shares @ (shortfall + np.log1p(others + (own - 1)))
        scale = shares / (own + others)
        slopes = odds * scale
        probabilities = slopes.copy()
        probabilities[classes, each], slopes[classes, each] = own * scale, -others * scale
        squared_slope = shares @ (others / (own + others)) ** 2
        return Terms(np.array([loss, loss, squared_slope, 0.0]), slopes, probabilities)

    def diagonal(self, curvatures: Array) -> Array:
        weights, top = _weights(curvatures), curvatures.max(axis=0)
        is_top = curvatures > weights / 2
        rest = np.where(
            is_top, np.sum(curvatures, axis=0, where=curvatures < top), weights - curvatures
        )
        return curvatures * rest / weights

    def times(self, curvatures: Array, changes: Array) -> Array:
        # Dividing first gives a certain class a share of exactly one, and so no curvature at all.
        mean = np.einsum("km,...km->...m", curvatures / _weights(curvatures), changes)
        return curvatures * (changes - mean[..., None, :])

    def _far_beyond(self, margins: Array, changes: Array) -> Array:
        return margins - _GONE * (margins < margins.max(axis=0))

    def coupling(self, curvatures: Array) -> Array:
        """Return b such that a row's second derivative in two different margins is -b_k * b_l."""
        return curvatures / np.sqrt(_weights(curvatures))


def _weights(probabilities: Array) -> Array:
    return np.maximum(probabilities.sum(axis=0), np.finfo(float).tiny)

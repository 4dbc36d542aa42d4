"""Coordinate descent on the quadratic model of a sparse table (Yuan, Ho and Lin, 2012)."""

import math

import numpy as np

from fastsgd._compilation import Array
from fastsgd._data.design import SparseDesign
from fastsgd._objective.datafit import Datafit, Multinomial
from fastsgd._objective.objective import Iterate, Objective
from fastsgd._objective.penalty import ColumnPenalty
from fastsgd._objective.requests import Snapshot
from fastsgd.kernels._coordinates import coordinate_sweep

_FORCING = 0.1  # Sweeps end with about this share of a step's gain left.
# The curvature of a log or logit link says little about margins further away than this, so no
# one weight may move them further (Genkin, Lewis and Madigan, 2007), unless it only doubles.
_TRUSTED_MARGIN = 3.0
_REVISITS = 1.0  # sweeps' worth of entries, spent on the columns that gain more than the average
_COLUMN_ENTRIES, _SWEEP_ENTRIES = 10, 10_000  # What the start of each costs, in entries.


def excess_bound(point: Iterate, penalty: ColumnPenalty) -> float:
    """Return a bound on the excess from the optimality conditions, which no collinearity hides.

    With L2 it may be the duality gap. Under L1 alone the rows' slopes must be scaled by s < 1 to
    be a dual point, which loses (1 - s)^2 times a quadratic loss. To that is added what the
    non-zero weights could gain by moving their own size.
    """
    assert penalty.l1 is not None
    model, moments, slope = point.model, point.moments, point.gradient[:, -1:]
    gradient = point.gradient - slope * moments.means(penalty.free[-1])
    l1, l2, pulls = penalty.l1[:-1], penalty.l2[:-1], penalty.pull(gradient)[:, :-1]
    gradient, coef = gradient[:, :-1], model[:, :-1]
    violations = np.where(
        coef == 0, np.maximum(pulls - l1, 0.0), np.abs(gradient + l1 * np.sign(coef))
    )
    shortfall = np.max(violations / (violations + l1), initial=0.0, where=violations > 0)
    bound = shortfall**2 * point.objective + np.vdot(violations, np.abs(coef))
    if l2.all():
        bound = min(bound, np.sum(violations**2 / (2 * l2)))
    return float(bound + np.sum(slope**2 / moments.total))


class CoordinateDescent:
    """The quadratic model at a point, over the weights where ``working`` is true."""

    def __init__(
        self, objective: Objective, point: Iterate, snapshot: Snapshot, working: Array
    ) -> None:
        table, self._penalty, self._point = objective.dataset.table, objective.penalty, point
        assert isinstance(table.design, SparseDesign)
        self._design, self._rows = table.design, slice(0, objective.dataset.n_rows)
        curvatures = snapshot.curvatures_of(table, self._rows)
        self._diagonal, self._forces = point.datafit.diagonal(curvatures), np.zeros_like(curvatures)
        self._coupling = _Coupling(curvatures) if isinstance(point.datafit, Multinomial) else None
        self._columns = [np.flatnonzero(row[:-1]) for row in working]
        self._facts = [self._facts_of(k) for k in range(len(working))]
        self._sizes = np.diff(self._design.by_column[2]) + float(_COLUMN_ENTRIES)
        self.model = point.model.copy()

    def solve(self, most_sweeps: float, generator: np.random.Generator) -> bool:
        """Move ``model`` towards the minimum. Return whether it got near."""
        total = 0.0
        for n_sweeps in range(1, math.ceil(most_sweeps) + 1):
            gain = sum(self._sweep(k, generator) for k in range(len(self.model)))
            total += gain
            if n_sweeps * gain <= _FORCING * total:
                return True
        return False

    def _sweep(self, output: int, generator: np.random.Generator) -> float:
        point, model, forces = self._point, self.model[output], self._forces[output]
        if self._coupling:
            forces[:] = self._coupling.forces(output)
        given = (
            self._design.by_column,
            self._columns[output],
            self._facts[output],
            self._diagonal[output],
        )
        shift = model[-1] - point.model[output, -1] if self._coupling else 0.0
        sizes = self._sizes[self._columns[output]]
        chosen, gains, gain, force_sum = (
            np.arange(len(sizes)),
            np.zeros(len(sizes)),
            0.0,
            float(forces.sum()),
        )
        # A few short columns that nearly coincide hold most of what is left, so come back to them.
        entries_left, worthwhile = (1 + _REVISITS) * sizes.sum(), None
        while entries_left > 0 and len(chosen):
            force_sum = coordinate_sweep(
                *given, generator.permutation(chosen), model, forces, gains, force_sum
            )
            gain += float(gains[chosen].sum())
            entries_left -= sizes[chosen].sum() + _SWEEP_ENTRIES
            worthwhile = worthwhile or gain / sizes.sum()
            chosen = chosen[gains[chosen] > worthwhile * sizes[chosen]]
        # The sweep has let the intercept follow, without moving it or the forces.
        slope = point.gradient[output, -1] + force_sum
        shift -= slope / point.moments.total[output, 0] * self._penalty.free[-1]
        model[-1] = point.model[output, -1] + shift
        if self._coupling:
            move = (model - point.model[output])[None]
            self._coupling.note(output, self._design.multiplier(move)(self._rows)[0])
        return gain

    def _facts_of(self, output: int) -> Array:
        point, penalty, columns = self._point, self._penalty, self._columns[output]
        moments, fit_intercept = point.moments.of_output(output), penalty.free[-1]
        assert penalty.l1 is not None
        coef, means, l2 = (
            point.model[output, columns],
            moments.means(fit_intercept)[0, columns],
            penalty.l2[columns],
        )
        slopes = point.gradient[output, columns] - point.gradient[output, -1] * means - l2 * coef
        radius = self._trust_radius(point.datafit, coef, columns)
        least = np.maximum(coef - radius, np.where(penalty.positive[columns], 0.0, -np.inf))
        statistics = moments.variances(fit_intercept)[0, columns], means, moments.first[0, columns]
        return np.column_stack([slopes, *statistics, penalty.l1[columns], l2, least, coef + radius])

    def _trust_radius(self, datafit: Datafit, coef: Array, columns: Array) -> Array | float:
        if datafit.loss.constant_hessian or datafit.loss.is_piecewise:
            return np.inf
        return np.maximum(_TRUSTED_MARGIN / self._design.largest_entries[columns], np.abs(coef))


class _Coupling:
    """Under the multinomial loss, a move of one class changes the slopes of all."""

    def __init__(self, weighted_probabilities: Array) -> None:
        self._weighted, self._changes = (
            weighted_probabilities,
            np.zeros_like(weighted_probabilities),
        )
        self._inverse_weights = 1 / np.maximum(self._weighted.sum(axis=0), np.finfo(float).tiny)
        self._mean_change = np.zeros(self._weighted.shape[1])

    def note(self, output: int, changes: Array) -> None:
        probabilities = self._weighted[output] * self._inverse_weights
        self._mean_change += probabilities * (changes - self._changes[output])
        self._changes[output] = changes

    def forces(self, output: int) -> Array:
        return self._weighted[output] * (self._changes[output] - self._mean_change)

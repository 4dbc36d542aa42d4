"""Coordinate descent on the quadratic model of a sparse table (Yuan, Ho and Lin, 2012)."""

import math

import numpy as np

from fastsgd._batch import tuning
from fastsgd._batch.newton.active_factors import RootMetric
from fastsgd._batch.newton.active_set import MetricProx
from fastsgd._batch.newton.preconditioners.base import NULL_CURVATURE
from fastsgd._batch.newton.proximal_kernels import coordinate_sweep
from fastsgd._design.design import SparseDesign
from fastsgd._jit.compilation import Array
from fastsgd._objective.datafit import Datafit, Multinomial
from fastsgd._objective.objective import Iterate, Objective
from fastsgd._objective.penalty import Penalty
from fastsgd._objective.requests import Snapshot

_FORCING = 0.1  # Sweeps end with about this share of a step's gain left.
# The curvature of a log or logit link says little about margins further away than this, so no
# one weight may move them further (Genkin, Lewis and Madigan, 2007), unless it only doubles.
_TRUSTED_MARGIN = 3.0
_REVISITS = 1.0  # sweeps' worth of entries, spent on the columns that gain more than the average
_DENSE_SHARE = 0.75  # of the rows. Even the commonest words are in fewer.
_COLUMN_ENTRIES, _SWEEP_ENTRIES = 10, 10_000  # What the start of each costs, in entries.


def excess_bound(point: Iterate, penalty: Penalty) -> float:
    """Return a bound on the excess from the optimality conditions, which no collinearity hides.

    With L2 it may be the duality gap. Under L1 alone the rows' slopes must be scaled by s < 1 to
    be a dual point, which loses (1 - s)^2 times a quadratic loss. To that is added what the
    non-zero weights could gain by moving their own size.
    """
    model, moments, slope = point.model, point.moments, point.gradient[:, -1:]
    gradient = point.gradient - slope * moments.means(penalty.free[-1])
    l1, l2, pulls = penalty.l1[:-1], penalty.l2[:-1], penalty.slope_off_zero(gradient)[:, :-1]
    gradient, coef = gradient[:, :-1], model[:, :-1]
    violations = np.where(
        coef == 0, np.maximum(pulls - l1, 0.0), np.abs(gradient + l1 * np.sign(coef))
    )
    rounding = point.margin_error * np.sqrt(moments.second * moments.total)[:, :-1]
    violations = np.maximum(violations - rounding, 0.0)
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
        self._sizes = np.diff(self._design.by_column[2]) + float(_COLUMN_ENTRIES)
        self._blocks = [self._dense_block(k) for k in range(len(working))]
        self._columns = [np.flatnonzero(row[:-1]) for row in working]
        self._facts = [self._facts_of(k) for k in range(len(working))]
        self.model = point.model.copy()

    def solve(self, most_sweeps: float, generator: np.random.Generator) -> int:
        """Move ``model`` towards the minimum. Return the number of sweeps."""
        total = 0.0
        for n_sweeps in range(1, math.ceil(most_sweeps) + 1):
            gain = sum(self._sweep(k, generator) for k in range(len(self.model)))
            total += gain
            if n_sweeps * gain <= _FORCING * total:
                break
        return n_sweeps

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
        if block := self._blocks[output]:
            gain += block.step(model, forces)
            force_sum = float(forces.sum())
        # The sweep has let the intercept follow, without moving it or the forces.
        slope = point.gradient[output, -1] + force_sum
        shift -= slope / point.moments.total[output, 0] * self._penalty.free[-1]
        model[-1] = point.model[output, -1] + shift
        if self._coupling:
            move = (model - point.model[output])[None]
            self._coupling.note(output, self._design.multiplier(move)(self._rows)[0])
        return gain

    def _dense_block(self, output: int) -> "_DenseBlock | None":
        variances = self._point.moments.of_output(output).variances(self._penalty.free[-1])[0, :-1]
        dense = np.flatnonzero((self._sizes > _DENSE_SHARE * self._design.n_rows) & (variances > 0))
        columns = np.sort(dense[np.argsort(-variances[dense])[: tuning.MOST_DOMINANT_COLUMNS]])
        if len(columns) < 2:
            return None
        values = self._design.take(np.arange(self._design.n_rows), columns)
        return _DenseBlock(
            self._point, self._penalty, output, columns, values, self._diagonal[output]
        )

    def _facts_of(self, output: int) -> Array:
        point, penalty, columns = self._point, self._penalty, self._columns[output]
        moments, fit_intercept = point.moments.of_output(output), penalty.free[-1]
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
        if datafit.loss.constant_hessian:
            return np.inf
        return np.maximum(_TRUSTED_MARGIN / self._design.largest_entries[columns], np.abs(coef))


class _DenseBlock:
    """Raw numeric columns may nearly coincide, so their weights also take exact steps together."""

    def __init__(
        self,
        point: Iterate,
        penalty: Penalty,
        output: int,
        columns: Array,
        values: Array,
        curvatures: Array,
    ) -> None:
        self._columns, self._values, self._curvatures = columns, values, curvatures
        self._l1, self._l2, self._positive = (
            penalty.l1[columns],
            penalty.l2[columns],
            penalty.positive[columns],
        )
        self._means = point.moments.of_output(output).means(penalty.free[-1])[0, columns]
        gradient, coef = point.gradient[output], point.model[output, columns]
        self._slopes = gradient[columns] - gradient[-1] * self._means - self._l2 * coef
        root = np.asarray(np.linalg.qr((values - self._means) * np.sqrt(curvatures)[:, None], "r"))
        sizes = np.sum(root**2, axis=0) + self._l2
        self._root = np.vstack([root, np.diag(np.sqrt(self._l2 + NULL_CURVATURE * sizes))])
        self._scale = 1 / np.sqrt(sizes)
        self._prox = MetricProx(RootMetric((self._root * self._scale).T), coef / self._scale, None, self._positive)

    def step(self, model: Array, forces: Array) -> float:
        old, scale = model[self._columns], self._scale
        slopes = self._slopes + forces @ self._values - self._means * forces.sum() + self._l2 * old
        new = self._prox(old / scale, slopes * scale, self._l1 * scale) * scale
        model[self._columns], change = new, new - old
        forces += self._curvatures * (self._values @ change)
        return -float(
            slopes @ change
            + np.sum((self._root @ change) ** 2) / 2
            + self._l1 @ (np.abs(new) - np.abs(old))
        )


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

"""Coordinate descent on the quadratic model of a sparse table (Yuan, Ho and Lin, 2012)."""

import math

import numpy as np

from fastsgd._compilation import Array
from fastsgd._data.design import SparseDesign
from fastsgd._objective.datafit import Multinomial
from fastsgd._objective.objective import Iterate, Objective
from fastsgd._objective.penalty import ColumnPenalty
from fastsgd._objective.requests import Snapshot
from fastsgd.kernels._coordinates import coordinate_sweep

_FORCING = 0.02  # Sweeps end with about this share of a step's gain left.


def duality_gap(point: Iterate, penalty: ColumnPenalty) -> float:
    """Return a bound on the excess, with the rows' slopes as the dual point.

    Under L1 alone they must be scaled down until no column's gradient exceeds l1. For a loss
    that is never negative, scaling by s loses at most 1 - s times the loss.
    """
    assert penalty.l1 is not None
    model, moments, slope = point.model, point.moments, point.gradient[:, -1:]
    gradient = point.gradient - penalty.l2 * model - slope * moments.means(penalty.free[-1])
    l1, l2, sizes = penalty.l1[:-1], penalty.l2[:-1], penalty.pull(gradient)[:, :-1]
    value, alignment = penalty.value(model), float(np.vdot(gradient[:, :-1], model[:, :-1]))
    scale = np.min(l1 / sizes, initial=1.0, where=sizes > l1)
    by_scaling = (1 - scale) * (point.objective - value) + scale * alignment
    by_ridge = alignment + np.sum(np.maximum(sizes - l1, 0) ** 2 / (2 * l2)) if l2.all() else np.inf
    return float(value + min(by_scaling, by_ridge) + np.sum(slope**2 / moments.total))


class CoordinateDescent:
    """The quadratic model at a point, over the coordinates in ``working``."""

    def __init__(
        self, objective: Objective, point: Iterate, snapshot: Snapshot, working: Array
    ) -> None:
        self._table, self._penalty, self._point = objective.dataset.table, objective.penalty, point
        self._rows = slice(0, objective.dataset.n_rows)
        self._curvatures = snapshot.curvatures_of(self._table, self._rows)
        self._diagonal = point.datafit.diagonal(self._curvatures)
        self._columns = [np.flatnonzero(row[:-1]) for row in working]
        self.model = point.model.copy()
        self._forces = np.zeros_like(self._curvatures)

    def solve(self, most_sweeps: float, generator: np.random.Generator) -> bool:
        """Move ``model`` towards the minimum. Return whether it got near."""
        facts = [self._facts(k) for k in range(len(self.model))]
        coupling = _Coupling(self._point.datafit, self._curvatures)
        design, total = self._table.design, 0.0
        assert isinstance(design, SparseDesign)
        for n_sweeps in range(1, math.ceil(most_sweeps) + 1):
            gain = 0.0
            for k, columns in enumerate(self._columns):
                order, forces = generator.permutation(len(columns)), self._forces[k]
                coupling.update_forces(k, forces)
                given = (
                    design.by_column,
                    columns[order],
                    self._diagonal[k],
                    facts[k][order],
                    self.model[k],
                    forces,
                )
                swept, force_sum = coordinate_sweep(*given, float(forces.sum()))
                gain += swept
                self._move_intercept(k, force_sum)
                if coupling.is_needed:
                    coupling.note(
                        k,
                        design.multiplier((self.model[k] - self._point.model[k])[None])(self._rows)[
                            0
                        ],
                    )
            total += gain
            if n_sweeps * gain <= _FORCING * total:
                return True
        return False

    def _facts(self, output: int) -> Array:
        point, penalty, columns = self._point, self._penalty, self._columns[output]
        moments, fit_intercept = point.moments.of_output(output), penalty.free[-1]
        assert penalty.l1 is not None
        means = moments.means(fit_intercept)[0]
        slopes = (
            point.gradient[output]
            - point.gradient[output, -1] * means
            - penalty.l2 * point.model[output]
        )
        by_column = (
            slopes,
            moments.variances(fit_intercept)[0],
            means,
            moments.first[0],
            penalty.l1,
            penalty.l2,
            np.where(penalty.positive, 0.0, -np.inf),
        )
        return np.column_stack([values[columns] for values in by_column])

    def _move_intercept(self, output: int, force_sum: float) -> None:
        """Put the intercept where the sweep assumed it to be."""
        slope, curvature = (
            self._point.gradient[output, -1] + force_sum,
            self._point.moments.total[output, 0],
        )
        change = -slope / curvature * self._penalty.free[-1]
        self.model[output, -1] += change
        self._forces[output] += change * self._diagonal[output]


class _Coupling:
    """Under the multinomial loss, a move of one class changes the slopes of all."""

    def __init__(self, datafit: object, curvatures: Array) -> None:
        self.is_needed = isinstance(datafit, Multinomial)
        if self.is_needed:
            self._weighted, self._changes = curvatures, np.zeros_like(curvatures)
            self._inverse_weights = 1 / np.maximum(curvatures.sum(axis=0), np.finfo(float).tiny)
            self._mean_change = np.zeros(curvatures.shape[1])

    def note(self, output: int, changes: Array) -> None:
        self._mean_change += (
            self._weighted[output] * self._inverse_weights * (changes - self._changes[output])
        )
        self._changes[output] = changes

    def update_forces(self, output: int, forces: Array) -> None:
        if self.is_needed:
            forces[:] = self._weighted[output] * (self._changes[output] - self._mean_change)

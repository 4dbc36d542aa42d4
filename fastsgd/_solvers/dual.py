"""Stochastic dual coordinate ascent, for wide data with a penalty.

Each row keeps its last slope u, and the model is a linear function of them all,
so a step is SGD on one row's change of slope (Shalev-Shwartz and Zhang, 2013).
Where the metric is stiffer than the penalty, the surplus pulls towards a pivot
that follows the model: the proximal point method. The L1 term keeps a slope for
each column, and takes turns with the rows. The duality gap says when to stop.
"""

from dataclasses import replace

import numpy as np

from fastsgd._compilation import Array
from fastsgd._objective.penalty import soft_threshold
from fastsgd._solvers.dual_metric import DualMetric
from fastsgd._solvers.ground import Ground, GroundedSolver
from fastsgd._solvers.objective import in_slices
from fastsgd._solvers.solver import AutomaticOptions
from fastsgd.kernels._lanes import padded
from fastsgd.kernels._passes import dual_pass

_PASSES_PER_EPOCH, _MOST_SWEEPS = 4, 40
# The gap left by the proximal term is estimated as if the curvature were this much below M.
_CAUTION = 100.0
_LEAST_PART = 2048  # Rows between two steps of the L1 term; fewer would not outweigh the Python.


class DualSolver(GroundedSolver):
    """An epoch is a pass over all rows, several over those that still move, and a check."""

    def __init__(self, ground: Ground, options: AutomaticOptions) -> None:
        super().__init__(ground, options)
        self._block = ground.objective.source.total(lambda block: replace(block, n_threads=1))
        self._generator = self._block.generator(options.seed)
        self._metric = metric = DualMetric(ground, self._block, self._generator)
        self._reach = padded(metric.reach)
        self._rows = np.zeros((3, self.n_rows))  # slopes, conjugates, lengths
        self._rows[2] = metric.lengths
        self._pivot = ground.first.model
        self._lasso_slopes = np.zeros(len(self._pivot))
        self._model = self._pivot - metric.solve(metric.ridge * self._pivot)

    def run_epoch(self) -> None:
        slopes = self._rows[0].copy()
        self._sweep(np.arange(self.n_rows))
        moving = np.flatnonzero(self._rows[0] != slopes)
        n_sweeps = min(_PASSES_PER_EPOCH * self.n_rows // max(len(moving), 1), _MOST_SWEEPS)
        for _ in range(n_sweeps):
            self._move_pivot()
            self._sweep(moving)
        model = self._sparse_model() if self._problem.penalty.l1 else self._model
        self.point = self._ground.objective.at(model, self.point.curvature)
        self.converged = self._duality_gap() <= self._allowed_gap()
        self._move_pivot()

    def _sweep(self, rows: Array) -> None:
        rows = self._generator.permutation(rows)
        if not self._problem.penalty.l1:
            self._visit(rows)
            return
        # A step of the penalty costs about as much as a row for each column.
        n_parts = len(rows) // max(len(self._model), _LEAST_PART) + 1
        for part in np.array_split(rows, n_parts):
            self._visit(part)
            change = self._lasso_change()
            self._lasso_slopes += change
            self._model = self._model - self._metric.solve(change)

    def _lasso_change(self) -> Array:
        """Return a step for the slopes of the L1 term. It is safe, since M^-1 <= diag(reach)."""
        l1, slopes = self._problem.penalty.l1, self._lasso_slopes[:-1]
        wanted = slopes + self._model[:-1] / self._metric.reach[:-1]
        return np.append(np.clip(wanted, -l1, l1) - slopes, 0.0)

    def _sparse_model(self) -> Array:
        model, reach = self._model.copy(), self._metric.reach[:-1]
        pushed = model[:-1] + reach * self._lasso_slopes[:-1]
        model[:-1] = soft_threshold(pushed, reach * self._problem.penalty.l1)
        return model

    def _visit(self, rows: Array) -> None:
        metric, anchor = self._metric, self._ground.objective.anchor(self._model)
        along = np.zeros(len(metric.gains))
        given = self._reach, metric.projections, metric.gains, along, self._rows

        def run(rows: Array) -> None:
            anchor.run(dual_pass, self._block, rows, *given)

        for _ in in_slices(self._block, rows, run):
            pass
        self._model = anchor.model[: len(self._model)] + metric.basis @ along

    def _move_pivot(self) -> None:
        move, self._pivot = self._model - self._pivot, self._model
        self._model = self._model + move - self._metric.solve(self._metric.ridge * move)

    def _duality_gap(self) -> float:
        model, weights, metric = self.point.model, self._block.weights, self._metric
        conjugates = np.average(self._rows[1], weights=weights if len(weights) else None)
        # The gradient that the slopes imply is zero, but for what the proximal term holds.
        residual = metric.proximal_force(self._pivot - self._model)
        residual += metric.ridge * (model - self._model)
        loss = self.objective - self._problem.penalty.of_model(model)
        if not self._problem.fit_intercept and model[-1]:
            shares = self._ground.objective.reading.weight_scale * (weights if len(weights) else 1)
            residual[-1] = np.sum(shares * self._rows[0])
        gap = loss + conjugates - (residual - metric.ridge * model) @ model
        gap += self._problem.penalty.l1 * np.abs(model[:-1]).sum()
        return float(gap + _CAUTION * residual @ metric.solve(residual) / 2)

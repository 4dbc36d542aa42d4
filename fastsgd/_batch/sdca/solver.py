"""Stochastic dual coordinate ascent (Shalev-Shwartz and Zhang, 2013).

Each row keeps a slope u, and the model is -sum(s * u * x) / l2. A step sets one row's u to the
slope at the margin that the step itself leads to. The duality gap is a sum over the rows, so it
both bounds the excess and tells which rows have settled and can be skipped.

Columns without enough L2 penalty for that, such as the intercept, are also pulled towards a
centre that follows the model: the proximal point method (Rockafellar, 1976).
"""

import math
from collections.abc import Callable

import numpy as np

from fastsgd._batch.options import Verdict
from fastsgd._batch.plan import Method
from fastsgd._batch.sdca.kernel import HEAD, SHARE, SLOPE, dual_gaps, dual_sweep
from fastsgd._batch.sdca.metric import ProximalMetric
from fastsgd._design.design import RowSet
from fastsgd._design.table import Table
from fastsgd._jit.compilation import Array
from fastsgd._jit.lanes import padded
from fastsgd._jit.threads import rows_per_call
from fastsgd._objective.datafit import Datafit
from fastsgd._objective.objective import Objective
from fastsgd._objective.passes import Job, Request, Task
from fastsgd._objective.penalty import soft_threshold
from fastsgd._objective.tolerance import EPSILON, Tolerance
from fastsgd._sgd.shuffle import Shuffle

_CUT_PER_EPOCH = 30  # of the gap. Beyond it, the rows that were skipped hold most of the rest.
_SKIPPED_SHARE = 0.1  # of the gap that an epoch aims for
_SECOND_CHANCE = 0.5  # that a row which looks settled is visited in the next sweep too
_MOST_PASSES_PER_EPOCH = 4
_MOST_EPOCHS = 500  # Half the default max_iter, so that Newton's method has room to take over.
_SWEEP_ENTRIES = 20_000  # The Python around a sweep takes as long as visiting so many.
_WEAKEST_LEVEL = 6  # Beyond it the head is most of a row, and moving its centre can overshoot.
_LAGGING = 3.0  # by this factor, one gap holds the other back; an epoch should cut both by as much


class ProxSDCA:
    """One output. An epoch is some sweeps over the unsettled rows, and a check of all rows."""

    method, rate, moments = Method.SDCA, 1.0, None

    def __init__(
        self,
        objective: Objective,
        datafit: Datafit,
        metrics: Callable[[int], ProximalMetric],
        tolerance: Tolerance,
        seed: int,
        most_passes: float,
    ) -> None:
        self._objective, self._datafit, self._metrics, self._tolerance = (
            objective,
            datafit,
            metrics,
            tolerance,
        )
        self._table, self._passes_left = objective.dataset.table, most_passes
        # Under L1 Newton's method is so slow that only its cost is a reason to give way.
        self._epochs_left = _MOST_EPOCHS if objective.penalty.is_smooth else math.inf
        self._generator = self._table.generator(seed, datafit.output)
        self._duals = np.zeros((objective.dataset.n_rows, 2))
        self._constant = tolerance.baseline.intercepts[0]
        self._level, self._metric, self._last_gap = 0, metrics(0), math.inf
        self._unsettled = self._metric.facts[:, SHARE] > 0
        centre = np.append(np.zeros(objective.dataset.width - 1), self._constant)
        self._place(centre, np.zeros_like(centre), np.zeros(len(self._metric.head_pull)))
        self.objective, self._gap, self.verdict = tolerance.constant_loss, math.inf, Verdict.GO_ON

    def _place(self, centre: Array, gradient: Array, head_gradient: Array) -> None:
        """Set the model to the one that a centre and the rows' summed gradient imply."""
        metric = self._metric
        self._head_centre = metric.head_of(centre)
        self._head = metric.head_pull * self._head_centre - head_gradient
        self._coef, self._lasso = padded(-metric.tail_steps * gradient), None
        if metric.thresholds is not None:
            self._coef_centre = padded(centre * (metric.tail_steps > 0))
            self._lasso = self._coef + metric.pull * self._coef_centre, metric.thresholds
            self._coef = padded(soft_threshold(*self._lasso))

    @property
    def model(self) -> Array:
        return self._metric.model(self._coef, self._head)

    @property
    def squared_slope(self) -> float:
        return float(self._metric.facts[:, SHARE] @ self._duals[:, SLOPE] ** 2)

    def epoch(self) -> Task[None]:
        yield Job(self._sweeps)
        check = _Check(self._metric, self._datafit, self._duals, self.model)
        loss, self.curvature, self._gap = (yield check).totals.tolist()
        if self._datafit.loss.has_kinks and loss > 0:  # A kink has none, so the slopes stand in.
            self.curvature = self.squared_slope / loss
        self._passes_left -= 1
        self._epochs_left -= 1
        self.objective = loss + self._objective.penalty.value(check.vectors)
        allowed, proximal_gap = self._allowed(), self._proximal_gap()
        if abs(self._gap) + abs(proximal_gap) <= allowed:  # A blow-up can make them negative.
            self.verdict = Verdict.CONVERGED
        elif not (self._passes_left > 0 and self._epochs_left > 0 and math.isfinite(self._gap)):
            self.verdict = Verdict.STALLED
        else:
            self._balance(proximal_gap, max(self._gap, allowed))
        self._unsettled |= check.gaps > self._negligible(max(allowed, self._gap / _CUT_PER_EPOCH))

    def _allowed(self) -> float:
        rounding = 64 * EPSILON * abs(self._tolerance.constant_loss)
        return self._tolerance.allowed(self.objective) + rounding

    def _negligible(self, aim: float) -> float:
        return _SKIPPED_SHARE * aim / len(self._duals)

    def _sweeps(self, table: Table) -> int:
        """Sweep over fewer and fewer rows, until their gap has fallen far enough."""
        rows, n_rows = np.flatnonzero(self._unsettled), len(self._duals)
        y = table.targets(self._datafit.output, slice(None))
        n_passes, aim = 0.0, None
        while n_passes < _MOST_PASSES_PER_EPOCH and len(rows):
            self._move_head_centre()
            order = Shuffle(len(rows), int(table.design.row_entries), self._generator).rows(
                0, len(rows)
            )
            visits = rows[order]
            gaps = self._sweep(visits, y)
            n_passes += (len(rows) + _SWEEP_ENTRIES / (table.design.row_entries + 20)) / n_rows
            gap = float(gaps.sum())
            aim = aim or max(self._allowed() / 2, min(gap, self._gap) / _CUT_PER_EPOCH)
            self._unsettled[visits] = gaps > self._negligible(aim)
            if gap <= aim:
                break
            rows = rows[
                self._unsettled[rows] | (self._generator.random(len(rows)) < _SECOND_CHANCE)
            ]
        self._passes_left -= n_passes
        return 0

    def _sweep(self, rows: Array, y: Array) -> Array:
        design, metric, gaps = self._table.design, self._metric, np.empty(len(rows))
        given = y, metric.facts, self._datafit.loss.compiled, metric.step, metric.steps
        state = self._lasso, self._coef, self._head, self._duals
        size = rows_per_call(0, design.row_entries)
        for start in range(0, len(rows), size):
            part = slice(start, start + size)
            dual_sweep(*design.kernel_view()[:2], rows[part], *given, *state, gaps[part])
        return gaps

    def _move_head_centre(self) -> None:
        move, self._head_centre = self._head - self._head_centre, self._head.copy()
        self._head += self._metric.head_pull * move

    def _move_tail_centre(self) -> None:
        """All rows feel this, so it waits until the last proximal problem is nearly solved."""
        if self._lasso is not None:
            move, self._coef_centre = self._coef - self._coef_centre, self._coef.copy()
            self._lasso[0][:] += self._metric.pull * move
            self._coef[:] = soft_threshold(*self._lasso)

    def _balance(self, proximal_gap: float, row_gap: float) -> None:
        """A weaker proximal term speeds up the centres and slows the rows. Keep them even."""
        is_slow = proximal_gap + row_gap > self._last_gap / _LAGGING
        self._last_gap = proximal_gap + row_gap
        if is_slow and self._level < _WEAKEST_LEVEL and proximal_gap > _LAGGING * row_gap:
            self._change_level(self._level + 1)
        elif is_slow and self._level and row_gap > _LAGGING * proximal_gap:
            self._change_level(self._level - 1)
        elif proximal_gap > self._gap:
            self._move_tail_centre()

    def _change_level(self, level: int) -> None:
        centre, self._level = self.model[0], level
        self._metric = metric = self._metrics(self._level)
        slopes, gradient = (
            metric.facts[:, SHARE] * self._duals[:, SLOPE],
            self._table.design.column_sums(1, 1),
        )
        gradient.add(slice(0, len(slopes)), slopes[None])
        self._place(centre, gradient.total()[0], slopes @ metric.facts[:, HEAD:])

    def _proximal_gap(self) -> float:
        """The pull towards the centres is a force that the true objective lacks.

        It can gain at most that force times the distance to the optimum. That is taken
        to be no more than the distance from the constant model, plus a typical margin.
        """
        metric, margin = self._metric, self._tolerance.baseline.typical_margin
        force = np.linalg.norm(metric.head_pull * (self._head - self._head_centre))
        distance = np.linalg.norm(self._head - self._constant * metric.head_of_intercept)
        gap = force * (distance + margin * metric.head_per_margin)
        if self._lasso is not None:
            forces = metric.proximal_weights * (self._coef - self._coef_centre)
            gap += np.abs(forces) @ np.maximum(np.abs(self._coef), np.abs(self._coef_centre))
        return float(gap)


class _Check(Request):
    """The loss, the curvature and the duality gap of all rows."""

    def __init__(
        self, metric: ProximalMetric, datafit: Datafit, duals: Array, model: Array
    ) -> None:
        self._facts, self._datafit, self._duals, self.vectors = metric.facts, datafit, duals, model
        self.gaps = np.empty(len(duals), np.float32)

    def respond(self, table: Table, rows: RowSet, products: Array) -> tuple[Array, list[Array]]:
        y, gaps = table.targets(self._datafit.output, rows), np.empty(products.shape[1])
        totals = dual_gaps(
            y, self._facts[rows], products[0], self._duals[rows], self._datafit.loss.compiled, gaps
        )
        self.gaps[rows] = gaps
        return np.array([*totals, gaps.sum()]), []

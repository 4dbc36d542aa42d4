"""Stochastic dual coordinate ascent (Shalev-Shwartz and Zhang, 2013).

Each row keeps a slope u, and the model is -sum(s * u * x) / l2. A step sets one row's u to the
slope at the margin that the step itself leads to. The duality gap is a sum over the rows, so it
both bounds the excess and tells which rows have settled and can be skipped.

Columns without enough L2 penalty for that, such as the intercept, are also held near a
centre that follows the model: the proximal point method (Rockafellar, 1976).
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from fastsgd._batch import tuning
from fastsgd._batch.options import Method, Verdict
from fastsgd._batch.sdca import kernel
from fastsgd._batch.sdca.gap import FeasibleSlopes
from fastsgd._batch.sdca.kernel import CENTRE, HEAD, PROXIMAL_SHARE, SHARE, SLOPE, WEIGHTS
from fastsgd._batch.sdca.metric import ProximalMetric
from fastsgd._design.design import Design, RowSet
from fastsgd._design.table import Table
from fastsgd._jit.compilation import Array
from fastsgd._jit.lanes import padded, padded_zeros
from fastsgd._jit.threads import rows_per_call
from fastsgd._objective.datafit import Datafit
from fastsgd._objective.objective import Objective
from fastsgd._objective.passes import Job, Request, Task
from fastsgd._objective.penalty import soft_threshold
from fastsgd._objective.tolerance import Tolerance

CUT_PER_EPOCH = 30  # of the gap. Beyond it, the rows that were skipped hold most of the rest.
SKIPPED_SHARE = 0.1  # of the gap that an epoch aims for
MOST_PASSES_PER_EPOCH = 6
_LEAD_ERROR = 1e-10  # relative, in two long sums that should be equal
_OVERSHOOT = 10.0  # With kinks the gap wavers from epoch to epoch, but not by this factor.
_WEAKEST_LEVEL = 6  # Beyond it the head is most of a row, and moving its centre can overshoot.
IMBALANCE = 3.0  # By this factor one gap holds the other back; an epoch should cut both as much.


class ProxSDCA:
    """One output. An epoch is some sweeps over the unsettled rows, and a check of all rows.

    The objective does not fall steadily, so ``model`` is the best that a check has seen.
    """

    method, rate, moments = Method.SDCA, 1.0, None

    def __init__(
        self,
        objective: Objective,
        datafit: Datafit,
        metrics: Callable[[int], ProximalMetric],
        tolerance: Tolerance,
        seed: int,
    ) -> None:
        self._objective, self._datafit = objective, datafit
        self._metrics, self._tolerance = metrics, tolerance
        dataset = objective.dataset
        self._table, self._generator = dataset.table, dataset.table.generator(seed, datafit.output)
        self.duals = np.zeros((dataset.n_rows, 4))
        self.duals[:, kernel.TARGET] = self._table.targets(datafit.output, slice(None))
        self._level, self._least_level, self._metric = 0, 0, metrics(0)
        self._last_gap = self._least_gap = math.inf
        self._sweep_visits = kernel.SWEEP_VISITS
        self._unsettled = self._metric.row_data[:, SHARE] > 0
        self.model = np.zeros((1, dataset.width))
        self.model[0, -1] = tolerance.baseline.intercepts[0]
        self.objective = self.constant_loss = tolerance.constant_loss
        self._aim = self.objective / CUT_PER_EPOCH
        self.verdict, self.n_passes, self._skipped_share = Verdict.GO_ON, 0.0, SKIPPED_SHARE

    def start(self, model: Array | None, duals: Array | None) -> Task[None]:
        """Begin at the duals of a like problem, or else at the slopes of a model, or at zero."""
        if model is not None:
            margins = yield from self._objective.margins(model)
            value = self._datafit.terms(self._table, slice(0, len(self.duals)), margins).totals[0]
            value += self._objective.penalty.value(model)
            if value < self.objective:
                self.model, self.objective = model, value
                kernel.take_slopes(margins[0], self._datafit.loss.compiled, self.duals)
        if duals is not None:
            self.duals[:] = duals
        if duals is None and self.model is not model:
            self._place(self.model[0], 0.0, 0.0)
            return
        self.duals[~self._unsettled, SLOPE:] = 0.0
        self._place(self.model[0], *self._gradients())
        # Slopes that are far off imply a wild model. The dual is then higher at a share of them.
        rise = -self._metric.row_data[:, SHARE] @ self.duals[:, kernel.CONJUGATE]
        bend = self._objective.penalty.l2 @ self.current()[0] ** 2
        if not rise >= bend:
            self.duals[:, SLOPE:] *= rise / bend if rise > 0 else 0.0
            self._place(self.model[0], *self._gradients())

    def _gradients(self) -> tuple[Array, Array]:
        """Return sum(s * u * x), and the same for the whitened head."""
        row_data, rows = self._metric.row_data, np.flatnonzero(self.duals[:, SLOPE] != 0)
        slopes = row_data[rows, SHARE] * self.duals[rows, SLOPE]
        return self._table.weighted_sum(rows, slopes), slopes @ row_data[rows, HEAD:]

    def _place(self, centre: Array, gradient: Array | float, head_gradient: Array | float) -> None:
        """Set the weights to those that a centre and the rows' summed gradient imply."""
        metric = self._metric
        self._head = head = np.empty((3, len(metric.head_l2)))
        head[CENTRE], head[PROXIMAL_SHARE] = metric.head_of(centre), 1 - metric.head_l2
        head[WEIGHTS] = head[PROXIMAL_SHARE] * head[CENTRE] - head_gradient
        self._head_lasso_slope = np.zeros(len(metric.head_l2))
        self._coef, self._lasso = padded_zeros(1, len(centre))[0], None
        self._coef[: len(centre)] = metric.tail_steps * -gradient
        if metric.thresholds is not None:
            self._coef_centre = padded(centre * metric.in_tail)
            shifted = self._coef + metric.tail_proximal_share * self._coef_centre
            self._lasso = shifted, metric.thresholds
            self._coef = padded(soft_threshold(*self._lasso))

    def current(self) -> Array:
        return self._metric.model(self._coef, self._head[WEIGHTS] + self._head_lasso_slope)

    def _step_head_lasso(self, model: Array) -> None:
        """Take up the slope of the head's L1 term that the current model implies."""
        if self._metric.head_l1.any():
            change = self._metric.head_of(model[0]) - self._head[WEIGHTS]
            self._head[WEIGHTS] += change
            self._head_lasso_slope -= change

    def epoch(self) -> Task[None]:
        yield Job(self._sweeps)
        model, tolerance = self.current(), self._tolerance
        self._step_head_lasso(model)
        next_aim = max(tolerance.allowed_gap(self.objective) / 2, self._aim / CUT_PER_EPOCH)
        check = _Check(self, model, self._negligible(next_aim))
        loss, self.curvature, self.squared_slope, row_gap = (yield check).totals.tolist()
        if self._datafit.loss.has_kinks and loss > 0:  # A kink has none, so the slopes stand in.
            self.curvature = self.squared_slope / loss
        self.n_passes += 1
        value = loss + self._objective.penalty.value(model)
        if value < self.objective:
            self.model, self.objective = model, value
        # The gap is measured at the current model, and the best one is so much nearer the optimum.
        allowed, lead = tolerance.allowed_gap(self.objective), sure_lead(value, self.objective)
        proximal_gap = self._estimated_proximal_gap()
        gap = abs(row_gap - lead) + proximal_gap
        if not math.isfinite(gap):
            self.verdict = Verdict.STALLED
            return
        least_aim = allowed / 2
        if gap <= allowed:
            proved = self._proved_gap(model, loss, row_gap, allowed + lead)
            if proved <= allowed + lead:
                self.verdict = Verdict.CONVERGED
                return
            proximal_gap, least_aim = proved - row_gap, min(allowed, self._aim) / 2
            if self._lasso is not None:  # The proof needs a weaker term, however the rows object.
                self._least_level = min(self._level + 1, _WEAKEST_LEVEL)
        self._aim = max(least_aim, min(row_gap, self._least_gap) / CUT_PER_EPOCH)
        self._balance(proximal_gap, row_gap, allowed)

    def _proved_gap(self, model: Array, loss: float, row_gap: float, allowed: float) -> float:
        """Return a true duality gap. It takes a pass only if that could bring it within bounds."""
        margin = self._tolerance.baseline.typical_margin
        head_slope = self._metric.head_l2 * self._head[WEIGHTS] + self._head_lasso_slope
        slopes = FeasibleSlopes(self._metric, self.duals, head_slope, margin)
        # The cuts move the weights of the tail by at most their reach, in the norm of L2.
        gap = row_gap + slopes.price + slopes.reach**2 / 2
        if self._lasso is None and (gap <= allowed or row_gap + slopes.price > allowed):
            return gap
        return slopes.gap(self._objective, model, loss, row_gap)

    def _negligible(self, aim: float) -> float:
        return self._skipped_share * aim / len(self.duals)

    @property
    def _imbalance_price(self) -> float:
        return self._tolerance.baseline.typical_margin * self._metric.head_per_margin

    def _sweeps(self, table: Table) -> int:
        """Sweep over fewer and fewer rows, until their gap has fallen far enough."""
        if not self._unsettled.any():  # Then the centre must move, which all rows feel.
            self._unsettled = self._metric.row_data[:, SHARE] > 0
        design, metric, rows = table.design, self._metric, np.flatnonzero(self._unsettled)
        goal = kernel.Goal(
            self._aim, self._negligible(self._aim), self._imbalance_price, self._sweep_visits
        )
        given = metric.row_data, self._datafit.loss.compiled, metric.steps, goal
        state = self._lasso, self._coef, self._head, self.duals, rows
        sweeps = partial(kernel.dual_sweeps, *design.kernel_view()[:2], *given, *state)
        self.n_passes += sweep_until_done(sweeps, len(rows), design, self._generator)
        return 0

    def _estimated_proximal_gap(self) -> float:
        """Return about what the proximal terms add to the gap. It steers, and proves nothing."""
        head = self._head
        imbalance = np.linalg.norm(head[PROXIMAL_SHARE] * (head[WEIGHTS] - head[CENTRE]))
        gap = self._imbalance_price * imbalance
        if self._lasso is not None:
            gradient = self._metric.tail_proximal * (self._coef - self._coef_centre)
            gap += np.abs(gradient) @ np.maximum(np.abs(self._coef), np.abs(self._coef_centre))
        return float(gap)

    def _balance(self, proximal_gap: float, row_gap: float, allowed: float) -> None:
        """A weaker proximal term speeds up the centres and slows the rows. Keep them even."""
        counted = max(row_gap, min(allowed, 2 * self._aim))
        is_slow = proximal_gap + counted > self._last_gap / IMBALANCE
        has_overshot = counted > _OVERSHOOT * self._least_gap and self._lasso is None
        self._last_gap = proximal_gap + counted
        self._least_gap = min(self._least_gap, self._last_gap)
        if is_slow and not self._datafit.loss.is_piecewise:
            self._skipped_share /= IMBALANCE  # Rows that look settled may hold the head together.
        if has_overshot:  # In many short sweeps, the centre went where skipped rows object.
            self._sweep_visits = min(tuning.GROWTH * self._sweep_visits, len(self.duals) // 4)
            self._least_gap = self._last_gap
        elif is_slow and self._level < _WEAKEST_LEVEL and proximal_gap > IMBALANCE * counted:
            self._change_level(self._level + 1)
        elif is_slow and self._level > self._least_level and counted > IMBALANCE * proximal_gap:
            self._change_level(self._level - 1)
        elif self._lasso is not None and proximal_gap > row_gap:
            # All rows feel this, so it waits until the last proximal problem is nearly solved.
            move, self._coef_centre = self._coef - self._coef_centre, self._coef.copy()
            self._lasso[0][:] += self._metric.tail_proximal_share * move
            self._coef[:] = soft_threshold(*self._lasso)
            self._unsettled |= self.duals[:, SLOPE] != 0

    def _change_level(self, level: int) -> None:
        centre, self._level, self._metric = self.current()[0], level, self._metrics(level)
        self._place(centre, *self._gradients())


def sure_lead(current: float, best: float) -> float:
    """Return by how much the best objective is lower, less the rounding of a wild current one."""
    return (current - best) * (1 - _LEAD_ERROR)


def sweep_until_done(
    sweeps: Callable[..., Any],
    n_rows: int,
    design: Design,
    generator: np.random.Generator,
    n_outputs: int = 1,
) -> float:
    """Call a kernel of sweeps over some rows, briefly each time. Return the passes that it made."""
    cursor, n_visits, budget = kernel.Cursor(n_rows), 0, MOST_PASSES_PER_EPOCH * design.n_rows
    brief = rows_per_call(0, n_outputs * design.row_entries)
    while cursor.n_rows and (n_visits < budget or cursor.position):
        most_visits = min(max(budget - n_visits, cursor.n_rows - cursor.position), brief)
        *fields, made = sweeps(cursor, most_visits, int(generator.integers(2**62)))
        cursor, n_visits = kernel.Cursor(*fields), n_visits + made
    return n_visits / design.n_rows


class _Check(Request):
    """The totals of `dual_gaps` over all rows."""

    def __init__(self, solver: ProxSDCA, model: Array, negligible: float) -> None:
        self._solver, self.vectors, self._negligible = solver, model, negligible

    def respond(self, table: Table, rows: RowSet, products: Array) -> tuple[Array, list[Array]]:
        solver = self._solver
        given = solver._metric.row_data[rows], products[0], solver._datafit.loss.compiled
        state = solver.duals[rows], solver._unsettled[rows]
        return np.array(kernel.dual_gaps(*given, self._negligible, *state)), []

"""SDCA for sixteen classes or labels at once, on a sparse table whose only head is the intercept.

A rare class needs a few visits to all rows, and many to the few near its margin. Alone, the visits
to all rows would be nearly all its cost. In a group they are shared, and so is the Python.
"""

import math
from functools import partial

import numpy as np

from fastsgd._batch.options import Method, Verdict
from fastsgd._batch.sdca import group_kernel as kernel
from fastsgd._batch.sdca.group_kernel import CENTRE, INTERCEPT, LANES, LEAST_SLOPE, STEP
from fastsgd._batch.sdca.kernel import CONJUGATE, SHARE, SLOPE, TARGET
from fastsgd._batch.sdca.metric import ProximalMetric
from fastsgd._batch.sdca.solver import (
    CUT_PER_EPOCH,
    IMBALANCE,
    SKIPPED_SHARE,
    ProxSDCA,
    sure_lead,
    sweep_until_done,
)
from fastsgd._design.table import Table
from fastsgd._jit.compilation import Array
from fastsgd._jit.lanes import padded_zeros
from fastsgd._jit.threads import rows_per_call
from fastsgd._objective.objective import Objective
from fastsgd._objective.passes import Job, Task
from fastsgd._objective.tolerance import Tolerance
from fastsgd.losses import Loss

# A rare class's intercept has little curvature, so it needs a long step. This one, for each row of
# the table, shortens the step of a row by at most a quarter.
LOGISTIC_INTERCEPT_STEP = 1.5


class Group:
    """The state of all lanes. A lane that has no member, or no longer, has no aim."""

    def __init__(
        self, objective: Objective, loss: Loss, metric: ProximalMetric, seeds: tuple[int, int]
    ) -> None:
        dataset = objective.dataset
        self._table, self._l2, self._metric = dataset.table, objective.penalty.l2, metric
        self._generator, self._loss = self._table.generator(*seeds), kernel.MarginLoss(True)
        for ramp in loss.ramps:
            self._loss = kernel.MarginLoss(False, ramp.shift, ramp.high, ramp.softness)
        self.shares = metric.row_data[:, SHARE]
        self._row_data = np.column_stack([self.shares, metric.tail_lengths])
        self.coef, self.lanes = padded_zeros(dataset.width, LANES), padded_zeros(7, LANES)
        self.duals = padded_zeros(dataset.n_rows, LANES * (1 + self._loss.is_logistic))
        self.duals[:, :LANES] = LEAST_SLOPE
        self.lanes[kernel.AIM :] = math.inf
        self.has_kinks, self.is_logistic = loss.has_kinks, self._loss.is_logistic
        self.first_step = metric.intercept_step
        if self.is_logistic and self.first_step:
            self.first_step = max(self.first_step, LOGISTIC_INTERCEPT_STEP * dataset.n_rows)
        self.lanes[STEP] = self.first_step
        self._unsettled = self.shares > 0
        self.n_epochs = self.n_asked = 0

    def wake_all_rows(self) -> None:
        self._unsettled[:] = self.shares > 0

    def duals_of(self, lane: int) -> Array:
        slopes, duals = self.duals[:, lane], np.zeros((len(self.duals), 4))
        duals[:, TARGET], duals[:, SLOPE] = -np.sign(slopes), slopes
        duals[np.abs(slopes) == LEAST_SLOPE, SLOPE] = 0.0
        is_logistic, shift, _, softness = self._loss
        sizes = np.abs(duals[:, SLOPE])
        duals[:, CONJUGATE] = (
            self.duals[:, LANES + lane] if is_logistic else sizes * (softness / 2 * sizes - shift)
        )
        return duals

    def epoch(self, margin: float, table: Table) -> int:
        """Sweep until each lane has met its aim, and check all rows."""
        design, lanes, n_rows = self._table.design, self.lanes, len(self.duals)
        if not self._unsettled.any():  # Then an intercept must move, which all rows feel.
            self.wake_all_rows()
        X, rows = design.kernel_view()[0], np.flatnonzero(self._unsettled)
        given = X, self._row_data, self._loss, self._metric.tail_steps, margin
        sweeps = partial(kernel.group_sweeps, *given, self.coef, lanes, self.duals, rows)
        self.last_passes = sweep_until_done(sweeps, len(rows), design, self._generator, LANES) + 1
        lanes[kernel.NEGLIGIBLE] = lanes[kernel.NEXT_NEGLIGIBLE]
        self.totals = padded_zeros(kernel.N_TOTALS, LANES)
        step = rows_per_call(0, design.row_entries)
        state = self._row_data, self._loss, self.coef, lanes, self.duals, self._unsettled
        for start in range(0, n_rows, step):
            kernel.group_check(X, start, min(start + step, n_rows), *state, self.totals)
        self.penalties = np.einsum("j,jk,jk->k", self._l2, self.coef, self.coef) / 2
        self.n_epochs += 1
        return 0


class GroupMember:
    """One output, in one lane of a group. The first to ask for an epoch runs it for all."""

    method, rate, moments = Method.SDCA, 1.0, None

    def __init__(self, group: Group, lane: int, tolerance: Tolerance) -> None:
        self._group, self._lane, self._tolerance = group, lane, tolerance
        self._state, self._last_gap = group.lanes[:, lane], math.inf
        self.objective = self.constant_loss = tolerance.constant_loss
        self._aim, self._start_objective = self.objective / CUT_PER_EPOCH, math.inf
        self._start: Array | None = None
        self.verdict, self.n_passes = Verdict.GO_ON, 0.0

    def start_cold(self, signs: Array) -> None:
        self._place(signs, 0.0, 0.0, 0.0)
        self._state[INTERCEPT] = self._state[CENTRE] = self._tolerance.baseline.intercepts[0]

    def start_from(self, solver: ProxSDCA) -> None:
        """Take over from a solver that has made its warm start."""
        duals, current = solver.duals, solver.current()[0]
        self._place(duals[:, TARGET], np.abs(duals[:, SLOPE]), duals[:, CONJUGATE], current[:-1])
        state, imbalance = self._state, self._group.shares @ duals[:, SLOPE]
        state[CENTRE] = solver.model[0, -1]
        state[INTERCEPT] = state[CENTRE] - state[STEP] * imbalance
        self._start, self._start_objective = solver.model, solver.objective
        self.objective = solver.objective

    def _place(
        self, signs: Array, sizes: Array | float, conjugates: Array | float, coef: Array | float
    ) -> None:
        group, lane = self._group, self._lane
        group.duals[:, lane] = signs * -np.maximum(sizes, LEAST_SLOPE)
        if group.n_epochs or np.ndim(coef):
            group.coef[:-1, lane] = coef
            group.duals[:, lane + LANES :: LANES] = np.reshape(conjugates, (-1, 1))
            group.wake_all_rows()

    @property
    def duals(self) -> Array:
        """As `ProxSDCA` has them, for a warm start."""
        return self._group.duals_of(self._lane)

    @property
    def model(self) -> Array:
        if self._start is not None and self.objective == self._start_objective:
            return self._start
        return np.append(self._group.coef[:-1, self._lane], self._state[INTERCEPT])[None]

    def epoch(self) -> Task[None]:
        group, state, tolerance = self._group, self._state, self._tolerance
        last_aim = tolerance.allowed_gap(self.objective) / 2
        share = SKIPPED_SHARE / len(group.duals)
        if group.is_logistic:  # Skip no row: together, they hold a rare class's intercept.
            self._aim, share = min(self._aim, last_aim), -share
        next_aim = max(last_aim, self._aim / CUT_PER_EPOCH)
        state[kernel.AIM :] = self._aim, share * self._aim, share * next_aim
        n_epochs = group.n_epochs
        if group.n_asked == n_epochs:
            group.n_asked += 1
            yield Job(partial(group.epoch, tolerance.baseline.typical_margin))
        while group.n_epochs == n_epochs:
            yield None
        state[kernel.AIM :] = math.inf
        self.n_passes += group.last_passes
        self._judge(*group.totals[:, self._lane].tolist())

    def _judge(self, row_gap: float, squares: float, curvature: float, *sums: float) -> None:
        """The sums are those of the loss, |u| and its reach: over all rows, then the positive."""
        (loss, *_), positive, state = sums, sums[3:], self._state
        self.squared_slope = squares
        self.curvature = squares / loss if self._group.has_kinks and loss > 0 else curvature
        value = loss + self._group.penalties[self._lane]
        self.objective = min(value, self._start_objective)
        # Cutting the slopes of the heavier side balances the intercept, as in `FeasibleSlopes`.
        negative = [whole - part for whole, part in zip(sums, positive, strict=False)]
        (side_loss, slopes, reach), lighter = sorted((positive, negative), key=lambda s: -s[1])
        cut = 1 - lighter[1] / slopes if state[STEP] and slopes else 0.0
        price = cut * side_loss + (cut * reach) ** 2 / 2
        gap = abs(row_gap - sure_lead(value, self.objective)) + price
        allowed = self._tolerance.allowed_gap(self.objective)
        if not math.isfinite(gap):
            self.verdict = Verdict.STALLED
        elif gap <= allowed:
            self.verdict = Verdict.CONVERGED
        else:
            self._aim = max(min(allowed, self._aim) / 2, row_gap / CUT_PER_EPOCH)
            self._balance(price, max(row_gap, allowed), gap)

    def _balance(self, price: float, row_gap: float, gap: float) -> None:
        """A weaker proximal term speeds up the intercept and slows the rows. Keep them even."""
        state, is_slow, self._last_gap = self._state, gap > self._last_gap / IMBALANCE, gap
        factor = 1.0
        if is_slow and price > IMBALANCE * row_gap:
            factor = IMBALANCE
        elif is_slow and row_gap > IMBALANCE * price and state[STEP] > self._group.first_step:
            factor = 1 / IMBALANCE
        state[STEP] *= factor
        state[CENTRE] = state[INTERCEPT] + factor * (state[CENTRE] - state[INTERCEPT])

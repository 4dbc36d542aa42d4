"""A loss with kinks under L1 on a table wider than long.

An active set would have to exchange columns one at a time there. An interior point moves all at
once, and its steps are solved among the rows. Columns join as their slopes near their thresholds
(Gondzio and Sarkissian, 1996).
"""

from contextlib import suppress

import numpy as np
from scipy.linalg import blas, cho_solve, cholesky, qr, solve_triangular

from fastsgd._batch import tuning
from fastsgd._batch.interior_point.saddle import (
    DAMPING,
    MOST_STEPS,
    SaddlePoints,
    Solve,
    with_columns,
    without_columns,
)
from fastsgd._batch.newton.proximal import LEAST_NEWCOMERS, smallest
from fastsgd._batch.options import Method, Verdict
from fastsgd._jit.compilation import Array
from fastsgd._objective.datafit import Datafit
from fastsgd._objective.objective import Objective
from fastsgd._objective.passes import Task
from fastsgd._objective.tolerance import Tolerance

_NEAR = 0.9  # of its threshold. A column that joins only beyond it shortens the next steps.
_SCALED_COLUMNS = 384  # Enough at a time for BLAS to run at full speed.
_MOST_ENTRIES = 1 << 25  # in the dense copy of those columns: 256 MB


class _AmongRows(SaddlePoints):
    """One problem, by Woodbury's identity. Columns that it would cost digits go through a QR."""

    def _solver(self, of_columns: Array, of_rows: Array) -> Solve:
        X, ridge, curvatures = self.X, of_columns[0], of_rows[0]
        sizes = np.einsum("ij,ij->j", X, X) / ridge
        rank = len(X) // 2
        usual = np.partition(sizes, -rank - 1)[-rank - 1] if len(sizes) > rank else 0.0
        in_head = sizes > tuning.LARGE_SIZE * usual
        steps = np.where(in_head | (ridge == 0), 0.0, 1 / ridge)
        lower = np.diag(1 / curvatures).T  # In Fortran's order, LAPACK works in place.
        if usual:
            for span in range(0, len(steps), _SCALED_COLUMNS):
                part = slice(span, span + _SCALED_COLUMNS)
                scaled = X[:, part] * np.sqrt(steps[part])
                lower = blas.dsyrk(1.0, scaled, 1.0, lower, lower=True, overwrite_c=True)
            lower.flat[:: len(X) + 1] *= 1 + DAMPING
            lower = cholesky(lower, lower=True, overwrite_a=True, check_finite=False)
        else:
            lower = np.sqrt(lower)

        def whiten(values: Array, trans: int = 0) -> Array:
            return solve_triangular(lower, values, trans, lower=True, check_finite=False)

        head = whiten(X[:, in_head])
        least = np.where(ridge[in_head] > 0, ridge[in_head], DAMPING * np.sum(head**2, axis=0))
        stacked = np.vstack([head, np.diag(np.sqrt(least))])
        upper = qr(stacked, mode="r", check_finite=False)[0][: head.shape[1]]

        def solve(slopes: Array, shifts: Array) -> tuple[Array, Array]:
            whitened = whiten(shifts[0] / curvatures - X @ (steps * slopes[0]))
            head_slopes = slopes[0, in_head] + whitened @ head
            of_head = -cho_solve((upper, False), head_slopes, check_finite=False)
            row_changes = whiten(whitened + head @ of_head, trans=1)
            move = -steps * (slopes[0] + row_changes @ X)
            move[in_head] = of_head
            return move[None], (row_changes - shifts) / curvatures

        return solve


class WideInteriorPoint:
    """An epoch is one step, and ``model`` the best so far. Of ``start``, only the zeros count.

    Outputs that take turns copy their columns anew for each step, so only one copy exists.
    """

    method, rate, moments, duals = Method.INTERIOR_POINT, 1.0, None, None
    _newcomers: Array

    def __init__(
        self, objective: Objective, datafit: Datafit, tolerance: Tolerance, start: Array | None
    ) -> None:
        table, penalty, baseline = objective.dataset.table, objective.penalty, tolerance.baseline
        self._table, self._penalty, self._tolerance = table, penalty, tolerance
        shares = table.shares(slice(0, table.design.n_rows), datafit.weight_scale)
        self._rows = rows = np.flatnonzero(shares)
        self._loss, self._shares, y = (
            datafit.loss,
            shares[rows],
            table.targets(datafit.output, rows),
        )
        self._batch = without_columns(self._loss, y, self._shares, baseline)
        self._columns, self._by_column = np.empty(0, np.intp), np.empty((0, len(rows)))
        self._keeps_copy = objective.dataset.n_outputs == 1
        self.model = np.zeros((1, table.design.width))
        self.model[0, -1] = baseline.intercepts[0]
        self.objective = self.constant_loss = tolerance.constant_loss
        self.curvature = 1 / baseline.natural_width
        self.verdict, self._steps_left = Verdict.GO_ON, MOST_STEPS
        self._is_outside = penalty.free & (penalty.l1 > 0)
        first = np.flatnonzero(penalty.free & ~self._is_outside)
        if start is not None:
            first = np.append(first, np.flatnonzero(self._is_outside & (start[0] != 0)))
        self._is_outside[first] = False
        margins = np.full((1, len(rows)), self.model[0, -1])
        self._choose_newcomers(datafit.terms(table, rows, margins).slopes[0])
        self._newcomers = np.append(first, self._newcomers)

    def _choose_newcomers(self, row_slopes: Array) -> None:
        slopes = np.abs(self._table.weighted_sum(self._rows, row_slopes))
        ratios = np.where(self._is_outside, slopes / self._penalty.l1, 0.0)
        room = max(LEAST_NEWCOMERS, len(self._columns) // 2)
        self._newcomers = smallest(np.where(ratios > _NEAR, -ratios, np.inf), room)
        self._steepest, self.squared_slope = ratios.max(), float(row_slopes**2 @ (1 / self._shares))

    def _with_newcomers(self) -> _AmongRows:
        new, by_column = self._newcomers, self._by_column
        self._is_outside[new], self._columns = False, np.append(self._columns, new)
        self._batch = with_columns(self._batch, self._penalty, new, self.model[0, new])
        if len(missing := self._columns[len(by_column) :]):
            parts = by_column, self._table.design.take(self._rows, missing).T
            by_column = np.concatenate(parts, out=np.empty((len(self._columns), len(self._rows))))
        if self._keeps_copy:
            self._by_column = by_column
        n_lasso = int(np.count_nonzero(self._batch.l1))
        return _AmongRows(by_column.T, self._loss, n_lasso, self._penalty.free[-1])

    def epoch(self) -> Task[None]:
        yield from ()
        self.verdict = Verdict.STALLED
        size = len(self._rows) * (len(self._columns) + len(self._newcomers))
        if self._steps_left and size <= _MOST_ENTRIES and np.isfinite(self._steepest):
            with suppress(np.linalg.LinAlgError):
                self.verdict = Verdict.CONVERGED if self._step() else Verdict.GO_ON

    def _step(self) -> bool:
        """Return whether the duality gap has closed."""
        saddle = self._with_newcomers()
        self._batch = batch = saddle.step(self._batch)
        self._steps_left -= 1
        self._choose_newcomers(saddle.balanced(batch)[1][0])
        weights = saddle.with_zeros(batch)
        value = float(saddle.objectives(batch, weights)[0])
        allowed = self._tolerance.allowed_gap(value)
        is_solved = self._steepest <= 1 and value - saddle.lower_bounds(batch)[0] <= allowed
        if is_solved or value < self.objective:
            self.model, self.objective = np.zeros_like(self.model), value
            self.model[0, self._columns] = weights
        return bool(is_solved)

"""A loss with kinks under L1 on a table wider than long.

An active set would have to exchange columns one at a time there. An interior point moves all at
once, and its steps are solved among the rows. Columns join as their slopes near their thresholds
(Gondzio and Sarkissian, 1996).
"""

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
from fastsgd._batch.least_squares import Solved
from fastsgd._batch.newton.proximal import LEAST_NEWCOMERS, smallest
from fastsgd._batch.options import Method
from fastsgd._jit.compilation import Array
from fastsgd._objective.datafit import Datafit
from fastsgd._objective.objective import Objective
from fastsgd._objective.tolerance import Tolerance

_NEAR = 0.9  # of its threshold. A column that joins only beyond it shortens the next steps.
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
        lower = np.diag(1 / curvatures)
        if usual:
            lower += blas.dsyrk(1.0, X * np.sqrt(steps), lower=True)
            lower.flat[:: len(X) + 1] *= 1 + DAMPING
            lower = cholesky(lower, lower=True, check_finite=False)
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


def wide_optimum(
    objective: Objective, datafit: Datafit, tolerance: Tolerance, start: Array | None
) -> Solved | None:
    """Return None if the duality gap does not close. Of ``start``, only the zeros count."""
    table, penalty, loss = objective.dataset.table, objective.penalty, datafit.loss
    design, baseline = table.design, tolerance.baseline
    shares = table.shares(slice(0, design.n_rows), datafit.weight_scale)
    rows = np.flatnonzero(shares)
    batch = without_columns(loss, table.targets(datafit.output, rows), shares[rows], baseline)
    model = np.zeros((1, design.width))
    model[0, -1] = baseline.intercepts[0]
    columns, X = np.empty(0, np.intp), np.empty((len(rows), 0), order="F")
    is_outside, saddle = penalty.free & (penalty.l1 > 0), None
    new = np.flatnonzero(penalty.free & ~is_outside)
    if start is not None:
        new = np.append(new, np.flatnonzero(is_outside & (start[0] != 0)))
    row_slopes = datafit.terms(table, rows, np.full((1, len(rows)), model[0, -1])).slopes[0]
    for _ in range(MOST_STEPS):
        is_outside[new] = False
        ratios = np.where(is_outside, np.abs(table.weighted_sum(rows, row_slopes)) / penalty.l1, 0)
        if not np.isfinite(ratios).all():
            return None
        if saddle and ratios.max() <= 1:
            weights = saddle.with_zeros(batch)
            value = float(saddle.objectives(batch, weights)[0])
            if value - saddle.lower_bounds(batch)[0] <= tolerance.allowed_gap(value):
                model[0, columns] = weights
                squared_slope = float(row_slopes**2 @ (1 / shares[rows]))
                curvature = 1 / baseline.natural_width
                return Solved(model, value, squared_slope, None, curvature, Method.INTERIOR_POINT)
        room = max(LEAST_NEWCOMERS, len(columns) // 2)
        new = np.append(new, smallest(np.where(ratios > _NEAR, -ratios, np.inf), room))
        if len(rows) * (len(columns) + len(new)) > _MOST_ENTRIES:
            break
        if len(new) or not saddle:
            is_outside[new], columns = False, np.append(columns, new)
            X = np.asfortranarray(np.hstack([X, design.take(rows, new)]))
            batch, new = with_columns(batch, penalty, new, model[0, new]), new[:0]
            saddle = _AmongRows(X, loss, int(np.count_nonzero(batch.l1)), penalty.free[-1])
        try:
            batch = saddle.step(batch)
        except np.linalg.LinAlgError:
            break
        row_slopes = saddle.balanced(batch)[1][0]
    return None

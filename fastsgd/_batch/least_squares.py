"""Ridge regression on a small dense table, whose arithmetic is less than the Python of a pass."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from fastsgd._batch.newton.preconditioners.roots import WEAK
from fastsgd._batch.options import Method, Verdict
from fastsgd._design.dataset import LARGEST, SMALLEST
from fastsgd._jit.compilation import Array
from fastsgd._objective.objective import CurvatureMoments, Objective
from fastsgd._objective.passes import Task


class Solved(NamedTuple):
    """Stands for the solver of an output that needs no epoch."""

    model: Array
    objective: float
    squared_slope: float
    moments: CurvatureMoments | None
    curvature: float = 1.0
    method: Method = Method.NEWTON
    verdict: Verdict = Verdict.CONVERGED
    rate: float = 1.0
    duals: None = None

    def epoch(self) -> Task[None]:
        yield from ()


def least_squares(objective: Objective, outputs: list[int]) -> tuple[list[Solved], Array] | None:
    """Return the optima and the Gram matrix, from two Newton steps: the second mends the rounding.

    Returns None for columns that are nearly collinear, not finite or of an absurd size. The
    general loop handles those, or explains them.
    """
    dataset, penalty = objective.dataset, objective.penalty
    table, rows, size = (
        dataset.table,
        np.arange(dataset.n_rows),
        dataset.width - 1 + penalty.free[-1],
    )
    whole = table.design.take(rows)
    weighted = whole.T * table.shares(rows, 1 / dataset.targets.weight)
    gram, l2 = weighted @ whole, penalty.l2[:size]
    hessian = gram[:size, :size] + np.diag(l2)
    scale = hessian.diagonal() ** -0.5
    if not 1 / LARGEST < scale.min() <= scale.max() < 1 / SMALLEST:
        return None
    upper, failed = lapack.dpotrf(hessian * scale * scale[:, None])
    if failed or not lapack.dpocon(upper, 1.0)[0] > WEAK:
        return None
    y, X = np.array([table.targets(k, slice(None)) for k in outputs]), whole[:, :size]
    if len(table.weights):
        y = np.where(table.weights > 0, y, 0.0)  # The target of such a row may be anything.
    models = np.zeros((len(y), dataset.width))
    models[:, -1] = dataset.targets.mean[outputs] * penalty.free[-1]
    weights, residuals = models[:, :size], models[:, -1:] - y
    for _ in range(2):
        gradient = residuals @ weighted[:size].T + l2 * weights
        weights -= lapack.dpotrs(upper, (gradient * scale).T)[0].T * scale
        residuals = weights @ X.T - y
    squares, moments = (
        residuals**2 @ weighted[-1],
        CurvatureMoments(gram[-1:], gram.diagonal()[None]),
    )
    values = (squares + weights**2 @ l2) / 2
    optima = zip(models[:, None], values.tolist(), squares.tolist(), strict=True)
    return [Solved(*optimum, moments) for optimum in optima], gram[:size, :size]

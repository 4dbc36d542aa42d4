"""What a fit leaves for `partial_fit`, as plain data. Its keys are part of the pickle format."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from fastsgd._batch import tuning
from fastsgd._batch.assembly import Assembly, ProblemSolver
from fastsgd._batch.options import Verdict
from fastsgd._design.dataset import Dataset
from fastsgd._jit.compilation import Array
from fastsgd._objective.objective import CurvatureMoments


class Outcome(NamedTuple):
    """What is kept of a problem's solver, besides its model."""

    method: str
    verdict: Verdict
    objective: float
    loss: float
    squared_slope: float
    curvature: Array | float
    moments: CurvatureMoments | None

    @classmethod
    def of(cls, solver: ProblemSolver, penalty: float, has_moments: bool) -> Self:
        totals = solver.objective, abs(solver.objective - penalty), solver.squared_slope
        moments = solver.moments if has_moments else None
        return cls(solver.method, solver.verdict, *totals, solver.curvature, moments)


def handover(assembly: Assembly, outcomes: Sequence[Outcome]) -> dict[str, Any]:
    """Return each output's totals, and one description of the columns for all of them."""
    dataset, penalty = assembly.dataset, assembly.objective.penalty
    n_coupled, fit_intercept = assembly.costs.n_coupled, bool(penalty.free[-1])
    measured = [outcome.moments for outcome in outcomes if outcome.moments is not None]
    if measured:
        first, second = np.zeros((2, dataset.width))
        for own in measured:
            first += (own.first / own.total).mean(axis=0) / len(measured)
            second += (own.second / own.total).mean(axis=0) / len(measured)
    else:
        first, second = dataset.column_means(), dataset.column_sizes
    moments = CurvatureMoments(first[None], second[None])
    state = {
        "kind": "fitted",
        "n_rows": dataset.n_rows,
        "row_entries": dataset.row_entries,
        "weight": dataset.targets.weight,
        "columns": dataset.columns,
        "loss": np.repeat([outcome.loss for outcome in outcomes], n_coupled),
        "squared_slope": np.repeat([outcome.squared_slope for outcome in outcomes], n_coupled),
        "curvature": np.hstack([outcome.curvature for outcome in outcomes]),
        "mean": dataset.centre + moments.means(fit_intercept)[:, :-1],
        "variance": moments.variances(fit_intercept)[:, :-1],
    }
    gram = assembly.shared.gram
    if gram is None and dataset.in_memory and dataset.width - 1 <= tuning.HANDED_OVER_COLUMNS:
        gram = _sampled_gram(dataset, np.flatnonzero(penalty.free))
    if gram is not None:
        mean = gram[-1, :-1] / (gram[-1, -1] or 1.0) if fit_intercept else np.zeros(len(gram))
        covariance = gram[: len(mean), : len(mean)] - np.outer(mean, gram[-1, : len(mean)])
        state |= {"mean": dataset.centre + mean[None], "covariance": covariance[None]}
    return state


def _sampled_gram(dataset: Dataset, columns: Array) -> Array:
    """Return the second moments of evenly spaced rows, for a fit that had no Gram matrix."""
    table, size = dataset.table, tuning.SAMPLE_ROWS_PER_COLUMN * tuning.HANDED_OVER_COLUMNS
    rows = np.flatnonzero(table.weights) if len(table.weights) else np.arange(dataset.n_rows)
    rows = rows[:: len(rows) // size + 1].copy()
    weights = table.shares(rows, 1.0)
    return table.design.gram(rows, weights / weights.sum(), columns, False)

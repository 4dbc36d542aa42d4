"""What a fit leaves for `partial_fit`, as plain data. Its keys are part of the pickle format."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fastsgd._batch import tuning
from fastsgd._batch.assembly import Assembly, ProblemSolver
from fastsgd._design.dataset import Dataset
from fastsgd._jit.compilation import Array
from fastsgd._objective.objective import Moments


def handover(assemblies: Sequence[Assembly], solvers: Sequence[ProblemSolver]) -> dict[str, Any]:
    """Return each output's totals, and one description of the columns for all of them."""
    assembly = assemblies[0]
    dataset, penalty = assembly.dataset, assembly.objective.penalty
    n_coupled, fit_intercept = assembly.costs.n_coupled, bool(penalty.free[-1])
    losses = [
        abs(solver.objective - own.objective.penalty.value(solver.model))
        for own, solver in zip(assemblies, solvers, strict=True)
    ]
    measured = [solver.moments for solver in solvers if solver.moments is not None]
    if measured:
        scaled = np.concatenate(
            [np.stack([m.first / m.total, m.second / m.total], axis=1) for m in measured]
        )
        first, second = scaled.mean(axis=0)
    else:
        first, second = dataset.column_means(), dataset.column_sizes
    moments = Moments(first[None], second[None])
    state = {
        "kind": "fitted",
        "n_rows": dataset.n_rows,
        "row_entries": dataset.row_entries,
        "weight": dataset.targets.weight,
        "columns": dataset.columns,
        "loss": np.repeat(losses, n_coupled),
        "squared_slope": np.repeat([solver.squared_slope for solver in solvers], n_coupled),
        "curvature": np.hstack([solver.curvature for solver in solvers]),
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

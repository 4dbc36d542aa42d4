"""What a fit leaves for `partial_fit`, as plain data. Its keys are part of the pickle format."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fastsgd._compilation import Array
from fastsgd._objective.objective import Moments
from fastsgd._solvers.assembly import Assembly, ProblemSolver


def handover(assembly: Assembly, solvers: Sequence[ProblemSolver]) -> dict[str, Any]:
    """Return each output's totals, and one description of the columns for all of them."""
    dataset, penalty = assembly.dataset, assembly.objective.penalty
    n_coupled, fit_intercept = assembly.costs.n_coupled, bool(penalty.free[-1])
    losses = [abs(solver.objective - penalty.value(solver.model)) for solver in solvers]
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
    if (gram := assembly.shared.gram) is not None:
        state["covariance"] = _covariance(gram, fit_intercept)[None]
    return state


def _covariance(gram: Array, fit_intercept: bool) -> Array:
    """Eliminate the intercept from a Gram matrix whose weights sum to one."""
    return (
        gram[:-1, :-1] - np.outer(gram[-1, :-1], gram[-1, :-1]) / (gram[-1, -1] or 1.0)
        if fit_intercept
        else gram
    )

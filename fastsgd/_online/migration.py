"""Reading what releases 0.1 (format 1) and 0.2 (format 2) saved of a fit or a stream."""

from typing import Any

import numpy as np

from fastsgd._jit.compilation import Array
from fastsgd._objective.penalty import Problem
from fastsgd._online.baseline import new_baseline
from fastsgd._online.learner import State, online_rule
from fastsgd._online.newton.learner import Newton
from fastsgd._online.select import restored
from fastsgd._online.summary import FitSummary
from fastsgd._online.trainer import OnlineLearner

_TOTALS = "loss", "squared_slope", "curvature"


def learner_from_format_2(fields: dict[str, Any], problem: Problem) -> OnlineLearner | FitSummary:
    """``fields`` are the estimator's attributes, and ``problem`` is what its parameters state."""
    resume = fields["_resume"]
    if "_learner" in fields:
        known = resume["objective"], resume["baseline"], problem.epsilon, fields["_last_call"][0]
        return OnlineLearner(restored(fields["_learner"]), *known)
    by_column = resume["objective"] and resume["objective"]["form"][-1]
    outcome = fields["solver_"], fields["converged_"], None if by_column else problem.penalty
    return FitSummary(resume["states"][0], resume["objective"], *outcome, problem.epsilon)


def learner_from_format_1(
    fields: dict[str, Any], problem: Problem, classifies: bool, weights: Array
) -> OnlineLearner | FitSummary:
    """Format 1 has a state for each output, and no record of the objective or the method."""
    states = fields["_resume"]["states"]
    if "newton" in states[0]:
        rule = online_rule(problem, None, classifies, len(states))
        method = Newton(rule, _newton_states([state["newton"] for state in states]), weights)
        return OnlineLearner(method, None, new_baseline(), problem.epsilon, np.nan)
    if "diagonal" in states[0]:
        name, state = "online", _diagonal_as_fitted([state["diagonal"] for state in states])
    else:
        name, state = "automatic", _fitted_state(states)
    return FitSummary(state, None, name, fields["converged_"], problem.penalty, problem.epsilon)


def _fitted_state(states: list[State]) -> State:
    """Join the outputs, and divide their moments by the curvature."""

    def stacked(key: str) -> Array:
        return np.array([state[key] for state in states], np.float64)

    joined = {key: states[0][key] for key in ("kind", "n_rows", "row_entries", "weight", "columns")}
    joined |= {key: stacked(key) for key in (*_TOTALS, "mean")}
    curvature = np.where(joined["curvature"] > 0, joined["curvature"], 1.0)
    joined["variance"] = stacked("variance") / curvature[:, None]
    if all("gram" in state for state in states):
        joined["covariance"] = stacked("gram") / curvature[:, None, None]
    return joined


def _newton_states(matrices: list[Array]) -> Array:
    """Row 0 was: rows, weight, three means, ridge weight. The memory is new, and all rows."""
    states = np.array(matrices)
    states[:, 0, :7] = states[:, 0, [0, 0, 1, 2, 3, 4, 5]]
    return states


def _diagonal_as_fitted(tables: list[Array]) -> State:
    """Keep the totals and each column's scale. The stream goes on from ``coef_``, as after a fit.

    A table has a row for each column, one for the intercept, and last the totals.
    """
    squares, centres = tables[0][:-2, 3], tables[0][:-2, 6]
    columns = np.flatnonzero((squares != 0) | (centres != 0))
    n_rows, weight, *_, row_entries = tables[0][-1, :6].tolist()
    return {
        "kind": "fitted",
        "n_rows": int(n_rows),
        "row_entries": row_entries,
        "weight": weight,
        "columns": columns,
        **dict(zip(_TOTALS, np.array([table[-1, 2:5] for table in tables]).T, strict=True)),
        "mean": centres[None, columns],
        "variance": squares[None, columns] / weight,
    }

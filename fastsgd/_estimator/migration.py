"""Turning the fields of an older pickle into those of the current format."""

from typing import Any

import numpy as np

from fastsgd._jit.compilation import Array
from fastsgd._online.learner import State

_SOLVER_NAMES = {"fitted": "automatic", "scheduled": "sgd", "online": "online"}
_TOTALS = "loss", "squared_slope", "curvature"


def from_format_1(fields: dict[str, Any]) -> dict[str, Any]:
    """Format 1 has a state for each output, and no record of the objective or the method."""
    if "_resume" not in fields:
        return fields
    states = fields["_resume"]["states"]
    kind = states[0]["kind"]
    if kind == "fitted":
        states = [_fitted_state(states)]
    elif "newton" in states[0]:
        states = [_newton_state([state["newton"] for state in states])]
    elif "diagonal" in states[0]:
        states = [_diagonal_as_fitted([state["diagonal"] for state in states])]
    checkpoint = {**fields["_resume"], "objective": None, "states": states}
    return {"solver_": _SOLVER_NAMES[kind], **fields, "_resume": checkpoint}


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


def _newton_state(matrices: list[Array]) -> State:
    """Row 0 was: rows, weight, three means, ridge weight. The memory is new, and all rows."""
    states = np.array(matrices)
    states[:, 0, :7] = states[:, 0, [0, 0, 1, 2, 3, 4, 5]]
    size = states.shape[1] - 7
    return {"kind": "newton", "states": states, "smooth_model": np.zeros((len(states), size))}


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

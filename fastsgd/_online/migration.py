"""Reading what releases 0.1 (format 1) and 0.2 (format 2) saved of a fit or a stream."""

from typing import Any

import numpy as np

from fastsgd._jit.compilation import Array
from fastsgd._objective.penalty import Auto, Penalty, Problem
from fastsgd._online.baseline import new_baseline
from fastsgd._online.ftrl import table as ftrl
from fastsgd._online.ftrl.each_output import FtrlForEachOutput
from fastsgd._online.ftrl.learner import Ftrl
from fastsgd._online.method import Method, State
from fastsgd._online.newton import kernel as newton
from fastsgd._online.newton.factor import empty_states, set_root
from fastsgd._online.newton.learner import OnlineNewton
from fastsgd._online.summary import FitSummary, typical_residual
from fastsgd._online.terms import RESIDUAL, OnlineRule
from fastsgd._online.trainer import OnlineLearner, OnlineOptions, online_rule
from fastsgd._online.whitened.learner import Batch, WhitenedSGD

_TOTALS = "loss", "squared_slope", "curvature"


def learner_from_format_2(fields: dict[str, Any], problem: Problem) -> OnlineLearner | FitSummary:
    """``fields`` are the estimator's attributes, and ``problem`` is what its parameters state."""
    resume = fields["_resume"]
    if "_learner" in fields:
        known = resume["objective"], resume["baseline"], problem.epsilon, fields["_last_call"][0]
        return OnlineLearner(_method(fields["_learner"], problem), *known)
    by_column = resume["objective"] and resume["objective"]["form"][-1]
    outcome = fields["solver_"], fields["converged_"], None if by_column else problem.penalty
    return FitSummary(resume["states"][0], resume["objective"], *outcome, problem.epsilon)


def learner_from_format_1(
    fields: dict[str, Any], problem: Problem, classifies: bool, weights: Array
) -> OnlineLearner | FitSummary:
    """Format 1 has a state for each output, and no record of the objective or the method."""
    states = fields["_resume"]["states"]
    if "newton" in states[0]:
        rule = online_rule(problem, OnlineOptions(Auto(), None, classifies, True, 0), len(states))
        matrices = np.array([state["newton"] for state in states])
        # Row 0 was: rows, weight, three means, ridge weight. The memory is new, and all rows.
        matrices[:, 0, :7] = matrices[:, 0, [0, 0, 1, 2, 3, 4, 5]]
        method = OnlineNewton(rule, problem.penalty, _newton_states(matrices, rule), weights)
        return OnlineLearner(method, None, new_baseline(), problem.epsilon, np.nan)
    if "diagonal" in states[0]:
        name, state = "online", _diagonal_as_fitted([state["diagonal"] for state in states])
    else:
        name, state = "automatic", _fitted_state(states)
    return FitSummary(state, None, name, fields["converged_"], problem.penalty, problem.epsilon)


def _method(saved: State, problem: Problem) -> Method:
    fields = dict(saved["rule"])
    penalty = Penalty(fields.pop("l1"), fields.pop("l2"))
    rule = OnlineRule(**fields, auto_alpha=False, epsilon_share=0.0)
    if saved["method"] == OnlineNewton.name:
        states = _newton_states(saved["states"], rule)
        return OnlineNewton(rule, penalty, states, np.asarray(saved["smooth_model"]))
    if saved["method"] == FtrlForEachOutput.name:
        return FtrlForEachOutput(rule, penalty, [_ftrl(p, rule, penalty) for p in saved["parts"]])
    if saved["method"] == Ftrl.name:
        return _ftrl(saved, rule, penalty)
    method = WhitenedSGD.restored(
        rule, penalty, saved | {"stats": _stats(saved["stats"], rule), "prior": 0.0}
    )
    if len(saved["y"]):
        method.waiting = Batch(saved["X"], saved["y"], saved["weights"], 0.0 * saved["y"][:, :1])
        method.loss = problem.loss.compiled
    return method


def _stats(old: Array, rule: OnlineRule) -> Array:
    """The residual is new."""
    return np.concatenate([old[..., :RESIDUAL], typical_residual(old, rule)[..., None]], axis=-1)


def _ftrl(saved: State, rule: OnlineRule, penalty: Penalty) -> Ftrl:
    """The table was three matrices, without the scales that only an automatic penalty reads."""
    stats, fields = np.zeros(ftrl.N_FTRL_STATS), saved["fields"]
    stats[: ftrl.L2 + 1] = *_stats(saved["stats"], rule), saved["stats"][-1], penalty.l1, penalty.l2
    table = np.column_stack([fields, np.zeros(len(fields)), saved["drive"], saved["lag"]])
    return Ftrl.restored(rule, penalty, saved | {"stats": stats, "table": table})


def _newton_states(matrices: Array, rule: OnlineRule) -> Array:
    """Move the origin from the first row to the mean, and take the intercept out of the factor.

    The rows were: statistics, model, origin, extent, pivots, two of scratch, and the factor.
    """
    d = matrices.shape[1] - 8
    states = empty_states(len(matrices), d)
    for state, old in zip(states, matrices, strict=True):
        model, origin, extent, pivots = old[1:5, : d + 1]
        root = (old[7:, : d + 1] + np.eye(d + 1)) * np.sqrt(pivots)[:, None]
        ones, stats = root[:, d], state[newton.STATS]
        shift = rule.fit_intercept * (ones @ root[:, :d]) / (ones @ ones or 1.0)
        used = np.flatnonzero(pivots[:d])
        centred = (root[:, :d] - np.outer(ones, shift))[:, used]
        set_root(state, used, np.linalg.qr(centred).R)
        # With no intercept, the extents may be the first row itself.
        spread = np.linalg.norm(root[:, :d], axis=0) / np.sqrt(old[0, 2] * old[0, 5] or np.inf)
        extent = extent[:d] if rule.fit_intercept else 2 * spread * (extent[:d] > 0)
        state[[newton.MODEL, newton.MEAN, newton.EXTENT], :d] = (
            model[:d],
            origin[:d] + shift,
            extent,
        )
        stats[: RESIDUAL + 1], stats[newton.RIDGE_WEIGHT] = _stats(old[0], rule), old[0, 6]
        stats[[newton.LEVEL, newton.LEVEL_PIVOT]] = model[d] + shift @ model[:d], ones @ ones
    return states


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

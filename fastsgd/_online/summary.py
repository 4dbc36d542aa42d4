"""What `partial_fit` must know of earlier calls: their objective, and what a whole fit measured."""

from dataclasses import astuple, dataclass, is_dataclass
from typing import Any, Self

import numpy as np

from fastsgd._jit.compilation import Array
from fastsgd._objective.penalty import Auto, Penalty, Problem
from fastsgd._online.method import State, fitted_columns
from fastsgd._online.terms import (
    CURVATURE,
    LOSS,
    MEMORY,
    N_STATS,
    RESIDUAL,
    ROWS,
    SQUARED_SLOPE,
    WEIGHT,
    OnlineRule,
)


@dataclass(eq=False)
class FitSummary:
    """It takes the place of a learner after a fit by a batch method, and holds no weights."""

    state: State
    description: State | None  # of the objective
    name: str
    converged: bool
    penalty: Penalty | None  # Releases before 0.3 did not save strengths that differ by column.
    epsilon: Any

    def undo(self) -> None:
        pass

    def for_stream(self, rule: OnlineRule) -> State:
        """Return the state, with what the fit chose where the rule leaves that to the data."""
        fit, columns = dict(self.state), fitted_columns(self.state)
        if rule.epsilon_share:
            fit["residual"] = self.epsilon / rule.epsilon_share
        if rule.auto_alpha and self.penalty:
            for key, values in ("l1", self.penalty.l1), ("l2", self.penalty.l2):
                values = np.atleast_2d(values)
                values = values if values.shape[1] == 1 else values[:, columns]
                fit[key] = np.broadcast_to(values, (len(fit["loss"]), len(columns)))
        return fit

    def saved(self) -> State:
        """Return plain data for a pickle. Its keys are part of the format."""
        return {**vars(self), "penalty": self.penalty and [self.penalty.l1, self.penalty.l2]}

    @classmethod
    def restored(cls, saved: State) -> Self:
        fields: State = {"penalty": saved["penalty"] and Penalty(*saved["penalty"])}
        return cls(**saved | fields)


def stats_after(fit: State, rule: OnlineRule) -> Array:
    """Return the running statistics of each output as if the fit's rows had been streamed."""
    stats = np.zeros((len(fit["loss"]), N_STATS))
    stats[:, [ROWS, MEMORY, WEIGHT]] = round(fit["n_rows"]), fit["n_rows"], fit["weight"]
    stats[:, LOSS], stats[:, SQUARED_SLOPE] = fit["loss"], fit["squared_slope"]
    stats[:, CURVATURE] = fit["curvature"]
    if rule.kinked:
        np.divide(fit["squared_slope"], fit["loss"], stats[:, CURVATURE], where=fit["loss"] > 0)
    stats[:, RESIDUAL] = fit["residual"] if "residual" in fit else typical_residual(stats, rule)
    return stats


def typical_residual(stats: Array, rule: OnlineRule) -> Array:
    """Return what stands in for a median residual that was not measured."""
    slopes = np.sqrt(stats[..., SQUARED_SLOPE]) * (not (rule.classifies or rule.log_link))
    return stats[..., LOSS] / np.where(slopes > 0, slopes, np.inf)


def describe_objective(
    problem: Problem, auto: Auto, targets: Any, by_column: bool = False
) -> State:
    """Return plain data by which a change of the objective shows, even in another process.

    ``by_column`` tells whether a fit had any of the options that `partial_fit` refuses.
    """
    loss, class_weights = problem.loss, getattr(targets, "class_weights", None)
    if is_dataclass(loss.value):
        formula = list(astuple(loss.value))
    else:  # A function has no lasting name, so some of its values stand for it.
        formula = [f"{loss.derivative(1.0, margin):.6g}" for margin in (-2.0, 0.5, 0.99, 3.0)]
    coupled = loss.is_multiclass and targets.n_outputs > 1
    return {
        "form": [*formula, coupled, problem.fit_intercept, by_column],
        "auto": list(auto),
        "penalty": [problem.penalty.l1, problem.penalty.l2],
        "class_weights": 1.0 if class_weights is None else class_weights.tolist(),
    }


def share_kept(old: State | None, new: State) -> float:
    """Return how much rows met under one objective count under another.

    That is the least ratio between an old and a new penalty or class weight.
    """
    if old is None:  # Release 0.1 kept no record, and left nothing to the data.
        return float(not any(new["auto"]))
    if old == new:
        return 1.0
    if old["form"] != new["form"] or old.get("auto", list(Auto())) != new["auto"]:
        return 0.0
    share = 1.0
    for key in ("penalty", "class_weights"):
        low, high = np.sort(np.broadcast_arrays(np.ravel(old[key]), np.ravel(new[key])), axis=0)
        share = min(share, np.min(low[high > 0] / high[high > 0], initial=1.0))
    return float(share)

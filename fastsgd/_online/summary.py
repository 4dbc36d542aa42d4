"""What `partial_fit` must know of earlier calls: their objective, and what a whole fit measured."""

from dataclasses import astuple, dataclass, is_dataclass
from typing import Any, Self

import numpy as np

from fastsgd._objective.penalty import Auto, Penalty, Problem
from fastsgd._online.learner import State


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

    def saved(self) -> State:
        """Return plain data for a pickle. Its keys are part of the format."""
        return {**vars(self), "penalty": self.penalty and [self.penalty.l1, self.penalty.l2]}

    @classmethod
    def restored(cls, saved: State) -> Self:
        fields: State = {"penalty": saved["penalty"] and Penalty(*saved["penalty"])}
        return cls(**saved | fields)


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
        "penalty": [problem.penalty.l1, problem.penalty.l2],
        "class_weights": 1.0 if class_weights is None else class_weights.tolist(),
    }


def share_kept(old: State | None, new: State) -> float:
    """Return how much rows met under one objective count under another.

    That is the least ratio between an old and a new penalty or class weight.
    """
    if old is None or old == new:
        return 1.0
    if old["form"] != new["form"]:
        return 0.0
    share = 1.0
    for key in ("penalty", "class_weights"):
        low, high = np.sort(np.broadcast_arrays(np.ravel(old[key]), np.ravel(new[key])), axis=0)
        share = min(share, np.min(low[high > 0] / high[high > 0], initial=1.0))
    return float(share)

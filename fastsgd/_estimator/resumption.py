"""Carrying on in `partial_fit` from whatever the last call left.

An estimator's ``_resume`` is plain data: the "seed" and the "objective" of that call, and either
the solvers' "states" with the fingerprint "published", or a "baseline" beside a ``_learner``.
"""

from collections.abc import Sequence
from dataclasses import astuple, is_dataclass
from typing import Any

import numpy as np
import scipy.sparse as sp

from fastsgd._design.blocks import Block
from fastsgd._design.sources import MemorySource
from fastsgd._estimator.loop import Solver
from fastsgd._estimator.publication import fingerprint
from fastsgd._estimator.settings import Settings
from fastsgd._input.inputs import read_start
from fastsgd._jit.compilation import Array
from fastsgd._objective.penalty import Problem
from fastsgd._online.baseline import new_baseline
from fastsgd._online.learner import Learner, State, first_weighted_row, horizon
from fastsgd._online.newton.learner import Newton
from fastsgd._online.select import method_for
from fastsgd._online.terms import MEMORY, OnlineRule
from fastsgd._sgd.scheduled import scheduled_solvers


def describe_objective(problem: Problem, targets: Any) -> State:
    """Return plain data by which a change of the objective shows, even in another process."""
    loss, class_weights = problem.loss, getattr(targets, "class_weights", None)
    if is_dataclass(loss.value):
        formula = list(astuple(loss.value))
    else:  # A function has no lasting name, so some of its values stand for it.
        formula = [f"{loss.derivative(1.0, margin):.6g}" for margin in (-2.0, 0.5, 0.99, 3.0)]
    coupled = loss.is_multiclass and targets.n_outputs > 1
    penalty = problem.penalty
    by_column = any(
        part is not None for part in (penalty.factors, penalty.standardized, penalty.positive)
    )
    return {
        "form": [*formula, coupled, problem.fit_intercept, by_column],
        "penalty": [penalty.l1, penalty.l2],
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


def resumed_learner(
    estimator: Any, block: Block, n_outputs: int, rule: OnlineRule, problem: Problem, share: float
) -> tuple[Learner, State]:
    """Return the learner to carry on with, at the estimator's public model, and its baseline."""
    fields = vars(estimator)
    checkpoint = fields.get("_resume", {})
    learner, baseline = fields.get("_learner"), checkpoint.get("baseline", new_baseline())
    in_place = estimator._model_is_learners()
    state = (checkpoint.get("states") or [{}])[0]
    if share == 0 or (learner is None and state.get("kind") not in ("fitted", "newton")):
        learner = method_for(rule, block, n_outputs).started(rule, block, n_outputs, None)
        baseline, in_place, share = new_baseline(), False, 1.0
    elif state.get("kind") == "newton":  # Migrated: it is yet to be given its rule.
        learner, in_place = Newton.restored(rule, state), _is_as_published(estimator)
    elif learner is None:
        learner = method_for(rule, block, n_outputs).started(rule, block, n_outputs, state)
        baseline = new_baseline(float(np.sum(state["loss"])))

    if share < 1 or learner.rule != rule or state:
        share = min(share, horizon(rule) / max(learner.stats[MEMORY], 1.0))
    if share < 1 or learner.rule != rule:
        learner, in_place = learner.discounted(rule, share), False
    if not in_place:
        learner = learner.placed(*_start(estimator, block, n_outputs, problem))
    return learner, baseline


def resumed_solvers(
    estimator: Any, block: Block, targets: Any, settings: Settings
) -> Sequence[Solver]:
    """Carry on with a schedule, from a ``coef_`` set by hand if there is one."""
    states = vars(estimator).get("_resume", {}).get("states")
    if not states or states[0]["kind"] != "scheduled":
        states = None
    starts: Any = [None] * targets.n_outputs
    if not (states and _is_as_published(estimator)):
        model = getattr(estimator, "coef_", None), getattr(estimator, "intercept_", None)
        starts = read_start(*model, targets.n_outputs, block.X.shape[1])
    options: Any = settings.options
    return scheduled_solvers(
        MemorySource(block), targets, settings.problem, options, starts, states
    )


def _is_as_published(estimator: Any) -> bool:
    return estimator._resume["published"] == fingerprint(estimator.coef_, estimator.intercept_)


def _start(estimator: Any, block: Block, n_outputs: int, problem: Problem) -> tuple[Any, Array]:
    """Return the public model with ``coef`` as CSR, or else the constant of the first row."""
    shape = n_outputs, block.X.shape[1]
    intercept = getattr(estimator, "intercept_", None)
    if estimator._coef_is_learners():
        coef = estimator._learner.sparse_coef()
    elif hasattr(estimator, "coef_"):
        models = read_start(estimator.coef_, None, *shape)
        coef = sp.vstack([sp.csr_matrix(model[None, :-1]) for model in models], "csr")  # type: ignore[index]
    else:
        coef = sp.csr_matrix(shape)
        if intercept is None and problem.fit_intercept and problem.loss.targets != "sign":
            first = block.y[first_weighted_row(block)]
            if len(first) < n_outputs:
                first = np.where(np.arange(n_outputs) == first, 1.0, -1.0)
            intercept = [problem.loss.constant_margin(target) for target in first]
    if intercept is None:
        return coef, np.zeros(n_outputs)
    return coef, np.ravel(read_start(None, intercept, n_outputs, 0))  # type: ignore[arg-type]

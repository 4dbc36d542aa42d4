"""Default fits of generated problems, each judged against an independent optimum."""

import time
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from fastsgd import SGDClassifier, SGDRegressor

from ..oracles import CLASSIFICATION, Task
from ..support.figures import duration, table_head, table_row
from .awkward import awkward_task
from .families import FAMILIES, Problem, generated_problem

TOL = SGDRegressor().tol


class Outcome(NamedTuple):
    warned: bool
    at_rounding: bool  # The gap is over 1% of the optimum, yet no more than float64 rounding.
    excess: float  # zero if at_rounding
    solver: str
    seconds: float  # of the fit
    description: str = ""

    @property
    def is_fine(self) -> bool:
        return not self.warned and self.excess <= TOL

    def __str__(self) -> str:
        verdict = "warned" if self.warned else "ok" if self.is_fine else "SILENT"
        return (
            f"{self.description}: {self.solver}, {self.seconds:.2f} s, "
            f"excess {self.excess:.1e}, {verdict}"
        )


def estimator_for(task: Task, **parameters: Any) -> Any:
    """Return an estimator with the task's objective, and otherwise the defaults."""
    alpha = task.l1 + task.l2
    parameters |= {"penalty": "elasticnet", "alpha": alpha, "l1_ratio": task.l1 / (alpha or 1)}
    parameters |= {"fit_intercept": task.fit_intercept, "epsilon": task.epsilon}
    if task.loss in CLASSIFICATION:
        return SGDClassifier(task.loss, **parameters)
    return SGDRegressor(task.loss, quantile=task.quantile, power=task.power, **parameters)


def _fit(
    task: Task, seed: int, chunk_rows: int | None = None, factors: Any = None
) -> tuple[Any, bool, float]:
    """Return the model, whether it warned of not converging, and the seconds."""
    model, started = (
        estimator_for(task, random_state=seed, penalty_factor=factors),
        time.process_time(),
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ConvergenceWarning)
        if chunk_rows is None:
            model.fit(task.X, task.y, sample_weight=task.weights)
        else:
            arrays = [part for part in (task.X, task.y, task.weights) if part is not None]
            starts = range(0, len(task.y), chunk_rows)
            chunks = [[part[k : k + chunk_rows] for part in arrays] for k in starts]
            model.fit_stream(lambda: chunks)
    warned = any(issubclass(warning.category, ConvergenceWarning) for warning in caught)
    return model, warned, time.process_time() - started


def attempt(seed: int) -> Outcome:
    """Fit a small awkward problem, and compare with the interior-point solver."""
    task = awkward_task(seed)
    model, warned, seconds = _fit(task, seed)
    gap = task.objective(model.coef_, model.intercept_) - task.optimum
    at_rounding = task.optimum / 100 <= gap <= task.rounding(model)
    excess = 0.0 if at_rounding else task.excess(model)
    return Outcome(warned, at_rounding, excess, model.solver_, seconds, f"awkward seed {seed}")


def attempt_generated(seed: int, size: float = 1.0, smallest: bool = False) -> Outcome:
    """Fit a problem with a planted optimum. Several outputs are judged by their sum."""
    problem = generated_problem(seed, size, smallest)
    task = problem.planted.task
    y = task.y[:, 0] if task.y.shape[1] == 1 else task.y
    if y.ndim == 2 and task.loss in CLASSIFICATION:
        y = y.argmax(axis=1)
    model, warned, seconds = _fit(
        replace(task, y=y), seed, problem.chunk_rows, problem.planted.factors
    )
    excess, description = problem.planted.excess(model), f"seed {seed}, {_describe(problem)}"
    return Outcome(warned, False, excess, model.solver_, seconds, description)


def quick_slice(family: str, count: int = 4) -> list[Outcome]:
    """Fit a few of a family's smallest problems. Four of each family span all the losses."""
    place, n_families = list(FAMILIES).index(family), len(FAMILIES)
    turns = range(place, n_families * count, n_families)  # A family's turns go through the losses.
    return [attempt_generated(place + n_families * turn, smallest=True) for turn in turns]


def _describe(problem: Problem) -> str:
    task = problem.planted.task
    (n, d), n_outputs = task.X.shape, task.y.shape[1]
    traits = {
        f"{problem.family}, {problem.kind} {n}x{d}, {task.loss}": True,
        f"{n_outputs} outputs": n_outputs > 1,
        f"l1 {task.l1:.2g}": task.l1,
        f"l2 {task.l2:.2g}": task.l2,
        "weights": task.weights is not None,
        "no intercept": not task.fit_intercept,
        "stream": problem.chunk_rows,
    }
    return ", ".join(trait for trait, present in traits.items() if present)


def share_without_warning(outcomes: Sequence[Outcome]) -> float:
    return float(np.mean([not outcome.warned for outcome in outcomes]))


def worst_silent_excess(outcomes: Sequence[Outcome]) -> float:
    return float(np.max([outcome.excess for outcome in outcomes if not outcome.warned], initial=0))


def method_counts(outcomes: Sequence[Outcome]) -> Counter[str]:
    """A problem counts for each method that finished one of its outputs."""
    return Counter(name for outcome in outcomes for name in outcome.solver.split(", "))


def summary(outcomes: Sequence[Outcome]) -> str:
    """Return a Markdown table with a row for each ``solver_``."""
    names = [name for name, _ in method_counts(outcomes).most_common()]
    groups = {name: [own for own in outcomes if name in own.solver.split(", ")] for name in names}
    lines = [table_head("solver_", "Problems", "No warning", "Worst silent excess", "Fit time")]
    for name, group in (groups | {"all": outcomes}).items():
        share, worst = share_without_warning(group), worst_silent_excess(group)
        seconds = duration(sum(outcome.seconds for outcome in group))
        lines.append(table_row(name, len(group), f"{share:.1%}", f"{worst:.1e}", seconds))
    return "\n".join(lines)

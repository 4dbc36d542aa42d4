"""Textbook SGD as the estimators see it: a whole fit, a chunk, a single row, a saved state."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import scipy.sparse as sp

from fastsgd._design.blocks import Block
from fastsgd._design.sources import MemorySource, Source
from fastsgd._jit.compilation import Array
from fastsgd._jit.matrices import Matrix
from fastsgd._objective.penalty import Penalty, Problem
from fastsgd._sgd.scheduled import ScheduledOptions, scheduled_solvers
from fastsgd._sgd.scheduled_row import ScheduledRow

_SIGNS = {True: np.ones(1), False: -np.ones(1)}


@dataclass(eq=False, slots=True)
class ScheduledLearner:
    """Never changed in place."""

    states: list[dict[str, Any]]
    weights: Array  # a row for each output, which ends in its intercept
    penalty: Penalty
    epsilon: float | None
    converged: bool
    last_objective: float = np.nan
    rate: float = np.nan
    name = "sgd"
    warning = None

    def objective(self) -> float:
        return self.last_objective

    def coef(self) -> Array:
        return self.weights[:, :-1] + 0.0

    def sparse_coef(self) -> Matrix:
        return sp.csr_matrix(self.coef())

    def intercept(self) -> Array:
        return self.weights[:, -1] + 0.0

    def products(self, X: Matrix) -> Array:
        return X @ self.weights[:, :-1].T

    def undo(self) -> None:
        pass

    def saved(self) -> dict[str, Any]:
        return {
            "states": self.states,
            "weights": self.weights,
            "penalty": [self.penalty.l1, self.penalty.l2],
            "epsilon": self.epsilon,
            "converged": self.converged,
        }

    @classmethod
    def restored(cls, saved: dict[str, Any]) -> Self:
        known = Penalty(*saved["penalty"]), saved["epsilon"], saved["converged"]
        return cls(saved["states"], saved["weights"], *known)

    @classmethod
    def from_format_2(
        cls,
        states: list[dict[str, Any]],
        weights: Array,
        penalty: Penalty,
        epsilon: float | None,
        converged: bool,
    ) -> Self:
        """Read the states that release 0.1 or 0.2 saved. ``weights`` are those it published."""
        return cls(states, weights, penalty, epsilon, converged)


class ScheduledFit:
    """All outputs on their way, an epoch at a time. ``source`` holds targets as they were read."""

    name = "sgd"

    def __init__(
        self,
        source: Source,
        targets: Any,
        problem: Problem,
        options: ScheduledOptions,
        start: Array | None,
        previous: ScheduledLearner | None = None,
    ) -> None:
        starts: Any = [None] * targets.n_outputs if start is None else list(start)
        states = previous.states if previous else None
        self._problem = problem
        self._solvers = scheduled_solvers(source, targets, problem, options, starts, states)
        self.n_rows, self.rate, self.objective = self._solvers[0].n_rows, np.nan, np.nan

    @property
    def finished(self) -> bool:
        return all(solver.finished for solver in self._solvers)

    @property
    def converged(self) -> bool:
        return all(solver.converged for solver in self._solvers)

    @property
    def shortfall(self) -> str:
        return next(solver.shortfall for solver in self._solvers if not solver.converged)

    @property
    def model(self) -> Array:
        return np.vstack([solver.model for solver in self._solvers])

    def run_epoch(self) -> None:
        running = [solver for solver in self._solvers if not solver.finished]
        for solver in running:
            solver.run_epoch()
        self.rate, self.objective = running[0].rate, sum(s.objective for s in self._solvers)

    def review(self, validation_score: float | None) -> None:
        for solver in self._solvers:
            if not solver.finished:
                solver.review(validation_score)

    def conclude(self) -> ScheduledLearner:
        """Raise if the model is garbage."""
        states, problem = [solver.conclude() for solver in self._solvers], self._problem
        outcome = self.converged, self.objective, self.rate
        return ScheduledLearner(states, self.model, problem.penalty, problem.epsilon, *outcome)


class ScheduledTrainer:
    """Serves `partial_fit` for as long as the parameters stay the same."""

    def __init__(self, problem: Problem, options: ScheduledOptions) -> None:
        self._problem, self._options = problem, options
        self._row: ScheduledRow | None = None

    def learn(self, previous: Any, start: Any, block: Block, targets: Any) -> ScheduledLearner:
        """Make an epoch. ``start`` is None to go on from the weights of ``previous``, if any.

        Else it is a CSR matrix of coefficients and the intercepts. Either may be None.
        """
        if not isinstance(previous, ScheduledLearner):
            previous, start = (
                None,
                start or (previous and (previous.sparse_coef(), previous.intercept())),
            )
        weights = None
        if start:
            weights = np.zeros((targets.n_outputs, block.X.shape[1] + 1))
            if start[0] is not None:
                weights[:, : start[0].shape[1]] = start[0].toarray()
            if start[1] is not None:
                weights[:, -1] = start[1]
        given = MemorySource(block), targets, self._problem, self._options
        fit = ScheduledFit(*given, weights, previous)
        fit.run_epoch()
        fit.review(None)
        return fit.conclude()

    def learn_row(self, learner: Any, X: Matrix, y: Array) -> ScheduledLearner | None:
        """Learn one clean row with one encoded target, as `learn` would. None leaves it to that."""
        options, states = self._options, learner.states
        is_named = getattr(options.schedule, "__module__", "") == "fastsgd.schedules"
        is_plain = is_named and options.rule.batch_size == 1 and len(states) == len(learner.weights)
        if not (is_plain and isinstance(X, np.ndarray)):
            return None
        self._row, steps = self._row or ScheduledRow(self._problem, options, X.shape[1]), []
        for k, state in enumerate(states):
            target = y[0] if len(states) == 1 else _SIGNS[y.item() == k]
            if (step := self._row.step(state, X, target)) is None:
                return None
            steps.append(step)
        states, models, objectives, rates, converged = zip(*steps, strict=True)
        outcome = all(converged), sum(objectives), rates[0]
        return ScheduledLearner(
            [*states], np.array(models), learner.penalty, learner.epsilon, *outcome
        )

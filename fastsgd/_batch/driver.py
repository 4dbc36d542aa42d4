"""``learning_rate="auto"``: all outputs on their way to the optimum together."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastsgd._batch.assembly import Assembly, ProblemSolver
from fastsgd._batch.handover import Outcome, handover
from fastsgd._batch.options import AutomaticOptions, Verdict
from fastsgd._batch.plan import Plan
from fastsgd._batch.sdca.group_kernel import LANES
from fastsgd._design.dataset import Dataset
from fastsgd._jit.compilation import Array
from fastsgd._objective.passes import run
from fastsgd._objective.penalty import Problem
from fastsgd._sgd.plateau import Plateau

_OUT_OF_EPOCHS = "Maximum number of iteration reached before convergence. Raise max_iter or tol."
_STALLED = (
    "The solver stalled before it could confirm an excess within tol. Raise tol or "
    "alpha; with a loss of your own, check that it is convex and its derivative right."
)


class AutomaticSolver:
    """In an epoch every unfinished problem advances once, and they share their reads of X.

    ``problems`` has one for each output. Outputs with the same one share what they can.
    """

    def __init__(
        self,
        dataset: Dataset,
        problems: Sequence[Problem],
        options: AutomaticOptions,
        start: Array | None,
        plan: Plan | None = None,
    ) -> None:
        self._dataset, self._options, self._start = dataset, options, start
        outputs_of = defaultdict(list)
        for output, problem in enumerate(problems):
            outputs_of[problem].append(output)
        assemblies = [
            Assembly(dataset, problem, options, own, plan) for problem, own in outputs_of.items()
        ]
        self._places = sorted(
            ((assembly, k) for assembly in assemblies for k in range(assembly.n_problems)),
            key=lambda place: place[0].outputs[place[1]],
        )
        self._max_epochs, self._wave_size = 0, len(self._places)
        self._weights = np.zeros((dataset.n_outputs, dataset.n_features + 1))
        self._solvers: dict[int, ProblemSolver] = {}
        self._outcomes: dict[int, Outcome] = {}
        self._objectives_to_report: list[float] = []
        self._plateau, self._has_plateaued = Plateau(), False
        self.n_rows, self.finished = dataset.n_rows, False

    @property
    def name(self) -> str:
        return ", ".join(dict.fromkeys(str(outcome.method) for outcome in self._all_outcomes()))

    @property
    def model(self) -> Array:
        """A row for each output, in the caller's columns. Later epochs overwrite it."""
        for number, solver in self._solvers.items():
            self._dataset.write_for_caller(solver.model, self._weights[self._rows_of(number)])
        return self._weights

    @property
    def converged(self) -> bool:
        verdicts = {outcome.verdict for outcome in self._all_outcomes()}
        return self._has_plateaued or verdicts == {Verdict.CONVERGED}

    @property
    def shortfall(self) -> str:
        verdicts = {outcome.verdict for outcome in self._all_outcomes()}
        return _STALLED if Verdict.STALLED in verdicts else _OUT_OF_EPOCHS

    def allow_waves(self, max_epochs: int) -> None:
        """Let problems that would take too much memory together be solved a few at a time.

        The first epoch then does all the work, so nobody can look at the models in between. Each
        epoch still reports the sum of the objectives that the problems had after as many of theirs.
        """
        self._max_epochs = max_epochs
        if not self._places[0][0].costs.fits_in_one_wave(len(self._places)):
            self._wave_size = LANES * self._dataset.table.n_threads  # More share a pass no better.

    def run_epoch(self) -> None:
        is_first = not (self._solvers or self._outcomes)
        if is_first and self._wave_size < len(self._places):
            self._objectives_to_report = self._solve_in_waves()
        elif is_first:
            self._begin(range(len(self._places)))
        if self._objectives_to_report:
            self.objective = self._objectives_to_report.pop(0)
        else:
            self._advance()
            self.objective = sum(o.objective for o in (self._outcomes | self._solvers).values())

    def review(self, validation_score: float | None) -> None:
        tol, patience = self._options.tol, self._options.patience
        if tol is None:
            return
        if validation_score is not None:
            self._has_plateaued = self._plateau.reached(-validation_score, tol, patience)
        self.finished = self._has_plateaued or not (self._solvers or self._objectives_to_report)

    def conclude(self) -> dict[str, Any]:
        for number in list(self._solvers):
            self._retire(number)
        return handover(self._places[0][0], self._all_outcomes())

    def _all_outcomes(self) -> list[Any]:
        both = self._outcomes | self._solvers
        return [both[number] for number in sorted(both)]

    def _rows_of(self, number: int) -> slice:
        size = len(self._weights) // len(self._places)
        return slice(number * size, (number + 1) * size)

    def _begin(self, numbers: range) -> None:
        tasks, start = [], None
        for number in numbers:
            if self._start is not None:
                start = self._dataset.to_solver(self._start[self._rows_of(number)])
            assembly, k = self._places[number]
            tasks.append(assembly.solver(k, start))
        self._solvers = dict(zip(numbers, run(self._dataset.source, tasks), strict=True))

    def _advance(self) -> None:
        run(self._dataset.source, [solver.epoch() for solver in self._solvers.values()])
        if 0 in self._solvers:
            self.rate = self._solvers[0].rate
        for number in [k for k, own in self._solvers.items() if own.verdict is not Verdict.GO_ON]:
            self._retire(number)

    def _retire(self, number: int) -> None:
        """Keep a solver's results, and free what it holds of the rows."""
        solver, penalty = self._solvers.pop(number), self._places[number][0].objective.penalty
        model, has_moments = solver.model, number < self._wave_size
        self._outcomes[number] = Outcome.of(solver, penalty.value(model), has_moments)
        self._dataset.write_for_caller(model, self._weights[self._rows_of(number)])

    def _solve_in_waves(self) -> list[float]:
        """Solve all problems. Return the sum of their objectives after each epoch."""
        numbers, size = range(len(self._places)), self._wave_size
        histories = [self._solve_wave(numbers[first : first + size]) for first in numbers[::size]]
        n_epochs = max(map(len, histories))
        padded = [np.pad(own, (0, n_epochs - len(own)), "edge") for own in histories]
        return np.sum(padded, axis=0).tolist()

    def _solve_wave(self, wave: range) -> list[float]:
        history: list[float] = []
        self._begin(wave)
        while self._solvers and len(history) < self._max_epochs:
            self._advance()
            history.append(sum((self._solvers.get(k) or self._outcomes[k]).objective for k in wave))
        for number in list(self._solvers):
            self._retire(number)
        return history


def solve(
    dataset: Dataset,
    problems: Sequence[Problem],
    options: AutomaticOptions,
    start: Array | None = None,
    plan: Plan | None = None,
    max_epochs: int = 1000,
) -> AutomaticSolver:
    """Run a solver to its end. ``plan`` takes the place of the choice by costs."""
    solver = AutomaticSolver(dataset, problems, options, start, plan)
    solver.allow_waves(max_epochs)
    for _ in range(max_epochs):
        solver.run_epoch()
        solver.review(None)
        if solver.finished:
            break
    return solver

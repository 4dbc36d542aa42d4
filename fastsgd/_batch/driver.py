"""``learning_rate="auto"``: all outputs on their way to the optimum together."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastsgd._batch.assembly import Assembly
from fastsgd._batch.handover import handover
from fastsgd._batch.options import AutomaticOptions, Verdict
from fastsgd._batch.sdca.solver import ProxSDCA
from fastsgd._design.dataset import Dataset
from fastsgd._jit.compilation import Array
from fastsgd._objective.passes import Task, run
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
    ) -> None:
        self._dataset, self._options = dataset, options
        outputs_of = defaultdict(list)
        for output, problem in enumerate(problems):
            outputs_of[problem].append(output)
        assemblies = [
            Assembly(dataset, problem, options, own) for problem, own in outputs_of.items()
        ]
        self._places = sorted(
            ((assembly, k) for assembly in assemblies for k in range(assembly.n_problems)),
            key=lambda place: place[0].outputs[place[1]],
        )
        count = len(self._places)
        starts = [None] * count if start is None else np.split(dataset.to_solver(start), count)
        self._solvers = run(
            dataset.source,
            (
                assembly.solver(k, own)
                for (assembly, k), own in zip(self._places, starts, strict=True)
            ),
        )
        self._plateau, self._has_plateaued = Plateau(), False
        self.n_rows, self.finished = dataset.n_rows, False

    @property
    def name(self) -> str:
        return ", ".join(dict.fromkeys(str(solver.method) for solver in self._solvers))

    @property
    def rate(self) -> float:
        return self._solvers[0].rate

    @property
    def objective(self) -> float:
        return sum(solver.objective for solver in self._solvers)

    @property
    def model(self) -> Array:
        return self._dataset.to_caller([solver.model for solver in self._solvers])

    @property
    def converged(self) -> bool:
        return self._has_plateaued or all(
            solver.verdict is Verdict.CONVERGED for solver in self._solvers
        )

    @property
    def shortfall(self) -> str:
        return (
            _STALLED
            if any(solver.verdict is Verdict.STALLED for solver in self._solvers)
            else _OUT_OF_EPOCHS
        )

    def run_epoch(self) -> None:
        running = [k for k, solver in enumerate(self._solvers) if solver.verdict is Verdict.GO_ON]
        run(self._dataset.source, map(self._epoch, running))

    def _epoch(self, k: int) -> Task[None]:
        yield from self._solvers[k].epoch()
        solver, (assembly, place) = self._solvers[k], self._places[k]
        if isinstance(solver, ProxSDCA) and solver.verdict is Verdict.STALLED:
            # It has spent what Newton's method should cost, so this at most doubles the time.
            start = (
                solver.model if solver.objective < assembly.baselines[place].typical_loss else None
            )
            self._solvers[k] = yield from assembly.newton(place, start)

    def review(self, validation_score: float | None) -> None:
        tol, patience = self._options.tol, self._options.patience
        if tol is None:
            return
        if validation_score is not None:
            self._has_plateaued = self._plateau.reached(-validation_score, tol, patience)
        self.finished = self._has_plateaued or all(
            solver.verdict is not Verdict.GO_ON for solver in self._solvers
        )

    def conclude(self) -> dict[str, Any]:
        return handover([assembly for assembly, _ in self._places], self._solvers)

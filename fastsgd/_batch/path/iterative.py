"""The path for any loss: each alpha starts from the last, and the folds share their passes."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from fastsgd._batch.assembly import Assembly, ProblemSolver
from fastsgd._batch.options import AutomaticOptions, Verdict
from fastsgd._batch.path.folds import Fold
from fastsgd._batch.path.lagging import SharedSample, share_samples
from fastsgd._design.dataset import Dataset
from fastsgd._jit.compilation import Array
from fastsgd._objective.passes import Task, run
from fastsgd._objective.penalty import Problem

# From some training rows to their problem at an alpha of one: column spreads differ by fold.
ProblemOf: TypeAlias = Callable[[Dataset], Problem]


class IterativePath:
    def __init__(
        self,
        folds: Sequence[Fold],
        problem_of: ProblemOf,
        options: AutomaticOptions,
        max_epochs: int,
    ) -> None:
        self._folds, self._problems = folds, [problem_of(fold.training) for fold in folds]
        self._options, self._max_epochs = options, max_epochs
        self.converged = True

    def models(self, alphas: Array) -> Iterator[Array]:
        """Yield, for each alpha, the model of each fold."""
        starts: Sequence[Array | None] = [None] * len(self._folds)
        self.converged = True
        samples = [SharedSample() for _ in range(self._folds[0].training.n_outputs)]
        for alpha in alphas:
            tasks = []
            for fold, problem, start in zip(self._folds, self._problems, starts, strict=True):
                problem = problem._replace(penalty=problem.penalty.times(alpha))
                assembly = Assembly(fold.training, problem, self._options)
                share_samples(assembly, samples, self._options.seed)
                count = assembly.n_problems
                parts = [None] * count if start is None else np.split(start, count)
                tasks += [fold.own(self._solve(assembly, k, part)) for k, part in enumerate(parts)]
            models = np.vstack(run(self._folds[0].training.source, tasks))
            starts = np.split(models, len(self._folds))
            yield np.array(starts)

    def _solve(self, assembly: Assembly, k: int, start: Array | None) -> Task[Array]:
        dataset, problem = assembly.dataset, assembly.costs.problem
        # SDCA cannot use a start, nor share its sweeps. On dense rows that outweighs its speed.
        by_newton = not (dataset.sparse or problem.loss.is_piecewise)
        make = assembly.newton if by_newton else assembly.solver
        solver: ProblemSolver = yield from make(k, start)
        for _ in range(self._max_epochs):
            yield from solver.epoch()
            if solver.verdict is not Verdict.GO_ON:
                break
        self.converged &= solver.verdict is Verdict.CONVERGED
        return solver.model

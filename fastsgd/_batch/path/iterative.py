"""The path for any loss: each alpha starts from the last, and the folds share their passes."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fastsgd._batch.assembly import Assembly, ProblemSolver
from fastsgd._batch.options import AutomaticOptions, Method, Verdict
from fastsgd._batch.path.folds import Fold, outputs_by_loss
from fastsgd._batch.path.sharing import SharedSample, share
from fastsgd._batch.sdca.group_kernel import LANES
from fastsgd._design.dataset import Dataset
from fastsgd._jit.compilation import Array
from fastsgd._objective.objective import Iterate
from fastsgd._objective.passes import Task, run
from fastsgd._objective.penalty import Penalty, Problem
from fastsgd._objective.requests import Snapshot
from fastsgd.losses import Loss

# From some training rows to their problem at an alpha of one: column spreads differ by fold.
ProblemOf: TypeAlias = Callable[[Dataset], Problem]


class _Solution(NamedTuple):
    """What one alpha leaves to the next."""

    model: Array
    penalty: Penalty
    duals: Array | None  # From SDCA.
    point: Iterate | None  # From Newton's method.

    def start_in(self, assembly: Assembly) -> Array | Iterate:
        """A smooth loss has the same gradient under any penalty, so that needs no new pass."""
        if (point := self.point) is None or point.datafit.loss.is_piecewise:
            return self.model
        if assembly.costs.suits_svrg and not assembly.dataset.sparse:
            # From so near, full steps are the rule. Kept margins would cost each a second pass.
            point = replace(point, snapshot=Snapshot(point.datafit, self.model))
        penalty = assembly.objective.penalty
        rise = penalty.value(self.model) - self.penalty.value(self.model)
        gradient = point.gradient + (penalty.l2 - self.penalty.l2) * self.model
        return replace(
            point, objective=point.objective + rise, value=point.value + rise, gradient=gradient
        )


class IterativePath:
    def __init__(
        self,
        folds: Sequence[Fold],
        problem_of: ProblemOf,
        losses: Sequence[Loss],
        options: AutomaticOptions,
        max_epochs: int,
    ) -> None:
        self._folds, self._problems = folds, [problem_of(fold.training) for fold in folds]
        self._outputs_by_loss = outputs_by_loss(losses)
        if not losses[0].constant_hessian:  # The large shared sample beats minibatches.
            options = options._replace(batch_size=None)
        self._options, self._max_epochs = options, max_epochs
        self.converged = True

    def models(self, alphas: Array) -> Iterator[Array]:
        """Yield, for each alpha, the model of each fold."""
        dataset, self.converged = self._folds[0].training, True
        samples = [SharedSample() for _ in range(dataset.n_outputs)]
        solutions: dict[tuple[int, int], _Solution] = {}
        for alpha in alphas:
            assemblies = list(self._assemblies(alpha))
            # Many classes on many folds would hold too many values for each row at once.
            n_problems = sum(assembly.n_problems for _, assembly in assemblies)
            keeps_rows = assemblies[0][1].costs.fits_in_one_wave(n_problems)
            waves = defaultdict[Any, dict](dict)
            for number, assembly in assemblies:
                share(assembly, samples, self._options.seed, lends=number == 0)
                for k, output in enumerate(assembly.outputs[: assembly.n_problems]):
                    task = self._solve(assembly, k, solutions.get((number, output)), keeps_rows)
                    wave = None if keeps_rows else (number, k // (LANES * dataset.table.n_threads))
                    waves[wave][number, output] = self._folds[number].own(task)
            for tasks in waves.values():
                solutions.update(zip(tasks, run(dataset.source, tasks.values()), strict=True))
            models = np.vstack([solutions[key].model for key in sorted(solutions)])
            yield models.reshape(len(self._folds), dataset.n_outputs, -1)

    def _assemblies(self, alpha: float) -> Iterator[tuple[int, Assembly]]:
        """Yield them with the numbers of their folds."""
        for number, (fold, problem) in enumerate(zip(self._folds, self._problems, strict=True)):
            for loss, outputs in self._outputs_by_loss.items():
                own = Problem(loss, problem.penalty.times(alpha), problem.fit_intercept)
                yield number, Assembly(fold.training, own, self._options, outputs)

    def _solve(
        self, assembly: Assembly, k: int, last: _Solution | None, keeps_rows: bool
    ) -> Task[_Solution]:
        penalty, solver = assembly.objective.penalty, (yield from self._solver(assembly, k, last))
        for _ in range(self._max_epochs):
            yield from solver.epoch()
            if solver.verdict is not Verdict.GO_ON:
                break
        self.converged &= solver.verdict is Verdict.CONVERGED
        if not keeps_rows:
            return _Solution(solver.model, penalty, None, None)
        return _Solution(solver.model, penalty, solver.duals, getattr(solver, "point", None))

    def _solver(self, assembly: Assembly, k: int, last: _Solution | None) -> Task[ProblemSolver]:
        # Folds cannot share the sweeps of SDCA. On dense rows that outweighs its speed.
        may_sweep = assembly.dataset.sparse or assembly.costs.problem.loss.is_piecewise
        if may_sweep and assembly.plan.method in (Method.SDCA, Method.INTERIOR_POINT):
            return assembly.solver(k, last and last.model, last and last.duals)
        return assembly.newton(k, last and last.start_in(assembly))

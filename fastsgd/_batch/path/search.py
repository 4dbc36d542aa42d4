"""Scoring a path on every fold, and finding the stretch of alphas that holds the best."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fastsgd._batch.options import AutomaticOptions
from fastsgd._batch.path.folds import Fold
from fastsgd._batch.path.grid import alpha_range, constant_model, measured
from fastsgd._batch.path.interior_point import InteriorPointPath, suits_interior_point
from fastsgd._batch.path.iterative import IterativePath, ProblemOf
from fastsgd._batch.path.quadratic import QuadraticPath, suits_gram
from fastsgd._batch.path.wide_lasso import WideLassoPath, suits_working_sets
from fastsgd._design.dataset import Dataset
from fastsgd._jit.compilation import Array
from fastsgd._objective.penalty import Problem
from fastsgd.losses import Loss

Path: TypeAlias = IterativePath | QuadraticPath | WideLassoPath

_FOLDS_AT_ONCE = 11  # Ten and the whole table. More would cost memory, and save little.
# Models share one read of a fold until they have so many coefficients, or outputs, in all.
_SCORED_ENTRIES, _SCORED_OUTPUTS = 1 << 20, 256
_CRUSHING = 1e3  # The first alpha times this leaves only the unpenalised columns.
# A grid whose last step still gains this share of the score is stretched, so far and so often.
_WORTHWHILE_GAIN, _STRETCH, _MOST_STRETCHES = 1e-4, 1e-3, 2


class ScoredPath(NamedTuple):
    alphas: Array  # From the largest down.
    scores: Array  # Alphas x folds.
    trimmed_scores: Array  # The same without far-out rows. These choose the alpha.
    models: Array  # Those of the whole table, in the solver's coordinates.
    converged: bool

    @property
    def mean_scores(self) -> Array:
        """Over the folds that could be scored at all. An alpha that fails on one is the worst."""
        means = self.trimmed_scores[:, ~np.isnan(self.scores).all(axis=0)].mean(axis=1)
        return np.where(np.isnan(means), -np.inf, means)

    @property
    def best(self) -> int:
        """Among equals, the strongest penalty."""
        return int(np.argmax(self.mean_scores))

    @property
    def ends_too_soon(self) -> bool:
        ending = self.mean_scores[-2:]
        return bool(ending[-1] - ending[0] > _WORTHWHILE_GAIN * abs(ending[-1]))


@dataclass(frozen=True)
class Search:
    """``scorer`` rates several models on a fold. None stands for minus their held-out loss."""

    dataset: Dataset
    problem_of: ProblemOf
    losses: Sequence[Loss]  # One for each output.
    options: AutomaticOptions
    max_epochs: int
    folds: Callable[[slice], Iterator[Fold]]
    scorer: Callable[[Fold, Array], Array] | None
    progress: Any  # A tqdm bar, which counts fits.

    @cached_property
    def problem(self) -> Problem:
        return self.problem_of(self.dataset)

    @cached_property
    def _problems(self) -> list[Problem]:
        return [self.problem._replace(loss=loss) for loss in self.losses]

    def along(self, alphas: Array) -> ScoredPath:
        measured(self.dataset, self._problems, constant_model(self.dataset, self._problems))
        return self._scored(alphas)

    def along_own_grid(self, count: int) -> ScoredPath:
        dataset, problem = self.dataset, self.problem
        first, last = alpha_range(dataset, self._problems, constant_model(dataset, self._problems))
        if not problem.penalty.over(dataset, problem.fit_intercept).covers_all:
            (model,) = next(self._path([self._whole]).models(np.array([_CRUSHING * first])))
            first, last = alpha_range(dataset, self._problems, model)
        path = self._scored(np.geomspace(first, last, count))
        for _ in range(_MOST_STRETCHES):
            if path.ends_too_soon:
                self.progress.reset()
                longer = self._scored(np.geomspace(first, _STRETCH * path.alphas[-1], count))
                if longer.mean_scores.max() <= path.mean_scores.max():
                    break
                path = longer
        return path

    @property
    def _whole(self) -> Fold:
        return Fold(self.dataset, np.empty(0, np.intp), self.dataset.table.weights)

    def _path(self, folds: Sequence[Fold]) -> Path:
        if suits_gram(self.dataset, self.problem):
            return QuadraticPath(folds, self.problem, self.problem_of)
        if suits_working_sets(self.dataset, self.problem):
            return WideLassoPath(folds, self.problem_of)
        kind = (
            InteriorPointPath if suits_interior_point(self.dataset, self.problem) else IterativePath
        )
        return kind(folds, self.problem_of, self.losses, self.options, self.max_epochs)

    @cached_property
    def _first_group(self) -> tuple[list[Fold], Path]:
        """Kept for a stretched grid. As a rule it is the only one."""
        folds = [self._whole, *self.folds(slice(_FOLDS_AT_ONCE - 1))]
        return folds, self._path(folds)

    def _groups(self) -> Iterator[tuple[list[Fold], Path]]:
        yield self._first_group
        waiting = self.folds(slice(_FOLDS_AT_ONCE - 1, None))
        while folds := list(islice(waiting, _FOLDS_AT_ONCE)):
            yield folds, self._path(folds)

    def _scored(self, alphas: Array) -> ScoredPath:
        dataset, converged = self.dataset, True
        models, scores = list[Array](), list[Array]()
        n_scored = min(_SCORED_ENTRIES // dataset.width, _SCORED_OUTPUTS) // dataset.n_outputs + 1
        for folds, path in self._groups():
            steps, parts = self._counted(path.models(alphas)), []
            while stretch := list(islice(steps, n_scored)):
                by_fold = list(zip(folds, np.stack(stretch, axis=1), strict=True))
                if folds[0].training is dataset:
                    models.append(by_fold.pop(0)[1].copy())
                parts.append([self._scores(fold, own) for fold, own in by_fold])
            scores.append(np.concatenate(parts, axis=-1))
            converged &= path.converged
        plain, trimmed = np.concatenate(scores).transpose(1, 2, 0)
        # Where all of a fold's rows are far out, it has no say among the alphas.
        trimmed = np.where(np.isnan(trimmed) & ~np.isnan(plain), plain[0], trimmed)
        return ScoredPath(alphas, plain, trimmed, np.concatenate(models), converged)

    def _scores(self, fold: Fold, models: Array) -> Array:
        """Return the scores on all held-out rows, and those without each model's far-out ones.

        One such row can outweigh all others, and would favour a model that ignores its column.
        The final model trains on it, so its error here says nothing of that model.
        """
        losses, far_out = fold.held_out_losses(self.losses, models)
        scores = np.tile(self.scorer(fold, models) if self.scorer else -losses, (2, 1))
        for k, rows in enumerate(far_out):
            if len(rows):
                rest, model = fold.without(rows), models[k, None]
                scores[1, k, None] = (
                    self.scorer(rest, model)
                    if self.scorer
                    else -rest.held_out_losses(self.losses, model)[0]
                )
        return scores

    def _counted(self, steps: Iterator[Array]) -> Iterator[Array]:
        for models in steps:
            self.progress.update(len(models))
            yield models

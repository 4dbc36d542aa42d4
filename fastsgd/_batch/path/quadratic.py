"""The exact path for the squared loss, from one Gram matrix for each fold."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import iadd
from typing import Self

import numpy as np

from fastsgd._batch.newton.active_factors import GramMetric, RootMetric
from fastsgd._batch.newton.active_set import MetricProx
from fastsgd._batch.newton.preconditioners.roots import Root, root_of
from fastsgd._batch.newton.preconditioners.sampling import hessian_in_basis
from fastsgd._batch.path.folds import Fold
from fastsgd._batch.path.iterative import ProblemOf
from fastsgd._design.dataset import Dataset
from fastsgd._design.table import Table
from fastsgd._jit.compilation import Array
from fastsgd._jit.threads import rows_in_cache
from fastsgd._objective.datafit import Envelope
from fastsgd._objective.passes import Task, run
from fastsgd._objective.penalty import Penalty, Problem
from fastsgd._objective.requests import Snapshot

_WIDEST = 2048  # Beyond it, factoring for every alpha costs more than iterating.
_LEAST_SLICE_ROWS = 1024  # Enough for a product to outweigh adding up its result.


def suits_gram(dataset: Dataset, problem: Problem) -> bool:
    return problem.loss.constant_hessian and dataset.width <= min(_WIDEST, dataset.n_rows)


@dataclass
class _Products:
    """X' S X and (y - shifts)' S X over some rows, where S holds their weights."""

    gram: Array
    with_targets: Array

    @classmethod
    def of(cls, table: Table, rows: Array, shifts: Array) -> "_Products":
        design, count = table.design, len(shifts)

        def read(slices: Iterator[Array]) -> "_Products":
            gram, sums = np.zeros((design.width,) * 2), design.column_sums(count, count)
            for rows in slices:
                weights = table.shares(rows, 1.0)
                targets = np.array([table.targets(k, rows) for k in range(count)])
                gram += design.gram(rows, weights, np.arange(design.width), False)
                sums.add(rows, (targets - shifts[:, None]) * weights)
            return cls(gram, sums.total())

        most_rows = rows_in_cache(design.row_entries, _LEAST_SLICE_ROWS)
        return table.total(read, rows, most_rows, design.row_entries / 32)

    def __iadd__(self, other: Self) -> Self:
        self.gram += other.gram
        self.with_targets += other.with_targets
        return self

    def __add__(self, other: Self) -> "_Products":
        return _Products(self.gram + other.gram, self.with_targets + other.with_targets)


def _training_products(folds: Sequence[Fold], shifts: Array) -> Iterator[_Products]:
    """Held-out sets make up the other folds' training sets, so k folds read each row once.

    Subtracting from the whole would be as quick, but one far-out row would cost all digits.
    """
    known: dict[int, _Products] = {}
    for fold in folds:
        table, parts = fold.training.table, []
        left = table.shares(slice(0, table.design.n_rows), 1.0)
        for k, other in enumerate(folds):
            rows = other.held_out
            if len(rows) and np.array_equal(left[rows], other.weights[rows]):
                if k not in known:
                    distinct = np.flatnonzero(np.bincount(rows, other.weights[rows]))
                    known[k] = _Products.of(replace(table, weights=other.weights), distinct, shifts)
                parts.append(known[k])
                left[rows] = 0.0
        yield reduce(iadd, parts, _Products.of(table, np.flatnonzero(left), shifts))


class QuadraticPath:
    converged = True

    def __init__(self, folds: Sequence[Fold], problem: Problem, problem_of: ProblemOf) -> None:
        self._problem, self._datasets = problem, [fold.training for fold in folds]
        self._problem_of = problem_of
        self._shifts = self._datasets[0].targets.mean * problem.fit_intercept
        self._products = list(_training_products(folds, self._shifts))
        if problem.fit_intercept:  # The columns are centred, so this keeps its digits.
            for dataset, products in zip(self._datasets, self._products, strict=True):
                sums = np.array([products.gram[-1], products.gram.diagonal()])
                dataset.exact_moments = dataset.moments_from(sums)

    def models(self, alphas: Array) -> Iterator[Array]:
        """Yield, for each alpha, the model of each fold."""
        paths = [
            self._path(dataset, products, alphas)
            for dataset, products in zip(self._datasets, self._products, strict=True)
        ]
        return map(np.array, zip(*paths, strict=True))

    def _path(self, dataset: Dataset, products: _Products, alphas: Array) -> Iterator[Array]:
        penalty = self._problem_of(dataset).penalty.over(dataset, self._problem.fit_intercept)
        free, weight = slice(int(penalty.free.sum())), dataset.targets.weight
        gram, with_targets = products.gram[free, free], products.with_targets[:, free] / weight
        solve = self._ridge_path if penalty.is_smooth else self._lasso_path
        for coefs in solve(dataset, gram, with_targets, penalty, alphas):
            model = np.zeros((len(coefs), dataset.width))
            model[:, free] = coefs
            model[:, -1] += self._shifts
            yield model

    def _ridge_path(
        self, dataset: Dataset, gram: Array, with_targets: Array, penalty: Penalty, alphas: Array
    ) -> Iterator[Array]:
        for alpha in alphas:
            root = self._root(dataset, gram, alpha * penalty.l2[: len(gram)])
            yield np.array([root.to_move(root.whiten(own)) for own in with_targets])

    def _lasso_path(
        self, dataset: Dataset, gram: Array, with_targets: Array, penalty: Penalty, alphas: Array
    ) -> Iterator[Array]:
        """Without L2 the factor among the active columns lasts from one alpha to the next."""
        zeros, weight = np.zeros(len(gram)), dataset.targets.weight
        l1, l2, positive = (
            part[: len(gram)] for part in (penalty.l1, penalty.l2, penalty.positive)
        )
        scale = np.sqrt(weight / np.where(gram.diagonal() > 0, gram.diagonal(), weight))

        def find_root() -> RootMetric:
            root = self._root(dataset, gram, zeros)
            return RootMetric((root.matrix() * (scale / root.scale)).T)

        metric = GramMetric(np.ascontiguousarray(gram), scale / np.sqrt(weight), find_root)
        coefs, steps = np.zeros_like(with_targets), list[MetricProx]()
        for alpha in alphas:
            if not steps or l2.any():
                steps = [
                    MetricProx(metric, coef, alpha * l2 * scale**2, positive) for coef in coefs
                ]
            for coef, step, own in zip(coefs, steps, with_targets, strict=True):
                coef[:] = step(zeros, -own * scale, alpha * l1 * scale)
            yield coefs * scale

    def _root(self, dataset: Dataset, gram: Array, ridge: Array) -> Root:
        def remeasure(weak: Array) -> Task[Array]:
            yield from ()
            basis = np.zeros((len(weak), 1, dataset.width))
            basis[:, 0, : len(gram)] = weak
            datafit = Envelope(self._problem.loss, 0, 1 / dataset.targets.weight)
            return hessian_in_basis(Snapshot(datafit, basis[0]), basis, dataset.table)

        offsets = np.append(dataset.centre, 0.0)[: len(gram)]
        hessian = gram / dataset.targets.weight
        task = root_of(hessian, ridge, hessian.diagonal().copy(), offsets, remeasure)
        return run(dataset.source, [task])[0]

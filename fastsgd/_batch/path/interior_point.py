"""The path for a piecewise loss on a small table: all alphas, folds and outputs at once.

One at a time, such problems would spend their time in Python.
"""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from fastsgd._batch.interior_point.saddle import (
    MOST_STEPS,
    Batch,
    SaddlePoints,
    has_bounded_slopes,
    with_columns,
    without_columns,
)
from fastsgd._batch.path.iterative import IterativePath
from fastsgd._design.dataset import Dataset
from fastsgd._jit.compilation import Array
from fastsgd._objective.baseline import Baseline
from fastsgd._objective.penalty import Problem
from fastsgd._objective.tolerance import LEAST_GAIN
from fastsgd.losses import Loss

_MOST_PRODUCTS = 1 << 22  # With more in a Hessian, warm starts save more than Python costs.
_MOST_ROWS = 4096
_BATCH_ENTRIES = 1 << 20  # This limits the weighted copies of X, one for each problem.


def suits_interior_point(dataset: Dataset, problem: Problem) -> bool:
    n_products = (dataset.n_rows + dataset.width) * dataset.width**2
    is_small = dataset.n_rows <= _MOST_ROWS and n_products <= _MOST_PRODUCTS
    return is_small and has_bounded_slopes(problem)


class InteriorPointPath(IterativePath):
    def models(self, alphas: Array) -> Iterator[Array]:
        """Yield, for each alpha, the model of each fold."""
        dataset = self._folds[0].training
        models = np.zeros((len(self._folds), dataset.n_outputs, len(alphas), dataset.width))
        for loss, outputs in self._outputs_by_loss.items():
            models[:, outputs] = self._solved(loss, outputs, alphas)
        # Rounding can defeat the normal equations. The other methods keep more digits.
        is_solved = np.isfinite(models.sum(axis=(0, 1, 3)))
        self.converged, others = True, super().models(alphas[~is_solved])
        for k in range(len(alphas)):
            yield models[:, :, k] if is_solved[k] else next(others)

    def _solved(self, loss: Loss, outputs: list[int], alphas: Array) -> Array:
        """Return the model for each fold, output and alpha."""
        dataset, problem = self._folds[0].training, self._problems[0]
        penalty = problem.penalty.over(dataset, problem.fit_intercept)
        columns = np.flatnonzero(penalty.free)
        columns = columns[np.argsort(penalty.l1[columns] > 0, kind="stable")]
        X = dataset.table.design.take(np.arange(dataset.n_rows))[:, columns]
        saddle = SaddlePoints(X, loss, int(np.count_nonzero(penalty.l1)), problem.fit_intercept)
        starts, solved = self._starts(loss, outputs, alphas, columns), []
        while some := list(islice(starts, _BATCH_ENTRIES // X.size + 1)):
            batches, typical_losses = zip(*some, strict=True)
            batch = Batch(*map(np.concatenate, zip(*batches, strict=True)))
            solved.append(self._optima(saddle, batch, np.array(typical_losses)))
        models = np.zeros((len(self._folds), len(outputs), len(alphas), dataset.width))
        models[..., columns] = np.vstack(solved).reshape(*models.shape[:-1], -1)
        return models

    def _starts(
        self, loss: Loss, outputs: list[int], alphas: Array, columns: Array
    ) -> Iterator[tuple[Batch, float]]:
        """Yield each problem at the constant model, and its typical loss."""
        for fold, problem in zip(self._folds, self._problems, strict=True):
            dataset, rows = fold.training, slice(0, fold.training.n_rows)
            penalty = problem.penalty.over(dataset, problem.fit_intercept)
            shares = dataset.table.shares(rows, 1 / dataset.targets.weight)
            for output in outputs:
                baseline = Baseline(dataset, problem._replace(loss=loss), output)
                bare = without_columns(loss, dataset.table.targets(output, rows), shares, baseline)
                weights = np.where(columns == dataset.width - 1, baseline.intercepts, 0.0)
                for alpha in alphas:
                    start = with_columns(bare, penalty.times(alpha), columns, weights)
                    yield start, baseline.typical_loss or 1.0

    def _optima(self, saddle: SaddlePoints, batch: Batch, typical_losses: Array) -> Array:
        """Return each problem's weights, or NaN if its duality gap did not close."""
        optima, pending = np.full(batch.weights.shape, np.nan), np.arange(len(batch.weights))
        constants, tol = batch.weights, self._options.tol or 0.0
        for _ in range(min(self._max_epochs, MOST_STEPS)):
            try:
                batch = saddle.step(batch)
            except np.linalg.LinAlgError:
                break
            bounds, is_solved = saddle.lower_bounds(batch), np.zeros(len(pending), bool)
            candidates = [saddle.with_zeros(batch)]
            if batch.l1.any():  # Where a path starts, a whole segment can be optimal. Zero wins.
                candidates.append(constants[pending])
            for weights in candidates:
                values = saddle.objectives(batch, weights)
                allowed = tol * np.minimum(values, LEAST_GAIN * typical_losses[pending])
                is_near = values - bounds <= allowed
                optima[pending[is_near]], is_solved = weights[is_near], is_solved | is_near
            if is_solved.any():
                batch, pending = batch.only(~is_solved), pending[~is_solved]
            if not len(pending):
                break
        return optima

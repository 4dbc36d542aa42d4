"""The path for a piecewise loss on a small table: all alphas, folds and outputs at once.

One at a time, such problems would spend their time in Python. Here each is a row of the arrays of
Mehrotra's (1992) predictor-corrector method. It finds the saddle point, over w and over u between
its bounds, of sum(shares * (u * e - softness * u^2 / 2)) + sum(l2 * w^2) / 2. There is a term for
each row and ramp of the loss, and under L1 for each column. Its excess e is linear in w.
"""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from fastsgd._batch.path.iterative import IterativePath
from fastsgd._design.dataset import Dataset
from fastsgd._jit.compilation import Array
from fastsgd._objective.baseline import Baseline
from fastsgd._objective.penalty import Problem
from fastsgd.losses import Loss

_MOST_PRODUCTS = 1 << 22  # With more in a Hessian, warm starts save more than Python costs.
_MOST_ROWS = 4096
_BATCH_ENTRIES = 1 << 20  # This limits the weighted copies of X, one for each problem.
_MOST_STEPS = 60  # It takes about twenty, unless rounding is in the way.
_FRACTION_TO_BOUNDARY = 0.99
_RESIDUAL = 1e-10  # The slope in w counts as zero below this share of its terms.
_LEAST_GAIN = 0.01  # `Tolerance` never holds a fit to less than this share of the typical loss.
_INSIDE = 1e-3  # A slope this share short of its L1 threshold means a weight of zero.
_DAMPING = 1e-13  # This share of its diagonal keeps a Hessian of collinear columns definite.
_SIDES = np.array([1.0, -1.0])[:, None]  # How u moves its distances from the lower and upper bound.


def suits_interior_point(dataset: Dataset, problem: Problem) -> bool:
    ramps, n_rows = problem.loss.ramps, dataset.n_rows
    is_bounded = bool(ramps and np.isfinite(ramps).all()) and not problem.penalty.has_signs
    n_products = (n_rows + dataset.width) * dataset.width**2
    return is_bounded and n_rows <= _MOST_ROWS and n_products <= _MOST_PRODUCTS


class _Batch(NamedTuple):
    """Each field has a row for each problem. Excesses are ``offsets + gains * (w @ terms.T)``."""

    shares: Array
    offsets: Array
    gains: Array
    l2: Array
    typical_loss: Array
    constant: Array  # The weights of the best constant model.
    weights: Array
    slacks: Array  # The distances of u from its two bounds.
    multipliers: Array  # Those of the two bounds.

    def only(self, kept: Array) -> "_Batch":
        return _Batch(*(field[kept] for field in self))


class InteriorPointPath(IterativePath):
    def models(self, alphas: Array) -> Iterator[Array]:
        """Yield, for each alpha, the model of each fold."""
        dataset = self._folds[0].training
        models = np.zeros((len(self._folds), dataset.n_outputs, len(alphas), dataset.width))
        for loss, outputs in self._outputs_by_loss.items():
            weights = self._solved(loss, outputs, alphas)
            models[:, outputs, :, : weights.shape[-1]] = weights
        # Rounding can defeat the normal equations. The other methods keep more digits.
        is_solved = np.isfinite(models.sum(axis=(0, 1, 3)))
        self.converged, others = True, super().models(alphas[~is_solved])
        for k in range(len(alphas)):
            yield models[:, :, k] if is_solved[k] else next(others)

    def _solved(self, loss: Loss, outputs: list[int], alphas: Array) -> Array:
        """Return the weights for each fold, output and alpha."""
        problems = [problem._replace(loss=loss) for problem in self._problems]
        limits = self._options.tol or 0.0, self._max_epochs
        saddle = _SaddlePoints(self._folds[0].training, problems[0], *limits)
        starts = (
            start
            for fold, problem in zip(self._folds, problems, strict=True)
            for output in outputs
            for start in saddle.starts(fold.training, problem, output, alphas)
        )
        solved, size = [], _BATCH_ENTRIES // saddle.terms.size + 1
        while batch := list(islice(starts, size)):
            solved.append(saddle.solve(_Batch(*map(np.array, zip(*batch, strict=True)))))
        return np.vstack(solved).reshape(len(problems), len(outputs), len(alphas), -1)


class _SaddlePoints:
    """What the problems on one table share."""

    def __init__(self, dataset: Dataset, problem: Problem, tol: float, max_steps: int) -> None:
        self._tol, self._max_steps = tol, min(max_steps, _MOST_STEPS)
        ramps, self._width = problem.loss.ramps, dataset.width - (not problem.fit_intercept)
        X = dataset.table.design.take(np.arange(dataset.n_rows))[:, : self._width]
        self._n_lasso = (dataset.width - 1) * problem.penalty.has_l1
        self.terms = np.vstack([np.eye(self._n_lasso, self._width), *[X] * len(ramps)])
        shapes = [(-1.0, 1.0, 0.0)] + [(ramp.low, ramp.high, ramp.softness) for ramp in ramps]
        counts = [self._n_lasso] + [len(X)] * len(ramps)
        self._low, self._high, self._softness = np.repeat(shapes, counts, axis=0).T.copy()

    def starts(
        self, dataset: Dataset, problem: Problem, output: int, alphas: Array
    ) -> Iterator[tuple]:
        """Yield the fields of a `_Batch` for each alpha: the constant model, with u half way."""
        rows, ramps = np.arange(dataset.n_rows), problem.loss.ramps
        shares = dataset.table.shares(rows, 1 / dataset.targets.weight)
        y, baseline = dataset.table.targets(output, rows), Baseline(dataset, problem, output)
        penalty = problem.penalty.over(dataset, problem.fit_intercept)
        zeros, counts = np.zeros(self._n_lasso), shares > 0
        offsets = np.concatenate(
            [zeros, *[(ramp.shift - ramp.sign * y) * counts for ramp in ramps]]
        )
        gains = [(ramp.sign or -y) * counts for ramp in ramps]
        shares = np.concatenate([np.full(self._n_lasso, 1 / len(rows)), *[shares] * len(ramps)])
        weights = np.append(np.zeros(dataset.width - 1), baseline.intercepts)[: self._width]
        slacks = np.tile((self._high - self._low) / 2, (2, 1))
        excesses = offsets + np.concatenate([zeros, *gains]) * (self.terms @ weights)
        typical_loss = baseline.typical_loss or 1.0
        floor = baseline.typical_margin * np.sqrt(baseline.squared_slope) or 1.0
        multipliers = np.maximum(-_SIDES * excesses, 0.0) + floor / slacks
        for alpha in alphas:
            own = np.concatenate([alpha * penalty.l1[: self._n_lasso] * len(rows), *gains])
            l2 = alpha * penalty.l2[: self._width]
            yield shares, offsets, own, l2, typical_loss, weights, weights, slacks, multipliers

    def solve(self, batch: _Batch) -> Array:
        """Return each problem's weights, or NaN if its duality gap did not close."""
        solutions, pending = np.full(batch.weights.shape, np.nan), np.arange(len(batch.weights))
        for _ in range(self._max_steps):
            try:
                batch = self._step(batch)
            except np.linalg.LinAlgError:
                break
            weights, is_solved = self._certified(batch)
            if is_solved.any():
                solutions[pending[is_solved]] = weights[is_solved]
                batch, pending = batch.only(~is_solved), pending[~is_solved]
            if not len(pending):
                break
        return solutions

    def _excesses(self, batch: _Batch, weights: Array) -> Array:
        return batch.offsets + batch.gains * (weights @ self.terms.T)

    def _slopes(self, batch: _Batch, duals: Array) -> Array:
        return (batch.shares * batch.gains * duals) @ self.terms + batch.l2 * batch.weights

    def _step(self, batch: _Batch) -> _Batch:
        slacks, multipliers, duals = batch.slacks, batch.multipliers, self._low + batch.slacks[:, 0]
        ratios, products = multipliers / slacks, multipliers * slacks
        curvatures = 1 / (self._softness + ratios.sum(axis=1))
        hessians = (
            self.terms.T * (batch.shares * batch.gains**2 * curvatures)[:, None]
        ) @ self.terms
        diagonals = np.einsum("bjj->bj", hessians)
        diagonals += batch.l2 + _DAMPING * diagonals + (diagonals == 0)
        residuals = self._excesses(batch, batch.weights) - self._softness * duals

        def direction(aims: Array | float) -> tuple[Array, Array, Array, Array]:
            """Return the step towards these products of slacks and multipliers, and its reach."""
            aimed = aims / slacks
            shifted = residuals + aimed[:, 0] - aimed[:, 1]
            slopes = self._slopes(batch, duals + curvatures * shifted)
            move = -np.linalg.solve(hessians, slopes[..., None])[..., 0]
            change = curvatures * (shifted + batch.gains * (move @ self.terms.T))
            of_slacks = _SIDES * change[:, None]
            of_multipliers = aimed - multipliers - ratios * of_slacks
            falls = np.minimum(of_slacks / slacks, of_multipliers / multipliers)
            return move, of_slacks, of_multipliers, 1 / np.maximum(-falls.min(axis=(1, 2)), 1.0)

        def mean(values: Array) -> Array:
            return np.einsum("bst,bt->b", values, batch.shares) / (2 * batch.shares.sum(axis=1))

        _, of_slacks, of_multipliers, reach = direction(0.0)
        second_order, height = of_slacks * of_multipliers, mean(products)
        centring = (1 - reach + reach**2 * mean(second_order) / height) ** 3
        aims = (centring * height)[:, None, None] - second_order
        move, of_slacks, of_multipliers, reach = direction(aims)
        length = _FRACTION_TO_BOUNDARY * reach[:, None]
        return batch._replace(
            weights=batch.weights + length * move,
            slacks=slacks + length[:, None] * of_slacks,
            multipliers=multipliers + length[:, None] * of_multipliers,
        )

    def _certified(self, batch: _Batch) -> tuple[Array, Array]:
        """Return weights with exact zeros, and whether their duality gap is within tol."""

        def value(weights: Array, excesses: Array, duals: Array) -> Array:
            terms = batch.shares * duals * (excesses - self._softness * duals / 2)
            return terms.sum(axis=1) + np.sum(batch.l2 * weights**2, axis=1) / 2

        duals, lasso = self._low + batch.slacks[:, 0], slice(self._n_lasso)
        excesses, slopes = self._excesses(batch, batch.weights), self._slopes(batch, duals)
        lower_bound = value(batch.weights, excesses, duals)
        lower_bound -= np.sum(np.abs(slopes * batch.weights), axis=1)
        sizes = np.abs(batch.shares * batch.gains) * (self._high - self._low) @ np.abs(self.terms)
        is_bound = np.all(np.abs(slopes) <= _RESIDUAL * sizes, axis=1)

        weights = batch.weights.copy()
        is_inside = batch.slacks[..., lasso].min(axis=1) > _INSIDE
        weights[:, lasso][is_inside & (batch.gains[:, lasso] > 0)] = 0.0
        lower_bound = np.where(is_bound, np.maximum(lower_bound, 0.0), 0.0)

        def is_within_tol(weights: Array) -> Array:
            excesses = self._excesses(batch, weights)
            best = np.clip(np.nan_to_num(excesses / self._softness), self._low, self._high)
            objective = value(weights, excesses, best)
            allowed = self._tol * np.minimum(objective, _LEAST_GAIN * batch.typical_loss)
            return objective - lower_bound <= allowed

        if self._n_lasso:  # Where a path starts, a whole segment can be optimal. Take its zero end.
            weights = np.where(is_within_tol(batch.constant)[:, None], batch.constant, weights)
        return weights, is_within_tol(weights)

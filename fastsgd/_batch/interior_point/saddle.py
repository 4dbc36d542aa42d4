"""Mehrotra's (1992) predictor-corrector steps, for many problems on one table at once.

They find the saddle point, over w and over u between its bounds, of
sum(shares * (u * e - softness * u^2 / 2)) + sum(l2 * w^2) / 2. There is a term for each row and
ramp of the loss, and under L1 for each column. Its excess e is linear in w.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from fastsgd._jit.compilation import Array
from fastsgd._objective.baseline import Baseline
from fastsgd._objective.penalty import Penalty, Problem
from fastsgd.losses import Loss

MOST_STEPS = 60  # It takes about twenty, unless rounding is in the way.
_FRACTION_TO_BOUNDARY = 0.99
_ROUNDING = 1e-12  # A slope in w below this share of its terms counts as zero.
DAMPING = 1e-13  # This share of its diagonal keeps a matrix of collinear columns definite.
_SIDES = np.array([1.0, -1.0])[:, None]  # How u moves its distances from the lower and upper bound.

# From the columns' slopes and the rows' shifts to the move, and to the change of each margin.
Solve: TypeAlias = Callable[[Array, Array], tuple[Array, Array]]


def has_bounded_slopes(problem: Problem) -> bool:
    ramps = problem.loss.ramps
    return bool(ramps and np.isfinite(ramps).all()) and not problem.penalty.has_signs


class Batch(NamedTuple):
    """Each field has a row for each problem. The terms of rows come first, then those of L1."""

    shares: Array
    offsets: Array  # The excesses are these, plus ``gains`` times a margin or a weight.
    gains: Array
    slacks: Array  # The distances of u from its two bounds.
    multipliers: Array  # Those of the two bounds.
    l1: Array
    l2: Array
    weights: Array

    def only(self, kept: Array) -> "Batch":
        return Batch(*(field[kept] for field in self))


def without_columns(loss: Loss, y: Array, shares: Array, baseline: Baseline) -> Batch:
    """Return one problem at the margins of the constant model, with u half way."""
    counts, ramps = shares > 0, loss.ramps
    offsets = np.concatenate([np.where(counts, ramp.shift - ramp.sign * y, 0.0) for ramp in ramps])
    gains = np.concatenate([(ramp.sign or -y) * counts for ramp in ramps])
    slacks = np.tile(np.repeat([(ramp.high - ramp.low) / 2 for ramp in ramps], len(y)), (2, 1))
    floor = baseline.typical_margin * np.sqrt(baseline.squared_slope) or 1.0
    multipliers = np.maximum(-_SIDES * (offsets + gains * baseline.intercepts), 0) + floor / slacks
    terms = np.tile(shares, len(ramps)), offsets, gains, slacks, multipliers
    return Batch(*(field[None] for field in terms), *np.empty((3, 1, 0)))


def with_columns(batch: Batch, penalty: Penalty, columns: Array, weights: Array | float) -> Batch:
    """Add columns to one problem. Those with L1 must come last, and start at zero."""
    l1, height = penalty.l1[columns], _mean(batch, batch.slacks * batch.multipliers)[0]
    strengths, share = l1[l1 > 0], batch.shares.sum() / np.count_nonzero(batch.shares)
    ones, pairs = np.ones(len(strengths)), np.ones((2, len(strengths)))
    terms = share * ones, 0 * ones, strengths / share, pairs, height * pairs
    added = *terms, l1, penalty.l2[columns], np.broadcast_to(weights, l1.shape)
    return Batch(*(np.append(old, new[None], -1) for old, new in zip(batch, added, strict=True)))


def _mean(batch: Batch, values: Array) -> Array:
    return np.einsum("bst,bt->b", values, batch.shares) / (2 * batch.shares.sum(axis=1))


class SaddlePoints:
    """Problems on the rows of X, whose last ``n_lasso`` columns have L1."""

    def __init__(self, X: Array, loss: Loss, n_lasso: int, has_intercept: bool) -> None:
        self.X, self._ramps, self._has_intercept = X, loss.ramps, has_intercept
        self._of_rows, self._lasso = len(X) * len(loss.ramps), slice(X.shape[1] - n_lasso, None)
        shapes = [(ramp.low, ramp.high, ramp.softness) for ramp in loss.ramps] + [(-1.0, 1.0, 0.0)]
        counts = [len(X)] * len(loss.ramps) + [n_lasso]
        self._low, self._high, self._softness = np.repeat(shapes, counts, axis=0).T.copy()

    def _solver(self, of_columns: Array, of_rows: Array) -> Solve:
        """Factor to solve (diag(of_columns) + X' diag(of_rows) X) move = -slopes - X' shifts."""
        hessians = (self.X.T * of_rows[:, None]) @ self.X
        diagonals = np.einsum("bjj->bj", hessians)
        diagonals += of_columns
        diagonals += DAMPING * diagonals + (diagonals == 0)

        def solve(slopes: Array, shifts: Array) -> tuple[Array, Array]:
            move = -np.linalg.solve(hessians, (slopes + shifts @ self.X)[..., None])[..., 0]
            return move, move @ self.X.T

        return solve

    def _by_term(self, weights: Array, margins: Array) -> Array:
        return np.hstack([*[margins] * len(self._ramps), weights[:, self._lasso]])

    def _summed(self, values: Array) -> tuple[Array, Array]:
        """Return the sums of the terms of each column, and those of each row."""
        of_columns = np.zeros((len(values), self.X.shape[1]))
        of_columns[:, self._lasso] = values[:, self._of_rows :]
        by_ramp = values[:, : self._of_rows].reshape(len(values), len(self._ramps), -1)
        return of_columns, by_ramp.sum(axis=1)

    def _excesses(self, batch: Batch, weights: Array) -> Array:
        return batch.offsets + batch.gains * self._by_term(weights, weights @ self.X.T)

    def _duals(self, batch: Batch) -> Array:
        return self._low + batch.slacks[:, 0]

    def balanced(self, batch: Batch) -> tuple[Array, Array]:
        """Return u and the rows' slopes, with those of one sign cut to balance the intercept."""
        rows, factors, duals = slice(self._of_rows), batch.shares * batch.gains, self._duals(batch)
        slopes = (factors * duals)[:, rows]
        excess = slopes.sum(axis=1, keepdims=True) * self._has_intercept
        is_heavy = slopes * excess > 0
        cuts = excess / np.sum(slopes, axis=1, where=is_heavy, keepdims=True)
        duals[:, rows] *= np.where(is_heavy, 1 - cuts, 1.0)
        return duals, self._summed(factors * duals)[1]

    def step(self, batch: Batch) -> Batch:
        slacks, multipliers, duals = batch.slacks, batch.multipliers, self._duals(batch)
        ratios, products = multipliers / slacks, multipliers * slacks
        curvatures, factors = 1 / (self._softness + ratios.sum(axis=1)), batch.shares * batch.gains
        of_columns, of_rows = self._summed(factors * batch.gains * curvatures)
        solve = self._solver(of_columns + batch.l2, of_rows)
        residuals = self._excesses(batch, batch.weights) - self._softness * duals
        slopes, row_slopes = self._summed(factors * duals)
        slopes += row_slopes @ self.X + batch.l2 * batch.weights

        def direction(aims: Array | float) -> tuple[Array, Array, Array, Array]:
            """Return the step towards these products of slacks and multipliers, and its reach."""
            aimed = aims / slacks
            shifted = residuals + aimed[:, 0] - aimed[:, 1]
            column_shifts, row_shifts = self._summed(factors * curvatures * shifted)
            move, changes = solve(slopes + column_shifts, row_shifts)
            change = curvatures * (shifted + batch.gains * self._by_term(move, changes))
            of_slacks = _SIDES * change[:, None]
            of_multipliers = aimed - multipliers - ratios * of_slacks
            falls = np.minimum(of_slacks / slacks, of_multipliers / multipliers)
            return move, of_slacks, of_multipliers, 1 / np.maximum(-falls.min(axis=(1, 2)), 1.0)

        _, of_slacks, of_multipliers, reach = direction(0.0)
        second_order, height = of_slacks * of_multipliers, _mean(batch, products)
        centring = (1 - reach + reach**2 * _mean(batch, second_order) / height) ** 3
        aims = (centring * height)[:, None, None] - second_order
        move, of_slacks, of_multipliers, reach = direction(aims)
        length = _FRACTION_TO_BOUNDARY * reach[:, None]
        return batch._replace(
            weights=batch.weights + length * move,
            slacks=slacks + length[:, None] * of_slacks,
            multipliers=multipliers + length[:, None] * of_multipliers,
        )

    def with_zeros(self, batch: Batch) -> Array:
        """Of a weight's L1 term and its slope's room, the smaller is about to vanish."""
        weights, terms = batch.weights.copy(), slice(self._of_rows, None)
        sizes = batch.gains[:, terms] * np.abs(weights[:, self._lasso])
        rooms = batch.slacks[..., terms].min(axis=1) * self.objectives(batch, weights)[:, None]
        weights[:, self._lasso][sizes < rooms] = 0.0
        return weights

    def objectives(self, batch: Batch, weights: Array) -> Array:
        excesses = self._excesses(batch, weights)
        best = np.clip(np.nan_to_num(excesses / self._softness), self._low, self._high)
        terms = batch.shares * best * (excesses - self._softness * best / 2)
        return terms.sum(axis=1) + np.sum(batch.l2 * weights**2, axis=1) / 2

    def lower_bounds(self, batch: Batch) -> Array:
        """Return the dual objectives, with the slopes cut alike until they are within l1."""
        rows, (duals, row_slopes) = slice(self._of_rows), self.balanced(batch)
        slopes = np.abs(row_slopes @ self.X)
        slopes = np.maximum(slopes - _ROUNDING * np.abs(row_slopes) @ np.abs(self.X), 0.0)
        is_beyond = (slopes > batch.l1) & (batch.l2 == 0)
        kept = np.min(batch.l1 / slopes, axis=1, where=is_beyond, initial=1.0, keepdims=True)
        beyond, duals = np.maximum(kept * slopes - batch.l1, 0.0), kept * duals[:, rows]
        terms = duals * (batch.offsets[:, rows] - self._softness[rows] * duals / 2)
        conjugates = np.where(batch.l2 > 0, beyond**2 / (2 * batch.l2), 0.0)
        bounds = np.sum(batch.shares[:, rows] * terms, axis=1) - conjugates.sum(axis=1)
        return np.maximum(bounds, 0.0)

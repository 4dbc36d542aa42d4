"""Averaged minibatch SGD on whitened columns, for dense rows too long for Newton steps.

A batch steps along P^-1 times its gradient, where P is the covariance of a sample of the rows
that grows as log(t). Steps fall as 1 / sqrt(t), and the model is the average of the iterates
(Polyak and Juditsky, 1992), so P need not be the Hessian. A line search keeps each step safe.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from fastsgd._design.blocks import Block
from fastsgd._jit.blas import one_blas_thread
from fastsgd._jit.compilation import Array
from fastsgd._jit.loss_calls import CompiledLoss
from fastsgd._jit.matrices import Matrix
from fastsgd._objective.penalty import Penalty
from fastsgd._online.method import (
    LARGEST_VALUE,
    NO_OFFSETS,
    ROUNDING,
    Method,
    Overflow,
    State,
    fitted_columns,
    horizon,
)
from fastsgd._online.terms import (
    CURVATURE,
    JUMP,
    MEMORY,
    ROWS,
    SQUARED_SLOPE,
    WEIGHT,
    OnlineRule,
)
from fastsgd._online.whitened.kernel import batch_terms, search_lines
from fastsgd._online.whitened.whitening import FewRowsWhitening, Whitening

# Enough rows to outweigh the d^2 of a step. A short half-life needs many steps within it.
_BATCH_ROWS, _LEAST_BATCH_ROWS, _BATCHES_IN_MEMORY = 512, 16, 16
# A batch joins the sample whenever this share of the rows has come since the last one did,
_SAMPLING_GAP = 0.25
# or if its margins move this many times as far, in squares, as the sample leads one to expect.
_SURPRISE = 4.0


class Batch(NamedTuple):
    X: Array
    y: Array
    weights: Array
    offsets: Array

    @classmethod
    def of(cls, block: Block, rows: Array, offsets: Array) -> Self:
        X = block.X[rows]
        X = np.asarray(X if isinstance(X, np.ndarray) else X.toarray(), np.float64)
        weights = block.weights[rows] if len(block.weights) else np.ones(len(rows))
        offsets = offsets[rows] if len(offsets) else np.zeros((len(rows), 1))
        return cls(X, block.y[rows], weights, offsets)

    def followed_by(self, other: "Batch") -> "Batch":
        return Batch(*map(np.concatenate, zip(self, other, strict=True))) if len(self.y) else other


_NO_ROWS = Batch(np.empty((0, 0)), np.empty((0, 0)), np.empty(0), NO_OFFSETS)


class _Terms(NamedTuple):
    stats: Array  # with the batch counted
    margins: Array
    slopes: Array
    losses: Array


class _Direction(NamedTuple):
    """A whole step for each output, before the line search."""

    model: Array  # the change in the model
    moves: Array  # the change in the margins
    decrement: Array  # minus the slope of the batch's objective along it
    is_surprising: bool


@dataclass(eq=False)
class WhitenedSGD(Method):
    """Rows wait until they fill a batch. A model that is read or saved takes a step on them."""

    name = "online_whitened"

    learnt_stats: Array  # without the waiting rows
    iterate: Array
    average: Array
    whitening: Whitening
    sampled_at: float  # the number of rows when the sample last grew
    waiting: Batch = _NO_ROWS
    loss: Any = None  # compiled, for the step on waiting rows

    @classmethod
    def started(
        cls, rule: OnlineRule, penalty: Penalty, block: Block, stats: Array, fit: State | None
    ) -> Self:
        d = block.X.shape[1]
        (mean, variance), models = np.zeros((2, d)), np.zeros((len(stats), d + 1))
        if fit is not None:
            mean[fitted_columns(fit)] = fit["mean"].mean(axis=0) * rule.fit_intercept
            variance[fitted_columns(fit)] = fit["variance"].mean(axis=0)
        return cls(rule, penalty, stats, models, models, Whitening(mean, variance), 0.0)

    @classmethod
    def restored(cls, rule: OnlineRule, penalty: Penalty, saved: State) -> Self:
        sample = saved["mean"], saved["covariance"], saved["n_sampled"], saved["ridge"]
        models = saved["stats"], saved["iterate"], saved["average"]
        return cls(rule, penalty, *models, Whitening(*sample, saved["prior"]), saved["sampled_at"])

    @np.errstate(all="ignore")
    def saved(self) -> State:
        method, whitening = self._without_waiting, self.whitening
        # A model that is saved after each small chunk samples no other rows. But after a fit,
        # a sample of a few would be those rows, and worse than what the fit measured.
        least = _LEAST_BATCH_ROWS if whitening.variance.any() and not whitening.n_rows else 1
        if len(self.waiting.y) >= least:
            with one_blas_thread():
                whitening = self._with_sampled(self.waiting, method.learnt_stats).whitening
        return {
            "stats": method.learnt_stats,
            "iterate": method.iterate,
            "average": method.average,
            "mean": whitening.mean,
            "covariance": whitening.covariance,
            "n_sampled": whitening.n_rows,
            "ridge": whitening.ridge,
            "prior": whitening.prior,
            "sampled_at": self.sampled_at,
        }

    @property
    def stats(self) -> Array:
        stats = self.learnt_stats.copy()
        stats[:, [ROWS, MEMORY]] += len(self.waiting.y)
        return stats

    @property
    def width(self) -> int:
        return self.iterate.shape[1] - 1

    @property
    def model(self) -> Array:
        return self._without_waiting.average

    @property
    def _without_waiting(self) -> "WhitenedSGD":
        return self._after_waiting if len(self.waiting.y) else self

    @cached_property
    @np.errstate(all="ignore")
    def _after_waiting(self) -> "WhitenedSGD":
        batch, method = self.waiting, self._levelled(self.waiting)
        whitening: Whitening | FewRowsWhitening = self.whitening
        with one_blas_thread():
            terms = method._terms(batch)
            if not self.whitening.n_rows:
                rows = batch.X, batch.weights, self.rule.fit_intercept
                whitening = FewRowsWhitening.of(self._penalised(terms.stats), *rows)
            method = method._stepped(batch, terms, method._direction(batch, terms, whitening))
        return method if np.isfinite(method.average).all() else replace(self, waiting=_NO_ROWS)

    def learn(
        self, block: Block, order: Array, loss: CompiledLoss, offsets: Array = NO_OFFSETS
    ) -> tuple[Self, float]:
        size = int(np.clip(horizon(self.rule) / _BATCHES_IN_MEMORY, _LEAST_BATCH_ROWS, _BATCH_ROWS))
        method, loss_sum = self._widened(block.X.shape[1] - self.width), 0.0
        method = replace(method, loss=loss)
        with one_blas_thread():
            while len(order):
                new, order = np.split(order, [max(size - len(method.waiting.y), 1)])
                rows = Batch.of(block, new, offsets)
                method._drop_rounding(rows.X, ROUNDING[block.X.dtype.itemsize])
                batch = method.waiting.followed_by(rows)
                if len(batch.y) >= size:
                    method, losses = method._levelled(batch)._after(batch)
                elif np.vdot(rows.X, rows.X) < LARGEST_VALUE**2:
                    method, losses = replace(method, waiting=batch), method._terms(rows).losses
                else:
                    raise Overflow
                loss_sum += losses[-len(new) :].sum()
        return method, loss_sum

    def placed(self, coef: Matrix, intercept: Array) -> Self:
        model = np.column_stack([coef.toarray(), intercept])
        return replace(self, iterate=model, average=model, waiting=_NO_ROWS)

    def discounted(self, rule: OnlineRule, penalty: Penalty, share: float) -> Self:
        stats = self.learnt_stats.copy()
        stats[:, [MEMORY, WEIGHT]] *= share
        return replace(self, rule=rule, penalty=penalty, learnt_stats=stats, sampled_at=0.0)

    def chosen_penalty(self) -> Penalty:
        """An automatic alpha damps the early steps instead."""
        return Penalty()

    def _drop_rounding(self, X: Array, rounding: float) -> None:
        """Make a column that is constant but for rounding constant, in place."""
        level = self.whitening.mean
        if not level.any():
            level = (self.waiting.X if len(self.waiting.y) else X)[0]
        flat = np.flatnonzero(np.abs(X[0] - level) < rounding * np.abs(level))
        values, level = X[:, flat], level[flat]
        X[:, flat] = np.where(np.abs(values - level) < rounding * np.abs(level), level, values)

    def _widened(self, count: int) -> Self:
        if not count:
            return self
        iterate, average = (
            np.insert(model, [self.width] * count, 0.0, axis=1)
            for model in (self.iterate, self.average)
        )
        waiting = self.waiting._replace(X=np.pad(self.waiting.X, [(0, 0), (0, count)]))
        mean, covariance = (
            np.pad(v, (0, count)) for v in (self.whitening.mean, self.whitening.covariance)
        )
        whitening = replace(self.whitening, mean=mean, covariance=covariance)
        return replace(self, iterate=iterate, average=average, whitening=whitening, waiting=waiting)

    def _levelled(self, batch: Batch) -> Self:
        """Start a regression from the first batch's typical target, not from its first."""
        rule, is_new = self.rule, not (self.learnt_stats[0, ROWS] or self.iterate[:, :-1].any())
        if rule.classifies or not (is_new and rule.fit_intercept):
            return self
        model, first = self.iterate.copy(), batch.y[0]
        mean = first + batch.weights @ (batch.y - first) / batch.weights.sum()
        mean = np.median(batch.y, axis=0) if rule.kinked and not rule.log_link else mean
        model[:, -1] = np.log(np.where(mean > 0, mean, 1 / len(batch.y))) if rule.log_link else mean
        return replace(self, iterate=model, average=model)

    def _after(self, batch: Batch) -> tuple[Self, Array]:
        """Return the method after a whole batch, and the losses of its rows."""
        method, terms = self, self._terms(batch)
        losses, stats = terms.losses, terms.stats[0]
        due = stats[ROWS] - self.sampled_at >= _SAMPLING_GAP * stats[MEMORY]
        direction = None if due else self._direction(batch, terms, self.whitening)
        if direction is None or direction.is_surprising:
            method = self._shrunk_after_jumps(batch)
            terms = terms if method is self else method._terms(batch)
            method = method._with_sampled(batch, terms.stats)
            direction = method._direction(batch, terms, method.whitening)
        method = method._stepped(batch, terms, direction)
        if not np.isfinite(method.average).all():
            raise Overflow
        return method, losses

    def _terms(self, batch: Batch, model: Array | None = None) -> _Terms:
        model = self.iterate if model is None else model
        margins, stats = (
            batch.X @ model[:, :-1].T + model[:, -1] + batch.offsets,
            self.learnt_stats.copy(),
        )
        if not math.isfinite(margins.sum()):
            raise Overflow
        slopes, losses = np.empty(margins.shape), np.empty(len(margins))
        batch_terms(batch.y, batch.weights, self.loss, self.rule, stats, margins, slopes, losses)
        return _Terms(stats, margins, slopes, losses)

    def _curvatures(self, stats: Array) -> Array:
        """A classifier that is too sure of itself has lost its curvature, but not its slopes."""
        return np.maximum(stats[:, CURVATURE], self.rule.classifies * stats[:, SQUARED_SLOPE])

    def _penalised(self, stats: Array) -> Whitening:
        """Return the whitening with the penalty for each unit of a typical output's curvature.

        An automatic one is a prior of a row for each column, and less as a signal shows.
        """
        if self.rule.auto_alpha:
            signals = (self.average[:, :-1] * stats[:, [CURVATURE]]) ** 2 @ self.whitening.variance
            ratio = np.mean(np.nan_to_num(signals / stats[:, SQUARED_SLOPE], posinf=0.0))
            return replace(self.whitening, prior=self.width / stats[0, MEMORY] / (1 + ratio) ** 2)
        curvature = np.median(self._curvatures(stats))
        return replace(
            self.whitening, ridge=float(self.penalty.l2 / curvature) if curvature else 0.0
        )

    def _with_sampled(self, batch: Batch, stats: Array) -> Self:
        sample = replace(
            self._penalised(stats), n_rows=min(self.whitening.n_rows, stats[0, MEMORY])
        )
        whitening = sample.with_rows(batch.X, batch.weights, self.rule.fit_intercept)
        if not math.isfinite(whitening.variance.sum()):
            raise Overflow
        return replace(self, whitening=whitening, sampled_at=float(stats[0, ROWS]))

    def _shrunk_after_jumps(self, batch: Batch) -> Self:
        """Scale weights down as their columns scale up, as `online_ftrl` does."""
        mean, variance = self.whitening.mean, self.whitening.variance
        squares = np.einsum("ij,ij->j", *[batch.X - mean] * 2)
        jumped = (squares > JUMP**2 * self.learnt_stats[0, MEMORY] * variance) & (variance > 0)
        if not jumped.any():
            return self
        cuts = np.where(jumped, 1 - np.sqrt(variance * len(batch.y) / squares), 0.0)
        iterate, average = (
            model + np.column_stack([-cuts * model[:, :-1], (cuts * model[:, :-1]) @ mean])
            for model in (self.iterate, self.average)
        )
        before, after = (self._terms(batch, each).losses.sum() for each in (self.iterate, iterate))
        return self if before <= after else replace(self, iterate=iterate, average=average)

    def _step_weight(self, stats: Array) -> float:
        """Return the weight of rows that holds the iterate back: all of them, then sqrt(t d)."""
        d = self.iterate.shape[1]
        return stats[0, WEIGHT] / math.sqrt(max(1.0, stats[0, MEMORY] / d))

    def _direction(
        self, batch: Batch, terms: _Terms, whitening: Whitening | FewRowsWhitening
    ) -> _Direction:
        centred, total = batch.X - whitening.mean, batch.weights.sum()
        l2 = self.penalty_in_force().l2
        slopes = np.nan_to_num(terms.slopes / total, posinf=LARGEST_VALUE, neginf=-LARGEST_VALUE)
        gradient = centred.T @ slopes + l2 * self.iterate[:, :-1].T
        level = slopes.sum(axis=0) * self.rule.fit_intercept
        curvature = self._curvatures(terms.stats)
        share = total / (total + self._step_weight(self.learnt_stats))
        rate = share / np.where(curvature, curvature, np.inf)
        coef, intercept = -rate * whitening.solve(gradient), -rate * level
        moves = centred @ coef + intercept
        decrement = -np.vecdot(gradient.T, coef.T) - level * intercept
        # Rows that the gradient came from move 1 + d / n times as far as others.
        expected = rate * decrement * (1 + len(gradient) / len(moves))
        as_expected = np.all(batch.weights @ moves**2 / total <= _SURPRISE * expected)
        unknown = isinstance(whitening, Whitening) and whitening.ignores(gradient)
        model = np.column_stack([coef.T, intercept - whitening.mean @ coef])
        if self.rule.classifies:
            # Only rows near the boundary have curvature, so there is little of it along the model
            # itself, far less than P assumes. That direction gets a Newton step of its own.
            own = self.iterate * np.append(np.ones(len(gradient)), self.rule.fit_intercept)
            margins = batch.X @ own[:, :-1].T + own[:, -1]
            ridge, parts = np.vecdot(l2 * own[:, :-1], own[:, :-1]), slopes * margins
            slope = parts.sum(axis=0) + ridge
            bend = curvature + (total / batch.weights) @ parts**2 + ridge
            growth = -share * slope / np.where(bend, bend, np.inf)
            model, moves = model + growth[:, None] * own, moves + growth * margins
            decrement = decrement - growth * slope
        return _Direction(model, moves, total * decrement, unknown or not as_expected)

    def _stepped(self, batch: Batch, terms: _Terms, direction: _Direction) -> Self:
        """Minimise the batch's objective, plus a quadratic for earlier rows, along a line."""
        total, held = batch.weights.sum(), self._step_weight(self.learnt_stats)
        coef, step = self.iterate[:, :-1], direction.model[:, :-1]
        ridged = self.penalty_in_force().l2 * step
        linear = total * np.vecdot(ridged, coef)
        quadratic = total * np.vecdot(ridged, step) + held / (held + total) * direction.decrement
        lengths = np.empty(len(coef))
        line = terms.stats, terms.margins, direction.moves, linear, quadratic
        search_lines(batch.y, batch.weights, self.loss, self.rule, *line, lengths)
        iterate = self.iterate + lengths[:, None] * direction.model
        earlier = self.learnt_stats[0, WEIGHT] * self.rule.decay ** len(batch.y)
        # Iterate t counts t^2 times in the average.
        average = iterate + (earlier / terms.stats[0, WEIGHT]) ** 3 * (self.average - iterate)
        return replace(
            self, learnt_stats=terms.stats, iterate=iterate, average=average, waiting=_NO_ROWS
        )

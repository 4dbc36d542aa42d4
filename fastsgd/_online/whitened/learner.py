"""Averaged minibatch SGD on whitened columns, for dense rows too long for Newton steps.

A batch steps along P^-1 times its gradient, where P is the covariance of a sample of the rows
that grows as log(t). Steps fall as 1 / sqrt(t), and the model is the average of the iterates
(Polyak and Juditsky, 1992), so P need not be the Hessian. A line search keeps each step safe.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from fastsgd._design.blocks import Block
from fastsgd._jit.compilation import Array
from fastsgd._jit.loss_calls import CompiledLoss
from fastsgd._jit.matrices import Matrix
from fastsgd._online.learner import (
    LARGEST_VALUE,
    Learner,
    Overflow,
    State,
    fitted_columns,
    horizon,
    stats_after_fit,
)
from fastsgd._online.terms import (
    CURVATURE,
    JUMP,
    MEMORY,
    N_STATS,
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

    @classmethod
    def of(cls, block: Block, rows: Array) -> Self:
        X = block.X[rows]
        X = np.asarray(X if isinstance(X, np.ndarray) else X.toarray(), np.float64)
        weights = block.weights[rows] if len(block.weights) else np.ones(len(rows))
        return cls(X, block.y[rows], weights)

    def followed_by(self, other: "Batch") -> "Batch":
        return Batch(*map(np.concatenate, zip(self, other, strict=True))) if len(self.y) else other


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
class WhitenedSGD(Learner):
    """Rows wait until they fill a batch. A model read meanwhile has taken a step on them."""

    name = "online_whitened"

    rule: OnlineRule
    all_stats: Array
    iterate: Array
    average: Array
    whitening: Whitening
    sampled_at: float  # the number of rows when the sample last grew
    waiting: Batch
    loss: CompiledLoss | None = None  # for the step on waiting rows

    @classmethod
    def started(cls, rule: OnlineRule, block: Block, n_outputs: int, fit: State | None) -> Self:
        d, stats = block.X.shape[1], np.zeros((n_outputs, N_STATS))
        (mean, variance), models = np.zeros((2, d)), np.zeros((n_outputs, d + 1))
        if fit is not None:
            stats, columns = stats_after_fit(fit, rule), fitted_columns(fit)
            mean[columns] = fit["mean"].mean(axis=0) * rule.fit_intercept
            variance[columns] = fit["variance"].mean(axis=0)
        nothing = Batch.of(block, np.arange(0))
        return cls(rule, stats, models, models, Whitening(mean, variance), 0.0, nothing)

    @classmethod
    def restored(cls, rule: OnlineRule, saved: State) -> Self:
        sample = saved["mean"], saved["covariance"], saved["n_sampled"], saved["ridge"]
        models = saved["stats"], saved["iterate"], saved["average"]
        waiting = Batch(saved["X"], saved["y"], saved["weights"])
        learner = cls(rule, *models, Whitening(*sample), saved["sampled_at"], waiting)
        learner.model = saved["model"]
        return learner

    def saved(self) -> State:
        return {
            "stats": self.all_stats,
            "iterate": self.iterate,
            "average": self.average,
            "model": self.model,
            "mean": self.whitening.mean,
            "covariance": self.whitening.covariance,
            "n_sampled": self.whitening.n_rows,
            "ridge": self.whitening.ridge,
            "sampled_at": self.sampled_at,
            "X": self.waiting.X,
            "y": self.waiting.y,
            "weights": self.waiting.weights,
        }

    @property
    def stats(self) -> Array:
        stats = self.all_stats[0].copy()
        stats[[ROWS, MEMORY]] += len(self.waiting.y)
        return stats

    @cached_property
    @np.errstate(all="ignore")
    def model(self) -> Array:  # type: ignore[override]
        batch = self.waiting
        if self.loss is None or not len(batch.y):
            return self.average
        learner = self._levelled(batch)
        terms = learner._terms(batch)
        whitening: Whitening | FewRowsWhitening = self.whitening
        if not self.whitening.n_rows:
            options = self.rule.fit_intercept, self._ridge(terms.stats)
            whitening = FewRowsWhitening.of(self.whitening, batch.X, batch.weights, *options)
        model = learner._stepped(batch, terms, learner._direction(batch, terms, whitening)).average
        return model if np.isfinite(model).all() else self.average

    def learn(self, block: Block, order: Array, loss: CompiledLoss) -> tuple[Self, float]:
        if len(block.weights) and not block.weights.all():
            block.refuse_non_finite()
            order = order[block.weights[order] > 0]
        size = int(np.clip(horizon(self.rule) / _BATCHES_IN_MEMORY, _LEAST_BATCH_ROWS, _BATCH_ROWS))
        learner, loss_sum = replace(self, loss=loss), 0.0
        while len(order):
            new, order = np.split(order, [max(size - len(learner.waiting.y), 1)])
            rows = Batch.of(block, new)
            batch = learner.waiting.followed_by(rows)
            if len(batch.y) >= size:
                learner, losses = learner._levelled(batch)._after(batch)
            elif np.vdot(rows.X, rows.X) < LARGEST_VALUE**2:
                learner, losses = replace(learner, waiting=batch), learner._terms(rows).losses
            else:
                raise Overflow
            loss_sum += losses[-len(new) :].sum()
        return learner, loss_sum

    def placed(self, coef: Matrix, intercept: Array) -> Self:
        model = np.column_stack([coef.toarray(), intercept])
        return replace(self, iterate=model, average=model, waiting=_emptied(self.waiting))

    def discounted(self, rule: OnlineRule, share: float) -> Self:
        stats = self.all_stats.copy()
        stats[:, [MEMORY, WEIGHT]] *= share
        return replace(self, rule=rule, all_stats=stats, sampled_at=0.0)

    def _levelled(self, batch: Batch) -> Self:
        """Start a regression from the first batch's mean target, not from its first."""
        rule, is_new = self.rule, not (self.all_stats[0, ROWS] or self.iterate[:, :-1].any())
        if rule.classifies or not (is_new and rule.fit_intercept):
            return self
        model, first = self.iterate.copy(), batch.y[0]
        mean = first + batch.weights @ (batch.y - first) / batch.weights.sum()
        model[:, -1] = np.log(np.where(mean > 0, mean, 1 / len(batch.y))) if rule.log_link else mean
        return replace(self, iterate=model, average=model)

    def _after(self, batch: Batch) -> tuple[Self, Array]:
        """Return the learner after a whole batch, and the losses of its rows."""
        learner, terms = self, self._terms(batch)
        losses, stats = terms.losses, terms.stats[0]
        due = stats[ROWS] - self.sampled_at >= _SAMPLING_GAP * stats[MEMORY]
        direction = None if due else self._direction(batch, terms, self.whitening)
        if direction is None or direction.is_surprising:
            learner = self._shrunk_after_jumps(batch)
            terms = terms if learner is self else learner._terms(batch)
            learner = learner._with_sampled(batch, terms.stats)
            direction = learner._direction(batch, terms, learner.whitening)
        learner = learner._stepped(batch, terms, direction)
        if not np.isfinite(learner.average).all():
            raise Overflow
        return learner, losses

    def _terms(self, batch: Batch, model: Array | None = None) -> _Terms:
        model = self.iterate if model is None else model
        margins, stats = batch.X @ model[:, :-1].T + model[:, -1], self.all_stats.copy()
        if not math.isfinite(margins.sum()):
            raise Overflow
        slopes, losses = np.empty(margins.shape), np.empty(len(margins))
        batch_terms(batch.y, batch.weights, self.loss, self.rule, stats, margins, slopes, losses)
        return _Terms(stats, margins, slopes, losses)

    def _curvatures(self, stats: Array) -> Array:
        """A classifier that is too sure of itself has lost its curvature, but not its slopes."""
        return np.maximum(stats[:, CURVATURE], self.rule.classifies * stats[:, SQUARED_SLOPE])

    def _ridge(self, stats: Array) -> float:
        """Return the L2 penalty for each unit of a typical output's curvature."""
        curvature = np.median(self._curvatures(stats))
        return float(self.rule.l2 / curvature) if curvature else 0.0

    def _with_sampled(self, batch: Batch, stats: Array) -> Self:
        sample = replace(self.whitening, n_rows=min(self.whitening.n_rows, stats[0, MEMORY]))
        options = self.rule.fit_intercept, self._ridge(stats)
        whitening = sample.with_rows(batch.X, batch.weights, *options)
        if not math.isfinite(whitening.variance.sum()):
            raise Overflow
        return replace(self, whitening=whitening, sampled_at=float(stats[0, ROWS]))

    def _shrunk_after_jumps(self, batch: Batch) -> Self:
        """Scale weights down as their columns scale up, as `online_ftrl` does."""
        mean, variance = self.whitening.mean, self.whitening.variance
        squares = np.einsum("ij,ij->j", *[batch.X - mean] * 2)
        jumped = (squares > JUMP**2 * self.all_stats[0, MEMORY] * variance) & (variance > 0)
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
        slopes = np.nan_to_num(terms.slopes / total, posinf=LARGEST_VALUE, neginf=-LARGEST_VALUE)
        gradient = centred.T @ slopes + self.rule.l2 * self.iterate[:, :-1].T
        level = slopes.sum(axis=0) * self.rule.fit_intercept
        curvature = self._curvatures(terms.stats)
        share = total / (total + self._step_weight(self.all_stats))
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
            ridge, pulls = self.rule.l2 * np.vecdot(own[:, :-1], own[:, :-1]), slopes * margins
            slope = pulls.sum(axis=0) + ridge
            bend = curvature + (total / batch.weights) @ pulls**2 + ridge
            growth = -share * slope / np.where(bend, bend, np.inf)
            model, moves = model + growth[:, None] * own, moves + growth * margins
            decrement = decrement - growth * slope
        return _Direction(model, moves, total * decrement, unknown or not as_expected)

    def _stepped(self, batch: Batch, terms: _Terms, direction: _Direction) -> Self:
        """Minimise the batch's objective, plus a quadratic for earlier rows, along a line."""
        total, held = batch.weights.sum(), self._step_weight(self.all_stats)
        ridge, coef, step = total * self.rule.l2, self.iterate[:, :-1], direction.model[:, :-1]
        linear = ridge * np.vecdot(coef, step)
        quadratic = ridge * np.vecdot(step, step) + held / (held + total) * direction.decrement
        lengths = np.empty(len(coef))
        line = terms.margins, direction.moves, linear, quadratic
        search_lines(batch.y, batch.weights, self.loss, self.rule, *line, lengths)
        iterate = self.iterate + lengths[:, None] * direction.model
        earlier = self.all_stats[0, WEIGHT] * self.rule.decay ** len(batch.y)
        # Iterate t counts t^2 times in the average.
        average = iterate + (earlier / terms.stats[0, WEIGHT]) ** 3 * (self.average - iterate)
        waiting = _emptied(batch)
        return replace(
            self, all_stats=terms.stats, iterate=iterate, average=average, waiting=waiting
        )


def _emptied(batch: Batch) -> Batch:
    return Batch(*(part[:0].copy() for part in batch))

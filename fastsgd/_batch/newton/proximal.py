"""The Newton step with L1 (Lee, Sun and Saunders, 2014), on a working set of coordinates.

It minimises the quadratic model plus the L1 term, so its zeros are exact.
"""

import math
from collections.abc import Callable

import numpy as np

from fastsgd._batch import tuning
from fastsgd._batch.costs import Costs
from fastsgd._batch.newton.active_factors import RootMetric
from fastsgd._batch.newton.active_set import MetricProx
from fastsgd._batch.newton.coordinate_descent import CoordinateDescent, suits_descent
from fastsgd._batch.newton.preconditioners.base import (
    NULL_CURVATURE,
    inverse_or_zero,
    least_curvature,
)
from fastsgd._batch.newton.preconditioners.building import Builder
from fastsgd._batch.newton.preconditioners.cholesky import Cholesky
from fastsgd._batch.newton.steps import Step
from fastsgd._batch.plan import Method
from fastsgd._jit.compilation import Array
from fastsgd._objective.objective import Iterate, Objective
from fastsgd._objective.passes import Task
from fastsgd._objective.requests import Snapshot

LEAST_NEWCOMERS = 128  # Factoring fewer would save nothing beside a pass.
_SHORT_STEP = 0.5  # A sample that leads to shorter steps is too small.
# Up to so many rows for each coordinate, a copy of the columns beats their Gram matrix.
_SHORT_DENSE, _SHORT_SPARSE = 8, 2
_NEAR_OPTIMUM = 1e-3  # A decrement above this share of the objective leaves most weights undecided.
_LOST = 1e-9  # A step that loses this share of the objective has failed.
_LEAST_CURVATURE = 1e-28  # The columns themselves tell so little from rounding.
_CONTINUATION = 0.5  # On a wide table, each step takes the L1 strength at least this much lower.


class ProximalSteps:
    """By coordinate descent until that has cost as much as a step by the active-set method."""

    def __init__(self, objective: Objective, costs: Costs, builder: Builder, seed: int) -> None:
        self._objective, self._costs, self._builder = objective, costs, builder
        self._descent_budget = tuning.GROWTH * costs.first_budget
        self._generator = np.random.default_rng(seed)
        # On dense columns or under a barrier it crawls, and leaves far too many non-zero weights.
        is_easy = costs.sparse and not costs.problem.loss.is_piecewise
        self._can_descend = is_easy and costs.in_memory
        self._n_undecided, self._last_decrement, self._descent_spent = 0, math.inf, 0.0
        self._last_curvature, self._null_curvature, self._has_lost = math.inf, NULL_CURVATURE, False
        self._last_target: Array | None = None
        self._boost = math.inf if costs.width > costs.n_rows else 1.0

    def find(
        self, point: Iterate, small_enough: Callable[[float], float], last_length: float
    ) -> Task[Step]:
        step = yield from self._find(point, small_enough, last_length)
        if self._has_lost and self._null_curvature > _LEAST_CURVATURE and self._costs.in_memory:
            # The weights rest on a direction whose curvature passed for rounding.
            self._null_curvature, self._last_target = _LEAST_CURVATURE, None
            return (yield from self._find(point, small_enough, last_length))
        return step

    def _find(
        self, point: Iterate, small_enough: Callable[[float], float], last_length: float
    ) -> Task[Step]:
        costs = self._costs
        snapshot = point.snapshot
        # With fewer rows than weights the Hessian is singular, and its factor loses the null space.
        is_singular = costs.in_memory and costs.n_rows < costs.width and not self._can_descend
        is_singular |= self._null_curvature == _LEAST_CURVATURE
        if costs.cholesky(point.model.size) <= costs.first_budget and not is_singular:
            self._boost, factor = 1.0, (yield from self._builder.at(point))
            assert isinstance(factor, Cholesky)
            return self._on_factor(point, factor, last_length)
        support = int(np.count_nonzero(point.model))
        n_newcomers = max(support, LEAST_NEWCOMERS, self._n_undecided)
        size = support + n_newcomers
        affordable = max(self._descent_budget, tuning.FACTORINGS_PER_STEP * costs.cholesky(size))
        can_descend = self._can_descend and suits_descent(point, self._objective.penalty)
        if can_descend and self._descent_spent < affordable:
            self._boost = 1.0
            step = yield from self._by_coordinate_descent(point, snapshot, small_enough(0.0))
            if step is not None:
                return step
        self._lower_boost(point, n_newcomers)
        slack = self._slack(point)
        if size > tuning.MOST_FACTORED:
            size, slack = tuning.MOST_FACTORED, self._in_turns(point, slack)
        coordinates = smallest(slack, size)
        length = costs.n_rows * costs.n_coupled
        is_short = length <= (_SHORT_SPARSE if costs.sparse else _SHORT_DENSE) * len(coordinates)
        is_short |= self._null_curvature == _LEAST_CURVATURE
        if costs.in_memory and is_short and length * len(coordinates) <= tuning.MOST_FACTORED**2:
            step = self._on_columns(point, snapshot, coordinates)
        else:
            factor = yield from self._builder.cholesky(snapshot, point.moments, coordinates)
            step = self._on_factor(point, factor, last_length)
        if self._boost == 1:
            return self._with_outsiders(point, step, slack, coordinates)
        if step.decrement:
            return step._replace(decrement_bound=math.inf)
        self._boost = 1.0  # The point is past that stage of the continuation.
        return (yield from self.find(point, small_enough, last_length))

    def _lower_boost(self, point: Iterate, n_newcomers: int) -> None:
        """Strengthen the L1 term for this step, until about so many weights want to leave zero.

        Without this continuation, the first columns to come would fit all rows, and would then
        have to be exchanged one at a time.
        """
        if self._boost > 1:
            penalty = self._objective.penalty
            ratios = penalty.slope_off_zero(point.gradient) / penalty.l1
            ratios = np.append(ratios[(point.model == 0) & (penalty.l1 > 0)], np.zeros(n_newcomers))
            level = np.partition(ratios, -n_newcomers)[-n_newcomers]
            # What counts is the strength against the loss's curvature, which a barrier raises.
            curvature, last = float(point.moments.total.max()), self._last_curvature
            most, self._last_curvature = self._boost * max(curvature / last, 1.0), curvature
            self._boost = max(_CONTINUATION * min(most, level), 1.0)

    def _in_turns(self, point: Iterate, slack: Array) -> Array:
        """Rank non-zero weights too, by how far they are from their optimum."""
        penalty = self._objective.penalty
        errors = np.abs(point.gradient + penalty.l1 * np.sign(point.model))
        return np.where(
            (point.model != 0) & penalty.has_kink, -errors * self._inverse_spreads(point), slack
        )

    def _inverse_spreads(self, point: Iterate) -> Array:
        penalty = self._objective.penalty
        return np.sqrt(inverse_or_zero(point.moments.variances(penalty.free[-1]) + penalty.l2))

    def _slack(self, point: Iterate) -> Array:
        """Return how long a move, in the norm of H, it takes to take each weight off zero."""
        penalty = self._objective.penalty
        slopes = point.gradient - point.gradient[:, -1:] * point.moments.means(penalty.free[-1])
        inverse_spreads = self._inverse_spreads(point)
        slack = np.where(
            inverse_spreads > 0,
            (self._boost * penalty.l1 - penalty.slope_off_zero(slopes)) * inverse_spreads,
            np.inf,
        )
        slack[(point.model != 0) | ~penalty.has_kink] = -np.inf
        slack[:, ~penalty.free] = np.inf
        return slack

    def _by_coordinate_descent(
        self, point: Iterate, snapshot: Snapshot, small_enough: float
    ) -> Task[Step | None]:
        """Return None if rounding among large columns has turned the step uphill."""
        descent = CoordinateDescent(self._objective, point, snapshot, self._slack(point) < 0)
        gap = yield from descent.duality_gap()
        if gap <= small_enough and descent.is_gap_proved:
            return Step(
                np.zeros_like(point.model), gap, gap, Method.PROXIMAL_NEWTON, is_proved=True
            )
        budget = max(self._descent_budget, self._descent_spent)
        n_sweeps = descent.solve(budget / self._costs.one_pass, self._generator)
        self._descent_spent += (n_sweeps + tuning.STEP_PASSES) * self._costs.one_pass
        move = descent.model - point.model
        gain = self._objective.penalty.linear_gain(point.model, point.gradient, move)
        if gain < -_LOST * abs(point.objective):
            return None
        return Step(move, max(gain, 0.0), gap, Method.PROXIMAL_NEWTON)

    def _by_active_set(
        self, point: Iterate, coordinates: Array, scale: Array, metric: RootMetric, ridge: Array
    ) -> Step:
        """Solve among some coordinates. The metric and the ridge are in units of ``scale``."""
        penalty = self._objective.penalty
        start, slopes = point.model.ravel()[coordinates], point.gradient.ravel()[coordinates]
        columns = coordinates % len(penalty.l1)
        guess = start if self._last_target is None else self._last_target.ravel()[coordinates]
        prox = MetricProx(metric, guess / scale, ridge, penalty.positive[columns])
        target = prox(start / scale, slopes * scale, self._boost * penalty.l1[columns] * scale)
        move = np.zeros_like(point.model)
        move.ravel()[coordinates] = target * scale - start
        self._last_target = point.model + move
        gain = penalty.linear_gain(point.model, point.gradient, move)
        self._has_lost = gain < -_LOST * abs(point.objective) and self._boost == 1
        bound = abs(gain) if prox.is_solved else math.inf  # A loss shows how large the errors are.
        return Step(move, max(gain, 0.0), bound, Method.PROXIMAL_NEWTON)

    def _on_factor(self, point: Iterate, factor: Cholesky, last_length: float) -> Step:
        metric, scale = RootMetric(factor.root.matrix().T), factor.root.scale
        step = self._by_active_set(point, factor.coordinates, scale, metric, np.zeros(len(scale)))
        is_slow = step.decrement > self._last_decrement / 2 and (
            point.datafit.loss.constant_hessian or last_length < _SHORT_STEP
        )
        if factor.sampled and is_slow:
            self._builder.improve(factor)
        self._last_decrement = step.decrement
        return step

    def _on_columns(self, point: Iterate, snapshot: Snapshot, coordinates: Array) -> Step:
        """The weighted columns are a root of the Hessian, so only the active ones are factored."""
        table, (n_outputs, width) = self._objective.dataset.table, point.model.shape
        rows = np.flatnonzero(table.shares(slice(0, table.design.n_rows), 1.0))
        outputs, columns = np.divmod(coordinates, width)
        l2 = self._objective.penalty.l2[columns]
        scale = np.sqrt(inverse_or_zero(point.moments.second.ravel()[coordinates] + l2))
        scale[scale == 0] = 1.0
        curvatures = snapshot.curvatures_of(table, rows)
        roots = np.sqrt(curvatures)[None]
        if n_outputs > 1:  # diag(p) - p p' = B B', where B = (I - p 1') diag(sqrt(p)).
            shares = curvatures / curvatures.sum(axis=0)
            roots = (roots * (np.eye(n_outputs)[..., None] - shares[:, None]))[outputs]
        distinct, places = np.unique(columns, return_inverse=True)
        vectors = table.design.take(rows, distinct).T[places] * scale[:, None]
        metric = RootMetric(
            (vectors[:, None] * roots).reshape(len(scale), -1), self._null_curvature
        )
        return self._by_active_set(point, coordinates, scale, metric, l2 * scale**2)

    def _with_outsiders(self, point: Iterate, step: Step, slack: Array, coordinates: Array) -> Step:
        """Add to the bound what weights outside the working set may gain after the move."""
        reach = np.maximum(math.sqrt(step.decrement) - slack, 0.0)
        reach.ravel()[coordinates] = 0.0
        undecided = reach > 0
        self._n_undecided = (
            int(np.count_nonzero(undecided))
            if step.decrement < _NEAR_OPTIMUM * point.objective
            else 0
        )
        slopes = reach[undecided] / self._inverse_spreads(point)[undecided]
        least = least_curvature(point.moments, self._objective.penalty)[undecided]
        return step._replace(
            decrement_bound=step.decrement_bound + float(np.sum(slopes**2 / least))
        )


def smallest(values: Array, count: float) -> Array:
    """Return the places of the smallest finite or negative values, flattened and in order."""
    places = np.flatnonzero(values < np.inf)
    if len(places) > count:
        places = np.sort(places[np.argpartition(values.ravel()[places], int(count))[: int(count)]])
    return places

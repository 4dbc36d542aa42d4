"""Making a loss with kinks or flat stretches fit for curvature-based steps."""

from dataclasses import replace

import numpy as np

from fastsgd._data.blocks import Block
from fastsgd._solvers.ground import Ground
from fastsgd._solvers.objective import Anchor, Objective, Point, in_slices

_NARROWING = 3.0
_LEAST_DAMPING = 1e-15
_FIRST_DAMPING = 1e-5
_FIRST_HEIGHT, _LOWERING = 0.3, 8.0


def smoothing_for(ground: Ground) -> "Barrier | Envelope":
    problem, first_objective = ground.problem, ground.first.objective
    # Without a penalty, a barrier would push separable rows away from the margin for ever.
    bounded = problem.penalty.l1 or problem.penalty.l2 or problem.loss.targets != "sign"
    if problem.loss._has_barrier and bounded and first_objective > 0:
        return Barrier(_FIRST_HEIGHT * first_objective)
    return Envelope(ground.natural_width, first_objective)


class Barrier:
    """Follows the central path of an interior-point method, in a few steps for each height.

    Every row has curvature, the more the nearer it is to a kink, so steps do not
    run into kinks unseen. The height bounds what the barrier adds to the excess.
    """

    def __init__(self, first_height: float) -> None:
        self._first_height = first_height

    def first(self, objective: Objective) -> Objective:
        return objective.reread(width=-self._first_height)

    def after_step(self, objective: Objective, point: Point, length: float) -> Objective:
        return objective

    def sharper(self, objective: Objective, point: Point, allowed: float) -> Objective:
        return objective.reread(width=-max(point.smoothing_gap / _LOWERING, allowed / 3))


class Envelope:
    """For the other losses: sets the width of the smoothing and the floor under the curvature.

    A kinked loss is replaced by its Moreau envelope. Once that problem is nearly
    solved, each row's margin is offset by its slope times the width, which is the
    method of multipliers and removes the bias without a narrow width. Where that
    is too slow, or rows are not in memory to hold offsets, the width shrinks.

    The floor is Levenberg-Marquardt damping: it rises after a step that went much too far.
    """

    def __init__(self, natural_width: float, first_objective: float) -> None:
        self._natural_width, self._first_objective = natural_width, first_objective
        self._damping = _LEAST_DAMPING
        self._last_gap = np.inf

    @property
    def is_damped(self) -> bool:
        return self._damping > _LEAST_DAMPING

    def first(self, objective: Objective) -> Objective:
        width = self._natural_width if objective.problem.loss.has_kinks else 0.0
        return objective.reread(width=width, floor=self._damping / self._natural_width)

    def after_step(self, objective: Objective, point: Point, length: float) -> Objective:
        if length < 0.2:
            self._damping = min(max(10 * self._damping, _FIRST_DAMPING), 1.0)
        elif length >= 0.8:
            self._damping = max(self._damping / 10, _LEAST_DAMPING)
        return self._with_floor(objective, point)

    def undamped(self, objective: Objective, point: Point) -> Objective:
        self._damping = _LEAST_DAMPING
        return self._with_floor(objective, point)

    def _with_floor(self, objective: Objective, point: Point) -> Objective:
        if not (point.value > 0 and self._first_objective > 0):
            return objective
        # Once all rows are fitted there are no slopes to go by, but there is still the penalty.
        by_value = point.value / self._first_objective / self._natural_width
        curvature = max(point.squared_slope / point.value, min(by_value, 1 / self._natural_width))
        return objective.reread(floor=self._damping * curvature)

    def sharper(self, objective: Objective, point: Point, allowed: float) -> Objective:
        """Return the next, closer approximation of the kinked objective."""
        width, source = objective.reading.width, objective.source
        if not source.in_memory or point.smoothing_gap > self._last_gap / 2:
            width /= _NARROWING
        self._last_gap = point.smoothing_gap
        if source.in_memory:
            source = source.transformed(_with_offsets, objective.anchor(point.model), width)
        return replace(objective, source=source).reread(width=width)


def _with_offsets(block: Block, anchor: Anchor, width: float) -> Block:
    parts = in_slices(block, None, lambda rows: width * anchor.describe(block, rows)[0])
    return replace(block, offsets=np.concatenate(list(parts)))

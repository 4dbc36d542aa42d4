"""Checking a proposed move against the objective, and shortening or extending it."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fastsgd._compilation import Array
from fastsgd._solvers.objective import Objective, Point

_MAX_TRIALS = 40
_FLAT_ENOUGH = 0.3  # A trial is taken once its slope is this fraction of the first.


class Trial(NamedTuple):
    length: float
    point: Point
    slope: float


def line_search(objective: Objective, start: Point, move: Array, noise: float) -> Trial:
    """Return a point near the lowest along ``move``, or ``start`` at length zero.

    Each trial is a pass; as a rule the first, at length one, is taken. Values
    within ``noise`` count as equal, so that slopes lead on where values cannot.
    """
    l1, quadratic = objective.problem.penalty.l1, objective.problem.loss.constant_hessian
    first = low = Trial(0.0, start, _slope(start, move, l1, side=1))
    if not first.slope < 0:
        return first
    high, length, bracket = None, 1.0, math.inf
    for _ in range(_MAX_TRIALS):
        point = objective.at(start.model + length * move, start.curvature if quadratic else None)
        trial = Trial(length, point, _slope(point, move, l1, side=-1))
        if quadratic and not l1 and (lowest := _lowest_of_parabola(first, trial)):
            return lowest
        descended = point.is_finite and point.value <= low.point.value + noise
        if descended and abs(trial.slope) <= -_FLAT_ENOUGH * first.slope:
            return trial
        if descended and trial.slope < 0:
            low = trial
        else:
            high = trial
        if high is None:
            if l1:
                break  # Going further would give up the zeros that the move ends on.
            length *= min(10.0, first.slope / min(first.slope - low.slope, first.slope / 10))
            continue
        best = min(low, high, key=lambda t: t.point.value if t.point.is_finite else math.inf)
        width = high.length - low.length
        if best.length and -low.slope * width <= 0.1 * (start.value - best.point.value):
            return best
        length = _between(low, high) if width < bracket / 2 else _halfway(low, high)
        bracket = width
    return low


def _slope(point: Point, move: Array, l1: float, side: int) -> float:
    """Return the derivative along the move, just after (1) or just before (-1) the point."""
    slope = float(point.gradient @ move)
    if l1:
        coef, move = point.model[:-1], move[:-1]
        slope += l1 * float(np.where(coef == 0, side * np.abs(move), np.sign(coef) * move).sum())
    return slope


def _lowest_of_parabola(first: Trial, trial: Trial) -> Trial | None:
    """For a quadratic, the gradient is linear along the move, so the minimum needs no pass."""
    bend = trial.slope - first.slope
    if not (bend > 0 and 0.1 < -first.slope / bend < 10 and abs(trial.slope) > 0.01 * bend):
        return None
    back, near, far = trial.slope / bend, trial.point, first.point
    value = max(near.value - trial.length * back * trial.slope / 2, 0.0)
    point = replace(
        near,
        model=near.model + back * (far.model - near.model),
        gradient=near.gradient + back * (far.gradient - near.gradient),
        objective=value,
        value=value,
    )
    return Trial(trial.length * (1 - back), point, 0.0)


def _between(low: Trial, high: Trial) -> float:
    """Guess the minimum from where the tangents at the two ends cross."""
    if not (high.point.is_finite and high.slope > 0):
        return _halfway(low, high)
    width, turn = high.length - low.length, high.slope - low.slope
    crossing = (high.slope - (high.point.value - low.point.value) / width) / turn
    secant = -low.slope / turn
    if crossing < 0.45:  # The slope turns early, as at a kink.
        fraction = max(crossing, 1e-6)
    elif crossing > 0.55:  # It turns late: a straight stretch, then a wall.
        fraction = min(max(2 * crossing - 1, secant), 0.9)
        if high.slope > -1e3 * low.slope and not low.length:
            fraction = min(fraction, 0.1)
    else:
        fraction = secant
    return low.length + width * min(max(fraction, 1e-12), 0.99)


def _halfway(low: Trial, high: Trial) -> float:
    return math.sqrt(low.length * high.length) if low.length else high.length / 30

"""Checking a proposed move against the objective, and shortening or extending it."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fastsgd._design.design import RowSet
from fastsgd._jit.compilation import Array
from fastsgd._objective.datafit import Barrier, Terms
from fastsgd._objective.objective import Iterate, Objective, sum_over_terms
from fastsgd._objective.passes import Task
from fastsgd._objective.requests import LossAlong, Snapshot

_MAX_TRIALS, _MAX_GRIDS = 40, 8
_GRID_RATIO = 0.65  # The better of two such neighbours loses a twentieth of a parabola's gain.
_GRID = _GRID_RATIO ** np.arange(12)
_FLAT_ENOUGH = 0.3  # A trial is taken once its slope is this fraction of the first.
_MOST_GROWTH = 10.0  # of the length, from one trial to the next
_NEGLIGIBLE_GAIN = 0.1  # The search ends once it could add at most this share to its gain.


class Trial(NamedTuple):
    length: float
    value: float  # infinite if anything overflowed
    slope: float
    smoothing_gap: float
    point: Iterate | None  # if the trial took a pass


class Line:
    """The objective along a move. A trial takes a pass, unless the start has its margins."""

    def __init__(
        self, objective: Objective, start: Iterate, move: Array, changes: Array | None
    ) -> None:
        self.objective, self.start, self.move, self.changes = objective, start, move, changes
        self.first = self._measured(0.0, start, side=1)

    def snapshot_at(self, length: float) -> Snapshot:
        margins = self.start.snapshot.margins
        if margins is not None and self.changes is not None:
            margins = margins + length * self.changes
        return Snapshot(self.start.datafit, self.start.model + length * self.move, margins)

    def trial(self, length: float) -> Task[Trial]:
        start, changes, margins = self.start, self.changes, self.start.snapshot.margins
        is_likely = length == 1 and not start.datafit.loss.is_piecewise  # Its pass will be needed.
        if changes is None or margins is None or is_likely:
            moments = start.moments if start.datafit.loss.constant_hessian else None
            point = yield from self.objective.at(self.snapshot_at(length), moments)
            return self._measured(length, point, side=-1)

        def margins_of(rows: RowSet) -> Array:
            return margins[:, rows] + length * changes[:, rows]

        def totals_of(rows: RowSet, terms: Terms) -> Array:
            return np.append(terms.totals, np.vdot(terms.slopes, changes[:, rows]))

        table = self.objective.dataset.table
        return self._with_penalty(
            length, sum_over_terms(table, start.datafit, len(changes), margins_of, totals_of)
        )

    def scan(self, lengths: Array) -> Task[list[Trial]]:
        """Try several lengths in one pass, without their gradients."""
        answer = yield LossAlong(self.start.datafit, self.start.model, self.move, lengths)
        return list(map(self._with_penalty, lengths, answer.totals))

    def _with_penalty(self, length: float, totals: Array) -> Trial:
        _, value, _, gap, slope = totals
        penalty, model = self.objective.penalty, self.start.model + length * self.move
        value += penalty.value(model)
        slope += np.vdot(penalty.l2 * model, self.move) + penalty.lasso_slope(model, self.move, -1)
        return Trial(length, value if math.isfinite(value + slope) else math.inf, slope, gap, None)

    def _measured(self, length: float, point: Iterate, side: int) -> Trial:
        slope = float(np.vdot(point.gradient, self.move))
        slope += self.objective.penalty.lasso_slope(point.model, self.move, side)
        return Trial(
            length, point.value if point.is_finite else math.inf, slope, point.smoothing_gap, point
        )


def line_search(line: Line, noise: float) -> Task[Trial]:
    """Return a trial near the lowest along the line, or its start.

    As a rule the first, at length one, is taken. Values within ``noise``
    count as equal, so that slopes lead on where values cannot.
    """
    has_l1, first = not line.objective.penalty.is_smooth, line.first
    if not first.slope < 0:
        return first
    if line.changes is None and isinstance(line.start.datafit, Barrier):
        return (yield from _grid_search(line, has_l1))
    low, length = first, 1.0
    for _ in range(_MAX_TRIALS):
        trial = yield from line.trial(length)
        if accepted := _accepted(line, trial, low, noise):
            return accepted
        if not _is_before_minimum(trial, low, noise):
            return (yield from _search_between(line, low, trial, noise))
        if has_l1:  # Going further would give up the zeros that the move ends on.
            return trial
        low = trial
        length *= first.slope / min(first.slope - low.slope, first.slope / _MOST_GROWTH)
    return low


def _search_between(line: Line, low: Trial, high: Trial, noise: float) -> Task[Trial]:
    """Narrow a bracket around the minimum: by interpolation, while that halves its width."""
    last_width = math.inf
    for _ in range(_MAX_TRIALS):
        best, width = min(low, high, key=lambda trial: trial.value), high.length - low.length
        most_to_gain, gained = -low.slope * width, line.first.value - best.value
        if best.length and most_to_gain <= _NEGLIGIBLE_GAIN * gained:
            return best
        length = _between(low, high) if width < last_width / 2 else _halfway(low, high)
        trial, last_width = (yield from line.trial(length)), width
        if accepted := _accepted(line, trial, low, noise):
            return accepted
        low, high = (trial, high) if _is_before_minimum(trial, low, noise) else (low, trial)
    return low


def _accepted(line: Line, trial: Trial, low: Trial, noise: float) -> Trial | None:
    """Return the end of the search, if this trial settles it."""
    is_parabola = line.start.datafit.loss.constant_hessian and line.objective.penalty.is_smooth
    if is_parabola and (lowest := _lowest_of_parabola(line.first, trial)):
        return lowest
    is_flat = abs(trial.slope) <= -_FLAT_ENOUGH * line.first.slope
    return trial if is_flat and trial.value <= low.value + noise else None


def _is_before_minimum(trial: Trial, low: Trial, noise: float) -> bool:
    return trial.value <= low.value + noise and trial.slope < 0


def _grid_search(line: Line, has_l1: bool) -> Task[Trial]:
    """Among kinks the first trial is seldom right, so where each takes a pass, try many at once."""
    lengths, beyond = _GRID * (1.0 if has_l1 else _GRID_RATIO**-2), line.first
    for _ in range(_MAX_GRIDS):
        for trial in (yield from line.scan(lengths)):
            if trial.slope <= 0:
                return min(trial, beyond, key=lambda trial: trial.value) if beyond.length else trial
            beyond = trial
        lengths = _GRID * _GRID_RATIO * lengths[-1]
    return line.first


def _lowest_of_parabola(first: Trial, trial: Trial) -> Trial | None:
    """For a quadratic, the gradient is linear along the move, so the minimum needs no pass."""
    bend, near, far = trial.slope - first.slope, trial.point, first.point
    in_reach = bend > 0 and 1 / _MOST_GROWTH < -first.slope / bend < _MOST_GROWTH
    if not (near and far and in_reach and abs(trial.slope) > 0.01 * bend):
        return None
    back = trial.slope / bend
    value = max(near.value - trial.length * back * trial.slope / 2, 0.0)
    point = replace(
        near,
        snapshot=Snapshot(near.datafit, near.model + back * (far.model - near.model)),
        gradient=near.gradient + back * (far.gradient - near.gradient),
        objective=value,
        value=value,
    )
    return Trial(trial.length * (1 - back), value, 0.0, 0.0, point)


def _between(low: Trial, high: Trial) -> float:
    """Guess the minimum from where the tangents at the two ends cross."""
    if not (high.value < math.inf and high.slope > 0):
        return _halfway(low, high)
    width, turn = high.length - low.length, high.slope - low.slope
    crossing = (high.slope - (high.value - low.value) / width) / turn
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
